"""What the parsers of audio containers share: searching a blob, skipping tags, and finding a joined file."""

import re
import struct

from streambatch.errors import ExampleError
from streambatch.storage.files import Blob

MOST_CHUNKS = 1000  # Before the samples of one file.
TAG_MARKS = (b"ID3", b"APETAGEX", b"TAG")

_FIRST_BLOCK = 1 << 13
_LARGEST_BLOCK = 1 << 20
_LONGEST_GAP = 1 << 16  # Of unknown bytes between two joined files.
_LONGEST_PIECE = 64 << 20  # Of joined ones with no declared size. Searching gigabytes would take seconds.
_ID3_HEADER = 10  # Also the size of its footer.
_ID3_HAS_FOOTER = 0x10
_ID3V1_BYTES = 128
_APE_HEADER = 32
_APE_IS_HEADER = 1 << 29
_FILE_START = re.compile(
    rb"(?:RIF[FX]|RF64|BW64)....WAVE|riff\x2e\x91\xcf\x11|fLaC[\x00\x80]\x00\x00\x22|OggS\x00\x02|FORM....AIF[FC]"
    rb"|caff\x00\x01|\.snd\x00\x00|NIST_1A\n|\x00\x00\x00.ftyp|\x1aE\xdf\xa3.{1,8}B\x86",
    re.DOTALL,
)


def cut(declared: int, held: int) -> ExampleError:
    return ExampleError(
        f"the audio is cut: its header declares {declared:,} bytes and it has {held:,}. Copy or encode it again."
    )


def lacks_end() -> ExampleError:
    return ExampleError("the audio is cut: its end is missing. Copy or encode it again.")


def section(blob: Blob, start: int, end: int | None = None) -> Blob:
    end = blob.size if end is None else min(end, blob.size)
    return Blob(blob.source, blob.offset + start, max(end - start, 0))


def find(blob: Blob, mark: bytes, start: int = 0) -> int | None:
    """Where `mark` next occurs. The blocks grow, so a near one costs little and a far one takes little memory."""
    block = _FIRST_BLOCK
    while start < blob.size:
        place = blob.read(start, block + len(mark) - 1).find(mark)
        if place >= 0:
            return start + place
        start += block
        block = min(8 * block, _LARGEST_BLOCK)
    return None


def starts_file(blob: Blob, at: int) -> bool:
    return _FILE_START.match(blob.read(at, 16)) is not None


def find_file(blob: Blob, mark: bytes, start: int) -> int | None:
    """Where the next file that begins with `mark` is. Samples may spell a short mark, so more is checked."""
    while (place := find(blob, mark, start)) is not None:
        if starts_file(blob, place):
            return place
        start = place + 1
    return None


def _tag_bytes(head: bytes) -> int:
    """The size of the tag that starts with these bytes, or 0."""
    if head.startswith(b"ID3") and len(head) >= _ID3_HEADER:
        size = 0
        for byte in head[6:_ID3_HEADER]:
            size = size << 7 | byte & 0x7F
        if head[3] == 4 and head[5] & _ID3_HAS_FOOTER:
            size += _ID3_HEADER
        return _ID3_HEADER + size
    if head.startswith(b"APETAGEX") and len(head) >= _APE_HEADER:
        size, _, flags = struct.unpack_from("<III", head, 12)
        return _APE_HEADER + size if flags & _APE_IS_HEADER else _APE_HEADER
    return _ID3V1_BYTES if head.startswith(b"TAG") else 0


def after_tags(blob: Blob, at: int) -> int:
    """The place after the ID3 and APE tags at `at`, if there are any."""
    while size := _tag_bytes(blob.read(at, _APE_HEADER)):
        at += size
    return min(at, blob.size)


def before_tags(blob: Blob) -> int:
    """Where the ID3v1 and APE tags at the end begin, for samples that have no declared end."""
    end = blob.size
    if end >= _ID3V1_BYTES and blob.read(end - _ID3V1_BYTES, 3) == b"TAG":
        end -= _ID3V1_BYTES
    if end >= _APE_HEADER and (footer := blob.read(end - _APE_HEADER, _APE_HEADER)).startswith(b"APETAGEX"):
        (size,) = struct.unpack_from("<I", footer, 12)
        end = max(end - size, 0)
        if end >= _APE_HEADER and blob.read(end - _APE_HEADER, 8) == b"APETAGEX":
            end -= _APE_HEADER
    return end


def open_end(blob: Blob, start: int) -> int:
    """The end of samples that were written to a pipe: at the next file of the same kind, less any tags."""
    following = find_file(section(blob, 0, start + _LONGEST_PIECE), blob.read(0, 4), start)
    return start + before_tags(section(blob, start, following))


def next_file(blob: Blob, at: int) -> int | None:
    """Where a further audio file starts, past any tags and junk at `at`."""
    at = after_tags(blob, at)
    if starts_file(blob, at):
        return at
    found = _FILE_START.search(blob.read(at, _LONGEST_GAP))
    return at + found.start() if found else None
