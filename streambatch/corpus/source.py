"""A corpus as the user describes it, and the same corpus opened: shards, joined side files, and fields."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.catalog import Catalog
from streambatch.corpus.cells import Found
from streambatch.corpus.joins import UNMATCHED, Side, join_entries, matches
from streambatch.errors import OptionError, one_of, positive
from streambatch.fields.base import Field, Form, SequenceField
from streambatch.fields.infer import check_fields, infer_fields, is_batch_entry, small_names, unknown_field
from streambatch.fields.tokens import Tokens
from streambatch.fields.values import Text, Value
from streambatch.formats.locations import find_shards
from streambatch.formats.part import Part
from streambatch.formats.shard import SMALL_KINDS, resolve
from streambatch.formats.tar.names import DOTS
from streambatch.storage.settings import Storage

_MAIN = 0  # The number of the shards themselves, among them and their sides.


@dataclass(frozen=True)
class Source:
    """One corpus of a mix. Its `where`, `join` and field options add to the dataset's, for this corpus alone.

    `weight` is its share of the mix; with no weights, each corpus comes once per epoch. `fields` maps an output name
    to this corpus's stored name, or to a whole field. `tags` are constants that each of its examples carries.
    `dots` says where the inner dots of tar member names belong: "field", as in WebDataset, "key", or "auto".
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
    dots: str = "auto"

    def __post_init__(self) -> None:
        if self.weight is not None:
            positive("weight", self.weight)
        one_of("dots", self.dots, DOTS)

    def under(self, join: Any, key: str | None) -> "Source":
        """With the dataset's `join` before its own, and the dataset's `key` unless it has one."""
        entries = [*join_entries(join), *join_entries(self.join)]
        joins = [pattern if name is None else {name: pattern} for name, pattern in entries]
        return replace(self, join=joins or None, key=self.key or key)

    def own_fields(self, shared: Mapping[str, Field] | None) -> dict[str, Field] | None:
        fields = dict(shared or {})
        for name, own in self.fields.items():
            if isinstance(own, str) and name not in fields:
                raise OptionError(f"A Source renames {name!r}, which is not among the dataset's fields {list(fields)}.")
            if isinstance(own, str):
                fields[name] = fields[name].renamed(own)
            elif isinstance(own, Field) and name in fields:
                fields[name] = own.added_to(fields[name])
            else:
                fields[name] = own
        if fields or shared is not None:
            check_fields(fields)
        return self.untagged(fields) or None

    def untagged(self, fields: Mapping[str, Field]) -> dict[str, Field]:
        """A tag stands in for a text or value of its name, and for nothing else."""
        for name in self.tags:
            if is_batch_entry(name, fields) or not isinstance(fields.get(name), Value | None):
                raise OptionError(f"The tag {name!r} would replace the batch's own {name!r}. Rename the tag.")
        return {name: own for name, own in fields.items() if name not in self.tags}


class Bound(NamedTuple):
    """A field with its stored name settled, and the number of the corpus that holds it."""

    field: Field
    home: int


class Joined:
    """Text and small values come from the last joined file that has them. Only a join by name replaces payload."""

    def __init__(
        self, source: Source, shared: Mapping[str, Field] | None, storage: Storage, *, target: int, decoded: bool
    ) -> None:
        """`target` is the size of a block. With `decoded`, blocks are measured by what they decode to."""
        self.tags = dict(source.tags)
        self.weight = source.weight
        if isinstance(source.shards, Catalog):
            self.main = source.shards
        else:
            self.main = Catalog(find_shards(source.shards, storage), storage, source.key, dots=source.dots)
        self.name = source.name or self.main.name
        self._sides = [Side(*entry, storage, source.key, source.dots) for entry in join_entries(source.join)]
        self._corpora = [self.main, *(side.corpus for side in self._sides)]
        fields = source.own_fields(shared)
        self.inferred = fields is None
        if fields is None:
            bound = self._everything()
            kept = source.untagged({name: own.field for name, own in bound.items()})
            bound = {name: bound[name] for name in kept}
        else:
            bound = {name: self._bind(name, wanted) for name, wanted in fields.items()}
        self.fields = {name: own.field for name, own in bound.items()}
        self._homes = {name: own.home for name, own in bound.items()}
        for at, corpus in enumerate(self._corpora):
            corpus.load({name: own.field for name, own in bound.items() if own.home == at}, target, decoded=decoded)
        self._matches = [None, *(matches(self.main, side.corpus) for side in self._sides)]

    def _is_payload(self, bound: Bound) -> bool:
        field = bound.field
        columns = (resolve(field.stored or "", field.reads, base.meta) for base in self._corpora[bound.home].bases)
        return not isinstance(field, Text | Tokens) and any(
            column.kind not in SMALL_KINDS for column in columns if column
        )

    def _ambiguous(self, name: str, earlier: Bound, later: Bound) -> OptionError:
        one = self._corpora[earlier.home].name
        other = self._corpora[later.home].name
        return OptionError(
            f"{name!r} could be {earlier.field.stored!r} of {one}, or {later.field.stored!r} of {other}. Name the "
            f"join: join={{'other': ...}} gives both, and join={{{name!r}: ...}} only the second."
        )

    def _replaced(self, name: str, asked: str, earlier: Bound | None, later: Bound) -> Bound:
        """`later`, if it may take the place of `earlier`. Both answer to the stored name that was `asked` for."""
        side = self._sides[later.home - 1]
        # A prefixed name is not of the user's choosing, so it may clash by chance.
        meant = side.name is not None and (asked == side.name or asked not in side.fields)
        if earlier is None or not self._is_payload(earlier):
            return later
        if not meant:
            raise self._ambiguous(name, earlier, later)
        if earlier.home != _MAIN and self._sides[earlier.home - 1].name == side.name:
            raise OptionError(
                f"{self._corpora[earlier.home].name} and {side.corpus.name} are both joined as {side.name!r}. "
                "Rename one, or give each Source its own join and the dataset none."
            )
        return later

    def _everything(self) -> dict[str, Bound]:
        bound = {name: Bound(found, _MAIN) for name, found in infer_fields(self.main.bases).items()}
        for home, side in enumerate(self._sides, 1):
            for name, found in side.fields.items():
                bound[name] = self._replaced(name, name, bound.get(name), Bound(found, home))
        fields = {name: own.field for name, own in bound.items()}
        return {f"{name}_" if is_batch_entry(name, fields) else name: own for name, own in bound.items()}

    def _bind(self, name: str, wanted: Field) -> Bound:
        by_name = self.main.bind(name, wanted.renamed(wanted.stored or name))
        in_main = by_name or self.main.bind(name, wanted)
        bound = Bound(by_name, _MAIN) if by_name else None
        for home, side in enumerate(self._sides, 1):
            if found := side.bind(name, wanted, in_main):
                bound = self._replaced(name, wanted.stored or name, bound, Bound(found, home))
        return bound or self._bind_by_kind(name, wanted)

    def _bind_by_kind(self, name: str, wanted: Field) -> Bound:
        """For a field whose name is nowhere: the only thing of its kind, or a member that the sampled shards lack."""
        holders = [
            Bound(found, home) for home, corpus in enumerate(self._corpora) if (found := corpus.bind(name, wanted))
        ]
        # What is joined by name goes by that name, unless there is nothing else.
        holders = [own for own in holders if own.home == _MAIN or not self._sides[own.home - 1].name] or holders
        if len(holders) > 1:
            raise self._ambiguous(name, *holders[:2])
        if holders:
            return holders[0]
        if found := self.main.bind(name, wanted, search=True):
            return Bound(found, _MAIN)
        where = " or ".join(corpus.name for corpus in self._corpora)
        raise unknown_field(name, wanted, where, self.bases())

    def __len__(self) -> int:
        return len(self.main)

    @property
    def sequences(self) -> list[str]:
        return [name for name, found in self.fields.items() if isinstance(found, SequenceField)]

    def home(self, name: str) -> Catalog:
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

    def metadata_names(self) -> list[str]:
        """The fields, tags and stored names that hold text or small values."""
        names = [name for name in self.fields if self._holds_metadata(Bound(self.fields[name], self._homes[name]))]
        names += [*self.tags, *small_names(self.main.bases)]
        for home, side in enumerate(self._sides, 1):
            if side.name is None:
                names += small_names(side.corpus.bases)
            else:
                names += [name for name, found in side.fields.items() if self._holds_metadata(Bound(found, home))]
        return names

    def _holds_metadata(self, bound: Bound) -> bool:
        return isinstance(bound.field, Value) and not self._is_payload(bound)

    def metadata(self, name: str) -> list[Any] | None:
        """Every example's value of a field, tag or stored name, or None if there is no such thing."""
        if name in self.tags:
            return [self.tags[name]] * len(self)
        try:
            found, home = (self.fields[name], self._homes[name]) if name in self.fields else self._bind(name, Value())
        except OptionError:
            return None
        values = self._corpora[home].values(found)
        if all(value is None for value in values) and name not in self.metadata_names():
            return None
        if (match := self._matches[home]) is not None:
            values = [None if row == UNMATCHED else values[row] for row in match.tolist()]
        return values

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
            bad.append(np.flatnonzero(np.isin(np.asarray(match), np.append(side.layout["bad"], UNMATCHED))))
        return np.unique(np.concatenate(bad))

    def complaint(self, example: int) -> str:
        for corpus, match in zip(self._corpora, self._matches, strict=True):
            row = example if match is None else int(match[example])
            if row == UNMATCHED:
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
