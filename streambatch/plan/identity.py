"""Knows a source again in a later run, also if it has got more shards."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash

from streambatch.arrays import AnyArray, Ints
from streambatch.errors import OptionError
from streambatch.plan.integers import edges_of, run_edges, seed_of
from streambatch.plan.position import other_data
from streambatch.plan.table import Held, Table

_SHORT = 2**24  # The range of the marks that only tell a changed source from another.
_SUM = 2**40
_SAVED = re.compile(r"([0-9a-f]{10})([0-9a-f]{6})([0-9a-f]{6})([0-9a-f]{6})([0-9a-f]{6})([0-9a-f]{1,8})")


def _hash(*columns: AnyArray, seed: int = 0) -> int:
    hasher = xxhash.xxh3_64(seed=seed)
    for column in columns:
        hasher.update(np.ascontiguousarray(column).data)
    return hasher.intdigest() % _SUM


class Saved(NamedTuple):
    """What a state keeps of a source."""

    total: int  # The sum of its shards' marks, from which those of added shards can be taken.
    order: int
    first_anchor: int
    last_anchor: int
    name: int
    shards: int

    def __str__(self) -> str:
        return "{:010x}{:06x}{:06x}{:06x}{:06x}{:x}".format(*self)

    @staticmethod
    def parse(text: str) -> "Saved":
        found = _SAVED.fullmatch(text)
        if not found:
            raise ValueError(f"{text!r:.60} marks no source")
        return Saved(*(int(part, 16) for part in found.groups()))


@dataclass(frozen=True, eq=False)
class Identity:
    """Marks for the shards of a source's table, which do not depend on the other sources."""

    table: Table
    name: str = ""
    keys: Ints | None = None  # A hash of each shard's keys.
    groups: Ints | None = None  # A hash of each group's values.
    effects: int = 0  # A hash of what its own transforms do to lengths.

    @cached_property
    def _anchors(self) -> Ints:
        """They cover what a shard holds."""
        table = self.table
        keys = [0] * (len(table.shards) - 1) if self.keys is None else self.keys.tolist()
        ranges = pairwise(table.shards.tolist())
        marks = (
            _hash(*(own[low:high] for own in table.lengths), seed=key)
            for key, (low, high) in zip(keys, ranges, strict=True)
        )
        return np.fromiter(marks, np.int64, len(keys))

    def _chosen(self, own: slice) -> list[AnyArray]:
        table = self.table
        columns: list[AnyArray] = []
        if table.keep is not None and not table.keep[own].all():
            columns.append(table.keep[own])
        if table.groups is not None:
            columns.append(table.groups[own] if self.groups is None else self.groups[table.groups[own]])
        if table.repeats is not None:
            columns.append(table.repeats[own].astype(np.float32))
        if table.regions is not None:
            regions = table.regions[own]
            columns += [regions.counts, regions.seconds.ravel()]
        return columns

    @cached_property
    def marks(self) -> Ints:
        """They also cover which of its examples are served, and how they are read."""
        table = self.table
        blocks = np.stack([np.diff(table.blocks), table.block_bytes, table.seekable, table.ranged], axis=1)
        block_edges = pairwise(np.searchsorted(table.blocks, table.shards).tolist())
        shards = zip(self._anchors.tolist(), pairwise(table.shards.tolist()), block_edges, strict=True)
        marks = []
        for anchor, (low, high), (first, last) in shards:
            marks.append(_hash(blocks[first:last], *self._chosen(slice(low, high)), seed=anchor ^ self.effects))
        return np.array(marks, np.int64)

    @cached_property
    def saved(self) -> Saved:
        anchors = self._anchors % _SHORT
        total = int(self.marks.sum()) % _SUM
        name = seed_of(self.name) % _SHORT
        return Saved(total, _hash(self.marks) % _SHORT, int(anchors.min()), int(anchors.max()), name, len(anchors))

    def shards_of(self, saved: Saved) -> Ints | None:
        """Which of its shards made up that source. Any others must lie side by side."""
        marks = self.marks
        added = len(marks) - saved.shards
        if added < 0:
            return None
        before = edges_of(marks)
        totals = (before[-1] - before[added:] + before[: len(before) - added]) % _SUM
        for start in np.flatnonzero(totals == saved.total)[::-1].tolist():
            kept = np.delete(np.arange(len(marks)), slice(start, start + added))
            if _hash(marks[kept]) % _SHORT == saved.order:
                return kept
        return None

    def has_shards_of(self, saved: Saved, but: Ints | Sequence[int] = ()) -> bool:
        anchors = np.delete(self._anchors, np.array(but, np.int64))
        return bool(np.isin([saved.first_anchor, saved.last_anchor], anchors % _SHORT).any())

    def resembles(self, saved: Saved) -> bool:
        return self.has_shards_of(saved) or (bool(self.name) and saved.name == self.saved.name)


class Match(NamedTuple):
    """The source that one of a state has become."""

    source: int
    shards: Ints  # The number that each of its shards has now.

    def held(self, saved: Sequence[Sequence[int]]) -> Held:
        """Ranges of its shards then, as they are now. With none, that is all that it had."""
        shards = np.concatenate([self.shards[low:high] for low, high in saved]) if saved else self.shards
        if not len(shards) or (np.diff(shards) <= 0).any():
            raise ValueError(f"{saved!r:.60} are no ranges of shards")
        edges = run_edges(shards - np.arange(len(shards)))
        return tuple(zip(shards[edges[:-1]].tolist(), (shards[edges[1:] - 1] + 1).tolist(), strict=True))


def other_examples(detail: str) -> OptionError:
    return other_data(f"examples. {detail}")


def _changed(identity: Identity, saved: Saved) -> OptionError:
    count = len(identity.marks)
    if count == saved.shards:
        why = "other examples or lengths, or another where, repeat, group_by, within, buffer_bytes or own transform"
    elif count < saved.shards:
        why = f"{count:,} shard(s), and had {saved.shards:,}"
    else:
        why = (
            f"{count:,} shard(s), and had {saved.shards:,}. Added shards must lie side by side in its list, and leave "
            "the others, and what where and repeat make of them, as they were"
        )
    if identity.table.repeats is not None:
        why += ". A repeat that looks at all examples, as sb.balanced does, changes when any are added"
    return other_examples(f"{identity.name or 'A source'} has {why}")


def match(saved: Sequence[Saved], present: Sequence[Identity]) -> list[Match | None]:
    """None for a source that is gone. One that has changed in another way than by growing is an error."""
    matches: list[Match | None] = [None] * len(saved)
    free = dict(enumerate(present))
    alike: dict[tuple[int, int], list[int]] = {}
    for source, identity in free.items():
        alike.setdefault((identity.saved.total, identity.saved.order), []).append(source)
    # Two sources may have the same examples, and then their names tell them apart.
    for by_name in (True, False):
        for at, own in enumerate(saved):
            fitting = [source for source in alike.get((own.total, own.order), ()) if source in free]
            fitting = [source for source in fitting if not by_name or present[source].saved.name == own.name]
            if fitting and matches[at] is None:
                matches[at] = Match(fitting[0], np.arange(len(free.pop(fitting[0]).marks)))
    for at, own in enumerate(saved):
        for source, identity in list(free.items()):
            if matches[at] is None and (shards := identity.shards_of(own)) is not None:
                matches[at] = Match(source, shards)
                del free[source]
    grown = [found for found in matches if found and len(found.shards) < len(present[found.source].marks)]
    for own in (own for own, found in zip(saved, matches, strict=True) if found is None):
        for identity in free.values():
            if identity.resembles(own):
                raise _changed(identity, own)
        for source, shards in grown:
            if present[source].has_shards_of(own, but=shards):
                name = present[source].name or "A source"
                raise other_examples(f"{name} now has the shards of another source. Keep the two apart")
    if not any(matches):
        raise other_examples(f"It was not saved with {present[0].name or 'these examples'}")
    return matches
