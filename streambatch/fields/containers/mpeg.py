"""Walks the frames of MPEG audio (MP3, and layers I and II) to find the files that it was joined from."""

import functools
import struct
from typing import NamedTuple

from streambatch.fields.containers.common import TAG_MARKS, after_tags, before_tags, starts_file
from streambatch.storage.files import Blob

_MPEG_1 = 3
_RATES = {_MPEG_1: (44_100, 48_000, 32_000), 2: (22_050, 24_000, 16_000), 0: (11_025, 12_000, 8000)}
_KILOBITS_1 = {  # By layer.
    1: (32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448),
    2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
}
_KILOBITS_2 = {
    1: (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    2: (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    3: (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_SIDE_BYTES_1 = {1: 17, 2: 32}  # By channels.
_SIDE_BYTES_2 = {1: 9, 2: 17}
_MONO = 3
_HEADER = 4
_XING_MARKS = (b"Xing", b"Info")
_XING_INITIALS = frozenset(mark[0] for mark in _XING_MARKS)
_XING_HAS_FRAMES = 1
_XING_HAS_BYTES = 2
_RUN = 4  # Frames in a row that junk does not spell by chance.


class Kind(NamedTuple):
    """What one stream cannot change."""

    rate: int
    channels: int
    frame_samples: int


class Stream(NamedTuple):
    start: int
    end: int
    kind: Kind
    length: int | None  # None under a Xing header, whose delays only the decoder knows.


class _Frame(NamedTuple):
    size: int
    kind: Kind
    xing_at: int  # Where a Xing header would be, after the side information.


class _Xing(NamedTuple):
    """The counts in a file's first frame. Each is 0 if it is left out."""

    frames: int  # Without this one.
    size: int


@functools.lru_cache(4096)
def _frame(header: bytes) -> _Frame | None:
    """None for no frame header, and for the free format, whose headers give no size."""
    if len(header) < _HEADER or header[0] != 0xFF or header[1] < 0xE0:
        return None
    version = header[1] >> 3 & 3
    layer = 4 - (header[1] >> 1 & 3)
    bitrate_code = header[2] >> 4
    rate_code = header[2] >> 2 & 3
    if version not in _RATES or layer == 4 or bitrate_code in (0, 15) or rate_code == 3:
        return None
    rate = _RATES[version][rate_code]
    kilobits = _KILOBITS_1 if version == _MPEG_1 else _KILOBITS_2
    bitrate = 1000 * kilobits[layer][bitrate_code - 1]
    padding = header[2] >> 1 & 1
    if layer == 1:
        samples = 384
        size = 4 * (samples // 32 * bitrate // rate + padding)
    else:
        samples = 576 if layer == 3 and version != _MPEG_1 else 1152
        size = samples // 8 * bitrate // rate + padding
    channels = 1 if header[3] >> 6 == _MONO else 2
    side_bytes = _SIDE_BYTES_1 if version == _MPEG_1 else _SIDE_BYTES_2
    return _Frame(size, Kind(rate, channels, samples), _HEADER + side_bytes[channels])


def is_frame(head: bytes) -> bool:
    return _frame(head[:_HEADER]) is not None


def _xing(data: bytes, at: int, frame: _Frame) -> _Xing | None:
    at += frame.xing_at
    if not data.startswith(_XING_MARKS, at) or at + 16 > len(data):
        return None
    flags, first, second = struct.unpack_from(">III", data, at + 4)
    if not flags & _XING_HAS_FRAMES:
        return _Xing(0, 0)
    return _Xing(first, second if flags & _XING_HAS_BYTES else 0)


def _starts_run(data: bytes, at: int) -> bool:
    first = _frame(data[at : at + _HEADER])
    if not first:
        return False
    for _ in range(_RUN):
        frame = _frame(data[at : at + _HEADER])
        if not frame or frame.kind != first.kind:
            return False
        at += frame.size
    return True


def next_run(data: bytes, at: int) -> int | None:
    """Where frames go on, past any tags and junk at `at`."""
    blob = Blob.of(data)
    at = after_tags(blob, at)
    if at == len(data) or starts_file(blob, at):
        return None
    frame = _frame(data[at : at + _HEADER])
    if frame and _xing(data, at, frame):
        return at
    while (at := data.find(b"\xff", at)) >= 0:
        if _starts_run(data, at):
            return at
        at += 1
    return None


def _walk(data: bytes, at: int, first: _Frame, most: int) -> tuple[int, int]:
    """The end and number of up to `most` whole frames from `at` that go on from `first`. This loop sets the pace."""
    sizes: dict[bytes, int] = {}
    xing_at = first.xing_at
    total = len(data)
    for count in range(most):
        header = data[at : at + _HEADER]
        size = sizes.get(header)
        if size is None:
            frame = _frame(header)
            if not frame or frame.kind != first.kind:
                return at, count
            size = sizes[header] = frame.size
        if at + size > total:
            return at, count
        if size > xing_at and data[at + xing_at] in _XING_INITIALS and data.startswith(_XING_MARKS, at + xing_at):
            return at, count
        at += size
    return at, most


def _stream(data: bytes, start: int, first: _Frame) -> Stream:
    """It ends where its Xing header says, at a tag or another such header, or where the kind of frame changes."""
    xing = _xing(data, start, first)
    most = xing.frames if xing and xing.frames else len(data)
    end, count = _walk(data, start + first.size, first, most)
    while count < most and not data.startswith(TAG_MARKS, end):
        resumed = next_run(data, end)  # Decoders skip junk.
        if resumed is None:
            break
        further, more = _walk(data, resumed, first, most - count)
        if not more:
            break
        end = further
        count += more
    if end > len(data):
        return Stream(start, len(data), first.kind, 0)
    return Stream(start, end, first.kind, None if xing else (count + 1) * first.kind.frame_samples)


def streams(data: bytes) -> list[Stream]:
    """None are found unless the data starts with a frame."""
    first = _frame(data[:_HEADER])
    xing = _xing(data, 0, first) if first else None
    if first and xing and xing.size and xing.size in (len(data), before_tags(Blob.of(data))):
        return [Stream(0, xing.size, first.kind, None)]
    found: list[Stream] = []
    start: int | None = 0
    while start is not None and (first := _frame(data[start : start + _HEADER])):
        found.append(_stream(data, start, first))
        start = next_run(data, found[-1].end)
    return found
