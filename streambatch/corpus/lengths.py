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
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.cache import remembered
from streambatch.corpus.index import ShardIndex
from streambatch.corpus.indexfile import load_refs, refs_section
from streambatch.corpus.measuring import behaviour, measure_rows, with_measures
from streambatch.corpus.sections import Sections
from streambatch.corpus.shards import Shards, early_index
from streambatch.fields.base import Field, SequenceField
from streambatch.formats.locations import SAMPLED_SHARDS, spread_over
from streambatch.plan.integers import spread
from streambatch.plan.rows import slices
from streambatch.storage.settings import digest

_SAMPLE_ROWS = 1024
_SAMPLE_BYTES = 8 << 20  # Of payload, which must be read and decoded at every start.
_SAMPLE_RUN = 8  # Neighbours, which come in one request.
_MOST_SAMPLED_SHARDS = 32
_EXTREMES = 16
_RETRIED = 64  # Unreadable examples, which new code may be able to read.
_MOST_WITNESSES = 256  # The latest stay.
_KEPT_BEHAVIOURS = 8  # For each corpus.
_WITNESSES = "witnesses"


def _sampled_rows(index: ShardIndex, field: SequenceField, shards: int) -> Ints:
    """The rows of one of so many sampled shards."""
    count = _SAMPLE_ROWS // shards
    sizes = index.refs[field].size
    if sizes.any():
        count = min(count, int(_SAMPLE_BYTES / shards / sizes.mean()) + 1)
    if count >= len(index):
        return np.arange(len(index))
    run = min(_SAMPLE_RUN, count)
    starts = np.linspace(0, len(index) - run, count // run).astype(np.int64)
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
    """The cached lengths of those fields of one source that run a user's code."""

    def __init__(self, shards: Shards, fields: Sequence[SequenceField]) -> None:
        self._shards = shards
        self._fields = fields
        self._storage = shards.storage
        self._corpus = str(shards.identity)
        self.folder = f"lengths/{self._corpus}/{self._behaviour()}"  # In the cache.
        os.utime(self._storage.path(self.folder, ""))

    @staticmethod
    def of(shards: Shards, fields: Iterable[Field]) -> "OwnLengths | None":
        """The cached lengths that belong to the user's code as it is now, if there is anything to cache."""
        own = [field for field in fields if isinstance(field, SequenceField) and field.runs_own_code]
        return OwnLengths(shards, own) if own and shards.identity else None

    def _witness_path(self, name: str) -> Path:
        return self._storage.path(f"lengths/{self._corpus}/{_WITNESSES}", name)

    def _witnesses(self) -> list[Path]:
        return _oldest_first(list(self._witness_path("").glob("*-*")))

    def _sampled(self, count: int) -> list[ShardIndex]:
        return [early_index(self._shards, number, self._fields) for number in spread_over(self._shards.files, count)]

    def _behaviour(self) -> str:
        sampled = self._sampled(SAMPLED_SHARDS)
        if sum(map(len, sampled)) < _SAMPLE_ROWS:
            sampled = self._sampled(_MOST_SAMPLED_SHARDS)
        witnesses = defaultdict(list)
        for path in self._witnesses():
            number, row = map(int, path.name.split("-"))
            witnesses[number].append(row)
        marks: list[object] = []
        for field in self._fields:
            marks += [type(field).__qualname__, field.version, field.signature]
            for index in sampled:
                marks.append(behaviour(index, field, _sampled_rows(index, field, len(sampled))))
            for number, rows in sorted(witnesses.items()):
                marks.append(behaviour(early_index(self._shards, number, [field]), field, np.sort(rows)))
        return digest(marks)

    def measured(self, unmeasured: ShardIndex, number: int) -> ShardIndex:
        """The index of shard `number`, with the lengths that the user's code gives."""

        def build() -> Sections:
            sections = (refs_section(measure_rows(unmeasured, field)) for field in self._fields)
            return Sections({str(at): section for at, section in enumerate(sections)}, {})

        cached = remembered(self._storage, f"{self.folder}/shards", number, build)
        refs = dict(unmeasured.refs)
        for at, field in enumerate(self._fields):
            refs[field] = with_measures(refs[field], load_refs(cached.named[str(at)]))
        return replace(unmeasured, refs=refs, on_stale_length=partial(self.drop, number))

    def wrong_rows(self, number: int, rows: Ints) -> list[int]:
        """Those rows of a shard for which the code no longer gives what is cached."""
        unmeasured = self._shards.index(number, self._fields)
        index = self.measured(unmeasured, number)
        wrong = np.zeros(len(rows), bool)
        for field in self._fields:
            now = measure_rows(unmeasured, field, rows)
            cached = index.refs[field]
            wrong |= now.length != cached.length[rows]
            wrong |= (now.form < 0) != (cached.form[rows] < 0)
        return list(rows[wrong].tolist())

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
