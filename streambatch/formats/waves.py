"""Decoded audio that is given as an array, and its encoding as a file."""

import io
import math
import struct
import zlib
from typing import Any, Literal, NamedTuple

import numpy as np
import soundfile

from streambatch.arrays import AnyArray, Floats
from streambatch.errors import ExampleError

Codec = Literal["flac", "wav", "opus", "mp3", "ogg"]


class _Encoding(NamedTuple):
    """In libsndfile's words."""

    container: str
    subtype: str | None


CODECS = {
    "flac": _Encoding("FLAC", "PCM_16"),
    "wav": _Encoding("WAV", "PCM_16"),
    "opus": _Encoding("OGG", "OPUS"),
    "mp3": _Encoding("MP3", None),
    "ogg": _Encoding("OGG", "VORBIS"),
}

_FLOAT_WAV = _Encoding("WAV", "FLOAT")
_USUAL_CHANNELS = 8  # An axis no longer than this could as well hold channels as time.
_MOST_CHANNELS = 1024  # libsndfile's limit.
_FLAC_CHANNELS = 8
_FLAC_RATE = 655_350
_FULL_SCALE = 2**15  # Of 16-bit samples.
_IEEE_FLOAT = 3
_WRITE_FRAMES = 1 << 16  # libvorbis overflows its stack on long writes.

# Places in the header of an Ogg page. The sizes of its segments follow it.
_OGG_SERIAL = slice(14, 18)
_OGG_CRC = slice(22, 26)
_OGG_SEGMENTS = 26
_OGG_HEADER_BYTES = 27
_MIRRORED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class Wave(NamedTuple):
    """Decoded audio: (samples,) or (samples, channels)."""

    samples: AnyArray
    rate: int

    @property
    def channels(self) -> int:
        return math.prod(self.samples.shape[1:])


def has_scale(dtype: np.dtype[Any]) -> bool:
    """Whether a type alone says how loud its samples are. Wide integers often hold 16-bit or 24-bit values."""
    return dtype.kind == "f" or (dtype.kind in "iu" and dtype.itemsize <= 2)


def _shows_scale(samples: AnyArray) -> bool:
    """Whether wide integers can only be meant at the full scale of their type."""
    signed = samples.dtype.kind == "i"
    if samples.itemsize != 4:
        return signed and not samples.any()
    if not signed:
        return bool(samples.max() >= 2**24)
    beyond_24_bits = samples.max() > 2**23 or samples.min() < -(2**23)
    shifted_16_bits = not (samples & 0xFFFF).any()
    return bool(beyond_24_bits or shifted_16_bits)


def _time_first(samples: AnyArray) -> AnyArray:
    """Libraries differ in which axis holds the channels. It is the shorter one."""
    shorter, longer = sorted(samples.shape)
    if not shorter:
        channels = longer if 0 < longer <= _USUAL_CHANNELS else 1
        return samples.reshape(0, channels)
    is_unclear = shorter == longer or longer <= _USUAL_CHANNELS or shorter > _MOST_CHANNELS
    if longer > 1 and is_unclear:
        raise ExampleError(
            f"its samples have shape {samples.shape}, which does not tell the channels from time. "
            "Store it as the bytes of an audio file."
        )
    return samples.T if len(samples) == shorter else samples


def as_frames(given: Any) -> AnyArray:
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


def _floats(samples: AnyArray) -> Floats:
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


def _lossless(wave: Wave, samples: Floats, steps: Floats) -> _Encoding:
    fits_flac = len(samples) > 0 and wave.channels <= _FLAC_CHANNELS and wave.rate <= _FLAC_RATE
    if fits_flac and (steps == samples * _FULL_SCALE).all():
        return CODECS["flac"]
    return _FLOAT_WAV


def encode_wave(wave: Wave, codec: str | None = None) -> bytes:
    """By default FLAC if that loses nothing, else WAV of floats."""
    samples: AnyArray = _floats(wave.samples)
    steps = np.rint(samples * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1)
    container, subtype = _lossless(wave, samples, steps) if codec is None else CODECS[codec]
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
    # libsndfile takes two things from the clock, and the same samples must give the same bytes.
    if container == "WAV":
        return _without_peak_time(out.getvalue())
    if container == "OGG":
        return _with_fixed_serial(out.getvalue())
    return out.getvalue()


def _without_peak_time(wav: bytes) -> bytes:
    chunk = wav.find(b"PEAK", 0, 100)
    if chunk < 0:
        return wav
    time = chunk + 12  # After the chunk's name, size and version.
    return wav[:time] + bytes(4) + wav[time + 4 :]


def _ogg_crc(page: bytearray) -> bytes:
    """It is zlib's with the bits of each byte mirrored, and no inversions."""
    crc = zlib.crc32(page.translate(_MIRRORED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return crc.to_bytes(4, "big").translate(_MIRRORED_BITS)


def _with_fixed_serial(ogg: bytes) -> bytes:
    pages = []
    start = 0
    while start < len(ogg):
        sizes = start + _OGG_HEADER_BYTES
        body = sizes + ogg[start + _OGG_SEGMENTS]
        end = body + sum(ogg[sizes:body])
        page = bytearray(ogg[start:end])
        page[_OGG_SERIAL] = (1).to_bytes(4, "little")
        page[_OGG_CRC] = bytes(4)
        page[_OGG_CRC] = _ogg_crc(page)
        pages.append(page)
        start = end
    return b"".join(pages)
