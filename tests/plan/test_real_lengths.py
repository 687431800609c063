"""Padding, balance and packing on the length lists of real corpora."""

import numpy as np
import pytest

from streambatch.plan.integers import edges_of
from streambatch.plan.limits import Duration, Frames
from streambatch.plan.packing import Packing
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Axis, Table
from streambatch.plan.schedule import Schedule
from tests.plan.strategies import serve, table

PADDING = {"librispeech_train_clean_100": 0.026, "commonvoice_en_delta": 0.029, "ami_train_turns": 0.046}
AXES = (Axis("audio", 16_000),)


def flac_corpus(samples, name, hours):
    seconds = np.loadtxt(samples / "lengths" / f"{name}.txt.gz", ndmin=2)[:, 0]
    lengths = (np.resize(seconds, int(len(seconds) * hours * 3600 / seconds.sum())) * 16_000).astype(np.int64)
    held = edges_of(lengths * 11 // 10)
    blocks = np.unique([*np.searchsorted(held, np.arange(0, held[-1], 2 << 20)), len(lengths)])
    return [Table([lengths], blocks, np.diff(held[blocks]), np.ones(len(blocks) - 1, bool))], int(lengths.sum())


@pytest.mark.parametrize("name", PADDING)
def test_960_hours_pad_little_and_cost_all_ranks_alike(samples, name):
    tables, real = flac_corpus(samples, name, 960)
    schedule = Schedule(tables, Recipe(AXES), Budget((Duration(200),), world_size=8))
    shapes = np.array(
        [
            [(len(job), job.rows.length.max()) for job in serve(schedule, schedule.start(1, None, 8), rank, 8)]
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
    schedule = Schedule(
        tables, Recipe(AXES, packing=Packing(row_seconds and row_seconds * 16_000)), Budget((Duration(300),))
    )
    assert real / (schedule.pass_steps * 300 * 16_000) >= 0.98


def test_translation_pairs_pad_little_on_both_sides():
    rng = np.random.default_rng(0)
    source = rng.lognormal(3.1, 0.6, 200_000).clip(2, 250).astype(int)
    target = (source * rng.normal(1.05, 0.15, len(source))).clip(2, 250).astype(int)
    schedule = Schedule([table(source, target, block=5000)], Recipe((Axis("x"), Axis("y"))), Budget((Frames(8192),)))
    padded = sum(len(job) * job.rows.length.max(axis=1) for job in serve(schedule, schedule.start(0, None, 0), 0, 0))
    assert (1 - np.array([source.sum(), target.sum()]) / padded < 0.06).all()
