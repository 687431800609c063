"""Decoded audio that is given as an array, and its encoding as a file."""

import io
import zlib
from typing import Any, NamedTuple

import numpy as np
import soundfile

from streambatch.errors import ExampleError
from streambatch.plan.integers import Ints


class Wave(NamedTuple):
    """Decoded audio: (samples,) or (samples, channels)."""

    samples: Ints
    rate: int


def as_wave(samples: Any, rate: Any) -> Wave:
    samples = np.asarray(samples)
    return Wave(samples.T if samples.ndim == 2 and samples.shape[0] < samples.shape[1] else samples, int(rate))


def encode_wave(wave: Wave, codec: str | None = None) -> bytes:
    """By default FLAC if that loses nothing, else WAV of floats."""
    samples = wave.samples
    if samples.dtype.kind != "f":
        samples = samples / np.float32(2 ** (8 * min(samples.itemsize, 4) - 1)) - (samples.dtype.kind == "u")
    samples = samples.astype(np.float32, copy=False)
    steps = np.rint(samples * 32768).clip(-32768, 32767)
    exact = bool((steps == samples * 32768).all())
    container, subtype = {
        "flac": ("FLAC", "PCM_16"),
        "wav": ("WAV", "PCM_16"),
        "mp3": ("MP3", None),
        "opus": ("OGG", "OPUS"),
        "ogg": ("OGG", "VORBIS"),
    }.get(codec or ("flac" if exact and samples.size <= 8 * len(samples) else ""), ("WAV", "FLOAT"))
    out = io.BytesIO()
    try:
        with soundfile.SoundFile(
            out, "w", wave.rate, samples.size // max(len(samples), 1) or 1, subtype, format=container
        ) as audio:
            for low in range(0, len(samples), 1 << 16):  # libvorbis overflows its stack on long writes.
                audio.write(
                    steps[low : low + (1 << 16)].astype(np.int16)
                    if subtype == "PCM_16"
                    else samples[low : low + (1 << 16)]
                )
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
