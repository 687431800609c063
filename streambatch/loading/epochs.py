"""The epochs of an indexed dataset: what each reader serves, and what can be said about that beforehand."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.corpus import Corpus
from streambatch.corpus.selection import Selection
from streambatch.corpus.source import Source
from streambatch.corpus.summary import BlockSize
from streambatch.errors import OptionError
from streambatch.loading import fingerprint, state1
from streambatch.loading.config import Options
from streambatch.loading.report import Plan
from streambatch.plan.batches import Job
from streambatch.plan.integers import seed_of
from streambatch.plan.items import block_target
from streambatch.plan.legs import Leg
from streambatch.plan.planner import Corpora
from streambatch.plan.rows import Rows
from streambatch.plan.schedule import Position, Schedule
from streambatch.read.share import Assignment
from streambatch.storage.settings import Storage


def open_corpus(sources: Sequence[Source], options: Options, storage: Storage) -> Corpus:
    blocks = BlockSize(block_target(options.budget.buffer_bytes), decoded=options.chunking is not None)
    selection = Selection(
        where=options.where, group_by=options.group_by, skip=options.skip, max_error_rate=options.max_error_rate
    )
    return Corpus(sources, options.fields, storage, blocks, selection)


class Epochs:
    def __init__(self, sources: Sequence[Source], options: Options, storage: Storage, epoch_steps: int | None) -> None:
        self.corpus = corpus = open_corpus(sources, options, storage)
        if not len(corpus):
            raise OptionError(f"{corpus.sources[0].name} holds no examples, so an epoch would have zero steps.")
        self.recipe, self.transforms = options.settle(corpus)
        self.remote = any(file.remote for file in corpus.files)
        marks = corpus.marks()
        corpora = Corpora(
            corpus.tables(self.recipe.axes),
            fingerprint.fingerprint(marks, self.recipe),
            corpus.describe,
            corpus.remember,
            state1.data_mark(marks, self.recipe, options.chunking),
        )
        self.schedule = Schedule(corpora, self.recipe, options.budget, epoch_steps)

    def settings_mark(self, version: int) -> str:
        """What a worker's state of this version holds of the settings."""
        schedule = self.schedule
        settings = (schedule.planner.saved_limits, schedule.budget, schedule.epoch_steps)
        if version == 1:
            return state1.settings_mark(schedule.corpora.version1_fingerprint, *settings)
        return fingerprint.settings_mark(schedule.corpora.fingerprint, *settings)

    def position(self, epoch: int, known: Any, workers: int) -> Position:
        """Where a pass over `epoch` starts, given the saved state of a `known` position."""
        place = None if known is None else self.schedule.load(known)
        return place if place and place.epoch == epoch else self.schedule.start(epoch, place, workers)

    def assignment(self, leg: Leg, jobs: list[Job]) -> Assignment:
        seed = seed_of(self.recipe.seed, "transforms", leg.number if self.recipe.shuffle else 0)
        return Assignment(self.corpus, self.recipe, self.transforms, jobs, seed, leg.neighbours)

    def assignments(self, position: Position, rank: int, workers: int, turn: int) -> Iterator[Assignment]:
        return (self.assignment(leg, jobs) for leg, jobs in self.schedule.shares(position, rank, workers, turn))

    def counts(self, position: Position, workers: int) -> Counter[str]:
        return self.schedule.leg(position, workers)[0].counts() + self.corpus.dropped

    def plan(self, position: Position, rank: int, workers: int) -> Plan:
        steps, lanes = self.schedule.left(position, rank, workers), max(workers, 1)

        def jobs() -> list[Job]:
            served = [
                [job for _, share in self.schedule.shares(position, rank, workers, turn) for job in share]
                for turn in range(lanes)
            ]
            return [served[step % lanes][step // lanes] for step in range(steps)]

        return Plan(self.corpus, self.schedule, position.epoch, steps, jobs, lambda: self.counts(position, workers))

    def job_of(self, keys: Sequence[str]) -> Job:
        """A batch of these examples, with all their chunks, whatever the limits say."""
        corpora = self.schedule.planner.items
        parts = [Rows.join([items.of_example(number) for items in corpora]) for number in self.corpus.numbers(keys)]
        if missing := [key for key, rows in zip(keys, parts, strict=True) if not len(rows)] or [""][: not keys]:
            raise OptionError(
                f"The dataset has no example {missing[0]!r}, or leaves it out. See `streambatch inspect` for its keys."
            )
        rows = Rows.join(parts)
        line: Ints | None = None
        if packing := self.recipe.packing:
            line = np.arange(len(rows)) * (packing.row_frames is not None)
        return Job(rows, line)
