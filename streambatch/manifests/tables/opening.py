"""Opens a table of any kind as rows with named cells."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from streambatch.errors import OptionError, ShardError
from streambatch.formats.tables import (
    SEPARATORS,
    SPACES,
    Dialect,
    Rows,
    cell_rows,
    named_rows,
    plain_name,
    rows_under_header,
)
from streambatch.formats.textfiles import raw_lines
from streambatch.manifests.tables.headers import JUDGED_LINES, below_title, first_lines, header_of, separator_of
from streambatch.manifests.tables.nested import flat_json_rows
from streambatch.storage.files import File

YAML = (".yaml", ".yml")

_OPTIONS = re.compile(r"(start|stop):(\d+)")  # In SpeechBrain's `wav_opts`.


@dataclass(frozen=True)
class Table:
    file: File
    rows: Callable[[], Rows]
    separator: str | None = None  # None for JSON.
    has_names: bool = True  # If not, its columns are called by their numbers.


def is_json(file: File) -> bool:
    if file.name.lower().removesuffix(".gz").endswith((".json", ".jsonl")):
        return True
    first = next((line for line in raw_lines(file) if line.strip()), "")
    return re.match(r"""\s*(\{\s*($|["}])|\[\s*($|[{\]]))""", first) is not None


def _under_names(file: File, names: Sequence[str]) -> Table:
    """The user's names replace a header, if there is one."""
    header = header_of(file)
    dialect = header or below_title(file, separator_of(file, len(names)) or SEPARATORS[0])
    _, first = next(cell_rows(file, dialect, len(names)), ("", []))
    if header or list(map(plain_name, first)) == list(map(plain_name, names)):
        titles = max((number for number, title in enumerate(first, 1) if title), default=0)
        if titles != len(names):
            raise OptionError(f"{file.name} has the {titles} columns {first}, but {len(names)} are named. Name each.")
        return Table(file, partial(rows_under_header, file, dialect, names), dialect.separator)
    widths = Counter(len(cells) for _, cells in itertools.islice(cell_rows(file, dialect, len(names)), JUDGED_LINES))
    if widths and max(widths) < len(names):
        raise OptionError(f"{file.name} has rows such as {first}, but {len(names)} columns are named. Name each once.")
    return Table(file, lambda: named_rows(cell_rows(file, dialect, len(names)), names), dialect.separator)


def _numbered_rows(file: File, dialect: Dialect, width: int = 2) -> Rows:
    """With no header, only rows of one width show that no text holds the separator."""
    first: tuple[str, list[str]] | None = None
    for where, cells in cell_rows(file, dialect, width):
        if first is None and len(cells) > 1:
            first = where, cells
        if first and len(cells) not in (1, len(first[1])):
            raise ShardError(
                f"{where} has the {len(cells)} cells {cells!r:.200}, but {first[0]} has the {len(first[1])} cells "
                f"{first[1]!r:.200}. Quote cells that hold {dialect.separator!r}. Add a header, or name the columns "
                "with --columns or columns=."
            )
        yield where, {str(number): cell for number, cell in enumerate(cells)}


def split_at_spaces(table: Table) -> Table:
    """For lines such as `speaker path.wav`, which at first look like a path with a space in it."""
    return Table(table.file, partial(_numbered_rows, table.file, Dialect(SPACES), 0), SPACES, has_names=False)


def _with_options(rows: Callable[[], Rows]) -> Rows:
    for where, row in rows():
        if options := row.get("wav_opts"):
            row |= {f"wav_{name}": number for name, number in _OPTIONS.findall(options)}
        yield where, row


def open_table(file: File, names: Sequence[str], named: Iterable[str] = ()) -> Table:
    """The user has given all columns new `names`, or has `named` some by their own."""
    if file.name.lower().endswith(YAML):
        raise OptionError(f"{file.name} is YAML, which is not read. Write its rows as JSON lines or as a table.")
    if is_json(file):
        if names:
            raise OptionError(f"{file.name} is JSON, which has names. To change one, use --field NAME=COLUMN.")
        return Table(file, partial(flat_json_rows, file))
    if names:
        return _under_names(file, names)
    if header := header_of(file, named):
        return Table(file, partial(_with_options, partial(rows_under_header, file, header)), header.separator)
    dialect = below_title(file, separator_of(file) or SEPARATORS[0]) if any(first_lines(file)) else Dialect(SPACES)
    return Table(file, partial(_numbered_rows, file, dialect), dialect.separator, has_names=False)
