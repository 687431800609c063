"""Reads the regions that `RandomCrop(within=)` names into the planner's tables."""

import numpy as np

from streambatch.arrays import Mask
from streambatch.corpus.corpus import Corpus
from streambatch.corpus.joined import Joined
from streambatch.errors import ExampleError, OptionError, choices
from streambatch.fields.supervisions import Supervisions
from streambatch.plan.chunking import RandomCrop
from streambatch.plan.recipe import Recipe
from streambatch.plan.regions import Regions


def _times(stored: object) -> list[tuple[float, float]]:
    if not isinstance(stored, list | dict):
        raise ExampleError(f"it holds {stored!r:.60}. Give a list of dicts with a start, and a duration or an end.")
    times = [(region["start"], region["start"] + region["duration"]) for region in Supervisions().decode(stored)]
    if not np.isfinite(times).all():
        raise ExampleError(f"it has the times {times!r:.60}. Give finite ones.")
    return times


def _regions(source: Joined, name: str, keep: Mask | None) -> Regions:
    column = source.metadata(name)
    if column is None:
        names = choices(name, source.metadata_names())
        raise OptionError(f"within={name!r} is no field or column of {source.name}. {names}")
    counts = np.zeros(len(column), np.int64)
    times = []
    for example, stored in enumerate(column):
        if stored is None or (keep is not None and not keep[example]):
            continue
        try:
            own = _times(stored)
        except ExampleError as error:
            raise OptionError(f"{source.main.describe(example)} has no regions in within={name!r}: {error}") from None
        counts[example] = len(own)
        times += own
    return Regions(counts, np.array(times, np.float64).reshape(-1, 2).T)


def regions_of(corpus: Corpus, recipe: Recipe) -> list[Regions] | None:
    """For each source, if crops must stay inside some."""
    crop = recipe.chunking
    if not isinstance(crop, RandomCrop) or crop.within is None:
        return None
    return [_regions(source, crop.within, kept.mask) for source, kept in zip(corpus.sources, corpus.kept, strict=True)]
