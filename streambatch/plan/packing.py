"""Lays several examples end to end in one row."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import OptionError, whole
from streambatch.plan.cut import greedy
from streambatch.plan.integers import edges_of, run_edges, spread, stable_order
from streambatch.plan.limits import UNLIMITED, Cuts, Duration, Frames, Limit, PerField
from streambatch.plan.rows import Axis, Rows, by_axis


@dataclass(frozen=True)
class Packing:
    """Packs examples into rows of at most `row_frames`, or with none given into one flat tensor per batch.

    `row_frames` is in lead frames, or a dict by field. `gap` frames of padding separate neighbours. With `split`,
    an example that does not fit is divided between two rows, which is RETURNN's frame concatenation. With `aligned`,
    an example starts at the same offset in every field, and its shorter fields leave holes.
    """

    row_frames: PerField | None = None
    _: KW_ONLY
    gap: int = 0
    split: bool = False
    aligned: bool = False

    def __post_init__(self) -> None:
        gap = whole("gap", self.gap, 0)
        if isinstance(self.gap, float):  # Integers keep their type, which version 1 states are bound to.
            vars(self).update(gap=gap)

    def check(self, axes: Sequence[Axis]) -> None:
        by_axis("packing", 0, axes)
        if self.split and (self.gap or any(axis.growth for axis in axes)):
            raise OptionError("Packing(split=True) takes no gap, and no transform that changes lengths.")

    def layout(self, length: Ints, line: Ints) -> tuple[Ints, Ints]:
        """Each piece's row in its batch, and its offset on every axis. `line` is equal for pieces of one row."""
        edges = run_edges(line)
        row = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        taken = self.extent(length) + self.gap
        before = np.cumsum(taken, axis=1) - taken
        return row, before - before[:, edges[row]]

    def extent(self, length: Ints) -> Ints:
        return np.broadcast_to(length.max(axis=0), length.shape) if self.aligned else length


def parse_packing(value: object) -> Packing | None:
    if value is None or isinstance(value, Packing):
        return value
    if not isinstance(value, bool):
        raise OptionError(f"packing={value!r} is not understood. Give True or sb.Packing(row_frames).")
    return Packing() if value else None


class Packer:
    """A packing resolved against the fields and limits. A packed row is called a line."""

    def __init__(self, packing: Packing, axes: Sequence[Axis], limits: Sequence[Limit]) -> None:
        self.packing, self._axes, self._limits = packing, axes, limits
        self.flat = packing.row_frames is None
        self._most = min([limit.max_cuts for limit in limits if self.flat and isinstance(limit, Cuts)] + [UNLIMITED])
        for limit in limits if self.flat else ():
            if not isinstance(limit, Cuts | Frames | Duration) or getattr(limit, "quadratic", None):
                raise OptionError(f"Flat packing takes max_frames, max_duration and max_cuts, not {limit}.")

    def room(self, rate: Ints) -> Ints:
        """The frames that a line holds on each axis."""
        room = np.full(len(self._axes), UNLIMITED)
        for limit in self._limits:
            if isinstance(limit, Frames):
                for at, cap in by_axis("max_frames", limit.max_frames, self._axes).items():
                    room[at] = min(room[at], cap)
            elif isinstance(limit, Duration):
                room[0] = min(room[0], int(limit.frames(self._axes, rate).min()))
        multiples = np.array([axis.pad_multiple for axis in self._axes])
        room -= room % multiples
        size = self.packing.row_frames
        if size is not None:
            sizes = by_axis("row_frames", size, self._axes) if isinstance(size, Mapping) else {0: size}
            for at, cap in sizes.items():
                room[at] = min(room[at], whole("row_frames", cap))
        return room

    def fits(self, rows: Rows) -> Ints:
        if self.packing.split or not len(rows):
            return np.ones(len(rows), bool)
        return np.asarray((self.packing.extent(rows.length) <= self.room(rows.rate)[:, None]).all(axis=0))

    def pack(self, rows: Rows, *, reorder: bool) -> tuple[Rows, Ints]:
        """The pieces in packed order, and the edges of the lines."""
        room, gap = self.room(rows.rate), self.packing.gap
        if self.packing.split:
            return self._concatenate(rows, int(room.min()))
        taken, room = self.packing.extent(rows.length) + gap, room + gap
        if not reorder:

            def fits(at: Ints) -> Ints:
                return np.asarray((np.cumsum(taken[:, at], axis=2) <= room[:, None, None]).all(axis=0))

            return rows, greedy(np.array([0, len(rows)]), np.full(len(rows), self._most), fits)
        # One size stands for all axes: the largest share of its room that a piece takes on any of them.
        scale = int(room[room < UNLIMITED - max(axis.pad_multiple for axis in self._axes)].max(initial=1))
        line = _fill_lines((-(-taken * scale // room[:, None])).max(axis=0) * (scale > 1), scale, self._most)
        order = stable_order(line)
        return rows[order], run_edges(line[order])

    def _concatenate(self, rows: Rows, room: int) -> tuple[Rows, Ints]:
        ends = edges_of(rows.length[0])
        cuts, total = [0], int(ends[-1])
        while cuts[-1] < total:
            first = int(np.searchsorted(ends, cuts[-1], "right")) - 1
            cuts.append(min(cuts[-1] + room, int(ends[min(first + self._most, len(rows))])))
        low = np.searchsorted(cuts, ends[:-1], "right") - 1
        count = np.searchsorted(cuts, ends[1:]) - low
        owner, line, marks = np.repeat(np.arange(len(rows)), count), spread(low, count), np.array(cuts)
        begin, end = np.maximum(marks[line], ends[owner]), np.minimum(marks[line + 1], ends[owner + 1])
        pieces = rows[owner]
        size = np.broadcast_to(end - begin, pieces.size.shape)
        return pieces.but(start=pieces.start + begin - ends[owner], size=size, length=size), run_edges(line)


def _fill_lines(sizes: Ints, room: int, most: int) -> Ints:
    """A line for each piece. The pieces come in random order, which makes lines differ between epochs."""
    line, left, opened = np.empty(len(sizes), np.int64), stable_order(sizes), 0
    while len(left):
        # Open fewer lines than are needed, so that each finds a close fit. The rest is packed in the next turn.
        count = max(int(sizes[left].sum()) // room * 2 // 3, len(left) // most // 2, 1)
        free, held = np.full(count, room), np.zeros(count, np.int64)
        largest = int(sizes[left[-1]])
        if (bulk := room - 2 * largest) > largest > 0:  # Long lines take most of their pieces as they come.
            arrival = np.argsort(left)
            into = edges_of(sizes[left[arrival]])[:-1] // bulk
            place = np.arange(len(into)) - np.searchsorted(into, into)
            pick, into = (column[(into < count) & (place < most)] for column in (arrival, into))
            np.subtract.at(free, into, sizes[left[pick]])
            held += np.bincount(into, minlength=count)
            line[left[pick]], left = opened + into, np.delete(left, pick)
        lines = np.flatnonzero(held < most)
        while len(lines) and len(left):  # In each round, every line takes the largest piece left that fits it.
            lines, steps = lines[np.argsort(-free[lines], kind="stable")], np.arange(len(lines))
            # An empty line takes any piece, so one that is too large for all gets a line of its own.
            best = np.where(held[lines], np.searchsorted(sizes[left], free[lines], "right"), len(left)) - 1
            pick = np.minimum.accumulate(best + steps) - steps  # No two lines take the same piece.
            lines, pick = lines[pick >= 0], pick[pick >= 0]
            free[lines] -= sizes[left[pick]]
            held[lines] += 1
            line[left[pick]], left, lines = opened + lines, np.delete(left, pick), lines[held[lines] < most]
        opened += count
    return line
