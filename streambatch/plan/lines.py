"""Packs pieces into lines, which are the rows of a packed batch. With flat packing a batch is one line."""

import numpy as np

from streambatch.arrays import Floats, Ints, Mask
from streambatch.errors import OptionError
from streambatch.plan.cut import Limits, greedy
from streambatch.plan.integers import ceil_div, edges_of, run_edges, spread, stable_order
from streambatch.plan.limits import UNLIMITED, Cuts, Duration, Frames, Limit, most_cuts
from streambatch.plan.linelimits import LineLimits
from streambatch.plan.packing import Packer, Packing
from streambatch.plan.rows import Rows, by_axis


def _is_plain(limit: Limit) -> bool:
    """Whether it only caps the rows, or the frames of each field."""
    return isinstance(limit, Cuts | Frames) or (isinstance(limit, Duration) and not limit.quadratic)


def check_limits(packing: Packing, limits: Limits) -> None:
    if packing.row_frames is not None:
        return
    for limit in limits.each:
        if not _is_plain(limit):
            raise OptionError(f"Flat packing takes max_frames, max_duration and max_cuts, not {limit}.")


def _most_pieces(packing: Packing, limits: Limits) -> int:
    if packing.row_frames is not None:
        return UNLIMITED
    return most_cuts(limits.each)


def _room(packer: Packer, limits: Limits, rate: Floats) -> Ints:
    """The frames that a line holds on each axis."""
    axes = limits.axes
    room = np.full(len(axes), UNLIMITED)
    for limit in limits.each:
        if isinstance(limit, Frames):
            for at, cap in by_axis("max_frames", limit.max_frames, axes).items():
                room[at] = min(room[at], cap)
        elif isinstance(limit, Duration):
            room[0] = min(room[0], int(limit.frames(axes, rate).min()))
    room -= room % np.array([axis.pad_multiple for axis in axes])
    if packer.spec.row_frames is not None:
        for at, cap in packer.by_axis("row_frames", packer.spec.row_frames, 1).items():
            room[at] = min(room[at], cap)
    return room


def fit_a_line(packer: Packer, limits: Limits, rows: Rows) -> Mask:
    """Which rows do so whole."""
    if not len(rows):
        return np.ones(0, bool)
    room = _room(packer, limits, rows.rate)
    return np.asarray((packer.extent(rows.length) <= room[:, None]).all(axis=0))


def pack(packer: Packer, limits: Limits, rows: Rows, *, reorder: bool) -> tuple[Rows, Ints]:
    """The pieces in packed order, and the edges of the lines."""
    most = _most_pieces(packer.spec, limits)
    room = _room(packer, limits, rows.rate)
    if packer.spec.split:
        rows, edges = _concatenate(rows, int(room.min()), most)
    elif reorder:
        rows, edges = _densely(packer, limits, rows, room, most)
    elif packer.padded:
        edges = np.array([0, len(rows)])
    else:
        edges = _in_order(packer, rows, room, most)
    if packer.padded or _break_limits(packer, limits, rows, edges):
        edges = LineLimits(packer, limits).lines(rows, edges, room, most)
    return rows, edges


def _break_limits(packer: Packer, limits: Limits, pieces: Rows, edges: Ints) -> bool:
    """Whether some line does so alone. Its room covers only the plain limits."""
    if not packer.divides_lines or all(map(_is_plain, limits.each)):
        return False
    return not limits.caps(packer.widths(pieces.length, edges), pieces.rate[edges[:-1]]).all()


def _in_order(packer: Packer, rows: Rows, room: Ints, most: int) -> Ints:
    taken = packer.taken(rows.length)
    most_taken = room[:, None] + taken - packer.extent(rows.length)  # No gap follows the last piece.

    def fits(candidates: Ints) -> Mask:
        filled = np.cumsum(taken[:, candidates], axis=2)
        return np.asarray((filled <= most_taken[:, candidates]).all(axis=0))

    return greedy(np.array([0, len(rows)]), np.full(len(rows), most), fits)


def _densely(packer: Packer, limits: Limits, rows: Rows, room: Ints, most: int) -> tuple[Rows, Ints]:
    taken = packer.taken(rows.length)
    room = room + packer.gap[:, 0]  # No gap follows the last piece.
    # One size stands for all axes: the largest share of its room that a piece takes on any of them.
    is_limited = room < UNLIMITED - max(axis.pad_multiple for axis in limits.axes)
    scale = int(room[is_limited].max(initial=1))
    sizes = np.zeros(len(rows), np.int64)
    if scale > 1:
        sizes = ceil_div(taken * scale, room[:, None]).max(axis=0)
    line = _fill_lines(sizes, scale, most)
    order = stable_order(line)
    return rows[order], run_edges(line[order])


def _concatenate(rows: Rows, room: int, most: int) -> tuple[Rows, Ints]:
    """Lays all rows end to end, and cuts wherever a line is full."""
    row_edges = edges_of(rows.length[0])
    total = int(row_edges[-1])
    cuts = [0]
    while cuts[-1] < total:
        first_row = int(np.searchsorted(row_edges, cuts[-1], "right")) - 1
        end_of_most = int(row_edges[min(first_row + most, len(rows))])
        cuts.append(min(cuts[-1] + room, end_of_most))
    line_edges = np.array(cuts)
    first_line = np.searchsorted(line_edges, row_edges[:-1], "right") - 1
    piece_count = np.searchsorted(line_edges, row_edges[1:]) - first_line
    owner = np.repeat(np.arange(len(rows)), piece_count)
    line = spread(first_line, piece_count)
    begin = np.maximum(line_edges[line], row_edges[owner])
    end = np.minimum(line_edges[line + 1], row_edges[owner + 1])
    pieces = rows[owner]
    size = np.broadcast_to(end - begin, pieces.size.shape)
    return pieces.but(start=pieces.start + begin - row_edges[owner], size=size, length=size), run_edges(line)


def _fill_lines(sizes: Ints, room: int, most: int) -> Ints:
    """A line for each piece. The pieces come in random order, which makes lines differ between epochs."""
    line = np.empty(len(sizes), np.int64)
    left = stable_order(sizes)  # The pieces with no line yet, from small to large.
    opened = 0
    while len(left):
        # Open fewer lines than are needed, so that each finds a close fit. The rest is packed in the next turn.
        count = max(int(sizes[left].sum()) // room * 2 // 3, len(left) // most // 2, 1)
        free = np.full(count, room)
        held = np.zeros(count, np.int64)
        largest = int(sizes[left[-1]])
        bulk = room - 2 * largest
        if bulk > largest > 0:  # Long lines take most of their pieces as they come.
            picks, into = _as_they_come(sizes, left, bulk, count, most)
            np.subtract.at(free, into, sizes[left[picks]])
            held += np.bincount(into, minlength=count)
            line[left[picks]] = opened + into
            left = np.delete(left, picks)
        lines: Ints = np.flatnonzero(held < most)
        while len(lines) and len(left):
            picks, lines = _closest_fits(sizes[left], lines, free, held)
            free[lines] -= sizes[left[picks]]
            held[lines] += 1
            line[left[picks]] = opened + lines
            left = np.delete(left, picks)
            lines = lines[held[lines] < most]
        opened += count
    return line


def _as_they_come(sizes: Ints, left: Ints, bulk: int, count: int, most: int) -> tuple[Ints, Ints]:
    """Fills `count` lines up to about `bulk`. Gives places in `left`, and the line for each."""
    picks = np.argsort(left)
    into = edges_of(sizes[left[picks]])[:-1] // bulk
    nth = np.arange(len(into)) - np.searchsorted(into, into)
    taken = (into < count) & (nth < most)
    return picks[taken], into[taken]


def _closest_fits(sizes: Ints, lines: Ints, free: Ints, held: Ints) -> tuple[Ints, Ints]:
    """Each of these lines takes the largest of the ascending `sizes` that fits. Gives those, and the line for each."""
    lines = lines[np.argsort(-free[lines], kind="stable")]
    fitting = np.searchsorted(sizes, free[lines], "right")
    # An empty line takes any piece, so one that is too large for all gets a line of its own.
    best = np.where(held[lines], fitting, len(sizes)) - 1
    turns = np.arange(len(lines))
    picks = np.minimum.accumulate(best + turns) - turns  # No two lines take the same piece.
    found = picks >= 0
    return picks[found], lines[found]
