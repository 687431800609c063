"""Rows with too few cells. Editors drop empty cells at the end of a line, but a cell may be missing anywhere."""

from collections.abc import Callable, Sequence

from streambatch.errors import ShardError
from streambatch.formats.tables import CellRows, is_missing, is_number
from streambatch.manifests.report import Report
from streambatch.manifests.tables.cells import names_clip


def _shape(cell: str) -> str | None:
    if is_missing(cell):
        return None
    if names_clip(cell):
        return "path"
    if is_number(cell.replace(",", ".")):
        return "number"
    return "words" if " " in cell else "word"


def _shapes_in_full_rows(rows: CellRows, width: int) -> list[set[str]]:
    shapes: list[set[str]] = [set() for _ in range(width)]
    for _, cells in rows:
        if len(cells) < width:
            continue
        for seen, cell in zip(shapes, cells, strict=False):
            if shape := _shape(cell):
                seen.add(shape)
    return shapes


def _refuse_shift(where: str, cells: Sequence[str], names: Sequence[str], shapes: Sequence[set[str]]) -> None:
    """A cell that is unlike all of its column, and like a later one, may belong there."""
    lacking = len(names) - len(cells)
    for at, cell in enumerate(cells):
        shape = _shape(cell)
        if shape in shapes[at]:
            continue
        for later in range(at + 1, at + lacking + 1):
            if shape in shapes[later]:
                raise ShardError(
                    f"{where}: the row has {len(cells)} cells, but the table {len(names)} columns, so {cell!r:.80} "
                    f"could be its {names[at]!r} or its {names[later]!r}. Add an empty cell for each that it lacks."
                )


def check_short_rows(rows: Callable[[], CellRows], names: Sequence[str], report: Report) -> None:
    """Refuses one whose cells seem to have moved up, and tells how the others are read."""
    shapes = _shapes_in_full_rows(rows(), len(names))
    count = 0
    first = ""
    for where, cells in rows():
        if len(cells) >= len(names):
            continue
        _refuse_shift(where, cells, names, shapes)
        count += 1
        first = first or f"{where} is read as {dict(zip(names, cells, strict=False))!r:.200}, with no {names[-1]!r}"
    report.notice(
        f"{count:,} row(s) have too few cells, and their last columns are taken as empty: {first}. If another cell is "
        "the missing one, add an empty cell in its place."
    )
