"""Chooses the clips of one split. Not every `train` in a path names one."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from streambatch.formats.splits import split_words, words_of
from streambatch.manifests.context import Context
from streambatch.manifests.folders.shelf import Shelf
from streambatch.manifests.paths import without_suffix


def _names_show_splits(shelves: Sequence[Shelf]) -> bool:
    """Whether most file names have a split's word in one place, counted from their start or from their end."""
    places = Counter[int]()
    for shelf in shelves:
        for name in shelf.names:
            stem = without_suffix(name)
            if splits := split_words(stem):
                words = words_of(stem)
                place = min(map(words.index, splits))
                places.update([place, place - len(words)])
    return 2 * max(places.values(), default=0) > sum(len(shelf.names) for shelf in shelves)


def _telling_folders(top: Path, shelves: Sequence[Shelf]) -> list[Path]:
    """For each shelf, as much of its path as may name a split. In `test/train` beside `test/dog`, it is a class."""
    folders = [max(Path(shelf.free_path), top, key=lambda path: len(path.parts)) for shelf in shelves]
    siblings = defaultdict(set)
    for folder in folders:
        siblings[folder.parent].add(folder.name)
    of_classes = {
        parent
        for parent, names in siblings.items()
        if parent.is_relative_to(top)
        and split_words(os.path.relpath(parent, top))
        and sum(bool(split_words(name)) for name in names) == 1 < len(names)
    }
    return [folder.parent if folder.parent in of_classes else folder for folder in folders]


def of_one_split(top: Path, shelves: Sequence[Shelf], context: Context) -> list[Shelf]:
    """Some may be left with no clips."""
    pairs = list(zip(shelves, _telling_folders(top, shelves), strict=True))
    if not _names_show_splits(shelves):
        chosen = set(context.one_split(list(dict.fromkeys(folder for _, folder in pairs))))
        return [shelf if folder in chosen else replace(shelf, names=[]) for shelf, folder in pairs]
    chosen = set(context.one_split([folder / name for shelf, folder in pairs for name in shelf.names]))
    return [replace(shelf, names=[name for name in shelf.names if folder / name in chosen]) for shelf, folder in pairs]
