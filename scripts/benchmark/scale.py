"""One of 1,024 ranks with two workers on a very large corpus, whose shards are links to one of 5,000 examples.

Seconds count from building the dataset, with the index built but no plan cached.
"""

import shutil
import time
from functools import partial
from pathlib import Path

import numpy as np

import streambatch as sb
from scripts.benchmark.timing import forked
from streambatch.loading.dataset import indexed

COLUMNS = (
    "examples",
    "`len()`",
    "first batch",
    "private MB, main and worker",
    "resume at 99%",
    "at 50% on 512 ranks",
    "next epoch's first batch",
)


def anonymous_mb(_=None):
    return (
        int(next(line for line in Path("/proc/self/status").read_text().splitlines() if "RssAnon" in line).split()[1])
        // 1024
    )


def measure(corpora, shards):
    lengths = np.random.default_rng(corpora.seed).triangular(200, 1500, 2000, 5000).astype(int)
    one = corpora.made("scale-shard", lambda out: sb.write(({"x": np.zeros(n, np.float32)} for n in lengths), out))

    def link(out):
        for number in range(shards):
            (out / f"{number}.tar").symlink_to(one / "00000.tar")
            (out / f".{number}.tar.sbindex").symlink_to(one / ".00000.tar.sbindex")

    folder = corpora.made(f"scale-{shards}", link)
    cache = folder.with_name(f"{folder.name}-cache")

    def loader(world_size=1024):
        dataset = sb.BatchDataset(
            folder, {"x": sb.Array()}, max_frames=20_000, rank=300, world_size=world_size, cache_dir=cache
        )
        return sb.Loader(dataset, num_workers=2, collate_fn=anonymous_mb)

    def start(state=None, world_size=1024):
        began = time.perf_counter()
        base = anonymous_mb()
        own = loader(world_size)
        if state:
            own.load_state_dict(state)
        steps = len(own)
        counted = time.perf_counter() - began
        worker = next(batches := iter(own))
        first = time.perf_counter() - began
        memory = f"{anonymous_mb() - base} and {worker - base}"
        del batches
        schedule = indexed(own.dataset).schedule
        states = [
            schedule.save(schedule.advance(schedule.start(0, None, 2), 2, int(steps * part))) for part in (0.99, 0.5)
        ]
        began = time.perf_counter()
        own.set_epoch(1)
        batches = iter(own)
        next(batches)
        return counted, first, memory, time.perf_counter() - began, states

    def fresh(*arguments):
        shutil.rmtree(cache / "plans", ignore_errors=True)
        return forked(lambda: start(*arguments))

    forked(lambda: len(loader()))
    counted, first, memory, later, (late, half) = fresh()
    return counted, first, memory, fresh(late)[1], fresh(half, 512)[1], later


def rows(corpora):
    for shards in (2000, 20_000):
        yield f"{shards // 200} million in {shards:,} shards", partial(measure, corpora, shards)
