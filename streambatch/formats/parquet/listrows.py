"""The rows of an Arrow column of nested lists, as arrays."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from streambatch.arrays import AnyArray, Ints, Mask
from streambatch.errors import OptionError
from streambatch.formats.arrow import numbers, present
from streambatch.formats.parquet import columns
from streambatch.plan.integers import edges_of

_NULL = -1
_HAS_NULL = "it has a null inside the sequence. Fill it in, or use sb.Value."
_RAGGED = "its inner lists differ in length. Pad them, or use sb.Value."


class _Level(NamedTuple):
    """All lists at one depth."""

    edges: Ints  # In the next level.
    there: Mask  # False for a null.
    fixed_size: int  # Or 0.


@dataclass
class Rows:
    """Row i is `numbers[edges[i] : edges[i + 1]]`. A null of a fixed-size list takes room there, as in Arrow."""

    numbers: AnyArray
    edges: Ints
    shapes: Ints  # (axes, rows). A null row has the length _NULL.
    errors: dict[int, str]  # Why a row is no array.
    rearranged: bool = False  # Whether the numbers are in another order than in the file.

    @property
    def lengths(self) -> Ints:
        lengths: Ints = self.shapes[0]
        return lengths

    @property
    def end_of_gaps(self) -> int:
        """How many numbers there are up to the end of the last null row that takes room."""
        gaps = (self.lengths == _NULL) & (np.diff(self.edges) > 0)
        return int(self.edges[1:][gaps].max(initial=0))

    def arrays(self) -> list[AnyArray | None]:
        """A view of each row, or None for one that is null or has an error."""
        flat = self.numbers
        found: list[AnyArray | None] = [flat[low:high] for low, high in pairwise(self.edges.tolist())]
        for row in [*np.flatnonzero(self.lengths == _NULL).tolist(), *self.errors]:
            found[row] = None
        if len(self.shapes) == 1:
            return found
        shapes = self.shapes.T.tolist()
        return [None if array is None else array.reshape(shape) for array, shape in zip(found, shapes, strict=True)]


def _levels(array: pa.Array) -> tuple[list[_Level], pa.Array]:
    """Each depth of lists, and then the numbers in the innermost."""
    levels = []
    array = columns.plain(array)
    while columns.is_list(array.type):
        there = present(array)
        fixed_size = array.type.list_size if types.is_fixed_size_list(array.type) else 0
        if columns.is_list_view(array.type):
            edges = edges_of(np.where(there, numbers(array.sizes), 0))
            inner = array.flatten()
        else:
            if types.is_fixed_size_list(array.type):
                edges = (array.offset + np.arange(len(array) + 1)) * fixed_size
            else:
                edges = numbers(array.offsets).astype(np.int64) if len(array) else np.zeros(1, np.int64)
            inner = array.values.slice(edges[0], edges[-1] - edges[0])
        levels.append(_Level(edges - edges[0], there, fixed_size))
        array = columns.plain(inner)
    return levels, array


def _is_rearranged(kind: pa.DataType) -> bool:
    if columns.is_permuted(kind):
        return True
    kind = columns.bare(kind)
    return columns.is_list(kind) and _is_rearranged(kind.value_type)


def flat_numbers(array: pa.Array) -> AnyArray:
    """The `numbers` of `list_rows`, for less work."""
    _, values = _levels(array)
    return numbers(values)


def list_rows(array: pa.Array) -> Rows:
    levels, values = _levels(array)
    if not levels:
        raise OptionError(f"A column of {array.type} is no sequence. Use sb.Value.")
    outer = levels[0]
    reach = outer.edges  # The rows' edges in the level at hand.
    errors: dict[int, str] = {}

    def blame(wrong: Mask, why: str) -> None:
        if wrong.any():
            rows = np.unique(np.searchsorted(reach, np.flatnonzero(wrong), "right") - 1)
            errors.update(dict.fromkeys(rows[outer.there[rows]].tolist(), why))

    shapes = [np.where(outer.there, np.diff(reach), _NULL)]
    for level in levels[1:]:
        counts = np.diff(reach)
        sizes = np.diff(level.edges)
        axis = np.full(len(counts), level.fixed_size)
        if len(sizes):  # An empty row takes the frame shape of a neighbour, so that both can be stored together.
            axis = sizes[np.minimum(reach[:-1], len(sizes) - 1)]
        blame(sizes != np.repeat(axis, counts), _RAGGED)
        blame(~level.there, _HAS_NULL)
        shapes.append(axis)
        reach = level.edges[reach]
    if values.null_count:
        blame(~present(values), _HAS_NULL)
    return Rows(numbers(values), reach, np.stack(shapes), errors, _is_rearranged(array.type))
