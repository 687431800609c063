"""What counts as a stream, and what the streams of other libraries bring with them."""

import collections
import functools
import io
import os

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import webdataset
from datasets.distributed import split_dataset_by_node

import streambatch as sb
from tests.corpora import feature_examples, load, once, seen, some_lengths, write_features

COUNT = 24
LENGTHS = some_lengths(COUNT)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    write_features(folder, LENGTHS, shard_examples=6)
    return sorted(folder.glob("*.tar"))


class Listing:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class StartsOver:
    def __iter__(self):
        self.examples = feature_examples(LENGTHS)
        return self

    def __next__(self):
        return next(self.examples)


LISTINGS = {
    "glob": lambda paths: paths[0].parent.glob("*.tar"),
    "map": lambda paths: map(str, paths),
    "generator": lambda paths: (path for path in paths),
    "scandir": lambda paths: filter(lambda entry: entry.name.endswith(".tar"), os.scandir(paths[0].parent)),
    "keys": lambda paths: dict.fromkeys(paths).keys(),
    "frozenset": frozenset,
    "deque": collections.deque,
    "array": lambda paths: np.array([str(path) for path in paths]),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("listing", LISTINGS)
def test_any_iterator_or_collection_of_paths_names_shards(paths, listing, stream):
    dataset = sb.BatchDataset(LISTINGS[listing](paths), max_cuts=4, stream=stream)
    assert repr(dataset).startswith("BatchDataset(stream") == stream
    assert seen(dataset) == seen(dataset) == once(COUNT)


def test_another_iterable_of_paths_is_streamed(paths):
    assert seen(load(sb.BatchDataset(Listing(paths), max_cuts=4), 2)) == once(COUNT)


def test_a_set_of_paths_has_the_same_order_in_every_process(paths):
    assert sb.BatchDataset(set(paths), max_cuts=4).plan().keys == sb.BatchDataset(paths, max_cuts=4).plan().keys


def test_a_glob_without_matches_is_refused(tmp_path):
    with pytest.raises(sb.Error, match="Check the glob"):
        sb.BatchDataset(tmp_path.glob("*.tar"), max_cuts=4)


def test_an_iterator_of_examples_keeps_its_first():
    assert seen(sb.BatchDataset(map(dict, feature_examples(LENGTHS)), max_cuts=4)) == once(COUNT)
    dataset = sb.BatchDataset(StartsOver(), max_cuts=4)
    assert seen(dataset) == seen(dataset) == once(COUNT)


def test_a_generator_that_one_worker_has_read_is_refused_to_the_next():
    loader = sb.Loader(
        sb.BatchDataset(feature_examples(LENGTHS), max_cuts=4), num_workers=1, multiprocessing_context="fork"
    )
    assert seen(loader) == once(COUNT)
    with pytest.raises(sb.Error, match="only once"):
        list(loader)


def pipeline(paths, **options):
    return webdataset.WebDataset([str(path) for path in paths], shardshuffle=False, empty_check=False, **options)


PIPELINES = {
    "split": lambda paths: pipeline(paths, nodesplitter=webdataset.split_by_node),
    "unsplit": pipeline,
    "partial": lambda paths: pipeline(paths, nodesplitter=functools.partial(webdataset.split_by_node, group=None)),
    "wrapped": lambda paths: Listing(pipeline(paths, nodesplitter=webdataset.split_by_node)),
    "iterator": lambda paths: iter(pipeline(paths, nodesplitter=webdataset.split_by_node)),
}


@pytest.mark.parametrize("variables", [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")])
@pytest.mark.parametrize("source", PIPELINES)
def test_a_webdataset_is_split_once_over_the_launchers_ranks(paths, monkeypatch, source, variables):
    rank_variable, size_variable = variables
    batches = []
    for rank in range(2):
        monkeypatch.setenv(rank_variable, str(rank))
        monkeypatch.setenv(size_variable, "2")
        batches += sb.BatchDataset(PIPELINES[source](paths), max_cuts=4, tail="uneven")
    assert seen(batches) == once(COUNT)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_webdataset_follows_given_ranks_only_while_we_read_it(paths, monkeypatch, workers):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    source = PIPELINES["split"](paths)
    batches = []
    for rank in range(2):
        batches += load(sb.BatchDataset(source, max_cuts=4, tail="uneven", rank=rank, world_size=2), workers)
    assert seen(batches) == once(COUNT)
    assert {example["__url__"] for example in source} == {str(paths[3])}


def hugging_face(folder, rates=(48_000, 22_050), channels=1, **cast):
    """One second at each rate."""
    rows = []
    for number, rate in enumerate(rates):
        file = io.BytesIO()
        soundfile.write(file, np.zeros((rate, channels)), rate, format="WAV")
        rows.append({"id": f"u{number}", "audio": {"bytes": file.getvalue(), "path": "a.wav"}})
    features = datasets.Features({"id": datasets.Value("string"), "audio": datasets.Audio()})
    pq.write_table(pa.Table.from_pylist(rows, features.arrow_schema), folder / "a.parquet")
    stream = datasets.load_dataset(
        "parquet", data_files=f"{folder}/a.parquet", split="train", streaming=True, cache_dir=f"{folder}/cache"
    )
    return stream.cast_column("audio", datasets.Audio(**cast))


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize(
    ("fields", "shape"),
    [
        (None, (2, 16_000)),
        ({"audio": sb.Audio()}, (2, 16_000)),
        ({"audio": sb.Audio(rate=8000)}, (2, 8000)),
        ({"features": sb.Fbank()}, (2, 100, 80)),
    ],
)
def test_a_hugging_face_rate_holds_where_the_field_is_silent(tmp_path, fields, shape, in_function):
    stream = hugging_face(tmp_path, sampling_rate=16_000)
    (batch,) = sb.BatchDataset((lambda: stream) if in_function else stream, fields, max_cuts=2)
    assert batch[next(iter(fields or ["audio"]))].shape == shape


@pytest.mark.skipif(not hasattr(datasets.Audio, "num_channels"), reason="This datasets cannot cast channels")
@pytest.mark.parametrize(("fields", "shape"), [(None, (1, 8000)), ({"audio": sb.Audio(channels=2)}, (1, 2, 8000))])
def test_hugging_face_channels_hold_where_the_field_is_silent(tmp_path, fields, shape):
    stream = hugging_face(tmp_path, rates=[8000], channels=2, num_channels=1)
    (batch,) = sb.BatchDataset(stream, fields, max_cuts=2)
    assert batch["audio"].shape == shape


def test_a_hugging_face_split_must_be_over_our_ranks(tmp_path):
    stream = hugging_face(tmp_path, rates=[8000] * 4)
    options = {"max_cuts": 4, "tail": "uneven"}
    parts = [split_dataset_by_node(stream, rank, 2) for rank in range(2)]
    keys = [
        key
        for rank, part in enumerate(parts)
        for batch in sb.BatchDataset(part, rank=rank, world_size=2, **options)
        for key in batch["keys"]
    ]
    assert sorted(keys) == ["u0", "u1", "u2", "u3"]
    with pytest.raises(sb.OptionError, match="split_dataset_by_node"):
        sb.BatchDataset(parts[0], rank=1, world_size=2, **options)
    with pytest.raises(sb.OptionError, match="split_dataset_by_node"):
        list(sb.BatchDataset(lambda: parts[0], rank=0, world_size=3, **options))
