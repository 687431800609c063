"""What the cache keeps of indexes and of all that is worked out from them."""

import contextlib
import os
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from streambatch.formats.part import Part, read_cached, write_parts
from streambatch.formats.versions import INDEX_VERSION
from streambatch.storage.files import File
from streambatch.storage.settings import Storage, digest, replacing

Parts = tuple[dict[str, Part], dict[str, Any]]

_BY_FILE = ("indexes", "payload")  # Names there start with `file_prefix`.


def file_prefix(file: File) -> str:
    return digest(file.identity)


def cached_name(what: object) -> str:
    return digest(INDEX_VERSION, what)


def remembered(storage: Storage, kind: str, what: object, build: Callable[[], Parts]) -> Parts:
    """The result of `build`, which runs once per machine: other processes wait for it and map its file."""
    path = storage.path(kind, cached_name(what))
    parts, meta = read_cached(path)
    if not meta:
        with storage.lock(kind.rpartition("/")[2], path.name):
            parts, meta = read_cached(path)
            if not meta:
                built = build()
                with contextlib.suppress(FileNotFoundError):  # Another job may evict its folder at any time.
                    write_parts(storage.path(kind, path.name), *built)
                parts, meta = read_cached(path)
                return (parts, meta) if meta else built
    return parts, meta


def _folders(files: Sequence[File]) -> list[str]:
    return sorted(map(digest, {os.path.dirname(file.name) for file in files}))


def forget(files: Sequence[File], storage: Storage) -> None:
    """Removes what came from these shards alone, and outdates what came from any corpus in their folders."""
    prefixes = set(map(file_prefix, files))
    for kind in _BY_FILE:
        for path in storage.path(kind, "").iterdir():
            if path.name.partition("-")[0] in prefixes:
                path.unlink(missing_ok=True)
    for folder in _folders(files):
        with storage.lock("forgotten", folder), replacing(storage.path("forgotten", folder)) as file:
            file.write(uuid.uuid4().bytes)


def forgotten(files: Sequence[File], storage: Storage) -> list[str]:
    """Changes whenever `forget` is called for one of these shards."""
    paths = (storage.folder / "forgotten" / folder for folder in _folders(files))
    return [path.read_bytes().hex() for path in paths if path.exists()]
