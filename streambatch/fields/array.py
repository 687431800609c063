"""Stored numeric sequences: `.npy` members, Parquet lists, and lists in JSON."""

import functools
import io
import math
import re
import tokenize
from typing import Any

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import ExampleError, OptionError
from streambatch.fields.base import RAW, Form, Ref, SequenceField
from streambatch.fields.casting import cast, cast_into
from streambatch.formats.shard import Column
from streambatch.storage.files import Blob

_PLAIN_HEADER = re.compile(
    rb"\{'descr': '([<|][biufc]\d+)', 'fortran_order': False, 'shape': \((\d+(?:, \d+)*),?\), \} *\n"
)


def is_npy(head: bytes) -> bool:
    return head.startswith(b"\x93NUMPY")


def npy_header(blob: Blob) -> tuple[tuple[int, ...], np.dtype[Any], bool, int]:
    """Shape, type, Fortran order and data offset of an `.npy` value, checked against its size."""
    head = blob.read(0, 256)
    if not is_npy(head):
        raise ExampleError("it is not an .npy array. Store it with numpy.save, or write a field with its own decoder.")
    if usual := _PLAIN_HEADER.match(head, 10):  # NumPy's own parser compiles the header, which takes ten times longer.
        shape, dtype, fortran = tuple(map(int, usual[2].split(b","))), np.dtype(usual[1].decode()), False
        skip = 10 + int.from_bytes(head[8:10], "little")
    else:
        stream, npy = io.BytesIO(blob.read(0, 1 << 14)), np.lib.format
        try:
            first = npy.read_magic(stream) == (1, 0)
            shape, fortran, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream)
        except (ValueError, SyntaxError, tokenize.TokenError) as error:
            raise ExampleError(f"its .npy header is damaged ({error}). Write it again.") from None
        skip = stream.tell()
    if dtype.kind not in "biufc":
        raise ExampleError(
            f"it is an array of {dtype}, not of numbers. Pickled objects are never loaded: store numbers."
        )
    if min(shape, default=0) < 0 or skip + math.prod(shape) * dtype.itemsize != blob.size:
        raise ExampleError(
            f"its header declares {dtype} {shape}, which does not match its {blob.size:,} bytes. Write it again."
        )
    return shape, dtype, fortran, skip


def load_npy(blob: Blob) -> Ints:
    shape, dtype, fortran, skip = npy_header(blob)
    array = np.frombuffer(blob.read(skip), dtype).reshape(shape, order="F" if fortran else "C")
    return array.astype(dtype.newbyteorder("="), order="C")


def array_or_bytes(data: bytes) -> Ints | bytes:
    """The array of an `.npy` value. Other bytes stay as they are."""
    return load_npy(Blob.of(data)) if is_npy(data) else data


def parse_dtype(dtype: Any) -> np.dtype[Any] | None:
    """A NumPy or torch type, or its name."""
    if dtype is None:
        return None
    try:
        parsed = np.dtype(str(dtype)[6:] if str(dtype).startswith("torch.") else dtype)
    except TypeError:
        parsed = np.dtype(object)
    if parsed.kind not in "biufc":
        raise OptionError(
            f"dtype={dtype!r} is not a numeric type that NumPy has. Use float32, float16, int64 or the like."
        )
    return parsed


@functools.lru_cache(1024)
def _form(codec: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Form:
    return Form(codec, dtype.str, shape)


class Array(SequenceField):
    """Gives (B, T, ...), where time is the first stored axis. `rate` is in frames a second."""

    family = "array"
    reads = ("array", "lists", "bytes", "json", "value")

    def __init__(self, stored: str | None = None, *, dtype: Any = None, **options: Any) -> None:
        super().__init__(stored, **options)
        self.dtype = parse_dtype(dtype)

    @property
    def signature(self) -> str:
        return f"{super().signature}:{self.dtype}"

    @property
    def _has_own_decoder(self) -> bool:
        """A subclass's `decode` may give anything, so the stored header and frames say nothing of the result."""
        return self.overrides("decode")

    def in_index(self, column: Column) -> bool:
        return column.kind in ("json", "value")

    def decode(self, data: Any) -> Ints:
        array = np.atleast_1d(load_npy(Blob.of(data))) if isinstance(data, bytes) else np.asarray(data)
        if array.dtype.kind not in "biufc" or not array.ndim:
            raise ExampleError(f"it is {data!r:.60}, not a list of numbers. Use sb.Value.")
        return array

    def measure(self, data: Any) -> tuple[int, Form, int]:
        if self._has_own_decoder:
            return super().measure(data)
        if not isinstance(data, Blob):
            array = self.decode(data)
            return len(array), _form("json", array.dtype, array.shape[1:]), 0
        shape, dtype, fortran, skip = npy_header(data)
        return (shape or (1,))[0], _form("npy" if fortran and len(shape) > 1 else RAW, dtype, shape[1:]), skip

    def output(self, form: Form) -> Form:
        if self._has_own_decoder:
            return Form(rate=self.rate or form.rate)
        dtype = self.dtype or np.dtype(form.dtype or "f4").newbyteorder("=")
        return Form("", dtype.str, form.shape, self.rate or form.rate)

    def mismatch(self, one: Form, other: Form) -> str:
        if one.shape != other.shape:
            return "Time must be the first stored axis, and the other axes must agree."
        return "Give the field one dtype=." if one.dtype != other.dtype else "Give the field one rate=."

    def copies(self, form: Form) -> bool:
        return form.codec == RAW and not form.via and not self._has_own_decoder

    def array(self, ref: Ref) -> Ints:
        return cast(super().array(ref), self.dtype)

    def read(self, ref: Ref, start: int, out: Ints) -> None:
        if ref.form.codec == RAW and not self._has_own_decoder:
            cast_into(out, ref.frames(start, len(out)))
        else:
            super().read(ref, start, out)
