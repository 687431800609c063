"""A pass over the data: which step gets which batch."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from streambatch.arrays import Floats, Ints
from streambatch.errors import OptionError
from streambatch.plan.batches import Batcher, Mixing
from streambatch.plan.deal import Deal, Places, turns_of
from streambatch.plan.integers import run_edges, seed_of
from streambatch.plan.jobs import Batches, Job
from streambatch.plan.recipe import UNEVEN_TAILS, Budget
from streambatch.plan.rows import Rows
from streambatch.plan.sizing import Sizing
from streambatch.plan.windows import Tally

_OVERFILL = 1.25  # By which a window may exceed the buffer before it is read in several portions.


def steps_for(batches: int, budget: Budget, steps_before: int = 0) -> int:
    """The steps over all ranks. Together with its steps before, a rank's come to a multiple."""
    if budget.tail in UNEVEN_TAILS:
        return batches
    if budget.tail == "drop":
        steps = batches // budget.world_size
        surplus = (steps_before + steps) % budget.step_multiple
        return max(steps - surplus, 0) * budget.world_size
    steps = turns_of(batches, budget.world_size, 0)
    lacking = -(steps_before + steps) % budget.step_multiple
    return (steps + lacking) * budget.world_size


class Pass(ABC):
    """Some windows, whose batches are evened out over the ranks."""

    def __init__(self, number: int, batcher: Batcher, sizing: Sizing, mixing: Mixing | None = None) -> None:
        self.number = number
        self.batcher = batcher
        self.sizing = sizing
        self.mixing = mixing
        self.steps_before = 0  # Those of a pass that this one is the rest of.
        self._latest: tuple[int, Batches] | None = None

    @property
    @abstractmethod
    def total(self) -> int:
        """The steps over all ranks."""

    @property
    @abstractmethod
    def tally(self) -> Tally:
        """Of all windows."""

    @abstractmethod
    def rows(self, window: int) -> tuple[Rows, int]:
        """With the seed that they are cut by."""

    @property
    @abstractmethod
    def rowless(self) -> Counter[str]:
        """What has no row at all, by reason."""

    def _counted_batches(self, window: int) -> int:
        """The batches that were counted in a window."""
        return int(self.tally.batches[window])

    def _places(self) -> Places:
        return Places.of(self.tally.split_to(self.total))

    def steps(self, rank: int) -> int:
        return turns_of(self.total, self.batcher.budget.world_size, rank)

    @cached_property
    def deal(self) -> Deal:
        recipe = self.batcher.recipe
        return Deal(
            places=self._places(),
            total=self.total,
            world_size=self.batcher.budget.world_size,
            in_order=recipe.in_order,
            mix_costs=self._costs if self.mixing else None,
            seed=seed_of(recipe.seed, "deal", recipe.drawn_as(self.number), self.steps_before),
        )

    def finished(self, window: int, rows: Rows, seed: int) -> Batches:
        """The batches of a window that has these rows, in the order of their places."""
        batches = self.batcher.cut(rows, seed)
        if len(batches) != self._counted_batches(window):
            raise OptionError("Planning the same rows twice gave other batches. Make limit functions deterministic.")
        count = min(max(len(self.deal.places.of_window(window)), len(batches)), len(batches.order))
        return self.batcher.finish(batches, count, self.deal.window_seed(window), self.mixing)

    def batches(self, window: int) -> Batches:
        latest = self._latest
        if latest is None or latest[0] != window:
            latest = self._latest = window, self.finished(window, *self.rows(window))
        return latest[1]

    def _costs(self, window: int) -> Ints | Floats:
        return self.batches(window).costs()

    def stand_in(self, number: int) -> Job:
        """The batch of a step past the end of the list."""
        places = self.deal.places
        place = number % places.end
        window = places.window_at(place)
        batches = self.batches(window)
        return batches[(place - places.of_window(window).start) % len(batches)].stand_in()

    def _jobs(self, window: int, places: list[int]) -> list[Job]:
        if window == self.deal.places.windows:
            return list(map(self.stand_in, places))
        batches = self.batches(window)
        count = len(batches)
        return [batches[place] if place < count else batches[place % count].stand_in() for place in places]

    def _divided(self, jobs: list[Job]) -> Iterator[list[Job]]:
        """A window may sort more rows than a reader should hold."""
        frames = np.array([job.rows.frames.sum() for job in jobs])
        count = int(frames.sum() / (self.sizing.held_frames * _OVERFILL)) + 1
        portion = (np.cumsum(frames) - frames) * count // frames.sum()
        edges = run_edges(portion).tolist()
        return map(jobs.__getitem__, map(slice, edges, edges[1:]))

    def portions(self, rank: int, workers: int, step: int, stop: int) -> Iterator[list[Job]]:
        """The batches of steps `step`, `step + workers`, ... before `stop`, a buffer's worth at a time."""
        for window, places in self.deal.shares(rank, workers, step, stop):
            yield from self._divided(self._jobs(window, places.tolist()))

    def neighbours(self, job: Job) -> Iterator[Job]:
        """Every batch of the pass, in a fixed order: where to find a row to repeat when `job` has none left."""
        windows = np.roll(np.arange(self.deal.places.windows), -int(job.rows.tag[0]))
        for window in windows.tolist():
            batches = self.batches(window)
            yield from (batches[place] for place in range(len(batches)))

    def _repeated(self) -> int:
        places = self.deal.places
        unsplit = np.maximum(np.diff(places.edges) - self.tally.pieces, 0)
        return max(self.total - places.end, 0) + int(unsplit.sum())

    def _undealt(self) -> int:
        """The rows of the batches that get no step."""
        edges = self.deal.places.edges
        dealt = np.diff(np.minimum(edges, self.total))
        rows = 0
        for window in np.flatnonzero(dealt < np.maximum(np.diff(edges), self.tally.batches)).tolist():
            rows += int(self.batches(window).sizes[dealt[window] :].sum())
        return rows

    def counts(self) -> Counter[str]:
        """The rows that this pass leaves out or repeats, over all ranks, by reason."""
        counts = Counter(
            oversize=int(self.tally.oversize.sum()),
            random_drop=int(self.tally.random_drop.sum()),
            repeated=self._repeated(),
            tail=self._undealt() + int(self.tally.short.sum()),
        )
        return counts + self.rowless
