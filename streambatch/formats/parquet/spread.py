"""Spreads a column whose rows are lists of audio structs over the columns NAME_0, NAME_1 and so on."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streambatch.arrays import Ints
from streambatch.errors import ShardError
from streambatch.formats.arrow import numbers, present
from streambatch.formats.parquet import columns
from streambatch.plan.integers import edges_of
from streambatch.storage import bounds


class Item(NamedTuple):
    """One place in the lists of a stored column."""

    column: str
    place: int


def _lengths(lists: pa.Array) -> Ints:
    return np.where(present(lists), numbers(lists.value_lengths()), 0).astype(np.int64)


def find_items(schema: pa.Schema, shapes: Callable[[str], Iterable[pa.Array]], file_name: str) -> dict[str, Item]:
    """A column whose lists are all empty still gives one, so that it does not come back as lists."""
    items: dict[str, Item] = {}
    for name in columns.lists_of_clips(schema):
        longest = max((int(_lengths(lists).max(initial=1)) for lists in shapes(name)), default=1)
        if longest > bounds.MEMBER_NAMES:
            raise ShardError(f"{file_name}: a row of {name!r} has {longest:,} clips. Store each in a row of its own.")
        for place in range(longest):
            own = f"{name}_{place}"
            while own in schema.names or own in items:
                own += "_"
            items[own] = Item(name, place)
    return items


def stored_name(name: str, items: Mapping[str, Item]) -> str:
    """The stored column that holds a column or struct member."""
    item = items.get(name) or items.get(name.rpartition(".")[0])
    return item.column if item else name


def _of(column: str, items: Mapping[str, Item]) -> dict[str, int]:
    return {name: item.place for name, item in items.items() if item.column == column}


def spread_schema(schema: pa.Schema, items: Mapping[str, Item]) -> pa.Schema:
    fields = []
    for field in schema:
        fields += [pa.field(name, field.type.value_type) for name in _of(field.name, items)] or [field]
    return pa.schema(fields, schema.metadata)


def _at(lists: pa.Array, place: int) -> pa.Array:
    """Each list's item, or null where it is too short."""
    lengths = _lengths(lists)
    is_there = np.packbits(place < lengths, bitorder="little")
    places = edges_of(lengths)[:-1] + place
    picks = pa.Array.from_buffers(pa.int64(), len(lists), [pa.py_buffer(is_there), pa.py_buffer(places)])
    return lists.flatten().take(picks)


def spread_batch(batch: pa.RecordBatch, items: Mapping[str, Item]) -> pa.RecordBatch:
    arrays = []
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        arrays += [_at(array, place) for place in _of(name, items).values()] or [array]
    return pa.RecordBatch.from_arrays(arrays, schema=spread_schema(batch.schema, items))
