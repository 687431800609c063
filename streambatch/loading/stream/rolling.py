"""Reads a stream's records into a buffer, and makes each fill of it a small corpus with planned batches."""

from collections.abc import Iterator

import numpy as np

from streambatch.corpus.corpus import Corpus
from streambatch.corpus.planning import tables_of
from streambatch.corpus.selection import refuse_many_failures
from streambatch.formats.shard import Record, by_origin
from streambatch.loading.config import Config
from streambatch.loading.stream.feed import Lap
from streambatch.loading.stream.settling import Settled, opened, settled_by_sample
from streambatch.loading.supply import Report
from streambatch.plan.jobs import Job
from streambatch.plan.rolling import Roller
from streambatch.read.setup import Setup


def _detached(records: list[Record]) -> list[Record]:
    return [record for run in by_origin(records) for record in run[0].origin.detached(run)]


class RollingBuffer:
    """One reader's lap of a stream."""

    def __init__(self, lap: Lap, config: Config, settled: Settled | None, seed: int, report: Report) -> None:
        if settled is None and lap.shards:
            settled = settled_by_sample(lap.shards, lap.key, config)
        self._lap = lap
        self._config = config
        self._settled = settled
        self._seed = seed
        self._report = report
        self._roller = Roller(config.budget, seed)
        self._held: list[Record] = []
        self._examples = 0
        self._unreadable = 0

    def windows(self) -> Iterator[tuple[Setup, list[Job]]]:
        ended = False
        while not ended:
            ended = self._fill()
            if self._held:
                yield from self._planned(last=ended)

    def _fill(self) -> bool:
        """Reads the next window, and says whether the stream has ended."""
        held = self._held
        room = self._roller.most_bytes - sum(record.size for record in held)
        most = self._roller.most_examples
        for record in self._lap.records:
            held.append(record)
            self._examples += 1
            room -= record.size
            if room <= 0 or len(held) >= most:
                return False
        return True

    def _count_dropped(self, corpus: Corpus) -> None:
        (kept,) = corpus.kept
        if kept.complaint:
            self._unreadable += kept.dropped["unreadable"]
            rate = self._config.selection.max_error_rate
            refuse_many_failures(self._unreadable, self._examples, rate, kept.complaint)
        self._report(corpus.dropped)

    def _planned(self, *, last: bool) -> Iterator[tuple[Setup, list[Job]]]:
        """The jobs of what is held, if there are any. Only the examples whose rows wait stay held."""
        corpus, self._settled = opened(self._held, self._lap, self._config, self._settled)
        self._count_dropped(corpus)
        applied = self._settled.applied
        if applied is None:
            self._held = []
            return
        (table,) = tables_of(corpus, applied.recipe, applied.effects)
        sizes = np.array([record.size for record in self._held])
        rolled = self._roller.roll(applied.recipe, table, sizes, corpus.describe, last=last)
        self._report(rolled.dropped)
        self._held = _detached([self._held[at] for at in rolled.carried])
        if rolled.jobs:
            yield self._config.setup(corpus, applied, self._seed), rolled.jobs
