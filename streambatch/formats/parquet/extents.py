"""The ranges of a Parquet shard's stream that must be decoded: how an index notes them, and how they are loaded."""

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa

from streambatch.errors import ExampleError
from streambatch.formats.parquet import columns
from streambatch.formats.parquet.listrows import flat_numbers
from streambatch.formats.parquet.pages import CODECS, Page, decompress
from streambatch.formats.parquet.structs import held_values, sample_rows
from streambatch.formats.parquet.table import READ_BYTES, TableFile
from streambatch.formats.waves import Wave, float_wav
from streambatch.storage import bounds
from streambatch.storage.buffer import Extent
from streambatch.storage.files import Memory, Ranges, Shifted

# How a column is laid out as bytes: its values end to end, its numbers, its numbers with time first in each row, or
# its audio structs as `held_files` gives them.
Laying = Literal["bytes", "lists", "samples", "files"]

_PAGE = "page"  # Marks a stored PageExtent.
_MOST_PAGE_BYTES = 2**31


@dataclass(frozen=True)
class PageExtent(Extent):
    """The values of one plain page."""

    offset: int
    stored_bytes: int
    raw_bytes: int
    codec: str | None
    skip: int  # What comes before the values, once it is decompressed.
    crc: int | None = None
    level_bytes: int = 0  # What the CRC covers before `offset`.

    def load(self, parquet: TableFile) -> Ranges:
        file = parquet.file
        if not self.codec and not file.remote:  # Rows can then go straight into the batch.
            return Shifted(file, self.offset + self.skip)
        data = memoryview(file.read(self.offset - self.level_bytes, self.level_bytes + self.stored_bytes))
        if self.crc is not None and zlib.crc32(data) != self.crc:
            raise ValueError(f"the page at byte {self.offset:,} does not match its CRC")
        raw = decompress(data[self.level_bytes :], self.raw_bytes, self.codec)
        return Memory(raw[self.skip :])

    def saved(self) -> list[Any]:
        saved = [self.start, self.size, _PAGE, self.offset, self.stored_bytes, self.raw_bytes, self.codec, self.skip]
        return saved if self.crc is None else [*saved, self.crc, self.level_bytes]

    def is_sound(self, file_size: int) -> bool:
        places = [self.start, self.size, self.offset, self.stored_bytes, self.raw_bytes, self.skip, self.level_bytes]
        return (
            all(map(bounds.is_count, [*places, self.crc or 0]))
            and self.codec in CODECS.values()
            and self.level_bytes <= self.offset <= file_size - self.stored_bytes
            and self.skip + self.size == self.raw_bytes < _MOST_PAGE_BYTES
        )


@dataclass(frozen=True)
class ColumnExtent(Extent):
    """The start of one column of a row group, as pyarrow decodes it."""

    laying: Laying
    name: str
    group: int

    def _laid_out(self, array: pa.Array) -> Any:
        if self.laying == "bytes":
            return columns.bytes_of(array)[0]
        if self.laying == "files":
            return b"".join(value for value in held_files(array) if isinstance(value, bytes))
        numbers = sample_rows(array).numbers if self.laying == "samples" else flat_numbers(array)
        return numbers.view(np.uint8)

    def load(self, parquet: TableFile) -> Ranges:
        pieces = []
        loaded = 0
        arrays = parquet.arrays(self.name, [self.group], min(2 * self.size, READ_BYTES), indexed=True)
        with contextlib.closing(arrays):
            for array in arrays:
                pieces.append(self._laid_out(array))
                loaded += len(pieces[-1])
                if loaded >= self.size:
                    break
        parquet.file.check()
        may_be_empty = self.laying == "bytes" and self.size == 1  # An extent of empty values still has one byte.
        if loaded < self.size and not may_be_empty:
            raise parquet.file.changed()
        return Memory(pieces[0] if len(pieces) == 1 else b"".join(pieces))

    def saved(self) -> list[Any]:
        return [self.start, self.size, self.laying, self.name, self.group]

    def is_sound(self, file_size: int) -> bool:
        named = self.laying in get_args(Laying) and isinstance(self.name, str)
        return named and all(map(bounds.is_count, [self.start, self.size, self.group]))


def extent_from(saved: Sequence[Any]) -> Extent:
    start, size, kind, *place = saved
    return PageExtent(start, size, *place) if kind == _PAGE else ColumnExtent(start, size, kind, *place)


class ExtentList:
    """Collects the extents of one field. The first starts where the file ends."""

    def __init__(self, file_size: int) -> None:
        self.extents: list[Extent] = []
        self.end = file_size  # Where the next one will start.

    def _add(self, extent: Extent) -> None:
        if extent.size > 0:
            self.extents.append(extent)
            self.end = extent.end

    def add_page(self, page: Page, skip: int = 0) -> None:
        level_bytes = 0 if page.crc is None else page.level_bytes
        size = page.raw - skip
        self._add(
            PageExtent(self.end, size, page.offset, page.stored, page.raw, page.codec, skip, page.crc, level_bytes)
        )

    def add_column(self, size: int, laying: Laying, name: str, group: int) -> None:
        self._add(ColumnExtent(self.end, size, laying, name, group))


def held_files(struct: pa.Array) -> Iterator[bytes | str | ExampleError | None]:
    """What each row of an audio struct holds, with samples as a file."""
    for value in held_values(struct):
        try:
            yield float_wav(value) if isinstance(value, Wave) else value
        except ExampleError as error:
            yield error
