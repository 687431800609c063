"""A corpus as the planner's tables."""

from collections.abc import Sequence

from streambatch.corpus.corpus import Corpus
from streambatch.plan.rows import Axis
from streambatch.plan.table import Effects, Origin, Table


def tables_of(corpus: Corpus, axes: Sequence[Axis], effects: Sequence[Effects | None]) -> list[Table]:
    """One for each source. `effects` are those of the sources that have transforms of their own."""
    rates_differ = bool(axes) and axes[0].rate is None and len(corpus.outputs(axes[0].name)) > 1
    tables = []
    for at, (source, columns) in enumerate(zip(corpus.sources, corpus.index_tables(), strict=True)):
        summary = source.main.summary
        table = Table(
            lengths=[source.lengths(name) for name in corpus.sequences],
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
        )
        tables.append(table)
    return tables
