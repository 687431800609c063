"""Maps epochs onto passes. It is all that the loader sees of the planner."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from streambatch.errors import OptionError, whole
from streambatch.plan.batches import Job
from streambatch.plan.passes import Pass, Passes, Remember
from streambatch.plan.position import Position, Stop, check_state, load_position, save_position
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Table
from streambatch.plan.sampler import Sampler


class _Latest(NamedTuple):
    stops: tuple[Stop, ...]
    found: Pass


class Schedule:
    """An epoch is a pass, or with `epoch_steps` the next so many steps of an endless series of passes.

    `fingerprint` has a hash for each thing that a resumed run must keep, and `name` describes an example.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        recipe: Recipe,
        budget: Budget,
        epoch_steps: int | None = None,
        *,
        fingerprint: Mapping[str, str] | None = None,
        version1_fingerprint: str = "",
        name: Callable[[int], str] = "example {}".format,
        remember: Remember | None = None,
    ) -> None:
        self.epoch_steps = None if epoch_steps is None else whole("epoch_steps", epoch_steps)
        if self.epoch_steps:
            if self.epoch_steps % budget.step_multiple:
                raise OptionError(f"epoch_steps={epoch_steps} is no multiple of step_multiple={budget.step_multiple}.")
            # The ranks must reach the end of a pass together, to keep one position.
            budget = replace(budget, step_multiple=1, tail="split" if budget.tail == "uneven" else budget.tail)
        self.budget = budget
        self.version1_fingerprint = version1_fingerprint
        self._fingerprint = fingerprint or {}
        self._name = name
        self._remember = remember
        self.sampler = Sampler(tables, recipe, budget, name)
        if budget.oversize == "error":  # Fail now, and not hours into a job.
            self.sampler.batcher.refuse_oversize(self.sampler.longest_rows())
        self._passes = [Passes(self.sampler, self._fingerprint, remember)]  # For each budget that has come up.
        self._latest: _Latest | None = None
        self.pass_steps = self._under(budget).whole(0).steps(0)

    def _under(self, budget: Budget) -> Passes:
        for passes in self._passes:
            if passes.sampler.budget == budget:
                return passes
        sampler = Sampler(self.sampler.tables, self.sampler.recipe, budget, self._name)
        self._passes.append(Passes(sampler, self._fingerprint, self._remember))
        return self._passes[-1]

    def _dealt_to(self, workers: int) -> int:
        """The workers, as far as the deal depends on them. It does not if batches are taken in turn."""
        return 1 if self.sampler.recipe.in_order else max(workers, 1)

    def continues(self, position: Position, workers: int) -> bool:
        """Whether these settings are the last that the pass was read with, if it was."""
        if not position.stops:
            return True
        last = position.stops[-1]
        return last.budget == self.budget and last.workers == self._dealt_to(workers)

    def _split(self, position: Position, workers: int) -> tuple[tuple[Stop, ...], int]:
        """The stops after which the pass was dealt anew, and the steps since then."""
        if position.stops and self.continues(position, workers):
            return position.stops[:-1], position.stops[-1].steps
        return position.stops, 0

    def _pass(self, number: int, stops: tuple[Stop, ...]) -> Pass:
        latest = self._latest
        if latest and latest.found.number == number and latest.stops == stops:
            return latest.found
        budgets = [*(stop.budget for stop in stops), self.budget]
        found = self._under(budgets[0]).whole(number)
        for stop, budget in zip(stops, budgets[1:], strict=True):
            found = self._under(budget).rest(found, stop)
        self._latest = _Latest(stops, found)
        return found

    def pass_at(self, position: Position, workers: int) -> Pass:
        """The pass that goes on from `position`, or the rest of one if the settings have changed."""
        stops, _ = self._split(position, workers)
        return self._pass(position.number, stops)

    def advance(self, position: Position, workers: int, steps: int) -> Position:
        """The position `steps` steps later, in the same epoch."""
        if not steps:
            return position
        number = position.number
        stops, step = self._split(position, workers)
        step += steps
        if self.epoch_steps:
            present_steps = self._pass(number, stops).steps(0) if stops else self.pass_steps
            if step >= present_steps:
                whole_passes, step = divmod(step - present_steps, self.pass_steps)
                number += 1 + whole_passes
                stops = ()
        if step:
            stops = (*stops, Stop(self.budget, self._dealt_to(workers), step))
        return Position(position.epoch, position.step + steps, number, stops)

    def start(self, epoch: int, known: Position | None, workers: int) -> Position:
        """Where `epoch` starts. An endless series goes on from a `known` earlier position, whatever its settings."""
        if not self.epoch_steps:
            return Position(epoch, step=0, number=epoch)
        if known is None or known.epoch >= epoch:
            known = Position(epoch=0, step=0, number=0)
        steps = (epoch - known.epoch - 1) * self.epoch_steps + self.left(known, 0, workers)
        return replace(self.advance(known, workers, steps), epoch=epoch, step=0)

    def left(self, position: Position, rank: int, workers: int) -> int:
        """The steps that a rank has left in the epoch."""
        if self.epoch_steps:
            return max(self.epoch_steps - position.step, 0)
        stops, step = self._split(position, workers)
        return max(self._pass(position.number, stops).steps(rank) - step, 0)

    def shares(self, position: Position, rank: int, workers: int, turn: int) -> Iterator[tuple[Pass, list[Job]]]:
        """The batches of a worker that serves steps `turn`, `turn + workers`, ... after `position`."""
        left = self.left(position, rank, workers)
        stride = max(workers, 1)
        while turn < left:
            here = self.advance(position, workers, turn)
            stops, step = self._split(here, workers)
            present = self._pass(here.number, stops)
            if self.epoch_steps and step >= present.steps(rank):  # Nothing was left of a resumed pass.
                present = self._pass(here.number + 1, ())
                step = 0
            for jobs in present.shares(rank, stride, step, step + left - turn):
                yield present, jobs
                turn += stride * len(jobs)

    def jobs(self, position: Position, rank: int, workers: int) -> list[Job]:
        """A rank's batches from `position` on, in the order in which a loader hands them out."""
        stride = max(workers, 1)
        by_worker = []
        for turn in range(stride):
            by_worker.append([job for _, jobs in self.shares(position, rank, workers, turn) for job in jobs])
        return [by_worker[step % stride][step // stride] for step in range(sum(map(len, by_worker)))]

    def _saved_limits(self, budget: Budget) -> list[object]:
        return self._under(budget).sampler.batcher.saved_limits

    def save(self, position: Position) -> dict[str, Any]:
        return save_position(position, self._fingerprint, self._saved_limits, endless=bool(self.epoch_steps))

    def load(self, state: Mapping[str, Any]) -> Position:
        check_state(state, self._fingerprint, self.version1_fingerprint, endless=bool(self.epoch_steps))
        return load_position(state, list(zip(self._saved_limits(self.budget), self.budget.limits, strict=True)))
