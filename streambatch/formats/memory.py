"""Examples that were given as Python dicts, as a shard."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streambatch.arrays import AnyArray, Octets
from streambatch.errors import ExampleError
from streambatch.formats.arrow import strings
from streambatch.formats.dicts import column_kinds, value_bytes
from streambatch.formats.kinds import Kind
from streambatch.formats.listing import Column, Listing
from streambatch.formats.members import UNREAD, MemberShard, followed
from streambatch.formats.refs import RAW, Form, Measurer, Ref, RefOrFault, Refs
from streambatch.formats.shard import Origin, Record, Shard
from streambatch.formats.waves import Wave, as_frames, float_wav
from streambatch.plan.integers import edges_of
from streambatch.storage.files import Blob
from streambatch.storage.held import HeldFile
from streambatch.storage.settings import Storage

_JOINED_BYTES = 2048  # Arrays smaller than this are joined into one value.
_NO_LENGTH = -1


def _wider_kind(kind: Kind, types: set[type]) -> Kind:
    """The kind of a column whose first value does not speak for the others."""
    if Wave in types and bytes in types:
        return "audio"
    if kind == "json" and np.ndarray in types:  # It starts with a row that is no array.
        return "lists"
    return kind


def _listing(keys: Sequence[str | None], examples: Sequence[Mapping[str, Any]]) -> Listing:
    kinds: dict[str, Kind] = {}
    nested: dict[str, Kind] = {}
    counts = {}
    for name, first_kind in column_kinds(examples).items():
        values = [example.get(name) for example in examples]
        types = set(map(type, values))
        kinds[name] = _wider_kind(first_kind, types)
        counts[name] = sum(value is not None for value in values)
        if kinds[name] == "lists" and Wave in types:
            nested[f"{name}.sampling_rate"] = "value"
    return Listing(
        format=MemoryShard.format, keys=strings(keys), kinds=kinds, nested=nested, counts=counts, json_names=UNREAD
    )


def _as_samples(value: Any) -> Any:
    try:
        return as_frames(value) if isinstance(value, np.ndarray) else value
    except ExampleError as error:
        return error


def _octets(array: AnyArray) -> Octets:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _why_no_array(value: Any) -> str | None:
    """None for a missing value or an empty list."""
    if isinstance(value, ExampleError):
        return str(value)
    if value is None or (isinstance(value, list) and not value):
        return None
    if isinstance(value, list):
        return "its list is ragged or has a null inside. Repair it, or use sb.Value."
    return f"it is {type(value).__name__}, where other examples have an array."


class MemoryShard(MemberShard):
    format = "memory"
    file: HeldFile

    def __init__(self, name: str, keys: Sequence[str | None], examples: Sequence[Mapping[str, Any]]) -> None:
        self._examples = examples
        super().__init__(HeldFile(name), _listing(keys, examples), Storage())

    def _values(self, column: Column) -> list[Any]:
        first, *others = column.names
        values = [example.get(first) for example in self._examples]
        for name in others:
            for row, example in enumerate(self._examples):
                if values[row] is None:
                    values[row] = example.get(name)
        return values

    def stored(self, column: Column) -> Iterator[RefOrFault]:
        for value in self._values(column):
            if isinstance(value, str):
                value = value.encode()
            elif isinstance(value, Wave):
                value = float_wav(value)
            if isinstance(value, bytes):
                offset = self.file.add(value)
                yield Ref(Blob(self.file, offset, len(value)), offset=offset)
            elif value is None:
                yield None
            else:
                yield ExampleError(f"it is {type(value).__name__}, where other examples have bytes.")

    def small_values(self, column: Column) -> list[Any]:
        values = self._values(column)
        is_json_text = column.path and self.listing.kinds[column.names[0]] == "text"
        if is_json_text or bytes in map(type, values):
            return super().small_values(column)
        values = [value.tolist() if isinstance(value, np.ndarray) else value for value in values]
        return followed(values, column.path)

    def refs(self, column: Column, measure: Measurer) -> Refs:
        if column.kind != "lists":
            return super().refs(column, measure)
        values = self._values(column)
        if column.samples:
            values = list(map(_as_samples, values))
        return self._joined_arrays(values) or self._separate_arrays(values)

    def _joined_arrays(self, values: list[Any]) -> Refs | None:
        """For small arrays of one form, which are then gathered without a call for each."""
        if set(map(type, values)) != {np.ndarray}:
            return None
        forms = {(array.dtype, array.shape[1:]) for array in values}
        if len(forms) > 1:
            return None
        dtype, shape = forms.pop()
        length = np.array(list(map(len, values)))
        edges = edges_of(length * dtype.itemsize * math.prod(shape))
        if edges[-1] >= len(values) * _JOINED_BYTES:
            return None
        start = self.file.add(_octets(np.concatenate(values, dtype=dtype)))
        return Refs.of_frames([Form(RAW, dtype.str, shape)], np.zeros_like(length), length, start + edges[:-1], {})

    def _separate_arrays(self, values: list[Any]) -> Refs:
        forms: dict[Form, int] = {}
        errors = {}
        form, length, offset = np.zeros((3, len(values)), np.int64)
        for row, value in enumerate(values):
            array, rate = value if isinstance(value, Wave) else (value, 0)
            if isinstance(array, np.ndarray):
                form[row] = forms.setdefault(Form(RAW, array.dtype.str, array.shape[1:], rate), len(forms))
                length[row] = len(array)
                offset[row] = self.file.add(_octets(array))
            elif array is None:
                length[row] = _NO_LENGTH
            elif why := _why_no_array(array):
                errors[row] = why
        return Refs.of_frames(list(forms), form, length, offset, errors)


@dataclass(frozen=True, eq=False)
class DictOrigin(Origin):
    """The content of its records is an example's plain values."""

    name: str

    def record(self, key: str, values: Mapping[str, Any], shard_name: str, row: int) -> Record:
        return Record(key, values, sum(map(value_bytes, values.values())), self, shard_name, row)

    def shard(self, records: Sequence[Record]) -> Shard:
        keys = [record.key for record in records]
        return MemoryShard(self.name, keys, [record.content for record in records])
