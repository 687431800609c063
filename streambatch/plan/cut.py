"""Cuts ordered rows into batches at the limits, many windows at a time.

Rows come in segments that no batch crosses. `bounds` are the edges of those, and a row's cap is the most rows of a
batch that holds it.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from streambatch.arrays import Floats, Ints, Mask
from streambatch.plan.limits import UNLIMITED, Limit
from streambatch.plan.rows import Axis

_MOST_CELLS = 1 << 21  # Rows looked at in one step, over all segments.
_FIRST_LOOK = 64  # Rows looked at in each segment.
_LEAST_LOOK = 8
_EXACT_IN_FLOAT32 = 2**24


def _least_in_runs(values: Ints, sizes: Ints) -> Ints:
    """For each i, the least of `values[i : i + sizes[i]]`, which two overlapping runs of 2**level values give."""
    count = len(values)
    least = np.empty((int(sizes.max()).bit_length(), count), np.int32)
    least[0] = values
    for level in range(1, len(least)):
        half = 1 << (level - 1)
        np.minimum(least[level - 1, :-half], least[level - 1, half:], out=least[level, :-half])
    # Steps are taken in place, because fresh memory costs as much as the arithmetic.
    levels = np.frexp(sizes.astype(np.float32 if count < _EXACT_IN_FLOAT32 else np.float64))[1]
    levels -= 1
    cells: Ints = np.multiply(levels, count, dtype=np.int64)
    cells += np.arange(count, dtype=np.int32)
    found = least.take(cells)
    cells += sizes - (1 << levels)
    return np.asarray(np.minimum(found, least.take(cells), out=found))


def _reach(bounds: Ints, caps: Ints) -> Ints:
    """A batch stops at the end of its segment, and before the first row that is as many rows away as its own cap."""
    count = len(caps)
    rows = np.arange(count, dtype=np.int32)
    first_allowed = np.maximum.accumulate(rows - caps + 1).clip(0)  # To start a batch that reaches each row.
    stop = np.cumsum(np.bincount(first_allowed, minlength=count)[:count], dtype=np.int32)
    segment_end = np.repeat(bounds[1:].astype(np.int32), np.diff(bounds))
    return np.asarray(np.minimum(stop, segment_end) - rows)


def _largest(bounds: Ints, caps: Ints) -> Ints:
    """For each row, the most rows of a batch that starts with it. It obeys the least cap within its reach."""
    caps = caps.clip(1, len(caps)).astype(np.int32)
    reach = _reach(bounds, caps)
    return np.asarray(np.minimum(_least_in_runs(caps, reach), reach))


def follow(sizes: Ints) -> Ints:
    """The edges of the batches from row 0 on, if one that starts at row i has `sizes[i]` rows."""
    view = np.ascontiguousarray(sizes).data  # Indexing it makes no NumPy scalar.
    count = len(sizes)
    at = 0
    edges = [at]
    while at < count:
        at += view[at]
        edges.append(at)
    return np.array(edges)


def rounded(sizes: Ints, multiple: int) -> Ints:
    if multiple == 1:
        return sizes
    return np.where(sizes > multiple, sizes - sizes % multiple, sizes)


def greedy(bounds: Ints, caps: Ints, fits: Callable[[Ints], Mask] | None = None, multiple: int = 1) -> Ints:
    """The edges of the batches that fill up in order. A batch has at least one row.

    `fits` gets a matrix of row numbers, one line per open batch, and says for each prefix whether it is allowed. All
    segments then advance together, so NumPy is called once per batch of the longest segment.
    """
    if not len(caps):
        return np.zeros(1, np.int64)
    largest = _largest(bounds, caps)
    if fits is None:
        return follow(rounded(largest, multiple))
    starts = bounds[:-1]
    ends = bounds[1:]
    edges = [bounds[-1:]]
    look = _FIRST_LOOK
    while len(starts):
        reach = largest[starts]
        width = min(int(reach.max()), look)
        candidates = np.minimum(starts[:, None] + np.arange(width), len(caps) - 1)
        fitting = np.logical_and.accumulate(fits(candidates), axis=1).sum(axis=1)
        taken = np.minimum(np.maximum(fitting, 1), reach)
        closed = (taken < width) | (reach <= width)  # The others may hold more than was looked at: look again.
        affordable = max(_MOST_CELLS // len(starts), _LEAST_LOOK)
        if not closed.any():
            affordable = max(affordable, 2 * width)
        look = min(2 * int(taken.max()) + _LEAST_LOOK, affordable)
        edges.append(starts[closed])
        starts = np.where(closed, starts + rounded(taken, multiple), starts)
        unfinished = starts < ends
        if not unfinished.all():
            starts = starts[unfinished]
            ends = ends[unfinished]
    return np.sort(np.concatenate(edges))


def split(edges: Ints, extra: int, multiple: int) -> Ints:
    """Makes `extra` more batches by halving those with the most rows. Both halves respect the row multiple."""
    while extra:
        sizes = np.diff(edges)
        chosen = np.argsort(-sizes, kind="stable")[:extra]
        chosen = chosen[sizes[chosen] > sizes[chosen[0]] // 2]
        size = sizes[chosen]
        whole_half = np.maximum(size // (2 * multiple), 1) * multiple
        half = np.where(size > multiple, whole_half, size // 2)
        edges = np.sort(np.concatenate([edges, edges[chosen] + half]))
        extra -= len(chosen)
    return edges


class Limits:
    """Several limits at once, applied to lengths that come as an (axes, rows) array."""

    def __init__(self, each: Sequence[Limit], axes: Sequence[Axis]) -> None:
        self.each = each
        self.axes = axes
        self._joint = [limit for limit in each if limit.joint]

    def _padded(self, length: Ints) -> list[Ints]:
        return [axis.padded(row) for axis, row in zip(self.axes, length, strict=True)]

    def _fits(self, count: Ints, longest: Ints, total: Ints) -> Mask:
        answers = [limit.fits(self.axes, count, self._padded(longest), list(total)) for limit in self._joint]
        return np.asarray(np.logical_and.reduce(np.broadcast_arrays(*answers)))

    def _prefixes_fit(self, length: Ints, candidates: Ints) -> Mask:
        own = length.take(candidates, axis=1)
        count = np.arange(1, candidates.shape[1] + 1)
        fits = self._fits(count, np.maximum.accumulate(own, axis=2), np.cumsum(own, axis=2))
        return np.broadcast_to(fits, candidates.shape)

    def caps(self, length: Ints, rate: Floats) -> Ints:
        """For each row, the most rows of a batch that holds it: 0 if it breaks a limit alone."""
        caps = np.full(len(rate), UNLIMITED)
        padded = self._padded(length)
        for limit in self.each:
            np.minimum(caps, limit.rows(self.axes, padded, rate), out=caps)
        if self._joint:
            fits_alone = self._fits(np.ones(len(rate), np.int64), length, length)
            return np.where(fits_alone, caps, 0)
        return caps

    def capacity(self, length: Ints, rate: Floats) -> Ints:
        """For each row, how many like it make a full batch."""
        high = self.caps(length, rate)
        if not self._joint:
            return high
        low = np.zeros_like(high)
        while (low < high).any():
            middle = (low + high + 1) // 2
            fits = self._fits(middle, length, length * middle)
            low = np.where(fits, middle, low)
            high = np.where(fits, high, np.maximum(middle - 1, low))
        return high

    def buckets(self, length: Ints) -> list[Ints]:
        """Keys in which the rows of a batch must agree."""
        padded = self._padded(length)
        found = (limit.bucket(self.axes, padded) for limit in self.each)
        return [bucket for bucket in found if bucket is not None]

    def cut(self, bounds: Ints, caps: Ints, length: Ints, *, multiple: int = 1, least: int = 1) -> Ints:
        """The edges of the batches. A segment's short last batch borrows rows, up to `least`, if the limits allow."""
        fits = partial(self._prefixes_fit, length) if self._joint else None
        edges = greedy(bounds, caps, fits, multiple)
        if least > 1 and (least < multiple or least % multiple == 0):
            _borrow(edges, bounds, caps, fits, multiple, least)
        return edges


def _borrow(
    edges: Ints, bounds: Ints, caps: Ints, fits: Callable[[Ints], Mask] | None, multiple: int, least: int
) -> None:
    """Moves edges back, from the end of each segment on, for as long as the lender falls short in turn."""
    segment_starts = bounds[:-1]
    ends = np.searchsorted(edges, bounds[1:])  # The edge at which each borrower ends.
    while len(ends):
        starts = edges[ends] - least
        is_short = (edges[ends - 1] > starts) & (starts >= segment_starts + least)
        ends = ends[is_short]
        starts = starts[is_short]
        members = starts[:, None] + np.arange(least)
        lender_rows = starts - edges[ends - 2]
        allowed = (caps[members].min(axis=1) >= least) & (lender_rows > 0)
        allowed &= (lender_rows < multiple) | (lender_rows % multiple == 0)
        if fits and len(members):
            allowed &= fits(members)[:, -1]
        segment_starts = segment_starts[is_short][allowed]
        ends = ends[allowed] - 1
        edges[ends] = starts[allowed]
