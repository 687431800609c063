"""Places random crops, so that they have the size asked for and cover the same time in every field."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Floats, Ints
from streambatch.errors import OptionError
from streambatch.plan.chunking import Chunking, Grid, RandomCrop, covered_axes
from streambatch.plan.integers import ceil_div, edges_of
from streambatch.plan.limits import PerField
from streambatch.plan.regions import Regions
from streambatch.plan.rows import NORMAL_SPEED, ROUNDING, Axis, before_speed

_LONGEST_MOVE = 8  # In frames of the coarsest field. Sizes with no shorter whole move only come near the true ratio.
_LEAST_FLOAT_SAMPLES = 100


class Rooms(NamedTuple):
    """Stretches of examples in which a crop may lie."""

    first: Ints | int  # The first move at which it may start.
    end: Ints  # (chunked axes, rooms), in frames.


def _floor(values: Floats) -> Ints:
    return np.asarray(np.floor(values + ROUNDING), np.int64)


def _ceil(values: Floats) -> Ints:
    return -_floor(-values)


def _nearest(frames: float, axis: Axis) -> int:
    if frames < 0.5:
        raise OptionError(
            f"The crop is only {frames:g} frames of {axis.name!r}. Make it longer, or name the fields in a dict."
        )
    return math.floor(frames + 0.5)


def _in_frames(crop: RandomCrop, axes: Sequence[Axis]) -> PerField:
    if crop.size is not None:
        return crop.size
    assert crop.seconds is not None
    sizes = {}
    for at in covered_axes(crop, axes):
        axis = axes[at]
        if not axis.rate:
            raise OptionError(
                f"RandomCrop(seconds=) needs one frame rate for {axis.name!r}. Give the field rate=, "
                "or give the crop a dict of sizes, which leaves the other fields whole."
            )
        sizes[axis.name] = _nearest(crop.seconds * axis.rate, axis)
    return sizes


class CropGrid(Grid):
    """A RandomCrop resolved against the fields. Crops start at whole moves, and a move is `_move` frames."""

    def __init__(
        self, crop: RandomCrop, axes: Sequence[Axis], partner: int | None = None, *, holds_size: bool = True
    ) -> None:
        """Unless it `holds_size`, a change of speed stretches a crop as it does a chunk."""
        super().__init__(Chunking(_in_frames(crop, axes)), axes, partner)
        self.crops = int(crop.count) if partner is None else 1
        self.short = crop.short
        self.within = crop.within
        self.holds_size = holds_size
        self.fills = crop.short in ("pad", "wrap")
        self._cut = [axes[at] for at in self.chunked]
        reference = self._cut[0]
        if isinstance(crop.size, float) and crop.size < _LEAST_FLOAT_SAMPLES and reference.audio and reference.hop == 1:
            raise OptionError(f"RandomCrop({crop.size}) would be so many samples. For seconds, write seconds=.")
        if self.within is not None and not reference.rate:
            raise OptionError(f"Regions are in seconds, so {reference.name!r} needs one frame rate. Give it rate=.")
        self._by_rate = np.array([[bool(axis.rate and reference.rate)] for axis in self._cut])
        self._move = self._smallest_move()
        self._pace = self._move

    def _whole(self, frames: float, axis: Axis, asked: str) -> int:
        """No crop follows another, so a rounded size cannot drift."""
        return _nearest(frames, axis)

    def _smallest_move(self) -> Floats:
        """One frame of the coarsest field. Where rates do not tell how the fields relate, the sizes must."""
        reference = self._cut[0]
        by_rate = np.array([[(axis.rate or 1) / (reference.rate or 1)] for axis in self._cut])
        by_size = self.size / self.size[0]
        pace = np.where(self._by_rate, by_rate, by_size)
        told = self.size[[0, *np.flatnonzero(~self._by_rate)], 0]
        whole = told // math.gcd(*told)
        if whole.min() > _LONGEST_MOVE:
            sizes = {axis.name: int(size) for axis, size in zip(self._cut, self.size[:, 0], strict=True)}
            raise OptionError(
                f"The crop sizes {sizes} do not tell which frames lie at the same time. Give each field its rate."
            )
        return np.asarray(pace * max(1 / pace.min(), whole[0]))

    def _frames(self, moves: Ints | int) -> Ints:
        return np.rint(moves * self._move).astype(np.int64)

    def samples(self, at: int) -> int:
        """Those behind a full crop of an audio axis."""
        row = self.chunked.index(at)
        return int(self._cut[row].samples(self.size[row, 0]))

    def _needed(self, speed: Ints | int) -> Ints:
        """The stored frames that give a full crop at this speed."""
        if not self.holds_size or np.all(speed == NORMAL_SPEED):
            return self.size
        needed = []
        for at, axis, size in zip(self.chunked, self._cut, self.size, strict=True):
            frames = ceil_div(before_speed(self.samples(at), speed) + axis.bias, axis.hop)
            needed.append(np.where(speed == NORMAL_SPEED, size, frames))
        return np.stack(needed)

    def anywhere(self, frames: Ints) -> Rooms:
        return Rooms(0, frames[self.chunked])

    def inside_regions(self, frames: Ints, seconds: Floats) -> Rooms:
        """`frames` are those of each region's example."""
        moves = seconds.clip(0, 2**32) * (self._cut[0].rate / self._move[0])
        end = np.minimum(_floor(moves[1] * self._move), frames[self.chunked])
        return Rooms(_ceil(moves[0]), end)

    def usable(self, rooms: Rooms, fastest: Ints | int) -> Ints:
        """The reference frames of each room, or 0 if it gives no crop."""
        frames = rooms.end - self._frames(rooms.first)
        least: Ints | int = 1
        if self.short == "drop":
            least = self._needed(fastest)
        elif self.short == "wrap":
            least = _ceil(self._move)
        return np.where((frames >= least).all(axis=0), frames[0], 0)

    def number(self, usable: Ints) -> Ints:
        """How many crops an example with so many usable frames has. With no room to move, all would be alike."""
        return np.where(usable > self.size[0], self.crops, np.minimum(usable, 1))

    def crop(self, frames: Ints, rooms: Rooms, speed: Ints | int, draws: Floats) -> tuple[Ints, Ints]:
        """The start and size of what each row takes from its example, on every axis."""
        needed = self._needed(speed)
        last = _floor((rooms.end - needed) / self._move).min(axis=0)
        places = np.maximum(last - rooms.first, 0) + 1
        own_start = self._frames(rooms.first + (draws * places).astype(np.int64))
        taken = np.minimum(needed, rooms.end - own_start)
        if self.short == "wrap":  # All fields must repeat after the same time.
            period = _floor(taken / self._move).min(axis=0)
            repeats = (taken < needed).any(axis=0) & (period > 0)
            taken = np.where(repeats, self._frames(period), taken)
        start = np.zeros_like(frames)
        start[self.chunked] = own_start
        size = frames.copy()
        size[self.chunked] = taken
        return start, size

    def fitted(self, taken: Ints, length: Ints) -> Ints:
        """The lengths that crops come to on the chunked axes, from what they take and what speed makes of that."""
        if self.fills:
            return np.where(taken > 0, self.size, 0)
        return np.minimum(length, self.size) if self.holds_size else length


class Within:
    """Draws one of an example's regions, in proportion to their lengths."""

    def __init__(self, grid: CropGrid, regions: Regions, frames: Ints, fastest: Ints) -> None:
        owner = np.repeat(np.arange(len(regions.counts)), regions.counts)
        self._rooms = grid.inside_regions(frames[:, owner], regions.seconds)
        self._edges = edges_of(grid.usable(self._rooms, fastest[owner]))
        self._before = self._edges[regions.edges]
        self.usable: Ints = np.diff(self._before)  # For each example.

    def rooms(self, examples: Ints, draws: Floats) -> Rooms:
        frame = self._before[examples] + (draws * self.usable[examples]).astype(np.int64)
        region = np.searchsorted(self._edges, frame, "right") - 1
        return Rooms(np.take(self._rooms.first, region), self._rooms.end[:, region])


def grids_of(spec: Chunking | RandomCrop, axes: Sequence[Axis]) -> Mapping[int | None, Grid]:
    """By the number of the partner that each cuts, or None for the row's own example. A partner gives one crop."""
    grids: dict[int | None, Grid] = {}
    for owner in dict.fromkeys(axes[at].partner for at in covered_axes(spec, axes)):
        if isinstance(spec, RandomCrop):
            grids[owner] = CropGrid(spec, axes, owner)
        elif owner is None:
            grids[owner] = Grid(spec, axes)
        else:
            grids[owner] = CropGrid(RandomCrop(spec.size), axes, owner, holds_size=False)
    if isinstance(spec, RandomCrop) and spec.within is not None and None not in grids:
        raise OptionError("within= needs a crop of one of the row's own fields. Name one, or leave it out.")
    return grids
