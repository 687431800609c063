"""A place in the training, and its stored form: a loader state."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from streambatch.errors import OptionError, whole
from streambatch.plan.cut import Limits
from streambatch.plan.integers import seed_of
from streambatch.plan.limits import Limit, load_limit, save_limit
from streambatch.plan.recipe import Budget
from streambatch.plan.rows import Axis, Rows
from streambatch.plan.table import Held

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


class Holding(NamedTuple):
    """Some shards of a source."""

    source: int
    held: Held


@dataclass(frozen=True)
class Position:
    """A place between two steps. It is the same on every rank, unless each has examples of its own."""

    epoch: int
    step: int  # Steps taken in the epoch.
    number: int  # The pass.


@dataclass(frozen=True)
class LapPosition(Position):
    """In a pass that is one lap through all sources."""

    stops: tuple[Stop, ...] = ()  # How that pass has been read so far.
    holdings: tuple[Holding, ...] = ()  # What that pass goes through, if shards have been added since it began.
    is_version1: bool = False  # Whether release 0.1.0 began that pass.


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


@contextlib.contextmanager
def reading_state() -> Iterator[None]:
    """What goes wrong while a state is taken apart is its damage."""
    try:
        yield
    except OptionError:
        raise
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise damaged_state(error) from error


def other_data(differences: str) -> OptionError:
    return OptionError(
        f"This state belongs to other data or options. It differs in: {differences}. "
        "Restore those, or start the epoch afresh with set_epoch(state['epoch'])."
    )


def refuse_differences(differences: Sequence[str]) -> None:
    if differences:
        raise other_data(", ".join(differences))


def check_state(state: Mapping[str, Any], fingerprint: Mapping[str, str], *, endless: bool, is_mix: bool) -> None:
    """Raises unless this run has kept all options that a resumed run must."""
    state_version(state)
    saved = state.get("data")
    if not isinstance(saved, Mapping) or "sources" not in state:
        refuse_differences(["the examples"])
    elif ("mix" in state) != is_mix:
        refuse_differences(["the use of weights, which a mix must have from its start"])
    else:
        differences = [str(name) for name in {**fingerprint, **saved} if saved.get(name) != fingerprint.get(name)]
        if state.get("endless") != endless:
            differences.append("the use of epoch_steps")
        refuse_differences(differences)


def cannot_share(cause: str) -> OptionError:
    return OptionError(
        f"This state cannot go on here: {cause}. With tail='examples' on several ranks, a pass resumes only from "
        "each rank's own state, with that tail and the same ranks and sources. Restore those, or start the epoch "
        "afresh with set_epoch(state['epoch'])."
    )


def _whose(share: Sequence[int] | None) -> str:
    return "all examples" if share is None else f"the examples of rank {share[0]} of {share[1]}"


def check_share(state: Mapping[str, Any], share: list[int] | None) -> None:
    """`share` is this rank and the number of ranks, if each has examples of its own."""
    if state["history"] and state.get("share") != share:
        raise cannot_share(f"its pass goes through {_whose(state.get('share'))}, and this one through {_whose(share)}")


def saved_limit(limit: Limit, axes: Sequence[Axis], sample: Rows) -> object:
    """As JSON data. One that cannot be written down is known by what it does to a sample of the rows."""
    if saved := save_limit(limit):
        return saved
    return seed_of(Limits([limit], axes).capacity(sample.length, sample.rate).tolist()) >> 32


def save_settings(settings: list[object], budget: Budget, saved_limits: Sequence[object]) -> int:
    """The number of a budget, but for its ranks, among a state's `settings`. It is added if it is new."""
    entry = [saved_limits, budget.oversize, budget.tail, budget.step_multiple, budget.buffer_bytes]
    if entry not in settings:
        settings.append(entry)
    return settings.index(entry)


def load_stop(state: Mapping[str, Any], saved: Sequence[Any], own_limits: Sequence[tuple[object, Limit]]) -> Stop:
    """`own_limits` pairs this run's limits with their saved form, since a function cannot be read from a state."""
    at, world_size, workers, steps = saved
    saved_limits, oversize, tail, step_multiple, buffer_bytes = state["settings"][at]
    limits = tuple(_limit(limit, own_limits) for limit in saved_limits)
    if not limits:
        raise damaged_state("settings with no limit")
    budget = Budget(limits, oversize, world_size, tail, step_multiple, buffer_bytes)
    stop = Stop(budget, whole("workers", workers), whole("steps", steps))
    if budget.world_size * max(stop.workers, budget.step_multiple) > _MOST_READERS:
        raise damaged_state(f"{budget.world_size:,} ranks of {stop.workers:,} workers")
    return stop


def refuse_long_history(history: Sequence[object]) -> None:
    if len(history) > _MOST_STOPS:
        raise OptionError(f"This state has over {_MOST_STOPS:,} changes of settings. Start the next epoch.")


def save_place(position: Position) -> dict[str, Any]:
    return {"epoch": position.epoch, "step": position.step, "pass": position.number}


def load_place(state: Mapping[str, Any]) -> tuple[int, int, int]:
    """The epoch, the step and the pass."""
    epoch, step, number = (whole(name, state[name], 0) for name in ("epoch", "step", "pass"))
    return epoch, step, number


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
