"""Columns that describe each example of a shard, and the file format that holds them."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from streambatch.arrays import Ints
from streambatch.errors import ExampleError
from streambatch.formats.versions import INDEX_VERSION
from streambatch.plan.integers import edges_of
from streambatch.storage.settings import replacing

_MAP_BYTES = 8 << 20
_LARGE_STRING = pa.large_string()


@dataclass(frozen=True)
class Part:
    """NumPy or Arrow columns of one length, and JSON data about them."""

    columns: Mapping[str, Any]
    meta: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]


def numbers(array: pa.Array) -> Ints:
    """A numeric Arrow array as a NumPy view. `to_numpy` would import pandas, which takes longer than a first batch."""
    kind = "f" if pa.types.is_floating(array.type) else "u" if pa.types.is_unsigned_integer(array.type) else "i"
    if not len(array) or pa.types.is_null(array.type):
        return np.zeros(len(array), np.int64 if pa.types.is_null(array.type) else f"{kind}{array.type.bit_width // 8}")
    if pa.types.is_boolean(array.type):
        return _bits(array, 1)
    return np.frombuffer(array.buffers()[1], f"{kind}{array.type.bit_width // 8}", array.offset + len(array))[
        array.offset :
    ]


def _bits(array: pa.Array, buffer: int) -> Ints:
    bits = np.unpackbits(np.frombuffer(array.buffers()[buffer], np.uint8), bitorder="little")
    return bits[array.offset : array.offset + len(array)].view(bool)


def present(array: pa.Array) -> Ints:
    if array.null_count in (0, len(array)):
        return np.full(len(array), not array.null_count)
    return _bits(array, 0)


def arrow(column: Any) -> pa.Array:
    if not isinstance(column, np.ndarray):
        return column
    return pa.Array.from_buffers(
        pa.from_numpy_dtype(column.dtype), len(column), [None, pa.py_buffer(np.ascontiguousarray(column))]
    )


def strings(values: Sequence[str | bytes | None], kind: pa.DataType = _LARGE_STRING) -> pa.Array:
    """What `pa.array` gives for text or bytes, without its import of pandas."""
    encoded = [value.encode() if isinstance(value, str) else value or b"" for value in values]
    there = np.packbits([value is not None for value in values], bitorder="little") if None in values else None
    edges = edges_of(np.fromiter(map(len, encoded), np.int64))
    if kind != _LARGE_STRING and edges[-1] >= 2**31:
        raise ExampleError("A value of over 2 GB does not fit a Parquet column. Use tar.")
    buffers = there, edges if kind == _LARGE_STRING else edges.astype(np.int32), b"".join(encoded)
    return pa.Array.from_buffers(kind, len(values), [None if own is None else pa.py_buffer(own) for own in buffers])


def pick(array: pa.Array, rows: Ints) -> list[Any]:
    """The values at ascending `rows`, which mostly come in runs."""
    if not len(rows):
        return []
    out: list[Any] = []
    for run in (
        [rows] if rows[-1] - rows[0] < 16 + len(rows) else np.split(rows, np.flatnonzero(np.diff(rows) > 16) + 1)
    ):
        values = array[run[0] : run[-1] + 1].to_pylist()
        out += values if len(values) == len(run) else [values[at] for at in (run - run[0]).tolist()]
    return out


def pack(parts: Mapping[str, Part], meta: Mapping[str, Any]) -> Iterator[Any]:
    """One Arrow IPC stream with a single row, in which each column is a list, and then its checksum."""
    names, lists = [], []
    # A part with several names is written once.
    first = {id(part): name for name, part in reversed(list(parts.items()))}
    aliases = {name: first[id(part)] for name, part in parts.items()}
    parts = {name: part for name, part in parts.items() if aliases[name] == name}
    for name, part in parts.items():
        for column, values in part.columns.items():
            names.append([name, column, values.dtype.str if isinstance(values, np.ndarray) else None])
            lists.append(pa.LargeListArray.from_arrays(arrow(np.array([0, len(values)])), arrow(values)))
    head = {
        "version": INDEX_VERSION,
        **meta,
        "names": aliases,
        "columns": names,
        "parts": {name: part.meta for name, part in parts.items()},
    }
    batch = pa.RecordBatch.from_arrays(
        lists, [f"{name}/{column}" for name, column, _ in names], metadata={"streambatch": json.dumps(head)}
    )
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    yield (data := sink.getvalue())
    yield xxhash.xxh3_64_digest(data)


def unpack(data: Any) -> tuple[dict[str, Part], dict[str, Any]]:
    """The parts and metadata that `pack` wrote. Raises ValueError with the reason if they cannot be trusted."""
    view = memoryview(data).cast("B") if len(data) else memoryview(b"")
    if len(view) < 8 or xxhash.xxh3_64_digest(view[:-8]) != view[-8:]:
        raise ValueError("its checksum is wrong")
    try:
        return _unpacked(view[:-8])
    except (pa.ArrowException, OSError, StopIteration, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it is not laid out as an index: {error!r}") from None


def _unpacked(view: memoryview) -> tuple[dict[str, Part], dict[str, Any]]:
    batch = pa.ipc.open_stream(pa.py_buffer(view)).read_next_batch()
    meta = json.loads(batch.schema.metadata[b"streambatch"])
    if meta["version"] not in range(1, INDEX_VERSION + 1):
        raise ValueError(f"it has format version {meta['version']}, which needs a newer streambatch")
    batch.validate()
    columns: dict[str, dict[str, Any]] = {name: {} for name in meta["parts"]}
    for (name, inner, dtype), column in zip(meta.pop("columns"), batch.columns, strict=True):
        values = column.values
        columns[name][inner] = np.frombuffer(values.buffers()[1] or b"", dtype, len(values)) if dtype else values
    parts = {name: Part(columns[name], about) for name, about in meta.pop("parts").items()}
    return {alias: parts[name] for alias, name in meta.pop("names").items()}, meta


def contents(path: Path) -> Any:
    """A file's bytes. Large ones are mapped, so all processes share them; they are only ever replaced, never cut."""
    if path.stat().st_size < _MAP_BYTES:
        return path.read_bytes()
    with pa.memory_map(str(path)) as mapped:  # Python's own mmap would hold a descriptor for as long as it lives.
        return mapped.read_buffer()


def read_cached(path: Path) -> tuple[dict[str, Part], dict[str, Any]]:
    """A file of the cache. One that is missing or damaged reads as empty, and is made again."""
    with contextlib.suppress(OSError, ValueError):
        return unpack(contents(path))
    return {}, {}


def write_parts(path: Path, parts: Mapping[str, Part], meta: Mapping[str, Any]) -> None:
    with replacing(path) as out:
        out.writelines(pack(parts, meta))
