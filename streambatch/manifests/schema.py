"""Settles the name and type of each field from all of a corpus's entries, whatever format they come from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.errors import OptionError, ShardError, choices
from streambatch.formats.kinds import output_name, suffix_kind
from streambatch.formats.writing import Notes
from streambatch.manifests.entry import Entry
from streambatch.manifests.links.base import Broken, LinkKind, Payload

WHERE = "__where__"  # In the cache, the column with each example's file and line.

_TAKEN = ("key", "__key__", "json", WHERE)  # By the writers.


def _as_array(value: list[Any]) -> AnyArray | None:
    if not isinstance(value[0], int | float | list):
        return None
    try:
        array = np.array(value)
    except (ValueError, OverflowError):  # It is ragged.
        return None
    return array if array.dtype.kind in "bif" and array.size else None


@dataclass
class _Column:
    """What the values under one name have been so far."""

    count: int = 0  # Of those that are not missing.
    kinds: dict[LinkKind, str] = field(default_factory=dict)  # Of its sound links, each with where one was.
    meant: LinkKind | None = None  # By its broken ones.
    empty: AnyArray | None = None  # While all are lists of numbers with one frame shape: their type and that shape.
    small_at: str | None = None  # Where a value was something else.
    notes: Notes = field(default_factory=Notes)
    _last_scalar: type | None = None

    @property
    def kind(self) -> LinkKind | None:
        return next(iter(self.kinds), self.meant)

    @property
    def is_array(self) -> bool:
        return self.empty is not None and self.small_at is None

    def learn(self, value: Any, where: str) -> None:
        self.count += value is not None
        if type(value) is self._last_scalar:  # It would teach nothing.
            return
        if type(value) in (str, float, bool):
            self._last_scalar = type(value)
        if isinstance(value, Broken):
            self.meant = value.kind
        elif isinstance(value, Payload):
            self.kinds.setdefault(value.kind, where)
        elif isinstance(value, np.ndarray | bytes):  # From a shard that is converted, and so of a settled type.
            self.kinds.setdefault("array", where)
        elif value is not None and not (isinstance(value, list) and not value):
            self.notes.learn({"": value})
            if self.small_at is None and not (isinstance(value, list) and self._takes_array(value)):
                self.small_at = where

    def _takes_array(self, value: list[Any]) -> bool:
        array = _as_array(value)
        if array is None or (self.empty is not None and self.empty.shape[1:] != array.shape[1:]):
            return False
        dtype = array.dtype if self.empty is None else np.result_type(array, self.empty)
        self.empty = np.empty((0, *array.shape[1:]), dtype)
        return True

    def refuse_mixture(self, name: str) -> None:
        places: dict[str, str] = {str(kind): where for kind, where in self.kinds.items()}
        if places and self.small_at:
            places["plain"] = self.small_at
        if len(places) > 1:
            found = " and ".join(f"{kind} data at {where}" for kind, where in places.items())
            raise ShardError(f"{name!r} is {found}. Store it alike in all examples.")


def _storable(name: str, *, is_payload: bool) -> str:
    """A name that shards of every format keep as it is. In a tar, `wav` or `x.txt` would be taken for a suffix."""
    is_suffix = suffix_kind(name) != "bytes" and output_name(name) != name
    if is_payload or is_suffix:
        name = name.replace(".", "_")
    name = re.sub(r"[/\\\0]", "_", name) or "_"
    is_taken = name in _TAKEN or (output_name(name) != name and "." not in name)
    if is_taken or (is_payload and suffix_kind(name) != "bytes"):
        return f"{name}_"
    return name


class SchemaLearner:
    def __init__(self) -> None:
        self._columns: dict[str, _Column] = {}
        self._count = 0

    def learn(self, entry: Entry) -> Entry:
        """It passes the entry on, so that this can be done on the way to the spool."""
        self._count += 1
        for name, value in entry.values.items():
            column = self._columns.get(name)
            if column is None:
                column = self._columns[name] = _Column()
            column.learn(value, entry.where)
        return entry

    def _names(self, renames: Mapping[str, str | None]) -> dict[str, str]:
        """Each name as it was listed, and as it is served."""
        names = {}
        for new, old in renames.items():
            if old not in self._columns:
                raise OptionError(f"{new}={old} names nothing in this corpus. {choices(old, self._columns)}")
            names[old] = new
        for name in self._columns:
            names.setdefault(name, name)
        served: dict[str, str] = {}
        for name, wanted in names.items():
            column = self._columns[name]
            own = _storable(wanted, is_payload=column.kind is not None or column.is_array)
            while own in served.values():
                own += "_"
            served[name] = own
        return served

    def schema(self, renames: Mapping[str, str | None]) -> "Schema":
        schema = Schema(self._names(renames))
        for listed, column in self._columns.items():
            column.refuse_mixture(listed)
            name = schema.names[listed]
            if (column.kind or column.is_array) and column.count < self._count:
                schema.notes.optional.add(name)
            if column.kind:
                schema.linked[name] = column.kind
            elif column.empty is not None and column.is_array:
                schema.notes.arrays[name] = column.empty
            elif column.notes.types:
                schema.notes.types[name] = column.notes.types[""]
        return schema


@dataclass(frozen=True)
class Schema:
    names: dict[str, str]  # As served, by the name that was listed.
    linked: dict[str, LinkKind] = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)  # The types of all that is not linked.

    @property
    def arrays(self) -> list[str]:
        return [*self.notes.arrays, *(name for name, kind in self.linked.items() if kind == "array")]

    @property
    def served(self) -> list[str]:
        """The fields that some example has."""
        return [*self.linked, *self.notes.arrays, *self.notes.types]

    def values(self, listed: Mapping[str, Any]) -> dict[str, Any]:
        values = {}
        for listed_name, value in listed.items():
            name = self.names[listed_name]
            if isinstance(value, list) and name in self.notes.arrays:
                empty = self.notes.arrays[name]
                value = np.array(value, empty.dtype) if value else empty
            if value is not None:
                values[name] = value
        return values
