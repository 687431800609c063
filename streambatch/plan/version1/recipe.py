"""How release 0.1.0 cut and packed rows, where that differs from today."""

import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from streambatch.arrays import Floats, Ints
from streambatch.plan.chunking import Grid, RandomCrop
from streambatch.plan.crops import CropGrid, Rooms
from streambatch.plan.packing import Packer
from streambatch.plan.recipe import Recipe


class _Chunks(Grid):
    def without_empty(self, frames: Ints, count: Ints, draws: Floats | None) -> Ints:
        return count


class _Crops(CropGrid):
    def _smallest_move(self) -> Floats:
        return np.asarray(self.size / math.gcd(*self.size[:, 0]))

    def usable(self, rooms: Rooms, fastest: Ints | int) -> Ints:
        return np.asarray(rooms.end[0])


class _Packer(Packer):
    """The same gap in every field, and none in step with another."""

    divides_lines = False

    def _clocks(self) -> list[dict[int, int]]:
        return []

    def _gaps(self) -> Ints:
        return np.full((len(self.axes), 1), self.spec.gap)


class Recipe1(Recipe):
    @cached_property
    def grids(self) -> Mapping[int | None, Grid]:
        if isinstance(self.chunking, RandomCrop):
            return {None: _Crops(self.chunking, self.axes, holds_size=False)}
        return {None: _Chunks(self.chunking, self.axes)} if self.chunking else {}

    @cached_property
    def packer(self) -> Packer | None:
        return _Packer(self.packing, self.axes) if self.packing else None
