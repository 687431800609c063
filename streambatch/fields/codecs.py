"""Decodes audio straight into its destination, and checks the sample count against the index."""

import io
from typing import Any

import miniaudio
import numpy as np
import soundfile

from streambatch.errors import ExampleError, need
from streambatch.fields.base import RAW, Cell, Form
from streambatch.plan.integers import Ints
from streambatch.shards import bounds
from streambatch.shards.files import Blob

ffi, lib = miniaudio.ffi, miniaudio.lib

RAW_SUBTYPES = {"PCM_24": 3, "ALAW": 1, "ULAW": 1}  # Bytes a sample.
SEEKABLE = frozenset({RAW, "flac", "seeks", *RAW_SUBTYPES})


def _damaged(got: int | str, wanted: int) -> ExampleError:
    return ExampleError(
        f"the audio is damaged: it decodes to {got} samples where {wanted} are declared. "
        "Encode it again, or set on_error='skip'."
    )


def _flac(blob: Blob, out: Ints, *, count_all: bool) -> int:
    """Decodes into `out` with dr_flac, which is far faster than libFLAC. It skips damaged frames, so count them."""
    data = ffi.from_buffer(blob.view())
    decoder = lib.ma_dr_flac_open_memory(data, len(data), ffi.NULL)
    if not decoder:
        raise ExampleError("its FLAC header is damaged. Encode it again, or set on_error='skip'.")
    try:
        if decoder.channels != out.size // len(out):
            raise ExampleError("its channels are not those in the index. Build the index again.")
        total = got = lib.ma_dr_flac_read_pcm_frames_f32(decoder, len(out), ffi.from_buffer("float[]", out))
        while count_all and got and total <= bounds.FRAMES:
            total += (got := lib.ma_dr_flac_read_pcm_frames_f32(decoder, len(out), ffi.from_buffer("float[]", out)))
        return int(total + lib.ma_dr_flac_read_pcm_frames_f32(decoder, 1, ffi.new("float[8]")))
    finally:
        lib.ma_dr_flac_close(decoder)


def count_flac(blob: Blob, form: Form) -> int:
    return _flac(blob, np.empty((1 << 16, *form.shape), np.float32), count_all=True)


def count_mp3(blob: Blob) -> int:
    """Walks the frames without synthesis, a tenth of the cost of decoding."""
    try:
        return int(miniaudio.mp3_get_info(blob.read()).num_frames)
    except miniaudio.DecodeError:
        raise ExampleError("it holds no MP3 frames. Encode it again.") from None


def decode_av(blob: Blob) -> tuple[Ints, int]:
    """AAC and whatever else only FFmpeg reads."""
    av, pieces, size = need("av", "video"), [], 0
    # Naming the demuxers keeps a playlist in disguise from opening other files or URLs.
    with av.open(
        io.BytesIO(blob.view()), options={"format_whitelist": "mov,mp4,m4a,aac,matroska,webm,ogg"}
    ) as container:
        to_float, rate = av.AudioResampler(format="fltp"), container.streams.audio[0].rate
        for frame in container.decode(audio=0):
            pieces += [piece.to_ndarray() for piece in to_float.resample(frame)]
            rate, size = frame.sample_rate, size + frame.samples * frame.layout.nb_channels * 4
            if size > bounds.MEMBER_BYTES:
                raise ExampleError(f"it decodes to over {bounds.MEMBER_BYTES:,} bytes. Split it.")
    return np.concatenate(pieces, axis=1).T if pieces else np.zeros((0, 1), np.float32), rate


def _soundfile(stream: Any, start: int, out: Ints, **raw: Any) -> None:
    try:
        with soundfile.SoundFile(stream, **raw) as audio:
            if start:
                audio.seek(start)
            got = len(audio.read(out=out))
    except soundfile.SoundFileError as error:
        raise ExampleError(f"the audio is damaged ({error}). Encode it again, or set on_error='skip'.") from None
    if got != len(out):
        raise _damaged(start + got, start + len(out))


class _Callbacks(io.BufferedReader):
    """A blob for libsndfile, whose callbacks would swallow an exception and make a lost shard look like bad audio."""

    failure: BaseException | None = None

    def readinto(self, buffer: Any) -> int:
        try:
            return super().readinto(buffer)
        except BaseException as error:
            self.failure = error
            return 0


def _span(blob: Blob, start: int, out: Ints) -> None:
    stream = _Callbacks(blob.open().detach(), 1 << 16)
    try:
        _soundfile(stream, start, out)
    finally:
        if stream.failure:
            raise stream.failure


def decode(cell: Cell, start: int, out: Ints) -> None:
    """Fills the contiguous float32 `out`, (samples,) or (samples, channels), with the samples from `start`."""
    blob, form, count = cell.data, cell.form, len(out)
    if form.codec == RAW:
        stored = cell.frames(start, count).reshape(out.shape)
        if stored.dtype.kind == "f":
            out[...] = stored
        else:
            full = 2.0 ** (8 * stored.itemsize - 1)
            np.multiply(stored, np.float32(1 / full), out=out, casting="unsafe")
            if stored.dtype.kind == "u":
                out -= 1
    elif size := RAW_SUBTYPES.get(form.codec, 0) * form.shape[0]:
        data = io.BytesIO(blob.read(cell.skip + start * size, count * size))
        _soundfile(
            data,
            0,
            out,
            format="RAW",
            subtype=form.codec,
            samplerate=int(form.rate),
            channels=form.shape[0],
            endian="LITTLE",
        )
    elif count < cell.length and form.codec in SEEKABLE:
        _span(blob, start, out)
    elif count < cell.length:  # Seeking in MP3 and Vorbis gives wrong samples.
        decode(cell, 0, whole := np.empty((cell.length, *out.shape[1:]), np.float32))
        out[...] = whole[start : start + count]
    elif form.codec.endswith("flac"):
        if (got := _flac(blob, out, count_all=False)) != count:
            raise _damaged(got if got < count else f"over {count}", count)
    elif form.codec in ("av", "long mp3"):
        samples = decode_av(blob)[0] if form.codec == "av" else np.asarray(miniaudio.mp3_read_f32(blob.read()).samples)
        if samples.size != out.size:
            raise _damaged(samples.size // form.shape[0], count)
        out[...] = samples.reshape(out.shape)
    else:
        _soundfile(io.BytesIO(blob.view()), 0, out)
