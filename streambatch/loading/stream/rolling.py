"""Reads a stream's records into a buffer, and makes each fill of it a small corpus with planned batches."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from streambatch.augment.transform import Transform
from streambatch.corpus.corpus import Corpus, too_many
from streambatch.corpus.source import Source
from streambatch.errors import OptionError
from streambatch.fields.entries import Entry
from streambatch.formats.memory import value_bytes
from streambatch.formats.records import Record
from streambatch.loading.config import Config
from streambatch.loading.stream.window import WindowCorpus
from streambatch.loading.supply import Report
from streambatch.plan.recipe import Recipe
from streambatch.plan.rolling import Roller
from streambatch.read.share import Assignment


class RollingBuffer:
    """One reader's pass over a stream."""

    def __init__(self, config: Config, seed: int, report: Report) -> None:
        self._max_error_rate = config.selection.max_error_rate  # It holds for the stream, not for each window.
        self._config = replace(config, selection=replace(config.selection, max_error_rate=1))
        self._seed = seed
        self._report = report
        self._roller = Roller(config.budget, seed)
        self._held: list[Record] = []
        self._sizes: list[int] = []
        self._settled: tuple[Recipe, list[Transform]] | None = None
        self._entries: dict[str, Entry] = {}
        self._examples = 0
        self._unreadable = 0

    def assignments(self, records: Iterator[Record]) -> Iterator[Assignment]:
        ended = False
        while not ended:
            ended = self._fill(records)
            if not self._held:
                return
            corpus, recipe, transforms = self._open()
            self._count_unreadable(corpus)
            (table,) = corpus.tables(recipe.axes)
            rolled = self._roller.roll(recipe, table, np.array(self._sizes), corpus.describe, last=ended)
            self._report(corpus.dropped + rolled.dropped)
            self._held = [self._held[at] for at in rolled.carried]
            self._sizes = [self._sizes[at] for at in rolled.carried]
            if rolled.jobs:
                yield Assignment(corpus, recipe, transforms, rolled.jobs, self._seed, lambda _: iter(()))
            del corpus, rolled  # Or two windows would be held while the next one fills.

    def _fill(self, records: Iterator[Record]) -> bool:
        """Reads the next window, and says whether the stream has ended."""
        room = self._roller.most_bytes - sum(self._sizes)
        most = self._roller.most_examples
        for record in records:
            size = sum(map(value_bytes, record[1].values()))
            self._held.append(record)
            self._sizes.append(size)
            self._examples += 1
            room -= size
            if room <= 0 or len(self._held) >= most:
                return False
        return True

    def _count_unreadable(self, corpus: Corpus) -> None:
        if corpus.dropped["unreadable"]:
            self._unreadable += corpus.dropped["unreadable"]
            too_many(self._unreadable, self._examples, self._max_error_rate, corpus.first_unreadable)

    def _corpus(self) -> Corpus:
        window = WindowCorpus(self._held, self._config.storage, settled=self._settled is not None)
        corpus = self._config.open([Source(window)])
        if changed := window.recast(corpus.fields):
            self._config = replace(self._config, fields={**corpus.fields, **changed})
            return self._corpus()
        return corpus

    def _open(self) -> tuple[Corpus, Recipe, list[Transform]]:
        corpus = self._corpus()
        if self._settled is None or not self._roller.rows_seen:
            self._settled = self._config.applied_to(corpus)
            self._config = replace(self._config, fields=corpus.fields)
        elif corpus.axes(apart=True) and self._config.selection.group_by is None:
            _refuse_other_rates(corpus, self._settled[0])
        self._keep_entries(corpus)
        return corpus, *self._settled

    def _keep_entries(self, corpus: Corpus) -> None:
        """Each entry stays of the type that the first examples gave it."""
        for name, own in corpus.entries.items():
            if own.forms:
                first = self._entries.setdefault(name, own)
                for form, example in corpus.entry_forms(name).items():
                    first.refuse_other(name, form, corpus.describe(example))
                corpus.entries[name] = replace(first, forms=first.forms | own.forms)


def _refuse_other_rates(corpus: Corpus, recipe: Recipe) -> None:
    for axis in recipe.axes:
        field = corpus.sequences[axis.name]
        for form, example in corpus.outputs(axis.name).items():
            if field.axis(axis.name, form).rate != axis.rate:
                raise OptionError(
                    f"{corpus.describe(example)} has {axis.name!r} at another rate ({form.rate:g}) than the start of "
                    f"the stream. Give the field a rate, as in sb.{type(field).__name__}(..., rate=16000)."
                )
