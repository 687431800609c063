"""Byte ranges of a file. Every read is complete and comes from the version that was indexed, or it raises."""

import contextlib
import io
import os
import re
import resource
import time
import urllib.parse
import weakref
from collections import deque
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import xxhash

from streambatch.errors import ShardError
from streambatch.storage.identity import content_hash

Location = str | os.PathLike[str]  # A path or URL. Where shards are named, also a folder, glob or brace pattern.
Locations = Location | Iterable[Location]

RECENT_SECONDS = 2  # Where times count whole seconds, a file this young may be rewritten and keep its time.

_MOST_OPEN = 2048
_OPEN_SHARE = 3  # Of the descriptors that a process may have, one in so many.
_TO_THE_END = 2**62
_NANOSECONDS = 10**9


def is_url(location: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", location) is not None


def public_name(location: str) -> str:
    """A location without its password and signed query, fit for messages."""
    if not is_url(location):
        return location
    parts = urllib.parse.urlsplit(location)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def stamp_of(paths: Iterable[str]) -> int:
    """Changes when one of these local files is written, replaced, made or removed."""
    marks: list[object] = []
    for path in paths:
        try:
            status = os.stat(path)
            marks.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        except (OSError, ValueError):
            marks.append(None)
    return xxhash.xxh3_64_intdigest(repr(marks).encode())


class Ranges(Protocol):
    def read(self, offset: int, size: int) -> Any:
        """These bytes, as an object with the buffer protocol."""

    def read_into(self, offset: int, out: memoryview) -> None: ...


class Memory:
    def __init__(self, data: Any) -> None:
        self._data = memoryview(data).cast("B") if len(data) else memoryview(b"")

    def read(self, offset: int, size: int) -> memoryview:
        return self._data[offset : offset + size]

    def read_into(self, offset: int, out: memoryview) -> None:
        out[:] = self._data[offset : offset + len(out)]


class Shifted:
    """A source from some offset on."""

    def __init__(self, source: Ranges, start: int) -> None:
        self._source = source
        self._start = start

    def read(self, offset: int, size: int) -> Any:
        return self._source.read(self._start + offset, size)

    def read_into(self, offset: int, out: memoryview) -> None:
        self._source.read_into(self._start + offset, out)


class Blob(NamedTuple):
    """One stored value: a range of some source."""

    source: Ranges
    offset: int
    size: int

    @staticmethod
    def of(data: Any) -> "Blob":
        return Blob(Memory(data), 0, len(data))

    def view(self) -> Any:
        return self.source.read(self.offset, self.size)

    def read(self, offset: int = 0, size: int = _TO_THE_END) -> bytes:
        """Up to `size` bytes from `offset`."""
        if offset + size > self.size:
            size = self.size - offset
        return bytes(self.source.read(self.offset + offset, size)) if size > 0 else b""

    def open(self, buffer: int = 1 << 16) -> io.BufferedReader:
        return io.BufferedReader(BlobIO(self), buffer)


class BlobIO(io.RawIOBase):
    """A blob as a seekable file, for libraries that want one."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._at
        elif whence == io.SEEK_END:
            offset += self._blob.size
        self._at = max(offset, 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        left = max(self._blob.size - self._at, 0)
        out = memoryview(buffer).cast("B")[:left]
        if len(out):
            self._blob.source.read_into(self._blob.offset + self._at, out)
        self._at += len(out)
        return len(out)


class File:
    """One version of a file."""

    remote = False

    def __init__(self, location: str, size: int, version: str) -> None:
        self.location = location
        self.size = size
        self.version = version

    @property
    def name(self) -> str:
        return public_name(self.location)

    @property
    def stamp(self) -> str | None:
        """What the file system or server changes with every write, or None if it has no such thing."""
        return self.version

    @property
    def _address(self) -> str:
        return self.location

    def _content_hash(self) -> str:
        return content_hash(self)

    @cached_property
    def identity(self) -> tuple[str, int, str]:
        """Names these very bytes in the cache."""
        return self._address, self.size, self.stamp or self._content_hash()

    def read(self, offset: int, size: int) -> Any:
        data = np.empty(size, np.uint8).data
        self.read_into(offset, data)
        return data

    def read_into(self, offset: int, out: memoryview) -> None:
        raise NotImplementedError

    def check(self) -> None:
        """Raises if what was read so far may come from another version."""

    def cached(self, end: int) -> bool:
        """Whether the byte before `end` can be read without waiting for a disk."""
        return True

    def expect(self, offset: int, size: int) -> None:
        """A hint that this range will be read soon."""

    def blob(self) -> Blob:
        return Blob(self, 0, self.size)

    def changed(self) -> ShardError:
        return ShardError(
            f"{self.name} was cut, rewritten or removed after the dataset was built. "
            "Restore it, or build the dataset again."
        )


class Handle:
    """A descriptor that closes when its last user lets go of it, so no thread can lose it during a read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.fd = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.fd)


_opened: deque[weakref.ref["LocalFile"]] = deque()  # The oldest first.


def most_open() -> int:
    """A shuffled batch draws on hundreds of shards, and opening one costs more than reading a small row."""
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MOST_OPEN if allowed == resource.RLIM_INFINITY else min(allowed // _OPEN_SHARE, _MOST_OPEN)


class LocalFile(File):
    """Read with pread and not mmap: it measures as fast, and a file that shrinks cannot raise SIGBUS."""

    _held: Handle | None = None
    _stamp: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_held": None}

    @classmethod
    def at(cls, path: str) -> Self:
        status = os.stat(path)
        file = cls(path, status.st_size, str(status.st_mtime_ns))
        # Programs can set the modification time back, but not the change time. A job in progress ignores the latter,
        # which a new owner or link moves too.
        coarse = status.st_ctime_ns % _NANOSECONDS == 0
        if not coarse or abs(time.time() - status.st_ctime) > RECENT_SECONDS:
            file._stamp = f"{status.st_mtime_ns}:{status.st_ctime_ns}"
        return file

    @property
    def stamp(self) -> str | None:
        return self._stamp

    def _open(self) -> Handle:
        try:
            return Handle(self.location)
        except FileNotFoundError:
            raise self.changed() from None
        except OSError as error:
            raise ShardError(f"Cannot open {self.name}: {error.strerror}. Check its permissions.") from error

    def handle(self) -> Handle:
        handle = self._held
        if handle is None:
            handle = self._open()
            self._verify(handle)
            self._held = handle
            _opened.append(weakref.ref(self))
            if len(_opened) > most_open():
                reference = _opened.popleft()
                if oldest := reference():
                    oldest._held = None
        return handle

    def _verify(self, handle: Handle) -> None:
        status = os.fstat(handle.fd)
        if status.st_size != self.size or str(status.st_mtime_ns) != self.version:
            raise self.changed()

    def check(self) -> None:
        self._verify(self.handle())

    def cached(self, end: int) -> bool:
        handle = self.handle()
        if not hasattr(os, "RWF_NOWAIT"):
            return True
        try:
            return os.preadv(handle.fd, [bytearray(1)], end - 1, os.RWF_NOWAIT) > 0
        except OSError:  # It would wait, or the file system cannot tell.
            return False

    def expect(self, offset: int, size: int) -> None:
        handle = self.handle()
        with contextlib.suppress(OSError):
            os.posix_fadvise(handle.fd, offset, size, os.POSIX_FADV_WILLNEED)

    def read(self, offset: int, size: int) -> Any:
        handle = self._held or self.handle()
        try:
            data = os.pread(handle.fd, size, offset)
        except OSError:  # `read_into` tries again, and says what is wrong.
            data = b""
        return data if len(data) == size else super().read(offset, size)

    def read_into(self, offset: int, out: memoryview) -> None:
        handle = self._held or self.handle()
        try:
            while (count := os.preadv(handle.fd, [out], offset)) < len(out):
                if not count:
                    raise self.changed()
                offset += count
                out = out[count:]
        except OSError as error:
            raise ShardError(f"Cannot read {self.name}: {error.strerror}. Check the disk or mount.") from error
