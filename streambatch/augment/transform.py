"""What a transform is, and what it is given."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from streambatch.errors import OptionError, one_of
from streambatch.plan.rows import NORMAL_SPEED, Axis, by_axis
from streambatch.storage.settings import Storage

STAGES = ("waveform", "features", "batch")


def uniform_below(rng: np.random.Generator, bound: int) -> int:
    """Only `random` is used, because NumPy may change what its other methods draw."""
    return int(rng.random() * bound)


class Range:
    """An option that is one number, or a (low, high) pair to draw from."""

    def __init__(self, option: str, value: Any) -> None:
        ends = np.ravel(value)
        if ends.dtype.kind not in "iuf" or len(ends) not in (1, 2) or not ends[0] <= ends[-1]:
            raise OptionError(f"{option} must be a number or a (low, high) pair, not {value!r}.")
        self.low, self.high = float(ends[0]), float(ends[-1])

    def draw(self, rng: np.random.Generator) -> float:
        return self.low + (self.high - self.low) * rng.random()


def chosen_axis(name: str | None, axes: Sequence[Axis], transform: object) -> Axis:
    """The field that a transform names, or the lead."""
    at: int = next(iter(by_axis(f"{transform}", {name: 0} if name else 0, axes)))
    return axes[at]


class Example(dict[str, Any]):
    """One row on its way into a batch: its `key`, and its fields as NumPy arrays and plain values.

    Sequences are laid out as in the batch: audio is (T,) or (C, T), and features are (T, F).
    """

    def __init__(self, *fields: Any) -> None:
        super().__init__(*fields)
        self.rates: dict[str, float] = {}  # Frames a second of each sequence, at the present stage.
        self.room: dict[str, int] = {}  # The frames of the longest row in the batch.
        self.lens: dict[str, int] = {}  # True lengths, where a transform has filled the padding too.
        self.speed = NORMAL_SPEED
        self.timed: list[str] = []  # The fields that hold supervisions.
        self.time_last: list[str] = []

    def frames(self, name: str) -> Any:
        """A view of a sequence with time first."""
        return self[name].T if name in self.time_last else self[name]


class Transform:
    """Runs `function(example, rng)`, which changes the example or returns a new one. A plain function is one too.

    Transforms run stage by stage, and within a stage in the order given: "waveform" (feature fields still hold their
    audio), "features" (the example as it will be batched), then "batch" (the function gets the whole batch).
    `lengths` declares growth: a function from a field's lengths, as an array, to the most they can become, or a dict
    of those by field. A plain function is for the lead. Sequences may always shrink.
    """

    thread_safe = False
    speeds: tuple[int, ...] | None = None

    def __init__(
        self,
        function: Callable[[Any, np.random.Generator], Any] | None = None,
        *,
        stage: str = "features",
        lengths: Callable[[Any], Any] | Mapping[str, Callable[[Any], Any]] | None = None,
    ) -> None:
        one_of("stage", stage, STAGES)
        if stage == "batch" and lengths:
            raise OptionError("A batch transform cannot change lengths. Do that at stage='features'.")
        self.function, self.stage, self.lengths = function, stage, lengths

    def __call__(self, example: Any, rng: np.random.Generator) -> Any:
        if self.function is None:
            raise OptionError(f"{type(self).__name__} needs a function, or its own __call__(example, rng).")
        return self.function(example, rng)

    def __repr__(self) -> str:
        return getattr(self.function, "__qualname__", None) or type(self.function or self).__name__

    def prepared(self, axes: Sequence[Axis], forms: Mapping[str, Any], storage: Storage) -> "Transform":
        """The transform made ready for these fields. Mistakes show here, before the first batch."""
        return self

    def growth(self, axes: Sequence[Axis]) -> dict[int, Callable[[Any], Any]]:
        if self.lengths is None:
            return {}
        return by_axis(
            "lengths",
            self.lengths if isinstance(self.lengths, Mapping) else {a.name: self.lengths for a in axes[:1]},
            axes,
        )


def as_transforms(transforms: Any) -> list[Transform]:
    listed = [transforms] if callable(transforms) else list(transforms or ())
    for transform in listed:
        if not callable(transform) or isinstance(transform, type):
            raise OptionError(
                f"transforms holds {transform!r}. Give functions fn(example, rng), or objects such as sb.Volume()."
            )
    return [transform if isinstance(transform, Transform) else Transform(transform) for transform in listed]
