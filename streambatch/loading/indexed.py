"""The batches of indexed shards: a corpus, and the schedule that is planned on its lengths."""

from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import numpy as np

from streambatch.corpus.corpus import Corpus
from streambatch.corpus.planning import partners_mark, tables_of
from streambatch.corpus.source import Source
from streambatch.errors import OptionError
from streambatch.fields.derived import Derived
from streambatch.formats.refs import Form
from streambatch.loading.config import Applied, Config
from streambatch.loading.fingerprint import effects_mark, fingerprint
from streambatch.loading.supply import Report, Supply, Worker, other_settings
from streambatch.plan.epochs import Epochs
from streambatch.plan.identity import Identity
from streambatch.plan.integers import seed_of
from streambatch.plan.jobs import Job
from streambatch.plan.limits import Bins
from streambatch.plan.mix.weights import WeightTree
from streambatch.plan.passes import Pass
from streambatch.plan.position import LapPosition, Position, cannot_share, state_version
from streambatch.plan.rows import Rows
from streambatch.plan.schedule import Schedule
from streambatch.plan.shares import ShareSchedule, check_whole_examples
from streambatch.plan.stock import Stock
from streambatch.read.assembly import layouts
from streambatch.read.batch import Batch
from streambatch.read.failures import Failures
from streambatch.read.loop import Reader
from streambatch.read.pad import Layout
from streambatch.read.slots import Pool
from streambatch.read.window import Window

if TYPE_CHECKING:
    from streambatch.plan.version1.schedule import Schedule1

_TRIED_EXAMPLES = 8
_TRIED_SOURCES = 32


def _stock(corpus: Corpus, applied: Applied, tree: WeightTree) -> Stock:
    sources = []
    tables = tables_of(corpus, applied.recipe, applied.effects)
    for source, table, effects in zip(corpus.sources, tables, applied.effects, strict=True):
        groups = corpus.groups.marks if corpus.groups else None
        mark = effects_mark(effects) ^ partners_mark(table)
        sources.append(Identity(table, source.name, source.main.summary.key_marks, groups, mark))
    options = fingerprint(applied.recipe, is_mix=tree.is_mix)
    return Stock(sources, applied.recipe, options, corpus.describe, corpus.remember)


def _schedule(stock: Stock, tree: WeightTree, config: Config) -> Epochs[Any]:
    if config.budget.tail == "examples":
        repeats = config.selection.repeat is not None
        check_whole_examples(config.sampling, config.epoch_steps, is_mix=tree.is_mix, repeats=repeats)
        if config.budget.world_size > 1:
            return ShareSchedule(stock, config.budget, config.rank)
    if not tree.is_mix:
        return Schedule(stock, config.budget, config.epoch_steps)
    from streambatch.plan.mix.schedule import MixSchedule  # One corpus need not wait for it.

    return MixSchedule(stock, tree, config.budget, config.epoch_steps)


def _is_version1(position: Position) -> TypeGuard[LapPosition]:
    return isinstance(position, LapPosition) and position.is_version1


class IndexedSupply(Supply):
    def __init__(self, sources: Sequence[Source], tree: WeightTree, config: Config) -> None:
        # These are applied here, and are often lambdas, which could not go to spawned workers.
        super().__init__(replace(config, selection=replace(config.selection, where=None, repeat=None)))
        self.corpus = corpus = config.open(sources)
        if not len(corpus):
            raise OptionError(f"{corpus.sources[0].name} holds no examples, so an epoch would have zero steps.")
        self._applied = config.applied_to(corpus)
        self.recipe = self._applied.recipe
        self.remote = any(file.remote for file in corpus.files)
        self._tree = tree
        self.schedule: Epochs[Position] = _schedule(_stock(corpus, self._applied, tree), tree, config)
        if corpus.derives:
            self._settle_derived()

    def _first_examples(self) -> Iterator[list[int]]:
        """A few that are kept, of each source. Then the longest, for each field to which those gave no frame."""
        keep = self.corpus.keep()
        for low, high in pairwise(self.corpus.firsts[: _TRIED_SOURCES + 1].tolist()):
            yield (low + np.flatnonzero(keep[low:high])[:_TRIED_EXAMPLES]).tolist()
        for name, field in self.corpus.sequences.items():
            if isinstance(field, Derived) and field.is_measured and not self.frame_of(name).dtype and not field.hidden:
                yield [int((self.corpus.lengths(name) * keep).argmax())]

    def _settle_derived(self) -> None:
        """Makes a few rows, so that mistakes show now, and that the types of derived fields are known ahead."""
        derived = [name for name, field in self.corpus.sequences.items() if isinstance(field, Derived)]
        shown = [name for name in derived if not self.corpus.fields[name].hidden]
        setup = replace(self.config.setup(self.corpus, self._applied, seed=0), is_trial=True)
        for examples in self._first_examples():
            for rows in filter(len, map(self.schedule.rows_of, examples)):
                Window(setup, [self._job(rows[:1])]).batch(0, Pool(shared=False), Failures(skip=True))
                if all(self.frame_of(name).dtype for name in shown):
                    break
        counts_numbers = any(isinstance(limit, Bins) and limit.numel for limit in self.config.budget.limits)
        for name in derived:
            if counts_numbers and self.frame_of(name).shape:
                raise OptionError(f"Bins(numel=True) cannot count the frames of {name!r}. Cap it with max_frames.")

    def frame_of(self, name: str) -> Form:
        """That of a derived field. It has no type if no row has given a frame yet."""
        return self._applied.forms.frame(name, self._applied.outputs[name]) or Form()

    def __getstate__(self) -> dict[str, Any]:
        """No worker needs the columns that were looked at."""
        return {name: value for name, value in vars(self).items() if name != "table"}

    @cached_property
    def table(self) -> Mapping[str, np.ndarray]:
        return self.corpus.kept_table()

    @cached_property
    def _schedule1(self) -> "Schedule1":
        from streambatch.loading import state1

        if isinstance(self.schedule, ShareSchedule):
            raise cannot_share("release 0.1.0 began its pass")
        return state1.schedule_beside(self.schedule, self.corpus, self._tree)

    def schedule_of(self, position: Position) -> Epochs[Position]:
        """Each is given only positions of its own kind."""
        return cast(Epochs[Position], self._schedule1) if _is_version1(position) else self.schedule

    def start(self, epoch: int, workers: int, known: Position | None = None) -> Position:
        if known is None or known.epoch >= epoch:
            return self.schedule.start(epoch, None, workers)
        if not _is_version1(known):
            return self.schedule.start(epoch, known, workers)
        start = self._schedule1.start(epoch, known, workers)
        if start.number == known.number and start.stops:
            return start
        # That planner has finished its pass.
        return self.schedule.start_after(replace(start, number=start.number + bool(start.stops)), epoch)

    def advance(self, position: Position, workers: int, steps: int) -> Position:
        return self.schedule_of(position).advance(position, workers, steps)

    def left(self, position: Position, workers: int) -> int:
        return self.schedule_of(position).left(position, self.config.rank, workers)

    def save(self, position: Position) -> dict[str, Any]:
        return self.schedule_of(position).save(position)

    def load(self, state: Mapping[str, Any]) -> Position:
        if state_version(state) > 1 and "planner" not in state:
            return self.schedule.load(state)
        from streambatch.loading import state1

        return state1.position_in(state, self._schedule1)

    def resume(self, state: Mapping[str, Any]) -> Position:
        return self.load(state)

    def resume_worker(self, state: Mapping[str, Any], worker: Worker) -> Position:
        if state_version(state) == 1:
            from streambatch.loading import state1

            return state1.worker_position(state, self._schedule1, worker)
        position = self.load(state)
        if not self.schedule_of(position).continues(position, worker.count):
            raise other_settings()
        return position

    def pass_at(self, position: Position, workers: int) -> Pass:
        present, _ = self.schedule_of(position).pass_at(position, workers)
        return present

    def prepare(self, position: Position, workers: int) -> None:
        _ = self.pass_at(position, workers).deal

    def counts(self, position: Position, workers: int) -> Counter[str]:
        return self.schedule_of(position).counts(position, workers) + self.corpus.dropped

    def _window(self, current: Pass, jobs: list[Job]) -> Window:
        seed = seed_of(self.recipe.seed, "transforms", self.recipe.drawn_as(current.number))
        setup = self.config.setup(self.corpus, self._applied, seed)
        neighbours = partial(self.schedule.neighbours, current)
        return Window(replace(setup, recipe=current.batcher.recipe, neighbours=neighbours), jobs)

    def windows(self, position: Position, worker: Worker) -> Iterator[Window]:
        for current, jobs in self.schedule_of(position).portions(
            position, self.config.rank, worker.count, worker.number
        ):
            yield self._window(current, jobs)

    def batches(self, position: Position, worker: Worker, report: Report) -> Generator[Batch, None, None]:
        reader = self._reader(self.corpus.fields.values(), worker, report)
        return reader.batches(self.windows(position, worker), remote=self.remote)

    def jobs(self, position: Position, workers: int) -> list[Job]:
        """This rank's batches, in the order in which a loader hands them out."""
        return self.schedule_of(position).jobs(position, self.config.rank, workers)

    def layouts(self, job: Job) -> dict[str, Layout]:
        return layouts(self.recipe, self.corpus.sequences, list(job.rows.length), job)

    def _rows_of(self, key: str) -> Rows:
        for example in self.corpus.examples_of(str(key)):
            if rows := self.schedule.rows_of(example):
                return rows
        raise OptionError(
            f"The dataset has no example {key!r}, or leaves it out. See `streambatch inspect` for its keys."
        )

    def job_of(self, keys: Sequence[str]) -> Job:
        """A batch of these examples, with all their chunks, whatever the limits say."""
        if not keys:
            raise OptionError("A batch needs at least one key.")
        return self._job(Rows.join([self._rows_of(key) for key in keys]))

    def _job(self, rows: Rows) -> Job:
        packing = self.recipe.packing
        if packing is None:
            return Job(rows)
        if packing.row_frames is None:
            return Job(rows, line=np.zeros(len(rows), np.int64))
        return Job(rows, line=np.arange(len(rows)))

    def read(self, jobs: Sequence[Job], epoch: int, *, skip: bool) -> list[Batch]:
        """These batches, here and now, with the random transforms of that epoch."""
        current = self.pass_at(self.start(epoch, 0), 0)
        reader = Reader(replace(self.config.reading, skip=skip), Pool(shared=False), report=lambda _: None)
        return list(reader.batches((self._window(current, [job]) for job in jobs), remote=self.remote))
