"""Random draws differ wherever they should, and none can break a promise later."""

from collections import Counter, defaultdict

import numpy as np
import pytest

import streambatch as sb
from streambatch.plan.limits import Cuts, Frames
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Axis
from tests.plan.strategies import planned, table
from tests.promises.oracles import Chunks

AXES = (Axis("x", audio=True),)


def spans_of(schedule, epoch=0):
    """Each row's example, start and size."""
    jobs = schedule.jobs(schedule.start(epoch, None, 0), 0, 0)
    return [
        span
        for job in jobs
        for span in zip(job.rows.example.tolist(), job.rows.start[0].tolist(), job.rows.size[0].tolist())
    ]


def test_two_sources_draw_their_own_chunk_sizes():
    tables = [table(np.full(30, 200)) for _ in range(2)]
    schedule = planned(
        tables, Recipe(AXES, chunking=sb.Chunking(100, variance=0.9)), Budget((Cuts(8),)), weights=[1, 1]
    )
    sizes = {example: size for epoch in range(2) for example, start, size in spans_of(schedule, epoch) if start == 0}
    assert sum(sizes[example] == sizes[example + 30] for example in range(30)) < 5


def test_a_source_that_repeats_within_a_pass_gets_new_crops_in_each_lap():
    tables = [table(np.full(10, 1000)), table(np.full(190, 1000))]
    schedule = planned(tables, Recipe(AXES, chunking=sb.RandomCrop(10)), Budget((Cuts(8),)), weights=[1, 1])
    starts = defaultdict(set)
    for example, start, _ in spans_of(schedule):
        starts[example].add(start)
    assert min(len(starts[example]) for example in range(10)) >= 8  # Of ten laps.


def test_each_lap_through_a_source_takes_its_blocks_in_a_new_order():
    tables = [table(np.full(300, 5)), table(np.full(100, 5))]  # Six passes to a lap of the first.
    schedule = planned(tables, Recipe(AXES), Budget((Cuts(8),)), weights=[1, 7])
    first, seventh = ({example for example, _, _ in spans_of(schedule, epoch) if example < 300} for epoch in (0, 6))
    assert len(first) == len(seventh) == 50
    assert len(first & seventh) < 25


@pytest.mark.parametrize("options", [{"chunking": sb.Chunking(110, variance=0.9)}, {"speeds": (900, 1100, 1200)}])
def test_a_row_that_only_some_draws_make_too_long_is_refused_at_once(options):
    length = 200 if "chunking" in options else 100
    for seed in range(10):
        with pytest.raises(sb.OptionError, match="cannot fit a batch"):
            planned([table([length])], Recipe(AXES, seed=seed, shuffle=False, **options), Budget((Frames(109),)))


def test_a_pass_with_too_many_batches_is_drawn_again_and_loses_no_row():
    lengths = np.random.default_rng(0).integers(1, 60, 200)
    schedule = planned([table(lengths)], Recipe(AXES, ordering="random"), Budget((Frames(200),)))
    for epoch in range(60):
        assert sorted(example for example, _, _ in spans_of(schedule, epoch)) == list(range(200))


@pytest.mark.parametrize("tail", ["keep", "trim", "shift", "drop"])
@pytest.mark.parametrize(("size", "step"), [(4, 5), (3, 9), (5, 2), (4, 4)])
def test_the_frames_in_no_chunk_are_counted_at_every_length(tail, size, step):
    recipe = Recipe(AXES, chunking=sb.Chunking(size, step, tail=tail))
    for length in range(25):
        schedule = planned([table([length, size])], recipe, Budget((Cuts(4),)))
        starts = Chunks(size, step, tail).starts(length)
        outside = [frame for frame in range(length) if not any(start <= frame < start + size for start in starts)]
        counts = schedule.counts(schedule.start(0, None, 0), 0)
        assert counts == Counter(frames_outside_chunks=len(outside), too_short=int(not starts))
