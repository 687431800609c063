"""Tar and Parquet shards: to change their format or size, or to shuffle them."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from streambatch.convert.entry import Broken, Context, Entry, FileBytes, Later, Pending, named_in
from streambatch.corpus.index import ShardIndex, open_index
from streambatch.corpus.naming import naming_of
from streambatch.errors import ExampleError
from streambatch.fields.array import array_or_bytes
from streambatch.formats.locations import SHARD_NAME, find_shards
from streambatch.formats.parquet.shard import ParquetShard
from streambatch.formats.parquet.stream import parquet_examples
from streambatch.formats.records import Record
from streambatch.formats.shard import SMALL_KINDS, Column, Stored, output_name
from streambatch.formats.writers import column_values
from streambatch.storage.checksums import verify
from streambatch.storage.files import Blob, LocalFile
from streambatch.storage.inflate import UnpackedFile, gunzip
from streambatch.storage.settings import Storage

RANK = 50


def detect(paths: Sequence[Path]) -> bool:
    return bool(named_in(paths[0], SHARD_NAME.pattern) if paths[0].is_dir() else SHARD_NAME.match(paths[0].name))


def _member(path: str, offset: int, size: int, unpacked: int | None, gzip: bool, checksum: int) -> Any:
    blob = (
        FileBytes(path, offset, size).blob()
        if unpacked is None
        else Blob(UnpackedFile(LocalFile.at(path), Storage(), unpacked), offset, size)
    )
    data = (gunzip(blob) if gzip else blob).read()
    verify(checksum, data)
    return array_or_bytes(data)


@functools.lru_cache(1)
def _row_group(path: str, version: str, root: Path | None, group: int) -> list[Record]:  # noqa: ARG001
    return list(parquet_examples(ParquetShard(LocalFile.at(path), Storage(root=root)), [group]))


def _cell(path: str, version: str, root: Path | None, group: int, row: int, name: str) -> Any:
    value = _row_group(path, version, root, group)[row][1][name]
    if isinstance(value, list):  # In a column of arrays.
        raise ExampleError(f"its {name!r} is ragged or has a null inside. Repair it.")
    if isinstance(value, ExampleError):
        raise value
    return value


def _payload(indexed: ShardIndex, column: Column, root: Path | None) -> Iterator[Pending | None]:
    shard, about, file = indexed.shard, indexed.base.meta, indexed.shard.file
    if isinstance(shard, ParquetShard):
        for group, rows, size in shard.group_sizes(column.names[0]):
            place = (file.location, file.version, root, group)
            yield from (
                Later(_cell, (*place, row, column.names[0]), size // rows, f"{file.location}:{group}")
                for row in range(rows)
            )
        return
    for found in shard.blobs(indexed.base, column, []):
        if isinstance(found, Stored):
            unpacked = about["unpacked_size"]
            yield Later(
                _member,
                (file.location, found.offset, found.blob.size, unpacked, found.gzip, found.checksum),
                found.blob.size,
                unpacked and file.location,
            )
        else:
            yield None if found is None else Broken(str(found))


def _small_values(indexed: ShardIndex, name: str, kind: str) -> list[Any]:
    values = indexed.shard.values(indexed.base, Column((name,), kind))
    values = values.to_pylist() if isinstance(values, pa.Array) else values
    return [Broken(str(value)) if isinstance(value, ExampleError) else value for value in values]


def _textual(indexed: ShardIndex) -> set[str]:
    """The members that usually hold numbers, but here hold text such as `007`."""
    numeric = [name for name, kind in indexed.base.meta["stored"].items() if kind == "number"]
    return {name for name in numeric if str in map(type, _small_values(indexed, name, "number"))}


def read(paths: Sequence[Path], context: Context) -> Iterator[Entry]:
    storage, number = Storage(root=context.root), 0
    files = find_shards(paths, storage)
    rule = naming_of(files, storage, context.dots).rule
    textual = {name for file in files for name in _textual(open_index(file, storage, rule))}
    for file in files:
        indexed = open_index(file, storage, rule)
        about, columns = indexed.base.meta, {}
        context.rates |= {output_name(name): rate for name, rate in about["rates"].items()}
        for name, kind in about["stored"].items():
            if kind in SMALL_KINDS:
                columns[name] = _small_values(indexed, name, kind)
                if name in textual:
                    columns[name] = [str(value) if type(value) is int else value for value in columns[name]]
            else:
                columns[name] = list(_payload(indexed, Column((name,), kind), context.root))
        columns.pop(about.get("key"), None)
        for row, key in enumerate(indexed.base["key"].to_pylist()):
            values = {name: column[row] for name, column in columns.items() if column[row] is not None}
            values = column_values(values) if about["format"] == "tar" else values
            yield Entry(str(number) if key is None else key, f"{file.name}: row {row}", values)
            number += 1
