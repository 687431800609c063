"""A corpus as the planner's tables."""

from collections.abc import Sequence

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.corpus import Corpus
from streambatch.corpus.pairing import choice_mark, longest_partners
from streambatch.plan.integers import seed_of
from streambatch.plan.partners import Pairing
from streambatch.plan.rows import Axis
from streambatch.plan.table import Effects, Origin, Table


def _pairings(corpus: Corpus, axes: Sequence[Axis]) -> list[Pairing]:
    pairings = []
    for number, choice in enumerate(corpus.partners.values()):
        names = {at: axis.name for at, axis in enumerate(axes) if axis.partner == number}
        pairings.append(Pairing(choice, {at: corpus.home(name).lengths(name) for at, name in names.items()}))
    return pairings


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


def tables_of(corpus: Corpus, axes: Sequence[Axis], effects: Sequence[Effects | None]) -> list[Table]:
    """One for each source. `effects` are those of the sources that have transforms of their own."""
    rates_differ = bool(axes) and axes[0].rate is None and len(corpus.outputs(axes[0].name)) > 1
    pairings = _pairings(corpus, axes)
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
    return tables
