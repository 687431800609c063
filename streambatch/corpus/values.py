"""One field of some examples, gathered from their shards' indexes: where each value lies, and how to get at it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.index import ShardIndex
from streambatch.corpus.links import reopened
from streambatch.errors import ExampleError
from streambatch.fields.base import Field
from streambatch.formats.refs import BROKEN, MISSING, Form, Linked, Ref, Refs, renumbered
from streambatch.plan.integers import stable_order
from streambatch.storage.buffer import Buffer, Need
from streambatch.storage.checksums import NO_CHECKSUM, is_intact
from streambatch.storage.files import Blob, Ranges

ShardRanges = Sequence[Ranges]  # What to read the values of each shard from.


@dataclass(frozen=True)
class Pick:
    """Some examples of one shard, for one field."""

    index: ShardIndex
    field: Field
    refs: Refs
    rows: Ints  # In the shard, ascending.
    places: Ints  # Among all the examples that were asked for.

    @staticmethod
    def of(index: ShardIndex, field: Field, rows: Ints) -> "Pick":
        return Pick(index, field, index.refs[field], rows, np.arange(len(rows)))


class Variant(NamedTuple):
    """A way in which values are stored, with the field that reads them. Each source of a mix has its own fields."""

    field: Field
    form: Form


class Values:
    """Refs as columns, with an item for each example. An example goes by its place."""

    def __init__(self, picks: Iterable[Pick], count: int) -> None:
        self.picks = list(picks)
        self.shard = np.zeros(count, np.int64)  # Numbers one of `picks`.
        self.variant = np.full(count, MISSING)  # Numbers one of `variants`, or is MISSING or BROKEN.
        self.length, self.offset, self.size, self.skip = np.zeros((4, count), np.int64)
        self.checksum = np.full(count, NO_CHECKSUM, np.uint64)
        self.gzip = np.zeros(count, bool)
        self.needs_whole = np.zeros(count, bool)  # Whether it must be inflated or made whole for any part of it.
        self.links: dict[int, Linked] = {}
        self._copies: dict[int, Any] = {}
        variants: dict[Variant, int] = {}
        for number, pick in enumerate(self.picks):
            table = [variants.setdefault(Variant(pick.field, form), len(variants)) for form in pick.refs.forms]
            self.variant[pick.places] = renumbered(table, pick.refs.form[pick.rows])
            self.shard[pick.places] = number
            self._take(pick)
        self.variants = list(variants)

    def _take(self, pick: Pick) -> None:
        refs = pick.refs
        rows = pick.rows
        places = pick.places
        self.length[places] = refs.length[rows]
        if pick.field.default is not None:
            missing = places[refs.form[rows] == MISSING]
            self._copies |= dict.fromkeys(missing.tolist(), pick.field.default)
        if refs.copies:
            copies = zip(places.tolist(), refs.copies.at(rows), strict=True)
            self._copies.update((place, value) for place, value in copies if value is not None)
            return
        self.offset[places] = refs.offset[rows]
        self.size[places] = refs.size[rows]
        self.skip[places] = refs.skip[rows]
        if refs.checksum is not None and pick.index.shard.storage.verify:
            self.checksum[places] = refs.checksum[rows]
        if refs.gzip is not None:
            self.gzip[places] = refs.gzip[rows]
            self.needs_whole[places] = refs.gzip[rows]
        if refs.links:
            pairs = zip(places.tolist(), refs.links.at(rows), strict=True)
            self.links |= {place: link for place, link in pairs if link}
            self.needs_whole[places] |= ~refs.links.seeks[rows]

    @property
    def has_payload(self) -> bool:
        """Whether any value must be read from a shard, and does not lie in its index."""
        return any(pick.refs.copies is None for pick in self.picks)

    def needs(self, places: Ints, turn: Ints, low: Ints | None = None, high: Ints | None = None) -> list[Need]:
        """For each shard, what it takes to read `places[i]` at `turn[i]`: bytes [low[i], high[i]) of it, or all."""
        if not self.has_payload:
            return []
        first = self.offset[places]
        last = first + (self.size[places] if high is None else high)
        if low is not None:
            first = first + low
        if self.links:
            last = np.where(np.isin(places, list(self.links)), first, last)
        return self.needs_in(self.shard[places], first, last, turn)

    def needs_in(self, shards: Ints, first: Ints, last: Ints, turn: Ints) -> list[Need]:
        """The same for bytes [first[i], last[i]) of `shards[i]`."""
        order = stable_order(shards)
        edges = np.searchsorted(shards[order], np.arange(len(self.picks) + 1)).tolist()
        needs = []
        for pick, (start, end) in zip(self.picks, itertools.pairwise(edges), strict=True):
            shard = pick.index.shard
            own = order[start:end]
            needs.append(Need(shard.data, first[own], last[own], turn[own], pick.refs.extents, shard.load))
        return needs

    def _row(self, place: int) -> tuple[Pick, int]:
        pick = self.picks[self.shard[place]]
        return pick, int(pick.rows[pick.places == place][0])

    def ref(self, place: int, ranges: ShardRanges, *, verified: bool = True) -> Ref | None:
        """An example's value, ready to be decoded, or None if it has none. Only a whole value can be verified."""
        variant = self.variant.item(place)
        if variant == MISSING:
            return None
        if variant == BROKEN:
            pick, row = self._row(place)
            raise ExampleError(pick.index.complaint(pick.field, row))
        field, form = self.variants[variant]
        length = self.length.item(place)
        shard = self.shard.item(place)
        if self.picks[shard].refs.copies:
            return Ref(self._copies.get(place), length, form)
        blob = Blob(ranges[shard], self.offset.item(place), self.size.item(place))
        checksum = self.checksum.item(place)
        ref = Ref(blob, length, form, self.skip.item(place), checksum=checksum, gzip=self.gzip.item(place))
        if link := self.links.get(place):
            return reopened(link, ref, field)
        return ref.opened(verified=verified)

    def load(self, place: int, ranges: ShardRanges) -> Any:
        """An example's decoded value, or its field's default."""
        ref = self.ref(place, ranges)
        if ref is None:
            return self._copies.get(place)
        return self.variants[self.variant.item(place)].field.load(ref)

    def damaged(self, places: Ints, ranges: ShardRanges) -> Iterator[int]:
        """Which of these values do not match their checksums, by their number in `places`."""
        columns = (self.shard, self.offset, self.size, self.checksum)
        values = zip(*(column[places].tolist() for column in columns), strict=True)
        for at, (shard, offset, size, checksum) in enumerate(values):
            if checksum != NO_CHECKSUM and not is_intact(checksum, ranges[shard].read(offset, size)):
                yield at

    def report_stale_length(self, place: int) -> None:
        pick, row = self._row(place)
        if pick.index.on_stale_length:
            pick.index.on_stale_length(row)


def each_ref(pick: Pick, *, verified: bool) -> Iterator[Ref | ExampleError | None]:
    """One shard's values, outside any batch. Each must be read before the next is asked for."""
    turns = np.arange(len(pick.rows))
    values = Values([replace(pick, places=turns)], len(turns))
    needs = values.needs(turns, turns)
    buffer = Buffer(needs)
    ranges = buffer.ranges(needs)
    for turn in turns.tolist():
        try:
            yield values.ref(turn, ranges, verified=verified)
        except ExampleError as error:
            yield error
        buffer.finish(turn)
