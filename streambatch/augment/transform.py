"""What a transform is."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import numpy as np

from streambatch.arrays import Ints
from streambatch.augment.clips import Lot, Wish
from streambatch.augment.example import Example
from streambatch.corpus.corpus import Corpus
from streambatch.errors import OptionError, one_of
from streambatch.formats.refs import Form
from streambatch.plan.rows import Axis, by_axis

Stage = Literal["waveform", "features", "batch"]
Growth = Callable[[Ints], Ints]  # From a field's lengths to the most that they can become.
Given = TypeVar("Given", bound=Mapping[str, object])  # An Example, or at the last stage a Batch.

STAGES = get_args(Stage)


def uniform_below(rng: np.random.Generator, bound: int) -> int:
    """Only `random` is used, because NumPy may change what its other methods draw."""
    return int(rng.random() * bound)


class Range:
    """An option that is one number, or a (low, high) pair to draw from."""

    def __init__(self, option: str, value: float | Sequence[float]) -> None:
        ends = np.ravel(value)
        if ends.dtype.kind not in "iuf" or len(ends) not in (1, 2) or not ends[0] <= ends[-1]:
            raise OptionError(f"{option} must be a number or a (low, high) pair, not {value!r}.")
        self.low = float(ends[0])
        self.high = float(ends[-1])

    def draw(self, rng: np.random.Generator) -> float:
        return self.low + (self.high - self.low) * rng.random()


class Setting(NamedTuple):
    """What a transform is made ready for."""

    axes: Sequence[Axis]
    forms: Mapping[str, Form]
    corpus: Corpus
    salt: int  # Sets its planned draws apart from those of the other transforms.

    def axis(self, name: str | None, transform: object) -> Axis:
        """The field that a transform names, or the lead."""
        named = {name: None} if name else None  # No name stands for all fields, of which the lead is the first.
        return self.axes[min(by_axis(repr(transform), named, self.axes))]


class Transform:
    """A change to each example, or to each batch. A plain function in `transforms` is one too.

    Transforms run stage by stage, and within a stage in the order given.

    Args:
        function: `function(example, rng)` changes the example or returns a new one. `rng` depends on seed, epoch and
            row alone. A subclass may write `__call__` instead.
        stage: At "waveform", feature fields still hold their audio. At "features", the example is as it will be
            batched. At "batch", the function gets the whole batch.
        lengths: Declares growth: a function from the lead's lengths, as an array, to the most they can become, or a
            dict of such functions by field. Sequences may always shrink.
    """

    thread_safe = False
    knows_padding = False  # Whether it may be shown the padding that a transform has filled.
    fills_padding = False
    speeds: tuple[int, ...] | None = None  # For the planner to draw from, in parts of NORMAL_SPEED.

    def __init__(
        self,
        function: Callable[[Given, np.random.Generator], object] | None = None,
        *,
        stage: Stage = "features",
        lengths: Growth | Mapping[str, Growth] | None = None,
    ) -> None:
        one_of("stage", stage, STAGES)
        if stage == "batch" and lengths:
            raise OptionError("A batch transform cannot change lengths. Do that at stage='features'.")
        self.function: Callable[..., object] | None = function
        self.stage = stage
        self.lengths = lengths

    def __call__(self, example: Any, rng: np.random.Generator) -> Any:
        if self.function is None:
            raise OptionError(f"{type(self).__name__} needs a function, or its own __call__(example, rng).")
        return self.function(example, rng)

    def __repr__(self) -> str:
        return getattr(self.function, "__qualname__", None) or type(self.function or self).__name__

    def prepared(self, setting: Setting) -> "Transform":
        """The transform made ready for these fields. Mistakes show here, before the first batch."""
        return self

    def wishes(self, lot: Lot) -> Iterable[Wish]:
        """The clips that it will need for these rows."""
        return ()

    def growth(self, axes: Sequence[Axis]) -> dict[int, Growth]:
        """The declared growth, by the number of each axis."""
        if self.lengths is None:
            return {}
        if isinstance(self.lengths, Mapping):
            return by_axis("lengths", self.lengths, axes)
        return by_axis("lengths", self.lengths, axes[:1])


TransformLike = Transform | Callable[[Example, np.random.Generator], object]


def _as_transform(given: TransformLike) -> Transform:
    if isinstance(given, Transform):
        return given
    if not callable(given) or isinstance(given, type):
        raise OptionError(
            f"transforms holds {given!r}. Give functions fn(example, rng), or objects such as sb.Volume()."
        )
    return Transform(given)


def as_transforms(transforms: TransformLike | Iterable[TransformLike] | None) -> list[Transform]:
    if callable(transforms):
        return [_as_transform(transforms)]
    return [_as_transform(given) for given in transforms or ()]
