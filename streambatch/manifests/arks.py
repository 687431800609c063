"""Finds the values inside Kaldi archives."""

import math
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from streambatch.errors import ExampleError, ShardError
from streambatch.manifests.entry import Entry
from streambatch.manifests.links.base import Link, LinkKind
from streambatch.manifests.links.kaldi import BINARY, INTEGERS, KaldiMatrix
from streambatch.manifests.links.stored import Stored
from streambatch.storage.files import Blob, File

FIELDS: dict[LinkKind, str] = {"audio": "audio", "array": "features"}

_COMPRESSED = BINARY + b"CM"
_ITEM_BYTES = {b"FM": 4, b"DM": 8, b"FV": 4, b"DV": 8}
_HEAD_BYTES = 32
_KEY_BYTES = 1024

_KEY = re.compile(rb"\s*(?P<key>[^\s\0]+)[ \t]")
_WRAPPER = re.compile(rb"(?P<kind>AUDIO|NPY)(?P<width>.)", re.DOTALL)  # kaldiio's. A size of that width follows.
_MATRIX = re.compile(rb"\0B|\s*[\[\d-]")


class ArkValue(NamedTuple):
    link: Link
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
    if not head.startswith(BINARY):
        return _text_size(blob)
    if head.startswith(INTEGERS):
        (count,) = struct.unpack_from("<I", head, len(INTEGERS))
        return len(INTEGERS) + 4 + 5 * int(count)
    kind = head.removeprefix(BINARY).partition(b" ")[0]
    start = len(BINARY) + len(kind) + 1
    if head.startswith(_COMPRESSED):
        header = struct.Struct("<8xII")  # The least value and the range come first.
        rows, columns = header.unpack_from(head, start)
        column_bytes = {b"CM": 8 + rows, b"CM2": 2 * rows, b"CM3": rows}[kind]
        return start + header.size + int(column_bytes * columns)
    header = struct.Struct("<xIxI" if kind.endswith(b"M") else "<xI")
    items: int = math.prod(header.unpack_from(head, start))
    return start + header.size + items * _ITEM_BYTES[kind]


def _no_value(file: File, offset: int) -> ExampleError:
    return ExampleError(f"{file.name} has no Kaldi value at byte {offset}. Make the .scp again from its archive.")


def ark_value(file: File, offset: int, ranges: str = "") -> ArkValue:
    """The value at an offset. Raises ExampleError if there is none."""
    rest = Blob(file, offset, max(file.size - offset, 0))
    head = rest.read(0, _HEAD_BYTES)
    if wrapper := _WRAPPER.match(head):
        skip = wrapper.end() + ord(wrapper["width"])
        size = int.from_bytes(head[wrapper.end() : skip], "little")
        kind: LinkKind = "audio" if wrapper["kind"] == b"AUDIO" else "array"
        return ArkValue(Stored(file.location, offset + skip, size, kind), offset + skip + size)
    if head.startswith(b"RIFF") and len(head) >= 8:
        size = min(8 + int.from_bytes(head[4:8], "little"), rest.size)
        return ArkValue(Stored(file.location, offset, size), offset + size)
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
    return ArkValue(KaldiMatrix(Stored(file.location, offset, size), ranges, loaded_size), offset + size)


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
        yield Entry(key, f"{name}, byte {at}", {FIELDS[found.link.kind]: found.link})
        at = found.end
