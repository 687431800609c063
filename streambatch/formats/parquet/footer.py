"""Reads a Parquet footer, and refuses what would make pyarrow abort the process.

pyarrow checks a column chunk's description only when it is asked for the chunk, its codec or its statistics, and its
Python binding does not catch what C++ throws there. So the same checks are made here first.
"""

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from streambatch.formats.parquet.thrift import Struct, Thrift
from streambatch.storage.files import File

_TAIL_BYTES = 1 << 16  # Most footers fit, and so take one read.
_TRAILER_BYTES = 8  # The footer's length, and the magic bytes.
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "FLOAT": 4, "DOUBLE": 8}

# Numbers from parquet.thrift.
_TYPES = ("BOOLEAN", "INT32", "INT64", "INT96", "FLOAT", "DOUBLE", "BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY")
_CODECS = range(8)
_ROW_GROUPS = 4  # In FileMetaData.
_CHUNKS = 1  # In RowGroup.
_DESCRIPTION = 3  # In ColumnChunk.
_ENCRYPTION = 8
_TYPE = 1  # In ColumnMetaData.
_CODEC = 4
_STATISTICS = 12
_SIZE_STATISTICS = 16
_BOUNDS = (1, 2, 5, 6)  # In Statistics: the old and the new maximum and minimum.
_BOUND_IS_EXACT = (7, 8)
_UNENCODED_BYTES = 1  # In SizeStatistics.
_REPETITION_COUNTS = 2
_DEFINITION_COUNTS = 3

_passed = set[int]()  # Hashes of footers. A check takes far longer than pyarrow's parsing, and files are opened often.


def _footer_bytes(tail: bytes) -> int:
    """With the trailer."""
    length = tail[-_TRAILER_BYTES:][:4]
    return int.from_bytes(length, "little") + _TRAILER_BYTES


def _tail(file: File) -> bytes:
    """The end of the file, with all of the footer if its length can be true."""
    blob = file.blob()
    tail = blob.read(max(file.size - _TAIL_BYTES, 0))
    needed = _footer_bytes(tail)
    if tail.endswith(b"PAR1") and len(tail) < needed <= file.size:
        return blob.read(file.size - needed, needed - len(tail)) + tail
    return tail


def _sizes_fit(sizes: Struct, column: pq.ColumnSchema) -> bool:
    if _UNENCODED_BYTES in sizes and column.physical_type != "BYTE_ARRAY":
        return False
    repetitions = len(sizes.get(_REPETITION_COUNTS, ()))
    definitions = len(sizes.get(_DEFINITION_COUNTS, ()))
    return repetitions in (0, column.max_repetition_level + 1) and definitions in (0, column.max_definition_level + 1)


def _bounds_fit(statistics: Struct, column: pq.ColumnSchema) -> bool:
    width = _WIDTHS.get(column.physical_type, 0)
    if column.physical_type == "FIXED_LEN_BYTE_ARRAY":
        is_shortened = any(statistics.get(flag) is False for flag in _BOUND_IS_EXACT)  # As the format allows.
        width = 0 if is_shortened else column.length
    return all(len(statistics[bound]) >= width for bound in _BOUNDS if bound in statistics)


def _fault(chunk: Struct, column: pq.ColumnSchema) -> str | None:
    if _ENCRYPTION in chunk:
        return "is encrypted"
    description = chunk[_DESCRIPTION]
    if description[_TYPE] != _TYPES.index(column.physical_type):
        return "has another type than in the schema"
    if description[_CODEC] not in _CODECS:
        return "has an unknown codec"
    if not _sizes_fit(description.get(_SIZE_STATISTICS, {}), column):
        return "has size statistics that do not fit the schema"
    if not _bounds_fit(description.get(_STATISTICS, {}), column):
        return "has a minimum or maximum that is too short for its type"
    return None


def _check(footer: Struct, metadata: pq.FileMetaData) -> None:
    columns = [metadata.schema.column(at) for at in range(metadata.num_columns)]
    for number, group in enumerate(footer[_ROW_GROUPS]):
        chunks = group[_CHUNKS]
        if len(chunks) > len(columns):
            raise ValueError(f"row group {number} has more columns than the schema")
        for chunk, column in zip(chunks, columns, strict=False):
            if fault := _fault(chunk, column):
                raise ValueError(f"the column {column.path!r} of row group {number} {fault}")


def checked_metadata(file: File) -> pq.FileMetaData:
    """Metadata that is safe to look into. Damage raises ValueError or one of pyarrow's errors."""
    tail = _tail(file)
    metadata = pq.read_metadata(pa.BufferReader(tail))
    footer = tail[-_footer_bytes(tail) :]
    mark = xxhash.xxh3_128_intdigest(footer)
    if mark in _passed:
        return metadata
    try:
        _check(Thrift(footer, keeps_lists=True).struct(), metadata)
    except (LookupError, TypeError, AttributeError):  # A field is missing, or of another kind.
        raise ValueError("its footer is incomplete") from None
    _passed.add(mark)
    return metadata
