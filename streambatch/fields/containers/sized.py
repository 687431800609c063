"""Where a file ends by its own header, in the containers that only a library decodes.

Those libraries pass over a cut end and a joined file in silence, or play the latter's header as samples.
"""

import re
import struct
from collections.abc import Callable

from streambatch.errors import ExampleError
from streambatch.fields.containers.common import MOST_CHUNKS, cut, find_file, next_file, open_end
from streambatch.fields.containers.gaps import next_audio
from streambatch.storage.files import Blob

MATROSKA = b"\x1aE\xdf\xa3"

_UNKNOWN_32 = 2**32 - 1
_UNKNOWN_AIFF = range(0x7F000000, 0x7F001000)  # What SoX writes to a pipe. FFmpeg writes 0.
_UNKNOWN_64 = 2**62  # Programs that write to a pipe put a size at least this large.
_W64_HEADER = 40
_W64_CHUNK_HEADER = 24
_CAF_CHUNK_HEADER = 12
_SPHERE_HEADER = 1024
_SEGMENT = b"\x18S\x80g"
_NEEDED_BOXES = (b"mdat", b"moov", b"moof")


def _held(blob: Blob, end: int) -> int:
    if end > blob.size:
        raise cut(end, blob.size)
    return end


def _up_to_next(blob: Blob, at: int) -> int:
    """For containers whose decoder needs what follows the samples, and ignores junk."""
    return next_audio(blob, at) or blob.size


def is_piped_aiff(blob: Blob) -> bool:
    size = int.from_bytes(blob.read(4, 4))
    return not size or size in _UNKNOWN_AIFF


def _aiff(blob: Blob) -> int:
    if is_piped_aiff(blob):
        return open_end(blob, 8)
    (size,) = struct.unpack(">I", blob.read(4, 4))
    end = _up_to_next(blob, size + 8)
    if end > _UNKNOWN_32 + 8:
        raise ExampleError(f"its {end:,} bytes are too many for AIFF's 32-bit sizes. Write it as RF64 or FLAC.")
    return end


def _au(blob: Blob) -> int:
    start, size = struct.unpack(">II", blob.read(4, 8))
    if size in (0, _UNKNOWN_32):
        return open_end(blob, min(start, blob.size))
    if blob.size > start + _UNKNOWN_32 and next_file(blob, start + size) is None:
        raise ExampleError(f"its {blob.size:,} bytes are too many for AU's 32-bit size. Write it as RF64 or FLAC.")
    return _held(blob, start + size)


def _caf(blob: Blob) -> int:
    at = 8
    for _ in range(MOST_CHUNKS):
        name, size = struct.unpack(">4sQ", blob.read(at, _CAF_CHUNK_HEADER))
        at += _CAF_CHUNK_HEADER + size
        if name == b"data":
            if size >= _UNKNOWN_64:
                return open_end(blob, at - size)
            return _up_to_next(blob, _held(blob, at))
    return blob.size


def _w64(blob: Blob) -> int:
    at = _W64_HEADER
    for _ in range(MOST_CHUNKS):
        name, size = struct.unpack("<4s12xQ", blob.read(at, _W64_CHUNK_HEADER))
        if name == b"data" and blob.read(at + _W64_CHUNK_HEADER, 4) == b"riff":
            raise ExampleError("it is W64 written to a pipe, with headers among its samples. Write it to a file.")
        if not _W64_CHUNK_HEADER < size < _UNKNOWN_64:
            break
        if name == b"data":
            # Some writers count padding to eight bytes that they never write.
            return blob.size if 0 < at + size - blob.size < 8 else _held(blob, at + size)
        at += size + -size % 8
    return blob.size


def _sphere(blob: Blob) -> int:
    stated = re.match(rb"NIST_1A\s+(\d{1,7})\s", blob.read(0, 32))
    start = int(stated[1]) if stated else _SPHERE_HEADER
    header = blob.read(0, start).partition(b"end_head")[0]
    if packing := re.search(rb"embedded-([a-z]+)", header):
        raise ExampleError(
            f"it is SPHERE audio compressed with {packing[1].decode()}, which cannot be decoded here. "
            "Convert it first, with `sph2pipe -f wav` or ffmpeg."
        )
    size = 1
    for name in (b"sample_count", b"channel_count", b"sample_n_bytes"):
        number = re.search(name + rb"\s+-\w+\s+(\d{1,18})", header)
        if not number or not int(number[1]):
            return open_end(blob, min(start, blob.size))
        size *= int(number[1])
    return _held(blob, start + size)


def _mp4(blob: Blob) -> int:
    at = 0
    while at + 16 <= blob.size:
        size, name, wide_size = struct.unpack(">I4sQ", blob.read(at, 16))
        if at and name == b"ftyp":
            return at
        if size == 1:
            size = wide_size
        if name in _NEEDED_BOXES:
            _held(blob, at + size)
        if size < 8 or at + size > blob.size:  # The last box, a tag or junk.
            return _up_to_next(blob, max(at, 8))
        at += size
    return blob.size


def _element(blob: Blob, at: int) -> tuple[int, int | None]:
    """The start and size of a Matroska element with a four-byte ID. Live streams state no size."""
    (first,) = struct.unpack("B", blob.read(at + 4, 1))
    width = 9 - first.bit_length()
    unknown = 2 ** (7 * width) - 1
    size = int.from_bytes(blob.read(at + 4, width)) & unknown
    return at + 4 + width, None if size == unknown else size


def _matroska(blob: Blob) -> int:
    start, size = _element(blob, 0)
    segment = start + (size or 0)
    if blob.read(segment, 4) == _SEGMENT:
        start, size = _element(blob, segment)
        if size:
            return _up_to_next(blob, _held(blob, start + size))
    return find_file(blob, MATROSKA, start) or blob.size


_ENDS: dict[bytes, Callable[[Blob], int]] = {
    b"FORM": _aiff,
    b".snd": _au,
    b"caff": _caf,
    b"riff": _w64,
    b"NIST": _sphere,
    MATROSKA: _matroska,
}


def file_end(blob: Blob, head: bytes) -> int:
    """The end of what the decoder should see of the blob's first file. It raises if that file is cut."""
    if head[4:8] == b"ftyp":
        return _mp4(blob)
    end = _ENDS.get(head[:4])
    return end(blob) if end else blob.size
