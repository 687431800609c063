"""Runs one job for each shard: in this process, in a pool of them, or on a Ray cluster."""

import itertools
import multiprocessing
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from streambatch.errors import Error, need, whole

T = TypeVar("T")


def _start_worker() -> None:
    def watch() -> None:  # A worker that outlived a killed parent would write beside the next run.
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    os.environ["OMP_NUM_THREADS"] = "1"
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)


def _in_order(submit: Callable[[Any], Any], wait: Callable[[Any], T], work: Iterable[Any], ahead: int) -> Iterator[T]:
    pending: deque[Any] = deque()
    for item in work:
        pending.append(submit(item))
        if len(pending) > ahead:
            yield wait(pending.popleft())
    while pending:
        yield wait(pending.popleft())


def _on_ray(job: Callable[[Any], T], work: Iterable[Any], address: str) -> Iterator[T]:
    ray = need("ray", "ray")
    try:
        if not ray.is_initialized():
            ray.init(address, logging_level="ERROR")
    except ConnectionError as error:
        raise Error(f"Cannot reach the Ray cluster {address!r}: {error}") from error
    task = ray.remote(scheduling_strategy="SPREAD")(_call)
    try:
        yield from _in_order(
            lambda item: task.remote(job, item), ray.get, work, 2 * int(ray.cluster_resources().get("CPU", 1))
        )
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None


def _call(job: Callable[[Any], T], item: Any) -> T:
    return job(item)


def run_jobs(
    job: Callable[[Any], T], work: Iterable[Any], *, jobs: int | None = None, ray: str | None = None
) -> Iterator[T]:
    """The results in order. Only a few items of `work` are held at a time."""
    if ray:
        yield from _on_ray(job, work, ray)
        return
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    work = iter(work)
    first = list(itertools.islice(work, min(usable, 32) if jobs is None else whole("--jobs", jobs)))
    count, work = len(first), itertools.chain((first.pop(0) for _ in range(len(first))), work)
    if count < 2 or multiprocessing.current_process().daemon:
        yield from map(job, work)
        return
    pool = ProcessPoolExecutor(count, initializer=_start_worker)
    try:
        yield from _in_order(lambda item: pool.submit(job, item), lambda future: future.result(), work, count + 1)
    except BrokenProcessPool as error:
        raise Error(
            "A worker process was killed, perhaps for lack of memory. Run it again with fewer --jobs."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)
