"""A dataset described in plain values: what it must hold, and how to ask streambatch for it."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import streambatch as sb
from tests.promises import oracles
from tests.promises.oracles import Chunks, Crops, Row, Side
from tests.promises.pool import LABEL_RATE


@dataclass(frozen=True)
class Shape:
    """The options of one sequence field."""

    pad_value: int = 0
    pad_side: str = "right"
    pad_to: int = 0
    pad_multiple: int = 1
    dtype: str | None = None

    def width(self, longest):
        return oracles.round_up(max(longest, self.pad_to), self.pad_multiple)


@dataclass(frozen=True)
class Packed:
    row_frames: int | None = None
    gap: int = 0
    split: bool = False
    aligned: bool = False
    fields: tuple | None = None
    position_ids: bool = False


@dataclass(frozen=True)
class Step:
    """A batch, whether planned or read."""

    rows: list
    shapes: dict
    repeated: bool


@dataclass(frozen=True)
class Case:
    corpora: list = field(repr=False)
    shapes: dict  # By sequence field: x, then y or z or both.
    rules: tuple = ()
    cutting: Chunks | Crops | None = None
    chunked: tuple = ("x",)
    packed: Packed | None = None
    speeds: tuple = ()
    filtered: bool = False
    weights: tuple = ()
    world_size: int = 1
    options: dict = field(default_factory=dict)  # Those that go to the dataset as they are.

    @property
    def kind(self):
        return self.corpora[0].kind

    @property
    def rate(self):
        return LABEL_RATE * self.kind.hop

    def hop(self, name):
        """Frames of the lead for each frame of a chunked field."""
        return self.kind.hop if name == "y" else 1

    def elements(self, name):
        return self.kind.width if name == "x" and not self.kind.codec else 1

    @cached_property
    def examples(self):
        return {example.key: example for corpus in self.corpora for example in corpus.examples}

    @cached_property
    def kept(self):
        if not self.filtered:
            return list(self.examples.values())
        return [one for one in self.examples.values() if one.number % 4 != 1 and one.length("x") != self.kind.hop]

    @property
    def unit(self):
        return max(map(self.hop, self.chunked))

    @property
    def hops(self):
        return {name: self.hop(name) for name in self.chunked}

    @property
    def packed_names(self):
        return list(self.packed.fields or self.shapes) if self.packed else []

    def rooms(self, example):
        """Those that give a crop: where each starts in the lead, and its frames in each chunked field."""
        rooms = []
        hop = self.kind.hop
        for low, high in example.regions if self.cutting.within else [(0, example.length("y"))]:
            frames = {
                name: min(high * hop // own, example.length(name)) - low * hop // own for name, own in self.hops.items()
            }
            if self.cutting.can_use(frames, self.hops, max(self.speeds or [1])):
                rooms.append((low * hop, frames))
        return rooms

    def room_of(self, example, start):
        """Where the room of a crop starts, and the frames that are left in it from the crop's start on."""
        ((low, frames),) = [(low, own) for low, own in self.rooms(example) if low <= start < low + own["x"]]
        return low, {name: frames[name] - (start - low) // hop for name, hop in self.hops.items()}

    def usable(self, example):
        return sum(frames["x"] for _, frames in self.rooms(example))

    def starts(self, example):
        """Where an example's rows start, without context. Crops are shown at their first place."""
        length = example.length("x")
        if isinstance(self.cutting, Chunks):
            return self.cutting.starts(length, self.unit)
        if isinstance(self.cutting, Crops):
            return [low for low, _ in self.rooms(example)[:1]] * self.cutting.number(self.usable(example))
        return [] if self.packed and self.packed.split and not length else [0]

    def span(self, example, name, start):
        """The frames of a field in the row whose lead starts at `start`. Context may lie outside the example."""
        if not self.cutting or name not in self.chunked:
            return range(example.length(name))
        low = start // self.hop(name)
        if isinstance(self.cutting, Crops):
            _, left = self.room_of(example, start)
            return range(low, low + self.cutting.taken(left, self.hops)[name])
        high = min(low + self.cutting.size // self.hop(name), example.length(name))
        if name == "x" and isinstance(self.cutting, Chunks):
            return range(low - self.cutting.left, high + self.cutting.right)
        return range(low, high)

    def length(self, name, span):
        """That of a row which takes this span."""
        if isinstance(self.cutting, Crops) and self.cutting.fills and name in self.chunked:
            return self.cutting.size // self.hop(name)
        return len(span)

    def row(self, example, start):
        spans = [self.span(example, name, start) for name in self.shapes]
        return Row(example.key, spans[0].start, tuple(map(self.length, self.shapes, spans)))

    @cached_property
    def rows(self):
        """Every row in stored order, at its own speed."""
        return [self.row(example, start) for example in self.kept for start in self.starts(example)]

    def fixed_counts(self):
        """What is left out whatever the limits and the epoch."""
        counts = Counter(where=len(self.examples) - len(self.kept))
        for example in self.kept:
            starts = self.starts(example)
            length = example.length("x")
            counts["too_short"] += not starts
            if isinstance(self.cutting, Crops):
                counts["frames_outside_chunks"] += length - min(len(starts) * self.cutting.size, self.usable(example))
            elif self.cutting:
                inside = set().union(*(range(start, min(start + self.cutting.size, length)) for start in starts))
                counts["frames_outside_chunks"] += length - len(inside)
        return +counts

    def sides(self, rows):
        """These rows as a padded batch."""
        sides = {}
        for at, (name, shape) in enumerate(self.shapes.items()):
            lens = [row.lens[at] for row in rows]
            sides[name] = Side(len(rows), shape.width(max(lens)), sum(lens), self.elements(name))
        return sides

    def fits(self, rows):
        sides = self.sides(rows)
        return all(rule.allows(sides) for rule in self.rules)

    def dataset(self, rank=0, **options):
        options = {**self.options, **_limit_options(self.rules), **options}
        if self.filtered:
            options["where"] = lambda table: (table["n"] % 4 != 1) & (table["x_lens"] != self.kind.hop)
        if self.speeds:
            options["transforms"] = [sb.Speed(self.speeds), *options.get("transforms", ())]
        if self.packed:
            options["packing"] = self._packing()
        if self.cutting:
            options["chunking"] = self._chunking()
        return sb.BatchDataset(self._sources(), self._fields(), rank=rank, world_size=self.world_size, **options)

    def _sources(self):
        if len(self.corpora) == 1:
            return self.corpora[0].folder
        weights = self.weights or [None] * len(self.corpora)
        return [sb.Source(own.folder, weight, name=own.kind.name) for own, weight in zip(self.corpora, weights)]

    def _fields(self):
        fields = {}
        for name, shape in self.shapes.items():
            given = {option: value for option, value in vars(shape).items() if value}
            fields[name] = sb.Audio(**given) if name == "x" and self.kind.codec else sb.Array(**given)
        return {**fields, "text": sb.Text(), "n": sb.Value()}

    def _in_each_field(self, frames):
        if self.chunked == tuple(self.shapes):
            return frames
        return {name: frames // self.hop(name) for name in self.chunked}

    def _packing(self):
        packed = self.packed
        names = self.packed_names
        is_plain = packed.aligned or "z" not in names or len(names) == 1  # Nothing tells the gap in z.
        return sb.Packing(**{**vars(packed), "gap": packed.gap if is_plain else {names[0]: packed.gap}})

    def _chunking(self):
        cutting = self.cutting
        size = self._in_each_field(cutting.size)
        if isinstance(cutting, Crops):
            options = {"count": cutting.count, "short": cutting.short, "within": "regions" if cutting.within else None}
            if cutting.in_seconds and isinstance(size, int):
                return sb.RandomCrop(seconds=size / self.rate, **options)
            return sb.RandomCrop(size, **options)
        step = self._in_each_field(cutting.step)
        context = (cutting.left, cutting.right)
        return sb.Chunking(size, step, tail=cutting.tail, min_size=cutting.min_size, context=context)

    def planned(self, plan):
        steps = []
        for keys, batch in zip(plan.keys, plan, strict=True):
            lens = zip(*(batch.lens[name].tolist() for name in self.shapes))
            rows = [Row(*row) for row in zip(keys, batch.starts.tolist(), lens, strict=True)]
            steps.append(Step(rows, batch.shapes, batch.repeated))
        return steps

    def step_of(self, batch):
        starts = batch["starts"].tolist() if "starts" in batch else [0] * len(batch["keys"])
        lens = zip(*(batch[f"{name}_lens"].tolist() for name in self.shapes))
        rows = [Row(*row) for row in zip(batch["keys"], starts, lens, strict=True)]
        (repeated,) = set(batch["repeated"].tolist())
        return Step(rows, {name: tuple(batch[name].shape) for name in self.shapes}, repeated)

    def epoch(self, epoch, workers=0):
        """The planned steps of each rank."""
        plans = (self.dataset(rank).plan(epoch, num_workers=workers) for rank in range(self.world_size))
        return [self.planned(plan) for plan in plans]


def _limit_options(rules):
    options = {"limits": []}
    for rule in rules:
        match rule:
            case oracles.MaxCuts(rows):
                options["max_cuts"] = rows
            case oracles.MaxFrames(caps):
                options["max_frames"] = caps
            case oracles.Duration(seconds, _, None):
                options["max_duration"] = float(seconds)
            case oracles.Duration(seconds, _, quadratic):
                options["limits"].append(sb.limits.Duration(float(seconds), quadratic=float(quadratic)))
            case oracles.Attention():
                options["limits"].append(rule.most_rows)
            case _:
                options["limits"].append(getattr(sb.limits, type(rule).__name__)(*vars(rule).values()))
    return options


def fresh_rows(ranks):
    """The rows that these lists of steps hold, without the marked repeats."""
    return [row for steps in ranks for step in steps if not step.repeated for row in step.rows]
