"""Tells side files from the shards and corpora that `join` takes too."""

import itertools
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from streambatch.corpus.opening import Found
from streambatch.corpus.sidefiles.keyed import kaldi_field
from streambatch.corpus.sidefiles.kinds import (
    BY_FILE,
    BY_LINE,
    KALDI,
    TABLE,
    one_kind,
    side_kind_by_name,
    suffix_of_part,
)
from streambatch.corpus.sidefiles.lined import OWN_FILE_SUFFIXES, are_named_by_keys
from streambatch.corpus.sidefiles.request import Main
from streambatch.corpus.source import Source
from streambatch.errors import OptionError
from streambatch.formats.folders import one_split_of
from streambatch.formats.kinds import MEDIA_KINDS, suffix_kind
from streambatch.formats.locations import common_folder, file_name, find_shards, natural_order, patterns_of
from streambatch.formats.opening import is_shard, is_shard_name
from streambatch.formats.records import json_rows
from streambatch.formats.tables import plain_name
from streambatch.manifests.context import Context
from streambatch.manifests.paths import local_paths
from streambatch.manifests.readers import detected
from streambatch.manifests.tables.clips import files_of
from streambatch.manifests.tables.nested import flattened
from streambatch.manifests.tables.opening import is_document, open_table
from streambatch.manifests.tables.profile import Profile
from streambatch.manifests.tables.table import Purpose
from streambatch.storage.files import File, is_url
from streambatch.storage.inflate import holds_tar
from streambatch.storage.settings import Storage

log = logging.getLogger("streambatch")

_CORPUS_SUFFIXES = (".scp", ".ark", ".hdf", ".hdf5", ".h5", ".zip", ".arrow")
_PLAIN_READERS = ("table", "parallel")  # They take nearly any text.
_JUDGED_ROWS = 64


class SideFiles(NamedTuple):
    kind: str
    files: Sequence[File]


def _is_payload(name: str) -> bool:
    return suffix_kind(name) in MEDIA_KINDS or is_shard_name(name) or suffix_of_part(name) in _CORPUS_SUFFIXES


def _family(name: str) -> str | None:
    """What the parts of one side have in common."""
    kind = side_kind_by_name(name)
    if kind == KALDI:
        return kaldi_field(name)
    return kind and (suffix_of_part(name) or kind)


def _parts_in(folder: Path, context: Context) -> list[str] | None:
    """The side files below a folder, or None if it is a corpus."""
    families: dict[str | None, list[str]] = defaultdict(list)
    for inner in context.disk.walk(str(folder)):
        if any(map(_is_payload, inner.files)):
            return None
        for name in inner.files:
            if not name.startswith("_") or _family(name):  # Such as Spark's _SUCCESS.
                families[_family(name)].append(os.path.join(inner.path, name))
    others = families.pop(None, [])
    if not families:
        return [path for path in others if suffix_of_part(path) in OWN_FILE_SUFFIXES] or None
    parts, *further = families.values()
    if further and detected([folder], context, described_only=True):
        return None
    if further:
        raise OptionError(
            f"{folder} holds several kinds of side file, such as {parts[0]} and {further[0][0]}. "
            "Name the ones that you want, with a glob for each kind."
        )
    if others:
        log.warning("In %s, %d file(s) of another kind are not joined, such as %s.", folder, len(others), others[0])
    return parts


def _is_manifest(file: File, context: Context) -> bool:
    """Whether a table is of a toolkit that says how to load payload. Lhotse's supervisions alone do not."""
    reader = detected([Path(file.location)], context)
    if reader is None or reader.name in _PLAIN_READERS:
        return False
    return not is_document(file) or "recording_id" not in next(json_rows(file), ("", {}))[1]


def _gives_audio(file: File, name: str | None, context: Context) -> bool:
    """Whether a table names clips that are there, and the join is not named after another of its columns."""
    intake = context.intake
    if intake.root or "audio" in intake.columns or intake.renames.get("audio"):
        return True
    table = flattened(open_table(file, intake.columns, Purpose()))
    profile = Profile(replace(table, rows=lambda: itertools.islice(table.rows(), _JUDGED_ROWS)))
    clips = [column for column, cells in profile.columns.items() if cells.names_clips]
    if not clips or name in [plain_name(column) for column in profile.columns if column not in clips]:
        return False
    if any(files_of([column], profile, context).are_found for column in clips):
        return True
    log.warning(
        "The files in the column %r of %s are not found, so it stays text. To get them as audio, join "
        "sb.Source(..., root=FOLDER).",
        clips[0],
        file.name,
    )
    return False


def _local_files(patterns: Sequence[str], storage: Storage, context: Context) -> list[File] | None:
    """In the order of the numbers in their names, which is that of the ranks."""
    paths = []
    for pattern in patterns:
        matches = []
        for path in local_paths(pattern):
            parts = _parts_in(path, context) if path.is_dir() else [str(path)]
            if parts is None or _is_payload(path.name):
                return None
            matches += parts
        paths += sorted(matches, key=natural_order)
    return find_shards(paths, storage)


def _remote_files(patterns: Sequence[str], storage: Storage) -> list[File] | None:
    names = [file_name(pattern) for pattern in patterns]
    if not is_url(patterns[0]) or any(map(is_shard_name, names)):
        return None
    files = find_shards(patterns, storage, one_split=False)
    first = files[0]
    return None if is_shard_name(file_name(first.location)) or is_shard(first) or holds_tar(first) else files


def _kind(files: Sequence[File], found: Found, name: str | None, main: Main) -> str:
    intake = found.intake
    if intake.columns or intake.renames or intake.format == TABLE:
        return TABLE
    if are_named_by_keys(files, main):
        return BY_FILE
    return BY_LINE if intake.format == BY_LINE else one_kind(files, is_named=name is not None)


def side_files(side: Source, found: Found, main: Main, name: str | None, *, wants_audio: bool) -> SideFiles | None:
    """None for what is opened as any source is. Only if it `wants_audio`, a table of paths is that too."""
    intake = found.intake
    is_one_text = intake.format == BY_LINE and len(found.paths) == 1
    if intake.format not in (None, TABLE) and not is_one_text:
        return None
    context = Context(found.paths, intake)
    storage = main.shards.storage
    patterns = patterns_of(side.shards)
    files = _local_files(patterns, storage, context) if found.is_in_place else _remote_files(patterns, storage)
    if files is None:
        return None
    kind = _kind(files, found, name, main)
    if intake.split or (kind == BY_LINE and found.is_in_place and found.paths[0].is_dir()):
        files = one_split_of(common_folder(files), files, intake.split)
    if kind == TABLE and found.is_in_place:
        if not (intake.format or intake.columns) and _is_manifest(files[0], context):
            return None
        if wants_audio and _gives_audio(files[0], name, context):
            return None
    return SideFiles(kind, files)
