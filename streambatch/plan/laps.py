"""The order in which one lap goes through a table's rows.

A lap gives *slots*. A row's slot is its number, plus the table's number of rows for each earlier copy of it.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.integers import (
    below,
    ceil_div,
    draw,
    edges_of,
    permutation,
    permuted,
    places_in_runs,
    ranks,
    seed_of,
    spread,
    stable_order,
)

SECTION_ROWS = 1 << 18

# The shards that are read at one time. Each has its index open, and opening one takes longer than reading some rows.
OPEN_SHARDS = 256
_LEAST_OPEN_SHARDS = 16
OPEN_ROWS = 32_000_000

_LEAST_TRACT_ROWS = 64
_MOST_TRACTS = 500_000  # Every reader shuffles them all.


def sections_of(rows: int) -> int:
    return max(round(rows / SECTION_ROWS), 1)


def _evenly(low: Ints | int, high: Ints | int, count: int) -> Ints:
    """The starts of `count` equal parts of each range."""
    sizes = np.atleast_1d(high - low)
    return np.asarray(np.atleast_1d(low)[:, None] + sizes[:, None] * np.arange(count) // count).ravel()


def _balanced(weights: Ints, count: int) -> Ints:
    """The edges of `count` runs of these items that weigh about the same."""
    before = edges_of(weights)
    middles = before[:-1] + weights / 2
    marks = np.arange(1, count) * (int(before[-1]) / count)
    return np.concatenate([[0], np.searchsorted(middles, marks), [len(weights)]])


class Runs(NamedTuple):
    """Ranges of slots, one after another."""

    starts: Ints
    edges: Ints  # The place at which each starts, and the end.

    def slots(self, low: int, high: int) -> Ints:
        first = np.searchsorted(self.edges, low, "right") - 1
        last = max(np.searchsorted(self.edges, high), first)
        bounds = self.edges[first : last + 1].clip(low, high)
        skipped = bounds[:-1] - self.edges[first:last]
        return spread(self.starts[first:last] + skipped, np.diff(bounds))


class Lap(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def slots(self, low: int, high: int) -> Ints:
        """Those at these places."""

    def window_edges(self, parts: int, windows: int) -> Ints:
        """The places between windows, for so many parts that each have so many of them."""
        return np.append(_evenly(0, len(self), parts * windows), len(self))

    def costs_before(self, places: Ints, unit_costs: Ints) -> Ints:
        """What the rows before some edges of parts cost, given the cost of each unit that it shuffles."""
        return places


class ListedLap(Lap):
    """`pieces` are the edges of runs that a window should hold whole."""

    def __init__(self, slots: Ints, pieces: Ints | None = None) -> None:
        self._slots = slots
        self._pieces = pieces

    def __len__(self) -> int:
        return len(self._slots)

    def slots(self, low: int, high: int) -> Ints:
        return self._slots[low:high]

    def window_edges(self, parts: int, windows: int) -> Ints:
        if self._pieces is None:
            return super().window_edges(parts, windows)
        return self._pieces[_balanced(np.diff(self._pieces), parts * windows)]


class ExampleLap(Lap):
    """A shuffle of single rows that takes no memory."""

    def __init__(self, count: int, seed: int) -> None:
        self._count = count
        self._seed = seed

    def __len__(self) -> int:
        return self._count

    def slots(self, low: int, high: int) -> Ints:
        return permuted(self._seed, np.arange(low, high), self._count)


class _OfUnits(Lap):
    """Takes runs of neighbouring rows in some `order`. `units` are their edges."""

    def __init__(self, units: Ints, order: Ints) -> None:
        self._order = order
        self._runs = Runs(units[order], edges_of(np.diff(units)[order]))

    def __len__(self) -> int:
        return int(self._runs.edges[-1])

    def costs_before(self, places: Ints, unit_costs: Ints) -> Ints:
        return edges_of(unit_costs[self._order])[np.searchsorted(self._runs.edges, places)]


class BlockLap(_OfUnits):
    """Whole blocks, for storage that must be read so. With no seed they come as they are stored."""

    def __init__(self, blocks: Ints, block_bytes: Ints, seed: int | None) -> None:
        count = len(block_bytes)
        super().__init__(blocks, np.arange(count) if seed is None else permutation(seed, count))
        self._block_bytes = block_bytes

    def slots(self, low: int, high: int) -> Ints:
        return self._runs.slots(low, high)

    def window_edges(self, parts: int, windows: int) -> Ints:
        return self._runs.edges[_balanced(self._block_bytes[self._order], parts * windows)]


def tracts_of(shards: Ints, grain: int) -> Ints:
    """The edges of runs of rows, none of which spans two shards."""
    rows = max(_LEAST_TRACT_ROWS, 2 * grain, int(shards[-1]) // _MOST_TRACTS)
    counts = ceil_div(np.diff(shards), rows)
    return np.append(np.repeat(shards[:-1], counts) + rows * places_in_runs(counts), shards[-1])


def _shard_turns(shards: Ints, seed: int) -> Ints:
    """Divides the shards at random into as few sets as can each be open at once."""
    count = len(shards) - 1
    rows = int(shards[-1])
    turns = max(ceil_div(count, OPEN_SHARDS), ceil_div(rows, OPEN_ROWS))
    turns = max(min(turns, count // _LEAST_OPEN_SHARDS, sections_of(rows)), 1)
    return ranks(draw(seed, np.arange(count))) * turns // count


class GrainLap(_OfUnits):
    """Shuffles tracts into sections, and then each section in runs of `grain` rows, which start anew in each lap.

    So a place is found without shuffling all of a large corpus, and only some shards are read at a time.
    """

    def __init__(self, tracts: Ints, shards: Ints, grain: int, seed: int) -> None:
        turn = _shard_turns(shards, seed_of(seed, "shards"))[np.searchsorted(shards, tracts[:-1], "right") - 1]
        super().__init__(tracts, stable_order(turn, draw(seed, np.arange(len(turn)))))
        self._grain = grain
        self._seed = seed
        self._sections = _balanced(np.diff(self._runs.edges), sections_of(len(self)))  # In tracts.
        self._section_edges = self._runs.edges[self._sections]
        self._latest: tuple[int, Runs] | None = None

    def _shuffled(self, section: int) -> Runs:
        low, high = self._sections[section : section + 2]
        starts = self._runs.starts[low:high]
        sizes = np.diff(self._runs.edges[low : high + 1])
        lacking = below(seed_of(self._seed, "edges"), starts, self._grain)  # From each tract's first run.
        counts = ceil_div(sizes + lacking, self._grain)
        tract = np.repeat(np.arange(len(starts)), counts)
        offsets = self._grain * places_in_runs(counts) - lacking[tract]
        ends = np.minimum(offsets + self._grain, sizes[tract])
        offsets = np.maximum(offsets, 0)
        order = permutation(seed_of(self._seed, "section", section), len(tract))
        return Runs((starts[tract] + offsets)[order], self._runs.edges[low] + edges_of((ends - offsets)[order]))

    def slots(self, low: int, high: int) -> Ints:
        parts: list[Ints] = [np.zeros(0, np.int64)]
        while low < high:
            section = int(np.searchsorted(self._section_edges, low, "right")) - 1
            if self._latest is None or self._latest[0] != section:
                self._latest = section, self._shuffled(section)
            end = min(high, int(self._section_edges[section + 1]))
            parts.append(self._latest[1].slots(low, end))
            low = end
        return np.concatenate(parts)

    def window_edges(self, parts: int, windows: int) -> Ints:
        sections = len(self._sections) - 1
        edges = self._section_edges[np.arange(parts + 1) * sections // parts]
        return np.append(_evenly(edges[:-1], edges[1:], windows), len(self))
