"""AAC and whatever else only FFmpeg reads."""

import importlib.util
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from streambatch.arrays import Floats
from streambatch.errors import ExampleError, ShardError, need
from streambatch.fields import timeline
from streambatch.storage import bounds
from streambatch.storage.files import Blob

_ONLY_FFMPEG = re.compile(
    rb"....(?:ftyp|moov|mdat)|\xff[\xf0\xf1\xf8\xf9]|\x1aE\xdf\xa3"
    rb"|OggS.{24}(?:\x7fFLAC|Speex|\x80theora|fishead)",
    re.DOTALL,
)
_ALSO_FFMPEG = (b"RIFF", b"RF64", b"riff", b"caff", b"FORM", b"OggS")  # Not RIFX, whose samples it reads as noise.
_DRIFT = 0.1  # Seconds by which sound may stray from its times, as in FFmpeg's resampler. Less may be mere jitter.
_SAMPLE_BYTES = 4


class Measured(NamedTuple):
    length: int
    channels: int
    rate: int


def is_needed(head: bytes) -> bool:
    """Whether a file that starts so is of a kind that FFmpeg reads and libsndfile does not."""
    return _ONLY_FFMPEG.match(head) is not None


def may_help(head: bytes) -> bool:
    """Whether FFmpeg is at hand and knows more encodings than libsndfile in such a container."""
    return head.startswith(_ALSO_FFMPEG) and importlib.util.find_spec("av") is not None


def changes_midway(one: tuple[int, float], other: tuple[int, float]) -> ExampleError:
    """For two pairs of channels and rate."""
    channels, rate = one
    other_channels, other_rate = other
    return ExampleError(
        f"it is joined from unlike streams: {channels} channel(s) at {rate} Hz, "
        f"then {other_channels} at {other_rate} Hz. "
        "Store them as separate examples, or encode it again at one rate and channel count."
    )


def is_audio_only(blob: Blob) -> bool:
    """Whether a file has sound and no moving picture. Cover art does not count."""
    av = need("av", "video")
    try:
        with timeline.opened(blob.open()) as container:
            return bool(container.streams.audio) and not timeline.moving_pictures(container)
    except (av.FFmpegError, ValueError, OSError):
        return False


class _Piece(NamedTuple):
    """Decoded samples, and their place in the waveform."""

    frame: Any  # As planar floats.
    start: int  # Where they overlap the piece before, they replace it.
    end: int


def _placed(frames: Iterable[Any], picture_start: float | None) -> Iterator[_Piece]:
    """Sound alone is laid end to end. Beside a picture it goes by its times, so that the two stay in step."""
    origin = None
    end = 0
    for frame in frames:
        start = end
        if picture_start is not None and frame.time is not None:
            if origin is None:
                origin = min(picture_start, frame.time)
            due = max(round((frame.time - origin) * frame.sample_rate), 0)
            if end == 0 or abs(due - end) > _DRIFT * frame.sample_rate:
                start = due
        end = start + frame.samples
        yield _Piece(frame, start, end)


def _frames(container: Any) -> Iterator[Any]:
    to_float = need("av", "video").AudioResampler(format="fltp")
    first = None
    for frame in container.decode(audio=0):
        found = (frame.layout.nb_channels, frame.sample_rate)
        first = first or found
        if found != first:
            raise changes_midway(first, found)
        yield from to_float.resample(frame)


def _pieces(blob: Blob) -> Iterator[_Piece]:
    """Those of the first audio track."""
    av = need("av", "video")
    data = blob.view()
    try:
        with timeline.opened(io.BytesIO(data)) as container:
            if not container.streams.audio:
                raise ExampleError("it has no audio track. Remove it, or skip unreadable examples.")
            pictures = timeline.moving_pictures(container)
            picture_start = timeline.first_time(data, pictures[0]) if pictures else None
            yield from _placed(_frames(container), picture_start)
    except (av.FFmpegError, ValueError, OSError) as error:
        why = getattr(error, "strerror", None) or error
        raise ExampleError(f"it is not audio that can be decoded ({why}). Encode it again, as FLAC or WAV.") from None


def measure(blob: Blob) -> Measured:
    """Decodes it all, as no header tells what edit lists and decoder delays leave."""
    found = Measured(0, 0, 0)
    for frame, _, end in _pieces(blob):
        found = Measured(max(found.length, end), frame.layout.nb_channels, frame.sample_rate)
        if _SAMPLE_BYTES * found.length * found.channels > bounds.MEMBER_BYTES:
            raise ExampleError(f"it decodes to over {bounds.MEMBER_BYTES:,} bytes. Split it.")
    return found


def decode(blob: Blob, out: Floats) -> int:
    """Fills `out`, which is (samples, channels). Returns the samples found, and stops once they are too many."""
    done = 0
    stored = 0
    for frame, start, end in _pieces(blob):
        if frame.layout.nb_channels != out.shape[1]:
            raise ExampleError("its channels are not those in the index. Build the index again.")
        if end <= len(out):
            out[done:start] = 0
            out[start:end] = frame.to_ndarray().T
        done = max(done, end)
        stored += frame.samples
        if min(done, stored) > len(out):
            break
    if stored == len(out) != done:
        raise ShardError(
            "its sound was indexed without regard to the picture, with which it would be out of step. "
            "Run `streambatch index --force`."
        )
    return done
