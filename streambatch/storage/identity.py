"""Hashes that tell one shard's bytes from another's, from the cheapest to the one that reads everything.

A shard that streambatch writes carries a *seal* near one end: a hash of its contents, and their size. So the two ends
of a sealed shard stand for all of it, wherever it was copied to.
"""

import re
from collections.abc import Iterable
from typing import Any, Protocol

import xxhash

SMALL_BYTES = 16 << 20  # Up to this size, `sampled_hash` covers every byte.

_SAMPLE_BYTES = 32 << 10
_SAMPLES = 64
_READ_BYTES = 8 << 20
_SEAL = re.compile(rb"streambatch-seal:[0-9a-f]{32}:([0-9a-f]{16})")
_PARQUET_TRAILER = 8  # The footer's length, and the magic bytes.


class Readable(Protocol):
    size: int

    def read(self, offset: int, size: int) -> Any: ...


def seal(contents: xxhash.xxh3_128, size: int) -> str:
    """`size` is that of a whole tar, or of a Parquet file without its footer. All seals are equally long."""
    return f"streambatch-seal:{contents.hexdigest()}:{size:016x}"


def sealed_size(data: bytes) -> int | None:
    """The size in the last seal among these bytes."""
    sizes = _SEAL.findall(data)
    return int(sizes[-1], 16) if sizes else None


def _piece(file: Readable, start: int, size: int) -> Any:
    return file.read(start, min(size, file.size - start))


def _tail_start(file: Readable) -> int:
    return max(file.size - _SAMPLE_BYTES, 0)


def is_sealed(file: Readable) -> bool:
    """False also if another program has added or removed examples and left the seal in."""
    head = bytes(_piece(file, 0, _SAMPLE_BYTES))
    if not head.startswith(b"PAR1"):
        return sealed_size(head) == file.size
    tail = bytes(_piece(file, _tail_start(file), _SAMPLE_BYTES))
    footer = int.from_bytes(tail[-_PARQUET_TRAILER:][:4], "little")
    return sealed_size(tail) == file.size - footer - _PARQUET_TRAILER


def _hash(file: Readable, starts: Iterable[int], size: int) -> str:
    hasher = xxhash.xxh3_128()
    for start in starts:
        hasher.update(_piece(file, start, size))
    return hasher.hexdigest()


def ends_hash(file: Readable) -> str:
    return _hash(file, sorted({0, _tail_start(file)}), _SAMPLE_BYTES)


def whole_hash(file: Readable) -> str:
    return _hash(file, range(0, file.size, _READ_BYTES), _READ_BYTES)


def sampled_hash(file: Readable) -> str:
    if file.size <= SMALL_BYTES:
        return whole_hash(file)
    return _hash(file, range(0, file.size, file.size // _SAMPLES), _SAMPLE_BYTES)


def content_hash(file: Readable) -> str:
    """Equal for two files only if they hold the same examples."""
    return ends_hash(file) if is_sealed(file) else whole_hash(file)
