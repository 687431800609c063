"""Opens tables of separated cells: under their header, under the user's names, or with numbered columns."""

import functools
import itertools
from collections.abc import Callable, Sequence
from functools import partial

from streambatch.errors import OptionError, ShardError
from streambatch.formats.tables import (
    SEPARATORS,
    SPACES,
    CellRows,
    Dialect,
    Rows,
    cell_rows,
    header_names,
    named_rows,
    plain_name,
    rest_width,
)
from streambatch.manifests.tables.headers import JUDGED_LINES, below_title, first_lines, header_of, separator_of
from streambatch.manifests.tables.rownames import has_row_names
from streambatch.manifests.tables.short import check_short_rows
from streambatch.manifests.tables.table import Purpose, Table
from streambatch.storage.files import File


def _below_header(file: File, dialect: Dialect, width: int) -> CellRows:
    """Without the header, which `cat` may have repeated."""
    rows = cell_rows(file, dialect, width)
    _, titles = next(rows)
    return (row for row in rows if row[1] != titles)


def _named(
    file: File, dialect: Dialect, rows: Callable[[], CellRows], names: Sequence[str], purpose: Purpose, width: int = 0
) -> Table:
    on_short = functools.cache(partial(check_short_rows, rows, names, purpose.report))
    return Table(file, lambda: named_rows(rows(), names, width, on_short), dialect.separator)


def _titles(file: File, header: Dialect, purpose: Purpose) -> tuple[str, list[str]]:
    """With an empty one for row names."""
    where, titles = next(cell_rows(file, header))
    return where, ["", *titles] if has_row_names(file, header, titles, purpose) else titles


def under_header(
    file: File, header: Dialect, purpose: Purpose, spelt: Callable[[list[str]], list[str]] = list
) -> Table:
    """`spelt` makes names of the titles."""
    header = header._replace(has_header=True)
    where, titles = _titles(file, header, purpose)
    names = header_names(where, spelt(titles))
    return _named(file, header, partial(_below_header, file, header, rest_width(titles)), names, purpose, len(titles))


def _is_header(first: Sequence[str], widths: set[int], names: Sequence[str]) -> bool:
    """For a first row with no known title. It repeats the user's names, or some if it lacks one for row names."""
    titles = list(map(plain_name, first))
    given = list(map(plain_name, names))
    is_one_short = widths == {len(titles) + 1} == {len(names)}
    return titles == given or (is_one_short and not set(titles).isdisjoint(given))


def under_names(file: File, names: Sequence[str], purpose: Purpose) -> Table:
    """The user's names replace a header, if there is one."""
    header = header_of(file)
    dialect = header or below_title(file, separator_of(file, len(names)) or SEPARATORS[0])
    rows = partial(cell_rows, file, dialect, len(names))
    first, *others = [cells for _, cells in itertools.islice(rows(), JUDGED_LINES)] or [[]]
    widths = set(map(len, others))
    if not header and not _is_header(first, widths, names):
        if first and max([len(first), *widths]) < len(names):
            raise OptionError(
                f"{file.name} has rows such as {first}, but {len(names)} columns are named. Name each once."
            )
        return _named(file, dialect, rows, names, purpose)
    header = dialect._replace(has_header=True)
    count = max((number for number, title in enumerate(first, 1) if title), default=0)
    if len(names) == count and has_row_names(file, header, first, purpose):
        names = header_names(file.name, ["", *names])
    elif len(names) != count and not widths == {count + 1} == {len(names)}:
        raise OptionError(f"{file.name} has the {count} columns {first}, but {len(names)} are named. Name each.")
    return _named(file, header, partial(_below_header, file, header, len(names)), names, purpose, len(first))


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


def without_header(file: File) -> Table:
    dialect = below_title(file, separator_of(file) or SEPARATORS[0]) if any(first_lines(file)) else Dialect(SPACES)
    return Table(file, partial(_numbered_rows, file, dialect), dialect.separator, has_names=False)


def split_at_spaces(table: Table) -> Table:
    """For lines such as `speaker path.wav`, which at first look like a path with a space in it."""
    return Table(table.file, partial(_numbered_rows, table.file, Dialect(SPACES), 0), SPACES, has_names=False)
