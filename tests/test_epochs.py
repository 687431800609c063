"""The position belongs to whoever reads, and no epoch repeats in silence."""

import multiprocessing
import os
import pickle
import time
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import streambatch as sb
from tests.corpora import keys_of, once, seen, some_lengths, write_features

STEPS = 20


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_features(tmp_path_factory.mktemp("shards"), some_lengths(4 * STEPS))


@pytest.fixture
def dataset(shards):
    return sb.BatchDataset(shards, max_cuts=4)


def plain(dataset, workers, **options):
    return DataLoader(dataset, batch_size=None, num_workers=workers, **options)


READERS = {
    "bare": lambda dataset: dataset,
    "plain": lambda dataset: plain(dataset, 0),
    "forked": lambda dataset: plain(dataset, 2),
    "persistent": lambda dataset: plain(dataset, 2, persistent_workers=True),
    "torchdata": lambda dataset: StatefulDataLoader(dataset, batch_size=None, num_workers=2),
    "ours": sb.Loader,
    "ours, persistent": lambda dataset: sb.Loader(dataset, num_workers=2, persistent_workers=True),
}


def planned(dataset, epoch, reader=None):
    return dataset.plan(epoch, num_workers=getattr(reader, "num_workers", 0)).keys


def repeat_warnings(caplog):
    return [record for record in caplog.records if "served again" in record.message]


@pytest.mark.parametrize("kind", READERS)
def test_whole_and_short_passes_move_on_and_looks_do_not(dataset, kind):
    reader = READERS[kind](dataset)
    for epoch, steps in [(0, 1), (0, None), (1, 8), (2, 1), (2, 1), (2, STEPS), (3, None)]:
        assert keys_of(islice(reader, steps)) == planned(dataset, epoch, reader)[:steps]
    assert dataset.epoch == 4


def test_spawned_workers_move_on(dataset):
    reader = plain(dataset, 1, multiprocessing_context="spawn")
    assert keys_of(reader) == planned(dataset, 0, reader)
    assert keys_of(dataset) == planned(dataset, 1)


def slow_second_worker(worker):
    time.sleep(0.2 * worker)


def test_a_late_worker_gets_the_epoch_of_the_early_one_though_torch_is_seeded_alike(dataset):
    reader = plain(dataset, 2, prefetch_factor=STEPS, worker_init_fn=slow_second_worker)
    for epoch in range(2):
        torch.manual_seed(0)
        assert keys_of(reader) == planned(dataset, epoch, reader)


def test_an_epoch_chosen_while_workers_start_is_for_the_next_pass(dataset):
    reader = plain(dataset, 2, worker_init_fn=slow_second_worker)
    dataset.set_epoch(3)
    batches = iter(reader)
    dataset.set_epoch(7)
    assert keys_of(batches) == planned(dataset, 3, reader)
    assert keys_of(reader) == planned(dataset, 7, reader)


def test_a_new_loader_for_each_epoch_moves_on(dataset):
    for epoch, steps in enumerate([None, 5, None]):
        assert keys_of(islice(sb.Loader(dataset), steps)) == planned(dataset, epoch)[:steps]


@pytest.mark.parametrize("kind", ["bare", "forked", "ours"])
def test_short_epochs_go_on_without_a_shuffle(shards, kind):
    reader = READERS[kind](sb.BatchDataset(shards, max_cuts=4, shuffle=False, epoch_steps=STEPS // 4))
    assert seen([batch for _ in range(4) for batch in reader]) == once(4 * STEPS)


def test_with_no_shuffle_a_repeat_is_what_was_asked_for(shards, caplog):
    dataset = sb.BatchDataset(shards, max_cuts=4, shuffle=False, rank=0, world_size=2)
    assert keys_of(dataset) == keys_of(dataset)
    assert not repeat_warnings(caplog)


@pytest.mark.parametrize("kind", ["bare", "ours"])
@pytest.mark.parametrize("reason", ["several ranks", "chosen epochs"])
def test_any_other_repeat_warns_once(shards, caplog, kind, reason):
    dataset = sb.BatchDataset(shards, max_cuts=4, rank=0, world_size=2 if reason == "several ranks" else 1)
    reader = READERS[kind](dataset)
    if reason == "chosen epochs":
        for _ in range(2):
            reader.set_epoch(0)
            list(islice(reader, 3))
        reader.set_epoch(0)
    for steps, warnings in [(1, 0), (3, 0), (1, 0), (3, 1), (3, 1)]:
        assert keys_of(islice(reader, steps)) == planned(dataset, 0)[:steps]
        assert len(repeat_warnings(caplog)) == warnings


@pytest.mark.parametrize("steps", [None, STEPS // 2])
def test_on_several_ranks_a_loader_moves_on_once_it_has_given_every_batch(shards, caplog, steps):
    loader = sb.Loader(sb.BatchDataset(shards, max_cuts=4, rank=1, world_size=2))
    for epoch in range(3):
        assert keys_of(islice(loader, steps)) == planned(loader.dataset, epoch)
    assert not repeat_warnings(caplog)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_a_look_inside_the_loop_changes_neither_pass_nor_state(dataset, options):
    loader = sb.Loader(dataset, **options)
    for epoch in range(2):
        keys = []
        for step, batch in enumerate(loader):
            keys.append(batch["keys"])
            if step in (0, 7, STEPS - 1):
                next(iter(loader))
            state = loader.state_dict()
            assert (state["epoch"], state["step"]) == (epoch, step + 1)
        assert keys == planned(dataset, epoch)
    assert loader.epoch == 2


def test_a_look_inside_the_loop_does_not_replace_persistent_workers(dataset):
    loader = sb.Loader(dataset, num_workers=1, persistent_workers=True, collate_fn=lambda _: os.getpid())
    workers = set()
    for _ in range(2):
        for step, worker in enumerate(loader):
            workers.add(worker)
            if step == 3:
                assert next(iter(loader)) != worker
    assert len(workers) == 1


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_look_at_an_epoch_of_one_step_does_not_move_it(shards, world_size):
    loader = sb.Loader(sb.BatchDataset(shards, max_cuts=4, epoch_steps=1, rank=0, world_size=world_size))
    for epoch in range(3):
        assert [next(iter(loader))["keys"]] == keys_of(loader) == planned(loader.dataset, epoch)


def test_two_loaders_of_one_dataset_keep_their_own_positions(dataset):
    train, other = sb.Loader(dataset), sb.Loader(dataset)
    batches = iter(train)
    keys = keys_of(islice(batches, 5))
    state = train.state_dict()
    other.set_epoch(4)
    assert keys_of(other) == planned(dataset, 4)
    assert train.state_dict() == state
    assert keys + keys_of(batches) == planned(dataset, 0)
    assert (train.epoch, other.epoch) == (1, 5)
    dataset.set_epoch(9)
    assert (train.epoch, other.epoch) == (9, 9)


def reject_some(example, rng):
    if example["n"] % 20 == 0:
        raise sb.ExampleError("unwanted")


def test_counts_are_those_of_the_readers_own_pass(shards):
    dataset = sb.BatchDataset(shards, max_cuts=4, transforms=[reject_some], on_error="skip")
    loader, other = sb.Loader(dataset, num_workers=2), sb.Loader(dataset)
    for step, _ in enumerate(loader):
        if step == STEPS - 2:
            list(other)
            next(iter(loader))
    next(iter(dataset))
    assert loader.counts() == other.counts() == dataset.counts() == {"skipped": 4}


def test_another_process_does_not_move_this_ones_epoch(dataset):
    child = multiprocessing.get_context("fork").Process(target=dataset.set_epoch, args=(5,))
    child.start()
    child.join()
    assert (child.exitcode, dataset.epoch) == (0, 0)


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdata_goes_on_to_the_epoch_after_the_one_it_resumed(shards, workers):
    first, second = (
        StatefulDataLoader(sb.BatchDataset(shards, max_cuts=4), batch_size=None, num_workers=workers) for _ in range(2)
    )
    list(first)
    list(islice(first, 7))
    second.load_state_dict(first.state_dict())
    assert keys_of(second) == planned(second.dataset, 1, second)[7:]
    assert keys_of(second) == planned(second.dataset, 2, second)


def test_an_iterators_state_is_a_loaders(dataset):
    loader = sb.Loader(dataset)
    ours, theirs = iter(loader), iter(dataset)
    for _ in range(3):
        next(ours)
        next(theirs)
    assert theirs.state_dict() == loader.state_dict()


def examples():
    return ({"key": f"u{n}", "x": np.ones(3)} for n in range(600))


@pytest.mark.parametrize(
    ("source", "make"),
    [
        (lambda: examples, READERS["bare"]),
        (lambda: examples, READERS["forked"]),
        (lambda: list(examples()), lambda dataset: sb.Loader(dataset, num_workers=2)),
        (examples, lambda dataset: sb.Loader(dataset, num_workers=1)),
    ],
)
def test_a_stream_in_short_epochs_reaches_all_its_data(source, make):
    reader = make(sb.BatchDataset(source(), max_cuts=4, epoch_steps=30))
    batches = [batch for _ in range(5) for batch in reader]
    assert len(batches) == 150
    assert len(seen(batches)) >= 590  # The reader with the smaller share starts its second lap early.


@pytest.mark.parametrize("source", [examples, lambda: examples])
def test_a_look_at_a_stream_takes_nothing_away(source):
    loader = sb.Loader(sb.BatchDataset(source(), max_cuts=4, epoch_steps=50))
    batches = []
    for _ in range(3):
        next(iter(loader))
        for step, batch in enumerate(loader):
            batches.append(batch)
            if step == 9:
                next(iter(loader))
    assert seen(batches) == once(600)


def test_a_refused_look_at_a_generator_leaves_the_loop_going():
    loader = sb.Loader(sb.BatchDataset(examples(), max_cuts=4, epoch_steps=50), num_workers=1)
    batches = []
    for _ in range(2):
        for step, batch in enumerate(loader):
            batches.append(batch)
            if step == 9:
                with pytest.raises(sb.OptionError, match="only once"):
                    next(iter(loader))
    assert len(seen(batches)) == 400


def test_examples_with_no_key_are_shared_out_whatever_they_hold():
    def noisy():
        rng = np.random.default_rng(torch.initial_seed())  # It differs between workers.
        return ({"n": n, "x": rng.random(3)} for n in range(100))

    batches = sb.Loader(sb.BatchDataset(noisy, max_cuts=8), num_workers=2)
    assert sorted(n for batch in batches for n in batch["n"].tolist()) == list(range(100))


def test_a_loader_pickles_with_its_position(tmp_path):
    sb.write(({"x": np.ones(2)} for _ in range(9)), tmp_path)
    loader = sb.Loader(sb.BatchDataset(tmp_path, max_cuts=2))
    list(loader)
    assert pickle.loads(pickle.dumps(loader)).state_dict() == loader.state_dict()
