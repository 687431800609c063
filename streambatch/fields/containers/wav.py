"""The layout of WAV files: RIFF, its big-endian twin RIFX, and RF64, which has 64-bit sizes."""

import struct
from typing import NamedTuple

import numpy as np

from streambatch.errors import ExampleError
from streambatch.fields.containers.common import MOST_CHUNKS, TAG_MARKS, cut, open_end
from streambatch.storage.files import Blob

MARKS = (b"RIFF", b"RIFX", b"RF64", b"BW64")
PCM = 1
FLOAT = 3
ALAW = 6
ULAW = 7
MPEG = (0x50, 0x55)
PLACEHOLDER = 0x7FFF0000  # Programs that write to a pipe put a size of 0, or one at least this large.
WRAP = 1 << 32

_EXTENSIBLE = 0xFFFE  # The real encoding then leads the subformat's GUID.
_CHUNK_HEADER = 8
_CHUNK_START = 48  # Enough for the longest `fmt ` chunk.
_SCAN_BYTES = 1 << 20


class Layout(NamedTuple):
    encoding: int
    channels: int
    rate: int
    byte_rate: int
    frame_bytes: int
    bits: int
    start: int  # Of the samples.
    size: int
    end: int  # Of the file. Another may follow.


def layout(blob: Blob, head: bytes) -> Layout | None:
    """None if the chunks do not lead to a format and then to samples."""
    big_endian = head.startswith(b"RIFX")
    chunk_header = ">4sI" if big_endian else "<4sI"
    file_size = struct.unpack_from(chunk_header, head)[1] + _CHUNK_HEADER
    fields = None
    wide_size = 0
    at = 12
    for _ in range(MOST_CHUNKS):
        chunk = head[at : at + _CHUNK_START] if at + _CHUNK_START <= len(head) else blob.read(at, _CHUNK_START)
        name, size = struct.unpack_from(chunk_header, chunk)
        at += _CHUNK_HEADER
        if name == b"fmt ":
            fields = struct.unpack_from(">HHIIHH" if big_endian else "<HHIIHH", chunk, _CHUNK_HEADER)
            if fields[0] == _EXTENSIBLE and not big_endian:
                fields = struct.unpack_from("<H", chunk, 32) + fields[1:]
        elif name == b"data" and fields:
            if wide_size and size == WRAP - 1:
                size = wide_size
            if at + size == blob.size:
                return Layout._make((*fields, at, size, blob.size))
            size, end = _extent(blob, at, size, file_size, exact=size == wide_size != 0)
            return Layout._make((*fields, at, size, end))
        elif name == b"ds64" and not head.startswith(b"RIF"):
            file_size, wide_size = struct.unpack_from("<QQ", chunk, _CHUNK_HEADER)
            file_size += _CHUNK_HEADER
        at += size + size % 2
    return None


def _extent(blob: Blob, start: int, size: int, file_size: int, *, exact: bool) -> tuple[int, int]:
    """The true size of the samples, and the file's end, where the declared size does not just reach that end."""
    held = blob.size - start
    if size > held and (exact or size < PLACEHOLDER):
        raise cut(size, held)
    if size > held:
        return _open_ended(blob, start)
    if not size:
        is_empty = file_size == blob.size and blob.read(start, 4).rstrip().isalnum()
        return (0, blob.size) if is_empty else _open_ended(blob, start)
    if not exact and held - size >= WRAP and (blob.size - file_size) % WRAP == 0:
        return size + (held - size) // WRAP * WRAP, blob.size  # Both sizes overflowed.
    end = start + size
    if end < file_size <= blob.size and not blob.read(end, 4).startswith(MARKS):
        end = file_size  # Chunks follow, and what they embed is no joined file.
    if not exact and size >= PLACEHOLDER and not _ends_at(blob, start + size + size % 2):
        return _open_ended(blob, start)  # The samples outgrew the placeholder.
    if blob.size - end >= PLACEHOLDER and not _ends_at(blob, end):
        raise ExampleError(
            f"its header declares {size:,} of its {held:,} bytes, so it is cut or too large for WAV's 32-bit sizes. "
            "Write it again, as RF64 or FLAC."
        )
    return size, end


def _ends_at(blob: Blob, at: int) -> bool:
    """Whether what lies at `at` is a chunk, a tag, another file or nothing, and so not more samples."""
    following = blob.read(at, _CHUNK_HEADER)
    if len(following) < _CHUNK_HEADER or following.startswith(MARKS + TAG_MARKS):
        return True
    name, size = struct.unpack("<4sI", following)
    return bool(name.rstrip().isalnum() and at + size <= blob.size)


def _open_ended(blob: Blob, start: int) -> tuple[int, int]:
    end = open_end(blob, start)
    return end - start, end


def is_padded(found: Layout) -> bool:
    """Whether the header gives four bytes to samples that need fewer."""
    in_four_bytes = found.frame_bytes == 4 * found.channels and found.byte_rate == found.rate * found.frame_bytes
    return in_four_bytes and found.encoding == PCM and 16 <= found.bits <= 24


def padded_side(samples: Blob, bits: int) -> str | None:
    """Which bits of each four bytes hold the sample, "high" or "low", or None if the rest is not padding.

    The standard says high and ALSA writes low, under the same header, so only the samples can tell.
    """
    high = True
    low = True
    for at in range(0, samples.size, _SCAN_BYTES):
        data = samples.read(at, _SCAN_BYTES)
        words = np.frombuffer(data, "<i4", len(data) // 4)
        high = high and not (words << bits).any()
        # Above a low sample are zeros or copies of its sign.
        low = low and bool((((words >> bits) == 0) | ((words >> (bits - 1)) == -1)).all())
        if not (high and low) and len(np.unique(words)) > 256:  # Sound, and so no accident.
            break
    if high:
        return "high"
    return "low" if low else None
