"""One pass of a mix: as many of its next rows as give a set number of batches."""

import math
from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.integers import run_edges, seed_of, stable_order
from streambatch.plan.length import all_left_out, warn_of_excess
from streambatch.plan.mix.mixer import Merged, Mixer
from streambatch.plan.mix.position import Member, Stage
from streambatch.plan.passes import Pass
from streambatch.plan.rows import Rows
from streambatch.plan.sampler import LARGE_ROWS, at_full_batches
from streambatch.plan.windows import Tally, Windows

_MORE_ROWS = 1.25
_LEAST_BATCHES = 4  # In a pass that ends with a source's lap.
# A pass is far smaller, so only a search for batches that never come gets past both of these.
_MOST_ROWS = 8 * LARGE_ROWS
_MOST_STEPS = 8
_PATIENCE = 8  # A job that has begun should not end on a run of bad luck.
_CREDIT_DIGITS = 2


class _Served(NamedTuple):
    """The rows of a pass that the random drop leaves, in the order in which the mix gave them."""

    rows: Rows
    member: Ints
    step: Ints
    window: Ints


class Ahead:
    """The next rows of some members, and the batches that they would make."""

    def __init__(self, mixer: Mixer, members: tuple[Member, ...], seed: int) -> None:
        self._mixer = mixer
        self._members = members
        self._seed = seed
        self._merged: Merged | None = None

    def merged(self, count: int) -> Merged:
        """At least so many."""
        step_rows = self._mixer.batcher.rows_per_batch * self._mixer.budget.world_size
        if count > max(_MOST_ROWS, _MOST_STEPS * step_rows):
            raise all_left_out()
        if self._merged is None or len(self._merged.rows) < count:
            self._merged = self._mixer.merged(self._members, math.ceil(count * _MORE_ROWS) + 1)
        return self._merged

    def _listed(self, low: int, high: int) -> Rows:
        return self.merged(high).rows[low:high]

    def windows(self, edges: Ints) -> Windows:
        recipe = self._mixer.batcher.recipe
        drop_seed = seed_of(recipe.seed, "drop")  # A row that waits for a later pass must not be drawn twice.
        return Windows(edges, self._listed, self._seed, recipe.drop, drop_seed)

    def tally(self, edges: Ints) -> Tally:
        self.merged(int(edges[-1]))
        tally = Tally.of(self.windows(edges), self._mixer.batcher)
        if not tally.total and edges[-1] - edges[0] > _PATIENCE * self._mixer.telling_rows:
            raise all_left_out()
        return tally

    def even_edges(self, rows: int) -> Ints:
        """Those of windows of equal size, as far as so many rows go."""
        count = self._mixer.sizing.window_count(rows)
        starts = np.arange(count) * rows // count
        return np.append(at_full_batches(starts, self._mixer.batcher), rows)


class MixPass(Pass):
    def __init__(self, mixer: Mixer, stage: Stage) -> None:
        super().__init__(stage.number, mixer.batcher, mixer.sizing, mixer.mixing)
        self.stage = stage
        self.mixer = mixer
        recipe = mixer.batcher.recipe
        self._ahead = Ahead(mixer, stage.members, seed_of(recipe.seed, "mix", recipe.drawn_as(stage.number)))
        self._world_size = stage.budget.world_size
        steps = min(stage.most_steps, 2 * mixer.pass_steps)
        self._total, rows = self._extent(steps * self._world_size)
        self._windows, self._tally = self._fitted(rows)
        self._served: dict[int, _Served] = {}

    @property
    def total(self) -> int:
        return self._total

    @property
    def tally(self) -> Tally:
        return self._tally

    @property
    def rowless(self) -> Counter[str]:
        return Counter()

    def rows(self, window: int) -> tuple[Rows, int]:
        return self._windows.rows(window, window + 1), self._windows.seed

    def _lap_ends(self, rows: int) -> list[int]:
        """The places before this one at which a watched member has given the last row of a lap."""
        mixer = self.mixer
        member_of = self._ahead.merged(rows).member[:rows]
        counts = np.bincount(member_of, minlength=len(self.stage.members))
        ends = []
        for at in mixer.watched:
            member = self.stage.members[at]
            lap_rows = math.ceil(mixer.blend.sources[at].series.lap_rows)
            left = sum(mixer.feeds.rests(member, mixer.budget)) + member.waiting_rows
            if not left:  # Its lap has not begun.
                left = lap_rows
            if left < counts[at]:  # Then its next lap would begin at each of these rows.
                ends += np.flatnonzero(member_of == at)[left::lap_rows].tolist()
        return sorted(ends)

    def _extent(self, most: int) -> tuple[int, int]:
        """Its batches, and about the rows that they take."""
        per_batch = self.mixer.rows_per_batch
        rows = max(round(most * per_batch), 1)
        least = max(_LEAST_BATCHES, 2 * self._world_size)
        end = next((end for end in self._lap_ends(rows) if end >= least * per_batch), None)
        if end is None:
            return most, rows
        end = at_full_batches(end, self.batcher)
        batches = self._ahead.tally(self._ahead.even_edges(end)).total
        whole_steps = min(batches - batches % self._world_size, most)
        return (whole_steps, end * whole_steps // batches) if whole_steps else (most, rows)

    def _last_window(self, start: int, wanted: int, guess: int) -> tuple[int, Tally]:
        """The end of a window that has so many batches, or else of the largest that has fewer."""
        fitting = 0
        too_many = math.inf
        rows = max(guess, 1)
        tallies = {}
        while too_many - fitting > 1:
            tallies[rows] = self._ahead.tally(np.array([start, start + rows]))
            count = tallies[rows].total
            if count == wanted:
                return start + rows, tallies[rows]
            if count < wanted:
                fitting = rows
            else:
                too_many = rows
            rows = round(rows * wanted / count) if count else 2 * rows
            if not fitting < rows < too_many or len(tallies) % 4 == 0:  # Halving is slow, but sure to end.
                rows = 2 * fitting if math.isinf(too_many) else (fitting + int(too_many)) // 2
        if not fitting or not tallies[fitting].total:  # One row alone makes too many.
            warn_of_excess(self.number, tallies[int(too_many)].total - wanted)
            fitting = int(too_many)
        return start + fitting, tallies[fitting]

    def _fitted(self, rows: int) -> tuple[Windows, Tally]:
        """Windows of equal size, of which the last is then made to fit."""
        edges = self._ahead.even_edges(rows)
        tally = self._ahead.tally(edges)
        if len(edges) > 2 and tally.total and abs(tally.total - self.total) * 4 > tally.total / len(edges):
            edges = self._ahead.even_edges(max(rows * self.total // tally.total, 1))
            tally = self._ahead.tally(edges)
        if tally.total == self.total:
            return self._ahead.windows(edges), tally
        kept = min(int(np.searchsorted(np.cumsum(tally.batches), self.total)), len(edges) - 2)
        wanted = self.total - int(tally.batches[:kept].sum())
        guess = int(edges[-1]) * wanted // max(tally.total, 1)
        end, last = self._last_window(int(edges[kept]), wanted, guess)
        tally = Tally(*np.concatenate([np.array(tally)[:, :kept], last], axis=1))
        return self._ahead.windows(np.append(edges[: kept + 1], end)), tally

    def taken(self, windows: int | None = None) -> Ints:
        """The rows of each member in its first so many windows, or in all."""
        end = int(self._windows.edges[-1 if windows is None else windows])
        return np.bincount(self._ahead.merged(end).member[:end], minlength=len(self.stage.members))

    @cached_property
    def members_after(self) -> list[Member]:
        """Where they stand once all of it is served."""
        end = int(self._windows.edges[-1])
        _, member, amounts = self._ahead.merged(end)
        given = np.bincount(member[:end], amounts[:end], len(self.stage.members))
        owed = self.mixer.blend.weights * int(amounts[:end].sum()) - given
        mixer = self.mixer
        members = []
        for own, count, more in zip(self.stage.members, self.taken().tolist(), owed.tolist(), strict=True):
            moved = mixer.feeds.after(own, count, mixer.budget, mixer.sizing.grain)
            members.append(replace(moved, credit=round(own.credit + more, _CREDIT_DIGITS)))
        return members

    def _rows_and_steps(self, window: int, steps: Ints) -> tuple[Rows, Ints]:
        """Oversize and short rows go with its last batch. Until then, other limits may take them."""
        batches = self.batches(window)
        steps = steps[self.deal.places.edges[window] :][: len(batches)]
        left_out = Rows.join([batches.oversize, batches.short])
        last_step = steps.max() if len(steps) else self.total
        row_steps = np.append(np.repeat(steps, batches.sizes), np.full(len(left_out), last_step))
        return Rows.join([batches.joined.rows, left_out]), row_steps

    def served(self, workers: int) -> _Served:
        if workers not in self._served:
            steps = self.deal.steps_of(workers)
            parts = [self._rows_and_steps(window, steps) for window in range(len(self._windows))]
            rows = Rows.join([own for own, _ in parts])
            step = np.concatenate([own for _, own in parts])
            window = np.repeat(np.arange(len(parts)), [len(own) for own, _ in parts])
            tags = self._ahead.merged(0).rows.tag[: self._windows.edges[-1]]
            by_tag = np.argsort(tags, kind="stable")
            order = stable_order(by_tag[np.searchsorted(tags[by_tag], rows.tag)])
            self._served[workers] = _Served(rows[order], self.mixer.members_of(rows)[order], step[order], window[order])
        return self._served[workers]

    def unserved(self, workers: int, steps: int) -> dict[int, Rows]:
        """By source, the rows that wait after so many steps."""
        served = self.served(workers)
        waiting = np.flatnonzero(served.step >= steps)
        waiting = waiting[stable_order(served.member[waiting])]
        edges = run_edges(served.member[waiting]).tolist()
        runs = map(waiting.__getitem__, map(slice, edges, edges[1:]))
        return {self.stage.members[served.member[run[0]]].source: served.rows[run] for run in runs}

    def open_rows(self, workers: int, steps: int) -> list[tuple[int, int]]:
        """For each member: its rows up to the last window that has been begun, and how many of those still wait."""
        served = self.served(workers)
        windows = int(served.window[served.step < steps].max(initial=-1)) + 1
        waits = (served.step >= steps) & (served.window < windows)
        waiting = np.bincount(served.member[waits], minlength=len(self.stage.members))
        return list(zip(self.taken(windows).tolist(), waiting.tolist(), strict=True))
