"""Takes a window's rows through the transforms and derived fields, stage by stage."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from streambatch.arrays import Ints
from streambatch.augment.clips import Lot, RowClips, Wish
from streambatch.augment.example import Example
from streambatch.augment.running import run_transform
from streambatch.augment.transform import Transform
from streambatch.errors import Error, ExampleError, OptionError, StaleLengthError
from streambatch.fields.audio import Audio
from streambatch.fields.base import Field
from streambatch.formats.refs import Form
from streambatch.plan.integers import draw, seed_of
from streambatch.plan.jobs import Job
from streambatch.plan.rows import Axis, Rows
from streambatch.read.assembly import layouts
from streambatch.read.batch import Batch
from streambatch.read.deriving import Deriver
from streambatch.read.draft import Draft
from streambatch.read.failures import Failures
from streambatch.read.harvest import Harvest, plain
from streambatch.read.setup import Setup


def _generator(seed: int, tag: int, start: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(seed << 128 | tag << 64 | start % 2**64))


def _needs_waveform(field: Field) -> bool:
    return isinstance(field, Audio) and field.needs_waveform


class Stages:
    """Each source's own transforms run before the shared ones."""

    def __init__(self, setup: Setup) -> None:
        corpus = setup.corpus
        self._setup = setup
        self._recipe = setup.recipe
        self._fields = corpus.sequences
        self._timed = [name for name, field in corpus.fields.items() if field.timed]
        self._chains = [[*own, *setup.transforms] for own in setup.own_transforms]  # By source.
        self._stages = {transform.stage for transform in itertools.chain(*self._chains)}
        self._fills_padding = any(transform.fills_padding for transform in itertools.chain(*self._chains))
        self._has_transforms = not self._stages <= {"batch"}
        self._derivers = []
        if corpus.derives:
            self._derivers = [Deriver(own.fields, self._recipe, self._stages) for own in corpus.sources]
        taken = {name for deriver in self._derivers for name in deriver.taken}
        taken.update(name for name, field in self._fields.items() if _needs_waveform(field))
        self._draws = self._has_transforms or any(map(_needs_waveform, self._fields.values()))
        self._draws |= any(deriver.is_random for deriver in self._derivers)
        # The sequences that pass through examples. All others go straight into the batch.
        self.carried = [axis for axis in self._recipe.axes if self._has_transforms or axis.name in taken]
        self.change_examples = self._has_transforms or bool(self.carried)

    def wants_waveform(self, axis: Axis) -> bool:
        return axis.audio and ("waveform" in self._stages or _needs_waveform(self._fields[axis.name]))

    def _sources(self, rows: Rows) -> Ints:
        return np.searchsorted(self._setup.corpus.firsts, rows.example, "right") - 1

    def _starts(self, rows: Rows) -> Ints:
        """They tell apart the pieces that packing makes of one row."""
        return rows.start[0] if self._recipe.axes else np.zeros(len(rows), np.int64)

    def _ids(self, rows: Rows) -> Ints:
        """Two draws make up each, since 32 bits would give some rows of a large corpus the same."""
        high = draw(seed_of(self._setup.seed, "row"), rows.tag) >> 1
        low = draw(seed_of(self._setup.seed, "piece"), rows.tag + high * self._starts(rows))
        return np.asarray(high << 32 | low)

    def _room(self, job: Job) -> dict[str, Ints]:
        """For each sequence, each row's frames up to the batch's width, or with packing up to the next piece."""
        pairs = zip(self._recipe.axes, job.rows.length, strict=True)
        room = {axis.name: np.full(len(job), axis.padded(own.max())) for axis, own in pairs}
        if self._recipe.packing and self._fills_padding:
            placed = layouts(self._recipe, self._fields, list(job.rows.length), job)
            room |= {name: layout.room for name, layout in placed.items()}
        return room

    def wishes(self, rows: Rows, jobs: Sequence[Job]) -> Iterator[Wish]:
        """The clips that the transforms will need for the rows of these jobs."""
        if not self._has_transforms:
            return
        names = [axis.name for axis in self._recipe.axes]
        frames = dict(zip(names, np.maximum(rows.size, rows.length), strict=True))
        room = frames
        if self._fills_padding:
            rooms = list(map(self._room, jobs))
            room = {name: np.maximum(np.concatenate([own[name] for own in rooms]), frames[name]) for name in names}
        lot = Lot(rows=np.arange(len(rows)), ids=self._ids(rows), example=rows.example, frames=frames, room=room)
        for transform in self._setup.transforms:
            yield from transform.wishes(lot)
        sources = self._sources(rows)
        for source, transforms in enumerate(self._setup.own_transforms):
            for transform in transforms:
                yield from transform.wishes(lot[sources == source])

    def _example(self, draft: Draft, at: int, outputs: Mapping[str, Form], room: Mapping[str, Ints]) -> Example:
        example = Example({"key": draft.keys[at], **{name: column[at] for name, column in draft.values.items()}})
        example.speed = int(draft.job.rows.speed[at])
        example.crop = self._recipe.crop_samples
        example.timed = self._timed
        example.time_last = [name for name, field in self._fields.items() if field.channels_first]
        for axis in self.carried:
            name = axis.name
            wave = self.wants_waveform(axis)
            frames = room[name].item(at)
            example.rates[name] = outputs[name].rate if wave else axis.rate or outputs[name].rate
            example.room[name] = axis.samples(frames) if wave else frames
            if wave or (axis.audio and axis.hop == 1):
                example.waveforms.append(name)
            if name in draft.arrays:  # A derived field comes later.
                example.set_frames(name, draft.arrays[name][at])
        return example

    def _extract(self, example: Example, axis: Axis, width: int, rng: np.random.Generator | None) -> None:
        name = axis.name
        field = self._fields[name]
        assert isinstance(field, Audio)
        waveform = np.asarray(plain(example[name]), np.float32)
        if waveform.ndim != 1:
            raise OptionError(
                f"Features need a mono waveform, but a transform left {name!r} with shape {waveform.shape}."
            )
        features = field.features(waveform, int(example.rates[name]), width, rng)
        if name in example.lens or field.whole_rows:
            example.lens[name] = axis.frames(example.lens.get(name, len(waveform)))
        example.set_frames(name, features)
        example.rates[name] /= axis.hop
        example.room[name] = axis.frames(example.room[name])
        example.waveforms.remove(name)

    def _transform(self, example: Example, rows: Rows, at: int, source: int, widths: Mapping[str, int]) -> None:
        rng: Any = None
        if self._draws:
            rng = _generator(self._setup.seed, rows.tag.item(at), self._starts(rows).item(at))
        transforms = self._chains[source]
        _run_stage("waveform", transforms, example, rng)
        for axis in self.carried:
            if axis.hop > 1 and self.wants_waveform(axis):
                self._extract(example, axis, widths[axis.name], rng)
        if self._derivers:
            self._derivers[source].derive(example, rows, at, rng)
        _run_stage("features", transforms, example, rng)

    def run(
        self, draft: Draft, outputs: Mapping[str, Form], clips: Callable[[int], RowClips], failures: Failures
    ) -> Draft:
        """What becomes of the rows that are not rejected. `clips` takes a row of the window."""
        rows = draft.job.rows
        room = self._room(draft.job)
        widths = {axis.name: int(axis.padded(draft.lens[axis.name].max())) for axis in self.carried}
        harvest = Harvest(self._setup, draft, self.carried, outputs, widths)
        columns = (draft.rows, self._sources(rows), self._ids(rows))
        for at, (row, source, number) in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
            example = self._example(draft, at, outputs, room)
            example.id = number
            example.clips = clips(row)
            try:
                self._transform(example, rows, at, source, widths)
                harvest.take(example, at, self._chains[source])
            except Error as error:
                if isinstance(error, StaleLengthError):
                    self._setup.corpus.report_stale_length(int(rows.example[at]))
                failures.add(row, error)
        return harvest.draft(draft.without(failures.errors))

    def finish(self, batch: Batch, job: Job) -> Batch:
        """Runs the batch transforms."""
        if "batch" not in self._stages:
            return batch
        rng = _generator(self._setup.seed + 1, job.rows.tag.item(0), self._starts(job.rows).item(0))
        first = batch["keys"][0]
        try:
            _run_stage("batch", self._setup.transforms, batch, rng)
        except ExampleError:
            raise
        except Error as error:
            raise type(error)(f"The batch with {first!r}: {error}") from error
        return batch


def _run_stage(stage: str, transforms: Sequence[Transform], given: dict[str, Any], rng: np.random.Generator) -> None:
    for transform in transforms:
        if transform.stage == stage:
            run_transform(transform, given, rng)
