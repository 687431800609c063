"""The options that decide batches, checked and split by whether a resumed run may change them."""

import re
from dataclasses import dataclass

from streambatch.errors import OptionError, fraction, one_of, whole
from streambatch.plan.chunking import Grid
from streambatch.plan.limits import Limit
from streambatch.plan.packing import Packing
from streambatch.plan.rows import NORMAL_SPEED, Axis

ORDERINGS = ("bucketed", "random", "stored", "sorted", "sorted_reverse", "laplace")


@dataclass(frozen=True)
class Recipe:
    """What the rows are and how they are ordered. Fixed for the life of a run."""

    axes: tuple[Axis, ...]
    grid: Grid | None = None
    ordering: str = "bucketed"
    sort_in_batch: str | None = None
    shuffle: bool = True
    seed: int = 0
    speeds: tuple[int, ...] = (NORMAL_SPEED,)
    drop: float = 0.0
    packing: Packing | None = None
    row_multiple: int = 1
    min_cuts: int = 1
    weight_by: str = "hours"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"laplace:\.?[1-9]\d*", str(self.ordering)):
            one_of("ordering", self.ordering, ORDERINGS)
        if self.sort_in_batch is not None:
            one_of("sort_in_batch", self.sort_in_batch, ("ascending", "descending"))
        one_of("weight_by", self.weight_by, ("hours", "examples"))
        vars(self).update(
            seed=whole("seed", self.seed, -(2**63)),
            drop=fraction("drop", self.drop),
            row_multiple=whole("row_multiple", self.row_multiple),
            min_cuts=whole("min_cuts", self.min_cuts),
        )
        if self.packing:
            self.packing.check(self.axes)
            if self.sort_in_batch or self.row_multiple > 1 or self.min_cuts > 1:
                raise OptionError("sort_in_batch, row_multiple and min_cuts do not apply to packing. Leave them out.")
            if self.packing.split and (len(self.speeds) > 1 or self.speeds[0] != NORMAL_SPEED):
                raise OptionError("Packing(split=True) cannot follow a speed change. Pack whole examples instead.")

    @property
    def in_order(self) -> bool:
        """Whether the order of the batches means something, so that readers must take them in turn."""
        return self.ordering not in ("bucketed", "random")

    @property
    def shuffles_blocks(self) -> bool:
        return self.shuffle and self.ordering != "stored"


@dataclass(frozen=True)
class Budget:
    """The limits and the ranks. A resumed run may change any of it."""

    limits: tuple[Limit, ...]
    oversize: str = "error"
    world_size: int = 1
    tail: str = "split"
    step_multiple: int = 1
    buffer_bytes: int | None = None

    def __post_init__(self) -> None:
        one_of("oversize", self.oversize, ("error", "skip", "alone"))
        one_of("tail", self.tail, ("split", "drop", "uneven"))
        vars(self).update(
            world_size=whole("world_size", self.world_size),
            step_multiple=whole("step_multiple", self.step_multiple),
            buffer_bytes=None if self.buffer_bytes is None else whole("buffer_bytes", self.buffer_bytes),
        )
        if self.tail == "uneven" and self.step_multiple > 1:
            raise OptionError("step_multiple needs equal steps. Use tail='split' or tail='drop' with it.")
