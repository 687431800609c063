"""Repeats, tuples, short batches and quotas keep the promises, on several ranks and across resumes."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streambatch.plan.integers import permuted
from streambatch.plan.limits import Buckets, Cuts, Frames, TotalFrames
from streambatch.plan.quotas import QuotaPasses
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Axis
from tests.plan.strategies import assert_within_limits, budgets, frames_in, planned, setups, table
from tests.thresholds import LOW_THRESHOLDS, QUOTA_THRESHOLDS, lowered

AXES = (Axis("x", 10, audio=True), Axis("y", timed=False))
WORKERS = st.integers(0, 3)
THRESHOLDS = st.sampled_from([{}, LOW_THRESHOLDS])
SHUFFLES = st.sampled_from([True, "examples"])


def epoch_jobs(schedule, epoch=0, workers=0):
    start = schedule.start(epoch, None, workers)
    ranks = [schedule.jobs(start, rank, workers) for rank in range(schedule.budget.world_size)]
    assert {len(own) for own in ranks} == {schedule.pass_steps}
    return [job for step in zip(*ranks) for job in step]


def examples_in(jobs):
    return Counter(example for job in jobs if not job.repeated for example in job.rows.example.tolist())


def read_in_legs(data, tables, recipe, draw_budget, epoch):
    """An epoch's jobs over some stops, each under new settings, and what was counted at the end."""
    state = None
    done = []
    legs = data.draw(st.integers(1, 3))
    for leg in range(legs):
        budget = data.draw(draw_budget)
        workers = data.draw(WORKERS)
        schedule = planned(tables, recipe, budget)
        position = schedule.load(json.loads(state)) if state else schedule.start(epoch, None, workers)
        ranks = [schedule.jobs(position, rank, workers) for rank in range(budget.world_size)]
        (steps,) = set(map(len, ranks))
        taken = steps if leg == legs - 1 else data.draw(st.integers(0, steps))
        done += [(job, budget) for own in ranks for job in own[:taken]]
        state = json.dumps(schedule.save(schedule.advance(position, workers, taken)))
    return done, schedule.counts(position, workers)


@given(st.integers(1, 3000), st.integers(0, 2**63))
def test_a_permutation_by_place_is_one(count, seed):
    assert sorted(permuted(seed, np.arange(count), count).tolist()) == list(range(count))


@given(setups(), THRESHOLDS, SHUFFLES, st.data())
def test_whole_repeats_come_so_often_whatever_the_stops(setup, thresholds, shuffle, data):
    (own,), recipe = setup
    if recipe.ordering != "stored":
        recipe = replace(recipe, shuffle=shuffle)
    repeats = np.random.default_rng(len(own)).integers(0, 4, len(own))
    repeats[0] = 2
    plain = budgets(recipe).filter(lambda budget: not any(hasattr(limit, "function") for limit in budget.limits))
    with lowered(thresholds):
        done, _ = read_in_legs(data, [replace(own, repeats=repeats.astype(float))], recipe, plain, epoch=3)
        once = epoch_jobs(planned([own], recipe, done[0][1]))
    for job, budget in done:
        assert_within_limits(job, recipe, budget)

    def frames(jobs):
        rows = (zip(job.rows.example, job.rows.start[0], job.rows.size[0]) for job in jobs if not job.repeated)
        return Counter(
            (example, frame) for own in rows for example, start, size in own for frame in range(start, start + size)
        )

    wanted = Counter({place: count * repeats[place[0]] for place, count in frames(once).items()})
    assert frames(job for job, _ in done) == +wanted
    tagged = frames_in(job for job, _ in done)
    assert len(set(tagged)) == len(tagged)


@given(st.integers(8, 150), st.booleans(), st.booleans(), THRESHOLDS, SHUFFLES, st.data())
def test_over_any_passes_an_example_is_within_one_of_its_share(count, ranged, grouped, thresholds, shuffle, data):
    rng = np.random.default_rng(count)
    repeats = rng.choice([0, 0.1, 0.5, 1, 1.3, 2.75], count) * rng.choice([1, rng.random()])
    repeats[0] = 1
    groups = rng.integers(5, size=count) if grouped else None
    own = table(rng.integers(1, 61, count), rng.integers(1, 25, count), ranged=ranged, repeats=repeats, groups=groups)
    recipe = Recipe(AXES, shuffle=shuffle)
    first = data.draw(st.integers(0, 50))
    times = np.zeros(count)
    with lowered(thresholds):
        schedule = planned([own], recipe, data.draw(budgets(recipe)))
        for passes in range(1, 7):
            for example, more in examples_in(epoch_jobs(schedule, first + passes)).items():
                times[example] += more
            assert np.abs(times - passes * repeats).max() < 1 + 1e-6


@pytest.mark.parametrize("ranged", [False, True])
def test_copies_lie_far_apart_and_never_share_a_batch(ranged):
    lengths = np.random.default_rng(0).integers(100, 1500, 40_000)
    repeats = np.where(np.arange(40_000) % 50 == 0, 8.0, 1.0)
    own = table(lengths, lengths, block=20, row_bytes=100_000, ranged=ranged, repeats=repeats)
    jobs = epoch_jobs(planned([own], Recipe(AXES), Budget((Frames(20_000),))))
    steps = {}
    for step, job in enumerate(jobs):
        assert len(set(job.rows.example.tolist())) == len(job)
        for example in job.rows.example[job.rows.example % 50 == 0].tolist():
            steps.setdefault(example, []).append(step)
    assert min(np.diff(own).min() for own in steps.values()) > len(jobs) / 8 / 4


TUPLE_LIMITS = st.sampled_from([Cuts(12), Cuts(14), Frames(700), TotalFrames(500), Buckets([(30, 12), (60, 8)])])


@given(st.integers(20, 300), st.integers(1, 20), st.integers(2, 4), THRESHOLDS, st.booleans(), st.data())
def test_a_batch_holds_one_tuple_of_each_of_its_groups(count, group_count, size, thresholds, ranged, data):
    rng = np.random.default_rng(count)
    groups = rng.integers(group_count, size=count)
    own = table(rng.integers(1, 61, count), rng.integers(1, 25, count), ranged=ranged, groups=groups)
    recipe = Recipe(AXES, group_size=size, ordering=data.draw(st.sampled_from(["bucketed", "random", "sorted"])))
    budget = st.builds(Budget, st.tuples(TUPLE_LIMITS), world_size=st.integers(1, 2))
    with lowered(thresholds):
        done, _ = read_in_legs(data, [own], recipe, budget, epoch=1)
    assert examples_in(job for job, _ in done) == Counter(range(count))
    for job, budget in done:
        assert_within_limits(replace(job, rows=job.rows.but(group=0 * job.rows.group)), recipe, budget)
        held = set(Counter(groups[job.rows.example].tolist()).values())
        assert held == {size} or max(held) < size


def test_balanced_tuples_fill_their_batches_and_dropping_leaves_only_full_ones():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(300), rng.integers(5, 200, 300))
    repeats = len(groups) / 300 / np.bincount(groups)[groups]
    own = table(*[np.full(len(groups), 50)] * 2, ranged=True, groups=groups, repeats=repeats)
    schedule = planned([own], Recipe(AXES, group_size=4, min_cuts=64), Budget((Cuts(64),), tail="drop", world_size=2))
    for epoch in range(3):
        jobs = epoch_jobs(schedule, epoch)
        assert {tuple(Counter(groups[job.rows.example].tolist()).values()) for job in jobs} == {(4,) * 16}
        assert all(len(set(job.rows.example.tolist())) >= 60 for job in jobs)
        assert 64 * len(jobs) > 0.95 * len(groups)


@given(st.integers(60, 300), st.integers(2, 6), THRESHOLDS, st.booleans(), st.booleans(), st.data())
def test_short_batches_are_dropped_and_counted_unless_a_limit_keeps_them_short(
    count, least, thresholds, ranged, grouped, data
):
    rng = np.random.default_rng(count)
    lengths = rng.integers(1, 61, count)
    own = table(lengths, lengths // 3, ranged=ranged, groups=rng.integers(3, size=count) if grouped else None)
    recipe = Recipe(AXES, min_cuts=least)
    limits = st.sampled_from([(Cuts(6),), (Frames(200),), (Frames(400), Cuts(7))])
    budget = st.builds(Budget, limits, tail=st.just("drop"), world_size=st.integers(1, 2))
    with lowered(thresholds):
        done, counts = read_in_legs(data, [own], recipe, budget, epoch=2)
    served = examples_in(job for job, _ in done)
    assert set(served.values()) == {1}
    assert len(served) + counts["tail"] == count
    for job, budget in done:
        assert_within_limits(job, recipe, budget)
        assert len(job) >= least or (budget.limits == (Frames(200),) and least * 60 > 200)


def test_it_is_not_always_the_longest_rows_that_are_dropped():
    schedule = planned([table(*[np.arange(1, 162)] * 2)], Recipe(AXES, min_cuts=16), Budget((Cuts(16),), tail="drop"))
    dropped = [set(range(161)) - examples_in(epoch_jobs(schedule, epoch)).keys() for epoch in range(10)]
    assert set(map(len, dropped)) == {1}
    assert len(set().union(*dropped)) >= 8


QUOTA_LIMITS = st.sampled_from([(Cuts(6),), (Frames(400),), (Frames(600), Cuts(12)), (Buckets([(20, 9), (80, 5)]),)])


@given(
    st.integers(2000, 5000), st.booleans(), st.booleans(), SHUFFLES, st.sampled_from([(1000,), (900, 1100)]), st.data()
)
def test_a_pass_of_quotas_holds_each_row_once(count, ranged, is_sorted, shuffle, speeds, data):
    lengths = np.random.default_rng(count).integers(1, 61, count)
    lengths = np.sort(lengths) if is_sorted else lengths
    tables = [table(lengths, lengths // 3, ranged=ranged, shard=100)]
    recipe = Recipe(AXES, shuffle=shuffle, speeds=speeds, row_multiple=data.draw(st.sampled_from([1, 1, 2])))
    budget = st.builds(
        Budget, QUOTA_LIMITS, world_size=st.sampled_from([1, 3, 16]), buffer_bytes=st.sampled_from([20_000, 30_000])
    )
    with lowered(
        QUOTA_THRESHOLDS | {"WINDOW_BATCHES": 8, "BUCKET_BATCHES": 4, "SCATTERED_ROWS": 200, "LEAST_TRACT_ROWS": 4}
    ):
        assert isinstance(planned(tables, recipe, data.draw(budget))._known[0].passes, QuotaPasses)
        done, counts = read_in_legs(data, tables, recipe, budget, epoch=data.draw(st.integers(0, 9)))
    assert examples_in(job for job, _ in done) == Counter(range(count))
    assert not counts
    for job, budget in done[::10]:
        assert_within_limits(job, recipe, budget)


def test_a_reader_of_quotas_counts_only_its_own_part():
    lengths = np.random.default_rng(0).integers(1, 61, 20_000)
    with lowered(QUOTA_THRESHOLDS | {"WINDOW_BATCHES": 8}):
        budget = Budget((Frames(400),), world_size=100, buffer_bytes=20_000)
        schedule = planned([table(lengths, lengths, ranged=True)], Recipe(AXES), budget)
        start = schedule.start(7, None, 0)
        assert len(schedule.jobs(start, 30, 0)) == schedule.pass_steps
    assert len(schedule.pass_at(start, 0)[0]._parts) <= 2


def test_an_example_that_never_comes_is_not_oversize():
    tables = [table([5, 500, 5], [1, 1, 1], repeats=np.array([1.0, 0, 2]))]
    schedule = planned(tables, Recipe(axes=AXES), Budget((Frames({"x": 50}),)))
    assert examples_in(epoch_jobs(schedule)) == {0: 1, 2: 2}


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_rows_that_are_left_of_groups_keep_the_row_multiple(ranks):
    lengths = np.arange(301) * 7919 % 59 + 1
    tables = [table(lengths, lengths, ranged=True, groups=np.arange(301) % 43)]
    recipe = Recipe(axes=AXES, group_size=4, row_multiple=2)
    jobs = epoch_jobs(planned(tables, recipe, Budget((Frames(500),), world_size=ranks)))
    assert examples_in(jobs) == Counter(range(301))
    assert all(len(job) == 1 or len(job) % 2 == 0 for job in jobs)
