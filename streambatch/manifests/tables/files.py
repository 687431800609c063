"""Turns the paths in a table's cells into links."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from streambatch.errors import ExampleError, OptionError
from streambatch.formats.kinds import suffix_kind
from streambatch.formats.splits import split_words
from streambatch.manifests.archives import tar_members
from streambatch.manifests.arks import ark_value
from streambatch.manifests.context import Context
from streambatch.manifests.links.base import Broken, Link, link_kind
from streambatch.manifests.links.cuts import Cut, Span
from streambatch.manifests.links.stored import Stored, not_local
from streambatch.manifests.paths import stem, without_suffix
from streambatch.manifests.roots import AUDIO_FOLDERS, Root
from streambatch.manifests.tables.cells import IN_ARK, PLACEHOLDER, RANGED, file_in
from streambatch.storage.files import is_url

_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".sph", ".WAV", ".npy")
_NPY = b"\x93NUMPY"
_TRIED_IDS = 8
_SUB_PART = re.compile(r"-sub\d+$")  # NeMo calls the parts of one tarred recording name-sub1.wav and so on.


def _whole(path: str) -> Link:
    return Stored(path, holds=link_kind(path))


class ClipFiles:
    """Paths that start at one root, and may all lack one suffix."""

    def __init__(self, root: Root, context: Context, suffix: str = "") -> None:
        self.root = root
        self._context = context
        self._suffix = suffix

    @property
    def are_found(self) -> bool:
        return self.root.is_found

    @cached_property
    def _spaced(self) -> dict[str, str]:
        """Cells are stripped, but some of Clotho's files start with a space. A missing file is watched anyway."""
        try:
            names = set(os.listdir(self.root.folder))
        except OSError:
            return {}
        return {name.lstrip(): name for name in names if name.startswith(" ") and name.lstrip() not in names}

    def holds_any(self, cells: Iterable[str]) -> bool:
        return any(self._context.disk.is_file(self.root.path(file_in(cell))) for cell in cells)

    def _ranged(self, path: str, start: int, count: int) -> Link:
        if not path.lower().endswith(".zip"):
            return Cut(Stored(path), Span(start, duration=count, in_samples=True))
        disk = self._context.disk
        is_array = disk.is_file(path) and disk.file(path).blob().read(start, len(_NPY)) == _NPY
        return Stored(path, start, count, "array" if is_array else "audio")

    def _archived(self, path: str, offset: int) -> Link:
        if not self._context.disk.is_file(path):
            return Stored(path, offset, holds="array")
        try:
            return ark_value(self._context.disk.file(path), offset).link
        except ExampleError as error:
            return Broken(str(error), "array")

    def link(self, cell: str, shard: object = None) -> Link:
        name = PLACEHOLDER.sub("", cell.strip()).removeprefix("file://")
        if ":" in name:
            if is_url(name):
                return not_local(name)
            if ranged := RANGED.fullmatch(name):
                return self._ranged(self.root.path(ranged["path"]), int(ranged["start"]), int(ranged["count"]))
            if inside := IN_ARK.fullmatch(name):
                return self._archived(self.root.path(inside["path"]), int(inside["offset"]))
        return _whole(self.root.path(self._spaced.get(name, name) + self._suffix))


def _in_two_places(cell: str, paths: Sequence[str]) -> str:
    return f"{cell!r} could be {paths[0]} or {paths[1]}. Give the right folder as --root or root=."


class _FilesBelow(ClipFiles):
    """Bare names, of files that lie in any subfolder of the root, unless that is named for another split."""

    def __init__(self, folder: str, table: Path, context: Context) -> None:
        super().__init__(Root(folder), context)
        self._splits = split_words(table.name)

    @cached_property
    def _paths(self) -> dict[str, list[str]]:
        """By name, and by name without suffix."""
        paths: dict[str, list[str]] = {}
        for folder in self._context.disk.walk(self.root.folder):
            splits = split_words(os.path.relpath(folder.path, self.root.folder))
            if splits and self._splits and splits.isdisjoint(self._splits):
                continue
            for name in folder.files:
                if suffix_kind(name) in ("audio", "array", "video"):
                    for spelling in (name, without_suffix(name)):
                        paths.setdefault(spelling, []).append(os.path.join(folder.path, name))
        return paths

    def holds_any(self, cells: Iterable[str]) -> bool:
        found = {cell: self._paths[cell] for cell in cells if cell in self._paths}
        for cell, paths in found.items():
            if len(paths) > 1:  # A clip that one of the folders lacks would be taken from the other.
                raise OptionError(_in_two_places(cell, paths))
        return bool(found)

    def link(self, cell: str, shard: object = None) -> Link:
        paths = self._paths.get(cell) or [self.root.path(cell)]
        return _whole(paths[0]) if len(paths) == 1 else Broken(_in_two_places(cell, paths))


class _Tarred(ClipFiles):
    """NeMo keeps the audio in audio_<shard>.tar, where it may have got another suffix."""

    def __init__(self, root: Root, context: Context) -> None:
        super().__init__(root, context)
        self._members: dict[object, dict[str, Stored]] = {}

    def _members_of(self, tar: str) -> dict[str, Stored]:
        members = tar_members(self._context.disk.file(tar)) if self._context.disk.is_file(tar) else {}
        return {without_suffix(name): member for name, member in members.items()} | members

    def link(self, cell: str, shard: object = None) -> Link:
        tar = self.root.path(f"audio_{shard}.tar")
        if shard not in self._members:
            self._members[shard] = self._members_of(tar)
        members = self._members[shard]
        if not members:
            return Stored(tar)
        bare = without_suffix(cell)
        spellings = (cell, bare, _SUB_PART.sub("", bare), stem(cell))
        member = next(filter(None, map(members.get, spellings)), None)
        return member or Broken(f"{tar} has no member {cell!r}. Use the manifest made with it.")


def files_by_id(table: Path, ids: Sequence[str], context: Context) -> ClipFiles | None:
    """For cells that are the names of clips without their suffix."""
    tried = ids[:: len(ids) // _TRIED_IDS + 1]
    spellings = [name + suffix for name in tried for suffix in _SUFFIXES]
    root = context.root_of(table, spellings, most=len(spellings))
    for suffix in _SUFFIXES if root.is_found else ():
        if any(context.disk.is_file(root.path(name + suffix)) for name in tried):
            return ClipFiles(root, context, suffix)
    return None


def find_files(
    table: Path, cells: Sequence[str], shards: Sequence[object], context: Context, *, search: bool
) -> ClipFiles:
    """Where the clips that these cells name lie. Bare names are looked for below the usual folders of audio.

    With `search`, they are looked for below the root too.
    """
    if shards:
        root = context.root_of(table, (f"audio_{shard}.tar" for shard in shards))
        if root.is_found:
            return _Tarred(root, context)
    plain = ClipFiles(context.root_of(table, map(file_in, cells)), context)
    if plain.are_found:
        return plain
    if by_id := files_by_id(table, cells, context):
        return by_id
    if any("/" in cell for cell in cells):
        return plain
    start = plain.root.folder
    usual = [os.path.join(above, name) for above in (start, os.path.dirname(start)) for name in AUDIO_FOLDERS]
    for folder in filter(context.disk.is_folder, [start] if search else usual):
        below = _FilesBelow(folder, table, context)
        if below.holds_any(cells):
            return below
    return plain
