"""Tables and manifests with one row per example: CSV, TSV, pipes, JSON and YAML.

That covers Common Voice, LJSpeech, SpeechBrain, WeNet, NeMo (plain and tarred), fairseq's speech-to-text tables,
MuST-C, Festival's prompts and Hugging Face audio folders.
"""

import codecs
import glob
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from streambatch.formats.kinds import sniff, suffix_kind
from streambatch.formats.tables import TITLE_LINES, Dialect, cell_rows
from streambatch.formats.textfiles import is_festival
from streambatch.formats.yamlfiles import YAML_SUFFIXES, is_yaml
from streambatch.manifests.context import Context
from streambatch.manifests.disk import Disk
from streambatch.manifests.entry import Entry
from streambatch.manifests.paths import name_of
from streambatch.manifests.tables.beside import with_labels_beside
from streambatch.manifests.tables.cells import names_clip
from streambatch.manifests.tables.entries import Entries
from streambatch.manifests.tables.headers import header_of, separator_of
from streambatch.manifests.tables.inner import with_inner_rows
from streambatch.manifests.tables.nested import flattened
from streambatch.manifests.tables.opening import is_document, open_table
from streambatch.manifests.tables.profile import Profile
from streambatch.manifests.tables.renaming import named_as_chosen, named_by_content
from streambatch.manifests.tables.roles import settle_roles
from streambatch.manifests.tables.table import Purpose, Table
from streambatch.storage.inflate import GZIP_MAGIC

RANK = 60

_SUFFIXES = (".csv", ".tsv", ".psv", ".jsonl", ".json", ".list", *YAML_SUFFIXES)
_HEAD_BYTES = 512
_OF_FOLDER = r"(metadata\.(csv|tsv|jsonl)|tarred_audio_manifest\.json)(\.gz)?"
_OF_COMMON_VOICE = r"(train|dev|test|validated|invalidated|other)\.tsv(\.gz)?"
_OF_NEMO_SHARDS = r"manifest_\d+\.json"


def _common_voice(folder: Path, disk: Disk) -> list[Path]:
    tables = disk.named_in(folder, _OF_COMMON_VOICE)
    is_validated = any(name_of(table) == "validated.tsv" for table in tables)
    return tables if tables and (is_validated or disk.is_folder(folder / "clips")) else []


def _holds_tables(folder: Path, disk: Disk) -> bool:
    return bool(disk.named_in(folder, f"{_OF_FOLDER}|{_OF_NEMO_SHARDS}") or _common_voice(folder, disk))


def _tables_in(folder: Path, context: Context) -> list[Path]:
    disk = context.disk
    if tables := disk.named_in(folder, _OF_FOLDER):
        for other in tables[1:]:
            context.report.notice(f"{tables[0]} is read, and {other.name} beside it is not.")
        if inner := next(folder.glob(f"*/{glob.escape(tables[0].name)}"), None):
            context.report.notice(f"{tables[0]} is read, and {inner} below it is not. To read both, name them.")
        return tables[:1]
    if tables := _common_voice(folder, disk):
        chosen, *_ = sorted(context.one_split(tables), key=lambda table: name_of(table) != "validated.tsv")
        if not context.intake.split and len(tables) > 1:
            context.report.notice(f"Of the tables in {folder}, {chosen.name} is read. For another, give a split.")
        return [chosen]
    return sorted(disk.named_in(folder, _OF_NEMO_SHARDS), key=lambda path: (len(path.name), path.name))


def _has_clips(path: Path, disk: Disk) -> bool:
    """Whether its first rows name audio, or start with the id of a file in `wavs`."""
    separator = separator_of(disk.file(path))
    if separator is None:
        return False
    rows = [cells for _, cells in itertools.islice(cell_rows(disk.file(path), Dialect(separator), 2), TITLE_LINES)]
    if any(names_clip(cell) for cells in rows for cell in cells):
        return True
    return separator == "|" or any(disk.is_file(os.path.join(path.parent, "wavs", f"{row[0]}.wav")) for row in rows)


def _is_binary(path: Path, disk: Disk) -> bool:
    """Text in UTF-16 does not count, so that it is refused by name."""
    head = disk.head(path, _HEAD_BYTES)
    if suffix_kind(sniff(head)) == "audio":
        return True
    is_text = path.suffix == ".txt" or head.startswith((GZIP_MAGIC, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return b"\0" in head and not is_text


def _is_list_of_clips(path: Path, disk: Disk) -> bool:
    """The test for one of several files. Those may be parallel text, in which any word may start a line."""
    file = disk.file(path)
    _, cells = next(cell_rows(file, Dialect("|")), ("", []))
    return any(map(names_clip, cells)) or (_has_clips(path, disk) and separator_of(file) != "|")


def detect(paths: Sequence[Path], disk: Disk) -> bool:
    path = paths[0]
    if disk.is_folder(path):
        return _holds_tables(path, disk)
    if name_of(path).endswith(_SUFFIXES):
        return True
    if _is_binary(path, disk):
        return False
    if is_document(disk.file(path)) or is_festival(disk.file(path)):
        return True
    if len(paths) > 1:
        return _is_list_of_clips(path, disk)
    return header_of(disk.file(path)) is not None or _has_clips(path, disk)


def _opened(path: Path, context: Context) -> Table:
    """With a row for each example, and with the names that decide its roles."""
    renames = context.take_renames()
    named = filter(None, renames.values())
    table = open_table(context.disk.file(path), context.intake.columns, Purpose(context.report), named)
    if not table.has_names:
        table = named_by_content(table, path, context)
    table, renames = with_inner_rows(table, renames, context.report)
    if is_yaml(path.name):
        table = with_labels_beside(table, path, context)
    return named_as_chosen(flattened(table), renames)


def _entries(path: Path, context: Context) -> Iterator[Entry]:
    table = _opened(path, context)
    profile = Profile(table)
    if not profile.count:
        return iter(())
    barred = [role for role, column in context.intake.renames.items() if column is None]
    roles = settle_roles(path, profile, context, barred)
    return Entries(path, profile, roles, context).of(table)


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:
    for path in paths:
        for table in _tables_in(path, context) if context.disk.is_folder(path) else [path]:
            yield from _entries(table, context)
