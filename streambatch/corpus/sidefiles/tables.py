"""Side tables: CSV, TSV and JSON. Their columns keep their names, and paths in them stay text."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from streambatch.corpus.sidefiles.request import PATH_SPELLINGS, Request
from streambatch.errors import OptionError, ShardError
from streambatch.fields.values import Value
from streambatch.formats.locations import file_name
from streambatch.formats.names import SIDE_FILE_KEYS
from streambatch.formats.tables import (
    SEPARATORS,
    TITLE_LINES,
    Dialect,
    Rows,
    cell_rows,
    cells_of,
    column_called,
    find_header,
    number_in,
    plain_name,
)
from streambatch.formats.textfiles import is_festival, lines, raw_lines
from streambatch.manifests.entry import Entry
from streambatch.manifests.tables.cells import names_clip
from streambatch.manifests.tables.documents import open_document
from streambatch.manifests.tables.headers import header_of, separator_of
from streambatch.manifests.tables.opening import is_document, open_table
from streambatch.manifests.tables.profile import Profile
from streambatch.manifests.tables.renaming import named_as_chosen, renamed
from streambatch.manifests.tables.separated import under_header, without_header
from streambatch.manifests.tables.table import Purpose, Table
from streambatch.manifests.tables.unnamed import names_by_content
from streambatch.storage.files import File

_TEXTS = ("text", "speaker")  # Never numbers.
_ROW_NUMBERS = "__index__"  # The first column if it has no title, as pandas writes it.


def _column_name(title: str) -> str:
    return "_".join(title.strip('"').lower().replace("-", " ").split())


def _column_names(titles: list[str]) -> list[str]:
    """Titles that would get one name, such as `Speaker` and `speaker`, stay as they are."""
    names = list(map(_column_name, titles))
    first, *others = (name if names.count(name) == 1 else title for name, title in zip(names, titles, strict=True))
    return [first or _ROW_NUMBERS, *others]


def _key_names(request: Request) -> list[str]:
    return [plain_name(request.key), *SIDE_FILE_KEYS] if request.key else list(SIDE_FILE_KEYS)


def _first_full_line(file: File) -> Dialect:
    """For a header with no known name. A title is narrower than the rows are."""
    separator = separator_of(file) or SEPARATORS[0]
    start = [cells_of(line, separator) for line in itertools.islice(raw_lines(file), 2 * TITLE_LINES)]
    widths = Counter(len(cells) for cells in reversed(start) if any(cells))
    width = max(widths, key=widths.__getitem__, default=0)
    full = (number for number, cells in enumerate(start) if len(cells) >= width and all(cells[1:2]) and any(cells))
    first = next(full, 0)
    lacks_one_title = first > 0 and 1 < len(start[first - 1]) == width - 1 and all(start[first - 1])  # As R writes it.
    return Dialect(separator, first - 1 if lacks_one_title else first)


def _purpose(request: Request) -> Purpose:
    def names_example(cell: Any) -> bool:
        return names_clip(cell) or (type(cell) is str and cell in request.main.numbers)

    return Purpose(request.report, names_example)


def _without_header(table: Table, request: Request) -> Table:
    _, row = next(table.rows())
    first = list(row.values())
    if any(map(names_clip, first)):
        return renamed(table, names_by_content(Profile(table), lambda _: False))
    are_keys = [str(cell) in request.main.numbers for cell in first]
    if request.name and len(first) == 2 and are_keys[0]:
        return open_table(table.file, ("key", request.name), _purpose(request))
    names = ["key" if is_key else f"name{number}" for number, is_key in enumerate(are_keys, 1)]
    raise OptionError(
        f"{table.file.name} has no header to say what {first!r:.200} are. Add one, or name the columns, as in "
        f"join=sb.Source(..., columns={names})."
    )


def _separated(file: File, request: Request) -> Table:
    keyed = find_header(file, _key_names(request))
    dialect = keyed or header_of(file) or _first_full_line(file)
    _, titles = next(cell_rows(file, dialect), ("", []))
    if not titles:
        return Table(file, lambda: iter(()), dialect.separator)
    purpose = _purpose(request)
    if not keyed and any(map(purpose.names_example, titles)):
        return without_header(file)
    return under_header(file, dialect, purpose, _column_names)


def _open(file: File, request: Request) -> Table:
    if request.intake.columns or is_festival(file):
        table = open_table(file, request.intake.columns, _purpose(request))
    elif ".json" in file_name(file.location).lower() or is_document(file):
        table = open_document(file, (), _purpose(request))
    else:
        table = _separated(file, request)
    if not table.has_names:
        table = _without_header(table, request)
    renames = request.intake.renames
    barred = {role: f"{role}_" for role, column in renames.items() if column is None}
    return renamed(named_as_chosen(table, renames), barred)


def _rows(tables: Sequence[Table]) -> Rows:
    return itertools.chain.from_iterable(table.rows() for table in tables)


def _holders(tables: Sequence[Table], request: Request) -> dict[str, dict[int, int]]:
    """For each column that holds any of the source's keys: the row of each example that it names."""
    numbers = request.main.numbers
    holders: dict[str, dict[int, int]] = {}
    for at, (_, row) in enumerate(_rows(tables)):
        for name, cell in row.items():
            if type(cell) not in (str, int):
                continue
            keys = [spell(cell) for spell in PATH_SPELLINGS] if names_clip(cell) else [str(cell)]
            if (example := next((numbers[key] for key in keys if key in numbers), None)) is not None:
                holders.setdefault(name, {}).setdefault(example, at)
    if len(holders) > 1:
        holders.pop(_ROW_NUMBERS, None)
    return holders


def _column_of_keys(tables: Sequence[Table], request: Request) -> str:
    """Where no name tells. Another column may hold a few keys by chance, or the same ones."""
    where, first = next(_rows(tables))
    holders = _holders(tables, request)
    if not holders:
        raise OptionError(
            f"{where}: none of the columns in {first!r:.200} holds keys of {request.main.shards.name}, such as "
            f"{request.main.keys[0]!r}. Add one, or name a column that both have with key=."
        )
    best = max(holders, key=lambda name: (len(holders[name]), names_clip(first.get(name))))
    for name, rows in holders.items():
        if 2 * len(rows) > len(holders[best]) and not rows.items() <= holders[best].items():
            raise OptionError(
                f"{where}: the key could be {best!r} or {name!r}, which are {first.get(best)!r} and "
                f"{first.get(name)!r} here. Choose with key={best!r} or key={name!r}."
            )
    return best


class _Keys:
    """Takes the key out of each row. Rows of JSON may call it by several names."""

    def __init__(self, tables: Sequence[Table], request: Request) -> None:
        self._request = request
        self._names = _key_names(request)
        self._column = functools.lru_cache(self._column_among)
        _, first = next(_rows(tables))
        column = self._column_among(tuple(first))
        request.has_key = request.key is not None and plain_name(column or "") == self._names[0]
        if column is None:
            column = _column_of_keys(tables, request)
            self._names = [plain_name(column)]
        # A path says more than its key does. It must not hide what the source has under that name.
        is_path = names_clip(first[column]) and plain_name(column) not in SIDE_FILE_KEYS
        self._is_kept = is_path and not request.main.shards.bind(column, Value(column))

    def _column_among(self, columns: tuple[str, ...]) -> str | None:
        called = (column_called(name, columns, "key", self._request.title) for name in self._names)
        return next(filter(None, called), None)

    def split(self, where: str, row: dict[str, Any]) -> Entry:
        column = self._column(tuple(row))
        key = None if column is None else row[column]
        if column is None or key is None or key == "":
            raise ShardError(f"{where}: the row {row!r:.200} has no key, unlike the others. Fill it in, or remove it.")
        row = {name: cell for name, cell in row.items() if name != column or self._is_kept}
        if row.pop(_ROW_NUMBERS, None):
            self._request.report.notice(f"In {self._request.title}, the first column has no title, and is left out.")
        return Entry(str(key), where, row)


def table_entries(request: Request) -> Iterator[Entry]:
    tables = [_open(file, request) for file in request.files if any(lines(file))]  # A rank may have had nothing to do.
    if not any(_rows(tables)):
        return
    keys = _Keys(tables, request)
    separator = next(filter(None, (table.separator for table in tables)), None)
    profile = Profile(Table(tables[0].file, functools.partial(_rows, tables), separator))
    values = [name for name in profile.columns if plain_name(name) not in (*_TEXTS, *SIDE_FILE_KEYS)]
    profile.tell_spoilers(values, request.report)
    numeric = [name for name in profile.numeric if plain_name(name) not in _TEXTS]
    for where, row in _rows(tables):
        entry = keys.split(where, row)
        entry.values.update((name, number_in(row[name])) for name in numeric if name in entry.values)
        yield entry
