"""A set of shards, read through their indexes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from streambatch.errors import OptionError
from streambatch.fields.base import BROKEN, Field, Form, SequenceField, part_values
from streambatch.fields.infer import bind, unknown_field
from streambatch.fields.tokens import Tokens
from streambatch.fields.values import Value
from streambatch.index.catalog import build_catalog, each_shard, unusable
from streambatch.index.shard_index import Indexed, open_index, read_cached, write_parts
from streambatch.plan.integers import Ints, run_edges
from streambatch.shards.files import File
from streambatch.shards.part import FORMAT_VERSION, Part, pick
from streambatch.shards.storage import Storage, digest

_SAMPLED_SHARDS = 4
_KEPT_ROWS, _SHARD_ROWS = 500_000, 150  # Of the indexes that stay open. Being open costs as much as some rows do.


class Found(NamedTuple):
    """Some examples of one shard: their places among those asked for, and their rows in the shard, ascending."""

    indexed: Indexed
    field: Field
    places: Ints
    rows: Ints


def remembered(
    storage: Storage, kind: str, name: object, build: Callable[[], tuple[dict[str, Part], dict[str, Any]]]
) -> tuple[dict[str, Part], dict[str, Any]]:
    """The result of `build`, which runs once per machine: other processes wait for it and map its file."""
    path = storage.path(kind, digest(FORMAT_VERSION, name))
    parts, meta = read_cached(path)
    if not parts:
        with storage.lock(kind, path.name):
            parts, meta = read_cached(path)
            if not parts:
                write_parts(path, *(built := build()))
                parts, meta = read_cached(path)
                return (parts, meta) if parts else built
    return parts, meta


def found_keys(indexed: Indexed, key: Field | None, rows: Ints, numbers: Ints) -> list[str]:
    """The keys of these rows. An example that has none goes by its number."""
    if key is None and indexed.base["key"].null_count == len(indexed):
        return list(map(str, numbers.tolist()))
    keys = pick(indexed.base["key"], rows) if key is None else part_values(indexed.parts[key.part], rows)
    return [str(number if found is None else found) for found, number in zip(keys, numbers.tolist(), strict=True)]


def complaint(indexed: Indexed, field: Field, row: int) -> str | None:
    """Why a field of an example cannot be read, going by the index."""
    part = indexed.parts[field.part]
    if not unusable(field, Part({"form": part["form"][row : row + 1]}))[0]:
        return None
    if part["form"][row] == BROKEN:
        return f"{field.stored!r}: {part.meta['errors'][str(row)]}"
    return f"it has no {field.stored!r}. Add it, give the field optional=True, or set on_error='skip'."


class _Lengths(np.ndarray[Any, Any]):
    """Pickles as a reference, so that spawned workers map the catalog and do not each get a copy."""

    origin: tuple["Corpus", str] | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (Corpus.lengths, self.origin) if self.origin else np.asarray(self).__reduce_ex__(protocol)


class Corpus:
    """Examples are numbered through the shards in order. Call `load` before anything that needs those numbers."""

    def __init__(self, files: Sequence[File], storage: Storage, key: str | None = None) -> None:
        self.files, self.storage = files, storage
        self.fields: dict[str, Field] = {}
        self._key = None if key is None else Value(key)
        self._settings: tuple[int, bool] | None = None
        self._open: OrderedDict[int, Indexed] = OrderedDict()
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        """Workers map the catalog themselves."""
        return {
            name: value for name, value in vars(self).items() if name not in ("_open", "_lock", "_catalog", "bases")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _open=OrderedDict(), _lock=threading.Lock())

    @property
    def name(self) -> str:
        return self.files[0].name + (f" and {len(self.files) - 1} more" if len(self.files) > 1 else "")

    @cached_property
    def bases(self) -> list[Part]:
        """The base parts of a few shards, from which names are learnt."""
        spread = np.unique(np.linspace(0, len(self.files) - 1, _SAMPLED_SHARDS).astype(int))
        files = [self.files[number] for number in spread]
        return list(each_shard(files, lambda number: open_index(files[number], self.storage).base))

    def bind(self, name: str, field: Field, *, search: bool = False) -> Field | None:
        """The field with its stored name settled, if these shards hold it. With `search`, rare members count too."""
        if (bound := bind(name, field, self.bases)) or not search:
            return bound
        # A path into JSON, or a member that few examples have, shows only in the whole index.
        return field.renamed(field.stored or name) if field.optional and len(self.files) > len(self.bases) else None

    def load(self, fields: Mapping[str, Field], target: int, *, decoded: bool) -> None:
        if self._key and not self.bind("key", self._key):
            raise unknown_field("key", self._key, self.name, self.bases)
        self.fields, self._settings = dict(fields), (target, decoded)
        for name in set(fields) - set(self._catalog[1]["found"]):
            raise unknown_field(name, fields[name], self.name, self.bases)

    @cached_property
    def _catalog(self) -> tuple[dict[str, Part], dict[str, Any]]:
        assert self._settings is not None
        target, decoded = self._settings
        signatures = [(name, field.signature, field.optional) for name, field in self.fields.items()]

        def build() -> tuple[dict[str, Part], dict[str, Any]]:
            return build_catalog(
                self.files,
                lambda at: self.index_with(at, self._needed, verify=True),
                self.fields,
                target,
                decoded=decoded,
            )

        return remembered(self.storage, "catalogs", (self.identity, signatures, self._settings), build)

    @cached_property
    def identity(self) -> str:
        return digest([file.identity for file in self.files], self._key)

    @property
    def layout(self) -> Part:
        return self._catalog[0]["corpus"]

    @property
    def has_payload(self) -> bool:
        return any(isinstance(field, SequenceField) and not isinstance(field, Tokens) for field in self.fields.values())

    @property
    def keys_hash(self) -> str:
        return str(self._catalog[1]["keys"])

    def __len__(self) -> int:
        return int(self.layout["firsts"][-1])

    def lengths(self, name: str) -> Ints:
        lengths: _Lengths = self._catalog[0][f"field:{name}"]["length"].view(_Lengths)
        lengths.origin = self, name
        return lengths

    def about_lengths(self, name: str) -> tuple[str, int]:
        """Their hash and their sum."""
        checksum, total = self._catalog[1]["lengths"][name]
        return checksum, total

    def outputs(self, name: str) -> tuple[list[Form], Ints | None]:
        """A field's different outputs and, if there are several, each example's (-1 if it has no frames)."""
        part = self._catalog[0][f"field:{name}"]
        return [Form.load(form) for form in part.meta["forms"]], part["output"] if len(part["output"]) else None

    @property
    def _needed(self) -> list[Field]:
        return [*self.fields.values(), *filter(None, [self._key])]

    def index_with(self, number: int, fields: Sequence[Field], *, verify: bool = False) -> Indexed:
        """Once the catalog vouches for a shard, it need not be compared with its index again."""
        return open_index(self.files[number], self.storage, fields, verify=verify)

    def indexed(self, number: int) -> Indexed:
        with self._lock:
            found = self._open.pop(number, None)
        if found is None:
            found = self.index_with(number, self._needed)
        with self._lock:
            self._open[number] = found
            while len(self._open) > 2 and len(self._open) * (len(found) + _SHARD_ROWS) > _KEPT_ROWS:
                self._open.popitem(last=False)
        return found

    def locate(self, examples: Ints) -> Iterator[tuple[Indexed, Ints, Ints]]:
        """For ascending `examples`: each shard, with their places among them and their rows in it."""
        firsts = self.layout["firsts"]
        shards = np.searchsorted(firsts, examples, "right") - 1
        for low, high in pairwise(run_edges(shards).tolist()):
            yield self.indexed(int(shards[low])), np.arange(low, high), examples[low:high] - firsts[shards[low]]

    def keys(self, examples: Ints) -> list[str]:
        return [
            key
            for indexed, places, rows in self.locate(examples)
            for key in found_keys(indexed, self._key, rows, examples[places])
        ]

    def describe(self, example: int) -> str:
        ((indexed, _, _),) = self.locate(np.array([example]))
        return f"{indexed.shard.file.name}: example {self.keys(np.array([example]))[0]!r}"

    def complaint(self, example: int) -> str:
        ((indexed, _, rows),) = self.locate(np.array([example]))
        return next(filter(None, (complaint(indexed, field, int(rows[0])) for field in self.fields.values())))

    def values(self, field: Field) -> list[Any]:
        """Every example's small value of a field, for filters and groups."""

        def read(number: int) -> list[Any]:
            indexed = self.index_with(number, [field])
            part = indexed.parts[field.part]
            if "value" not in part.columns and part.meta["forms"]:
                raise OptionError(f"{field.stored!r} holds payload, not metadata. Filter by a field's length instead.")
            return part_values(part, np.arange(len(indexed))) if "value" in part.columns else [None] * len(indexed)

        return [value for values in each_shard(self.files, read) for value in values]
