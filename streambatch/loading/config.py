"""Turns the options of a dataset into the planner's recipe and budget, once its fields are known."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streambatch.augment.transform import STAGES, Transform
from streambatch.corpus.corpus import Corpus
from streambatch.errors import OptionError
from streambatch.fields.base import Form
from streambatch.plan.chunking import Chunking, Grid, RandomCrop
from streambatch.plan.limits import Cuts, Duration, Frames, Function, Limit
from streambatch.plan.recipe import Budget, Recipe
from streambatch.read.pad import check_pad_value


def gather_limits(max_frames: Any, max_duration: float | None, max_cuts: int | None, limits: Any) -> tuple[Limit, ...]:
    plain: list[tuple[Callable[[Any], Limit], Any]] = [(Frames, max_frames), (Duration, max_duration), (Cuts, max_cuts)]
    found = [make(value) for make, value in plain if value is not None]
    for limit in limits if isinstance(limits, list | tuple) else [limits][: limits is not None]:
        if not isinstance(limit, Limit) and (isinstance(limit, type) or not callable(limit)):
            raise OptionError(
                f"limits holds {limit!r}. Give rules such as sb.limits.TotalFrames(20_000), or functions."
            )
        found.append(limit if isinstance(limit, Limit) else Function(limit))
    if not found:
        raise OptionError("A batch needs a limit. Give max_duration (seconds), max_frames, max_cuts (rows) or limits.")
    return tuple(found)


@dataclass(frozen=True)
class Options:
    """Everything that decides batches, apart from the data."""

    budget: Budget
    recipe: Recipe  # Without its axes and what depends on them.
    chunking: Chunking | RandomCrop | None
    packing: Any
    transforms: Sequence[Transform]
    where: Any
    group_by: str | Sequence[str] | None
    skip: bool
    max_error_rate: float
    fields: Any = field(default=None)

    def settle(self, corpus: Corpus) -> tuple[Recipe, list[Transform]]:
        """The whole recipe, and the transforms made ready, for the fields of these corpora."""
        apart = self.group_by is not None or Cuts(1) in self.budget.limits
        axes = corpus.axes(apart=apart)
        forms = {name: next(iter(corpus.outputs(name)), Form()) for name in corpus.sequences}
        for name, sequence in corpus.sequences.items():
            if forms[name].dtype:
                check_pad_value(sequence.pad_value, np.dtype(forms[name].dtype), repr(name))
            if self.packing and sequence.pad_side != "right":
                raise OptionError(
                    f"Packed rows are padded on the right, but {name!r} has pad_side={sequence.pad_side!r}."
                )
        if any(found.timed for found in corpus.fields.values()) and axes and not forms[axes[0].name].rate:
            raise OptionError(
                f"Supervisions are in seconds, so the lead {axes[0].name!r} needs a frame rate. Give it rate=."
            )
        transforms = [transform.prepared(axes, forms, corpus.storage) for transform in self.transforms]
        for transform in sorted(transforms, key=lambda transform: STAGES.index(transform.stage)):
            for at, grow in transform.growth(axes).items():
                axes[at] = replace(axes[at], growth=(*axes[at].growth, grow))
        speeds = [transform.speeds for transform in transforms if transform.speeds]
        if len(speeds) > 1:
            raise OptionError("There are two Speed transforms. Give one all the factors.")
        grid = None if self.chunking is None else Grid(self.chunking, axes)
        if speeds and (
            stuck := [a.name for at, a in enumerate(axes) if not a.audio and (a.rate or (grid and at in grid.chunked))]
        ):
            raise OptionError(f"Speed would leave {stuck[0]!r} out of step with the audio. Leave out one of the two.")
        recipe = replace(
            self.recipe,
            axes=tuple(axes),
            grid=grid,
            packing=self.packing,
            speeds=speeds[0] if speeds else self.recipe.speeds,
        )
        return recipe, transforms
