"""Links to Kaldi's matrices and vectors. kaldiio decompresses them; what it would unpickle or run never reaches it."""

import io
import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.errors import ExampleError, need
from streambatch.formats.refs import RAW, Form, Ref
from streambatch.manifests.links.base import Link, LinkKind, made_whole
from streambatch.manifests.links.stored import RawFrames, Stored
from streambatch.storage.files import Blob

HEAD_BYTES = 32

_BINARY = b"\0B"
_INTEGERS = _BINARY + b"\4"
_SIZED_INTEGER = np.dtype([("size", "u1"), ("value", "<i4")])
_FLOATS = {b"FM": "<f4", b"DM": "<f8", b"FV": "<f4", b"DV": "<f8"}
_TEXT_START = re.compile(rb"[ \t]*([\[\d+.\r\n-]|nan|inf)")
_NOT_WHOLE = re.compile(rb"[^\d\s\[\]+-]")
_BEYOND_INT32 = re.compile(rb"\d{10}")
_TEXT_BUFFER_BYTES = 4096
_EXTRA_ROWS = 3  # By which Kaldi lets a range overshoot.


class Header(NamedTuple):
    layout: Literal["raw", "compressed", "integers", "text"]
    shape: tuple[int, ...]
    dtype: str
    skip: int  # The bytes before the numbers.
    size: int  # In bytes, with those.


def _text_of(blob: Blob) -> bytes:
    """One line, or all up to the bracket that closes one on it."""
    with blob.open(_TEXT_BUFFER_BYTES) as stream:
        lines = [stream.readline()]
        while b"[" in lines[0] and lines[-1] and b"]" not in lines[-1]:
            lines.append(stream.readline())
    return b"".join(lines)


def _text_rows(text: bytes) -> list[bytes]:
    inner = text.strip().removeprefix(b"[").removesuffix(b"]")
    return [row for row in inner.split(b"\n") if row.strip()]


def _text_header(text: bytes) -> Header:
    if text.count(b"[") != text.count(b"]"):
        raise ValueError("a bracket is not closed")
    rows = _text_rows(text)
    width = len(rows[0].split()) if rows else 0
    shape = (len(rows), width) if b"\n" in text.strip() else (width,)
    whole_type = "<i8" if _BEYOND_INT32.search(text) else "<i4"
    return Header("text", shape, "<f4" if _NOT_WHOLE.search(text) else whole_type, 0, len(text))


def _binary_header(head: bytes) -> Header:
    if head.startswith(_INTEGERS):
        (count,) = struct.unpack_from("<I", head, len(_INTEGERS))
        skip = len(_INTEGERS) + 4
        return Header("integers", (count,), "<i4", skip, skip + count * _SIZED_INTEGER.itemsize)
    kind = head.removeprefix(_BINARY).partition(b" ")[0]
    start = len(_BINARY) + len(kind) + 1
    if kind in _FLOATS:
        sizes = struct.Struct("<xIxI" if kind.endswith(b"M") else "<xI")
        shape = sizes.unpack_from(head, start)
        skip = start + sizes.size
        return Header("raw", shape, _FLOATS[kind], skip, skip + math.prod(shape) * np.dtype(_FLOATS[kind]).itemsize)
    sizes = struct.Struct("<8xII")  # The least value and the range come first.
    rows, columns = sizes.unpack_from(head, start)
    column_bytes = {b"CM": 8 + rows, b"CM2": 2 * rows, b"CM3": rows}[kind]
    skip = start + sizes.size
    return Header("compressed", (rows, columns), "<f4", skip, skip + column_bytes * columns)


def matrix_header(rest: Blob, head: bytes, name: str) -> Header:
    """Of the value with which `rest`, a part of the file `name`, starts. `head` is its first bytes."""
    try:
        if head.startswith(_BINARY):
            return _binary_header(head)
        if _TEXT_START.match(head):
            return _text_header(_text_of(rest))
    except (struct.error, LookupError, ValueError):
        pass
    raise ExampleError(f"{name} has no Kaldi value at byte {rest.offset}. Make the .scp again from its archive.")


def _decoded(data: bytes, header: Header, dtype: str) -> AnyArray:
    if header.layout == "raw":
        return np.frombuffer(data, header.dtype, offset=header.skip).reshape(header.shape)
    if header.layout == "integers":
        return np.frombuffer(data, _SIZED_INTEGER, offset=header.skip)["value"]
    if header.layout == "compressed":
        return np.asarray(need("kaldiio.matio", "kaldi").read_matrix_or_vector(io.BytesIO(data)))
    try:
        return np.array([row.split() for row in _text_rows(data)]).astype(dtype).reshape(header.shape)
    except ValueError:
        raise ExampleError(f"{data!r:.60} is no vector or matrix of numbers. Write it again.") from None


def _kept(shape: tuple[int, ...], ranges: str) -> list[range]:
    """For each axis, what ranges such as `0:9,3:5` keep. Their ends are inclusive."""
    if 0 in shape[1:]:
        raise ExampleError("its matrix is empty. Compute it again, or leave the utterance out.")
    kept = [range(size) for size in shape]
    for axis, part in enumerate(ranges.replace(" ", "").split(",")):
        if part in ("", ":"):
            continue
        ends = re.fullmatch(r"(\d+):(\d+)", part)
        extra = _EXTRA_ROWS if axis == 0 else 0
        if not ends or axis >= len(shape) or not int(ends[1]) <= int(ends[2]) < shape[axis] + extra:
            raise ExampleError(f"the range [{ranges}] lies outside its matrix of {shape}. Correct it.")
        kept[axis] = kept[axis][int(ends[1]) : int(ends[2]) + 1]
    return kept


@dataclass(frozen=True)
class KaldiMatrix(Link):
    path: str
    offset: int = 0
    ranges: str = ""
    dtype: str | None = None  # None for the value's own.

    def _found(self) -> tuple[Blob, Header]:
        rest = Stored(self.path, self.offset).open().data
        header = matrix_header(rest, rest.read(0, HEAD_BYTES), self.path)
        return Stored(self.path, self.offset, header.size).open().data, header

    def open(self) -> Ref:
        blob, header = self._found()
        rows, *others = kept = _kept(header.shape, self.ranges)
        dtype = self.dtype or header.dtype
        slices = tuple(slice(axis.start, axis.stop) for axis in kept)
        form = Form(RAW, dtype, tuple(map(len, others)))
        return made_whole(len(rows), form, lambda: _decoded(blob.read(), header, dtype)[slices])

    def simplest(self, header: Header) -> Link:
        """Whole rows of plain floats can be copied from where they lie."""
        rows, *others = _kept(header.shape, self.ranges)
        shape = header.shape[1:]
        if header.layout != "raw" or self.dtype not in (None, header.dtype) or tuple(map(len, others)) != shape:
            return self
        skip = header.skip + rows.start * Form(RAW, header.dtype, shape).frame_bytes
        return RawFrames(self.path, self.offset + skip, len(rows), header.dtype, shape)

    def reduced(self) -> Link:
        _, header = self._found()
        return self.simplest(header)

    @property
    def files(self) -> Sequence[str]:
        return (self.path,)

    @property
    def kind(self) -> LinkKind:
        return "array"
