"""One table as an endless series of laps, with the copies and the groups that its examples ask for."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import OptionError
from streambatch.plan.integers import (
    below,
    ceil_div,
    draw,
    edges_of,
    even_draw,
    permutation,
    places_in_runs,
    ranks,
    run_edges,
    seed_of,
    spread,
    stable_order,
)
from streambatch.plan.laps import BlockLap, ExampleLap, GrainLap, Lap, ListedLap, tracts_of
from streambatch.plan.numbering import Numbering
from streambatch.plan.rows import Rows

_ONE = 2**32  # Repeats are held as whole numbers, in parts of this.
_MOST_COPIES = 500_000_000  # In a lap. Each takes some tens of bytes while the lap is ordered.
_SMALL_ROWS = 1024
_TIME_BITS = 31


class Grain(NamedTuple):
    """How a lap keeps rows together."""

    rows: int  # So many neighbours.
    piece: int = 0  # At least so many of one group, if groups are gathered.


class Series:
    def __init__(self, numbering: Numbering) -> None:
        self.numbering = numbering
        self.is_ranged = bool(numbering.alone.all())
        self._recipe = numbering.recipe
        self._tracts: dict[int, Ints] = {}
        if numbering.table.repeats is not None and self.lap_rows > _MOST_COPIES:
            raise OptionError(f"repeat= asks for {self.lap_rows:,.0f} rows, over {_MOST_COPIES:,}. Scale it down.")

    @cached_property
    def _examples(self) -> Ints:
        return self.numbering.examples(np.arange(len(self.numbering)))

    @cached_property
    def repeats(self) -> Ints | None:
        """Of each row, in parts of 2**32."""
        repeats = self.numbering.table.repeats
        return None if repeats is None else np.rint(repeats[self._examples] * _ONE).astype(np.int64)

    @cached_property
    def lap_rows(self) -> float:
        """On average."""
        if self.repeats is None:
            return len(self.numbering)
        return int((self.repeats // _ONE).sum()) + int((self.repeats % _ONE).sum()) / _ONE

    @cached_property
    def most_copies(self) -> int:
        return 1 if self.repeats is None else ceil_div(int(self.repeats.max(initial=0)), _ONE)

    @cached_property
    def laps_differ(self) -> bool:
        """Whether they do so in the rows that they hold."""
        return self.repeats is not None and bool((self.repeats % _ONE).any())

    def sample(self, count: int) -> Rows:
        """Up to so many of the longest rows, each as likely as it is in a lap."""
        if self.repeats is None:
            return self.numbering.sample(count)
        ends = np.cumsum(self.repeats / _ONE)
        picks = draw(0, np.arange(min(len(ends), count))) / _ONE * ends[-1]
        return self.numbering.longest(np.searchsorted(ends, picks, "right"))

    def total(self, value_of: Callable[[Rows], Ints]) -> float:
        """The sum of some value over the rows of an average lap."""
        numbering = self.numbering
        if self.repeats is None:
            return sum(int(value_of(rows).sum()) for rows in numbering.all_longest())
        repeats = self.repeats / _ONE
        return sum(int(np.rint(value_of(rows) * repeats[rows.tag]).sum()) for rows in numbering.all_longest())

    @cached_property
    def block_visits(self) -> Ints:
        """How often a lap reads each block that must be read whole."""
        if self.repeats is None or not len(self.repeats):
            return np.ones(len(self.numbering.block_bytes), np.int64)
        return ceil_div(np.maximum.reduceat(self.repeats, self.numbering.blocks[:-1]), _ONE)

    @cached_property
    def _phases(self) -> Ints:
        """They are even over like examples, so that all laps have nearly the same size and cost."""
        table = self.numbering.table
        assert table.repeats is not None
        lead = table.lengths[0] if table.lengths else np.zeros(len(table))
        kept = np.ones(len(table), bool) if table.keep is None else table.keep
        place = np.empty(len(table), np.int64)
        place[np.lexsort((lead, table.repeats, kept))] = np.arange(len(table))
        return even_draw(seed_of(self._recipe.seed, "repeat"), place)[self._examples]

    def _copies(self, repeats: Ints, number: int) -> Ints:
        """Of each row in one lap. Over any run of laps they are within one of its share."""
        fraction = (repeats % _ONE).astype(np.uint64)
        owed = (fraction * np.uint64(number % _ONE) + self._phases.astype(np.uint64)) % np.uint64(_ONE)
        return np.asarray(repeats // _ONE + (owed + fraction >= _ONE))

    def units(self, grain: Grain) -> Ints:
        """The edges of the runs of rows that a lap shuffles first."""
        if not self.is_ranged:
            return self.numbering.blocks
        if grain.rows not in self._tracts:
            self._tracts[grain.rows] = tracts_of(self.numbering.shards, grain.rows)
        return self._tracts[grain.rows]

    def _each_once(self, seed: int, grain: Grain) -> Lap:
        numbering = self.numbering
        count = len(numbering)
        if not self._recipe.shuffles_blocks:
            return BlockLap(numbering.blocks, numbering.block_bytes, None)
        is_global = self._recipe.shuffle == "examples"
        if count <= _SMALL_ROWS and (is_global or self.is_ranged):
            return ListedLap(permutation(seed, count))
        if is_global:
            return ExampleLap(count, seed)
        if not self.is_ranged:
            return BlockLap(numbering.blocks, numbering.block_bytes, seed)
        return GrainLap(self.units(grain), numbering.shards, grain.rows, seed)

    def _with_copies(self, ids: Ints, copies: Ints, seed: int) -> Ints:
        """A row's copies come at even distances through the lap, and its place among `ids` says where they start."""
        numbering = self.numbering
        block = np.searchsorted(numbering.blocks, ids, "right") - 1
        copies = copies[ids]
        # All rows of a block that is read whole go with the visits that its most repeated one needs.
        visits = np.where(numbering.alone[block], copies, self.block_visits[block])
        place = np.repeat(np.arange(len(ids)), copies)
        nth = places_in_runs(copies)
        offset = below(seed_of(seed, "visit"), ids, visits)
        visit = (nth * visits[place] + offset[place]) // copies[place]
        time = ((visit << _TIME_BITS) + (place << _TIME_BITS) // len(ids)) // visits[place]
        return np.asarray((ids[place] + nth * len(ids))[stable_order(time)])

    def _by_group(self, slots: Ints, groups: Ints, piece: int, seed: int) -> Lap:
        """Each group's rows, in the order in which they came, make pieces, and the pieces are shuffled."""
        group = groups[self._examples[slots % len(self.numbering)]]
        order = stable_order(group)
        sizes = np.diff(run_edges(group[order]))
        counts = np.maximum(sizes // piece, 1)
        starts = np.repeat(edges_of(sizes)[:-1], counts) + piece * places_in_runs(counts)
        sizes = np.diff(starts, append=len(slots))
        turn = permutation(seed_of(seed, "pieces"), len(starts)) if self._recipe.shuffle else ranks(starts)
        return ListedLap(slots[order[spread(starts[turn], sizes[turn])]], edges_of(sizes[turn]))

    def lap(self, number: int, seed: int, grain: Grain) -> Lap:
        """Its `number` decides how many copies it has of each row, and `seed` their order."""
        lap = self._each_once(seed, grain)
        if self.repeats is not None and len(lap):
            lap = ListedLap(self._with_copies(lap.slots(0, len(lap)), self._copies(self.repeats, number), seed))
        groups = self.numbering.table.groups
        if grain.piece and groups is not None and self.is_ranged and len(lap):
            return self._by_group(lap.slots(0, len(lap)), groups, grain.piece, seed)
        return lap

    def rows(self, slots: Ints, tags: Ints, *, seed: int, crop_seed: int) -> Rows:
        ids = slots if self.repeats is None else slots % len(self.numbering)
        return self.numbering.drawn(ids, tags, seed=seed, crop_seed=crop_seed)
