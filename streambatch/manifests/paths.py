"""The names of a corpus's local files."""

import glob
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from streambatch.errors import OptionError


def _matches(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    with_any_suffix = f"{glob.escape(pattern)}.*"  # As `train` stands for train.de and train.en.
    return sorted(glob.glob(pattern, recursive=True) or glob.glob(with_any_suffix))


def local_paths(pattern: str) -> list[Path]:
    """What a path or glob stands for. Each is absolute."""
    return [Path(os.path.abspath(path)) for path in _matches(os.path.expanduser(pattern))]


def refuse_repeats(paths: Iterable[Path]) -> None:
    for path, count in Counter(paths).items():
        if count > 1:
            raise OptionError(f"{path} is listed twice, which would repeat its examples. Use sb.Source weights.")


def without_suffix(path: str) -> str:
    return os.path.splitext(path)[0]


def stem(path: str) -> str:
    """A file's name without folder and suffix, even if a manifest was written on Windows."""
    name = path.replace("\\", "/").rpartition("/")[2]
    return without_suffix(name)


def name_of(path: Path) -> str:
    """A file's name for matching: in lower case, and without .gz."""
    return path.name.lower().removesuffix(".gz")
