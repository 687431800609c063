"""Holds lengths and samples to libsndfile and FFmpeg, for audio as others write it."""

import struct
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import streambatch as sb
from streambatch.fields import codecs
from streambatch.formats.refs import Form, Ref
from streambatch.storage.files import Blob
from tests.corpora import pack
from tests.fields.sounds import (
    APE,
    ID3,
    ID3_WITH_FOOTER,
    ID3V1,
    JUNK,
    by_ffmpeg,
    by_soundfile,
    ffmpeg_reads,
    flac_of_depth,
    indexed,
    read,
    sound,
    soundfile_reads,
    wav_header,
)

PCM = ["PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"]
SOUNDFILE_KINDS = [
    *((format, subtype, "FILE") for format in ("WAV", "WAVEX", "RF64", "W64", "AIFF", "CAF", "AU") for subtype in PCM),
    *(("WAV", subtype, "FILE") for subtype in ("PCM_U8", "IMA_ADPCM", "MS_ADPCM")),
    *(("FLAC", subtype, "FILE") for subtype in ("PCM_S8", "PCM_16", "PCM_24")),
    ("WAV", "PCM_16", "BIG"),
    ("WAV", "PCM_24", "BIG"),
    ("AIFF", "PCM_16", "LITTLE"),
    ("NIST", "PCM_16", "BIG"),
    ("NIST", "ULAW", "FILE"),
    ("CAF", "ALAC_16", "FILE"),
    ("MP3", None, "FILE"),
    ("OGG", "VORBIS", "FILE"),
    ("OGG", "OPUS", "FILE"),
]
FFMPEG_KINDS = [
    ("ipod", "aac", {}),
    ("ipod", "alac", {"brand": "M4B "}),
    ("mp4", "aac", {"brand": "dash", "movflags": "frag_keyframe+empty_moov"}),
    ("mp4", "aac", {"use_editlist": "0"}),
    ("mov", "aac", {}),
    ("3gp", "aac", {}),
    ("adts", "aac", {"write_id3v2": "1"}),
    ("webm", "libopus", {}),
    ("webm", "libopus", {"piped": True}),
    ("matroska", "flac", {}),
    ("ogg", "flac", {}),
    ("caf", "alac", {}),
    ("caf", "pcm_s16le", {"piped": True}),
    ("mp2", "mp2", {}),
    ("mp3", "libmp3lame", {}),
    ("mp3", "libmp3lame", {"write_xing": "0"}),
    ("wav", "libmp3lame", {}),
    ("wav", "adpcm_yamaha", {}),
    ("wav", "pcm_s24le", {"rf64": "always"}),
    ("wav", "pcm_s16le", {"piped": True}),
    ("flac", "flac", {"piped": True}),
    ("au", "pcm_s16be", {"piped": True}),
]
LEADS = st.sampled_from([b"", b"", ID3, ID3_WITH_FOOTER, ID3 + ID3, APE, ID3 + bytes(300)])
TAILS = st.sampled_from([b"", b"", ID3V1, APE + ID3V1, ID3, JUNK])
LENGTHS = st.integers(2000, 12_000)
FEW = settings(max_examples=max(settings().max_examples // 15, 1))


def check(data, wanted, draw, tolerance=0):
    """The whole is what is wanted, and a crop is its slice."""
    ref = indexed(data)
    whole = read(ref)
    assert whole.shape == wanted.shape
    assert_allclose(whole, wanted, atol=tolerance, rtol=0)
    start = draw(st.integers(0, len(whole) - 1))
    count = draw(st.integers(1, len(whole) - start))
    assert_array_equal(read(ref, start, count), whole[start : start + count])


@pytest.mark.parametrize(("format", "subtype", "endian"), SOUNDFILE_KINDS)
@FEW
@given(
    lengths=st.lists(LENGTHS, min_size=1, max_size=3),
    channels=st.integers(1, 2),
    rate=st.sampled_from([8000, 16_000, 48_000]),
    data=st.data(),
)
def test_tagged_and_joined_files_give_what_libsndfile_reads_of_each(
    format, subtype, endian, lengths, channels, rate, data
):
    if format == "FLAC":  # A short file after a longer one is refused, in the test of indexes that know only the first.
        lengths.sort()
    files = [by_soundfile(sound(n, channels, n), format, subtype, rate, endian=endian) for n in lengths]
    joined = b"".join(data.draw(LEADS) + file + data.draw(TAILS) for file in files)
    wanted = np.concatenate([soundfile_reads(file) for file in files])
    check(joined, wanted, data.draw, 1e-6 if format == "MP3" else 0)


@pytest.mark.parametrize(("format", "codec", "options"), FFMPEG_KINDS)
@FEW
@given(length=LENGTHS, channels=st.integers(1, 2), rate=st.sampled_from([16_000, 48_000]), lead=LEADS, data=st.data())
def test_what_ffmpeg_writes_gives_what_it_reads(format, codec, options, length, channels, rate, lead, data):
    file = by_ffmpeg(sound(length, channels), format, codec, rate, **options)
    try:
        wanted = ffmpeg_reads(file)
    except av.InvalidDataError:  # Older FFmpeg cannot read its own RF64 with an odd number of bytes.
        reject()
    check(lead + file + data.draw(st.sampled_from([b"", ID3V1])), wanted, data.draw, 1e-4)


@pytest.mark.parametrize(("format", "codec", "options"), FFMPEG_KINDS)
def test_joined_files_from_ffmpeg_are_read_to_the_end(format, codec, options):
    first, second = (by_ffmpeg(sound(n, seed=n), format, codec, **options) for n in (9000, 20_000))
    whole = read(indexed(first + second))
    assert len(whole) == len(ffmpeg_reads(first)) + len(ffmpeg_reads(second))
    assert_allclose(whole[:9000], ffmpeg_reads(first)[:9000], atol=1e-4)
    assert_allclose(whole[-9000:], ffmpeg_reads(second)[-9000:], atol=0.05)  # AAC's noise filling has a history.


def test_files_of_different_formats_are_joined_in_a_dataset(tmp_path):
    files = [by_soundfile(sound(4000, seed=n), format) for n, format in enumerate(["MP3", "WAV", "AIFF", "MP3", "OGG"])]
    shard = pack(tmp_path / "0.tar", {"u.mp3": b"".join(files)})
    (batch,) = sb.BatchDataset(shard, max_cuts=9, chunking=2500, ordering="stored")
    wanted = np.concatenate([soundfile_reads(file) for file in files])
    assert_allclose(batch["audio"].reshape(-1, 1), wanted, atol=1e-6)


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG", "bare MP3", "ADTS"])
@pytest.mark.parametrize(("channels", "rate"), [(1, 24_000), (2, 16_000)])
def test_unlike_streams_are_refused_with_both_forms(format, channels, rate):
    def file(channels, rate):
        if format == "bare MP3":
            return by_ffmpeg(sound(9000, channels), "mp3", "libmp3lame", rate, write_xing="0", id3v2_version="0")
        if format == "ADTS":
            return by_ffmpeg(sound(9000, channels), "adts", "aac", rate)
        return by_soundfile(sound(9000, channels), format, rate=rate)

    with pytest.raises(sb.ExampleError, match=rf"1 channel\(s\) at 16000 Hz, then {channels} at {rate} Hz"):
        indexed(file(1, 16_000) + file(channels, rate))


def test_an_mp3_goes_on_after_the_frames_that_its_header_counts():
    counted = by_soundfile(sound(9000), "MP3")
    bare = by_ffmpeg(sound(7000), "mp3", "libmp3lame", write_xing="0", id3v2_version="0")
    assert_allclose(
        read(indexed(counted + bare)), np.concatenate([soundfile_reads(counted), ffmpeg_reads(bare)]), atol=1e-4
    )


@pytest.mark.parametrize("shares", [(1, 8), (4, 4), (8, 1)])
def test_large_chained_ogg_is_noticed_even_with_one_serial_number(shares):
    noise = np.random.default_rng(0).uniform(-0.9, 0.9, (80_000, 1)).astype(np.float32)
    links = [by_ffmpeg(np.tile(noise, (n, 1)), "ogg", "flac", fflags="+bitexact") for n in shares]
    assert sum(map(len, links)) > 1 << 20
    assert indexed(b"".join(links)).length == len(noise) * sum(shares)


@pytest.mark.parametrize("bits", [4, 12, 17, 20, 32])
@pytest.mark.parametrize("channels", [1, 2])
def test_flac_of_any_depth_is_read_whole_and_cropped(bits, channels):
    integers = np.random.default_rng(bits).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (700, channels))
    wanted = (integers / 2 ** (bits - 1)).astype(np.float32)
    ref = indexed(flac_of_depth(integers, bits))
    released = ref._replace(form=Form("flac", "<f4", (channels,), 16_000))
    for known in (ref, released):
        assert_array_equal(read(known), wanted)
        assert_array_equal(read(known, 400, 100), wanted[400:500])


@pytest.mark.parametrize("bits", [16, 20, 24])
@pytest.mark.parametrize("padding", ["below", "zeros above", "sign above"])
def test_wav_samples_padded_to_four_bytes_keep_their_level(bits, padding):
    integers = (sound(3000, 2) * 2 ** (bits - 1)).astype(np.int64)
    words = {"below": integers << 32 - bits, "zeros above": integers % 2**bits, "sign above": integers}[padding]
    ref = indexed(wav_header(4 * words.size, bits, 8, 2) + words.astype("<i4").tobytes())
    assert_array_equal(read(ref), integers / 2 ** (bits - 1))
    assert_array_equal(read(ref, 1000, 9), integers[1000:1009] / 2 ** (bits - 1))


def test_wav_whose_spare_bits_are_not_padding_is_refused():
    with pytest.raises(sb.ExampleError, match="24-bit samples in 4 bytes"):
        indexed(wav_header(4000, 24, 4) + sound(1000).tobytes())


@pytest.mark.parametrize("frame_bytes", [0, 1, 4])
def test_a_wrong_frame_size_over_packed_samples_is_ignored(frame_bytes):
    integers = (sound(1000) * 2**15).astype("<i2")
    assert_array_equal(read(indexed(wav_header(2000, 16, frame_bytes) + integers.tobytes())), integers / 2**15)


class Sparse:
    """A header, and then zeros without end."""

    def __init__(self, head):
        self.head = head

    def read(self, offset, size):
        return self.head[offset : offset + size].ljust(size, b"\0")

    def read_into(self, offset, out):
        out[:] = self.read(offset, len(out))


def huge(head, size):
    return Blob(Sparse(head), 0, len(head) + size)


def rf64_header(size, bits):
    sizes = struct.pack("<IQQQI", 28, size + 72, size, 0, 0)
    return b"RF64\xff\xff\xff\xffWAVEds64" + sizes + wav_header(2**32 - 1, bits, bits // 4, 2)[12:]


@pytest.mark.parametrize(
    "head",
    [wav_header(size, 16, 4, 2) for size in (5 << 30, 0, 0x7FFFF000, 2**32 - 1)] + [rf64_header(5 << 30, 16)],
    ids=["wrapped", "no size", "SoX's placeholder", "FFmpeg's placeholder", "RF64"],
)
def test_wav_over_4_gb_is_read_to_its_end(head):
    ref = indexed(huge(head, 5 << 30))
    assert ref.length == (5 << 30) // 4
    assert not read(ref, ref.length - 100).any()


@pytest.mark.parametrize(
    ("blob", "cause"),
    [
        (huge(wav_header((6 << 30) - 2**20, 16, 4, 2)[:40] + struct.pack("<I", 2**20), 5 << 30), "32-bit sizes"),
        (huge(rf64_header(7 << 30, 24), 7 << 30), "decodes to 10,021,590,352 bytes"),
        (huge(by_soundfile(sound(99, 2), "AIFF"), 1 << 32), "AIFF's 32-bit sizes"),
        (huge(by_soundfile(sound(99, 2), "AU"), 1 << 32), "AU's 32-bit size"),
    ],
    ids=["cut WAV", "RF64", "AIFF", "AU"],
)
def test_other_huge_files_are_refused_with_the_cause(blob, cause):
    with pytest.raises(sb.ExampleError, match=cause):
        indexed(blob)


@pytest.mark.parametrize(
    "format", ["WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "OGG", "ipod", "matroska", "ogg"]
)
def test_cut_files_are_refused(format):
    samples = sound(40_000)
    file = (
        by_soundfile(samples, format)
        if format.isupper()
        else by_ffmpeg(samples, format, "flac" if format == "ogg" else "aac")
    )
    with pytest.raises(sb.ExampleError, match="is cut"):
        indexed(file[: len(file) * 3 // 4])


def test_ogg_that_is_cut_and_filled_with_zeros_is_refused():
    file = by_soundfile(sound(90_000), "OGG")
    with pytest.raises(sb.ExampleError, match="is cut"):
        indexed(file[: len(file) // 2] + bytes(200_000))


def test_shorten_is_refused_with_the_tool_that_reads_it():
    header = b"NIST_1A\n   1024\nsample_coding -s26 pcm,embedded-shorten-v2.00\nend_head\n"
    with pytest.raises(sb.ExampleError, match=r"shorten.*sph2pipe"):
        indexed(header.ljust(1024) + b"ajkg\2" + bytes(99))


@pytest.mark.parametrize(("bit_rate", "tolerance"), [(12_000, 1e-2), (96_000, 1e-6)])
def test_opus_crops_are_near_their_slices_and_early_ones_exact(bit_rate, tolerance):
    ref = indexed(by_ffmpeg(sound(20 * 16_000), "ogg", "libopus", bit_rate=bit_rate))
    whole = read(ref)
    assert_array_equal(read(ref, 15_000, 4000), whole[15_000:19_000])
    for start in (100_001, 250_000, 300_123):
        assert_allclose(read(ref, start, 4000), whole[start : start + 4000], atol=tolerance, rtol=0)


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG"])
@FEW
@given(parts=st.integers(1, 2), rate=st.sampled_from([8000, 22_050, 48_000]), start=st.integers(0, 4000))
def test_resampled_crops_are_slices_of_the_resampled_whole(format, parts, rate, start):
    ref = indexed(by_soundfile(sound(12_000), format) * parts)
    assert_allclose(read(ref, start, 1500, rate), read(ref, rate=rate)[start : start + 1500], atol=1e-5)


@pytest.mark.parametrize("lengths", [(9000, 9000), (60_000, 5000), (5000, 60_000)])
@pytest.mark.parametrize("count", [None, 100])
def test_an_index_that_knows_only_the_first_of_joined_flac_files_serves_nothing(lengths, count):
    first, second = (by_soundfile(sound(length), "FLAC") for length in lengths)
    stale = indexed(first)._replace(data=Blob.of(first + second))
    with pytest.raises(sb.ExampleError, match="joined"):
        read(stale, 0, count)


def test_an_error_keeps_no_hold_on_the_bytes_of_damaged_flac():
    """Collecting such a hold, with the error, crashed the interpreter."""
    view = memoryview(bytes(100))
    blob = Blob(SimpleNamespace(read=lambda offset, size: view), 0, len(view))
    with pytest.raises(sb.ExampleError) as caught:
        codecs.decode(Ref(blob, 9, Form(codecs.FLAC, "<f4", (1,), 8000)), 0, np.empty(9, np.float32))
    view.release()
    assert "header is damaged" in str(caught.value)
