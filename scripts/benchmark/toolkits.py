"""Seconds for each batching rule and collater, beside its original. Rows whose toolkit is not installed say so."""

import io
import timeit
from functools import partial

import numpy as np
import soundfile
import torch

from streambatch import collate
from streambatch.plan.chunking import Chunking
from streambatch.plan.identity import Identity
from streambatch.plan.limits import Buckets, Duration, Frames, Padding, TotalFrames
from streambatch.plan.packing import Packing
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Axis
from streambatch.plan.schedule import Schedule
from streambatch.plan.stock import Stock
from streambatch.plan.table import Origin, Table
from streambatch.toolkits.espnet import build_batch_sampler

COLUMNS = ("rule or collater", "original", "streambatch", "ratio")
AXES = (Axis("data", 100),)


def race(make, number=1):
    try:
        works = make()
    except ImportError as error:
        return f"needs {error.name}", "", ""
    theirs, ours = (
        min(timeit.repeat(work, number=number, repeat=repeat)) / number
        for work, repeat in zip(works, (1 if number == 1 else 5, 2 if number == 1 else 5), strict=True)
    )
    return theirs, ours, f"{theirs / ours:.1f}x"


def lengths_of(corpora, count):
    return np.random.default_rng(corpora.seed).triangular(100, 1500, 2000, int(count * corpora.scale)).astype(int)


def espnet(corpora, kind):
    from espnet2.samplers.build_batch_sampler import build_batch_sampler as original

    lines = "".join(f"utt{at:08d} {n},80\n" for at, n in enumerate(lengths_of(corpora, 1_000_000)))
    shape = corpora.made("shapes", lambda out: (out / "shape").write_text(lines)) / "shape"
    return [
        partial(build, kind, 32, 3_000_000 if kind == "numel" else 40_000, [str(shape)], fold_lengths=[800])
        for build in (original, build_batch_sampler)
    ]


def plan(lengths, limits, **options):
    """Counts an epoch's batches, and then makes every one."""
    blocks = np.append(np.arange(0, len(lengths), 10), len(lengths))
    ranged = np.ones(len(blocks) - 1, bool)
    table = Table(
        [lengths], blocks, np.diff(blocks) * 200_000, ranged, ranged, blocks[[0, -1]], (Origin(0, len(lengths)),)
    )
    schedule = Schedule(Stock([Identity(table)], Recipe(AXES, **options)), Budget(limits))
    return [jobs for _, jobs in schedule.portions(schedule.start(0, None, 0), 0, 0, 0)]


def returnn(corpora, options, limits, **ours):
    from returnn.datasets.basic import Dataset
    from returnn.util.basic import NumbersDict

    lengths = lengths_of(corpora, 1000 if "chunking" in ours else 100_000)
    options = dict(options)

    class Lengths(Dataset):
        num_seqs = len(lengths)

        def get_seq_length(self, index):
            return NumbersDict({"data": int(lengths[index])})

        def get_data_keys(self):
            return ["data"]

        def get_target_list(self):
            return []

    dataset = Lengths(chunking=options.pop("chunking", None))
    dataset.init_seq_order(epoch=1)
    return lambda: list(dataset._generate_batches(**{"recurrent_net": True, "batch_size": 20_000, **options})), partial(
        plan, lengths, limits, ordering="stored", **ours
    )


def lhotse_sampler(corpora, limit, **options):
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    lengths = lengths_of(corpora, 50_000)
    cuts = CutSet.from_cuts(MonoCut(str(at), 0, n / 100, 0) for at, n in enumerate(lengths))
    return lambda: list(DynamicBucketingSampler(cuts, max_duration=200, shuffle=True, **options)), partial(
        plan, lengths, (limit,)
    )


def collater(corpora, name):
    from lhotse import CutSet, Features, MonoCut, Recording, SupervisionSegment
    from lhotse.dataset import collation

    lengths = np.resize(lengths_of(corpora, 1000), 32).tolist()
    matrices = [torch.randn(n, 80) for n in lengths]
    if name in ("collate_vectors", "collate_matrices"):
        values = matrices if "matrices" in name else [torch.arange(n // 20) for n in lengths]
        return [partial(getattr(module, name), values) for module in (collation, collate)]
    if name == "TokenCollater":
        texts = ["some words " * (n // 100) for n in lengths]
        cuts = CutSet.from_cuts(
            MonoCut(str(at), 0, 1, 0, [SupervisionSegment("s", "r", 0, 1, text=text)]) for at, text in enumerate(texts)
        )
        return partial(collation.TokenCollater(cuts), cuts), partial(collate.TokenCollater(texts), texts)
    # Lhotse's take cuts, so both sides load theirs from bytes in memory.
    blobs = [io.BytesIO() for _ in lengths]
    for blob, matrix in zip(blobs, matrices, strict=True):
        np.save(blob, matrix.numpy()) if "features" in name else soundfile.write(
            blob, matrix.ravel() / 9, 16_000, format="WAV"
        )
    blobs = [blob.getvalue() for blob in blobs]
    if "features" in name:
        stored = [
            Features("fbank", n, 80, 0.01, 16_000, 0, n / 100, "memory_npy", "", blob)
            for n, blob in zip(lengths, blobs, strict=True)
        ]
        cuts = CutSet.from_cuts(MonoCut(str(at), 0, own.duration, 0, features=own) for at, own in enumerate(stored))
        return partial(collation.collate_features, cuts), lambda: collate.collate_features(
            np.load(io.BytesIO(blob)) for blob in blobs
        )
    cuts = CutSet.from_cuts(Recording.from_bytes(blob, str(at)).to_cut() for at, blob in enumerate(blobs))
    return partial(collation.collate_audio, cuts), lambda: collate.collate_audio(
        soundfile.read(io.BytesIO(blob), dtype="float32")[0] for blob in blobs
    )


def rows(corpora):
    for kind in ("unsorted", "sorted", "folded", "length", "numel"):
        yield f"ESPnet {kind}, a million lines", partial(race, partial(espnet, corpora, kind))
    frames = (Frames(20_000),)
    table = [(500, 40), (1000, 20), (1500, 13), (2000, 10)]
    for name, *arguments, ours in [
        ("padded", {}, frames, {}),
        ("padding cap", {"max_pad_size": 3000}, (*frames, Padding(3000)), {}),
        ("summed lengths", {"batch_size": None, "packed_batch_size": 20_000}, (TotalFrames(20_000),), {}),
        ("chunked", {"chunking": "100:50"}, frames, {"chunking": Chunking(100, 50)}),
        ("concatenated", {"recurrent_net": False}, frames, {"packing": Packing(split=True)}),
    ]:
        yield f"RETURNN {name}", partial(race, partial(returnn, corpora, *arguments, **ours))
    yield (
        "Lhotse quadratic duration",
        partial(race, partial(lhotse_sampler, corpora, Duration(200, 15), quadratic_duration=15)),
    )
    yield "Lhotse buckets", partial(race, partial(lhotse_sampler, corpora, Buckets(table), duration_bins=[5, 10, 15]))
    for name in ("collate_vectors", "collate_matrices", "collate_features", "collate_audio", "TokenCollater"):
        yield f"Lhotse `{name}`, 32 rows", partial(race, partial(collater, corpora, name), 10)
