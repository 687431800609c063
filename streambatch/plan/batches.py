"""Turns a window's rows into batches. Indexed shards and streams both come through here."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Ints, Mask
from streambatch.errors import OptionError
from streambatch.plan import tuples
from streambatch.plan.copies import spaced
from streambatch.plan.cut import Limits, rounded, split
from streambatch.plan.integers import edges_of, ranks, run_edges, seed_of, spread, stable_order
from streambatch.plan.jobs import Batches
from streambatch.plan.limits import Cuts, most_cuts
from streambatch.plan.linelimits import LineLimits
from streambatch.plan.lines import check_limits, fit_a_line, pack
from streambatch.plan.order import Profile, cost_ranks, even_mix, noise_of, order_rows, random_order
from streambatch.plan.oversize import find_oversize, refusal
from streambatch.plan.packing import Packer
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Rows

LEAST_WINDOW_BYTES = 128 << 20
MOST_WINDOW_BYTES = 512 << 20
_WINDOW_BATCHES = 64
_PACKED_WINDOW_BATCHES = 512  # A packed window ends in one loose batch, so it needs more of them to stay dense.
# Rows of few bytes would fill a window by the million. More than these sort no better, and only delay the start.
_AMPLE_BATCHES = 2048
_LEAST_AMPLE_ROWS = 8192
_AMPLE_ROWS = 50_000
_AMPLE_ROWS_IN_STRIPS = 1_000_000
MOST_WINDOW_ROWS = 4_000_000

_DROP_TRIES = 3


class Mixing(NamedTuple):
    """Tells what each row adds to which source of a mix."""

    sources: int
    source_of: Callable[[Rows], Ints]
    amount_of: Callable[[Rows], Ints]

    def held(self, batches: Batches) -> Ints:
        """By batch and source."""
        batch = np.repeat(np.arange(len(batches)), batches.sizes)
        held = np.zeros((len(batches), self.sources), np.int64)
        source = self.source_of(batches.rows)[batches.order]
        np.add.at(held, (batch, source), self.amount_of(batches.rows)[batches.order])
        return held


class Batcher:
    """Turns rows into batches under one recipe and budget. `sample` is a fair sample of the rows to come.

    With `has_copies`, a window may hold a row several times. Version 1 turns off `may_drop`, by which
    `tail="drop"` takes short batches too.
    """

    def __init__(
        self,
        recipe: Recipe,
        budget: Budget,
        sample: Rows,
        name: Callable[[int], str],
        *,
        has_copies: bool = False,
        may_drop: bool = True,
    ) -> None:
        self.recipe = recipe
        self.budget = budget
        self.sample = sample
        self.limits = Limits(budget.limits, recipe.axes)
        self.drops_short = may_drop and budget.tail == "drop" and (recipe.min_cuts > 1 or bool(recipe.group_size))
        self._name = name
        self._has_copies = has_copies
        if recipe.packing:
            check_limits(recipe.packing, self.limits)
        if (recipe.group_size or 1) > most_cuts(budget.limits):
            raise OptionError(f"group_size={recipe.group_size} is more than max_cuts allows. Raise max_cuts.")
        self.caps(sample)  # Limits that do not suit the fields fail here.

    @cached_property
    def _profile(self) -> Profile:
        return Profile.of(self.sample, self.limits)

    @property
    def rows_per_batch(self) -> float:
        return self._profile.rows_per_batch

    @property
    def varied_rows(self) -> float:
        """The size of batch that a shuffle must serve. It lies between the average batch's and the average row's."""
        capacity = self.limits.capacity(self.sample.length, self.sample.rate)
        return math.sqrt(self.rows_per_batch * int(np.median(capacity).clip(1)))

    @property
    def sorted_batches(self) -> int:
        """How many a window needs to sort well."""
        return _PACKED_WINDOW_BATCHES if self.recipe.packing else _WINDOW_BATCHES

    @cached_property
    def bucket_count(self) -> int:
        """Of those that the sample falls into."""
        buckets = self.limits.buckets(self.sample.length)
        return np.unique(np.stack(buckets), axis=1).shape[1] if buckets else 1

    @cached_property
    def mean_frames(self) -> float:
        return int(self.sample.frames.sum()) / len(self.sample)

    @property
    def fixed_rows(self) -> int | None:
        """The rows of a full batch, if no limit looks at lengths."""
        limits = self.budget.limits
        return most_cuts(limits) if all(isinstance(limit, Cuts) for limit in limits) else None

    def window_size(self, row_bytes: float, batches: int = 0) -> tuple[float, float]:
        """The most bytes and rows of a window: enough to sort well, and little enough to start at once."""
        profile = self._profile
        enough = profile.rows_per_batch * max(batches, self.sorted_batches)
        most_bytes = self.budget.buffer_bytes or min(max(enough * row_bytes, LEAST_WINDOW_BYTES), MOST_WINDOW_BYTES)
        ample = max(profile.rows_per_batch * _AMPLE_BATCHES, _LEAST_AMPLE_ROWS)
        ample = min(ample, _AMPLE_ROWS_IN_STRIPS if profile.others else _AMPLE_ROWS)
        return most_bytes, min(max(ample, enough), MOST_WINDOW_ROWS)

    def caps(self, rows: Rows) -> Ints:
        """For each row, the most rows of a batch that holds it: 0 if it breaks a limit alone."""
        packer = self.recipe.packer
        if self.recipe.splits_rows:
            return np.ones(len(rows), np.int64)
        caps = self.limits.caps(rows.length, rows.rate)
        if packer:
            return np.where(fit_a_line(packer, self.limits, rows), caps, 0)
        return caps

    def refuse_oversize(self, parts: Iterable[Rows]) -> None:
        """Raises if any of these rows breaks a limit alone."""
        shown, count = find_oversize(parts, self.caps)
        if count:
            raise refusal(Rows.join(shown), count, self.recipe, self.budget, self._name)

    def cut(self, rows: Rows, seed: int) -> Batches:
        """Orders and cuts the rows of any number of windows. A window's batches do not depend on the others."""
        caps = self.caps(rows)
        oversize = rows[:0]
        if self.budget.oversize != "alone" and not caps.all():
            fits = caps > 0
            oversize = rows[~fits]
            if self.budget.oversize == "error":
                raise refusal(oversize, len(oversize), self.recipe, self.budget, self._name)
            rows = rows[fits]
            caps = caps[fits]
        if self.recipe.packer and len(rows):
            return self._cut_packed(self.recipe.packer, rows, seed, oversize)
        if self.recipe.group_size and len(rows):
            return self._cut_tuples(self.recipe.group_size, rows, caps, seed, oversize)
        batches = Batches(rows, *self._cut_padded(rows, caps, seed), None, oversize, rows[:0])
        return self._without_short(batches, caps, seed) if self.drops_short and len(rows) else batches

    def _short(self, batches: Batches, bounds: Ints) -> Mask:
        """Which have under `min_cuts` rows, though the limits allow as many of theirs and of the next in their run."""
        short = batches.sizes < self.recipe.min_cuts
        if short.any():
            ends = batches.edges[1:][short]
            sizes = batches.sizes[short] + ~np.isin(ends, bounds)
            rows = batches.rows[batches.order[spread(batches.edges[:-1][short], sizes)]]
            longest = np.maximum.reduceat(rows.length, edges_of(sizes)[:-1], axis=1)
            rate = np.minimum.reduceat(rows.rate, edges_of(sizes)[:-1])
            most = rounded(self.limits.capacity(longest, rate), self.recipe.row_multiple)
            short[short] = most >= self.recipe.min_cuts
        return short

    def _without_short(self, batches: Batches, caps: Ints, seed: int) -> Batches:
        """The last batch of a sorted run has its longest rows, so as many random ones are left out in their place."""
        left_out = [batches.short]
        for attempt in range(_DROP_TRIES + 1):
            rows = batches.rows
            segments = [rows.window, *self._kinds(rows)]
            bounds = run_edges(*(key[batches.order] for key in segments))
            short = self._short(batches, bounds)
            if not short.any():
                break
            is_left_out = np.repeat(short, batches.sizes)
            if attempt == _DROP_TRIES or self.recipe.ordering == "stored":
                left_out.append(rows[batches.order[is_left_out]])
                batches = batches.take(np.flatnonzero(~short))
                break
            gone = np.zeros(len(rows), bool)
            gone[random_order(rows, segments, seed_of(seed, "short"))[is_left_out]] = True
            left_out.append(rows[gone])
            rows = rows[~gone]
            caps = caps[~gone]
            order, edges = self._cut_padded(rows, caps, seed)
            batches = replace(batches, rows=rows, order=order, edges=edges)
        return replace(batches, short=Rows.join(left_out))

    def _cut_tuples(self, size: int, rows: Rows, caps: Ints, seed: int, oversize: Rows) -> Batches:
        """Short tuples get batches of their own, so that all others are regular."""
        recipe = self.recipe
        segments = [rows.window, *self.limits.buckets(rows.length)]
        by_length = recipe.ordering not in ("random", "stored") and len(rows.length) > 0
        made = tuples.tuples_of(rows, segments, noise_of(rows, seed), size, by_length=by_length)
        firsts = made.members[made.edges[:-1]]
        longest = np.maximum.reduceat(rows.length.take(made.members, axis=1), made.edges[:-1], axis=1)
        heads = rows[firsts].but(length=longest, rate=np.minimum.reduceat(rows.rate[made.members], made.edges[:-1]))
        keys = [*(key[firsts] for key in segments), (made.sizes < size).astype(np.int64)]
        turn = order_rows(heads, keys, recipe, self._profile, seed_of(seed, "tuples"))
        sizes = made.sizes[turn]
        room = self.limits.capacity(heads.length, heads.rate)[turn]
        bounds = run_edges(*(key[turn] for key in keys))
        filled = tuples.fill(bounds, heads.group[turn].tolist(), sizes.tolist(), room.tolist())
        chosen = np.fromiter(chain.from_iterable(filled), np.int64)
        order = made.members[spread(made.edges[turn[chosen]], sizes[chosen])]
        bounds = edges_of(sizes[chosen])[edges_of(np.array(list(map(len, filled))))]
        # The limits have the last word, even on a tuple that does not fit them alone.
        edges = self.limits.cut(bounds, caps[order], rows.length.take(order, axis=1), multiple=recipe.row_multiple)
        batches = Batches(rows, order, edges, None, oversize, rows[:0])
        if not self.drops_short:
            return batches
        short = self._short(batches, edges) | np.repeat(sizes[chosen] < size, sizes[chosen])[edges[:-1]]
        left_out = rows[order[np.repeat(short, batches.sizes)]]
        return replace(batches.take(np.flatnonzero(~short)), short=left_out)

    def _kinds(self, rows: Rows) -> list[Ints]:
        """Keys in which the rows of a padded batch must agree: their group and buckets, if there are any."""
        buckets = self.limits.buckets(rows.length)
        return [rows.group, *buckets] if rows.group.any() else buckets

    def _identity(self, rows: Rows) -> list[Ints]:
        """Keys in which copies agree. All crops of an example count as that."""
        grid = self.recipe.grid
        if grid is None or grid.crops:
            return [rows.example]
        return [rows.example, rows.start[grid.chunked[0]] + grid.left[0]]

    def _capacity(self, rows: Rows, which: Ints) -> Ints:
        return self.limits.capacity(rows.length.take(which, axis=1), rows.rate[which])

    def _cut_padded(self, rows: Rows, caps: Ints, seed: int) -> tuple[Ints, Ints]:
        recipe = self.recipe
        segments = [rows.window, *self._kinds(rows)]
        order = order_rows(rows, segments, recipe, self._profile, seed)
        bounds = run_edges(*(key[order] for key in segments))
        if self._has_copies and not recipe.in_order and not recipe.packing:
            order = spaced(order, bounds, self._identity(rows), partial(self._capacity, rows))
        length = rows.length.take(order, axis=1)
        return order, self.limits.cut(bounds, caps[order], length, multiple=recipe.row_multiple, least=recipe.min_cuts)

    def _cut_packed(self, packer: Packer, rows: Rows, seed: int, oversize: Rows) -> Batches:
        """Packs pieces into lines, then cuts the lines into batches like any other rows."""
        pieces, sizes = self._pack(packer, rows, seed)
        starts = edges_of(sizes)[:-1]
        order: Ints = np.arange(len(sizes))
        edges: Ints = np.arange(len(sizes) + 1)
        if packer.spec.row_frames is not None and len(pieces):
            order, edges = self._cut_lines(packer, pieces, sizes, seed)
        sizes = sizes[order]
        line = np.repeat(order, sizes)
        return Batches(pieces, spread(starts[order], sizes), edges_of(sizes)[edges], line, oversize, rows[:0])

    def _cut_lines(self, packer: Packer, pieces: Rows, sizes: Ints, seed: int) -> tuple[Ints, Ints]:
        """The order of the lines, which have so many pieces each, and the edges of their batches."""
        line_edges = edges_of(sizes)
        lines = pieces[line_edges[:-1]].but(length=packer.widths(pieces.length, line_edges))
        segments = [lines.window, lines.group]
        order: Ints = np.arange(len(lines))
        if self.recipe.ordering == "bucketed":
            segments = [lines.window, *self._kinds(lines)]
            order = order_rows(lines, segments, self.recipe, self._profile, seed)
        bounds = run_edges(*(key[order] for key in segments))
        lines = lines[order]
        if not packer.padded:
            return order, self.limits.cut(bounds, self.limits.caps(lines.length, lines.rate), lines.length)
        total = lines.length.copy()
        total[packer.padded] = np.add.reduceat(pieces.length[packer.padded], line_edges[:-1], axis=1)[:, order]
        return order, LineLimits(packer, self.limits).batches(lines, sizes[order], total, bounds)

    def _pack(self, packer: Packer, rows: Rows, seed: int) -> tuple[Rows, Ints]:
        """The pieces, line after line, and how many each line has."""
        if packer.spec.split:
            self._refuse_unequal_fields(rows)
        # The padded fields of a flat batch need pieces of like length more than its line needs a close fit.
        reorder = self.recipe.ordering == "bucketed" and not (packer.padded and self.recipe.is_flat)
        segments = [rows.window, rows.group]
        if reorder:
            rows = rows[random_order(rows, segments, seed)]
        else:
            rows = rows[order_rows(rows, segments, self.recipe, self._profile, seed)]
        parts = []
        sizes = []
        for low, high in pairwise(run_edges(rows.window, rows.group)):
            pieces, edges = pack(packer, self.limits, rows[low:high], reorder=reorder)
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
        if not self.recipe.packing:
            keys += self.limits.buckets(rows.length)
        return np.isin(batches.edges[1:], run_edges(*(key[batches.order] for key in keys)))

    def finish(self, batches: Batches, count: int, seed: int, mixing: Mixing | None = None) -> Batches:
        """Splits one window's batches until there are `count`, and puts them in the order in which they are dealt."""
        if not count:
            return batches
        recipe = self.recipe
        multiple = recipe.group_size or recipe.row_multiple
        batches = replace(batches, edges=split(batches.edges, count - len(batches), multiple))
        if recipe.sort_in_batch and recipe.axes:
            batches = self._sorted_within(batches)
        if not recipe.in_order and mixing and mixing.sources > 1:
            return batches.take(even_mix(mixing.held(batches), seed))
        if not recipe.in_order:
            by_cost = stable_order(ranks(batches.costs()))
            return batches.take(by_cost[cost_ranks(seed, count)])
        if recipe.ordering == "stored" and not (recipe.packing or recipe.group_size) and self._kinds(batches.rows):
            return batches.take(self._as_they_fill(batches))
        return batches

    def _sorted_within(self, batches: Batches) -> Batches:
        lead = batches.rows.length[0, batches.order]
        if self.recipe.sort_in_batch == "descending":
            lead = lead.max() - lead
        batch = np.repeat(np.arange(len(batches)), batches.sizes)
        return replace(batches, order=batches.order[stable_order(batch, lead)])

    def _as_they_fill(self, batches: Batches) -> Ints:
        """With groups or buckets, a batch leaves when it is full, and the unfinished ones at the end."""
        rows = batches.rows
        starts = batches.edges[:-1]
        caps = self.limits.caps(rows.length, rows.rate)[batches.order]
        has_room = np.minimum.reduceat(caps, starts) > batches.sizes
        unfinished = self.last_of_their_kind(batches) & has_room
        last_arrival = np.maximum.reduceat(batches.order, starts)
        return stable_order(np.where(unfinished, len(rows), last_arrival))
