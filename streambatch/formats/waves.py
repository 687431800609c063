"""Decoded audio that is given as an array, and its encoding as a file."""

import io
import math
import struct
import zlib
from typing import Any, NamedTuple

import numpy as np
import soundfile

from streambatch.arrays import Ints
from streambatch.errors import ExampleError

_USUAL_CHANNELS = 8  # An axis no longer than this could as well hold channels as time.
_MOST_CHANNELS = 1024  # libsndfile's limit.
_FLAC_CHANNELS, _FLAC_RATE = 8, 655_350
_IEEE_FLOAT = 3
_WRITE_FRAMES = 1 << 16  # libvorbis overflows its stack on long writes.
_FORMATS: dict[str, tuple[str, str | None]] = {
    "flac": ("FLAC", "PCM_16"),
    "wav": ("WAV", "PCM_16"),
    "mp3": ("MP3", None),
    "opus": ("OGG", "OPUS"),
    "ogg": ("OGG", "VORBIS"),
}


class Wave(NamedTuple):
    """Decoded audio: (samples,) or (samples, channels)."""

    samples: Ints
    rate: int

    @property
    def channels(self) -> int:
        return math.prod(self.samples.shape[1:])


def has_scale(dtype: np.dtype[Any]) -> bool:
    """Whether a type alone says how loud its samples are. Wide integers often hold 16-bit or 24-bit values."""
    return dtype.kind == "f" or (dtype.kind in "iu" and dtype.itemsize <= 2)


def _shows_scale(samples: Ints) -> bool:
    """Whether wide integers can only be meant at the full scale of their type."""
    signed = samples.dtype.kind == "i"
    if samples.itemsize != 4:
        return signed and not samples.any()
    if not signed:
        return bool(samples.max() >= 2**24)
    beyond_24_bits = samples.max() > 2**23 or samples.min() < -(2**23)
    shifted_16_bits = not (samples & 0xFFFF).any()
    return bool(beyond_24_bits or shifted_16_bits)


def _time_first(samples: Ints) -> Ints:
    """Libraries differ in which axis holds the channels. It is the shorter one."""
    shorter, longer = sorted(samples.shape)
    if not shorter:
        return samples.reshape(0, longer if 0 < longer <= _USUAL_CHANNELS else 1)
    if longer > 1 and (shorter == longer or longer <= _USUAL_CHANNELS or shorter > _MOST_CHANNELS):
        raise ExampleError(
            f"its samples have shape {samples.shape}, which does not tell the channels from time. "
            "Store it as the bytes of an audio file."
        )
    return samples.T if len(samples) == shorter else samples


def as_frames(given: Any) -> Ints:
    """Samples as a view with time first. Raises ExampleError if their layout or scale would be a guess."""
    try:
        samples = np.asarray(given.numpy(force=True) if hasattr(given, "requires_grad") else given)
    except (ValueError, TypeError) as error:
        raise ExampleError(f"its samples are no array ({error}). Give float32 channels of one length.") from None
    if samples.dtype.kind not in "fiu" or samples.ndim not in (1, 2):
        raise ExampleError(
            f"its samples are {samples.dtype} of shape {samples.shape}. Give numbers with no nulls, "
            "on an axis of time and at most one of channels."
        )
    if samples.size and not has_scale(samples.dtype) and not _shows_scale(samples):
        raise ExampleError(
            f"its samples are {samples.dtype} from {samples.min()} to {samples.max()}, which does not tell their "
            "full scale. Store them as int16 if they are 16-bit, or as floats from -1 to 1."
        )
    return _time_first(samples) if samples.ndim == 2 else samples


def as_rate(given: Any) -> int:
    rate = given.item() if getattr(given, "shape", None) == () else given
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 < rate < 2**31 or rate % 1:
        raise ExampleError(f"its sampling rate is {given!r}. Store the rate with the samples, as a whole number of Hz.")
    return int(rate)


def as_wave(samples: Any, rate: Any) -> Wave:
    return Wave(as_frames(samples), as_rate(rate))


def _floats(samples: Ints) -> Ints:
    if samples.dtype.kind != "f":
        unsigned = samples.dtype.kind == "u"
        samples = samples / np.float32(2 ** (8 * samples.itemsize - 1))
        if unsigned:
            samples -= 1
    return samples.astype(np.float32, copy=False)


def float_wav(wave: Wave) -> bytes:
    """A WAV of floats. Indexes hold its size, so it is not left to a library whose versions may differ."""
    data = _floats(wave.samples).astype("<f4", copy=False).tobytes()
    frame = 4 * wave.channels
    try:
        about = struct.pack("<HHIIHH", _IEEE_FLOAT, wave.channels, wave.rate, wave.rate * frame, frame, 32)
        chunks = struct.pack("<4s4sI16s4sI", b"WAVE", b"fmt ", len(about), about, b"data", len(data))
        return struct.pack("<4sI", b"RIFF", len(chunks) + len(data)) + chunks + data
    except struct.error:
        raise ExampleError("its samples or their rate are too large for a WAV file. Split or resample it.") from None


def encode_wave(wave: Wave, codec: str | None = None) -> bytes:
    """By default FLAC if that loses nothing, else WAV of floats."""
    samples = _floats(wave.samples)
    steps = np.rint(samples * 32768).clip(-32768, 32767)
    if codec is None:
        fits_flac = len(samples) and wave.channels <= _FLAC_CHANNELS and wave.rate <= _FLAC_RATE
        container, subtype = _FORMATS["flac"] if fits_flac and (steps == samples * 32768).all() else ("WAV", "FLOAT")
    else:
        container, subtype = _FORMATS[codec]
    if subtype == "PCM_16":
        samples = steps.astype(np.int16)
    out = io.BytesIO()
    try:
        with soundfile.SoundFile(out, "w", wave.rate, wave.channels, subtype, format=container) as audio:
            for low in range(0, len(samples), _WRITE_FRAMES):
                audio.write(samples[low : low + _WRITE_FRAMES])
    except (soundfile.SoundFileError, ValueError) as error:
        raise ExampleError(
            f"it cannot be encoded as {codec or container} at {wave.rate} Hz ({error}). Choose another rate or codec."
        ) from None
    return _repeatable(out.getvalue())


def _repeatable(data: bytes) -> bytes:
    """Without what libsndfile takes from the clock: the time in a WAV's PEAK chunk, and an Ogg serial number."""
    if data.startswith(b"RIFF") and (at := data.find(b"PEAK", 0, 100)) > 0:
        return data[: at + 12] + bytes(4) + data[at + 16 :]
    if not data.startswith(b"OggS"):
        return data
    pages, at, mirror = [], 0, bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
    while at < len(data):
        end = at + 27 + data[at + 26] + sum(data[at + 27 : at + 27 + data[at + 26]])
        page = bytearray(data[at:end])
        page[14:18], page[22:26] = b"\1\0\0\0", bytes(4)
        # Ogg's CRC is zlib's with the bits of each byte mirrored, and no inversions.
        page[22:26] = (zlib.crc32(page.translate(mirror), 0xFFFFFFFF) ^ 0xFFFFFFFF).to_bytes(4, "big").translate(mirror)
        pages.append(page)
        at = end
    return b"".join(pages)
