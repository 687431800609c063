"""Tables and manifests with one row per example: CSV, TSV, pipes and JSON lines.

That covers Common Voice, LJSpeech, SpeechBrain, WeNet, NeMo (plain and tarred), fairseq's speech-to-text tables and
Hugging Face audio folders.
"""

import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from streambatch.errors import OptionError, choices
from streambatch.formats.tables import TITLE_LINES, Layout, cell_rows, plain_name
from streambatch.manifests.context import Context
from streambatch.manifests.disk import Disk
from streambatch.manifests.entry import Entry
from streambatch.manifests.paths import name_of
from streambatch.manifests.tables.cells import names_clip
from streambatch.manifests.tables.entries import Entries
from streambatch.manifests.tables.files import files_by_id, find_files
from streambatch.manifests.tables.opening import (
    YAML,
    Table,
    as_spoken,
    header_of,
    is_json,
    open_table,
    renamed,
    separator_of,
    split_at_spaces,
)
from streambatch.manifests.tables.profile import Profile
from streambatch.manifests.tables.roles import settle_roles
from streambatch.manifests.tables.unnamed import names_by_content

RANK = 60

_SUFFIXES = (".csv", ".tsv", ".psv", ".jsonl", ".json", ".list", *YAML)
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
    rows = [cells for _, cells in itertools.islice(cell_rows(disk.file(path), Layout(separator), 2), TITLE_LINES)]
    if any(names_clip(cell) for cells in rows for cell in cells):
        return True
    return separator == "|" or any(disk.is_file(os.path.join(path.parent, "wavs", f"{row[0]}.wav")) for row in rows)


def detect(paths: Sequence[Path], disk: Disk) -> bool:
    path = paths[0]
    if disk.is_folder(path):
        return _holds_tables(path, disk)
    if name_of(path).endswith(_SUFFIXES):
        return True
    head = disk.head(path, 512)
    if b"\0" in head and not head.startswith((b"\x1f\x8b", b"\xff\xfe", b"\xfe\xff")) and path.suffix != ".txt":
        return False
    if head.startswith((b"\xff\xfb", b"ID3")):
        return False
    file = disk.file(path)
    if is_json(file):
        return True
    if len(paths) > 1:  # Else they are parallel text, in which any word may start a line.
        return (_has_clips(path, disk) and separator_of(file) != "|") or any(map(names_clip, _first_cells(path, disk)))
    return header_of(file) is not None or _has_clips(path, disk)


def _first_cells(path: Path, disk: Disk) -> list[str]:
    _, cells = next(cell_rows(disk.file(path), Layout("|")), ("", []))
    return cells


def _new_names(renames: Mapping[str, str | None], columns: Collection[str], path: Path) -> dict[str, str]:
    """By old name. A column whose name is given to another gets an underscore."""
    names = {}
    for new, old in renames.items():
        if old is None:
            continue
        spelt = old if old in columns else next((name for name in columns if plain_name(name) == plain_name(old)), None)
        if spelt is None:
            raise OptionError(f"{new}={old} names no column of {path}. {choices(old, columns)}")
        names[spelt] = new
    taken = {plain_name(name) for name in names.values()}
    return {name: f"{name}_" for name in columns if plain_name(name) in taken} | names


def _has_words_before_paths(path: Path, profile: Profile, context: Context) -> bool:
    (name, column), *others = profile.columns.items()
    if others or not column.names_clips or column.spaced < column.filled:
        return False
    return not find_files(path, profile.cells_of(name), (), context, search=False).are_found


def _named(table: Table, path: Path, context: Context) -> Table:
    """With the names that decide the roles."""
    if not table.has_names:
        profile = Profile(table)
        if not profile.count:
            return table
        if _has_words_before_paths(path, profile, context):
            table = split_at_spaces(table)
            profile = Profile(table)

        def are_ids(column: str) -> bool:
            return files_by_id(path, profile.cells_of(column), context) is not None

        names = names_by_content(profile, are_ids)
        read_as = [names[number] for number in profile.columns if names[number]]
        if len(read_as) > 2:
            context.report.notice(f"{path} has no header, and its columns are read as {', '.join(read_as)}.")
        table = renamed(table, names)
        if "raw_text" in read_as:
            table = as_spoken(table)
    if renames := context.take_renames():
        columns = dict.fromkeys(name for _, cells in table.rows() for name in cells)
        table = renamed(table, _new_names(renames, columns, path))
    return table


def _entries(path: Path, context: Context) -> Iterator[Entry]:
    named = filter(None, context.intake.renames.values())
    table = _named(open_table(context.disk.file(path), context.intake.columns, named), path, context)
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
