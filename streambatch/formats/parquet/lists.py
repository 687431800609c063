"""Finds where each row of a Parquet column of lists lies in the shard's stream."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import ExampleError
from streambatch.formats.parquet.extents import LISTS, SAMPLES, ExtentList
from streambatch.formats.parquet.file import ParquetFile
from streambatch.formats.parquet.listrows import Rows, list_rows
from streambatch.formats.parquet.pages import Page
from streambatch.formats.parquet.structs import sample_rows
from streambatch.formats.shard import Lists
from streambatch.formats.waves import as_rate
from streambatch.storage.checksums import NO_CHECKSUM, checksum_of

# The Parquet types whose stored bytes are the very bytes of these numbers.
_PHYSICAL = {
    "<f4": "FLOAT",
    "<f8": "DOUBLE",
    "<i4": "INT32",
    "<u4": "INT32",
    "<i8": "INT64",
    "<u8": "INT64",
    "<f2": "FIXED_LEN_BYTE_ARRAY",
}


class _DirectPage(NamedTuple):
    page: Page
    skip: int  # The bytes of its levels.

    @property
    def size(self) -> int:
        return self.page.raw - self.skip


def _plain_tail(pages: list[Page]) -> list[Page]:
    """A writer starts with a dictionary, and falls back to plain pages once that is full."""
    first = max((at + 1 for at, page in enumerate(pages) if page.dictionary or not page.plain), default=0)
    return pages[first:]


def _checksums(rows: Rows) -> list[int]:
    data = rows.numbers.view(np.uint8).data
    edges = (rows.edges * rows.numbers.itemsize).tolist()
    return [checksum_of(data[low:high]) for low, high in pairwise(edges)]


class _Locator:
    """Collects the rows of a column, one row group after another."""

    def __init__(self, parquet: ParquetFile, name: str, extents: ExtentList, *, samples: bool) -> None:
        self._parquet = parquet
        self._name = name
        self._extents = extents
        self._samples = samples
        self._count = 0
        self.dtype = np.dtype("<i8")
        self.errors: dict[int, str] = {}
        self.offsets: list[Ints] = []
        self.shapes: list[Ints] = []
        self.checksums: dict[int, int] = {}  # By row.

    def _direct(self, pages: list[Page], size: int, end_of_gaps: int) -> list[_DirectPage]:
        """The pages that hold the last of a row group's `size` bytes of numbers, exactly as pyarrow gave them."""
        tail = _plain_tail(pages)
        direct = [_DirectPage(page, page.values_start(page.contents(self._parquet.file))) for page in tail]
        for own in direct:
            count, rest = divmod(own.size, self.dtype.itemsize)
            if rest or not 0 <= count <= own.page.count:  # It is padded.
                return []
        head = size - sum(own.size for own in direct)
        all_plain = len(tail) == sum(not page.dictionary for page in pages)
        if head < end_of_gaps or (head and all_plain):  # Nulls take no room in a page.
            return []
        return direct

    def add(self, group: int) -> None:
        start = self._extents.end
        size = 0
        end_of_gaps = 0
        rearranged = False
        pages = None
        checksums: list[tuple[int, int, int]] = []  # Row, end and checksum.
        for array in self._parquet.arrays(self._name, [group]):
            rows = sample_rows(array) if self._samples else list_rows(array)
            self.dtype = rows.numbers.dtype
            if pages is None:
                pages = self._parquet.pages(group, self._name, _PHYSICAL.get(self.dtype.str, ""))
            edges = size + rows.edges * self.dtype.itemsize
            if any(page.needs_checksums for page in _plain_tail(pages)):
                sums = _checksums(rows)
                filled = np.flatnonzero(rows.lengths > 0).tolist()
                checksums += [(self._count + row, int(edges[row + 1]), sums[row]) for row in filled]
            if gaps := rows.end_of_gaps:
                end_of_gaps = size + gaps * self.dtype.itemsize
            rearranged |= rows.rearranged
            self.errors |= {self._count + row: why for row, why in rows.errors.items()}
            self.offsets.append(start + edges[:-1])
            self.shapes.append(rows.shapes)
            self._count += len(array)
            size += rows.numbers.nbytes

        direct = [] if self.errors or rearranged else self._direct(pages or [], size, end_of_gaps)
        head = size - sum(own.size for own in direct)
        self._extents.add_column(head, SAMPLES if self._samples and rearranged else LISTS, self._name, group)
        for page, skip in direct:
            self._extents.add_page(page, skip)
        self.checksums |= {row: checksum for row, end, checksum in checksums if end > head}


def _row_rates(given: list[Any], length: Ints, errors: dict[int, str]) -> Ints:
    """Each row's sampling rate. One that has samples and no usable rate gets an error."""
    rates = np.zeros(len(given))
    for row, rate in enumerate(given):
        try:
            rates[row] = as_rate(rate)
        except ExampleError as error:
            if length[row] >= 0:
                errors.setdefault(row, str(error))
    return rates


def locate_lists(
    parquet: ParquetFile, name: str, extents: ExtentList, rates: list[Any] | float, *, samples: bool
) -> Lists:
    """`rates` holds each row's sampling rate, or is one for all. With `samples`, the rows must be audio."""
    found = _Locator(parquet, name, extents, samples=samples)
    for group in parquet.groups:
        found.add(group)
    if not found.offsets:
        nothing = np.zeros(0, np.int64)
        return Lists(nothing, nothing, nothing)

    length, *frame_shape = np.concatenate(found.shapes, axis=1)
    rate = _row_rates(rates, length, found.errors) if isinstance(rates, list) else np.full(len(length), float(rates))
    keys = np.stack([rate, *frame_shape])
    if (keys == keys[:, :1]).all():
        distinct = keys[:, :1]
        form = np.zeros(len(length), np.int64)
    else:
        distinct, form = np.unique(keys, axis=1, return_inverse=True)
    forms = [(found.dtype.str, tuple(map(int, shape)), float(own)) for own, *shape in distinct.T]

    checksum = None
    if found.checksums:
        checksum = np.full(len(length), NO_CHECKSUM, np.uint64)
        checksum[list(found.checksums)] = np.array(list(found.checksums.values()), np.uint64)
    return Lists(np.concatenate(found.offsets), length, form.ravel(), forms, found.errors, checksum)
