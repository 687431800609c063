"""What is left of a pass after a stop, under other settings."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Mask
from streambatch.plan.batches import Batcher
from streambatch.plan.jobs import Job
from streambatch.plan.passes import Pass, steps_for
from streambatch.plan.position import Stop
from streambatch.plan.rows import Rows
from streambatch.plan.windows import Tally

_KEPT_ROWS = 2_000_000

Recall = Callable[[Callable[[], Tally]], Tally]  # Counts once for all processes.


class _Leg(NamedTuple):
    """A pass, or the rest of one, as far as it was read."""

    read: Pass
    served: Mask  # By place.
    touched: Mask  # By window: whether any of its batches was served.
    finished: Mask
    repeats: int  # The steps that it filled with a repeated row.

    def reaches(self, window: int) -> bool:
        return bool(self.touched[window] or self.finished[window])

    def unserved(self, window: int, rows: Rows, seed: int) -> Rows:
        """What it leaves of a window that had these rows."""
        batches = self.read.finished(window, rows, seed)
        own = self.read.deal.places.of_window(window)
        served = np.flatnonzero(self.served[own.start : own.stop])
        waiting = batches.take(np.setdiff1d(np.arange(len(batches)), served, assume_unique=True)).joined.rows
        if self.finished[window]:
            return waiting
        return Rows.join([waiting, batches.oversize, batches.short])  # Other limits may take them.


class _Left(NamedTuple):
    """What a window still holds after so many legs."""

    legs: int
    rows: Rows
    seed: int


class _Replays:
    """All rests of a pass share it, so that each leg is replayed once and not once for every later one."""

    def __init__(self) -> None:
        self._left: OrderedDict[int, _Left] = OrderedDict()

    def take(self, window: int, most_legs: int) -> _Left | None:
        left = self._left.pop(window, None)
        return left if left and left.legs <= most_legs else None

    def keep(self, window: int, left: _Left) -> None:
        self._left[window] = left
        while len(self._left) * len(left.rows) > _KEPT_ROWS and len(self._left) > 1:
            self._left.popitem(last=False)


def _leg(read: Pass, stop: Stop) -> _Leg:
    deal = read.deal
    edges = deal.places.edges
    served = deal.served(stop.workers, stop.steps)
    count = np.diff(np.append(0, np.cumsum(served))[edges])
    finished = count >= np.maximum(np.diff(edges), read.tally.batches)
    taken = sum(min(stop.steps, deal.steps(rank)) for rank in range(deal.world_size))
    return _Leg(read, served, count > 0, finished, taken - int(count.sum()))


class Rest(Pass):
    """It keeps the windows of the pass before, takes out what was served, and cuts and deals anew."""

    def __init__(self, before: Pass, stop: Stop, batcher: Batcher, recall: Recall) -> None:
        super().__init__(before.number, batcher, before.sizing, before.mixing)
        self.steps_before = before.steps_before + stop.steps
        self._before = before
        self._recall = recall
        earlier: list[_Leg] = before._legs if isinstance(before, Rest) else []
        self._legs: list[_Leg] = [*earlier, _leg(before, stop)]
        self._whole = self._legs[0].read
        self._replays: _Replays = before._replays if isinstance(before, Rest) else _Replays()
        before._latest = None

    @cached_property
    def total(self) -> int:
        return steps_for(self.tally.total, self.batcher.budget, self.steps_before)

    @property
    def rowless(self) -> Counter[str]:
        return self._whole.rowless

    def rows(self, window: int) -> tuple[Rows, int]:
        left = self._replays.take(window, len(self._legs)) or _Left(0, *self._whole.rows(window))
        first = next((at for at, leg in enumerate(self._legs) if leg.reaches(window)), None)
        if first is None:
            return left.rows, left.seed
        rows = left.rows
        # Until a leg reaches a window, it stays as it was drawn. Each later one cuts it anew.
        for leg in self._legs[max(first, left.legs) :]:
            rows = leg.unserved(window, rows, left.seed)
        self._replays.keep(window, _Left(len(self._legs), rows, left.seed))
        return rows, left.seed

    def _counted(self) -> Tally:
        leg = self._legs[-1]
        tally = Tally(*np.array(self._before.tally))
        tally.batches[leg.finished] = 0
        tally.pieces[leg.finished] = 0
        old = self._before.batcher
        new = self.batcher
        cuts_alike = (old.budget.limits, old.budget.oversize) == (new.budget.limits, new.budget.oversize)
        stale = ~leg.finished
        if cuts_alike and old.drops_short == new.drops_short:
            stale &= np.logical_or.reduce([earlier.touched for earlier in self._legs])
        for window in np.flatnonzero(stale).tolist():
            tally.enter(new.cut(*self.rows(window)), window, window + 1)
        return tally

    @cached_property
    def tally(self) -> Tally:
        return self._recall(self._counted)

    def stand_in(self, number: int) -> Job:
        if self.deal.places.end:
            return super().stand_in(number)
        # Only steps to round off are left, so repeat what came before.
        return next(leg.read for leg in reversed(self._legs) if leg.read.deal.places.end).stand_in(number)

    def neighbours(self, job: Job) -> Iterator[Job]:
        return self._whole.neighbours(job)

    def _repeated(self) -> int:
        return sum(leg.repeats for leg in self._legs) + super()._repeated()
