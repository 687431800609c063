"""The option to lay several examples end to end in one row, and where that puts them in each field."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import OptionError, choices, whole
from streambatch.plan.following import model_of
from streambatch.plan.integers import ceil_div, run_edges
from streambatch.plan.limits import PerField
from streambatch.plan.rows import Axis, by_axis

_FINEST_RATIO = 10**6  # The largest denominator in a ratio of two rates, which are floats.


@dataclass(frozen=True)
class Packing:
    """Packs examples into rows, or into one flat tensor per batch. Fields with a rate stay in step with each other.

    Args:
        row_frames: The most frames of a row: of the first packed field, or a dict by field. With none, batches are
            flat.
        gap: The least padding between neighbours: frames of the first packed field, or a dict by field. It takes the
            same time in all fields with a rate, and none in tokens without one.
        split: Divides an example that does not fit between two rows, which is RETURNN's frame concatenation.
        aligned: Starts an example at the same offset in every field, whatever their rates.
        fields: The names of those to pack, by default all. The first of them is the first packed field. The others of
            the dataset are padded, with one row for each piece.
        position_ids: Adds `position_ids`, `seq_idx` and `max_seqlen`, for variable-length attention.
    """

    row_frames: PerField | None = None
    _: KW_ONLY
    gap: PerField = 0
    split: bool = False
    aligned: bool = False
    fields: str | Sequence[str] | None = None
    position_ids: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.gap, Mapping):
            gap = whole("gap", self.gap, 0)
            if isinstance(self.gap, float):  # Integers keep their type, which version 1 states are bound to.
                vars(self).update(gap=gap)
        if self.fields is not None:
            names = (self.fields,) if isinstance(self.fields, str) else tuple(self.fields)
            if not names:
                raise OptionError("Packing(fields=) is empty. Name a field, or leave it out to pack all.")
            vars(self).update(fields=names)


class Packer:
    """A packing resolved against the fields. Lengths are (axes, pieces), and fields that are not packed take no room.

    The fields of one clock start each piece at the same tick, which is a whole number of frames in all of them.
    """

    divides_lines = True  # Whether a line that breaks a limit alone is cut in two.

    def __init__(self, spec: Packing, axes: Sequence[Axis]) -> None:
        self.spec = spec
        self.axes = axes
        shown = list(by_axis("packing", 0, axes))
        self.packed = self._chosen(shown)
        self.padded = [at for at in shown if at not in self.packed]
        self.first = self._first()
        self._is_packed = np.isin(np.arange(len(axes)), self.packed)[:, None]
        # With split, all fields are equally long.
        clocks = [] if spec.aligned or spec.split else self._clocks()
        self._ticks = [(list(clock), np.array(list(clock.values()))[:, None]) for clock in clocks if len(clock) > 1]
        self.gap = self._in_step(self.extent(self._gaps()))
        if spec.split and (self.gap.any() or self.padded or any(axis.growth for axis in axes)):
            raise OptionError(
                "Packing(split=True) takes no gap, no field that is not packed, and no transform that changes lengths."
            )

    def _chosen(self, shown: list[int]) -> list[int]:
        """A field that is `like` a packed one is packed too."""
        if self.spec.fields is None:
            return shown
        names = [self.axes[at].name for at in shown]
        for name in self.spec.fields:
            if name not in names:
                raise OptionError(f"Packing names {name!r}, which is not a sequence field. {choices(name, names)}")
        named = {at for at in shown if self.axes[at].name in self.spec.fields}
        return [at for at in shown if at in named or model_of(self.axes, at) in named]

    def _first(self) -> int:
        """The one that gives the units. `packed` keeps the dataset's order, which fingerprints list fields in."""
        if self.spec.fields is None:
            return self.packed[0]
        return [axis.name for axis in self.axes].index(self.spec.fields[0])

    def by_axis(self, option: str, value: PerField, least: int) -> dict[int, int]:
        """A number for the first packed field, or a dict by field."""
        given = by_axis(option, value, self.axes) if isinstance(value, Mapping) else {self.first: value}
        if stray := set(given) - set(self.packed):
            raise OptionError(f"{option} names {self.axes[stray.pop()].name!r}, which is not packed. Add it to fields.")
        return {at: whole(option, frames, least) for at, frames in given.items()}

    def _clocks(self) -> list[dict[int, int]]:
        """For each, the frames in a tick by axis. Fields with a rate share one, and so do those like one another."""
        rates = {at: rate for at in self.packed if (rate := self.axes[at].rate)}
        alike: dict[int, dict[int, int]] = {}
        for at in self.packed:
            axis = self.axes[at]
            if rates and axis.audio and not axis.rate:
                raise OptionError(f"{axis.name!r} has no one rate, so it cannot be packed in step. Give it rate=.")
            if not axis.rate:
                alike.setdefault(model_of(self.axes, at), {})[at] = 1
        return [self._tick(rates), *alike.values()] if rates else list(alike.values())

    def _tick(self, rates: Mapping[int, float]) -> dict[int, int]:
        slowest = min(rates.values())
        ratios = {at: Fraction(rate / slowest).limit_denominator(_FINEST_RATIO) for at, rate in rates.items()}
        frames = math.lcm(*(ratio.denominator for ratio in ratios.values()))
        if frames > max(slowest, 1):
            named = {self.axes[at].name: rate for at, rate in rates.items()}
            raise OptionError(
                f"At the rates {named}, frames start together only every {frames / slowest:.3g} s, so they cannot be "
                "packed in step. Give exact rates, or pack fewer with Packing(fields=)."
            )
        return {at: int(ratio * frames) for at, ratio in ratios.items()}

    def _gaps(self) -> Ints:
        """As they are given, before each clock's other fields follow."""
        gaps = np.zeros((len(self.axes), 1), np.int64)
        for at, frames in self.by_axis("gap", self.spec.gap, 0).items():
            gaps[at] = frames
        if isinstance(self.spec.gap, Mapping) or not self.spec.gap or self.spec.aligned:
            return gaps
        first = self.axes[self.first]
        for at in self.packed:
            axis = self.axes[at]
            if not first.timed and not axis.rate and not axis.audio:  # Labels must stay under their ids.
                gaps[at] = self.spec.gap
            if at == self.first or not axis.timed or not first.timed or axis.follows or (axis.rate and first.rate):
                continue
            if axis.rate or first.rate:
                raise OptionError(
                    f"Only one of {first.name!r} and {axis.name!r} has a rate, so the gap in {axis.name!r} is not "
                    f"known. Give both a rate, or give a dict: gap={{{first.name!r}: {self.spec.gap}}} leaves none."
                )
            gaps[at] = self.spec.gap  # Their frames are taken to be alike, as a plain chunk size takes them.
        return gaps

    def _in_step(self, frames: Ints) -> Ints:
        """Rounds up to the same number of ticks in all fields of a clock."""
        if self._ticks:
            frames = frames.copy()
        for members, tick in self._ticks:
            frames[members] = ceil_div(frames[members], tick).max(axis=0) * tick
        return frames

    def extent(self, length: Ints) -> Ints:
        """The room that each piece takes at the end of a line."""
        if len(self.packed) < len(self.axes):
            length = length * self._is_packed
        return length.max(axis=0) * self._is_packed if self.spec.aligned else length

    def taken(self, length: Ints) -> Ints:
        """The room from the start of each piece to that of the next."""
        return self._in_step(self.extent(length)) + self.gap

    def widths(self, length: Ints, edges: Ints) -> Ints:
        """Of the lines between these edges: where the last piece ends, or in a padded field the longest piece."""
        taken = self.taken(length)
        last = edges[1:] - 1
        widths: Ints = np.add.reduceat(taken, edges[:-1], axis=1) - taken[:, last] + self.extent(length[:, last])
        widths[self.padded] = np.maximum.reduceat(length[self.padded], edges[:-1], axis=1)
        return widths

    def layout(self, length: Ints, line: Ints) -> tuple[Ints, Ints]:
        """Each piece's row in its batch, and its offset on every axis. `line` is equal for pieces of one row."""
        edges = run_edges(line)
        row = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        taken = self.taken(length)
        before = np.cumsum(taken, axis=1) - taken
        return row, before - before[:, edges[row]]


def parse_packing(value: object) -> Packing | None:
    if value is None or isinstance(value, Packing):
        return value
    if not isinstance(value, bool):
        raise OptionError(f"packing={value!r} is not understood. Give True or sb.Packing(row_frames).")
    return Packing() if value else None
