"""Looks inside Arrow columns: their kinds, their members and their bytes."""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from streambatch.arrays import Ints
from streambatch.formats.arrow import arrow
from streambatch.formats.kinds import Kind, sniff, suffix_kind
from streambatch.formats.small import follow


def bare(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return bare(kind.storage_type)
    return kind.value_type if types.is_dictionary(kind) else kind


def is_list_view(kind: pa.DataType) -> bool:
    return bool(types.is_list_view(kind) or types.is_large_list_view(kind))


def is_list(kind: pa.DataType) -> bool:
    return bool(
        types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind) or is_list_view(kind)
    )


def _struct_kind(kind: pa.StructType) -> Kind:
    inner = {child.name: _kind(child.type) for child in kind}
    if inner.get("bytes") == "bytes":
        return "audio"
    if inner.get("array") == "lists":
        return "lists"
    # A writer that infers types gives none to a member that is null in every row.
    untyped = {child.name for child in kind if types.is_null(child.type)}
    names_audio = "bytes" in untyped or ("array" in untyped and "sampling_rate" in inner)
    return "audio" if names_audio and inner.get("path") == "text" else "value"


def _kind(kind: pa.DataType) -> Kind:
    if getattr(kind, "extension_name", "") == "arrow.json":
        return "json"
    kind = bare(kind)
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
        return _struct_kind(kind)
    if not is_list(kind):
        return "value"
    while is_list(kind):
        kind = bare(kind.value_type)
    return "lists" if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind) else "value"


def _walk(fields: Any, prefix: str = "") -> Iterator[tuple[str, pa.DataType]]:
    for field in fields:
        yield prefix + field.name, field.type
        if types.is_struct(bare(field.type)):
            yield from _walk(bare(field.type), f"{prefix}{field.name}.")


def type_of(schema: pa.Schema, name: str) -> pa.DataType:
    return dict(_walk(schema))[name]


def _noted(schema: pa.Schema, key: bytes, path: str) -> Any:
    """A value in the JSON that a writer left in the schema, or None."""
    return follow(json.loads((schema.metadata or {}).get(key, "{}")), path)


def kinds(schema: pa.Schema) -> dict[str, Kind]:
    """The kind of every column, and of every struct member under its dotted name."""
    found = {name: _kind(kind) for name, kind in _walk(schema)}
    as_json = _noted(schema, b"streambatch", "json")
    features = _noted(schema, b"huggingface", "info.features")
    for name, kind in found.items():
        if kind == "text" and isinstance(as_json, list) and name in as_json:
            found[name] = "json"
        elif kind == "audio" and isinstance(features, dict):
            feature = follow(features.get(name), "_type")
            if feature == "Image":
                found[name] = "image"
            elif feature == "Video":
                found[name] = "video"
    return found


def lists_of_clips(schema: pa.Schema) -> list[str]:
    """The columns whose rows are lists of audio structs."""
    features = _noted(schema, b"huggingface", "info.features")
    found = []
    for field in schema:
        if not is_list(field.type) or not types.is_struct(item := field.type.value_type):
            continue
        noted = json.dumps(features.get(field.name)) if isinstance(features, dict) else ""
        is_visual = '"Image"' in noted or '"Video"' in noted  # How a list is noted differs between versions.
        has_samples = _kind(item) == "lists" and item.get_field_index("sampling_rate") >= 0
        if has_samples or (_kind(item) == "audio" and not is_visual):
            found.append(field.name)
    return found


def holds_bytes(kind: pa.DataType) -> bool:
    """Whether there are any, however deep."""
    kind = bare(kind)
    return _kind(kind) == "bytes" or any(holds_bytes(kind.field(at).type) for at in range(kind.num_fields))


def members(array: pa.Array) -> dict[str, pa.Array]:
    """The members of a struct column. Each is null wherever the struct is."""
    array = plain(array)
    return {child.name: member for child, member in zip(array.type, array.flatten(), strict=True)}


def select(batch: pa.RecordBatch, name: str) -> pa.Array:
    """A column, or a struct member by its dotted name."""
    arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
    while name not in arrays:
        structs = [parent for parent, array in arrays.items() if types.is_struct(bare(array.type))]
        parent = next((parent for parent in structs if name.startswith(f"{parent}.")), None)
        if parent is None:
            raise LookupError(f"the column {name!r} is missing")
        name = name.removeprefix(f"{parent}.")
        arrays = members(arrays[parent])
    return arrays[name]


def is_permuted(kind: pa.DataType) -> bool:
    """Whether it is a tensor type whose axes are stored in another order than they are meant."""
    order = kind.permutation if isinstance(kind, pa.FixedShapeTensorType) else None
    return order is not None and order != sorted(order)


def _nested_lists(tensors: pa.Array) -> pa.Array:
    """Tensors are stored flat, with their shape and the order of their axes in the type."""
    flat = tensors.storage
    shape = tensors.type.shape
    size = math.prod(shape)
    if len(shape) < 2 or not size:
        return flat
    values = flat.values.slice(flat.offset * size, len(flat) * size)
    if is_permuted(tensors.type):
        places = np.arange(len(values)).reshape(len(flat), *shape)
        places = places.transpose(0, *(axis + 1 for axis in tensors.type.permutation))
        values = values.take(arrow(places.ravel()))
        shape = places.shape[1:]
    for inner in reversed(shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, inner)
    return pa.FixedSizeListArray.from_arrays(values, shape[0], mask=flat.is_null() if flat.null_count else None)


def plain(array: pa.Array) -> pa.Array:
    """Without dictionary or extension, and with 64-bit offsets, so that pieces of any size can be joined."""
    if isinstance(array.type, pa.FixedShapeTensorType):
        return _nested_lists(array)
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if types.is_dictionary(array.type):
        array = array.dictionary_decode()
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


def blob_kind(array: pa.Array) -> Kind:
    """What a column of bare bytes holds, going by its first values."""
    data, edges = bytes_of(array[:8])
    found = {suffix_kind(sniff(bytes(data[low:high][:64]))) for low, high in itertools.pairwise(edges) if high > low}
    found.discard("bytes")
    return min(found) if found else "bytes"
