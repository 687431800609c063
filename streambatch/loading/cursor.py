"""A Loader's position, and how passes move it."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from streambatch.errors import Error, whole
from streambatch.loading.book import Ticket
from streambatch.loading.ledger import Ledger
from streambatch.loading.ranks import RankGuard
from streambatch.loading.supply import Supply
from streambatch.plan.position import Position


def _gone() -> None:
    return None


@dataclass(eq=False)
class Run:
    """How far one pass has come."""

    start: Position
    ticket: Ticket
    steps: int | None  # From `start` to the end of the epoch, if that is known.
    iterator: Callable[[], object]  # A weak reference. Once it is dead, the pass was left for good.
    jumps: int  # The cursor's when it began. After another jump, this pass no longer moves the cursor.
    taken: int = 0
    ended: bool = False
    failed: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no iterator."""
        return {**vars(self), "iterator": _gone}

    @property
    def took_all(self) -> bool:
        """One batch is only a look even if the epoch has no more, until the caller asks for another."""
        return self.ended or (self.taken > 1 and self.taken == self.steps)

    @property
    def is_look(self) -> bool:
        return self.taken <= 1 and not self.ended

    @property
    def may_go_on(self) -> bool:
        return not self.ended and not self.failed and self.iterator() is not None


class Cursor:
    """The position is that of the pass which took a batch last, except that a look never displaces a running pass."""

    def __init__(self, supply: Supply, guard: RankGuard, ledger: Ledger, workers: int) -> None:
        self._supply = supply
        self._guard = guard
        self._ledger = ledger
        self.workers = workers
        epoch, served = ledger.upcoming()
        self._start = supply.start(epoch, workers)  # Of the present pass, or of the next if there is none.
        self._served = served  # Whether a pass from there has been more than a look.
        self._run: Run | None = None
        self._counted: Run | None = None  # The pass that `counts` describes.
        self._jumps = 0
        self._choice = ledger.choice  # The dataset's, as last seen.
        self._chosen = ledger.choice.number > 0

    def _follow_dataset(self) -> None:
        if self._choice != self._ledger.choice:
            self._choice = self._ledger.choice
            self._choose(self._choice.epoch)

    def _choose(self, epoch: int) -> None:
        self._chosen = True
        self._served = False
        if epoch != self._start.epoch:
            self._jump(self._supply.start(epoch, self.workers, self._start))

    def _jump(self, position: Position) -> None:
        self._start = position
        self._served = False
        self._run = None
        self._jumps += 1

    def set_epoch(self, epoch: int) -> None:
        self._guard.check()
        self._follow_dataset()
        self._choose(whole("epoch", epoch, 0))
        self._supply.prepare(self._start, self.workers)

    def load(self, state: Mapping[str, Any]) -> None:
        self._follow_dataset()
        self._jump(self._supply.resume(state))

    def start(self) -> Position:
        """Where the present pass started, or else the next will."""
        self._follow_dataset()
        return self._start

    def position(self) -> Position:
        """After the last batch that was handed out."""
        start = self.start()
        return self._supply.advance(start, self.workers, self._run.taken) if self._run else start

    def counts(self) -> Counter[str]:
        start = self.start()
        run = self._counted
        if run is None:
            return self._supply.counts(start, self.workers)
        if run.jumps == self._jumps:
            start = run.start
        return self._ledger.counts(run.ticket) + self._supply.counts(start, self.workers)

    def _after(self, start: Position) -> Position:
        return self._supply.start(start.epoch + 1, self.workers, start)

    def begin(self, iterator: object) -> Run:
        """A new pass. It moves nothing until it takes a batch."""
        self._guard.check()  # Persistent workers cannot see what has changed here since they started.
        start = self.start()
        repeats = self._served
        took_all = self._run is not None and self._run.took_all  # The caller never asked for one more.
        if self._served and (took_all or self._ledger.moves_on(chosen=self._chosen)):
            start = self._after(start)
            repeats = False
        self._supply.prepare(start, self.workers)
        ticket = self._ledger.issue(start.epoch, self.workers, repeats=repeats)
        return Run(start, ticket, self._supply.left(start, self.workers), weakref.ref(iterator), self._jumps)

    def took(self, run: Run) -> None:
        was_look = run.is_look
        run.taken += 1
        if was_look and not run.is_look:
            self._ledger.went_on(run.ticket)
        if run.took_all:
            self._ledger.finished(run.ticket)
        if not run.is_look or self._counted is None or self._counted.is_look:
            self._counted = run
        self._follow_dataset()
        if run.jumps != self._jumps:
            return
        if run is not self._run:
            running = self._run is not None and self._run.may_go_on and not self._run.is_look
            if running and run.taken == 1:
                return
            self._start = run.start
            self._run = run
            self._served = run.ticket.repeats or not run.is_look
        elif was_look and not run.is_look:
            self._served = True

    def end(self, run: Run) -> None:
        if run.steps is not None and run.taken < run.steps:
            raise Error(
                f"The epoch ended {run.steps - run.taken} step(s) early. "
                "Does a collate_fn or worker_init_fn swallow batches?"
            )
        if run.is_look:
            self._ledger.went_on(run.ticket)
        run.ended = True
        self._ledger.finished(run.ticket)
        self._counted = run
        self._follow_dataset()
        if run.jumps == self._jumps:
            self._start = self._after(run.start)
            self._served = False
            self._run = None
