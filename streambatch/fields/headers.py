"""Finds the format and true length of audio by its content, from the header where that can be trusted.

A blob may hold several streams, one after another. Each is given as a Ref whose data ends where the stream does,
and whose `skip` is where its decoder starts.
"""

import functools
import struct
from collections.abc import Callable

from streambatch.errors import ExampleError
from streambatch.fields import codecs, ffmpeg
from streambatch.fields.base import refuse_oversize
from streambatch.fields.containers import flac, gaps, mpeg, ogg, sized, wav
from streambatch.fields.containers.common import TAG_MARKS, lacks_end, section
from streambatch.formats.refs import RAW, Form, Measure, Ref
from streambatch.storage.files import Blob

_HEAD_BYTES = 256
_SMALL_BYTES = 1 << 20  # Read at once, as a library's many small reads would cost more.
_MOST_CHANNELS = 256
_HIGHEST_RATE = 2_000_000
_BEST_FLAC_PACKING = 8192  # Samples a byte. Not even digital silence packs so well.
_FLOAT = "<f4"
_WAV_FORMS = {  # Codec and stored type, by encoding and bits.
    (wav.PCM, 8): (RAW, "|u1"),
    (wav.PCM, 16): (RAW, "<i2"),
    (wav.PCM, 24): ("PCM_24", _FLOAT),
    (wav.PCM, 32): (RAW, "<i4"),
    (wav.FLOAT, 32): (RAW, "<f4"),
    (wav.FLOAT, 64): (RAW, "<f8"),
    (wav.ALAW, 8): ("ALAW", _FLOAT),
    (wav.ULAW, 8): ("ULAW", _FLOAT),
}
_SEEKING_SUBTYPES = ("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW", "OPUS")


@functools.lru_cache(256)
def _form(codec: str, channels: int, rate: int, dtype: str = _FLOAT) -> Form:
    if not (0 < channels <= _MOST_CHANNELS and 0 < rate <= _HIGHEST_RATE):
        raise ExampleError(f"its header declares {channels} channels at {rate} Hz, so it is damaged. Write it again.")
    return Form(codec, dtype, (channels,), rate)


def _placed(ref: Ref, blob: Blob, start: int) -> Ref:
    """A stream that was measured in the part of `blob` from `start`, as one of `blob` itself."""
    return Ref(section(blob, 0, start + ref.data.size), ref.length, ref.form, start + ref.skip)


def _each(blob: Blob, starts: list[int], measure: Callable[[Blob], Ref]) -> list[Ref]:
    ends = [*starts[1:], blob.size]
    return [_placed(measure(section(blob, start, end)), blob, start) for start, end in zip(starts, ends, strict=True)]


def _ffmpeg(blob: Blob) -> Ref:
    found = ffmpeg.measure(blob)
    if not found.length:
        raise _no_samples()
    return Ref(blob, found.length, _form(codecs.FFMPEG, found.channels, found.rate))


def _libsndfile(blob: Blob) -> Ref:
    with codecs.opened(blob, at_once=blob.size < _SMALL_BYTES) as audio:
        length = audio.frames
        codec = codecs.SEEKS if audio.subtype.startswith(_SEEKING_SUBTYPES) else codecs.WHOLE
        if audio.format == "MP3":  # Unless a Xing header counts the frames, libsndfile guesses.
            length = codecs.count_mp3(blob)
        elif audio.format == "AIFF":
            samples_note = audio.extra_info.partition("SSND")[2][:40]
            if "(should be" in samples_note and not sized.is_piped_aiff(blob):
                raise lacks_end()
        return Ref(blob, length, _form(codec, audio.channels, audio.samplerate))


def _library(blob: Blob) -> Ref:
    """One stream that libsndfile measures, or else FFmpeg."""
    head = blob.read(0, _HEAD_BYTES)
    if ffmpeg.is_needed(head):
        return _ffmpeg(blob)
    try:
        return _libsndfile(blob)
    except codecs.UnknownAudioError:
        if not ffmpeg.may_help(head):
            raise
    return _ffmpeg(blob)


def _mpeg(blob: Blob) -> list[Ref]:
    data = blob.read()
    held = Blob.of(data)
    parts = []
    for stream in mpeg.streams(data):
        frames = section(held, stream.start, stream.end)
        if stream.length is None:
            ref = _library(frames)
        else:
            ref = Ref(frames, stream.length, _form(codecs.WHOLE, stream.kind.channels, stream.kind.rate))
        parts.append(_placed(ref, blob, stream.start))
    return parts or [_library(blob)]


def _ogg_stream(blob: Blob) -> Ref:
    return _library(section(blob, 0, ogg.stream_end(blob)))


def _ogg(blob: Blob) -> list[Ref]:
    if blob.size < _SMALL_BYTES:
        blob = Blob.of(blob.view())
    starts = ogg.stream_starts(blob)
    return _each(blob, starts, _ogg_stream) if len(starts) > 1 else [_ogg_stream(blob)]


def _flac_stream(blob: Blob, info: flac.StreamInfo) -> Ref:
    if info.length > blob.size * _BEST_FLAC_PACKING:
        raise ExampleError(
            f"its header declares {info.length:,} samples in {blob.size:,} bytes, so it is damaged. Encode it again."
        )
    if info.length and info.bits in codecs.SEEKING_FLAC_BITS:
        return Ref(blob, info.length, _form(codecs.FLAC, info.channels, info.rate))
    form = _form(codecs.WHOLE_FLAC, info.channels, info.rate)
    return Ref(blob, info.length or codecs.count_flac(blob, info), form)


def _flac_part(blob: Blob) -> Ref:
    return _flac_stream(blob, flac.stream_info(blob.read(0, flac.HEAD_BYTES)))


def _flac(blob: Blob, head: bytes) -> list[Ref]:
    info = flac.stream_info(head)
    may_be_joined = not info.length or flac.is_oversize(blob, info)
    # A look at the end would double the cost of indexing short files. Decoding catches what is missed in them.
    if may_be_joined or (blob.size >= _SMALL_BYTES and not flac.ends_as_declared(blob, info)):
        return _each(blob, flac.stream_starts(blob), _flac_part)
    return [_flac_stream(blob, info)]


def _padded_wav(blob: Blob, found: wav.Layout) -> Ref | None:
    side = wav.padded_side(section(blob, found.start, found.start + found.size), found.bits)
    if side is None and found.bits == 16:  # Packed samples under a wrong frame size, which other readers ignore too.
        return None
    if side is None:
        raise ExampleError(
            f"its header declares {found.bits}-bit samples in 4 bytes each, but the other bits are not padding. "
            "Write it again, as plain PCM or float WAV."
        )
    codec = RAW if side == "high" else f"{codecs.LOW_BITS}{found.bits}"
    return Ref(blob, found.size // found.frame_bytes, _form(codec, found.channels, found.rate, "<i4"), found.start)


def _wav(blob: Blob, head: bytes) -> list[Ref]:
    found = wav.layout(blob, head)
    if not found:
        return [_library(blob)]
    if found.end < blob.size:
        blob = section(blob, 0, found.end)
    if not head.startswith(b"RIFX"):
        if wav.is_padded(found) and (padded := _padded_wav(blob, found)):
            return [padded]
        if plain := _WAV_FORMS.get((found.encoding, found.bits)):
            form = _form(plain[0], found.channels, found.rate, plain[1])
            return [Ref(blob, found.size // (found.channels * found.bits // 8), form, found.start)]
    if found.encoding in wav.MPEG:
        samples = section(blob, found.start, found.start + found.size)
        start = found.start + gaps.first_frame(samples)
        return [_placed(ref, blob, start) for ref in _mpeg(section(blob, start, found.start + found.size))]
    if found.size >= wav.WRAP and head.startswith(b"RIF"):
        raise ExampleError(f"its {found.size:,} bytes are too many for WAV's 32-bit sizes. Write it as RF64 or FLAC.")
    return [_library(blob)]


def _first_file(blob: Blob, head: bytes) -> list[Ref]:
    """The streams of the file that the blob starts with, and of those of its kind that only a search can find."""
    if head.startswith(flac.MARK):
        return _flac(blob, head)
    if head.startswith(wav.MARKS) and head[8:12] == b"WAVE":
        return _wav(blob, head)
    if head.startswith(ogg.MARK):
        return _ogg(blob)
    if mpeg.is_frame(head):
        return _mpeg(blob)
    return [_library(section(blob, 0, sized.file_end(blob, head)))]


def _file_at(blob: Blob, start: int) -> list[Ref]:
    rest = section(blob, start)
    return [_placed(ref, blob, start) for ref in _first_file(rest, rest.read(0, _HEAD_BYTES))]


def streams(blob: Blob) -> list[Ref]:
    """Every stream in the blob, in order."""
    head = blob.read(0, _HEAD_BYTES)
    try:
        parts = _file_at(blob, gaps.audio_start(blob)) if head.startswith(TAG_MARKS) else _first_file(blob, head)
        while (end := parts[-1].data.size) < blob.size and (start := gaps.next_audio(blob, end)):
            parts += _file_at(blob, start)
    except struct.error:
        raise ExampleError("the audio is cut or damaged inside its header. Copy or encode it again.") from None
    return parts


def _no_samples() -> ExampleError:
    return ExampleError("the audio has no samples. Remove it, or skip unreadable examples.")


def _joined(blob: Blob, parts: list[Ref]) -> Ref:
    first = (parts[0].form.shape[0], int(parts[0].form.rate))
    for ref in parts:
        found = (ref.form.shape[0], int(ref.form.rate))
        if found != first:
            raise ffmpeg.changes_midway(first, found)
    return Ref(blob, sum(ref.length for ref in parts), _form(codecs.JOINED, *first))


def probe(blob: Blob) -> Measure:
    """The samples that decoding will give, their form, and where the decoder starts."""
    parts = streams(blob)
    ref = parts[0]
    # FFmpeg may play what follows the stream, and only a joined value has its ends found again for decoding.
    if len(parts) > 1 or (ref.form.codec == codecs.FFMPEG and ref.data.size < blob.size):
        ref = _joined(blob, parts)
    if not ref.length:
        raise _no_samples()
    refuse_oversize(ref.length, ref.form)
    return Measure(ref.length, ref.form, ref.skip)
