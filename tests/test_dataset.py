"""The dataset through real DataLoader workers."""

import copy
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import streambatch as sb
from tests.corpora import ROOT, check_rows, keys_of, load, once, same_batches, seen, some_lengths, write_features

LENGTHS = some_lengths(150)


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Narrow rows are gathered from memory and wide ones read one by one, from tar and from Parquet."""
    return {
        (format, width): write_features(
            tmp_path_factory.mktemp(format), LENGTHS, width, format=format, shard_examples=60
        )
        for format in ("tar", "parquet")
        for width in (3, 120)
    }


@pytest.fixture
def shards(corpora):
    return corpora["tar", 3]


def only_slices(batch):
    return {**batch, "x": batch["x"][:, :], "first": batch["x"][0]}


def in_place(batch):
    batch["first"] = batch["x"][0]
    return batch


@settings(max_examples=40)
@given(
    st.sampled_from(["tar", "parquet"]),
    st.sampled_from([3, 120]),
    st.integers(0, 8),
    st.integers(60, 500),
    st.sampled_from([None, "20:8", 25]),
    st.sampled_from([None, only_slices, in_place]),
    st.sampled_from([None, 30_000]),
)
def test_kept_batches_hold_each_row_once_within_the_cap_as_planned(
    corpora, format, width, workers, cap, chunking, collate_fn, buffer
):
    dataset = sb.BatchDataset(corpora[format, width], max_frames=cap, chunking=chunking, buffer_bytes=buffer)
    batches, plan = load(dataset, workers, collate_fn=collate_fn), dataset.plan(0, num_workers=workers)
    for batch in batches:
        check_rows(batch, width)
        assert batch["x"].shape[0] * batch["x"].shape[1] <= cap
        assert (
            batch["text"] == [f"text {n}" for n in batch["n"].tolist()] == [f"text {key[1:]}" for key in batch["keys"]]
        )
    step = {None: 999, "20:8": 8, 25: 25}[chunking]
    assert seen(batches) == {f"u{n}": -(-length // step) for n, length in enumerate(LENGTHS)}
    assert (len(batches), keys_of(batches), [b["x"].shape for b in batches]) == (
        len(dataset),
        plan.keys,
        [b.shapes["x"] for b in plan],
    )


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_start_methods_and_persistent_workers_give_the_same_epochs(shards, method):
    dataset = sb.BatchDataset(shards, max_frames=200, chunking="20:8", where=lambda table: table["n"] > 3)
    loader = DataLoader(
        dataset,
        batch_size=None,
        num_workers=2,
        multiprocessing_context=method,
        persistent_workers=True,
        collate_fn=in_place,
    )
    epochs = []
    for epoch in (0, 3):
        dataset.set_epoch(epoch)
        epochs.append(list(loader))
        same_batches(epochs[-1], load(dataset, 2, collate_fn=in_place))
    assert keys_of(epochs[0]) != keys_of(epochs[1])


def test_threads_copies_and_other_folders_change_nothing(corpora, tmp_path):
    dataset = sb.BatchDataset(corpora["tar", 120], max_frames=200, threads=1)
    moved = write_features(tmp_path, LENGTHS, 120, shard_examples=60)
    batches = list(copy.copy(dataset))
    for twin in (
        sb.BatchDataset(moved, max_frames=200, threads=3),
        copy.deepcopy(dataset),
        pickle.loads(pickle.dumps(dataset)),
    ):
        same_batches(list(twin), batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slice_or_numpy_view_keeps_its_slot(corpora, workers):
    loader = DataLoader(sb.BatchDataset(corpora["tar", 120], max_frames=100), batch_size=None, num_workers=workers)
    views = [
        (batch["x"][0, :1].numpy(), batch["x"][0, :1].clone()) for step, batch in enumerate(loader) if step % 9 == 0
    ]
    assert all(np.array_equal(view, truth) for view, truth in views)


def test_slots_are_recycled_and_leave_no_descriptors_or_mappings(corpora):
    def usage():
        gc.collect()
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), maps.read().count("memfd:streambatch")

    loader = sb.Loader(sb.BatchDataset(corpora["tar", 120], max_frames=100), num_workers=2)
    assert len({batch["x"].data_ptr() for batch in loader}) <= 16 < len(loader)
    before = usage()
    for _ in range(3):
        kept = list(loader)
        assert usage()[0] <= before[0] + 4
    del kept
    assert usage()[1] == 0


def test_a_forked_child_does_not_release_its_parents_batch(corpora):
    batches = iter(DataLoader(sb.BatchDataset(corpora["tar", 120], max_frames=100), batch_size=None, num_workers=1))
    kept = [next(batches)]
    child = multiprocessing.get_context("fork").Process(target=kept.clear)
    child.start()
    child.join()
    assert sum(1 for _ in batches) > 20
    check_rows(kept[0], 120)


def test_a_batch_that_cannot_be_pickled_raises_and_does_not_hang(shards):
    dataset = sb.BatchDataset(shards, max_cuts=4, transforms=[lambda example, rng: {**example, "code": lambda: 0}])
    with pytest.raises(sb.Error, match="cannot leave its worker"):
        load(dataset, 1, timeout=30)


def test_batch_size_one_works_and_more_is_explained(shards):
    dataset = sb.BatchDataset(shards, max_frames=200)
    dataset.set_epoch(0)
    same_batches(list(DataLoader(dataset, num_workers=1)), list(dataset))
    with pytest.raises(sb.Error, match="batch_size=None"):
        next(iter(DataLoader(dataset, batch_size=2)))


def test_the_default_conversion_still_turns_arrays_into_tensors(shards):
    extra = sb.Transform(lambda batch, rng: batch.update(extra=np.ones(2)), stage="batch")
    batch = load(sb.BatchDataset(shards, max_cuts=99, transforms=[extra]))[0]
    assert isinstance(batch["extra"], torch.Tensor) and list(batch)[:3] == ["keys", "x", "x_lens"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_cuts": None}, "needs a limit"),
        ({"fields": {"x": sb.Array("z.npy")}}, r"Did you mean '[xy].npy'.*'txt'"),
        ({"fields": {"t": sb.Text("json:speker")}}, "json:speker"),
        ({"fields": {"x": sb.Audio("txt")}}, "holds text data"),
        ({"fields": {"x": sb.Array}}, "Give a field"),
        ({"fields": {"keys": sb.Text("txt")}}, "Rename"),
        ({"fields": {"y": sb.Array(pad_value=0.5)}}, "does not fit"),
        ({"max_frames": {"z": 5}}, "not a sequence field"),
        ({"max_frames": 58}, r"example 'u\d+' has 59 frames of 'x'(?s:.*)oversize="),
        ({"max_frames": -1}, "whole number"),
        ({"max_duration": 5}, "needs a frame rate"),
        ({"ordering": "bucket"}, "Did you mean 'bucketed'"),
        ({"chunking": "ten"}, "whole number"),
        ({"where": lambda table: table["m"] > 0}, "no column 'm'"),
        ({"where": lambda table: table["n"] < 0}, "zero steps"),
        ({"where": lambda table: True}, "one bool for each"),
        ({"limits": [lambda longest: 5 if longest["x"] > 3 else 9]}, "np.where"),
        ({"rank": 2, "world_size": 2}, "does not exist"),
        ({"epoch_steps": 0}, "epoch_steps"),
        ({"shards": "nowhere/*.tar"}, "No shards match 'nowhere"),
        ({"shards": []}, "list is empty"),
        ({"shards": "pipe:cat x.tar"}, "never runs"),
        ({"shards": "x{0..99999999999}.tar"}, "over 1,000,000"),
    ],
)
def test_mistakes_fail_at_construction_and_say_what_to_do(shards, options, message):
    with pytest.raises(sb.Error, match=message):
        sb.BatchDataset(**{"shards": shards, "max_cuts": 4, **options})


def test_ways_to_name_shards(shards):
    listed = [f"{shards}/0000{n}.tar" for n in range(3)]
    for spelling in (
        f"{shards}/*",
        f"{shards}/{{00000..00002}}.tar",
        listed,
        [f"{shards}/0000[01].tar", f"file://{listed[2]}"],
    ):
        assert sb.BatchDataset(spelling, max_cuts=9).plan().keys == sb.BatchDataset(shards, max_cuts=9).plan().keys
    with pytest.raises(sb.Error, match="listed twice"):
        sb.BatchDataset([shards, listed[0]], max_cuts=9)
    with pytest.raises(sb.Error, match=r"00003\.tar"):
        sb.BatchDataset(f"{shards}/{{00000..00003}}.tar", max_cuts=9)


def test_oversize_rows_are_skipped_and_counted_or_sent_alone(shards):
    skipping, alone = (sb.BatchDataset(shards, max_frames=50, oversize=policy) for policy in ("skip", "alone"))
    assert set(seen(skipping)) == {f"u{n}" for n, length in enumerate(LENGTHS) if length <= 50}
    assert skipping.counts() == skipping.plan().dropped == {"oversize": sum(length > 50 for length in LENGTHS)}
    assert seen(alone) == once(150)
    assert all(len(batch["keys"]) == 1 for batch in alone if batch["x"].shape[1] > 50)


@pytest.mark.parametrize("width", [3, 120])
@pytest.mark.parametrize("side", ["right", "left", "both"])
def test_padding_options_count_against_the_cap(corpora, side, width):
    field = sb.Array(dtype=torch.float64, pad_value=-1, pad_side=side, pad_to=24, pad_multiple=16)
    for batch in sb.BatchDataset(corpora["parquet", width], {"x": field}, max_frames=130):
        rows, frames, _ = batch["x"].shape
        assert (frames, batch["x"].dtype) == (
            32 if batch["x_lens"].max() <= 32 else 48 if batch["x_lens"].max() <= 48 else 64,
            torch.float64,
        )
        assert rows * frames <= 130
        for row, length in zip(batch["x"][..., 0].tolist(), batch["x_lens"].tolist(), strict=True):
            left = {"right": 0, "left": frames - length, "both": (frames - length + 1) // 2}[side]
            assert [value >= 0 for value in row] == [left <= at < left + length for at in range(frames)]


@pytest.mark.parametrize("width", [3, 120])
@pytest.mark.parametrize("packing", [True, sb.Packing(100, gap=2), sb.Packing(32, split=True)])
def test_packed_batches_unpack_to_their_examples(corpora, packing, width):
    dataset, found = sb.BatchDataset(corpora["tar", width], max_frames=300, packing=packing), 0
    for batch, planned in zip(load(dataset, 2), dataset.plan(0, num_workers=2), strict=True):
        pieces = sb.unpack(batch, "x")
        check_rows({**batch, "x": torch.nn.utils.rnn.pad_sequence(pieces, batch_first=True)}, width)
        assert batch["x"].shape == planned.shapes["x"] and batch["x"].numel() <= 300 * width
        assert batch["x"].double().sum() == sum(piece.double().sum() for piece in pieces)
        assert batch["cu_seqlens"].tolist() == [0, *np.cumsum(list(map(len, pieces)))]
        found += int(batch["cu_seqlens"][-1])
    assert found == sum(LENGTHS)


def test_fields_at_two_rates_stay_aligned_in_chunks_and_crops(tmp_path):
    sb.write(
        ({"x": np.arange(4 * n), "y": np.arange(n), "text": "ab"} for n in (30, 7, 100)),
        tmp_path,
        rates={"x": 100, "y": 25},
    )
    fields = {"x": sb.Array(), "y": sb.Array(), "ids": sb.Tokens("text", lambda text: list(text.encode()))}
    starts = []
    for epoch, chunking in enumerate(["40:16", sb.Chunking(40, variance=0.5), sb.RandomCrop(40), sb.RandomCrop(40)]):
        dataset = sb.BatchDataset(tmp_path, fields, max_cuts=99, chunking=chunking, ordering="stored")
        dataset.set_epoch(epoch)
        (batch,) = dataset
        assert batch["x"][:, ::4].equal(batch["y"] * 4) and batch["x"][:, 0].equal(batch["starts"])
        assert batch["ids"].tolist() == [[97, 98]] * len(batch["keys"])
        starts.append(batch["starts"].tolist())
    assert starts[2] != starts[3] and batch["x_lens"].tolist() == [40, 28, 40]
    with pytest.raises(sb.Error, match=r"is 10\.5 frames of 'y'"):
        sb.BatchDataset(tmp_path, fields, max_cuts=99, chunking=42)


def test_order_within_batches_and_random_drop(shards):
    dataset = sb.BatchDataset(shards, max_cuts=8, sort_in_batch="descending", drop=0.3)
    assert all((batch["x_lens"].diff() <= 0).all() for batch in dataset)
    kept = seen(dataset)
    assert 80 < len(kept) == 150 - dataset.counts()["random_drop"] < 125
    assert seen(dataset) != kept


def test_looking_at_chosen_and_worst_batches(shards):
    dataset = sb.BatchDataset(shards, max_frames=200)
    batch, worst = dataset.batch(["u7", "u140", "u3"]), dataset.worst_batches()
    check_rows(batch)
    assert batch["keys"] == ["u7", "u140", "u3"] and batch.to("meta")["x"].is_meta
    assert worst["longest row of x"]["x"].shape[1] == max(LENGTHS)
    assert len(worst["most rows"]["keys"]) == max(map(len, dataset.plan()))
    assert (
        "150 examples in 3 shard(s)" in repr(dataset)
        and "padding=" in repr(dataset.plan())
        and "x: float32[3, " in repr(batch)
    )
    with pytest.raises(sb.Error, match="no example 'u999'"):
        dataset.batch(["u999"])


def test_the_public_names():
    assert set(sb.__all__) == {
        "balanced",
        "OneOf",
        "Clips",
        "Derived",
        "Reverb",
        "Partner",
        *(
            "BatchDataset",
            "Loader",
            "Batch",
            "Source",
            "write",
            "stitch",
            "unpack",
            "limits",
            "Chunking",
            "RandomCrop",
            "Packing",
            "Plan",
            "Example",
            "Limit",
        ),
        *("Field", "SequenceField", "Array", "Audio", "Fbank", "WhisperFbank", "Text", "Tokens", "Value", "Bytes"),
        *("Supervisions", "Image", "Video", "Mel", "fbank", "whisper_fbank"),
        *("Transform", "Speed", "Volume", "Noise", "SpecAugment", "Normalize", "feature_stats"),
        *("Error", "OptionError", "ExampleError", "ShardError", "MissingExtraError"),
    }
    assert all(getattr(sb, name) for name in sb.__all__)


def test_the_planner_the_command_line_and_conversion_load_no_torch():
    code = (
        "import sys, streambatch.plan.schedule, streambatch.cli.main, "
        "streambatch.cli.convert; assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0
