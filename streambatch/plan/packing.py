"""The option to lay several examples end to end in one row."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import OptionError, whole
from streambatch.plan.integers import run_edges
from streambatch.plan.limits import PerField
from streambatch.plan.rows import Axis, by_axis


@dataclass(frozen=True)
class Packing:
    """Packs examples into rows of at most `row_frames`, or with none given into one flat tensor per batch.

    `row_frames` is in lead frames, or a dict by field. `gap` frames of padding separate neighbours. With `split`,
    an example that does not fit is divided between two rows, which is RETURNN's frame concatenation. With `aligned`,
    an example starts at the same offset in every field, and its shorter fields leave holes.
    """

    row_frames: PerField | None = None
    _: KW_ONLY
    gap: int = 0
    split: bool = False
    aligned: bool = False

    def __post_init__(self) -> None:
        gap = whole("gap", self.gap, 0)
        if isinstance(self.gap, float):  # Integers keep their type, which version 1 states are bound to.
            vars(self).update(gap=gap)

    def check(self, axes: Sequence[Axis]) -> None:
        by_axis("packing", 0, axes)
        if self.split and (self.gap or any(axis.growth for axis in axes)):
            raise OptionError("Packing(split=True) takes no gap, and no transform that changes lengths.")

    def layout(self, length: Ints, line: Ints) -> tuple[Ints, Ints]:
        """Each piece's row in its batch, and its offset on every axis. `line` is equal for pieces of one row."""
        edges = run_edges(line)
        row = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        taken = self.extent(length) + self.gap
        before = np.cumsum(taken, axis=1) - taken
        return row, before - before[:, edges[row]]

    def extent(self, length: Ints) -> Ints:
        """The room that each piece takes on every axis, without the gap."""
        return np.broadcast_to(length.max(axis=0), length.shape) if self.aligned else length


def parse_packing(value: object) -> Packing | None:
    if value is None or isinstance(value, Packing):
        return value
    if not isinstance(value, bool):
        raise OptionError(f"packing={value!r} is not understood. Give True or sb.Packing(row_frames).")
    return Packing() if value else None
