"""Finds where each row of a Parquet column of lists lies in the shard's stream."""

from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streambatch.arrays import Floats, Ints
from streambatch.errors import ExampleError
from streambatch.formats.parquet.extents import ExtentList, Laying
from streambatch.formats.parquet.listrows import Rows, list_rows
from streambatch.formats.parquet.pages import Page
from streambatch.formats.parquet.structs import sample_rows
from streambatch.formats.parquet.table import TableFile
from streambatch.formats.refs import RAW, Form, Refs, checksum_column
from streambatch.formats.waves import as_rate, has_scale
from streambatch.storage.checksums import checksum_of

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


class _RowSum(NamedTuple):
    row: int
    end: int  # Among the bytes of its row group.
    checksum: int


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

    def __init__(self, parquet: TableFile, name: str, extents: ExtentList, *, samples: bool) -> None:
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

    def _rows(self, array: pa.Array) -> Rows:
        return sample_rows(array) if self._samples else list_rows(array)

    def _take(self, rows: Rows, start: int) -> None:
        """Notes rows whose numbers lie from `start` on."""
        self.errors |= {self._count + row: why for row, why in rows.errors.items()}
        self.offsets.append(start + rows.edges[:-1] * rows.numbers.itemsize)
        self.shapes.append(rows.shapes)
        self._count += len(rows.lengths)

    def add_in_place(self, group: int) -> bool:
        """False if the numbers do not lie in the file as they are needed."""
        outline = self._parquet.outline(group, self._name)
        if outline is None:
            return False
        rows = self._rows(outline.array)
        start = outline.offset_of(rows.numbers)
        needs_values = self._samples and not has_scale(rows.numbers.dtype)
        if start is None or rows.rearranged or needs_values:
            return False
        self.dtype = rows.numbers.dtype
        self._take(rows, start)
        return True

    def add(self, group: int) -> None:
        start = self._extents.end
        size = 0
        end_of_gaps = 0
        rearranged = False
        pages = None
        checksums: list[_RowSum] = []
        for array in self._parquet.arrays(self._name, [group]):
            rows = self._rows(array)
            self.dtype = rows.numbers.dtype
            if pages is None:
                pages = self._parquet.pages(group, self._name, _PHYSICAL.get(self.dtype.str, ""))
            edges = size + rows.edges * self.dtype.itemsize
            if any(page.needs_checksums for page in _plain_tail(pages)):
                sums = _checksums(rows)
                filled = np.flatnonzero(rows.lengths > 0).tolist()
                checksums += [_RowSum(self._count + row, int(edges[row + 1]), sums[row]) for row in filled]
            if gaps := rows.end_of_gaps:
                end_of_gaps = size + gaps * self.dtype.itemsize
            rearranged |= rows.rearranged
            self._take(rows, start + size)
            size += rows.numbers.nbytes

        direct = [] if self.errors or rearranged else self._direct(pages or [], size, end_of_gaps)
        head = size - sum(own.size for own in direct)
        laying: Laying = "samples" if self._samples and rearranged else "lists"
        self._extents.add_column(head, laying, self._name, group)
        for page, skip in direct:
            self._extents.add_page(page, skip)
        self.checksums |= {own.row: own.checksum for own in checksums if own.end > head}


def _row_rates(given: list[Any], length: Ints, errors: dict[int, str]) -> Floats:
    """Each row's sampling rate. One that has samples and no usable rate gets an error."""
    rates = np.zeros(len(given))
    for row, rate in enumerate(given):
        try:
            rates[row] = as_rate(rate)
        except ExampleError as error:
            if length[row] >= 0:
                errors.setdefault(row, str(error))
    return rates


def _forms(dtype: np.dtype[Any], rate: Floats, frame_shape: list[Ints]) -> tuple[list[Form], Ints]:
    """The different forms, and each row's number among them."""
    traits = np.stack([rate, *frame_shape])
    if (traits == traits[:, :1]).all():
        distinct = traits[:, :1]
        numbers = np.zeros(len(rate), np.int64)
    else:
        distinct, numbers = np.unique(traits, axis=1, return_inverse=True)
    forms = [Form(RAW, dtype.str, tuple(map(int, shape)), float(own)) for own, *shape in distinct.T]
    return forms, numbers.ravel()


def locate_lists(parquet: TableFile, name: str, rates: list[Any] | float, *, samples: bool) -> Refs:
    """`rates` holds each row's sampling rate, or is one for all. With `samples`, the rows must be audio."""
    if not parquet.groups:
        return Refs.unplaced([], np.zeros(0, np.int64))
    extents = ExtentList(parquet.file.size)
    found = _Locator(parquet, name, extents, samples=samples)
    for group in parquet.groups:
        if not found.add_in_place(group):
            found.add(group)
    length, *frame_shape = np.concatenate(found.shapes, axis=1)
    rate = _row_rates(rates, length, found.errors) if isinstance(rates, list) else np.full(len(length), float(rates))
    forms, form = _forms(found.dtype, rate, frame_shape)
    refs = Refs.of_frames(forms, form, length, np.concatenate(found.offsets), found.errors)
    return replace(refs, checksum=checksum_column(found.checksums, len(length)), extents=extents.extents)
