"""Audio or `.npy` files, or folders of them. Labels come from a known layout, from sidecars, or from class folders."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from streambatch.formats.kinds import suffix_kind
from streambatch.manifests.context import Context
from streambatch.manifests.disk import Disk, Folder
from streambatch.manifests.entry import Entry
from streambatch.manifests.folders.clips import HEAD_BYTES, ClipFinder, arrays_in, starts_as_audio
from streambatch.manifests.folders.labels import Labeller
from streambatch.manifests.folders.shelf import Shelf
from streambatch.manifests.folders.splits import of_one_split
from streambatch.manifests.folders.tally import Tally
from streambatch.manifests.links.base import FIELD_OF_KIND, link_kind
from streambatch.manifests.links.stored import Stored
from streambatch.manifests.paths import stem, without_suffix

RANK = 90


def detect(paths: Sequence[Path], disk: Disk) -> bool:
    path = paths[0]
    return disk.is_folder(path) or suffix_kind(path.name) == "audio" or starts_as_audio(disk.head(path, HEAD_BYTES))


def _are_classes(shelves: Sequence[Shelf]) -> bool:
    """The rule of Hugging Face's audio folders: several names, all at one depth."""
    filled = [shelf for shelf in shelves if shelf.names]
    names = {os.path.basename(shelf.path) for shelf in filled}
    depths = {shelf.path.count("/") for shelf in filled}
    return len(names) > 1 and len(depths) == 1 and not any(shelf.layout for shelf in filled)


def _holders(shelves: Sequence[Shelf]) -> set[str]:
    """The folders that have some of these clips in or below them."""
    paths = [Path(shelf.path) for shelf in shelves if shelf.names]
    return {str(folder) for path in paths for folder in (path, *path.parents)}


class _Reading:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._finder = ClipFinder(context.disk)
        self._tally = Tally(context)
        self._labeller = Labeller(context.disk, self._tally)

    def _entries(self, shelf: Shelf, top: Path, *, is_class: bool = False) -> Iterator[Entry]:
        inside = os.path.relpath(shelf.path, top)
        for name in shelf.names:
            path = os.path.join(shelf.path, name)
            clip = Stored(path, holds=link_kind(name))
            field = FIELD_OF_KIND[clip.kind]
            values = {field: clip, **self._labeller.labels(shelf, name)}
            if is_class:
                values["label"] = os.path.basename(shelf.path)
            self._tally.note_clip(path, field, has_text="text" in values)
            yield Entry(stem(path), path, values, longer_key=without_suffix(f"{inside}/{name}".removeprefix("./")))

    def _shelves(self, folders: Sequence[Folder]) -> list[Shelf]:
        clips = {folder.path: self._finder.audio_in(folder) for folder in folders}
        if not any(clips.values()):  # Arrays count only where there is no audio.
            clips = {folder.path: arrays_in(folder) for folder in folders}
        return [self._labeller.shelf(path, names) for path, names in clips.items() if names]

    def _of_tree(self, top: Path) -> Iterator[Entry]:
        folders = list(self._context.disk.walk(str(top)))
        shelves = self._shelves(folders)
        chosen = of_one_split(top, shelves, self._context)
        are_classes = _are_classes(chosen)
        if are_classes:
            self._context.report.fates["the names of the clips' folders"] = "the field 'label'"
        for whole, shelf in zip(shelves, chosen, strict=True):
            self._tally.note_shelf(whole, shelf)
            yield from self._entries(shelf, top, is_class=are_classes)
        of_other_splits = _holders(shelves) - _holders(chosen)
        for folder in folders:
            self._tally.count(folder, is_of_split=folder.path not in of_other_splits, is_top=folder is folders[0])

    def _of_files(self, paths: Sequence[Path]) -> Iterator[Entry]:
        runs = itertools.groupby(paths, lambda path: path.parent)
        folders = [Folder(str(parent), [path.name for path in own], []) for parent, own in runs]
        for folder in folders:
            shelf = self._labeller.shelf(folder.path, self._finder.among_named(folder))
            self._tally.note_shelf(shelf, shelf)
            yield from self._entries(shelf, Path(folder.path).parent)
        for folder in folders:
            self._tally.count(folder, is_of_split=True, is_top=False)

    def entries(self, paths: Sequence[Path]) -> Iterator[Entry]:
        with closing(self._labeller):
            for are_folders, own in itertools.groupby(paths, self._context.disk.is_folder):
                if are_folders:
                    yield from itertools.chain.from_iterable(map(self._of_tree, own))
                else:
                    yield from self._of_files(list(own))
        self._tally.report(lacks_ffmpeg=self._finder.lacks_ffmpeg)


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:
    return _Reading(context).entries(paths)
