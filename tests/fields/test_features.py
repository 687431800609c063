"""Kaldi's and librosa's features, against those libraries."""

import importlib
import math
import random
import sys
from types import SimpleNamespace

import kaldi_native_fbank
import numpy as np
import pytest
import soxr
import torch

import streambatch as sb
from tests.corpora import load, same_batches, signal, write_audio

WENET = {"scale": 32768, "snip_edges": True, "high_hz": 0}


@pytest.fixture(scope="module")
def librosa():
    """Without Numba, which compiles for 20 s on import. What is used here runs as plain NumPy."""

    def plain(*arguments, **options):
        return arguments[0] if arguments and callable(arguments[0]) else plain

    numba = SimpleNamespace(jit=plain, njit=plain, stencil=plain, vectorize=plain, guvectorize=plain)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "numba", numba)
        importlib.import_module("librosa.feature.spectral")
    return sys.modules["librosa"]


def rows_of(shards, field, **options):
    """Each example's frames, joined from its chunks. Every batch must have the lengths that were planned."""
    dataset = sb.BatchDataset(shards, {"x": field}, max_cuts=999, ordering="stored", **options)
    pieces = {}
    for batch, planned in zip(dataset, dataset.plan(0), strict=True):
        assert batch["x_lens"].tolist() == list(planned.lens["x"])
        for key, row, length in zip(batch["keys"], batch["x"], batch["x_lens"], strict=True):
            pieces.setdefault(int(key[1:]), []).append(row[:length].numpy().copy())
    return {number: np.concatenate(own) for number, own in pieces.items()}


def assert_gives(shards, field, wanted, atol, **options):
    got = rows_of(shards, field, **options)
    for number, frames in enumerate(wanted):
        np.testing.assert_allclose(got.get(number, frames[:0]), frames, atol=atol, strict=True)


def kaldis(wave, rate=16_000, *, bins=80, scale=1, **options):
    defaults = {"dither": 0, "snip_edges": False, "window": "povey", "frame_ms": 25, "hop_ms": 10}
    given = SimpleNamespace(**{"low_hz": 20, "high_hz": -400, **defaults, **options})
    theirs = kaldi_native_fbank.FbankOptions()
    frame = theirs.frame_opts
    frame.samp_freq = rate
    frame.dither = given.dither
    frame.snip_edges = given.snip_edges
    frame.window_type = given.window
    frame.frame_length_ms = given.frame_ms
    frame.frame_shift_ms = given.hop_ms
    theirs.mel_opts.num_bins = bins
    theirs.mel_opts.low_freq = given.low_hz
    theirs.mel_opts.high_freq = given.high_hz
    kaldi = kaldi_native_fbank.OnlineFbank(theirs)
    kaldi.accept_waveform(rate, (wave * scale).tolist())
    kaldi.input_finished()
    return np.float32([kaldi.get_frame(at) for at in range(kaldi.num_frames_ready)]).reshape(-1, bins)


@pytest.mark.parametrize("seed", range(24))
def test_fbank_is_kaldis_under_any_options(tmp_path, seed):
    rng = random.Random(seed)
    rate = rng.choice([8000, 16_000, 22_050, 44_100])
    options = {
        "bins": rng.choice([13, 23, 40]),
        "snip_edges": rng.random() < 0.5,
        "window": ["povey", "hamming", "hanning", "rectangular", "blackman", "sine"][seed % 6],
        "scale": rng.choice([1, 32768]),
        "low_hz": rng.choice([0, 20, 125.5]),
        "high_hz": rng.choice([0, -400, 3400]),
        "frame_ms": rng.choice([20, 25, 32, 50]),
        "hop_ms": rng.choice([5, 10, 12.5, 40]),
    }
    width = int(rate * options["frame_ms"] / 1000)
    lengths = [rng.randrange(20, width), width - 1, width, rng.randrange(width, 9000)]
    waves = [signal(length, number) + np.float32(0.125) for number, length in enumerate(lengths)]
    sb.write(({"key": f"u{number}", "audio": (wave, rate)} for number, wave in enumerate(waves)), tmp_path)
    wanted = [kaldis(wave, rate, **options) for wave in waves]
    for way in ({}, {"chunking": rng.randint(1, 9)}, {"transforms": [sb.Volume(1)]}):
        assert_gives(tmp_path, sb.Fbank(**options), wanted, 5e-3, **way)
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, waves)), batch_first=True)
    features, lens = sb.fbank(padded, torch.tensor(lengths), rate=rate, **options)
    for row, length, frames in zip(features, lens, wanted, strict=True):
        np.testing.assert_allclose(row[:length].numpy(), frames, atol=5e-3, strict=True)
        assert (row[length:] == math.log(1e-10)).all()


@pytest.mark.filterwarnings("ignore:n_fft=", "ignore:Empty filters")
@pytest.mark.parametrize("seed", range(18))
def test_mel_is_librosas_under_any_options(tmp_path, librosa, seed):
    rng = random.Random(seed)
    rate = rng.choice([16_000, 22_050, 24_000])
    n_fft = rng.choice([255, 400, 1024])
    hop = rng.choice([75, 128, 255])
    options = {
        "n_fft": n_fft,
        "hop": hop,
        "bins": rng.choice([20, 80]),
        "width": rng.choice([None, 200]),
        "low_hz": rng.choice([0, 55, 1200]),
        "high_hz": rng.choice([None, 7600]),
        "power": rng.choice([1, 2, 1.5]),
        "center": [True, False, "hop"][seed % 3],
        "edges": ["reflect", "zeros"][seed % 2],
        "floor": rng.choice([1e-5, 1e-2]),
    }

    def librosas(wave):
        mode = {"reflect": "reflect", "zeros": "constant"}[options["edges"]]
        if options["center"] == "hop":
            wave = np.pad(wave, (n_fft - hop) // 2, mode)
        if options["center"] is not True and len(wave) < n_fft:
            return np.zeros((0, options["bins"]), np.float32)
        energies = librosa.feature.melspectrogram(
            y=wave,
            sr=rate,
            n_fft=n_fft,
            hop_length=hop,
            win_length=options["width"],
            n_mels=options["bins"],
            fmin=options["low_hz"],
            fmax=options["high_hz"],
            power=options["power"],
            center=options["center"] is True,
            pad_mode=mode,
        )
        return np.log(energies.clip(options["floor"])).T

    lengths = [rng.randrange(20, n_fft), n_fft, 12 * hop, rng.randrange(n_fft, 6000)]
    shards = write_audio(tmp_path, lengths, rate)
    wanted = [librosas(signal(length, number)) for number, length in enumerate(lengths)]
    for way in ({}, {"chunking": rng.randint(1, 4)}, {"transforms": [sb.Volume(1)]}):
        assert_gives(shards, sb.Mel(**options), wanted, 2e-3, **way)


def test_a_vocoders_crops_pair_each_frame_with_its_hop(tmp_path, librosa):
    wave = signal(20_000) / 4096  # So faint that the epsilon shows.
    sb.write([{"audio": (wave, 22_050)}], tmp_path, format="parquet")
    wave = next(iter(sb.BatchDataset(tmp_path, max_cuts=1)))["audio"][0].numpy()
    spectra = librosa.stft(np.pad(wave, 384, "reflect"), n_fft=1024, hop_length=256, center=False)
    filters = librosa.filters.mel(sr=22_050, n_fft=1024, n_mels=80, fmax=8000)
    wanted = np.log((filters @ np.sqrt(abs(spectra) ** 2 + 1e-9)).clip(1e-5)).T
    fields = {"mel": sb.Mel(high_hz=8000, center="hop", epsilon=1e-9), "audio": sb.Audio()}
    (batch,) = sb.BatchDataset(tmp_path, fields, max_cuts=5, chunking=sb.RandomCrop(32, 5))
    for start, frames, samples in zip(batch["starts"].tolist(), batch["mel"], batch["audio"], strict=True):
        np.testing.assert_allclose(frames, wanted[start : start + 32], atol=1e-3)
        np.testing.assert_array_equal(samples, wave[start * 256 : (start + 32) * 256])


FRAMINGS = [
    sb.Fbank(bins=8, snip_edges=True),
    sb.Fbank(bins=8, snip_edges=True, dither=1, frame_ms=5, hop_ms=16),
    sb.Fbank(bins=8, hop_ms=12.5),
    sb.Mel(bins=8),
    sb.Mel(bins=8, center=False),
    sb.Mel(bins=8, center="hop"),
]


@pytest.mark.parametrize("field", FRAMINGS)
def test_planned_lengths_hold_with_chunks_crops_and_speed(tmp_path, field):
    shards = write_audio(tmp_path, [1, 79, 390, 400, 1000, 1024, 1536, 1537, 3071, 5000])
    for chunking in (None, 3, sb.Chunking(4, 2, tail="shift", context=3), sb.RandomCrop(5, 2)):
        plain = rows_of(shards, field, chunking=chunking)
        same = rows_of(shards, field, chunking=chunking, transforms=[sb.Volume(1)])
        assert list(map(len, same.values())) == list(map(len, plain.values()))
        rows_of(shards, field, chunking=chunking, transforms=[sb.Speed((0.7, 1, 1.1))])


def test_snipped_chunks_of_a_long_recording_are_kaldis_after_a_transform(tmp_path):
    shards = write_audio(tmp_path, [600_000], codec="WAV")
    wanted = kaldis(signal(600_000), **WENET)
    assert_gives(shards, sb.Fbank(**WENET), [wanted], 0.02, chunking=63, transforms=[sb.Volume(1)])


def test_features_follow_speed_and_noise_fills_their_padding(tmp_path):
    shards = write_audio(tmp_path / "speech", [3000, 9000])
    wanted = [kaldis(soxr.resample(signal(length, n), 900, 1000), **WENET) for n, length in enumerate([3000, 9000])]
    assert_gives(shards, sb.Fbank(**WENET), wanted, 0.05, transforms=[sb.Speed(0.9)])
    noise = sb.Noise(write_audio(tmp_path / "noise", [9000]), p=1, pad=True)
    (batch,) = sb.BatchDataset(shards, {"x": sb.Fbank(**WENET)}, max_cuts=2, transforms=[noise])
    assert sorted(batch["x_lens"].tolist()) == [17, 54] and batch["x"].min() > 0


def test_a_missing_value_has_no_frames_and_is_padded_with_the_floor(tmp_path):
    sb.write([{"key": "u0", "audio": (signal(600), 16_000)}, {"key": "u1", "text": "none"}], tmp_path)
    (batch,) = sb.BatchDataset(tmp_path, {"x": sb.Mel(optional=True, floor=1e-3)}, max_cuts=2, ordering="stored")
    assert batch["x_lens"].tolist() == [3, 0]
    assert (batch["x"][1] == math.log(1e-3)).all()


def test_dither_is_as_loud_as_kaldis(tmp_path):
    silence = np.zeros(160_000, np.float32)
    sb.write([{"key": "u0", "audio": (silence, 16_000)}], tmp_path)
    options = {**WENET, "bins": 13, "dither": 0.1}
    wanted = kaldis(silence, **options)

    def by_function():
        return sb.fbank(torch.zeros(1, 160_000), generator=torch.Generator().manual_seed(0), **options)[0][0].numpy()

    np.testing.assert_array_equal(by_function(), by_function())
    for got in (rows_of(tmp_path, sb.Fbank(**options))[0], by_function()):
        np.testing.assert_allclose(got.mean(0), wanted.mean(0), atol=0.2)
        np.testing.assert_allclose(got.std(0), wanted.std(0), rtol=0.3)


def test_dither_depends_on_seed_epoch_and_row_alone(tmp_path):
    sb.write(({"key": f"u{n}", "audio": (np.zeros(880, np.float32), 16_000)} for n in range(6)), tmp_path)

    def dataset(epoch=0, **options):
        fields = {"x": sb.Fbank(dither=1, **WENET), "y": sb.Fbank(dither=1, **WENET)}
        made = sb.BatchDataset(tmp_path, fields, **{"max_cuts": 2, "chunking": 2, **options})
        made.set_epoch(epoch)
        return made

    def by_row(batches):
        return {
            (name, key, int(start)): row.numpy().tobytes()
            for batch in batches
            for name in "xy"
            for key, start, row in zip(batch["keys"], batch["starts"], batch[name], strict=True)
        }

    first = by_row(dataset())
    assert by_row(load(dataset(), 2)) == by_row(dataset(max_cuts=5)) == first
    assert len({*first.values(), *by_row(dataset(1)).values(), *by_row(dataset(seed=1)).values()}) == 3 * 24
    stopped = sb.Loader(dataset(), num_workers=0)
    batches = iter(stopped)
    next(batches)
    resumed = sb.Loader(dataset(), num_workers=0)
    resumed.load_state_dict(stopped.state_dict())
    same_batches(list(resumed), list(batches))


def test_sources_take_the_datasets_options_and_may_not_differ(tmp_path):
    one = write_audio(tmp_path / "one", [2000])
    other = write_audio(tmp_path / "other", [2000])
    for shared in (sb.Fbank(**WENET), sb.Mel(hop=100, floor=1e-3, pad_to=30)):
        sources = [sb.Source(one, fields={"x": type(shared)("audio")})]
        same_batches(*(list(sb.BatchDataset(own, {"x": shared}, max_cuts=1)) for own in (one, sources)))
    with pytest.raises(sb.OptionError, match=r"hop_ms=20.*set it once"):
        sb.BatchDataset([sb.Source(one, fields={"x": sb.Fbank(hop_ms=20)}), other], {"x": sb.Fbank()}, max_cuts=1)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (sb.Fbank, {"dither": -1}, "dither must be at least 0"),
        (sb.Fbank, {"snip_edges": "false"}, "True or False"),
        (sb.Fbank, {"window": "hann"}, "Did you mean 'hanning'"),
        (sb.Fbank, {"scale": 0}, "scale"),
        (sb.Fbank, {"high_hz": math.nan}, "high_hz must be a number"),
        (sb.Fbank, {"low_hz": 300, "high_hz": 200}, "Lower low_hz"),
        (sb.Fbank, {"rate": 8000, "high_hz": -3990}, "Lower low_hz"),
        (sb.Fbank, {"rate": 8000, "high_hz": 7600}, "Lower it to 4000"),
        (sb.Fbank, {"rate": 8000, "hop_ms": 0.01}, "milliseconds"),
        (sb.Mel, {"hop": 0.0125}, "hop must be a whole number"),
        (sb.Mel, {"width": 2048}, "Raise n_fft"),
        (sb.Mel, {"center": "same"}, "True, False or 'hop'"),
        (sb.Mel, {"center": "hop", "hop": 2000}, "at most n_fft"),
        (sb.Mel, {"edges": "constant"}, "'zeros'"),
        (sb.Mel, {"power": 0}, "power"),
        (sb.Mel, {"floor": 0}, "floor"),
        (sb.Mel, {"rate": 16_000, "high_hz": 11_025}, "Lower it to 8000"),
    ],
)
def test_bad_options_are_refused_at_once(kind, options, message):
    with pytest.raises(sb.OptionError, match=message):
        kind(**options)


@pytest.mark.parametrize("kind", [sb.Fbank, sb.Mel])
def test_options_that_do_not_fit_the_stored_rate_are_refused_with_the_dataset(tmp_path, kind):
    with pytest.raises(sb.OptionError, match="Lower it to 4000"):
        sb.BatchDataset(write_audio(tmp_path, [900], 8000), {"x": kind(high_hz=7600)}, max_cuts=1)
