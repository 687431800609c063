"""Tables of separated cells, as people save them: their header, their rows, and which columns are numbers."""

import csv
import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from streambatch.errors import OptionError, ShardError
from streambatch.formats.kinds import suffix_kind
from streambatch.formats.names import TEXT_NAMES
from streambatch.formats.textfiles import raw_lines
from streambatch.storage import bounds
from streambatch.storage.files import File

SEPARATORS = "\t|;,"  # The least likely to occur in a text first.
SPACES = " "  # As a separator: any run of white space. The last column takes the rest of the line.
TITLE_LINES = 20

Rows = Iterator[tuple[str, dict[str, Any]]]  # Each with its file and line.
CellRows = Iterator[tuple[str, list[str]]]

_HIDDEN_RETURN = "\0"  # Stands for a carriage return inside a line, at which the csv module would stop.
_ESCAPED_QUOTE = '\\"'
_QUOTED_WORDS = re.compile(r'"[^"]*"( +"[^"]*")+')
_MINUS = "\N{MINUS SIGN}"
_MISSING = frozenset(["", "nan", "na", "n/a", "#n/a", "<na>", "null", "none"])
# `007`, `1e5` and more digits than 64 bits hold are names, not numbers.
_NUMBER = re.compile(r"-?(?:(?:0|[1-9]\d{0,17})(?:\.\d*)?|\.\d+)(?:e[-+]\d{1,3})?|-?inf", re.I | re.A)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[,.]\d{3}")


class Dialect(NamedTuple):
    separator: str
    skipped_lines: int = 0  # Those above the header, or with none above the first row.
    has_header: bool = False


def plain_name(title: str) -> str:
    """A column's name for matching, such as `start_s` for `Start (s)`."""
    return "_".join(re.findall(r"[^\W_]+|^_+|_+$", title.lower())) if not title.isidentifier() else title.lower()


def column_called(name: str, columns: Iterable[str], role: str, table: str) -> str | None:
    """The column of this plain name. Of several, such as `ID` and `id`, it is the one that is spelt just so."""
    alike = [column for column in columns if plain_name(column) == name]
    if name in alike:
        return name
    if len(alike) > 1:
        one, other, *_ = alike
        raise OptionError(
            f"In {table}, the {role} could be {one!r} or {other!r}. Choose with --field {role}=COLUMN, or in Python "
            f"with sb.Source(..., columns={{{role!r}: {one!r}}})."
        )
    return next(iter(alike), None)


def is_quoted_words(line: str) -> bool:
    """Whether it is like the header that R's write.table writes by default."""
    return _QUOTED_WORDS.fullmatch(line.strip()) is not None


def cells_of(line: str, separator: str) -> list[str]:
    """Of one line alone, for finding the dialect."""
    line = line.strip("\n").replace("\r", "")[: csv.field_size_limit()]
    if separator == SPACES and not line.startswith('"'):
        return line.split()
    is_quoted = separator in ",;" or line.count('"') % 2 == 0
    quote = '"' if is_quoted else None
    cells = next(csv.reader([line], delimiter=separator, quotechar=quote, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _filled(cells: Iterable[str]) -> int:
    return sum(map(bool, cells))


def find_header(file: File, known: Collection[str]) -> Dialect | None:
    """The line that names the most `known` columns, unless rows as full as it lie above it."""
    start = list(itertools.islice(raw_lines(file), TITLE_LINES))
    best = None
    best_score = (0, False)
    for number, line in enumerate(start):
        separators = SPACES if is_quoted_words(line) else SEPARATORS
        splits = {separator: cells_of(line, separator) for separator in separators}
        separator, cells = max(splits.items(), key=lambda split: len(split[1]))
        score = (sum(plain_name(cell) in known for cell in cells), len(cells) > 1)
        above = (_filled(cells_of(earlier, separator)) for earlier in start[:number])
        is_below_rows = any(count >= _filled(cells) for count in above) and (len(cells) > 1 or number > 2)
        if score[0] and score > best_score and not is_below_rows:
            best = Dialect(separator, number)
            best_score = score
    return best


def _is_wrapped(cell: str) -> bool:
    """Whether a cell is in quotes, with each quote inside it written twice."""
    if len(cell) < 2 or not cell.startswith('"') or not cell.endswith('"'):
        return False
    return '"' not in cell[1:-1].replace('""', "")


def _lines(file: File, dialect: Dialect) -> Iterator[str]:
    return itertools.islice(raw_lines(file), dialect.skipped_lines, None)


def _quoted_reader(lines: Iterable[str], separator: str, *, strict: bool = False) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), bounds.TEXT_BYTES))
    if separator == SPACES:
        lines = (line.rstrip(" \n") + "\n" for line in lines)
    hidden = (line.replace("\r", _HIDDEN_RETURN) for line in lines)
    return csv.reader(hidden, delimiter=separator, skipinitialspace=True, strict=strict)


def _are_even(lines: Iterator[str], separator: str) -> bool:
    """Whether all quotes pair up, and give rows of one width. A quoted header may lack a title for row names."""
    first = next(filter(str.strip, lines), "")
    rows = _quoted_reader(itertools.chain([first], lines), separator, strict=True)
    try:
        widths = (len(cells) for cells in rows if any(cells))
        top = next(widths, 0)
        below = set(widths)
    except csv.Error:
        return False
    return below <= {top} or (below == {top + 1} and first.startswith('"'))


def _doubled(line: str) -> str:
    return line.replace(_ESCAPED_QUOTE, '""')


def _quoted_lines(file: File, dialect: Dialect) -> Iterator[str]:
    """R and Spark put a backslash before a quote inside a cell. That counts only if nothing else makes rows even."""

    @functools.cache
    def escapes_quotes() -> bool:
        is_even = _are_even(_lines(file, dialect), dialect.separator)
        return not is_even and _are_even(map(_doubled, _lines(file, dialect)), dialect.separator)

    for line in _lines(file, dialect):
        yield _doubled(line) if _ESCAPED_QUOTE in line and escapes_quotes() else line


def _is_even_with_quotes(file: File, dialect: Dialect) -> bool:
    return _are_even(_quoted_lines(file, dialect), dialect.separator)


def _is_quoted(file: File, dialect: Dialect) -> bool:
    """Whether quotes wrap cells. In Common Voice's TSV and LJSpeech's pipes they are part of the text."""
    if dialect.separator in ",;":
        return True
    if dialect.separator == SPACES:
        first = next(filter(str.strip, _lines(file, dialect)), "")
        return is_quoted_words(first) or (dialect.has_header and _is_even_with_quotes(file, dialect))
    widths = set()
    only_wrap = True
    shows_wrapping = False
    for line in _quoted_lines(file, dialect):
        if line.strip():
            widths.add(line.count(dialect.separator))
        if '"' in line:
            quoting = [cell for cell in line.rstrip("\n").split(dialect.separator) if '"' in cell]
            only_wrap = only_wrap and all(map(_is_wrapped, quoting))
            # A text that is a quotation has neither of these signs.
            shows_wrapping = shows_wrapping or line.startswith('"') or any('""' in cell[1:-1] for cell in quoting)
    if only_wrap:
        return shows_wrapping
    return len(widths) > 1 and _is_even_with_quotes(file, dialect)  # A quoted cell holds a separator or a line end.


def _swallows_rows(cells: Sequence[str], separator: str) -> bool:
    """Whether a cell spans lines and holds as many separators as a whole row, and its quote ends no cell."""
    separators = len(cells) - 1
    return separators > 0 and any("\n" in cell and cell.count(separator) >= separators for cell in cells)


def _swallows_clips(cells: Sequence[str], separator: str) -> bool:
    """Whether a later line of a cell has a cell of its own that names audio. Then two stray quotes have paired up."""
    later = (line for cell in cells for line in cell.split("\n")[1:])
    return any("." in part and suffix_kind(part.strip()) == "audio" for line in later for part in line.split(separator))


def _quoted_rows(file: File, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    reader = _quoted_reader(_quoted_lines(file, dialect), dialect.separator)
    is_sound = None
    first_line = dialect.skipped_lines + 1
    try:
        for cells in reader:
            last_line = dialect.skipped_lines + reader.line_num
            if last_line > first_line and _swallows_rows(cells, dialect.separator):
                is_sound = _is_even_with_quotes(file, dialect) if is_sound is None else is_sound
                if not is_sound or _swallows_clips(cells, dialect.separator):
                    raise csv.Error("a quote is opened and swallows the next rows")
            yield first_line, [cell.replace(_HIDDEN_RETURN, "\r") for cell in cells]
            first_line = last_line + 1
    except csv.Error as error:
        raise ShardError(
            f"{file.name}:{first_line}: {error}. Close the quote, or write it twice inside a quoted cell."
        ) from None


def rest_width(titles: Sequence[str]) -> int:
    """The `width` for rows under a header. Only a text in the last column may hold spaces that separate nothing."""
    return len(titles) if plain_name(titles[-1]) in TEXT_NAMES else 0


def cell_rows(file: File, dialect: Dialect, width: int = 0) -> CellRows:
    """The rows that are not empty, with their cells stripped. Where spaces separate, there are up to `width`."""
    numbered = enumerate(_lines(file, dialect), dialect.skipped_lines + 1)
    rows: Iterable[tuple[int, list[str]]]
    if _is_quoted(file, dialect):
        rows = _quoted_rows(file, dialect)
    elif dialect.separator == SPACES:
        rows = ((number, line.split(maxsplit=width - 1)) for number, line in numbered)
    else:
        rows = ((number, line.split(dialect.separator)) for number, line in numbered)
    name = file.name
    for number, cells in rows:
        stripped = list(map(str.strip, cells))
        if any(stripped):
            yield f"{name}:{number}", stripped


def header_names(where: str, titles: Sequence[str]) -> list[str]:
    """A column with no title, such as the index that pandas writes, goes by its number."""
    last = max(number for number, title in enumerate(titles, 1) if title)
    names = [title or f"column{number}" for number, title in enumerate(titles[:last], 1)]
    for name in names:
        if names.count(name) > 1:
            raise ShardError(
                f"{where}: there are two columns called {name!r}. Rename one, or give --columns or columns=."
            )
    return names


def named_rows(rows: CellRows, names: Sequence[str], width: int, on_short: Callable[[], None]) -> Rows:
    """Rows with one cell for each name. `width` is that of the header, which may end in empty cells."""
    count = len(names)
    width = max(width, count)
    padded = None  # The first row with empty cells too many.
    may_end_empty = False  # Then a separator inside a cell shows only as an empty cell too many.
    for where, cells in rows:
        if len(cells) > width:
            padded = padded or (where, len(cells))
        elif len(cells) < count or not cells[count - 1]:
            may_end_empty = True
        if len(cells) > count and any(cells[count:]):
            raise _too_many(where, len(cells), count)
        if padded and may_end_empty:
            raise _too_many(*padded, count)
        if len(cells) < count:
            on_short()
            cells += [""] * (count - len(cells))
        yield where, dict(zip(names, cells, strict=False))


def _too_many(where: str, cells: int, columns: int) -> ShardError:
    remedy = "Quote cells that hold the separator."
    if cells == columns + 1:
        remedy += f" If every row has one more, as with R's row names, name all {cells} with --columns or columns=."
    return ShardError(f"{where}: the row has {cells} cells, but the table {columns} columns. {remedy}")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


class Numbers:
    """Learns from all rows which columns are numbers, and then makes them so. `NaN`, `NA` and the like are missing."""

    def __init__(self, separator: str | None = None) -> None:
        """Without a `separator` the rows are JSON, where text that looks like a number is text."""
        self._separator = separator
        self.others: dict[str, Any] = {}  # The columns that are no numbers, each with the cell that showed it.
        self._numeric: set[str] = set()
        self._with_commas: set[str] = set()  # As spreadsheets that separate by semicolons write fractions.
        self._surely_fractions: set[str] = set()
        self._with_points: dict[str, str] = {}  # A cell such as `1.200`, which beside `0,5` may be a thousand.

    def _is_number(self, name: str, cell: str) -> bool:
        cell = cell.replace(_MINUS, "-")
        if self._separator == ";" and "," in cell and "." not in cell:
            self._with_commas.add(name)
            if not _THOUSANDS.fullmatch(cell):
                self._surely_fractions.add(name)
            cell = cell.replace(",", ".")
        elif self._separator == ";" and _THOUSANDS.fullmatch(cell):
            self._with_points.setdefault(name, cell)
        return self._separator is not None and is_number(cell)

    def learn(self, row: Mapping[str, Any]) -> None:
        for name in row.keys() - self.others.keys():
            value = row[name]
            if type(value) in (int, float) or (type(value) is str and self._is_number(name, value)):
                self._numeric.add(name)
            elif value is not None and (type(value) is not str or not is_missing(value)):
                self.others[name] = value

    def columns(self) -> set[str]:
        doubtful = self._with_commas - (self._surely_fractions - self._with_points.keys())
        return self._numeric - self.others.keys() - doubtful

    def spoiler_of(self, name: str) -> Any:
        """The cell that showed that a column is none of numbers."""
        return self.others.get(name, self._with_points.get(name) if name in self._with_commas else None)


def number_in(value: Any) -> int | float | None:
    """A cell of a column of numbers."""
    if type(value) is not str:
        return None if type(value) is float and math.isnan(value) else value
    if is_missing(value):
        return None
    value = value.replace(_MINUS, "-")
    return int(value) if value.lstrip("-").isdecimal() else float(value.replace(",", "."))
