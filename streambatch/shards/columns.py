"""Looks inside Arrow columns: their kinds, their bytes, and the shapes of their lists."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from streambatch.errors import OptionError
from streambatch.plan.integers import Ints
from streambatch.shards.part import numbers, present
from streambatch.shards.shard import Lists, sniff, suffix_kind

_PHYSICAL = {
    "<f4": "FLOAT",
    "<f8": "DOUBLE",
    "<i4": "INT32",
    "<u4": "INT32",
    "<i8": "INT64",
    "<u8": "INT64",
    "<f2": "FIXED_LEN_BYTE_ARRAY",
}


def _bare(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _bare(kind.storage_type)
    return kind.value_type if types.is_dictionary(kind) else kind


def _is_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _kind(kind: pa.DataType) -> str:
    if getattr(kind, "extension_name", "") == "arrow.json":
        return "json"
    kind = _bare(kind)
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return "text"
    if (
        types.is_binary(kind)
        or types.is_large_binary(kind)
        or types.is_binary_view(kind)
        or types.is_fixed_size_binary(kind)
    ):
        return "bytes"
    if types.is_struct(kind):
        inner = {child.name: _kind(child.type) for child in kind}
        return "audio" if inner.get("bytes") == "bytes" else "lists" if inner.get("array") == "lists" else "value"
    if not _is_list(kind):
        return "value"
    while _is_list(kind):
        kind = _bare(kind.value_type)
    return "lists" if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind) else "value"


def kinds(schema: pa.Schema) -> dict[str, str]:
    """The kind of every column, and of every struct member under its dotted name."""

    def walk(fields: Any, prefix: str) -> Iterator[tuple[str, str]]:
        for field in fields:
            yield prefix + field.name, _kind(field.type)
            if types.is_struct(field.type):
                yield from walk(field.type, f"{prefix}{field.name}.")

    found, noted = dict(walk(schema, "")), schema.metadata or {}
    found |= dict.fromkeys(json.loads(noted.get(b"streambatch", "{}")).get("json", ()), "json")
    for name, feature in json.loads(noted.get(b"huggingface", "{}")).get("info", {}).get("features", {}).items():
        if found.get(name) == "audio" and isinstance(feature, dict) and feature.get("_type") in ("Image", "Video"):
            found[name] = feature["_type"].lower()
    return found


def select(batch: pa.RecordBatch, name: str) -> pa.Array:
    """A column, or a struct member by its dotted name."""
    names, arrays = batch.schema.names, batch.columns
    while name not in names:
        at = next(at for at, parent in enumerate(names) if name.startswith(f"{parent}."))
        name, names, arrays = (
            name[len(names[at]) + 1 :],
            [child.name for child in arrays[at].type],
            arrays[at].flatten(),
        )
    return arrays[names.index(name)]


def plain(array: pa.Array) -> pa.Array:
    """Without dictionary or extension, and with 64-bit offsets, so that pieces of any size can be joined."""
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    array = array.dictionary_decode() if types.is_dictionary(array.type) else array
    wide = {"text": pa.large_string(), "bytes": pa.large_binary()}.get(_kind(array.type))
    return array.cast(wide) if wide and array.type != wide else array


def bytes_of(array: pa.Array) -> tuple[memoryview, Ints]:
    """The bytes of a binary or text column, and each value's edges in them."""
    if not (types.is_binary(array.type) or types.is_string(array.type)):
        array = plain(array)
    if array.null_count == len(array):
        return memoryview(b""), np.zeros(len(array) + 1, np.int64)
    _, offsets, data = array.buffers()
    wide = types.is_large_binary(array.type) or types.is_large_string(array.type)
    edges = np.frombuffer(offsets, np.int64 if wide else np.int32, array.offset + len(array) + 1)[array.offset :]
    return np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]].data, edges.astype(np.int64) - edges[0]


def blob_kind(array: pa.Array) -> str:
    """What a column of bare bytes holds, going by its first values."""
    data, edges = bytes_of(array[:8])
    found = {suffix_kind(sniff(bytes(data[low:high][:64]))) for low, high in itertools.pairwise(edges) if high > low}
    return next(iter(sorted(found - {"bytes"})), "bytes")


def flatten(array: pa.Array) -> tuple[Ints, list[Ints], list[Ints]]:
    """The numbers of nested lists; for each level its lists' edges in the next; for each level what is not null."""
    levels, there = [], []
    while _is_list((array := plain(array)).type):
        there.append(present(array))
        if types.is_fixed_size_list(array.type):
            edges = (array.offset + np.arange(len(array) + 1)) * array.type.list_size
        else:
            edges = numbers(array.offsets).astype(np.int64) if len(array) else np.zeros(1, np.int64)
        levels.append(edges - edges[0])
        array = array.values[edges[0] : edges[-1]]
    return numbers(array), levels, [*there, present(array) if array.null_count else np.ones(0, bool)]


class ListShapes:
    """Collects the length and frame shape of every row of a list column."""

    def __init__(self) -> None:
        self.errors: dict[int, str] = {}
        self._dtype = "<i8"
        self._pieces: list[Ints] = []  # Each holds offsets, lengths, and then the inner sizes.
        self._rows = 0

    @property
    def physical(self) -> str:
        """The Parquet type whose stored bytes are the very bytes of these numbers."""
        return _PHYSICAL.get(self._dtype, "")

    def add(self, array: pa.Array, offset: int) -> int:
        """Takes the next rows, whose numbers start at `offset`, and returns their bytes."""
        values, levels, there = flatten(array)
        if not levels:
            raise OptionError(f"A column of {array.type} is no sequence. Use sb.Value.")
        self._dtype, reach = values.dtype.str, levels[0]
        table = [np.where(there[0], np.diff(reach), -1)]
        for edges, exists in zip([*levels[1:], None], there[1:], strict=True):
            self._blame(~exists, reach, there[0], "it has a null inside the sequence. Fill it in, or use sb.Value.")
            if edges is not None:
                sizes = np.append(np.diff(edges), 0)
                table.append(np.where(np.diff(reach) > 0, sizes[reach[:-1]], 0))
                ragged = sizes[:-1] != np.repeat(table[-1], np.diff(reach))
                self._blame(ragged, reach, there[0], "its inner lists differ in length. Pad them, or use sb.Value.")
                reach = edges[reach]
        self._pieces.append(np.stack([offset + reach[:-1] * values.itemsize, *table]))
        self._rows += len(array)
        return int(values.nbytes)

    def _blame(self, wrong: Ints, reach: Ints, there: Ints, why: str) -> None:
        rows = np.unique(np.searchsorted(reach, np.flatnonzero(wrong), "right") - 1) if wrong.any() else reach[:0]
        self.errors |= dict.fromkeys((rows[there[rows]] + self._rows).tolist(), why)

    def result(self, rates: list[float | None] | float) -> Lists:
        offset, length, *inner = np.concatenate(self._pieces, axis=1) if self._pieces else np.zeros((2, 0), np.int64)
        rate = np.broadcast_to(np.nan_to_num(np.array(rates, float)), length.shape)
        keys = np.stack([rate, *inner])
        if len(length) and (keys == keys[:, :1]).all():
            distinct, form = keys[:, :1], np.zeros(len(length), np.int64)
        else:
            distinct, form = np.unique(keys, axis=1, return_inverse=True)
        forms = [(self._dtype, tuple(map(int, key[1:])), float(key[0])) for key in distinct.T]
        return Lists(offset, length, form.ravel(), forms, self.errors)
