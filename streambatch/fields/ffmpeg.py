"""AAC and whatever else only FFmpeg reads."""

import importlib.util
import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from streambatch.arrays import Floats
from streambatch.errors import ExampleError, need
from streambatch.storage import bounds
from streambatch.storage.files import Blob

# Naming the demuxers keeps a playlist in disguise from opening other files or URLs.
_DEMUXERS = "mov,mp4,m4a,aac,matroska,webm,ogg,flac,wav,w64,caf,aiff"
_ONLY_FFMPEG = re.compile(
    rb"....(?:ftyp|moov|mdat)|\xff[\xf0\xf1\xf8\xf9]|\x1aE\xdf\xa3"
    rb"|OggS.{24}(?:\x7fFLAC|Speex|\x80theora|fishead)",
    re.DOTALL,
)
_ALSO_FFMPEG = (b"RIFF", b"RF64", b"riff", b"caff", b"FORM", b"OggS")  # Not RIFX, whose samples it reads as noise.
_PICTURES = ("mjpeg", "png", "bmp")  # The codecs of cover art.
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


def _container(av: Any, file: Any) -> Any:
    return av.open(file, options={"format_whitelist": _DEMUXERS}, metadata_errors="replace")


def is_audio_only(blob: Blob) -> bool:
    """Whether a file has sound and no moving picture. Cover art does not count."""
    av = need("av", "video")
    try:
        with _container(av, blob.open()) as container:
            moving = [own for own in container.streams.video if own.codec.name not in _PICTURES or own.frames > 1]
            return bool(container.streams.audio) and not moving
    except (av.FFmpegError, ValueError, OSError):
        return False


def _frames(blob: Blob) -> Iterator[Any]:
    """The frames of the first audio track, as planar floats."""
    av = need("av", "video")
    try:
        with _container(av, io.BytesIO(blob.view())) as container:
            if not container.streams.audio:
                raise ExampleError("it has no audio track. Remove it, or skip unreadable examples.")
            to_float = av.AudioResampler(format="fltp")
            first = None
            for frame in container.decode(audio=0):
                found = (frame.layout.nb_channels, frame.sample_rate)
                first = first or found
                if found != first:
                    raise changes_midway(first, found)
                yield from to_float.resample(frame)
    except (av.FFmpegError, ValueError, OSError) as error:
        why = getattr(error, "strerror", None) or error
        raise ExampleError(f"it is not audio that can be decoded ({why}). Encode it again, as FLAC or WAV.") from None


def measure(blob: Blob) -> Measured:
    """Decodes it all, as no header tells what edit lists and decoder delays leave."""
    found = Measured(0, 0, 0)
    for frame in _frames(blob):
        found = Measured(found.length + frame.samples, frame.layout.nb_channels, frame.sample_rate)
        if _SAMPLE_BYTES * found.length * found.channels > bounds.MEMBER_BYTES:
            raise ExampleError(f"it decodes to over {bounds.MEMBER_BYTES:,} bytes. Split it.")
    return found


def decode(blob: Blob, out: Floats) -> int:
    """Fills `out`, which is (samples, channels). Returns the samples found, and stops once they are too many."""
    done = 0
    for frame in _frames(blob):
        if frame.layout.nb_channels != out.shape[1]:
            raise ExampleError("its channels are not those in the index. Build the index again.")
        end = done + int(frame.samples)
        if end > len(out):
            return end
        out[done:end] = frame.to_ndarray().T
        done = end
    return done
