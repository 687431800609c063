"""The limits on a packed batch in which some fields are padded, and so have a row for each piece."""

import numpy as np

from streambatch.arrays import Floats, Ints, Mask
from streambatch.plan.cut import Limits, greedy
from streambatch.plan.limits import Duration, Frames, Function
from streambatch.plan.packing import Packer
from streambatch.plan.rows import Rows


class LineLimits:
    """A limit on frames sees each field's own shape. One that gives a number of rows counts lines."""

    def __init__(self, packer: Packer, limits: Limits) -> None:
        self._packer = packer
        self._limits = limits

    def _hold(self, lines: Ints, pieces: Ints, longest: Ints, total: Ints, rate: Floats) -> Mask:
        axes = self._limits.axes
        rows = [pieces if at in self._packer.padded else lines for at in range(len(axes))]
        widths = [axis.padded(own) for axis, own in zip(axes, longest, strict=True)]
        areas = [count * width for count, width in zip(rows, widths, strict=True)]
        hold = np.ones(len(lines), bool)
        for limit in self._limits.each:
            if isinstance(limit, Function):
                hold &= limit.fits(axes, lines, widths, list(total))
            elif limit.joint:
                hold &= limit.fits(axes, np.ones_like(lines), areas, list(total))
            elif isinstance(limit, Frames):
                hold &= limit.rows(axes, areas, rate) > 0
            else:
                hold &= limit.rows(axes, widths, rate) >= (rows[0] if isinstance(limit, Duration) else lines)
        return hold

    def _prefixes_hold(self, lines: Ints | int, pieces: Ints, longest: Ints, total: Ints, rate: Floats) -> Mask:
        """All have a line for each open batch, as `greedy` asks, but limits take plain columns."""
        flat = (len(longest), -1)
        lines = np.broadcast_to(lines, pieces.shape).ravel()
        rate = np.minimum.accumulate(rate, axis=1).ravel()
        return self._hold(lines, pieces.ravel(), longest.reshape(flat), total.reshape(flat), rate).reshape(pieces.shape)

    def lines(self, pieces: Rows, bounds: Ints, room: Ints, most: int) -> Ints:
        """The edges of lines that fill up in order, each within its `room` and fit to be a batch."""
        packer = self._packer
        taken = packer.taken(pieces.length)
        spare = taken - packer.extent(pieces.length)

        def fits(candidates: Ints) -> Mask:
            own = pieces.length[:, candidates]
            widths = np.cumsum(taken[:, candidates], axis=2) - spare[:, candidates]
            has_room = (widths <= room[:, None, None]).all(axis=0)
            total = widths.copy()
            widths[packer.padded] = np.maximum.accumulate(own[packer.padded], axis=2)
            total[packer.padded] = np.cumsum(own[packer.padded], axis=2)
            count = np.cumsum(np.ones_like(candidates), axis=1)
            return np.asarray(has_room & self._prefixes_hold(1, count, widths, total, pieces.rate[candidates]))

        return greedy(bounds, np.full(len(pieces), most), fits)

    def batches(self, lines: Rows, sizes: Ints, total: Ints, bounds: Ints) -> Ints:
        """The edges of batches that fill up in order. Each line has `sizes` pieces, and `total` frames."""

        def fits(candidates: Ints) -> Mask:
            count = np.arange(1, candidates.shape[1] + 1)
            pieces = np.cumsum(sizes[candidates], axis=1)
            longest = np.maximum.accumulate(lines.length[:, candidates], axis=2)
            summed = np.cumsum(total[:, candidates], axis=2)
            return self._prefixes_hold(count, pieces, longest, summed, lines.rate[candidates])

        return greedy(bounds, np.full(len(lines), len(lines)), fits)
