"""The folder or URL that shards are written to. Each file appears whole, and an unfinished folder says so."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from streambatch.corpus.indexing import write_index
from streambatch.errors import Error, OptionError
from streambatch.formats.folders import FINISHED
from streambatch.formats.locations import (
    INDEX_SUFFIX,
    UNFINISHED,
    file_name,
    find_companion,
    index_location,
)
from streambatch.formats.member_names import NameRule
from streambatch.formats.opening import is_shard_name
from streambatch.formats.own import SHARD_VERSION
from streambatch.storage.files import LocalFile, Location, is_url, public_name
from streambatch.storage.remote import retrying
from streambatch.storage.settings import Storage, digest, is_partial, replacing
from streambatch.storage.transports import transport

DONE_SUFFIX = ".sbdone"  # Of the marker that an unfinished job leaves for each shard that is whole.

_LOCK_SECONDS = 5


def upload(path: Path, location: str, storage: Storage) -> None:
    link = transport(location, storage)
    try:
        retrying(location, link, lambda: link.put(str(path), location))
    except FileNotFoundError:
        raise OptionError(
            f"Cannot write to {public_name(location)}: its bucket does not exist. Make it first."
        ) from None


class Destination:
    def __init__(self, out: Location, storage: Storage) -> None:
        out = os.fspath(out).removeprefix("file://")
        self._storage = storage
        self._remote = is_url(out)
        self._location = out.rstrip("/") if self._remote else os.path.abspath(os.path.expanduser(out))

    def __str__(self) -> str:
        return public_name(self._location)

    def location_of(self, name: str) -> str:
        return f"{self._location}/{name}"

    def read_json(self, name: str) -> dict[str, Any] | None:
        file = find_companion(self.location_of(name), self._storage)
        if file is None:
            return None
        return dict(json.loads(file.blob().read()))

    def write_json(self, name: str, data: dict[str, Any]) -> None:
        self.write(name, json.dumps(data).encode())

    def write(self, name: str, data: bytes) -> None:
        with self._folder() as folder, replacing(folder / name) as file:
            file.write(data)

    def write_shard(self, name: str, write: Callable[[BinaryIO], None]) -> int:
        """Writes a shard and then its index, and returns the shard's size."""
        with self._folder() as folder:
            with replacing(folder / name) as file:
                write(file)
            shard = LocalFile.at(str(folder / name))
            write_index(shard, self._storage, NameRule(), Path(index_location(shard.location)))
        return shard.size

    @contextlib.contextmanager
    def claim(self, job: str | None) -> Iterator[dict[str, Any] | None]:
        """Marks the folder unfinished until `finish`. Yields the summary if this same `job` has finished before.

        A job with no name cannot be continued, so what an earlier one left is removed.
        """
        with self._alone():
            begun = self.read_json(UNFINISHED)
            shards = [name for name in self._names() if is_shard_name(name)]
            if job and not begun and (summary := self._summary_of(job, shards)):
                yield summary
                return
            if shards and not (begun and begun["job"] == job):
                what = "an unfinished conversion of other data or options" if begun else "shards"
                raise OptionError(
                    f"{self} already holds {what}, which would be overwritten. Choose another folder, or delete it."
                )
            continues = job and shards
            if not continues:
                for name in self._names():
                    if name in shards or name.endswith((INDEX_SUFFIX, DONE_SUFFIX)):
                        self._remove(name)
            self.write_json(UNFINISHED, {"version": SHARD_VERSION, "job": job})
            yield None

    def finish(self, job: str | None, summary: dict[str, Any]) -> None:
        self.write_json(FINISHED, {"version": SHARD_VERSION, "job": job, "summary": summary})
        for name in self._names():
            if name.endswith(DONE_SUFFIX) or is_partial(name):
                self._remove(name)
        self._remove(UNFINISHED)

    def _summary_of(self, job: str, shards: list[str]) -> dict[str, Any] | None:
        """None unless this job has finished here, and all that it wrote is among `shards`."""
        done = self.read_json(FINISHED)
        if done and done["job"] == job and set(done["summary"]["shards"]) <= set(shards):
            return dict(done["summary"])
        return None

    @contextlib.contextmanager
    def _folder(self) -> Iterator[Path]:
        """Where to write. For a URL, that is a temporary folder whose files are uploaded, the hidden index last."""
        if not self._remote:
            yield Path(self._location)
            return
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
            for name in sorted(os.listdir(folder), reverse=True):
                upload(Path(folder, name), self.location_of(name), self._storage)

    def _remove(self, name: str) -> None:
        location = self.location_of(name)
        if not self._remote:
            Path(location).unlink(missing_ok=True)
            return
        link = transport(self._location, self._storage)
        with contextlib.suppress(FileNotFoundError):
            retrying(self._location, link, lambda: link.remove(location))

    def _names(self) -> list[str]:
        if not self._remote:
            return sorted(os.listdir(self._location))
        link = transport(self._location, self._storage)
        try:
            locations = retrying(self._location, link, lambda: link.glob(self.location_of("*")))
        except FileNotFoundError:
            return []
        return sorted(map(file_name, locations))

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if self._remote:
            yield
            return
        try:
            os.makedirs(self._location, exist_ok=True)
        except OSError as error:
            raise OptionError(f"Cannot make the folder {self}: {error.strerror}. Choose another.") from error
        lock = self._storage.path("locks", f"out-{digest(os.path.realpath(self._location))}")
        try:
            with filelock.FileLock(lock, timeout=_LOCK_SECONDS):
                yield
        except filelock.Timeout:
            raise Error(f"Another process is writing to {self}. Wait for it, or choose another folder.") from None
