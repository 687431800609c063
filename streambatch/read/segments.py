"""Cuts supervisions as their row is cut."""

import math
from typing import Any

import numpy as np

from streambatch.fields.supervisions import Segment, cropped, moved
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import NORMAL_SPEED, Rows


def _wrapped(segments: list[Segment], period: float, duration: float) -> list[Segment]:
    turns = range(math.ceil(duration / period))
    return cropped([segment for turn in turns for segment in moved(segments, shift=turn * period)], 0, duration)


def segments_of_parts(column: list[Any], rows: Rows, recipe: Recipe, at: int) -> list[list[Segment]]:
    """Each row's share of its example's supervisions, before any change of speed. They keep axis `at`'s time."""
    crop = recipe.crop_of(at)
    rates = np.full(len(rows), recipe.axes[at].rate) if at else rows.rate
    parts = []
    columns = (rows.start[at], rows.size[at], rows.speed, rates)
    for segments, start, taken, speed, rate in zip(column, *(own.tolist() for own in columns), strict=True):
        full = taken
        if crop and crop.holds_size:
            full = int(crop.size[crop.chunked.index(at), 0]) * speed / NORMAL_SPEED
        part = cropped(segments or [], start / rate, (start + min(taken, full)) / rate)
        if crop and crop.short == "wrap" and 0 < taken < full:
            part = _wrapped(part, taken / rate, full / rate)
        parts.append(part)
    return parts
