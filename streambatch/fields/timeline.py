"""The one clock of a clip's picture and sound. It starts with whichever of them starts first, as in a player."""

import io
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from streambatch.arrays import Floats, Ints
from streambatch.errors import ExampleError, need

# Naming the demuxers keeps a playlist in disguise from opening other files or URLs.
_DEMUXERS = "mov,mp4,m4a,aac,matroska,webm,avi,ogg,flac,wav,w64,caf,aiff"
_PICTURES = ("mjpeg", "png", "bmp")  # The codecs of cover art.
_ROUNDING = 0.002  # Seconds. Matroska rounds times and durations to milliseconds.
_TIE = 1e-6  # Of a frame, so that errors in the last digit settle no tie.


def opened(file: Any) -> Any:
    """A container of PyAV's."""
    return need("av", "video").open(file, options={"format_whitelist": _DEMUXERS}, metadata_errors="replace")


def _moves(stream: Any) -> bool:
    if stream.codec_context is None or stream.codec_context.name not in _PICTURES:
        return True
    return bool(stream.frames > 1 if stream.frames else stream.average_rate)  # Matroska does not count frames.


def moving_pictures(container: Any) -> list[Any]:
    """The video tracks that are not cover art."""
    return list(filter(_moves, container.streams.video))


class Shown(NamedTuple):
    """When a stored frame is on screen, in seconds."""

    time: float | None
    duration: float


def shown_frames(container: Any, stream: Any) -> Iterator[tuple[Any, Shown]]:
    """A track's frames, in the order in which they are played."""
    durations = {}  # Only newer versions of PyAV give those of frames.
    for packet in container.demux(stream):
        if container.format.name == "avi":  # It stores only the order of decoding, and FFmpeg's guess is a frame late.
            packet.pts = packet.dts
        durations[packet.pts] = float((packet.duration or 0) * stream.time_base)
        for frame in packet.decode():
            yield frame, Shown(frame.time, durations.get(frame.pts, 0))


def first_time(data: bytes | memoryview, stream: Any) -> float | None:
    """When a track starts, if it can be decoded. Headers do not tell what edit lists and decoder delays leave."""
    av = need("av", "video")
    if stream.codec_context is None:
        return None
    with opened(io.BytesIO(data)) as container:
        try:
            frames = shown_frames(container, container.streams[stream.index])
            return next((shown.time for _, shown in frames), None)
        except av.FFmpegError:  # The other track can still be read.
            return None


class Timeline(NamedTuple):
    """A clip's picture, in frames at its own rate since the start of the clip."""

    rate: float
    starts: Floats  # Of each stored frame.
    end: float

    @staticmethod
    def of(shown: Sequence[Shown], stream: Any, sound_start: float | None) -> "Timeline":
        # In AVI the frames come in order, but their times do not.
        times = np.sort([time for time, _ in shown if time is not None])
        rate = _rate(stream, times)
        if len(times) < len(shown):  # With no times, the rate is all there is.
            return Timeline(rate, np.arange(len(shown), dtype=float), len(shown))
        end = times[-1] + (shown[-1].duration or 1 / rate)
        places = (np.append(times, end) - times[0]) * rate
        whole = np.rint(places)
        places = np.where(abs(places - whole) <= _ROUNDING * rate, whole, places)
        if sound_start is not None:
            places += max(times[0] - sound_start, 0) * rate
        return Timeline(rate, places[:-1], float(places[-1]))

    @property
    def length(self) -> int:
        """The frames at its own rate."""
        return max(math.floor(self.end + 0.5 + _TIE), 1)

    def picks(self, rate: float, count: int) -> Ints:
        """The stored frame that is on screen at each step of this rate. The first one stands for all before it."""
        step = self.rate / rate
        middles = np.arange(count) * step + min(step, 1) / 2
        return np.maximum(np.searchsorted(self.starts, middles - _TIE) - 1, 0)


def _rate(stream: Any, times: Floats) -> float:
    """What the file declares, or else the mean."""
    if stream.average_rate:
        return float(stream.average_rate)
    if len(times) and times[-1] > times[0]:
        return float((len(times) - 1) / (times[-1] - times[0]))
    if stream.guessed_rate:
        return float(stream.guessed_rate)
    raise ExampleError("its frames have neither a rate nor times. Encode it again.")
