"""Finds a folder's layout, and reads its clips' labels from where that has them."""

import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from streambatch.errors import ShardError
from streambatch.manifests.disk import Disk
from streambatch.manifests.folders.clips import without_copies
from streambatch.manifests.folders.shelf import Shelf
from streambatch.manifests.folders.tally import Tally
from streambatch.manifests.layouts import LAYOUTS, SIDECARS, Sidecar, Transcripts
from streambatch.manifests.lookup import Lookup

_JUDGED_CLIPS = 8  # Of one folder.
_LISTED_FOLDERS = 8


class _Names(NamedTuple):
    """The files of one folder."""

    exact: frozenset[str]
    by_lowered: dict[str, str]


class _Open(NamedTuple):
    """Transcripts that have been read."""

    wanted: str  # Their path as the layout spells it.
    paths: list[str]
    lookup: Lookup


def _names_in(disk: Disk, folder: str) -> _Names:
    files = disk.folder(folder).files if disk.is_folder(folder) else []
    return _Names(frozenset(files), {name.lower(): name for name in files})


def _cells(source: Transcripts, line: str) -> dict[str, Any]:
    """Raises ValueError if the line does not fit."""
    cells = line.split("\t") if len(source.fields) > 1 else [line]
    return {name: parse(cell) for (name, parse), cell in zip(source.fields.items(), cells, strict=True)}


class Labeller:
    """Clips must come folder by folder, since only the latest transcripts of each kind are kept."""

    def __init__(self, disk: Disk, tally: Tally) -> None:
        self._disk = disk
        self._tally = tally
        self._names_in = functools.lru_cache(_LISTED_FOLDERS)(functools.partial(_names_in, disk))
        self._open: dict[Transcripts, _Open] = {}

    def close(self) -> None:
        for source in list(self._open):
            self._close(source)

    def _close(self, source: Transcripts) -> None:
        _, paths, lookup = self._open.pop(source)
        with lookup:
            self._tally.note_unused_lines(paths[0], lookup.unused())

    def _found(self, source: Sidecar | Transcripts, wanted: str) -> list[str]:
        """The files that a path stands for, whatever the letter case of their names."""
        folder, name = os.path.split(wanted)
        names = self._names_in(folder)
        if source.path.startswith("*"):
            found = [own for lowered, own in names.by_lowered.items() if lowered.endswith(name[1:])]
        elif name in names.exact:
            found = [name]
        else:
            found = [names.by_lowered[name.lower()]] if name.lower() in names.by_lowered else []
        return [os.path.join(folder, own) for own in found]

    def _wanted(self, source: Sidecar | Transcripts, shelf: Shelf, name: str, groups: Mapping[str, str]) -> str:
        return os.path.normpath(os.path.join(shelf.path, source.path.format(stem=shelf.stem(name), **groups)))

    def _fits(self, shelf: Shelf, name: str) -> bool:
        assert shelf.layout
        match = shelf.match(name)
        if match is None or not shelf.layout.needs_labels:
            return match is not None
        source = shelf.layout.labels[0]
        return bool(self._found(source, self._wanted(source, shelf, name, match.groupdict())))

    def shelf(self, folder: str, names: list[str]) -> Shelf:
        """A folder's clips, with the layout that they fit."""
        plain = Shelf(folder, names)
        judged = names[:: len(names) // _JUDGED_CLIPS + 1]
        for layout in LAYOUTS:
            shelf = replace(plain, layout=layout)
            if any(self._fits(shelf, name) for name in judged):
                return replace(shelf, names=without_copies(names)) if layout.has_copies else shelf
        return plain

    def _lines(self, source: Transcripts, path: str) -> Iterator[tuple[str, str, str]]:
        self._tally.note_use(path, source.fields)
        for where, key, line in source.read(self._disk.file(path)):
            try:
                _cells(source, line)
            except ValueError:
                expected = ", ".join(source.fields)
                raise ShardError(
                    f"{where}: {key!r} is not followed by {expected}, with tabs between. Correct it."
                ) from None
            yield where, key, line

    def _listed(self, source: Transcripts, wanted: str, stem: str) -> dict[str, Any]:
        if source in self._open and self._open[source].wanted != wanted:
            self._close(source)
        if source not in self._open:
            paths = self._found(source, wanted)
            if not paths:
                return {}
            lookup = Lookup(line for path in paths for line in self._lines(source, path))
            self._open[source] = _Open(wanted, paths, lookup)
        line = self._open[source].lookup.get(stem)
        return {} if line is None else _cells(source, line)

    def _beside(self, source: Sidecar, wanted: str) -> dict[str, Any]:
        for path in self._found(source, wanted):
            self._tally.note_use(path, source.fields)
            return {source.field: source.parse(self._disk.file(path))}
        return {}

    def labels(self, shelf: Shelf, name: str) -> dict[str, Any]:
        match = shelf.match(name)
        groups = match.groupdict() if match else {}
        own = shelf.layout.labels if shelf.layout and match else ()
        labels: dict[str, Any] = {}
        for source in (*own, *SIDECARS):
            if all(field in labels for field in source.fields):
                continue
            wanted = self._wanted(source, shelf, name, groups)
            if isinstance(source, Sidecar):
                labels |= self._beside(source, wanted)
            else:
                labels |= self._listed(source, wanted, shelf.stem(name)) | labels
        return labels | {field: value for field, value in groups.items() if value and not field.startswith("_")}
