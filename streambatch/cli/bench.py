"""streambatch bench"""

import argparse
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from streambatch.cli.common import dataset_of, table
from streambatch.loading.dataset import indexed
from streambatch.loading.indexed import IndexedSupply
from streambatch.loading.loader import Loader
from streambatch.loading.supply import Worker
from streambatch.read.batch import Batch
from streambatch.read.failures import Failures
from streambatch.read.slots import Pool
from streambatch.read.window import Window

_REMEDIES = {
    "reading": "Use faster or nearer storage, a disk cache for remote shards (cache_bytes), or more workers.",
    "decoding": "Use more workers, or convert once to a cheaper form (--codec wav, --rate or --fbank).",
    "collating": "Copying is all that is left. Use more workers, or a smaller stored type.",
}


def throughput(batches: Iterable[Batch], seconds: float, rate: float | None) -> dict[str, Any]:
    began = time.perf_counter()
    first = 0.0
    count = rows = frames = padded = 0
    for batch in batches:
        first = first or time.perf_counter() - began
        count += 1
        rows += len(batch["keys"])
        lead_lens = next((value for name, value in batch.items() if name.endswith("_lens")), None)
        if lead_lens is not None:
            frames += int(lead_lens.sum())
            padded += int(lead_lens.max()) * len(lead_lens)
        if time.perf_counter() - began > seconds:
            break
    spent = time.perf_counter() - began
    return {
        "batches": count,
        "seconds": spent,
        "first_batch_seconds": first,
        "rows_per_second": rows / spent,
        "times_real_time": frames / rate / spent if rate else None,
        "padding": 1 - max(frames, 1) / max(padded, 1),
    }


def _timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _time_turn(window: Window, turn: int, pool: Pool) -> dict[str, float]:
    """The batch's bytes are fetched first, and then it is made from them."""

    def load() -> None:
        for lazy in window.buffer.loads(turn):
            lazy.warm()

    def read() -> None:
        for blob in window.buffer.local_ranges(turn):
            blob.view()

    fetch = _timed(load) + _timed(read)
    read_again = _timed(read)  # From the page cache, as making the batch does.
    make = _timed(lambda: window.batch(turn, pool, Failures(skip=False)))
    window.buffer.finish(turn)
    if window.decodes:
        return {"reading": max(fetch, read_again), "decoding": max(make - read_again, 0)}
    return {"reading": max(fetch - read_again, 0), "collating": make}


def _stages(supply: IndexedSupply, seconds: float) -> dict[str, float]:
    """Seconds in one thread."""
    pool = Pool(shared=False)
    spent = dict.fromkeys(_REMEDIES, 0.0)
    began = time.perf_counter()
    for window in supply.windows(supply.start(0, 0), Worker()):
        spent["collating"] += time.perf_counter() - began  # Opening the window.
        for turn in range(len(window.jobs)):
            for stage, took in _time_turn(window, turn, pool).items():
                spent[stage] += took
            if sum(spent.values()) > seconds:
                return spent
        began = time.perf_counter()
    return spent


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    limited = arguments.max_frames or arguments.max_duration or arguments.max_cuts
    dataset = dataset_of(arguments, **({} if limited else {"max_cuts": 32}))
    supply = indexed(dataset)
    stages = _stages(supply, arguments.seconds)
    rate = supply.recipe.axes[0].rate if supply.recipe.axes else None
    dataset.set_epoch(1)
    result = throughput(Loader(dataset, num_workers=arguments.workers), arguments.seconds, rate)
    parts = {stage: seconds / sum(stages.values()) for stage, seconds in stages.items()}
    limit = max(parts, key=lambda stage: parts[stage])
    return {**result, "workers": arguments.workers, "stages": parts, "limit": limit, "advice": _REMEDIES[limit]}


def speed_text(result: dict[str, Any]) -> str:
    real = f", {result['times_real_time']:,.0f}x real time" if result["times_real_time"] else ""
    return (
        f"{result['batches']:,} batches in {result['seconds']:.2f} s with {result['workers']} workers: "
        f"{result['rows_per_second']:,.0f} rows/s{real}, first batch after {result['first_batch_seconds']:.2f} s"
    )


def show(result: dict[str, Any]) -> Iterator[str]:
    yield speed_text(result)
    yield "\nWhere a worker's time goes"
    yield from table([(stage, f"{part:.0%}", "#" * round(part * 40)) for stage, part in result["stages"].items()])
    yield f"\nThe limit is {result['limit']}. {result['advice']}"
