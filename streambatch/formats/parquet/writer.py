"""Writes one Parquet shard. The same examples always give the same bytes.

Payload is stored plainly and uncompressed, so that a reader finds each example as a byte range.
"""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from streambatch.arrays import AnyArray
from streambatch.errors import ExampleError
from streambatch.formats.arrow import arrow, strings
from streambatch.formats.dicts import value_bytes, value_kind
from streambatch.formats.kinds import usual_suffix
from streambatch.formats.own import record_text
from streambatch.formats.parquet.scan import OURS
from streambatch.formats.writing import Keyed, Notes, SmallType, Values, column_values, json_text
from streambatch.plan.integers import edges_of, run_edges
from streambatch.storage.identity import seal

_GROUP_BYTES = 8 << 20
_GROUP_ROWS = 8192
_EXACT_IN_FLOAT = 2**53
_NUMBER_TYPES = {"bool": pa.bool_(), "int": pa.int64(), "float": pa.float64()}


def _nulls(values: Sequence[Any]) -> pa.Array | None:
    missing = [value is None for value in values]
    return pa.array(missing) if any(missing) else None


@dataclass(frozen=True)
class _SmallColumn:
    """Text, numbers, or anything else as JSON text."""

    name: str
    type: SmallType

    def build(self, keys: Sequence[str], values: Sequence[Any]) -> pa.Array:
        if self.type == "json":
            return strings([None if value is None else json_text(value) for value in values], pa.string())
        if self.type == "str":
            return strings(values, pa.string())
        if self.type == "float":
            self._refuse_rounding(keys, values)
        return pa.array(values, _NUMBER_TYPES[self.type])

    def _refuse_rounding(self, keys: Sequence[str], values: Sequence[Any]) -> None:
        for key, value in zip(keys, values, strict=True):
            if isinstance(value, int) and abs(value) > _EXACT_IN_FLOAT:
                raise ExampleError(
                    f"Example {key!r}: {self.name!r} is {value}, which a Parquet column of floats would round. Use tar."
                )


@dataclass(frozen=True)
class _BytesColumn:
    """Encoded files. Audio is laid out as Hugging Face datasets expects it."""

    name: str
    audio: bool

    def build(self, keys: Sequence[str], values: Sequence[Any]) -> pa.Array:
        for key, value in zip(keys, values, strict=True):
            if not isinstance(value, bytes | None):
                raise ExampleError(
                    f"Example {key!r}: {self.name!r} is not bytes, as in other examples. Store them alike."
                )
        data = strings(values, pa.binary())
        if not self.audio:
            return data
        paths = [
            f"{key}.{usual_suffix(self.name, value)}" if value else value
            for key, value in zip(keys, values, strict=True)
        ]
        return pa.StructArray.from_arrays([data, strings(paths, pa.string())], ["bytes", "path"], mask=_nulls(values))


@dataclass(frozen=True)
class _ArrayColumn:
    """Arrays as lists of frames."""

    name: str
    empty: AnyArray  # It has the type and the frame shape that all must have.

    def _checked(self, key: str, value: Any) -> AnyArray:
        empty = self.empty
        if value is None or (isinstance(value, list | np.ndarray | str | bytes | dict) and not len(value)):
            return empty
        if not isinstance(value, np.ndarray) or value.dtype != empty.dtype or value.shape[1:] != empty.shape[1:]:
            raise ExampleError(
                f"Example {key!r}: {self.name!r} is not {empty.dtype} with frames of {empty.shape[1:]}, "
                "as one Parquet column needs. Use tar."
            )
        return value

    def build(self, keys: Sequence[str], values: Sequence[Any]) -> pa.Array:
        arrays = [self._checked(key, value) for key, value in zip(keys, values, strict=True)]
        dtype = self.empty.dtype
        if dtype.kind == "c":
            raise ExampleError(f"Example {keys[0]!r}: {self.name!r} is {dtype}, which Parquet cannot hold. Use tar.")
        flat = np.concatenate(arrays).reshape(-1)
        frames = pa.array(flat) if dtype.kind == "b" else arrow(flat)  # Arrow packs booleans into bits.
        for size in reversed(self.empty.shape[1:]):
            frames = pa.FixedSizeListArray.from_arrays(frames, size)
        edges = edges_of(np.array([len(array) for array in arrays]))
        return pa.ListArray.from_arrays(arrow(edges.astype(np.int32)), frames, mask=_nulls(values))


_Column = _SmallColumn | _BytesColumn | _ArrayColumn


def _column(name: str, rows: Sequence[Values], notes: Notes) -> _Column:
    """The first payload under this name decides what the column is."""
    if name in notes.arrays:
        return _ArrayColumn(name, notes.arrays[name])
    for row in rows:
        value = row.get(name)
        if isinstance(value, np.ndarray):
            return _ArrayColumn(name, value[:0])
        if isinstance(value, bytes):
            return _BytesColumn(name, audio=value_kind(name, value) == "audio")
    return _SmallColumn(name, notes.types.get(name, "json"))


def _columns(rows: Sequence[Values], notes: Notes) -> list[_Column]:
    """Payload first, then the small columns of the whole corpus, each by name."""
    small = notes.types.keys() - {"key"}
    others = {name for row in rows for name in row}.union(notes.arrays) - small
    return [_column(name, rows, notes) for name in [*sorted(others), *sorted(small)]]


def _row_groups(rows: Sequence[Values], columns: Sequence[_Column]) -> list[slice]:
    if not rows:
        return [slice(0, 0)]
    payload = [column.name for column in columns if not isinstance(column, _SmallColumn)]
    sizes = np.zeros(len(rows), np.int64)
    for name in payload:
        sizes += [value_bytes(row[name]) if name in row else 0 for row in rows]
    starts = edges_of(sizes)[:-1]
    edges = run_edges(starts // _GROUP_BYTES, np.arange(len(rows)) // _GROUP_ROWS)
    return [slice(low, high) for low, high in pairwise(edges.tolist())]


def _table(keys: Sequence[str], rows: Sequence[Values], columns: Sequence[_Column], notes: Notes) -> pa.Table:
    arrays = {"key": strings(keys, pa.string())}
    for column in columns:
        arrays[column.name] = column.build(keys, [row.get(column.name) for row in rows])
    as_json = [column.name for column in columns if isinstance(column, _SmallColumn) and column.type == "json"]
    record = record_text(notes.rates, notes.optional, json=as_json)
    return pa.table(arrays, metadata={OURS: record})


class _Hashing(io.RawIOBase):
    """Hashes what is written through it."""

    def __init__(self, out: BinaryIO) -> None:
        self._out = out
        self.contents = xxhash.xxh3_128()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._out.tell()

    def write(self, data: Any) -> int:
        self.contents.update(data)
        return self._out.write(data)


def _open(sink: _Hashing, schema: pa.Schema, columns: Sequence[_Column]) -> pq.ParquetWriter:
    small = [column.name for column in columns if isinstance(column, _SmallColumn)]
    return pq.ParquetWriter(
        sink,
        schema,
        compression=dict.fromkeys(["key", *small], "zstd"),
        use_dictionary=small,
        write_statistics=["key", *small],
        write_page_checksum=True,
    )


def write_parquet(out: BinaryIO, examples: Iterable[Keyed], notes: Notes) -> None:
    """Adds the types of the examples' small values to `notes`."""
    keys = []
    rows = []
    for key, values in examples:
        # The rows wait for the whole shard, and a generator may fill the same array again.
        copied = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in values.items()}
        row = column_values(copied)
        notes.learn(row)
        keys.append(key)
        rows.append(row)
    columns = _columns(rows, notes)
    sink = _Hashing(out)
    writer = None
    for group in _row_groups(rows, columns):
        table = _table(keys[group], rows[group], columns, notes)
        if writer is None:
            writer = _open(sink, table.schema, columns)
        writer.write_table(table, row_group_size=max(len(table), 1))
    assert writer is not None
    # Not in the schema's metadata, which a program that edits the table would copy.
    writer.add_key_value_metadata({"streambatch.seal": seal(sink.contents, sink.tell())})
    writer.close()
