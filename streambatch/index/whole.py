"""Reads whole values outside any batch, for the commands that look into shards."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from streambatch.errors import ExampleError
from streambatch.fields.base import Cell, Field, SequenceField
from streambatch.index.cells import Found, cells_in_turn
from streambatch.index.originals import Originals
from streambatch.shards.buffer import Buffer
from streambatch.shards.checksums import damaged


def _decoded(field: Field, cell: Cell) -> Any:
    if not isinstance(field, SequenceField) or not (output := field.output(cell.form)).dtype:
        return field.load(cell)
    frames = field.axis("", output).frames(field.cell_length(cell))
    value = np.empty((frames, *output.shape), output.dtype)
    if len(value):
        field.read(cell, 0, value)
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
            cell = cells.cell(at)
            value = cell and _decoded(found.field, cell)
        except ExampleError as error:
            value = error
        yield value
        buffer.finish(at)
