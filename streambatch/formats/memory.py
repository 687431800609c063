"""Examples given as Python dicts: what their values are, and a window of them as a shard."""

import bisect
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from streambatch.errors import ExampleError, OptionError
from streambatch.formats.part import Part, strings
from streambatch.formats.shard import Column, Lists, Stored, follow, sniff, suffix_kind
from streambatch.formats.tar.shard import MemberShard
from streambatch.formats.waves import Wave, as_frames, as_wave, float_wav
from streambatch.plan.integers import edges_of
from streambatch.storage.files import Blob, File, Memory

KEY_NAMES = ("__key__", "key", "id")

_LOWEST_RATE = 1000  # Below this, the float in an (array, float) pair is more likely a score.
_APART = 1024  # Bytes between two values of the stream, so that no read spans both.
_JOINED_BYTES = 2048  # Arrays smaller than this are joined into one value.


def _may_be_rate(value: Any) -> bool:
    return isinstance(value, int | np.integer) or (
        isinstance(value, float) and value.is_integer() and value >= _LOWEST_RATE
    )


def plain_value(value: Any) -> Any:
    """A value as bytes, a Wave, a numeric array, or JSON-like data."""
    if type(value) is np.ndarray and value.ndim and value.dtype.kind in "biufc":
        return value
    if value is None or isinstance(value, bytes | str | int | float | Wave):
        return value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, os.PathLike):
        try:
            return Path(value).read_bytes()
        except OSError as error:
            raise ExampleError(f"the file {value} cannot be read ({error.strerror}). Check the path.") from error
    if isinstance(value, Mapping):
        decoded = value.keys() >= {"array", "sampling_rate"}
        if decoded and value["array"] is not None:
            return as_wave(value["array"], value["sampling_rate"])
        if decoded or value.keys() == {"bytes", "path"}:
            return plain_value(value.get("bytes") or (value.get("path") and Path(value["path"])))
        return dict(value)
    if isinstance(value, tuple) and len(value) == 2 and np.ndim(value[0]) and _may_be_rate(value[1]):
        return as_wave(*value)
    if isinstance(value, list | tuple) and (not value or isinstance(value[0], str | dict | None)):
        return list(value)
    if isinstance(value, list | tuple) or hasattr(value, "__array__"):
        try:
            array = np.asarray(value.numpy(force=True) if hasattr(value, "requires_grad") else value)
        except ValueError:  # Ragged lists.
            return value
        return array if array.dtype.kind in "biufc" and array.ndim else array.tolist()
    return value


def split_key(example: Any, key: str | None = None) -> tuple[str | None, dict[str, Any]]:
    """An example's key, and its other values made plain."""
    if not isinstance(example, dict | Mapping):
        raise OptionError(
            f"An example must be a dict, not {type(example).__name__}. In a pipeline, leave out to_tuple and batched."
        )
    if key is not None and key not in example:
        raise OptionError(f"An example has no key={key!r}. It has {list(example)}.")
    name = key
    for known in KEY_NAMES:
        name = known if name is None and example.get(known) is not None else name
    found = None if name is None else str(example[name])
    try:
        return found, {
            n: plain_value(value) for n, value in example.items() if n != name and not n[:2] == n[-2:] == "__"
        }
    except ExampleError as error:
        raise ExampleError(f"Example {found!r}: {error}") from error


def value_kind(name: str, value: Any) -> str:
    if isinstance(value, bytes):
        return suffix_kind(name) if suffix_kind(name) != "bytes" else suffix_kind(sniff(value[:64]))
    if isinstance(value, np.ndarray | Wave):
        return "lists"
    return "text" if isinstance(value, str) else "json" if isinstance(value, dict | list) else "value"


def value_bytes(value: Any) -> int:
    """About the memory that a value takes."""
    if type(value) is np.ndarray:
        return 128 + value.nbytes
    value = value.samples if isinstance(value, Wave) else value
    return 64 + (
        len(value)
        if isinstance(value, bytes | str)
        else value.nbytes
        if isinstance(value, np.ndarray)
        else len(repr(value))
    )


def column_kinds(examples: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Each name's kind, going by its first value that is not None or an empty list."""
    kinds: dict[str, str | None] = {}
    for example in examples:
        for name, value in example.items():
            if not kinds.get(name):
                says_nothing = isinstance(value, ExampleError | None) or (isinstance(value, list) and not value)
                kinds[name] = None if says_nothing else value_kind(name, value)
    return {name: kind or "json" for name, kind in kinds.items()}


def _wider_kind(name: str, kind: str, values: list[Any]) -> str:
    """The kind of a column whose first value does not speak for the others."""
    types = set(map(type, values))
    if Wave in types and bytes in types:
        return "audio"
    if kind == "json" and np.ndarray in types:  # It starts with a row that is no array.
        return "lists"
    if types <= {ExampleError, type(None)} and ExampleError in types:
        return suffix_kind(name)
    return kind


def _as_samples(value: Any) -> Any:
    try:
        return as_frames(value) if isinstance(value, np.ndarray) else value
    except ExampleError as error:
        return error


class _Values(File):
    def __init__(self, name: str) -> None:
        super().__init__(name, 2**62, "")
        self._starts, self._held = [0], [Memory(b"")]
        self._end = _APART

    def add(self, data: Any) -> int:
        self._starts.append(self._end)
        self._held.append(Memory(data))
        self._end += len(data) + _APART
        return self._starts[-1]

    def read(self, offset: int, size: int) -> Any:
        at = bisect.bisect_right(self._starts, offset) - 1
        return self._held[at].read(offset - self._starts[at], size)

    def read_into(self, offset: int, out: memoryview) -> None:
        out[:] = self.read(offset, len(out))


class MemoryShard(MemberShard):
    file: _Values

    def __init__(self, keys: Sequence[str], examples: Sequence[Mapping[str, Any]], about: Mapping[str, Any]) -> None:
        """`about` holds what the shards that the examples came from have noted: `ours` and `rates`."""
        super().__init__(_Values("the stream"))
        self._keys, self._examples, self._about = keys, examples, about

    def scan(self) -> Part:
        firsts = column_kinds(self._examples)
        columns = {name: [example.get(name) for example in self._examples] for name in firsts}
        kinds = {name: _wider_kind(name, kind, columns[name]) for name, kind in firsts.items()}
        waves = [name for name, kind in kinds.items() if kind == "lists" and Wave in map(type, columns[name])]
        base = Part({"key": strings(self._keys)}, {
            "format": "memory",
            "stored": kinds,
            "nested": {f"{name}.sampling_rate": "value" for name in waves},
            "counts": {name: sum(value is not None for value in values) for name, values in columns.items()},
            "ours": False,
            "rates": {},
            **self._about,
        })  # fmt: skip
        base.meta["json"] = self._json_names(base)
        return base

    def _column(self, column: Column) -> list[Any]:
        first, *others = column.names
        values = [example.get(first) for example in self._examples]
        for name in others:
            values = [
                example.get(name) if value is None else value
                for value, example in zip(values, self._examples, strict=True)
            ]
        return values

    def blobs(self, base: Part, column: Column, extents: list[Any]) -> Iterator[Stored | ExampleError | None]:
        for value in self._column(column):
            data = value.encode() if isinstance(value, str) else value
            if isinstance(data, Wave):
                data = float_wav(data)
            if isinstance(data, bytes):
                offset = self.file.add(data)
                yield Stored(Blob(self.file, offset, len(data)), offset)
            elif isinstance(data, ExampleError | None):
                yield data
            else:
                yield ExampleError(f"it is {type(data).__name__}, where other examples have bytes.")

    def values(self, base: Part, column: Column) -> list[Any]:
        values = self._column(column)
        if any(isinstance(value, bytes) for value in values):
            return super().values(base, column)
        if column.path and base.meta["stored"][column.names[0]] == "text":
            return super().values(base, column)
        values = [value.tolist() if isinstance(value, np.ndarray) else value for value in values]
        return [value if isinstance(value, ExampleError) else follow(value, column.path) for value in values]

    def lists(self, base: Part, column: Column, extents: list[Any]) -> Lists:
        values, noted = self._column(column), base.meta["rates"].get(column.names[0], 0)
        if column.samples:
            values = list(map(_as_samples, values))
        if set(map(type, values)) == {np.ndarray} and len(kinds := {(own.dtype, own.shape[1:]) for own in values}) == 1:
            (dtype, shape), length = kinds.pop(), np.array(list(map(len, values)))
            edges = edges_of(length * dtype.itemsize * math.prod(shape))
            if edges[-1] < len(values) * _JOINED_BYTES:
                start = self.file.add(np.concatenate(values, dtype=dtype).reshape(-1).view(np.uint8))
                return Lists(start + edges[:-1], length, 0 * length, [(dtype.str, shape, noted)])
        forms: dict[tuple[str, tuple[int, ...], float], int] = {}
        table, errors = [], dict[int, str]()
        for row, value in enumerate(values):
            array, rate = value if isinstance(value, Wave) else (value, noted)
            if isinstance(array, np.ndarray):
                form = forms.setdefault((array.dtype.str, array.shape[1:], rate), len(forms))
                table.append((self.file.add(np.ascontiguousarray(array).reshape(-1).view(np.uint8)), len(array), form))
            else:
                table.append((0, -1 if array is None else 0, 0))
                if isinstance(array, ExampleError):
                    errors[row] = str(array)
                elif isinstance(array, list) and array:
                    errors[row] = "its list is ragged or has a null inside. Repair it, or use sb.Value."
                elif array not in (None, []):
                    errors[row] = f"it is {type(array).__name__}, where other examples have an array."
        offset, length, number = np.array(table, np.int64).reshape(-1, 3).T
        return Lists(offset, length, number, list(forms), errors)
