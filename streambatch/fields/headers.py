"""Finds the format and true length of audio by its content, from the header where that can be trusted."""

import functools
import io
import struct
from typing import Any

import numpy as np
import soundfile

from streambatch.errors import ExampleError
from streambatch.fields import codecs
from streambatch.fields.base import RAW, Form
from streambatch.shards import bounds
from streambatch.shards.files import Blob
from streambatch.shards.shard import sniff

_WAV_TYPES = {(1, 8): "|u1", (1, 16): "<i2", (1, 32): "<i4", (3, 32): "<f4", (3, 64): "<f8"}
_WAV_SUBTYPES = {(1, 24): "PCM_24", (6, 8): "ALAW", (7, 8): "ULAW"}
_PLACEHOLDER = 0x7FFF0000  # Programs that write to a pipe put a size of 0, or one at least this large.


@functools.lru_cache(256)
def _form(codec: str, dtype: str, channels: int, rate: int) -> Form:
    if not (0 < channels <= 256 and 0 < rate <= 2_000_000):
        raise ExampleError(f"its header declares {channels} channels at {rate} Hz, so it is damaged. Write it again.")
    return Form(codec, dtype, (channels,), rate)


def _cut(declared: int, held: int) -> ExampleError:
    return ExampleError(
        f"the audio is cut: its header declares {declared:,} bytes and it has {held:,}. Copy or encode it again."
    )


def _wav(blob: Blob, head: bytes) -> tuple[int, Form, int] | None:
    at, layout = 12, None
    for _ in range(1000):
        chunk = head[at : at + 48] if at + 48 <= len(head) else blob.read(at, 48)
        name, size = struct.unpack_from("<4sI", chunk)
        if name == b"fmt ":
            tag, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", chunk, 8)
            layout = (struct.unpack_from("<H", chunk, 32)[0] if tag == 0xFFFE else tag, bits)
        elif name == b"data" and layout:
            held, closed = blob.size - at - 8, struct.unpack_from("<I", head, 4)[0] + 8 == blob.size
            if size > held and size < _PLACEHOLDER:
                raise _cut(size, held)
            if layout not in _WAV_TYPES and layout not in _WAV_SUBTYPES:
                return None
            form = _form(_WAV_SUBTYPES.get(layout, RAW), _WAV_TYPES.get(layout, "<f4"), channels, rate)
            if size > held or (not size and not (closed and chunk[8:12].rstrip().isalnum())):
                size = held
            return size // (channels * layout[1] // 8), form, at + 8
        at += 8 + size + size % 2
    return None


def _flac(blob: Blob, head: bytes, skip: int) -> tuple[int, Form, int]:
    (packed,) = struct.unpack_from(">Q", head, 18)
    form, length = _form("flac", "<f4", (packed >> 41 & 7) + 1, packed >> 44), packed & 2**36 - 1
    if length > blob.size * 8192:  # Not even digital silence packs so well.
        raise ExampleError(
            f"its header declares {length:,} samples in {blob.size:,} bytes, so it is damaged. Encode it again."
        )
    if not length:  # Written to a pipe. libsndfile cannot read it.
        return codecs.count_flac(blob, form), _form("piped flac", "<f4", form.shape[0], form.rate), skip
    return length, form, skip


def _library(blob: Blob, kind: str) -> tuple[int, Form, int]:
    stream: Any = io.BytesIO(blob.view()) if blob.size < 1 << 20 or kind == "mp3" else blob.open()
    try:
        with soundfile.SoundFile(stream) as audio:
            length, channels, rate, container, subtype = (
                audio.frames,
                audio.channels,
                audio.samplerate,
                audio.format,
                audio.subtype,
            )
            log = audio.extra_info
    except RuntimeError as error:
        if kind in ("m4a", "aac", "ogg") or blob.read(0, 4) == b"\x1aE\xdf\xa3":
            samples, rate = codecs.decode_av(blob)
            return len(samples), _form("av", "<f4", samples.shape[1], rate), 0
        why = getattr(error, "error_string", error)
        raise ExampleError(f"it is not audio that can be decoded ({why}). Encode it again, as FLAC or WAV.") from None
    if container == "MP3":  # Without a Xing header libsndfile guesses the length, and stops at its guess.
        counted = codecs.count_mp3(blob) if subtype == "MPEG_LAYER_III" else length
        return counted, _form("whole" if counted <= length else "long mp3", "<f4", channels, rate), 0
    if container == "NIST":
        words = blob.read(0, 1024).split()
        if b"sample_count" in words and (declared := int(words[words.index(b"sample_count") + 2])) > length:
            raise ExampleError(f"the audio is cut: it has {length:,} of {declared:,} samples. Copy it again.")
    if (
        "lacks an end-of-stream bit" in log
        or "without an End-Of-Stream" in log
        or ("SSND" in log and "(should be" in log.partition("SSND")[2][:40])
    ):
        raise ExampleError("the audio is cut: its end is missing. Copy or encode it again.")
    exact_seeks = subtype.startswith(("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW", "OPUS"))
    return length, _form("seeks" if exact_seeks else "whole", "<f4", channels, rate), 0


def probe(blob: Blob) -> tuple[int, Form, int]:
    """The samples that decoding will give, their form, and where raw ones start."""
    head, skip = blob.read(0, 256), 0
    if head.startswith(b"ID3") and len(head) >= 10:
        skip = 10 + int(np.frombuffer(head[6:10], np.uint8) @ 128 ** np.arange(4)[::-1])
        head = blob.read(skip, 256) if blob.read(skip, 4) == b"fLaC" else head
    try:
        if head.startswith(b"fLaC"):
            found = _flac(blob, head, skip)
        else:
            found = (head.startswith(b"RIFF") and head[8:12] == b"WAVE" and _wav(blob, head)) or _library(
                blob, sniff(head)
            )
    except struct.error:
        raise ExampleError("the audio is cut or damaged inside its header. Copy or encode it again.") from None
    if not found[0]:
        raise ExampleError("the audio has no samples. Remove it, or skip unreadable examples.")
    if found[0] > bounds.FRAMES:
        raise ExampleError(
            f"it declares {found[0]:,} samples, over the limit of {bounds.FRAMES:,}. If that is true, split it."
        )
    return found
