"""A place in the training, and its stored form: a loader state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from streambatch.errors import OptionError, whole
from streambatch.plan.limits import Limit, load_limit
from streambatch.plan.recipe import Budget

STATE_VERSION = 2

# Replaying a state past these would take hours.
_MOST_READERS = 1 << 20
_MOST_STOPS = 2000


@dataclass(frozen=True)
class Stop:
    """A pass, or the rest of one, was read for so many steps with these settings."""

    budget: Budget
    workers: int
    steps: int


@dataclass(frozen=True)
class Position:
    """A place between two steps. It is the same on every rank."""

    epoch: int
    step: int  # Steps taken in the epoch.
    number: int  # The pass.
    stops: tuple[Stop, ...] = ()  # How that pass has been read so far.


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


def save_position(
    position: Position, fingerprint: Mapping[str, str], saved_limits: Callable[[Budget], object], *, endless: bool
) -> dict[str, Any]:
    settings = []
    history = []
    for stop in position.stops:
        budget = stop.budget
        entry = [saved_limits(budget), budget.oversize, budget.tail, budget.step_multiple, budget.buffer_bytes]
        if entry not in settings:
            settings.append(entry)
        history.append([settings.index(entry), budget.world_size, stop.workers, stop.steps])
    return {
        "version": STATE_VERSION,
        "data": dict(fingerprint),
        "epoch": position.epoch,
        "step": position.step,
        "pass": position.number,
        "endless": endless,
        "settings": settings,
        "history": history,
    }


def check_state(
    state: Mapping[str, Any], fingerprint: Mapping[str, str], version1_fingerprint: str, *, endless: bool
) -> None:
    """Raises unless this run has kept all that a resumed run must."""
    version = state_version(state)
    saved = state.get("data")
    if version > 1 and isinstance(saved, Mapping):
        differences = [str(name) for name in {**fingerprint, **saved} if saved.get(name) != fingerprint.get(name)]
    elif version == 1 and saved == version1_fingerprint:
        differences = []
    else:
        differences = ["the examples, seed, ordering, chunking, filters, packing or padding"]
    if state.get("endless") != endless:
        differences.append("the use of epoch_steps")
    if differences:
        raise OptionError(
            f"This state belongs to other data or options. It differs in: {', '.join(differences)}. "
            "Restore those, or start the epoch afresh with set_epoch(state['epoch'])."
        )


def load_position(state: Mapping[str, Any], own_limits: Sequence[tuple[object, Limit]]) -> Position:
    """`own_limits` pairs this run's limits with their saved form, since a function cannot be read from a state."""
    stops = []
    try:
        for at, world_size, workers, steps in state["history"]:
            saved_limits, oversize, tail, step_multiple, buffer_bytes = state["settings"][at]
            limits = tuple(_limit(saved, own_limits) for saved in saved_limits)
            if not limits:
                raise damaged_state("settings with no limit")
            budget = Budget(limits, oversize, world_size, tail, step_multiple, buffer_bytes)
            stops.append(Stop(budget, whole("workers", workers), whole("steps", steps)))
        epoch, step, number = (whole(name, state[name], 0) for name in ("epoch", "step", "pass"))
    except OptionError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise damaged_state(error) from error
    if len(stops) > _MOST_STOPS:
        raise OptionError(f"This state has over {_MOST_STOPS:,} changes of settings. Start the next epoch.")
    for stop in stops:
        if stop.budget.world_size * max(stop.workers, stop.budget.step_multiple) > _MOST_READERS:
            raise damaged_state(f"{stop.budget.world_size:,} ranks of {stop.workers:,} workers")
    return Position(epoch, step, number, tuple(stops))


def _limit(saved: Any, own_limits: Sequence[tuple[object, Limit]]) -> Limit:
    for own_saved, own in own_limits:
        if own_saved == saved:
            return own
    if isinstance(saved, int):
        raise OptionError(
            "This state was saved under a limit function or large bucket table that this dataset lacks. "
            "Keep it in limits= until the epoch ends, and add the tighter limit beside it."
        )
    return load_limit(saved)
