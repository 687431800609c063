"""What loader states of version 1 hold in place of a fingerprint: hashes of that release's `repr` of the options.

That text is spelt out here, so that it stays the same when the classes change.
"""

import json
from collections.abc import Sequence

from streambatch.corpus.corpus import SourceMarks
from streambatch.loading.fingerprint import grown_lengths
from streambatch.plan.chunking import Chunking, RandomCrop
from streambatch.plan.integers import seed_of
from streambatch.plan.recipe import Budget, Recipe
from streambatch.storage.settings import digest

_OPTIONS = {
    "Recipe": "ordering sort_in_batch shuffle seed speeds drop",
    "Recipe, after packing": "row_multiple min_cuts weight_by",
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


def data_mark(sources: Sequence[SourceMarks], recipe: Recipe, chunking: Chunking | RandomCrop | None) -> str:
    before = _listed("Recipe", recipe)
    after = _listed("Recipe, after packing", recipe)
    spelt = f"Recipe(axes=(), grid=None, {before}, packing=None, {after})"
    axes = ", ".join(f"(Axis({_listed('Axis', axis)}, growth=()), {grown_lengths(axis)})" for axis in recipe.axes)
    options = f"({spelt}, [{axes}], {_spelt(chunking)}, {_spelt(recipe.packing)})"
    return f"{seed_of(_examples(sources), options):016x}"


def settings_mark(data: str, limits: Sequence[object], budget: Budget, epoch_steps: int | None) -> str:
    """The one in the states that torchdata keeps for each worker."""
    names = ("oversize", "world_size", "tail", "step_multiple", "buffer_bytes")
    return json.dumps([data, limits, {"limits": [], **{name: getattr(budget, name) for name in names}}, epoch_steps])
