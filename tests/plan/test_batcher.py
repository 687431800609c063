"""Limits hold on the paths that random options seldom reach, and ranks get batches of like cost."""

from collections import Counter

import numpy as np
import pytest

import streambatch as sb
from streambatch.plan.limits import Cuts, Frames, Padding, TotalFrames
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rolling import Roller
from streambatch.plan.rows import Axis
from tests.plan.strategies import planned, table

AXES = (Axis("x"),)


def jobs_of(schedule, rank=0, workers=0):
    return schedule.jobs(schedule.start(0, None, workers), rank, workers)


def test_padding_is_limited_in_every_field():
    own = table(np.full(6, 10), [1, 9, 1, 1, 9, 9])
    schedule = planned([own], Recipe((Axis("x"), Axis("y")), ordering="stored"), Budget((Padding(4),)))
    assert [job.rows.example.tolist() for job in jobs_of(schedule)] == [[0], [1], [2, 3], [4, 5]]


@pytest.mark.parametrize(("last", "sizes"), [(40, [4, 3]), (41, [6, 1])])
def test_a_short_last_batch_borrows_only_what_a_joint_limit_allows(last, sizes):
    own = table([5] * 6 + [last])
    schedule = planned([own], Recipe(AXES, ordering="stored", min_cuts=3), Budget((TotalFrames(50),)))
    assert list(map(len, jobs_of(schedule))) == sizes


def test_flat_packing_of_many_small_examples_keeps_to_max_cuts():
    lengths = np.random.default_rng(0).integers(1, 6, 300)
    jobs = jobs_of(planned([table(lengths)], Recipe(AXES, packing=sb.Packing()), Budget((Frames(100), Cuts(7)))))
    assert max(map(len, jobs)) == 7
    assert sum(map(len, jobs)) == 300


@pytest.mark.parametrize("workers", [0, 3])
def test_all_ranks_get_batches_of_like_cost_at_each_step(workers):
    lengths = np.random.default_rng(0).integers(10, 1000, 20_000)
    schedule = planned([table(lengths, block=20)], Recipe(AXES), Budget((Cuts(8),), world_size=4))
    longest = np.array([[job.rows.length.max() for job in jobs_of(schedule, rank, workers)] for rank in range(4)])
    assert longest.max(axis=0).sum() / longest.mean(axis=0).sum() < 1.1


def test_a_streams_rows_that_wait_for_the_next_window_keep_their_example():
    lengths = np.random.default_rng(0).integers(1, 40, 90)
    recipe = Recipe(AXES, chunking=sb.Chunking(10))
    roller = Roller(Budget((Cuts(16),)), seed=0)
    held = []
    served = Counter()
    carried = 0
    for first in range(0, 90, 15):
        held += range(first, first + 15)
        rolled = roller.roll(recipe, table(lengths[held]), np.full(len(held), 100), str, last=first == 75)
        for job in rolled.jobs:
            examples = [held[at] for at in job.rows.example]
            served.update(zip(examples, job.rows.start[0].tolist(), job.rows.size[0].tolist()))
        held = [held[at] for at in rolled.carried]
        carried += len(held)
    assert carried > 10
    assert served == {
        (example, start, min(10, length - start)): 1
        for example, length in enumerate(lengths.tolist())
        for start in range(0, length, 10)
    }
