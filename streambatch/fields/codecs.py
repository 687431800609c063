"""Decodes one stream of audio straight into its destination, and checks the sample count against the index."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import miniaudio
import numpy as np
import soundfile

from streambatch.arrays import Floats
from streambatch.errors import ExampleError
from streambatch.fields import ffmpeg
from streambatch.fields.containers import flac, mpeg, ogg
from streambatch.fields.containers.common import section
from streambatch.formats.refs import RAW, Ref
from streambatch.storage import bounds
from streambatch.storage.files import Blob

ffi = miniaudio.ffi
lib = miniaudio.lib

# Indexes store these names.
FLAC = "flac"
WHOLE_FLAC = "piped flac"  # FLAC that libsndfile cannot seek in: of no declared length, or of an odd depth.
SEEKS = "seeks"  # What libsndfile can seek in.
WHOLE = "whole"  # What it cannot, or in MP3 and Vorbis only at a cost that long recordings alone repay.
FFMPEG = "av"
JOINED = "joined"  # Several streams, each with a codec of its own.
LOW_BITS = "low "  # And a number: the bits at the low end of four bytes that hold the sample.
RAW_SUBTYPES = {"PCM_24": 3, "ALAW": 1, "ULAW": 1}  # Bytes a sample.

SEEKING_FLAC_BITS = (8, 16, 24)

_SEEKABLE = frozenset({RAW, FLAC, SEEKS, *RAW_SUBTYPES})
_COUNTED_AT_ONCE = 1 << 16
_BUFFER_BYTES = 1 << 16
_MOST_FLAC_CHANNELS = 8
_WIDEST_FLAC = 32  # Bits. The difference of two channels then has 33, and dr_flac skips such frames.
# After a seek, Opus only converges on what decoding from the start gives. Its transform coder does so in a fraction
# of a second, but its speech coder takes many. Encoders use the latter at low bit rates only.
_OPUS_SPEECH_PREROLL = 16  # Seconds.
_OPUS_TRANSFORM_PREROLL = 1
_OPUS_TRANSFORM_BITRATE = 80_000  # For each pair of channels.
_MP3_PREROLL = 3  # Seconds. A frame may borrow its bits from those that lie so far before it.
_VORBIS_PAGE = 255 * 4096  # The most samples in a page. Seeking into the last one gives wrong samples.


class UnknownAudioError(ExampleError):
    """libsndfile cannot open it."""


def seeks(codec: str) -> bool:
    """Whether a span can be decoded without all that comes before it."""
    return codec in _SEEKABLE or codec.startswith(LOW_BITS)


def _check_count(got: int, wanted: int) -> None:
    if got != wanted:
        found = got if got < wanted else f"over {wanted}"
        raise ExampleError(
            f"the audio is damaged: it decodes to {found} samples where {wanted} are declared. "
            "Encode it again, or set on_error='skip'."
        )


def _other_channels() -> ExampleError:
    return ExampleError("its channels are not those in the index. Build the index again.")


@contextlib.contextmanager
def _flac_decoder(blob: Blob, channels: int) -> Iterator[Any]:
    """dr_flac, which is far faster than libFLAC. It skips damaged frames, so its samples must be counted."""
    # An error's traceback would keep the buffer, and CPython crashes if it collects a memoryview that is still in use.
    with ffi.from_buffer(blob.view()) as data:
        decoder = lib.ma_dr_flac_open_memory(data, len(data), ffi.NULL)
        if not decoder:
            raise ExampleError("its FLAC header is damaged. Encode it again, or set on_error='skip'.")
        try:
            if decoder.channels != channels:
                raise _other_channels()
            yield decoder
        finally:
            lib.ma_dr_flac_close(decoder)


def _read_flac(decoder: Any, out: Floats) -> int:
    return int(lib.ma_dr_flac_read_pcm_frames_f32(decoder, len(out), ffi.from_buffer("float[]", out)))


def count_flac(blob: Blob, info: flac.StreamInfo) -> int:
    if info.bits == _WIDEST_FLAC:
        return ffmpeg.measure(blob).length
    scratch = np.empty((_COUNTED_AT_ONCE, info.channels), np.float32)
    total = 0
    with _flac_decoder(blob, info.channels) as decoder:
        while total <= bounds.FRAMES and (got := _read_flac(decoder, scratch)):
            total += got
    return total


def _refuse_joined_flac(blob: Blob) -> None:
    if len(flac.stream_starts(blob)) > 1:
        raise ExampleError(
            "it is several FLAC files joined, and the index has the length of the first. "
            "Store them as separate examples, or encode them again as one."
        )


def _whole_flac(blob: Blob, out: Floats) -> None:
    with _flac_decoder(blob, out.shape[1]) as decoder:
        got = _read_flac(decoder, out)
        got += lib.ma_dr_flac_read_pcm_frames_f32(decoder, 1, ffi.new("float[]", _MOST_FLAC_CHANNELS))
        bits = decoder.bitsPerSample
    if got != len(out):
        _refuse_joined_flac(blob)
    if got < len(out) and bits == _WIDEST_FLAC:
        got = ffmpeg.decode(blob, out)
    _check_count(got, len(out))


def count_mp3(blob: Blob) -> int:
    """Walks the frames without synthesis, a tenth of the cost of decoding."""
    try:
        return int(miniaudio.mp3_get_info(blob.read()).num_frames)
    except (miniaudio.DecodeError, ZeroDivisionError):
        raise ExampleError("it holds no MP3 frames. Encode it again.") from None


def _long_mp3(blob: Blob, out: Floats) -> None:
    data = blob.read()
    if found := mpeg.streams(data):
        data = data[: found[-1].end]  # dr_mp3 drops a frame that junk follows.
    try:
        decoded = miniaudio.mp3_read_f32(data)
    except miniaudio.DecodeError:
        raise ExampleError("it holds no MP3 frames. Encode it again.") from None
    if decoded.nchannels != out.shape[1]:
        raise _other_channels()
    _check_count(decoded.num_frames, len(out))
    out[...] = np.asarray(decoded.samples).reshape(out.shape)


class _InMemory(io.BytesIO):
    """Damaged headers make libsndfile seek before the start, and raising in its callback would print a traceback."""

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if whence == io.SEEK_SET and offset < 0:
            return self.tell()
        return super().seek(offset, whence)


class _Callbacks(io.BufferedReader):
    """A blob for libsndfile, whose callbacks would swallow an exception and make a lost shard look like bad audio."""

    failure: BaseException | None = None

    def readinto(self, buffer: Any) -> int:
        try:
            return super().readinto(buffer)
        except BaseException as error:
            self.failure = error
            return 0


@contextlib.contextmanager
def opened(blob: Blob, *, at_once: bool, **raw: Any) -> Iterator[Any]:
    """The blob in libsndfile. With `at_once` it is read into memory first."""
    stream = _InMemory(blob.view()) if at_once else _Callbacks(blob.open().detach(), _BUFFER_BYTES)
    audio = None
    try:
        with soundfile.SoundFile(stream, **raw) as audio:
            yield audio
    except soundfile.SoundFileError as error:
        why = getattr(error, "error_string", error)
        if audio is None:
            raise UnknownAudioError(
                f"it is not audio that can be decoded ({why}). Encode it again, as FLAC or WAV."
            ) from None
        raise ExampleError(f"the audio is damaged ({why}). Encode it again, or set on_error='skip'.") from None
    finally:
        if isinstance(stream, _Callbacks) and stream.failure:
            raise stream.failure


def _read(audio: Any, start: int, out: Floats) -> None:
    if audio.channels != out.shape[1]:
        raise _other_channels()
    _check_count(start + len(audio.read(out=out)), start + len(out))


def _preroll(audio: Any, size: int, start: int) -> int:
    """The samples to decode and drop before a span."""
    if audio.format == "MP3":
        return int(_MP3_PREROLL * audio.samplerate)
    if audio.subtype == "VORBIS":
        return max(start - int(audio.frames - _VORBIS_PAGE), 0)
    if audio.subtype != "OPUS":
        return 0
    bitrate = 8 * size * audio.samplerate / max(audio.frames, 1)
    pairs = (audio.channels + 1) // 2
    seconds = _OPUS_TRANSFORM_PREROLL if bitrate >= pairs * _OPUS_TRANSFORM_BITRATE else _OPUS_SPEECH_PREROLL
    return int(seconds * audio.samplerate)


def _span(blob: Blob, start: int, out: Floats) -> None:
    with opened(blob, at_once=False) as audio:
        first = max(start - _preroll(audio, blob.size, start), 0)
        if first:
            audio.seek(first)
        if first == start:
            _read(audio, start, out)
            return
        # In one call, because soundfile seeks after every read.
        longer = np.empty((start - first + len(out), out.shape[1]), np.float32)
        _read(audio, first, longer)
        out[...] = longer[start - first :]


def seeking(ref: Ref) -> Ref:
    """MP3 or Vorbis as a ref whose spans are decoded from a little before them. All else stays as it is."""
    if ref.form.codec != WHOLE or ref.length < 2 * _VORBIS_PAGE:
        return ref
    with opened(section(ref.data, ref.skip), at_once=False) as audio:
        # Without a Xing header libsndfile guesses the length, and stops there.
        can_seek = audio.subtype in ("MPEG_LAYER_III", "VORBIS") and audio.frames >= ref.length
    return ref._replace(form=replace(ref.form, codec=SEEKS)) if can_seek else ref


def _seeks_in_flac(blob: Blob) -> bool:
    """Whether libsndfile can read a span of it. The index may not know of its depth, or of a join."""
    info = flac.stream_info(blob.read(0, flac.HEAD_BYTES))
    if flac.is_oversize(blob, info) or not flac.ends_as_declared(blob, info):
        _refuse_joined_flac(blob)
    return info.bits in SEEKING_FLAC_BITS


def _raw(ref: Ref, start: int, out: Floats) -> None:
    stored = ref.frames(start, len(out)).reshape(out.shape)
    if stored.dtype.kind == "f":
        out[...] = stored
        return
    if ref.form.codec != RAW:
        stored = stored << (32 - int(ref.form.codec.removeprefix(LOW_BITS)))
    full = 2.0 ** (8 * stored.itemsize - 1)
    np.multiply(stored, np.float32(1 / full), out=out, casting="unsafe")
    if stored.dtype.kind == "u":
        out -= 1


def _raw_subtype(ref: Ref, start: int, out: Floats) -> None:
    form = ref.form
    frame_bytes = RAW_SUBTYPES[form.codec] * form.shape[0]
    first = ref.skip + start * frame_bytes
    samples = section(ref.data, first, first + len(out) * frame_bytes)
    layout = {"subtype": form.codec, "samplerate": int(form.rate), "channels": form.shape[0], "endian": "LITTLE"}
    with opened(samples, at_once=True, format="RAW", **layout) as audio:
        _read(audio, start, out)


def _whole(blob: Blob, codec: str, out: Floats) -> None:
    if codec in (FLAC, WHOLE_FLAC):
        _whole_flac(blob, out)
    elif codec == FFMPEG:
        _check_count(ffmpeg.decode(blob, out), len(out))
    else:
        with opened(blob, at_once=True) as audio:
            if audio.format == "MP3" and audio.frames < len(out):  # libsndfile would stop at its guess.
                _long_mp3(blob, out)
            else:
                _read(audio, 0, out)


def decode(ref: Ref, start: int, out: Floats) -> None:
    """Fills the contiguous float32 `out`, (samples,) or (samples, channels), with the samples from `start`."""
    codec = ref.form.codec
    if codec == RAW or codec.startswith(LOW_BITS):
        _raw(ref, start, out)
        return
    out = out.reshape(len(out), -1)
    if codec in RAW_SUBTYPES:
        _raw_subtype(ref, start, out)
        return
    blob = section(ref.data, ref.skip) if ref.skip else ref.data
    if codec != FLAC and blob.read(0, len(ogg.MARK)) == ogg.MARK:
        blob = section(blob, 0, ogg.stream_end(blob))
    if len(out) == ref.length:
        _whole(blob, codec, out)
    elif codec == SEEKS or (codec == FLAC and _seeks_in_flac(blob)):
        _span(blob, start, out)
    else:
        whole = np.empty((ref.length, out.shape[1]), np.float32)
        _whole(blob, codec, whole)
        out[...] = whole[start : start + len(out)]
