"""A pass over the data: how many batches it has, which step gets which, and what is left of it after a stop."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Floats, Ints, Mask
from streambatch.errors import OptionError
from streambatch.plan.batches import Batches, Job
from streambatch.plan.deal import Deal, turns_of
from streambatch.plan.integers import edges_of, seed_of
from streambatch.plan.position import Stop
from streambatch.plan.rows import SLICE, Rows
from streambatch.plan.sampler import REMEMBER_ROWS, Sampler, Windows

_PROBES = 4  # The passes that settle the number of batches.
_MIX_PROBES = 16
_PROBE_ROWS = 200_000  # Over the first four probes. A large corpus has fewer probes.
_MIX_SPREAD = 16  # A bound on the variance that one window of a mix adds to the number of batches.
_TRIES = 8
_KEPT_TALLIES = 64

Remember = Callable[[int, Callable[[], Ints]], Ints]  # Computes the array with this key once for all processes.


class _Tally(NamedTuple):
    """What each window comes to."""

    batches: Ints
    pieces: Ints
    oversize: Ints
    random_drop: Ints

    @staticmethod
    def empty(windows: int) -> "_Tally":
        return _Tally(*np.zeros((len(_Tally._fields), windows), np.int64))

    @property
    def total(self) -> int:
        return int(self.batches.sum())

    def enter(self, batches: Batches, low: int, high: int) -> None:
        """Counts the batches that were cut from windows [low, high)."""
        window = batches.rows.window
        self.batches[low:high] = np.bincount(window[batches.firsts], minlength=high - low)
        self.pieces[low:high] = np.bincount(window, minlength=high - low)
        self.oversize[low:high] = np.bincount(batches.oversize.window, minlength=high - low)


class Passes:
    """All passes of one sampler. Each gets the same number of `batches`. `fingerprint` names the data and recipe."""

    def __init__(self, sampler: Sampler, fingerprint: Mapping[str, str], remember: Remember | None) -> None:
        self.sampler = sampler
        self._fingerprint = fingerprint
        self._remember = remember if sampler.pass_rows >= REMEMBER_ROWS else None
        self._tallies: dict[int, _Tally] = {}

    def whole(self, number: int) -> "Pass":
        return Pass(self, number)

    def rest(self, before: "Pass", stop: Stop) -> "Pass":
        """What a pass had not handed out by that stop, under the budget of these passes."""
        return _Rest(self, before, stop)

    def _remembered(self, what: object, compute: Callable[[], _Tally]) -> _Tally:
        budget = self.sampler.budget
        key = seed_of(self._fingerprint, self.sampler.batcher.saved_limits, budget.oversize, budget.buffer_bytes, what)
        if key not in self._tallies:
            if len(self._tallies) > _KEPT_TALLIES:
                self._tallies.clear()
            if self._remember:
                self._tallies[key] = _Tally(*self._remember(key, lambda: np.array(compute())))
            else:
                self._tallies[key] = compute()
        return self._tallies[key]

    def _tally_of(self, windows: Windows, which: Ints) -> _Tally:
        """Cuts these windows, about a slice of rows at a time, and keeps only the counts."""
        tally = _Tally.empty(len(windows))
        if not len(which):
            return tally
        slice_of = np.cumsum(windows.sizes)[which] // SLICE
        breaks = (np.diff(which) > 1) | (np.diff(slice_of) > 0)
        for run in np.split(which, np.flatnonzero(breaks) + 1):
            low = int(run[0])
            high = int(run[-1]) + 1
            rows = windows.rows(low, high)
            kept = np.diff(np.searchsorted(rows.window, np.arange(high - low + 1)))
            tally.random_drop[low:high] = windows.sizes[low:high] - kept
            tally.enter(self.sampler.batcher.cut(rows, windows.seed), low, high)
        return tally

    def _tally(self, number: int, seed: int) -> _Tally:
        def compute() -> _Tally:
            windows = self.sampler.windows(number, seed)
            return self._tally_of(windows, np.arange(len(windows)))

        # Outside a mix, the number only moves crops, which changes no length.
        part_of_mix = self.sampler.recipe.drawn_as(number) if self.sampler.is_mix else 0
        return self._remembered([part_of_mix, seed], compute)

    def _seed(self, number: int, attempt: int = 0) -> int:
        recipe = self.sampler.recipe
        return seed_of(recipe.seed, recipe.drawn_as(number), attempt)

    @property
    def _wanted_probes(self) -> int:
        recipe = self.sampler.recipe
        if not recipe.shuffle:
            return 1
        if self.sampler.is_mix:
            return _MIX_PROBES
        return _PROBES if recipe.lengths_vary or recipe.ordering != "stored" else 1

    @cached_property
    def batches(self) -> int:
        """The most batches that the first few passes would have, with a margin where so few cannot show the spread."""
        wanted = self._wanted_probes
        affordable = max(wanted * _PROBE_ROWS // int(_PROBES * self.sampler.pass_rows + 1), 1)
        probes = [self._tally(number, self._seed(number)) for number in range(min(wanted, affordable))]
        counts = [probe.total for probe in probes]
        if not max(counts):
            raise OptionError(
                "Every row is skipped, so an epoch would have zero steps. Raise the limits, or lower drop=."
            )
        return max(counts) + min(self._margin(counts), int(probes[0].pieces.sum()) // 2)

    def _margin(self, counts: list[int]) -> int:
        sampler = self.sampler
        too_few = len(counts) < self._wanted_probes
        if sampler.is_mix and sampler.recipe.shuffle:  # No redraw changes what a pass of a mix holds.
            unseen = math.isqrt(sampler.window_count * _MIX_SPREAD) if too_few else 0
            return max(counts) - min(counts) + unseen + 1
        all_are_full = sampler.batcher.fixed_rows is not None and sampler.tables[0].groups is None
        if too_few and (sampler.recipe.lengths_vary or not all_are_full):
            return math.isqrt(sampler.window_count // len(counts))
        return 0

    def _choose_seed(self, number: int, most: int) -> int:
        """A seed that gives pass `number` at most `most` batches: its own if one is found, else the first probe's."""
        counts = {}
        for attempt in range(_TRIES if self.sampler.recipe.shuffle else 1):
            seed = self._seed(number, attempt)
            counts[seed] = self._tally(number, seed).total
            if 0 < counts[seed] <= most:
                return seed
        if self.sampler.is_mix:
            return min(counts, key=counts.__getitem__)
        return next(self._seed(probe) for probe in range(_PROBES) if self._tally(probe, self._seed(probe)).total)


class Pass:
    """One pass, evened out over the ranks."""

    def __init__(self, passes: Passes, number: int) -> None:
        self.number = number
        self._passes = passes
        self._sampler = passes.sampler
        self._whole = self
        self._steps_before = 0
        self._history: list[object] = []  # The stops before it, as JSON data.

    def _steps_for(self, batches: int) -> int:
        """The steps over all ranks. Together with its steps before, a rank's come to a multiple."""
        budget = self._sampler.budget
        if budget.tail == "uneven":
            return batches
        if budget.tail == "drop":
            steps = batches // budget.world_size
            surplus = (self._steps_before + steps) % budget.step_multiple
            return max(steps - surplus, 0) * budget.world_size
        steps = turns_of(batches, budget.world_size, 0)
        lacking = -(self._steps_before + steps) % budget.step_multiple
        return (steps + lacking) * budget.world_size

    @cached_property
    def _total(self) -> int:
        total = self._steps_for(self._passes.batches)
        if not total:
            budget = self._sampler.budget
            raise OptionError(
                f"tail='drop' leaves zero steps: there are {self._passes.batches} batches for {budget.world_size} "
                f"rank(s) and step_multiple={budget.step_multiple}. Use tail='split', or lower the limits."
            )
        return total

    def steps(self, rank: int) -> int:
        return turns_of(self._total, self._sampler.budget.world_size, rank)

    @cached_property
    def _seed(self) -> int:
        return self._passes._choose_seed(self.number, max(self._total, self._passes.batches))

    @cached_property
    def _windows(self) -> Windows:
        return self._sampler.windows(self.number, self._seed)

    @cached_property
    def _tally(self) -> _Tally:
        return self._passes._tally(self.number, self._seed)

    @cached_property
    def _untouched(self) -> Mask:
        """The windows that still hold all that the sampler put in."""
        return np.ones(len(self._windows), bool)

    def _rows(self, window: int) -> Rows:
        return self._windows.rows(window, window + 1)

    @cached_property
    def deal(self) -> Deal:
        """Splits batches until there is one for every step, taking from each window as it has rows to spare."""
        recipe = self._sampler.recipe
        sizes = self._tally.batches
        spare = edges_of(self._tally.pieces - sizes)
        extra = min(self._total - self._tally.total, int(spare[-1]))
        if extra > 0:
            sizes = sizes + np.diff(spare * extra // spare[-1])
        return Deal(
            sizes=sizes,
            total=self._total,
            world_size=self._sampler.budget.world_size,
            in_order=recipe.in_order,
            mix_costs=self._costs if self._sampler.is_mix else None,
            seed=seed_of(recipe.seed, "deal", recipe.drawn_as(self.number), self._steps_before),
        )

    def _batches(self, window: int) -> Batches:
        batcher = self._sampler.batcher
        batches = batcher.cut(self._rows(window), self._windows.seed)
        if len(batches) != self._tally.batches[window]:
            raise OptionError("Planning the same rows twice gave other batches. Make limit functions deterministic.")
        count = int(self.deal.sizes[window])
        return batcher.finish(batches, count, self.deal.window_seed(window), len(self._sampler.tables))

    def _costs(self, window: int) -> Ints | Floats:
        return self._batches(window).costs()

    def _stand_in(self, number: int) -> Job:
        """The batch of a step past the end of the list."""
        edges = self.deal.edges
        place = number % edges[-1]
        window = self.deal.window_at(place)
        return self._batches(window)[place - edges[window]].stand_in()

    def shares(self, rank: int, workers: int, step: int, stop: int) -> Iterator[list[Job]]:
        """The batches of steps `step`, `step + workers`, ... before `stop`, a window's worth at a time."""
        for window, places in self.deal.shares(rank, workers, step, stop):
            if window == len(self.deal.sizes):
                yield [self._stand_in(place) for place in places.tolist()]
            else:
                batches = self._batches(window)
                yield [batches[place] for place in places.tolist()]

    def neighbours(self, job: Job) -> Iterator[Job]:
        """Every batch of the pass, in a fixed order: where to find a row to repeat when `job` has none left."""
        windows = np.roll(np.arange(len(self._windows)), -int(job.rows.tag[0]))
        for window in windows.tolist():
            batches = self._whole._batches(window)
            yield from (batches[place] for place in range(len(batches)))

    def _repeated(self) -> int:
        return self._repeated_before() + max(self._total - int(self.deal.edges[-1]), 0)

    def _repeated_before(self) -> int:
        return 0

    def _tail(self) -> int:
        """The rows of the batches that get no step."""
        edges = self.deal.edges
        rows = 0
        for window in np.flatnonzero(edges[1:] > self._total).tolist():
            dealt = max(self._total - edges[window], 0)
            rows += int(self._batches(window).sizes[dealt:].sum())
        return rows

    def counts(self) -> Counter[str]:
        """The rows that this pass leaves out or repeats, over all ranks, by reason."""
        counts = Counter(
            oversize=int(self._tally.oversize.sum()),
            random_drop=int(self._tally.random_drop.sum()),
            repeated=self._repeated(),
            tail=self._tail(),
        )
        return counts + self._windows.dropped


class _Rest(Pass):
    """It keeps the windows of the pass before, takes out what was served, and cuts and deals anew."""

    def __init__(self, passes: Passes, before: Pass, stop: Stop) -> None:
        super().__init__(passes, before.number)
        self._before = before
        self._stop = stop
        self._whole = before._whole
        self._steps_before = before._steps_before + stop.steps
        limits = before._sampler.batcher.saved_limits
        settings = vars(replace(stop.budget, limits=()))
        self._history = [*before._history, [limits, settings, stop.workers, stop.steps]]

    @cached_property
    def _total(self) -> int:
        return self._steps_for(self._tally.total)

    @cached_property
    def _windows(self) -> Windows:
        return self._whole._windows

    @cached_property
    def _served(self) -> list[Mask]:
        """For each window, which of its batches the pass before handed out."""
        deal = self._before.deal
        return np.split(deal.served(self._stop.workers, self._stop.steps), deal.edges[1:-1])

    @cached_property
    def _finished(self) -> Mask:
        return np.array([served.all() for served in self._served])

    @cached_property
    def _untouched(self) -> Mask:
        begun = np.array([served.any() for served in self._served])
        return self._before._untouched & ~begun & ~self._finished

    def _rows(self, window: int) -> Rows:
        if self._untouched[window]:
            return super()._rows(window)
        batches = self._before._batches(window)
        waiting = batches.take(np.flatnonzero(~self._served[window]))
        return Rows.join([waiting.joined.rows, batches.oversize])

    @cached_property
    def _tally(self) -> _Tally:
        before = self._before._tally

        def compute() -> _Tally:
            tally = self._passes._tally_of(self._windows, np.flatnonzero(self._untouched))
            for window in np.flatnonzero(~self._untouched & ~self._finished).tolist():
                tally.enter(self._sampler.batcher.cut(self._rows(window), self._windows.seed), window, window + 1)
            tally.oversize[self._finished] = before.oversize[self._finished]
            return tally._replace(random_drop=before.random_drop)

        return self._passes._remembered([self.number, self._history], compute)

    def _stand_in(self, number: int) -> Job:
        if not self.deal.edges[-1]:  # Only steps to round off are left, so repeat what came before.
            return self._before._stand_in(number)
        return super()._stand_in(number)

    def _repeated_before(self) -> int:
        deal = self._before.deal
        taken = sum(min(self._stop.steps, deal.steps(rank)) for rank in range(deal.world_size))
        listed = sum(int(served.sum()) for served in self._served)
        return self._before._repeated_before() + taken - listed
