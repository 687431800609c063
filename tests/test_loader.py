"""Ranks, epochs and resuming, with real workers."""

import json
import multiprocessing
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchdata.stateful_dataloader import StatefulDataLoader

import streambatch as sb
from tests.corpora import load, once, same_batches, seen, some_lengths, write_features


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_features(tmp_path_factory.mktemp("shards"), some_lengths(80))


def jitter(example, rng):
    example["x"] += rng.random()


def loader_of(shards, workers=0, persistent=False, **options):
    dataset = sb.BatchDataset(shards, **{"max_frames": 200, "buffer_bytes": 20_000, **options})
    return sb.Loader(dataset, num_workers=workers, persistent_workers=persistent)


@pytest.mark.parametrize(
    ("workers", "persistent", "epoch_steps"), [(0, False, None), (3, False, None), (2, True, None), (2, True, 9)]
)
def test_resuming_at_any_step_goes_on_bit_for_bit(shards, workers, persistent, epoch_steps):
    unbroken, resumed = (
        loader_of(shards, workers, persistent, transforms=[jitter], epoch_steps=epoch_steps) for _ in range(2)
    )
    list(unbroken)
    states, batches = [unbroken.state_dict()], []
    for batch in unbroken:
        states.append(unbroken.state_dict())
        batches.append(batch)
    assert unbroken.epoch == 2
    following = list(unbroken)
    for step in range(len(states)) if not workers else (0, 1, 5, len(states) - 1):
        resumed.load_state_dict(json.loads(json.dumps(states[step])))
        resumed.set_epoch(1)
        assert (len(resumed), resumed.state_dict()) == (len(batches), states[step])
        same_batches(list(resumed), batches[step:])
    same_batches(list(resumed), following)


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.integers(1, 3), st.integers(0, 3), st.sampled_from([70, 200]), st.integers(0, 6)),
        min_size=2,
        max_size=3,
    )
)
def test_other_ranks_workers_and_caps_finish_the_epoch_exactly_once(shards, history):
    state, batches = None, []
    for leg, (world_size, workers, cap, steps) in enumerate(history):
        states, counts = [], set()
        for rank in range(world_size):
            loader = loader_of(shards, workers, max_frames=cap, rank=rank, world_size=world_size)
            if state:
                loader.load_state_dict(state)
            left = len(loader) - (state["step"] if state else 0)
            own = list(islice(loader, min(steps, left) if leg < len(history) - 1 else None))
            assert leg < len(history) - 1 or len(own) == left
            batches += own
            states.append(loader.state_dict())
            counts.add(len(own))
        state = states[0]
        assert len(counts) == 1 and all(other == state for other in states)
    assert seen(batches) == once(80)


def test_dropping_a_loader_ends_its_persistent_workers_without_the_collector(shards):
    others, loader = set(multiprocessing.active_children()), loader_of(shards, 2, persistent=True)
    list(loader)
    workers = set(multiprocessing.active_children()) - others
    del loader
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_a_state_of_other_data_or_a_damaged_one_is_refused(shards, tmp_path):
    loader = loader_of(shards)
    next(iter(loader))
    state = loader.state_dict()
    torch.save(state, tmp_path / "state.pt")
    loader_of(shards, fields={"x": sb.Array(), "y": sb.Array()}).load_state_dict(torch.load(tmp_path / "state.pt"))
    for other in (
        loader_of(shards, seed=1),
        loader_of(shards, chunking=9),
        loader_of(write_features(tmp_path / "b", some_lengths(80, 1))),
    ):
        with pytest.raises(sb.Error, match="other data"):
            other.load_state_dict(state)
    for damaged in ({}, {**state, "version": 3}, {**state, "history": [[7]]}, {**state, "step": -1}):
        with pytest.raises(sb.Error):
            loader.load_state_dict(damaged)


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_loader_resumes_exactly(shards, workers):
    def stateful(**options):
        return StatefulDataLoader(loader_of(shards, **options).dataset, batch_size=None, num_workers=workers)

    unbroken = stateful()
    unbroken.dataset.set_epoch(4)
    steps = [(batch, unbroken.state_dict()) for batch in unbroken]
    for step in (0, 4, len(steps) - 1):
        resumed = stateful()
        resumed.load_state_dict(steps[step][1])
        same_batches(list(resumed), [batch for batch, _ in steps[step + 1 :]])
    other = stateful(max_frames=99)
    other.load_state_dict(steps[4][1])
    with pytest.raises(sb.Error, match="other data, ranks or limits"):
        list(other)


def test_one_shard_serves_64_ranks_and_marks_what_it_repeats(tmp_path):
    shard = write_features(tmp_path, some_lengths(50), shard_examples=99)
    ranks = [sb.BatchDataset(shard, max_frames=200, rank=rank, world_size=64) for rank in range(64)]
    batches = [batch for dataset in ranks for batch in load(dataset)]
    assert (len(batches), seen(batches), ranks[9].counts()) == (64, once(50), {"repeated": 14})


def test_set_ups_that_would_lose_data_raise(shards):
    from accelerate.data_loader import IterableDatasetShard

    with pytest.raises(sb.Error, match="a second time"):
        list(IterableDatasetShard(loader_of(shards, rank=0, world_size=2).dataset, num_processes=2))
    for options in ({"in_order": False}, {"batch_size": 4}, {"shuffle": True}):
        with pytest.raises(sb.Error):
            sb.Loader(loader_of(shards).dataset, **options)
