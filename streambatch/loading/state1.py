"""Reads what is special about states of version 1: their fingerprint, and the form that workers saved.

The fingerprint is a hash of that release's `repr` of the options. The text is spelt out here, so that it stays the
same when the classes change.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from streambatch.corpus.corpus import SourceMarks
from streambatch.errors import whole
from streambatch.loading.fingerprint import grown_lengths
from streambatch.loading.supply import Worker, other_settings
from streambatch.plan.integers import seed_of
from streambatch.plan.position import Position, damaged_state
from streambatch.plan.recipe import Recipe
from streambatch.plan.schedule import Schedule
from streambatch.storage.settings import digest

_OPTIONS = {
    "Recipe": "ordering sort_in_batch shuffle seed speeds drop",
    "Recipe, after packing": "row_multiple min_cuts weight_by",
    "Budget": "oversize world_size tail step_multiple buffer_bytes",
    "Axis": "name rate hop bias timed audio elements pad_to pad_multiple",
    "Chunking": "size step min_size tail variance context",
    "RandomCrop": "size count",
    "Packing": "row_frames gap split aligned",
}


def _listed(kind: str, options: object) -> str:
    return ", ".join(f"{name}={getattr(options, name)!r}" for name in _OPTIONS[kind].split())


def _spelt(options: object) -> str:
    kind = type(options).__name__
    return f"{kind}({_listed(kind, options)})" if kind in _OPTIONS else repr(options)


def _examples(sources: Sequence[SourceMarks]) -> str:
    marks: list[object] = []
    for source in sources:
        columns = [source.blocks, source.block_bytes, source.keep or True, source.groups or True]
        columns += source.joined_lengths.values()
        marks += [source.keys, source.weight, list(source.lengths.values()), columns]
    return digest(marks)


def data_mark(sources: Sequence[SourceMarks], recipe: Recipe) -> str:
    before = _listed("Recipe", recipe)
    after = _listed("Recipe, after packing", recipe)
    spelt = f"Recipe(axes=(), grid=None, {before}, packing=None, {after})"
    axes = ", ".join(f"(Axis({_listed('Axis', axis)}, growth=()), {grown_lengths(axis)})" for axis in recipe.axes)
    options = f"({spelt}, [{axes}], {_spelt(recipe.chunking)}, {_spelt(recipe.packing)})"
    return f"{seed_of(_examples(sources), options):016x}"


def worker_position(state: Mapping[str, Any], schedule: Schedule, worker: Worker) -> Position:
    """From the state that torchdata kept for a worker: where its pass began, and the batches served since."""
    budget = {name: getattr(schedule.budget, name) for name in _OPTIONS["Budget"].split()}
    limits = schedule.sampler.batcher.saved_limits
    settings = [schedule.version1_fingerprint, limits, {"limits": [], **budget}, schedule.epoch_steps]
    if state.get("settings") != json.dumps(settings):
        raise other_settings()
    epoch, saved = _place(state)
    start = None if saved is None else schedule.load(saved)
    if start is None or start.epoch != epoch:
        start = schedule.start(epoch, start, worker.count)
    steps = min(_steps(state, worker), schedule.left(start, 0, worker.count))
    return schedule.advance(start, worker.count, steps)


def stream_worker_position(state: Mapping[str, Any], world_size: int, worker: Worker) -> Position:
    if state.get("settings") != f"stream:{world_size}":
        raise other_settings()
    epoch, _ = _place(state)
    return Position(epoch, step=_steps(state, worker), number=epoch)


def _place(state: Mapping[str, Any]) -> tuple[int, Any]:
    """The epoch, and the state of a Loader in or before it, if there was one."""
    try:
        epoch, saved = json.loads(state["place"])
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise damaged_state(error) from error
    return whole("epoch", epoch, 0), saved


def _steps(state: Mapping[str, Any], worker: Worker) -> int:
    return whole("served", state.get("served"), 0) * worker.lanes
