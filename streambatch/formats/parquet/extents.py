"""The ranges of a Parquet shard's stream that must be decoded: how an index notes them, and how they are loaded."""

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streambatch.errors import ExampleError
from streambatch.formats.parquet import columns
from streambatch.formats.parquet.file import READ_BYTES, ParquetFile
from streambatch.formats.parquet.listrows import flat_numbers
from streambatch.formats.parquet.pages import CODECS, Page, decompress
from streambatch.formats.parquet.structs import held_values, sample_rows
from streambatch.formats.shard import Extent
from streambatch.formats.waves import Wave, float_wav
from streambatch.storage import bounds
from streambatch.storage.files import File, Memory, Ranges, Shifted

PAGE = "page"  # The values of one page. Each of the others is the start of one column of a row group:
BYTES = "bytes"  # Its values, end to end.
LISTS = "lists"  # Its numbers.
SAMPLES = "samples"  # Its numbers, with time first in each row.
FILES = "files"  # Its audio structs as `held_files` gives them.


class _PagePlace(NamedTuple):
    """What an index holds after `PAGE`. Without a CRC, it ends at `skip`."""

    offset: int
    stored: int
    raw: int
    codec: str | None
    skip: int
    crc: int | None = None
    level_bytes: int = 0

    def load(self, file: File) -> Ranges:
        if not self.codec and not file.remote:  # Rows can then go straight into the batch.
            return Shifted(file, self.offset + self.skip)
        data = memoryview(file.read(self.offset - self.level_bytes, self.level_bytes + self.stored))
        if self.crc is not None and zlib.crc32(data) != self.crc:
            raise ValueError(f"the page at byte {self.offset:,} does not match its CRC")
        return Memory(decompress(data[self.level_bytes :], self.raw, self.codec)[self.skip :])


class ExtentList:
    """Appends to the extents of one field. The first starts where the file ends."""

    def __init__(self, file: File, extents: list[Any]) -> None:
        self._file = file
        self._extents = extents

    @property
    def end(self) -> int:
        """Where the next one will start."""
        if not self._extents:
            return self._file.size
        return Extent.of(self._extents[-1]).end

    def _add(self, size: int, *how: Any) -> None:
        if size > 0:
            self._extents.append([self.end, size, *how])

    def add_page(self, page: Page, skip: int = 0) -> None:
        check = [] if page.crc is None else [page.crc, page.level_bytes]
        self._add(page.raw - skip, PAGE, page.offset, page.stored, page.raw, page.codec, skip, *check)

    def add_column(self, size: int, how: str, name: str, group: int) -> None:
        self._add(size, how, name, group)


def held_files(struct: pa.Array) -> Iterator[bytes | str | ExampleError | None]:
    """What each row of an audio struct holds, with samples as a file."""
    for value in held_values(struct):
        try:
            yield float_wav(value) if isinstance(value, Wave) else value
        except ExampleError as error:
            yield error


def _laid_out(array: pa.Array, how: str) -> Any:
    if how == BYTES:
        return columns.bytes_of(array)[0]
    if how == FILES:
        return b"".join(value for value in held_files(array) if isinstance(value, bytes))
    numbers = sample_rows(array).numbers if how == SAMPLES else flat_numbers(array)
    return numbers.view(np.uint8)


def _load_column(parquet: ParquetFile, size: int, how: str, name: str, group: int) -> Ranges:
    pieces = []
    loaded = 0
    with contextlib.closing(parquet.arrays(name, [group], min(2 * size, READ_BYTES), indexed=True)) as arrays:
        for array in arrays:
            pieces.append(_laid_out(array, how))
            loaded += len(pieces[-1])
            if loaded >= size:
                break
    parquet.file.check()
    if loaded < size and (how != BYTES or size > 1):  # An extent of empty values still has one byte.
        raise parquet.file.changed()
    return Memory(pieces[0] if len(pieces) == 1 else b"".join(pieces))


def load_extent(parquet: ParquetFile, extent: Sequence[Any]) -> Ranges:
    _, size, how, *where = extent
    with parquet.reading():
        if how == PAGE:
            return _PagePlace(*where).load(parquet.file)
        return _load_column(parquet, size, how, *where)


def is_extent(extent: Any, file_size: int) -> bool:
    """Whether some JSON data is an extent of a file of this size."""
    start, size, how, *where = extent
    if how == PAGE:
        place = _PagePlace(*where)
        counts = [start, size, place.offset, place.stored, place.raw, place.skip, place.crc or 0, place.level_bytes]
        fits = place.level_bytes <= place.offset <= file_size - place.stored and place.skip + size == place.raw < 2**31
        return fits and place.codec in CODECS.values() and all(type(count) is int and count >= 0 for count in counts)
    name, group = where
    counts = [start, size, group]
    named = how in (BYTES, LISTS, SAMPLES, FILES) and isinstance(name, str)
    return named and all(type(count) is int and 0 <= count < bounds.OFFSET for count in counts)
