"""Whatever changes in a mix, each source goes on where it stood."""

import json
import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streambatch as sb
from streambatch.plan.integers import seed_of
from streambatch.plan.limits import Cuts, Frames
from streambatch.plan.mix.weights import WeightTree
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Axis
from tests.plan.strategies import assert_within_limits, budgets, planned, setups, table
from tests.thresholds import LOW_THRESHOLDS, lowered

AXES = (Axis("x", 10), Axis("y", timed=False))
WORKERS = st.integers(0, 3)
THRESHOLDS = st.sampled_from([{}, LOW_THRESHOLDS])
SHARD = 20


def source(number, shards, *, ranged=True, **options):
    """Each example's length in y names it, wherever its source and shard come to lie."""
    names = np.concatenate([10_000 * number + SHARD * shard + np.arange(SHARD) for shard in shards])
    return table(names * 7919 % 59 + 1, names, shard=SHARD, ranged=ranged, **options)


class Job:
    """A training that is stopped and resumed."""

    def __init__(self, recipe, epoch_steps=None):
        self.recipe = recipe
        self.epoch_steps = epoch_steps
        self.state = None

    def run(self, tables, weights, budget, steps, workers=0):
        """The names of the rows of so many steps, in the order of those."""
        self.schedule = schedule = planned(tables, self.recipe, budget, self.epoch_steps, weights)
        position = schedule.load(json.loads(self.state)) if self.state else schedule.start(0, None, workers)
        self.counts = schedule.counts(position, workers)
        jobs = []
        while steps:
            ranks = [schedule.jobs(position, rank, workers) for rank in range(budget.world_size)]
            (left,) = set(map(len, ranks))
            assert left == schedule.left(position, 0, workers)
            assert (position.step + left) % budget.step_multiple == 0
            taken = min(steps, left)
            jobs += [job for step in list(zip(*ranks))[:taken] for job in step]
            steps -= taken
            stopped = schedule.advance(position, workers, taken)
            position = schedule.start(position.epoch + 1, position, workers) if steps else stopped
        self.state = json.dumps(schedule.save(position))
        self.jobs = jobs
        return [name for job in jobs if not job.repeated for name in job.rows.size[1].tolist()]


def by_source(names):
    return Counter(name // 10_000 for name in names)


LIMITS = st.sampled_from([(Cuts(3),), (Cuts(8),), (Frames({"x": 150}),), (Frames({"x": 300}), Cuts(6))])
BUDGETS = st.builds(
    Budget, LIMITS, world_size=st.integers(1, 3), step_multiple=st.sampled_from([1, 1, 2]), buffer_bytes=st.just(6400)
)


@given(THRESHOLDS, st.booleans(), st.sampled_from([True, "examples"]), st.sampled_from([None, 2, 10]), st.data())
def test_through_any_changes_no_row_is_lost_or_comes_twice_in_a_lap(thresholds, ranged, shuffle, epoch_steps, data):
    job = Job(Recipe(AXES, shuffle=shuffle, weight_by=data.draw(st.sampled_from(["hours", "examples"]))), epoch_steps)
    shards = {0: [1, 2], 1: [1]}
    served = Counter()
    with lowered(thresholds):
        for _ in range(data.draw(st.integers(2, 5))):
            order = data.draw(st.permutations(list(shards)))
            weights = [data.draw(st.sampled_from([0, 0.2, 1, 3])) for _ in order]
            weights[0] = weights[0] or 1
            tables = [source(number, shards[number], ranged=ranged) for number in order]
            names = job.run(tables, weights, data.draw(BUDGETS), data.draw(st.integers(1, 12)), data.draw(WORKERS))
            assert by_source(names).keys() <= {number for number, weight in zip(order, weights) if weight}
            assert not job.counts
            served.update(names)
            change = data.draw(st.sampled_from(["none", "none", "source", "shard"]))
            if change == "source":
                shards[len(shards)] = [1, 2, 3]
            elif change == "shard":
                own = shards[data.draw(st.sampled_from(order))]
                own.insert(data.draw(st.integers(0, len(own))), max(own) + 1)
        tables = [source(number, own, ranged=ranged) for number, own in shards.items()]
        budget = Budget((Cuts(8),), buffer_bytes=6400)
        served.update(job.run(tables, [1] * len(tables), budget, 60 * len(tables)))
        position = job.schedule.load(json.loads(job.state))
        members = position.members
        if position.progress:
            members = job.schedule._stages.after_stop(position.progress)
        for member in members:
            for waiting in member.waiting:
                rows = job.schedule._stages.unserved(waiting.progress)[member.source][-waiting.rows :]
                served.update(rows.size[1].tolist())
    for number, own in shards.items():
        for shard in own:
            times = [served[10_000 * number + SHARD * shard + row] for row in range(SHARD)]
            assert min(times) >= 1
            assert max(times) - min(times) <= 1


@given(setups(random_rows=True), THRESHOLDS, WORKERS, st.sampled_from([None, 6]), st.data())
def test_a_mix_keeps_the_limits_and_resumes_bit_for_bit(setup, thresholds, workers, epoch_steps, data):
    (own,), recipe = setup
    recipe = replace(recipe, drop=data.draw(st.sampled_from([0, 0.3])))
    other = table(*(lengths[::-1] for lengths in own.lengths), groups=own.groups, repeats=np.full(len(own), 1.5))
    weights = [data.draw(st.sampled_from([0.2, 1, lambda epoch: epoch % 2])), 1]
    budget = replace(data.draw(budgets(recipe, ("split", "uneven"))), world_size=data.draw(st.integers(1, 3)))
    with lowered(thresholds):
        whole = Job(recipe, epoch_steps)
        whole.run([own, other], weights, budget, 30, workers)
        stopped = Job(recipe, epoch_steps)
        jobs = []
        first = data.draw(st.integers(1, 29))
        for steps in (first, 30 - first):
            stopped.run([own, other], weights, budget, steps, workers)
            jobs += stopped.jobs
    assert [job.rows.tag.tolist() for job in jobs] == [job.rows.tag.tolist() for job in whole.jobs]
    for job in jobs:
        assert_within_limits(job, recipe, budget)


@pytest.mark.parametrize(("world_size", "workers"), [(1, 0), (2, 2)])
@pytest.mark.parametrize("epoch_steps", [None, 12])
def test_new_weights_hold_at_once_and_nothing_comes_again_before_its_lap_ends(world_size, workers, epoch_steps):
    tables = [source(number, range(100)) for number in range(2)]
    job = Job(Recipe(AXES, weight_by="examples"), epoch_steps)
    served = []
    for share in (0.8, 0.1, 0.5, 0, 1, 0.4):
        names = job.run(
            tables, [share, 1 - share], Budget((Cuts(8),), world_size=world_size), 60 // world_size, workers
        )
        assert by_source(names)[0] / len(names) == pytest.approx(share, abs=0.03)
        served += names
    assert len(set(served)) == len(served)
    assert len(job.state) < 2000


def test_added_shards_join_the_present_lap_evenly():
    job = Job(Recipe(AXES, weight_by="examples"))
    budget = Budget((Cuts(10),))
    before = job.run([source(0, range(200))], [1], budget, 100)
    after = job.run([source(0, [*range(50), *range(200, 250), *range(50, 200)])], [1], budget, 400)
    assert sorted(before + after) == list(range(5000))
    assert 0.15 < np.mean(np.array(after[1000:2000]) >= 4000) < 0.35


@pytest.mark.parametrize(("world_size", "workers"), [(1, 0), (2, 2)])
def test_with_a_source_gone_only_open_windows_are_skipped_and_they_are_counted(world_size, workers):
    tables = [source(number, range(400)) for number in range(2)]
    job = Job(Recipe(AXES, weight_by="examples"))
    budget = Budget((Cuts(4),), world_size=world_size, buffer_bytes=6400)
    before = job.run(tables, [1, 1], budget, 150, workers)
    state = job.state
    job.run(tables[1:], [1], budget, 1)
    skipped = job.counts["source_gone"]
    assert 0 < skipped < 1100
    job.state = state
    served = [name for name in before if name >= 10_000]
    served += job.run(tables[1:], [1], Budget((Cuts(1),), buffer_bytes=6400), 8000 - len(served) - skipped)
    assert len(set(served)) == len(served) == 8000 - skipped


@pytest.mark.parametrize(
    ("shards", "message"),
    [([0, 1], "has 2 shard.s., and had 3"), ([0, 7, 1, 8, 2], "must lie side by side"), ([2, 1, 0], "other examples")],
)
def test_a_source_that_has_changed_otherwise_is_refused(shards, message):
    job = Job(Recipe(AXES))
    job.run([source(0, [0, 1, 2]), source(1, [0])], [1, 1], Budget((Cuts(4),)), 3)
    with pytest.raises(sb.OptionError, match=message):
        job.run([source(0, shards), source(1, [0])], [1, 1], Budget((Cuts(4),)), 3)


def test_a_schedule_needs_no_history():
    tables = [source(number, range(10)) for number in range(2)]
    job = Job(Recipe(AXES, weight_by="examples"), epoch_steps=5)
    weights = [lambda epoch: epoch / 40, lambda epoch: 1 - epoch / 40]
    served = Counter()
    for epoch in range(40):
        names = job.run(tables, weights, Budget((Cuts(8),)), 5)
        assert by_source(names)[0] == pytest.approx(epoch, abs=1)
        assert not json.loads(job.state)["history"]
        served.update(names)
        for number in range(2):
            assert np.ptp([served[10_000 * number + row] for row in range(200)]) <= 1


def test_weights_hold_for_what_is_not_oversize():
    tables = [table(np.tile([10, 500], 500), np.zeros(1000, int)), table(np.full(1000, 10), np.full(1000, 10_000))]
    job = Job(Recipe(AXES))
    names = job.run(tables, [1, 1], Budget((Frames({"x": 100}),), oversize="skip"), 200)
    assert by_source(names)[0] / len(names) == pytest.approx(0.5, abs=0.01)
    with pytest.raises(sb.OptionError, match="all of its rows are oversize"):
        planned(tables, job.recipe, Budget((Frames({"y": 100}),), oversize="skip"), weights=[1, 1])


def test_a_source_of_tiny_weight_gets_its_turn_in_time():
    tables = [source(number, range(10)) for number in range(2)]
    names = Job(Recipe(AXES, weight_by="examples"), 2).run(tables, [lambda _: 99, 1], Budget((Cuts(5),)), 200)
    assert by_source(names)[1] == 10


def test_groups_share_by_size_and_temperature():
    leaves = [WeightTree(source=number) for number in range(3)]
    group = WeightTree(weight=3, members=tuple(leaves[:2]), temperature=2)
    root = WeightTree(members=(group, replace(leaves[2], weight=lambda epoch: epoch)))
    assert root.weights(0, [100, 400, 7]) == pytest.approx([1 / 3, 2 / 3, 0])
    assert root.weights(1, [100, 400, 7]) == pytest.approx([1 / 4, 2 / 4, 1 / 4])


def test_a_row_that_waits_does_not_face_the_random_drop_again():
    tables = [source(number, range(50)) for number in range(2)]
    recipe = Recipe(axes=AXES, drop=0.5)
    budget = Budget((Cuts(4),))
    unbroken = Job(recipe).run(tables, [1, 1], budget, 100)
    job = Job(recipe)
    resumed = job.run(tables, [1, 1], budget, 1) + job.run(tables, [1, 1], budget, 260, workers=2)
    assert set(unbroken) <= set(resumed)


def test_oversize_rows_of_a_stopped_pass_come_once_the_limit_allows():
    tables = [source(number, range(10)) for number in range(2)]
    job = Job(Recipe(axes=AXES, weight_by="examples"))
    names = job.run(tables, [1, 1], Budget((Frames({"x": 30}),), "skip"), 1)
    names += job.run(tables, [1, 1], Budget((Cuts(1),)), 400)
    assert len(set(names)) >= 395


def test_a_step_of_very_many_rows_is_not_taken_for_an_empty_one():
    tables = [source(number, range(10)) for number in range(2)]
    with lowered({"MOST_ROWS": 4000, "LARGE_ROWS": 500, "MIX_BATCHES": 4, "WINDOW_BATCHES": 4}):
        assert len(Job(Recipe(axes=AXES), 12).run(tables, [1, 1], Budget((Cuts(100),), world_size=4), 1)) == 400


def test_two_sources_cannot_become_one():
    job = Job(Recipe(axes=AXES))
    job.run([source(0, range(3)), source(0, range(3, 6))], [1, 1], Budget((Cuts(4),)), 5)
    with pytest.raises(sb.OptionError, match="shards of another source"):
        job.run([source(0, range(6))], [1], Budget((Cuts(4),)), 5)


@pytest.mark.parametrize(("groups", "size"), [(5, 4), (400, None)])
def test_a_mix_that_can_fill_no_batch_is_refused(groups, size):
    tables = [source(number, range(10), groups=(200 * number + np.arange(200)) % groups) for number in range(2)]
    with pytest.raises(sb.OptionError, match="zero steps"):
        planned(tables, Recipe(axes=AXES, min_cuts=32, group_size=size), Budget((Cuts(32),), tail="drop"), None, [1, 1])


@pytest.mark.parametrize(("weight", "steps"), [(0, 30), (lambda epoch: epoch, 50), (1e-9, 50), (1e308, 50)])
def test_text_makes_an_epoch_of_its_size_whatever_the_speech_weighs(weight, steps):
    tables = [table([50] * 200, [1] * 200), table([0] * 300, [1] * 300)]
    assert planned(tables, Recipe(axes=AXES), Budget((Cuts(10),)), None, [weight, 1]).length == steps


def test_a_schedule_that_is_a_lambda_reaches_a_spawned_worker():
    tree = WeightTree(members=(WeightTree(weight=1, source=0), WeightTree(weight=lambda at: [0, 3][at], source=1)))
    copy = pickle.loads(pickle.dumps(tree))
    assert [copy.weights(epoch, [1, 1]) for epoch in range(2)] == [[1, 0], [0.25, 0.75]]
    with pytest.raises(sb.OptionError, match="epoch 2"):
        copy.weights(2, [1, 1])


def test_a_changed_mix_is_pinned_so_that_saved_states_stay_valid():
    tables = [source(number, range(40 + number)) for number in range(3)]
    job = Job(Recipe(axes=AXES))
    first = job.run(tables[:2], [1, 2], Budget((Frames({"x": 300}),), world_size=2), 9, workers=2)
    second = job.run(tables, [3, 1, 1], Budget((Frames({"x": 400}),), world_size=3), 30)
    assert [seed_of(first), seed_of(second)] == [5171957092652190969, 8349158665527883466]


def test_a_state_that_is_past_the_end_of_its_pass_is_refused():
    tables = [source(number, range(10)) for number in range(2)]
    job = Job(Recipe(axes=AXES))
    job.run(tables, [1, 1], Budget((Cuts(4),)), 3)
    state = json.loads(job.state)
    state["mix"]["open"][0][-1] = 10_000
    with pytest.raises(sb.OptionError, match="damaged"):
        job.schedule.jobs(job.schedule.load(state), 0, 0)


def test_a_batch_of_very_many_laps_is_refused():
    with pytest.raises(sb.OptionError, match="add max_cuts"):
        planned([source(0, range(3))], Recipe(axes=AXES), Budget((Frames(10**12),)), None, [1])
