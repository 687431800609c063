"""Values inside Kaldi archives. kaldiio decodes the matrices; what it would unpickle or run never reaches it."""

import io
import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from streambatch.convert.entry import Broken, FileBytes, Later, Pending
from streambatch.errors import ExampleError, ShardError, need
from streambatch.storage.files import Blob

_ITEM_BYTES = {b"FM": 4, b"DM": 8, b"FV": 4, b"DV": 8}


def _text_size(blob: Blob) -> int:
    with blob.open() as stream:
        line = stream.readline()
        size, is_open = len(line), b"[" in line and b"]" not in line
        while is_open and (line := stream.readline()):
            size, is_open = size + len(line), b"]" not in line
    return size


def _matrix_size(blob: Blob) -> int:
    head = blob.read(0, 32)
    if not head.startswith(b"\0B"):
        return _text_size(blob)
    if head[2] == 4:  # Integers, each with its own size byte.
        return 7 + 5 * int(struct.unpack_from("<I", head, 3)[0])
    kind = head[2:].partition(b" ")[0]
    if kind.startswith(b"CM"):
        rows, columns = struct.unpack_from("<II", head, 11 + len(kind))
        return int(19 + len(kind) + {b"CM": 8 + rows, b"CM2": 2 * rows, b"CM3": rows}[kind] * columns)
    rows, columns = struct.unpack_from("<xIxI", head + bytes(5), 5)
    return int(15 + rows * columns * _ITEM_BYTES[kind] if kind.endswith(b"M") else 10 + rows * _ITEM_BYTES[kind])


def _load_matrix(stored: FileBytes, ranges: str) -> Any:
    matio, stream = need("kaldiio.matio", "kaldi"), io.BytesIO(stored.blob().read())
    head = stream.getvalue()[:3]
    matrix = (
        matio.read_int32vector
        if head == b"\0B\4"
        else matio.read_matrix_or_vector
        if head[:2] == b"\0B"
        else matio.read_ascii_mat
    )(stream)
    for axis, part in enumerate(ranges.split(",") if ranges else ()):
        if part.strip() not in ("", ":"):
            low, high = map(int, part.split(":"))  # Kaldi's ends are inclusive, and rows may overshoot by three.
            if not 0 <= low <= high < matrix.shape[axis] + 3 * (axis == 0):
                raise ExampleError(f"the range [{ranges}] lies outside its matrix of {matrix.shape}. Correct it.")
            matrix = matrix.take(range(low, min(high + 1, matrix.shape[axis])), axis)
    return np.ascontiguousarray(matrix)


def ark_value(path: str, offset: int, ranges: str = "") -> tuple[str, Pending, int]:
    """The value at an offset: whether it is "audio" or "features", a reference to it, and where it ends."""
    try:
        blob = FileBytes(path, offset).blob()
        head = blob.read(0, 32)
        if wrapped := re.match(rb"(AUDIO|NPY)(.)", head, re.DOTALL):
            start = wrapped.end() + wrapped[2][0]
            size = int.from_bytes(head[wrapped.end() : start], "little")
            return (
                "audio" if wrapped[1] == b"AUDIO" else "features",
                FileBytes(path, offset + start, size),
                offset + start + size,
            )
        if head.startswith(b"RIFF"):
            size = min(struct.unpack_from("<I", head, 4)[0] + 8, blob.size)
            return "audio", FileBytes(path, offset, size), offset + size
        if head.startswith(b"PKL"):
            raise ExampleError(f"{path} holds a pickle at byte {offset}, and pickles are never loaded. Store a matrix.")
        if not re.match(rb"\0B|\s*[\[\d-]", head):
            raise KeyError(head)
        size = _matrix_size(blob)
    except (struct.error, LookupError):
        return (
            "features",
            Broken(f"{path} has no Kaldi value at byte {offset}. Make the .scp again from its archive."),
            -1,
        )
    except ExampleError as error:
        return "features", Broken(str(error)), -1
    return (
        "features",
        Later(_load_matrix, (FileBytes(path, offset, size), ranges), size * (4 if head.startswith(b"\0BCM") else 1)),
        offset + size,
    )


def ark_entries(path: str) -> Iterator[tuple[str, int, str, Pending]]:
    """Key, offset, field and value of everything in an archive."""
    blob, at = FileBytes(path).blob(), 0
    while (head := blob.read(at, 1024)).strip():
        if not (named := re.match(rb"\s*([^\s\0]+)[ \t]", head)):
            raise ShardError(f"{path} has no key at byte {at}, so it is damaged or no Kaldi archive. Copy it again.")
        key = named[1].decode(errors="backslashreplace")
        field, value, end = ark_value(path, at + named.end())
        if isinstance(value, Broken):  # Nothing after it can be found.
            raise ShardError(f"{path}: example {key!r}: {value.why}")
        yield key, at, field, value
        at = end
