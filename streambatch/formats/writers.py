"""Writes one shard, as tar or Parquet. The same examples always give the same bytes."""

import io
import json
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from streambatch.arrays import Ints
from streambatch.errors import ExampleError
from streambatch.formats.memory import column_kinds, value_bytes
from streambatch.formats.parquet import shard as parquet
from streambatch.formats.part import arrow, strings
from streambatch.formats.shard import output_name, sniff, suffix_kind
from streambatch.formats.tar import headers
from streambatch.formats.tar.names import escape_key
from streambatch.formats.tar.shard import decode_small
from streambatch.formats.versions import SHARD_VERSION
from streambatch.formats.waves import Wave, encode_wave
from streambatch.plan.integers import edges_of, run_edges
from streambatch.storage.checksums import checksum_of
from streambatch.storage.files import Blob
from streambatch.storage.identity import seal

Values = Mapping[str, Any]

_BLANK = tarfile.TarInfo("").tobuf(tarfile.PAX_FORMAT)
_GROUP_BYTES, _GROUP_ROWS = 8 << 20, 8192
_SCALARS = {"bool": pa.bool_(), "int": pa.int64(), "float": pa.float64(), "str": pa.string()}


@dataclass
class Notes:
    """What holds for all shards of a corpus."""

    rates: dict[str, float] = field(default_factory=dict)  # Frames a second, by array field.
    types: dict[str, str] = field(default_factory=dict)  # So that all Parquet shards agree on their small columns.

    def learn(self, values: Values) -> None:
        for name, value in values.items():
            if not isinstance(value, bool | int | float | str | dict | list) or value == []:
                continue
            kind = type(value).__name__
            if kind not in _SCALARS or (isinstance(value, int) and abs(value) >= 2**63):
                kind = "json"
            kinds = {kind, self.types.get(name, kind)}
            if len(kinds) > 1:
                kind = "float" if kinds == {"int", "float"} else "json"
            self.types[name] = kind


def _dumps(value: Any) -> str:
    def plain(other: Any) -> Any:
        if hasattr(other, "tolist"):
            return other.tolist()
        if hasattr(other, "isoformat"):
            return other.isoformat()
        raise ExampleError(
            f"a {type(other).__name__} cannot be stored. Give bytes, text, numbers, arrays or JSON data."
        )

    return json.dumps(value, ensure_ascii=False, default=plain)


def _members(values: Values) -> dict[str, Sequence[Any]]:
    """An example's members by suffix, each as pieces of bytes. Small values share the member `json`."""
    members: dict[str, Sequence[Any]] = {}
    small: dict[str, Any] = {}
    for name, given in values.items():
        if not name or "/" in name or "\\" in name or "\0" in name:
            raise ExampleError(f"the field name {name!r} cannot be part of a file name. Rename it.")
        value, kind = (
            encode_wave(given, name if name in ("flac", "wav") else None) if isinstance(given, Wave) else given,
            suffix_kind(name),
        )
        named = kind != "bytes" and ("." in name or kind not in ("text", "number") or name in ("txt", "cls"))
        if isinstance(value, bytes):
            suffix = sniff(value[:64])
            members[name if named else suffix if output_name(suffix) == name else f"{name}.{suffix}"] = [value]
        elif isinstance(value, np.ndarray):
            head, array = io.BytesIO(), np.ascontiguousarray(value)
            np.lib.format.write_array_header_1_0(head, np.lib.format.header_data_from_array_1_0(array))
            members[name if kind == "array" else f"{name}.npy"] = [head.getvalue(), array.reshape(-1).view(np.uint8)]
        elif name == "json" and isinstance(value, dict):
            small |= value
        elif isinstance(value, str) and (name == "text" or (named and kind == "text")):
            members["txt" if name == "text" else name] = [value.encode()]
        elif named and kind in ("number", "json") and value is not None:
            members[name] = [_dumps(value).encode()]
        elif value is not None:
            small[name] = value
    if small and "json" in members:
        small = {**json.loads(members["json"][0]), **small}
    return members | {"json": [_dumps(small).encode()]} if small or not members else members


def _header(name: str, size: int, checksum: int) -> bytes:
    """What tarfile would write, with the checksum. It takes ten times longer, so it only writes what needs PAX."""
    if len(name) > 100 or not name.isascii() or size >= 8**11:
        member = tarfile.TarInfo(name)
        member.size = size
        blocks = member.tobuf(tarfile.PAX_FORMAT)
        records = blocks[: -headers.BLOCK]
        header = bytearray(blocks[-headers.BLOCK :])
    else:
        records = b""
        header = bytearray(_BLANK)
        header[: len(name)] = name.encode()
        header[headers.SIZE] = b"%011o\0" % size
    header[headers.CHECKSUM_AT :] = checksum.to_bytes(8, "big") + headers.CHECKSUM_MARK
    header[headers.SUM] = b" " * 8  # The header's own sum counts its place as blank.
    header[headers.SUM] = b"%06o\0 " % sum(header.translate(None, b"\0"))
    return records + header


def _tar_record(notes: Notes, contents: xxhash.xxh3_128, size: int) -> bytes:
    rates = {f"{name}.npy": rate for name, rate in notes.rates.items()}
    record = json.dumps({"version": SHARD_VERSION, "seal": seal(contents, size), "rates": rates})
    return tarfile.TarInfo.create_pax_global_header({headers.OURS: record})


def _with_empty_arrays(examples: Iterable[tuple[str, Values]]) -> Iterator[tuple[str, Values]]:
    """An empty list becomes an array where earlier examples have arrays. As JSON, it would be read as missing."""
    empties: dict[str, Ints] = {}
    for key, given in examples:
        values = dict(given)
        for name, value in given.items():
            if name in empties and isinstance(value, list) and not value:
                values[name] = empties[name]
            elif name not in empties and isinstance(value, np.ndarray) and value.ndim:
                empties[name] = np.empty((0, *value.shape[1:]), value.dtype)
        yield key, values


def write_tar(out: BinaryIO, examples: Iterable[tuple[str, Values]], notes: Notes) -> None:
    contents = xxhash.xxh3_128()  # Of the headers, which hold the checksums of all else.
    out.write(_tar_record(notes, contents, 0))  # It keeps the place of the true one.
    for key, values in _with_empty_arrays(examples):
        try:
            members = _members(values)
        except ExampleError as error:
            raise ExampleError(f"Example {key!r}: {error}") from None
        for suffix, pieces in members.items():
            size = sum(map(len, pieces))
            header = _header(f"{escape_key(key)}.{suffix}", size, checksum_of(*pieces))
            contents.update(header)
            out.writelines([header, *pieces, bytes(-size % headers.BLOCK)])
    out.write(bytes(headers.END_BYTES))
    record = _tar_record(notes, contents, out.tell())
    out.seek(0)
    out.write(record)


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


def column_values(values: Values) -> dict[str, Any]:
    """Tar-style names and members as columns: `flac` is audio, `x.npy` is x, and `json` is taken apart."""
    out: dict[str, Any] = {}
    for name, given in values.items():
        value, kind = encode_wave(given) if isinstance(given, Wave) else given, suffix_kind(name)
        if isinstance(value, bytes) and kind in ("text", "number", "json"):
            value = decode_small(Blob.of(value), kind, exact=False)
        elif isinstance(value, bytes) and kind == "array":
            value = np.load(io.BytesIO(value), allow_pickle=False)
        if name == "json" and isinstance(value, dict):
            out = {**value, **out}
        else:
            out[output_name(name) if kind != "bytes" and output_name(name) not in out else name] = value
    return {"key_" if name == "key" else name: value for name, value in out.items()}


def _lists(name: str, keys: Sequence[str], values: Sequence[Any], like: Ints) -> pa.Array:
    arrays = [like[:0] if value is None or not len(value) else value for value in values]
    for key, array in zip(keys, arrays, strict=True):
        if not isinstance(array, np.ndarray) or (array.dtype, array.shape[1:]) != (like.dtype, like.shape[1:]):
            raise ExampleError(
                f"Example {key!r}: {name!r} is not {like.dtype} with frames of {like.shape[1:]}, "
                "as one Parquet column needs. Use tar."
            )
    if like.dtype.kind == "c":
        raise ExampleError(f"Example {keys[0]!r}: {name!r} is {like.dtype}, which Parquet cannot hold. Use tar.")
    flat = np.concatenate(arrays).reshape(-1)
    column = pa.array(flat) if flat.dtype.kind == "b" else arrow(flat)
    for size in reversed(like.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    edges, missing = edges_of(np.array([len(array) for array in arrays])), [value is None for value in values]
    return pa.ListArray.from_arrays(
        arrow(edges.astype(np.int32)), column, mask=pa.array(missing) if any(missing) else None
    )


def _scalars(name: str, keys: Sequence[str], values: Sequence[Any], kind: str) -> pa.Array:
    for key, value in zip(keys, values, strict=True) if kind == "float" else ():
        if isinstance(value, int) and abs(value) > 2**53:
            raise ExampleError(
                f"Example {key!r}: {name!r} is {value}, which a Parquet column of floats would round. Use tar."
            )
    return pa.array(values, _SCALARS[kind])


def write_parquet(out: BinaryIO, examples: Iterable[tuple[str, Values]], notes: Notes) -> None:
    """Payload is stored plainly and uncompressed, so that a reader finds each example as a byte range."""
    keys, rows = [], []
    for key, values in examples:
        keys.append(key)
        # The rows wait for the whole shard, and a generator may fill the same array again.
        own = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in values.items()}
        rows.append(column_values(own))
        notes.learn(rows[-1])
    kinds = {**dict.fromkeys(notes.types, "value"), **column_kinds(rows)}
    kinds = {name: kinds[name] for name in sorted(kinds, key=lambda name: (name in notes.types, name))}
    firsts = {
        name: next((row[name] for row in rows if isinstance(row.get(name), bytes | np.ndarray)), None) for name in kinds
    }
    payload = {name: first for name, first in firsts.items() if first is not None}
    as_json = [name for name in kinds if name not in payload and notes.types.get(name, "json") == "json"]

    def column(name: str, low: int, high: int) -> pa.Array:
        values, names = [row.get(name) for row in rows[low:high]], keys[low:high]
        if isinstance(payload.get(name), np.ndarray):
            return _lists(name, names, values, payload[name])
        if name in payload and (
            odd := [key for key, v in zip(names, values, strict=True) if not isinstance(v, bytes | None)]
        ):
            raise ExampleError(f"Example {odd[0]!r}: {name!r} is not bytes, as in other examples. Store them alike.")
        if name in payload and kinds[name] == "audio":  # The layout of Hugging Face datasets.
            paths = [value and f"{key}.{sniff(value[:64])}" for key, value in zip(names, values, strict=True)]
            missing = pa.array([value is None for value in values]) if None in values else None
            return pa.StructArray.from_arrays(
                [strings(values, pa.binary()), strings(paths, pa.string())], ["bytes", "path"], mask=missing
            )
        if name in as_json:
            return strings([None if value is None else _dumps(value) for value in values], pa.string())
        if name in payload or notes.types[name] == "str":
            return strings(values, pa.binary() if name in payload else pa.string())
        return _scalars(name, names, values, notes.types[name])

    sizes = np.array([sum(value_bytes(row[name]) for name in payload if name in row) for row in rows], np.int64)
    edges = run_edges(edges_of(sizes)[:-1] // _GROUP_BYTES, np.arange(len(rows)) // _GROUP_ROWS).tolist()
    record = json.dumps({"version": SHARD_VERSION, "rates": notes.rates, "json": as_json})
    writer, small = None, ["key", *(name for name in kinds if name not in payload)]
    sink = _Hashing(out)
    for low, high in pairwise(edges) if rows else [(0, 0)]:
        table = pa.table(
            {"key": strings(keys[low:high], pa.string()), **{name: column(name, low, high) for name in kinds}},
            metadata={parquet.OURS: record},
        )
        writer = writer or pq.ParquetWriter(
            sink,
            table.schema,
            compression=dict.fromkeys(small, "zstd"),
            use_dictionary=small[1:],
            write_statistics=small,
            write_page_checksum=True,
        )
        writer.write_table(table, row_group_size=max(high - low, 1))
    assert writer is not None
    # Not in the schema's metadata, which a program that edits the table would copy.
    writer.add_key_value_metadata({"streambatch.seal": seal(sink.contents, sink.tell())})
    writer.close()


WRITERS = {"tar": write_tar, "parquet": write_parquet}
