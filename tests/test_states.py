"""A state is bound to what decides the batches: not to its spelling, and not to the code's classes."""

import dataclasses
import json

import numpy as np
import pytest

import streambatch as sb
from streambatch.loading.fingerprint import fingerprint
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import Axis
from tests.corpora import same_batches, some_lengths, write_features


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_features(tmp_path_factory.mktemp("shards"), some_lengths(60))


def loader_of(shards, weights=None, **options):
    sources = [sb.Source(shards, weight) for weight in weights] if weights else shards
    return sb.Loader(sb.BatchDataset(sources, max_frames=200, **options))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"chunking": 4}, {"chunking": "4:4"}),
        ({"chunking": (8, 4)}, {"chunking": sb.Chunking({"y": 8.0, "x": np.int64(8)}, {"x": 4, "y": 4}, variance=0)}),
        ({"chunking": sb.Chunking(8, context=3)}, {"chunking": sb.Chunking(8, context=[1, 1])}),  # A width, and sides.
        ({"chunking": sb.RandomCrop(8)}, {"chunking": sb.RandomCrop({"x": 8, "y": 8}, count=1.0)}),
        ({"packing": True}, {"packing": sb.Packing(gap=0.0)}),
        ({"packing": sb.Packing(90, aligned=1)}, {"packing": sb.Packing({"x": 9e1}, aligned=True)}),
        ({"packing": sb.Packing(90, fields=["y", "x"])}, {"packing": sb.Packing({"y": 90})}),
        ({"seed": 3, "drop": 0}, {"seed": np.int32(3), "drop": 0.0, "weight_by": "examples"}),
        ({"weights": [3, 1]}, {"weights": [3.0, np.float64(1)]}),
    ],
)
def test_two_spellings_of_one_setting_take_each_others_states(shards, one, other):
    first = loader_of(shards, **one)
    second = loader_of(shards, **other)
    batches = iter(first)
    next(batches)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    same_batches(list(second), list(batches))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"seed": 1}, "seed"),
        ({"shuffle": False}, "shuffle"),
        ({"ordering": "random"}, "ordering"),
        ({"chunking": "8:4"}, "chunking"),
        ({"chunking": sb.RandomCrop(8)}, "chunking"),
        ({"chunking": sb.Chunking(8, tail="drop")}, "chunking"),
        ({"packing": True}, "packing"),
        ({"drop": 0.1, "min_cuts": 2}, "drop, min_cuts"),
        ({"where": lambda table: table["n"] > 0}, "examples"),
        ({"fields": {"x": sb.Array(pad_multiple=2), "y": sb.Array()}}, "fields"),
        ({"epoch_steps": 3}, "the use of epoch_steps"),
    ],
)
def test_a_refusal_names_what_differs(shards, options, named):
    state = loader_of(shards, chunking=8).state_dict()
    with pytest.raises(sb.OptionError, match=rf"It differs in: {named}\."):
        loader_of(shards, **{"chunking": 8, **options}).load_state_dict(state)


def test_a_new_option_changes_a_fingerprint_only_when_it_is_set():
    later = dataclasses.make_dataclass("Recipe", [("novelty", int, 0)], bases=(Recipe,), frozen=True)
    axes = (Axis("x"),)
    today = fingerprint(Recipe(axes), is_mix=False)
    assert fingerprint(later(axes), is_mix=False) == today
    assert fingerprint(later(axes, novelty=1), is_mix=False).keys() - today.keys() == {"novelty"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": 3}, "upgrade"),
        ({"version": None}, "not a streambatch loader state"),
        ({"version": 1, "data": "0" * 16}, "belongs to"),
        ({"data": None}, "belongs to"),
        ({"epoch": None}, "epoch must be a whole number"),
        ({"step": "1"}, "step must be a whole number"),
    ],
)
def test_a_newer_or_damaged_state_is_refused(shards, stream, damage, message):
    loader = loader_of(shards, stream=stream)
    with pytest.raises(sb.OptionError, match=message):
        loader.load_state_dict({**loader.state_dict(), **damage})


@pytest.mark.parametrize(
    ("history", "message"),
    [([[0, 10**12, 1, 1]], "damaged"), ([[0, 1, 2**31, 1]], "damaged"), ([[0, 1, 1, 1]] * 3000, "over 2,000 changes")],
)
def test_a_history_that_would_take_hours_to_replay_is_refused(shards, history, message):
    loader = loader_of(shards)
    next(iter(loader))
    with pytest.raises(sb.OptionError, match=message):
        loader.load_state_dict({**loader.state_dict(), "history": history})


def test_settings_with_no_limit_are_refused(shards):
    loader = loader_of(shards)
    next(iter(loader))
    state = loader.state_dict()
    state["settings"][0][0] = []
    with pytest.raises(sb.OptionError, match="damaged"):
        loader.load_state_dict(state)
