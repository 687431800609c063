"""Plans the derived fields whose lengths follow from those of other fields."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import NoColumnError, OptionError, choices
from streambatch.plan.asking import column_from
from streambatch.plan.rows import ROUNDING, Axis


def at_rate(frames: Any, old: Axis, new: Axis) -> Any:
    """The whole frames of `new` in the time that so many of `old` take."""
    if not old.rate or not new.rate or old.rate == new.rate:
        return frames
    return np.floor(frames * (new.rate / old.rate) + ROUNDING).astype(np.int64)


def most_like(frames: Ints, old: Axis, new: Axis) -> Ints:
    """At another rate, rounding up or centred windows give one frame more."""
    if new.rate in (None, old.rate):
        return frames
    return np.where(frames > 0, at_rate(frames, old, new) + 1, 0)


def bounded(axis: Axis, table: Mapping[str, Any], rows: int) -> Ints:
    """What the axis's `bound` gives for a table with so many rows."""
    assert axis.bound is not None
    subject = f"The length= of {axis.name!r}"
    advice = "such as table['audio_lens'], so use np.maximum and np.where in place of max and if"
    most = column_from(subject, axis.bound, table, advice)
    has_numbers = most.dtype.kind in "iuf" and most.shape in ((), (1,), (rows,))
    if not has_numbers or not ((most >= 0) & (most < 2**62)).all():
        raise OptionError(f"{subject} must give a number of frames for each row, not {most!r:.80}.")
    most = np.broadcast_to(most, rows)
    return np.ceil(most).astype(np.int64) if most.dtype.kind == "f" else most.astype(np.int64)


class PlannedLengths(Mapping[str, Any]):
    """What a `length=` function sees: `<name>_lens` for each sequence, and the lead's `duration` if it has a rate."""

    def __init__(self, axes: Sequence[Axis], lengths: Callable[[int], Ints], rows: int) -> None:
        """`lengths` gives those of an axis that does not follow, by its number."""
        self._axes = {f"{axis.name}_lens": axis for axis in axes}
        self._lead = axes[0]
        self._lengths = lengths
        self._rows = rows
        self._known: dict[str, Ints] = {}
        self._asked: list[str] = []

    def __iter__(self) -> Iterator[str]:
        return iter([*self._axes, "duration"] if self._lead.rate else self._axes)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, name: str) -> Any:
        if name == "duration" and self._lead.rate:
            return self[f"{self._lead.name}_lens"] / self._lead.rate
        if name not in self._axes:
            raise NoColumnError(f"length= sees only planned lengths, and so no {name!r}. {choices(name, self)}")
        if name not in self._known:
            axis = self._axes[name]
            self._known[name] = self._following(axis) if axis.follows else self._lengths(list(self._axes).index(name))
        return self._known[name].copy()  # A function may change it in place.

    def _following(self, axis: Axis) -> Ints:
        if axis.name in self._asked:
            raise OptionError(f"The length of {axis.name!r} depends on itself. Bound it by other fields.")
        self._asked.append(axis.name)
        if axis.like is None:
            return bounded(axis, self, self._rows)
        other = f"{axis.like}_lens"
        return most_like(self[other], self._axes[other], axis)


def with_followers(axes: Sequence[Axis], lengths: Ints) -> Ints:
    """These lengths, with those of the axes that follow filled in."""
    planned = PlannedLengths(axes, lengths.__getitem__, lengths.shape[1])
    return np.stack([planned[f"{axis.name}_lens"] for axis in axes])


def model_of(axes: Sequence[Axis], at: int) -> int:
    """The axis at the end of a chain of `like`, which may be this one."""
    names = [axis.name for axis in axes]
    while (like := axes[at].like) is not None:
        at = names.index(like)
    return at


def followers_starts(axes: Sequence[Axis], start: Ints) -> Ints:
    """These starts, with each `like` field where its model starts."""
    moved = np.array(start)
    for at, axis in enumerate(axes):
        model = model_of(axes, at)
        moved[at] = at_rate(start[model], axes[model], axis)
    return moved
