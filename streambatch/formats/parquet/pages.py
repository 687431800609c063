"""Finds the values of a Parquet column inside its pages.

pyarrow reads whole row groups, and rebuilds lists from their levels at about 0.3 GB/s. Once the index holds the
lengths, plainly encoded values need neither: a page is decompressed, and its values are used where they lie.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streambatch.formats.parquet.thrift import Thrift
from streambatch.storage.files import Blob, File

CODECS = {"UNCOMPRESSED": None, "SNAPPY": "snappy", "GZIP": "gzip", "BROTLI": "brotli", "ZSTD": "zstd"}

_HEADER_BYTES = 1 << 10
_MOST_HEADER_BYTES = 16 << 20  # Only statistics of long values make a header long.
_HARMLESS_BYTES = 16 << 20
_PREFIX_BYTES = 4  # The length before a run of levels, or before a value of bytes.
_MOST_BYTES = 2**31 - 1  # Sizes are 32-bit.

# Numbers from parquet.thrift.
_DATA = 0
_DICTIONARY = 2
_DATA_V2 = 3
_PLAIN = 0
_RLE = 3
_HEADER = {1: "type", 2: "raw", 3: "stored", 4: "crc", 5: "data", 7: "dictionary", 8: "data_v2"}
_DATA_HEADER = {1: "count", 2: "encoding", 3: "definition_encoding", 4: "repetition_encoding"}
_DICTIONARY_HEADER = {1: "count"}
_DATA_V2_HEADER = {1: "count", 4: "encoding", 5: "definition_bytes", 6: "repetition_bytes", 7: "compressed"}


@dataclass(frozen=True, kw_only=True)
class Page:
    offset: int  # Of the stored bytes in the file.
    stored: int
    raw: int  # Their size when decompressed.
    codec: str | None
    count: int  # Of values, nulls and empty lists.
    crc: int | None
    plain: bool
    dictionary: bool = False
    level_runs: int = 0  # Version 1 has length-prefixed runs of levels before the values.
    level_bytes: int = 0  # Version 2 has its levels before `offset`, uncompressed. The CRC covers them too.

    @property
    def needs_checksums(self) -> bool:
        """Whether it has a CRC that no read will verify, since its values are copied straight from the file."""
        return self.crc is not None and self.codec is None

    def contents(self, file: File) -> Blob:
        if self.codec is None:
            return Blob(file, self.offset, self.raw)
        return Blob.of(decompress(file.read(self.offset, self.stored), self.raw, self.codec))

    def values_start(self, contents: Blob) -> int:
        at = 0
        for _ in range(self.level_runs):
            at += _PREFIX_BYTES + int.from_bytes(contents.read(at, _PREFIX_BYTES), "little")
        return at

    def byte_values(self, file: File) -> Iterator[tuple[int, memoryview]]:
        """Each value of a plain page of bytes, after its place in the contents."""
        data = memoryview(self.contents(file).view())
        at = self.values_start(Blob.of(data))
        for _ in range(self.count):
            start = at + _PREFIX_BYTES
            at = start + int.from_bytes(data[at:start], "little")
            if at > len(data):
                return
            yield start, data[start:at]


def decompress(stored: Any, raw: int, codec: str | None) -> memoryview:
    return memoryview(pa.decompress(stored, raw, codec) if codec else stored).cast("B")


def _named(fields: dict[int, Any], names: dict[int, str]) -> dict[str, Any]:
    return {name: fields[number] for number, name in names.items() if number in fields}


def _size(value: int, most: int = _MOST_BYTES) -> int:
    if not 0 <= value <= most:
        raise ValueError("a page header has an impossible size")
    return value


def _page(header: dict[str, Any], offset: int, codec: str | None, level_runs: int) -> Page | None:
    """The page whose stored bytes start at `offset`, if it holds values."""
    stored = header["stored"]
    raw = _size(header["raw"])
    crc = header["crc"] & 0xFFFFFFFF if "crc" in header else None  # Thrift has only signed numbers.
    level_bytes = 0
    if header["type"] == _DICTIONARY:
        about = _named(header["dictionary"], _DICTIONARY_HEADER)
        plain = True
    elif header["type"] == _DATA:
        about = _named(header["data"], _DATA_HEADER)
        encodings = [about["definition_encoding"], about["repetition_encoding"]][:level_runs]
        plain = about["encoding"] == _PLAIN and all(encoding == _RLE for encoding in encodings)
    elif header["type"] == _DATA_V2:
        about = _named(header["data_v2"], _DATA_V2_HEADER)
        plain = about["encoding"] == _PLAIN
        level_bytes = _size(about["definition_bytes"]) + _size(about["repetition_bytes"])
        _size(level_bytes, min(stored, raw))
        if not about.get("compressed", True) or stored == level_bytes:  # A page of nulls may hold no stream at all.
            codec = None
    else:
        return None
    if codec is None and raw != stored:
        raise ValueError("an uncompressed page has two sizes")
    return Page(
        offset=offset + level_bytes,
        stored=stored - level_bytes,
        raw=raw - level_bytes,
        codec=codec,
        count=_size(about["count"]),
        crc=crc,
        plain=plain,
        dictionary=header["type"] == _DICTIONARY,
        level_runs=level_runs if header["type"] == _DATA else 0,
        level_bytes=level_bytes,
    )


def _header_at(chunk: Blob, at: int) -> tuple[dict[str, Any], int]:
    """A page's header, and where its stored bytes start."""
    size = _HEADER_BYTES
    while True:
        thrift = Thrift(chunk.read(at, size))
        try:
            return _named(thrift.struct(), _HEADER), at + thrift.at
        except IndexError:
            if size >= min(chunk.size - at, _MOST_HEADER_BYTES):
                raise
        size *= 16


def pages(chunk: Blob, codec: str | None, level_runs: int) -> list[Page]:
    """The pages of a column chunk, or none if it is not understood. pyarrow then says what is wrong, if anything is."""
    found = []
    at = 0
    try:
        while at < chunk.size:
            header, start = _header_at(chunk, at)
            at = start + _size(header["stored"], chunk.size - start)
            if page := _page(header, chunk.offset + start, codec, level_runs):
                found.append(page)
    except (ValueError, LookupError, TypeError):
        return []
    return found


def check_sizes(rest: Blob, values: int, raw_bytes: int) -> None:
    """Raises ValueError if a header claims more than its chunk can hold. pyarrow would allocate gigabytes on trust.

    `rest` is the file from the chunk's start, since some writers understate a chunk's size.
    """
    most_raw = max(raw_bytes, _HARMLESS_BYTES)
    at = 0
    try:
        while values > 0:
            header, start = _header_at(rest, at)
            at = start + _size(header["stored"], rest.size - start)
            raw = _size(header["raw"], most_raw)
            if header["type"] == _DICTIONARY:
                _size(_named(header["dictionary"], _DICTIONARY_HEADER)["count"], raw)
            elif header["type"] == _DATA:
                values -= _size(_named(header["data"], _DATA_HEADER)["count"], values)
            elif header["type"] == _DATA_V2:
                values -= _size(_named(header["data_v2"], _DATA_V2_HEADER)["count"], values)
    except (LookupError, TypeError):
        raise ValueError("a page header is incomplete") from None
