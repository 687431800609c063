"""A Parquet file as a shard."""

import itertools
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from streambatch.errors import ExampleError
from streambatch.formats.parquet import columns
from streambatch.formats.parquet.blobs import locate_bytes, locate_files
from streambatch.formats.parquet.extents import ExtentList, load_extent
from streambatch.formats.parquet.file import PAGED_ROW_BYTES, ParquetFile
from streambatch.formats.parquet.listrows import list_rows
from streambatch.formats.parquet.lists import locate_lists
from streambatch.formats.part import Part, present, strings
from streambatch.formats.shard import Column, Lists, Shard, Stored, follow, parse_json, wrong_kind
from streambatch.formats.tar.shard import own_record
from streambatch.storage.files import File, LocalFile, Ranges
from streambatch.storage.settings import Storage

OURS = b"streambatch"

_KEY_COLUMNS = ("__key__", "key", "id", "utt_id", "utterance_id", "uttid", "audio_id", "segment_id")
_JUDGED_ROWS = 64  # The start of a column of lists that decides whether it is metadata.


def key_column(kinds: Mapping[str, str]) -> str | None:
    """The column that holds the keys, if there is one."""
    texts = {column.lower(): column for column, kind in kinds.items() if kind == "text"}
    return next((texts[column] for column in _KEY_COLUMNS if column in texts), None)


def json_value(text: str | None, path: str = "") -> Any:
    """The value at a path in some JSON, or the ExampleError that says why it is unreadable."""
    try:
        return None if text is None else follow(parse_json(text), path)
    except ExampleError as error:
        return error


class ParquetShard(Shard):
    def __init__(self, file: File, storage: Storage) -> None:
        super().__init__(file)
        self.parquet = ParquetFile(file)
        self._storage = storage

    @property
    def schema(self) -> pa.Schema:
        return self.parquet.schema

    @property
    def record(self) -> dict[str, Any] | None:
        return own_record((self.schema.metadata or {}).get(OURS), self.file.name)

    def group_sizes(self, name: str) -> list[tuple[int, int, int]]:
        """Number, rows and a column's bytes, for each row group that has rows."""
        return [(group, rows, self.parquet.size(group, [name])) for group, rows in self.parquet.groups.items()]

    def _ragged(self, name: str) -> bool:
        """Whether a column of short lists starts with rows that are no arrays, which makes it metadata."""
        for group, rows in self.parquet.groups.items():
            short = self.parquet.size(group, [name]) < rows * PAGED_ROW_BYTES
            return short and bool(list_rows(self.parquet.first_rows(name, _JUDGED_ROWS)).errors)
        return False

    def _falls_back(self, group: int, first: str, second: str) -> bool:
        """Whether some row lacks the column `first` and has `second`."""
        if not self.parquet.may_have_nulls(group, first):
            return False
        for batch in self.parquet.batches([first, second], [group]):
            if (~present(columns.select(batch, first)) & present(columns.select(batch, second))).any():
                return True
        return False

    def _names_files(self, name: str, kinds: Mapping[str, str]) -> bool:
        """Whether some row of a struct of samples has only a path. The column is then read as files."""
        if kinds.get(f"{name}.path") != "text" or f"{name}.sampling_rate" not in kinds:
            return False
        return any(self._falls_back(group, f"{name}.array", f"{name}.path") for group in self.parquet.groups)

    def kinds(self) -> dict[str, str]:
        """The kinds of `columns.kinds`, but for lists whose rows say otherwise."""
        kinds = columns.kinds(self.schema)
        for name in [name for name, kind in kinds.items() if kind == "lists"]:
            if f"{name}.array" in kinds:
                if self._names_files(name, kinds):
                    kinds[name] = "audio"
            elif name in self.schema.names and self._ragged(name):
                kinds[name] = "value"
        return kinds

    def file_names(self, kinds: Mapping[str, str]) -> list[str | None] | None:
        """The audio files' names without folder or suffix, if those can serve as keys."""
        for name, kind in kinds.items():
            if kind == "audio" and f"{name}.bytes" in kinds and kinds.get(f"{name}.path") == "text":
                paths = self.parquet.whole(f"{name}.path").to_pylist()
                stems = [path and posixpath.splitext(posixpath.basename(path))[0] for path in paths]
                return stems if len(set(stems)) == len(stems) else None
        return None

    def _keys(self, key: str | None, kinds: Mapping[str, str]) -> pa.Array:
        if key:
            return self.parquet.whole(key).cast(pa.large_string())
        if names := self.file_names(kinds):
            return strings(names)
        return pa.nulls(sum(self.parquet.groups.values()), pa.large_string())

    def scan(self) -> Part:
        with self.parquet.reading():
            kinds = self.kinds()
            key = key_column(kinds)
            keys = self._keys(key, kinds)
            stored = {name: kind for name, kind in kinds.items() if name in self.schema.names}
            for name in [name for name, kind in stored.items() if kind == "bytes"]:
                stored[name] = columns.blob_kind(next(self.parquet.arrays(name), pa.nulls(0)))
        self.file.check()
        return Part(
            {"key": keys},
            {
                "format": "parquet",
                "stored": stored,
                "nested": {name: kind for name, kind in kinds.items() if name not in stored},
                "key": key,
                "groups": list(self.parquet.groups.values()),
                "ours": self.record is not None,
                "rates": (self.record or {}).get("rates", {}),
            },
        )

    def verify_structure(self, base: Part) -> None:
        for _ in self.parquet.batches(None):  # pyarrow compares each page with its CRC.
            pass

    def values(self, base: Part, column: Column) -> pa.Array | list[Any]:
        if column.kind in ("audio", "array", "image", "video"):
            raise wrong_kind(column, "sb.Text or sb.Value")
        array = self.parquet.whole(column.names[0])
        if column.kind != "json":
            return array
        return [json_value(text, column.path) for text in array.to_pylist()]

    def _located(
        self, name: str, nested: Mapping[str, str], extents: ExtentList
    ) -> Iterator[Stored | ExampleError | None]:
        """Each row of a column of bytes or of structs, or None if it holds no data itself."""
        is_struct = pa.types.is_struct(columns.bare(columns.type_of(self.schema, name)))
        has_bytes = nested.get(f"{name}.bytes") == "bytes"
        has_samples = nested.get(f"{name}.array") == "lists"
        for group in self.parquet.groups:
            if not is_struct:
                yield from locate_bytes(self.parquet, name, group, extents)
            elif not has_bytes or (has_samples and self._falls_back(group, f"{name}.bytes", f"{name}.array")):
                yield from locate_files(self.parquet, name, group, extents)
            else:
                yield from locate_bytes(self.parquet, f"{name}.bytes", group, extents)

    def blobs(self, base: Part, column: Column, extents: list[Any]) -> Iterator[Stored | ExampleError | None]:
        if column.kind not in ("audio", "array", "image", "video", "bytes", "text", "json"):
            raise wrong_kind(column, "a field of bytes")
        name = column.names[0]
        nested = base.meta["nested"]
        with self.parquet.reading():
            paths: Iterator[str | None] = itertools.repeat(None)
            if nested.get(f"{name}.path") == "text":
                paths = iter(self.parquet.whole(f"{name}.path").to_pylist())
            for found, path in zip(self._located(name, nested, ExtentList(self.file, extents)), paths, strict=False):
                yield self.outside(path) if found is None and path else found

    def outside(self, path: str) -> Stored | ExampleError:
        """The file that a row names in place of holding its bytes. Only local shards may name files."""
        folder = os.path.dirname(self.file.location)
        roots: list[str | os.PathLike[str]] = []
        if self._storage.root:
            roots = [self._storage.root]
        elif not self.file.remote:
            roots = [folder, os.path.dirname(folder)]
        for root in roots:
            if os.path.isfile(found := os.path.abspath(os.path.join(root, path))):
                return Stored(LocalFile.at(found).blob(), 0, path=found)
        return ExampleError(
            f"it holds no bytes, and its file {path!r} is not in {roots or 'reach'}. Give its folder as root=."
        )

    def lists(self, base: Part, column: Column, extents: list[Any]) -> Lists:
        name = column.names[0]
        nested = base.meta["nested"]
        leaf = f"{name}.array" if f"{name}.array" in nested else name
        has_rates = f"{name}.sampling_rate" in nested
        samples = has_rates or column.samples
        with self.parquet.reading():
            if has_rates:
                rates = self.parquet.whole(f"{name}.sampling_rate").to_pylist()
            else:
                rates = base.meta["rates"].get(name, 0)
            return locate_lists(self.parquet, leaf, ExtentList(self.file, extents), rates, samples=samples)

    def load(self, extent: Sequence[Any]) -> Ranges:
        return load_extent(self.parquet, extent)
