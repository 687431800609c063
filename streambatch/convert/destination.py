"""The folder or URL that shards are written to. Each file appears whole, and an unfinished folder says so."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from streambatch.corpus.index import write_index
from streambatch.errors import Error, OptionError
from streambatch.formats.folders import FINISHED
from streambatch.formats.locations import SHARD_NAME, UNFINISHED, file_name, find_companion, index_location
from streambatch.formats.tar.names import NameRule
from streambatch.formats.versions import SHARD_VERSION
from streambatch.storage.files import LocalFile, is_url, public_name
from streambatch.storage.remote import retrying
from streambatch.storage.settings import Storage, digest, replacing
from streambatch.storage.transports import transport


def upload(path: Path, location: str, storage: Storage) -> None:
    link = transport(location, storage)
    try:
        retrying(location, link, lambda: link.put(str(path), location))
    except FileNotFoundError:
        raise OptionError(
            f"Cannot write to {public_name(location)}: its bucket does not exist. Make it first."
        ) from None


class Destination:
    def __init__(self, out: str | os.PathLike[str], storage: Storage) -> None:
        out = os.fspath(out).removeprefix("file://")
        self.remote, self.storage = is_url(out), storage
        self.location = out.rstrip("/") if self.remote else os.path.abspath(os.path.expanduser(out))

    def __str__(self) -> str:
        return public_name(self.location)

    def _at(self, name: str) -> str:
        return f"{self.location}/{name}"

    def read(self, name: str) -> Any:
        file = find_companion(self._at(name), self.storage)
        return file and json.loads(file.blob().read())

    @contextlib.contextmanager
    def _folder(self) -> Iterator[Path]:
        """Where to write. For a URL, that is a temporary folder whose files are uploaded, the hidden index last."""
        if not self.remote:
            yield Path(self.location)
            return
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
            for name in sorted(os.listdir(folder), reverse=True):
                upload(Path(folder, name), self._at(name), self.storage)

    def write(self, name: str, data: bytes) -> None:
        with self._folder() as folder, replacing(folder / name) as file:
            file.write(data)

    def remove(self, name: str) -> None:
        if self.remote:
            link = transport(self.location, self.storage)
            with contextlib.suppress(FileNotFoundError):
                retrying(self.location, link, lambda: link.remove(self._at(name)))
        else:
            Path(self._at(name)).unlink(missing_ok=True)

    def names(self) -> list[str]:
        if not self.remote:
            return sorted(os.listdir(self.location))
        link = transport(self.location, self.storage)
        try:
            return sorted(map(file_name, retrying(self.location, link, lambda: link.glob(self._at("*")))))
        except FileNotFoundError:
            return []

    def write_shard(self, name: str, write: Callable[[BinaryIO], None]) -> int:
        """Writes a shard and then its index, and returns the shard's size."""
        with self._folder() as folder:
            with replacing(folder / name) as file:
                write(file)
            shard = LocalFile.at(str(folder / name))
            write_index(shard, self.storage, NameRule(), Path(index_location(shard.location)))
        return shard.size

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if self.remote:
            yield
            return
        try:
            os.makedirs(self.location, exist_ok=True)
        except OSError as error:
            raise OptionError(f"Cannot make the folder {self}: {error.strerror}. Choose another.") from error
        try:
            with filelock.FileLock(
                self.storage.path("locks", f"out-{digest(os.path.realpath(self.location))}"), timeout=5
            ):
                yield
        except filelock.Timeout:
            raise Error(f"Another process is writing to {self}. Wait for it, or choose another folder.") from None

    @contextlib.contextmanager
    def claim(self, job: str | None) -> Iterator[Any]:
        """Marks the folder unfinished until `finish`. Yields the summary if this same `job` has finished before.

        A job with no name cannot be continued, so what an earlier one left is removed.
        """
        with self._alone():
            begun, done = self.read(UNFINISHED), self.read(FINISHED)
            shards = [name for name in self.names() if SHARD_NAME.match(name)]
            if job and done and done["job"] == job and set(done["summary"]["shards"]) <= set(shards) and not begun:
                yield done["summary"]
                return
            if shards and not (begun and begun["job"] == job):
                what = "an unfinished conversion of other data or options" if begun else "shards"
                raise OptionError(
                    f"{self} already holds {what}, which would be overwritten. Choose another folder, or delete it."
                )
            for name in self.names():
                if (name.endswith((".sbindex", ".sbdone")) and not (job and shards)) or (not job and name in shards):
                    self.remove(name)
            self.write(UNFINISHED, json.dumps({"version": SHARD_VERSION, "job": job}).encode())
            yield None

    def finish(self, job: str | None, summary: Any) -> None:
        self.write(FINISHED, json.dumps({"version": SHARD_VERSION, "job": job, "summary": summary}).encode())
        for name in self.names():
            if name.endswith(".sbdone") or (name.startswith(".") and name.endswith(".partial")):
                self.remove(name)
        self.remove(UNFINISHED)
