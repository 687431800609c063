"""How shards are reached, and the cache folder that all jobs on a machine share."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import filelock
import platformdirs
import xxhash

from streambatch.errors import Error

_CACHE_BYTES = 32 << 30
_EVICTED_TO = 0.9  # Of the cap, so that the folder is not scanned again for the next file.
_ABANDONED_SECONDS = 600  # A partial file that is so much older than the newest has lost its writer.
_LOCK_DIGITS = 3  # Names share locks, so that lock files do not pile up.


def digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def is_partial(name: str) -> bool:
    """Whether a file is one that `replacing` is writing, or was when it was killed."""
    return name.startswith(".") and name.endswith(".partial")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes a file that appears whole or not at all. Callers make sure that only one writes it at a time."""
    partial = path.with_name(f".{path.name}.partial")  # A fixed name: the next writer reuses what a killed one left.
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise Error(
                f"Cannot write {path}: the disk is full ({error}). Free space or use another folder."
            ) from error
        if error.errno in (errno.EACCES, errno.EROFS, errno.EPERM) and error.filename == str(partial):
            raise Error(f"Cannot write {path}: {error.strerror}. Use a folder that you may write to.") from error
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


class _Cached(NamedTuple):
    used: float  # When it last was.
    size: int
    path: Path


def _cached_files(folder: Path) -> list[_Cached]:
    """The least recently used first."""
    files = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):
            status = entry.stat()
            files.append(_Cached(status.st_mtime, status.st_size, Path(entry.path)))
    return sorted(files)


def _evict(keep: Path, most_bytes: float) -> int:
    """Removes old files from the folder of `keep`, and returns the bytes that are left."""
    files = _cached_files(keep.parent)
    total = sum(file.size for file in files)
    for file in files:
        if total <= most_bytes:
            break
        being_written = is_partial(file.path.name) and file.used > files[-1].used - _ABANDONED_SECONDS
        if file.path != keep and not being_written:
            file.path.unlink(missing_ok=True)
            total -= file.size
    return total


@dataclass(frozen=True)
class Storage:
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)  # They may hold credentials.
    cache_dir: str | os.PathLike[str] | None = None
    cache_bytes: int | None = None  # If set, remote bytes are kept on disk too.
    root: str | os.PathLike[str] | None = None  # Where the paths in a manifest or a Parquet column start.
    verify: bool = True  # Whether values are compared with their checksums.

    @cached_property
    def folder(self) -> Path:
        chosen = self.cache_dir or os.environ.get("STREAMBATCH_CACHE")
        spare = Path(tempfile.gettempdir(), f"streambatch-{os.getuid()}")  # For a read-only home.
        folders = [Path(chosen).expanduser()] if chosen else [platformdirs.user_cache_path("streambatch"), spare]
        for folder in folders:
            with contextlib.suppress(OSError):
                folder.mkdir(mode=0o777 if chosen else 0o700, parents=True, exist_ok=True)
                is_planted = folder == spare and folder.lstat().st_uid != os.getuid()  # By another user.
                if os.access(folder, os.W_OK) and not is_planted:
                    return folder.absolute()
        raise Error(f"Cannot write to the cache folder {folder}. Name another with cache_dir= or STREAMBATCH_CACHE.")

    def path(self, kind: str, name: str) -> Path:
        folder = os.path.join(self.folder, kind)
        try:
            if not os.path.isdir(folder):
                os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise Error(f"Cannot write to {self.folder}: {error}. Free space or name another cache_dir.") from error
        return Path(folder, name)

    @contextlib.contextmanager
    def lock(self, kind: str, name: str) -> Iterator[None]:
        """Excludes other processes and threads. The system releases it if the holder is killed."""
        lock = filelock.FileLock(self.path("locks", f"{kind}-{digest(name)[:_LOCK_DIGITS]}"))
        try:
            lock.acquire(poll_interval=0.01)
        except OSError as error:
            raise Error(f"Cannot lock {lock.lock_file}: {error}. Free space or name another cache_dir.") from error
        try:
            yield
        finally:
            lock.release()

    def passes_once(self, what: object, check: Callable[[], bool]) -> bool:
        """The result of a costly `check`. Once it has passed, no process with this cache makes it again."""
        path = self.path("checked", digest(what))
        if path.exists():
            return True
        with self.lock("check", path.name):
            if not path.exists() and check():
                with replacing(path):
                    pass
        return path.exists()

    def under(self, root: str | os.PathLike[str] | None) -> "Storage":
        """With a source's own root, if it has one."""
        return self if root is None else replace(self, root=root)

    @property
    def absolute_root(self) -> str | None:
        return os.path.abspath(self.root) if self.root else None

    @property
    def cap(self) -> int:
        """The most bytes of each part of the cache that is bounded."""
        return self.cache_bytes or _CACHE_BYTES

    def make_room(self, added: int, keep: Path) -> None:
        """Counts `added` bytes of cached payload, and evicts the least recently used files when over the cap."""
        ledger = self.path("locks", "payload-bytes")
        with self.lock("payload", ""):
            noted = ledger.read_text() if ledger.exists() else ""
            if noted.isdecimal() and int(noted) + added <= self.cap:
                total = int(noted) + added
            else:
                total = _evict(keep, self.cap * _EVICTED_TO)
            with replacing(ledger) as file:
                file.write(b"%d" % total)
