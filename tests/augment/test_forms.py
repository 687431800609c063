"""What transforms add or return has one form in every batch, and they never see padding."""

import numpy as np
import pytest
import torch

import streambatch as sb

RATE = 8000
LENGTHS = (800, 1600, 2400, 2400, 4000)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms") / "shards"
    rng = np.random.default_rng(0)
    sb.write(
        (
            {"key": str(n), "audio": (rng.normal(0, 0.1, size).astype("f4"), RATE), "n": n}
            for n, size in enumerate(LENGTHS)
        ),
        folder,
    )
    return folder


def dataset(shards, *transforms, field=None, **options):
    fields = {"audio": field or sb.Audio(), "n": sb.Value()}
    return sb.BatchDataset(shards, fields, transforms=transforms, **{"max_cuts": 2, "ordering": "stored", **options})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"field": sb.Audio(pad_side="left", pad_multiple=7)},
        {"field": sb.Audio(channels=2, pad_side="both")},
        {"packing": True},
        {"packing": sb.Packing(5000, gap=3)},
    ],
)
def test_an_added_sequence_has_lengths_and_the_layout_of_the_field_that_it_follows(shards, options):
    def add(example, _):
        example.update(target=example["audio"].copy(), ids=np.arange(example["n"] + 1), fixed=np.ones((3, 2)))

    for batch in dataset(shards, add, **options):
        assert torch.equal(batch["target"], batch["audio"])
        assert torch.equal(batch["target_lens"], batch["audio_lens"])
        assert batch["ids_lens"].tolist() == (batch["n"] + 1).tolist()
        assert batch["fixed_lens"].tolist() == [3] * len(batch["keys"])
        if "packing" in options:
            assert [ids.tolist() for ids in sb.unpack(batch, "ids")] == [list(range(n + 1)) for n in batch["n"]]


def test_a_widened_waveform_keeps_its_type(shards):
    def smooth(example, _):
        if example["n"] % 2:
            example["audio"] = np.convolve(example["audio"], [0.5, 0.5], "same")

    assert {batch["audio"].dtype for batch in dataset(shards, smooth, max_cuts=1)} == {torch.float32}


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ({"more": 1}, "set 'more'"),
        ({"gain": 1}, "'gain' is int64, but for '0' it is float64"),
        ({"gain": None}, "'gain' is no number"),
        ({"gain": np.ones(2)}, "'gain"),
        ({"n": "three"}, "'n' is no number"),
        ({"audio": np.ones(5, np.float16)}, "float16"),
    ],
)
def test_a_row_of_another_form_is_refused_with_its_key_and_the_transform(shards, later, message):
    def fickle(example, _):
        example.update({"gain": 0.5, **(later if example["n"] == 3 else {})})

    with pytest.raises(sb.OptionError, match=f"example '3'.*{message}.*fickle"):
        list(dataset(shards, fickle, max_cuts=1))


@pytest.mark.parametrize("field", [sb.Audio(), sb.Fbank(), sb.WhisperFbank()])
def test_a_transform_sees_true_lengths_after_noise_has_filled_the_padding(shards, field):
    seen = {}

    def look(example, _):
        seen[example["key"]] = len(example.frames("audio"))

    noise = sb.Noise(shards, p=1, pad=True)
    (looked,) = dataset(shards, noise, look, field=field, max_cuts=5)
    (plain,) = dataset(shards, noise, field=field, max_cuts=5)
    assert list(seen.values()) == looked["audio_lens"].tolist()
    assert torch.equal(looked["audio"], plain["audio"])


def test_shortening_a_row_with_filled_padding_gives_its_new_length(shards):
    def thin(example, _):
        example["audio"] = example["audio"][::2]

    (batch,) = dataset(shards, sb.Noise(shards, p=1, pad=True), thin, max_cuts=5)
    assert batch["audio_lens"].tolist() == [size // 2 for size in LENGTHS]


def test_noise_fills_the_gaps_of_packed_rows(shards):
    options = {"packing": sb.Packing(5200, gap=100), "max_cuts": 3}
    (quiet,) = dataset(shards, **options)
    (noisy,) = dataset(shards, sb.Noise(shards, p=1, pad=True, snr=20), **options)
    assert torch.equal(noisy["audio_offsets"], quiet["audio_offsets"])
    assert torch.equal(noisy["audio_lens"], quiet["audio_lens"])
    assert (quiet["audio"] == 0).sum() > 200
    assert (noisy["audio"] == 0).sum() < 20
    assert (noisy["audio"] - quiet["audio"]).std() == pytest.approx(0.01, rel=0.1)


def test_noise_fills_all_the_padding_or_is_refused(shards):
    noise = sb.Noise(shards, p=1, pad=True)
    for batch in dataset(shards, noise, field=sb.Audio(pad_to=6000)):
        assert (batch["audio"] == 0).sum() < 20
    with pytest.raises(sb.OptionError, match="only padding on the right"):
        dataset(shards, noise, field=sb.Audio(pad_side="left"))


def test_features_that_lose_frames_at_the_edges_are_cropped_beside_their_audio(shards):
    fields = {"mel": sb.Mel("audio", n_fft=512, hop=64, bins=20, center=False), "audio": sb.Audio()}
    (batch,) = sb.BatchDataset(shards, fields, max_cuts=5, chunking=sb.RandomCrop(4))
    assert (batch["mel"].shape, batch["audio"].shape) == ((5, 4, 20), (5, 256))


def test_chance_does_not_move_an_added_sequence_to_another_side(shards):
    ids = sb.Derived(lambda n: [7] * (n + 1), ["n"], pad_side="left", pad_to=9)

    def add(example, _):
        example.update(three=np.ones(3, np.int64), copy=example["ids"].copy())

    fields = {"audio": sb.Audio(), "ids": ids}
    for batch in sb.BatchDataset(shards, fields, max_cuts=1, ordering="stored", transforms=[add]):
        assert batch["three"].tolist() == [[1, 1, 1]]
        assert torch.equal(batch["copy"], batch["ids"])
