"""Rows of JSON that list their examples: the segments of a recording, or the clips of a speaker."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any

from streambatch.errors import OptionError, ShardError
from streambatch.formats.names import SPEAKER_NAMES, TABLE_KEYS, TEXT_NAMES
from streambatch.formats.tables import Rows, plain_name
from streambatch.manifests.report import Report
from streambatch.manifests.tables.cells import holds_clips
from streambatch.manifests.tables.headers import JUDGED_LINES
from streambatch.manifests.tables.table import Table
from streambatch.manifests.tables.times import names_start

Renames = Mapping[str, str | None]
_Row = dict[str, Any]

_OF_ONE_EXAMPLE = (*TABLE_KEYS, *TEXT_NAMES, "duration")  # Those of a whole row are not those of its items.


def _items(rows: Sequence[_Row], name: str) -> list[_Row]:
    lists = (row[name] for row in rows if isinstance(row.get(name), list))
    return [item for items in lists for item in items if isinstance(item, dict)]


def _lists(rows: Sequence[_Row]) -> list[str]:
    """The columns that hold lists of objects."""
    return [name for name in dict.fromkeys(name for row in rows for name in row) if _items(rows, name)]


def _called(names: Sequence[str], rows: Iterable[_Row]) -> str | None:
    return next((name for row in rows for name in row if plain_name(name) in names), None)


def _start_in(rows: Iterable[_Row]) -> str | None:
    return next((name for row in rows for name in row if names_start(name)), None)


def _plainly_examples(rows: Sequence[_Row], lists: Sequence[str]) -> str | None:
    """GigaSpeech's and WenetSpeech's segments, or the clips of rows that have no clip and no text themselves."""
    if "segments" in lists and any("aid" in row for row in rows):
        return "segments"
    holders = {name for row in rows for name, value in row.items() if holds_clips(value)}
    if len(holders) != 1 or _called(TEXT_NAMES, rows):
        return None
    (name,) = holders
    items = _items(rows, name)
    are_utterances = _called(TEXT_NAMES, items) or _called(SPEAKER_NAMES, rows)
    return name if items and are_utterances and all(map(holds_clips, items)) else None


def _chosen(lists: Sequence[str], renames: Renames) -> str | None:
    """The list that the user has named a column of, as in `segments.text`."""
    columns = list(filter(None, renames.values()))
    return next((name for name in lists if any(column.startswith(f"{name}.") for column in columns)), None)


def _tell_choice(table: Table, rows: Sequence[_Row], name: str, report: Report) -> None:
    items = _items(rows, name)
    clip = next((inner for inner, value in items[0].items() if holds_clips(value)), None)
    start = _start_in(items)
    if clip or start:
        role = "audio" if clip else "start"
        column = f"{name}.{clip or start}"
        report.notice(
            f"In {table.file.name}, each row is one example, with all of its {name!r}. To make an example of each of "
            f"those, give --field {role}={column}, or columns={{{role!r}: {column!r}}}."
        )


def _merged(where: str, row: _Row, name: str, item: Any, columns: Set[str]) -> _Row:
    """No new name is one of the table's `columns`, so that it means the same in rows that lack some."""
    if not isinstance(item, dict):
        raise ShardError(f"{where}: its {name!r} has {item!r:.60}, which is no object. Correct it.")
    taken = {*map(plain_name, item), *_OF_ONE_EXAMPLE}
    outer: _Row = {}
    for own, value in row.items():
        if own == name:
            continue
        column = own
        if plain_name(own) in taken:
            column = f"parent_{own}"
            while any(column in names for names in (columns, row, item, outer)):
                column += "_"
        outer[column] = value
    return outer | item


def _refuse_two_starts(where: str, row: _Row, name: str, items: Sequence[_Row]) -> None:
    start = next((own for own, value in row.items() if value and own != name and names_start(own)), None)
    if start and _start_in(items):
        raise OptionError(
            f"{where}: the times in {name!r} could count from the row's {start}={row[start]}, or from the start of "
            f"the file. Write them as times in the file, and rename {start!r}."
        )


def _item_rows(rows: Callable[[], Rows], name: str, columns: Set[str], report: Report) -> Rows:
    empty = 0
    first = ""
    for where, row in rows():
        items = row.get(name) or []
        items = items if isinstance(items, list) else [items]
        merged = [_merged(where, row, name, item, columns) for item in items]
        _refuse_two_starts(where, row, name, items)
        yield from ((f"{where}, {name}[{number}]", own) for number, own in enumerate(merged))
        if not items:
            empty += 1
            first = first or where
    if empty:
        report.notice(f"{empty:,} row(s) have no {name!r} and so give no example, such as {first}.")


def with_inner_rows(table: Table, renames: Renames, report: Report) -> tuple[Table, Renames]:
    """The table with a row for each example, and the user's `renames` in the names that it then has."""
    rows = [row for _, row in itertools.islice(table.rows(), JUDGED_LINES)]
    lists = _lists(rows)
    name = _chosen(lists, renames) or _plainly_examples(rows, lists)
    if name is None:
        for own in lists:
            _tell_choice(table, rows, own, report)
        return table, renames
    report.fates[f"column {name!r}"] = "an example for each item, which has the other columns of its row too"
    inner = {new: old and old.removeprefix(f"{name}.") for new, old in renames.items()}
    columns = {column for row in (*rows, *_items(rows, name)) for column in row}
    return replace(table, rows=partial(_item_rows, table.rows, name, columns, report)), inner
