"""Audio files as other programs write them, and what the two reference decoders make of them."""

import io
import struct

import av
import numpy as np
import soundfile

import streambatch as sb
from streambatch.fields.headers import probe
from streambatch.formats.refs import Ref
from streambatch.storage.files import Blob

ID3 = b"ID3\3\0\0\0\0\1\0" + bytes(128)
ID3_WITH_FOOTER = b"ID3\4\0\x10\0\0\0\x10" + bytes(16) + b"3DI\4\0\x10\0\0\0\x10"
ID3V1 = b"TAG" + b"title".ljust(125)
_APE_ITEM = struct.pack("<II", 3, 0) + b"Title\0abc"


def _ape_block(flags):
    return b"APETAGEX" + struct.pack("<IIII8x", 2000, len(_APE_ITEM) + 32, 1, flags)


APE = _ape_block(0xA0000000) + _APE_ITEM + _ape_block(0x80000000)
JUNK = np.random.default_rng(0).bytes(777)


def sound(samples, channels=1, seed=0):
    """A tone for each channel in faint noise, as (samples, channels)."""
    rng = np.random.default_rng(seed)
    tones = 0.3 * np.sin(np.arange(samples)[:, None] * rng.uniform(0.05, 0.2, channels))
    return (tones + rng.normal(0, 0.02, tones.shape)).astype(np.float32)


def by_soundfile(samples, format, subtype=None, rate=16_000, **options):
    out = io.BytesIO()
    soundfile.write(out, samples, rate, subtype, format=format, **options)
    return out.getvalue()


class _Pipe(io.BytesIO):
    def seekable(self):
        return False


def by_ffmpeg(samples, format, codec, rate=16_000, *, piped=False, bit_rate=None, **options):
    out = _Pipe() if piped else io.BytesIO()
    layout = {1: "mono", 2: "stereo"}[samples.shape[1]]
    with av.open(out, "w", format=format, options=options) as file:
        stream = file.add_stream(codec, rate=rate, layout=layout)
        if bit_rate:
            stream.bit_rate = bit_rate
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T), format="fltp", layout=layout)
        frame.sample_rate = rate
        frame.pts = 0
        for packet in [*stream.encode(frame), *stream.encode(None)]:
            file.mux(packet)
    return out.getvalue()


def wav_header(size, bits=16, frame_bytes=2, channels=1, rate=16_000):
    """Sizes wrap at 32 bits, as they do in careless writers."""
    fmt = struct.pack("<IHHIIHH", 16, 1, channels, rate, rate * frame_bytes, frame_bytes, bits)
    return (
        b"RIFF"
        + struct.pack("<I", (size + 36) % 2**32)
        + b"WAVEfmt "
        + fmt
        + struct.pack("<4sI", b"data", size % 2**32)
    )


def _crc(data, polynomial, width):
    value = 0
    for byte in data:
        value ^= byte << width - 8
        for _ in range(8):
            value <<= 1
            if value >> width:
                value ^= polynomial
    return value.to_bytes(width // 8)


def _verbatim(values, bits):
    return "00000010" + "".join(format(int(value) % 2**bits, f"0{bits}b") for value in values)


def flac_of_depth(integers, bits, block=192):
    """FLAC at a depth that neither library writes. A second channel is stored as its difference from the first."""
    length, channels = integers.shape
    packed = 16_000 << 44 | channels - 1 << 41 | bits - 1 << 36 | length
    data = b"fLaC\x80\0\0\x22" + struct.pack(">HH6xQ16x", block, block, packed)
    for number, start in enumerate(range(0, length, block)):
        part = integers[start : start + block]
        head = bytes([0xFF, 0xF8, 0x60, 0x80 if channels == 2 else 0, number, len(part) - 1])
        text = _verbatim(part[:, 0], bits)
        if channels == 2:
            text += _verbatim(part[:, 0] - part[:, 1], bits + 1)
        text += "0" * (-len(text) % 8)
        frame = head + _crc(head, 0x107, 8) + int(text, 2).to_bytes(len(text) // 8)
        data += frame + _crc(frame, 0x18005, 16)
    return data


def soundfile_reads(data):
    with soundfile.SoundFile(io.BytesIO(data)) as audio:
        return audio.read(audio.frames, "float32", always_2d=True)


def ffmpeg_reads(data):
    to_float = av.AudioResampler(format="fltp")
    with av.open(io.BytesIO(data)) as file:
        pieces = [piece.to_ndarray() for frame in file.decode(audio=0) for piece in to_float.resample(frame)]
    return np.concatenate(pieces, axis=1).T


def indexed(data):
    blob = data if isinstance(data, Blob) else Blob.of(data)
    return Ref(blob, *probe(blob))


def read(ref, start=0, count=None, rate=None):
    field = sb.Audio(rate=rate)
    count = field.ref_length(ref) - start if count is None else count
    out = np.full((count, *ref.form.shape), np.nan, np.float32)
    field.read(ref, start, out)
    return out
