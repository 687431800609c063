"""streambatch stats"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from streambatch.augment.normalize import FeatureStats, feature_stats
from streambatch.cli.common import dataset_of
from streambatch.loading.loader import Loader
from streambatch.storage.progress import Progress


def run(arguments: argparse.Namespace) -> FeatureStats:
    loader = Loader(dataset_of(arguments, max_cuts=16, shuffle=False), num_workers=arguments.workers)
    stats = feature_stats(Progress(loader, "Reading", unit="batch", delay=1, leave=False))
    if arguments.out:
        Path(arguments.out).write_text(json.dumps(stats))
    return stats


def _abridged(values: list[float]) -> str:
    return np.array2string(np.array(values), precision=3, threshold=12)


def show(result: FeatureStats) -> Iterator[str]:
    yield f"{result['frames']:,} frames"
    yield f"mean: {_abridged(result['mean'])}"
    yield f"std: {_abridged(result['std'])}"
