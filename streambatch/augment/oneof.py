"""A random choice among transforms."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from streambatch.arrays import Ints
from streambatch.augment.clips import Lot, Wish
from streambatch.augment.example import Example
from streambatch.augment.running import run_transform
from streambatch.augment.transform import Growth, Setting, Transform, TransformLike, as_transforms
from streambatch.errors import OptionError, fraction
from streambatch.plan.integers import chances, seed_of
from streambatch.plan.rows import Axis


@dataclass(frozen=True)
class _Most:
    """The longest that a sequence can be after any of some changes, or after none."""

    growths: tuple[Growth, ...]

    def __call__(self, lengths: Ints) -> Ints:
        return np.asarray(np.maximum.reduce([lengths, *(grow(lengths) for grow in self.growths)]))


class OneOf(Transform):
    """Applies one of some transforms to each row, all equally often. They must be of one stage.

    Args:
        transforms: Functions `(example, rng)` and `Transform`s. One that is named twice is twice as likely. Each still
            has its own `p`.
        p: The probability that a row gets any of them.
    """

    knows_padding = True  # It hides that from its members as each needs.

    def __init__(self, transforms: Sequence[TransformLike], *, p: float = 1.0) -> None:
        self.transforms = as_transforms(transforms)
        self.p = fraction("p", p)
        if not self.transforms:
            raise OptionError("OneOf needs a list of transforms.")
        if any(own.speeds for own in self.transforms):
            raise OptionError("The planner draws speeds, so Speed cannot be in OneOf. Give it a factor of 1 instead.")
        if any(own.stage == "batch" for own in self.transforms):
            raise OptionError(
                "OneOf chooses for each row, so it takes no batch transform. Choose inside your function."
            )
        super().__init__(stage=self.transforms[0].stage)
        self.thread_safe = all(own.thread_safe for own in self.transforms)
        self.fills_padding = any(own.fills_padding for own in self.transforms)
        self._salt: int | None = None  # In the copy that is prepared for a dataset.

    def prepared(self, setting: Setting) -> Self:
        ready = copy.copy(self)
        ready._salt = setting.salt
        settings = (setting._replace(salt=seed_of(setting.salt, at)) for at in range(len(self.transforms)))
        ready.transforms = [own.prepared(inner) for own, inner in zip(self.transforms, settings, strict=True)]
        stages = {own.stage for own in ready.transforms}
        if len(stages) > 1:
            raise OptionError(
                f"OneOf holds transforms of the stages {sorted(stages)}. Give a function the stage of the others, "
                "as in sb.Transform(function, stage='waveform')."
            )
        ready.stage = stages.pop()
        return ready

    def growth(self, axes: Sequence[Axis]) -> dict[int, Growth]:
        declared = [own.growth(axes) for own in self.transforms]
        grown = sorted({at for own in declared for at in own})
        return {at: _Most(tuple(own[at] for own in declared if at in own)) for at in grown}

    def _chosen(self, ids: Ints) -> Ints:
        """The number of each row's transform. One that is past the last means none."""
        if self._salt is None:
            raise OptionError("OneOf chooses in the plan, so it must be an item of `transforms`, or of another OneOf.")
        if not self.p:
            return np.full(len(ids), len(self.transforms))
        return (chances(self._salt, ids) / self.p * len(self.transforms)).astype(np.int64)

    def wishes(self, lot: Lot) -> Iterator[Wish]:
        chosen = self._chosen(lot.ids)
        for at, transform in enumerate(self.transforms):
            yield from transform.wishes(lot[chosen == at])

    def __call__(self, example: Example, rng: np.random.Generator) -> None:
        (at,) = self._chosen(np.array([example.id])).tolist()
        if at < len(self.transforms):
            run_transform(self.transforms[at], example, rng)
