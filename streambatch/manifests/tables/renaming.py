"""Gives a table's columns the names that the user chose, or that their contents show."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from streambatch.errors import OptionError, choices
from streambatch.formats.tables import Rows, column_called, plain_name
from streambatch.manifests.context import Context
from streambatch.manifests.tables.clips import files_of, paths_in
from streambatch.manifests.tables.files import files_by_id
from streambatch.manifests.tables.profile import Profile
from streambatch.manifests.tables.separated import split_at_spaces
from streambatch.manifests.tables.table import Table
from streambatch.manifests.tables.unnamed import names_by_content


def _renamed_rows(rows: Callable[[], Rows], names: Mapping[str, str]) -> Rows:
    for where, row in rows():
        yield where, {new: value for name, value in row.items() if (new := names.get(name, name))}


def renamed(table: Table, names: Mapping[str, str]) -> Table:
    """`names` has the new name of some columns, or "" for one that holds nothing."""
    return Table(table.file, partial(_renamed_rows, table.rows, names), table.separator) if names else table


def named_as_chosen(table: Table, renames: Mapping[str, str | None]) -> Table:
    """`renames` has a column for each new name. One whose name is given to another gets an underscore."""
    chosen = {new: old for new, old in renames.items() if old is not None}
    if not chosen:
        return table
    columns = dict.fromkeys(name for _, cells in table.rows() for name in cells)
    taken = set(map(plain_name, chosen))
    names = {name: f"{name}_" for name in columns if plain_name(name) in taken}
    for new, old in chosen.items():
        spelt = old if old in columns else column_called(plain_name(old), columns, new, table.file.name)
        if spelt is None:
            raise OptionError(f"{new}={old} names no column of {table.file.name}. {choices(old, columns)}")
        names[spelt] = new
    return renamed(table, names)


def _spoken_rows(rows: Callable[[], Rows]) -> Rows:
    """In LJSpeech's form, an empty second text means the first."""
    for where, row in rows():
        yield where, row | {"text": row.get("text") or row.get("raw_text")}


def _has_words_before_paths(profile: Profile, context: Context) -> bool:
    (name, column), *others = profile.columns.items()
    if others or not column.names_clips or column.spaced < column.filled:
        return False
    return not files_of([name], profile, context).are_found


def named_by_content(table: Table, path: Path, context: Context) -> Table:
    """For a table with no header."""
    profile = Profile(table)
    if not profile.count:
        return table
    if table.separator and _has_words_before_paths(profile, context):
        table = split_at_spaces(table)
        profile = Profile(table)

    def are_ids(column: str) -> bool:
        return files_by_id(path, paths_in(profile.cells_of(column)), context) is not None

    names = names_by_content(profile, are_ids)
    read_as = [names[number] for number in profile.columns if names[number]]
    if len(read_as) > 2:
        context.report.notice(f"{path} has no header, and its columns are read as {', '.join(read_as)}.")
    table = renamed(table, names)
    if "raw_text" in read_as:
        return Table(table.file, partial(_spoken_rows, table.rows), table.separator)
    return table
