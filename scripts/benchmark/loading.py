"""Seconds for an epoch through each interface, beside a hand-written batcher at its best of 0 and 2 workers."""

from functools import partial

import streambatch as sb
from scripts.benchmark.timing import HandBatched, epoch, from_parquet, from_tar

COLUMNS = ("data", "peer", "0 workers", "2", "4", "`Loader`, 2", "stream, best", "best ratio", "stream ratio")


def race(make_folder, stored, budget, chunk=None, buffer=1000):
    folder = make_folder()
    field = (sb.Array if stored.startswith("x") else sb.Audio)(stored)
    parquet = any(folder.glob("*.parquet"))
    whole = (from_parquet if parquet else from_tar)(folder, stored)
    arrays = (
        (lambda: (row[at : at + chunk[0]] for row in whole() for at in range(0, len(row), chunk[1])))
        if chunk
        else whole
    )
    ours = partial(sb.BatchDataset, folder, {"x": field}, max_frames=budget, chunking=chunk)
    peer = min(epoch(lambda: HandBatched(arrays, budget, buffer), workers, folder, repeats=1) for workers in (0, 2))
    indexed = [epoch(ours, workers, folder) for workers in (0, 2, 4)] + [epoch(ours, 2, folder, loader=sb.Loader)]
    stream = min(epoch(partial(ours, stream=True), workers, folder, repeats=1) for workers in (0, 2))
    return (
        f"{peer:.3g} ({'pyarrow' if parquet else 'webdataset'})",
        *indexed,
        stream,
        f"{peer / min(indexed):.1f}x",
        f"{peer / stream:.1f}x",
    )


def rows(corpora):
    features = corpora.features
    audio = corpora.audio
    for name, *arguments in [
        ("features, tar", partial(features, "read"), "x.npy", 40_000),
        ("features, Parquet", partial(features, "read", format="parquet"), "x", 40_000),
        ("chunks of 150 every 75", partial(features, "read"), "x.npy", 30_000, (150, 75), 5000),
        ("tokens, Parquet", corpora.tokens, "x", 16_000, None, 20_000),
        ("FLAC, tar", partial(audio, "read"), "flac", 3_200_000),
        ("FLAC, Parquet", partial(audio, "read", format="parquet"), "audio", 3_200_000),
        ("one-second WAV clips", partial(audio, "clips", "wav"), "wav", 3_200_000),
        ("1,000 shards of 3", partial(features, "many"), "x.npy", 20_000),
        ("one large shard", partial(features, "one"), "x.npy", 40_000),
        ("rows 1,024 wide", partial(features, "read", 1024), "x.npy", 5000),
        ("60 examples", partial(features, "small"), "x.npy", 10_000),
    ]:
        yield name, partial(race, *arguments)
