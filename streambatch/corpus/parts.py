"""Builds a field's columns of the index. A `form` column numbers each example's entry in meta["forms"]."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streambatch.arrays import Ints
from streambatch.errors import ExampleError
from streambatch.fields.base import BROKEN, MISSING, NO_FORM, RAW, Field, Form, SequenceField, guarded, refuse_oversize
from streambatch.formats.part import Part, present, strings
from streambatch.formats.shard import Column, Lists, Shard, Stored, wrong_kind
from streambatch.storage.checksums import NO_CHECKSUM
from streambatch.storage.inflate import gunzip


class Measured(NamedTuple):
    """One value: what it is, and where it lies."""

    form: Form
    length: int
    skip: int = 0
    offset: int = 0
    size: int = 0
    checksum: int = NO_CHECKSUM
    path: str | None = None


_SMALL = Measured(NO_FORM, 0)  # A value that has neither length nor place.


def _part(forms: list[Form], errors: dict[int, str], form: Ints, **columns: Ints) -> Part:
    saved = [own.saved() for own in forms]
    narrow = {name: column.astype(np.min_scalar_type(column.max(initial=0))) for name, column in columns.items()}
    meta = {"forms": saved, "errors": {str(row): why for row, why in errors.items()}, "extents": [], "paths": {}}
    return Part({"form": form.astype(np.int32), **narrow}, meta)


def _with_checksums(part: Part, checksum: Ints | None) -> Part:
    if checksum is None or not checksum.any():
        return part
    return Part({**part.columns, "checksum": checksum}, part.meta)


def part_of(results: Iterable[Measured | ExampleError | None]) -> Part:
    """The columns for each example's measurement, error or missing value."""
    forms: dict[Form, int] = {}
    errors: dict[int, str] = {}
    numbers = []
    values = []
    for row, result in enumerate(results):
        if isinstance(result, Measured):
            numbers.append(forms.setdefault(result.form, len(forms)))
            values.append(result)
            continue
        if result is not None:
            errors[row] = str(result)
        numbers.append(MISSING if result is None else BROKEN)
        values.append(_SMALL)
    columns = dict(zip(Measured._fields, zip(*values, strict=True), strict=False))
    places = {name: np.array(columns.get(name, ()), np.int64) for name in ("length", "offset", "size", "skip")}
    part = _part(list(forms), errors, np.array(numbers, np.int32), **places)
    part.meta["paths"] = {str(row): path for row, path in enumerate(columns.get("path", ())) if path}
    return _with_checksums(part, np.array(columns.get("checksum", ()), np.uint64))


def measure(field: Field, data: Any) -> tuple[int, Form, int]:
    """What `field.measure` gives, within the limits on input."""
    length, form, skip = guarded(field.measure, data)
    refuse_oversize(length, form)
    return length, form, skip


def _measured(field: Field, item: Any, rate: float = 0) -> Measured | ExampleError | None:
    """`item` is what a shard gives for one example, and `rate` what it has noted for the column."""
    if item is None or isinstance(item, ExampleError):
        return item
    try:
        if not isinstance(item, Stored):
            length, form, skip = measure(field, item)
            return Measured(form, length, skip)
        length, form, skip = measure(field, gunzip(item.blob) if item.gzip else item.blob)
    except ExampleError as error:
        return error
    if rate and not form.rate:
        form = replace(form, rate=rate)
    if item.path or item.gzip:
        form = replace(form, via="path" if item.path else "gzip")
    return Measured(form, length, skip, item.offset, item.blob.size, item.checksum, item.path)


def _encodes(text: str) -> bool:
    """False for half a surrogate pair, which JSON can spell and UTF-8 cannot."""
    return text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text)


def _from_values(field: Field, values: pa.Array | list[Any]) -> Part:
    """Small values are copied into the index."""
    if not isinstance(values, list) and not isinstance(field, SequenceField):
        form = np.where(present(values), 0, MISSING)
        part = _part([NO_FORM], {}, form, length=np.zeros(len(values), np.int64))
        return Part({**part.columns, "value": values}, {**part.meta, "json": False})
    values = values if isinstance(values, list) else values.to_pylist()
    if isinstance(field, SequenceField):
        part = part_of(_measured(field, value) for value in values)
    else:
        part = part_of(value if value is None or isinstance(value, ExampleError) else _SMALL for value in values)
    kept = [None if isinstance(value, ExampleError) else value for value in values]
    as_json = not all(value is None or (isinstance(value, str) and _encodes(value)) for value in kept)
    if as_json:
        kept = [None if value is None else json.dumps(value, default=str) for value in kept]
    columns = {"form": part["form"], "length": part["length"], "value": strings(kept)}
    return Part(columns, {**part.meta, "json": as_json})


def _from_lists(lists: Lists) -> Part:
    forms = [Form(RAW, *form) for form in lists.forms]
    form = np.where(lists.length < 0, MISSING, lists.form)
    form[list(lists.errors)] = BROKEN
    length = np.maximum(lists.length, 0)
    size = length * np.array([found.frame_bytes for found in forms] or [0], np.int64)[lists.form]
    part = _part(forms, lists.errors, form, length=length, offset=lists.offset, size=size, skip=np.zeros_like(size))
    return _with_checksums(part, lists.checksum)


def _held_part(field: Field, shard: Shard, base: Part, column: Column) -> Part:
    if field.reads and column.kind not in field.reads:
        raise wrong_kind(column, f"sb.{field.builtin_class.__name__}")
    if field.in_index(column):
        part = _from_values(field, shard.values(base, column))
        part.meta["members"] = list(column.names)
        part.meta["kind"] = column.kind
        return part
    extents: list[Any] = []
    if column.kind == "lists":
        lists = shard.lists(base, replace(column, samples=field.family == "audio"), extents)
        if lists.errors and field.takes_ragged_lists:
            return _from_values(field, shard.values(base, column))
        part = _from_lists(lists)
    else:
        rate = base.meta["rates"].get(column.names[0], 0)
        part = part_of(_measured(field, item, rate) for item in shard.blobs(base, column, extents))
    part.meta["extents"] = extents
    return part


def build_part(field: Field, shard: Shard, base: Part, column: Column | None) -> Part:
    part = part_of([None] * len(base["key"])) if column is None else _held_part(field, shard, base, column)
    # A path into JSON counts as found only where some example has a value there.
    part.meta["found"] = bool(column and (not column.path or (part["form"] != MISSING).any()))
    return part
