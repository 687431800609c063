"""Tells R's row names, which have no title in the header, from a cell too many."""

import itertools
from collections.abc import Sequence

from streambatch.formats.names import AUDIO_NAMES, SIDE_FILE_KEYS
from streambatch.formats.tables import Dialect, cell_rows, plain_name, rest_width
from streambatch.formats.textfiles import raw_lines
from streambatch.manifests.tables.headers import JUDGED_LINES
from streambatch.manifests.tables.table import Purpose
from streambatch.storage.files import File

_Cells = Sequence[Sequence[str]]


def _are_quoted(file: File, dialect: Dialect, titles: Sequence[str], first: str) -> bool:
    """A writer that quotes every title and row name leaves no stray separator."""
    lines = filter(str.strip, itertools.islice(raw_lines(file), dialect.skipped_lines, None))
    header = next(lines)
    return all(f'"{title}"' in header for title in titles) and next(lines).startswith(f'"{first}"')


def _start_with_numbers(rows: _Cells, separator: str) -> bool:
    """Whether each has its own. `1,5` may be one number with a decimal comma."""
    may_be_fractions = separator == "," and all(cells[1].isdecimal() for cells in rows)
    numbers = {cells[0] for cells in rows if cells[0].isdecimal()}
    return len(numbers) == len(rows) and not may_be_fractions


def _fitting_columns(titles: Sequence[str], rows: _Cells, shift: int, purpose: Purpose) -> set[int]:
    """Those whose titles promise paths or keys, and that have them `shift` cells further on."""
    promising = (at for at, title in enumerate(titles) if plain_name(title) in (*AUDIO_NAMES, *SIDE_FILE_KEYS))
    return {at for at in promising if any(purpose.names_example(cells[at + shift]) for cells in rows)}


def has_row_names(file: File, dialect: Dialect, titles: Sequence[str], purpose: Purpose) -> bool:
    """Whether the first rows show it. A later row of another width is refused or named as it is read."""
    below = itertools.islice(cell_rows(file, dialect, rest_width(["", *titles])), 1, JUDGED_LINES)
    rows = [cells for _, cells in below if cells != titles]
    are_one_wider = {len(cells) for cells in rows} == {len(titles) + 1} and any(cells[-1] for cells in rows)
    if not are_one_wider or not all(titles):
        return False
    in_place = _fitting_columns(titles, rows, 0, purpose)
    shifted = _fitting_columns(titles, rows, 1, purpose)
    if _are_quoted(file, dialect, titles, rows[0][0]):
        return in_place <= shifted
    if in_place or not shifted:
        return False
    # The cell too many lies before the paths. If other columns do too, it could be a part of one of them.
    return 0 in shifted or _start_with_numbers(rows, dialect.separator)
