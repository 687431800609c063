"""Tells shards from corpora that are read as they lie, and opens either."""

import functools
import itertools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from streambatch.corpus.shards import StoredShards
from streambatch.corpus.source import Source
from streambatch.errors import OptionError, ShardError
from streambatch.formats.locations import find_shards, holds_shards, patterns_of
from streambatch.formats.opening import is_shard, is_shard_name
from streambatch.formats.textfiles import lines
from streambatch.manifests.arks import is_gzipped_archive
from streambatch.manifests.layouts import keeps_its_archives
from streambatch.manifests.options import Intake
from streambatch.manifests.paths import local_paths, name_of, refuse_repeats
from streambatch.storage.files import File, LocalFile, is_url, public_name
from streambatch.storage.inflate import holds_tar
from streambatch.storage.settings import Storage

if TYPE_CHECKING:
    from streambatch.corpus.editions import Edition

log = logging.getLogger("streambatch")

_LIST_SUFFIXES = (".list", ".lst", ".txt", ".scp", ".urls")
_LIST_LINES = 20  # Which decide whether a file is a list of shards.
# Beside these, a folder's tars are only a part of its corpus.
_DESCRIBING = ("cuts.", "tarred_audio_manifest.json", "wav.scp", "feats.scp")


def _intake_of(source: Source, storage: Storage) -> Intake:
    return Intake.of(source.format, source.root or storage.root, source.split, source.columns)


def _is_local(pattern: str) -> bool:
    return not is_url(pattern) and not pattern.startswith("pipe:")


def _matches(pattern: str) -> list[Path]:
    return local_paths(pattern) if _is_local(pattern) else []


def _is_shard_line(line: str) -> bool:
    """In `utt1 shard0.tar`, the shard is the value of a key."""
    is_named = is_shard_name(line.partition("?")[0].rpartition("/")[2])
    return is_named and (len(line.split()) == 1 or os.path.isabs(line) or line.startswith("pipe:"))


def _listed_shards(path: Path, root: str | None) -> list[str] | None:
    """The lines of a file that lists shards. Relative ones start in one folder."""
    if not name_of(path).endswith(_LIST_SUFFIXES) or not path.is_file():
        return None
    file = LocalFile.at(str(path))
    start = [line for _, line in itertools.islice(lines(file), _LIST_LINES)]
    if not start or not all(map(_is_shard_line, start)):
        return None
    folders = [root] if root else [str(path.parent), os.getcwd(), *map(str, path.parent.parents)]
    holders = (folder for folder in folders if any(os.path.exists(os.path.join(folder, line)) for line in start))
    folder = next(holders, folders[0])
    return [os.path.join(folder, line) if _is_local(line) else line for _, line in lines(file)]


def _is_shard_file(path: Path) -> bool:
    if is_shard_name(path.name) or not path.is_file():
        return True
    try:
        file = LocalFile.at(str(path))
        return is_shard(file) or (holds_tar(file) and not is_gzipped_archive(file))
    except (OSError, ShardError):  # Opening it as a shard says what is wrong.
        return True


def _is_shard_folder(folder: Path) -> bool | None:
    """None if only a search below it can tell."""
    try:
        names = os.listdir(folder)
    except OSError:
        return True
    if any(name.startswith(".streambatch-") for name in names):
        return True
    if any(name.lower().startswith(_DESCRIBING) for name in names):
        return False
    if keeps_its_archives(folder):
        return False
    return any(map(is_shard_name, names)) or None


class Found:
    """What a source's paths turn out to be."""

    def __init__(self, shards: object, intake: Intake, storage: Storage) -> None:
        if intake.root and not os.path.isdir(intake.root):
            raise OptionError(f"The root {intake.root} is not a folder. Give the one that relative paths start from.")
        self.intake = intake
        self._storage = storage
        self._patterns = patterns_of(shards)
        self.paths: Sequence[Path] = ()  # Of a corpus that is read as it lies. There are none for shards.
        start = _matches(self._patterns[0])
        if not start:
            return
        if intake.format in (None, "shards") and _listed_shards(start[0], intake.root):
            self._patterns = [line for path in self._all_paths() for line in self._lines_of(path)]
        elif intake.format != "shards" and not self._are_shards():
            self.paths = self._all_paths()

    @property
    def is_in_place(self) -> bool:
        return bool(self.paths)

    def _lines_of(self, path: Path) -> list[str]:
        return _listed_shards(path, self.intake.root) or [str(path)]

    def _all_paths(self) -> list[Path]:
        paths = []
        for pattern in self._patterns:
            matches = _matches(pattern)
            if not matches:
                raise ShardError(f"{pattern} does not exist. A corpus that is not shards must lie on a local disk.")
            paths += matches
        refuse_repeats(paths)
        return paths

    def _are_shards(self) -> bool:
        if self.intake.format:
            return False
        kinds = {self._names_shards(pattern): pattern for pattern in reversed(self._patterns)}
        if len(kinds) > 1:
            raise OptionError(
                f"{public_name(kinds[True])} is taken for shards, but {kinds[False]} is not. Check both paths, and "
                "give each kind as an sb.Source of its own."
            )
        return True in kinds

    def _names_shards(self, pattern: str) -> bool:
        if is_shard_name(pattern) and not os.path.isdir(pattern):
            return True
        matches = _matches(pattern)
        if not matches:  # What is wrong with it is said once the others are known.
            return not _is_local(pattern) or self._names_shards(self._patterns[0])
        if any(is_shard_name(path.name) for path in matches):  # A glob may match notes too.
            return True
        if not matches[0].is_dir():
            return _is_shard_file(matches[0])
        is_plain = _is_shard_folder(matches[0])
        return self._has_shards_below(matches[0]) if is_plain is None else is_plain

    @functools.cached_property
    def _edition(self) -> "Edition | None":
        from streambatch.corpus.editions import Editions

        paths = [path for pattern in self._patterns for path in _matches(pattern)]
        return Editions(paths, self.intake, self._storage).current()

    def _has_shards_below(self, folder: Path) -> bool:
        from streambatch.manifests.context import Context  # Plain shards need not wait for the readers.
        from streambatch.manifests.readers import detected

        # An edition spares the search, which would take long in a tree of a million clips.
        if self._edition or detected([folder], Context([folder], self.intake), described_only=True):
            return False
        return holds_shards(str(folder), unless_beside=_DESCRIBING)

    def shard_files(self, *, one_split: bool = True) -> list[File]:
        if self.is_in_place:
            raise OptionError(
                f"{self.paths[0]} is a corpus that is read through an index, not shards. Leave out stream=True."
            )
        if self.intake.columns:
            raise OptionError(f"Only a table has columns to name, but {self._patterns[0]} is shards.")
        return find_shards(self._patterns, self._storage, one_split=one_split, split=self.intake.split)

    def forget(self) -> None:
        """Has a corpus that is read as it lies listed and indexed again."""
        from streambatch.corpus.editions import Editions

        Editions(self.paths, self.intake, self._storage).forget()
        self._edition = None

    def open(self, dots: str = "auto") -> StoredShards:
        if not self.is_in_place:
            if self.intake.renames:
                raise OptionError("Shards keep their names. Choose with fields=, as in {'text': sb.Text('sentence')}.")
            return StoredShards(self.shard_files(), self._storage, dots)
        from streambatch.corpus.editions import Editions
        from streambatch.corpus.manifest import ManifestShards

        edition = self._edition or Editions(self.paths, self.intake, self._storage).listed()
        for notice in edition.report.notices:
            log.warning("%s", notice)
        return ManifestShards(edition, self._storage)


def find_source(source: Source, storage: Storage) -> Found:
    return Found(source.shards, _intake_of(source, storage), storage.under(source.root))


def open_shards(source: Source, storage: Storage) -> StoredShards:
    return find_source(source, storage).open(source.dots)
