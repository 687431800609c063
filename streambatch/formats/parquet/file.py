"""Reads a Parquet file through pyarrow: its footer, and its columns in bounded pieces."""

import io
from collections.abc import Generator, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from streambatch.formats.parquet import columns
from streambatch.formats.parquet.footer import checked_metadata
from streambatch.formats.parquet.pages import CODECS, Page, check_sizes, pages
from streambatch.formats.parquet.table import READ_BYTES, TableFile
from streambatch.storage.files import Blob, BlobIO

PAGED_ROW_BYTES = 2048  # Below this, pyarrow decodes a row group faster than Python could walk its pages.

_MOST_BATCH_ROWS = 65536
_LOCAL_BUFFER = 1 << 20
_REMOTE_BUFFER = 8 << 20


class _Footer(NamedTuple):
    metadata: Any
    schema: pa.Schema


def _start(chunk: Any) -> int:
    start: int = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start


class ParquetFile(TableFile):
    def _open(self, metadata: Any = None) -> pq.ParquetFile:
        source: Any = io.BufferedReader(BlobIO(self.file.blob())) if self.file.remote else self.file.location
        return pq.ParquetFile(
            source,
            metadata=metadata,
            pre_buffer=False,
            buffer_size=_REMOTE_BUFFER if self.file.remote else _LOCAL_BUFFER,
            page_checksum_verification=True,
        )

    @cached_property
    def _footer(self) -> _Footer:
        with self.reading(), self._open(checked_metadata(self.file)) as opened:
            return _Footer(opened.metadata, opened.schema_arrow)

    @property
    def stored_schema(self) -> pa.Schema:
        return self._footer.schema

    @cached_property
    def groups(self) -> dict[int, int]:
        """The footer's own total is not used: some writers leave it 0."""
        metadata = self._footer.metadata
        found = {}
        with self.reading():
            for group in range(metadata.num_row_groups):
                about = metadata.row_group(group)
                most = about.column(0).num_values if about.num_columns else 0
                if not 0 <= about.num_rows <= most:
                    raise ValueError(f"row group {group} declares {about.num_rows} rows and {most} values")
                if about.num_rows:
                    found[group] = about.num_rows
        return found

    def _chunks(self, group: int, names: Sequence[str] | None) -> dict[int, Any]:
        """The chunks of some columns of a row group, or of all, by their place in the schema."""
        about = self._footer.metadata.row_group(group)
        prefixes = tuple(f"{name}." for name in names) if names else ""
        chunks = enumerate(map(about.column, range(about.num_columns)))
        return {at: chunk for at, chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)}

    def stored_size(self, group: int, names: Sequence[str] | None) -> int:
        return sum(chunk.total_uncompressed_size for chunk in self._chunks(group, names).values())

    def _check_pages(self, group: int, names: Sequence[str] | None) -> None:
        if self.file.remote:  # It would take a request for each page.
            return
        for chunk in self._chunks(group, names).values():
            start = _start(chunk)
            if not 0 <= start <= self.file.size:
                raise ValueError(f"a column of row group {group} lies outside the file")
            rest = Blob(self.file, start, self.file.size - start)
            check_sizes(rest, chunk.num_values, chunk.total_uncompressed_size)

    def stored_batches(
        self, names: Sequence[str] | None, groups: Sequence[int], size: int, *, indexed: bool
    ) -> Generator[pa.RecordBatch]:
        with self._open(self._footer.metadata) as opened:
            for group in groups:
                count = self._footer.metadata.row_group(group).num_rows
                rows = size * count // max(self.stored_size(group, names), 1)
                rows = min(max(rows, 1), _MOST_BATCH_ROWS)
                if not indexed:
                    self._check_pages(group, names)
                read = 0
                for batch in opened.iter_batches(rows, row_groups=[group], columns=names, use_threads=False):
                    read += len(batch)
                    if read > count or (names and not batch.num_columns):  # pyarrow lets both pass.
                        raise ValueError(f"row group {group} does not match the footer")
                    yield batch
                if read < count:
                    raise ValueError(f"row group {group} gives {read} of its {count} rows")

    def list_shapes(self, name: str) -> Iterator[pa.Array]:
        """Its smallest member tells as much as all of it."""
        for group in self.groups:
            smallest = min(self._chunks(group, [name]).values(), key=lambda chunk: chunk.total_uncompressed_size)
            for batch in self.stored_batches([smallest.path_in_schema], [group], READ_BYTES, indexed=False):
                yield batch.column(name)

    def first_rows(self, name: str, count: int) -> pa.Array:
        with self.reading(), self._open(self._footer.metadata) as opened:
            self._check_pages(min(self.groups), [name])
            for batch in opened.iter_batches(count, [min(self.groups)], [name], use_threads=False):
                return columns.select(batch, name)
            raise ValueError("its first row group gives no rows")

    def _leaf(self, group: int, name: str) -> tuple[Any, Any] | None:
        """The chunk of a column that has just one, and its place in the schema."""
        chunks = self._chunks(group, [name])
        if len(chunks) != 1:
            return None
        at, chunk = chunks.popitem()
        return chunk, self._footer.metadata.schema.column(at)

    def may_have_nulls(self, group: int, name: str) -> bool:
        leaf = self._leaf(group, name)
        if leaf is None:
            return True
        chunk, _ = leaf
        statistics = chunk.statistics
        return statistics is None or not statistics.has_null_count or statistics.null_count > 0

    def pages(self, group: int, name: str, physical: str) -> list[Page]:
        leaf = self._leaf(group, name)
        if leaf is None:
            return []
        chunk, described = leaf
        small = chunk.total_uncompressed_size < self.groups[group] * PAGED_ROW_BYTES
        if small or chunk.compression not in CODECS or described.physical_type != physical:
            return []
        start = _start(chunk)
        if not 0 <= start <= self.file.size - chunk.total_compressed_size:
            return []
        level_runs = (described.max_definition_level > 0) + (described.max_repetition_level > 0)
        found = pages(Blob(self.file, start, chunk.total_compressed_size), CODECS[chunk.compression], level_runs)
        if any(page.raw > chunk.total_uncompressed_size for page in found):  # It would be allocated on trust.
            return []
        return found
