"""A corpus as the planner's tables."""

from collections.abc import Sequence

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.corpus import Corpus
from streambatch.corpus.pairing import choice_mark, longest_partners
from streambatch.corpus.partner import Partner
from streambatch.corpus.regions import with_regions
from streambatch.plan.integers import seed_of
from streambatch.plan.partners import Pairing
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import Axis
from streambatch.plan.table import Effects, Origin, Table


def _pairing(corpus: Corpus, recipe: Recipe, number: int, partner: Partner) -> Pairing:
    axes = recipe.axes
    names = {at: axis.name for at, axis in enumerate(axes) if axis.partner == number}
    lengths = {at: corpus.home(name).lengths(name) for at, name in names.items()}
    crop = recipe.crops.get(number)
    if crop is None or crop.short != "drop":
        return Pairing(corpus.partners[partner], lengths)
    frames = np.zeros((len(axes), len(lengths[crop.chunked[0]])), np.int64)
    for at in crop.chunked:
        frames[at] = axes[at].frames(lengths[at].astype(np.int64))
    is_long_enough = crop.usable(crop.anywhere(frames), corpus.fastest) > 0
    return Pairing(corpus.choice(partner, corpus.home(names[crop.chunked[0]]), is_long_enough), lengths)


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
    pairings = [_pairing(corpus, recipe, number, partner) for number, partner in enumerate(corpus.partners)]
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
        )
        tables.append(table)
    return with_regions(tables, corpus, recipe)
