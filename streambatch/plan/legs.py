"""A pass over the data, or what is left of one, evened out over the ranks."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import OptionError
from streambatch.plan.batches import Batches, Job
from streambatch.plan.deal import Deal
from streambatch.plan.integers import edges_of, seed_of
from streambatch.plan.planner import BATCHES, OVERSIZE, PIECES, RANDOM_DROP, Draw, Planner
from streambatch.plan.rows import Rows
from streambatch.plan.windows import Windows


def total_steps(planner: Planner, batches: int, done: int = 0) -> int:
    """The steps over all ranks for this many batches. With `done` earlier steps, a rank's come to a multiple."""
    budget = planner.budget
    if budget.tail == "uneven":
        return batches
    if budget.tail == "drop":
        steps = batches // budget.world_size
        return max(steps - (done + steps) % budget.step_multiple, 0) * budget.world_size
    steps = -(-batches // budget.world_size)
    return (steps + -(done + steps) % budget.step_multiple) * budget.world_size


@dataclass(frozen=True)
class Stop:
    """A leg that was left after `steps` steps with `workers` workers."""

    leg: "Leg"
    workers: int
    steps: int

    @cached_property
    def served(self) -> list[Ints]:
        """For each window, which of its batches were handed out."""
        return np.split(self.leg.deal.served(self.workers, self.steps), edges_of(self.leg.deal.sizes)[1:-1])


class Leg:
    """Pass `number` under one budget. After a `stop`, it holds the rows which that leg did not hand out."""

    def __init__(self, planner: Planner, number: int, stop: Stop | None = None) -> None:
        self.planner, self.number, self.stop = planner, number, stop
        self.root: Leg = stop.leg.root if stop else self
        self.done: int = stop.leg.done + stop.steps if stop else 0
        self.history: list[object] = []
        if stop:
            before = stop.leg.planner
            settings = vars(replace(before.budget, limits=()))
            self.history = [*stop.leg.history, [before.saved_limits, settings, stop.workers, stop.steps]]

    @cached_property
    def total(self) -> int:
        if self.stop:
            return total_steps(self.planner, int(self._tally[BATCHES].sum()), self.done)
        total = total_steps(self.planner, self.planner.batches)
        if not total:
            budget = self.planner.budget
            raise OptionError(
                f"tail='drop' leaves zero steps: there are {self.planner.batches} batches for {budget.world_size} "
                f"rank(s) and step_multiple={budget.step_multiple}. Use tail='split', or lower the limits."
            )
        return total

    def steps(self, rank: int) -> int:
        return -(-(self.total - rank) // self.planner.budget.world_size)

    @cached_property
    def _draw(self) -> Draw:
        if self.stop:
            return self.root._draw
        return self.planner.choose(self.number, max(self.total, self.planner.batches))

    @cached_property
    def windows(self) -> Windows:
        return self.root.windows if self.stop else self.planner.windows(self._draw)

    @cached_property
    def _progress(self) -> tuple[Ints, Ints]:
        """For each window: whether no earlier leg has touched it, and whether they have finished it."""
        if not self.stop:
            return np.ones(len(self.windows), bool), np.zeros(len(self.windows), bool)
        served, (fresh, _) = self.stop.served, self.stop.leg._progress
        finished = np.array([batches.all() for batches in served])
        return fresh & ~finished & ~np.array([batches.any() for batches in served]), finished

    def _rows(self, window: int) -> Rows:
        if not self.stop or self._progress[0][window]:
            return self.root.planner.rows(self.windows, window, window + 1)[0]
        batches = self.stop.leg.window(window)
        return Rows.join([batches.rows_at(np.flatnonzero(~self.stop.served[window])), batches.oversize])

    @cached_property
    def _tally(self) -> Ints:
        if not self.stop:
            return self.planner.tally(self._draw)
        before = self.stop.leg._tally

        def compute() -> Ints:
            fresh, finished = self._progress
            tally = self.planner.tally_windows(self.windows, np.flatnonzero(fresh), self.root.planner)
            for window in np.flatnonzero(~fresh & ~finished).tolist():
                tally[:, [window]] = self.planner.tally_rows(self._rows(window), self._draw.seed, np.zeros(1, int))
            tally[OVERSIZE, finished], tally[RANDOM_DROP] = before[OVERSIZE, finished], before[RANDOM_DROP]
            return tally

        return self.planner.remember([self.number, self.history], compute)

    @cached_property
    def deal(self) -> Deal:
        """Splits batches until there is one for every step, taking from each window as it has rows to spare."""
        recipe, sizes = self.planner.recipe, self._tally[BATCHES]
        spare = edges_of(self._tally[PIECES] - sizes)
        extra = min(max(self.total - int(sizes.sum()), 0), int(spare[-1]))
        if extra:
            sizes = sizes + np.diff(spare * extra // spare[-1])
        seed = seed_of(recipe.seed, "deal", self.number if recipe.shuffle else 0, self.done)
        return Deal(
            sizes,
            self.total,
            self.planner.budget.world_size,
            recipe.in_order,
            self._costs if self.planner.mix else None,
            seed,
        )

    def window(self, window: int) -> Batches:
        arranged = self.planner.batcher.arrange(self._rows(window), self._draw.seed)
        if len(arranged) != self._tally[BATCHES, window]:
            raise OptionError("Planning the same rows twice gave other batches. Make limit functions deterministic.")
        return Batches(
            self.planner.batcher,
            arranged,
            int(self.deal.sizes[window]),
            self.deal.window_seed(window),
            corpora=len(self.planner.items),
        )

    def _costs(self, window: int) -> Ints:
        return self.window(window).costs()

    def _stand_in(self, number: int) -> Job:
        leg, starts = self, edges_of(self.deal.sizes)
        while not starts[-1] and leg.stop:  # Only steps to round off are left, so repeat what came before.
            leg = leg.stop.leg
            starts = edges_of(leg.deal.sizes)
        place = number % starts[-1]
        window = int(np.searchsorted(starts, place, "right")) - 1
        return leg.window(window)[place - starts[window]].stand_in()

    def shares(self, rank: int, workers: int, step: int, stop: int) -> Iterator[list[Job]]:
        """The batches of steps `step`, `step + workers`, ... before `stop`, a window's worth at a time."""
        for window, places in self.deal.shares(rank, workers, step, stop):
            if window == len(self.deal.sizes):
                yield [self._stand_in(place) for place in places]
            else:
                batches = self.window(window)
                yield [batches[place] for place in places]

    def neighbours(self, job: Job) -> Iterator[Job]:
        """Every other batch of the pass, in a fixed order: where to find a row to repeat when `job` has none left."""
        root = self.root
        for window in np.roll(np.arange(len(root.windows)), -int(job.rows.tag[0])).tolist():
            batches = root.window(window)
            yield from (batches[place] for place in range(len(batches)))

    def counts(self) -> Counter[str]:
        """The rows that this pass leaves out or repeats, over all ranks, by reason."""
        starts = edges_of(self.deal.sizes)
        counts = Counter({
            "oversize": int(self._tally[OVERSIZE].sum()),
            "random_drop": int(self._tally[RANDOM_DROP].sum()),
            "repeated": max(self.total - int(starts[-1]), 0) + self._repeated_before(),
        })  # fmt: skip
        for window in np.flatnonzero(starts[1:] > self.total).tolist():
            batches = self.window(window)
            counts["tail"] += len(batches.rows_at(np.arange(max(self.total - starts[window], 0), len(batches))))
        return counts + sum((laps.items.dropped for laps in self.windows.laps), Counter())

    def _repeated_before(self) -> int:
        if not self.stop:
            return 0
        deal = self.stop.leg.deal
        taken = sum(min(self.stop.steps, deal.steps(rank)) for rank in range(deal.world_size))
        return taken - sum(int(batches.sum()) for batches in self.stop.served) + self.stop.leg._repeated_before()
