"""Reads a Parquet file once from start to end, as dicts."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from streambatch.errors import ExampleError
from streambatch.formats.parquet import columns
from streambatch.formats.parquet.listrows import list_rows
from streambatch.formats.parquet.shard import ParquetShard, json_value, key_column
from streambatch.formats.parquet.structs import Held, held_values
from streambatch.formats.records import Origin, Record
from streambatch.formats.waves import Wave, encode_wave

_BATCH_BYTES = 2 << 20  # Small, as each batch is in memory several times over.


def _arrays(array: pa.Array) -> list[Any]:
    """A row that is no array stays a list, which sb.Value can take."""
    rows = list_rows(array)
    values: list[Any] = rows.arrays()
    if rows.errors:
        lists = columns.plain(array)
        for row in rows.errors:
            values[row] = lists[row].as_py()
    return values


def _file(shard: ParquetShard, value: Held) -> Held:
    """The bytes of what a row of a struct holds."""
    if isinstance(value, str):
        found = shard.outside(value)
        return found if isinstance(found, ExampleError) else found.blob.read()
    return encode_wave(value) if isinstance(value, Wave) else value


def _values(shard: ParquetShard, array: pa.Array, name: str, kinds: Mapping[str, str]) -> list[Any]:
    """A column's plain values. An unreadable one is an ExampleError."""
    kind = kinds[name]
    if kind == "json":
        return [json_value(text) for text in array.to_pylist()]
    if kind in ("audio", "image", "video"):
        return [_file(shard, value) for value in held_values(array)]
    if kind != "lists":
        return list((columns.plain(array) if isinstance(array, pa.ExtensionArray) else array).to_pylist())
    if f"{name}.sampling_rate" in kinds:
        return [_file(shard, value) if isinstance(value, str) else value for value in held_values(array)]
    return _arrays(columns.members(array)["array"] if f"{name}.array" in kinds else array)


def parquet_examples(shard: ParquetShard, groups: list[int] | None = None) -> Iterator[Record]:
    """The examples of a file, or of some row groups. For those, nothing is looked up in the rest of the file."""
    with shard.parquet.reading():
        kinds = shard.kinds() if groups is None else columns.kinds(shard.schema)
        key = key_column(kinds)
        file_names = shard.file_names(kinds) if groups is None and key is None else None
        record = shard.record
        origin = Origin(shard.file.name, {"rates": record["rates"]} if record else {})
        stem = origin.name.rpartition("/")[2]
        count = 0
        for batch in shard.parquet.batches(None, groups, _BATCH_BYTES):
            if key:
                given = batch[key].to_pylist()
            else:
                given = file_names[count : count + len(batch)] if file_names else [None] * len(batch)
            keys = [f"{stem}/{number}" if found is None else found for number, found in enumerate(given, count)]
            held = {name: _values(shard, batch[name], name, kinds) for name in batch.schema.names if name != key}
            rows = zip(*held.values(), strict=True) if held else itertools.repeat((), len(keys))
            examples = map(dict, map(zip, itertools.repeat(held), rows))
            yield from zip(keys, examples, itertools.repeat(origin))
            count += len(batch)
