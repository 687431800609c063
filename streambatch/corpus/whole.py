"""Reads whole values outside any batch, for the commands that look into shards."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from streambatch.corpus.cells import Found, cells_in_turn
from streambatch.corpus.originals import Originals
from streambatch.errors import ExampleError
from streambatch.fields.base import Field, Ref, SequenceField
from streambatch.storage.buffer import Buffer
from streambatch.storage.checksums import damaged


def _decoded(field: Field, ref: Ref) -> Any:
    if not isinstance(field, SequenceField) or not (output := field.output(ref.form)).dtype:
        return field.load(ref)
    frames = field.axis("", output).frames(field.ref_length(ref))
    value = np.empty((frames, *output.shape), output.dtype)
    if len(value):
        field.read(ref, 0, value)
    return value


def _damaged_originals(found: Found) -> set[int]:
    places = np.arange(len(found.rows))
    originals = Originals([found._replace(places=places)], len(places), verify_remote=True)
    buffer = Buffer()
    originals.want(buffer, places, places)
    originals.connect(buffer)
    lost = set()
    for place in places.tolist():
        if list(originals.damaged(places[place : place + 1])):
            lost.add(place)
        buffer.finish(place)
    return lost


def whole_values(found: Found) -> Iterator[Any]:
    """Each example's verified value, one at a time: None if it has none, an ExampleError if it is unreadable."""
    cells, buffer = cells_in_turn(found)
    lost = _damaged_originals(found)
    for at in range(len(found.rows)):
        try:
            if at in lost:
                raise damaged()
            ref = cells.ref(at)
            value = ref and _decoded(found.field, ref)
        except ExampleError as error:
            value = error
        yield value
        buffer.finish(at)
