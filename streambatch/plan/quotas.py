"""The passes of a large corpus, which start at once because a reader counts only the part that it serves.

A row costs the share of a batch that it takes. Each part of a pass gets a quota of batches by its cost, with a margin
that a few counted parts settle. A part that needs more is drawn again within itself.
"""

import math
import statistics
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.deal import Places
from streambatch.plan.integers import seed_of
from streambatch.plan.laps import sections_of
from streambatch.plan.length import Passes, Remember, joined_for, tries_for, warn_of_excess
from streambatch.plan.passes import Pass
from streambatch.plan.rows import Rows
from streambatch.plan.sampler import LARGE_ROWS, Draw, Sampler
from streambatch.plan.windows import Tally, Windows

_FULL_BATCH = 1 << 24  # What a batch costs.
_PART_BATCHES = 1024  # At least, so that the margin is a small share.
_LEAST_PARTS = 4
_LEAST_BATCH_ROWS = 4  # With fewer, a part might lack the rows to split up to its quota.
_PROBES = 8
_DEVIATIONS = 3
_SPARE_BATCHES = 2  # For rounding, in a quota and in the last batch of a part.


def part_count(sampler: Sampler) -> int:
    """1 if a pass has to be counted whole, or is small enough for that."""
    recipe = sampler.recipe
    series = sampler.series
    batcher = sampler.batcher
    is_sorted = recipe.shuffle and recipe.ordering == "bucketed" and not (recipe.packing or recipe.group_size)
    has_own_costs = not any(limit.joint for limit in batcher.budget.limits) and not batcher.drops_short
    has_fixed_rows = series.repeats is None and not recipe.chunks_vary and not sampler.sizing.grain.piece
    is_large = series.lap_rows >= LARGE_ROWS and batcher.rows_per_batch >= _LEAST_BATCH_ROWS
    if not (is_sorted and has_own_costs and has_fixed_rows and is_large):
        return 1
    part_rows = max(_PART_BATCHES * batcher.rows_per_batch, sampler.sizing.window_rows)
    parts = min(sections_of(int(series.lap_rows)), int(series.lap_rows / part_rows))
    return parts if parts >= _LEAST_PARTS else 1


class _Part(NamedTuple):
    windows: Windows
    tally: Tally
    sizes: Ints  # The batches that each window gets places for.


class QuotaPasses(Passes):
    def __init__(self, sampler: Sampler, mark: Callable[[], object], remember: Remember | None) -> None:
        super().__init__(sampler.batcher, sampler.series.lap_rows, mark, remember)
        self.sampler = sampler
        self.parts = part_count(sampler)
        self.stride = sampler.window_count(self.parts)

    def whole(self, number: int) -> Pass:
        return _QuotaPass(self, number)

    def _costs(self, rows: Rows) -> Ints:
        caps = self.batcher.caps(rows)
        costs = np.maximum(_FULL_BATCH // np.maximum(caps, 1), 1)
        return costs if self.batcher.budget.oversize == "alone" else np.where(caps > 0, costs, 0)

    @cached_property
    def _unit_costs(self) -> Ints:
        series = self.sampler.series
        units = series.units(self.sampler.sizing.grain)
        return self.remembered("costs", lambda: series.numbering.summed(units, self._costs))

    def draw(self, number: int) -> Draw:
        return self.sampler.draw(number, self.seed(number), self.parts)

    def windows(self, draw: Draw, number: int, part: int, attempt: int = 0) -> Windows:
        edges = draw.edges[part * self.stride : (part + 1) * self.stride + 1]
        edges = joined_for(edges, attempt, is_ranged=self.sampler.sizing.is_ranged)
        return draw.windows(edges, seed_of(self.seed(number), part, attempt))

    def _costs_before(self, draw: Draw) -> Ints:
        """The cost before each part, and the whole."""
        edges = draw.edges[:: self.stride]
        if self.batcher.fixed_rows:
            return edges
        return draw.lap.costs_before(edges, self._unit_costs)

    def _probed_batches(self) -> Ints:
        draw = self.draw(0)
        before = self._costs_before(draw).tolist()
        wholes = []  # What the pass would come to if it were all like one part.
        for part in np.unique(np.arange(_PROBES) * self.parts // _PROBES).tolist():
            count = Tally.of(self.windows(draw, 0, part), self.batcher).total
            wholes.append(count * before[-1] / max(before[part + 1] - before[part], 1))
        most = max(wholes) + _DEVIATIONS * statistics.stdev(wholes)
        return np.array([math.ceil(most) + _SPARE_BATCHES * self.parts if most else 0])

    @property
    def _full_rows(self) -> int | None:
        """The rows of every batch but the last, if that is so simple."""
        is_exact = self.sampler.all_are_full and not (self.batcher.fixed_rows or 0) % self.sampler.recipe.row_multiple
        return self.batcher.fixed_rows if is_exact else None

    @cached_property
    def batches(self) -> int:
        if self._full_rows:  # The last batch may fall in two, to keep the row multiple.
            full, left = divmod(int(self.sampler.series.lap_rows), self._full_rows)
            return full + self._last_batches(left)
        if not self.batcher.fixed_rows:
            _ = self._unit_costs  # What is remembered holds a lock, so one must not be computed inside another.
        return int(self.remembered("batches", self._probed_batches)[0])

    def _last_batches(self, rows: int) -> int:
        multiple = self.sampler.recipe.row_multiple
        return (rows >= multiple) + (rows % multiple > 0)

    def quotas(self, draw: Draw) -> Ints:
        batches = max(self.batches, self.total)
        if not self._full_rows:
            before = self._costs_before(draw).tolist()
            return np.diff([cost * batches // before[-1] for cost in before])
        full = np.append(draw.edges[: -1 : self.stride] // self._full_rows, self.batches)
        spare = np.arange(self.parts + 1) * (batches - self.batches) // self.parts
        return np.asarray(np.diff(full + spare))


def _fitted(tally: Tally, quota: int) -> Ints:
    """Exactly so many places. The largest windows make up for what splitting cannot give, or for an excess."""
    sizes = tally.split_to(quota).copy()
    for window in np.argsort(-sizes, kind="stable").tolist():
        sizes[window] = max(sizes[window] + quota - sizes.sum(), 0)
    return sizes


class _QuotaPass(Pass):
    def __init__(self, passes: QuotaPasses, number: int) -> None:
        super().__init__(number, passes.batcher, passes.sampler.sizing)
        self._passes = passes
        self._parts: dict[int, _Part] = {}

    @property
    def total(self) -> int:
        return self._passes.total

    @cached_property
    def _draw(self) -> Draw:
        return self._passes.draw(self.number)

    @cached_property
    def _quotas(self) -> Ints:
        return self._passes.quotas(self._draw)

    def _counted(self, number: int) -> _Part:
        passes = self._passes
        quota = int(self._quotas[number])
        tried = []
        for attempt in tries_for(passes.sampler.series.lap_rows / passes.parts):
            windows = passes.windows(self._draw, self.number, number, attempt)
            tally = Tally.of(windows, self.batcher)
            tried.append(_Part(windows, tally, _fitted(tally, quota)))
            if tally.total <= quota:
                return tried[-1]
        nearest = min(tried, key=lambda part: part.tally.total)
        warn_of_excess(self.number, nearest.tally.total - quota)
        return nearest

    def _part(self, number: int) -> _Part:
        if number not in self._parts:
            self._parts[number] = self._counted(number)
        return self._parts[number]

    def _sizes_in(self, part: int) -> Ints:
        return self._part(part).sizes

    def _places(self) -> Places:
        return Places(self._quotas, self._passes.stride, self._sizes_in)

    def _counted_batches(self, window: int) -> int:
        part, own = divmod(window, self._passes.stride)
        return int(self._part(part).tally.batches[own])

    @cached_property
    def tally(self) -> Tally:
        return Tally(*np.concatenate([self._part(part).tally for part in range(self._passes.parts)], axis=1))

    @property
    def rowless(self) -> Counter[str]:
        return self._draw.series.numbering.dropped

    def rows(self, window: int) -> tuple[Rows, int]:
        part, own = divmod(window, self._passes.stride)
        windows = self._part(part).windows
        return windows.rows(own, own + 1), windows.seed
