"""With tail="examples", each example lies whole on one rank."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streambatch as sb
from streambatch.plan.identity import Identity
from streambatch.plan.shares import ShareSchedule
from streambatch.plan.stock import Stock
from tests.corpora import frames, keys_of, write_features
from tests.plan.strategies import assert_within_limits, budgets, setups

LENGTHS = [200, 3, 41, 90, 17, 64, 8]


def own_schedule(tables, recipe, budget, rank):
    return ShareSchedule(Stock(list(map(Identity, tables)), recipe), budget, rank)


def wanted_frames(table, recipe):
    """For each example, worked out on its own."""
    wanted = {}
    for example, length in enumerate(table.lengths[0].tolist()):
        if table.keep is None or table.keep[example]:
            spans = recipe.grid.spec.spans({"x": length}) if recipe.grid else [{"x": (0, length)}]
            wanted[example] = sorted(frame for span in spans for frame in range(*span["x"]))
    return wanted


def frames_by_example(jobs):
    found = {}
    for rows in (job.rows for job in jobs if not job.repeated):
        for example, start, size in zip(rows.example.tolist(), rows.start[0], rows.size[0], strict=True):
            found.setdefault(example, []).extend(range(start, start + size))
    return {example: sorted(own) for example, own in found.items()}


@settings(max_examples=settings().max_examples // 3)
@given(setups(), st.sampled_from([2, 3, 5]), st.integers(0, 9), st.data())
def test_each_example_lies_whole_on_one_rank_whatever_its_stops(setup, world_size, epoch, data):
    tables, recipe = setup
    first, later = (data.draw(budgets(recipe, ("uneven",))) for _ in range(2))
    first = replace(first, tail="examples", world_size=world_size)
    later = replace(later, tail="examples", world_size=world_size, limits=(*first.limits, *later.limits))
    wanted = wanted_frames(tables[0], recipe)
    served, work, repeats = [], [], 0
    for rank in range(world_size):
        schedule = own_schedule(tables, recipe, first, rank)
        workers, later_workers = data.draw(st.tuples(st.integers(0, 3), st.integers(0, 3)))
        start = schedule.start(epoch, None, workers)
        jobs = schedule.jobs(start, rank, workers)
        assert len(jobs) == schedule.left(schedule.start(0, None, 0), rank, 0)
        repeats += sum(job.repeated for job in jobs)
        for job in jobs:
            assert_within_limits(job, recipe, first)
        own = frames_by_example(jobs)
        served += own.items()
        work.append(sum(map(len, own.values())))

        taken = data.draw(st.integers(0, len(jobs)))
        state = json.loads(json.dumps(schedule.save(schedule.advance(start, workers, taken))))
        again = own_schedule(tables, recipe, later, rank)
        assert frames_by_example(jobs[:taken] + again.jobs(again.load(state), rank, later_workers)) == own
    assert sorted(served) == sorted(wanted.items())
    assert schedule.counts(start, workers)["repeated"] == repeats
    assert max(work) - min(work) <= max(map(len, wanted.values())) + sum(work) / (64 * world_size)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_features(tmp_path_factory.mktemp("shares") / "x", LENGTHS, shard_examples=3)


def on_rank(folder, rank=0, world_size=2, **options):
    options = {"max_cuts": 3, "chunking": "16:8", "tail": "examples", **options}
    return sb.BatchDataset(folder, rank=rank, world_size=world_size, **options)


@pytest.mark.parametrize(("world_size", "workers"), [(1, 0), (2, 2), (9, 0)])
def test_every_rank_stitches_its_own_examples_as_planned(folder, world_size, workers):
    got = []
    for rank in range(world_size):
        dataset = on_rank(folder, rank, world_size)
        plan = dataset.plan(0, num_workers=workers)
        batches = list(sb.Loader(dataset, num_workers=workers))
        assert keys_of(batches) == plan.keys
        assert len(batches) == len(dataset) == plan.summary()["steps"]
        assert dataset.counts() == {}
        got += sb.stitch((batch, batch["x"]) for batch in batches)
    assert sorted(key for key, _ in got) == [f"u{number}" for number in range(len(LENGTHS))]
    for key, out in got:
        np.testing.assert_array_equal(out, frames(key, LENGTHS[int(key[1:])]))
    assert dataset.batch(["u1"])["keys"] == ["u1"]


@pytest.mark.parametrize(
    "options",
    [{"chunking": sb.Chunking(16, tail="drop")}, {"chunking": None, "max_frames": 50, "oversize": "skip"}],
)
def test_counts_cover_all_ranks_even_those_with_nothing_to_serve(folder, options):
    alone = on_rank(folder, 0, 1, **options)
    ranks = [on_rank(folder, rank, 7, **options) for rank in range(7)]
    assert 0 in map(len, ranks)
    assert [own.counts() for own in ranks] == [alone.counts()] * 7
    keys = Counter(key for own in ranks for batch in own.plan() for key in batch.keys)
    assert keys == Counter(key for batch in alone.plan() for key in batch.keys)


def test_a_rank_whose_examples_all_fail_keeps_its_steps(folder):
    def reject(example, rng):
        if example["key"] == "u1":
            raise sb.ExampleError("bad")

    (batch,) = dataset = on_rank(folder, 6, 7, transforms=[reject], on_error="skip")
    assert batch["repeated"].all()
    assert dataset.counts() == {"skipped": 1, "repeated": 1}


def stopped(dataset):
    loader = sb.Loader(dataset)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    return state, keys_of(batches), loader.state_dict()


def test_a_pass_resumes_only_from_the_ranks_own_state(folder):
    state, rest, at_the_end = stopped(on_rank(folder, 1))
    loader = sb.Loader(on_rank(folder, 1))
    loader.load_state_dict(state)
    assert keys_of(loader) == rest
    for other in (on_rank(folder, 0), on_rank(folder, 1, 3), on_rank(folder, 0, 1), on_rank(folder, 1, tail="split")):
        with pytest.raises(sb.OptionError, match="goes through the examples of rank 1 of 2"):
            sb.Loader(other).load_state_dict(state)
        sb.Loader(other).load_state_dict(at_the_end)
    with pytest.raises(sb.OptionError, match="goes through all examples"):
        loader.load_state_dict(stopped(on_rank(folder, tail="split"))[0])


@pytest.mark.parametrize(
    "options",
    [{"epoch_steps": 3}, {"step_multiple": 2}, {"drop": 0.1}, {"repeat": 2}, {"epoch_steps": 3, "stream": True}],
)
def test_what_would_not_serve_each_example_once_is_refused(folder, options):
    with pytest.raises(sb.OptionError, match=next(iter(options))):
        on_rank(folder, **options)


def test_sources_need_to_be_without_weights(folder):
    with pytest.raises(sb.OptionError, match="weights of Sources"):
        on_rank([sb.Source(folder, 1), sb.Source(folder, 2)])
    both = [sb.Source(folder, name="a"), sb.Source(folder, name="b")]
    keys = [key for rank in (0, 1) for key, _ in sb.stitch((own, own["x"]) for own in on_rank(both, rank))]
    assert set(Counter(keys).values()) == {2}
