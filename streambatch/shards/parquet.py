"""A Parquet file as a shard."""

import contextlib
import io
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from streambatch.errors import Error, ExampleError, ShardError
from streambatch.shards import columns
from streambatch.shards.files import Blob, BlobIO, File, LocalFile, Memory, Ranges, Shifted
from streambatch.shards.pages import CODECS, Page, decompress, pages, values_start
from streambatch.shards.part import Part, present, strings
from streambatch.shards.shard import Column, Lists, Shard, Stored, follow, parse_json, wrong_kind
from streambatch.shards.storage import Storage
from streambatch.shards.tar import own_record

OURS = b"streambatch"

_KEY_COLUMNS = ("__key__", "key", "id", "utt_id", "utterance_id", "uttid", "audio_id", "segment_id")
_PAGED_ROW_BYTES = 2048  # Below this, pyarrow decodes a row group faster than Python could walk its pages.
_READ_BYTES = 16 << 20


def key_column(kinds: Mapping[str, str]) -> str | None:
    """The column that holds the keys, if there is one."""
    texts = {column.lower(): column for column, kind in kinds.items() if kind == "text"}
    return next((texts[column] for column in _KEY_COLUMNS if column in texts), None)


class ParquetShard(Shard):
    def __init__(self, file: File, storage: Storage) -> None:
        super().__init__(file)
        self._storage = storage

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except (pa.ArrowException, OSError, ValueError, LookupError, StopIteration) as error:
            self.file.check()
            raise ShardError(f"{self.file.name} is cut or damaged: {error}. Fetch or write the shard again.") from error

    def _open(self, metadata: Any = None) -> pq.ParquetFile:
        source: Any = io.BufferedReader(BlobIO(self.file.blob())) if self.file.remote else self.file.location
        return pq.ParquetFile(
            source,
            metadata=metadata,
            pre_buffer=False,
            buffer_size=(8 if self.file.remote else 1) << 20,
            page_checksum_verification=True,
        )

    @cached_property
    def _footer(self) -> tuple[Any, pa.Schema]:
        with self._reading(), self._open() as file:
            return file.metadata, file.schema_arrow

    @property
    def schema(self) -> pa.Schema:
        return self._footer[1]

    @property
    def record(self) -> dict[str, Any] | None:
        return own_record((self.schema.metadata or {}).get(OURS), self.file.name)

    def _groups(self) -> list[int]:
        metadata = self._footer[0]
        return [group for group in range(metadata.num_row_groups) if metadata.row_group(group).num_rows]

    def _bytes(self, group: int, names: Sequence[str] | None) -> int:
        about = self._footer[0].row_group(group)
        chunks = (about.column(at) for at in range(about.num_columns))
        return sum(c.total_uncompressed_size for c in chunks if not names or c.path_in_schema.startswith(tuple(names)))

    def group_sizes(self, name: str) -> list[tuple[int, int, int]]:
        """Number, rows and a column's bytes, for each row group that has rows."""
        return [
            (group, self._footer[0].row_group(group).num_rows, self._bytes(group, [name])) for group in self._groups()
        ]

    def batches(
        self, names: Sequence[str] | None, groups: Sequence[int] | None = None, size: int = _READ_BYTES
    ) -> Iterator[pa.RecordBatch]:
        """Some columns, about `size` bytes at a time."""
        with self._reading(), self._open(self._footer[0]) as file:
            for group in self._groups() if groups is None else groups:
                count = file.metadata.row_group(group).num_rows
                rows, read = min(max(size * count // max(self._bytes(group, names), 1), 1), 65536), 0
                for batch in file.iter_batches(rows, row_groups=[group], columns=names, use_threads=False):
                    read += len(batch)
                    yield batch
                if read != count or (names and not batch.num_columns):  # pyarrow lets both pass.
                    raise ValueError(f"row group {group} gives {read} of its {count} rows")

    def _arrays(self, name: str, groups: Sequence[int] | None = None) -> Iterator[pa.Array]:
        return (columns.select(batch, name) for batch in self.batches([name], groups))

    def _whole(self, name: str) -> pa.Array:
        arrays = [columns.plain(array) for array in self._arrays(name)]
        with self._reading():
            (whole := pa.concat_arrays(arrays) if arrays else pa.nulls(0)).validate(full=True)
        return whole

    def _ragged(self, name: str) -> bool:
        """Whether a column of short lists starts with rows that are no arrays, which makes it metadata."""
        group, rows, size = next(iter(self.group_sizes(name)), (0, 0, 0))
        if size >= rows * _PAGED_ROW_BYTES or pa.types.is_struct(self.schema.field(name).type):
            return False
        with self._reading(), self._open(self._footer[0]) as file:
            (shapes := columns.ListShapes()).add(next(file.iter_batches(64, [group], [name], use_threads=False))[0], 0)
        return bool(shapes.errors)

    def scan(self) -> Part:
        with self._reading():
            return self._scan()

    def _scan(self) -> Part:
        metadata, kinds = self._footer[0], columns.kinds(self.schema)
        key = key_column(kinds)
        for name in [name for name, kind in kinds.items() if kind == "bytes" and name in self.schema.names]:
            kinds[name] = columns.blob_kind(next(self._arrays(name), pa.nulls(0)))
        for name in [name for name, kind in kinds.items() if kind == "lists" and name in self.schema.names]:
            kinds[name] = "value" if self._ragged(name) else "lists"
        keys = self._whole(key).cast(pa.large_string()) if key else pa.nulls(metadata.num_rows, pa.large_string())
        paths = [f"{name}.path" for name, kind in kinds.items() if kind == "audio" and f"{name}.path" in kinds]
        if not key and paths:
            stems = [
                path and posixpath.splitext(posixpath.basename(path))[0] for path in self._whole(paths[0]).to_pylist()
            ]
            keys = strings(stems) if len(set(stems)) == len(stems) else keys
        self.file.check()
        return Part(
            {"key": keys},
            {
                "format": "parquet",
                "stored": {name: kind for name, kind in kinds.items() if name in self.schema.names},
                "nested": {name: kind for name, kind in kinds.items() if name not in self.schema.names},
                "key": key,
                "groups": [metadata.row_group(group).num_rows for group in self._groups()],
                "ours": self.record is not None,
                "rates": (self.record or {}).get("rates", {}),
            },
        )

    def values(self, base: Part, column: Column) -> pa.Array | list[Any]:
        if column.kind in ("audio", "array", "image", "video"):
            raise wrong_kind(column, "sb.Text or sb.Value")
        array = self._whole(column.names[0])
        if column.kind != "json":
            return array

        def decode(text: str | None) -> Any:
            try:
                return None if text is None else follow(parse_json(text), column.path)
            except ExampleError as error:
                return error

        return [decode(text) for text in array.to_pylist()]

    def _pages(self, group: int, name: str, physical: str) -> list[Page]:
        """The pages of a column in a row group, if reading them directly is possible and pays."""
        about, schema = self._footer[0].row_group(group), self._footer[0].schema
        leaves = [at for at in range(about.num_columns) if f"{about.column(at).path_in_schema}.".startswith(f"{name}.")]
        if len(leaves) != 1:
            return []
        chunk, leaf = about.column(leaves[0]), schema.column(leaves[0])
        small = chunk.total_uncompressed_size < about.num_rows * _PAGED_ROW_BYTES
        if small or chunk.compression not in CODECS or chunk.physical_type != physical:
            return []
        start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
        levels = (leaf.max_definition_level > 0) + (leaf.max_repetition_level > 0)
        try:
            return list(pages(Blob(self.file, start, chunk.total_compressed_size), CODECS[chunk.compression], levels))
        except (ValueError, LookupError, TypeError, RecursionError):
            return []  # pyarrow reads it then, and says what is wrong with it, if anything is.

    def _page(self, page: Page) -> tuple[memoryview, int]:
        with self._reading():
            data = decompress(self.file.read(page.offset, page.stored), page.raw, page.codec)
        return data, values_start(data, page.levels)

    def _extend(self, extents: list[Any], size: int, *how: Any) -> int:
        start = extents[-1][0] + extents[-1][1] if extents else self.file.size
        extents += [[start, size, *how]][: size > 0]
        return int(start)

    def blobs(self, base: Part, column: Column, extents: list[Any]) -> Iterator[Stored | ExampleError | None]:
        name, nested = column.names[0], base.meta["nested"]
        if column.kind not in ("audio", "array", "image", "video", "bytes", "text", "json"):
            raise wrong_kind(column, "a field of bytes")
        leaf = f"{name}.bytes" if f"{name}.bytes" in nested else name
        paths = iter(self._whole(f"{name}.path").to_pylist()) if f"{name}.path" in nested else None
        for group in self._groups():
            # A value is trusted to lie in a page only if pyarrow decodes the very same bytes.
            places: dict[int, int] = {}
            for page in filter(lambda page: page.plain, self._pages(group, leaf, "BYTE_ARRAY")):
                data, at = self._page(page)
                start = page.offset
                if page.codec:
                    start = self._extend(extents, page.raw, "page", page.offset, page.stored, page.raw, page.codec, 0)
                while at + 4 <= len(data):
                    end = at + 4 + int.from_bytes(data[at : at + 4], "little")
                    places[xxhash.xxh3_128_intdigest(data[at + 4 : end])], at = start + at + 4, end
            whole, passed = None, 0
            for array in self._arrays(leaf, [group]):
                data, edges = columns.bytes_of(array)
                for there, low, high in zip(
                    present(array).tolist(), edges[:-1].tolist(), edges[1:].tolist(), strict=True
                ):
                    path, value = next(paths) if paths else None, data[low:high]
                    place = places.get(xxhash.xxh3_128_intdigest(value)) if places and there else None
                    if there and place is None:
                        if whole is None:
                            self._extend(extents, 1, "bytes", leaf, group)
                            whole = extents[-1]
                        place, whole[1] = whole[0] + passed + low, max(passed + high, 1)
                    yield Stored(Blob.of(value), place) if place is not None else self.outside(path) if path else None
                passed += len(data)

    def outside(self, path: str) -> Stored | ExampleError:
        """The file that a row names in place of holding its bytes. Only local shards may name files."""
        folder = os.path.dirname(self.file.location)
        roots = (
            [self._storage.root] if self._storage.root else [folder, os.path.dirname(folder)] * (not self.file.remote)
        )
        for root in roots:
            if os.path.isfile(found := os.path.abspath(os.path.join(root, path))):
                return Stored(LocalFile.at(found).blob(), 0, path=found)
        return ExampleError(
            f"it holds no bytes, and its file {path!r} is not in {roots or 'reach'}. Give its folder as root=."
        )

    def lists(self, base: Part, column: Column, extents: list[Any]) -> Lists:
        name, nested = column.names[0], base.meta["nested"]
        leaf = f"{name}.array" if f"{name}.array" in nested else name
        rates = self._whole(f"{name}.sampling_rate").to_pylist() if f"{name}.sampling_rate" in nested else None
        shapes = columns.ListShapes()
        for group in self._groups():
            start, size = self._extend(extents, 0), 0
            for array in self._arrays(leaf, [group]):
                size += shapes.add(array, start + size)
            # Pages with a dictionary come first. pyarrow decodes those, and the plain ones are read directly.
            found = [page for page in self._pages(group, leaf, shapes.physical) if not page.dictionary]
            first = max((at + 1 for at, page in enumerate(found) if not page.plain), default=0)
            direct = [(page, self._page(page)[1]) for page in found[first:]] if not shapes.errors else []
            head = size - sum(page.raw - skip for page, skip in direct)
            if head < 0 or (head and not first):
                direct, head = [], size
            self._extend(extents, head, "lists", leaf, group)
            for page, skip in direct:
                self._extend(extents, page.raw - skip, "page", page.offset, page.stored, page.raw, page.codec, skip)
        return shapes.result(rates or base.meta["rates"].get(name, 0))

    def load(self, extent: Sequence[Any]) -> Ranges:
        _, size, how, *where = extent
        with self._reading():
            if how == "page":
                offset, stored, raw, codec, skip = where
                if not codec and not self.file.remote:
                    return Shifted(self.file, offset + skip)
                return Memory(decompress(self.file.read(offset, stored), raw, codec)[skip:])
            pieces: list[Any] = []
            with contextlib.closing(self.batches([where[0]], [where[1]], min(2 * size, _READ_BYTES))) as batches:  # type: ignore[type-var]
                for array in (columns.select(batch, where[0]) for batch in batches):
                    pieces.append(
                        columns.bytes_of(array)[0] if how == "bytes" else columns.flatten(array)[0].view(np.uint8)
                    )
                    if sum(map(len, pieces)) >= size:
                        break
        self.file.check()
        if sum(map(len, pieces)) < size and how == "lists":
            raise self.file.changed()
        return Memory(pieces[0] if len(pieces) == 1 else b"".join(pieces))
