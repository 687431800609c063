"""A mix keeps to its weights on every rank, and each corpus runs through its own passes."""

from collections import Counter
from random import Random

import pytest

from tests.promises import draws, oracles
from tests.promises.cases import Case, Shape, fresh_rows
from tests.promises.checks import check_step, check_step_counts
from tests.promises.oracles import Chunks


def amounts(case, rows):
    """What these rows hold of each corpus, in the unit that the weights share out."""
    by_rows = case.options.get("weight_by") == "examples"
    found = []
    for corpus in case.corpora:
        keys = {example.key for example in corpus.examples}
        found.append(sum(1 if by_rows else row.lens[0] for row in rows if row.key in keys))
    return found


def assert_shares(case, rows, tolerance):
    found = amounts(case, rows)
    wanted = [weight / sum(case.weights) for weight in case.weights]
    assert [amount / sum(found) for amount in found] == pytest.approx(wanted, abs=tolerance)


@pytest.mark.parametrize("seed", draws.seeds(2))
def test_a_mix_on_several_ranks_keeps_its_weights_and_repeats_nothing_inside_a_pass(pool, thresholds, seed):
    rng = Random(f"{thresholds} {seed}")
    case = draws.draw_data(rng, pool, sources=2)
    if draws.sometimes(rng):
        case = draws.with_chunks(rng, case)
    case = draws.with_limits(rng, draws.with_weights(rng, draws.with_options(case, shuffle=True)))
    case = draws.with_ranks(rng, case, tails=["split", "uneven"], sizes=[2, 3])
    epochs = [case.epoch(epoch, workers=seed % 3) for epoch in range(3)]
    rows = []
    for ranks in epochs:
        check_step_counts(case, ranks)
        assert list(map(len, ranks)) == list(map(len, epochs[0]))
        for steps in ranks:
            for step in steps:
                check_step(case, step)
        rows += fresh_rows(ranks)
        times = Counter(rows)
        assert set(times) <= set(case.rows)
        for corpus in case.corpora:
            keys = {example.key for example in corpus.examples}
            own = [times[row] for row in case.rows if row.key in keys]
            assert max(own) - min(own) <= 1
    assert_shares(case, rows, 0.03)
    assert sum(amounts(case, rows)) == pytest.approx(
        3 * sum(amounts(case, case.rows)), rel=0.25 if thresholds == "low" else 0.1
    )


@pytest.mark.parametrize("weight_by", ["hours", "examples"])
@pytest.mark.parametrize(("world_size", "workers"), [(1, 0), (1, 3), (3, 2)])
def test_any_stretch_of_any_rank_is_near_the_weights(pool, weight_by, world_size, workers):
    case = Case(
        [pool["tiny tar"], pool["tiny parquet"], pool["gappy tar"]],
        {"x": Shape()},
        (oracles.MaxFrames(24),),
        Chunks(4, 4),
        weights=(1, 5, 2),
        world_size=world_size,
        options={"weight_by": weight_by, "buffer_bytes": 20_000},
    )
    for steps in case.epoch(5, workers):
        assert len(steps) > 100
        for first in range(0, len(steps) - 50, 25):
            assert_shares(case, fresh_rows([steps[first : first + 50]]), 0.08)
