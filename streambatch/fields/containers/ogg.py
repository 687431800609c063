"""Finds the links of a chained Ogg file, of which libsndfile reads only the first."""

import struct

from streambatch.fields.containers.common import find, lacks_end, section
from streambatch.storage.files import Blob

MARK = b"OggS"

_PAGE = b"OggS\x00"
_FIRST_PAGE = b"OggS\x00\x02"
_LAST_PAGE = 4  # A flag.
_PAGE_HEADER = 27
_LARGEST_PAGE = _PAGE_HEADER + 255 + 255 * 255
_TAIL_BYTES = 1 << 14
_SEARCHED_WHOLE = 1 << 20


def _page_end(blob: Blob, at: int) -> int:
    page = blob.read(at, _PAGE_HEADER + 255)
    segments: int = struct.unpack_from("B", page, _PAGE_HEADER - 1)[0]
    return at + _PAGE_HEADER + segments + sum(page[_PAGE_HEADER : _PAGE_HEADER + segments])


def _is_one_stream(blob: Blob) -> bool:
    """Whether pages from all over a large blob have one serial number and rising page numbers.

    Links may share a serial number. Each place is at most half again the last, so that the count of a link
    which began between two of them has not yet caught up.
    """
    tail = blob.size - 2 * _LARGEST_PAGE
    if find(blob, _FIRST_PAGE, tail) is not None:
        return False
    serial, number = struct.unpack("<II", blob.read(14, 8))
    at = 0
    while at < tail:
        place = find(section(blob, 0, blob.size - _PAGE_HEADER), _PAGE, min(at + at // 2 + 1, tail))
        if place is None:
            return False
        found_serial, found_number = struct.unpack("<II", blob.read(place + 14, 8))
        if found_serial != serial or found_number <= number:
            return False
        number = found_number
        at = place
    return True


def stream_end(blob: Blob) -> int:
    """The end of the last page, as libsndfile takes a tag or junk after it for a cut. It raises for a real cut."""
    end = blob.size
    place = -1
    while place < 0:
        if end < _PAGE_HEADER:
            raise lacks_end()
        start = max(end - _TAIL_BYTES, 0)
        tail = blob.read(start, end - start)
        place = tail.rfind(_PAGE, 0, len(tail) - 1)
        end = start + len(_PAGE) if start else 0
    end = _page_end(blob, start + place)
    if end > blob.size or not tail[place + len(_PAGE)] & _LAST_PAGE:
        raise lacks_end()
    return end


def stream_starts(blob: Blob) -> list[int]:
    starts = [0]
    if blob.size >= _SEARCHED_WHOLE and _is_one_stream(blob):
        return starts
    at = _page_end(blob, 0)
    while (place := find(blob, _FIRST_PAGE, at)) is not None:
        if place > at:  # First pages side by side open streams that play at once, such as sound and picture.
            starts.append(place)
        at = _page_end(blob, place)
    return starts
