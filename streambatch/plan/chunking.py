"""Cuts examples into chunks or crops, keeping fields of different frame rates aligned."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

import numpy as np

from streambatch.arrays import Floats, Ints, Mask
from streambatch.errors import OptionError, fraction, one_of, positive, whole
from streambatch.plan.integers import ceil_div
from streambatch.plan.limits import PerField
from streambatch.plan.rows import ROUNDING, Axis, by_axis

SLACK = 3  # Frames of the slower field by which front ends disagree about the same audio.

ChunkTail = Literal["keep", "trim", "shift", "drop"]
Short = Literal["keep", "pad", "wrap", "drop"]


@dataclass(frozen=True)
class Chunking:
    """RETURNN's chunking: chunk i is the `size` frames from i times `step` on, cut off at the end.

    A plain `size` is in lead frames and covers every field but tokens with no rate, scaled by the fields' rates where
    both are known. A dict covers the fields it names, and a size in it may have a front end's overhang. Other fields
    are copied whole into each chunk. A chunk that is empty in a chunked field is left out.

    `tail` is "keep" (every chunk that starts inside the example), "trim" (stop at the first that reaches the end),
    "shift" (move that one back to full size) or "drop" (full chunks only). Chunks under `min_size` are dropped.
    `variance` v scales size and step by a random factor in (1 - v, 1] per example and epoch. `context` widens each
    chunk, with zeros outside the example: a window of the lead, a dict of windows, or a (left, right) pair of those.
    """

    size: PerField
    step: PerField | None = None
    _: KW_ONLY
    min_size: PerField = 0
    tail: ChunkTail = "keep"
    variance: float = 0.0
    context: PerField | tuple[PerField, PerField] | None = None

    def __post_init__(self) -> None:
        one_of("tail", self.tail, get_args(ChunkTail))
        fraction("variance", self.variance)

    def spans(self, lengths: Mapping[str, int], draw: float = 0.0) -> list[dict[str, tuple[int, int]]]:
        """The chunks of one example with these lengths. `draw`, in [0, 1), is its random number for `variance`."""
        grid = Grid(self, [Axis(name) for name in lengths])
        frames = np.array([[length] for length in lengths.values()])
        if problem := grid.misaligned(frames):
            raise OptionError(f"The example {problem[1]}")
        draws = np.array([draw])
        (count,) = grid.without_empty(frames, grid.counts(frames, draws), draws)
        start, size = grid.spans(np.repeat(frames, count, axis=1), np.arange(count), np.full(count, draw))
        stop = start + size
        return [
            {name: (int(start[at, nth]), int(stop[at, nth])) for at, name in enumerate(lengths)} for nth in range(count)
        ]


@dataclass(frozen=True)
class RandomCrop:
    """Takes spans from each example, at new places in every epoch. They have the size asked for, also after `Speed`.

    Args:
        size: In lead frames, and rounded to whole frames of each other field, or a dict of sizes by field. It covers
            the fields that a chunk size does.
        count: The crops of each example. One with no more than `size` frames gives only one.
        seconds: The size as a time, in place of `size`.
        short: What becomes of an example or region that is too short. "keep" leaves it short, "pad" fills it up with
            each field's pad value, "wrap" repeats it, and "drop" leaves it out.
        within: A field or column of regions, with `start` and `duration` or `end` in seconds. Each crop lies inside
            one of them, drawn in proportion to their lengths.
    """

    size: PerField | None = None
    count: int = 1
    _: KW_ONLY
    seconds: float | None = None
    short: Short = "keep"
    within: str | None = None

    def __post_init__(self) -> None:
        if (self.size is None) == (self.seconds is None):
            raise OptionError("RandomCrop needs a size in frames or seconds=, and only one of the two.")
        if self.seconds is not None:
            positive("seconds", self.seconds)
        whole("count", self.count)
        one_of("short", self.short, get_args(Short))
        if not isinstance(self.within, str | None):
            raise OptionError(f"within= takes the name of a field or column of regions, not {self.within!r:.60}.")


def parse_chunking(value: Any) -> Chunking | RandomCrop | None:
    """Accepts RETURNN's spellings: 100, "100", "100:50", (size, step), a dict of sizes, or a pair of dicts."""
    if value is None or isinstance(value, Chunking | RandomCrop):
        return value
    parts = value
    if isinstance(value, str):
        parts = [int(part) if part.strip().isdecimal() else part for part in value.split(":")]
    if not isinstance(parts, list | tuple):
        return Chunking(value)
    if len(parts) not in (1, 2):
        raise OptionError(f"chunking={value!r} is not understood. Give a size, 'size:step' or (size, step).")
    return Chunking(*parts)


def covered_axes(spec: Chunking | RandomCrop, axes: Sequence[Axis]) -> list[int]:
    """Those that are cut. A plain size covers the fields of the lead's kind, and seconds all that keep time."""
    covered = list(by_axis("chunking", spec.size, axes))
    if not isinstance(spec.size, Mapping):
        timed = axes[0].timed or spec.size is None
        covered = [at for at, axis in enumerate(axes) if axis.timed == timed and not axis.follows]
        if not timed and (rated := [axis.name for axis in axes if axis.rate and not axis.follows]):
            raise OptionError(
                f"A plain size is in frames of the lead {axes[0].name!r}, and would leave {rated[0]!r} whole. "
                "Give a dict of sizes by field, or RandomCrop(seconds=)."
            )
    if not covered:
        raise OptionError("chunking names no field. Give a size, or a dict of sizes by field.")
    for at in covered:
        if axes[at].follows:
            raise OptionError(f"{axes[at].name!r} is derived from the row once that is cut. Give its inputs a size.")
    return covered


class Grid:
    """A chunking resolved against the fields. Its arrays have one row per chunked axis; the first is the reference."""

    crops = 0  # Of each example, if it is cropped at random.

    def __init__(self, spec: Chunking, axes: Sequence[Axis], partner: int | None = None) -> None:
        """It cuts the fields of the row's own example, or those of a `partner`."""
        self.spec = spec
        self._axes = axes
        self.chunked = [at for at in covered_axes(spec, axes) if axes[at].partner == partner]
        is_plain = not isinstance(spec.size, Mapping)
        self._by_rate = np.array([[bool(is_plain and axes[at].rate and axes[0].rate)] for at in self.chunked])
        self.size = self._scaled("size", spec.size)
        self.step = self._scaled("step", spec.step) if spec.step else self.size
        self._unit = self.step // math.gcd(*self.step[:, 0])  # The smallest move that is whole on every axis.
        self._pace: Ints | Floats = self._unit  # Frames that take the same time.
        coarsest = self.step.argmin()
        self._overhang = self.size - self.size[coarsest] * self.step / self.step[coarsest]
        self.min_size = self._column("min_size", spec.min_size)
        if isinstance(spec.context, tuple | list):
            self.left, self.right = (self._column("context", side) for side in spec.context)
        else:
            extra = np.maximum(self._column("context", spec.context or 0) - 1, 0)
            self.left = extra // 2
            self.right = extra - self.left

    def _column(self, option: str, value: PerField) -> Ints:
        """A number for the reference axis, or a dict by field; 0 for the others."""
        given = by_axis(option, value, self._axes) if isinstance(value, Mapping) else {self.chunked[0]: value}
        if stray := set(given) - set(self.chunked):
            raise OptionError(f"{option} names {self._axes[stray.pop()].name!r}, which has no chunk size. Give it one.")
        return np.array([[whole(option, given.get(at, 0), 0)] for at in self.chunked])

    def _scaled(self, what: str, value: PerField) -> Ints:
        """A size or step in each chunked axis's own frames."""
        given = by_axis("chunking", value, self._axes)
        lead = self._axes[0]
        out = []
        for at in self.chunked:
            axis = self._axes[at]
            frames = whole(f"The chunk {what} of {axis.name!r}", given.get(at) if isinstance(value, Mapping) else value)
            if not isinstance(value, Mapping) and axis.rate and lead.rate:
                asked = f"A chunk {what} of {value} frames of {lead.name!r}"
                frames = self._whole(frames * axis.rate / lead.rate, axis, asked)
            out.append([frames])
        return np.array(out)

    def _whole(self, frames: float, axis: Axis, asked: str) -> int:
        if abs(frames - round(frames)) > ROUNDING or frames < 0.5:
            raise OptionError(
                f"{asked} is {frames:g} frames of {axis.name!r}. "
                "Choose one that is whole in both, or name the fields to chunk in a dict."
            )
        return round(frames)

    def _other_counts(self, length: Ints) -> Mask:
        """With no rate or overhang to explain them, unequal numbers of chunks are an error, as in RETURNN."""
        has_rate = np.array([[bool(self._axes[at].rate)] for at in self.chunked])
        is_explained = (has_rate & has_rate[0]) | bool(self.crops or self._overhang.any())
        if is_explained.all():
            return np.zeros(1, bool)
        counts = ceil_div(length, self.step)
        return np.asarray((counts != counts[0]) & ~is_explained)

    def misaligned(self, frames: Ints) -> tuple[int, str] | None:
        """The first example whose chunked fields do not cover the same time, and what is wrong with it."""
        if len(self.chunked) == 1:
            return None
        length = frames[self.chunked]
        pace = self._pace
        # A front end that keeps its windows inside the audio loses some frames.
        lost = np.array([[max(-self._axes[at].bias, 0) // self._axes[at].hop] for at in self.chunked])
        spanned = np.where(length > 0, length + lost, 0)
        ahead = spanned * pace[0] - spanned[0] * pace  # In 1 / pace[0] of each axis's frames.
        overhang = self._overhang * pace[0] - self._overhang[0] * pace
        slack = np.where(self._by_rate | (pace != pace[0]), (SLACK + ROUNDING) * np.maximum(pace, pace[0]), 0)
        wrong = (ahead < np.minimum(overhang, 0) - slack) | (ahead > np.maximum(overhang, 0) + slack)
        wrong |= self._other_counts(length)
        if not wrong.any():
            return None
        example, row = np.argwhere(wrong.T)[0]
        first = self._axes[self.chunked[0]].name
        other = self._axes[self.chunked[row]].name
        return int(example), (
            f"has {length[0, example]} frames of {first!r} but {length[row, example]} of {other!r}, which do not line "
            f"up in chunks of {self.size[0, 0]} and {self.size[row, 0]}. Give each field its rate or its own chunk "
            f"size, leave such examples out with where=, or copy {other!r} whole with "
            f"chunking={{{first!r}: {self.size[0, 0]}}}."
        )

    def _shrunk(self, full: Ints, factor: Floats) -> Ints:
        """Shrinking by whole units keeps the ratios between the fields exact, and any overhang as it is."""
        units = (full // self._unit).min()
        lost = units - np.maximum(units * factor, 1).astype(np.int64)
        return np.asarray(full - np.maximum(lost, 0) * self._unit)

    def _varied(self, draws: Floats | None) -> tuple[Ints, Ints]:
        """Each example's size and step."""
        if draws is None or not self.spec.variance:
            return self.size, self.step
        factor = 1 - draws * self.spec.variance
        return self._shrunk(self.size, factor), self._shrunk(self.step, factor)

    def counts(self, frames: Ints, draws: Floats | None) -> Ints:
        """How many chunks each example has, with the empty ones."""
        length = frames[self.chunked]
        size, step = self._varied(draws)
        if self.spec.tail == "keep":
            count = ceil_div(length, step).max(axis=0)
        elif self.spec.tail == "drop":
            count = np.maximum((length[0] - size[0]) // step[0] + 1, 0)
        else:
            to_the_end = ceil_div(np.maximum(length[0] - size[0], 0), step[0]) + 1
            count = np.minimum(ceil_div(length[0], step[0]), to_the_end)
        for row in np.flatnonzero(self.min_size):
            least = self.min_size[row]
            if self.spec.tail != "shift":
                count = np.minimum(count, (length[row] - least) // step[row] + 1)
            count = np.where(np.minimum(length[row], size[row]) >= least, count, 0)
        return np.asarray(count)

    def without_empty(self, frames: Ints, count: Ints, draws: Floats | None) -> Ints:
        """Of so many chunks, those that have a frame in every chunked field. They come first."""
        if len(self.chunked) == 1:
            return count
        length = frames[self.chunked]
        _, step = self._varied(draws)
        last_start: Ints = (count - 1) * step
        if self.spec.tail == "shift":
            last_start, _ = self._inner_spans(length, count - 1, draws)
        is_filled = (last_start < length).all(axis=0)
        if is_filled.all():
            return count
        return np.where(is_filled, count, np.minimum(ceil_div(length, step).min(axis=0), np.maximum(count - 1, 0)))

    def _inner_spans(self, length: Ints, nth: Ints, draws: Floats | None) -> tuple[Ints, Ints]:
        """Start and size on the chunked axes, without context."""
        size, step = self._varied(draws)
        start = nth * step
        if self.spec.tail == "shift":
            room = np.maximum(length[0] - size[0], 0)
            start = np.minimum(start, ceil_div(room, self._unit[0]) * self._unit)
        start = np.minimum(start, length)
        return start, np.minimum(size, length - start)

    def spans(self, frames: Ints, nth: Ints, draws: Floats | None) -> tuple[Ints, Ints]:
        """Start and size of each example's `nth` chunk, on every axis."""
        inner_start, inner_size = self._inner_spans(frames[self.chunked], nth, draws)
        start = np.zeros_like(frames)
        start[self.chunked] = inner_start - self.left
        size = frames.copy()
        size[self.chunked] = inner_size + self.left + self.right
        return start, size

    def covered(self, frames: Ints, count: Ints, draws: Floats | None) -> Ints:
        """At most how many reference frames of each example lie in some chunk. Blocks are sized by this."""
        length = frames[self.chunked[0]]
        size, step = (column[0] for column in self._varied(draws))
        if self.spec.tail == "shift":
            reach = (count - 1) * np.minimum(size, step) + size
        else:
            reach = (count - 1) * np.minimum(size, step) + np.minimum(size, length - (count - 1) * step)
        return np.where(count > 0, np.minimum(reach, length), 0)

    def inside(self, frames: Ints, count: Ints, draws: Floats | None) -> Ints:
        """As `covered`, but exact: a last one that is shifted back may overlap the one before."""
        if self.spec.tail != "shift":
            return self.covered(frames, count, draws)
        size, step = (column[0] for column in self._varied(draws))
        own = np.minimum(size, step)  # What each chunk but the last adds.
        last_start, last_size = (column[0] for column in self._inner_spans(frames[self.chunked], count - 1, draws))
        overlap = np.maximum((count - 2) * step + own - last_start, 0)
        return np.where(count > 0, (count - 1) * own + last_size - overlap, 0)
