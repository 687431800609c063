"""The part of a stream that is in memory, as shards. So it is indexed, filtered and read as stored shards are."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.index import ShardIndex, find_refs
from streambatch.corpus.measuring import measure_rows, with_measures
from streambatch.corpus.shards import F, Shards
from streambatch.fields.base import Field, SequenceField
from streambatch.fields.binding import bind, column_of, reading
from streambatch.formats.listing import Listing
from streambatch.formats.refs import Refs
from streambatch.formats.shard import Record, Shard, by_origin
from streambatch.storage.settings import Storage


def _measured_refs(shard: Shard, field: Field) -> Refs:
    refs = find_refs(shard, field)
    if isinstance(field, SequenceField) and field.runs_own_code:
        return with_measures(refs, measure_rows(ShardIndex(shard, {field: refs}), field))
    return refs


class Sample(Protocol):
    """What is known of the shards that a stream comes from."""

    @property
    def listings(self) -> Sequence[Listing]:
        """Those from which an index would learn the names."""

    def first_number(self, name: str) -> int:
        """The number in the corpus of a shard's first example."""


class HeldShards(Shards):
    identity = None

    def __init__(
        self, records: Sequence[Record], storage: Storage, sample: Sample | None, *, infers: bool, is_settled: bool
    ) -> None:
        """If it `infers` the fields, a sample decides them. Once they are settled, the records may lack some."""
        self._records = by_origin(records)
        self.shards = [run[0].origin.shard(run) for run in self._records]
        self.files = [shard.file for shard in self.shards]
        self.storage = storage
        self.name = "the start of the stream" + (" (an index sees all: leave out stream=True)" if sample else "")
        self._sample = sample
        self._infers = infers
        self._settled = is_settled
        self._refs: dict[tuple[int, Field], Refs] = {}

    @property
    def listings(self) -> Sequence[Listing]:
        if self._sample and self._infers:
            return self._sample.listings
        return [shard.listing for shard in self.shards]

    def index(self, number: int, fields: Sequence[Field], *, verify: bool = False) -> ShardIndex:
        shard = self.shards[number]
        for field in fields:
            if (number, field) not in self._refs:
                self._refs[number, field] = _measured_refs(shard, field)
        return ShardIndex(shard, {field: self._refs[number, field] for field in fields})

    def bind(self, name: str, field: F) -> F | None:
        if self._settled:
            return reading(field, field.stored or name)
        bound = super().bind(name, field)
        if bound is None and self._sample:
            return bind(name, field, self._sample.listings)
        return bound

    def must_hold(self, field: Field) -> bool:
        """Not if earlier examples or a sampled shard have shown that it exists."""
        if self._settled:
            return False
        for listing in self._sample.listings if self._sample else ():
            column = column_of(field, listing)
            if column and (not column.path or column.path in listing.json_names):
                return False
        return True

    def example_numbers(self, number: int, rows: Ints, counted: Ints) -> Ints:
        records = [self._records[number][row] for row in rows.tolist()]
        if self._sample is None:
            return np.array([record.row for record in records])
        names = {record.shard_name for record in records}
        firsts = {name: self._sample.first_number(name) for name in names}
        return np.array([firsts[record.shard_name] + record.row for record in records])

    def shard_name(self, number: int, row: int) -> str:
        return self._records[number][row].shard_name
