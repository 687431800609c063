"""The configurations whose stored files and batches are pinned. This module must run on every pinned release."""

import hashlib
import json
from dataclasses import dataclass, field

import numpy as np
import torch

import streambatch as sb


def letters(text):
    return list(text.encode())


def doubled(example, rng):
    example["x"] = np.repeat(example["x"], 2, axis=0)


def by_square(longest):
    return 9000 // longest["x"] ** 2 + 1


@dataclass(frozen=True)
class Stint:
    """A part of an epoch, read under one topology."""

    steps: int
    world_size: int = 1
    workers: int = 0
    options: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    """`options(folder)` are the dataset's. The state is saved after `history`, and `resumed` finishes the epoch."""

    options: object
    history: tuple = (Stint(3),)
    resumed: Stint = Stint(0)
    computed: tuple = ()  # Entries whose floats may differ in their last bits, so that only their shapes are pinned.
    torchdata: bool = False


def features(corpus="own-tar", **options):
    return lambda folder: {"shards": folder / corpus, "max_frames": 150, "buffer_bytes": 6000, **options}


def audio(**options):
    return lambda folder: {"shards": folder / "audio", "max_duration": 0.5, "buffer_bytes": 12_000, **options}


def mix(folder):
    sources = [
        sb.Source(folder / "own-tar", 3, name="a", tags={"corpus": "a"}),
        sb.Source(folder / "own-parquet", 1, name="b", tags={"corpus": "b"}, where=lambda table: table["n"] % 4 > 0),
    ]
    return {"shards": sources, "max_frames": 150, "buffer_bytes": 6000}


def joined(folder):
    fields = {"x": sb.Array(), "text": sb.Text(), "ids": sb.Tokens("text", letters)}
    return features(fields=fields, join=folder / "new_text.jsonl")(folder)


LATER_ENTRIES = ("whole_lengths", "chunk_layout")  # Batches of 0.1.0 did not have them.
PADDED = {"x": sb.Array(pad_multiple=8, pad_value=-1), "y": sb.Array(pad_to=16, dtype="int64")}
RULES = [sb.limits.TotalFrames(140), sb.limits.Buckets([(12, 9), (40, 3)], fields="x"), by_square]
TOPOLOGIES = (Stint(2, 2, 2), Stint(1, 3, 0, {"max_frames": 90}), Stint(1, 1, 1))

CASES = {
    "tar": Case(features()),
    "parquet": Case(features("own-parquet")),
    "one window": Case(features(buffer_bytes=None, seed=-7)),
    "stored order": Case(features(ordering="stored", shuffle=False)),
    "laplace": Case(features(ordering="laplace:.10", sort_in_batch="descending")),
    "limits": Case(features(limits=RULES, row_multiple=2, min_cuts=2)),
    "padding": Case(features(fields=PADDED)),
    "growth": Case(features(transforms=[sb.Transform(doubled, lengths={"x": lambda n: 2 * n})])),
    "chunks": Case(features(chunking="10:5")),
    "varied chunks": Case(
        features(chunking=sb.Chunking({"x": 12}, {"x": 8}, min_size=3, variance=0.3, context=({"x": 1}, {"x": 2})))
    ),
    "crops": Case(features("own-parquet", chunking=sb.RandomCrop(9, count=2))),
    "flat packing": Case(features(packing=True)),
    "packed rows": Case(features(packing=sb.Packing(50, gap=2, aligned=True))),
    "groups": Case(features(group_by="speaker", where=lambda table: table["x_lens"] > 4, drop=0.2)),
    "join and tokens": Case(joined),
    "mix": Case(mix, (Stint(3, 2),), Stint(0, 2)),
    "epoch_steps": Case(features(epoch_steps=7), (Stint(4, 1, 2),), Stint(0, 2)),
    "topologies": Case(features(), TOPOLOGIES, Stint(0, 2, 0, {"max_frames": 200, "step_multiple": 2})),
    "audio": Case(audio(tail="drop"), (Stint(1, 2),), Stint(0, 2)),
    "speed": Case(audio(transforms=[sb.Speed()]), computed=("audio",)),
    "fbank": Case(audio(fields={"features": sb.Fbank("audio", bins=8)}), computed=("features",)),
    "dotted names": Case(features("dotted-tar")),
    "other Parquet": Case(features("other-parquet", max_frames=40, buffer_bytes=40_000)),
    "stream": Case(features(stream=True), (Stint(0),)),
    "torchdata": Case(features(chunking=16), (Stint(3, 1, 2),), Stint(0, 1, 2), torchdata=True),
}


def loader_of(case, folder, stint, rank):
    dataset = sb.BatchDataset(**{**case.options(folder), **stint.options}, rank=rank, world_size=stint.world_size)
    if not case.torchdata:
        return sb.Loader(dataset, num_workers=stint.workers)
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, batch_size=None, num_workers=stint.workers)


def batch_hash(case, batch):
    entries = {}
    for name, value in batch.items():
        if name in LATER_ENTRIES:
            continue
        entries[name] = value
        if isinstance(value, torch.Tensor):
            entries[name] = [str(value.dtype), list(value.shape), None if name in case.computed else value.tolist()]
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()[:8]


def epoch_hashes(case, loader):
    return " ".join(batch_hash(case, batch) for batch in loader)


def fresh_hashes(case, folder):
    return epoch_hashes(case, loader_of(case, folder, Stint(0), 0))


def resumed_hashes(case, folder, state):
    """For each rank: the rest of the state's epoch, and the epoch after it."""
    hashes = []
    for rank in range(case.resumed.world_size):
        loader = loader_of(case, folder, case.resumed, rank)
        loader.load_state_dict(state)
        hashes.append(epoch_hashes(case, loader))
        if not case.torchdata:
            hashes.append(epoch_hashes(case, loader))
    return hashes


def saved_state(case, folder):
    """The state after the case's history in epoch 2."""
    state = None
    for stint in case.history:
        loader = loader_of(case, folder, stint, 0)
        if state:
            loader.load_state_dict(state)
        else:
            loader.dataset.set_epoch(2)
        batches = iter(loader)
        for _ in range(stint.steps):
            next(batches)
        state = loader.state_dict()
    return state
