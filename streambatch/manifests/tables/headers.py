"""Finds a table's separator, and its header or the title above its rows."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence

from streambatch.formats.names import KNOWN_NAMES
from streambatch.formats.tables import (
    SEPARATORS,
    SPACES,
    TITLE_LINES,
    Dialect,
    cells_of,
    find_header,
    is_quoted_words,
    plain_name,
)
from streambatch.formats.textfiles import raw_lines
from streambatch.manifests.tables.cells import names_clip
from streambatch.storage.files import File

JUDGED_LINES = 200

_TITLE = re.compile(r"[^\W\d][\w ()/-]{0,63}")
_NUMBER = re.compile(r"-?[\d.]+")


def first_lines(file: File) -> list[str]:
    return list(itertools.islice(raw_lines(file), JUDGED_LINES))


def _has_clip(line: str, separator: str) -> bool:
    return any(map(names_clip, cells_of(line, separator)))


def separator_of(file: File, width: int = 0) -> str | None:
    """For a file in which no header shows it. It is in most lines, and best of all it sets off a path."""
    filled = [line for line in first_lines(file) if line.strip() and not line.startswith("# ")]
    if filled and is_quoted_words(filled[0]):
        return SPACES

    def holds_in_most(test: Callable[[str], bool]) -> bool:
        return 2 * sum(map(test, filled)) >= len(filled) > 0

    def merit(separator: str) -> tuple[bool, bool, int]:
        has_width = holds_in_most(lambda line: len(cells_of(line, separator)) == width)
        sets_off_path = holds_in_most(lambda line: _has_clip(line, separator))
        return has_width, sets_off_path, -SEPARATORS.index(separator)

    def is_in_most(separator: str) -> bool:
        return holds_in_most(lambda line: separator in line)

    best = max(filter(is_in_most, SEPARATORS), key=merit, default=None)
    if best and any(merit(best)[:2]):
        return best
    if width == 1 or (not width and holds_in_most(lambda line: names_clip(line.strip()))):
        return SEPARATORS[0]  # Each line is one cell.
    if holds_in_most(lambda line: _has_clip(line, SPACES)) or (width and not best):
        return SPACES
    return best


def _first_clip_line(file: File, separator: str) -> int | None:
    start = first_lines(file)[: TITLE_LINES + 1]
    return next((number for number, line in enumerate(start) if _has_clip(line, separator)), None)


def _is_as_wide(titles: Sequence[str], cells: Sequence[str], separator: str) -> bool:
    """R writes no title above its row names. Between spaces width shows nothing, so most titles must be known."""
    if len(titles) == 1 and len(cells) == 2:
        return cells[0].isdecimal()  # Else it is more likely a title above a table with no header.
    if separator == SPACES:
        return 2 * sum(plain_name(title) in KNOWN_NAMES for title in titles) >= len(titles) > 1
    return len(titles) == len(cells) or 1 < len(titles) == len(cells) - 1


def _header_above_clips(file: File, separator: str) -> Dialect | None:
    """A line with no path, right above the first that has one, names the columns if it is as wide, or all but so."""
    first = _first_clip_line(file, separator)
    if first is None:
        return None
    start = [cells_of(line, separator) for line in first_lines(file)[: first + 1]]
    above = [number for number in range(first) if any(start[number])]
    if not above or any(any(cells) and len(cells) == len(start[first]) > 1 for cells in start[: above[-1]]):
        return None
    titles = start[above[-1]]
    are_titles = all(len(title) < 64 and not _NUMBER.fullmatch(title) for title in titles)
    is_comment = len(titles) == 1 and titles[0].startswith("# ")
    is_filled = not is_comment and all(titles[1:]) and _is_as_wide(titles, start[first], separator)
    return Dialect(separator, above[-1]) if are_titles and is_filled else None


def _has_several_cells(lines: Sequence[str], separator: str) -> bool:
    """Whether the first line with a path holds more than that."""
    first = next((line for line in lines if _has_clip(line, separator)), "")
    return len(cells_of(first, separator)) > 1


def _header_above_numbers(file: File, separator: str) -> Dialect | None:
    """A first line of words names the columns, if one of them has only numbers below it."""
    start = [(number, cells_of(line, separator)) for number, line in enumerate(first_lines(file)) if line.strip()]
    (number, titles), *rows = start
    if not rows or len(titles) < 2 or not all(map(_TITLE.fullmatch, titles)) or any(map(names_clip, titles)):
        return None
    columns = zip(*(cells for _, cells in rows), strict=False)
    return Dialect(separator, number) if any(all(map(_NUMBER.fullmatch, cells)) for cells in columns) else None


def header_of(file: File, named: Iterable[str] = ()) -> Dialect | None:
    """The user has `named` some of its columns."""
    known = find_header(file, KNOWN_NAMES.union(map(plain_name, named)))
    separator = separator_of(file)
    if known:
        first_clip = _first_clip_line(file, known.separator)
        start = first_lines(file)
        is_one_column = known.separator not in start[known.skipped_lines]
        is_above_rows = first_clip is None or first_clip > known.skipped_lines
        is_title = is_one_column and separator and _has_several_cells(start, separator)
        if is_above_rows and not is_title:
            return known._replace(separator=SEPARATORS[0]) if is_one_column else known
    if separator is None:
        return None
    if separator == SPACES:
        first, *_ = first_lines(file)
        is_quoted = is_quoted_words(first) and not _has_clip(first, SPACES)
        return Dialect(SPACES) if is_quoted else _header_above_clips(file, SPACES)
    return _header_above_clips(file, separator) or _header_above_numbers(file, separator)


def below_title(file: File, separator: str) -> Dialect:
    """Comments are a title. So are single cells above the first row with a path, if rows have several."""
    comments = len(list(itertools.takewhile(lambda line: line.startswith("# ") or not line.strip(), first_lines(file))))
    first = _first_clip_line(file, separator) or 0
    start = [cells_of(line, separator) for line in first_lines(file)[: first + 1]]
    is_title = separator != SPACES and len(start[-1]) > 1 and all(sum(map(bool, row)) < 2 for row in start[:-1])
    return Dialect(separator, first if is_title else comments)
