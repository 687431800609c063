"""Batches are as full as their limits allow, and come in the order that was asked for."""

from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest

from tests.promises import draws, oracles
from tests.promises.cases import Case, Packed, Shape, fresh_rows


def in_turn(ranks):
    """The rows of each batch, with the ranks taking turns."""
    count = sum(map(len, ranks))
    return [ranks[at % len(ranks)][at // len(ranks)].rows for at in range(count)]


def with_scannable_rules(rng, case):
    """Buckets keep several batches open at once, so no single scan gives them."""
    while True:
        rules = draws.draw_rules(rng, case)
        if not any(isinstance(rule, oracles.Buckets) for rule in rules):
            return replace(case, rules=rules)


@pytest.mark.parametrize("seed", draws.seeds(30))
def test_stored_order_is_one_greedy_scan_on_any_ranks_and_workers(pool, seed):
    rng = Random(seed)
    case = draws.draw_data(rng, pool)
    if draws.sometimes(rng):
        case = draws.with_chunks(rng, case)
    case = draws.with_ranks(rng, with_scannable_rules(rng, case), tails=["uneven"], sizes=[1, 1, 3])
    case = draws.with_options(case, ordering="stored")
    assert in_turn(case.epoch(seed, rng.randrange(4))) == oracles.greedy(case.rows, case.fits)


@pytest.mark.parametrize("seed", draws.seeds(8))
def test_a_sorted_window_is_a_greedy_scan_of_its_sorted_rows(pool, seed):
    rng = Random(seed)
    ordering = rng.choice(["sorted", "sorted_reverse"])
    case = with_scannable_rules(rng, draws.draw_data(rng, pool))
    case = replace(case, world_size=2, options={"ordering": ordering, "shuffle": False, "tail": "uneven"})
    rows = sorted(case.rows, key=lambda row: row.lens[0], reverse=ordering == "sorted_reverse")
    assert in_turn(case.epoch(seed, rng.randrange(4))) == oracles.greedy(rows, case.fits)


@pytest.mark.parametrize(("ordering", "bins"), [("laplace", 2), ("laplace:5", 5), ("laplace:.20", 6)])
def test_laplace_sorts_its_bins_up_and_down_in_turn(pool, ordering, bins):
    case = Case([pool["tiny tar"]], {"x": Shape()}, (oracles.MaxCuts(4),), world_size=2, options={"ordering": ordering})
    epochs = [[row.lens[0] for rows in in_turn(case.epoch(epoch, 3)) for row in rows] for epoch in range(2)]
    assert epochs[0] != epochs[1]
    size = len(case.rows) // bins
    for number in range(bins):
        lens = epochs[0][number * size : (number + 1) * size]
        assert lens == sorted(lens, reverse=number % 2 == 1)


def padding_of(steps):
    real = sum(row.lens[0] for step in steps for row in step.rows)
    return 1 - real / sum(len(step.rows) * step.shapes["x"][1] for step in steps)


def test_bucketed_batches_hold_like_lengths_and_come_shuffled(pool):
    case = Case([pool["tiny tar"]], {"x": Shape()}, (oracles.MaxFrames(150),))
    (bucketed,) = case.epoch(0)
    (random,) = draws.with_options(case, ordering="random").epoch(0)
    assert padding_of(bucketed) < 0.1
    assert padding_of(random) > 0.2
    rises = sum(before.shapes["x"][1] < after.shapes["x"][1] for before, after in pairwise(bucketed))
    assert 0.25 < rises / len(bucketed) < 0.75


@pytest.mark.parametrize("ordering", ["bucketed", "random"])
def test_seed_and_epoch_each_change_the_batches_unless_shuffle_is_off(pool, ordering):
    options = {"ordering": ordering}
    case = Case([pool["tiny tar"]], {"x": Shape()}, (oracles.MaxFrames(150),), oracles.Chunks(12, 12), options=options)
    other_seed = draws.with_options(case, seed=1)
    epochs = [case.epoch(0), case.epoch(1), other_seed.epoch(0), other_seed.epoch(1)]
    batches = [frozenset(step.rows) for (steps,) in epochs for step in steps]
    assert len(set(batches)) > 0.85 * len(batches)
    assert case.epoch(1) == epochs[1]
    unshuffled = draws.with_options(case, shuffle=False, drop=0.2)
    assert unshuffled.epoch(0) == unshuffled.epoch(7)


@pytest.mark.parametrize("max_cuts", [7, 9, 13, 17])
@pytest.mark.parametrize("min_cuts", [2, 5, 7])
def test_the_last_batch_borrows_rows_up_to_min_cuts(pool, max_cuts, min_cuts):
    options = {"ordering": "stored", "min_cuts": min_cuts}
    case = Case([pool["tiny tar"]], {"x": Shape()}, (oracles.MaxCuts(max_cuts),), options=options)
    (steps,) = case.epoch(0)
    plain = oracles.greedy(case.rows, case.fits)
    assert fresh_rows([steps]) == case.rows
    assert len(steps) == len(plain)
    if len(plain) * min_cuts <= len(case.rows):
        assert min(len(step.rows) for step in steps) == max(min_cuts, len(plain[-1]))


@pytest.mark.parametrize("multiple", [2, 4, 5])
def test_row_multiple_takes_the_largest_multiple_that_fits(pool, multiple):
    options = {"ordering": "stored", "row_multiple": multiple}
    case = Case([pool["tiny tar"]], {"x": Shape()}, (oracles.MaxFrames(520),), options=options)
    wanted = []
    rest = case.rows
    while rest:
        count = len(oracles.greedy(rest, case.fits)[0])
        if count > multiple:
            count -= count % multiple
        wanted.append(rest[:count])
        rest = rest[count:]
    assert in_turn(case.epoch(0)) == wanted


@pytest.mark.parametrize("gap", [0, 3])
def test_flat_packing_in_stored_order_fills_each_batch_greedily(pool, gap):
    rules = (oracles.MaxFrames(200), oracles.MaxCuts(7))
    case = Case([pool["tiny tar"]], {"x": Shape()}, rules, packed=Packed(gap=gap), options={"ordering": "stored"})

    def fits(rows):
        return len(rows) <= 7 and sum(row.lens[0] + gap for row in rows) - gap <= 200

    assert in_turn(case.epoch(0)) == oracles.greedy(case.rows, fits)


@pytest.mark.parametrize(("packed", "fill"), [(Packed(), 0.9), (Packed(120), 0.9), (Packed(120, split=True), 0.97)])
def test_packing_leaves_little_room_unused(pool, packed, fill):
    case = Case([pool["tiny tar"], pool["tiny parquet"]], {"x": Shape()}, (oracles.MaxFrames(240),), packed=packed)
    assert sum(row.lens[0] for row in case.rows) / (240 * len(case.dataset())) > fill
