"""Examples given as Python dicts: their keys, and what their values are."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from streambatch.errors import ExampleError, OptionError
from streambatch.formats.kinds import Kind, suffix_kind, usual_suffix
from streambatch.formats.names import DICT_KEYS
from streambatch.formats.waves import Wave, as_wave

_LOWEST_RATE = 1000  # Below this, the float in an (array, float) pair is more likely a score.
_NUMERIC = "biufc"  # NumPy's kinds of number.
_OBJECT_BYTES = 64
_ARRAY_BYTES = 128


def _may_be_rate(value: Any) -> bool:
    return isinstance(value, int | np.integer) or (
        isinstance(value, float) and value.is_integer() and value >= _LOWEST_RATE
    )


def _is_pair(value: Any) -> bool:
    """Of samples and their rate."""
    return isinstance(value, tuple) and len(value) == 2 and bool(np.ndim(value[0])) and _may_be_rate(value[1])


def _file_bytes(path: os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ExampleError(f"the file {path} cannot be read ({error.strerror}). Check the path.") from error


def _plain_mapping(value: Mapping[str, Any]) -> Any:
    """Hugging Face gives audio as a dict of samples and rate, or of bytes and path."""
    decoded = value.keys() >= {"array", "sampling_rate"}
    if decoded and value["array"] is not None:
        return as_wave(value["array"], value["sampling_rate"])
    if not decoded and value.keys() != {"bytes", "path"}:
        return dict(value)
    if value.get("bytes"):
        return plain_value(value["bytes"])
    path = value.get("path")
    return _file_bytes(Path(path)) if path else path


def _plain_array(value: Any) -> Any:
    is_tensor = hasattr(value, "requires_grad")
    try:
        array = np.asarray(value.numpy(force=True) if is_tensor else value)
    except ValueError:  # Ragged lists.
        return value
    return array if array.dtype.kind in _NUMERIC and array.ndim else array.tolist()


def plain_value(value: Any) -> Any:
    """A value as bytes, a Wave, a numeric array, or JSON-like data."""
    if type(value) is np.ndarray and value.ndim and value.dtype.kind in _NUMERIC:
        return value
    if value is None or isinstance(value, bytes | str | int | float | Wave):
        return value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, os.PathLike):
        return _file_bytes(value)
    if isinstance(value, Mapping):
        return _plain_mapping(value)
    if _is_pair(value):
        return as_wave(*value)
    if isinstance(value, list | tuple) and (not value or isinstance(value[0], str | dict | None)):
        return list(value)
    if isinstance(value, list | tuple) or hasattr(value, "__array__"):
        return _plain_array(value)
    return value


def _spread(name: str, value: Any) -> dict[str, Any]:
    """A list of clips becomes NAME_0, NAME_1 and so on, as in every other corpus."""
    if isinstance(value, list) and value and all(_is_pair(clip) and isinstance(clip[0], np.ndarray) for clip in value):
        return {f"{name}_{place}": plain_value(clip) for place, clip in enumerate(value)}
    return {name: plain_value(value)}


def _key_name(example: Mapping[str, Any], chosen: str | None) -> str | None:
    if chosen is not None:
        if chosen not in example:
            raise OptionError(f"An example has no key={chosen!r}. It has {list(example)}.")
        return chosen
    for name in DICT_KEYS:
        if example.get(name) is not None:
            return name
    return None


def split_key(example: Any, key: str | None = None) -> tuple[str | None, dict[str, Any]]:
    """An example's key, and its other values made plain. Names such as `__url__` are notes, and are left out."""
    if not isinstance(example, dict | Mapping):
        raise OptionError(
            f"An example must be a dict, not {type(example).__name__}. In a pipeline, leave out to_tuple and batched."
        )
    key_name = _key_name(example, key)
    found = None if key_name is None else str(example[key_name])
    values = {}
    try:
        for name, value in example.items():
            if name != key_name and not name[:2] == name[-2:] == "__":
                values.update(_spread(name, value))
    except ExampleError as error:
        raise ExampleError(f"Example {found!r}: {error}") from error
    return found, values


def value_kind(name: str, value: Any) -> Kind:
    if isinstance(value, bytes):
        named = suffix_kind(name)
        return suffix_kind(usual_suffix(name, value)) if named == "bytes" else named
    if isinstance(value, np.ndarray | Wave):
        return "lists"
    if isinstance(value, str):
        return "text"
    return "json" if isinstance(value, dict | list) else "value"


def value_bytes(value: Any) -> int:
    """About the memory that a value takes."""
    if type(value) is np.ndarray:
        return _ARRAY_BYTES + value.nbytes
    if isinstance(value, bytes | str):
        return _OBJECT_BYTES + len(value)
    if isinstance(value, Wave):
        value = value.samples
    if isinstance(value, np.ndarray):
        return _OBJECT_BYTES + value.nbytes
    return _OBJECT_BYTES + len(repr(value))


def column_kinds(examples: Sequence[Mapping[str, Any]]) -> dict[str, Kind]:
    """Each name's kind, going by its first value that is not None or an empty list."""
    kinds: dict[str, Kind | None] = {}
    for example in examples:
        for name, value in example.items():
            if not kinds.get(name):
                says_nothing = value is None or (isinstance(value, list) and not value)
                kinds[name] = None if says_nothing else value_kind(name, value)
    return {name: kind or "json" for name, kind in kinds.items()}
