"""Reads a Parquet file once from start to end, as dicts."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from streambatch.errors import ExampleError
from streambatch.shards import columns
from streambatch.shards.memory import plain_value
from streambatch.shards.parquet import ParquetShard, key_column
from streambatch.shards.records import Origin, Record
from streambatch.shards.shard import parse_json


def _python(array: pa.Array, kind: str) -> list[Any]:
    if kind == "lists" and not pa.types.is_struct(array.type):
        shapes, values = columns.ListShapes(), columns.flatten(array)[0]
        shapes.add(array, 0)
        lists = shapes.result(0)
        if not lists.errors:
            spans = zip(
                (lists.offset // values.itemsize).tolist(), lists.length.tolist(), lists.form.tolist(), strict=True
            )
            sizes = [(int(np.prod(shape)), shape) for _, shape, _ in lists.forms]
            return [
                None
                if n < 0
                else values[at : at + n * sizes[form][0]].reshape(n, *sizes[form][1])
                if sizes[form][1]
                else values[at : at + n]
                for at, n, form in spans
            ]
    return [parse_json(value) if kind == "json" and value is not None else value for value in array.to_pylist()]


def _plain_column(shard: ParquetShard, array: pa.Array, kind: str, keys: list[str]) -> list[Any]:
    values = _python(array, kind)
    for row, value in enumerate(values) if pa.types.is_struct(array.type) else ():
        if kind in ("audio", "image", "video") and value:
            found = shard.outside(value["path"]) if value["bytes"] is None and value.get("path") else None
            if isinstance(found, ExampleError):
                raise ExampleError(f"{shard.file.name}: example {keys[row]!r}: {found}")
            values[row] = found.blob.read() if found else value["bytes"]
        else:
            values[row] = plain_value(value)
    return values


def parquet_examples(shard: ParquetShard, groups: list[int] | None = None) -> Iterator[Record]:
    kinds, record, count = columns.kinds(shard.schema), shard.record, 0
    key, origin = key_column(kinds), Origin(shard.file.name, {"rates": record["rates"]} if record else {})
    for batch in shard.batches(None, groups, 2 << 20):  # Small, as each is in memory several times over.
        stem, given = origin.name.rpartition("/")[2], batch[key].to_pylist() if key else [None] * len(batch)
        keys = [f"{stem}/{number}" if found is None else found for number, found in enumerate(given, count)]
        held = {
            name: _plain_column(shard, batch[name], kinds[name], keys) for name in batch.schema.names if name != key
        }
        rows = (
            map(dict, map(zip, itertools.repeat(held), zip(*held.values(), strict=True)))
            if held
            else ({} for _ in keys)
        )
        yield from zip(keys, rows, itertools.repeat(origin))
        count += len(batch)
