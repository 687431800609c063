"""Reads values outside any batch: for noise, and for the commands that look into shards."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.corpus.originals import originals
from streambatch.corpus.values import Pick, Values, each_ref
from streambatch.errors import ExampleError
from streambatch.fields.base import Field, SequenceField, read_frames
from streambatch.formats.refs import Ref
from streambatch.storage.buffer import Buffer


def read_span(pick: Pick, start: int, count: int, *, verified: bool) -> AnyArray:
    """Some frames of one example, whose place is 0. Nothing is fetched ahead, so only their bytes are read."""
    values = Values([pick], 1)
    zero = np.zeros(1, np.int64)
    needs = values.needs(zero, turn=zero, low=zero, high=zero)
    ref = values.ref(0, Buffer(needs).ranges(needs), verified=verified)
    assert ref is not None and isinstance(pick.field, SequenceField)
    return read_frames(pick.field, ref, start, count)


def _decoded(field: Field, ref: Ref) -> Any:
    try:
        if not isinstance(field, SequenceField):
            return field.load(ref)
        frames = field.axis("", field.output(ref.form)).frames(field.ref_length(ref))
        return read_frames(field, ref, 0, frames)
    except ExampleError as error:
        return error


def _damaged_originals(pick: Pick) -> dict[int, ExampleError]:
    """By row."""
    found = {}
    for values in originals([replace(pick, places=np.arange(len(pick.rows)))], len(pick.rows), remote_too=True):
        for members in values.picks:
            for row, ref in zip(members.rows.tolist(), each_ref(members, verified=True), strict=True):
                if isinstance(ref, ExampleError):
                    found[row] = ref
    return found


def whole_values(pick: Pick) -> Iterator[Any]:
    """Each example's verified value, one at a time: None if it has none, an ExampleError if it is unreadable."""
    damaged = _damaged_originals(pick)
    for row, ref in zip(pick.rows.tolist(), each_ref(pick, verified=True), strict=True):
        if row in damaged:
            yield damaged[row]
        else:
            yield _decoded(pick.field, ref) if isinstance(ref, Ref) else ref
