"""Reads a stream's records into a buffer, and makes each fill of it a small corpus with planned batches."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from streambatch.augment.transform import Transform
from streambatch.corpus.corpus import Corpus
from streambatch.corpus.held import HeldShards
from streambatch.corpus.joined import Joined
from streambatch.corpus.selection import refuse_many_failures
from streambatch.corpus.source import Source
from streambatch.corpus.summary import BlockSize
from streambatch.errors import OptionError
from streambatch.fields.audio import Audio
from streambatch.fields.base import Field
from streambatch.fields.binding import column_of
from streambatch.fields.entries import Entry
from streambatch.formats.listing import Listing
from streambatch.formats.shard import Record
from streambatch.loading.config import Config
from streambatch.loading.stream.feed import Lap
from streambatch.loading.stream.peers import AudioCast
from streambatch.loading.supply import Report
from streambatch.plan.batches import Job
from streambatch.plan.recipe import Recipe
from streambatch.plan.rolling import Roller
from streambatch.read.window import Setup

_ONE_BLOCK = BlockSize(2**62)


def _recast(fields: Mapping[str, Field], listing: Listing, casts: Mapping[str, AudioCast]) -> dict[str, Field]:
    """The fields, with the rate and channels that the stream's audio was cast to wherever they give none."""
    recast = dict(fields)
    for name, field in fields.items():
        column = column_of(field, listing)
        if isinstance(field, Audio) and column and column.names[0] in casts:
            recast[name] = casts[column.names[0]].fill(field)
    return recast


def _detached(records: list[Record]) -> list[Record]:
    runs = itertools.groupby(records, lambda record: record.origin)
    return [record for origin, run in runs for record in origin.detached(list(run))]


def _refuse_other_rates(corpus: Corpus, recipe: Recipe) -> None:
    for axis in recipe.axes:
        field = corpus.sequences[axis.name]
        for form, example in corpus.outputs(axis.name).items():
            if field.axis(axis.name, form).rate != axis.rate:
                raise OptionError(
                    f"{corpus.describe(example)} has {axis.name!r} at another rate ({form.rate:g}) than the start of "
                    f"the stream. Give the field a rate, as in sb.{type(field).__name__}(..., rate=16000)."
                )


class RollingBuffer:
    """One reader's lap of a stream. Its first examples settle the fields, the recipe and the entries' types."""

    def __init__(self, lap: Lap, config: Config, seed: int, report: Report) -> None:
        self._lap = lap
        self._config = config
        self._seed = seed
        self._report = report
        self._roller = Roller(config.budget, seed)
        self._held: list[Record] = []
        self._fields = config.fields
        self._settled: tuple[Recipe, list[Transform]] | None = None
        self._entries: dict[str, Entry] = {}
        self._examples = 0
        self._unreadable = 0

    def windows(self) -> Iterator[tuple[Setup, list[Job]]]:
        ended = False
        while not ended:
            ended = self._fill()
            if not self._held:
                return
            corpus = self._corpus()
            setup = self._setup(corpus)
            (table,) = corpus.tables(setup.recipe.axes)
            sizes = np.array([record.size for record in self._held])
            rolled = self._roller.roll(setup.recipe, table, sizes, corpus.describe, last=ended)
            self._report(corpus.dropped + rolled.dropped)
            self._held = _detached([self._held[at] for at in rolled.carried])
            if rolled.jobs:
                yield setup, rolled.jobs
            del corpus, setup, table, rolled  # Or two windows would be held while the next one fills.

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

    def _joined(self) -> Joined:
        lap = self._lap
        infers = self._config.fields is None
        shards = HeldShards(self._held, self._config.storage, lap.shards, infers=infers, settled=bool(self._settled))
        source = Source((), key=lap.key)
        joined = Joined(source, shards, self._fields, _ONE_BLOCK)
        if lap.shards and infers:
            for shard in shards.shards:
                lap.shards.refuse_new_fields(shard, joined.fields)
        if lap.casts and not self._settled:
            fields = Corpus([joined], None).fields  # With the lead first.
            return Joined(source, shards, _recast(fields, shards.listings[0], lap.casts), _ONE_BLOCK)
        return joined

    def _corpus(self) -> Corpus:
        selection = self._config.selection
        # The error rate holds for the stream, not for each window.
        corpus = Corpus([self._joined()], replace(selection, max_error_rate=1), self._entries)
        self._entries = {name: entry for name, entry in corpus.entries.items() if entry.forms}
        (kept,) = corpus.kept
        if kept.complaint:
            self._unreadable += kept.dropped["unreadable"]
            refuse_many_failures(self._unreadable, self._examples, selection.max_error_rate, kept.complaint)
        return corpus

    def _setup(self, corpus: Corpus) -> Setup:
        if self._settled is None or not self._roller.rows_seen:
            self._settled = self._config.applied_to(corpus)
            self._fields = corpus.fields
        elif corpus.axes(apart=True) and self._config.selection.group_by is None:
            _refuse_other_rates(corpus, self._settled[0])
        recipe, transforms = self._settled
        provenance = self._config.reading.provenance
        return Setup(corpus=corpus, recipe=recipe, transforms=transforms, seed=self._seed, provenance=provenance)
