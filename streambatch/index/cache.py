"""What the cache keeps of indexes and of all that is worked out from them."""

import contextlib
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from streambatch.shards.files import File
from streambatch.shards.part import Part, read_cached, write_parts
from streambatch.shards.storage import Storage, digest
from streambatch.shards.versions import INDEX_VERSION

Parts = tuple[dict[str, Part], dict[str, Any]]

_BY_FILE = ("indexes", "payload")  # Names there start with `file_prefix`.
_BY_CORPUS = ("catalogs", "matches", "names", "lengths", "checked")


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


def _finished_entries(folder: Path) -> list[Path]:
    return [folder / name for name in os.listdir(folder) if not name.startswith(".")] if folder.is_dir() else []


def forget(files: Sequence[File], storage: Storage) -> None:
    """Removes all that came from these shards. Nothing says which corpora hold them, so those of all go."""
    prefixes = set(map(file_prefix, files))
    for kind in _BY_FILE:
        for path in _finished_entries(storage.folder / kind):
            if path.name.partition("-")[0] in prefixes:
                path.unlink(missing_ok=True)
    for kind in _BY_CORPUS:
        for path in _finished_entries(storage.folder / kind):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
