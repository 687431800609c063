"""What all rows of a table show about each column."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streambatch.errors import ShardError
from streambatch.formats.tables import Numbers, column_called, number_in, plain_name
from streambatch.manifests.report import Report
from streambatch.manifests.tables.cells import file_kind
from streambatch.manifests.tables.table import Table
from streambatch.storage import bounds

_SAMPLED_ROWS = 128  # And up to twice as many.
_SAMPLED_CELLS = 16
_DISTINCT = 64
_MOST_LAYOUTS = 10_000


class Row(NamedTuple):
    where: str
    cells: dict[str, Any]


@dataclass
class ColumnProfile:
    is_null: bool = True  # In every row.
    filled: int = 0
    files: Counter[str] = field(default_factory=Counter)  # The cells that name files, by `file_kind`.
    clip_lists: int = 0  # The cells that are lists of paths.
    spaced: int = 0  # Those with white space inside, as sentences have.
    nested: int = 0  # The lists and objects.
    has_fractions: bool = False
    has_hundredths: bool = False
    firsts: list[Any] = field(default_factory=list)
    distinct: set[Any] = field(default_factory=set)  # Up to a few dozen.

    def learn(self, cell: Any) -> None:
        self.filled += 1
        if len(self.firsts) < _SAMPLED_CELLS:
            self.firsts.append(cell)
        if isinstance(cell, list | dict):
            self.nested += 1
            if isinstance(cell, list) and cell and all(file_kind(item) == "audio" for item in cell):
                self.clip_lists += 1
            return
        if len(self.distinct) < _DISTINCT:
            self.distinct.add(cell)
        text = cell if type(cell) is str else repr(cell)
        if " " in text:
            self.spaced += 1
        if kind := file_kind(cell):
            self.files[kind] += 1
        elif not self.has_hundredths and ("." in text or "," in text):
            fraction = text.replace(",", ".").rpartition(".")[2].rstrip("0")
            self.has_fractions = self.has_fractions or bool(fraction)
            self.has_hundredths = len(fraction) > 1

    def is_mostly(self, count: int) -> bool:
        return 2 * count >= self.filled > 0

    @property
    def names_clips(self) -> bool:
        return self.is_mostly(self.files["audio"] + self.files["array"] + self.clip_lists)

    @property
    def names_texts(self) -> bool:
        return self.is_mostly(self.files["text"])


class Profile:
    def __init__(self, table: Table) -> None:
        self.name = table.file.name
        self.count = 0
        self.columns: dict[str, ColumnProfile] = {}
        self.layouts: set[tuple[str, ...]] = set()  # The names that come together in a row.
        self._sample: list[Row] = []
        self._step = 1
        numbers = Numbers(table.separator)
        for where, cells in table.rows():
            numbers.learn(cells)
            self._learn(Row(where, cells))
        self.numeric = numbers.columns()
        self._numbers = numbers
        self._table = table
        self.sample = [Row(where, self.typed(cells)) for where, cells in self._sample]

    def _learn(self, row: Row) -> None:
        for name, cell in row.cells.items():
            column = self.columns.get(name) or self._new_column(name, row.where)
            if cell is None:
                continue
            column.is_null = False
            if cell != "":
                column.learn(cell)
        if len(self.layouts) < _MOST_LAYOUTS:
            self.layouts.add(tuple(row.cells))
        if self.count % self._step == 0:
            self._sample.append(row)
            if len(self._sample) > 2 * _SAMPLED_ROWS:
                self._step *= 2
                self._sample = self._sample[::2]
        self.count += 1

    def _new_column(self, name: str, where: str) -> ColumnProfile:
        if len(self.columns) >= bounds.MEMBER_NAMES:
            raise ShardError(f"{where}: there are over {bounds.MEMBER_NAMES} columns. Write one row for each example.")
        return self.columns.setdefault(name, ColumnProfile())

    def typed(self, cells: dict[str, Any]) -> dict[str, Any]:
        """With the columns of numbers as numbers."""
        return cells | {name: number_in(cells[name]) for name in self.numeric if name in cells}

    def cells_of(self, name: str) -> list[Any]:
        """Some filled cells from all over a column, as they are written."""
        spread = (row.cells.get(name) for row in self._sample)
        return [*self.columns[name].firsts, *(cell for cell in spread if cell not in (None, ""))]

    def _spoiler_of(self, name: str) -> str | None:
        """The cell that keeps a column of mostly numbers from being one. `007` makes a column of names."""
        spoiler = self._numbers.spoiler_of(name)
        if not isinstance(spoiler, str) or (spoiler.isascii() and spoiler.isalnum() and spoiler[0].isdigit()):
            return None
        cells = self.cells_of(name)
        numbers = Numbers(self._table.separator)
        numbers.learn({str(number): cell for number, cell in enumerate(cells)})
        return spoiler if 2 * len(numbers.columns()) > len(cells) else None

    def tell_spoilers(self, names: Iterable[str], report: Report) -> None:
        for name in names:
            if spoiler := self._spoiler_of(name):
                report.notice(f"In {self.name}, {name!r} is no column of numbers, as one cell is {spoiler!r:.60}.")

    def twins(self, name: str, cells: Iterable[Any]) -> list[tuple[Row, Row]]:
        """The first two rows for each of these cells that a column has more than once. It reads the table again."""
        rows: dict[str, list[Row]] = {str(cell): [] for cell in cells}
        for row in itertools.starmap(Row, self._table.rows()):
            found = rows.get(str(row.cells.get(name)))
            if found is not None and len(found) < 2:
                found.append(row)
        return [(found[0], found[1]) for found in rows.values() if len(found) == 2]

    def preferred(self, column: str, role: str, among: Iterable[str]) -> str:
        """It or a column beside it whose name differs only in case or punctuation."""
        beside = (other for other in among if self.come_together(column, other) and self.columns[other].filled)
        return column_called(plain_name(column), dict.fromkeys([column, *beside]), role, self.name) or column

    def come_together(self, one: str, other: str) -> bool:
        return any(one in layout and other in layout for layout in self.layouts)
