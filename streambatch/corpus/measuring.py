"""Runs a user's decoder or tokenizer over stored values, to learn their lengths.

An index holds unmeasured refs for such a field, because they stay true whatever that code does.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.index import ShardIndex
from streambatch.corpus.indexfile import saved_form
from streambatch.corpus.values import Pick, each_ref
from streambatch.errors import ExampleError
from streambatch.fields.base import SequenceField, guarded, measured
from streambatch.fields.tokens import Tokens
from streambatch.formats.refs import RAW, Measure, Ref, Refs

_UNREADABLE = "unreadable"  # In place of a message, which may hold an address or the order of a set.


def _measure(field: SequenceField, ref: Ref) -> Measure:
    if ref.form.codec == RAW:  # A Parquet list, which is loaded by its stored form.
        return Measure(int(guarded(field.length, ref.contents())), ref.form)
    return measured(field, ref.data).or_at(ref.form.rate)


def measure_rows(unmeasured: ShardIndex, field: SequenceField, rows: Ints | None = None) -> Refs:
    """For these rows or for all. Only the forms, lengths, skips and errors of the result count."""
    pick = Pick.of(unmeasured, field, np.arange(len(unmeasured)) if rows is None else rows)
    return Refs.of(each_ref(pick, verified=False), partial(_measure, field))


def with_measures(unmeasured: Refs, measures: Refs) -> Refs:
    return replace(
        unmeasured,
        forms=measures.forms,
        form=measures.form,
        length=measures.length,
        skip=measures.skip,
        errors=measures.errors,
    )


def _outcome(field: SequenceField, ref: Ref) -> object:
    try:
        length, form, skip = _measure(field, ref)
        own = Ref(ref.data, length, form, skip)
        ids = field.load(own).tolist() if isinstance(field, Tokens) else None  # They cost no more than their count.
        return [length, skip, saved_form(form), saved_form(field.output(form)), field.ref_length(own), ids]
    except ExampleError:
        return _UNREADABLE


def behaviour(unmeasured: ShardIndex, field: SequenceField, rows: Ints) -> list[object]:
    """All that the field makes of these rows and that the cache depends on."""
    outcomes = []
    for ref in each_ref(Pick.of(unmeasured, field, rows), verified=False):
        if isinstance(ref, Ref):
            outcomes.append(_outcome(field, ref))
        else:
            outcomes.append(None if ref is None else _UNREADABLE)
    return outcomes
