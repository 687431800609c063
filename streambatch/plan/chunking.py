"""Cuts examples into chunks or crops, keeping fields of different frame rates aligned."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

import numpy as np

from streambatch.arrays import Floats, Ints
from streambatch.errors import OptionError, fraction, one_of, whole
from streambatch.plan.limits import PerField
from streambatch.plan.rows import Axis, by_axis

_SLACK = 3  # Frames of the slower field by which front ends disagree about the same audio.

ChunkTail = Literal["keep", "trim", "shift", "drop"]


@dataclass(frozen=True)
class Chunking:
    """RETURNN's chunking: chunk i is the `size` frames from i times `step` on, cut off at the end.

    A plain `size` is in lead frames and covers every field but tokens, scaled by the fields' rates where both are
    known. A dict covers the fields it names. Other fields are copied whole into each chunk.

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
        (count,) = grid.counts(frames, np.array([draw]))
        start, size = grid.spans(np.repeat(frames, count, axis=1), np.arange(count), np.full(count, draw))
        stop = start + size
        return [
            {name: (int(start[at, nth]), int(stop[at, nth])) for at, name in enumerate(lengths)} for nth in range(count)
        ]


@dataclass(frozen=True)
class RandomCrop:
    """`count` spans of `size` frames from each example, at new places in every epoch. Shorter examples stay whole."""

    size: PerField
    count: int = 1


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


def _ceil_div(frames: Ints, step: Ints) -> Ints:
    return np.asarray(-(-frames // step))


def _shrunk(full: Ints, factor: Floats) -> Ints:
    """Shrinking in whole common units keeps the ratios between the fields exact."""
    units = math.gcd(*full[:, 0])
    return np.asarray(np.maximum(units * factor, 1).astype(np.int64) * (full // units))


def covered_axes(spec: Chunking | RandomCrop, axes: Sequence[Axis]) -> list[int]:
    """Those that are cut."""
    covered = list(by_axis("chunking", spec.size, axes))
    if not isinstance(spec.size, Mapping):
        covered = [at for at, axis in enumerate(axes) if axis.timed == axes[0].timed and not axis.follows]
    if not covered:
        raise OptionError("chunking names no field. Give a size, or a dict of sizes by field.")
    for at in covered:
        if axes[at].follows:
            raise OptionError(f"{axes[at].name!r} is derived from the row once that is cut. Give its inputs a size.")
    return covered


class Grid:
    """A chunking resolved against the fields. Its arrays have one row per chunked axis; the first is the reference."""

    def __init__(self, spec: Chunking | RandomCrop, axes: Sequence[Axis], partner: int | None = None) -> None:
        """It cuts the fields of the row's own example, or those of a `partner`, from which it takes one crop."""
        if partner is not None:
            spec = RandomCrop(spec.size)
        self.crops = 0
        if isinstance(spec, RandomCrop):
            self.crops = whole("count", spec.count)
            spec = Chunking(spec.size)
        self.spec = spec
        self._axes = axes
        self.chunked = [at for at in covered_axes(spec, axes) if axes[at].partner == partner]
        is_plain = not isinstance(spec.size, Mapping)
        self._by_rate = np.array([[bool(is_plain and axes[at].rate and axes[0].rate)] for at in self.chunked])
        self.size = self._scaled("size", spec.size)
        self.step = self._scaled("step", spec.step) if spec.step else self.size
        if (self.size * self.step[0] != self.step * self.size[0]).any():
            raise OptionError(f"Chunk sizes {spec.size} and steps {spec.step} drift apart. Give them the same ratios.")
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
            frames: float = whole(
                f"The chunk {what} of {axis.name!r}", given.get(at) if isinstance(value, Mapping) else value
            )
            if not isinstance(value, Mapping) and axis.rate and lead.rate:
                frames = frames * axis.rate / lead.rate
                if abs(frames - round(frames)) > 1e-6 or frames < 0.5:
                    raise OptionError(
                        f"A chunk {what} of {value} frames of {lead.name!r} is {frames:g} frames of {axis.name!r}. "
                        "Choose one that is whole in both, or name the fields to chunk in a dict."
                    )
            out.append([round(frames)])
        return np.array(out)

    def misaligned(self, frames: Ints) -> tuple[int, str] | None:
        """The first example whose chunked fields do not cover the same time, and what is wrong with it."""
        length = frames[self.chunked]
        gap = np.abs(length * self.step[0] - length[0] * self.step)  # In 1 / (step * step[0]) of a chunk step.
        far = gap > _SLACK * np.maximum(self.step, self.step[0])
        counts = _ceil_div(length, self.step)
        other_count = False if self.crops else counts != counts[0]
        unequal = np.where(self.step == self.step[0], gap > 0, other_count)
        wrong = far | (unequal & ~self._by_rate)
        if not wrong.any():
            return None
        example, row = np.argwhere(wrong.T)[0]
        first = self._axes[self.chunked[0]].name
        other = self._axes[self.chunked[row]].name
        return int(example), (
            f"has {length[0, example]} frames of {first!r} but {length[row, example]} of {other!r}, which do not line "
            f"up in chunks of {self.size[0, 0]} and {self.size[row, 0]}. Give each field its rate or its own chunk "
            f"size, or copy {other!r} whole with chunking={{{first!r}: {self.size[0, 0]}}}."
        )

    def _varied(self, draws: Floats | None) -> tuple[Ints, Ints]:
        """Each example's size and step."""
        if draws is None or not self.spec.variance:
            return self.size, self.step
        factor = 1 - draws * self.spec.variance
        return _shrunk(self.size, factor), _shrunk(self.step, factor)

    def counts(self, frames: Ints, draws: Floats | None) -> Ints:
        """How many chunks each example has."""
        length = frames[self.chunked]
        if self.crops:
            return np.where(length[0] > self.size[0], self.crops, np.minimum(length[0], 1))
        size, step = self._varied(draws)
        if self.spec.tail == "keep":
            count = _ceil_div(length, step).max(axis=0)
        elif self.spec.tail == "drop":
            count = np.maximum((length[0] - size[0]) // step[0] + 1, 0)
        else:
            to_the_end = _ceil_div(np.maximum(length[0] - size[0], 0), step[0]) + 1
            count = np.minimum(_ceil_div(length[0], step[0]), to_the_end)
        for row in np.flatnonzero(self.min_size):
            least = self.min_size[row]
            if self.spec.tail != "shift":
                count = np.minimum(count, (length[row] - least) // step[row] + 1)
            count = np.where(np.minimum(length[row], size[row]) >= least, count, 0)
        return np.asarray(count)

    def _inner_spans(self, length: Ints, nth: Ints, draws: Floats | None) -> tuple[Ints, Ints]:
        """Start and size on the chunked axes, without context."""
        size, step = self._varied(draws)
        start = nth * step
        if self.crops or self.spec.tail == "shift":
            unit = self.size // math.gcd(*self.size[:, 0])  # The smallest move that is whole on every axis.
            room = np.maximum(length - size, 0)
            if self.crops and draws is not None:
                places = (room // unit).min(axis=0) + 1
                start = (draws * places).astype(np.int64) * unit
            else:
                start = np.minimum(start, _ceil_div(room[0], unit[0]) * unit)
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
        if self.crops:
            reach = count * size
        elif self.spec.tail == "shift":
            reach = (count - 1) * np.minimum(size, step) + size
        else:
            reach = (count - 1) * np.minimum(size, step) + np.minimum(size, length - (count - 1) * step)
        return np.where(count > 0, np.minimum(reach, length), 0)

    def inside(self, frames: Ints, count: Ints, draws: Floats | None) -> Ints:
        """As `covered`, but exact for chunks: a last one that is shifted back may overlap the one before."""
        if self.spec.tail != "shift":
            return self.covered(frames, count, draws)
        size, step = (column[0] for column in self._varied(draws))
        own = np.minimum(size, step)  # What each chunk but the last adds.
        last_start, last_size = (column[0] for column in self._inner_spans(frames[self.chunked], count - 1, draws))
        overlap = np.maximum((count - 2) * step + own - last_start, 0)
        return np.where(count > 0, (count - 1) * own + last_size - overlap, 0)
