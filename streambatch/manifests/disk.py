"""The local files as a reader sees them. Each inquiry is noted, so that a later start can tell if any would differ."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from streambatch.errors import ShardError
from streambatch.storage.files import File, LocalFile, stamp_of

# What an inquiry asks about its path. Any other question is a pattern for the names in a folder.
_CONTENTS = "/contents"
_STAMP = "/stamp"
_TYPE = "/type"
_IS_CURRENT = "/current"  # Whether it is the working folder.

_NOTHING, _FILE, _FOLDER = range(3)


class Inquiry(NamedTuple):
    path: str
    question: str


class Folder(NamedTuple):
    """Its files and subfolders, by name and in order. Hidden ones are left out."""

    path: str
    files: list[str]
    folders: list[str]


def _number(what: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(what).encode(errors="surrogatepass"))


def _type(path: str) -> int:
    if os.path.isfile(path):
        return _FILE
    return _FOLDER if os.path.isdir(path) else _NOTHING


def _names(folder: str, pattern: str) -> list[str]:
    wanted = re.compile(pattern, re.IGNORECASE)
    return sorted(name for name in os.listdir(folder) if not name.startswith(".") and wanted.fullmatch(name))


def answer(inquiry: Inquiry) -> int | None:
    """What the inquiry shows now. None if it fails."""
    path, question = inquiry
    if question == _STAMP:
        return stamp_of([path])
    if question == _TYPE:
        return _type(path)
    try:
        if question == _IS_CURRENT:
            return int(path == os.getcwd())
        if question == _CONTENTS:
            return _number(LocalFile.at(path).identity)
        return _number(_names(path, question))
    except (OSError, ShardError):
        return None


def _unlistable(folder: str | Path, error: OSError) -> ShardError:
    return ShardError(f"Cannot list {folder}: {error.strerror}. Check its permissions.")


class Disk:
    """What a listing rests on is asked through this, or it could outlive a change. The first answer is kept."""

    def __init__(self) -> None:
        self.answers: dict[Inquiry, int] = {}

    def file(self, path: str | Path) -> File:
        """A file whose contents go into the listing."""
        try:
            file = LocalFile.at(str(path))
        except OSError as error:
            raise ShardError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        self.answers.setdefault(Inquiry(str(path), _CONTENTS), _number(file.identity))
        return file

    def head(self, path: str | Path, size: int) -> bytes:
        return self.file(path).blob().read(0, size)

    def watch(self, paths: Iterable[str]) -> None:
        """For files that are opened in another way, and that may be missing."""
        for path in paths:
            self.answers.setdefault(Inquiry(path, _STAMP), stamp_of([path]))

    def _type(self, path: str | Path) -> int:
        return self.answers.setdefault(Inquiry(str(path), _TYPE), _type(str(path)))

    def is_file(self, path: str | Path) -> bool:
        return self._type(path) == _FILE

    def is_folder(self, path: str | Path) -> bool:
        return self._type(path) == _FOLDER

    def working_folder(self) -> str:
        folder = os.getcwd()
        self.answers[Inquiry(folder, _IS_CURRENT)] = 1
        return folder

    def named_in(self, folder: Path, pattern: str) -> list[Path]:
        """What in a folder has a name that matches, in any letter case. Other names may come and go."""
        try:
            names = _names(str(folder), pattern)
        except OSError as error:
            raise _unlistable(folder, error) from error
        self.answers.setdefault(Inquiry(str(folder), pattern), _number(names))
        return [folder / name for name in names]

    def folder(self, path: str) -> Folder:
        self.watch([path])
        try:
            children = [child for child in os.scandir(path) if not child.name.startswith((".", "__MACOSX"))]
        except OSError as error:
            raise _unlistable(path, error) from error
        children.sort(key=lambda child: child.name)
        files = [child.name for child in children if not child.is_dir()]
        return Folder(path, files, [child.name for child in children if child.is_dir()])

    def walk(self, top: str, above: frozenset[str] = frozenset()) -> Iterator[Folder]:
        """Follows links, but not their loops. A caller that empties `folders` is spared what lies below."""
        folder = self.folder(top)
        yield folder
        above |= {os.path.realpath(top)}
        for name in folder.folders:
            inner = os.path.join(top, name)
            if os.path.realpath(inner) not in above:
                yield from self.walk(inner, above)
