"""What the writers of all formats share."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.errors import ExampleError
from streambatch.formats.kinds import Kind, output_name, suffix_kind
from streambatch.formats.small import decode_small
from streambatch.formats.waves import Wave, encode_wave
from streambatch.storage.files import Blob

Values = Mapping[str, Any]  # By field: bytes, a Wave, an array, text, a number or JSON data.
Keyed = tuple[str, Values]  # An example's key and its values.
SmallType = Literal["bool", "int", "float", "str", "json"]

_SCALAR_TYPES: dict[type, SmallType] = {bool: "bool", int: "int", float: "float", str: "str"}


def _small_type(value: Any) -> SmallType | None:
    """None for payload, and for values that say nothing about their column."""
    if type(value) is str:  # The commonest by far.
        return "str"
    if not isinstance(value, bool | int | float | str | dict | list) or value == []:
        return None
    if isinstance(value, int) and abs(value) >= 2**63:
        return "json"
    return _SCALAR_TYPES.get(type(value), "json")


def _holding_both(one: SmallType, other: SmallType) -> SmallType:
    if one == other:
        return one
    if {one, other} == {"int", "float"}:
        return "float"
    return "json"


@dataclass
class Notes:
    """What holds for all shards of a corpus."""

    rates: dict[str, float] = field(default_factory=dict)  # Frames a second, by array field.
    types: dict[str, SmallType] = field(default_factory=dict)  # So that all Parquet shards agree on small columns.
    optional: set[str] = field(default_factory=set)  # The sequence fields that some examples lack.
    arrays: dict[str, AnyArray] = field(default_factory=dict)  # Empty ones, for lists that some shards may lack.

    def learn(self, values: Values) -> None:
        for name, value in values.items():
            own = _small_type(value)
            if own is not None and own != self.types.get(name):
                self.types[name] = _holding_both(own, self.types.get(name, own))


def _as_json_data(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise ExampleError(f"a {type(value).__name__} cannot be stored. Give bytes, text, numbers, arrays or JSON data.")


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_as_json_data)


def _column_value(value: Any, kind: Kind) -> Any:
    if isinstance(value, Wave):
        value = encode_wave(value)
    if isinstance(value, bytes) and kind in ("text", "number", "json"):
        return decode_small(Blob.of(value), kind, exact=False)
    if isinstance(value, bytes) and kind == "array":
        return np.load(io.BytesIO(value), allow_pickle=False)
    return value


def column_values(values: Values) -> dict[str, Any]:
    """Tar-style names and members as columns: `flac` is audio, `x.npy` is x, and `json` is taken apart."""
    columns: dict[str, Any] = {}
    for name, given in values.items():
        kind = suffix_kind(name)
        value = _column_value(given, kind)
        if name == "json" and isinstance(value, dict):
            columns = {**value, **columns}
        elif kind == "bytes" or output_name(name) in columns:
            columns[name] = value
        else:
            columns[output_name(name)] = value
    # The column `key` holds the examples' own keys.
    return {"key_" if name == "key" else name: value for name, value in columns.items()}
