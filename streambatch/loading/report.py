"""What an epoch will hold, worked out from the index alone."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.corpus import Corpus
from streambatch.fields.base import Form
from streambatch.plan.batches import Job
from streambatch.plan.limits import Duration, Frames
from streambatch.plan.rows import by_axis
from streambatch.plan.schedule import Schedule
from streambatch.read.pad import Layout, batch_shape
from streambatch.read.share import layouts


@dataclass(frozen=True, repr=False)
class PlannedBatch:
    plan: "Plan"
    job: Job

    @cached_property
    def keys(self) -> list[str]:
        distinct, which = np.unique(self.job.rows.example, return_inverse=True)
        keys = self.plan.corpus.keys(distinct)
        return [keys[at] for at in which.tolist()]

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        recipe, fields = self.plan.schedule.recipe, self.plan.corpus.sequences
        placed = layouts(
            recipe, [field.pad_side for field in fields.values()], list(self.job.rows.length), self.job.line
        )
        return dict(zip(fields, placed, strict=True))

    @property
    def lens(self) -> dict[str, Ints]:
        return {name: layout.lens for name, layout in self.layouts.items()}

    @property
    def starts(self) -> Ints:
        grid = self.plan.schedule.recipe.grid
        return np.asarray(self.job.rows.start[grid.chunked[0] if grid else 0])

    @property
    def repeated(self) -> bool:
        return self.job.repeated

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        packing, shapes = self.plan.schedule.recipe.packing, {}
        for name, layout in self.layouts.items():
            frame = self.plan.form(name, int(self.job.rows.example[0])).shape
            shape = batch_shape(layout, frame, int(self.plan.corpus.sequences[name].channels_first and len(frame) > 0))
            shapes[name] = shape[1:] if packing and packing.row_frames is None else shape
        return shapes

    def __len__(self) -> int:
        return len(self.job)

    def __repr__(self) -> str:
        return f"PlannedBatch({len(self)} rows from {self.keys[0]!r}, shapes={self.shapes})"


class Plan(Sequence[PlannedBatch]):
    """One rank's batches in one epoch, in the order in which they come. Counts are over all ranks."""

    def __init__(
        self,
        corpus: Corpus,
        schedule: Schedule,
        epoch: int,
        steps: int,
        jobs: Callable[[], list[Job]],
        counts: Callable[[], Counter[str]],
    ) -> None:
        self.corpus, self.schedule, self.epoch, self.steps = corpus, schedule, epoch, steps
        self._jobs, self._counts = jobs, counts
        self._forms = {name: list(corpus.outputs(name)) or [Form()] for name in corpus.sequences}

    def form(self, name: str, example: int) -> Form:
        return self._forms[name][0] if len(self._forms[name]) == 1 else self.corpus.output_of(name, example)

    @cached_property
    def batches(self) -> list[PlannedBatch]:
        return [PlannedBatch(self, job) for job in self._jobs()]

    def __len__(self) -> int:
        return self.steps

    @overload
    def __getitem__(self, step: int) -> PlannedBatch: ...
    @overload
    def __getitem__(self, step: slice) -> list[PlannedBatch]: ...
    def __getitem__(self, step: int | slice) -> PlannedBatch | list[PlannedBatch]:
        return self.batches[step]

    def __iter__(self) -> Iterator[PlannedBatch]:
        return iter(self.batches)

    @property
    def keys(self) -> list[list[str]]:
        examples = np.concatenate([np.zeros(0, np.int64), *(batch.job.rows.example for batch in self)])
        distinct, which = np.unique(examples, return_inverse=True)
        keys = iter(np.array(self.corpus.keys(distinct), object)[which].tolist())
        return [[next(keys) for _ in range(len(batch))] for batch in self]

    @property
    def shapes(self) -> list[dict[str, tuple[int, ...]]]:
        return [batch.shapes for batch in self]

    @cached_property
    def _frames(self) -> dict[str, Ints]:
        """For each field and batch: its real frames, rows and width."""
        return {
            name: np.array(
                [(own.lens.sum(), own.rows, own.width) for batch in self for own in [batch.layouts[name]]], np.int64
            )
            .reshape(-1, 3)
            .T
            for name in self.corpus.sequences
        }

    @property
    def paddings(self) -> dict[str, float]:
        """The part of each field's frames that is padding."""
        return {
            name: 1 - max(int(real.sum()), 1) / max(int(rows @ width), 1)
            for name, (real, rows, width) in self._frames.items()
        }

    @property
    def padding(self) -> float:
        """The part of the lead's frames that is padding."""
        return next(iter(self.paddings.values()), 0.0)

    @property
    def fill(self) -> float | None:
        """Real frames as a part of what `max_frames` or `max_duration` allows, in the field that is fullest."""
        axes, used = self.schedule.recipe.axes, []
        for limit in self.schedule.budget.limits:
            if isinstance(limit, Frames):
                used += [
                    int(self._frames[axes[at].name][0].sum()) / cap
                    for at, cap in by_axis("max_frames", limit.max_frames, axes).items()
                ]
            elif isinstance(limit, Duration):
                used.append(self.hours * 3600 / limit.max_duration)
        return max(used) / max(self.steps, 1) if used else None

    @cached_property
    def _amounts(self) -> Ints:
        """For each source: rows, seconds and frames of the lead."""
        amounts = np.zeros((3, len(self.corpus.sources)))
        for rows in (batch.job.rows for batch in self):
            frames = rows.length[0] if len(rows.length) else np.zeros(len(rows))
            source = np.searchsorted(self.corpus.firsts, rows.example, "right") - 1
            for total, weights in zip(
                amounts, (None, frames / np.where(rows.rate > 0, rows.rate, np.inf), frames), strict=True
            ):
                total += np.bincount(source, weights, len(total))
        return amounts

    @property
    def hours(self) -> float:
        return float(self._amounts[1].sum() / 3600)

    @property
    def mix(self) -> dict[str, dict[str, float]]:
        """For each corpus: its real `share` of this rank's epoch, and the `passes` that all ranks make through it."""
        rows, seconds, frames = self._amounts
        amounts = (
            rows
            if self.schedule.recipe.weight_by == "examples" or not frames.any()
            else seconds
            if seconds.any()
            else frames
        )
        mix, part = self.schedule.planner.mix, self.steps / self.schedule.pass_steps if self.schedule.epoch_steps else 1
        return {
            source.name: {
                "share": float(amounts[at] / max(amounts.sum(), 1e-9)),
                "passes": (mix.laps[at] if mix else 1.0) * part,
                "rows": int(rows[at]),
                "hours": float(seconds[at] / 3600),
            }
            for at, source in enumerate(self.corpus.sources)
        }

    @cached_property
    def counts(self) -> dict[str, int]:
        """Rows left out or repeated, by reason."""
        return dict(self._counts())

    @property
    def dropped(self) -> dict[str, int]:
        return {reason: count for reason, count in self.counts.items() if reason != "repeated"}

    @property
    def repeated(self) -> int:
        return self.counts.get("repeated", 0)

    def worst(self) -> dict[str, PlannedBatch]:
        """The batches most likely to run out of memory, by what is extreme about them."""
        if not self.steps:
            return {}
        found = {"most rows": max(self, key=len)}
        for name, (_, rows, width) in self._frames.items():
            measures = {
                "most frames": rows * width,
                "longest row": width,
                "most attention": rows * width.astype(float) ** 2,
            }
            found |= {f"{what} of {name}": self[int(values.argmax())] for what, values in measures.items()}
        return found

    def batch_bytes(self) -> int:
        """The memory of the largest batch."""

        def size(batch: PlannedBatch) -> int:
            return sum(
                math.prod(shape) * np.dtype(self._forms[name][0].dtype or "f4").itemsize
                for name, shape in batch.shapes.items()
            )

        return max(map(size, self.worst().values()), default=0)

    def summary(self) -> dict[str, Any]:
        """The figures above, as JSON data."""
        rows = [len(batch) for batch in self] or [0]
        return {
            "epoch": self.epoch,
            "steps": self.steps,
            "world_size": self.schedule.budget.world_size,
            "hours": self.hours,
            "rows": {"min": min(rows), "mean": sum(rows) / len(rows), "max": max(rows)},
            "padding": self.paddings,
            "fill": self.fill,
            "worst": {what: batch.shapes for what, batch in self.worst().items()},
            "dropped": self.dropped,
            "repeated": self.repeated,
            "mix": self.mix,
            "batch_bytes": self.batch_bytes(),
            "window_bytes": self.schedule.planner.window_bytes,
        }

    def __repr__(self) -> str:
        fill = "" if self.fill is None else f", fill={self.fill:.1%}"
        return (
            f"Plan(epoch={self.epoch}, steps={self.steps}, padding={self.padding:.1%}{fill}, dropped={self.dropped}, "
            f"repeated={self.repeated})"
        )
