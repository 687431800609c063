import itertools
import random
import subprocess

import numpy as np
import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import IterableDataset, get_worker_info

import streambatch as sb
from tests.corpora import check_rows, feature_examples, frames, keys_of, load, once, seen, some_lengths, write_features

LENGTHS = some_lengths(700)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        format: write_features(tmp_path_factory.mktemp(format), LENGTHS, format=format, shard_examples=240)
        for format in ("tar", "parquet")
    }


class SplitsItself(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return itertools.islice(
            feature_examples(LENGTHS), info.id if info else 0, None, info.num_workers if info else 1
        )


class Unordered:
    def __iter__(self):
        return iter(random.SystemRandom().sample(list(feature_examples(LENGTHS)), len(LENGTHS)))


def hugging_face(folders):
    import datasets

    return (
        datasets.load_dataset(
            "parquet",
            data_files=f"{folders['parquet']}/*.parquet",
            split="train",
            streaming=True,
            cache_dir=f"{folders['tar']}-hf",
        )
        .map(lambda row: {"x": frames(row["key"], len(row["x"]))})
        .with_format("numpy")
    )


SOURCES = {
    "tar": lambda folders: folders["tar"],
    "parquet": lambda folders: folders["parquet"],
    "list": lambda folders: list(feature_examples(LENGTHS)),
    "generator": lambda folders: feature_examples(LENGTHS),
    "function": lambda folders: lambda: feature_examples(LENGTHS),
    "splits itself": lambda folders: SplitsItself(),
    "unordered": lambda folders: Unordered(),
    "webdataset": lambda folders: webdataset.WebDataset(
        f"{folders['tar']}/0000{{0..2}}.tar", shardshuffle=3, empty_check=False
    ),
    "decoded webdataset": lambda folders: webdataset.WebDataset(
        f"{folders['tar']}/0000{{0..2}}.tar", shardshuffle=False, workersplitter=None
    ).decode(),
    "hugging face": hugging_face,
    "pipe": lambda folders: (
        subprocess.Popen(["cat", *(f"{folders['tar']}/0000{n}.tar" for n in range(3))], stdout=subprocess.PIPE).stdout
    ),
}


@pytest.mark.parametrize(("world_size", "workers"), [(1, 0), (2, 2)])
@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_each_example_once(folders, source, world_size, workers):
    options = {"max_frames": 400, "stream": True, "world_size": world_size, "tail": "uneven"}
    batches = [
        batch
        for rank in range(world_size)
        for batch in load(sb.BatchDataset(SOURCES[source](folders), rank=rank, **options), workers)
    ]
    assert seen(batches) == once(700)
    for batch in batches:
        check_rows(batch)
        assert batch["x"][..., 0].numel() <= 400 and batch["text"] == [f"text {key[1:]}" for key in batch["keys"]]


@settings(max_examples=25)
@given(
    st.sampled_from([None, 2000, 30_000]),
    st.sampled_from([None, "20:8"]),
    st.sampled_from([None, True, sb.Packing(70), sb.Packing(split=True)]),
    st.sampled_from(["bucketed", "stored", "laplace"]),
    st.booleans(),
)
def test_leftovers_are_carried_and_never_lost(buffer, chunking, packing, ordering, grouped):
    examples = [{**example, "odd": example["n"] % 2} for example in feature_examples(LENGTHS[:300])]
    dataset = sb.BatchDataset(
        examples,
        max_frames=300,
        buffer_bytes=buffer,
        chunking=chunking,
        packing=packing,
        ordering=ordering,
        group_by="odd" if grouped else None,
    )
    batches = list(dataset)
    wanted = (
        sum(min(20, length - start) for length in LENGTHS[:300] for start in range(0, length, 8))
        if chunking
        else sum(LENGTHS[:300])
    )
    assert sum(int(batch["x_lens"].sum()) for batch in batches) == wanted
    assert all(batch["y"].numel() <= 300 and (not grouped or len(batch["odd"].unique()) == 1) for batch in batches)
    dataset.set_epoch(0)
    assert keys_of(dataset) == keys_of(batches)


def test_stored_order_is_that_of_the_index_across_windows(folders):
    indexed, streamed = (
        sb.BatchDataset(folders["tar"], max_frames=300, ordering="stored", buffer_bytes=30_000, stream=stream)
        for stream in (False, True)
    )
    assert keys_of(streamed) == keys_of(indexed)


def test_the_buffer_starts_small_and_is_bounded_in_bytes():
    read = []
    source = (read.append(1) or example for example in feature_examples(itertools.cycle([50]), 100))
    served, held = 0, []
    for batch in itertools.islice(sb.BatchDataset(source, max_cuts=10, buffer_bytes=20 << 20), 400):
        held.append(len(read) - served)
        served += len(batch["keys"])
    assert held[0] == 256 and 900 < max(held) < (20 << 20) / 20_000


@pytest.mark.parametrize("dtypes", [["i4"], ["i4", "i8"]])
def test_windows_of_many_short_examples(dtypes):
    examples = [{"x": np.full(n % 9 + 1, n, dtypes[n % len(dtypes)])} for n in range(20_000)]
    batches = list(sb.BatchDataset(examples, {"x": sb.Array(dtype="int64")}, max_frames=4000))
    assert sorted(n for batch in batches for n in batch["x"][:, 0].tolist()) == list(range(20_000))


def test_several_ranks_need_a_fixed_number_of_steps(folders):
    with pytest.raises(sb.Error, match="epoch_steps"):
        sb.BatchDataset(folders["tar"], max_cuts=9, stream=True, rank=0, world_size=2)
    for rank in range(2):
        loader = sb.Loader(
            sb.BatchDataset(folders["tar"], max_cuts=40, stream=True, rank=rank, world_size=2, epoch_steps=25),
            num_workers=2,
        )
        first, second = keys_of(loader), keys_of(loader)
        assert len(first) == len(second) == len(loader) == 25 and first != second


def test_a_generator_goes_on_across_epochs_and_says_when_it_is_used_up():
    loader = sb.Loader(sb.BatchDataset(feature_examples(LENGTHS[:40]), max_cuts=4, epoch_steps=5))
    assert seen([*loader, *loader]) == once(40)
    with pytest.raises(sb.Error, match="ended before"):
        list(loader)
    dataset = sb.BatchDataset(feature_examples(LENGTHS[:40]), max_cuts=4)
    assert len(list(dataset)) == 10
    with pytest.raises(sb.Error, match="only once"):
        list(dataset)
