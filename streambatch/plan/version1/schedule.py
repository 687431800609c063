"""The passes of release 0.1.0, and its states."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from streambatch.plan.length import CountedPass, DrawnPasses, Remember
from streambatch.plan.position import (
    STATE_VERSION,
    Holding,
    LapPosition,
    load_place,
    reading_state,
    refuse_differences,
    save_place,
)
from streambatch.plan.recipe import Budget
from streambatch.plan.schedule import Schedule
from streambatch.plan.series import Grain
from streambatch.plan.sizing import Sizing
from streambatch.plan.stock import Stock
from streambatch.plan.version1.sampler import Sampler
from streambatch.plan.windows import Windows

_PROBES = 4
_MIX_PROBES = 16
_PROBE_ROWS = 200_000
_MIX_SPREAD = 16
_TRIES = 8


def _sizing(sampler: Sampler) -> Sizing:
    """A window is read in one go."""
    return Sizing(
        window_rows=sampler.pass_rows / sampler.window_count,
        grain=Grain(1),
        row_bytes=sampler.pass_bytes / sampler.pass_rows,
        held_bytes=math.inf,
        held_frames=math.inf,
        is_ranged=False,
        is_cramped=False,
        kinds=1,
    )


class _Passes(DrawnPasses):
    def __init__(self, sampler: Sampler, mark: Callable[[], object], remember: Remember | None) -> None:
        super().__init__(sampler.batcher, sampler.pass_rows, mark, remember)
        self.sampler = sampler
        self._lengths_vary = sampler.numberings[0].lengths_vary

    def whole(self, number: int) -> CountedPass:
        return CountedPass(self, number, _sizing(self.sampler), self.sampler.mixing)

    def windows(self, number: int, attempt: int) -> tuple[Windows, Counter[str]]:
        return self.sampler.windows(number, self.seed(number, attempt))

    def chosen_windows(self, number: int, choice: tuple[int, int]) -> tuple[Windows, Counter[str]]:
        """A pass that falls back on an earlier draw still has crops of its own."""
        return self.sampler.windows(number, self.seed(*choice))

    @property
    def _wanted_probes(self) -> int:
        recipe = self.sampler.recipe
        if not recipe.shuffle:
            return 1
        if self.sampler.is_mix:
            return _MIX_PROBES
        return _PROBES if self._lengths_vary or recipe.ordering != "stored" else 1

    @cached_property
    def batches(self) -> int:
        wanted = self._wanted_probes
        affordable = max(wanted * _PROBE_ROWS // int(_PROBES * self.sampler.pass_rows + 1), 1)
        probes = [self.tally(number) for number in range(min(wanted, affordable))]
        counts = [probe.total for probe in probes]
        return max(counts) + min(self._margin(counts), int(probes[0].pieces.sum()) // 2)

    def _margin(self, counts: list[int]) -> int:
        sampler = self.sampler
        too_few = len(counts) < self._wanted_probes
        if sampler.is_mix and sampler.recipe.shuffle:
            unseen = math.isqrt(sampler.window_count * _MIX_SPREAD) if too_few else 0
            return max(counts) - min(counts) + unseen + 1
        all_are_full = sampler.batcher.fixed_rows is not None and sampler.tables[0].groups is None
        if too_few and (self._lengths_vary or not all_are_full):
            return math.isqrt(sampler.window_count // len(counts))
        return 0

    def choose(self, number: int) -> tuple[int, int]:
        counts = {}
        for attempt in range(_TRIES if self.sampler.recipe.shuffle else 1):
            counts[attempt] = self.tally(number, attempt).total
            if 0 < counts[attempt] <= max(self.total, self.batches):
                return number, attempt
        if self.sampler.is_mix:
            return number, min(counts, key=counts.__getitem__)
        return next(probe for probe in range(_PROBES) if self.tally(probe).total), 0


class Schedule1(Schedule):
    """`mark` is that release's hash of the data and the options. With `weights` the sources are a mix."""

    def __init__(
        self, stock: Stock, weights: Sequence[float], mark: str, budget: Budget, epoch_steps: int | None
    ) -> None:
        self._weights = weights
        self.mark = mark
        super().__init__(stock, budget, epoch_steps)

    def _mark(self, budget: Budget, holdings: tuple[Holding, ...]) -> object:
        return [self.mark, super()._mark(budget, holdings)]

    def _passes(self, budget: Budget, holdings: tuple[Holding, ...]) -> _Passes:
        stock = self.stock
        tables = stock.tables if self._weights else [self._table(())]
        sampler = Sampler(tables, self._weights, stock.recipe, budget, stock.name)
        return _Passes(sampler, partial(self._mark, budget, holdings), stock.remember)

    @property
    def saved_limits(self) -> list[object]:
        return self._under(self.budget, ()).saved_limits

    def start(self, epoch: int, known: LapPosition | None, workers: int) -> LapPosition:
        return replace(super().start(epoch, known, workers), is_version1=True)

    def save(self, position: LapPosition) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "planner": 1,
            "data": self.mark,
            **save_place(position),
            "endless": bool(self.epoch_steps),
            **self._saved_stops(position),
        }

    def load(self, state: Mapping[str, Any]) -> LapPosition:
        if state.get("endless") != bool(self.epoch_steps):
            refuse_differences(["the use of epoch_steps"])
        with reading_state():
            return LapPosition(*load_place(state), stops=self._loaded_stops(state, ()), is_version1=True)
