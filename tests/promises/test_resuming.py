"""A resumed epoch holds what the uninterrupted one would have, on the same settings and on others."""

import json
from collections import Counter
from dataclasses import replace
from itertools import islice
from random import Random

import pytest

import streambatch as sb
from tests.promises import draws, oracles
from tests.promises.cases import Case, Shape, fresh_rows
from tests.promises.checks import check_batch, check_step, check_step_counts, contents
from tests.promises.oracles import Crops

EPOCH = 4


def loader_at(case, rank, workers, state, epoch=EPOCH):
    loader = sb.Loader(case.dataset(rank), num_workers=workers)
    if state:
        loader.load_state_dict(json.loads(state))
    loader.set_epoch(epoch)
    return loader


def run(case, workers, state, steps=None, epoch=EPOCH):
    """Each rank's steps from a state on, and the state after the last of them."""
    ranks = []
    states = []
    for rank in range(case.world_size):
        loader = loader_at(case, rank, workers, state, epoch)
        batches = iter(loader)
        ranks.append([case.step_of(batch) for batch in islice(batches, steps)])
        states.append(json.dumps(loader.state_dict()))
    for step in (step for own in ranks for step in own):
        check_step(case, step)
    assert steps is None or set(states) == {states[0]}
    return ranks, states[0]


def any_case(rng, pool):
    """A function is left out of the limits, since it would have to be kept until the epoch ends."""
    case = rng.choice([draws.fixed_case, draws.varying_case, draws.varying_case])(rng, pool)
    return with_new_settings(rng, case)


def with_new_settings(rng, case):
    case = draws.with_limits(rng, case)
    if any(isinstance(rule, oracles.Attention) for rule in case.rules):
        return with_new_settings(rng, case)
    return draws.with_ranks(rng, case, tails=["split", "split", "uneven"], sizes=[1, 2, 3])


@pytest.mark.parametrize("seed", draws.seeds(6))
def test_on_the_same_settings_the_same_batches_follow(pool, seed):
    rng = Random(seed)
    case = any_case(rng, pool)
    rank = rng.randrange(case.world_size)
    workers = 2 if seed % 4 == 0 else 0
    wanted = case.planned(case.dataset(rank).plan(EPOCH, num_workers=workers))
    taken = rng.randrange(1, len(wanted))
    stopped = loader_at(case, 0, workers, None)
    batches = iter(stopped)
    assert len(list(islice(batches, taken))) == taken
    resumed = loader_at(case, rank, workers, json.dumps(stopped.state_dict()))
    assert [check_batch(case, batch) for batch in resumed] == wanted[taken:]


@pytest.mark.parametrize("seed", draws.seeds(6))
def test_on_other_ranks_workers_and_limits_no_row_is_lost_repeated_or_drawn_again(pool, thresholds, seed):
    rng = Random(f"{thresholds} {seed}")
    case = any_case(rng, pool)
    wanted = fresh_rows(case.epoch(EPOCH))
    rows = []
    state = None
    done = 0
    for stop in range(rng.randint(1, 3)):
        workers = rng.choice([2, 3]) if stop == seed % 5 and case.world_size < 3 else 0
        left = len(loader_at(case, case.world_size - 1, workers, state)) - done
        steps = rng.randint(left // 4, left // 2)
        ranks, state = run(case, workers, state, steps)
        assert {len(own) for own in ranks} == {steps}
        rows += fresh_rows(ranks)
        done += steps
        case = with_new_settings(rng, case)
    ranks, _ = run(case, 0, state)
    check_step_counts(case, ranks, done)
    assert [done + len(own) for own in ranks] == [len(loader_at(case, rank, 0, state)) for rank in range(len(ranks))]
    rows += fresh_rows(ranks)
    if case.weights:  # An epoch of a mix is a number of steps, so it now ends at another row.
        assert sum(contents(case, rows).values()) == pytest.approx(sum(contents(case, wanted).values()), rel=0.4)
    else:
        assert contents(case, rows) == contents(case, wanted)


@pytest.mark.parametrize("seed", draws.seeds(4))
def test_a_balanced_epoch_holds_each_example_as_often_as_its_share_whatever_the_stops(pool, seed):
    rng = Random(seed)
    power = rng.choice([0, 0.5, 2])
    case = draws.with_options(draws.draw_data(rng, pool), repeat=sb.balanced("speaker", power))
    case = with_new_settings(rng, case)
    before, state = run(case, 0, None, len(case.dataset(case.world_size - 1)) // 2)
    after, _ = run(with_new_settings(rng, case), 0, state)
    times = Counter(row.key for row in fresh_rows(before + after))
    sizes = Counter(example.speaker for example in case.kept)
    total = sum(size**power for size in sizes.values())
    for example in case.kept:
        share = sizes[example.speaker] ** (power - 1) / total * len(case.kept)
        assert abs(times[example.key] - share) < 1 + 1e-6


def test_a_resume_that_drops_its_tail_counts_it_with_what_was_dropped_before(pool):
    options = {"drop": 0.2, "buffer_bytes": 8000}
    case = Case([pool["tiny tar"]], {"x": Shape()}, (oracles.MaxCuts(4),), world_size=2, options=options)
    before, state = run(case, 0, None, 5)
    wider = draws.with_options(replace(case, world_size=6), tail="drop", step_multiple=2)
    after, _ = run(wider, 0, state)
    check_step_counts(wider, after, done=5)
    counts = loader_at(wider, 0, 0, state).counts()
    assert counts["random_drop"] == case.dataset().plan(EPOCH).dropped["random_drop"]
    rows = fresh_rows(before + after)
    assert len(set(rows)) == len(rows) == len(case.rows) - counts["random_drop"] - counts["tail"]


@pytest.mark.parametrize("world_size", [1, 3])
def test_short_epochs_resume_on_other_ranks_and_finish_their_pass(pool, world_size):
    rules = (oracles.MaxCuts(3),)
    case = Case([pool["tiny tar"]], {"x": Shape()}, rules, Crops(8, 1), world_size=2, options={"buffer_bytes": 4000})
    wanted = fresh_rows(case.epoch(0))
    case = draws.with_options(case, epoch_steps=7)
    first, _ = run(case, 0, None, epoch=0)
    second, state = run(case, 0, None, 3, epoch=1)
    other = replace(case, rules=(oracles.MaxCuts(4),), world_size=world_size)
    epochs = [run(other, 0, state, epoch=epoch)[0] for epoch in (1, 2, 3)]
    assert [len(ranks[0]) for ranks in epochs] == [4, 7, 7]
    later = fresh_rows(steps for ranks in epochs for steps in zip(*ranks, strict=True))
    assert sorted((fresh_rows(first + second) + later)[: len(wanted)]) == sorted(wanted)
