"""Cuts ordered rows into batches at the limits, many windows at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.limits import UNLIMITED, Limit
from streambatch.plan.rows import Axis

_MOST_CELLS = 1 << 21  # Rows looked at in one step, over all segments.


def _largest(bounds: Ints, caps: Ints) -> Ints:
    """For each row, the most rows of a batch that starts with it."""
    count = len(caps)
    rows, caps = np.arange(count, dtype=np.int32), caps.clip(1, count).astype(np.int32)
    # A batch stops before the first row that is as many rows away as its own cap...
    barred = np.maximum.accumulate(rows - caps)
    stop = np.cumsum(np.bincount(np.maximum(barred, -1) + 1, minlength=count)[:count], dtype=np.int32)
    reach = np.minimum(stop, np.repeat(bounds[1:].astype(np.int32), np.diff(bounds))) - rows
    # ...and obeys the least cap before that row, which two overlapping runs of 2**level rows give.
    least = np.empty((int(reach.max()).bit_length(), count), np.int32)
    least[0] = caps
    for level in range(1, len(least)):
        half = 1 << level - 1
        np.minimum(least[level - 1, :-half], least[level - 1, half:], out=least[level, :-half])
    level_of = np.frexp(reach.astype(np.float32 if count < 2**24 else np.float64))[1] - 1
    first = level_of.astype(np.int64) * count + rows
    return np.asarray(np.minimum(np.minimum(least.take(first), least.take(first + reach - (1 << level_of))), reach))


def follow(sizes: Ints) -> Ints:
    """The edges of the batches from row 0 on, if one that starts at row i has `sizes[i]` rows."""
    view, count, at, edges = np.ascontiguousarray(sizes).data, len(sizes), 0, [0]
    while at < count:
        edges.append(at := at + view[at])
    return np.array(edges)


def _rounded(sizes: Ints, multiple: int) -> Ints:
    return sizes if multiple == 1 else np.where(sizes > multiple, sizes - sizes % multiple, sizes)


def greedy(bounds: Ints, caps: Ints, fits: Callable[[Ints], Ints] | None = None, multiple: int = 1) -> Ints:
    """The edges of the batches that fill up in order, never crossing `bounds`. A batch has at least one row.

    A batch has no more rows than any member's cap. `fits` gets a matrix of row numbers, one line per open batch,
    and says for each prefix whether it is allowed. All segments then advance together, so NumPy is called once per
    batch of the longest segment.
    """
    if not len(caps):
        return np.zeros(1, np.int64)
    largest = _largest(bounds, caps)
    if fits is None:
        return follow(_rounded(largest, multiple))
    cursor, end, edges, look = bounds[:-1], bounds[1:], [bounds[-1:]], 64
    while len(cursor):
        reach = largest[cursor]
        width = min(int(reach.max()), look)
        at = np.minimum(cursor[:, None] + np.arange(width), len(caps) - 1)
        taken = np.minimum(np.maximum(np.logical_and.accumulate(fits(at), axis=1).sum(axis=1), 1), reach)
        unsure = (taken == width) & (reach > width)  # These may hold more than was looked at: look again.
        look = min(2 * int(taken.max()) + 8, max(_MOST_CELLS // len(cursor), 2 * width * unsure.all(), 8))
        edges.append(cursor[~unsure])
        cursor = cursor + _rounded(taken, multiple) * ~unsure
        if not (unfinished := cursor < end).all():
            cursor, end = cursor[unfinished], end[unfinished]
    return np.sort(np.concatenate(edges))


class Cutter:
    """Applies a set of limits to lengths, which come as an (axes, rows) array."""

    def __init__(self, limits: Sequence[Limit], axes: Sequence[Axis]) -> None:
        self.limits, self.axes = limits, axes
        self._joint = [limit for limit in limits if limit.joint]

    def _padded(self, length: Ints) -> list[Ints]:
        return [axis.padded(row) for axis, row in zip(self.axes, length, strict=True)]

    def _fits(self, count: Ints, longest: Ints, total: Ints) -> Ints:
        answers = [limit.fits(self.axes, count, self._padded(longest), list(total)) for limit in self._joint]
        return np.asarray(np.logical_and.reduce(np.broadcast_arrays(*answers)))

    def caps(self, length: Ints, rate: Ints) -> Ints:
        """For each row, the most rows of a batch that holds it: 0 if it breaks a limit alone."""
        caps, padded = np.full(len(rate), UNLIMITED), self._padded(length)
        for limit in self.limits:
            np.minimum(caps, limit.rows(self.axes, padded, rate), out=caps)
        return caps * self._fits(np.ones(len(rate), np.int64), length, length) if self._joint else caps

    def capacity(self, length: Ints, rate: Ints) -> Ints:
        """For each row, how many like it make a full batch."""
        low, high = np.zeros(len(rate), np.int64), self.caps(length, rate)
        while self._joint and (low < high).any():
            middle = (low + high + 1) // 2
            fits = self._fits(middle, length, length * middle)
            low, high = np.where(fits, middle, low), np.where(fits, high, np.maximum(middle - 1, low))
        return high

    def buckets(self, length: Ints) -> list[Ints]:
        found = (limit.bucket(self.axes, self._padded(length)) for limit in self.limits)
        return [bucket for bucket in found if bucket is not None]

    def cut(self, bounds: Ints, caps: Ints, length: Ints, *, multiple: int = 1, least: int = 1) -> Ints:
        """The edges of the batches. A segment's short last batch borrows rows, up to `least`, if the limits allow."""

        def fits(at: Ints) -> Ints:
            block = length.take(at, axis=1)
            count = np.arange(1, at.shape[1] + 1)
            return np.broadcast_to(
                self._fits(count, np.maximum.accumulate(block, axis=2), np.cumsum(block, axis=2)), at.shape
            )

        edges = greedy(bounds, caps, fits if self._joint else None, multiple)
        if least > 1:
            last = np.searchsorted(edges, bounds[1:])
            low, high = bounds[:-1], bounds[1:]
            while len(last):  # Walk back while the lender falls short in turn.
                start = high - least
                short = (edges[last - 1] > start) & (start >= low + least)
                last, low, start = last[short], low[short], start[short]
                at = start[:, None] + np.arange(least)
                allowed = (caps[at].min(axis=1) >= least) & (start > edges[last - 2])
                if self._joint and len(at):
                    allowed &= fits(at)[:, -1]
                if multiple > 1:
                    left = start - edges[last - 2]
                    allowed &= ((left < multiple) | (left % multiple == 0)) & (
                        least < multiple or least % multiple == 0
                    )
                last, low, high = last[allowed] - 1, low[allowed], start[allowed]
                edges[last] = high
        return edges


def split(edges: Ints, extra: int, multiple: int) -> Ints:
    """Makes `extra` more batches by halving those with the most rows. Both halves respect the row multiple."""
    while extra:
        sizes = np.diff(edges)
        chosen = np.argsort(-sizes, kind="stable")[:extra]
        chosen = chosen[sizes[chosen] > sizes[chosen[0]] // 2]
        size = sizes[chosen]
        half = np.where(size > multiple, np.maximum(size // (2 * multiple), 1) * multiple, size // 2)
        edges, extra = np.sort(np.concatenate([edges, edges[chosen] + half])), extra - len(chosen)
    return edges
