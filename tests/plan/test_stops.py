"""What is left of a pass after stops, and what is counted."""

import json

import numpy as np

from streambatch.plan.limits import Cuts, Frames
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Axis
from tests.plan.strategies import planned, table

LENGTHS = np.random.default_rng(0).integers(1, 60, 400)


def schedule_of(limit, lengths=LENGTHS, epoch_steps=None, **options):
    return planned([table(lengths)], Recipe((Axis("x"),)), Budget((limit,), buffer_bytes=6400, **options), epoch_steps)


def read(schedule, state, workers=0, steps=None):
    """The jobs of all ranks from a state on, and the state after them."""
    position = schedule.load(json.loads(state)) if state else schedule.start(0, None, workers)
    ranks = [schedule.jobs(position, rank, workers)[:steps] for rank in range(schedule.budget.world_size)]
    after = schedule.save(schedule.advance(position, workers, len(ranks[0])))
    return [job for own in ranks for job in own], json.dumps(after)


def examples_in(jobs):
    return sorted(example for job in jobs if not job.repeated for example in job.rows.example.tolist())


def counts_at(schedule, state):
    return schedule.counts(schedule.load(json.loads(state)), 0)


def test_skipped_rows_stay_counted_in_windows_that_were_finished_or_begun():
    before, state = read(schedule_of(Frames(50), oversize="skip"), None, steps=100)
    wider = schedule_of(Frames(50), oversize="skip", world_size=2)
    after, _ = read(wider, state)
    assert examples_in(before + after) == np.flatnonzero(LENGTHS <= 50).tolist()
    assert counts_at(wider, state) == {"oversize": (LENGTHS > 50).sum()}


def test_one_schedule_resumes_states_that_differ_only_in_their_workers():
    resumed = schedule_of(Frames(300))
    for workers in (1, 2, 3):
        before, state = read(schedule_of(Frames(200)), None, workers, steps=20)
        after, _ = read(resumed, state)
        assert examples_in(before + after) == list(range(400))


def test_limits_that_come_back_within_a_pass_are_saved_in_their_turn():
    jobs = []
    state = None
    for cap, steps in [(200, 9), (90, 9), (200, 9), (300, None)]:
        own, state = read(schedule_of(Frames(cap)), state, steps=steps)
        jobs += own
    assert examples_in(jobs) == list(range(400))


def test_repeats_are_counted_over_all_stops():
    jobs = []
    state = None
    for world_size, steps in [(3, 4), (2, 1), (4, None)]:
        schedule = schedule_of(Cuts(1), np.full(7, 5), world_size=world_size, step_multiple=6)
        counts = counts_at(schedule, state) if state else None
        own, state = read(schedule, state, steps=steps)
        jobs += own
    assert examples_in(jobs) == list(range(7))
    assert counts == {"repeated": len(jobs) - 7}


def test_a_short_epoch_far_ahead_lies_in_the_pass_that_its_steps_lead_to():
    whole = schedule_of(Cuts(40))
    short = schedule_of(Cuts(40), epoch_steps=4)
    wanted = whole.jobs(whole.start(5, None, 0), 0, 0)[2:6]  # Steps 52 to 55, in passes of ten.
    got = short.jobs(short.start(13, None, 0), 0, 0)
    assert [job.rows.example.tolist() for job in got] == [job.rows.example.tolist() for job in wanted]
