"""Serves batches in order, with threads and read-ahead where they pay, and deals with rows that cannot be read."""

import itertools
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple, TypeGuard

import torch

from streambatch.corpus.selection import refuse_many_failures
from streambatch.errors import ExampleError
from streambatch.read.batch import Batch
from streambatch.read.failures import Failures
from streambatch.read.setup import Reading
from streambatch.read.slots import Pool
from streambatch.read.window import Window
from streambatch.storage.transports import CONNECTIONS

log = logging.getLogger("streambatch")

_SEARCHED_ROWS = 1000  # For one that can stand in.
_THREAD_NAME = "streambatch"


class _Made(NamedTuple):
    batch: Batch | None  # None if no row was left.
    problems: list[str]  # What is wrong with the skipped rows.


class _Due(NamedTuple):
    window: Window
    turn: int
    future: Future[_Made] | None = None  # If a thread makes it.


def _confined_threads(count: int) -> ThreadPoolExecutor:
    """Threads in which torch starts none of its own. The setting is per thread, but also becomes the default."""
    default = torch.get_num_threads()
    pool = ThreadPoolExecutor(count, _THREAD_NAME)
    all_started = threading.Barrier(count)

    def confine(_: int) -> None:
        torch.get_num_threads()  # Makes torch set this thread up now, and not after the change.
        torch.set_num_threads(1)
        all_started.wait()

    list(pool.map(confine, range(count)))
    torch.set_num_threads(default)
    return pool


def _abandoned_at_exit(stack: ExitStack, pool: ThreadPoolExecutor) -> ThreadPoolExecutor:
    stack.callback(pool.shutdown, wait=False, cancel_futures=True)
    return pool


class Reader:
    """One process's loop over its windows."""

    def __init__(self, reading: Reading, pool: Pool, report: Callable[[Counter[str]], None]) -> None:
        self._reading = reading
        self._pool = pool
        self._report = report
        self._seen = 0
        self._failed = 0

    def _make(self, window: Window, turn: int) -> _Made:
        failures = Failures(skip=self._reading.skip)
        batch = window.batch(turn, self._pool, failures)
        return _Made(batch, [f"{window.describe(row)}: {error}" for row, error in failures.errors.items()])

    def _stand_in(self, window: Window, turn: int, problem: str) -> Batch:
        """Repeats some readable row, because a rank that loses a step would hang the others."""
        neighbours = window.setup.neighbours(window.jobs[turn])
        candidates = (job.stand_in(row) for job in neighbours for row in range(len(job)))
        for job in itertools.islice(candidates, _SEARCHED_ROWS):
            if batch := self._make(Window(window.setup, [job]), 0).batch:
                return batch
        raise ExampleError(f"No readable example was found to fill a step. The last failure was {problem}")

    def _deliver(self, due: _Due) -> Batch | None:
        window, turn, future = due
        batch, problems = future.result() if future else self._make(window, turn)
        window.buffer.finish(turn)
        if turn == 0:
            self._seen += len(window.rows)
        if not problems:
            return batch
        for problem in problems:
            log.warning("Skipping %s", problem)
        needs_stand_in = batch is None and self._reading.keeps_steps
        if not window.jobs[turn].repeated:
            self._failed += len(problems)
            refuse_many_failures(self._failed, self._seen, self._reading.max_error_rate, problems[-1])
            self._report(Counter(skipped=len(problems), repeated=int(needs_stand_in)))
        return self._stand_in(window, turn, problems[-1]) if needs_stand_in else batch

    def _next_window(self, windows: Iterator[Window], fetchers: ThreadPoolExecutor) -> Window | None:
        window = next(windows, None)
        if window and (window.buffer.remote or self._reading.threads > 1):
            for lazy in window.buffer.ahead():
                fetchers.submit(lazy.warm)  # A failure shows again when its batch asks for the same bytes.
        return window

    def _early_turn(self, window: Window) -> int | None:
        """The turn after which the next window is opened, if that should not wait for this one's end."""
        has_idle_threads = self._reading.threads > 1 and not window.heavy
        if not self._reading.looks_ahead or not (window.buffer.remote or has_idle_threads):
            return None
        return len(window.jobs) // 2 if window.heavy else 0

    def _turns(self, windows: Iterator[Window], fetchers: ThreadPoolExecutor) -> Iterator[_Due]:
        window = self._next_window(windows, fetchers)
        while window:
            upcoming = None
            early_turn = self._early_turn(window)
            for turn in range(len(window.jobs)):
                window.buffer.hint(turn)
                yield _Due(window, turn)
                if turn == early_turn:
                    upcoming = self._next_window(windows, fetchers)
            del window  # Or two would be held while the next one opens.
            window = upcoming or self._next_window(windows, fetchers)

    def _ready(self, turns: Iterator[_Due], stack: ExitStack) -> Iterator[_Due]:
        """The same turns. Those of heavy windows come late, so that threads make them meanwhile."""
        threads = self._reading.threads
        decoders = None
        pending = deque[_Due]()
        for due in turns:
            if threads > 1 and due.window.heavy:
                decoders = decoders or _abandoned_at_exit(stack, _confined_threads(threads))
                due = due._replace(future=decoders.submit(self._make, due.window, due.turn))
            pending.append(due)
            del due
            while pending and (pending[0].future is None or len(pending) > threads):
                yield pending.popleft()
        while pending:
            yield pending.popleft()

    def batches(self, windows: Iterator[Window], *, remote: bool) -> Generator[Batch, None, None]:
        with ExitStack() as stack:
            count = CONNECTIONS if remote else max(self._reading.threads - 1, 1)
            fetchers = _abandoned_at_exit(stack, ThreadPoolExecutor(count, _THREAD_NAME))
            # Neither `map` nor `filter` holds on to a batch, whose slot could then not be filled again.
            yield from filter(_is_batch, map(self._deliver, self._ready(self._turns(windows, fetchers), stack)))


def _is_batch(batch: Batch | None) -> TypeGuard[Batch]:
    return batch is not None
