"""Serves batches in order, with threads and read-ahead where they pay, and deals with rows that cannot be read."""

import itertools
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from streambatch.corpus.corpus import too_many
from streambatch.errors import ExampleError
from streambatch.read.batch import Batch
from streambatch.read.failures import Failures, RowError
from streambatch.read.share import Assignment, Share
from streambatch.read.slots import Pool
from streambatch.storage.transports import CONNECTIONS

log = logging.getLogger("streambatch")

_SEARCHED_ROWS = 1000  # For one that can stand in.

Made = tuple[Batch | None, list[str]]  # A batch, unless no row was left, and what is wrong with the skipped rows.


@dataclass(frozen=True)
class Reading:
    """The options that decide how batches are read, but not what they hold."""

    skip: bool = False
    max_error_rate: float = 0.1
    provenance: bool = False
    threads: int = 1
    keeps_steps: bool = True  # Whether a batch that loses every row must be replaced.
    looks_ahead: bool = True  # Whether the next window may be asked for early.


def _decoders(threads: int) -> ThreadPoolExecutor:
    """Threads in which torch starts none of its own. The setting is per thread, but also becomes the default."""
    before, pool, ready = (
        torch.get_num_threads(),
        ThreadPoolExecutor(threads, "streambatch"),
        threading.Barrier(threads),
    )

    def confine(_: int) -> None:
        torch.get_num_threads()
        torch.set_num_threads(1)
        ready.wait()

    list(pool.map(confine, range(threads)))
    torch.set_num_threads(before)
    return pool


class Reader:
    def __init__(self, reading: Reading, pool: Pool, report: Callable[[Counter[str]], None]) -> None:
        self._reading, self._pool, self._report = reading, pool, report
        self._seen = self._failed = 0

    def _make(self, share: Share, turn: int) -> Made:
        failures = Failures(skip=self._reading.skip)
        try:
            batch = share.batch(turn, self._pool, failures)
        except RowError as failure:
            raise share.explained(failure) from failure.error.__cause__
        return batch, [f"{share.describe(row)}: {error}" for row, error in failures.errors.items()]

    def _stand_in(self, assignment: Assignment, turn: int, problem: str) -> Batch:
        """Repeats some readable row, because a rank that loses a step would hang the others."""
        rows = (job.stand_in(row) for job in assignment.neighbours(assignment.jobs[turn]) for row in range(len(job)))
        for job in itertools.islice(rows, _SEARCHED_ROWS):
            if batch := self._make(Share(replace(assignment, jobs=[job]), provenance=self._reading.provenance), 0)[0]:
                return batch
        raise ExampleError(f"No readable example was found to fill a step. The last failure was {problem}")

    def _deliver(self, share: Share, turn: int, made: Made) -> Batch | None:
        (batch, problems), job = made, share.assignment.jobs[turn]
        share.buffer.finish(turn)
        self._seen += len(share.rows) * (turn == 0)
        if problems:
            for problem in problems:
                log.warning("Skipping %s", problem)
            lost = 0 if job.repeated else len(problems)
            self._failed += lost
            too_many(self._failed, self._seen, self._reading.max_error_rate, problems[-1])
            replaced = batch is None and self._reading.keeps_steps
            self._report(Counter(skipped=lost, repeated=int(replaced and not job.repeated)))
            if replaced:
                return self._stand_in(share.assignment, turn, problems[-1])
        return batch

    def _turns(self, assignments: Iterable[Assignment], loaders: ThreadPoolExecutor) -> Iterator[tuple[Share, int]]:
        def open_share(assignment: Assignment) -> Share:
            share = Share(assignment, provenance=self._reading.provenance)
            if share.buffer.remote or self._reading.threads > 1:
                for lazy in share.buffer.ahead():
                    loaders.submit(lazy.warm)  # A failure shows again when its batch asks for the same bytes.
            return share

        shares = map(open_share, assignments)
        share = next(shares, None)
        while share:
            count, upcoming = len(share.assignment.jobs), None
            early = self._reading.looks_ahead and (
                share.buffer.remote or (self._reading.threads > 1 and not share.heavy)
            )
            for turn in range(count):
                share.buffer.hint(turn)
                yield share, turn
                if early and turn == (count // 2 if share.heavy else 0):
                    upcoming = next(shares, None)
            del share
            share = upcoming or next(shares, None)

    def batches(self, assignments: Iterable[Assignment], *, remote: bool) -> Generator[Batch, None, None]:
        threads, pending = self._reading.threads, deque[tuple[Share, int, Future[Made] | None]]()
        with ExitStack() as stack:

            def closing(pool: ThreadPoolExecutor) -> ThreadPoolExecutor:
                stack.callback(pool.shutdown, wait=False, cancel_futures=True)
                return pool

            loaders = closing(ThreadPoolExecutor(CONNECTIONS if remote else max(threads - 1, 1), "streambatch"))
            decoders = None
            for work in itertools.chain(self._turns(assignments, loaders), [None]):
                if work:
                    if threads > 1 and work[0].heavy:
                        decoders = decoders or closing(_decoders(threads))
                    pending.append((*work, decoders.submit(self._make, *work) if decoders and work[0].heavy else None))
                while pending and (not work or pending[0][2] is None or len(pending) > threads):
                    share, turn, future = pending.popleft()
                    batch = self._deliver(share, turn, future.result() if future else self._make(share, turn))
                    del share, future
                    if batch is not None:
                        yield batch
                    del batch
