"""Finds the values of a Parquet column inside its pages.

pyarrow reads whole row groups, and rebuilds lists from their levels at about 0.3 GB/s. Once the index holds the
lengths, plainly encoded values need neither: a page is decompressed, and its values are used where they lie.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streambatch.shards.files import Blob

CODECS = {"UNCOMPRESSED": None, "SNAPPY": "snappy", "GZIP": "gzip", "BROTLI": "brotli", "ZSTD": "zstd"}

_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_PLAIN, _RLE = 0, 3


@dataclass(frozen=True)
class Page:
    offset: int  # Of the stored bytes in the file.
    stored: int
    raw: int  # Their size when decompressed.
    codec: str | None
    levels: int  # How many length-prefixed runs of levels come before the values.
    plain: bool
    dictionary: bool


def decompress(stored: Any, raw: int, codec: str | None) -> memoryview:
    return memoryview(pa.decompress(stored, raw, codec) if codec else stored).cast("B")


def values_start(data: Any, levels: int) -> int:
    at = 0
    for _ in range(levels):
        at += 4 + int.from_bytes(data[at : at + 4], "little")
    return at


def _varint(data: Any, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1


def _struct(data: Any, at: int) -> tuple[dict[int, Any], int]:
    """A struct in Thrift's compact protocol, with the types that page headers use."""
    fields: dict[int, Any] = {}
    number = 0
    while mark := data[at]:
        number, kind, at = number + (mark >> 4), mark & 15, at + 1
        if mark < 16 or kind not in (1, 2, 4, 5, 6, 8, 12):
            raise ValueError("an unknown field in a page header")
        if kind == 12:
            fields[number], at = _struct(data, at)
        elif kind < 3:
            fields[number] = kind == 1
        else:
            value, at = _varint(data, at)
            fields[number], at = value >> 1, at + value * (kind == 8)
    return fields, at + 1


def pages(chunk: Blob, codec: str | None, levels: int) -> Iterator[Page]:
    """The pages of a column chunk. Raises ValueError or LookupError for a layout that is not understood."""
    at = 0
    while at < chunk.size:
        header, length = _struct(chunk.read(at, 16 << 10), 0)
        kind, raw, stored, offset = header[1], header[2], header[3], chunk.offset + at + length
        if kind == _DICTIONARY:
            yield Page(offset, stored, raw, codec, 0, plain=True, dictionary=True)
        elif kind == _DATA:
            prefixed = all(header[5][field] == _RLE for field in (3, 4)[:levels])
            yield Page(offset, stored, raw, codec, levels, plain=header[5][2] == _PLAIN and prefixed, dictionary=False)
        elif kind == _DATA_V2:  # Its levels lie uncompressed before the rest.
            about, skip = header[8], header[8][5] + header[8][6]
            used = codec if about.get(7, True) else None
            yield Page(offset + skip, stored - skip, raw - skip, used, 0, plain=about[4] == _PLAIN, dictionary=False)
        at += length + stored
