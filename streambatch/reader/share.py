"""One reader's share of a window: its batches, resolved against the shards."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from streambatch.augment.transform import Transform
from streambatch.collate.batch import Batch
from streambatch.collate.pad import Layout, batch_shape, check_pad_value, common_form
from streambatch.collate.slots import Pool
from streambatch.errors import Error
from streambatch.fields.base import Form, SequenceField
from streambatch.fields.supervisions import cropped, moved
from streambatch.fields.values import stack_values
from streambatch.index.cells import Cells
from streambatch.index.library import Examples
from streambatch.index.selection import mixed_forms
from streambatch.plan.batches import Job
from streambatch.plan.integers import Ints, edges_of
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import Rows
from streambatch.reader.track import RowError, Track
from streambatch.reader.transforming import Transforming
from streambatch.shards.buffer import Buffer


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
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return [_tensors(inner) for inner in value]
    return torch.from_numpy(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" else value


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
        self._transforming = Transforming(assignment.transforms, recipe, self._sequences, assignment.seed)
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
        for track in self._tracks.values():
            track.want(self.buffer)
        for cells in others:
            cells.want(self.buffer, self._which, turn)
        for track in self._tracks.values():
            track.connect(self.buffer)
        for cells in others:
            cells.connect(self.buffer)
        self.heavy = any(track.heavy for track in self._tracks.values()) or any(cells.payload for cells in others)

    @property
    def decodes(self) -> bool:
        return not all(track.copies for track in self._tracks.values())

    def describe(self, row: int) -> str:
        return self.assignment.examples.describe(int(self.rows.example[row]))

    def _values(self, rows: Ints) -> dict[str, list[Any]]:
        """The fields that have no time axis, row by row."""
        if len(self._cells) == len(self._tracks) and not self._tags:
            return {}
        which, values = self._which[rows].tolist(), dict[str, list[Any]]()
        for name, field in self.assignment.examples.fields.items():
            if name not in self._tracks:
                values[name] = column = []
                for row, at in zip(rows.tolist(), which, strict=True):
                    try:
                        column.append(self._cells[name].value(at))
                    except Error as error:
                        raise RowError(row, error) from None
                if field.timed and self._spans_parts:
                    start, rate = self.rows.start[0, rows], self.rows.rate[rows]
                    spans = zip(
                        column,
                        (start / rate).tolist(),
                        ((start + self.rows.size[0, rows]) / rate).tolist(),
                        strict=True,
                    )
                    values[name] = [cropped(segments or [], low, high) for segments, low, high in spans]
        for name, tags in self._tags.items():
            own = values.get(name, [None] * len(which))
            values[name] = [value if tags[at] is None else tags[at] for at, value in zip(which, own, strict=True)]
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

    def _check_files(self, turn: int, rows: Ints) -> None:
        """Makes sure that no shard was rewritten while these rows were read from it."""
        for file in self.buffer.files(turn):
            try:
                file.check()
            except Error as error:
                everything = np.concatenate([rows, np.arange(len(self.rows))]).tolist()
                held = (
                    row
                    for row in everything
                    for c in self._cells.values()
                    if c.files and c.files[c.shard[self._which[row]]] is file
                )
                raise RowError(next(held), error) from None

    def batch(self, turn: int, keep: Ints | None, pool: Pool) -> Batch:
        """The batch of this turn, or only the rows at `keep` in it. Raises RowError for a row that cannot be read."""
        job, recipe = self.assignment.jobs[turn], self.assignment.recipe
        rows = np.arange(self.edges[turn], self.edges[turn + 1])
        if keep is not None:
            job, rows = job[keep], rows[keep]
        keys, values = list(map(self._keys.__getitem__, self._which[rows].tolist())), self._values(rows)
        outputs = {name: self._output(name, rows) for name in self._tracks}
        arrays = {
            name: [track.array(row, outputs[name]) for row in rows.tolist()]
            for name, track in self._tracks.items()
            if self._transforming.active or not outputs[name].dtype
        }
        lens = dict(zip(self._tracks, job.rows.length, strict=True))
        if self._transforming.active:
            timed = [name for name, field in self.assignment.examples.fields.items() if field.timed]
            self._transforming.run(
                job, keys, arrays, values, lens, outputs, timed, lambda at: self.describe(int(rows[at]))
            )
        extents = [
            np.array([len(array) for array in arrays[name]]) if name in arrays else lens[name] for name in self._tracks
        ]
        placed = dict(
            zip(
                self._tracks,
                layouts(recipe, [f.pad_side for f in self._sequences.values()], extents, job.line),
                strict=True,
            )
        )
        batch = Batch(keys=keys)
        self._fill(batch, rows, placed, arrays, outputs, lens, pool)
        self._check_files(turn, rows)
        self._collate_values(batch, job, values, next(iter(placed.values()), None))
        self._describe_pieces(batch, job, placed)
        return self._transforming.finish(batch, job)

    def _fill(
        self,
        batch: Batch,
        rows: Ints,
        placed: dict[str, Layout],
        arrays: dict[str, list[Ints]],
        outputs: dict[str, Form],
        lens: dict[str, Ints],
        pool: Pool,
    ) -> None:
        packing, forms, sizes = self.assignment.recipe.packing, [], [0]
        for name, layout in placed.items():
            dtype, frame = (
                common_form(arrays[name], repr(name))
                if name in arrays
                else (np.dtype(outputs[name].dtype), outputs[name].shape)
            )
            time_axis = int(self._sequences[name].channels_first and len(frame) > 0)
            forms.append((dtype, batch_shape(layout, frame, time_axis), time_axis))
            sizes.append(sizes[-1] + (dtype.itemsize * math.prod(forms[-1][1]) | 63) + 1)
        memory = pool.take(sizes[-1])
        for (name, layout), (dtype, shape, time_axis), at in zip(placed.items(), forms, sizes, strict=False):
            out, pad = (
                memory[at : at + dtype.itemsize * math.prod(shape)].view(dtype).reshape(shape),
                self._sequences[name].pad_value,
            )
            by_time = out.swapaxes(1, 2) if time_axis else out
            if name in arrays:
                check_pad_value(pad, dtype, repr(name))
                layout.write(arrays[name], by_time, pad)
            else:
                self._tracks[name].fill(rows, by_time, layout, pad)
            batch[name] = torch.from_numpy(out[0] if packing and packing.row_frames is None else out)
            batch[f"{name}_lens"] = torch.from_numpy(lens[name].copy())

    def _collate_values(self, batch: Batch, job: Job, values: dict[str, list[Any]], lead: Layout | None) -> None:
        fields = self.assignment.examples.fields
        for name, column in values.items():
            if name in fields and fields[name].timed and lead is not None:
                by_row: list[list[Any]] = [[] for _ in range(lead.rows)]
                for segments, row, shift in zip(
                    column, lead.row.tolist(), (lead.offset / job.rows.rate).tolist(), strict=True
                ):
                    by_row[row] += moved(segments or [], shift=shift)
                batch[name] = by_row
            else:
                batch[name] = _tensors(fields[name].collate(column) if name in fields else stack_values(column))
                if name not in fields and isinstance(batch[name], list) and isinstance(column[0], np.ndarray):
                    batch.update(self._transforming.pad_new(name, column))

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
