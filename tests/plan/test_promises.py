"""The promises about batches, on random corpora and options, with no files."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streambatch as sb
from streambatch.plan.integers import seed_of
from streambatch.plan.limits import Cuts, Frames
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Axis
from tests.plan.strategies import assert_within_limits, budgets, frames_in, planned, setups, table

WORKERS = st.integers(0, 8)


def everyone(schedule, position, workers):
    return [schedule.jobs(position, rank, workers) for rank in range(schedule.budget.world_size)]


def every_frame(tables, recipe):
    """What an epoch must hold, worked out one example at a time."""
    (own,), wanted, tag = tables, [], 0
    for example, length in enumerate(own.lengths[0].tolist()):
        if own.keep is None or own.keep[example]:
            for span in recipe.grid.spec.spans({"x": length}) if recipe.grid else [{"x": (0, length)}]:
                wanted += [(tag, frame) for frame in range(*span["x"])]
                tag += 1
    return wanted


@settings(max_examples=settings().max_examples * 2)
@given(setups(), WORKERS, st.integers(0, 50), st.data())
def test_an_epoch_holds_each_row_once_in_equal_steps_within_the_limits(setup, workers, epoch, data):
    tables, recipe = setup
    budget = data.draw(budgets(recipe, ("split", "split", "uneven")))
    schedule = planned(tables, recipe, budget)
    position = schedule.start(epoch, None, workers)
    ranks = everyone(schedule, position, workers)
    jobs = [job for own in ranks for job in own]
    for job in jobs:
        assert_within_limits(job, recipe, budget)
    assert frames_in(jobs) == every_frame(tables, recipe)
    assert [len(own) for own in ranks] == [
        schedule.left(schedule.start(0, None, 0), rank, 0) for rank in range(len(ranks))
    ]
    assert budget.tail == "uneven" or {len(own) for own in ranks} == {schedule.pass_steps}
    assert schedule.pass_steps % budget.step_multiple == 0
    repeats = sum(job.repeated for job in jobs)
    assert schedule.counts(position, workers)["repeated"] == repeats
    assert not repeats or (budget.tail != "uneven" and all(len(job) == 1 for job in jobs))


@given(setups(random_rows=True), WORKERS, st.sampled_from([0, 0.3]), st.data())
def test_random_rows_keep_the_length_and_the_limits(setup, workers, drop, data):
    tables, recipe = setup[0], replace(setup[1], drop=drop * (len(setup[0][0]) > 20))
    budget = data.draw(budgets(recipe))
    schedule = planned(tables, recipe, budget)
    for epoch in (0, 5, 6):
        ranks = everyone(schedule, schedule.start(epoch, None, workers), workers)
        assert {len(own) for own in ranks} == {schedule.pass_steps}
        jobs = [job for own in ranks for job in own]
        assert len(set(frames_in(jobs))) == len(frames_in(jobs))
        for job in jobs:
            assert_within_limits(job, recipe, budget)


@given(setups(), WORKERS, st.data())
def test_dropping_the_tail_counts_what_it_drops(setup, workers, data):
    tables, recipe = setup
    budget = data.draw(budgets(recipe, ("drop",)))
    whole = planned(tables, recipe, replace(budget, tail="uneven", step_multiple=1))
    if sum(map(len, everyone(whole, whole.start(0, None, 0), 0))) < budget.world_size * budget.step_multiple:
        with pytest.raises(sb.Error, match="zero steps"):
            planned(tables, recipe, budget)
        return
    schedule = planned(tables, recipe, budget)
    position = schedule.start(1, None, workers)
    ranks = everyone(schedule, position, workers)
    assert len({len(own) for own in ranks}) == 1
    rows = sum(len(job) for own in everyone(whole, position, 0) for job in own)
    assert sum(len(job) for own in ranks for job in own) + schedule.counts(position, workers)["tail"] == rows


@settings(max_examples=settings().max_examples * 2)
@given(setups(), st.integers(1, 4), st.data())
def test_any_history_of_stops_and_new_settings_gives_each_row_once(setup, stops, data):
    tables, recipe = setup
    state, done, functions = None, [], ()
    for stop in range(stops + 1):
        budget, workers = data.draw(budgets(recipe, ("split", "split", "uneven"))), data.draw(WORKERS)
        functions = functions or tuple(limit for limit in budget.limits if hasattr(limit, "function"))
        budget = replace(budget, limits=(*budget.limits, *functions))
        schedule = planned(tables, recipe, budget)
        position = schedule.load(json.loads(state)) if state else schedule.start(2, None, workers)
        ranks = everyone(schedule, position, workers)
        steps = len(ranks[0])
        assert budget.tail == "uneven" or {len(own) for own in ranks} == {steps}
        assert (position.step + steps) % budget.step_multiple == 0
        taken = steps if stop == stops else data.draw(st.sampled_from([0, steps]) | st.integers(0, steps))
        for job in (job for own in ranks for job in own[:taken]):
            assert_within_limits(job, recipe, budget)
            done.append(job)
        state = json.dumps(schedule.save(schedule.advance(position, workers, taken)))
        assert len(state) < 2000
        again = planned(tables, recipe, budget)
        rest = again.jobs(again.load(json.loads(state)), 0, workers)
        assert [job.rows.tag.tolist() for job in rest] == [job.rows.tag.tolist() for job in ranks[0][taken:]]
    assert frames_in(done) == every_frame(tables, recipe)


@given(setups(), WORKERS, st.integers(1, 30), st.data())
def test_short_epochs_run_through_whole_passes(setup, workers, epoch_steps, data):
    tables, recipe = setup
    budget = replace(data.draw(budgets(recipe)), step_multiple=1, world_size=data.draw(st.integers(1, 3)))
    passes, short = planned(tables, recipe, budget), planned(tables, recipe, budget, epoch_steps)
    got = [short.jobs(short.start(epoch, None, workers), 0, workers) for epoch in range(3)]
    assert {len(epoch) for epoch in got} == {epoch_steps}
    wanted = [
        job
        for number in range(3 * epoch_steps // passes.pass_steps + 1)
        for job in passes.jobs(passes.start(number, None, workers), 0, workers)
    ]
    assert [job.rows.tag.tolist() for epoch in got for job in epoch] == [
        job.rows.tag.tolist() for job in wanted[: 3 * epoch_steps]
    ]


@given(st.integers(0, 7), st.integers(1, 4), WORKERS)
def test_short_epochs_resume_on_other_ranks_without_losing_a_row(taken, world_size, workers):
    tables, recipe = [table(np.full(96, 5))], Recipe((Axis("x"),))
    first = planned(tables, recipe, Budget((Cuts(2),), world_size=2), 7)
    start = first.start(1, None, 3)
    done = [job for own in everyone(first, first.start(0, None, 3), 3) for job in own]
    done += [job for own in everyone(first, start, 3) for job in own[:taken]]
    second = planned(tables, recipe, Budget((Cuts(3),), world_size=world_size), 7)
    known = second.load(first.save(first.advance(start, 3, taken)))
    later = [
        everyone(second, known if epoch == 1 else second.start(epoch, known, workers), workers) for epoch in range(1, 6)
    ]
    assert [len(ranks[0]) for ranks in later] == [7 - taken, 7, 7, 7, 7]
    by_step = [job for ranks in later for step in zip(*ranks) for job in step]
    assert sorted([tag for job in done + by_step for tag in job.rows.tag.tolist()][:96]) == list(range(96))


def test_the_plan_is_pinned_so_that_saved_states_stay_valid():
    tables = [table(np.arange(3000) * 7919 % 211 + 1)]
    first, wider = (
        planned(tables, Recipe((Axis("x"),)), Budget((Frames(cap),), world_size=ranks, buffer_bytes=20_000))
        for cap, ranks in ((900, 2), (700, 3))
    )
    start = first.start(3, None, 2)
    assert [
        seed_of([job.rows.example.tolist() for job in schedule.jobs(position, 1, 2)])
        for schedule, position in ((first, start), (wider, wider.load(first.save(first.advance(start, 2, 37)))))
    ] == [13776986680227335537, 13189722303500600273]


def test_batches_differ_between_epochs_in_one_window_unless_shuffle_is_off():
    tables = [table(np.random.default_rng(0).integers(200, 400, 600))]

    def batches(epoch, shuffle):
        schedule = planned(tables, Recipe((Axis("x"),), shuffle=shuffle), Budget((Frames(4000),)))
        return [frozenset(job.rows.example.tolist()) for job in schedule.jobs(schedule.start(epoch, None, 0), 0, 0)]

    assert len(set(batches(0, True)) & set(batches(1, True))) < len(batches(0, True)) / 4
    assert batches(0, False) == batches(1, False)


def test_stored_order_gives_the_greedy_batches_across_windows_and_workers():
    lengths = np.random.default_rng(1).integers(1, 60, 500)
    wanted = [[]]
    for example, length in enumerate(lengths):
        if (len(wanted[-1]) + 1) * max([length, *lengths[wanted[-1]]]) > 200:
            wanted.append([])
        wanted[-1].append(example)
    schedule = planned(
        [table(lengths)], Recipe((Axis("x"),), ordering="stored"), Budget((Frames(200),), buffer_bytes=4000)
    )
    assert [job.rows.example.tolist() for job in schedule.jobs(schedule.start(4, None, 3), 0, 3)] == wanted


def test_max_cuts_alone_leaves_one_short_batch():
    schedule = planned([table(np.arange(1, 1004))], Recipe((Axis("x"),)), Budget((Cuts(8),), buffer_bytes=5000))
    assert sorted(map(len, schedule.jobs(schedule.start(3, None, 0), 0, 0))) == [3] + [8] * 125


def test_min_cuts_evens_out_the_last_batch():
    schedule = planned(
        [table(np.full(17, 10))], Recipe((Axis("x"),), ordering="stored", min_cuts=4), Budget((Frames(50),))
    )
    assert list(map(len, schedule.jobs(schedule.start(0, None, 0), 0, 0))) == [5, 4, 4, 4]


@pytest.mark.parametrize("weight_by", ["hours", "examples"])
def test_a_mix_follows_its_weights_and_repeats_nothing_inside_a_pass(weight_by):
    rng = np.random.default_rng(0)
    lengths = [rng.integers(1000, 1600, 9000), rng.integers(100, 700, 1500), rng.integers(100, 1500, 3000)]
    weights, firsts = np.array([0.5, 0.3, 0.2]), np.cumsum([0, *map(len, lengths)])
    tables = [table(own, block=20) for own in lengths]
    schedule = planned(
        tables,
        Recipe((Axis("x", 100),), weight_by=weight_by),
        Budget((Frames(6000),), buffer_bytes=60_000),
        weights=weights.tolist(),
    )
    times = np.zeros(firsts[-1], int)
    for epoch in range(20, 24):
        jobs = schedule.jobs(schedule.start(epoch, None, 2), 0, 2)
        assert len(jobs) == schedule.length
        assert not schedule.counts(schedule.start(epoch, None, 2), 2)
        for tenth in np.array_split(np.arange(len(jobs)), 10):
            examples = np.concatenate([jobs[at].rows.example for at in tenth])
            amounts = np.bincount(
                np.searchsorted(firsts, examples, "right") - 1,
                np.concatenate(lengths)[examples] if weight_by == "hours" else None,
            )
            assert np.abs(amounts / amounts.sum() - weights).max() < 0.02
    for epoch in range(4):
        np.add.at(
            times,
            np.concatenate([job.rows.example for job in schedule.jobs(schedule.start(epoch, None, 0), 0, 0)]),
            1,
        )
        assert all(np.ptp(own) <= 1 for own in np.split(times, firsts[1:-1]))
