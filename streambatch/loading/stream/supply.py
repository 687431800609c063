"""The batches of a stream. With `epoch_steps` it is read round and round, and each epoch goes on from the last."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from streambatch.corpus.source import Source
from streambatch.errors import OptionError, whole
from streambatch.loading import state1
from streambatch.loading.config import Config
from streambatch.loading.launchers import Rank
from streambatch.loading.shared import Shared
from streambatch.loading.stream.feed import Feed, Seat
from streambatch.loading.stream.rolling import RollingBuffer
from streambatch.loading.stream.settling import settled_by_sample
from streambatch.loading.supply import Report, Supply, Worker, other_settings
from streambatch.plan.integers import seed_of
from streambatch.plan.position import STATE_VERSION, Position, state_version
from streambatch.plan.shares import check_whole_examples
from streambatch.read.batch import Batch
from streambatch.read.exiting import closed_at_exit
from streambatch.read.window import Window

log = logging.getLogger("streambatch")

_KEPT_EPOCHS = 4  # For each reader, the latest epochs whose start is remembered.
_LONG_REPLAY = 1000  # Batches.


@dataclass(frozen=True, order=True)
class _Mark:
    """A place in one reader's batches. A lap is one reading of the source."""

    epoch: int  # In which the first lap began.
    lap: int = 0
    batches: int = 0


class _Tape:
    """One reader's batches from a mark on. To get there, its lap is read again, but not decoded."""

    def __init__(self, supply: "StreamSupply", worker: Worker, seat: Seat, mark: _Mark) -> None:
        self.seat = seat
        self.mark = mark
        self.pid = os.getpid()
        self.counts = Counter[str]()  # Not yet reported.
        self._put_back: tuple[Batch, _Mark] | None = None
        self._batches = closed_at_exit(self._laps(supply, worker))

    def take(self) -> Batch | None:
        if self._put_back is None:
            return next(self._batches, None)
        batch, self.mark = self._put_back
        self._put_back = None
        return batch

    def put_back(self, batch: Batch) -> None:
        self._put_back = batch, self.mark
        self.mark = replace(self.mark, batches=self.mark.batches - 1)

    def _laps(self, supply: "StreamSupply", worker: Worker) -> Generator[Batch, None, None]:
        config = supply.config
        reader = supply._reader((config.fields or {}).values(), worker, self.counts.update)
        while True:
            for batch in reader.batches(self._windows(supply), remote=False):
                self.mark = replace(self.mark, batches=self.mark.batches + 1)
                yield batch
            is_only_reader = self.seat.readers == 1
            if not self.mark.batches and (config.epoch_steps or is_only_reader):
                raise OptionError(
                    "The stream gave this reader no batch. A generator or pipe can be read only once: pass a function "
                    "that makes it, or something that can be iterated again. Else check the filters, "
                    "use fewer workers, or read shards with an index, which shares them evenly."
                )
            if not config.epoch_steps:
                return
            if supply.feed.once:
                raise OptionError(
                    f"The stream ended before epoch_steps={config.epoch_steps}, and cannot be read again."
                )
            self.mark = _Mark(self.mark.epoch, self.mark.lap + 1)

    def _windows(self, supply: "StreamSupply") -> Iterator[Window]:
        """Those of the mark's lap, without the batches before the mark."""
        config = supply.config
        sampling = config.sampling
        mark = self.mark
        seed = seed_of(sampling.seed, sampling.drawn_as(mark.epoch), mark.lap)
        start_draw = None
        if config.epoch_steps and mark.epoch > 0 and mark.lap == 0:  # Where the epochs before it ended is not known.
            start_draw = seed_of(seed, "start", mark.epoch)
        order_seed = seed if sampling.shuffles_blocks else None
        lap = supply.feed.lap(self.seat, mark.epoch + mark.lap, order_seed, start_draw)
        own_seed = seed_of(seed, self.seat.rank, self.seat.worker)
        buffer = RollingBuffer(lap, config, supply.settled, own_seed, self.counts.update)
        skipped = mark.batches
        for setup, jobs in buffer.windows():
            if skipped:
                self.counts.clear()  # The pass that first came to this window has reported them.
            if skipped < len(jobs):
                yield Window(setup, jobs[skipped:])
            skipped = max(skipped - len(jobs), 0)
            del setup  # Or two windows would be held while the next one fills.


class StreamSupply(Supply):
    def __init__(self, source: Source, config: Config) -> None:
        _check(source, config)
        super().__init__(replace(config, reading=replace(config.reading, keeps_steps=False, looks_ahead=False)))
        rank = Rank(config.rank, config.budget.world_size)
        self.feed = Feed(source, config.storage, rank)
        self.settled = settled_by_sample(self.feed.shards, source.key, config) if self.feed.shards else None
        self._starts = Shared(dict[Seat, dict[int, _Mark]]())  # Where each reader's latest epochs start.
        self._idle: _Tape | None = None  # Where the latest pass in this process stopped.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": None}

    @property
    def reads_on(self) -> bool:
        return self.config.epoch_steps is not None

    def start(self, epoch: int, workers: int, known: Position | None = None) -> Position:
        return Position(epoch, step=0, number=epoch)

    def advance(self, position: Position, workers: int, steps: int) -> Position:
        return replace(position, step=position.step + steps)

    def left(self, position: Position, workers: int) -> int | None:
        if self.config.epoch_steps is None:
            return None
        return max(self.config.epoch_steps - position.step, 0)

    def save(self, position: Position) -> dict[str, Any]:
        return {"version": STATE_VERSION, "data": "stream", "epoch": position.epoch, "step": position.step}

    def save_worker(self, position: Position) -> dict[str, Any]:
        return {**self.save(position), "world_size": self.config.budget.world_size}

    def load(self, state: Mapping[str, Any]) -> Position:
        state_version(state)
        if state.get("data") != "stream":
            raise OptionError("This state belongs to indexed shards. Read them without stream=True to resume.")
        epoch = whole("epoch", state.get("epoch"), 0)
        return Position(epoch, step=whole("step", state.get("step"), 0), number=epoch)

    def resume(self, state: Mapping[str, Any]) -> Position:
        position = self.load(state)
        if position.step:
            log.warning(
                "A stream cannot seek, so epoch %d starts over and repeats %d step(s).", position.epoch, position.step
            )
        return self.start(position.epoch, 0)

    def resume_worker(self, state: Mapping[str, Any], worker: Worker) -> Position:
        world_size = self.config.budget.world_size
        if state_version(state) == 1:
            return state1.stream_worker_position(state, world_size, worker)
        position = self.load(state)
        if state.get("world_size") != world_size:
            raise other_settings()
        return position

    def prepare(self, position: Position, workers: int) -> None:
        """Nothing is known ahead."""

    def counts(self, position: Position, workers: int) -> Counter[str]:
        return Counter()

    def batches(self, position: Position, worker: Worker, report: Report) -> Generator[Batch, None, None]:
        once = self.feed.once
        if once and worker.number:  # Copies of a generator or pipe may share one descriptor, so only one is read.
            return
        config = self.config
        seat = Seat(config.rank, config.budget.world_size, worker.number, 1 if once else worker.lanes)
        served = len(range(worker.number, position.step, worker.lanes))
        steps = range(worker.number, config.epoch_steps, seat.workers) if config.epoch_steps else itertools.count()
        tape = self._tape(position.epoch, worker, seat)
        for taken, _ in enumerate(steps):
            batch = tape.take()
            report(tape.counts)
            tape.counts.clear()
            if batch is None:
                self._idle = None
                return
            self._note_start(seat, position.epoch + 1, tape.mark)
            if taken < served:
                continue
            try:
                yield batch
            except GeneratorExit:
                if taken == 0 and not worker.count and config.epoch_steps != 1:  # A look takes nothing away.
                    tape.put_back(batch)
                self._keep(tape)
                raise
        self._keep(tape)

    def _keep(self, tape: _Tape) -> None:
        if self.config.epoch_steps:
            self._idle = tape

    def _tape(self, epoch: int, worker: Worker, seat: Seat) -> _Tape:
        mark = self._starts.get().get(seat, {}).get(epoch, _Mark(epoch))
        idle = self._idle if self._idle and self._idle.pid == os.getpid() else None
        if self.feed.once:  # There is no way back, so every pass goes on with what is buffered.
            self._idle = idle or _Tape(self, worker, seat, _Mark(epoch))
            return self._idle
        self._idle = None
        if idle and idle.seat == seat and idle.mark == mark:
            return idle
        if self.config.epoch_steps and epoch and mark == _Mark(epoch) and worker.number == 0:
            where = "at a drawn example" if self.feed.seeks else "from the start"
            log.warning("A stream cannot know where epoch %d ended, so it reads its source %s.", epoch - 1, where)
        if mark.batches > _LONG_REPLAY and worker.number == 0:
            log.warning(
                "Epoch %d reads %d batches of the stream again, to go on where the last one ended. "
                "Persistent workers and whole epochs spare that.",
                epoch,
                mark.batches,
            )
        return _Tape(self, worker, seat, mark)

    def _note_start(self, seat: Seat, epoch: int, mark: _Mark) -> None:
        """An epoch starts as far as any pass over the one before has come."""
        if not self.config.epoch_steps or self.feed.once:
            return
        with self._starts.edit() as starts:
            own = starts.setdefault(seat, {})
            own[epoch] = max(own.get(epoch, mark), mark)
            if len(own) > _KEPT_EPOCHS:
                del own[next(iter(own))]


def _check(source: Source, config: Config) -> None:
    if source.fields or source.tags or source.transforms or source.where is not None:
        raise OptionError(
            "A Source's fields, tags, transforms and where need an index. For a stream, pass them to the dataset."
        )
    if config.selection.repeat is not None or config.sampling.group_size or config.sampling.shuffle == "examples":
        raise OptionError("repeat, group_size and shuffle='examples' need an index. Read shards without stream=True.")
    where = config.selection.where
    if source.join is not None or (where is not None and not callable(where)):
        raise OptionError("join and a where mask need an index. Read the shards without stream=True.")
    budget = config.budget
    if budget.tail == "examples":  # One reader has all chunks of an example anyway.
        check_whole_examples(config.sampling, config.epoch_steps)
    elif budget.world_size > 1 and not config.epoch_steps and budget.tail != "uneven":
        raise OptionError(
            "Ranks cannot know each other's steps in a stream, and unequal steps hang a job. "
            "Give epoch_steps, or tail='uneven' if the ranks never wait for each other."
        )
    if (config.epoch_steps or 1) % budget.step_multiple:
        raise OptionError("A stream needs epoch_steps that is a multiple of step_multiple.")
