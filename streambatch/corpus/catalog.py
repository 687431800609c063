"""A set of shards, read through their indexes."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.cache import Parts, cached_name, remembered
from streambatch.corpus.cells import complaint
from streambatch.corpus.index import ShardIndex, open_index
from streambatch.corpus.lengths import OwnLengths, suspects
from streambatch.corpus.measuring import carried
from streambatch.corpus.naming import Naming, naming_of
from streambatch.corpus.summary import build_catalog, each_shard, shard_mark
from streambatch.errors import NoColumnError, ShardError
from streambatch.fields.base import Field, Form, SequenceField, part_values
from streambatch.fields.infer import bind, unknown_field
from streambatch.fields.tokens import Tokens
from streambatch.fields.values import Text, Value
from streambatch.formats.locations import SAMPLED_SHARDS, spread_over
from streambatch.formats.part import Part, pick
from streambatch.plan.integers import run_edges
from streambatch.storage.files import File
from streambatch.storage.settings import Storage, digest

_KEPT_ROWS, _SHARD_ROWS = 500_000, 150  # Of the indexes that stay open. Being open costs as much as some rows do.


def found_keys(indexed: ShardIndex, key: Field | None, rows: Ints, numbers: Ints) -> list[str]:
    """The keys of these rows. An example that has none goes by its number."""
    if key is None and indexed.base["key"].null_count == len(indexed):
        return list(map(str, numbers.tolist()))
    keys = pick(indexed.base["key"], rows) if key is None else part_values(indexed.parts[key.part], rows)
    return [str(number if found is None else found) for found, number in zip(keys, numbers.tolist(), strict=True)]


class _Lengths(np.ndarray[Any, Any]):
    """Pickles as a reference, so that spawned workers map the catalog and do not each get a copy."""

    origin: tuple["Catalog", str] | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (Catalog.lengths, self.origin) if self.origin else np.asarray(self).__reduce_ex__(protocol)


class Catalog:
    """Examples are numbered through the shards in order. Call `load` before anything that needs those numbers."""

    def __init__(self, files: Sequence[File], storage: Storage, key: str | None = None, *, dots: str = "auto") -> None:
        self.files = files
        self.storage = storage
        self._naming = self._name_members(dots)
        self._own: OwnLengths | None = None
        self.fields: dict[str, Field] = {}
        self._key = None if key is None else Value(key)
        self._settings: tuple[int, bool] | None = None
        self._open: OrderedDict[int, ShardIndex] = OrderedDict()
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

    def _name_members(self, dots: str) -> Naming:
        return naming_of(self.files, self.storage, dots)

    @cached_property
    def bases(self) -> list[Part]:
        """The base parts of a few shards, from which names are learnt."""
        numbers = spread_over(self.files, SAMPLED_SHARDS)
        return list(each_shard([self.files[n] for n in numbers], lambda at: self._early(numbers[at], []).base))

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
        self._settle_own_lengths()
        for name in set(fields) - set(self._catalog[1]["found"]):
            raise unknown_field(name, fields[name], self.name, self.bases)

    def _settle_own_lengths(self) -> None:
        """Finds the cached lengths that belong to the user's code as it is now."""
        own = [field for field in self.fields.values() if isinstance(field, SequenceField) and field.runs_own_code]
        if not own:
            return
        open_shard = partial(self._early, fields=carried(own))
        self._own = OwnLengths(self.identity, self.files, own, self.storage, open_shard)
        if wrong := self._wrong_suspects(self._own):
            for number, row in wrong:
                self._own.drop(number, row)
            self._open.clear()
            del self._catalog
            self._own = OwnLengths(self.identity, self.files, own, self.storage, open_shard)

    def _wrong_suspects(self, own: OwnLengths) -> list[tuple[int, int]]:
        """Shard and row of examples outside the sample whose cached lengths are not today's."""
        wrong = []
        for number, _, rows in self._by_shard(np.array(self._catalog[1]["suspects"], np.int64)):
            wrong += [(number, row) for row in own.wrong_rows(self.index_with(number, own.fields), rows).tolist()]
        return wrong

    def _build_catalog(self) -> Parts:
        assert self._settings is not None
        target, decoded = self._settings
        load = partial(self.index_with, fields=self._needed, verify=True)
        parts, meta = build_catalog(self.files, load, self.fields, target, decoded=decoded)
        if self._own:
            lengths = [parts[f"field:{name}"]["length"] for name, field in self.fields.items() if field.runs_own_code]
            meta["suspects"] = suspects(lengths, parts["corpus"]["bad"]).tolist()
            self._own.make_room()
        return parts, meta

    @property
    def _catalog_place(self) -> tuple[str, object]:
        """Its folder in the cache, and what it is made from."""
        signatures = [(name, field.signature, field.optional) for name, field in self.fields.items()]
        return f"{self._own.kind}/catalogs" if self._own else "catalogs", (self.identity, signatures, self._settings)

    @cached_property
    def _catalog(self) -> Parts:
        return remembered(self.storage, *self._catalog_place, self._build_catalog)

    @cached_property
    def identity(self) -> str:
        """Names these very bytes, and the way in which they are taken apart into examples."""
        root = self.storage.absolute_root
        rule, edition = self._naming
        return digest([file.identity for file in self.files], self._key and self._key.stored, rule.mark, edition, root)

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

    def index_with(self, number: int, fields: Sequence[Field], *, verify: bool = False) -> ShardIndex:
        """Only building the catalog needs to `verify`: its name vouches for the shards from then on."""
        indexed = open_index(self.files[number], self.storage, self._naming.rule, carried(fields), verify=verify)
        if self._own and any(field.runs_own_code for field in fields):
            self._own.add_to(indexed, number)
        return indexed

    def _early(self, number: int, fields: Sequence[Field]) -> ShardIndex:
        """For a look before there is a catalog. Verifying a remote shard at every start would cost requests."""
        return self.index_with(number, fields, verify=not self.files[number].remote)

    def _refuse_other_index(self, number: int, indexed: ShardIndex) -> None:
        if shard_mark(indexed, self.fields.values()) != self.layout["marks"][number]:
            kind, what = self._catalog_place
            self.storage.path(kind, cached_name(what)).unlink(missing_ok=True)
            raise ShardError(
                f"{self.files[number].name} was indexed again, with other keys or lengths, after the dataset's "
                "lengths were gathered. Those are now dropped, so build the dataset again."
            )

    def indexed(self, number: int) -> ShardIndex:
        with self._lock:
            found = self._open.pop(number, None)
        if found is None:
            found = self.index_with(number, self._needed)
            self._refuse_other_index(number, found)
        with self._lock:
            self._open[number] = found
            while len(self._open) > 2 and len(self._open) * (len(found) + _SHARD_ROWS) > _KEPT_ROWS:
                self._open.popitem(last=False)
        return found

    def _by_shard(self, examples: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        firsts = self.layout["firsts"]
        shards = np.searchsorted(firsts, examples, "right") - 1
        for low, high in pairwise(run_edges(shards).tolist()):
            yield int(shards[low]), np.arange(low, high), examples[low:high] - firsts[shards[low]]

    def locate(self, examples: Ints) -> Iterator[tuple[ShardIndex, Ints, Ints]]:
        """For ascending `examples`: each shard, with their places among them and their rows in it."""
        return ((self.indexed(number), places, rows) for number, places, rows in self._by_shard(examples))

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

        def read(number: int) -> tuple[list[Any], str | None]:
            indexed = self.index_with(number, [field])
            part = indexed.parts[field.part]
            if "value" in part.columns:
                return part_values(part, np.arange(len(indexed))), part.meta.get("kind")
            if part.meta["forms"]:
                raise NoColumnError(
                    f"{field.stored!r} holds payload, not metadata. Filter by a field's length instead."
                )
            return [None] * len(indexed), None

        shards = list(each_shard(self.files, read))
        values = [value for own, _ in shards for value in own]
        if any(kind == "number" for _, kind in shards):  # The column has the type that batches have.
            if isinstance(field, Text) or str in map(type, values):
                values = [None if value is None else str(value) for value in values]
            return [None if value is None else field.decode(value) for value in values]
        return values
