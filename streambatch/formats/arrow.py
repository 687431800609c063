"""Between Arrow and NumPy. pyarrow's own ways would import pandas, which takes longer than a first batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streambatch.arrays import AnyArray, Ints, Mask
from streambatch.errors import ExampleError
from streambatch.plan.integers import edges_of

_LARGE_STRING = pa.large_string()
_VALIDITY, _DATA = 0, 1  # The buffers of a flat array.
_NEAR_ROWS = 16  # Converting so many unwanted values costs less than one more call.


def _bits(array: pa.Array, buffer: int) -> Mask:
    bits = np.unpackbits(np.frombuffer(array.buffers()[buffer], np.uint8), bitorder="little")
    return bits[array.offset : array.offset + len(array)].view(bool)


def _numpy_type(kind: pa.DataType) -> str:
    size = kind.bit_width // 8
    if pa.types.is_floating(kind):
        return f"f{size}"
    return f"u{size}" if pa.types.is_unsigned_integer(kind) else f"i{size}"


def numbers(array: pa.Array) -> AnyArray:
    """A numeric Arrow array as a NumPy view."""
    if pa.types.is_null(array.type):
        return np.zeros(len(array), np.int64)
    if pa.types.is_boolean(array.type):
        return _bits(array, _DATA) if len(array) else np.zeros(0, bool)
    if not len(array):
        return np.zeros(0, _numpy_type(array.type))
    whole = np.frombuffer(array.buffers()[_DATA], _numpy_type(array.type), array.offset + len(array))
    return whole[array.offset :]


def present(array: pa.Array) -> Mask:
    if array.null_count in (0, len(array)):
        return np.full(len(array), not array.null_count)
    return _bits(array, _VALIDITY)


def arrow(column: AnyArray | pa.Array) -> pa.Array:
    if not isinstance(column, np.ndarray):
        return column
    data = pa.py_buffer(np.ascontiguousarray(column))
    return pa.Array.from_buffers(pa.from_numpy_dtype(column.dtype), len(column), [None, data])


def strings(values: Sequence[str | bytes | None], kind: pa.DataType = _LARGE_STRING) -> pa.Array:
    """What `pa.array` gives for text or bytes."""
    encoded = [value.encode() if isinstance(value, str) else value or b"" for value in values]
    edges = edges_of(np.fromiter(map(len, encoded), np.int64))
    if kind != _LARGE_STRING:
        if edges[-1] >= 2**31:
            raise ExampleError("A value of over 2 GB does not fit a Parquet column. Use tar.")
        edges = edges.astype(np.int32)
    validity = None
    if None in values:
        validity = pa.py_buffer(np.packbits([value is not None for value in values], bitorder="little"))
    return pa.Array.from_buffers(kind, len(values), [validity, pa.py_buffer(edges), pa.py_buffer(b"".join(encoded))])


def pick(array: pa.Array, rows: Ints) -> list[Any]:
    """The values at ascending `rows`, which mostly come in runs."""
    if not len(rows):
        return []
    runs = [rows]
    if rows[-1] - rows[0] >= _NEAR_ROWS + len(rows):
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > _NEAR_ROWS) + 1)
    picked: list[Any] = []
    for run in runs:
        values = array[run[0] : run[-1] + 1].to_pylist()
        if len(values) != len(run):
            values = [values[at] for at in (run - run[0]).tolist()]
        picked += values
    return picked
