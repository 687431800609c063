"""The batches of indexed shards: a corpus, and the schedule that is planned on its lengths."""

from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streambatch.corpus.source import Source
from streambatch.errors import OptionError
from streambatch.loading import state1
from streambatch.loading.config import Config
from streambatch.loading.fingerprint import fingerprint
from streambatch.loading.supply import Report, Supply, Worker, other_settings
from streambatch.plan.batches import Job
from streambatch.plan.integers import seed_of
from streambatch.plan.passes import Pass
from streambatch.plan.position import Position, state_version
from streambatch.plan.rows import Rows
from streambatch.plan.schedule import Schedule
from streambatch.read.assembly import layouts
from streambatch.read.batch import Batch
from streambatch.read.loop import Reader
from streambatch.read.pad import Layout
from streambatch.read.slots import Pool
from streambatch.read.window import Window


class IndexedSupply(Supply):
    def __init__(self, sources: Sequence[Source], config: Config) -> None:
        # `where` is applied here, and is often a lambda, which could not go to spawned workers.
        super().__init__(replace(config, selection=replace(config.selection, where=None)))
        self.corpus = corpus = config.open(sources)
        if not len(corpus):
            raise OptionError(f"{corpus.sources[0].name} holds no examples, so an epoch would have zero steps.")
        self._applied = config.applied_to(corpus)
        self.recipe = self._applied.recipe
        self.remote = any(file.remote for file in corpus.files)
        marks = corpus.marks()
        self.schedule = Schedule(
            corpus.tables(self.recipe.axes),
            self.recipe,
            config.budget,
            config.epoch_steps,
            fingerprint=fingerprint(marks, self.recipe),
            name=corpus.describe,
            remember=corpus.remember,
            version1_fingerprint=state1.data_mark(marks, self.recipe),
        )

    def start(self, epoch: int, workers: int, known: Position | None = None) -> Position:
        return self.schedule.start(epoch, known, workers)

    def advance(self, position: Position, workers: int, steps: int) -> Position:
        return self.schedule.advance(position, workers, steps)

    def left(self, position: Position, workers: int) -> int:
        return self.schedule.left(position, self.config.rank, workers)

    def save(self, position: Position) -> dict[str, Any]:
        return self.schedule.save(position)

    def load(self, state: Mapping[str, Any]) -> Position:
        return self.schedule.load(state)

    def resume(self, state: Mapping[str, Any]) -> Position:
        return self.load(state)

    def resume_worker(self, state: Mapping[str, Any], worker: Worker) -> Position:
        if state_version(state) == 1:
            return state1.worker_position(state, self.schedule, worker)
        position = self.load(state)
        if not self.schedule.continues(position, worker.count):
            raise other_settings()
        return position

    def prepare(self, position: Position, workers: int) -> None:
        _ = self.schedule.pass_at(position, workers).deal

    def counts(self, position: Position, workers: int) -> Counter[str]:
        return self.schedule.pass_at(position, workers).counts() + self.corpus.dropped

    def _window(self, current: Pass, jobs: list[Job]) -> Window:
        seed = seed_of(self.recipe.seed, "transforms", self.recipe.drawn_as(current.number))
        setup = self.config.setup(self.corpus, self._applied, seed)
        return Window(replace(setup, neighbours=current.neighbours), jobs)

    def windows(self, position: Position, worker: Worker) -> Iterator[Window]:
        for current, jobs in self.schedule.shares(position, self.config.rank, worker.count, worker.number):
            yield self._window(current, jobs)

    def batches(self, position: Position, worker: Worker, report: Report) -> Generator[Batch, None, None]:
        reader = self._reader(self.corpus.fields.values(), worker, report)
        return reader.batches(self.windows(position, worker), remote=self.remote)

    def jobs(self, position: Position, workers: int) -> list[Job]:
        """This rank's batches, in the order in which a loader hands them out."""
        return self.schedule.jobs(position, self.config.rank, workers)

    def layouts(self, job: Job) -> dict[str, Layout]:
        return layouts(self.recipe, self.corpus.sequences, list(job.rows.length), job)

    def _rows_of(self, key: str) -> Rows:
        for example in self.corpus.examples_of(str(key)):
            if rows := self.schedule.sampler.rows_of(example):
                return rows
        raise OptionError(
            f"The dataset has no example {key!r}, or leaves it out. See `streambatch inspect` for its keys."
        )

    def job_of(self, keys: Sequence[str]) -> Job:
        """A batch of these examples, with all their chunks, whatever the limits say."""
        if not keys:
            raise OptionError("A batch needs at least one key.")
        rows = Rows.join([self._rows_of(key) for key in keys])
        packing = self.recipe.packing
        if packing is None:
            return Job(rows)
        if packing.row_frames is None:
            return Job(rows, line=np.zeros(len(rows), np.int64))
        return Job(rows, line=np.arange(len(rows)))

    def read(self, jobs: Sequence[Job], epoch: int, *, skip: bool) -> list[Batch]:
        """These batches, here and now, with the random transforms of that epoch."""
        current = self.schedule.pass_at(self.start(epoch, 0), 0)
        reader = Reader(replace(self.config.reading, skip=skip), Pool(shared=False), report=lambda _: None)
        return list(reader.batches((self._window(current, [job]) for job in jobs), remote=self.remote))
