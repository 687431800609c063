"""Times streambatch beside its peers on generated data, and prints Markdown tables. It needs the `test` extra.

python -m scripts.benchmark FOLDER [SUITE[:WORD]...] [--seed N] [--scale X]

Corpora are made in FOLDER and kept. WORD picks the rows whose name holds it.
"""

import argparse
import importlib
import logging
import os
import warnings
from pathlib import Path

from scripts.benchmark.corpora import Corpora

SUITES = ("loading", "speech", "mechanisms", "manifests", "filling", "start", "scale", "toolkits", "commands", "remote")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("suites", nargs="*", default=SUITES, help=", ".join(SUITES))
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--scale", type=float, default=1.0)
arguments = parser.parse_args()
os.environ["STREAMBATCH_CACHE"] = str(arguments.folder / "cache")
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
for suite, _, word in (name.partition(":") for name in arguments.suites):
    module = importlib.import_module(f"scripts.benchmark.{suite}")
    print(f"\n### {suite}\n\n| {' | '.join(module.COLUMNS)} |\n|{'---|' * len(module.COLUMNS)}")
    for name, measure in module.rows(Corpora(arguments.folder.absolute(), arguments.seed, arguments.scale)):
        if word in name:
            cells = [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in measure()]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
