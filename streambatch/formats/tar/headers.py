"""Reads tar headers. Python's tarfile is several times slower, and ends in silence on an archive that is cut."""

import posixpath
import re
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from streambatch.errors import ShardError
from streambatch.storage import bounds
from streambatch.storage.checksums import NO_CHECKSUM
from streambatch.storage.identity import sealed_size

BLOCK = 512
OURS = "STREAMBATCH.shard"  # A global PAX record in the tars that streambatch writes.

END_BYTES = 2 * BLOCK  # The zeros that end an archive.

# Our tars hold each member's checksum in the last 12 bytes of its header, which the format leaves unused.
CHECKSUM_AT = 500
CHECKSUM_MARK = b"xxh3"

SIZE = slice(124, 136)  # Places in a header.
SUM = slice(148, 156)
_NAME = slice(0, 100)
_KIND = slice(156, 157)
_LINK = slice(157, 257)
_MAGIC = slice(257, 263)
_PREFIX = slice(345, 500)

_ZEROS = bytes(BLOCK)
_EXTENSIONS = b"xgLKX"  # Kinds of header that describe the next member, or all that follow.
_WITHOUT_DATA = b"123456"  # Links, devices, folders and pipes.
_FILES = b"07\0"
_GLOBAL_RECORDS = b"g"
_LONG_NAME = b"L"
_LONG_LINK = b"K"
_SPARSE = b"S"
_HARD_LINK = b"1"
_SYMBOLIC_LINK = b"2"
_LONGEST_CHAIN = 8  # Of links to links.
_BINARY_NUMBER = 0x80  # The first byte of a number that is too large for octal digits.
_ADLER_MODULUS = 65521


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    archive: int  # Counts the archives of a file that was joined with cat.
    ours: str | None = None  # The latest OURS record.
    checksum: int = NO_CHECKSUM
    link: str | None = None  # The member that holds its data.
    hard: bool = False  # Whether the link means an earlier member.


def _number(raw: bytes) -> int:
    try:
        return int(raw.rstrip(b" \0"), 8)
    except ValueError:
        if raw[0] == _BINARY_NUMBER:
            return int.from_bytes(raw[1:], "big")
        digits, _, _ = raw.partition(b"\0")
        return int(digits.strip() or b"0", 8)


def _text(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="backslashreplace")


def _records(data: bytes) -> dict[str, str]:
    records = {}
    at = 0
    while at < len(data) and data[at]:
        space = data.index(b" ", at)
        end = at + int(data[at:space])
        if not space < end <= len(data):
            raise ValueError("a PAX record has a wrong length")
        name, _, value = data[space + 1 : end - 1].partition(b"=")
        records[_text(name)] = _text(value)
        at = end
    return records


def _sound(header: bytes) -> bool:
    # Adler-32 holds 1 + the sum of the bytes, modulo 65521, and is far faster than sum().
    total = (zlib.adler32(header) & 0xFFFF) - (zlib.adler32(header[SUM]) & 0xFFFF) + 8 * ord(" ")
    excess = total - _number(header[SUM])
    if excess % _ADLER_MODULUS == 0:
        return True
    negative = sum(byte > 127 for byte in header)  # Some old programs sum the bytes as signed.
    return (excess - 256 * negative) % _ADLER_MODULUS == 0


def _checksum(header: bytes) -> int:
    if not header.endswith(CHECKSUM_MARK):
        return NO_CHECKSUM
    return int.from_bytes(header[CHECKSUM_AT : -len(CHECKSUM_MARK)], "big")


def _clean(name: str) -> str:
    if name[:1] in "./" or "/." in name or "//" in name:  # Any other is clean, and normpath is slow.
        return posixpath.normpath(name).lstrip("/")
    return name


def _name(header: bytes, records: dict[str, str]) -> str:
    name = records.get("path") or _text(header[_NAME])
    if header[_PREFIX.start] and header[_MAGIC] == b"ustar\0" and "path" not in records:
        name = f"{_text(header[_PREFIX])}/{name}"
    return name


class _Walk:
    """One pass over the headers of an archive."""

    def __init__(self, read: Callable[[int, int], bytes], name: str) -> None:
        self._read = read
        self._name = name
        self._at = 0
        self._archive = 0
        self._last = ""  # The latest member's name.
        self._records: dict[str, str] = {}  # About the next member.
        self._ours: str | None = None
        self._sealed_end = 0  # Where this archive ends, if streambatch wrote it.

    def _broken(self, what: str, at: int) -> ShardError:
        where = f"after {self._last!r}" if self._last else "before its first member"
        return ShardError(f"{self._name} {what} at byte {at:,}, {where}. Fetch or write the shard again.")

    def _extension(self, kind: bytes, size: int) -> None:
        if not 0 <= size <= bounds.NAME_BYTES:
            raise ValueError(f"an extended header of {size} bytes")
        data = self._read(self._at + BLOCK, size)
        if len(data) < size:
            raise self._broken("is cut short", self._at)
        if kind == _GLOBAL_RECORDS:
            self._ours = _records(data).get(OURS, self._ours)
            self._sealed_end = self._at + (sealed_size(data) or 0)
        elif kind == _LONG_NAME:
            self._records["path"] = _text(data)
        elif kind == _LONG_LINK:
            self._records["linkpath"] = _text(data)
        elif re.search(rb"path=|size=|GNU\.sparse", data):
            self._records |= _records(data)

    def _member(self, header: bytes, kind: bytes, size: int) -> Member | None:
        records = self._records
        self._records = {}
        stored_name = _name(header, records)
        self._last = name = _clean(stored_name)
        if kind == _SPARSE or (records and any(record.startswith("GNU.sparse") for record in records)):
            raise ShardError(f"{self._name}: {name!r} is a sparse file. Pack the shard without --sparse.")
        if size > bounds.MEMBER_BYTES:
            raise ShardError(
                f"{self._name}: {name!r} claims {size:,} bytes, over the limit of {bounds.MEMBER_BYTES:,}. Split it."
            )
        if kind in _FILES and not stored_name.endswith("/"):
            return Member(name, self._at + BLOCK, size, self._archive, self._ours, _checksum(header))
        if kind not in (_HARD_LINK, _SYMBOLIC_LINK):
            return None
        target = records.get("linkpath") or _text(header[_LINK])
        if kind == _SYMBOLIC_LINK:
            target = posixpath.join(posixpath.dirname(name), target)
        return Member(name, 0, 0, self._archive, self._ours, link=_clean(target), hard=kind == _HARD_LINK)

    def _step(self, header: bytes) -> Member | None:
        """Takes in one header, and moves past its data. Raises ValueError if it is damaged."""
        if not _sound(header):
            raise ValueError("a wrong checksum")
        kind = header[_KIND]
        size = _number(header[SIZE])
        member = None
        if kind in _EXTENSIONS:
            self._extension(kind, size)
        else:
            size = int(self._records.get("size", size))
            if size < 0:
                raise ValueError("a negative size")
            member = self._member(header, kind, size)
            if kind in _WITHOUT_DATA:
                size = 0
        padding = -size % BLOCK
        self._at += BLOCK + size + padding
        return member

    def _skip_zeros(self) -> bytes:
        """Moves past the end of an archive, and gives the block after it."""
        start = self._at
        self._archive += 1
        header = _ZEROS
        while header == _ZEROS:
            self._at += BLOCK
            header = self._read(self._at, BLOCK)
        # A hole that a download left looks like the end of an archive, but a seal knows better.
        goes_on = len(header) == BLOCK and self._at < self._sealed_end
        if start < self._sealed_end - END_BYTES and (goes_on or self._at == self._sealed_end):
            raise self._broken("has zeros in place of members", start)
        return header

    def members(self) -> Iterator[Member]:
        while True:
            header = self._read(self._at, BLOCK)
            if header == _ZEROS:
                header = self._skip_zeros()
                if not header.strip(b"\0"):
                    return
            if len(header) < BLOCK:
                raise self._broken("is cut short, with no end-of-archive mark,", self._at)
            try:
                member = self._step(header)
            except ValueError as error:
                if self._at:
                    raise self._broken(f"has a damaged header ({error})", self._at) from None
                raise ShardError(
                    f"{self._name} is neither a tar nor a Parquet file. Make shards with `streambatch convert`."
                ) from None
            if member:
                yield member


def members(read: Callable[[int, int], bytes], name: str) -> Iterator[Member]:
    """The files and links of an archive. `read(offset, size)` is called with rising offsets, so a pipe will do."""
    return _Walk(read, name).members()


def with_links_followed(found: list[Member]) -> list[Member]:
    """Each link with the place of the data that it stands for. One that leads out of the archive stays a link."""
    if all(member.link is None for member in found):
        return found
    latest: dict[str, Member] = {}
    by_archive: dict[tuple[int, str], Member] = {}
    holders = []
    for member in found:
        holder = latest.get(member.link or "", member) if member.hard else member
        latest[member.name] = holder
        by_archive[member.archive, member.name] = holder
        holders.append(holder)
    followed = []
    for member, holder in zip(found, holders, strict=True):
        for _ in range(_LONGEST_CHAIN):
            if holder.link is None:
                break
            holder = by_archive.get((holder.archive, holder.link)) or latest.get(holder.link, holder)
        followed.append(holder._replace(name=member.name, archive=member.archive))
    return followed
