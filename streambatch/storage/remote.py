"""Files behind URLs: ranged reads with deadlines, and bounded retries that go on from the byte reached."""

import contextlib
import email.utils
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import xxhash

from streambatch.errors import Error, ShardError
from streambatch.storage.files import RECENT_SECONDS, File, public_name
from streambatch.storage.identity import content_hash
from streambatch.storage.settings import Storage, digest, replacing
from streambatch.storage.transports import ETAG, SLOWEST, Changed, Stat, Transport, transport

T = TypeVar("T")

_CACHE_BLOCK = 1 << 20
_CHECKSUM_BYTES = 8  # Before the data of a cached block.
_PROGRESS = 1024  # Bytes that an attempt must bring to earn new tries.
_FINAL = (PermissionError, TypeError)  # Wrong credentials or options, which no retry mends.
_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 10


class RefusedError(ShardError):
    """A server refused access. Object stores answer so for a file that is missing, too."""


def _given_up(error: Exception, location: str, link: Transport, tries: int) -> ShardError:
    cause = link.censor(f"{type(error).__name__}: {error}", location)
    problem = f"Cannot read {public_name(location)} after {tries} tries: {cause}."
    if not isinstance(error, _FINAL):
        return ShardError(f"{problem} Check the server and the network.")
    kind = RefusedError if isinstance(error, PermissionError) else ShardError
    return kind(f"{problem} Check the credentials and storage_options.")


def retrying(location: str, link: Transport, action: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
    """Runs `action` until it succeeds. Real progress earns new tries. FileNotFoundError and Changed pass through."""
    failures = 0
    reached = progress()
    while True:
        try:
            return action()
        except (Error, Changed, FileNotFoundError):
            raise
        except Exception as error:
            if progress() - reached >= _PROGRESS:
                failures = 0
            failures += 1
            reached = progress()
            if isinstance(error, _FINAL) or failures > link.retries:
                # The library's own exception may quote the signed URL, so it is not chained.
                raise _given_up(error, location, link, failures) from None
        if failures > 1:
            time.sleep(min(_PAUSE_SECONDS * 2**failures, _LONGEST_PAUSE_SECONDS))


def _is_recent(version: str) -> bool:
    """Whether a version is an HTTP date, and of just now."""
    date = None if version.startswith(ETAG) else email.utils.parsedate_tz(version)
    return date is not None and abs(time.time() - email.utils.mktime_tz(date)) <= RECENT_SECONDS


class _BlockCache:
    """The blocks of one remote file that are kept on disk."""

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage = storage
        self._name = name

    def _path(self, block: int) -> Path:
        return self._storage.path("payload", f"{self._name}-{block}")

    def get(self, block: int) -> memoryview | None:
        """None if it is missing or damaged."""
        path = self._path(block)
        with contextlib.suppress(OSError):
            stored = memoryview(path.read_bytes())
            data = stored[_CHECKSUM_BYTES:]
            if xxhash.xxh3_64_digest(data) == stored[:_CHECKSUM_BYTES]:
                os.utime(path)  # Eviction goes by this time.
                return data
        return None

    def put(self, block: int, data: memoryview) -> None:
        size = _CHECKSUM_BYTES + len(data)
        if size > self._storage.cap:
            return
        path = self._path(block)
        with self._storage.lock("block", path.name), replacing(path) as file:
            file.writelines([xxhash.xxh3_64_digest(data), data])
        self._storage.make_room(size, path)


class RemoteFile(File):
    remote = True

    def __init__(self, location: str, size: int, version: str, storage: Storage) -> None:
        super().__init__(location, size, version)
        self._storage = storage
        self._stamp = None if not version or _is_recent(version) else version

    @staticmethod
    def at(location: str, storage: Storage) -> "RemoteFile":
        link = transport(location, storage)
        stat = retrying(location, link, lambda: link.stat(location))
        return RemoteFile(location, stat.size, stat.version, storage)

    @property
    def stamp(self) -> str | None:
        return self._stamp

    @property
    def _address(self) -> str:
        # With an ETag, a URL that is signed anew still names the same bytes.
        return self.name if self.version.startswith(ETAG) else digest(self.location)

    def _content_hash(self) -> str:
        uncached = replace(self._storage, cache_bytes=None)  # Cached blocks go by this very hash.
        return content_hash(RemoteFile(self.location, self.size, self.version, uncached))

    def _fetch(self, offset: int, out: memoryview) -> None:
        link = transport(self.location, self._storage)
        wanted = Stat(self.size, self.version)
        done = 0

        def attempt() -> None:
            nonlocal done
            deadline = time.monotonic() + link.timeout
            for piece in link.get(self.location, offset + done, offset + len(out), wanted):
                out[done : done + len(piece)] = piece
                done += len(piece)
                deadline += len(piece) / SLOWEST
                if done < len(out) and time.monotonic() > deadline:
                    raise TimeoutError("the body trickles")
            if done < len(out):
                raise ConnectionError(f"the body ended after {done} of {len(out)} bytes")

        try:
            retrying(self.location, link, attempt, lambda: done)
        except (Changed, FileNotFoundError):
            raise self.changed() from None

    def read_into(self, offset: int, out: memoryview) -> None:
        if offset + len(out) > self.size:
            raise self.changed()
        if not len(out):
            return
        if self._storage.cache_bytes:
            self._read_through_cache(offset, out)
        else:
            self._fetch(offset, out)

    def _read_through_cache(self, offset: int, out: memoryview) -> None:
        first, skip = divmod(offset, _CACHE_BLOCK)
        last = (offset + len(out) - 1) // _CACHE_BLOCK
        for data in self._blocks(range(first, last + 1)):
            piece = data[skip : skip + len(out)]
            out[: len(piece)] = piece
            out = out[len(piece) :]
            skip = 0

    def _blocks(self, blocks: range) -> Iterator[memoryview]:
        """These blocks from the disk cache. Each run of missing ones is fetched in one request, and kept."""
        cache = _BlockCache(self._storage, digest(self.identity))
        first_missing = blocks.start
        for block in blocks:
            data = cache.get(block)
            if data is not None:
                yield from self._fetch_blocks(range(first_missing, block), cache)
                yield data
                first_missing = block + 1
        yield from self._fetch_blocks(range(first_missing, blocks.stop), cache)

    def _fetch_blocks(self, blocks: range, cache: _BlockCache) -> Iterator[memoryview]:
        if not blocks:
            return
        start = blocks.start * _CACHE_BLOCK
        stop = min(blocks.stop * _CACHE_BLOCK, self.size)
        rest = memoryview(bytearray(stop - start))
        self._fetch(start, rest)
        for block in blocks:
            data = rest[:_CACHE_BLOCK]
            rest = rest[_CACHE_BLOCK:]
            cache.put(block, data)
            yield data
