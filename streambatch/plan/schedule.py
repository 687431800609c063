"""Maps epochs onto passes, and saves and restores a place in them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from streambatch.errors import OptionError, whole
from streambatch.plan.batches import Job
from streambatch.plan.legs import Leg, Stop
from streambatch.plan.limits import load_limit
from streambatch.plan.planner import Corpora, Planner
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Rows

STATE_VERSION = 2

# Replaying a state past these would take hours.
_MOST_READERS = 1 << 20
_MOST_STINTS = 2000


def state_version(state: object) -> int:
    """The version of a state that can be loaded."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if type(version) is not int or not 1 <= version <= STATE_VERSION:
        raise OptionError(
            f"This is not a streambatch loader state of version {STATE_VERSION} or earlier. Pass what state_dict() "
            "returned; if a newer streambatch wrote it, upgrade."
        )
    return version


def damaged_state(cause: object) -> OptionError:
    return OptionError(f"This loader state is damaged ({cause!r}). Load an earlier checkpoint.")


@dataclass(frozen=True)
class Stint:
    """Steps taken in one pass under one budget and number of workers."""

    budget: Budget
    workers: int
    steps: int


@dataclass(frozen=True)
class Position:
    """A place between two steps. It is the same on every rank."""

    epoch: int
    step: int  # Steps taken in the epoch.
    number: int  # The pass.
    stints: tuple[Stint, ...] = ()  # How that pass has been read so far.


class Schedule:
    """An epoch is a pass, or with `epoch_steps` the next so many steps of an endless series of passes."""

    def __init__(self, corpora: Corpora, recipe: Recipe, budget: Budget, epoch_steps: int | None = None) -> None:
        self.corpora, self.recipe = corpora, recipe
        self.epoch_steps = None if epoch_steps is None else whole("epoch_steps", epoch_steps)
        if self.epoch_steps:
            if self.epoch_steps % budget.step_multiple:
                raise OptionError(f"epoch_steps={epoch_steps} is no multiple of step_multiple={budget.step_multiple}.")
            # The ranks must reach the end of a pass together, to keep one position.
            budget = replace(budget, step_multiple=1, tail="split" if budget.tail == "uneven" else budget.tail)
        self.budget, self.planner = budget, Planner(corpora, recipe, budget)
        if budget.oversize == "error":
            self.planner.refuse_oversize()
        self._planners = [self.planner]
        self._latest: tuple[int, tuple[Stint, ...], Leg] | None = None
        self.pass_steps = Leg(self.planner, 0).steps(0)

    def _planner(self, budget: Budget) -> Planner:
        for planner in self._planners:
            if planner.budget == budget:
                return planner
        self._planners.append(Planner(self.corpora, self.recipe, budget))
        return self._planners[-1]

    def _lanes(self, workers: int) -> int:
        return 1 if self.recipe.in_order else max(workers, 1)  # Batches taken in turn do not depend on the workers.

    def _split(self, position: Position, workers: int) -> tuple[tuple[Stint, ...], int]:
        """The stints that are over, and the steps of the one that these settings continue."""
        if position.stints:
            last = position.stints[-1]
            if last.budget == self.budget and last.workers == self._lanes(workers):
                return position.stints[:-1], last.steps
        return position.stints, 0

    def leg(self, position: Position, workers: int) -> tuple[Leg, int]:
        """The leg that goes on from `position`, and the step in it."""
        over, step = self._split(position, workers)
        if self._latest is None or self._latest[:2] != (position.number, over):
            stop = None
            for stint in over:
                stop = Stop(Leg(self._planner(stint.budget), position.number, stop), stint.workers, stint.steps)
            self._latest = position.number, over, Leg(self.planner, position.number, stop)
        return self._latest[2], step

    def advance(self, position: Position, workers: int, steps: int) -> Position:
        """The position `steps` steps later, in the same epoch."""
        if not steps:
            return position
        (over, step), number = self._split(position, workers), position.number
        step += steps
        if self.epoch_steps:
            first = self.leg(position, workers)[0].steps(0) if over else self.pass_steps
            if step >= first:
                passes, step = divmod(step - first, self.pass_steps)
                number, over = number + 1 + passes, ()
        stints = (*over, Stint(self.budget, self._lanes(workers), step)) if step else over
        return Position(position.epoch, position.step + steps, number, stints)

    def start(self, epoch: int, known: Position | None, workers: int) -> Position:
        """Where `epoch` starts. An endless series goes on from a `known` earlier position, whatever its settings."""
        if not self.epoch_steps:
            return Position(epoch, 0, epoch)
        if known is None or known.epoch >= epoch:
            known = Position(0, 0, 0)
        steps = (epoch - known.epoch - 1) * self.epoch_steps + self.left(known, 0, workers)
        return replace(self.advance(known, workers, steps), epoch=epoch, step=0)

    def left(self, position: Position, rank: int, workers: int) -> int:
        """The steps that a rank has left in the epoch."""
        if self.epoch_steps:
            return max(self.epoch_steps - position.step, 0)
        leg, step = self.leg(position, workers)
        return max(leg.steps(rank) - step, 0)

    def shares(self, position: Position, rank: int, workers: int, turn: int) -> Iterator[tuple[Leg, list[Job]]]:
        """The batches of a worker that serves steps `turn`, `turn + workers`, ... after `position`."""
        left, lanes = self.left(position, rank, workers), max(workers, 1)
        while turn < left:
            leg, step = self.leg(self.advance(position, workers, turn), workers)
            if self.epoch_steps and step >= leg.steps(rank):  # Nothing was left of a resumed pass.
                leg, step = self.leg(Position(0, 0, leg.number + 1), workers)
            for jobs in leg.shares(rank, lanes, step, step + left - turn):
                yield leg, jobs
                turn += lanes * len(jobs)

    def jobs(self, position: Position, rank: int, workers: int) -> list[Job]:
        lanes = max(workers, 1)
        own = [[job for _, jobs in self.shares(position, rank, workers, turn) for job in jobs] for turn in range(lanes)]
        return [own[step % lanes][step // lanes] for step in range(sum(map(len, own)))]

    def continues(self, position: Position, workers: int) -> bool:
        return not position.stints or self._split(position, workers)[0] != position.stints

    def rows_of(self, example: int) -> Rows:
        return Rows.join([items.of_example(example) for items in self.planner.items])

    @property
    def saved_limits(self) -> list[object]:
        return self.planner.saved_limits

    @property
    def window_bytes(self) -> int:
        return self.planner.window_bytes

    @property
    def laps(self) -> list[float]:
        return self.planner.mix.laps if self.planner.mix else [1.0]

    def save(self, position: Position) -> dict[str, Any]:
        settings: list[list[Any]] = []
        history = []
        for stint in position.stints:
            budget = stint.budget
            limits = self._planner(budget).saved_limits
            entry = [limits, budget.oversize, budget.tail, budget.step_multiple, budget.buffer_bytes]
            settings += [entry][: entry not in settings]
            history.append([settings.index(entry), budget.world_size, stint.workers, stint.steps])
        return {
            "version": STATE_VERSION,
            "data": dict(self.corpora.fingerprint),
            "epoch": position.epoch,
            "step": position.step,
            "pass": position.number,
            "endless": bool(self.epoch_steps),
            "settings": settings,
            "history": history,
        }

    def _differences(self, state: Mapping[str, Any]) -> list[str]:
        """What a resumed run must keep, and this one has not."""
        saved = state.get("data")
        ours = self.corpora.fingerprint
        if state["version"] == 1 or not isinstance(saved, Mapping):
            same = state["version"] == 1 and saved == self.corpora.version1_fingerprint
            names = [] if same else ["the examples, seed, ordering, chunking, filters, packing or padding"]
        else:
            names = [str(name) for name in {**ours, **saved} if saved.get(name) != ours.get(name)]
        if state.get("endless") != bool(self.epoch_steps):
            names.append("the use of epoch_steps")
        return names

    def load(self, state: Mapping[str, Any]) -> Position:
        state_version(state)
        if differences := self._differences(state):
            raise OptionError(
                f"This state belongs to other data or options. It differs in: {', '.join(differences)}. "
                "Restore those, or start the epoch afresh with set_epoch(state['epoch'])."
            )
        try:
            stints = tuple(
                Stint(self._budget(state["settings"][at], world_size), whole("workers", workers), whole("steps", steps))
                for at, world_size, workers, steps in state["history"]
            )
            epoch, step, number = (whole(name, state[name], 0) for name in ("epoch", "step", "pass"))
        except OptionError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise damaged_state(error) from error
        if len(stints) > _MOST_STINTS:
            raise OptionError(f"This state has over {_MOST_STINTS:,} changes of settings. Start the next epoch.")
        for stint in stints:
            if stint.budget.world_size * max(stint.workers, stint.budget.step_multiple) > _MOST_READERS:
                raise damaged_state(f"{stint.budget.world_size:,} ranks of {stint.workers:,} workers")
        return Position(epoch, step, number, stints)

    def _budget(self, entry: list[Any], world_size: int) -> Budget:
        saved, oversize, tail, step_multiple, buffer_bytes = entry
        ours = list(zip(self.planner.saved_limits, self.budget.limits, strict=True))
        limits = []
        for limit in saved:
            same = [own for written, own in ours if written == limit]
            if not same and isinstance(limit, int):
                raise OptionError(
                    "This state was saved under a limit function or large bucket table that this dataset lacks. "
                    "Keep it in limits= until the epoch ends, and add the tighter limit beside it."
                )
            limits.append(same[0] if same else load_limit(limit))
        return Budget(tuple(limits), oversize, world_size, tail, step_multiple, buffer_bytes)
