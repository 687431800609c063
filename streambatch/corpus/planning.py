"""A corpus as the planner's tables."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Ints, Mask
from streambatch.corpus.corpus import Corpus
from streambatch.corpus.pairing import choice_mark, longest_partners
from streambatch.corpus.regions import regions_of
from streambatch.errors import OptionError
from streambatch.plan.batches import MOST_WINDOW_BYTES
from streambatch.plan.crops import CropGrid, Within
from streambatch.plan.integers import seed_of
from streambatch.plan.partners import Pairing
from streambatch.plan.recipe import Recipe
from streambatch.plan.regions import Regions
from streambatch.plan.rows import Axis
from streambatch.plan.table import Effects, Origin, Table


class _Croppable(NamedTuple):
    """The examples of a corpus that give a crop."""

    mask: Mask
    within: Within | None


def _croppable(
    corpus: Corpus, axes: Sequence[Axis], crop: CropGrid, regions: Regions | None, fastest: Ints
) -> _Croppable:
    frames = np.zeros((len(axes), len(corpus)), np.int64)
    for at in crop.chunked:
        frames[at] = axes[at].frames(corpus.lengths(axes[at].name).astype(np.int64))
    if regions is None:
        return _Croppable(crop.usable(crop.anywhere(frames), fastest) > 0, None)
    within = Within(crop, regions, frames, fastest)
    return _Croppable(within.usable > 0, within)


def _pairing(corpus: Corpus, recipe: Recipe, number: int, regions: Sequence[Regions] | None) -> Pairing:
    """A partner is drawn only from the examples that give a crop. Regions hold only in the row's own corpus."""
    axes = recipe.axes
    partner = list(corpus.partners)[number]
    names = {at: axis.name for at, axis in enumerate(axes) if axis.partner == number}
    lengths = {at: corpus.home(name).lengths(name) for at, name in names.items()}
    is_scattered = partner.is_foreign or partner.same != ["key"]
    if names and is_scattered and corpus.home(next(iter(names.values()))).unranged_bytes > MOST_WINDOW_BYTES:
        raise OptionError(
            f"{partner} is read from all over its corpus, which can only be read in whole row groups or archives, "
            "and would have to be held in memory. Run `streambatch convert` on it."
        )
    crop = recipe.crops.get(number)
    if crop is None or (crop.short != "drop" and regions is None):
        return Pairing(corpus.partners[partner], lengths)
    joined = Regions.join(regions) if regions else None
    own_crop = recipe.crops.get(None)
    has_rows = own_crop is None or _croppable(corpus, axes, own_crop, joined, corpus.fastest).mask
    home = corpus.home(names[crop.chunked[0]])
    if home is corpus:
        usable, within = _croppable(corpus, axes, crop, joined, corpus.fastest)
    else:
        usable, within = _croppable(home, axes, crop, None, np.full(len(home), corpus.fastest.max()))
    return Pairing(corpus.choice(partner, home, usable, has_rows), lengths, within)


def _lengths(corpus: Corpus, source: int, axes: Sequence[Axis], pairings: Sequence[Pairing]) -> list[Ints]:
    examples = slice(*corpus.firsts[source : source + 2])
    lengths = []
    for at, axis in enumerate(axes):
        if axis.partner is not None:
            pairing = pairings[axis.partner]
            lengths.append(longest_partners(pairing.choice, pairing.lengths[at], examples))
        elif axis.follows:  # The planner works it out for each row. Until then, every example counts alike.
            lengths.append(np.ones(len(corpus.sources[source]), np.int8))
        else:
            lengths.append(corpus.source_lengths(source, axis.name))
    return lengths


def partners_mark(table: Table) -> int:
    """0 if its rows have none."""
    (origin,) = table.origins
    examples = slice(origin.first, origin.first + origin.size)
    marks = [choice_mark(pairing.choice, list(pairing.lengths.values()), examples) for pairing in table.pairings]
    return seed_of(marks) if marks else 0


def tables_of(corpus: Corpus, recipe: Recipe, effects: Sequence[Effects | None]) -> Sequence[Table]:
    """One for each source. `effects` are those of the sources that have transforms of their own."""
    axes = recipe.axes
    rates_differ = bool(axes) and axes[0].rate is None and len(corpus.outputs(axes[0].name)) > 1
    regions = regions_of(corpus, recipe)
    pairings = [_pairing(corpus, recipe, number, regions) for number in range(len(corpus.partners))]
    tables = []
    for at, (source, columns) in enumerate(zip(corpus.sources, corpus.index_tables(), strict=True)):
        summary = source.main.summary
        table = Table(
            lengths=_lengths(corpus, at, axes, pairings),
            blocks=summary.blocks.starts,
            block_bytes=source.block_bytes(),
            seekable=summary.blocks.seekable,
            ranged=source.ranged(),
            shards=summary.firsts,
            origins=(Origin(int(corpus.firsts[at]), len(source), effects[at]),),
            keep=corpus.kept[at].mask,
            groups=corpus.groups.of_source(at) if corpus.groups else None,
            rates=columns[f"{axes[0].name}_rate"] if rates_differ else None,
            repeats=corpus.repeats[at],
            pairings=pairings,
            regions=regions[at] if regions else None,
        )
        tables.append(table)
    return tables
