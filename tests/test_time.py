"""Whatever has a rate or times is cropped, chunked and packed in step, or refused."""

import numpy as np
import pytest
import torch

import streambatch as sb
from streambatch.plan.limits import Cuts, Frames
from streambatch.plan.partners import Choice, Pairing
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Axis
from streambatch.plan.version1.recipe import Recipe1
from tests.plan.strategies import planned, table

RATE = 16_000
HOP = 320
SAMPLES = [400_000, 16_000, 15_999, 16_500, 14_500, 9_700, 4_000, 30_000]


def numbers(text):
    return list(map(int, text.split()))


UNITS = {"audio": sb.Audio(), "units": sb.Tokens("km", numbers, rate=50, pad_value=-100)}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Each sample tells the label that lies over it."""

    def example(number, samples):
        word = {"start": 0.1, "duration": 0.1, "alignment": {"word": [["a", 0.15, 0.05]]}}
        return {
            "key": str(number),
            "audio": ((np.arange(samples) // HOP + 1).astype(np.int16), RATE),
            "km": " ".join(map(str, range(1, samples // HOP + 1))),
            "ids": np.arange(3),
            "supervisions": [word],
        }

    folder = tmp_path_factory.mktemp("time")
    sb.write(map(example, range(len(SAMPLES)), SAMPLES), folder / "shards")
    (folder / "all.uem").write_text("0 1 2.0 3.5\n0 1 10 10.5\n7 1 0.5 9\n")
    return folder / "shards"


def labels_heard(audio):
    return (audio[::HOP] * 2**15).round().long()


@pytest.mark.parametrize(
    "crop", [sb.RandomCrop(250_000), sb.RandomCrop({"audio": 250_000, "units": 781}), sb.RandomCrop(seconds=15.625)]
)
def test_huberts_crops_start_at_any_label(shards, crop):
    dataset = sb.BatchDataset(shards, UNITS, max_cuts=1, chunking=crop, where=lambda table: table["duration"] > 20)
    (batch,) = dataset
    assert (batch["audio"].shape, batch["units"].shape) == ((1, 250_000), (1, 781))
    assert labels_heard(batch["audio"][0])[:781].equal(batch["units"][0])
    assert len({int(dataset.plan(epoch)[0].starts[0]) for epoch in range(10)}) > 7


@pytest.mark.parametrize("short", ["keep", "pad", "wrap", "drop"])
@pytest.mark.parametrize("field", [sb.Audio("audio"), sb.Fbank("audio"), sb.Fbank("audio", snip_edges=True)], ids=str)
def test_crops_have_their_size_at_every_speed(shards, field, short):
    speed = sb.Speed([0.3, 0.9, 1.0, 1.1])
    crop = sb.RandomCrop(seconds=1, short=short)
    dataset = sb.BatchDataset(shards, {"x": field}, max_cuts=32, chunking=crop, transforms=[speed], repeat=4)
    (batch,) = dataset
    size = 100 if isinstance(field, sb.Fbank) else RATE
    assert batch["x_lens"].tolist() == dataset.plan(0)[0].lens["x"].tolist()
    assert batch["x_lens"].max() == size
    assert (batch["x_lens"].min() == size) == (short != "keep")
    assert len(set(batch["keys"])) == (2 if short == "drop" else len(SAMPLES))


def test_supervisions_wrap_and_change_speed_with_their_audio(shards):
    fields = {"audio": sb.Audio(), "supervisions": sb.Supervisions()}
    crop = sb.RandomCrop(seconds=0.85, short="wrap")
    batch = sb.BatchDataset(shards, fields, max_cuts=1, chunking=crop, transforms=[sb.Speed(0.5)]).batch(["6"])
    (segments,) = batch["supervisions"]
    assert [own["start"] for own in segments] == pytest.approx([0.2, 0.7])
    assert [own["duration"] for own in segments] == pytest.approx([0.2, 0.15])
    assert segments[1]["alignment"]["word"] == [["a", pytest.approx(0.8), pytest.approx(0.05)]]
    assert batch["audio"][0, 9000:12_000].allclose(batch["audio"][0, 1000:4000], atol=1e-5)


def test_crops_stay_inside_the_regions_of_a_uem_and_a_state_knows_them(shards, tmp_path):
    crop = sb.RandomCrop(seconds=1, count=50, short="drop", within="regions")

    def loader(uem):
        return sb.Loader(sb.BatchDataset(shards, {"audio": sb.Audio()}, max_cuts=100, chunking=crop, join=uem))

    first = loader(shards.parent / "all.uem")
    (batch,) = first
    allowed = {"0": (2, 2.5), "7": (0.5, 0.875)}
    for key, start in zip(batch["keys"], (batch["starts"] / RATE).tolist(), strict=True):
        assert allowed[key][0] <= start <= allowed[key][1]
    assert first.counts()["too_short"] == len(SAMPLES) - 2
    (tmp_path / "other.uem").write_text("0 1 2.0 4\n")
    with pytest.raises(sb.OptionError, match="other data or options"):
        loader(tmp_path / "other.uem").load_state_dict(first.state_dict())


def test_a_stream_crops_and_packs_in_step(shards):
    crop = sb.RandomCrop(seconds=0.2, short="wrap", within="supervisions")
    packing = sb.Packing(RATE, gap=100)
    (batch,) = sb.BatchDataset(shards, UNITS, max_cuts=8, chunking=crop, packing=packing, stream=True)
    assert [piece.tolist() for piece in sb.unpack(batch, "units")] == [[6, 7, 8, 9, 10] * 2] * len(SAMPLES)
    for audio, units in zip(batch["audio"], batch["units"], strict=True):
        assert labels_heard(audio).equal(units.clamp(min=0))


def test_chunks_with_no_label_are_left_out_and_counted(shards):
    dataset = sb.BatchDataset(shards, UNITS, max_cuts=900, chunking=3 * HOP)
    (batch,) = dataset
    assert batch["units_lens"].min() > 0
    assert dataset.counts()["empty_chunks"] == sum(0 < samples % (3 * HOP) < HOP for samples in SAMPLES) > 0


@pytest.mark.parametrize("labels", [230, 250])
def test_a_size_may_have_an_overhang(labels):
    chunking = sb.Chunking({"data": 17_000, "classes": 100}, {"data": 8000, "classes": 50}, variance=0.5)
    for draw in (0, 0.7):
        spans = chunking.spans({"data": labels * 160 + 1000, "classes": labels}, draw)
        assert spans[-1]["classes"][1] == labels
        for span in spans:
            low, high = span["classes"]
            assert low < high
            assert span["data"] == (low * 160, high * 160 + 1000)


def test_whispers_gaps_hold_its_silence(shards):
    options = {"fields": {"x": sb.WhisperFbank("audio")}, "max_cuts": 1, "where": lambda table: table["key"] == "1"}
    (alone,) = sb.BatchDataset(shards, **options)
    (packed,) = sb.BatchDataset(shards, **options, repeat=2, packing=sb.Packing(3000, gap=20))
    for frame in (110, 2999):
        assert packed["x"][0, :, frame].allclose(alone["x"][0, :, -1], atol=1e-5)


def test_the_first_of_the_named_fields_gives_the_units(shards):
    packing = sb.Packing(2000, gap=3, fields=["units", "audio"])
    (batch,) = sb.BatchDataset(shards, UNITS, max_cuts=8, ordering="stored", packing=packing)
    assert batch["rows"].tolist() == [0] * len(SAMPLES)
    assert batch["units_offsets"][1] == SAMPLES[0] // HOP + 3
    assert batch["audio_offsets"][1] == SAMPLES[0] + 3 * HOP
    assert batch["cu_seqlens"].equal(batch["units_cu_seqlens"])


def test_position_ids_are_those_of_transformers(shards):
    transformers = pytest.importorskip("transformers.data.data_collator")
    (batch,) = sb.BatchDataset(shards, UNITS, max_cuts=8, packing=sb.Packing(fields="units", position_ids=True))
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    wanted = collate([{"input_ids": piece} for piece in sb.unpack(batch, "units")], "pt")
    torch.testing.assert_close(batch["units"][None], wanted["input_ids"])
    torch.testing.assert_close(batch["position_ids"][None], wanted["position_ids"])
    torch.testing.assert_close(batch["seq_idx"][None], wanted["seq_idx"])
    torch.testing.assert_close(batch["cu_seqlens"], wanted["cu_seq_lens_q"])
    assert batch["max_seqlen"] == wanted["max_length_q"]


@pytest.mark.parametrize(
    ("fields", "options", "cause"),
    [
        (UNITS, {"transforms": [sb.Speed()]}, "out of step"),
        (UNITS, {"chunking": sb.RandomCrop(100)}, "only 0.3125 frames of 'units'"),
        (UNITS, {"chunking": sb.RandomCrop(RATE, within="region")}, "no field or column"),
        (UNITS, {"chunking": sb.RandomCrop(RATE, within="km")}, "has no regions"),
        (UNITS, {"packing": sb.Packing(fields="unit")}, "Did you mean 'units'"),
        (UNITS, {"packing": sb.Packing({"audio": RATE}, fields="units")}, "not packed"),
        (UNITS, {"packing": sb.Packing(fields="units", split=True)}, "not packed"),
        ({**UNITS, "seq_idx": sb.Text("km")}, {"packing": sb.Packing(position_ids=True)}, "another name"),
        ({"ids": sb.Array(rate=49.9713)}, {"packing": True}, "cannot be packed in step"),
        ({"ids": sb.Array()}, {"packing": sb.Packing(gap=160)}, "gap in 'ids' is not known"),
        ({"ids": sb.Array()}, {"chunking": sb.RandomCrop(seconds=1)}, "frame rate for 'ids'"),
        ({"ids": sb.Array()}, {"chunking": sb.RandomCrop({"audio": 250_000, "ids": 781})}, "Give each field its rate"),
        ({"ids": sb.Array(rate=50)}, {"chunking": RATE}, "where="),
    ],
)
def test_what_cannot_keep_time_is_refused(shards, fields, options, cause):
    with pytest.raises(sb.OptionError, match=cause):
        sb.BatchDataset(shards, {"audio": sb.Audio(), **fields}, max_cuts=4, **options)


def first_jobs(tables, recipe, limit):
    schedule = planned(tables, recipe, Budget((limit,)))
    return schedule.jobs(schedule.start(0, None, 0), 0, 0)


@pytest.mark.parametrize("aligned", [False, True])
def test_a_hidden_field_takes_no_room_and_one_that_follows_is_packed_with_its_model(aligned):
    axes = (Axis("x", 100), Axis("mask", 25, like="x"), Axis("secret", 8000, hidden=True))
    recipe = Recipe(axes, packing=sb.Packing(fields="x", aligned=aligned))
    (job,) = first_jobs([table([10] * 3, [0] * 3, [9000] * 3)], recipe, Frames(36))
    _, offsets = recipe.packer.layout(job.rows.length, job.line)
    assert offsets[:2].tolist() == ([[0, 10, 20]] * 2 if aligned else [[0, 12, 24], [0, 3, 6]])


@pytest.mark.parametrize("short", ["pad", "wrap", "drop"])
def test_a_partners_crop_has_the_size_at_every_speed(short):
    lengths = np.arange(5, 45)
    zeros = np.zeros(40, np.int64)
    choice = Choice(np.flatnonzero(lengths > 22) if short == "drop" else np.arange(40))
    axes = (Axis("x", 10, audio=True), Axis("other", 20, audio=True, partner=0))
    recipe = Recipe(axes, (900, 1100), chunking=sb.RandomCrop(10, short=short))
    (job,) = first_jobs([table(lengths, zeros + 44, pairings=[Pairing(choice, {1: lengths})])], recipe, Cuts(40))
    assert (job.rows.length == [[10], [20]]).all()
    assert (job.rows.start[1] + job.rows.size[1] <= lengths[job.rows.partner[0]]).all()


def test_version_1_keeps_its_empty_chunks_its_crops_and_its_gaps():
    axes = (Axis("x", 40, audio=True), Axis("y", 10))
    tables = [table([90, 90], [22, 22])]
    (job,) = first_jobs(tables, Recipe1(axes, chunking=sb.Chunking(44)), Cuts(9))
    assert sorted(job.rows.size[1].tolist()) == [0, 0, 11, 11, 11, 11]
    (job,) = first_jobs(tables, Recipe1(axes, chunking=sb.RandomCrop({"x": 41, "y": 10})), Cuts(9))
    assert set(job.rows.start[0].tolist()) <= {0, 41}
    (job,) = first_jobs(tables, Recipe1(axes, (2000,), chunking=sb.RandomCrop({"x": 40})), Cuts(9))
    assert job.rows.length[0].tolist() == [20, 20]
    recipe = Recipe1(axes, packing=sb.Packing(gap=3))
    (job,) = first_jobs(tables, recipe, Cuts(9))
    assert recipe.packer.layout(job.rows.length, job.line)[1].tolist() == [[0, 93], [0, 25]]
