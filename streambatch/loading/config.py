"""The options of a dataset, checked and frozen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from streambatch.augment.transform import STAGES, Setting, Transform
from streambatch.corpus.corpus import Corpus, open_sources
from streambatch.corpus.foreign import open_foreign
from streambatch.corpus.selection import Selection
from streambatch.corpus.source import Source
from streambatch.corpus.summary import BlockSize
from streambatch.errors import OptionError, whole
from streambatch.fields.base import Field
from streambatch.fields.binding import PROVENANCE, check_fields
from streambatch.formats.refs import Form
from streambatch.loading.timing import check_derived, clocks_of
from streambatch.plan.integers import seed_of
from streambatch.plan.limits import Cuts
from streambatch.plan.recipe import Budget, Recipe, Sampling
from streambatch.plan.rows import NORMAL_SPEED, Axis, block_target
from streambatch.plan.table import Effects
from streambatch.read.forms import Forms
from streambatch.read.packed import check_packed
from streambatch.read.pad import check_pad_value
from streambatch.read.setup import Reading, Setup
from streambatch.storage.settings import Storage


class Applied(NamedTuple):
    """The options, applied to the fields of a corpus."""

    recipe: Recipe
    transforms: list[Transform]
    outputs: Mapping[str, Form]  # Of each sequence field. With no type if no example tells.
    own_transforms: list[list[Transform]]  # Of each source.
    forms: Forms
    clocks: Mapping[str, int]
    effects: list[Effects | None]  # Of each source, if its own transforms change lengths.


@dataclass(frozen=True, kw_only=True)
class Config:
    """The options of a dataset, in sections by whether a resumed run may change them."""

    # A resumed run must keep these, as far as they decide which rows there are and in what order.
    fields: Mapping[str, Field] | None
    selection: Selection
    sampling: Sampling
    transforms: tuple[Transform, ...]
    own_transforms: tuple[tuple[Transform, ...], ...]  # Of each source.

    # It may change these, and then gets the rest of the epoch in other batches.
    budget: Budget
    epoch_steps: int | None
    rank: int

    # No plan depends on these.
    reading: Reading
    threads: int | None  # None leaves the choice to each reader.
    storage: Storage

    def __post_init__(self) -> None:
        if self.fields is not None:
            check_fields(self.fields)
        if self.reading.provenance and PROVENANCE in (self.fields or {}):
            raise OptionError(f"With provenance=True, a field cannot be called {PROVENANCE!r}. Rename it.")
        if self.threads is not None:
            vars(self).update(threads=whole("threads", self.threads))
        if self.epoch_steps is not None:
            vars(self).update(epoch_steps=whole("epoch_steps", self.epoch_steps))
        if self.sampling.group_size and self.selection.group_by is None:
            raise OptionError("group_size needs group_by, to say what a group is.")
        if any(transform.stage == "batch" for own in self.own_transforms for transform in own):
            raise OptionError("A batch holds rows of all sources, so give a batch transform to the dataset.")
        speeds = [_speeds([*own, *self.transforms]) for own in self.own_transforms]
        vars(self).update(selection=replace(self.selection, speeds=speeds))

    @property
    def all_transforms(self) -> list[Transform]:
        return [*self.transforms, *(transform for own in self.own_transforms for transform in own)]

    @property
    def epochs_differ(self) -> bool:
        return bool(self.sampling.shuffle) or self.epoch_steps is not None

    def open(self, sources: Sequence[Source]) -> Corpus:
        blocks = BlockSize(block_target(self.budget.buffer_bytes), decoded=self.sampling.chunking is not None)
        foreign = open_foreign(self.fields or {}, self.storage, self.selection)
        return Corpus(open_sources(sources, self.fields, self.storage, blocks), self.selection, foreign=foreign)

    @property
    def keeps_forms_apart(self) -> bool:
        """Whether examples may differ in type, frame shape or rate."""
        is_grouped = self.selection.group_by is not None and not self.sampling.group_size
        return is_grouped or Cuts(1) in self.budget.limits

    def applied_to(self, corpus: Corpus) -> Applied:
        axes = corpus.axes(apart=self.keeps_forms_apart)
        forms = {name: next(iter(corpus.outputs(name)), Form()) for name in corpus.sequences}
        self._check_padding(corpus, forms)
        clocks = clocks_of(corpus, axes, forms, is_packed=self.sampling.packing is not None)
        prepare = _Preparer(Setting(axes, forms, corpus, salt=0))
        transforms = prepare("shared", self.transforms)
        own_transforms = [prepare("own", own) for own in self.own_transforms]
        recipe = self._recipe(axes, transforms)
        check_packed(recipe, corpus.fields)
        effects = [self._effects(axes, own, transforms) for own in own_transforms]
        for own in own_transforms if corpus.derives else ():
            check_derived(self._recipe(axes, [*own, *transforms]), corpus)
        return Applied(recipe, transforms, forms, own_transforms, Forms(), clocks, effects)

    def _recipe(self, axes: Sequence[Axis], transforms: Sequence[Transform]) -> Recipe:
        recipe = self.sampling.applied_to(_grown(axes, transforms), _speeds(transforms))
        if any(transform.speeds for transform in transforms):
            _check_speed(axes, [at for grid in recipe.grids.values() for at in grid.chunked])
        return recipe

    def _effects(self, axes: Sequence[Axis], own: Sequence[Transform], shared: Sequence[Transform]) -> Effects | None:
        if not any(transform.speeds or transform.growth(axes) for transform in own):
            return None
        recipe = self._recipe(axes, [*own, *shared])
        return Effects(recipe.axes, recipe.speeds)

    def setup(self, corpus: Corpus, applied: Applied, seed: int) -> Setup:
        return Setup(
            corpus=corpus,
            recipe=applied.recipe,
            transforms=applied.transforms,
            own_transforms=applied.own_transforms,
            outputs=applied.outputs,
            forms=applied.forms,
            clocks=applied.clocks,
            seed=seed,
            provenance=self.reading.provenance,
        )

    def _check_padding(self, corpus: Corpus, forms: Mapping[str, Form]) -> None:
        for name, field in corpus.sequences.items():
            if forms[name].dtype:
                check_pad_value(field.pad_value, np.dtype(forms[name].dtype), repr(name))


class _Preparer:
    """Prepares each transform once, since the members of a group share theirs."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._ready: dict[tuple[str, int, int], Transform] = {}

    def __call__(self, kind: str, transforms: Sequence[Transform]) -> list[Transform]:
        """A transform that a row meets twice is prepared twice, so that it draws anew."""
        keys = [(kind, place, id(transform)) for place, transform in enumerate(transforms)]
        for key, transform in zip(keys, transforms, strict=True):
            if key not in self._ready:
                self._ready[key] = transform.prepared(self._setting._replace(salt=seed_of(*key[:2])))
        return [self._ready[key] for key in keys]


def _speeds(transforms: Sequence[Transform]) -> tuple[int, ...]:
    speeds = [transform.speeds for transform in transforms if transform.speeds]
    if len(speeds) > 1:
        raise OptionError("There are two Speed transforms. Give one all the factors.")
    return speeds[0] if speeds else (NORMAL_SPEED,)


def _grown(axes: Sequence[Axis], transforms: Sequence[Transform]) -> tuple[Axis, ...]:
    """The axes, with the changes of length that the transforms declare, in the order in which they run."""
    grown = list(axes)
    for transform in sorted(transforms, key=lambda transform: STAGES.index(transform.stage)):
        for at, grow in transform.growth(grown).items():
            grown[at] = replace(grown[at], growth=(*grown[at].growth, grow))
    return tuple(grown)


def _check_speed(axes: Sequence[Axis], chunked: Sequence[int]) -> None:
    for at, axis in enumerate(axes):
        keeps_time = axis.rate or at in chunked
        if keeps_time and not axis.audio and not axis.follows:
            raise OptionError(
                f"Speed would leave {axis.name!r} out of step with the audio. Leave out one of the two, "
                "or make it from supervisions, which move along."
            )
