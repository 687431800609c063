"""One shard's index: for each field, where every example's value lies and how long it is."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from streambatch.arrays import Ints
from streambatch.errors import ExampleError, OptionError
from streambatch.fields.base import Field, SequenceField, measured
from streambatch.fields.binding import column_of
from streambatch.fields.subclasses import builtin_class
from streambatch.formats.arrow import pick, present, strings
from streambatch.formats.listing import Column
from streambatch.formats.refs import BROKEN, MISSING, NO_FORM, RAW, Copies, Measure, Measurer, Ref, Refs
from streambatch.formats.shard import Shard


@dataclass(frozen=True)
class ShardIndex:
    """A shard, with the refs of some fields."""

    shard: Shard
    refs: Mapping[Field, Refs]
    on_stale_length: Callable[[int], None] | None = None  # Is told the row whose cached length has proved wrong.

    def __len__(self) -> int:
        return len(self.shard.listing)

    def keys(self, rows: Ints, key: Field | None = None) -> list[Any]:
        """The keys of ascending rows, or their values of a `key` field. None for an example that has none."""
        if key is None:
            return pick(self.shard.listing.keys, rows)
        copies = self.refs[key].copies
        if copies is None and self.refs[key].forms:
            raise OptionError(f"key={key.stored!r} holds payload in {self.shard.file.name}. Name text or a number.")
        return copies.at(rows) if copies else [None] * len(rows)

    def complaint(self, field: Field, row: int) -> str | None:
        """Why a field of an example cannot be read, if the index knows a reason."""
        refs = self.refs[field]
        if refs.form[row] == BROKEN:
            return f"{field.stored!r}: {refs.errors.get(row)}"
        if refs.form[row] == MISSING and not field.optional:
            return f"it has no {field.stored!r}. Add it, give the field optional=True, or set on_error='skip'."
        return None


def _measure(field: Field, rate: float, ref: Ref) -> Measure:
    """`rate` is what the shard has noted for the column."""
    if ref.form.codec == RAW:  # Frames that a link makes.
        return Measure(ref.length, ref.form).or_at(rate)
    data = ref.opened(verified=False).data
    measure = Measure() if field.runs_own_code else measured(field, data)
    return measure.or_at(rate)


def _is_utf8(text: str) -> bool:
    """False for half a surrogate pair, which JSON can spell and UTF-8 cannot."""
    return text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text)


def _copies(values: list[Any]) -> Copies:
    sound = [None if isinstance(value, ExampleError) else value for value in values]
    if all(value is None or (isinstance(value, str) and _is_utf8(value)) for value in sound):
        return Copies(strings(sound), as_json=False)
    texts = [None if value is None else json.dumps(value, default=str) for value in sound]
    return Copies(strings(texts), as_json=True)


def _copied(field: Field, values: pa.Array | list[Any], column: Column | None) -> Refs:
    """Small values are copied into the index. With a `column`, it notes what they were copied from."""
    has_length = isinstance(field, SequenceField) and not field.runs_own_code
    if isinstance(values, list) or has_length:
        listed = values if isinstance(values, list) else values.to_pylist()
        stored = (value if value is None or isinstance(value, ExampleError) else Ref(value) for value in listed)
        measure: Measurer = partial(_measure, field, 0) if has_length else lambda _: Measure()
        refs = Refs.of(stored, measure)
        copies = _copies(listed)
    else:
        refs = Refs.unplaced([NO_FORM], np.where(present(values), 0, MISSING))
        copies = Copies(values, as_json=False)
    if column:
        copies = replace(copies, members=column.names, kind=column.kind)
    return replace(refs, copies=copies)


def _refs_of(column: Column, shard: Shard, field: Field) -> Refs:
    inputs = field.inputs
    if inputs.kinds and column.kind not in inputs.kinds:
        raise column.unreadable_by(f"sb.{builtin_class(field).__name__}")
    if inputs.is_copied(column):
        return _copied(field, shard.small_values(column), column)
    rate = shard.listing.rates.get(column.names[0], 0)
    refs = shard.refs(replace(column, samples=inputs.samples), partial(_measure, field, rate))
    if column.kind == "lists" and refs.errors and inputs.ragged:
        return _copied(field, shard.small_values(column), None)
    return refs


def find_refs(shard: Shard, field: Field) -> Refs:
    """Finds and measures a field's values. What a user's code makes of them is left to `measuring.py`."""
    column = column_of(field, shard.listing)
    if column is None or shard.listing.counts.get(column.names[0]) == 0:  # None in every dict, so of no known kind.
        return replace(Refs.unplaced([], np.full(len(shard.listing), MISSING)), found=column is not None)
    try:
        refs = _refs_of(column, shard, field)
    except OptionError as error:
        raise OptionError(f"{shard.file.name}: {error}") from None
    if column.path and (refs.form == MISSING).all():  # A path into JSON exists only where it leads to a value.
        return replace(refs, found=False)
    return refs
