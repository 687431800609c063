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
from functools import partial
from pathlib import Path

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.cache import Parts, remembered
from streambatch.corpus.index import ShardIndex
from streambatch.corpus.measuring import Carrier, attach, behaviour, measured_rows, measured_shard
from streambatch.fields.base import SequenceField
from streambatch.formats.locations import SAMPLED_SHARDS, spread_over
from streambatch.plan.integers import spread
from streambatch.plan.rows import slices
from streambatch.storage.files import File
from streambatch.storage.settings import Storage, digest

Open = Callable[[int], ShardIndex]  # From a shard's number to its index, with the parts of the fields' carriers.

_SAMPLE_ROWS = 1024
_SAMPLE_BYTES = 8 << 20  # Of payload, which must be read and decoded at every start.
_SAMPLE_RUN = 8  # Neighbours, which come in one request.
_MOST_SAMPLED_SHARDS = 32
_EXTREMES = 16
_RETRIED = 64  # Unreadable examples, which new code may be able to read.
_MOST_WITNESSES = 256  # The latest stay.
_KEPT_BEHAVIOURS = 8  # For each corpus.
_WITNESSES = "witnesses"


def _sampled_rows(indexed: ShardIndex, field: SequenceField, shards: int) -> Ints:
    """The rows of one of so many sampled shards."""
    count = _SAMPLE_ROWS // shards
    sizes = indexed.parts[Carrier(field).part].columns.get("size")
    if sizes is not None and sizes.any():
        count = min(count, int(_SAMPLE_BYTES / shards / sizes.mean()) + 1)
    if count >= len(indexed):
        return np.arange(len(indexed))
    run = min(_SAMPLE_RUN, count)
    starts = np.linspace(0, len(indexed) - run, count // run).astype(np.int64)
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


class OwnLengths:
    """The cached lengths of those fields of one corpus that run a user's code."""

    def __init__(
        self, corpus: str, files: Sequence[File], fields: Sequence[SequenceField], storage: Storage, open_shard: Open
    ) -> None:
        self.fields = fields
        self._corpus = corpus
        self._storage = storage
        self.kind = f"lengths/{corpus}/{self._behaviour(files, open_shard)}"  # Its folder in the cache.
        os.utime(storage.path(self.kind, ""))

    def _witnesses(self) -> list[Path]:
        folder = self._storage.path(f"lengths/{self._corpus}/{_WITNESSES}", "")
        return _oldest_first(list(folder.glob("*-*")))

    def _behaviour(self, files: Sequence[File], open_shard: Open) -> str:
        sampled = {number: open_shard(number) for number in spread_over(files, SAMPLED_SHARDS)}
        if sum(map(len, sampled.values())) < _SAMPLE_ROWS:
            sampled = {number: open_shard(number) for number in spread_over(files, _MOST_SAMPLED_SHARDS)}
        witnesses = defaultdict(list)
        for path in self._witnesses():
            number, row = map(int, path.name.split("-"))
            witnesses[number].append(row)
        marks: list[object] = []
        for field in self.fields:
            marks += [type(field).__qualname__, field.version, field.signature]
            for indexed in sampled.values():
                marks.append(behaviour(indexed, field, _sampled_rows(indexed, field, len(sampled))))
            for number, rows in sorted(witnesses.items()):
                marks.append(behaviour(open_shard(number), field, np.sort(rows)))
        return digest(marks)

    def add_to(self, indexed: ShardIndex, number: int) -> None:
        """Gives the index of shard `number` the fields' parts."""

        def build() -> Parts:
            return {str(at): measured_shard(indexed, field) for at, field in enumerate(self.fields)}, {"shard": number}

        parts, _ = remembered(self._storage, f"{self.kind}/shards", number, build)
        for at, field in enumerate(self.fields):
            attach(indexed, field, parts[str(at)])
        indexed.on_stale_length = partial(self.drop, number)

    def wrong_rows(self, indexed: ShardIndex, rows: Ints) -> Ints:
        """Those of the `rows` for which the code no longer gives what is cached."""
        wrong = np.zeros(len(rows), bool)
        for field in self.fields:
            now = measured_rows(indexed, field, rows)
            cached = indexed.parts[field.part]
            wrong |= now["length"] != cached["length"][rows]
            wrong |= (now["form"] < 0) != (cached["form"][rows] < 0)
        return np.asarray(rows[wrong])

    def drop(self, number: int, row: int) -> None:
        """Drops these lengths, because they are wrong for that row of that shard."""
        for path in self._witnesses()[:-_MOST_WITNESSES]:
            path.unlink(missing_ok=True)
        self._storage.path(f"lengths/{self._corpus}/{_WITNESSES}", f"{number}-{row}").touch()
        shutil.rmtree(self._storage.folder / self.kind, ignore_errors=True)

    def make_room(self) -> None:
        """Evicts the lengths of other code, the least recently used first."""
        root = self._storage.folder / "lengths"
        for folder in _behaviours(root, self._corpus)[:-_KEPT_BEHAVIOURS]:
            shutil.rmtree(folder, ignore_errors=True)
        sizes = {folder: _folder_bytes(folder) for folder in _behaviours(root, "*")}
        total = sum(sizes.values())
        for folder, size in sizes.items():
            if total > self._storage.cap and folder != self._storage.folder / self.kind:
                shutil.rmtree(folder, ignore_errors=True)
                total -= size
