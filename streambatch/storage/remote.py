"""Files behind URLs: ranged reads with deadlines, and bounded retries that go on from the byte reached."""

import contextlib
import email.utils
import itertools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import xxhash

from streambatch.errors import Error, ShardError
from streambatch.storage.files import RECENT_SECONDS, File, public_name
from streambatch.storage.identity import content_hash
from streambatch.storage.settings import Storage, digest, replacing
from streambatch.storage.transports import Changed, Transport, transport

T = TypeVar("T")

_CACHE_BLOCK = 1 << 20
_SLOWEST = 50_000  # Bytes a second. A slower body counts as stalled.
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
    date = None if version.startswith("etag:") else email.utils.parsedate_tz(version)
    return date is not None and abs(time.time() - email.utils.mktime_tz(date)) <= RECENT_SECONDS


class RemoteFile(File):
    remote = True

    def __init__(self, location: str, size: int, version: str, storage: Storage) -> None:
        super().__init__(location, size, version)
        self._storage = storage
        self._stamp = None if not version or _is_recent(version) else version

    @staticmethod
    def at(location: str, storage: Storage) -> "RemoteFile":
        link = transport(location, storage)
        return RemoteFile(location, *retrying(location, link, lambda: link.stat(location)), storage)

    @property
    def stamp(self) -> str | None:
        return self._stamp

    @property
    def _address(self) -> str:
        # With an ETag, a URL that is signed anew still names the same bytes.
        return self.name if self.version.startswith("etag:") else digest(self.location)

    def _content_hash(self) -> str:
        uncached = replace(self._storage, cache_bytes=None)  # Cached blocks go by this very hash.
        return content_hash(RemoteFile(self.location, self.size, self.version, uncached))

    def _fetch(self, offset: int, out: memoryview) -> None:
        link, done = transport(self.location, self._storage), 0

        def attempt() -> None:
            nonlocal done
            began, before = time.monotonic(), done
            for piece in link.get(self.location, offset + done, offset + len(out), (self.size, self.version)):
                out[done : done + len(piece)] = piece
                done += len(piece)
                if done < len(out) and time.monotonic() - began > link.timeout + (done - before) / _SLOWEST:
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
        if not self._storage.cache_bytes:
            return self._fetch(offset, out)
        blocks = range(offset // _CACHE_BLOCK, -(-(offset + len(out)) // _CACHE_BLOCK))
        for block, data in zip(blocks, self._blocks(blocks), strict=True):
            start = block * _CACHE_BLOCK
            piece = data[max(offset - start, 0) : offset + len(out) - start]
            out[max(start - offset, 0) :][: len(piece)] = piece
        return None

    def _blocks(self, blocks: range) -> Iterator[memoryview]:
        """These blocks from the disk cache. Each run of missing ones is fetched in one request, and kept."""
        storage, name = self._storage, digest(self.identity)

        def cached(block: int) -> memoryview | None:
            path = storage.path("payload", f"{name}-{block}")
            with contextlib.suppress(OSError):
                data = memoryview(path.read_bytes())
                if xxhash.xxh3_64_digest(data[8:]) == data[:8]:
                    os.utime(path)
                    return data[8:]
            return None

        for missing, found in itertools.groupby(((n, cached(n)) for n in blocks), key=lambda pair: pair[1] is None):
            run = list(found)
            if not missing:
                yield from (data for _, data in run if data is not None)
                continue
            start = run[0][0] * _CACHE_BLOCK
            fetched = memoryview(bytearray(min(len(run) * _CACHE_BLOCK, self.size - start)))
            self._fetch(start, fetched)
            for at, (block, _) in enumerate(run):
                data, path = fetched[at * _CACHE_BLOCK :][:_CACHE_BLOCK], storage.path("payload", f"{name}-{block}")
                if len(data) + 8 <= (storage.cache_bytes or 0):
                    with storage.lock("block", path.name), replacing(path) as file:
                        file.writelines([xxhash.xxh3_64_digest(data), data])
                    storage.make_room(len(data) + 8, path)
                yield data
