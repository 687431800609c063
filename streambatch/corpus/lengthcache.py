"""Caches the lengths that a user's code gives, for as long as that code behaves the same.

Code is known by what it does to a sample of the corpus: its text and attributes hold both too much, such as a rank, and
too little, such as the file of a lexicon. Two kinds of example are looked at beside the sample:

- *Suspects*, which wrong lengths could keep out of every batch, are compared with the cache at each start.
- *Witnesses*, on which cached lengths have proved wrong, join the sample, so that old and new code differ from then on.
"""

import contextlib
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.integers import spread
from streambatch.plan.rows import slices
from streambatch.storage.settings import Storage, digest

SAMPLE_ROWS = 1024
_SAMPLE_RUN = 8  # Neighbours, which come in one request.
_EXTREMES = 16
_RETRIED = 64  # Unreadable examples, which new code may be able to read.
_MOST_WITNESSES = 256  # The latest stay.
_KEPT_BEHAVIOURS = 8  # For each corpus.
_WITNESSES = "witnesses"

Witnesses = dict[int, list[int]]  # Rows, by shard.


def sampled_rows(rows: int, count: int) -> Ints:
    """About `count` of a shard's rows."""
    if count >= rows:
        return np.arange(rows)
    run = min(_SAMPLE_RUN, count)
    starts = np.linspace(0, rows - run, count // run).astype(np.int64)
    return np.unique(spread(starts, np.full(len(starts), run)))


def suspects(lengths: Sequence[Ints], unreadable: Ints) -> Ints:
    """The examples that old lengths may keep out of every batch, so that reading would never show them wrong."""
    found = [unreadable[:: len(unreadable) // _RETRIED + 1]]
    for length in lengths:
        candidates = np.zeros(0, np.int64)
        for part in slices(len(length)):
            candidates = np.concatenate([candidates, np.arange(part.start, part.stop)])
            order = candidates[np.argsort(length[candidates], kind="stable")]
            candidates = np.union1d(order[:_EXTREMES], order[-_EXTREMES:])
        found.append(candidates)
    return np.unique(np.concatenate(found))


def _oldest_first(paths: Sequence[Path]) -> list[Path]:
    times = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # Another process may evict at the same time.
            times[path] = path.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__)


def _folder_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(parent, name))
    return total


def _behaviours(root: Path, corpus: str) -> list[Path]:
    return _oldest_first([path for path in root.glob(f"{corpus}/*") if path.name != _WITNESSES])


class LengthCache:
    """The folder for the lengths that some code, as it is now, gives for one corpus."""

    def __init__(self, storage: Storage, corpus: str, behaviour: Callable[[Witnesses], object]) -> None:
        """`behaviour` tells what the code makes of the sample and of these witnesses."""
        self._storage = storage
        self._corpus = corpus
        witnesses: Witnesses = defaultdict(list)
        for path in self._witnesses():
            number, row = map(int, path.name.split("-"))
            witnesses[number].append(row)
        self.folder = f"lengths/{corpus}/{digest(behaviour(witnesses))}"
        os.utime(storage.path(self.folder, ""))

    def _witness_path(self, name: str) -> Path:
        return self._storage.path(f"lengths/{self._corpus}/{_WITNESSES}", name)

    def _witnesses(self) -> list[Path]:
        return _oldest_first(list(self._witness_path("").glob("*-*")))

    def drop(self, number: int, row: int) -> None:
        """Drops these lengths, because they are wrong for that row of that shard."""
        for path in self._witnesses()[:-_MOST_WITNESSES]:
            path.unlink(missing_ok=True)
        self._witness_path(f"{number}-{row}").touch()
        shutil.rmtree(self._storage.folder / self.folder, ignore_errors=True)

    def make_room(self) -> None:
        """Evicts the lengths of other code, the least recently used first."""
        root = self._storage.folder / "lengths"
        for folder in _behaviours(root, self._corpus)[:-_KEPT_BEHAVIOURS]:
            shutil.rmtree(folder, ignore_errors=True)
        sizes = {folder: _folder_bytes(folder) for folder in _behaviours(root, "*")}
        total = sum(sizes.values())
        for folder, size in sizes.items():
            if total > self._storage.cap and folder != self._storage.folder / self.folder:
                shutil.rmtree(folder, ignore_errors=True)
                total -= size
