"""Compressed archives and members, inflated within bounds."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from streambatch.errors import ExampleError, ShardError
from streambatch.storage import bounds
from streambatch.storage.files import Blob, File, Handle, LocalFile
from streambatch.storage.settings import Storage, digest, replacing

GZIP_MAGIC = b"\x1f\x8b\x08"  # With the one method that there is.
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException)

_HEAD_BYTES = 512
_READ_BYTES = 8 << 20
_MOST_GZIP_RATIO = 1032  # The format allows no more.
_UNKNOWN_SIZE = -1


def _open_zstd(raw: Any) -> Any:
    return pa.CompressedInputStream(raw, "zstd")


_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    GZIP_MAGIC: gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,  # pzstd starts with a skippable frame.
}


def is_plain_tar(head: bytes) -> bool:
    """Whether these first 512 bytes are a tar header, whose name may begin like any other format."""
    return head[257:262] == b"ustar"


def opener(head: bytes) -> Callable[[Any], Any] | None:
    """What inflates a file that starts with these 512 bytes, if it is compressed."""
    if is_plain_tar(head):
        return None
    return next((found for magic, found in _OPENERS.items() if re.match(magic, head)), None)


def holds_tar(file: File) -> bool:
    """Whether it is compressed, and is not text inside. A tar's first header is full of NUL bytes."""
    raw = file.blob().open()
    inflate = opener(raw.peek(_HEAD_BYTES)[:_HEAD_BYTES])
    if inflate is None:
        return False
    try:
        with inflate(raw) as plain:
            return b"\0" in plain.read(_HEAD_BYTES)
    except DAMAGE:
        return False


def gunzip(blob: Blob) -> Blob:
    try:
        with gzip.open(io.BytesIO(blob.view())) as member:
            may_be_bomb = blob.size * _MOST_GZIP_RATIO > bounds.INFLATED_BYTES
            # Counted first, so that a bomb costs no memory.
            if may_be_bomb and member.seek(bounds.INFLATED_BYTES + 1) > bounds.INFLATED_BYTES:
                raise ExampleError(f"it inflates to over {bounds.INFLATED_BYTES:,} bytes. Store it uncompressed.")
            member.seek(0)
            return Blob.of(member.read())
    except DAMAGE as error:
        raise ExampleError(f"its gzip data is damaged ({error}). Write it again.") from error


class UnpackedFile(LocalFile):
    """A compressed or remote archive as a plain file in the bounded cache. It is made again if evicted."""

    def __init__(self, packed: File, storage: Storage, size: int | None = None) -> None:
        self._packed = packed
        self._storage = storage
        self.path = storage.path("payload", digest(packed.identity))
        super().__init__(packed.location, _UNKNOWN_SIZE if size is None else size, packed.version)
        if size is None:
            handle = self._open()
            self.size = os.fstat(handle.fd).st_size

    def _verify(self, handle: Handle) -> None:
        if os.fstat(handle.fd).st_size != self.size:
            raise ShardError(f"The cached copy of {self.name} is damaged. Delete {self.path}.")

    def _open(self) -> Handle:
        with self._storage.lock("unpack", self.path.name):
            with contextlib.suppress(FileNotFoundError):
                handle = Handle(self.path)
                if self.size in (_UNKNOWN_SIZE, os.fstat(handle.fd).st_size):
                    os.utime(handle.fd)
                    return handle
            handle = self._unpack(self.path)
        self._storage.make_room(os.fstat(handle.fd).st_size, self.path)
        return handle

    def _unpack(self, path: Path) -> Handle:
        packed = self._packed
        most = max(bounds.INFLATED_BYTES, packed.size * bounds.INFLATION_RATIO)
        raw = packed.blob().open(_READ_BYTES)
        inflate = opener(raw.peek(_HEAD_BYTES)[:_HEAD_BYTES])
        with replacing(path) as out, inflate(raw) if inflate else raw as source:
            while True:
                try:
                    piece = source.read(_READ_BYTES)
                except DAMAGE as error:
                    raise ShardError(f"{packed.name} is cut or damaged: {error}. Fetch or write it again.") from error
                if not piece:
                    break
                if out.tell() > most:
                    raise ShardError(f"{packed.name} inflates to over {most:,} bytes. If it is sound, unpack it first.")
                out.write(piece)
            packed.check()
            return Handle(out.name)
