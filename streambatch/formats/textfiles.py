"""Lines, JSON lines and tables, as people save them. Each row comes with its file and line, for messages."""

import csv
import gzip
import io
import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from streambatch.errors import ExampleError, ShardError
from streambatch.formats.small import parse_json
from streambatch.storage import bounds
from streambatch.storage.files import File
from streambatch.storage.inflate import DAMAGE

_SEPARATORS = ",\t;|"
_TITLE_LINES = 20
_BUFFER_BYTES = 1 << 20
_GZIP = b"\x1f\x8b"
_LONGEST_NUMBER = 18  # Digits that always fit 64 bits.


class Header(NamedTuple):
    skipped_lines: int
    separator: str


def raw_lines(file: File) -> Iterator[str]:
    """Every line, with any line end turned into a newline."""
    raw: Any = file.blob().open(_BUFFER_BYTES)
    try:
        if raw.peek(len(_GZIP)).startswith(_GZIP):
            raw = gzip.open(raw)  # noqa: SIM115 (it is closed with its wrapper)
        with io.TextIOWrapper(raw, "utf-8-sig") as text:
            while line := text.readline(bounds.TEXT_BYTES):
                if len(line) == bounds.TEXT_BYTES or "\0" in line:
                    raise UnicodeError("it has a NUL byte or an endless line")
                yield line
    except UnicodeError as error:
        raise ShardError(f"{file.name} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except DAMAGE as error:
        raise ShardError(f"{file.name} is cut or damaged: {error}. Copy it again.") from error


def lines(file: File) -> Iterator[tuple[str, str]]:
    """The lines that are not blank, stripped."""
    name = file.name
    for number, line in enumerate(raw_lines(file), 1):
        if text := line.strip():
            yield f"{name}:{number}", text


def keyed_lines(file: File) -> Iterator[tuple[str, str, str]]:
    """Kaldi's form: a key, white space, and the rest of the line."""
    for where, line in lines(file):
        key, *rest = line.split(maxsplit=1)
        yield where, key, "".join(rest)


class _LineCount(NamedTuple):
    name: str
    filled: int  # Up to the last line that is not blank.
    total: int


def _count_lines(file: File) -> _LineCount:
    filled = 0
    total = 0
    for line in raw_lines(file):
        total += 1
        if line.strip():
            filled = total
    return _LineCount(file.name, filled, total)


def aligned_lines(files: Sequence[File], count: int | None = None, listing: str = "") -> Iterator[tuple[str, ...]]:
    """The lines that belong together by number. Blank ones count, except at the end of a file.

    Each file must have `count` lines, as the file `listing` has examples, or by default as many as the longest has.
    """
    counts = [_count_lines(file) for file in files]
    if count is None:
        longest = max(counts, key=lambda own: own.filled)
        count = longest.filled
        listing = longest.name
    for own in counts:
        if not own.filled <= count <= own.total:
            raise ShardError(
                f"{own.name} has {own.filled} lines, but {listing} has {count} examples. They must match line by line."
            )
    if not files:
        return itertools.repeat((), count)
    columns = [map(str.strip, itertools.islice(raw_lines(file), count)) for file in files]
    return zip(*columns, strict=True)


def _parsed(where: str, text: str) -> Any:
    try:
        return parse_json(text)
    except ExampleError as error:
        raise ShardError(f"{where}: {error}") from None


def _is_one_document(file: File) -> bool:
    """Whether a JSON file is a list, or an object over several lines. A first line that is merely cut is not."""
    start = (line for _, line in lines(file))
    first = next(start, "")
    if first.startswith("["):
        return True
    if not first.startswith("{") or first.endswith("}"):
        return False
    return first == "{" or not next(start, "").startswith("{")


def _document_rows(name: str, data: list[Any] | dict[str, Any]) -> Iterator[tuple[str, Any]]:
    if isinstance(data, list):
        for number, row in enumerate(data, 1):
            yield f"{name}: entry {number}", row
        return
    for key, row in data.items():
        if isinstance(row, dict):
            row = {"id": key, **row}
        yield f"{name}: entry {key!r}", row


def _holds_only_objects(data: Any) -> bool:
    return isinstance(data, dict) and bool(data) and all(isinstance(row, dict) for row in data.values())


def _json_values(file: File) -> Iterator[tuple[str, Any]]:
    if _is_one_document(file):
        yield from _document_rows(file.name, _parsed(file.name, "".join(raw_lines(file))))
        return
    for number, (where, line) in enumerate(lines(file)):
        data = _parsed(where, line)
        if number == 0 and _holds_only_objects(data):  # A whole document on one line.
            yield from _document_rows(file.name, data)
        else:
            yield where, data


def json_rows(file: File) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON-lines file, of one JSON array, or of one object that maps keys to objects."""
    for where, value in _json_values(file):
        if not isinstance(value, dict):
            raise ShardError(f"{where}: it is {value!r:.40}, not a JSON object. Write one object for each example.")
        yield where, value


def column_name(cell: str) -> str:
    words = cell.strip().strip('"').lower().replace("-", " ").split()
    return "_".join(words)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def find_header(file: File, known: Collection[str]) -> Header | None:
    """The first line that names a `known` column. Its separator is the one that gives the most cells."""
    for number, line in enumerate(itertools.islice(raw_lines(file), _TITLE_LINES)):
        splits = {separator: _cells(line, separator) for separator in _SEPARATORS}
        separator, cells = max(splits.items(), key=lambda split: len(split[1]))
        if any(column_name(cell) in known for cell in cells):
            return Header(number, separator)
    return None


def _is_wrapped(cell: str) -> bool:
    """Whether a cell is in quotes, with each quote inside it written twice."""
    if len(cell) < 2 or not cell.startswith('"') or not cell.endswith('"'):
        return False
    return '"' not in cell[1:-1].replace('""', "")


def _is_quoted(file: File, separator: str) -> bool:
    """Whether quotes wrap cells. In Common Voice's TSV and LJSpeech's pipes they are part of the text."""
    if separator in ",;":
        return True
    quoted = False
    for line in raw_lines(file):
        if '"' not in line:
            continue
        for cell in line.rstrip("\n").split(separator):
            if '"' not in cell:
                continue
            if not _is_wrapped(cell):
                return False
            if '""' in cell[1:-1] or line.startswith('"'):  # A text that is a quotation has neither.
                quoted = True
    return quoted


def _swallows_rows(cells: Sequence[str], separator: str) -> bool:
    """Whether a cell spans lines and holds as many separators as a whole row."""
    separators = len(cells) - 1
    return separators > 0 and any("\n" in cell and cell.count(separator) >= separators for cell in cells)


def cell_rows(file: File, separator: str, skip: int = 0) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not empty, with their cells stripped."""
    reader = csv.reader(
        itertools.islice(raw_lines(file), skip, None),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if _is_quoted(file, separator) else csv.QUOTE_NONE,
        skipinitialspace=True,
    )
    name = file.name
    first_line = skip + 1
    try:
        for cells in reader:
            last_line = skip + reader.line_num
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                if last_line > first_line and _swallows_rows(cells, separator):
                    raise csv.Error("a quote is opened and swallows the next rows")
                yield f"{name}:{first_line}", stripped
            first_line = last_line + 1
    except csv.Error as error:
        raise ShardError(
            f"{name}:{first_line}: {error}. Close the quote, or write it twice inside a quoted cell."
        ) from None


def _number(cell: str) -> int | float | None:
    """A cell as a number, if writing that number gives the cell again. So `007` and `1e5` stay text."""
    if not cell or cell[0] not in "-0123456789" or len(cell) > _LONGEST_NUMBER or "e" in cell.lower():
        return None
    try:
        value: int | float = json.loads(cell)
    except ValueError:
        return None
    return value


def _text_rows(file: File, header: Header) -> Iterator[tuple[str, dict[str, str]]]:
    rows = cell_rows(file, header.separator, header.skipped_lines)
    where, titles = next(rows)
    names = list(map(column_name, titles))
    for name in names:
        if name and names.count(name) > 1:
            raise ShardError(f"{where}: there are two columns called {name!r}. Rename one.")
    for where, cells in rows:
        if any(cells[len(names) :]):
            raise ShardError(
                f"{where}: the row has {len(cells)} cells but the header {len(names)}. "
                f"Quote cells that hold {header.separator!r}."
            )
        if cells == titles:  # Tables joined with cat repeat their header.
            continue
        named = itertools.zip_longest(names, cells, fillvalue="")
        yield where, {name: cell for name, cell in named if name}


def _numeric_columns(file: File, header: Header, texts: Collection[str]) -> set[str]:
    numeric: set[str] | None = None
    for _, row in _text_rows(file, header):
        if numeric is None:
            numeric = row.keys() - set(texts)
        numeric = {name for name in numeric if not row[name] or _number(row[name]) is not None}
        if not numeric:
            break
    return numeric or set()


def table_rows(file: File, known: Collection[str], texts: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows of a table whose header names a `known` column. A column of numbers becomes numbers, except `texts`."""
    header = find_header(file, known)
    if header is None:
        raise ShardError(f"{file.name} has no header with one of the columns {', '.join(known)}. Add or rename one.")
    numeric = _numeric_columns(file, header, texts)
    for where, row in _text_rows(file, header):
        numbers = {name: _number(row[name]) for name in numeric}
        yield where, {**row, **numbers}
