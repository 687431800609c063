"""Turns a window's rows into batches. Indexed shards and streams both come through here."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from streambatch.arrays import Floats, Ints, Mask
from streambatch.errors import OptionError
from streambatch.plan.cut import Limits, split
from streambatch.plan.integers import edges_of, ranks, run_edges, seed_of, spread, stable_order
from streambatch.plan.limits import Cuts, Limit, most_cuts, save_limit
from streambatch.plan.lines import check_limits, fit_a_line, pack
from streambatch.plan.order import Profile, cost_ranks, even_mix, order_rows, random_order
from streambatch.plan.packing import Packing
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Rows

LEAST_WINDOW_BYTES = 128 << 20
_MOST_WINDOW_BYTES = 512 << 20
_WINDOW_BATCHES = 64
_PACKED_WINDOW_BATCHES = 512  # A packed window ends in one loose batch, so it needs more of them to stay dense.
# Rows of few bytes would fill a window by the million. More than these sort no better, and only delay the start.
_AMPLE_BATCHES = 2048
_LEAST_AMPLE_ROWS = 8192
_AMPLE_ROWS = 50_000
_AMPLE_ROWS_IN_STRIPS = 1_000_000
_MOST_WINDOW_ROWS = 4_000_000

_QUADRATIC_SECONDS = 15  # The length at which attention costs a typical speech encoder as much as all else.
_SHOWN_EXAMPLES = 5
_KEPT_OVERSIZE_ROWS = 50  # Of each slice, to find those examples among.


@dataclass(frozen=True)
class Job:
    """One batch to read."""

    rows: Rows
    line: Ints | None = None  # For packing: equal for the pieces of one row.
    repeated: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Ints | Mask | slice) -> "Job":
        return Job(self.rows[which], None if self.line is None else self.line[which], self.repeated)

    def stand_in(self, row: int = 0) -> "Job":
        """One of these rows again, for a step that would otherwise have none."""
        return replace(self[row : row + 1], repeated=True)


@dataclass(frozen=True)
class Batches:
    """A list of jobs, in columns: job i holds `rows[order[edges[i]:edges[i + 1]]]`."""

    rows: Rows
    order: Ints
    edges: Ints
    line: Ints | None  # In the order of `order`.
    oversize: Rows  # Left out, because each breaks a limit alone.

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, at: int) -> Job:
        return self.joined[self.edges.item(at) : self.edges.item(at + 1)]  # Plain integers slice faster.

    @cached_property
    def joined(self) -> Job:
        """All jobs end to end."""
        return Job(self.rows[self.order], self.line)

    @property
    def sizes(self) -> Ints:
        return np.diff(self.edges)

    @property
    def firsts(self) -> Ints:
        """The row that opens each batch."""
        return self.order[self.edges[:-1]]

    def take(self, which: Ints) -> "Batches":
        """These batches, in this order."""
        sizes = self.sizes[which]
        places = spread(self.edges[which], sizes)
        line = None if self.line is None else self.line[places]
        return Batches(self.rows, self.order[places], edges_of(sizes), line, self.oversize)

    def costs(self) -> Ints | Floats:
        """What each batch costs a model."""
        if not len(self.rows.length):
            return self.sizes
        lead = self.rows.length[0].take(self.order)
        starts = self.edges[:-1]
        if self.line is not None:
            return np.asarray(np.add.reduceat(lead, starts))
        longest = np.maximum.reduceat(lead, starts)
        rate = self.rows.rate
        quadratic = rate[self.firsts] * _QUADRATIC_SECONDS if rate.all() else int(lead.sum()) / len(lead) + 1
        return np.asarray(self.sizes * longest * (1 + longest / quadratic))


class Batcher:
    """Turns rows into batches under one recipe and budget. `sample` is a fair sample of the rows to come."""

    def __init__(self, recipe: Recipe, budget: Budget, sample: Rows, name: Callable[[int], str]) -> None:
        self._recipe = recipe
        self._budget = budget
        self._sample = sample
        self._name = name
        self._limits = Limits(budget.limits, recipe.axes)
        if recipe.packing:
            check_limits(recipe.packing, self._limits)
        self._caps(sample)  # Limits that do not suit the fields fail here.

    @cached_property
    def _profile(self) -> Profile:
        return Profile.of(self._sample, self._limits)

    @property
    def fixed_rows(self) -> int | None:
        """The rows of a full batch, if no limit looks at lengths."""
        limits = self._budget.limits
        return most_cuts(limits) if all(isinstance(limit, Cuts) for limit in limits) else None

    @cached_property
    def saved_limits(self) -> list[object]:
        """The limits as JSON data. One that cannot be written down is known by what it does to the sample."""
        return [save_limit(limit) or self._mark(limit) for limit in self._budget.limits]

    def _mark(self, limit: Limit) -> int:
        capacity = Limits([limit], self._recipe.axes).capacity(self._sample.length, self._sample.rate)
        return seed_of(capacity.tolist()) >> 32

    def window_size(self, row_bytes: float) -> tuple[float, float]:
        """The most bytes and rows of a window: enough to sort well, and little enough to start at once."""
        profile = self._profile
        enough = profile.rows_per_batch * (_PACKED_WINDOW_BATCHES if self._recipe.packing else _WINDOW_BATCHES)
        most_bytes = self._budget.buffer_bytes or min(max(enough * row_bytes, LEAST_WINDOW_BYTES), _MOST_WINDOW_BYTES)
        ample = max(profile.rows_per_batch * _AMPLE_BATCHES, _LEAST_AMPLE_ROWS)
        ample = min(ample, _AMPLE_ROWS_IN_STRIPS if profile.others else _AMPLE_ROWS)
        return most_bytes, min(max(ample, enough), _MOST_WINDOW_ROWS)

    def _caps(self, rows: Rows) -> Ints:
        packing = self._recipe.packing
        if self._recipe.splits_rows:
            return np.ones(len(rows), np.int64)
        caps = self._limits.caps(rows.length, rows.rate)
        if packing:
            return np.where(fit_a_line(packing, self._limits, rows), caps, 0)
        return caps

    def refuse_oversize(self, parts: Iterable[Rows]) -> None:
        """Raises if any of these rows breaks a limit alone."""
        shown: list[Rows] = []
        count = 0
        for rows in parts:
            worst = rows[:1].but(length=rows.length.max(axis=1, keepdims=True), rate=rows.rate.min(keepdims=True))
            if self._caps(worst).all():
                continue
            oversize = np.flatnonzero(self._caps(rows) == 0)
            count += len(oversize)
            if len(oversize) and len(shown) < _SHOWN_EXAMPLES:
                shown.append(rows[oversize[:_KEPT_OVERSIZE_ROWS]])
        if count:
            raise self._refusal(Rows.join(shown), count)

    def _refusal(self, rows: Rows, count: int) -> OptionError:
        """The error for `count` oversize rows, of which `rows` are the first."""
        _, one_of_each_example = np.unique(rows.example, return_index=True)
        lines = []
        for at in one_of_each_example[:_SHOWN_EXAMPLES]:
            lengths = zip(self._recipe.axes, rows.length[:, at], strict=True)
            has = ", ".join(f"{frames} frames of {axis.name!r}" for axis, frames in lengths)
            lines.append(f"  {self._name(int(rows.example[at]))} has {has}\n")
        rules = [repr(limit) for limit in self._budget.limits]
        if self._recipe.packing:
            rules.append(repr(self._recipe.packing))
        return OptionError(
            f"{count} row(s) cannot fit a batch even alone, under {', '.join(rules)}:\n{''.join(lines)}"
            "Raise the limit, cut them with chunking=, or set oversize='skip' or oversize='alone'."
        )

    def cut(self, rows: Rows, seed: int) -> Batches:
        """Orders and cuts the rows of any number of windows. A window's batches do not depend on the others."""
        caps = self._caps(rows)
        oversize = rows[:0]
        if self._budget.oversize != "alone" and not caps.all():
            fits = caps > 0
            oversize = rows[~fits]
            if self._budget.oversize == "error":
                raise self._refusal(oversize, len(oversize))
            rows = rows[fits]
            caps = caps[fits]
        if self._recipe.packing and len(rows):
            return self._cut_packed(self._recipe.packing, rows, seed, oversize)
        order, edges = self._cut_padded(rows, caps, seed)
        return Batches(rows, order, edges, None, oversize)

    def _kinds(self, rows: Rows) -> list[Ints]:
        """Keys in which the rows of a padded batch must agree: their group and buckets, if there are any."""
        buckets = self._limits.buckets(rows.length)
        return [rows.group, *buckets] if rows.group.any() else buckets

    def _cut_padded(self, rows: Rows, caps: Ints, seed: int) -> tuple[Ints, Ints]:
        recipe = self._recipe
        segments = [rows.window, *self._kinds(rows)]
        order = order_rows(rows, segments, recipe, self._profile, seed)
        bounds = run_edges(*(key[order] for key in segments))
        length = rows.length.take(order, axis=1)
        return order, self._limits.cut(bounds, caps[order], length, multiple=recipe.row_multiple, least=recipe.min_cuts)

    def _cut_packed(self, packing: Packing, rows: Rows, seed: int, oversize: Rows) -> Batches:
        """Packs pieces into lines, then cuts the lines into batches like any other rows."""
        pieces, sizes = self._pack(packing, rows, seed)
        starts = edges_of(sizes)[:-1]
        order: Ints = np.arange(len(sizes))
        edges: Ints = np.arange(len(sizes) + 1)
        if packing.row_frames is not None and len(pieces):
            taken = packing.extent(pieces.length) + packing.gap
            filled = np.add.reduceat(taken, starts, axis=1) - packing.gap
            lines = pieces[starts].but(length=filled)
            caps = self._limits.caps(filled, lines.rate)
            if self._recipe.ordering == "bucketed":
                order, edges = self._cut_padded(lines, caps, seed)
            else:
                edges = self._limits.cut(run_edges(lines.window, lines.group), caps, filled)
        sizes = sizes[order]
        return Batches(pieces, spread(starts[order], sizes), edges_of(sizes)[edges], np.repeat(order, sizes), oversize)

    def _pack(self, packing: Packing, rows: Rows, seed: int) -> tuple[Rows, Ints]:
        """The pieces, line after line, and how many each line has."""
        if packing.split:
            self._refuse_unequal_fields(rows)
        reorder = self._recipe.ordering == "bucketed"
        segments = [rows.window, rows.group]
        if reorder:
            rows = rows[random_order(rows, segments, seed)]
        else:
            rows = rows[order_rows(rows, segments, self._recipe, self._profile, seed)]
        parts = []
        sizes = []
        for low, high in pairwise(run_edges(rows.window, rows.group)):
            pieces, edges = pack(packing, self._limits, rows[low:high], reorder=reorder)
            parts.append(pieces)
            sizes.append(np.diff(edges))
        return Rows.join(parts), np.concatenate(sizes)

    def _refuse_unequal_fields(self, rows: Rows) -> None:
        unequal = np.flatnonzero((rows.size != rows.size[0]).any(axis=0))
        if len(unequal):
            at = unequal[0]
            raise OptionError(
                f"{self._name(int(rows.example[at]))} has fields of {rows.size[:, at].tolist()} frames, "
                "but Packing(split=True) needs them equally long. Pack whole examples instead."
            )

    def last_of_their_kind(self, batches: Batches) -> Mask:
        """Which of one window's batches, as they were cut, ended because their group or bucket had no more rows."""
        rows = batches.rows
        keys = [rows.group]
        if not self._recipe.packing:
            keys += self._limits.buckets(rows.length)
        return np.isin(batches.edges[1:], run_edges(*(key[batches.order] for key in keys)))

    def finish(self, batches: Batches, count: int, seed: int, tables: int = 1) -> Batches:
        """Splits one window's batches until there are `count`, and puts them in the order in which they are dealt."""
        if not count:
            return batches
        recipe = self._recipe
        batches = replace(batches, edges=split(batches.edges, count - len(batches), recipe.row_multiple))
        if recipe.sort_in_batch and recipe.axes:
            batches = self._sorted_within(batches)
        if not recipe.in_order and tables > 1:
            return batches.take(even_mix(self._held_by_table(batches, tables), seed))
        if not recipe.in_order:
            by_cost = stable_order(ranks(batches.costs()))
            return batches.take(by_cost[cost_ranks(seed, count)])
        if recipe.ordering == "stored" and not recipe.packing and self._kinds(batches.rows):
            return batches.take(self._as_they_fill(batches))
        return batches

    def _sorted_within(self, batches: Batches) -> Batches:
        lead = batches.rows.length[0, batches.order]
        if self._recipe.sort_in_batch == "descending":
            lead = lead.max() - lead
        batch = np.repeat(np.arange(len(batches)), batches.sizes)
        return replace(batches, order=batches.order[stable_order(batch, lead)])

    def _held_by_table(self, batches: Batches, tables: int) -> Ints:
        batch = np.repeat(np.arange(len(batches)), batches.sizes)
        table = batches.rows.tag[batches.order] % tables
        held = np.zeros((len(batches), tables), np.int64)
        np.add.at(held, (batch, table), batches.rows.amounts(self._recipe.weight_by)[batches.order])
        return held

    def _as_they_fill(self, batches: Batches) -> Ints:
        """With groups or buckets, a batch leaves when it is full, and the unfinished ones at the end."""
        rows = batches.rows
        starts = batches.edges[:-1]
        caps = self._limits.caps(rows.length, rows.rate)[batches.order]
        has_room = np.minimum.reduceat(caps, starts) > batches.sizes
        unfinished = self.last_of_their_kind(batches) & has_room
        last_arrival = np.maximum.reduceat(batches.order, starts)
        return stable_order(np.where(unfinished, len(rows), last_arrival))
