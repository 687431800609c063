"""How full and how varied some planned batches are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Floats, Ints
from streambatch.plan.cut import Limits
from streambatch.plan.limits import UNLIMITED, Bins, Cuts, Duration, Frames, Limit, TotalFrames
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import Axis, Rows, by_axis

_LEAST_STRETCHES = 100
_ROW_STRETCHES = 4  # For each row of a batch.


class Shapes(NamedTuple):
    """Of each batch."""

    rows: Ints  # As `max_cuts` counts them.
    width: Ints  # (axes, batches)
    rate: Floats


def _budgets_used(limit: Limit, axes: Sequence[Axis], rows: Rows) -> float | None:
    """How many times these rows would fill a limit on frames. None for any other."""
    real = rows.length.sum(axis=1)
    if isinstance(limit, Frames | TotalFrames):
        caps = by_axis("frames", limit.max_frames if isinstance(limit, Frames) else limit.frames, axes)
        return max(int(real[at]) / int(cap) for at, cap in caps.items())
    if isinstance(limit, Bins):
        return (
            sum(int(real[at]) * (axes[at].elements if limit.numel else 1) for at in by_axis("Bins", 0, axes))
            / limit.batch_bins
        )
    if isinstance(limit, Duration):
        seconds = rows.length[0] / rows.rate
        return float((seconds + seconds**2 / (limit.quadratic or np.inf)).sum()) / limit.max_duration
    return None


def _rows_used(limits: Sequence[Limit], axes: Sequence[Axis], shapes: Shapes) -> float | None:
    """The same for limits on rows. None if they allow any number."""
    capacity = Limits(limits, axes).capacity(shapes.width, shapes.rate)
    return None if (capacity >= UNLIMITED).all() else float((shapes.rows / np.maximum(capacity, 1)).sum())


def fill(limits: Sequence[Limit], recipe: Recipe, rows: Rows, shapes: Shapes) -> float | None:
    """By the limit that is fullest. `max_cuts` counts only where no other bounds a batch, and None if none does."""
    budgets = {at: _budgets_used(limit, recipe.axes, rows) for at, limit in enumerate(limits)}
    on_rows = [limit for at, limit in enumerate(limits) if budgets[at] is None]
    by_length = _rows_used([limit for limit in on_rows if not isinstance(limit, Cuts)], recipe.axes, shapes)
    used = [own for own in (*budgets.values(), by_length) if own is not None]
    most = max(used) if used else _rows_used(on_rows, recipe.axes, shapes)
    return None if most is None else most / len(shapes.rows)


def variety(examples: Ints, sizes: Ints, corpus_examples: int) -> float:
    """The stretches of the stored order that batches of these sizes draw on, over what a global shuffle gives."""
    count = max(_LEAST_STRETCHES, int(_ROW_STRETCHES * sizes.mean()))
    stretch = examples * count // corpus_examples
    batch = np.repeat(np.arange(len(sizes)), sizes)
    found = len(np.unique(batch * count + stretch))
    missed = 1 - np.bincount(stretch) / len(stretch)
    distinct, batches = np.unique(sizes, return_counts=True)
    expected = sum(own * (1 - missed**size).sum() for size, own in zip(distinct, batches, strict=True))
    return min(float(found / expected), 1.0)
