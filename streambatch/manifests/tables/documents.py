"""Opens JSON and YAML as a table, whether it has objects, lists of cells, or whole columns."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from streambatch.errors import OptionError, ShardError
from streambatch.formats.locations import file_name
from streambatch.formats.names import KNOWN_NAMES
from streambatch.formats.records import (
    Records,
    as_objects,
    listed_records,
    numbered,
    records_in,
    sole_object,
    wrapped_rows,
)
from streambatch.formats.splits import split_words
from streambatch.formats.tables import Rows, header_names, plain_name
from streambatch.manifests.tables.cells import names_clip, names_clips
from streambatch.manifests.tables.headers import JUDGED_LINES
from streambatch.manifests.tables.table import Purpose, Table
from streambatch.storage.files import File


def _has_known(names: Any) -> bool:
    return any(type(name) is str and plain_name(name) in KNOWN_NAMES for name in names)


def _are_row_numbers(labels: Any) -> bool:
    return all(str(label).isdecimal() for label in labels)


def _holds_columns(data: dict[str, Any], purpose: Purpose) -> bool:
    """Whether it is {column: {row: cell}}, as pandas writes by default, and not {row: {column: cell}}."""
    first = next(iter(data.values()))
    if not all(isinstance(inner, dict) and inner.keys() == first.keys() for inner in data.values()):
        return False
    if not first or _has_known(first) or any(map(purpose.names_example, data)):
        return False
    if _are_row_numbers(data) != _are_row_numbers(first):
        return _are_row_numbers(first)
    if _has_known(data) or all(map(purpose.names_example, first)):
        return True
    # Paths fill a few columns, but every row has some.
    return {any(map(purpose.names_example, inner.values())) for inner in data.values()} == {True, False}


def _labelled(labels: Sequence[Any], rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With pandas' index as the id, as if it were an object's keys. Row numbers say nothing."""
    if [str(label) for label in labels] == [str(number) for number in range(len(rows))]:
        return rows
    return [{"id": label, **row} for label, row in zip(labels, rows, strict=True)]


def _rows_of_columns(data: dict[str, Any], purpose: Purpose) -> list[dict[str, Any]] | None:
    first = next(iter(data.values()), None)
    if not isinstance(first, dict) or not _holds_columns(data, purpose):
        return None
    rows = [{name: cells[label] for name, cells in data.items()} for label in first]
    return _labelled(list(first), rows)


def _grouped_rows(file: File, groups: dict[str, list[Any]], purpose: Purpose) -> list[dict[str, Any]]:
    """Those of {"train": [...], "test": [...]}, or of a list for each speaker."""
    if len(groups) == 1:
        return next(iter(groups.values()))
    column = "split" if all(map(split_words, groups)) else "group"
    while any(column in row for rows in groups.values() for row in rows):
        column += "_"
    purpose.report.notice(
        f"{file.name} has the lists {list(groups)!r:.100}, which are all read. The column {column!r} says which one "
        "a row is from, for `where`."
    )
    return [{**row, column: name} for name, rows in groups.items() for row in rows]


def _rows_of_lists(file: File, data: dict[str, Any], purpose: Purpose) -> list[dict[str, Any]] | None:
    """For an object of nothing but lists. In a file of JSON lines, it is one row."""
    if not data or ".jsonl" in file_name(file.location) or not all(isinstance(own, list) for own in data.values()):
        return None
    if all(isinstance(item, dict) for items in data.values() for item in items):
        return wrapped_rows(data) or _grouped_rows(file, data, purpose)
    lengths = {name: len(cells) for name, cells in data.items()}
    if _has_known(data) and len(set(lengths.values())) == 1:
        return [dict(zip(data, cells, strict=True)) for cells in zip(*data.values(), strict=True)]
    if any(map(names_clips, data.values())):
        raise ShardError(
            f"{file.name} has only lists, of the lengths {lengths!r:.200}. They could be columns or groups of clips. "
            "For columns, make them equally long and call the one with the clips 'audio'. Else write an object for "
            "each example."
        )
    return None


def _listed_rows(records: Callable[[], Records], names: Sequence[str], skipped: int = 0) -> Rows:
    for where, cells in itertools.islice(records(), skipped, None):
        if not isinstance(cells, list) or len(cells) != len(names):
            raise ShardError(
                f"{where}: it is {cells!r:.80}, but the table has {len(names)} columns. Give every row a list of so "
                "many cells, with null for an empty one."
            )
        yield where, dict(zip(names, cells, strict=True))


def _is_header(first: list[Any], below: Sequence[Any], purpose: Purpose) -> bool:
    if not all(type(title) is str for title in first) or not any(first) or any(map(purpose.names_example, first)):
        return False
    names_examples = any(isinstance(cells, list) and any(map(purpose.names_example, cells)) for cells in below)
    return all(first[1:]) and (names_examples or _has_known(first))


def _checked(names: Sequence[str], first: Sequence[Any], where: str) -> Sequence[str]:
    if names and len(names) != len(first):
        raise OptionError(f"{where} has the {len(first)} cells {first!r:.200}, but {len(names)} are named. Name each.")
    return names


def _of_lists(file: File, records: Callable[[], Records], names: Sequence[str], purpose: Purpose) -> Table:
    (where, first), *below = itertools.islice(records(), JUDGED_LINES)
    names = _checked(names, first, where)
    if first == list(names) or _is_header(first, [cells for _, cells in below], purpose):
        return Table(file, partial(_listed_rows, records, names or header_names(where, first), 1))
    numbers = list(map(str, range(len(first))))
    return Table(file, partial(_listed_rows, records, names or numbers), has_names=bool(names))


def _split_rows(file: File, data: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Those of pandas' orient="split"."""
    titles = data.get("columns")
    if not isinstance(titles, list) or not any(titles) or not isinstance(data.get("data"), list):
        return None
    if not all(isinstance(cells, list) for cells in data["data"]):
        return None
    names = header_names(file.name, list(map(str, titles)))
    rows = [row for _, row in _listed_rows(partial(numbered, file.name, data["data"]), names)]
    labels = data.get("index")
    return _labelled(labels, rows) if isinstance(labels, list) and len(labels) == len(rows) else rows


def _pairs(data: dict[str, Any], purpose: Purpose) -> list[list[Any]] | None:
    """{path: text}, or {key: value}, is a table of two columns with no header."""
    if any(isinstance(value, dict) for value in data.values()) or _has_known(data):
        return None
    return [[key, value] for key, value in data.items()] if any(map(purpose.names_example, data)) else None


def _records_of_object(file: File, where: str, data: dict[str, Any], purpose: Purpose) -> Callable[[], Records]:
    rows: list[Any] | None = (
        _split_rows(file, data)
        or _rows_of_columns(data, purpose)
        or _pairs(data, purpose)
        or _rows_of_lists(file, data, purpose)
    )
    return partial(records_in, file.name, where, data) if rows is None else partial(numbered, file.name, rows)


def _one_cell_each(records: Callable[[], Records]) -> Records:
    return ((where, [cell]) for where, cell in records())


def open_document(file: File, names: Sequence[str], purpose: Purpose) -> Table:
    """The user may have given `names` to the cells of lists."""
    sole = sole_object(file)
    records = _records_of_object(file, *sole, purpose) if sole else partial(listed_records, file)
    _, first = next(records(), ("", None))
    if names_clip(first):
        return _of_lists(file, partial(_one_cell_each, records), names, purpose)
    if isinstance(first, list) and first:
        return _of_lists(file, records, names, purpose)
    if names:
        raise OptionError(f"{file.name} has names of its own. To change one, use --field NAME=COLUMN.")
    return Table(file, lambda: as_objects(records()))
