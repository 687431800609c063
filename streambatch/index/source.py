"""A corpus as the user describes it, and the same corpus opened: shards, joined side files, and fields."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from streambatch.errors import OptionError, positive
from streambatch.fields.base import Field, Form, SequenceField
from streambatch.fields.infer import check_fields, infer_fields, unknown_field
from streambatch.fields.tokens import Tokens
from streambatch.fields.values import Value
from streambatch.index.corpus import Corpus, Found, remembered
from streambatch.index.sidefiles import as_shard, is_side_file
from streambatch.plan.integers import Ints
from streambatch.shards.locations import find_shards
from streambatch.shards.part import Part, numbers
from streambatch.shards.shard import output_name
from streambatch.shards.storage import Storage


@dataclass(frozen=True)
class Source:
    """One corpus of a mix. Its options replace the dataset's, for this corpus alone.

    `weight` is its share of the mix; with no weights, each corpus comes once per epoch. `fields` maps an output name
    to this corpus's stored name, or to a whole field. `tags` are constants that each of its examples carries.
    """

    shards: Any
    weight: float | None = None
    _: KW_ONLY
    name: str | None = None
    fields: Mapping[str, str | Field] = field(default_factory=dict)
    tags: Mapping[str, Any] = field(default_factory=dict)
    where: Any = None
    join: Any = None
    key: str | None = None

    def __post_init__(self) -> None:
        if self.weight is not None:
            positive("weight", self.weight)

    def own_fields(self, shared: Mapping[str, Field] | None) -> dict[str, Field] | None:
        fields = dict(shared or {})
        for name, own in self.fields.items():
            if isinstance(own, str) and name not in fields:
                raise OptionError(f"A Source renames {name!r}, which is not among the dataset's fields {list(fields)}.")
            fields[name] = fields[name].renamed(own) if isinstance(own, str) else own
        if fields or shared is not None:
            check_fields(fields)
        return {name: own for name, own in fields.items() if name not in self.tags} or None


def _sides(join: Any, storage: Storage, key: str | None) -> Iterator[Corpus]:
    entries = (
        join.items()
        if isinstance(join, Mapping)
        else [(None, j) for j in (join if isinstance(join, list | tuple) else [join])]
    )
    for column, pattern in entries if join is not None else ():
        files = [
            as_shard(file, storage, key, column) if is_side_file(file) else file
            for file in find_shards(pattern, storage)
        ]
        side = Corpus(files, storage)
        yield Corpus(files, storage, key) if key and side.bind("key", Value(key)) else side


def _match(main: Corpus, side: Corpus) -> Ints:
    """For each example of `main`, the one of `side` with its key, or -1."""

    def build() -> tuple[dict[str, Part], dict[str, Any]]:
        import pyarrow.compute as pc

        ours, theirs = (pa.array(corpus.keys(np.arange(len(corpus))), pa.large_string()) for corpus in (main, side))
        twice = np.flatnonzero(numbers(pc.index_in(theirs, theirs)) != np.arange(len(theirs)))
        if len(twice):
            raise OptionError(
                f"{side.describe(int(twice[0]))} comes twice, so the join is ambiguous. Keep one of them."
            )
        return {"match": Part({"row": numbers(pc.index_in(ours, theirs).fill_null(-1))})}, {}

    return np.asarray(remembered(main.storage, "matches", (main.identity, side.identity), build)[0]["match"]["row"])


class OpenSource:
    """A field comes from the last joined file that has it, else from the shards."""

    def __init__(
        self, source: Source, shared: Mapping[str, Field] | None, storage: Storage, *, target: int, decoded: bool
    ) -> None:
        """`target` is the size of a block. With `decoded`, blocks are measured by what they decode to."""
        self.tags, self.weight = dict(source.tags), source.weight
        self.main = (
            source.shards
            if isinstance(source.shards, Corpus)
            else Corpus(find_shards(source.shards, storage), storage, source.key)
        )
        self.name = source.name or self.main.name
        self._corpora = [self.main, *_sides(source.join, storage, source.key)]
        fields = source.own_fields(shared)
        self.inferred = fields is None
        if fields is None:
            held = [
                (name, found, at)
                for at, corpus in enumerate(self._corpora)
                for name, found in infer_fields(corpus.bases).items()
            ]
            bound = {name: (found, at) for name, found, at in held if name not in self.tags}
        else:
            bound = {name: self._bind(name, wanted) for name, wanted in fields.items()}
        self.fields = {name: found for name, (found, _) in bound.items()}
        self._homes = {name: at for name, (_, at) in bound.items()}
        for at, corpus in enumerate(self._corpora):
            corpus.load({name: found for name, (found, home) in bound.items() if home == at}, target, decoded=decoded)
        self._matches = [None, *(_match(self.main, side) for side in self._corpora[1:])]

    def _bind(self, name: str, wanted: Field) -> tuple[Field, int]:
        for at, corpus in reversed(list(enumerate(self._corpora))):
            # A side file's `text` also replaces the shards' `txt` or `json:text`.
            found = corpus.bind(name, wanted, search=not at)
            if at and not found and isinstance(wanted, Value | Tokens) and self.main.bind(name, wanted):
                found = corpus.bind(name, wanted.renamed(output_name(wanted.stored or name).removeprefix("json:")))
            if found:
                return found, at
        raise unknown_field(name, wanted, " or ".join(corpus.name for corpus in self._corpora), self.bases())

    def __len__(self) -> int:
        return len(self.main)

    @property
    def sequences(self) -> list[str]:
        return [name for name, found in self.fields.items() if isinstance(found, SequenceField)]

    def home(self, name: str) -> Corpus:
        return self._corpora[self._homes[name]]

    def _ours(self, at: int, column: Ints, absent: Any) -> Ints:
        """A column of one of the corpora, in the order of the shards' examples."""
        match = self._matches[at]
        return column if match is None else np.append(column, np.array(absent, column.dtype))[match]

    def lengths(self, name: str) -> Ints:
        return self._ours(self._homes[name], self.home(name).lengths(name), 0)

    def outputs(self, name: str) -> tuple[list[Form], Ints | None]:
        forms, number = self.home(name).outputs(name)
        return forms, None if number is None else self._ours(self._homes[name], number, -1)

    def metadata(self, name: str) -> list[Any] | None:
        """Every example's value of a field, tag or stored name, or None if there is no such thing."""
        if name in self.tags:
            return [self.tags[name]] * len(self)
        try:
            found, at = (self.fields[name], self._homes[name]) if name in self.fields else self._bind(name, Value())
        except OptionError:
            return None
        values, match = self._corpora[at].values(found), self._matches[at]
        if all(value is None for value in values) and name not in self.fields:
            return None
        return values if match is None else [values[row] if row >= 0 else None for row in match.tolist()]

    def block_bytes(self) -> Ints:
        layout = self.main.layout
        joined = sum(
            int(side.layout["block_bytes"].sum()) // max(len(side), 1) for side in self._corpora[1:] if side.has_payload
        )
        return (
            np.asarray(layout["block_bytes"] + joined * np.diff(layout["blocks"]))
            if joined
            else np.asarray(layout["block_bytes"])
        )

    def unusable(self) -> Ints:
        """The examples that the index knows to be unreadable, or that a side file lacks."""
        bad = [self.main.layout["bad"]]
        for side, match in zip(self._corpora[1:], self._matches[1:], strict=True):
            bad.append(np.flatnonzero(np.isin(np.asarray(match), np.append(side.layout["bad"], -1))))
        return np.unique(np.concatenate(bad))

    def complaint(self, example: int) -> str:
        for corpus, match in zip(self._corpora, self._matches, strict=True):
            row = example if match is None else int(match[example])
            if row < 0:
                return (
                    f"its key is missing from {corpus.name}. Add it there, "
                    "or leave it out with where= or on_error='skip'."
                )
            if row in corpus.layout["bad"]:
                return corpus.complaint(row)
        raise AssertionError(example)

    def find(self, name: str, examples: Ints) -> Iterator[Found]:
        """Where a field of these ascending examples lies."""
        match, order = self._matches[self._homes[name]], np.arange(len(examples))
        if match is not None:
            order = np.argsort(match[examples], kind="stable")
            examples = match[examples][order]
        for indexed, places, rows in self.home(name).locate(examples):
            yield Found(indexed, self.fields[name], order[places], rows)

    def bases(self) -> Sequence[Part]:
        return [base for corpus in self._corpora for base in corpus.bases]
