"""Walks the messages of an Arrow file. pyarrow could skip a message's body only in a file that is mapped."""

import io
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.storage import bounds
from streambatch.storage.files import File

SCHEMA, DICTIONARY, RECORD_BATCH = 1, 2, 3  # The kinds of message.

_FILE_MARK = b"ARROW1"  # Stands at both ends of a file that has a footer.
_MESSAGE_MARK = b"\xff\xff\xff\xff"
_PREFIX = struct.Struct("<4sI")  # That mark, and the size of the header.
_TRAILER = struct.Struct("<I6s")  # The size of the footer, and the file's mark.
_HEAD_BYTES = 512
_LOCAL_BUFFER = 1 << 10
_REMOTE_BUFFER = 64 << 10

# The numbers of members in the tables of Arrow's Message.fbs.
_KIND, _HEADER, _BODY_BYTES = 1, 2, 3
_ROWS, _NODES, _BUFFERS, _COMPRESSION = 0, 1, 2, 3
_DICTIONARY_ID, _IS_DELTA = 0, 2


class _Table(NamedTuple):
    """A FlatBuffers table. Reading one that is damaged raises ValueError."""

    data: bytes
    start: int

    def _number(self, at: int, code: str) -> int:
        if not 0 <= at <= len(self.data) - struct.calcsize(code):
            raise ValueError("a message's header points outside itself")
        number: int = struct.unpack_from(code, self.data, at)[0]
        return number

    def place(self, member: int) -> int | None:
        places = self.start - self._number(self.start, "<i")
        slot = 4 + 2 * member  # After the sizes of the list of places and of the table.
        offset = self._number(places + slot, "<H") if slot < self._number(places, "<H") else 0
        return self.start + offset if offset else None

    def number(self, member: int, code: str) -> int:
        place = self.place(member)
        return 0 if place is None else self._number(place, code)

    def follow(self, place: int | None) -> "_Table":
        if place is None:
            raise ValueError("a message's header is not complete")
        return _Table(self.data, place + self._number(place, "<I"))

    def pairs(self, member: int) -> Ints:
        start = self.follow(self.place(member)).start
        return np.frombuffer(self.data, "<i8", 2 * self._number(start, "<I"), start + 4).reshape(-1, 2)


class Message(NamedTuple):
    offset: int
    head: bytes  # All that comes before the body.

    @property
    def _root(self) -> _Table:
        return _Table(self.head, 0).follow(_PREFIX.size)

    @property
    def _header(self) -> _Table:
        return self._root.follow(self._root.place(_HEADER))

    @property
    def kind(self) -> int:
        return self._root.number(_KIND, "B")

    @property
    def body_bytes(self) -> int:
        return self._root.number(_BODY_BYTES, "<Q")

    @property
    def size(self) -> int:
        return len(self.head) + self.body_bytes

    @property
    def rows(self) -> int:
        return self._header.number(_ROWS, "<Q")

    @property
    def null_counts(self) -> Ints:
        """For each column and all that is nested in it, depth first."""
        return self._header.pairs(_NODES)[:, 1]

    @property
    def buffers(self) -> Ints:
        """The offset in the body and the size of each."""
        buffers = self._header.pairs(_BUFFERS)
        if ((buffers < 0) | (buffers > self.body_bytes)).any() or (buffers.sum(axis=1) > self.body_bytes).any():
            raise ValueError(f"a column lies outside the record batch at byte {self.offset:,}")
        return buffers

    @property
    def is_compressed(self) -> bool:
        return self._header.place(_COMPRESSION) is not None

    @property
    def dictionary_id(self) -> int:
        return self._header.number(_DICTIONARY_ID, "<q")

    @property
    def is_delta(self) -> bool:
        return bool(self._header.number(_IS_DELTA, "B"))


def is_arrow(head: bytes) -> bool:
    """Raw samples may start with a message's mark too, but hardly go on with a header that is a schema's."""
    if head.startswith(_FILE_MARK + b"\0\0"):
        return True
    try:
        return head.startswith(_MESSAGE_MARK) and Message(0, head).kind == SCHEMA
    except ValueError:
        return False


def _stream_of(file: File) -> range:
    """Where the messages lie."""
    blob = file.blob()
    head = blob.read(0, _HEAD_BYTES)
    if not head.startswith(_FILE_MARK):
        return range(file.size)
    trailer_at = max(file.size - _TRAILER.size, 0)
    footer_bytes, mark = _TRAILER.unpack(blob.read(trailer_at).ljust(_TRAILER.size))
    if mark != _FILE_MARK:
        raise ValueError("it has no footer")
    return range(head.index(_MESSAGE_MARK), trailer_at - footer_bytes)  # Writers pad the mark differently.


def messages(file: File) -> Iterator[Message]:
    """Raises ValueError if the file is damaged, or cut, even if that is between two messages."""
    stream = _stream_of(file)
    has_footer = stream.start > 0
    reader: io.BufferedReader = file.blob().open(_REMOTE_BUFFER if file.remote else _LOCAL_BUFFER)
    at = stream.start
    while at + _PREFIX.size <= stream.stop:
        reader.seek(at)
        prefix = reader.read(_PREFIX.size)
        mark, size = _PREFIX.unpack(prefix)
        if mark != _MESSAGE_MARK or size > bounds.TEXT_BYTES:
            raise ValueError(f"no message starts at byte {at:,}")
        if not size:
            if not has_footer and at + _PREFIX.size < stream.stop:
                raise ValueError(f"it goes on after its end at byte {at:,}, as joined files do")
            return
        message = Message(at, prefix + reader.read(size))
        at += message.size
        if at <= stream.stop:
            yield message
    if not has_footer or at != stream.stop:
        raise ValueError("it ends before its last message")
