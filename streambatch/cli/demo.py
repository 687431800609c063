"""streambatch demo"""

import argparse
import csv
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from streambatch.arrays import Ints
from streambatch.cli.bench import speed_text, throughput
from streambatch.cli.common import size_text, table
from streambatch.convert.corpus import convert
from streambatch.loading.dataset import BatchDataset
from streambatch.loading.loader import Loader
from streambatch.read.batch import Batch

_RATE = 16_000
_CLIPS = 1000
_SHOWN_BATCHES = 5
_SEMITONES = {"do": 0, "re": 2, "mi": 4, "fa": 5, "so": 7, "la": 9, "ti": 11}
_MIDDLE_C_HZ = 262


def _tone(semitones: int) -> Ints:
    time = np.arange(_RATE // 4) / _RATE
    wave = np.sin(2 * np.pi * _MIDDLE_C_HZ * 2 ** (semitones / 12) * time)
    return np.asarray(6000 * np.hanning(len(time)) * wave).astype(np.int16)


def _make_corpus(folder: Path) -> Path:
    """Sung scales of 1 to 8 seconds, as FLAC files and a table."""
    rng = np.random.default_rng(0)
    notes = list(_SEMITONES)
    tones = [_tone(semitones) for semitones in _SEMITONES.values()]
    with (folder / "corpus.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["path", "text"])
        for number in range(_CLIPS):
            tune = rng.integers(len(tones), size=rng.integers(4, 33))
            samples = np.concatenate([tones[note] for note in tune])
            trimmed = samples[rng.integers(2000) :]  # So that the lengths are not all multiples of a tone's.
            name = f"tune{number:04d}.flac"
            soundfile.write(folder / name, trimmed, _RATE)
            rows.writerow([name, " ".join(notes[note] for note in tune)])
    return folder / "corpus.csv"


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        converted = convert([_make_corpus(Path(folder))], Path(folder, "shards"), shard_bytes=8 << 20)
        dataset = BatchDataset(
            Path(folder, "shards"), max_duration=100, cache_dir=Path(folder, "cache"), rank=0, world_size=1
        )
        first: list[dict[str, Any]] = []

        def noting(batch: Batch) -> Batch:
            if len(first) < _SHOWN_BATCHES:
                first.append({"shape": list(batch["audio"].shape), "key": batch["keys"][0], "text": batch["text"][0]})
            return batch

        speed = throughput(map(noting, Loader(dataset, num_workers=arguments.workers)), 60, _RATE)
    return {"converted": converted, "first": first, **speed, "workers": arguments.workers}


def show(result: dict[str, Any]) -> Iterator[str]:
    converted = result["converted"]
    yield (
        f"Made {converted['examples']:,} FLAC clips and converted them into {len(converted['shards'])} indexed tar "
        f"shards, {size_text(converted['bytes'])}."
    )
    yield "\nThe first batches at max_duration=100"
    yield from table(
        [(f"audio {tuple(batch['shape'])}", batch["key"], f"{batch['text']:.40}") for batch in result["first"]]
    )
    yield f"\n{speed_text(result)}\nPadding: {result['padding']:.1%}"
