"""Runs atheris on one of the parsers that streambatch has of its own. Anything but an `sb.Error` is a finding.

usage: python -m scripts.fuzz TARGET [SECONDS]      (needs `pip install atheris`)

A target is a module of this folder with `seeds()`, which gives sound inputs, and `parse(data)`.
"""

import contextlib
import importlib
import os
import resource
import sys
import tempfile
from pathlib import Path

import atheris

MEMORY_MB = 2048  # Resident. libFuzzer stops at this.
ADDRESS_SPACE = 8 << 30  # Catches a huge allocation that is never touched.
SECONDS_PER_INPUT = 20


def main(name, seconds="300"):
    with atheris.instrument_imports(include=["streambatch"]):
        import streambatch as sb

        target = importlib.import_module(f"scripts.fuzz.{name}")

    def attempt(data):
        with contextlib.suppress(sb.Error):
            target.parse(data)

    # libFuzzer ends the process itself, so this folder stays, with the inputs that failed.
    folder = Path(tempfile.mkdtemp(prefix=f"fuzz-{name}-"))
    os.environ["STREAMBATCH_CACHE"] = str(folder / "cache")
    tempfile.tempdir = str(folder)
    inputs = folder / "inputs"
    inputs.mkdir()
    for number, seed in enumerate(target.seeds()):
        (inputs / f"seed-{number}").write_bytes(seed)
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    flags = [
        f"-max_total_time={seconds}",
        f"-rss_limit_mb={MEMORY_MB}",
        f"-timeout={SECONDS_PER_INPUT}",
        f"-artifact_prefix={folder}/",
        "-print_final_stats=1",
    ]
    atheris.Setup([sys.argv[0], str(inputs), *flags], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
