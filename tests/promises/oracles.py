"""What the documentation says of rows, limits and layouts, one example at a time and without streambatch."""

import math
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby
from typing import NamedTuple


class Row(NamedTuple):
    key: str
    start: int  # In frames of the lead.
    lens: tuple  # One for each sequence field, the lead first.


@dataclass(frozen=True)
class Chunks:
    """All sizes are in frames of the lead."""

    size: int
    step: int
    tail: str = "keep"
    min_size: int = 0
    left: int = 0
    right: int = 0

    def starts(self, length, unit=1):
        """`unit` is the smallest move that is whole in every chunked field."""
        starts = []
        for start in range(0, length, self.step):
            reaches_end = start + self.size >= length
            if self.tail == "drop" and start + self.size > length:
                break
            if self.tail == "shift" and reaches_end:
                start = round_up(max(length - self.size, 0), unit)
            starts.append(start)
            if self.tail in ("trim", "shift") and reaches_end:
                break
        return [start for start in starts if min(self.size, length - start) >= self.min_size]


@dataclass(frozen=True)
class Crops:
    """Sizes are in frames of the lead. A room is the first frame of the lead that a crop may take, and for each
    chunked field how many frames lie between there and the end of the example or region.
    """

    size: int
    count: int
    short: str = "keep"
    within: bool = False
    in_seconds: bool = False

    @property
    def fills(self):
        return self.short in ("pad", "wrap")

    def needed(self, factor):
        return math.ceil(self.size * Fraction(str(factor)))

    def can_use(self, frames, hops, fastest):
        if self.short == "drop":
            return all(frames[name] * hop >= self.needed(fastest) for name, hop in hops.items())
        if self.short == "wrap":
            return all(frames[name] * hop >= max(hops.values()) for name, hop in hops.items())
        return min(frames.values()) > 0

    def number(self, usable):
        return self.count if usable > self.size else min(usable, 1)

    def taken(self, frames, hops):
        """What a crop reads of each field, if so many `frames` are left from its start on."""
        taken = {name: min(frames[name], self.size // hop) for name, hop in hops.items()}
        if self.short != "wrap":
            return taken
        period = min(taken[name] * hop for name, hop in hops.items())
        period -= period % max(hops.values())
        return {name: period // hop for name, hop in hops.items()}


def round_up(number, multiple):
    return -(-number // multiple) * multiple


def at_speed(length, factor):
    return math.floor(length / Fraction(str(factor)) + Fraction(1, 2))


@dataclass(frozen=True)
class Side:
    """One sequence field of a batch, as a limit sees it."""

    rows: int
    width: int  # With padding.
    frames: int  # Without.
    elements: int  # Numbers in a frame.


def capped(caps, sides):
    """A number caps each sequence field; a dict, those it names."""
    if isinstance(caps, dict):
        return [(sides[name], cap) for name, cap in caps.items()]
    return [(side, caps) for side in sides.values()]


@dataclass(frozen=True)
class MaxCuts:
    rows: int

    def allows(self, sides):
        return sides["x"].rows <= self.rows


@dataclass(frozen=True)
class MaxFrames:
    caps: int | dict

    def allows(self, sides):
        return all(side.rows * side.width <= cap for side, cap in capped(self.caps, sides))


@dataclass(frozen=True)
class Duration:
    seconds: Fraction
    rate: int
    quadratic: Fraction | None = None

    def allows(self, sides):
        cost = Fraction(sides["x"].width, self.rate)
        if self.quadratic:
            cost += cost * cost / self.quadratic
        return sides["x"].rows * cost <= self.seconds


@dataclass(frozen=True)
class TotalFrames:
    caps: int | dict

    def allows(self, sides):
        return all(side.frames <= cap for side, cap in capped(self.caps, sides))


@dataclass(frozen=True)
class Padding:
    caps: int | dict

    def allows(self, sides):
        return all(side.rows * side.width - side.frames <= cap for side, cap in capped(self.caps, sides))


@dataclass(frozen=True)
class Bins:
    bins: int
    numel: bool
    padding: bool

    def allows(self, sides):
        cost = 0
        for side in sides.values():
            frames = side.rows * side.width if self.padding else side.frames
            cost += frames * side.elements if self.numel else frames
        return cost <= self.bins


@dataclass(frozen=True)
class Folded:
    batch_size: int
    folds: int | dict

    def allows(self, sides):
        most = min(self.batch_size // (1 + side.width // fold) for side, fold in capped(self.folds, sides))
        return sides["x"].rows <= max(most, 1)


@dataclass(frozen=True)
class Buckets:
    table: list  # Of (longest lead, rows), ascending.

    def rows_for(self, length):
        return next((rows for longest, rows in self.table if length <= longest), 0)

    def allows(self, sides):
        return sides["x"].rows <= self.rows_for(sides["x"].width)


@dataclass(frozen=True)
class Attention:
    """A limit that is given as a function."""

    cells: int

    def most_rows(self, longest):
        return self.cells // longest["x"] ** 2

    def allows(self, sides):
        return sides["x"].rows * sides["x"].width ** 2 <= self.cells


def greedy(rows, fits):
    """One scan that closes a batch when the next row does not fit."""
    batches = [[]]
    for row in rows:
        if batches[-1] and not fits([*batches[-1], row]):
            batches.append([])
        batches[-1].append(row)
    return batches


def padding_before(length, width, side):
    if side == "right":
        return 0
    if side == "left":
        return width - length
    return math.ceil((width - length) / 2)


def packed_offsets(rooms, lines):
    """Where each piece starts in its row, if `lines` says which row that is. `rooms` include the gaps."""
    ends = Counter()
    offsets = []
    for room, line in zip(rooms, lines, strict=True):
        offsets.append(ends[line])
        ends[line] += room
    return offsets


def positions(owners):
    """For one row of piece numbers: each frame's place in its piece, or in its hole."""
    return [place for _, run in groupby(owners) for place, _ in enumerate(run)]


def lead_frames(rows):
    """Every frame of these rows, so that it does not matter where they were divided."""
    return Counter((row.key, frame) for row in rows for frame in range(row.start, row.start + row.lens[0]))
