"""Hard caps, each row once, equal steps and a true length, in the plans of random datasets."""

import math
from collections import Counter
from dataclasses import replace
from random import Random

import pytest

import streambatch as sb
from tests.promises import draws, oracles
from tests.promises.cases import Case, Shape, fresh_rows
from tests.promises.checks import as_stored, check_step, check_step_counts, contents, is_split
from tests.promises.oracles import Chunks, Crops


def checked_epoch(case, epoch, workers=0):
    """The rows of an epoch over all ranks, and its counts, after checking what holds for every epoch."""
    ranks = []
    counts = []
    for rank in range(case.world_size):
        dataset = case.dataset(rank)
        promised = len(dataset)
        dataset.set_epoch(epoch)
        ranks.append(case.planned(dataset.plan(epoch, num_workers=workers)))
        counts.append(Counter(dataset.counts()))
        assert len(ranks[-1]) == promised == len(dataset)
    assert counts == [counts[0]] * case.world_size
    check_step_counts(case, ranks)
    steps = [step for own in ranks for step in own]
    for step in steps:
        check_step(case, step)
    assert counts[0].pop("repeated", 0) == sum(step.repeated for step in steps)
    if any(step.repeated for step in steps):
        assert all(len(step.rows) == 1 for step in steps)
    return fresh_rows(ranks), counts[0]


@pytest.mark.parametrize("seed", draws.seeds(24))
def test_an_epoch_holds_each_row_once_in_equal_steps_within_the_limits(pool, thresholds, seed):
    rng = Random(f"{thresholds} {seed}")
    case = draws.with_ranks(rng, draws.fixed_case(rng, pool))
    rows, counts = checked_epoch(case, rng.randrange(50), rng.randrange(5))
    dropped = counts.pop("tail", 0)
    assert counts == case.fixed_counts()
    assert contents(case, rows) <= contents(case, case.rows)
    assert (contents(case, rows) == contents(case, case.rows)) == (dropped == 0)
    assert not dropped or case.options["tail"] == "drop"
    assert is_split(case) or len(rows) + dropped == len(case.rows)


@pytest.mark.parametrize("seed", draws.seeds(10))
def test_crops_drops_and_speeds_lose_only_what_is_counted(pool, thresholds, seed):
    rng = Random(f"{thresholds} {seed}")
    case = replace(draws.varying_case(rng, pool), weights=())
    if is_split(case):
        case = replace(case, packed=replace(case.packed, split=False))
    case = draws.with_ranks(rng, case)
    rows, counts = checked_epoch(case, rng.randrange(50), rng.randrange(5))
    assert Counter(as_stored(case, row) for row in rows) <= Counter(case.rows)
    dropped = counts.pop("random_drop", 0)
    assert len(rows) + dropped + counts.pop("tail", 0) == len(case.rows)
    assert counts == case.fixed_counts()
    expected = case.options.get("drop", 0) * len(case.rows)
    assert abs(dropped - expected) <= 3 * math.sqrt(expected)


@pytest.mark.parametrize("seed", draws.seeds(2))
def test_an_oversize_row_is_refused_skipped_or_alone(pool, thresholds, seed):
    rng = Random(f"{thresholds} {seed}")
    case = draws.with_ranks(rng, draws.draw_data(rng, pool), tails=["split"], sizes=[1, 2])
    cap = oracles.MaxFrames({"x": rng.randint(15, 25) * case.kind.hop})
    case = replace(case, rules=(cap, oracles.TotalFrames(40 * case.kind.hop)))
    fitting = Counter(row for row in case.rows if case.fits([row]))
    oversize = len(case.rows) - fitting.total()
    with pytest.raises(sb.OptionError, match=rf"^{oversize} row\(s\) cannot fit"):
        case.dataset()
    rows, counts = checked_epoch(draws.with_options(case, oversize="skip"), seed)
    assert Counter(rows) == fitting
    assert counts == case.fixed_counts() + Counter(oversize=oversize)
    rows, counts = checked_epoch(draws.with_options(case, oversize="alone"), seed)
    assert Counter(rows) == Counter(case.rows)
    assert counts == case.fixed_counts()


@pytest.mark.parametrize("step_multiple", [1, 16, 17, 26, 40])
def test_rows_are_repeated_only_when_there_are_fewer_rows_than_steps(pool, step_multiple):
    options = {"step_multiple": step_multiple, "buffer_bytes": 80_000}
    case = Case([pool["wav tar"]], {"x": Shape()}, (oracles.MaxCuts(5),), world_size=3, options=options)
    rows, _ = checked_epoch(case, 1, workers=2)
    assert Counter(rows) == Counter(case.rows)
    steps = oracles.round_up(4, step_multiple)  # Ten batches on three ranks.
    assert len(case.dataset()) == steps
    assert case.dataset().plan(1).repeated == max(3 * steps - len(case.rows), 0)


@pytest.mark.parametrize(
    ("tail", "step_multiple", "steps", "dropped"),
    [
        ("split", 1, [5, 5, 5, 5, 5], 0),
        ("split", 4, [8, 8, 8, 8, 8], 0),
        ("drop", 1, [4, 4, 4, 4, 4], 20),
        ("drop", 3, [3, 3, 3, 3, 3], 45),
        ("uneven", 1, [5, 5, 5, 5, 4], 0),
    ],
)
def test_24_full_batches_are_dealt_to_five_ranks_as_the_tail_says(pool, tail, step_multiple, steps, dropped):
    options = {"tail": tail, "step_multiple": step_multiple, "buffer_bytes": 8000}
    case = Case([pool["tiny tar"]], {"x": Shape()}, (oracles.MaxCuts(5),), world_size=5, options=options)
    rows, counts = checked_epoch(case, 2)
    assert [len(case.dataset(rank)) for rank in range(5)] == steps
    assert (len(rows), counts) == (120 - dropped, Counter(tail=dropped))


@pytest.mark.parametrize("tail", ["keep", "trim", "shift", "drop"])
def test_chunks_are_the_documented_ones_at_every_length(tail):
    for size, step, min_size in [(4, 4, 0), (5, 2, 0), (3, 5, 0), (6, 4, 3), (4, 6, 4), (1, 1, 1)]:
        chunking = sb.Chunking(size, step, tail=tail, min_size=min_size)
        for length in range(20):
            starts = Chunks(size, step, tail, min_size).starts(length)
            assert chunking.spans({"x": length}) == [{"x": (at, min(at + size, length))} for at in starts]


def test_crops_reach_every_place_and_move_between_epochs(pool):
    case = Case([pool["tiny tar"]], {"x": Shape()}, (oracles.MaxCuts(50),), Crops(10, 3))
    epochs = [fresh_rows(case.epoch(epoch)) for epoch in range(12)]
    assert len(set(epochs[0]) & set(epochs[1])) < 0.4 * len(case.rows)
    assert len(set(epochs[0])) > 0.8 * len(case.rows)
    with_room = [row for rows in epochs for row in rows if case.examples[row.key].length("x") in (11, 12, 13)]
    places = {(case.examples[row.key].length("x") - 10, row.start) for row in with_room}
    assert places == {(room, start) for room, _ in places for start in range(room + 1)}
    assert places


def test_drops_and_speeds_are_drawn_anew_in_each_epoch(pool):
    case = Case([pool["wav tar"]], {"x": Shape()}, (oracles.MaxCuts(8),), speeds=draws.SPEEDS, options={"drop": 0.2})
    met = {row for epoch in range(40) for row in fresh_rows(case.epoch(epoch))}
    assert met == {
        row._replace(lens=(oracles.at_speed(row.lens[0], factor),)) for row in case.rows for factor in case.speeds
    }


def test_variance_gives_each_example_chunks_of_one_size_that_cover_it(pool, thresholds):
    case = Case([pool["tiny parquet"]], {"x": Shape()}, (oracles.MaxFrames(60),))
    dataset = case.dataset(chunking=sb.Chunking(12, variance=0.5))
    rows = sorted(fresh_rows([case.planned(dataset.plan(3))]))
    assert oracles.lead_frames(rows) == oracles.lead_frames(case.rows)
    sizes = {row.key: row.start for row in reversed(rows) if row.start}
    assert all(row.start % sizes[row.key] == 0 for row in rows if row.start)
    assert set(range(6, 12)) <= set(sizes.values()) <= set(range(6, 13))


@pytest.mark.parametrize("seed", draws.seeds(4))
def test_short_epochs_run_through_whole_passes(pool, seed):
    rng = Random(seed)
    case = draws.with_ranks(rng, draws.fixed_case(rng, pool), tails=["split"], sizes=[1, 2, 3])
    case = draws.with_options(case, step_multiple=1)
    workers = rng.randrange(4)
    pass_steps = len(case.dataset())
    epoch_steps = rng.randint(pass_steps // 3 + 1, pass_steps + 5)
    ranks = []
    for rank in range(case.world_size):
        dataset = case.dataset(rank, epoch_steps=epoch_steps)
        plans = [dataset.plan(epoch, num_workers=workers) for epoch in range(2 * pass_steps // epoch_steps + 1)]
        epochs = [case.planned(plan) for plan in plans]
        assert {len(steps) for steps in epochs} == {len(dataset)} == {epoch_steps}
        ranks.append([step for steps in epochs for step in steps])
    for first in (0, pass_steps):
        rows = fresh_rows(steps[first : first + pass_steps] for steps in ranks)
        assert contents(case, rows) == contents(case, case.rows)
