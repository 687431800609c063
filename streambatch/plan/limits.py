"""Hard limits on a batch. Each says how many rows a length allows, or whether a whole batch fits."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from streambatch.arrays import Floats, Ints, Mask
from streambatch.errors import OptionError, positive, whole
from streambatch.plan.asking import column_from
from streambatch.plan.rows import Axis, by_axis

UNLIMITED = 2**31 - 1
_MOST_SAVED_CHARACTERS = 400

PerField = int | Mapping[str, int]
LimitFunction = Callable[[dict[str, Ints]], Ints | Floats | int]


class Limit:
    """Base of all limits. Lengths come as one array per axis, already rounded up by the padding options."""

    joint: ClassVar[bool] = False  # Whether it needs `fits`, as it looks at more than one longest length.

    def rows(self, axes: Sequence[Axis], length: Sequence[Ints], rate: Floats) -> Ints | int:
        """The most rows of any batch that holds a row of this length."""
        return UNLIMITED

    def fits(self, axes: Sequence[Axis], count: Ints, longest: Sequence[Ints], total: Sequence[Ints]) -> Mask:
        """Whether batches of `count` rows with these longest and summed lengths are allowed."""
        raise NotImplementedError

    def bucket(self, axes: Sequence[Axis], length: Sequence[Ints]) -> Ints | None:
        """A number for each row, if rows with different numbers must not share a batch."""
        return None

    def _set(self, **values: object) -> None:
        vars(self).update(values)


def _per_field(option: str, value: PerField, least: int = 1) -> PerField:
    if not isinstance(value, Mapping):
        return whole(option, value, least)
    if not value:
        raise OptionError(f"{option} is empty. Name a field, or give one number for all.")
    return {name: whole(f"{option}[{name!r}]", number, least) for name, number in value.items()}


@dataclass(frozen=True)
class Cuts(Limit):
    """At most `max_cuts` rows."""

    max_cuts: int

    def __post_init__(self) -> None:
        self._set(max_cuts=whole("max_cuts", self.max_cuts))

    def rows(self, axes: Sequence[Axis], length: Sequence[Ints], rate: Floats) -> int:
        return self.max_cuts


@dataclass(frozen=True)
class Frames(Limit):
    """Rows x longest row is at most `max_frames`, in each field."""

    max_frames: PerField

    def __post_init__(self) -> None:
        self._set(max_frames=_per_field("max_frames", self.max_frames))

    def rows(self, axes: Sequence[Axis], length: Sequence[Ints], rate: Floats) -> Ints:
        caps = [cap // np.maximum(length[at], 1) for at, cap in by_axis("max_frames", self.max_frames, axes).items()]
        return np.asarray(caps[0] if len(caps) == 1 else np.minimum.reduce(caps))


@dataclass(frozen=True)
class Duration(Limit):
    """Rows x longest lead is at most `max_duration` seconds. With `quadratic`, d seconds cost d + d * d / quadratic."""

    max_duration: float
    quadratic: float | None = None

    def __post_init__(self) -> None:
        self._set(max_duration=positive("max_duration", self.max_duration))
        if self.quadratic is not None:
            self._set(quadratic=positive("quadratic", self.quadratic))

    def frames(self, axes: Sequence[Axis], rate: Floats) -> Floats:
        if not axes or not rate.all():
            lead = f"the lead field {axes[0].name!r} has none" if axes else "there is no sequence field"
            raise OptionError(
                f"max_duration needs a frame rate, but {lead}. Give one, as in sb.Array(..., rate=100), "
                "or use max_frames."
            )
        return self.max_duration * rate + 1e-6  # So that 0.29 s at 100 frames a second is 29 frames, not 28.99.

    def rows(self, axes: Sequence[Axis], length: Sequence[Ints], rate: Floats) -> Ints:
        budget = self.frames(axes, rate)
        cost = np.maximum(length[0], 1).astype(np.float64)
        if self.quadratic:
            cost += cost * cost / (self.quadratic * rate)
        return np.asarray(budget / cost).astype(np.int64)


@dataclass(frozen=True)
class Folded(Limit):
    """ESPnet's folded rule: `batch_size` // (1 + longest // fold length) rows, and at least one.

    `fold_lengths` is one number for all fields, or a dict by field. The field that folds most often decides.
    """

    batch_size: int
    fold_lengths: PerField

    def __post_init__(self) -> None:
        self._set(batch_size=whole("batch_size", self.batch_size))
        self._set(fold_lengths=_per_field("fold_lengths", self.fold_lengths))

    def rows(self, axes: Sequence[Axis], length: Sequence[Ints], rate: Floats) -> Ints:
        folds = [length[at] // fold for at, fold in by_axis("fold_lengths", self.fold_lengths, axes).items()]
        return np.asarray(np.maximum(self.batch_size // (1 + np.maximum.reduce(folds)), 1))


@dataclass(frozen=True)
class Buckets(Limit):
    """A `table` of `(longest, rows)`. A row joins the smallest bucket that holds it, and buckets never mix.

    `longest` is in frames of the lead, or of `fields`. With several fields it is a tuple, one length for each.
    """

    table: Sequence[tuple[int | Sequence[int], int]]
    fields: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        names = [self.fields] if isinstance(self.fields, str) else self.fields
        if names:
            names = list(names)
            if not all(isinstance(name, str) for name in names):
                raise OptionError(f"The fields of Buckets must be names, not {self.fields!r}.")
        table = []
        for bound, rows in self.table:
            lengths = [whole("A bucket's length", length) for length in np.ravel(bound).tolist()]
            table.append((lengths, whole("A bucket's rows", rows)))
        field_count = len(names) if names else 1
        if {len(lengths) for lengths, _ in table} != {field_count}:
            raise OptionError(f"Every bucket needs one length for each of fields={names or 'the lead'}: {self.table}.")
        self._set(table=sorted(table), fields=names)

    def bucket(self, axes: Sequence[Axis], length: Sequence[Ints]) -> Ints:
        names = self.fields or [axis.name for axis in axes[:1]]
        places = {name: at for at, name in by_axis("Buckets", {name: name for name in names}, axes).items()}
        found = np.full(len(length[0]), len(self.table))
        for number in reversed(range(len(self.table))):
            bounds = zip(names, np.ravel(self.table[number][0]), strict=True)
            found[np.logical_and.reduce([length[places[name]] <= bound for name, bound in bounds])] = number
        return found

    def rows(self, axes: Sequence[Axis], length: Sequence[Ints], rate: Floats) -> Ints:
        return np.array([*(rows for _, rows in self.table), 0])[self.bucket(axes, length)]


@dataclass(frozen=True)
class TotalFrames(Limit):
    """The lengths of the rows add up to at most `frames`, in each field. Padding is free."""

    frames: PerField
    joint = True

    def __post_init__(self) -> None:
        self._set(frames=_per_field("TotalFrames", self.frames))

    def fits(self, axes: Sequence[Axis], count: Ints, longest: Sequence[Ints], total: Sequence[Ints]) -> Mask:
        caps = by_axis("TotalFrames", self.frames, axes)
        return np.asarray(np.logical_and.reduce([total[at] <= cap for at, cap in caps.items()]))


@dataclass(frozen=True)
class Padding(Limit):
    """At most `frames` frames of a batch are padding, in each field."""

    frames: PerField
    joint = True

    def __post_init__(self) -> None:
        self._set(frames=_per_field("Padding", self.frames, 0))

    def fits(self, axes: Sequence[Axis], count: Ints, longest: Sequence[Ints], total: Sequence[Ints]) -> Mask:
        caps = by_axis("Padding", self.frames, axes)
        return np.asarray(np.logical_and.reduce([count * longest[at] - total[at] <= cap for at, cap in caps.items()]))


@dataclass(frozen=True)
class Bins(Limit):
    """ESPnet's length rule as a cap: at most `batch_bins` frames, summed over all sequence fields.

    With `numel`, the numbers in the frames count. With `padding` off, only real frames do.
    """

    batch_bins: int
    numel: bool = False
    padding: bool = True
    joint = True

    def __post_init__(self) -> None:
        self._set(batch_bins=whole("batch_bins", self.batch_bins))

    def fits(self, axes: Sequence[Axis], count: Ints, longest: Sequence[Ints], total: Sequence[Ints]) -> Mask:
        costs = []
        for at in by_axis("Bins", self.batch_bins, axes):
            frames = count * longest[at] if self.padding else total[at]
            costs.append(frames * axes[at].elements if self.numel else frames)
        return np.asarray(sum(costs) <= self.batch_bins)


@dataclass(frozen=True)
class Function(Limit):
    """The user's `function(longest)`: from each field's longest length, as NumPy arrays, to the most rows."""

    function: LimitFunction
    joint = True

    @cached_property
    def _subject(self) -> str:
        """Made once, since `fits` is asked often and a callable object's repr may be slow."""
        return f"The limit {self.function!r}"

    def fits(self, axes: Sequence[Axis], count: Ints, longest: Sequence[Ints], total: Sequence[Ints]) -> Mask:
        table = {axis.name: np.maximum(n, 1) for axis, n in zip(axes, longest, strict=True)}
        advice = f"in a dict keyed by {list(table)}, so use np.where and np.minimum in place of if and min"
        rows = column_from(self._subject, self.function, table, advice)
        if rows.dtype.kind not in "iuf":
            raise OptionError(f"{self._subject} must return the most rows that a batch may have.")
        return np.asarray(count <= rows)


def most_cuts(limits: Sequence[Limit]) -> int:
    return min((limit.max_cuts for limit in limits if isinstance(limit, Cuts)), default=UNLIMITED)


def gather_limits(
    max_frames: PerField | None, max_duration: float | None, max_cuts: int | None, others: object
) -> tuple[Limit, ...]:
    """The limits of a dataset's options. `others` are rules and functions, in a list or alone."""
    limits: list[Limit] = []
    if max_frames is not None:
        limits.append(Frames(max_frames))
    if max_duration is not None:
        limits.append(Duration(max_duration))
    if max_cuts is not None:
        limits.append(Cuts(max_cuts))
    if isinstance(others, list | tuple):
        limits += map(_as_limit, others)
    elif others is not None:
        limits.append(_as_limit(others))
    if not limits:
        raise OptionError("A batch needs a limit. Give max_duration (seconds), max_frames, max_cuts (rows) or limits.")
    return tuple(limits)


def _as_limit(limit: object) -> Limit:
    if isinstance(limit, Limit):
        return limit
    if isinstance(limit, type) or not callable(limit):
        raise OptionError(f"limits holds {limit!r}. Give rules such as sb.limits.TotalFrames(20_000), or functions.")
    return Function(limit)


_SAVED: dict[str, Any] = {
    kind.__name__: kind for kind in (Cuts, Frames, Duration, Folded, Buckets, TotalFrames, Padding, Bins)
}


def save_limit(limit: Any) -> list[Any] | None:
    """The limit as JSON data, unless it is code or too large for a loader state."""
    if type(limit) not in _SAVED.values():
        return None
    text = json.dumps([type(limit).__name__, *asdict(limit).values()])
    return list(json.loads(text)) if len(text) <= _MOST_SAVED_CHARACTERS else None


def load_limit(saved: Sequence[Any]) -> Limit:
    limit: Limit = _SAVED[saved[0]](*saved[1:])
    return limit
