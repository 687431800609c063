"""The rows of each source of a mix, from any place on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.integers import places_in_runs, seed_of
from streambatch.plan.laps import Lap
from streambatch.plan.mix.position import Member, Strand, Waiting
from streambatch.plan.recipe import Budget
from streambatch.plan.rows import Rows, block_target
from streambatch.plan.sampler import series_of
from streambatch.plan.series import Grain, Series
from streambatch.plan.stock import Stock
from streambatch.plan.table import Held

_KEPT_LAPS = 2


class Amounts(NamedTuple):
    """What some rows add to a mix."""

    timed: float  # By those that have a lead.
    untimed_rows: float

    def total(self, usual: int) -> float:
        return self.timed + usual * self.untimed_rows


class Laps:
    """The laps through some shards of one source."""

    def __init__(self, series: Series, seed: int) -> None:
        self.series = series
        self._seed = seed
        self._laps: dict[tuple[int, Grain], Lap] = {}

    def lap(self, number: int, grain: Grain) -> Lap:
        key = number, grain
        if key not in self._laps:
            if len(self._laps) == _KEPT_LAPS:
                del self._laps[next(iter(self._laps))]
            self._laps[key] = self.series.lap(number, seed_of(self._seed, number), grain)
        return self._laps[key]

    def rows(self, runs: Sequence[tuple[int, Ints]]) -> Rows:
        """From the numbers of some laps, each with slots."""
        slots = np.concatenate([own for _, own in runs])
        # Tags differ between sources and laps, and so do all random draws.
        tags = np.concatenate([own + (seed_of(self._seed, "tags", number) >> 2) for number, own in runs])
        return self.series.rows(slots, tags, seed=self._seed, crop_seed=seed_of(self._seed, "crop"))

    @cached_property
    def amounts(self) -> Amounts:
        """Of a lap."""
        weight_by = self.series.numbering.recipe.weight_by
        timed = self.series.total(lambda rows: rows.weighed(weight_by, usual=0))
        untimed_rows = self.series.total(lambda rows: rows.lack_lead(weight_by).astype(np.int64))
        return Amounts(timed, untimed_rows)


def _interleaved(sizes: Sequence[int], count: int) -> Ints:
    """Which of some runs each of the first `count` rows is from, if all are to end together."""
    total = max(sum(sizes), 1)
    enough = np.array([min(size * count // total + 2, size) for size in sizes])
    run = np.repeat(np.arange(len(sizes)), enough)
    progress = (2 * places_in_runs(enough) + 1) / np.array(sizes)[run]
    return run[np.argsort(progress, kind="stable")[:count]]


class Feeds:
    """Gives the next rows of any member, and moves it past them.

    `unserved` gives all rows of a source that a stopped pass left, of which the last so many still wait.
    """

    def __init__(self, stock: Stock, unserved: Callable[[Waiting, int], Rows]) -> None:
        self._stock = stock
        self._unserved = unserved
        self._laps: dict[tuple[int, Held, int, int], Laps] = {}

    def laps(self, member: Member, held: Held, budget: Budget) -> Laps:
        key = member.source, held, member.seed, block_target(budget.buffer_bytes)
        if key not in self._laps:
            stock = self._stock
            # A strand of added shards must not repeat the draws of the one beside it.
            seed = seed_of(member.seed, int(stock.sources[member.source].marks[held[0][0]]))
            table = stock.tables[member.source].only(held)
            self._laps[key] = Laps(series_of(table, stock.recipe, budget, stock.name, seed), seed)
        return self._laps[key]

    def rests(self, member: Member, budget: Budget) -> list[int]:
        """The rows that each of its strands has left."""
        present = (self.laps(member, own.held, budget).lap(member.lap, own.grain) for own in member.strands)
        return [max(len(lap) - own.offset, 0) for lap, own in zip(present, member.strands, strict=True)]

    def _of_strands(self, member: Member, count: int, budget: Budget) -> Rows:
        which = _interleaved(self.rests(member, budget), count)
        parts = []
        for strand, taken in zip(member.strands, np.bincount(which, minlength=len(member.strands)), strict=True):
            laps = self.laps(member, strand.held, budget)
            slots = laps.lap(member.lap, strand.grain).slots(strand.offset, strand.offset + int(taken))
            parts.append(laps.rows([(member.lap, slots)]))
        return Rows.join(parts)[np.argsort(np.argsort(which, kind="stable"))]

    def _of_laps(self, member: Member, first: int, strand: Strand, count: int, budget: Budget, grain: Grain) -> Rows:
        """The rest of a strand that has all of its shards, in the lap `first`, and then whole laps."""
        laps = self.laps(member, member.held, budget)
        runs: list[tuple[int, Ints]] = []
        while count > 0:
            lap = laps.lap(first + len(runs), strand.grain)
            slots = lap.slots(min(strand.offset, len(lap)), min(strand.offset + count, len(lap)))
            runs.append((first + len(runs), slots))
            count -= len(slots)
            strand = Strand(member.held, grain, 0)
        return laps.rows(runs)

    def rows(self, member: Member, count: int, budget: Budget, grain: Grain) -> Rows:
        """Its next so many. A lap that begins among them gets this `grain`."""
        parts = []
        for waiting in member.waiting:
            if count > 0:
                parts.append(self._unserved(waiting, member.source)[-waiting.rows :][:count])
                count -= len(parts[-1])
        lap = member.lap
        strand = Strand(member.held, grain, 0)
        if [own.held for own in member.strands] == [member.held]:
            (strand,) = member.strands
        elif member.strands and count > 0:
            parts.append(self._of_strands(member, count, budget))
            count -= len(parts[-1])
            lap += 1
        if count > 0:
            parts.append(self._of_laps(member, lap, strand, count, budget, grain))
        return Rows.join(parts)

    def after(self, member: Member, count: int, budget: Budget, grain: Grain) -> Member:
        """Where it stands once so many rows are taken."""
        waiting = []
        for progress, rows in member.waiting:
            if rows > count:
                waiting.append(Waiting(progress, rows - count))
            count = max(count - rows, 0)
        member = replace(member, waiting=tuple(waiting))
        while count:
            if not member.strands:
                member = replace(member, strands=(Strand(member.held, grain, 0),))
            rests = self.rests(member, budget)
            if count < sum(rests):
                taken = [count]
                if len(rests) > 1:
                    taken = np.bincount(_interleaved(rests, count), minlength=len(rests)).tolist()
                pairs = zip(member.strands, taken, strict=True)
                return replace(member, strands=tuple(own._replace(offset=own.offset + more) for own, more in pairs))
            count -= sum(rests)
            member = replace(member, lap=member.lap + 1, strands=())
        return member

    def grown(self, member: Member, grain: Grain) -> Member:
        """With all shards that its source has now. Added ones join the present lap."""
        everything = self._stock.tables[member.source].all_shards
        if member.held == everything:
            return member
        edges = [0, *(edge for own in member.held for edge in own), everything[0][1]]
        added = tuple((low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if high > low)
        strands = (*member.strands, Strand(added, grain, 0))
        if member.strands:
            return replace(member, held=everything, strands=strands)
        if member.waiting and member.lap:  # A stopped pass had taken all of its lap, but not served it.
            return replace(member, held=everything, strands=strands, lap=member.lap - 1)
        return replace(member, held=everything)
