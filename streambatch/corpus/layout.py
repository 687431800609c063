"""Checks that an index from outside the cache is laid out as its readers rely on.

Its checksum shows damage. This shows an index that another program has written or edited.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from streambatch.arrays import Ints
from streambatch.fields.base import BROKEN, RAW, Form, part_forms
from streambatch.formats.parquet.extents import is_extent
from streambatch.formats.part import Part
from streambatch.formats.shard import Extent
from streambatch.formats.tar.shard import OUTSIDE
from streambatch.storage import bounds
from streambatch.storage.checksums import NO_CHECKSUM

Test = Callable[[Any], bool]


def _is(*kinds: type) -> Test:
    return lambda value: type(value) in kinds


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < bounds.OFFSET


def _is_rate(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < bounds.OFFSET


def _list_of(test: Test) -> Test:
    return lambda value: type(value) is list and all(map(test, value))


def _dict_of(test: Test) -> Test:
    return lambda value: type(value) is dict and all(map(test, value.values()))


def _or_none(test: Test) -> Test:
    return lambda value: value is None or test(value)


def _is_form(value: Any) -> bool:
    form = Form.load(value)
    numeric = type(form.dtype) is str and (np.dtype(form.dtype).kind in "biufc" if form.dtype else form.codec != RAW)
    small = all(map(_is_count, form.shape)) and math.prod(form.shape) <= bounds.MEMBER_BYTES
    return type(form.codec) is str and numeric and small and _is_rate(form.rate) and form.via in ("", "gzip", "path")


_INDEX: dict[str, Test] = {"size": _is_count, "ends": _is(str)}
_VERSION_1: dict[str, Test] = {"body": _is(str)}
_SEALED: dict[str, Test] = {"sealed": _is(bool)}
_UNSEALED: dict[str, Test] = {**_VERSION_1, **_SEALED, "whole": _is(str)}
_BASE: dict[str, Test] = {"stored": _dict_of(_is(str)), "ours": _is(bool), "rates": _dict_of(_is_rate)}
_BY_FORMAT: dict[str, dict[str, Test]] = {
    "tar": {"counts": _dict_of(_is_count), "json": _dict_of(_is(str)), "unpacked_size": _or_none(_is_count)},
    "parquet": {"nested": _dict_of(_is(str)), "groups": _list_of(_is_count), "key": _or_none(_is(str))},
}
_FIELD: dict[str, Test] = {
    "forms": _list_of(_is_form),
    "errors": _dict_of(_is(str)),
    "extents": _is(list),
    "paths": _dict_of(_is(str)),
    "found": _is(bool),
}


def _require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"its {what} is missing or wrong")


def _check_entries(meta: Mapping[str, Any], tests: Mapping[str, Test]) -> None:
    for name, test in tests.items():
        _require(name in meta and test(meta[name]), repr(name))


def _numbers(part: Part, name: str, low: int, high: int) -> Ints:
    column = part.columns.get(name)
    if not isinstance(column, np.ndarray) or column.dtype.kind not in "iu":
        raise ValueError(f"its column {name!r} is missing or wrong")
    _require(not len(column) or (low <= int(column.min()) and int(column.max()) <= high), f"column {name!r}")
    return column.astype(np.int64)


def _check_base(base: Part, size: int) -> None:
    _check_entries(base.meta, _BASE | _BY_FORMAT[base.meta["format"]])
    _require(isinstance(base.columns.get("key"), pa.LargeStringArray), "column 'key'")
    if base.meta["format"] == "parquet":
        _require(sum(base.meta["groups"]) == len(base["key"]), "'groups'")
        return
    _require(base.meta["counts"].keys() == base.meta["stored"].keys(), "'counts'")
    for name in base.meta["stored"]:
        start = _numbers(base, f"{name}:offset", OUTSIDE, size)
        length = _numbers(base, f"{name}:size", OUTSIDE, size)
        _numbers(base, f"{name}:gzip", OUTSIDE, 1)
        if f"{name}:checksum" in base.columns:
            inside = (start >= 0) & (length >= 0) & (start + length <= size)
            _require(inside[base[f"{name}:checksum"] != NO_CHECKSUM].all(), f"column '{name}:checksum'")


def _check_field(part: Part, base: Part, file_size: int) -> None:
    _check_entries(part.meta, _FIELD)
    _require(all(is_extent(extent, file_size) for extent in part.meta["extents"]), "'extents'")
    forms = part_forms(part)
    form = _numbers(part, "form", BROKEN, len(forms) - 1)
    length = _numbers(part, "length", 0, bounds.FRAMES)
    decoded = length * np.array([*(float(own.frame_bytes) for own in forms), 0, 0])[form]
    _require((decoded <= bounds.MEMBER_BYTES).all(), "column 'length'")
    if "value" in part.columns:
        _require(isinstance(part["value"], pa.Array) and type(part.meta["json"]) is bool, "column 'value'")
        _require(not part.meta["json"] or isinstance(part["value"], pa.LargeStringArray), "column 'value'")
        _require(not any(own.codec == RAW or own.via for own in forms), "'forms'")
        members = part.meta.get("members", [])
        _require(
            type(members) is list and set(members) <= {*base.meta["stored"], *base.meta.get("nested", ())}, "'members'"
        )
        return
    offset, size, skip = (_numbers(part, name, 0, bounds.OFFSET) for name in ("offset", "size", "skip"))
    end = max([file_size, *(Extent.of(extent).end for extent in part.meta["extents"])])
    inside = np.array([*(own.via != "path" for own in forms), False, False])[form]
    _require((offset + size <= end)[inside].all() and (size <= bounds.MEMBER_BYTES).all(), "column 'size'")
    raw = np.array([*(own.codec == RAW and own.via != "gzip" for own in forms), False, False])[form]
    _require((skip + decoded <= size)[raw].all(), "column 'length'")


def check_layout(parts: Mapping[str, Part], meta: Mapping[str, Any]) -> None:
    """Raises ValueError with the reason."""
    try:
        _check_entries(meta, _INDEX)
        if meta["version"] == 1:
            _check_entries(meta, _VERSION_1)
        else:
            _check_entries(meta, _SEALED if meta.get("sealed") else _UNSEALED)
        base = parts["base"]
        size = base.meta.get("unpacked_size") or meta["size"]
        _check_base(base, size)
        for part in {id(part): part for part in parts.values()}.values():  # A part may have several names.
            for name, column in part.columns.items():
                _require(not name.endswith("checksum") or column.dtype == np.uint64, f"column {name!r}")
                _require(len(column) == len(base["key"]), "row count")
                if isinstance(column, pa.Array):
                    column.validate(full=True)
            if part is not base:
                _check_field(part, base, size)
    except (LookupError, TypeError, AttributeError, SyntaxError, pa.ArrowException) as error:
        raise ValueError(f"it is not laid out as an index: {error!r}") from None
