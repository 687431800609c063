import io

import kaldi_native_fbank
import numpy as np
import pytest
import soundfile
import soxr
import torch

import streambatch as sb
from tests.corpora import encoded, pack, signal, tone, write_audio

CODECS = [
    ("WAV", subtype)
    for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW", "IMA_ADPCM")
]
CODECS += [
    ("WAVEX", "PCM_24"),
    ("RF64", None),
    ("FLAC", "PCM_24"),
    ("FLAC", None),
    ("AIFF", None),
    ("NIST", None),
    ("MP3", None),
    ("OGG", "VORBIS"),
    ("OGG", "OPUS"),
]


def one(folder, data, field=None, **options):
    shard = pack(folder / "0.tar", {"u.wav": data})
    return next(
        iter(sb.BatchDataset(shard, {"x": field or sb.Audio("wav")}, max_cuts=9999, ordering="stored", **options))
    )


def joined(batch):
    return torch.cat(
        [
            row[:length]
            for row, length in zip(
                batch["x"].movedim(-1, 1) if batch["x"].shape[-1] != 80 else batch["x"], batch["x_lens"], strict=True
            )
        ]
    ).numpy()


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(("format", "subtype"), CODECS)
def test_every_codec_gives_what_soundfile_reads_whole_or_in_chunks(tmp_path, format, subtype, channels):
    data = encoded(signal(30_001, channels=channels), 16_000, format, subtype)
    wanted = soundfile.read(io.BytesIO(data), dtype="float32")[0]
    for chunking in (None, 7000):
        np.testing.assert_allclose(
            joined(one(tmp_path, data, chunking=chunking)), wanted, atol=1e-6 * (format == "MP3"), rtol=0
        )


@pytest.mark.parametrize(("format", "subtype"), [("WAV", None), ("FLAC", None), ("OGG", "OPUS")])
@pytest.mark.parametrize("size", [9000, 250_000])
def test_chunks_of_long_recordings_are_sought_exactly(tmp_path, format, subtype, size):
    data = encoded(tone(300, 700_000) + signal(700_000) / 9, 16_000, format, subtype)
    np.testing.assert_allclose(
        joined(one(tmp_path, data, chunking=size)),
        soundfile.read(io.BytesIO(data), dtype="float32")[0],
        atol=1e-6 * (format == "OGG"),
        rtol=0,
    )


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_wav_with_a_placeholder_size(tmp_path, size):
    data = bytearray(encoded(signal(500), format="WAV"))
    data[4:8] = data[40:44] = size.to_bytes(4, "little")
    assert joined(one(tmp_path, bytes(data))).tolist() == signal(500).tolist()


def test_mp3_with_no_length_header_is_read_to_its_end(tmp_path):
    data = encoded(np.concatenate([signal(16_000), np.zeros(160_000, np.float32)]), format="MP3")
    assert 176_000 <= len(joined(one(tmp_path, data[data.index(data[:2], 100) :]))) < 179_000


@pytest.mark.parametrize(("old", "new"), [(8000, 16_000), (44_100, 16_000), (48_000, 16_000)])
def test_resampling_keeps_pitch_and_chunks_agree_with_the_whole(tmp_path, old, new):
    data = encoded(tone(440, 40 * old + 7, old), old, "WAV", "FLOAT")
    whole = joined(one(tmp_path, data, sb.Audio("wav", rate=new)))
    assert len(whole) == int(40 * new + 7 * new / old + 0.5)
    np.testing.assert_array_equal(whole, soxr.resample(tone(440, 40 * old + 7, old), old, new))
    np.testing.assert_allclose(whole[500:-500], tone(440, len(whole), new)[500:-500], atol=1e-3)
    np.testing.assert_allclose(
        joined(one(tmp_path, data, sb.Audio("wav", rate=new), chunking=100_001)), whole, atol=1e-5
    )


def test_choosing_channels(tmp_path):
    stereo = signal(50, channels=2)
    for channels, wanted in ((1, stereo.mean(axis=1)), ([1], stereo[:, 1]), ([1, 0], stereo[:, ::-1])):
        np.testing.assert_array_equal(
            joined(one(tmp_path, encoded(stereo), sb.Audio("wav", channels=channels))), wanted
        )
    assert one(tmp_path, encoded(signal(50)), sb.Audio("wav", channels=2))["x"].shape == (1, 2, 50)
    with pytest.raises(sb.Error, match="has 2 channel"):
        one(tmp_path, encoded(stereo), sb.Audio("wav", channels=[2]))


def test_mixed_rates_or_channels_name_the_option_unless_kept_apart(tmp_path):
    rates = pack(
        tmp_path / "0.tar", {f"u{n}.flac": encoded(signal(rate), rate) for n, rate in enumerate([8000, 16_000] * 4)}
    )
    channels = pack(tmp_path / "1.tar", {f"u{n}.flac": encoded(signal(9, channels=n)) for n in (1, 2)})
    for shard, option in ((rates, "rate="), (channels, "channels=")):
        for stream in (False, True):
            with pytest.raises(sb.Error, match=option):
                list(sb.BatchDataset(shard, max_cuts=4, stream=stream))
    shapes = sorted(
        tuple(batch["audio"].shape) for batch in sb.BatchDataset(rates, max_duration=2, group_by="audio_rate")
    )
    assert shapes == [(2, 8000)] * 2 + [(2, 16_000)] * 2
    assert [tuple(b["x"].shape) for b in sb.BatchDataset(rates, {"x": sb.Audio(rate=32_000)}, max_frames=130_000)] == [
        (4, 32_000)
    ] * 2


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050])
@pytest.mark.parametrize("samples", [130, 401, 70_003])
def test_fbank_is_kaldis(tmp_path, rate, samples):
    wave, options = signal(samples) + np.float32(0.25), kaldi_native_fbank.FbankOptions()
    options.frame_opts.samp_freq, options.frame_opts.dither, options.frame_opts.snip_edges = rate, 0, False
    options.mel_opts.num_bins, options.mel_opts.high_freq = 80, -400
    kaldi = kaldi_native_fbank.OnlineFbank(options)
    kaldi.accept_waveform(rate, wave.tolist())
    kaldi.input_finished()
    wanted = np.stack([kaldi.get_frame(at) for at in range(kaldi.num_frames_ready)])
    for extra in ({}, {"chunking": 37}, {"transforms": [sb.Volume(1)]}):
        np.testing.assert_allclose(
            joined(one(tmp_path, encoded(wave, rate), sb.Fbank("wav"), **extra)), wanted, atol=5e-3
        )


def test_fbank_is_lhotses_on_real_speech(samples, tmp_path):
    from lhotse import Fbank

    for path in sorted((samples / "speech" / "LibriSpeech").rglob("*.flac"))[:3]:
        wanted = Fbank().extract(soundfile.read(path, dtype="float32")[0], 16_000)
        np.testing.assert_allclose(joined(one(tmp_path, path.read_bytes(), sb.Fbank("wav"))), wanted, atol=0.01)


def test_the_batch_functions_give_what_the_fields_give(tmp_path):
    fields = {"audio": sb.Audio(), "kaldi": sb.Fbank("audio", bins=40), "whisper": sb.WhisperFbank("audio")}
    (batch,) = sb.BatchDataset(write_audio(tmp_path, [9000, 70, 20_000, 333]), fields, max_cuts=4)
    torch.testing.assert_close(
        sb.fbank(batch["audio"], batch["audio_lens"], bins=40), (batch["kaldi"], batch["kaldi_lens"]), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(
        sb.whisper_fbank(batch["audio"], batch["audio_lens"]),
        (batch["whisper"], batch["whisper_lens"]),
        atol=1e-4,
        rtol=0,
    )
    assert batch["kaldi"].min() == pytest.approx(np.log(1e-10))


@pytest.mark.parametrize("bins", [80, 128])
def test_whisper_features_are_those_of_its_extractor(tmp_path, bins):
    from transformers import WhisperFeatureExtractor

    lengths = [33_333, 479_900, 480_000]
    (batch,) = sb.BatchDataset(
        write_audio(tmp_path, lengths), {"x": sb.WhisperFbank(bins=bins)}, max_cuts=3, ordering="stored"
    )
    wanted = WhisperFeatureExtractor(bins)(
        [signal(length, n) for n, length in enumerate(lengths)], sampling_rate=16_000, return_attention_mask=True
    )
    np.testing.assert_allclose(batch["x"], wanted["input_features"], atol=1e-3)
    assert batch["x_lens"].tolist() == np.sum(wanted["attention_mask"], axis=1).tolist()
