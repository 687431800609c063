"""The code for large corpora gives the plans that the code for small ones does."""

from collections import Counter
from random import Random

import numpy as np
import pytest

import streambatch as sb
from tests.promises import draws, oracles
from tests.promises.cases import Case, Shape, fresh_rows
from tests.promises.oracles import Chunks


def outcome(case):
    dataset = case.dataset(case.world_size - 1)
    plan = dataset.plan(3, num_workers=2)
    return case.planned(plan), plan.dropped, dataset.counts()


@pytest.mark.parametrize("draw", [draws.fixed_case, draws.varying_case])
@pytest.mark.parametrize("seed", draws.seeds(7))
def test_the_size_of_a_slice_changes_no_plan(pool, lower, draw, seed):
    rng = Random(f"slices {seed}")
    case = draws.with_ranks(rng, draw(rng, pool))
    usual = outcome(case)
    lower("SLICE", "MOST_CELLS", "KEPT_ROWS")
    assert outcome(case) == usual


def test_datasets_that_share_counts_through_the_cache_get_their_own(pool, lower):
    def variant(rule=150, shape=None, **differences):
        options = {"buffer_bytes": 8000, **differences.pop("options", {})}
        rules = (oracles.MaxFrames(rule) if isinstance(rule, int) else rule,)
        return Case([pool["tiny tar"]], {"x": shape or Shape()}, rules, options=options, **differences)

    changes = [{"seed": 1}, {"buffer_bytes": 5000}, {"drop": 0.2}, {"ordering": "random"}, {"row_multiple": 2}]
    cases = [
        variant(),
        variant(200),
        variant(oracles.Attention(9000)),
        variant(oracles.Attention(20_000)),
        variant(shape=Shape(pad_multiple=16)),
        variant(cutting=Chunks(20, 20)),
        variant(filtered=True),
        variant(world_size=3),
        variant(40, options={"oversize": "skip"}),
        variant(40, options={"oversize": "alone"}),
        variant(options={"group_by": "speaker"}),
        *(variant(options=change) for change in changes),
    ]
    usual = list(map(outcome, cases))
    lower("REMEMBER_ROWS")
    assert list(map(outcome, cases)) == usual
    assert list(map(outcome, cases)) == usual  # Now from the cache.


def test_140_000_chunks_come_once_each(tmp_path):
    lengths = [90_001, 0, 100_000, 3, 89_999]
    sb.write(({"key": f"u{n}", "x": np.zeros(length, np.int8)} for n, length in enumerate(lengths)), tmp_path)
    met = Counter()
    for rank in range(2):
        dataset = sb.BatchDataset(tmp_path, max_frames=4000, chunking="3:2", rank=rank, world_size=2)
        plan = dataset.plan(1, num_workers=3)
        assert len(plan) == len(dataset)
        for keys, batch in zip(plan.keys, plan, strict=True):
            assert len(keys) * batch.lens["x"].max() <= 4000
            met.update(zip(keys, batch.starts.tolist(), batch.lens["x"].tolist(), strict=True))
    assert met == {
        (f"u{n}", start, min(3, length - start)): 1 for n, length in enumerate(lengths) for start in range(0, length, 2)
    }


def test_more_shards_than_stay_open_give_the_right_keys(pool, lower):
    lower("KEPT_ROWS", "MOST_BLOCKS")
    case = Case([pool["gappy tar"]], {"x": Shape()}, (oracles.MaxCuts(9),), options={"buffer_bytes": 4000})
    assert Counter(fresh_rows([map(case.step_of, case.dataset())])) == Counter(case.rows)
