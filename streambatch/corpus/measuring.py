"""Runs a user's decoder or tokenizer over stored values, to learn their lengths."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.cells import Found, cells_in_turn
from streambatch.corpus.index import ShardIndex
from streambatch.corpus.parts import Measured, measure, part_of
from streambatch.errors import ExampleError
from streambatch.fields.base import RAW, Field, Ref, SequenceField, guarded
from streambatch.formats.part import Part
from streambatch.formats.shard import Column

T = TypeVar("T")


class Carrier(Field):
    """Finds the stored values of a field that runs a user's code. Its part holds whatever that code is."""

    def __init__(self, field: Field) -> None:
        super().__init__(field.stored, optional=True)
        self._field = field
        vars(self).update(reads=field.reads, family=field.family)

    @property
    def builtin_class(self) -> type:
        return self._field.builtin_class

    @property
    def part(self) -> str:
        return f"stored {self.family}:{self.stored}"

    def in_index(self, column: Column) -> bool:
        return self._field.in_index(column)


def carried(fields: Iterable[Field]) -> list[Field]:
    """The fields whose parts the index itself must have for these."""
    return [Carrier(field) if field.runs_own_code else field for field in fields]


def _each(indexed: ShardIndex, field: Field, rows: Ints, work: Callable[[Ref], T]) -> Iterator[T | ExampleError | None]:
    if not len(rows):
        return
    cells, buffer = cells_in_turn(Found(indexed, Carrier(field), rows, rows))
    for at in range(len(rows)):
        try:
            ref = cells.ref(at, whole=False)
            yield None if ref is None else work(ref)
        except ExampleError as error:
            yield error
        buffer.finish(at)


def _measured(field: SequenceField, ref: Ref) -> Measured:
    if ref.form.codec == RAW:  # A Parquet list, which is loaded by its stored form.
        return Measured(ref.form, int(guarded(field.length, ref.all_frames())))
    length, form, skip = measure(field, ref.data)
    if ref.form.rate or ref.form.via:
        form = replace(form, rate=form.rate or ref.form.rate, via=ref.form.via)
    return Measured(form, length, skip)


def measured_rows(indexed: ShardIndex, field: SequenceField, rows: Ints) -> Part:
    """The columns that depend on the user's code, for these rows."""
    part = part_of(_each(indexed, field, rows, lambda ref: _measured(field, ref)))
    columns = {name: part[name] for name in ("form", "length", "skip")}
    return Part(columns, {name: part.meta[name] for name in ("forms", "errors")})


def measured_shard(indexed: ShardIndex, field: SequenceField) -> Part:
    return measured_rows(indexed, field, np.arange(len(indexed)))


def attach(indexed: ShardIndex, field: Field, measured: Part) -> None:
    """Gives the index the field's whole part."""
    stored = indexed.parts[Carrier(field).part]
    indexed.parts[field.part] = Part({**stored.columns, **measured.columns}, stored.meta | measured.meta)


def behaviour(indexed: ShardIndex, field: SequenceField, rows: Ints) -> list[object]:
    """All that the field makes of these rows and that the cache depends on."""

    def outcome(ref: Ref) -> object:
        measured = _measured(field, ref)
        own = Ref(ref.data, measured.length, measured.form, measured.skip)
        forms = [measured.form.saved(), field.output(measured.form).saved()]
        return [measured.length, measured.skip, forms, field.ref_length(own), field.sample_output(own)]

    # A message may hold an address, or the order of a set.
    return ["unreadable" if isinstance(own, ExampleError) else own for own in _each(indexed, field, rows, outcome)]
