"""Changes of type that may round a float, but never lose a value."""

from typing import Any

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.errors import ExampleError


def holds_every(stored: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    """Whether no value of one type can be lost in the other."""
    if stored.kind in "iu" and stored.itemsize == 8 and wanted.kind in "fc":  # NumPy calls that safe.
        return False
    return bool(np.can_cast(stored, wanted))


def _loss(lost: AnyArray, wanted: np.dtype[Any]) -> ExampleError:
    return ExampleError(f"its value {lost.flat[0]} does not fit {wanted.name}. Give the field a dtype that holds it.")


def cast_into(out: AnyArray, values: AnyArray) -> None:
    if values.dtype == out.dtype or holds_every(values.dtype, out.dtype):
        out[...] = values
        return
    if values.dtype.kind == "c" and out.dtype.kind != "c":
        if values.imag.any():
            raise _loss(values[values.imag != 0], out.dtype)
        values = values.real
    if values.dtype.kind in "fc" and out.dtype.kind in "fc":
        try:
            with np.errstate(over="raise", under="ignore"):
                out[...] = values
        except FloatingPointError:
            too_large = np.isfinite(values) & (np.abs(values) > np.finfo(out.dtype).max)
            raise _loss(values[too_large], out.dtype) from None
        return
    with np.errstate(all="ignore"):
        out[...] = values
        # The first test misses large integers that were rounded, and the second a change of sign.
        lost = (out != values) | (out.real.astype(values.dtype) != values)
    if lost.any():
        raise _loss(values[lost], out.dtype)


def cast(values: AnyArray, dtype: np.dtype[Any] | None) -> AnyArray:
    if dtype is None or values.dtype == dtype:
        return values
    out = np.empty(values.shape, dtype)
    cast_into(out, values)
    return out
