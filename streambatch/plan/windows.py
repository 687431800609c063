"""Some windows of rows, and what they come to when they are cut."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.batches import Batcher
from streambatch.plan.integers import edges_of
from streambatch.plan.jobs import Batches
from streambatch.plan.rows import SLICE, Rows


@dataclass(frozen=True)
class Windows:
    edges: Ints  # The place at which each starts, and the end.
    listed: Callable[[int, int], Rows]  # The rows between two of those places.
    seed: int  # Decides the order of the rows.
    drop: float
    drop_seed: int

    def __len__(self) -> int:
        return len(self.edges) - 1

    def rows(self, low: int, high: int) -> Rows:
        """The rows of windows [low, high) that the random drop leaves. Their `window` counts from `low`."""
        edges = self.edges[low : high + 1]
        rows = self.listed(int(edges[0]), int(edges[-1]))
        if high - low > 1:
            rows = rows.but(window=np.repeat(np.arange(high - low), np.diff(edges)))
        return rows[~rows.dropped(self.drop_seed, self.drop)] if self.drop else rows


class Tally(NamedTuple):
    """What each window comes to."""

    batches: Ints
    pieces: Ints
    oversize: Ints
    short: Ints
    random_drop: Ints

    @staticmethod
    def empty(windows: int) -> "Tally":
        return Tally(*np.zeros((len(Tally._fields), windows), np.int64))

    @staticmethod
    def of(windows: Windows, batcher: Batcher) -> "Tally":
        """Cuts about a slice of rows at a time, and keeps only the counts."""
        tally = Tally.empty(len(windows))
        breaks = np.flatnonzero(np.diff(windows.edges[1:] // SLICE)) + 1
        for run in np.split(np.arange(len(windows)), breaks) if len(windows) else ():
            low = int(run[0])
            high = int(run[-1]) + 1
            rows = windows.rows(low, high)
            kept = np.diff(np.searchsorted(rows.window, np.arange(high - low + 1)))
            tally.random_drop[low:high] = np.diff(windows.edges[low : high + 1]) - kept
            tally.enter(batcher.cut(rows, windows.seed), low, high)
        return tally

    @property
    def total(self) -> int:
        return int(self.batches.sum())

    def enter(self, batches: Batches, low: int, high: int) -> None:
        """Counts the batches that were cut from windows [low, high)."""
        count = high - low
        window = batches.rows.window[batches.firsts]
        self.batches[low:high] = np.bincount(window, minlength=count)
        self.pieces[low:high] = np.bincount(window, batches.sizes, minlength=count)
        self.oversize[low:high] = np.bincount(batches.oversize.window, minlength=count)
        self.short[low:high] = np.bincount(batches.short.window, minlength=count)

    def split_to(self, wanted: int) -> Ints:
        """The batches of each window, once they are split towards so many. Each gives as it has rows to spare."""
        spare = edges_of(self.pieces - self.batches)
        extra = min(wanted - self.total, int(spare[-1]))
        return self.batches + np.diff(spare * extra // spare[-1]) if extra > 0 else self.batches
