"""Makes the derived fields of a row, and holds them to the plan."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.augment.example import Example
from streambatch.errors import OptionError, StaleLengthError
from streambatch.fields.base import Field
from streambatch.fields.derived import Derived
from streambatch.fields.inputs import derived_in_order, lens_owner, origins
from streambatch.plan.chunking import SLACK
from streambatch.plan.following import at_rate
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import Rows


class Deriver:
    """The derived fields of one source."""

    def __init__(self, fields: Mapping[str, Field], recipe: Recipe, stages: Set[str]) -> None:
        """`stages` are those at which there are transforms."""
        self._fields = fields
        self._derived = derived_in_order(fields)
        self._axes = {axis.name: axis for axis in recipe.axes}
        self._numbers = {axis.name: at for at, axis in enumerate(recipe.axes)}
        self._lens_owners = {own: lens_owner(own, fields) for field in self._derived.values() for own in field.takes}
        self._cut = recipe.cut_names
        uses = Counter(own for field in self._derived.values() for own in field.takes)
        # Nothing looks at these after their one function has, so it may change them.
        self._spent = {own for own in self._axes if fields[own].hidden and uses[own] == 1 and "features" not in stages}
        self._exact = {name for name in self._derived if "waveform" not in stages and not self._takes_lens(name)}

    def _takes_lens(self, name: str) -> bool:
        return any(lens_owner(own, self._fields) for own in origins(name, self._fields))

    @property
    def taken(self) -> list[str]:
        """The derived fields, and those whose values they take."""
        return [*self._derived, *(name for name, owner in self._lens_owners.items() if owner is None)]

    @property
    def is_random(self) -> bool:
        return any(field.random for field in self._derived.values())

    def _length(self, example: Example, name: str, rows: Rows, at: int) -> int:
        if name not in example:  # It goes straight into the batch.
            return int(rows.length[self._numbers[name], at])
        return example.lens.get(name, len(example.frames(name)))

    def _argument(self, example: Example, name: str, rows: Rows, at: int) -> Any:
        if owner := self._lens_owners[name]:
            return self._length(example, owner, rows, at)
        value: Any = example.get(name)  # The function gets a copy, which it may change.
        if name not in self._axes:
            if value is None and name in example.timed:
                return []
            return copy.deepcopy(value) if isinstance(value, list | dict | np.ndarray) else value
        frames = example.frames(name)[: example.lens.get(name)]
        if name not in self._spent:
            frames = frames.copy()
        return frames.T if name in example.time_last else frames

    def _check_like(self, name: str, field: Derived, frames: int, model_frames: int) -> None:
        axis = self._axes[name]
        model = self._axes[field.like]
        wanted = int(at_rate(model_frames, model, axis))
        is_same_rate = axis.rate in (None, model.rate)
        if frames == wanted or (not is_same_rate and wanted - SLACK <= frames <= wanted + 1):
            return
        layout = "last" if field.channels_first else "first"
        raise OptionError(
            f"{name!r} has {frames} frames, but should have {wanted} to be like {field.like!r}. Return them with time "
            f"{layout}, from inputs that are cut and sped up with the row."
        )

    def _measured(self, name: str, frames: AnyArray, start: int, size: int) -> AnyArray:
        """What the row takes of a field that was measured whole."""
        if name in self._cut:
            frames = frames[start : start + size]
        if len(frames) == size or (len(frames) < size and name not in self._exact):
            return frames
        raise StaleLengthError(
            f"{name!r} has {len(frames)} frames, but was measured at {size}. If its function was changed, start "
            "again: the cached lengths are dropped. If that is random, or a transform changes its inputs, give length=."
        )

    def _checked(self, example: Example, name: str, frames: AnyArray, rows: Rows, at: int) -> AnyArray:
        field = self._derived[name]
        number = self._numbers[name]
        size = int(rows.size[number, at])
        if field.is_measured:
            return self._measured(name, frames, int(rows.start[number, at]), size)
        if field.like is not None:
            self._check_like(name, field, len(frames), self._length(example, field.like, rows, at))
        if len(frames) > size:
            raise OptionError(
                f"{name!r} has {len(frames)} frames, beyond the planned {size}, which could break a limit. "
                "Raise its length=."
            )
        return frames

    def derive(self, example: Example, rows: Rows, at: int, rng: np.random.Generator | None) -> None:
        """Adds them to the example of row `at`."""
        for name, field in self._derived.items():
            arguments: Sequence[Any] = [self._argument(example, own, rows, at) for own in field.takes]
            example.set_frames(name, self._checked(example, name, field.compute(arguments, rng), rows, at))
