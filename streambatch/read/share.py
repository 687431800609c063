"""One reader's share of a window: its batches, resolved against the shards."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from streambatch.arrays import Ints
from streambatch.augment.transform import Transform
from streambatch.corpus.cells import Cells
from streambatch.corpus.corpus import Examples
from streambatch.corpus.originals import Originals
from streambatch.corpus.selection import mixed_forms
from streambatch.errors import Error, ExampleError
from streambatch.fields.base import Form, SequenceField
from streambatch.fields.entries import stack_values
from streambatch.fields.supervisions import cropped, moved
from streambatch.plan.batches import Job
from streambatch.plan.integers import edges_of
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import Rows
from streambatch.read.batch import Batch
from streambatch.read.draft import Draft
from streambatch.read.failures import Failures, RowError
from streambatch.read.pad import Layout, batch_shape, check_pad_value, common_form
from streambatch.read.slots import Pool
from streambatch.read.track import Track
from streambatch.read.transforming import Transforming
from streambatch.storage.buffer import Buffer
from streambatch.storage.checksums import damaged
from streambatch.storage.files import File

_CACHE_LINE = 64


@dataclass(frozen=True)
class Assignment:
    """The batches that one reader serves from one window."""

    examples: Examples
    recipe: Recipe
    transforms: Sequence[Transform]
    jobs: list[Job]
    seed: int  # For the transforms.
    neighbours: Callable[[Job], Iterator[Job]]  # Where to find a row to repeat if a job loses all of its own.


def layouts(recipe: Recipe, sides: Sequence[str], lens: Sequence[Ints], line: Ints | None) -> list[Layout]:
    if recipe.packing is None or line is None:
        return [Layout.padded(*each) for each in zip(lens, recipe.axes, sides, strict=True)]
    row, offsets = recipe.packing.layout(np.stack(lens), line)
    return [Layout.packed(own, axis, row, offset) for own, axis, offset in zip(lens, recipe.axes, offsets, strict=True)]


def _tensors(value: Any) -> Any:
    if isinstance(value, list) and np.ndarray in map(type, value):
        return [_tensors(inner) for inner in value]
    return torch.from_numpy(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" else value


def _each(function: Callable[[Any], Any], items: list[Any], rows: Ints, failures: Failures) -> list[Any]:
    """What `function` gives for each row's item, or None where it fails."""
    results = []
    for row, item in zip(rows.tolist(), items, strict=True):
        try:
            results.append(function(item))
        except Error as error:
            failures.add(row, error)
            results.append(None)
    return results


def _segments_by_row(column: list[Any], lead: Layout, job: Job) -> list[list[Any]]:
    by_row: list[list[Any]] = [[] for _ in range(lead.rows)]
    shifts = (lead.offset / job.rows.rate).tolist()
    for segments, row, shift in zip(column, lead.row.tolist(), shifts, strict=True):
        by_row[row] += moved(segments or [], shift=shift)
    return by_row


class Share:
    def __init__(self, assignment: Assignment, *, provenance: bool) -> None:
        self.assignment, self._provenance = assignment, provenance
        examples, recipe, jobs = assignment.examples, assignment.recipe, assignment.jobs
        self.rows = rows = Rows.join([job.rows for job in jobs])
        self.edges = edges_of(np.array([len(job) for job in jobs]))
        turn = np.repeat(np.arange(len(jobs)), np.diff(self.edges))
        distinct, self._which = np.unique(rows.example, return_inverse=True)
        self._keys = examples.keys(distinct)
        self._tags = examples.tags(distinct)
        self._cells = {name: Cells(examples.find(name, distinct), len(distinct)) for name in examples.fields}
        self._sequences = {name: field for name, field in examples.fields.items() if isinstance(field, SequenceField)}
        self._transforming = Transforming(assignment.transforms, recipe, examples.fields, assignment.seed)
        self._tracks: dict[str, Track] = {}
        for at, axis in enumerate(recipe.axes):
            grid, waveform = recipe.grid, self._transforming.wants_waveform(axis)
            reach = (
                int((grid.size + grid.left + grid.right)[grid.chunked.index(at), 0])
                if grid and not grid.crops and at in grid.chunked
                else 0
            )
            self._tracks[axis.name] = Track(
                self._cells[axis.name],
                axis,
                self._which,
                rows.start[at],
                rows.size[at],
                turn,
                reach=reach,
                waveform=waveform,
            )
        self.buffer = Buffer()
        others = [cells for name, cells in self._cells.items() if name not in self._tracks]
        # Reading only text from afar needs no request, and verifying it would take one for each example.
        found = (own for cells in self._cells.values() for own in cells.found)
        self._originals = Originals(
            found, len(distinct), verify_remote=any(cells.payload for cells in self._cells.values())
        )
        self._originals.want(self.buffer, self._which, turn)
        for track in self._tracks.values():
            track.want(self.buffer)
        for cells in others:
            cells.want(self.buffer, self._which, turn)
        for track in self._tracks.values():
            track.connect(self.buffer)
        for cells in others:
            cells.connect(self.buffer)
        self._originals.connect(self.buffer)
        self.heavy = any(track.heavy for track in self._tracks.values()) or any(cells.payload for cells in others)

    @property
    def decodes(self) -> bool:
        return not all(track.copies for track in self._tracks.values())

    def describe(self, row: int) -> str:
        return self.assignment.examples.describe(int(self.rows.example[row]))

    def explained(self, failure: RowError) -> Error:
        """Its error, with the shard and the key."""
        return type(failure.error)(f"{self.describe(failure.row)}: {failure.error}")

    def _column(self, name: str, rows: Ints, failures: Failures) -> list[Any]:
        """A field or tag that has no time axis, row by row."""
        which = self._which[rows].tolist()
        column = _each(self._cells[name].value, which, rows, failures) if name in self._cells else [None] * len(rows)
        if tags := self._tags.get(name):
            column = [value if tags[at] is None else tags[at] for at, value in zip(which, column, strict=True)]
        entry = self.assignment.examples.entries.get(name)
        if entry is None or entry.takes_as_they_are(column):
            return column
        return _each(entry.value, column, rows, failures)

    def _cropped(self, column: list[Any], rows: Ints) -> list[Any]:
        start = self.rows.start[0, rows]
        rate = self.rows.rate[rows]
        lows = (start / rate).tolist()
        highs = ((start + self.rows.size[0, rows]) / rate).tolist()
        return [cropped(segments or [], low, high) for segments, low, high in zip(column, lows, highs, strict=True)]

    def _values(self, rows: Ints, failures: Failures) -> dict[str, list[Any]]:
        fields = self.assignment.examples.fields
        values = {}
        for name in {**fields, **self._tags}:
            if name not in self._tracks:
                values[name] = self._column(name, rows, failures)
                if name in fields and fields[name].timed and self._spans_parts:
                    values[name] = self._cropped(values[name], rows)
        return values

    @property
    def _spans_parts(self) -> bool:
        recipe = self.assignment.recipe
        return bool(recipe.grid or (recipe.packing and recipe.packing.split))

    def _output(self, name: str, rows: Ints) -> Form:
        forms = self._tracks[name].forms(rows)
        if len(forms) > 1:
            one, other = ((self.describe(int(rows[place])), form) for form, place in list(forms.items())[:2])
            raise mixed_forms(name, self._sequences[name], one, other)
        return next(iter(forms), None) or self._tracks[name].output or self._sequences[name].output(Form())

    def _row_from(self, file: File, rows: Ints) -> int:
        """A row that is read from this file, if possible among `rows`."""
        places = [
            found.places
            for cells in self._cells.values()
            for found in cells.found
            if found.indexed.shard.data(found.indexed.base) is file
        ]
        candidates = np.concatenate([rows, np.arange(len(self.rows))])
        return int(candidates[np.isin(self._which[candidates], np.concatenate(places))][0])

    def _check_files(self, turn: int, rows: Ints) -> None:
        """Makes sure that no shard was rewritten while these rows were read from it."""
        for file in self.buffer.files(turn):
            try:
                file.check()
            except Error as error:
                raise RowError(self._row_from(file, rows), error) from None

    def _check_originals(self, turn: int, rows: Ints, failures: Failures) -> None:
        try:
            places = list(self._originals.damaged(self._which[rows]))
        except Error as error:
            self._check_files(turn, rows)
            raise RowError(int(rows[0]), error) from None
        for place in places:
            failures.add(int(rows[place]), damaged())

    def batch(self, turn: int, pool: Pool, failures: Failures) -> Batch | None:
        """The batch of this turn without the rows that `failures` takes, or None if that leaves none.

        Raises RowError for any other row that cannot be read.
        """
        rows = np.arange(self.edges[turn], self.edges[turn + 1])
        try:
            batch = self._batch(turn, rows, pool, failures)
        except RowError as failure:
            if isinstance(failure.error, ExampleError):  # It may only seem bad, because its shard was rewritten.
                self._check_files(turn, rows)
            raise
        self._check_files(turn, rows)
        return batch

    def _batch(self, turn: int, rows: Ints, pool: Pool, failures: Failures) -> Batch | None:
        job = self.assignment.jobs[turn]
        keys = list(map(self._keys.__getitem__, self._which[rows].tolist()))
        self._check_originals(turn, rows, failures)
        draft = Draft(job, rows, keys, dict(zip(self._tracks, job.rows.length, strict=True)))
        draft.values = self._values(rows, failures)
        outputs = {name: self._output(name, rows) for name in self._tracks}
        for name, track in self._tracks.items():
            if self._transforming.active or not outputs[name].dtype:
                draft.arrays[name] = track.arrays(rows, outputs[name], failures)
        draft = stored = draft.without(failures.errors)
        if draft and self._transforming.active:
            draft = self._transforming.run(draft, outputs, self.describe, failures)
        if not draft:
            return None
        placed = self._layouts(draft)
        known = len(failures.errors)
        padded = self._fill(draft, placed, outputs, pool, failures)
        if len(failures.errors) > known:  # The sound rows move up, with no second decoding.
            draft.arrays = {name: placed[name].views(self._by_time(name, out)) for name, out in padded.items()}
            draft = draft.without(failures.errors)
            if not draft:
                return None
            placed = self._layouts(draft)
            padded = self._fill(draft, placed, outputs, pool, failures)
        stored = stored.without(failures.errors) if self._transforming.active else draft
        try:
            return self._collated(draft, padded, placed, stored.values)
        except ExampleError as error:  # From a user's collate or batch transform, which no one row can be blamed for.
            for row in draft.rows.tolist():
                failures.add(row, error)
            return None

    def _layouts(self, draft: Draft) -> dict[str, Layout]:
        extents = [
            np.array([len(array) for array in draft.arrays[name]]) if name in draft.arrays else draft.lens[name]
            for name in self._tracks
        ]
        sides = [field.pad_side for field in self._sequences.values()]
        return dict(zip(self._tracks, layouts(self.assignment.recipe, sides, extents, draft.job.line), strict=True))

    def _by_time(self, name: str, out: Ints) -> Ints:
        """A view of a padded field that is (rows, width, ...)."""
        return out.swapaxes(1, 2) if self._sequences[name].channels_first and out.ndim > 2 else out

    def _allocated(
        self, draft: Draft, placed: dict[str, Layout], outputs: dict[str, Form], pool: Pool
    ) -> dict[str, Ints]:
        """Uninitialised arrays for all sequence fields, in one slot."""
        places = {}
        end = 0
        for name, layout in placed.items():
            if name in draft.arrays:
                dtype, frame = common_form(draft.arrays[name], repr(name))
            else:
                dtype = np.dtype(outputs[name].dtype)
                frame = outputs[name].shape
            time_axis = int(self._sequences[name].channels_first and len(frame) > 0)
            shape = batch_shape(layout, frame, time_axis)
            places[name] = (shape, dtype, end)
            end += (dtype.itemsize * math.prod(shape) // _CACHE_LINE + 1) * _CACHE_LINE
        memory = pool.take(end)
        return {
            name: memory[start : start + dtype.itemsize * math.prod(shape)].view(dtype).reshape(shape)
            for name, (shape, dtype, start) in places.items()
        }

    def _fill(
        self, draft: Draft, placed: dict[str, Layout], outputs: dict[str, Form], pool: Pool, failures: Failures
    ) -> dict[str, Ints]:
        padded = self._allocated(draft, placed, outputs, pool)
        for name, out in padded.items():
            pad = self._sequences[name].pad_value
            if name in draft.arrays:
                check_pad_value(pad, out.dtype, repr(name))
                placed[name].write(draft.arrays[name], self._by_time(name, out), pad)
            else:
                self._tracks[name].fill(draft.rows, self._by_time(name, out), placed[name], pad, failures)
        return padded

    def _collated(
        self, draft: Draft, padded: dict[str, Ints], placed: dict[str, Layout], stored: dict[str, list[Any]]
    ) -> Batch:
        """`stored` are the values as they were before the transforms."""
        packing = self.assignment.recipe.packing
        fields = self.assignment.examples.fields
        lead = next(iter(placed.values()), None)
        batch = Batch(keys=draft.keys)
        for name, out in padded.items():
            batch[name] = torch.from_numpy(out[0] if packing and packing.row_frames is None else out)
            batch[f"{name}_lens"] = torch.from_numpy(draft.lens[name].copy())
        for name, column in draft.values.items():
            if name in fields and fields[name].timed and lead is not None:
                batch[name] = _segments_by_row(column, lead, draft.job)
                continue
            collated = self._collated_values(name, column, stored.get(name, column))
            if name not in stored and isinstance(collated, list) and isinstance(column[0], np.ndarray):
                batch.update(self._transforming.pad_new(name, column))
            else:
                batch[name] = _tensors(collated)
        self._describe_pieces(batch, draft.job, placed)
        return self._transforming.finish(batch, draft.job)

    def _collated_values(self, name: str, column: list[Any], stored: list[Any]) -> Any:
        examples = self.assignment.examples
        entry = examples.entries.get(name)
        if entry and column is not stored:  # A transform may have given values a type that the entry does not know.
            changed = (new for new, old in zip(column, stored, strict=True) if new is not old)
            entry = entry if all(map(entry.has_form_of, changed)) else None
        if entry:
            return entry.collate(column)
        return examples.fields[name].collate(column) if name in examples.fields else stack_values(column)

    def _describe_pieces(self, batch: Batch, job: Job, placed: dict[str, Layout]) -> None:
        recipe, rows = self.assignment.recipe, job.rows
        if self._spans_parts:
            batch["starts"] = torch.from_numpy(rows.start[recipe.grid.chunked[0] if recipe.grid else 0].copy())
        batch["repeated"] = torch.from_numpy(np.full(len(job), job.repeated))
        if recipe.packing:
            for name, layout in placed.items():
                batch[f"{name}_offsets"] = torch.from_numpy(layout.offset.copy())
                batch[f"{name}_cu_seqlens"] = torch.from_numpy(edges_of(layout.lens).astype(np.int32))
            lead = recipe.axes[0].name
            batch["cu_seqlens"] = batch[f"{lead}_cu_seqlens"]
            if recipe.packing.row_frames is not None:
                batch["rows"] = torch.from_numpy(placed[lead].row)
        if self._provenance:
            batch["pieces"] = {
                name: {
                    "start": _tensors(start.copy()),
                    "stop": _tensors(start + size),
                    "row": _tensors(layout.row.copy()),
                    "offset": _tensors(layout.offset.copy()),
                }
                for (name, layout), start, size in zip(placed.items(), rows.start, rows.size, strict=True)
            }
