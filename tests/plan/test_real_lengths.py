"""Padding, balance and packing on the length lists of real corpora."""

from dataclasses import replace

import numpy as np
import pytest

from streambatch.plan.integers import edges_of
from streambatch.plan.limits import Buckets, Duration, Frames
from streambatch.plan.packing import Packing
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Axis
from tests.plan.strategies import planned, table

PADDING = {"librispeech_train_clean_100": 0.016, "commonvoice_en_delta": 0.017, "ami_train_turns": 0.025}
AXES = (Axis("audio", 16_000),)


def flac_corpus(samples, name, hours):
    seconds = np.loadtxt(samples / "lengths" / f"{name}.txt.gz", ndmin=2)[:, 0]
    lengths = (np.resize(seconds, int(len(seconds) * hours * 3600 / seconds.sum())) * 16_000).astype(np.int64)
    held = edges_of(lengths * 11 // 10)
    blocks = np.unique([*np.searchsorted(held, np.arange(0, held[-1], 2 << 20)), len(lengths)])
    ranged = np.ones(len(blocks) - 1, bool)
    own = replace(
        table(lengths, shard=1000), blocks=blocks, block_bytes=np.diff(held[blocks]), seekable=ranged, ranged=ranged
    )
    return [own], int(lengths.sum())


@pytest.mark.parametrize("name", PADDING)
def test_960_hours_pad_little_and_cost_all_ranks_alike(samples, name):
    tables, real = flac_corpus(samples, name, 960)
    schedule = planned(tables, Recipe(AXES), Budget((Duration(200),), world_size=8))
    shapes = np.array(
        [
            [(len(job), job.rows.length.max()) for job in schedule.jobs(schedule.start(1, None, 8), rank, 8)]
            for rank in range(8)
        ]
    )
    rows, seconds = shapes[..., 0], shapes[..., 1] / 16_000
    assert abs(1 - real / 16_000 / (rows * seconds).sum() - PADDING[name]) < 0.01
    cost = rows * seconds * (1 + seconds / 15)
    assert cost.max(axis=0).sum() / cost.mean(axis=0).sum() <= 1.10


@pytest.mark.parametrize("name", PADDING)
@pytest.mark.parametrize("row_seconds", [None, 150])
def test_packing_fills_98_percent(samples, name, row_seconds):
    tables, real = flac_corpus(samples, name, 100)
    schedule = planned(
        tables, Recipe(AXES, packing=Packing(row_seconds and row_seconds * 16_000)), Budget((Duration(300),))
    )
    assert real / (schedule.pass_steps * 300 * 16_000) >= 0.98


def test_translation_pairs_pad_little_on_both_sides():
    rng = np.random.default_rng(0)
    source = rng.lognormal(3.1, 0.6, 200_000).clip(2, 250).astype(int)
    target = (source * rng.normal(1.05, 0.15, len(source))).clip(2, 250).astype(int)
    schedule = planned([table(source, target, block=5000)], Recipe((Axis("x"), Axis("y"))), Budget((Frames(8192),)))
    padded = sum(len(job) * job.rows.length.max(axis=1) for job in schedule.jobs(schedule.start(0, None, 0), 0, 0))
    assert (1 - np.array([source.sum(), target.sum()]) / padded < 0.06).all()


def whole_sort_steps(lengths, caps, kinds):
    """Of a plan that sorts all rows of each kind at once."""
    steps = 0
    rows = 0
    before = None
    for at in np.lexsort((lengths, kinds)).tolist():
        if kinds[at] != before or rows >= caps[at]:
            steps += 1
            rows = 0
        before = kinds[at]
        rows += 1
    return steps


@pytest.mark.parametrize("name", PADDING)
@pytest.mark.parametrize("rule", ["buckets", "25 groups", "20000 groups", "mix"])
def test_steps_are_within_5_percent_of_a_whole_sort(samples, name, rule):
    (own,), _ = flac_corpus(samples, name, 300)
    rng = np.random.default_rng(0)
    tops = np.unique(np.quantile(own.lengths[0], np.linspace(0, 1, 31)[1:], method="higher"))
    limit = Buckets([(top, 200 * 16_000 // top) for top in tops.tolist()]) if rule == "buckets" else Duration(200)
    if rule.endswith("groups"):
        own = replace(own, groups=rng.integers(int(rule.split()[0]), size=len(own)))
    tables = [own, *flac_corpus(samples, "librispeech_dev_clean", 20)[0]] if rule == "mix" else [own]
    budget = Budget((limit,), buffer_bytes=16 << 20)
    schedule = planned(tables, Recipe(AXES), budget, weights=[3, 1] if rule == "mix" else None)
    jobs = schedule.jobs(schedule.start(1, None, 0), 0, 0)
    lengths = np.concatenate([job.rows.length[0] for job in jobs])
    kinds = np.concatenate([job.rows.group for job in jobs])
    if rule == "buckets":
        kinds = np.searchsorted(tops, lengths)
    caps = 200 * 16_000 // (tops[kinds] if rule == "buckets" else lengths)
    assert len(jobs) < 1.05 * whole_sort_steps(lengths, caps.tolist(), kinds.tolist())
