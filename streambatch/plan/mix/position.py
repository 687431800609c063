"""Where each source of a mix stands."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from streambatch.plan.position import Position
from streambatch.plan.recipe import Budget
from streambatch.plan.rows import Rows
from streambatch.plan.series import Grain
from streambatch.plan.table import Held


class Strand(NamedTuple):
    """Some shards of a source in a lap that has begun. Shards that are added meanwhile get a strand of their own."""

    held: Held
    grain: Grain
    offset: int  # The rows that have been taken.


class Waiting(NamedTuple):
    """The last so many of a source's rows that a stopped pass had not served."""

    progress: "Progress"
    rows: int


@dataclass(frozen=True, kw_only=True)
class Member:
    """A source's next rows are those that wait, then the rest of its strands, and then lap after lap."""

    source: int
    held: Held  # The shards that it has had so far.
    seed: int
    weight: float = 0
    credit: float = 0  # What it is owed, since rows come whole.
    lap: int = 0
    strands: tuple[Strand, ...] = ()  # With none, the lap has not begun.
    waiting: tuple[Waiting, ...] = ()

    @property
    def waiting_rows(self) -> int:
        return sum(own.rows for own in self.waiting)


def active(members: Iterable[Member]) -> tuple[Member, ...]:
    """Those with a weight."""
    return tuple(member for member in members if member.weight)


@dataclass(frozen=True)
class Stage:
    """All that decides one pass. Its members are those with a weight."""

    number: int
    members: tuple[Member, ...]
    budget: Budget
    most_steps: int


@dataclass(eq=False)
class Progress:
    """A pass as far as it was read."""

    stage: Stage
    workers: int
    steps: int
    unserved: dict[int, Rows] | None = field(default=None, repr=False)  # By source, once it has been replayed.

    @property
    def earlier(self) -> list["Progress"]:
        """The stopped passes whose rows this one began with."""
        return [waiting.progress for member in self.stage.members for waiting in member.waiting]


def in_order(roots: list[Progress]) -> list[Progress]:
    """These and all that they rest on, the earliest first."""
    found = set(roots)
    pending = list(roots)
    while pending:
        new = set(pending.pop().earlier) - found
        found |= new
        pending += new
    return sorted(found, key=lambda progress: progress.stage.number)


@dataclass(frozen=True, kw_only=True)
class MixPosition(Position):
    members: tuple[Member, ...]  # As they stood when the pass began.
    end_step: int  # Of the epoch.
    whole_steps: int  # Those of a whole epoch, under the settings that `end_step` holds for.
    progress: Progress | None = None  # None between two passes.
    skipped: int = 0  # The rows of this epoch that were passed over, because a source is gone.
