"""Which of a source's shards and sides serves each field."""

from collections.abc import Sequence
from typing import NamedTuple

from streambatch.corpus.shards import Shards
from streambatch.corpus.sides import Side
from streambatch.errors import OptionError
from streambatch.fields.base import Field
from streambatch.fields.binding import column_of, reading, unknown_field
from streambatch.fields.infer import infer_fields, is_batch_entry, small_names
from streambatch.fields.tokens import Tokens
from streambatch.fields.values import Text, Value
from streambatch.formats.kinds import SMALL_KINDS


class Bound(NamedTuple):
    """A field with its stored name settled, and where it is read from."""

    field: Field
    side: Side | None = None  # None for the source's own shards.


class Binder:
    """Text and small values come from the last side that has them. Only a join by name replaces payload."""

    def __init__(self, main: Shards, sides: Sequence[Side]) -> None:
        self.main = main
        self.sides = sides

    def shards_of(self, bound: Bound) -> Shards:
        return bound.side.shards if bound.side else self.main

    def _is_payload(self, bound: Bound) -> bool:
        if isinstance(bound.field, Text | Tokens):
            return False
        columns = (column_of(bound.field, listing) for listing in self.shards_of(bound).listings)
        return any(column.kind not in SMALL_KINDS for column in columns if column)

    def is_metadata(self, bound: Bound) -> bool:
        return isinstance(bound.field, Value) and not self._is_payload(bound)

    def metadata_names(self) -> list[str]:
        """Those that hold text or small values."""
        names = small_names(self.main.listings)
        for side in self.sides:
            if side.name is None:
                names += small_names(side.shards.listings)
            else:
                names += [name for name, field in side.fields.items() if self.is_metadata(Bound(field, side))]
        return names

    def _ambiguous(self, name: str, earlier: Bound, later: Bound) -> OptionError:
        return OptionError(
            f"{name!r} could be {earlier.field.stored!r} of {self.shards_of(earlier).name}, or "
            f"{later.field.stored!r} of {self.shards_of(later).name}. Name the join: join={{'other': ...}} gives "
            f"both, and join={{{name!r}: ...}} only the second."
        )

    def _replaced(self, name: str, asked: str, earlier: Bound | None, field: Field, side: Side) -> Bound:
        """The side's field, if it may take the place of `earlier`. Both answer to the stored name `asked`."""
        later = Bound(field, side)
        if earlier is None or not self._is_payload(earlier):
            return later
        # A prefixed name is not of the user's choosing, so it may clash by chance.
        is_meant = side.name is not None and (asked == side.name or asked not in side.fields)
        if not is_meant:
            raise self._ambiguous(name, earlier, later)
        if earlier.side and earlier.side.name == side.name:
            raise OptionError(
                f"{earlier.side.shards.name} and {side.shards.name} are both joined as {side.name!r}. "
                "Rename one, or give each Source its own join and the dataset none."
            )
        return later

    def everything(self) -> dict[str, Bound]:
        """For a user who names no fields."""
        bound = {name: Bound(field) for name, field in infer_fields(self.main.listings).items()}
        for side in self.sides:
            for name, field in side.fields.items():
                bound[name] = self._replaced(name, name, bound.get(name), field, side)
        fields = {name: own.field for name, own in bound.items()}
        return {f"{name}_" if is_batch_entry(name, fields) else name: own for name, own in bound.items()}

    def bind(self, name: str, wanted: Field, *, may_lack: bool = False) -> Bound:
        asked = wanted.stored or name
        by_name = self.main.bind(name, reading(wanted, asked))
        in_main = by_name or self.main.bind(name, wanted)
        bound = Bound(by_name) if by_name else None
        for side in self.sides:
            if field := side.bind(name, wanted, in_main):
                bound = self._replaced(name, asked, bound, field, side)
        return bound or self._bind_by_kind(name, wanted, in_main, may_lack=may_lack)

    def _bind_by_kind(self, name: str, wanted: Field, in_main: Field | None, *, may_lack: bool) -> Bound:
        """For a field whose name is nowhere: the only thing of its kind, or a member that the sampled shards lack."""
        holders = [Bound(in_main)] if in_main else []
        holders += [Bound(field, side) for side in self.sides if (field := side.shards.bind(name, wanted))]
        # What is joined by name goes by that name, unless there is nothing else.
        holders = [own for own in holders if not (own.side and own.side.name)] or holders
        if len(holders) > 1:
            raise self._ambiguous(name, holders[0], holders[1])
        if holders:
            return holders[0]
        if may_lack or self.main.may_hide(wanted):
            return Bound(reading(wanted, wanted.stored or name))
        searched = [self.main, *(side.shards for side in self.sides)]
        where = " or ".join(shards.name for shards in searched)
        raise unknown_field(name, wanted, where, [listing for shards in searched for listing in shards.listings])
