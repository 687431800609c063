"""streambatch bench"""

import argparse
import time
from collections.abc import Iterable, Iterator
from typing import Any

from streambatch.cli.common import dataset_of, table
from streambatch.loading.dataset import BatchDataset
from streambatch.loading.loader import Loader
from streambatch.read.batch import Batch
from streambatch.read.failures import Failures, RowError
from streambatch.read.share import Share
from streambatch.read.slots import Pool

_REMEDIES = {
    "reading": "Use faster or nearer storage, a disk cache for remote shards (cache_bytes), or more workers.",
    "decoding": "Use more workers, or convert once to a cheaper form (--codec wav, --rate or --fbank).",
    "collating": "Copying is all that is left. Use more workers, or a smaller stored type.",
}


def throughput(batches: Iterable[Batch], seconds: float, rate: float | None) -> dict[str, Any]:
    began, first, count, rows, frames, padded = time.perf_counter(), 0.0, 0, 0, 0, 0
    for batch in batches:
        first, count, rows = first or time.perf_counter() - began, count + 1, rows + len(batch["keys"])
        if lens := [value for name, value in batch.items() if name.endswith("_lens")]:
            frames, padded = frames + int(lens[0].sum()), padded + int(lens[0].max()) * len(lens[0])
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


def _timed(work: Iterable[object]) -> float:
    began = time.perf_counter()
    for _ in work:
        pass
    return time.perf_counter() - began


def _stages(dataset: BatchDataset, seconds: float) -> dict[str, float]:
    """Seconds in one thread. Each batch's bytes are fetched first, and then the batch is made from them."""
    epochs, pool, spent = dataset.indexed(""), Pool(shared=False), dict.fromkeys(_REMEDIES, 0.0)
    for assignment in epochs.assignments(epochs.position(0, None, 0), 0, 0, 0):
        began = time.perf_counter()
        share = Share(assignment, provenance=False)
        spent["collating"] += time.perf_counter() - began
        for turn in range(len(assignment.jobs)):
            loads, ranges = share.buffer.due(turn)
            fetch = _timed(lazy.warm() for lazy in loads) + _timed(blob.view() for blob in ranges)  # type: ignore[func-returns-value]
            warm = _timed(blob.view() for blob in ranges)  # Making the batch reads them from the page cache again.
            try:
                make = _timed(share.batch(turn, pool, Failures(skip=False)) for _ in range(1))
            except RowError as failure:
                raise share.explained(failure) from None
            share.buffer.finish(turn)
            spent["reading"] += max(fetch - warm, 0) + warm * share.decodes
            spent["decoding" if share.decodes else "collating"] += max(make - warm * share.decodes, 0)
            if sum(spent.values()) > seconds:
                return spent
    return spent


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    limited = arguments.max_frames or arguments.max_duration or arguments.max_cuts
    dataset = dataset_of(arguments, **({} if limited else {"max_cuts": 32}))
    stages, axes = _stages(dataset, arguments.seconds), dataset.indexed("").recipe.axes
    dataset.set_epoch(1)
    result = throughput(
        Loader(dataset, num_workers=arguments.workers), arguments.seconds, axes[0].rate if axes else None
    )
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
