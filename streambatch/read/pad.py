"""The one padder: where each piece goes in a batch, and the padding around it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import DTypeLike

from streambatch.arrays import AnyArray, Ints
from streambatch.errors import ExampleError, OptionError, one_of
from streambatch.fields.base import PadSide
from streambatch.fields.casting import cast, cast_into
from streambatch.plan.integers import spread
from streambatch.plan.rows import Axis

_SIDES = get_args(PadSide)
_FILL_BYTES = 4096  # Filling this much costs as much as one more slice does.


def offsets_in(width: int, lens: Ints, side: str) -> Ints:
    """Where each row's frames start. With padding on "both" sides, an odd frame goes on the left."""
    if side == "right":
        return np.zeros(len(lens), np.int64)
    return width - lens if side == "left" else (width - lens + 1) // 2


class Layout(NamedTuple):
    """Piece i has `lens[i]` frames, and lies in `row[i]` from `offset[i]`. Pieces are in the order of their places."""

    row: Ints
    offset: Ints
    lens: Ints
    rows: int
    width: int
    plain: bool = False  # Whether each piece starts a row of its own.

    @staticmethod
    def padded(lens: Ints, axis: Axis, side: str = "right") -> "Layout":
        """One piece to a row."""
        width = int(axis.padded(lens.max(initial=0)))
        offset = offsets_in(width, lens, side)
        return Layout(np.arange(len(lens)), offset, lens, len(lens), width, plain=side == "right")

    @staticmethod
    def packed(lens: Ints, axis: Axis, row: Ints, offset: Ints) -> "Layout":
        rows = int(row[-1]) + 1
        width = int(axis.padded((offset + lens).max()))
        return Layout(row, offset, lens, rows, width)

    @property
    def starts(self) -> Ints:
        """Each piece's first frame, counted through all rows."""
        return np.asarray(self.row * self.width + self.offset)

    @property
    def room(self) -> Ints:
        """The frames from each piece's start to the next piece, or to the end of its row."""
        starts = self.starts
        next_start = np.append(starts[1:], self.rows * self.width)
        row_end = (self.row + 1) * self.width
        return np.asarray(np.minimum(next_start, row_end) - starts)

    def owners(self) -> AnyArray:
        """(rows, width): the number of the piece that each frame belongs to, or -1."""
        owners = np.full(self.rows * self.width, -1, np.int32)
        owners[spread(self.starts, self.lens)] = np.repeat(np.arange(len(self.lens)), self.lens)
        return owners.reshape(self.rows, self.width)

    def views(self, out: AnyArray) -> list[AnyArray]:
        places = zip(self.row.tolist(), self.offset.tolist(), self.lens.tolist(), strict=True)
        return [out[row, offset : offset + length] for row, offset, length in places]

    def blank(self, out: AnyArray, value: Any) -> None:
        """Writes `value` wherever no piece lies in `out`, which is (rows, width, ...). May overwrite the rest."""
        if self.plain and self.lens.min() == self.width:
            return
        starts = self.starts
        # A hole may lie before each piece, and after the last.
        low = np.concatenate([[0], starts + self.lens])
        high = np.concatenate([starts, [self.rows * self.width]])
        holes = np.flatnonzero(high > low)
        if len(holes) * _FILL_BYTES > out.nbytes or not out.flags.c_contiguous:
            out[...] = value
        elif len(holes) and out.size:
            frames = out.reshape(self.rows * self.width, -1)
            for first, last in zip(low[holes].tolist(), high[holes].tolist(), strict=True):
                frames[first:last] = value

    def write(self, arrays: Sequence[AnyArray], out: AnyArray, value: Any) -> None:
        self.blank(out, value)
        for row, offset, array in zip(self.row.tolist(), self.offset.tolist(), arrays, strict=True):
            if length := len(array):
                cast_into(out[row, offset : offset + length], array)


def check_pad_value(value: Any, dtype: np.dtype[Any], name: str) -> None:
    """A pad value never changes the type of a batch, and never wraps around."""
    try:
        if value:
            cast(np.array([value], np.float64 if dtype.kind in "fc" else None), dtype)
    except (ExampleError, OverflowError):
        raise OptionError(
            f"The pad value {value} does not fit {name}, which is {dtype}. Change the value or the dtype."
        ) from None


def common_form(
    arrays: Sequence[AnyArray], name: str, dtype: DTypeLike | None = None
) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The type and frame shape that all `arrays` with frames share."""
    if not len(arrays):
        raise OptionError(f"There are no {name} to collate. Pass at least one.")
    with_frames = [array for array in arrays if len(array)] or [arrays[0]]
    forms = {(dtype or array.dtype, array.shape[1:]) for array in with_frames}
    if len(forms) > 1:
        first, second, *_ = sorted(f"{np.dtype(kind)} frames of shape {shape}" for kind, shape in forms)
        raise OptionError(f"Cannot collate {name}: some have {first} and {second}. Only their lengths may differ.")
    kind, shape = forms.pop()
    if np.dtype(kind).kind not in "biufc":
        raise OptionError(f"Cannot collate {name}: they hold {kind}, not numbers.")
    return np.dtype(kind), shape


def batch_shape(layout: Layout, frame: tuple[int, ...], time_axis: int) -> tuple[int, ...]:
    return (layout.rows, *frame[:time_axis], layout.width, *frame[time_axis:])


def pad(
    arrays: Sequence[AnyArray],
    value: Any,
    side: str = "right",
    *,
    dtype: DTypeLike | None = None,
    time_axis: int = 0,
    pad_to: int = 0,
    pad_multiple: int = 1,
) -> tuple[AnyArray, Ints]:
    """A new padded batch, with time where the arrays have it, and the lengths."""
    one_of("The padding side", side, _SIDES)
    if any(array.ndim <= time_axis for array in arrays):
        raise OptionError(f"Cannot pad along axis {time_axis}: an array has too few axes.")
    if time_axis:
        arrays = [np.moveaxis(array, time_axis, 0) for array in arrays]
    kind, frame = common_form(arrays, "arrays", dtype)
    check_pad_value(value, kind, "the arrays")
    lens = np.array([len(array) for array in arrays])
    layout = Layout.padded(lens, Axis("", pad_to=pad_to, pad_multiple=pad_multiple), side)
    out = np.empty(batch_shape(layout, frame, time_axis), kind)
    time_second = np.moveaxis(out, time_axis + 1, 1) if time_axis else out
    layout.write(arrays, time_second, value)
    return out, lens
