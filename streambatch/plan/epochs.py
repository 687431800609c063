"""All that the loader sees of the planner."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

from streambatch.errors import OptionError, whole
from streambatch.plan.jobs import Job
from streambatch.plan.passes import Pass
from streambatch.plan.position import STATE_VERSION, Position, save_place
from streambatch.plan.recipe import Budget
from streambatch.plan.rows import Rows
from streambatch.plan.stock import Stock

P = TypeVar("P", bound=Position)


class Epochs(ABC, Generic[P]):
    """Maps epochs onto passes. With `epoch_steps`, an epoch is the next so many steps of an endless series of them."""

    def __init__(self, stock: Stock, budget: Budget, epoch_steps: int | None) -> None:
        self.stock = stock
        self.budget = budget
        self.epoch_steps = None if epoch_steps is None else whole("epoch_steps", epoch_steps)
        if (self.epoch_steps or 0) % budget.step_multiple:
            raise OptionError(f"epoch_steps={epoch_steps} is no multiple of step_multiple={budget.step_multiple}.")

    def _dealt_to(self, workers: int) -> int:
        """The workers, as far as the deal depends on them. It does not if batches are taken in turn."""
        return 1 if self.stock.recipe.in_order else max(workers, 1)

    @abstractmethod
    def start(self, epoch: int, known: P | None, workers: int) -> P:
        """Where `epoch` starts. An endless series goes on from a `known` earlier position, whatever its settings."""

    @abstractmethod
    def start_after(self, position: Position, epoch: int) -> P:
        """Where `epoch` starts if another planner has come as far as `position`."""

    @abstractmethod
    def advance(self, position: P, workers: int, steps: int) -> P:
        """The position `steps` steps later, in the same epoch."""

    @abstractmethod
    def left(self, position: P, rank: int, workers: int) -> int:
        """The steps that a rank has left in the epoch."""

    @abstractmethod
    def continues(self, position: P, workers: int) -> bool:
        """Whether these settings are the last that the pass was read with, if it was."""

    @abstractmethod
    def pass_at(self, position: P, workers: int) -> tuple[Pass, int]:
        """The pass that goes on from `position`, and the steps that it has behind it."""

    @abstractmethod
    def counts(self, position: P, workers: int) -> Counter[str]:
        """The rows that are left out or repeated, over all ranks, by reason."""

    @abstractmethod
    def laps(self, position: P, workers: int) -> list[float]:
        """How often all ranks together go through each source in the rest of the epoch."""

    @abstractmethod
    def rows_of(self, example: int) -> Rows: ...

    @abstractmethod
    def save(self, position: P) -> dict[str, Any]: ...

    @abstractmethod
    def load(self, state: Mapping[str, Any]) -> P: ...

    def neighbours(self, present: Pass, job: Job) -> Iterator[Job]:
        """Where to find a row to repeat when a job of this pass has none left."""
        return present.neighbours(job)

    def _saved(self, position: P) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "data": dict(self.stock.fingerprint),
            "sources": list(self.stock.saved_sources),
            **save_place(position),
            "endless": bool(self.epoch_steps),
        }

    def portions(self, position: P, rank: int, workers: int, turn: int) -> Iterator[tuple[Pass, list[Job]]]:
        """The batches of a worker that serves steps `turn`, `turn + workers`, ... after `position`."""
        left = self.left(position, rank, workers)
        stride = max(workers, 1)
        passed = 0
        while turn < left:
            position = self.advance(position, workers, turn - passed)
            passed = turn
            present, step = self.pass_at(position, workers)
            for jobs in present.portions(rank, stride, step, step + left - turn):
                yield present, jobs
                turn += stride * len(jobs)

    def jobs(self, position: P, rank: int, workers: int) -> list[Job]:
        """A rank's batches from `position` on, in the order in which a loader hands them out."""
        stride = max(workers, 1)
        by_worker = []
        for turn in range(stride):
            by_worker.append([job for _, jobs in self.portions(position, rank, workers, turn) for job in jobs])
        return [by_worker[step % stride][step // stride] for step in range(sum(map(len, by_worker)))]
