"""Passes that are still open when the interpreter exits."""

import subprocess
import sys

import numpy as np
import pytest

import streambatch as sb

PROGRAM = """
import sys
import numpy as np
from torch.utils.data import DataLoader
import streambatch as sb

def examples():  # A function keeps this module's globals alive until the very end.
    return ({"x": np.zeros((9, 4))} for _ in range(900))

def opened(source, loader=None, context=None, persistent=False, **options):
    batches = sb.BatchDataset(source, max_cuts=2, **options)
    if loader:
        batches = loader(
            batches, batch_size=None, num_workers=1, multiprocessing_context=context, persistent_workers=persistent
        )
    batches = iter(batches)
    return batches, next(batches)

if __name__ == "__main__":
    tar, parquet, context = sys.argv[1:]
    passes = [opened(tar, sb.Loader, context)]
    if context == "fork":
        passes += [
            opened(tar, sb.Loader, context, persistent=True, threads=2),
            opened(tar, DataLoader, context, stream=True),
            opened(tar, threads=1),
            opened(tar, threads=3),
            opened(parquet, threads=3),
            opened(tar, stream=True, threads=3),
            opened(parquet, stream=True),
            opened(examples),
            opened(examples(), epoch_steps=9),
            opened(open(f"{tar}/00000.tar", "rb")),
        ]
    # In a module that outlives ours, they are closed later still.
    np.kept = passes[::2]
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 16_000)
    folders = []
    for format in ("tar", "parquet"):
        folders.append(tmp_path_factory.mktemp(format))
        sb.write(({"key": f"u{n}", "audio": (noise, 16_000)} for n in range(300)), folders[-1], format=format)
    return folders


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_open_passes_print_nothing_at_exit(folders, tmp_path, context):
    (tmp_path / "program.py").write_text(PROGRAM)
    ended = subprocess.run([sys.executable, tmp_path / "program.py", *folders, context], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "", "")
