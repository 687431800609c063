import numpy as np
import pytest
import torch

import streambatch as sb
from streambatch.augment.specaugment import warp
from tests.corpora import load, once, same_batches, seen, signal, some_lengths, tone, write_audio, write_features


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tones")
    sb.write(
        (
            {"audio": (tone(500, 16_000 + 999 * n), 16_000), "supervisions": [{"start": 0.5, "duration": 0.4}]}
            for n in range(24)
        ),
        folder,
    )
    return folder


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    return write_audio(tmp_path_factory.mktemp("noise"), [3000, 5000, 40_000], 8000, format="parquet")


def rows(batches, name="audio"):
    return [
        (int(key), row[:length].numpy())
        for batch in batches
        for key, row, length in zip(batch["keys"], batch[name], batch[f"{name}_lens"], strict=True)
    ]


def test_speed_changes_pitch_length_and_supervisions_within_the_cap(tones):
    dataset, factors = sb.BatchDataset(tones, max_duration=6, transforms=[sb.Speed((0.8, 1, 1.25))]), set()
    for batch, planned in zip(dataset, dataset.plan(), strict=True):
        assert batch["audio"].shape == planned.shapes["audio"] and batch["audio"].numel() <= 96_000
        for (n, row), (segment,) in zip(rows([batch]), batch["supervisions"], strict=True):
            factors.add(factor := round((16_000 + 999 * n) / len(row), 2))
            assert len(row) == int((16_000 + 999 * n) / factor + 0.5)
            np.testing.assert_allclose(row[400:-400], tone(500 * factor, len(row))[400:-400], atol=2e-3)
            assert (segment["start"], segment["duration"]) == pytest.approx((0.5 / factor, 0.4 / factor))
    assert factors == {0.8, 1, 1.25}
    with pytest.raises(sb.Error, match="even alone"):
        sb.BatchDataset(tones, max_frames=39_000, transforms=[sb.Speed()])


@pytest.mark.parametrize("kept", [0, 1 << 30])
@pytest.mark.parametrize("snr", [5, (10, 20)])
def test_noise_has_the_asked_snr(tones, noise, snr, kept, monkeypatch):
    monkeypatch.setattr("streambatch.augment.clips._KEPT_BYTES", kept)
    found = []
    for n, row in rows(sb.BatchDataset(tones, max_cuts=4, transforms=[sb.Noise(noise, snr=snr, p=0.7)])):
        clean = tone(500, 16_000 + 999 * n)
        found += [] if (row == clean).all() else [10 * np.log10(np.square(clean).sum() / np.square(row - clean).sum())]
    assert 10 < len(found) < 23
    assert found == pytest.approx([5] * len(found), abs=0.01) if snr == 5 else 10 < min(found) < max(found) - 5 < 15


@pytest.mark.parametrize("field", [sb.Audio("audio"), sb.Fbank("audio")], ids=repr)
def test_noise_as_padding_keeps_the_true_lengths(tones, noise, field):
    plain, noisy = (
        load(sb.BatchDataset(tones, {"x": field}, max_cuts=24, transforms=own))[0]
        for own in ([], [sb.Noise(noise, p=1, pad=True)])
    )
    assert noisy["x"].shape == plain["x"].shape and noisy["x_lens"].equal(plain["x_lens"])
    assert (noisy["x"][:, -5:] != field.pad_value).all()


def test_noise_on_stored_log_mel(tmp_path, noise):
    clean = sb.fbank(torch.from_numpy(signal(32_000))[None])[0][0]
    sb.write([{"features": clean}], tmp_path / "speech")
    sb.write([{"features": clean[:70] - 3}], tmp_path / "noise")
    for shards in (noise, tmp_path / "noise"):
        (batch,) = sb.BatchDataset(tmp_path / "speech", max_cuts=1, transforms=[sb.Noise(shards, snr=7, p=1)])
        assert 10 * torch.log10(clean.exp().sum() / (batch["features"][0].exp() - clean.exp()).sum()) == pytest.approx(
            7, abs=0.01
        )


def test_volume(tones):
    gains = [row.max() / 0.4 for _, row in rows(sb.BatchDataset(tones, max_cuts=4, transforms=[sb.Volume((0.5, 1.5))]))]
    assert 0.5 <= min(gains) < 0.8 and 1.2 < max(gains) <= 1.5


def test_warping_is_bicubic():
    features = torch.randn(300, 8)
    sides = [
        torch.nn.functional.interpolate(part[None, None], (size, 8), mode="bicubic")[0, 0]
        for part, size in ((features[:120], 170), (features[120:], 130))
    ]
    np.testing.assert_allclose(warp(features.numpy(), 120, 170), torch.cat(sides), atol=1e-4)


def test_specaugment_masks_within_true_lengths_and_warps_within_supervisions(tmp_path):
    ramp = np.arange(1000, dtype=np.float32)[:, None] + np.linspace(0, 0.3, 40, dtype=np.float32)
    sb.write(
        ({"x": ramp[:n], "supervisions": [{"start": 2, "duration": 3}][: n > 500]} for n in (3, 400, 1000, 1000)),
        tmp_path,
        rates={"x": 100},
    )
    masks = sb.SpecAugment(None, 2, 12, p=1)  # Too narrow to cover all bins, which would pass for a mask in time.
    (masked,) = sb.BatchDataset(tmp_path, max_cuts=4, ordering="stored", transforms=[masks])
    for row, length in zip(masked["x"].numpy(), masked["x_lens"], strict=True):
        changed = row[:length] != ramp[:length]
        assert not row[length:].any() and np.allclose(row[:length][changed], ramp[:length].mean())
        assert changed.all(axis=1).sum() <= 0.15 * length
    assert (masked["x"][2:] != torch.from_numpy(ramp)).all(dim=2).any()
    (warped,) = sb.BatchDataset(tmp_path, max_cuts=4, ordering="stored", transforms=[sb.SpecAugment(80, 0, 0, 0, p=1)])
    moved = np.flatnonzero((warped["x"][2:].numpy() != ramp).any(axis=(0, 2)))
    assert 200 <= moved[0] < moved[-1] < 500 and not warped["x"][1, :400].equal(torch.from_numpy(ramp[:400]))


def test_spec_augment_fills_its_masks_as_asked(tmp_path):
    sb.write([{"x": np.ones((500, 40), np.float32)}], tmp_path)
    (batch,) = sb.BatchDataset(tmp_path, max_cuts=1, transforms=[sb.SpecAugment(None, p=1, fill=0)])
    assert batch["x"].unique().tolist() == [0, 1]
    with pytest.raises(sb.OptionError, match="fill must be a finite number"):
        sb.SpecAugment(fill="zero")


def test_statistics_normalise_real_frames(tmp_path):
    shards, fields = write_features(tmp_path, some_lengths(40)), {"x": sb.Array()}
    stats = sb.feature_stats(sb.BatchDataset(shards, fields, max_cuts=7))
    frames = np.concatenate(
        [
            row[:n]
            for b in sb.BatchDataset(shards, fields, max_cuts=5, transforms=[sb.Normalize(stats)])
            for row, n in zip(b["x"], b["x_lens"])
        ]
    )
    assert stats["frames"] == len(frames)
    np.testing.assert_allclose([frames.mean(axis=0), frames.std(axis=0)], [[0] * 3, [1] * 3], atol=1e-4)


def test_the_full_recipe_depends_on_seed_and_epoch_but_not_on_workers_or_threads(tones, noise):
    def epoch(number, workers, **options):
        dataset = sb.BatchDataset(
            tones,
            {"x": sb.Fbank()},
            max_duration=9,
            transforms=[sb.SpecAugment(20), sb.Speed(), sb.Noise(noise)],
            **options,
        )
        dataset.set_epoch(number)
        return sorted(load(dataset, workers), key=lambda batch: batch["keys"])

    same_batches(epoch(1, 2), epoch(1, 0, threads=3))
    first = dict(rows(epoch(1, 0), "x"))
    second = dict(rows(epoch(2, 0), "x"))
    assert [np.array_equal(first[n], second[n]) for n in range(24)] == [False] * 24


def test_stages_run_in_order_and_may_add_fields(tones):
    def note(name):
        return lambda example, rng: {**example, name: example["x"].ndim, "ragged": np.ones(int(example["key"]) + 1)}

    transforms = [
        sb.Transform(lambda batch, rng: {**batch, "rows": batch["x"].ndim}, stage="batch"),
        note("late"),
        sb.Transform(note("early"), stage="waveform"),
    ]
    batch = load(sb.BatchDataset(tones, {"x": sb.Fbank()}, max_cuts=2, ordering="stored", transforms=transforms), 1)[0]
    assert (batch["early"].tolist(), batch["late"].tolist(), batch["rows"], batch["ragged"].tolist()) == (
        [1, 1],
        [2, 2],
        3,
        [[1, 0], [1, 1]],
    )


def test_growth_must_be_declared_and_shrinking_is_free(tmp_path):
    shards = write_features(tmp_path, some_lengths(40))

    def double(example, rng):
        example["x"] = example["x"].repeat(2, axis=0)

    with pytest.raises(sb.Error, match=r"example 'u\d+': a transform grew 'x'.*lengths="):
        list(sb.BatchDataset(shards, max_frames=200, transforms=[double]))
    grown = list(sb.BatchDataset(shards, max_frames=200, transforms=[sb.Transform(double, lengths=lambda n: 2 * n)]))
    assert seen(grown) == once(40)
    assert all(batch["x"][..., 0].numel() <= 200 and batch["x_lens"].equal(2 * batch["y_lens"]) for batch in grown)
    assert {
        batch["x"].shape[1]
        for batch in sb.BatchDataset(shards, max_frames=200, transforms=[lambda e, rng: {**e, "x": e["x"][:1]}])
    } == {1}
    with pytest.raises(sb.Error, match=r"example 'u\d+'.*ZeroDivisionError"):
        list(sb.BatchDataset(shards, max_frames=200, on_error="skip", transforms=[lambda example, rng: 1 / 0]))
