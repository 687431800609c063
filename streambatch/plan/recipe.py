"""The options that decide batches, checked and split by whether a resumed run may change them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal, get_args

from streambatch.errors import OptionError, fraction, one_of, whole
from streambatch.plan.chunking import Chunking, Grid, RandomCrop
from streambatch.plan.crops import CropGrid, grids_of
from streambatch.plan.limits import Limit
from streambatch.plan.packing import Packer, Packing
from streambatch.plan.rows import NORMAL_SPEED, Axis

Ordering = Literal["bucketed", "random", "stored", "sorted", "sorted_reverse", "laplace"]
Direction = Literal["ascending", "descending"]
WeightBy = Literal["hours", "examples"]
Oversize = Literal["error", "skip", "alone"]
Shuffle = bool | Literal["examples"]
Tail = Literal["split", "drop", "uneven", "examples"]
UNEVEN_TAILS = ("uneven", "examples")  # Under these, ranks may differ in their steps.


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """What the rows are and how they are ordered. A resumed run must keep all of it."""

    chunking: Chunking | RandomCrop | None = None
    packing: Packing | None = None
    ordering: Ordering | str = "bucketed"  # Also "laplace:N" and "laplace:.M".
    sort_in_batch: Direction | None = None
    shuffle: Shuffle = True
    seed: int = 0
    drop: float = 0.0
    row_multiple: int = 1
    min_cuts: int = 1
    group_size: int | None = None
    weight_by: WeightBy = "hours"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"laplace:\.?[1-9]\d*", str(self.ordering)):
            one_of("ordering", self.ordering, get_args(Ordering))
        if self.sort_in_batch is not None:
            one_of("sort_in_batch", self.sort_in_batch, get_args(Direction))
        one_of("weight_by", self.weight_by, get_args(WeightBy))
        if isinstance(self.shuffle, str):
            one_of("shuffle", self.shuffle, ["examples"])
        vars(self).update(
            shuffle=self.shuffle if isinstance(self.shuffle, str) else bool(self.shuffle),
            group_size=None if self.group_size is None else whole("group_size", self.group_size),
            seed=whole("seed", self.seed, -(2**63)),
            drop=fraction("drop", self.drop),
            row_multiple=whole("row_multiple", self.row_multiple),
            min_cuts=whole("min_cuts", self.min_cuts),
        )
        if self.packing and (self.sort_in_batch or self.row_multiple > 1 or self.min_cuts > 1):
            raise OptionError("sort_in_batch, row_multiple and min_cuts do not apply to packing. Leave them out.")
        if self.group_size and (self.packing or self.sort_in_batch or self.group_size % self.row_multiple):
            raise OptionError(
                "With group_size, each group's rows lie side by side, so packing, sort_in_batch and a row_multiple "
                "that does not divide it cannot apply. Leave them out."
            )
        if self.shuffle == "examples" and self.ordering == "stored":
            raise OptionError("shuffle='examples' and ordering='stored' contradict each other. Leave one out.")

    @property
    def in_order(self) -> bool:
        """Whether the order of the batches means something, so that readers must take them in turn."""
        return self.ordering not in ("bucketed", "random")

    @property
    def shuffles_blocks(self) -> bool:
        return bool(self.shuffle) and self.ordering != "stored"

    @property
    def splits_rows(self) -> bool:
        """Whether packing may divide a row between two lines."""
        return bool(self.packing and self.packing.split)

    @property
    def chunks_vary(self) -> bool:
        return isinstance(self.chunking, Chunking) and bool(self.chunking.variance)

    def drawn_as(self, number: int) -> int:
        """The pass whose random draws pass `number` uses. With no shuffle, all are like the first."""
        return number if self.shuffle else 0

    def applied_to(self, axes: tuple[Axis, ...], speeds: tuple[int, ...]) -> "Recipe":
        options = {option.name: getattr(self, option.name) for option in fields(Sampling)}
        return Recipe(axes, speeds, **options)


@dataclass(frozen=True)
class Recipe(Sampling):
    """A sampling, applied to the time axes of some fields."""

    axes: tuple[Axis, ...]
    speeds: tuple[int, ...] = (NORMAL_SPEED,)  # Each row is played at one of them.

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.packer  # A packing that does not suit the fields fails here.
        if self.splits_rows and isinstance(self.chunking, RandomCrop) and self.chunking.short in ("pad", "wrap"):
            raise OptionError("Packing(split=True) cannot divide crops that are filled up. Use short='keep' or 'drop'.")
        if self.splits_rows and self.speeds != (NORMAL_SPEED,):
            raise OptionError("Packing(split=True) cannot follow a speed change. Pack whole examples instead.")
        if self.splits_rows and any(axis.follows or axis.partner is not None for axis in self.axes):
            raise OptionError("Packing(split=True) cannot divide partners, or fields with length= or like=.")

    @cached_property
    def grids(self) -> Mapping[int | None, Grid]:
        """By the number of the partner that each cuts, or None for the row's own example."""
        return {} if self.chunking is None else grids_of(self.chunking, self.axes)

    @cached_property
    def grid(self) -> Grid | None:
        return self.grids.get(None)

    @cached_property
    def crops(self) -> dict[int | None, CropGrid]:
        """Those of `grids` that crop."""
        return {owner: grid for owner, grid in self.grids.items() if isinstance(grid, CropGrid)}

    @property
    def cut_names(self) -> set[str]:
        """The fields of which a row may have only a part of its own example's."""
        if self.splits_rows:
            return {axis.name for axis in self.axes}
        return {self.axes[at].name for at in self.grid.chunked} if self.grid else set()

    def crop_of(self, at: int) -> CropGrid | None:
        """What crops this axis."""
        return next((crop for crop in self.crops.values() if at in crop.chunked), None)

    @cached_property
    def crop_samples(self) -> dict[str, int]:
        """What a full crop of each audio field must have after a change of speed."""
        crops = (crop for crop in self.crops.values() if crop.holds_size)
        return {self.axes[at].name: crop.samples(at) for crop in crops for at in crop.chunked if self.axes[at].audio}

    @cached_property
    def packer(self) -> Packer | None:
        return Packer(self.packing, self.axes) if self.packing else None

    def packs(self, name: str) -> bool:
        return self.packer is not None and any(self.axes[at].name == name for at in self.packer.packed)

    @property
    def is_flat(self) -> bool:
        """Whether a batch is one packed line, so that its packed fields have no axis of rows."""
        return self.packing is not None and self.packing.row_frames is None

    @property
    def starts_axis(self) -> int:
        """The axis in whose frames a batch's `starts` count."""
        return self.grid.chunked[0] if self.grid else 0


@dataclass(frozen=True)
class Budget:
    """The limits and the ranks. A resumed run may change any of it."""

    limits: tuple[Limit, ...]
    oversize: Oversize = "error"
    world_size: int = 1
    tail: Tail = "split"
    step_multiple: int = 1
    buffer_bytes: int | None = None

    def __post_init__(self) -> None:
        one_of("oversize", self.oversize, get_args(Oversize))
        one_of("tail", self.tail, get_args(Tail))
        vars(self).update(
            world_size=whole("world_size", self.world_size),
            step_multiple=whole("step_multiple", self.step_multiple),
            buffer_bytes=None if self.buffer_bytes is None else whole("buffer_bytes", self.buffer_bytes),
        )
        if self.tail in UNEVEN_TAILS and self.step_multiple > 1:
            raise OptionError("step_multiple needs equal steps. Use tail='split' or tail='drop' with it.")
