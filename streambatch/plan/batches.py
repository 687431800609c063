"""The window planner: rows in, batches out. ShardIndex datasets and streams both go through it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import OptionError
from streambatch.plan.cut import Cutter, split
from streambatch.plan.integers import draw, edges_of, even_draw, ranks, run_edges, seed_of, spread, stable_order
from streambatch.plan.mixing import even_order
from streambatch.plan.order import Profile, order_rows
from streambatch.plan.packing import Packer
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Rows

_QUADRATIC_SECONDS = 15  # The length at which attention costs a typical speech encoder as much as all else.


@dataclass(frozen=True)
class Job:
    """One batch to read."""

    rows: Rows
    line: Ints | None = None  # For packing: equal for the pieces of one row.
    repeated: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Ints | slice) -> "Job":
        return Job(self.rows[which], None if self.line is None else self.line[which], self.repeated)

    def stand_in(self, row: int = 0) -> "Job":
        """One of these rows again, for a step that would otherwise have none."""
        one = self[row : row + 1]
        return Job(one.rows, one.line, repeated=True)


@dataclass(frozen=True)
class Arranged:
    """Rows cut into batches: batch i is `rows[order[edges[i]:edges[i + 1]]]`."""

    rows: Rows
    order: Ints
    edges: Ints
    line: Ints | None  # In the order of `order`.
    oversize: Rows  # Left out, because each breaks a limit alone.

    def __len__(self) -> int:
        return len(self.edges) - 1


class Batches:
    """The batches of one window, in the order in which they are dealt."""

    def __init__(self, batcher: "Batcher", arranged: Arranged, count: int, seed: int, *, corpora: int = 1) -> None:
        recipe = batcher.recipe
        self.oversize = arranged.oversize
        self._edges = edges = split(arranged.edges, count - len(arranged), recipe.row_multiple)
        order = arranged.order
        if recipe.sort_in_batch and recipe.axes and count:
            lead = arranged.rows.length[0, order]
            lead = lead if recipe.sort_in_batch == "ascending" else lead.max() - lead
            order = order[stable_order(np.repeat(np.arange(count), np.diff(edges)), lead)]
        self._all = Job(arranged.rows[order], arranged.line)
        self._places: Ints = np.arange(count)
        if count and not recipe.in_order and corpora > 1:
            self._places = even_order(self._all.rows, edges, corpora, recipe.weight_by, seed)
        elif count and not recipe.in_order:
            self._places = stable_order(ranks(self._costs()))[self.cost_ranks(seed, count)]
        elif count and recipe.ordering == "stored" and not recipe.packing:
            # With groups or buckets, a batch leaves when it is full, and the unfinished ones at the end.
            rows = self._all.rows
            ends = run_edges(rows.group, *batcher.cutter.buckets(rows.length))
            room = np.minimum.reduceat(batcher.cutter.caps(rows.length, rows.rate), edges[:-1]) > np.diff(edges)
            unfinished = np.isin(edges[1:], ends) & room
            self._places = stable_order(np.where(unfinished, order.max() + 1, np.maximum.reduceat(order, edges[:-1])))

    @staticmethod
    def cost_ranks(seed: int, count: int) -> Ints:
        """The cost rank of the batch at each place. Any run of places is a fair sample of cheap and dear ones."""
        return ranks(even_draw(seed, np.arange(count)))

    def _costs(self) -> Ints:
        rows, starts = self._all.rows, self._edges[:-1]
        if not len(rows.length):
            return np.diff(self._edges)
        if self._all.line is not None:
            return np.asarray(np.add.reduceat(rows.length[0], starts))
        longest = np.maximum.reduceat(rows.length[0], starts)
        scale = rows.rate[starts] * _QUADRATIC_SECONDS if rows.rate.all() else int(rows.length[0].sum()) / len(rows) + 1
        return np.asarray(np.diff(self._edges) * longest * (1 + longest / scale))

    def costs(self) -> Ints:
        """What the batch at each place costs a model."""
        return np.asarray(self._costs()[self._places])

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, place: int) -> Job:
        batch = self._places[place]
        return self._all[self._edges[batch] : self._edges[batch + 1]]

    def rows_at(self, places: Ints) -> Rows:
        batches = self._places[places]
        return self._all.rows[spread(self._edges[batches], np.diff(self._edges)[batches])]


class Batcher:
    """Turns rows into batches under one recipe and budget. `sample` is a fair sample of the rows to come."""

    def __init__(self, recipe: Recipe, budget: Budget, sample: Rows, name: Callable[[int], str]) -> None:
        self.recipe, self.budget, self.sample, self._name = recipe, budget, sample, name
        self.cutter = Cutter(budget.limits, recipe.axes)
        self._packer = recipe.packing and Packer(recipe.packing, recipe.axes, budget.limits)
        self._caps(sample)  # Limits that do not suit the fields fail here.

    @cached_property
    def profile(self) -> Profile:
        return Profile.of(self.sample, self.cutter)

    def _caps(self, rows: Rows) -> Ints:
        if self._packer:
            whole = 1 if self._packer.packing.split else self.cutter.caps(rows.length, rows.rate)
            return np.asarray(self._packer.fits(rows) * whole)
        return self.cutter.caps(rows.length, rows.rate)

    def too_large(self, rows: Rows) -> Ints:
        return np.flatnonzero(self._caps(rows) == 0)

    def refuse(self, rows: Rows, count: int) -> OptionError:
        """The error for `count` oversize rows, of which `rows` are the first."""
        shown = rows[np.unique(rows.example, return_index=True)[1][:5]]
        lines = [
            f"{self._name(int(example))} has "
            + ", ".join(
                f"{frames} frames of {axis.name!r}" for axis, frames in zip(self.recipe.axes, length, strict=True)
            )
            for example, length in zip(shown.example, shown.length.T, strict=True)
        ]
        limits = ", ".join(map(repr, (*self.budget.limits, *filter(None, [self.recipe.packing]))))
        return OptionError(
            f"{count} row(s) cannot fit a batch even alone, under {limits}:\n  " + "\n  ".join(lines) + "\n"
            "Raise the limit, cut them with chunking=, or set oversize='skip' or oversize='alone'."
        )

    def arrange(self, rows: Rows, seed: int) -> Arranged:
        """Cuts the rows of any number of windows. A window's batches do not depend on the others."""
        caps, oversize = self._caps(rows), rows[:0]
        if self.budget.oversize != "alone" and not caps.all():
            oversize, rows, caps = rows[caps == 0], rows[caps > 0], caps[caps > 0]
            if self.budget.oversize == "error":
                raise self.refuse(oversize, len(oversize))
        if self._packer and len(rows):
            return self._pack(self._packer, rows, seed, oversize)
        order, edges = self._cut(rows, caps, seed)
        return Arranged(rows, order, edges, None, oversize)

    def _cut(self, rows: Rows, caps: Ints, seed: int) -> tuple[Ints, Ints]:
        recipe = self.recipe
        keys = [rows.window, *[rows.group][: int(rows.group.any())], *self.cutter.buckets(rows.length)]
        order = order_rows(rows, keys, recipe, self.profile, seed)
        bounds = run_edges(*(key[order] for key in keys))
        least = recipe.min_cuts
        return order, self.cutter.cut(
            bounds, caps[order], rows.length.take(order, axis=1), multiple=recipe.row_multiple, least=least
        )

    def _pack(self, packer: Packer, rows: Rows, seed: int, oversize: Rows) -> Arranged:
        """Packs pieces into lines, then cuts the lines into batches like any other rows."""
        kind, keys = self.recipe.ordering, [rows.window, rows.group]
        if packer.packing.split and (uneven := np.flatnonzero((rows.size != rows.size[0]).any(axis=0))).size:
            raise OptionError(
                f"{self._name(int(rows.example[uneven[0]]))} has fields of {rows.size[:, uneven[0]].tolist()} frames, "
                "but Packing(split=True) needs them equally long. Pack whole examples instead."
            )
        if kind == "bucketed":
            rows = rows[stable_order(*keys, draw(seed_of(seed, "order"), rows.tag))]
        else:
            rows = rows[order_rows(rows, keys, self.recipe, self.profile, seed)]
        packed = [
            packer.pack(rows[low:high], reorder=kind == "bucketed")
            for low, high in pairwise(run_edges(rows.window, rows.group))
        ]
        pieces, sizes = Rows.join([part for part, _ in packed]), np.concatenate([np.diff(e) for _, e in packed])
        if not len(pieces):
            return Arranged(pieces, sizes, edges_of(sizes), sizes, oversize)
        starts, gap = edges_of(sizes)[:-1], packer.packing.gap
        order, edges = np.arange(len(sizes)), np.arange(len(sizes) + 1)
        if not packer.flat:
            filled = np.add.reduceat(packer.packing.extent(pieces.length) + gap, starts, axis=1) - gap
            lines = pieces[starts].but(length=filled)
            caps = self.cutter.caps(filled, lines.rate)
            if kind == "bucketed":
                order, edges = self._cut(lines, caps, seed)
            else:
                edges = self.cutter.cut(run_edges(lines.window, lines.group), caps, filled)
        sizes = sizes[order]
        return Arranged(pieces, spread(starts[order], sizes), edges_of(sizes)[edges], np.repeat(order, sizes), oversize)
