"""Where the frames of a window's rows lie in their shards, if they are stored just as a batch holds them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from streambatch.arrays import Ints
from streambatch.plan.integers import edges_of
from streambatch.storage import bounds
from streambatch.storage.buffer import merge

_BRIDGED_BYTES = 256  # Between two small rows that are read in one call.
_SHARD_STRIDE = 2 * bounds.OFFSET  # Lays the offsets of all shards on one line.


class Gathered(NamedTuple):
    """Runs of neighbouring rows, laid end to end in one array."""

    shard: Ints  # Of each run.
    offset: Ints
    edges: Ints  # Of the runs in the array.
    first: Ints  # For each row, where its frames start in the array.


@dataclass(frozen=True, kw_only=True)
class Stretches:
    """Each array has an item for each row."""

    shard: Ints
    offset: Ints  # Of its first frame.
    size: Ints
    checksum: Ints  # NO_CHECKSUM unless the row is the whole value.
    header: Ints  # What the checksum covers before the frames.

    @cached_property
    def gathered(self) -> Gathered:
        on_line = self.shard * _SHARD_STRIDE + self.offset
        low, high, run = merge(on_line - self.header, on_line + self.size, _BRIDGED_BYTES)
        edges = edges_of(high - low)
        shifts = edges[:-1] - low
        return Gathered(low // _SHARD_STRIDE, low % _SHARD_STRIDE, edges, on_line + shifts[run])
