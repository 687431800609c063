"""What the planner knows of a corpus."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streambatch.arrays import AnyArray, Floats, Ints, Mask
from streambatch.plan.integers import edges_of
from streambatch.plan.partners import Pairing
from streambatch.plan.regions import Regions
from streambatch.plan.rows import Axis

Held = tuple[tuple[int, int], ...]  # Some of a table's shards, as ascending ranges.


class Effects(NamedTuple):
    """What the transforms do to lengths."""

    axes: tuple[Axis, ...]
    speeds: tuple[int, ...]


class Origin(NamedTuple):
    """A run of a table's examples that lie side by side in one source."""

    first: int  # In the numbers of the whole corpus.
    size: int
    effects: Effects | None = None  # If its source has transforms of its own.


@dataclass(frozen=True)
class Table:
    """One corpus as numbers. Its examples lie in blocks of a few megabytes, or of a row group."""

    lengths: Sequence[Ints]  # Per axis, each example's stored length, or the longest of its possible partners.
    blocks: Ints  # The example at which each block starts, and the end.
    block_bytes: Ints
    seekable: Mask  # Per block: whether a part of one of its examples can be read without the rest.
    ranged: Mask  # Per block: whether one of its examples can be read without the others.
    shards: Ints  # The example at which each shard starts, and the end.
    origins: tuple[Origin, ...]
    keep: Mask | None = None
    groups: Ints | None = None
    rates: Floats | None = None  # Each example's lead rate, where they differ.
    repeats: Floats | None = None  # How often each example comes in a pass, on average.
    pairings: Sequence[Pairing] = ()  # They go by the numbers of the whole corpus.
    regions: Regions | None = None  # That crops stay inside.

    def __len__(self) -> int:
        return int(self.blocks[-1])

    @property
    def all_shards(self) -> Held:
        return ((0, len(self.shards) - 1),)

    def _run_of_shards(self, low: int, high: int) -> "Table":
        (origin,) = self.origins
        first = int(self.shards[low])
        end = int(self.shards[high])
        own = slice(first, end)
        blocks = slice(*np.searchsorted(self.blocks, [first, end]))
        return Table(
            lengths=[lengths[own] for lengths in self.lengths],
            blocks=np.append(self.blocks[blocks], end) - first,
            block_bytes=self.block_bytes[blocks],
            seekable=self.seekable[blocks],
            ranged=self.ranged[blocks],
            shards=self.shards[low : high + 1] - first,
            origins=(origin._replace(first=origin.first + first, size=end - first),),
            keep=None if self.keep is None else self.keep[own],
            groups=None if self.groups is None else self.groups[own],
            rates=None if self.rates is None else self.rates[own],
            repeats=None if self.repeats is None else self.repeats[own],
            pairings=self.pairings,
            regions=None if self.regions is None else self.regions[own],
        )

    def only(self, held: Held) -> "Table":
        """The table of one source as it was before it got its other shards."""
        if held == self.all_shards:
            return self
        return Table.join([self._run_of_shards(low, high) for low, high in held])

    @staticmethod
    def join(tables: Sequence["Table"]) -> "Table":
        if len(tables) == 1:
            return tables[0]
        firsts = edges_of(np.array(list(map(len, tables))))

        def column(name: str, absent: object) -> AnyArray | None:
            if all(getattr(table, name) is None for table in tables):
                return None
            parts = []
            for table in tables:
                values = getattr(table, name)
                parts.append(np.full(len(table), absent) if values is None else values)
            return np.concatenate(parts)

        def edges(name: str) -> Ints:
            starts = [getattr(table, name)[:-1] + first for table, first in zip(tables, firsts[:-1], strict=True)]
            return np.concatenate([*starts, firsts[-1:]])

        regions = [table.regions for table in tables if table.regions is not None]
        return Table(
            lengths=[np.concatenate(parts) for parts in zip(*(table.lengths for table in tables), strict=True)],
            blocks=edges("blocks"),
            block_bytes=np.concatenate([table.block_bytes for table in tables]),
            seekable=np.concatenate([table.seekable for table in tables]),
            ranged=np.concatenate([table.ranged for table in tables]),
            shards=edges("shards"),
            origins=tuple(origin for table in tables for origin in table.origins),
            keep=column("keep", True),
            groups=column("groups", 0),
            rates=column("rates", 0),
            repeats=column("repeats", 1.0),
            pairings=tables[0].pairings,
            regions=Regions.join(regions) if regions else None,
        )
