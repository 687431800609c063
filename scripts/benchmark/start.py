"""Starting: the first batch, an epoch that must index first, a cold page cache, and a worker's private memory."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

from torch.utils.data import DataLoader

import streambatch as sb
from scripts.benchmark.timing import HandBatched, chill, drain, epoch, forked, from_tar, seconds, warm

COLUMNS = (
    "data",
    "first batch",
    "first epoch, with indexing",
    "webdataset",
    "cold",
    "webdataset, cold",
    "worker MB over idle, epochs 1 and 20",
)


def private_mb(_=None):
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) // 1024


def memory(make):
    idle = next(iter(DataLoader([0], num_workers=1, collate_fn=private_mb)))
    loader = sb.Loader(
        make(), num_workers=1, persistent_workers=True, collate_fn=lambda batch: sb.Batch(batch, mb=private_mb())
    )
    peaks = [max(batch["mb"] for batch in loader) - idle for _ in range(20)]
    return f"{peaks[0]} and {peaks[-1]}"


def measure(make_folder, member, budget):
    folder = make_folder()
    ours = partial(
        sb.BatchDataset, fields={"x": (sb.Array if "npy" in member else sb.Audio)(member)}, max_frames=budget
    )
    peer = partial(HandBatched, from_tar(folder, member), budget)
    with tempfile.TemporaryDirectory(dir=folder.parent) as bare:
        for path in folder.glob("*.tar"):
            Path(bare, path.name).hardlink_to(path)
        unindexed = epoch(
            lambda: shutil.rmtree(f"{bare}/cache", ignore_errors=True) or ours(bare, cache_dir=f"{bare}/cache"),
            2,
            folder,
        )

    def first():
        held = []
        return seconds(
            lambda: (
                held.append(batches := iter(DataLoader(ours(folder), batch_size=None, num_workers=2))) or next(batches)
            )
        )

    def cold(make):
        chill(folder)
        return forked(lambda: seconds(lambda: drain(DataLoader(make(), batch_size=None, num_workers=2))))

    colds = [min(cold(make) for _ in range(2)) for make in (partial(ours, folder), peer)]
    warm(folder)
    return (
        min(forked(first) for _ in range(2)),
        unindexed,
        min(epoch(peer, workers, folder, repeats=1) for workers in (0, 2)),
        *colds,
        forked(lambda: memory(partial(ours, folder))),
    )


def rows(corpora):
    yield "features", partial(measure, partial(corpora.features, "read"), "x.npy", 40_000)
    yield "FLAC", partial(measure, partial(corpora.audio, "read"), "flac", 3_200_000)
