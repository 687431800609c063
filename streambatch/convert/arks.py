"""Values inside Kaldi archives. kaldiio decodes the matrices; what it would unpickle or run never reaches it."""

import io
import math
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.convert.entry import Entry
from streambatch.convert.pending import Computed, Pending, open_ref
from streambatch.errors import ExampleError, ShardError, need
from streambatch.formats.refs import Ref
from streambatch.storage.files import Blob, File

_BINARY = b"\0B"
_INTEGERS = _BINARY + b"\4"  # A count and then the items, each of four bytes with that size before it.
_COMPRESSED = _BINARY + b"CM"
_ITEM_BYTES = {b"FM": 4, b"DM": 8, b"FV": 4, b"DV": 8}
_HEAD_BYTES = 32
_KEY_BYTES = 1024
_EXTRA_ROWS = 3  # By which Kaldi lets a range overshoot.

_KEY = re.compile(rb"\s*(?P<key>[^\s\0]+)[ \t]")
_WRAPPER = re.compile(rb"(?P<kind>AUDIO|NPY)(?P<width>.)", re.DOTALL)  # kaldiio's. A size of that width follows.
_MATRIX = re.compile(rb"\0B|\s*[\[\d-]")


class ArkValue(NamedTuple):
    field: str  # "audio" or "features".
    value: Pending
    end: int  # In the archive.


def _text_size(blob: Blob) -> int:
    with blob.open() as stream:
        line = stream.readline()
        size = len(line)
        if b"[" not in line:
            return size
        while line and b"]" not in line:
            line = stream.readline()
            size += len(line)
    return size


def _matrix_size(blob: Blob, head: bytes) -> int:
    """Raises struct.error or LookupError if the header is cut or unknown."""
    if not head.startswith(_BINARY):
        return _text_size(blob)
    if head.startswith(_INTEGERS):
        (count,) = struct.unpack_from("<I", head, len(_INTEGERS))
        return len(_INTEGERS) + 4 + 5 * int(count)
    kind = head.removeprefix(_BINARY).partition(b" ")[0]
    start = len(_BINARY) + len(kind) + 1
    if head.startswith(_COMPRESSED):
        header = struct.Struct("<8xII")  # The least value and the range come first.
        rows, columns = header.unpack_from(head, start)
        column_bytes = {b"CM": 8 + rows, b"CM2": 2 * rows, b"CM3": rows}[kind]
        return start + header.size + int(column_bytes * columns)
    header = struct.Struct("<xIxI" if kind.endswith(b"M") else "<xI")
    items: int = math.prod(header.unpack_from(head, start))
    return start + header.size + items * _ITEM_BYTES[kind]


def _within(matrix: AnyArray, ranges: str) -> AnyArray:
    """Applies ranges such as `0:9,3:5`, whose ends are inclusive."""
    for axis, part in enumerate(ranges.split(",")):
        if part.strip() in ("", ":"):
            continue
        first, last = map(int, part.split(":"))
        size = matrix.shape[axis]
        extra = _EXTRA_ROWS if axis == 0 else 0
        if not 0 <= first <= last < size + extra:
            raise ExampleError(f"the range [{ranges}] lies outside its matrix of {matrix.shape}. Correct it.")
        matrix = matrix.take(range(first, min(last + 1, size)), axis)
    return matrix


def _load_matrix(stored: Ref, ranges: str) -> AnyArray:
    matio = need("kaldiio.matio", "kaldi")
    data = open_ref(stored).contents()
    if data.startswith(_INTEGERS):
        matrix = matio.read_int32vector(io.BytesIO(data))
    elif data.startswith(_BINARY):
        matrix = matio.read_matrix_or_vector(io.BytesIO(data))
    else:
        matrix = matio.read_ascii_mat(io.BytesIO(data))
    return np.ascontiguousarray(_within(matrix, ranges))


def _no_value(file: File, offset: int) -> ExampleError:
    return ExampleError(f"{file.name} has no Kaldi value at byte {offset}. Make the .scp again from its archive.")


def ark_value(file: File, offset: int, ranges: str = "") -> ArkValue:
    """The value at an offset. Raises ExampleError if there is none."""
    rest = open_ref(Ref(Blob(file, offset, file.size - offset))).data
    head = rest.read(0, _HEAD_BYTES)
    if wrapper := _WRAPPER.match(head):
        skip = wrapper.end() + ord(wrapper["width"])
        size = int.from_bytes(head[wrapper.end() : skip], "little")
        field = "audio" if wrapper["kind"] == b"AUDIO" else "features"
        return ArkValue(field, Ref(Blob(file, offset + skip, size)), offset + skip + size)
    if head.startswith(b"RIFF") and len(head) >= 8:
        size = min(8 + int.from_bytes(head[4:8], "little"), rest.size)
        return ArkValue("audio", Ref(Blob(file, offset, size)), offset + size)
    if head.startswith(b"PKL"):
        raise ExampleError(
            f"{file.name} holds a pickle at byte {offset}, and pickles are never loaded. Store a matrix."
        )
    if not _MATRIX.match(head):
        raise _no_value(file, offset)
    try:
        size = _matrix_size(rest, head)
    except (struct.error, LookupError):
        raise _no_value(file, offset) from None
    loaded_size = 4 * size if head.startswith(_COMPRESSED) else size
    matrix = Computed(_load_matrix, (Ref(Blob(file, offset, size)), ranges), loaded_size, source=file.name)
    return ArkValue("features", matrix, offset + size)


def ark_entries(file: File, name: str) -> Iterator[Entry]:
    """Everything in an archive, which messages call `name`."""
    at = 0
    while True:
        head = file.blob().read(at, _KEY_BYTES)
        if not head.strip():
            return
        named = _KEY.match(head)
        if not named:
            raise ShardError(f"{name} has no key at byte {at}, so it is damaged or no Kaldi archive. Copy it again.")
        key = named["key"].decode(errors="backslashreplace")
        try:
            found = ark_value(file, at + named.end())
        except ExampleError as error:  # Nothing after it can be found.
            raise ShardError(f"{name}: example {key!r}: {error}") from None
        yield Entry(key, f"{name}, byte {at}", {found.field: found.value})
        at = found.end
