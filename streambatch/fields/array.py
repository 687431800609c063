"""Stored numeric sequences: `.npy` members, Parquet lists, and lists in JSON."""

import functools
import io
import math
import re
import tokenize
from typing import Any, NamedTuple, Protocol, Unpack, runtime_checkable

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.errors import ExampleError, OptionError
from streambatch.fields.base import Inputs, PadOptions, SequenceField
from streambatch.fields.casting import cast, cast_into
from streambatch.fields.subclasses import overrides
from streambatch.formats.refs import RAW, Form, Measure, Ref
from streambatch.storage.files import Blob

_USUAL_HEADER_BYTES = 256
_MOST_HEADER_BYTES = 1 << 14
_PREFIX_BYTES = 10  # The magic string, the version, and the header's size in the last two.
_PLAIN_HEADER = re.compile(
    rb"\{'descr': '([<|][biufc]\d+)', 'fortran_order': False, 'shape': \((\d+(?:, \d+)*),?\), \} *\n"
)


def is_npy(head: bytes) -> bool:
    return head.startswith(b"\x93NUMPY")


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool
    skip: int  # Where the data starts.


def _parsed_header(blob: Blob, head: bytes) -> NpyHeader:
    usual = _PLAIN_HEADER.match(head, _PREFIX_BYTES)
    if usual:  # NumPy's own parser compiles the header, which takes ten times longer.
        shape = tuple(map(int, usual[2].split(b",")))
        size = int.from_bytes(head[_PREFIX_BYTES - 2 : _PREFIX_BYTES], "little")
        return NpyHeader(shape, np.dtype(usual[1].decode()), False, _PREFIX_BYTES + size)
    stream = io.BytesIO(blob.read(0, _MOST_HEADER_BYTES))
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(stream)
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        raise ExampleError(f"its .npy header is damaged ({error}). Write it again.") from None
    return NpyHeader(shape, dtype, fortran, stream.tell())


def npy_header(blob: Blob) -> NpyHeader:
    """The header of an `.npy` value, checked against its size."""
    head = blob.read(0, _USUAL_HEADER_BYTES)
    if not is_npy(head):
        raise ExampleError("it is not an .npy array. Store it with numpy.save, or write a field with its own decoder.")
    header = _parsed_header(blob, head)
    shape, dtype, _, skip = header
    if dtype.kind not in "biufc":
        raise ExampleError(
            f"it is an array of {dtype}, not of numbers. Pickled objects are never loaded: store numbers."
        )
    if min(shape, default=0) < 0 or skip + math.prod(shape) * dtype.itemsize != blob.size:
        raise ExampleError(
            f"its header declares {dtype} {shape}, which does not match its {blob.size:,} bytes. Write it again."
        )
    return header


def load_npy(blob: Blob) -> AnyArray:
    shape, dtype, fortran, skip = npy_header(blob)
    array = np.frombuffer(blob.read(skip), dtype).reshape(shape, order="F" if fortran else "C")
    return array.astype(dtype.newbyteorder("="), order="C")


def array_or_bytes(data: bytes) -> AnyArray | bytes:
    """The array of an `.npy` value. Other bytes stay as they are."""
    return load_npy(Blob.of(data)) if is_npy(data) else data


@runtime_checkable
class TorchDType(Protocol):
    """`torch.dtype`, without the import of torch."""

    @property
    def is_floating_point(self) -> bool: ...


DType = str | type | np.dtype[np.generic] | TorchDType


def parse_dtype(dtype: DType | None) -> np.dtype[Any] | None:
    """A NumPy or torch type, or its name."""
    if dtype is None:
        return None
    if isinstance(dtype, TorchDType):
        dtype = str(dtype)
    try:
        parsed = np.dtype(dtype.removeprefix("torch.") if isinstance(dtype, str) else dtype)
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
    """Gives (B, T, ...), where time is the first stored axis.

    Args:
        stored: A tar member, a column, or a path in JSON or a struct. By default, the field's name in the batch.
        dtype: The type in the batch. By default, the stored one.
        rate: Frames a second. By default, what was noted when the shard was written.
        pad_value, pad_side, pad_to, pad_multiple: What fills the padding, where it goes, a batch's least width, and
            what that width is a multiple of.
        optional: Whether an example may lack it, and then has length 0.
    """

    inputs = Inputs(family="array", kinds=("array", "lists", "bytes", "json", "value"), copied=("json", "value"))

    def __init__(
        self,
        stored: str | None = None,
        *,
        dtype: DType | None = None,
        rate: float | None = None,
        **options: Unpack[PadOptions],
    ) -> None:
        super().__init__(stored, rate=rate, **options)
        self.dtype = parse_dtype(dtype)

    @property
    def signature(self) -> str:
        return f"{super().signature}:{self.dtype}"

    @property
    def _has_own_decoder(self) -> bool:
        """A subclass's `decode` may give anything, so the stored header and frames say nothing of the result."""
        return overrides(self, "decode")

    def decode(self, data: Any) -> AnyArray:
        array = np.atleast_1d(load_npy(Blob.of(data))) if isinstance(data, bytes) else np.asarray(data)
        if array.dtype.kind not in "biufc" or not array.ndim:
            raise ExampleError(f"it is {data!r:.60}, not a list of numbers. Use sb.Value.")
        return array

    def measure(self, data: Any) -> Measure:
        if self._has_own_decoder:
            return super().measure(data)
        if not isinstance(data, Blob):
            array = self.decode(data)
            return Measure(len(array), _form("json", array.dtype, array.shape[1:]))
        shape, dtype, fortran, skip = npy_header(data)
        codec = "npy" if fortran and len(shape) > 1 else RAW
        length = shape[0] if shape else 1
        return Measure(length, _form(codec, dtype, shape[1:]), skip)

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
        return form.codec == RAW and not self._has_own_decoder

    def load(self, ref: Ref) -> AnyArray:
        return cast(super().load(ref), self.dtype)

    def read(self, ref: Ref, start: int, out: AnyArray) -> None:
        if ref.form.codec == RAW and not self._has_own_decoder:
            cast_into(out, ref.frames(start, len(out)))
        else:
            super().read(ref, start, out)
