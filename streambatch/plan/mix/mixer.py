"""Merges the rows of some sources by their weights."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Floats, Ints
from streambatch.errors import OptionError
from streambatch.plan.batches import Batcher, Mixing
from streambatch.plan.integers import edges_of
from streambatch.plan.mix.feed import Feeds, Laps
from streambatch.plan.mix.position import Member
from streambatch.plan.recipe import Budget
from streambatch.plan.rows import Rows
from streambatch.plan.sampler import LARGE_ROWS, SAMPLE_ROWS, no_rows
from streambatch.plan.sizing import Flow, sizing_of
from streambatch.plan.stock import Stock

_RANK_WINDOWS = 8  # In a pass, so that each of a rank's workers can have windows of its own.
_LEAST_PASSES = 8  # In a lap through all sources. What is open at a stop is then a small part of them.
_LEAST_STEPS = 16
_FREE_ENDS = 4  # So many passes in a lap through all sources may end early, with the lap of one.
_LOST_PART = 0.035  # Of the steps, which such ends may cost under buckets and groups.
_PROBED_WINDOWS = 4
_LEAST_PROBED_ROWS = 64
_MOST_BATCH_LAPS = 16
_ALWAYS_ALLOWED_ROWS = 4096  # In a batch, however small the corpora are.
_SPARE_ROWS = 8
_SPARE_PART = 1.1


def sizes_of(sources: Sequence[Laps]) -> tuple[list[float], int]:
    """What a lap through each adds to a mix, and what a row with no lead does: as much as the average one with."""
    timed = math.fsum(own.amounts.timed for own in sources)
    timed_rows = math.fsum(own.series.lap_rows - own.amounts.untimed_rows for own in sources)
    usual = max(round(timed / timed_rows), 1) if timed_rows > 0 else 1
    return [own.amounts.total(usual) for own in sources], usual


def sample_of(sources: Sequence[Laps], shares: Floats) -> Rows:
    """`shares` are those of the rows."""
    counts = np.ceil(shares * SAMPLE_ROWS).astype(np.int64).clip(1, SAMPLE_ROWS).tolist()
    parts = [own.series.sample(count) for own, count in zip(sources, counts, strict=True)]
    return Rows.join([part[np.arange(count) % len(part)] for part, count in zip(parts, counts, strict=True)])


class Merged(NamedTuple):
    rows: Rows
    member: Ints  # The number of each row's.
    amounts: Ints


class Blend:
    """Some members by their weights, whatever the limits are."""

    def __init__(self, stock: Stock, feeds: Feeds, members: Sequence[Member], budget: Budget) -> None:
        self.sources = [feeds.laps(member, member.held, budget) for member in members]
        for member, own in zip(members, self.sources, strict=True):
            if not own.series.lap_rows:
                who = stock.source_name(member.source)
                raise no_rows(f"{who} has a weight, but", len(own.series.numbering.table))
        self.weights = np.array([member.weight for member in members])
        self.sizes, self.usual_amount = sizes_of(self.sources)
        lap_rows = np.array([own.series.lap_rows for own in self.sources])
        self.laps_for_amount = self.weights / np.array(self.sizes)
        rows_for_amount = self.laps_for_amount * lap_rows
        self.row_amount = 1 / math.fsum(rows_for_amount)  # Of the average row.
        self.row_shares: Floats = rows_for_amount * self.row_amount
        self.sample = sample_of(self.sources, self.row_shares)

    def rows_like(self, sources: Sequence[Laps]) -> float:
        """How many of its rows hold as much as a lap through each of these."""
        if not any(own.amounts.timed for own in self.sources):  # Text alone has no time to go by.
            return math.fsum(own.series.lap_rows for own in sources)
        return math.fsum(own.amounts.total(self.usual_amount) for own in sources) / self.row_amount


class Mixer:
    """A blend under one budget."""

    def __init__(self, stock: Stock, feeds: Feeds, members: Sequence[Member], budget: Budget) -> None:
        self.feeds = feeds
        self.budget = budget
        self.blend = blend = Blend(stock, feeds, members, budget)
        self._stock = stock
        self.batcher = Batcher(stock.recipe, budget, blend.sample, stock.name, has_copies=True)
        self._row_laps = (blend.laps_for_amount * blend.row_amount).tolist()
        flows = [Flow(own.series, laps) for own, laps in zip(blend.sources, self._row_laps, strict=True)]
        self.sizing = sizing_of(self.batcher, flows, is_mix=True)
        self._members = np.zeros(len(stock.tables), np.int64)
        self._members[[member.source for member in members]] = np.arange(len(members))
        self.mixing = Mixing(len(members), self.members_of, self.amounts)
        self.rows_per_batch = self.batcher.rows_per_batch / max(1 - stock.recipe.drop, 1e-3)
        self._all_rows = math.fsum(blend.sizes) / blend.row_amount
        if self.batcher.rows_per_batch > max(_MOST_BATCH_LAPS * self._all_rows, _ALWAYS_ALLOWED_ROWS):
            raise OptionError(
                f"A mix is endless, so these limits would fill one batch with {self.batcher.rows_per_batch:,.0f} rows, "
                f"from corpora of about {self._all_rows:,.0f}. Lower the limits, or add max_cuts."
            )

    def members_of(self, rows: Rows) -> Ints:
        return self._members[self._stock.sources_of(rows.example)]

    def amounts(self, rows: Rows) -> Ints:
        return rows.weighed(self._stock.recipe.weight_by, self.blend.usual_amount)

    def _served_amounts(self, rows: Rows) -> Ints:
        if self.budget.oversize != "skip":
            return self.amounts(rows)
        return np.where(self.batcher.caps(rows) > 0, self.amounts(rows), 0)

    def _steps(self, rows: float) -> int:
        return math.ceil(rows / self.rows_per_batch / self.budget.world_size)

    @property
    def window_steps(self) -> int:
        """The steps that a window's rows come to, if all sources have as many."""
        return self._steps(min(self.sizing.window_rows, self._all_rows))

    @property
    def pass_steps(self) -> int:
        """The most that a pass should have."""
        window = self.sizing.window_rows
        rows = min(window * _RANK_WINDOWS * self.budget.world_size, LARGE_ROWS)
        if self.sizing.is_ranged:
            rows = min(rows, self._all_rows / _LEAST_PASSES)
        least = min(_LEAST_STEPS, self._steps(LARGE_ROWS))
        return max(self._steps(max(rows, window)), least)

    @property
    def telling_rows(self) -> float:
        """If so many rows make no batch, none will."""
        rows = min(self._all_rows, _PROBED_WINDOWS * self.sizing.window_rows)
        return max(rows, _LEAST_PROBED_ROWS * self.rows_per_batch / self.batcher.rows_per_batch)

    @property
    def watched(self) -> list[int]:
        """The members whose laps are long enough to end a pass, so that none of their rows comes early."""
        affordable = _LOST_PART / (self.sizing.lost_batches * self.rows_per_batch)
        if self.sizing.kinds == 1:
            affordable = math.inf
        unnoticed = 1 / (2 * self.sizing.window_rows * self.budget.world_size)
        allowed = max(unnoticed, min(affordable, _FREE_ENDS / self._all_rows))  # Ends for each row.
        order = np.argsort(self._row_laps, kind="stable")
        watched: list[int] = order[np.cumsum(np.array(self._row_laps)[order]) <= allowed].tolist()
        return watched

    def _refuse_oversize_only(self, member: Member, taken: int, lap_rows: float) -> None:
        if taken - member.waiting_rows > 2 * lap_rows + _SPARE_ROWS:
            who = self._stock.source_name(member.source)
            raise OptionError(f"{who} has a weight, but all of its rows are oversize. Raise the limits, or chunk them.")

    def merged(self, members: Sequence[Member], count: int) -> Merged:
        """The next `count` rows. Each comes when its source is due, so they do not depend on how many are asked for."""
        counts = np.minimum(self.blend.row_shares * count * _SPARE_PART + _SPARE_ROWS, count).astype(np.int64)
        credits = np.array([member.credit for member in members])
        while True:
            pairs = zip(members, counts.tolist(), strict=True)
            parts = [self.feeds.rows(member, own, self.budget, self.sizing.grain) for member, own in pairs]
            rows = Rows.join(parts)
            member = np.repeat(np.arange(len(members)), counts)
            amounts = self._served_amounts(rows)
            before = edges_of(amounts)
            edges = edges_of(counts)
            passed = before[:-1] - before[edges[:-1]][member] + amounts / 2
            order = np.argsort((passed - credits[member]) / self.blend.weights[member], kind="stable")[:count]
            taken = np.bincount(member[order], minlength=len(members))
            for at in np.flatnonzero(np.diff(before[edges]) == 0).tolist():
                self._refuse_oversize_only(members[at], int(counts[at]), self.blend.sources[at].series.lap_rows)
            is_used_up = (taken == counts) & (counts < count)
            if not is_used_up.any():
                return Merged(rows[order], member[order], amounts[order])
            counts = np.where(is_used_up, np.minimum(2 * counts, count), counts)
