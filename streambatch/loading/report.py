"""What an epoch will hold, worked out from the index alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import numpy as np

from streambatch.arrays import Floats, Ints
from streambatch.fields.derived import Derived
from streambatch.formats.refs import Form
from streambatch.loading import figures
from streambatch.loading.indexed import IndexedSupply
from streambatch.plan.jobs import Job
from streambatch.plan.rows import Rows
from streambatch.plan.sizing import Sizing
from streambatch.read.pad import Layout, batch_shape

_HOUR = 3600


@dataclass(frozen=True)
class _Sizes:
    """Of one field, in each batch."""

    real: Ints  # The frames that are no padding.
    rows: Ints
    width: Ints


@dataclass(frozen=True)
class _Amounts:
    """Of each source. Time is that of the lead."""

    rows: Floats
    seconds: Floats
    weighed: Floats  # As weights count them.


class PlannedBatch:
    """One batch of a `Plan`."""

    def __init__(self, plan: "Plan", job: Job) -> None:
        self._plan = plan
        self._job = job

    @cached_property
    def _layouts(self) -> dict[str, Layout]:
        return self._plan._supply.layouts(self._job)

    @cached_property
    def keys(self) -> list[str]:
        return self._plan._keys_of(self._job.rows.example)

    @property
    def lens(self) -> dict[str, Ints]:
        return {name: layout.lens for name, layout in self._layouts.items()}

    @property
    def starts(self) -> Ints:
        starts: Ints = self._job.rows.start[self._plan._supply.recipe.starts_axis]
        return starts

    @property
    def repeated(self) -> bool:
        return self._job.repeated

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        supply = self._plan._supply
        shapes = {}
        for name, layout in self._layouts.items():
            frame = self._plan._form(name, int(self._job.rows.example[0])).shape
            shape = batch_shape(layout, frame, supply.corpus.sequences[name].time_axis(frame))
            shapes[name] = shape[1:] if supply.recipe.is_flat and supply.recipe.packs(name) else shape
        return shapes

    def __len__(self) -> int:
        return len(self._job)

    def __repr__(self) -> str:
        return f"PlannedBatch({len(self)} rows from {self.keys[0]!r}, shapes={self.shapes})"


class Plan(Sequence[PlannedBatch]):
    """One rank's batches in one epoch, in the order in which they come. `dataset.plan()` makes it.

    Each batch has `keys`, `shapes`, `lens`, `starts` and `repeated`. `dropped` and `repeated` count over all ranks.
    """

    def __init__(self, supply: IndexedSupply, epoch: int, workers: int) -> None:
        self._supply = supply
        self._workers = workers
        self._start = supply.start(epoch, workers)
        shown = [name for name, field in supply.corpus.sequences.items() if not field.hidden]
        self._forms = {name: list(supply.corpus.outputs(name)) or [Form()] for name in shown}
        self.epoch = epoch
        self.steps = supply.left(self._start, workers)

    def _form(self, name: str, example: int) -> Form:
        if isinstance(self._supply.corpus.fields[name], Derived):
            return self._supply.frame_of(name)
        if len(self._forms[name]) == 1:
            return self._forms[name][0]
        return self._supply.corpus.output_of(name, example)

    def _keys_of(self, examples: Ints) -> list[str]:
        distinct, which = np.unique(examples, return_inverse=True)
        keys = self._supply.corpus.keys(distinct)
        return [keys[at] for at in which.tolist()]

    @cached_property
    def _batches(self) -> list[PlannedBatch]:
        return [PlannedBatch(self, job) for job in self._supply.jobs(self._start, self._workers)]

    def __len__(self) -> int:
        return self.steps

    @overload
    def __getitem__(self, step: int) -> PlannedBatch: ...
    @overload
    def __getitem__(self, step: slice) -> list[PlannedBatch]: ...
    def __getitem__(self, step: int | slice) -> PlannedBatch | list[PlannedBatch]:
        return self._batches[step]

    def __iter__(self) -> Iterator[PlannedBatch]:
        return iter(self._batches)

    @property
    def keys(self) -> list[list[str]]:
        if not self.steps:
            return []
        keys = iter(self._keys_of(np.concatenate([batch._job.rows.example for batch in self])))
        return [[next(keys) for _ in range(len(batch))] for batch in self]

    @property
    def shapes(self) -> list[dict[str, tuple[int, ...]]]:
        return [batch.shapes for batch in self]

    @cached_property
    def _sizes(self) -> dict[str, _Sizes]:
        sizes = {}
        for name in self._forms:
            layouts = [batch._layouts[name] for batch in self]
            sizes[name] = _Sizes(
                real=np.array([layout.lens.sum() for layout in layouts], np.int64),
                rows=np.array([layout.rows for layout in layouts], np.int64),
                width=np.array([layout.width for layout in layouts], np.int64),
            )
        return sizes

    @property
    def paddings(self) -> dict[str, float]:
        """The part of each field's frames that is padding."""
        paddings = {}
        for name, sizes in self._sizes.items():
            real = max(int(sizes.real.sum()), 1)
            padded = max(int(sizes.rows @ sizes.width), 1)
            paddings[name] = 1 - real / padded
        return paddings

    @property
    def padding(self) -> float:
        """The part of the lead's frames that is padding."""
        return next(iter(self.paddings.values()), 0.0)

    @cached_property
    def _rows(self) -> Rows:
        return Rows.join([batch._job.rows for batch in self])

    @property
    def fill(self) -> float:
        """What batches hold, as a part of what the fullest limit allows: real frames, or rows for a limit on those."""
        if not self.steps:
            return 0.0
        recipe = self._supply.recipe
        sizes = list(self._sizes.values())
        has_lines = recipe.packing is not None and not recipe.is_flat
        width = np.ones((len(recipe.axes), self.steps), np.int64)
        for at, own in enumerate(sizes):  # Hidden axes come last.
            width[at] = own.width
        shapes = figures.Shapes(
            rows=sizes[0].rows if has_lines else np.array(list(map(len, self))),
            width=width,
            rate=np.array([batch._job.rows.rate[0] for batch in self]),
        )
        fill = figures.fill(self._supply.config.budget.limits, recipe, self._rows, shapes)
        return 1 - self.padding if fill is None else fill

    @property
    def variety(self) -> float:
        """How many parts of the stored order a batch draws on, where 1 is as many as under a global shuffle."""
        if not self.steps:
            return 1.0
        return figures.variety(self._rows.example, np.array(list(map(len, self))), len(self._supply.corpus))

    @cached_property
    def _amounts(self) -> _Amounts:
        corpus = self._supply.corpus
        count = len(corpus.sources)
        if not self.steps:
            return _Amounts(*np.zeros((3, count)))
        rows = self._rows
        source = np.searchsorted(corpus.firsts, rows.example, "right") - 1
        frames = rows.length[0] if len(rows.length) else np.zeros(len(rows))
        seconds = frames / np.where(rows.rate > 0, rows.rate, np.inf)
        weight_by = self._supply.recipe.weight_by
        timed = rows.amounts(weight_by)[~rows.lack_lead(weight_by)]
        amounts = rows.weighed(weight_by, usual=timed.mean() if len(timed) else 1)
        sums = [np.bincount(source, own, count) for own in (np.ones(len(rows)), seconds, amounts)]
        return _Amounts(*np.array(sums, float))

    @property
    def hours(self) -> float:
        return float(self._amounts.seconds.sum() / _HOUR)

    @property
    def mix(self) -> dict[str, dict[str, float]]:
        """For each corpus: its real `share` of this rank's epoch, and the `passes` that all ranks make through it."""
        amounts = self._amounts
        laps = self._supply.schedule.laps(self._start, self._workers)
        mix = {}
        for at, source in enumerate(self._supply.corpus.sources):
            mix[source.name] = {
                "share": float(amounts.weighed[at] / max(amounts.weighed.sum(), 1)),
                "passes": laps[at],
                "rows": int(amounts.rows[at]),
                "hours": float(amounts.seconds[at] / _HOUR),
            }
        return mix

    @cached_property
    def _counts(self) -> dict[str, int]:
        return dict(self._supply.counts(self._start, self._workers))

    @property
    def dropped(self) -> dict[str, int]:
        """Rows left out, by reason."""
        return {reason: count for reason, count in self._counts.items() if reason != "repeated"}

    @property
    def repeated(self) -> int:
        """Rows repeated to fill a step."""
        return self._counts.get("repeated", 0)

    def _worst(self) -> dict[str, PlannedBatch]:
        """The batches most likely to run out of memory, by what is extreme about them."""
        if not self.steps:
            return {}
        found = {"most rows": max(self, key=len)}
        for name, sizes in self._sizes.items():
            measures = {
                "most frames": sizes.rows * sizes.width,
                "longest row": sizes.width,
                "most attention": sizes.rows * sizes.width.astype(float) ** 2,
            }
            for what, values in measures.items():
                found[f"{what} of {name}"] = self[int(values.argmax())]
        return found

    def _bytes_of(self, batch: PlannedBatch) -> int:
        total = 0
        for name, shape in batch.shapes.items():
            dtype = np.dtype(self._forms[name][0].dtype or np.float32)
            total += math.prod(shape) * dtype.itemsize
        return total

    def summary(self) -> dict[str, Any]:
        """The figures above, as JSON data."""
        rows = [len(batch) for batch in self] or [0]
        worst = self._worst()
        return {
            "epoch": self.epoch,
            "steps": self.steps,
            "world_size": self._supply.config.budget.world_size,
            "hours": self.hours,
            "rows": {"min": min(rows), "mean": sum(rows) / len(rows), "max": max(rows)},
            "padding": self.paddings,
            "fill": self.fill,
            "variety": self.variety,
            "worst": {what: batch.shapes for what, batch in worst.items()},
            "dropped": self.dropped,
            "repeated": self.repeated,
            "mix": self.mix,
            "batch_bytes": max(map(self._bytes_of, worst.values()), default=0),
            "window_bytes": plan_sizing(self).window_bytes,
        }

    def __repr__(self) -> str:
        return (
            f"Plan(epoch={self.epoch}, steps={self.steps}, padding={self.padding:.1%}, fill={self.fill:.1%}, "
            f"dropped={self.dropped}, repeated={self.repeated})"
        )


def plan_sizing(plan: Plan) -> Sizing:
    return plan._supply.pass_at(plan._start, plan._workers).sizing


def worst_jobs(plan: Plan) -> dict[str, Job]:
    return {what: batch._job for what, batch in plan._worst().items()}


def field_layouts(plan: Plan, name: str) -> list[Layout]:
    return [batch._layouts[name] for batch in plan]
