"""Timing, and the loaders that people write by hand around webdataset and pyarrow."""

import io
import itertools
import multiprocessing
import os
import time

import numpy as np
import pyarrow.parquet as pq
import soundfile
import torch
import webdataset
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


def forked(work):
    """The result of `work` in a process of its own, so that no contender inherits another's memory."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=lambda: theirs.send(work()))
    process.start()
    theirs.close()
    result = ours.recv()
    process.join()
    return result


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def warm(*folders):
    for path in (path for folder in folders for path in folder.iterdir()):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def chill(folder):
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def drain(batches):
    """Touches every page of every batch's first tensor."""
    for batch in batches:
        values = batch.values() if isinstance(batch, dict) else batch
        next(value for value in values if isinstance(value, torch.Tensor)).reshape(-1)[::1024].sum()


def epoch(make, workers, *folders, repeats=2, loader=DataLoader):
    """The best seconds for building a dataset and reading it once, from a warm page cache."""
    warm(*folders)
    return min(
        forked(lambda: seconds(lambda: drain(loader(make(), batch_size=None, num_workers=workers))))
        for _ in range(repeats)
    )


class HandBatched(IterableDataset):
    """Sorts a buffer of arrays by length, cuts it at a frame budget, and pads."""

    def __init__(self, arrays, budget, buffer=1000):
        self.arrays = arrays
        self.budget = budget
        self.buffer = buffer

    def __iter__(self):
        arrays = iter(self.arrays())
        while held := sorted(itertools.islice(arrays, self.buffer), key=len, reverse=True):
            at = 0
            while at < len(held):
                rows = held[at : at + max(self.budget // len(held[at]), 1)]
                at += len(rows)
                yield (
                    torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, rows)), batch_first=True),
                    torch.tensor(list(map(len, rows))),
                )


def decode_audio(data):
    return soundfile.read(io.BytesIO(data), dtype="float32")[0]


def from_tar(shards, member):
    decode = (lambda data: np.load(io.BytesIO(data))) if member.endswith("npy") else decode_audio
    shards = shards if isinstance(shards, list) else sorted(map(str, shards.glob("*.tar")))
    return lambda: (
        decode(sample[member]) for sample in webdataset.WebDataset(shards, shardshuffle=100, empty_check=False)
    )


def from_parquet(folder, column):
    def arrays():
        info = get_worker_info()
        for path in sorted(folder.glob("*.parquet"))[info.id if info else 0 :: info.num_workers if info else 1]:
            for batch in pq.ParquetFile(path, pre_buffer=False).iter_batches(
                200 if "token" not in folder.name else 10_000, columns=[column]
            ):
                if column == "audio":
                    yield from map(decode_audio, batch[0].field("bytes").to_pylist())
                    continue
                values = batch[0].flatten()
                ends = batch[0].offsets.to_numpy()
                values = (
                    values.flatten().to_numpy().reshape(len(values), -1)
                    if hasattr(values, "flatten")
                    else values.to_numpy()
                )
                yield from np.split(values, ends[1:-1] - ends[0])

    return arrays
