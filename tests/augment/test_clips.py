"""Reverb, noise by category, and the choice among transforms."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.signal

import streambatch as sb
from streambatch.augment.reverb import reverberate
from streambatch.storage.buffer import Buffer

RATE = 8000
COUNT = 120
LEVELS = {"hum": 0.25, "hiss": -0.5}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("clips")
    kinds = list(LEVELS)
    speech = (
        {"key": str(n), "audio": (np.full(300 + n, 0.125, "f4"), RATE), "kind": kinds[n % 2]} for n in range(COUNT)
    )
    noise = ({"audio": (np.full(size, LEVELS[kind], "f4"), RATE), "kind": kind} for kind in kinds for size in (70, 900))
    echo = np.zeros(50, "f4")
    echo[[10, 40]] = 0.5, -0.25
    for name, examples in {"speech": speech, "noise": noise, "echo": [{"audio": (echo, RATE)}]}.items():
        sb.write(examples, root / name)
    return root


def rows(folders, *transforms, **options):
    dataset = sb.BatchDataset(folders / "speech", {"audio": sb.Audio()}, max_cuts=9, transforms=transforms, **options)
    pairs = (zip(batch["keys"], batch["audio"], batch["audio_lens"], strict=True) for batch in dataset)
    return {int(key): row[:length].numpy().copy() for own in pairs for key, row, length in own}


@pytest.mark.parametrize("shape", [(1,), (30,), (5000,), (2, 20_000)])
@pytest.mark.parametrize("taps", [1, 700, 6000])
def test_reverb_is_a_convolution_that_keeps_time_and_power(shape, taps):
    rng = np.random.default_rng(taps)
    signal = rng.normal(size=shape).astype("f4")
    response = rng.normal(size=taps).astype("f4")
    response[taps // 3] = 9
    wet = scipy.signal.fftconvolve(np.atleast_2d(signal), response[None])[:, taps // 3 :][:, : shape[-1]]
    wanted = wet.reshape(shape) * np.sqrt((signal**2).mean() / (wet**2).mean())
    np.testing.assert_allclose(reverberate(signal, response), wanted, atol=1e-4)


@pytest.mark.parametrize("stream", [False, True])
def test_reverb_changes_rows_as_often_as_asked(folders, stream):
    found = rows(folders, sb.Reverb(folders / "echo", p=0.3), stream=stream).values()
    wet = [row for row in found if np.ptp(row) > 1e-4]
    assert 20 < len(wet) < 55
    assert all(row[29] / row[30] == pytest.approx(2, rel=1e-3) for row in wet)


@pytest.mark.parametrize("kept", [0, 1 << 20])
def test_noise_comes_from_the_partner_that_is_asked_for(folders, monkeypatch, kept):
    monkeypatch.setattr("streambatch.augment.clips._KEPT_BYTES", kept)
    hum = sb.Partner(folders / "noise", where=lambda table: table["kind"] == "hum")
    for row in rows(folders, sb.Noise(hum, snr=0, p=1)).values():
        np.testing.assert_allclose(row, 0.25, atol=1e-4)
    for number, row in rows(folders, sb.Noise(sb.Partner(folders / "noise", same="kind"), snr=0, p=1)).items():
        np.testing.assert_allclose(row, 0 if number % 2 else 0.25, atol=1e-4)


def test_clips_are_fetched_with_the_window(folders, monkeypatch):
    monkeypatch.setattr("streambatch.augment.clips._KEPT_BYTES", 0)
    served = set()
    serve = Buffer._serve
    monkeypatch.setattr(
        Buffer, "_serve", lambda own, file, needs: served.add((id(own), file.name)) or serve(own, file, needs)
    )
    rows(folders, sb.Noise(folders / "noise", p=1))
    assert len({buffer for buffer, _ in served}) == 1
    assert len(served) == 2


def test_clips_in_whole_row_groups_are_read_on_demand(folders, tmp_path, monkeypatch):
    monkeypatch.setattr("streambatch.augment.clips._KEPT_BYTES", 0)
    clips = [{"array": [0.5] * 700, "sampling_rate": RATE}] * 6
    pq.write_table(pa.table({"audio": clips}), tmp_path / "noise.parquet", row_group_size=2, compression="zstd")
    monkeypatch.setattr("streambatch.read.wishes.Party", None)
    for row in rows(folders, sb.Noise(tmp_path / "noise.parquet", snr=0, p=1)).values():
        np.testing.assert_allclose(row, 0.25, atol=1e-4)


def test_a_transform_that_is_given_twice_draws_twice(folders):
    hum = sb.Noise(sb.Partner(folders / "noise", where=lambda table: table["kind"] == "hum"), snr=0)
    assert {round(float(row[0]) * 8) for row in rows(folders, hum, hum).values()} == {1, 2, 4}


def test_one_of_applies_one_transform_to_a_row_or_none(folders):
    def double(example, _):
        example["audio"] = np.tile(example["audio"], 2)

    hum = sb.Noise(sb.Partner(folders / "noise", where=lambda table: table["kind"] == "hum"), snr=0, p=1)
    longer = sb.Transform(double, stage="waveform", lengths=lambda lens: 2 * lens)
    found = rows(folders, sb.OneOf([hum, sb.Volume(3), longer], p=0.75), max_frames=2000)
    kinds = Counter((round(float(row[0]) * 8), len(row) // (300 + number)) for number, row in found.items())
    assert kinds.keys() == {(2, 1), (3, 1), (1, 2), (1, 1)}
    assert min(kinds.values()) > 15


def test_a_built_in_transform_works_inside_another_or_says_why_not(folders):
    def inside(inner):
        return rows(folders, sb.Transform(lambda example, rng: inner(example, rng), stage="waveform"))

    assert inside(sb.Volume(2))[0][0] == pytest.approx(0.25)
    for inner in (sb.Speed(), sb.Noise(folders / "noise"), sb.Reverb(folders / "echo"), sb.OneOf([sb.Volume()])):
        with pytest.raises(sb.OptionError, match="item of `transforms`"):
            inside(inner)
    with pytest.raises(sb.OptionError, match="stages"):
        rows(folders, sb.OneOf([sb.Volume(), lambda example, _: example]))
