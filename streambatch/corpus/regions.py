"""Reads the regions that `RandomCrop(within=)` names into the planner's tables."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streambatch.corpus.corpus import Corpus
from streambatch.corpus.joined import Joined
from streambatch.errors import ExampleError, OptionError, choices
from streambatch.fields.supervisions import Supervisions
from streambatch.plan.chunking import RandomCrop
from streambatch.plan.recipe import Recipe
from streambatch.plan.regions import Regions
from streambatch.plan.table import Table


def _times(stored: object) -> list[tuple[float, float]]:
    if not isinstance(stored, list | dict):
        raise ExampleError(f"it holds {stored!r:.60}. Give a list of dicts with a start, and a duration or an end.")
    times = [(region["start"], region["start"] + region["duration"]) for region in Supervisions().decode(stored)]
    if not np.isfinite(times).all():
        raise ExampleError(f"it has the times {times!r:.60}. Give finite ones.")
    return times


def _regions(source: Joined, name: str, table: Table) -> Regions:
    column = source.metadata(name)
    if column is None:
        names = choices(name, source.metadata_names())
        raise OptionError(f"within={name!r} is no field or column of {source.name}. {names}")
    counts = np.zeros(len(column), np.int64)
    times = []
    for example, stored in enumerate(column):
        if stored is None or (table.keep is not None and not table.keep[example]):
            continue
        try:
            own = _times(stored)
        except ExampleError as error:
            raise OptionError(f"{source.main.describe(example)} has no regions in within={name!r}: {error}") from None
        counts[example] = len(own)
        times += own
    return Regions(counts, np.array(times, np.float64).reshape(-1, 2).T)


def with_regions(tables: Sequence[Table], corpus: Corpus, recipe: Recipe) -> Sequence[Table]:
    """`tables` has one for each source."""
    crop = recipe.chunking
    if not isinstance(crop, RandomCrop) or crop.within is None:
        return tables
    pairs = zip(tables, corpus.sources, strict=True)
    return [replace(table, regions=_regions(source, crop.within, table)) for table, source in pairs]
