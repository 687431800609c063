"""Reads what is special about states of version 1: their fingerprint, their planner, and the form that workers saved.

The fingerprint is a hash of that release's `repr` of the options. The text is spelt out here, so that it stays the
same when the classes change.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import xxhash

from streambatch.arrays import AnyArray
from streambatch.corpus.corpus import Corpus
from streambatch.errors import whole
from streambatch.fields.tokens import Tokens
from streambatch.loading.fingerprint import grown_lengths
from streambatch.loading.supply import Worker, other_settings
from streambatch.plan.chunking import RandomCrop
from streambatch.plan.epochs import Epochs
from streambatch.plan.integers import seed_of
from streambatch.plan.mix.weights import WeightTree
from streambatch.plan.position import LapPosition, Position, damaged_state, refuse_differences
from streambatch.plan.recipe import Recipe
from streambatch.plan.table import Table
from streambatch.plan.version1.recipe import Recipe1
from streambatch.plan.version1.schedule import Schedule1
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


def _hash(column: AnyArray | None) -> str | bool:
    return True if column is None else xxhash.xxh3_64_hexdigest(np.ascontiguousarray(column).data)


def _examples(corpus: Corpus, tables: Sequence[Table], weights: Sequence[object]) -> str:
    marks: list[object] = []
    for source, table, weight in zip(corpus.sources, tables, weights, strict=True):
        summary = source.main.summary
        joined = [name for name in corpus.sequences if source.catalog_of(name) is not source.main]
        lengths = [summary.lengths[name].checksum for name in corpus.sequences if name not in joined]
        columns = [table.blocks, table.block_bytes, table.keep, table.groups, *map(source.lengths, joined)]
        marks += [summary.keys_hash, weight, lengths, list(map(_hash, columns))]
    return digest(marks)


def _data_mark(examples: str, recipe: Recipe) -> str:
    before = _listed("Recipe", recipe)
    after = _listed("Recipe, after packing", recipe)
    spelt = f"Recipe(axes=(), grid=None, {before}, packing=None, {after})"
    axes = ", ".join(f"(Axis({_listed('Axis', axis)}, growth=()), {grown_lengths(axis)})" for axis in recipe.axes)
    options = f"({spelt}, [{axes}], {_spelt(recipe.chunking)}, {_spelt(recipe.packing)})"
    return f"{seed_of(examples, options):016x}"


def _tables(corpus: Corpus, tables: Sequence[Table]) -> list[Table]:
    """That release asked `where` at one speed only, and numbered groups as they came."""
    old = []
    for at, (table, kept) in enumerate(zip(tables, corpus.kept, strict=True)):
        keep = kept.mask if kept.at_own_speed is None else kept.at_own_speed
        old.append(replace(table, keep=keep, groups=corpus.groups.found[at] if corpus.groups else None))
    return old


def _refuse_other() -> None:
    refuse_differences(["the examples, weights, seed, ordering, chunking, filters, packing or padding"])


def _recipe(corpus: Corpus, recipe: Recipe) -> Recipe1:
    """That release ignored the rate of tokens, and had one gap for all fields. Its packing counted in the lead."""
    crop = recipe.chunking
    if isinstance(crop, RandomCrop) and (crop.short != "keep" or crop.within is not None):
        _refuse_other()
    packer = recipe.packer
    if packer and (packer.padded or packer.first != packer.packed[0]):
        _refuse_other()
    options = {option.name: getattr(recipe, option.name) for option in fields(recipe)}
    tokens = {name for name, field in corpus.sequences.items() if isinstance(field, Tokens)}
    options["axes"] = tuple(
        replace(axis, rate=None, timed=False) if axis.name in tokens else axis for axis in recipe.axes
    )
    if recipe.packing and isinstance(recipe.packing.gap, Mapping):
        options["packing"] = replace(recipe.packing, gap=recipe.packing.gap.get(recipe.axes[0].name, 0))
    return Recipe1(**options)


def schedule_beside(today: Epochs[Any], corpus: Corpus, tree: WeightTree) -> Schedule1:
    """That release's, for the same data and options. Raises if those use what it did not have."""
    stock = replace(today.stock, recipe=_recipe(corpus, today.stock.recipe))
    is_flat = tree.temperature is None and not tree.is_scheduled and not any(own.members for own in tree.members)
    is_plain = all(table.repeats is None and not table.origins[0].effects for table in stock.tables)
    weights: list[Any] = [member.weight for member in tree.members]
    if not is_flat or not is_plain or 0 in weights or stock.recipe.group_size or stock.recipe.shuffle == "examples":
        _refuse_other()
    tables = _tables(corpus, stock.tables)
    mark = _data_mark(_examples(corpus, tables, weights), stock.recipe)
    sources = [replace(source, table=table, groups=None) for source, table in zip(stock.sources, tables, strict=True)]
    return Schedule1(
        replace(stock, sources=sources), weights if tree.is_mix else [], mark, today.budget, today.epoch_steps
    )


def position_in(state: Mapping[str, Any], schedule: Schedule1) -> LapPosition:
    if not isinstance(state, Mapping) or state.get("data") != schedule.mark:
        _refuse_other()
    return schedule.load(state)


def worker_position(state: Mapping[str, Any], schedule: Schedule1, worker: Worker) -> Position:
    """From the state that torchdata kept for a worker: where its pass began, and the batches served since."""
    budget = {name: getattr(schedule.budget, name) for name in _OPTIONS["Budget"].split()}
    settings = [schedule.mark, schedule.saved_limits, {"limits": [], **budget}, schedule.epoch_steps]
    if state.get("settings") != json.dumps(settings):
        raise other_settings()
    epoch, saved = _place(state)
    start = None if saved is None else position_in(saved, schedule)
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
