"""Finds where each value of a Parquet column of bytes lies in the shard's stream."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import xxhash

from streambatch.errors import ExampleError
from streambatch.formats.arrow import present
from streambatch.formats.parquet import columns
from streambatch.formats.parquet.extents import ExtentList, held_files
from streambatch.formats.parquet.table import TableFile
from streambatch.formats.refs import Ref, RefOrFault
from streambatch.storage.checksums import NO_CHECKSUM, checksum_of
from streambatch.storage.files import Blob


class _InPage(NamedTuple):
    offset: int
    needs_checksum: bool


def _paged_values(parquet: TableFile, name: str, group: int, extents: ExtentList) -> dict[int, _InPage]:
    """The values in plain pages, by hash. One is trusted to lie there only if pyarrow decodes the very same bytes."""
    places = {}
    for page in parquet.pages(group, name, "BYTE_ARRAY"):
        if not page.plain:
            continue
        start = page.offset
        if page.codec:
            start = extents.end
            extents.add_page(page)
        for at, value in page.byte_values(parquet.file):
            places[xxhash.xxh3_128_intdigest(value)] = _InPage(start + at, page.needs_checksums)
    return places


def _in_place(parquet: TableFile, name: str, group: int) -> list[Ref | None] | None:
    """The values, if they lie in the file end to end."""
    outline = parquet.outline(group, name)
    if outline is None:
        return None
    data, edges = columns.bytes_of(outline.array)
    start = outline.offset_of(data)
    if start is None:
        return None
    file = parquet.file
    values = Blob(file, start, len(data))
    if file.remote:  # Measuring would take requests for each value.
        values = Blob.of(values.view())
    return [
        Ref(Blob(values.source, values.offset + low, high - low), offset=start + low) if there else None
        for there, (low, high) in zip(present(outline.array).tolist(), pairwise(edges.tolist()), strict=True)
    ]


def locate_bytes(parquet: TableFile, name: str, group: int, extents: ExtentList) -> Iterator[RefOrFault]:
    if (refs := _in_place(parquet, name, group)) is not None:
        yield from refs
        return
    places = _paged_values(parquet, name, group, extents)
    start = extents.end
    passed = 0
    decoded = 0  # How much of the column pyarrow must decode for the values that lie in no plain page.
    for array in parquet.arrays(name, [group]):
        data, edges = columns.bytes_of(array)
        for there, (low, high) in zip(present(array).tolist(), pairwise(edges.tolist()), strict=True):
            if not there:
                yield None
                continue
            value = data[low:high]
            place = places.get(xxhash.xxh3_128_intdigest(value)) if places else None
            if place is None:
                decoded = max(passed + high, 1)
                yield Ref(Blob.of(value), offset=start + passed + low)
            else:
                checksum = checksum_of(value) if place.needs_checksum else NO_CHECKSUM
                yield Ref(Blob.of(value), offset=place.offset, checksum=checksum)
        passed += len(data)
    extents.add_column(decoded, "bytes", name, group)


def locate_files(parquet: TableFile, name: str, group: int, extents: ExtentList) -> Iterator[RefOrFault]:
    """For audio structs whose rows are not all stored alike. A row with only a path gives None."""
    start = extents.end
    size = 0
    for array in parquet.arrays(name, [group]):
        for value in held_files(array):
            if isinstance(value, bytes):
                yield Ref(Blob.of(value), offset=start + size)
                size += len(value)
            else:
                yield value if isinstance(value, ExampleError) else None
    extents.add_column(size, "files", name, group)
