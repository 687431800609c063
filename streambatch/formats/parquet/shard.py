"""A Parquet file as a shard."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from streambatch.errors import ExampleError
from streambatch.formats.arrow import strings
from streambatch.formats.kinds import MEDIA_KINDS
from streambatch.formats.listing import Column, Listing
from streambatch.formats.member_names import NameRule
from streambatch.formats.parquet import columns
from streambatch.formats.parquet.blobs import locate_bytes, locate_files
from streambatch.formats.parquet.extents import ColumnExtent, ExtentList, PageExtent
from streambatch.formats.parquet.file import ParquetFile
from streambatch.formats.parquet.lists import locate_lists
from streambatch.formats.parquet.scan import falls_back, list_table
from streambatch.formats.parquet.table import HeldRows, TableFile
from streambatch.formats.refs import Linked, Measurer, Ref, RefOrFault, Refs
from streambatch.formats.shard import Origin, Record, Shard
from streambatch.formats.small import follow, parse_json
from streambatch.plan.integers import run_edges
from streambatch.storage.buffer import Extent
from streambatch.storage.files import File, LocalFile, Ranges, stamp_of
from streambatch.storage.settings import Storage

_STREAM_BATCH_BYTES = 2 << 20
_JOINED_BYTES = 64 << 10  # Smaller record batches are joined, as each costs some calls.
_ROW_OVERHEAD = 256  # The memory that a held row takes beside its values.


def _json_value(text: str | None, path: str) -> Any:
    try:
        return None if text is None else follow(parse_json(text), path)
    except ExampleError as error:
        return error


def _compact(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """A copy to hold on to. What Arrow's own allocator has decoded takes 1.6 times its size."""
    return pa.concat_batches(batches, memory_pool=pa.system_memory_pool())


class ParquetShard(Shard):
    format = "parquet"
    suffixes: ClassVar[tuple[str, ...]] = (".parquet", ".parq", ".pq")
    reader: ClassVar[type[TableFile]] = ParquetFile

    def __init__(self, file: File, listing: Listing, storage: Storage, parquet: TableFile | None = None) -> None:
        super().__init__(file, listing, storage)
        self.parquet = parquet or self.reader(file)

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return head.startswith(b"PAR1")

    @classmethod
    def scan(cls, file: File, storage: Storage, rule: NameRule | None = None) -> Self:
        parquet = cls.reader(file)
        return cls(file, list_table(parquet, cls.format), storage, parquet)

    @classmethod
    def records(cls, file: File, storage: Storage, rule: NameRule | None) -> Iterator[Record]:
        whole = cls.scan(file, storage)
        origin = _ParquetOrigin.of(whole)
        first = 0
        for decoded in whole.parquet.batches(None, size=_STREAM_BATCH_BYTES):
            batch = _compact([decoded])
            size = batch.nbytes // max(len(batch), 1) + _ROW_OVERHEAD
            keys = whole.listing.keys[first : first + len(batch)].to_pylist()
            for row, key in enumerate(keys):
                yield Record(key, _Row(batch, row), size, origin, file.name, first + row)
            first += len(batch)
        file.check()

    @classmethod
    def count(cls, file: File) -> int:
        return sum(cls.reader(file).groups.values())

    def held(self, batches: Sequence[pa.RecordBatch], keys: pa.Array) -> "ParquetShard":
        """Some of its rows, which are in memory, as a shard."""
        listing = replace(self.listing, keys=keys, groups=list(map(len, batches)))
        return ParquetShard(self.file, listing, self.storage, HeldRows(self.file, batches))

    def held_group(self, group: int) -> "ParquetShard":
        """One row group, without its keys."""
        return self.held(list(self.parquet.batches(None, [group])), pa.nulls(self.parquet.groups[group]))

    def verify_structure(self) -> None:
        for _ in self.parquet.batches(None):  # pyarrow compares each page with its CRC.
            pass

    def small_values(self, column: Column) -> pa.Array | list[Any]:
        if column.kind in MEDIA_KINDS:
            raise column.unreadable_by("sb.Text or sb.Value")
        array = self.parquet.whole(column.names[0])
        if column.kind != "json":
            return array
        return [_json_value(text, column.path) for text in array.to_pylist()]

    def refs(self, column: Column, measure: Measurer) -> Refs:
        if column.kind in ("number", "value"):
            raise column.unreadable_by("a field of bytes")
        if column.kind == "lists":
            return self._lists(column)
        extents = ExtentList(self.file.size)
        refs = Refs.of(self._blobs(column.names[0], extents), measure)
        return replace(refs, extents=extents.extents)

    def _lists(self, column: Column) -> Refs:
        name = column.names[0]
        nested = self.listing.nested
        leaf = f"{name}.array" if f"{name}.array" in nested else name
        with self.parquet.reading():
            if f"{name}.sampling_rate" in nested:
                rates = self.parquet.whole(f"{name}.sampling_rate").to_pylist()
                return locate_lists(self.parquet, leaf, rates, samples=True)
            return locate_lists(self.parquet, leaf, self.listing.rates.get(name, 0), samples=column.samples)

    def _blobs(self, name: str, extents: ExtentList) -> Iterator[RefOrFault]:
        with self.parquet.reading():
            paths: Iterator[str | None] = itertools.repeat(None)
            if self.listing.nested.get(f"{name}.path") == "text":
                paths = iter(self.parquet.whole(f"{name}.path").to_pylist())
            for ref, path in zip(self._held_blobs(name, extents), paths, strict=False):
                yield self._named_file(path) if ref is None and path else ref

    def _held_blobs(self, name: str, extents: ExtentList) -> Iterator[RefOrFault]:
        """Each row of a column of bytes or of structs, or None if it holds no data itself."""
        parquet = self.parquet
        is_struct = pa.types.is_struct(columns.bare(columns.type_of(parquet.schema, name)))
        has_bytes = self.listing.nested.get(f"{name}.bytes") == "bytes"
        has_samples = self.listing.nested.get(f"{name}.array") == "lists"
        for group in parquet.groups:
            if not is_struct:
                yield from locate_bytes(parquet, name, group, extents)
            elif not has_bytes or (has_samples and falls_back(parquet, group, f"{name}.bytes", f"{name}.array")):
                yield from locate_files(parquet, name, group, extents)
            else:
                yield from locate_bytes(parquet, f"{name}.bytes", group, extents)

    def _roots(self) -> list[str | os.PathLike[str]]:
        """Where the paths in a column may start. A remote shard names local files only under a given root."""
        if self.storage.root:
            return [self.storage.root]
        folder = os.path.dirname(self.file.location)
        return [] if self.file.remote else [folder, os.path.dirname(folder)]

    def _named_file(self, path: str) -> RefOrFault:
        """The file that a row names in place of holding its bytes."""
        roots = self._roots()
        for root in roots:
            found = os.path.abspath(os.path.join(root, path))
            if os.path.isfile(found):
                return Ref(LocalFile.at(found).blob(), link=Linked(found, stamp_of([found])))
        return ExampleError(
            f"it holds no bytes, and its file {path!r} is not in {roots or 'reach'}. Give its folder as root=."
        )

    def load(self, extent: Extent) -> Ranges:
        assert isinstance(extent, PageExtent | ColumnExtent)
        with self.parquet.reading():
            return extent.load(self.parquet)


class _Row(NamedTuple):
    batch: pa.RecordBatch
    row: int


def _slices(records: Sequence[Record]) -> Iterator[list[pa.RecordBatch]]:
    """For each record batch that these rows come from, their runs in it."""
    for _, group in itertools.groupby((record.content for record in records), lambda content: id(content.batch)):
        contents = list(group)
        rows = np.array([content.row for content in contents])
        edges = run_edges(rows - np.arange(len(rows))).tolist()
        yield [contents[0].batch.slice(rows[low], high - low) for low, high in itertools.pairwise(edges)]


@dataclass(frozen=True)
class _ParquetOrigin(Origin):
    """The content of its records is a row of a record batch."""

    whole: ParquetShard = field(compare=False)
    layout: tuple[object, ...]  # All that decides how rows are read.

    @staticmethod
    def of(whole: ParquetShard) -> "_ParquetOrigin":
        listing = whole.listing
        folder = os.path.dirname(whole.file.location)
        return _ParquetOrigin(whole, (whole.parquet.schema, listing.kinds, listing.rates, listing.ours, folder))

    def shard(self, records: Sequence[Record]) -> Shard:
        batches = [runs[0] if len(runs) == 1 else _compact(runs) for runs in _slices(records)]
        if sum(record.size for record in records) < len(batches) * _JOINED_BYTES:
            batches = [_compact(batches)]
        return self.whole.held(batches, strings([record.key for record in records]))

    def detached(self, records: Sequence[Record]) -> Sequence[Record]:
        copy = _compact([run for runs in _slices(records) for run in runs])
        return [record._replace(content=_Row(copy, row)) for row, record in enumerate(records)]
