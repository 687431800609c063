"""FLAC's stream information, and the signs that more than one stream is in a blob."""

import struct
from typing import NamedTuple

from streambatch.fields.containers.common import MOST_CHUNKS, find_file
from streambatch.storage.files import Blob

MARK = b"fLaC"
HEAD_BYTES = 42  # The mark and STREAMINFO.

_LAST_BLOCK = 1 << 31
_TAIL_BYTES = 1 << 12  # Beyond the last frame: room for small tags.
_FIXED_BLOCK_SYNC = b"\xff\xf8"


class StreamInfo(NamedTuple):
    length: int  # 0 if it was written to a pipe.
    channels: int
    rate: int
    bits: int
    smallest_block: int  # In samples.
    largest_block: int
    largest_frame: int  # In bytes. 0 if unknown.


def stream_info(head: bytes) -> StreamInfo:
    smallest_block, largest_block, frames, packed = struct.unpack_from(">HHxxIQ", head, 8)
    length = packed & 2**36 - 1
    bits = (packed >> 36 & 31) + 1
    channels = (packed >> 41 & 7) + 1
    return StreamInfo(length, channels, packed >> 44, bits, smallest_block, largest_block, frames & 0xFFFFFF)


def is_oversize(blob: Blob, info: StreamInfo) -> bool:
    """Whether the blob is larger than the declared frames can be. That shows most joins, and seldom takes a read."""
    frames = -(-info.length // (info.smallest_block or 1))
    spare = blob.size - frames * _frame_bound(info)
    return spare > HEAD_BYTES and spare > _metadata_end(blob)


def _metadata_end(blob: Blob) -> int:
    at = len(MARK)
    for _ in range(MOST_CHUNKS):
        header = int.from_bytes(blob.read(at, 4))
        at += 4 + (header & 0xFFFFFF)
        if header & _LAST_BLOCK or at >= blob.size:
            break
    return at


def _frame_bound(info: StreamInfo) -> int:
    return info.largest_frame or info.largest_block * info.channels * (info.bits + 1) // 8 + 64


def ends_as_declared(blob: Blob, info: StreamInfo) -> bool:
    """Whether the last declared frame is at the blob's end. Frames of varying length are not numbered, so they pass."""
    if info.smallest_block != info.largest_block or not info.largest_block:
        return True
    number = (info.length - 1) // info.largest_block
    if not 0 <= number <= 0x10FFFF:
        return True
    coded = chr(number).encode("utf-8", "surrogatepass")  # Frame numbers are coded as UTF-8 codes characters.
    tail = blob.read(max(blob.size - _frame_bound(info) - _TAIL_BYTES, 0))
    place = tail.find(_FIXED_BLOCK_SYNC)
    while place >= 0 and not tail.startswith(coded, place + 4):
        place = tail.find(_FIXED_BLOCK_SYNC, place + 1)
    return place >= 0


def stream_starts(blob: Blob) -> list[int]:
    """Reads all of the blob."""
    starts = [0]
    while (place := find_file(blob, MARK, starts[-1] + HEAD_BYTES)) is not None:
        starts.append(place)
    return starts
