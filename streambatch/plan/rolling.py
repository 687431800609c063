"""Plans a stream window by window, with no knowledge of what is still to come."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.batches import LEAST_WINDOW_BYTES, Batcher
from streambatch.plan.integers import permutation, seed_of
from streambatch.plan.jobs import Batches, Job
from streambatch.plan.numbering import Numbering
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Rows
from streambatch.plan.table import Table

# The first window is small, so that reading starts at once. Each later one may be twice the one before.
_FIRST_BYTES = 8 << 20
_FIRST_EXAMPLES = 256
_MOST_DOUBLINGS = 32
_SAMPLE_ROWS = 2048
ONE_BLOCK = 2**62  # A block size that no window reaches.


@dataclass(frozen=True)
class Rolled:
    """What one window of a stream comes to."""

    jobs: list[Job]
    carried: list[int]  # The examples whose rows wait. They must open the next window, in this order.
    dropped: Counter[str]


class Roller:
    """One reader's pass over a stream. Rows that leave a batch unfinished wait for the next window."""

    def __init__(self, budget: Budget, seed: int) -> None:
        self._budget = budget
        self._seed = seed
        self._full_bytes: float = budget.buffer_bytes or LEAST_WINDOW_BYTES
        self._full_examples = math.inf
        self._windows = 0
        self._waiting: Rows | None = None
        self._carried = 0
        self.rows_seen = 0

    @property
    def _growth(self) -> int:
        return 1 << min(self._windows, _MOST_DOUBLINGS)

    @property
    def most_bytes(self) -> float:
        """Of the next window, with the carried examples."""
        return min(self._full_bytes, _FIRST_BYTES * self._growth)

    @property
    def most_examples(self) -> float:
        """Of the next window, with the carried ones."""
        return self._carried + min(self._full_examples, _FIRST_EXAMPLES * self._growth)

    def roll(self, recipe: Recipe, table: Table, sizes: Ints, name: Callable[[int], str], *, last: bool) -> Rolled:
        """Plans the next window, whose examples are those of `table` and take `sizes` bytes."""
        seed = seed_of(self._seed, self._windows)
        self._windows += 1
        rows, dropped = self._rows(recipe, table, name)
        if not len(rows):
            return Rolled([], [], dropped)
        batcher = Batcher(recipe, self._budget, rows[:: len(rows) // _SAMPLE_ROWS + 1], name, may_drop=last)
        self._full_bytes, full_rows = batcher.window_size(int(sizes.sum()) / len(rows))
        self._full_examples = max(full_rows * len(table) // len(rows), 1)
        batches = batcher.cut(rows, self._seed)
        dropped["oversize"] += len(batches.oversize)
        dropped["tail"] += len(batches.short)
        carried: list[int] = []
        if not last:
            batches, carried = self._hold_back(batcher, batches, sizes)
        batches = batcher.finish(batches, len(batches), seed)
        places = range(len(batches)) if recipe.in_order else permutation(seed, len(batches)).tolist()
        return Rolled([batches[place] for place in places], carried, dropped)

    def _rows(self, recipe: Recipe, table: Table, name: Callable[[int], str]) -> tuple[Rows, Counter[str]]:
        """The waiting rows and those of the new examples, and what is left out of the latter."""
        keep = np.arange(len(table)) >= self._carried
        if table.keep is not None:
            keep &= table.keep
        seed = seed_of(self._seed, self.rows_seen)
        table = replace(table, keep=keep)
        numbering = Numbering(table, recipe, seed=seed, target=ONE_BLOCK, name=name)
        ids = np.arange(len(numbering))
        rows = numbering.drawn(ids, ids + self.rows_seen, seed=self._seed, crop_seed=self._seed)
        self.rows_seen += len(ids)
        gone = rows.dropped(self._seed, recipe.drop)
        dropped = numbering.dropped + Counter(random_drop=int(gone.sum()))
        waiting = self._waiting
        if waiting is None:
            return rows[~gone], dropped
        if table.groups is not None:  # Each window numbers its groups anew.
            waiting = waiting.but(group=table.groups[waiting.example])
        return Rows.join([waiting, rows[~gone]]), dropped

    def _hold_back(self, batcher: Batcher, batches: Batches, sizes: Ints) -> tuple[Batches, list[int]]:
        """Takes each group's last batch out, to wait for more rows, unless those would fill half the buffer."""
        waits = batcher.last_of_their_kind(batches)
        waiting = batches.rows[np.sort(batches.take(np.flatnonzero(waits)).order)]
        examples = np.unique(waiting.example)
        if sizes[examples].sum() * 2 > self._full_bytes:
            self._waiting = waiting[:0]
            self._carried = 0
            return batches, []
        self._waiting = waiting.but(example=np.searchsorted(examples, waiting.example))
        self._carried = len(examples)
        return batches.take(np.flatnonzero(~waits)), examples.tolist()
