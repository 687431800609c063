"""The time axes, and the table of rows that the planner works on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from streambatch.arrays import AnyArray, Floats, Ints, Mask
from streambatch.errors import OptionError, choices
from streambatch.plan.integers import ceil_div, chances, seed_of

NORMAL_SPEED = 1000  # Speed factors are held in thousandths, so lengths stay exact integers.
ROUNDING = 1e-6  # Frames by which a product of floats may miss a whole number.
BLOCK_BYTES = 2 << 20
SLICE = 1 << 17  # Rows handled at once. Keeps temporaries in the CPU cache, and memory flat.
_LEAST_BLOCKS = 16  # In a window, so that it holds a fair sample.


def slices(count: int) -> Iterator[slice]:
    return (slice(at, min(at + SLICE, count)) for at in range(0, count, SLICE))


def block_target(buffer_bytes: int | None) -> int:
    """The bytes of a block. Small buffers need small blocks."""
    if not buffer_bytes:
        return BLOCK_BYTES
    return max(1, min(BLOCK_BYTES, buffer_bytes // _LEAST_BLOCKS))


def stretched(samples: Any, speed: Any) -> Any:
    """The length of `samples` when played at `speed`, rounded half up."""
    return (2 * NORMAL_SPEED * samples + speed) // (2 * speed)


def before_speed(samples: Any, speed: Any) -> Any:
    """The fewest samples that last as long as `samples` do, when played at `speed`."""
    return ceil_div(samples * speed, NORMAL_SPEED)


def frame_count(samples: Any, hop: int, bias: int) -> Any:
    """(samples + bias) // hop, but never under 0, and 0 for no samples."""
    count = (samples + bias) // hop
    if 0 <= bias < hop:
        return count
    has_frames = (count > 0) & (samples > 0)
    return count * has_frames  # Unlike np.where, a product keeps an int an int and a tensor a tensor.


@dataclass(frozen=True)
class Axis:
    """The time axis of one sequence field."""

    name: str
    rate: float | None = None  # Frames a second.
    hop: int = 1  # A field computed from audio has (samples + bias) // hop frames.
    bias: int = 0
    timed: bool = True  # False for tokens with no rate, which a plain chunk size leaves whole.
    audio: bool = False
    elements: int = 1  # Numbers in one frame.
    pad_to: int = 0
    pad_multiple: int = 1
    growth: tuple[Callable[[Any], Any], ...] = ()  # Length changes that transforms have declared.
    hidden: bool = False  # Whether it is only read for a derived field, and no part of the batch.
    partner: int | None = None  # The number of the partner that it is read from, if not from the row's own example.
    like: str | None = None  # For a derived field that covers the same time as another.
    bound: Callable[[Mapping[str, Ints]], Any] | None = None  # For one whose length a function of the others bounds.

    @property
    def follows(self) -> bool:
        """Whether it is made from the row as that is cut and sped up, and so is not cut itself."""
        return self.like is not None or self.bound is not None

    def frames(self, stored: Any) -> Any:
        return stored if self.hop == 1 else frame_count(stored, self.hop, self.bias)

    def samples(self, frames: Any) -> Any:
        """The stored units that are nearest to `frames` hops, and give that many frames."""
        extra = min(max(-self.bias, 0), self.hop - 1 - self.bias)
        samples = frames * self.hop + extra
        return samples * (frames > 0)  # No frames take no samples. Unlike np.where, a product keeps an int an int.

    def stored_span(self, start: Any, size: Any, stored: Any) -> Any:
        """The stored units behind `size` frames from `start`. The last frame owns the remainder."""
        if self.hop == 1:
            return size
        rest = np.maximum(stored - start * self.hop, size > 0)  # A centred last frame may lie just past the end.
        return np.where(start + size == self.frames(stored), rest, self.samples(size))

    def padded(self, frames: Any) -> Any:
        if self.pad_to:
            frames = np.maximum(frames, self.pad_to)
        return frames if self.pad_multiple == 1 else ceil_div(frames, self.pad_multiple) * self.pad_multiple


def by_axis(option: str, value: Any, axes: Sequence[Axis]) -> dict[int, Any]:
    """A per-field option by axis number: a mapping covers the fields it names, anything else all of the batch."""
    names = [axis.name for axis in axes]
    if not names:
        raise OptionError(f"{option} needs a sequence field (Array, Audio, Fbank or Tokens), but there is none.")
    if not isinstance(value, Mapping):
        return {number: value for number, axis in enumerate(axes) if not axis.hidden}
    for name in value:
        if name not in names:
            raise OptionError(f"{option} names {name!r}, which is not a sequence field. {choices(name, names)}")
    return {number: value[name] for number, name in enumerate(names) if name in value}


def _take(column: AnyArray, which: AnyArray) -> AnyArray:
    if column.size and not column.strides[-1]:  # A constant stays one, and takes no memory.
        return np.broadcast_to(column[..., :1], (*column.shape[:-1], len(which)))
    return np.asarray(column.take(which, axis=-1))


class ChunkColumns(NamedTuple):
    """Where each row lies among the chunks of its example."""

    whole_frames: Ints  # Of the example.
    number: Ints
    chunks: Ints  # Of the example.


@dataclass
class Rows:
    """Examples or chunks on their way into batches. The last axis of every column is the row."""

    tag: Ints  # Names the row in random draws.
    example: Ints  # Numbered across all corpora.
    window: Ints
    start: Ints  # (axes, rows): the span to read, in frames. Context may reach outside the example.
    size: Ints
    length: Ints  # (axes, rows): frames after speed change and other declared growth.
    speed: Ints
    group: Ints
    rate: Floats  # Lead frames a second, 0 if unknown.
    partner: Ints  # (partners, rows): the example of each, by the numbers of the corpus that it comes from.
    chunk: Ints  # `ChunkColumns`, stacked so that they are reordered in one step. Uncut: (0, rows).

    def __len__(self) -> int:
        return len(self.tag)

    def __getitem__(self, which: Ints | Mask | slice) -> "Rows":
        if isinstance(which, slice):
            return Rows(*[column[..., which] for column in vars(self).values()])
        if which.dtype == bool:
            which = np.flatnonzero(which)
        return Rows(*[_take(column, which) for column in vars(self).values()])

    def dropped(self, seed: int, rate: float) -> Mask:
        """Which rows a random drop at this rate takes."""
        return np.asarray(chances(seed_of(seed, "drop"), self.tag) < rate)

    @property
    def frames(self) -> Ints:
        """Those of the lead that each row reads, and at least 1."""
        return np.maximum(self.size[0], 1) if len(self.size) else np.ones(len(self), np.int64)

    def lack_lead(self, weight_by: str) -> Mask:
        """Which rows have no time to add to a mix that goes by it."""
        if weight_by == "examples" or not len(self.size):
            return np.zeros(len(self), bool)
        return np.asarray(self.size[0] == 0)

    def amounts(self, weight_by: str) -> Ints:
        """What each row adds to a mix: 1, or its lead's milliseconds (frames, if it has no rate)."""
        if weight_by == "examples" or not len(self.size):
            return np.ones(len(self), np.int64)
        milliseconds = self.size[0] * 1000 / np.maximum(self.rate, 1e-9)
        time = np.where(self.rate > 0, milliseconds, self.size[0])
        return np.asarray(np.maximum(np.rint(time), 1).astype(np.int64))

    def weighed(self, weight_by: str, usual: float) -> AnyArray:
        """The `amounts`, with the `usual` one for each row that has no lead."""
        return np.where(self.lack_lead(weight_by), usual, self.amounts(weight_by))

    def but(self, **columns: AnyArray) -> "Rows":
        return replace(self, **columns)

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        return Rows(*(np.concatenate([getattr(part, f.name) for part in parts], axis=-1) for f in fields(Rows)))
