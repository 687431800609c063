"""streambatch stats"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from streambatch.augment.normalize import feature_stats
from streambatch.cli.common import dataset_of
from streambatch.corpus.summary import Progress
from streambatch.loading.loader import Loader


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    loader = Loader(dataset_of(arguments, max_cuts=16, shuffle=False), num_workers=arguments.workers)
    stats = feature_stats(Progress(loader, "Reading", unit="batch", delay=1, leave=False))
    if arguments.out:
        Path(arguments.out).write_text(json.dumps(stats))
    return stats


def show(result: dict[str, Any]) -> Iterator[str]:
    yield f"{result['frames']:,} frames"
    yield from (
        f"{name}: {np.array2string(np.array(result[name]), precision=3, threshold=12)}" for name in ("mean", "std")
    )
