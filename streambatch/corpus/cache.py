"""What the cache keeps of indexes and of all that is worked out from them."""

import contextlib
import os
import uuid
from collections.abc import Callable, Sequence

from streambatch.arrays import Ints
from streambatch.corpus.sections import INDEX_VERSION, Section, Sections, read_cached, write_sections
from streambatch.storage.files import File
from streambatch.storage.settings import Storage, digest, replacing

_BY_FILE = ("indexes", "payload")  # Names in these folders start with `file_prefix`.


def file_prefix(file: File) -> str:
    return digest(file.identity)


def cached_name(what: object) -> str:
    return digest(INDEX_VERSION, what)


def remembered(storage: Storage, folder: str, what: object, build: Callable[[], Sections]) -> Sections:
    """The result of `build`, which runs once per machine: other processes wait for it and map its file."""
    path = storage.path(folder, cached_name(what))
    if cached := read_cached(path):
        return cached
    with storage.lock(folder.rpartition("/")[2], path.name):
        if cached := read_cached(path):
            return cached
        built = build()
        with contextlib.suppress(FileNotFoundError):  # Another job may evict its folder at any time.
            write_sections(storage.path(folder, path.name), built)
        return read_cached(path) or built


def remembered_array(storage: Storage, folder: str, what: object, compute: Callable[[], Ints]) -> Ints:
    def build() -> Sections:
        result = compute()
        return Sections({"result": Section({"numbers": result.ravel()})}, {"shape": result.shape})

    named, meta = remembered(storage, folder, what, build)
    numbers: Ints = named["result"].columns["numbers"]
    return numbers.reshape(meta["shape"])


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
