"""Finding and naming the local files of a corpus."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from streambatch.errors import ShardError
from streambatch.formats.locations import expand
from streambatch.storage.files import File, LocalFile, Location


def _matches(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    with_any_suffix = f"{glob.escape(pattern)}.*"  # As `train` stands for train.de and train.en.
    found = glob.glob(pattern) or glob.glob(with_any_suffix)
    if not found:
        raise ShardError(f"{pattern} does not exist. Give a local corpus: a folder, a table, a manifest or shards.")
    return sorted(found)


def find_sources(sources: Iterable[Location]) -> list[Path]:
    paths: list[Path] = []
    for source in sources:
        for pattern in expand(os.path.expanduser(source)):
            paths += map(Path, _matches(pattern))
    return paths


def local(path: Path) -> File:
    try:
        return LocalFile.at(str(path))
    except OSError as error:
        raise ShardError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def head(path: Path, size: int) -> bytes:
    return local(path).blob().read(0, size)


def without_suffix(path: str) -> str:
    return os.path.splitext(path)[0]


def stem(path: str) -> str:
    """A file's name without folder and suffix, even if a manifest was written on Windows."""
    name = path.replace("\\", "/").rpartition("/")[2]
    return without_suffix(name)


def name_of(path: Path) -> str:
    """A file's name for matching: in lower case, and without .gz."""
    return path.name.lower().removesuffix(".gz")


def named_in(folder: Path, pattern: str) -> list[Path]:
    """The files of a folder whose names match, in any letter case."""
    wanted = re.compile(pattern, re.IGNORECASE)
    return [folder / name for name in sorted(os.listdir(folder)) if wanted.fullmatch(name)]
