"""Reads tar headers. Python's tarfile is several times slower, and ends in silence on an archive that is cut."""

import posixpath
import re
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from streambatch.errors import ShardError
from streambatch.shards import bounds

BLOCK = 512
OURS = "STREAMBATCH.shard"  # A global PAX record in the tars that streambatch writes.

_ZEROS = bytes(BLOCK)


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    archive: int  # Counts the archives of a file that was joined with cat.
    link: str | None = None  # The member that holds its data.
    ours: str | None = None  # The latest OURS record.


def is_plain_tar(head: bytes) -> bool:
    """Whether these first 512 bytes are a tar header, whose name may begin like any other format."""
    return head[257:262] == b"ustar"


def _number(raw: bytes) -> int:
    try:
        return int(raw.rstrip(b" \0"), 8)
    except ValueError:
        return int.from_bytes(raw[1:], "big") if raw[0] == 0x80 else int(raw.partition(b"\0")[0].strip() or b"0", 8)


def _text(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="backslashreplace")


def _records(data: bytes) -> dict[str, str]:
    records, at = {}, 0
    while at < len(data) and data[at]:
        space = data.index(b" ", at)
        end = at + int(data[at:space])
        if not space < end <= len(data):
            raise ValueError("a PAX record has a wrong length")
        name, _, value = data[space + 1 : end - 1].partition(b"=")
        records[_text(name)], at = _text(value), end
    return records


def _sound(header: bytes) -> bool:
    # Adler-32 holds 1 + the sum of the bytes, modulo 65521, and is far faster than sum().
    total = (zlib.adler32(header) & 0xFFFF) - (zlib.adler32(header[148:156]) & 0xFFFF) + 8 * ord(" ")
    return (total - _number(header[148:156])) % 65521 == 0


def _clean(name: str) -> str:
    return posixpath.normpath(name).lstrip("/") if name[:1] in "./" or "/." in name or "//" in name else name


def members(read: Callable[[int, int], bytes], name: str) -> Iterator[Member]:
    """The files and links of an archive. `read(offset, size)` is called with rising offsets, so a pipe will do."""
    at, archive, ended, last, ours = 0, 0, False, "", None
    pending: dict[str, str] = {}

    def broken(what: str) -> ShardError:
        where = f"after {last!r}" if last else "before its first member"
        return ShardError(f"{name} {what} at byte {at:,}, {where}. Fetch or write the shard again.")

    while len(header := read(at, BLOCK)) == BLOCK:
        if header == _ZEROS:
            at, archive, ended = at + BLOCK, archive + (not ended), True
            continue
        kind = header[156:157]
        try:
            if not _sound(header):
                raise ValueError("a wrong checksum")
            size = _number(header[124:136])
            if kind in b"xgLKX":
                if not 0 <= size <= bounds.NAME_BYTES:
                    raise ValueError(f"an extended header of {size} bytes")
                if len(data := read(at + BLOCK, size)) < size:
                    raise broken("is cut short")
                if kind == b"g":
                    ours = _records(data).get(OURS, ours)
                elif kind in b"LK":
                    pending["path" if kind == b"L" else "linkpath"] = _text(data)
                elif re.search(rb"path=|size=|GNU\.sparse", data):
                    pending |= _records(data)
            elif (size := int(pending.get("size", size))) < 0:
                raise ValueError("a negative size")
        except ValueError as error:
            if not at:
                raise ShardError(
                    f"{name} is neither a tar nor a Parquet file. Make shards with `streambatch convert`."
                ) from None
            raise broken(f"has a damaged header ({error})") from None
        if kind not in b"xgLKX":
            last = pending.get("path") or _text(header[:100])
            if header[345] and header[257:263] == b"ustar\0" and "path" not in pending:
                last = f"{_text(header[345:500])}/{last}"
            last = _clean(last)
            if kind == b"S" or (pending and any(record.startswith("GNU.sparse") for record in pending)):
                raise ShardError(f"{name}: {last!r} is a sparse file. Pack the shard without --sparse.")
            if size > bounds.MEMBER_BYTES:
                raise ShardError(
                    f"{name}: {last!r} claims {size:,} bytes, over the limit of {bounds.MEMBER_BYTES:,}. Split it."
                )
            if kind in b"12":
                target = pending.get("linkpath") or _text(header[157:257])
                target = posixpath.join(posixpath.dirname(last), target) if kind == b"2" else target
                yield Member(last, 0, 0, archive, _clean(target), ours)
            elif kind in b"07\0" and not last.endswith("/"):
                yield Member(last, at + BLOCK, size, archive, None, ours)
            size *= kind not in b"123456"
            pending = {}
        at, ended = at + BLOCK + -(-size // BLOCK) * BLOCK, False
    if not ended or header.strip(b"\0"):
        raise broken("is cut short, with no end-of-archive mark,")
