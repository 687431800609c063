"""One process's pass over a dataset."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from streambatch.errors import Error
from streambatch.loading.book import Ticket
from streambatch.loading.ledger import Ledger
from streambatch.loading.ranks import RankGuard
from streambatch.loading.supply import Supply, Worker
from streambatch.plan.position import Position
from streambatch.read.batch import Batch
from streambatch.read.exiting import closed_at_exit

_PREFETCHED = 2  # The batches that a DataLoader asks of each worker in advance, by default.


class BatchIterator(Iterator[Batch]):
    """The batches of one worker, or of the main process. All work waits for the first `next`, because an error in
    `__iter__` kills a persistent worker.

    With a `state`, a Loader has set the position, and also tells the ledger how far the pass got.
    """

    def __init__(
        self, supply: Supply, guard: RankGuard, ledger: Ledger, ticket: Ticket, state: Mapping[str, Any] | None
    ) -> None:
        self._supply = supply
        self._guard = guard
        self._ledger = ledger
        self._ticket = ticket
        self._state = state
        self._worker = Worker.here()
        self._served = 0
        self._is_look = True
        self._ended = False
        self._batches: Generator[Batch, None, None] | None = None
        self._failure: Exception | None = None

    @cached_property
    def _start(self) -> Position:
        if self._state is None:
            return self._supply.start(self._ticket.epoch, self._worker.count)
        return self._supply.load(self._state)

    def __next__(self) -> Batch:
        if self._failure:
            raise self._failure  # Ending instead would let a caller that goes on lose this worker's data unawares.
        try:
            batch = self._next()
        except Exception as error:
            self._failure = error
            raise
        if self._state is None:
            self._tell_ledger(ended=batch is None)
        if batch is None:
            raise StopIteration
        self._served += 1
        return batch

    def _next(self) -> Batch | None:
        if self._batches is None:
            self._guard.check()
            report = partial(self._ledger.report, self._ticket)
            self._batches = closed_at_exit(self._supply.batches(self._start, self._worker, report))
        return next(self._batches, None)

    def _tell_ledger(self, *, ended: bool) -> None:
        # A worker sees only what is asked of it. For a look, that is the first step and what is prefetched.
        step = self._served * self._worker.lanes + self._worker.number
        if self._is_look and step > _PREFETCHED * self._worker.count:
            self._is_look = False
            self._ledger.went_on(self._ticket)
        if ended and not self._ended:
            self._ended = True
            self._ledger.ended(self._ticket, self._worker)

    def state_dict(self) -> dict[str, Any]:
        """For torchdata: a Loader's state, as it would be once all workers have served as much as this one."""
        workers = self._worker.count
        steps = self._served * self._worker.lanes
        left = self._supply.left(self._start, workers)
        if left is not None:
            steps = min(steps, left)
        return self._supply.save_worker(self._supply.advance(self._start, workers, steps))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._batches = None
        self._failure = None
        self._served = 0
        self._ended = False
        try:
            self._start = self._supply.resume_worker(state, self._worker)
        except Error as error:  # Raised with the first batch, since raising here would kill a worker.
            self._failure = error
            return
        self._ticket = replace(self._ticket, epoch=self._start.epoch, repeats=False)
        self._ledger.resumed(self._ticket)
