"""What a loader needs of its data, be it an index or a stream."""

import gc
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch.utils.data import get_worker_info

from streambatch.errors import OptionError
from streambatch.fields.base import Field
from streambatch.loading.config import Config
from streambatch.plan.position import Position
from streambatch.read.batch import Batch
from streambatch.read.loop import Reader
from streambatch.read.slots import Pool, worker_pool

_MOST_OWN_THREADS = 4

Report = Callable[[Counter[str]], None]  # Takes the rows that reading left out or repeated, by reason.


@dataclass(frozen=True)
class Worker:
    """A reader among those of its rank. It serves the steps `number`, `number + lanes` and so on."""

    number: int = 0
    count: int = 0  # As `num_workers`: 0 if the main process reads.

    @staticmethod
    def here() -> "Worker":
        info = get_worker_info()
        return Worker(info.id, info.num_workers) if info else Worker()

    @property
    def lanes(self) -> int:
        return max(self.count, 1)


def other_settings() -> OptionError:
    return OptionError("This state belongs to other data, ranks or limits. sb.Loader can resume on other settings.")


@cache
def _freeze_once(_pid: int) -> None:
    """A collection would visit, and so copy, every page that a worker shares with its parent.

    The process id makes each forked worker do it once. Freezing again in a later epoch would keep that
    epoch's garbage for good.
    """
    gc.freeze()


class Supply(ABC):
    """The batches of every epoch. It has no position of its own: each call is given one."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @property
    def reads_on(self) -> bool:
        """Whether an epoch goes on from what a worker has read in the one before."""
        return False

    @abstractmethod
    def start(self, epoch: int, workers: int, known: Position | None = None) -> Position:
        """Where `epoch` starts. With `epoch_steps`, that depends on a `known` earlier position."""

    @abstractmethod
    def advance(self, position: Position, workers: int, steps: int) -> Position:
        """The position so many steps later, in the same epoch."""

    @abstractmethod
    def left(self, position: Position, workers: int) -> int | None:
        """The steps that this rank has left in the epoch, if that is known."""

    @abstractmethod
    def batches(self, position: Position, worker: Worker, report: Report) -> Generator[Batch, None, None]:
        """One worker's batches, from `position` to the end of the epoch."""

    @abstractmethod
    def save(self, position: Position) -> dict[str, Any]:
        """The position as JSON data."""

    @abstractmethod
    def load(self, state: Mapping[str, Any]) -> Position:
        """The position that was saved."""

    @abstractmethod
    def resume(self, state: Mapping[str, Any]) -> Position:
        """Where a Loader goes on after this state."""

    @abstractmethod
    def resume_worker(self, state: Mapping[str, Any], worker: Worker) -> Position:
        """Where one worker goes on. Each has saved a position of its own, so all settings must be the same."""

    def save_worker(self, position: Position) -> dict[str, Any]:
        return self.save(position)

    @abstractmethod
    def prepare(self, position: Position, workers: int) -> None:
        """Does here, once, what each worker started afterwards would have to."""

    @abstractmethod
    def counts(self, position: Position, workers: int) -> Counter[str]:
        """The rows that are known to be left out or repeated before any is read."""

    def _reader(self, fields: Iterable[Field], worker: Worker, report: Report) -> Reader:
        threads = self.config.threads or 1
        if worker.count:
            _freeze_once(os.getpid())
            return Reader(replace(self.config.reading, threads=threads), worker_pool(), report)
        fields_are_safe = all(field.thread_safe for field in fields)
        transforms_are_safe = all(transform.thread_safe for transform in self.config.all_transforms)
        if self.config.threads is None and fields_are_safe and transforms_are_safe:
            threads = min(torch.get_num_threads(), _MOST_OWN_THREADS)
        return Reader(replace(self.config.reading, threads=threads), Pool(shared=False), report)
