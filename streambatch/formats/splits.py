"""Training, development and test sets, as the names of folders and files show them."""

import re
from collections.abc import Iterable, Sequence

from streambatch.errors import OptionError

_SPLIT_WORDS = frozenset(["train", "training", "dev", "devel", "val", "valid", "validation", "test", "testing", "eval"])
_WORD = re.compile(r"[a-z]+")


def words_of(path: str) -> list[str]:
    return _WORD.findall(path.lower())


def split_words(path: str) -> frozenset[str]:
    return _SPLIT_WORDS.intersection(words_of(path))


def two_splits(paths: Iterable[str]) -> tuple[str, str] | None:
    """Two of these paths inside a folder that are of different splits. Together they would put tests into an epoch."""
    firsts: dict[frozenset[str], str] = {}
    for path in paths:
        firsts.setdefault(split_words(path), path)
    for words, path in firsts.items():
        for other_words, other in firsts.items():
            if words - other_words and other_words - words:
                return path, other
    return None


def several_splits(folder: str, paths: tuple[str, str], remedy: str = "") -> OptionError:
    one, other = paths
    name = min(split_words(one) - split_words(other))
    return OptionError(
        f"{folder} holds several splits, such as {one} and {other}. Choose one with --split {name} or "
        f"sb.Source(..., split={name!r}), or name its subfolder or files. {remedy}".rstrip()
    )


def of_split(paths: Sequence[str], split: str) -> list[str]:
    """Those with a folder or file called so. Failing that, those with it in a name, as `train` is in `train-clean`."""
    name = re.escape(split.strip("/"))
    exact = re.compile(rf"(^|/){name}($|/|\.[a-z])", re.IGNORECASE)
    within = re.compile(rf"(?<![a-z0-9]){name}(?![a-z])", re.IGNORECASE)
    wanted = split_words(split)
    found = [path for path in paths if exact.search(path)]
    return found or [path for path in paths if within.search(path) and (not wanted or split_words(path) == wanted)]


def no_such_split(folder: str, split: str, paths: Iterable[str] = ()) -> OptionError:
    words = sorted(frozenset[str]().union(*map(split_words, paths)))
    remedy = f"Choose from {', '.join(words)}." if words else "Leave it out. To choose by a column, use where=."
    return OptionError(f"The names of the folders and files in {folder} show no split {split!r}. {remedy}")
