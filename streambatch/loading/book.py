"""The ledger's record of passes, which all of a rank's processes share."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Choice:
    """A call of `set_epoch`. They are numbered from 1."""

    number: int = 0
    epoch: int = 0


@dataclass(frozen=True)
class Ticket:
    """One pass over the dataset."""

    number: int
    epoch: int
    workers: int
    choice: int  # The latest when it began. A later one outranks what this pass does.
    repeats: bool  # Whether it serves an epoch again that nobody asked for again.


@dataclass
class Crew:
    """The workers of one pass."""

    seed: int  # torch draws one for all the workers that it starts together.
    turn: int  # How many passes those have begun before.
    ticket: Ticket
    arrived: set[int] = field(default_factory=set)
    ended: set[int] = field(default_factory=set)


@dataclass
class Book:
    epoch: int = 0  # Running, left early, or next.
    served: bool = False  # Whether a pass has gone further into it than a look.
    choice: int = 0
    passes: int = 0
    warned: bool = False
    latest: Ticket | None = None  # The pass that `counts` describes.
    latest_is_look: bool = True
    crews: list[Crew] = field(default_factory=list)
    counts: dict[int, Counter[str]] = field(default_factory=dict)  # By ticket, for the passes that have any.

    def issue(self, epoch: int, workers: int, choice: int, *, repeats: bool) -> Ticket:
        self.passes += 1
        ticket = Ticket(self.passes, epoch, workers, choice, repeats)
        if self.latest_is_look:
            self.latest = ticket
        return ticket

    def crew_lacking(self, worker: int, seed: int, turn: int) -> Crew | None:
        """A program that seeds torch before each epoch gives every crew one seed, so only the newest can be meant."""
        for crew in reversed(self.crews):
            if crew.seed == seed and crew.turn == turn:
                return None if worker in crew.arrived else crew
        return None
