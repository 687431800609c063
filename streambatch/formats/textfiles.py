"""Lines, JSON lines and tables, as people save them. Each row comes with its file and line, for messages."""

import csv
import gzip
import io
import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from streambatch.errors import ExampleError, ShardError
from streambatch.formats.shard import parse_json
from streambatch.storage import bounds
from streambatch.storage.files import File
from streambatch.storage.inflate import DAMAGE

_SEPARATORS = ",\t;|"
_TITLE_LINES = 20


def raw_lines(file: File) -> Iterator[str]:
    """Every line, with any line end turned into a newline."""
    raw: Any = file.blob().open(1 << 20)
    try:
        with io.TextIOWrapper(gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw, "utf-8-sig") as text:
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
    return ((f"{name}:{number}", text) for number, line in enumerate(raw_lines(file), 1) if (text := line.strip()))


def keyed_lines(file: File) -> Iterator[tuple[str, str, str]]:
    """Kaldi's form: a key, white space, and the rest of the line."""
    for where, line in lines(file):
        key, *rest = line.split(maxsplit=1)
        yield where, key, "".join(rest)


def aligned_lines(files: Sequence[File], count: int | None = None, listing: str = "") -> Iterator[tuple[str, ...]]:
    """The lines that belong together by number. Blank ones count, except at the end of a file."""
    sizes = [bytes(bool(line.strip()) for line in raw_lines(file)) for file in files]
    used = [held.rfind(1) + 1 for held in sizes]
    count, listing = (max(used), files[used.index(max(used))].name) if count is None else (count, listing)
    for file, held, last in zip(files, sizes, used, strict=True):
        if not last <= count <= len(held):
            raise ShardError(
                f"{file.name} has {last} lines, but {listing} has {count} examples. They must match line by line."
            )
    columns = [map(str.strip, itertools.islice(raw_lines(file), count)) for file in files]
    return zip(*columns, strict=True) if files else itertools.repeat((), count)


def json_rows(file: File) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON-lines file, of one JSON array, or of one object that maps keys to objects."""
    found = lines(file)
    where, first = next(found, ("", ""))
    try:
        whole = first.startswith("[") or (first.startswith("{") and not first.endswith("}"))
        if whole and not (
            first.startswith("{")
            and len(first) > 1
            and next(itertools.islice(lines(file), 1, None), ("", ""))[1].startswith("{")
        ):
            where, data = file.name, parse_json("".join(raw_lines(file)))
            rows = (
                [(f"{where}: entry {at + 1}", row) for at, row in enumerate(data)]
                if isinstance(data, list)
                else _by_key(where, data)
            )
            found = iter(())
        else:
            rows = [(where, parse_json(first))] if first else []
            if (
                rows
                and isinstance(data := rows[0][1], dict)
                and data
                and all(isinstance(row, dict) for row in data.values())
            ):
                rows = _by_key(file.name, data)
        for where, row in itertools.chain(rows, found):
            value = parse_json(row) if isinstance(row, str) and ": entry " not in where else row
            if not isinstance(value, dict):
                raise ExampleError(f"it is {value!r:.40}, not a JSON object. Write one object for each example.")
            yield where, value
    except ExampleError as error:
        raise ShardError(f"{where}: {error}") from None


def _by_key(name: str, data: dict[str, Any]) -> list[tuple[str, Any]]:
    return [
        (f"{name}: entry {key!r}", {"id": key, **row} if isinstance(row, dict) else row) for key, row in data.items()
    ]


def column_name(cell: str) -> str:
    return "_".join(cell.strip().strip('"').lower().replace("-", " ").split())


def find_header(file: File, known: Collection[str]) -> tuple[int, str] | None:
    """The line of the header, which is the first that names a `known` column, and its separator."""
    for number, line in enumerate(itertools.islice(raw_lines(file), _TITLE_LINES)):
        splits = [(next(csv.reader([line], delimiter=mark, skipinitialspace=True), []), mark) for mark in _SEPARATORS]
        cells, mark = max(splits, key=lambda split: len(split[0]))
        if any(column_name(cell) in known for cell in cells):
            return number, mark
    return None


def _is_quoted(file: File, mark: str) -> bool:
    """Whether quotes wrap cells. In Common Voice's TSV and LJSpeech's pipes they are part of the text."""
    if mark in ",;":
        return True
    doubled = False
    for line in raw_lines(file):
        for cell in line.rstrip("\n").split(mark) if '"' in line else ():
            wrapped = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")
            if '"' in cell and not wrapped:
                return False
            doubled |= wrapped and ('""' in cell[1:-1] or line.startswith('"'))
    return doubled


def cell_rows(file: File, mark: str, skip: int = 0) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not empty, with their cells stripped."""
    quoting: Any = csv.QUOTE_MINIMAL if _is_quoted(file, mark) else csv.QUOTE_NONE
    reader = csv.reader(
        itertools.islice(raw_lines(file), skip, None),
        delimiter=mark,
        quoting=quoting,
        skipinitialspace=True,
        strict=False,
    )
    name, line = file.name, skip + 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                if reader.line_num + skip > line and any(
                    "\n" in cell and cell.count(mark) >= len(cells) - 1 > 0 for cell in cells
                ):
                    raise csv.Error("a quote is opened and swallows the next rows")
                yield f"{name}:{line}", stripped
            line = reader.line_num + skip + 1
    except csv.Error as error:
        raise ShardError(f"{name}:{line}: {error}. Close the quote, or write it twice inside a quoted cell.") from None


def number(cell: str) -> int | float | None:
    """A cell as a number, if writing that number gives the cell again. So `007` and `1e5` stay text."""
    try:
        value = json.loads(cell) if cell[:1] in "-0123456789" and len(cell) < 19 else None
    except ValueError:
        return None
    return value if isinstance(value, int) or (isinstance(value, float) and "e" not in cell.lower()) else None


def table_rows(file: File, known: Collection[str], texts: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows of a table whose header names a `known` column. A column of numbers becomes numbers, except `texts`."""
    if (header := find_header(file, known)) is None:
        raise ShardError(f"{file.name} has no header with one of the columns {', '.join(known)}. Add or rename one.")
    skip, mark = header

    def rows() -> Iterator[tuple[str, dict[str, str]]]:
        found = cell_rows(file, mark, skip)
        where, titles = next(found)
        names = list(map(column_name, titles))
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise ShardError(f"{where}: there are two columns called {twice[0]!r}. Rename one.")
        for where, cells in found:
            if any(cells[len(names) :]):
                raise ShardError(
                    f"{where}: the row has {len(cells)} cells but the header {len(names)}. "
                    f"Quote cells that hold {mark!r}."
                )
            if cells != titles:  # Tables joined with cat repeat their header.
                yield (
                    where,
                    {
                        name: cell
                        for name, cell in itertools.zip_longest(names, cells[: len(names)], fillvalue="")
                        if name
                    },
                )

    numeric: set[str] | None = None
    for _, row in rows():
        numeric = {
            name
            for name in (row.keys() - set(texts) if numeric is None else numeric)
            if not row[name] or number(row[name]) is not None
        }
        if not numeric:
            break
    for where, row in rows():
        yield where, {**row, **{name: number(row[name]) if row[name] else None for name in numeric or ()}}
