"""Runs one job for each shard: in this process, in a pool of them, or on a Ray cluster."""

import itertools
import multiprocessing
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import TypeVar

from streambatch.errors import Error, need, whole
from streambatch.storage.cores import usable_cores

Item = TypeVar("Item")
Promise = TypeVar("Promise")
Result = TypeVar("Result")

_MOST_JOBS = 32  # Unless the user asks for more.


def _exit_with_parent() -> None:
    """A worker that outlived a killed parent would write beside the next run."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _start_worker() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.environ["OMP_NUM_THREADS"] = "1"
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)


def _in_order(
    submit: Callable[[Item], Promise], wait: Callable[[Promise], Result], work: Iterable[Item], ahead: int
) -> Iterator[Result]:
    promised: deque[Promise] = deque()
    for item in work:
        promised.append(submit(item))
        if len(promised) > ahead:
            yield wait(promised.popleft())
    while promised:
        yield wait(promised.popleft())


def _call(job: Callable[[Item], Result], item: Item) -> Result:
    return job(item)


def _on_ray(job: Callable[[Item], Result], work: Iterable[Item], address: str) -> Iterator[Result]:
    ray = need("ray", "ray")
    try:
        if not ray.is_initialized():
            ray.init(address, logging_level="ERROR")
    except ConnectionError as error:
        raise Error(f"Cannot reach the Ray cluster {address!r}: {error}") from error
    task = ray.remote(scheduling_strategy="SPREAD")(_call)
    cores = int(ray.cluster_resources().get("CPU", 1))
    try:
        yield from _in_order(partial(task.remote, job), ray.get, work, ahead=2 * cores)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None


def _in_pool(job: Callable[[Item], Result], work: Iterable[Item], processes: int) -> Iterator[Result]:
    pool = ProcessPoolExecutor(processes, initializer=_start_worker)
    try:
        yield from _in_order(lambda item: pool.submit(job, item), Future.result, work, ahead=processes + 1)
    except BrokenProcessPool as error:
        raise Error(
            "A worker process was killed, perhaps for lack of memory. Run it again with fewer --jobs."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _drained(items: deque[Item]) -> Iterator[Item]:
    """Lets go of each item as it is handed on."""
    while items:
        yield items.popleft()


def run_jobs(
    job: Callable[[Item], Result], work: Iterable[Item], *, jobs: int | None = None, ray: str | None = None
) -> Iterator[Result]:
    """The results in order. Only a few items of `work` are held at a time."""
    if ray:
        yield from _on_ray(job, work, ray)
        return
    most = min(usable_cores(), _MOST_JOBS) if jobs is None else whole("--jobs", jobs)
    rest = iter(work)
    first = deque(itertools.islice(rest, most))
    processes = len(first)  # No more than there is work for.
    work = itertools.chain(_drained(first), rest)
    if processes < 2 or multiprocessing.current_process().daemon:  # A daemon may start no processes.
        yield from map(job, work)
    else:
        yield from _in_pool(job, work, processes)
