"""Lays out a batch in memory, and turns a finished draft into its entries."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from streambatch.arrays import AnyArray, Floats, Ints
from streambatch.corpus.corpus import Corpus
from streambatch.fields.audio import Audio
from streambatch.fields.base import SequenceField
from streambatch.fields.entries import stack_values
from streambatch.fields.supervisions import Segment, moved
from streambatch.formats.refs import Form
from streambatch.plan.jobs import Job
from streambatch.plan.recipe import Recipe
from streambatch.read.batch import Batch, Timing
from streambatch.read.chunks import chunk_entries
from streambatch.read.draft import Draft
from streambatch.read.packed import packing_entries
from streambatch.read.pad import Layout, batch_shape
from streambatch.read.slots import Pool

_CACHE_LINE = 64


def takes_parts(recipe: Recipe) -> bool:
    """Whether a row may be less than its whole example."""
    return recipe.grid is not None or recipe.splits_rows


def layouts(recipe: Recipe, fields: Mapping[str, SequenceField], lens: Sequence[Ints], job: Job) -> dict[str, Layout]:
    """Of the fields that are part of the batch. `lens` has each piece's frames, for each axis."""
    placed = {}
    if recipe.packer and job.line is not None:
        row, offsets = recipe.packer.layout(np.stack(lens), job.line)
        placed = {at: Layout.packed(lens[at], recipe.axes[at], row, offsets[at]) for at in recipe.packer.packed}
    return {
        axis.name: placed.get(at) or Layout.padded(lens[at], axis, fields[axis.name].pad_side)
        for at, axis in enumerate(recipe.axes)
        if not axis.hidden
    }


def allocate(
    fields: Mapping[str, SequenceField], placed: Mapping[str, Layout], forms: Mapping[str, Form], pool: Pool
) -> dict[str, AnyArray]:
    """Uninitialised arrays for all sequence fields, in one slot."""
    shapes = {}
    starts = {}
    end = 0
    for name, layout in placed.items():
        form = forms[name]
        shapes[name] = batch_shape(layout, form.shape, fields[name].time_axis(form.shape))
        starts[name] = end
        size = layout.rows * layout.width * form.frame_bytes
        end += math.ceil((size + 1) / _CACHE_LINE) * _CACHE_LINE
    memory = pool.take(end)
    return {name: np.ndarray(shapes[name], forms[name].dtype, memory, starts[name]) for name in placed}


def time_second(field: SequenceField, out: AnyArray) -> AnyArray:
    """A view of a padded field that is (rows, width, ...)."""
    return out.swapaxes(1, 2) if field.channels_first and out.ndim > 2 else out


def _tensors(value: Any) -> Any:
    if isinstance(value, list) and np.ndarray in map(type, value):
        return [_tensors(inner) for inner in value]
    return torch.from_numpy(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" else value


def _segments_by_row(column: list[Any], lead: Layout, rate: Floats | float) -> list[list[Segment]]:
    by_row: list[list[Segment]] = [[] for _ in range(lead.rows)]
    shifts = (lead.offset / rate).tolist()
    for segments, row, shift in zip(column, lead.row.tolist(), shifts, strict=True):
        by_row[row] += moved(segments or [], shift=shift)
    return by_row


def _collated(corpus: Corpus, name: str, column: list[Any], stored: list[Any]) -> Any:
    entry = corpus.entries.get(name)
    if entry:
        # A transform may have given values a type that the entry does not know.
        changed = () if column is stored else (new for new, old in zip(column, stored, strict=True) if new is not old)
        if all(map(entry.has_form_of, changed)):
            return entry.collate(column)
    return corpus.fields[name].collate(column) if name in corpus.fields else stack_values(column)


def _timed_entry(corpus: Corpus, recipe: Recipe, name: str, draft: Draft, placed: Mapping[str, Layout]) -> list[Any]:
    """Segments move with the lead, or a partner's with the first field of that partner."""
    column = draft.values[name]
    partner = corpus.fields[name].partner
    if partner is None:
        return _segments_by_row(column, next(iter(placed.values())), draft.job.rows.rate)
    for axis in recipe.axes:
        if corpus.fields[axis.name].partner is partner and axis.name in placed and axis.rate:
            return _segments_by_row(column, placed[axis.name], axis.rate)
    return [segments or [] for segments in column]


def _add_values(
    batch: Batch, corpus: Corpus, recipe: Recipe, draft: Draft, stored: Draft, placed: Mapping[str, Layout]
) -> None:
    for name, column in draft.values.items():
        if placed and name in corpus.fields and corpus.fields[name].timed:
            batch[name] = _timed_entry(corpus, recipe, name, draft, placed)
            continue
        batch[name] = _tensors(_collated(corpus, name, column, stored.values.get(name, column)))


def _silence_holes(field: SequenceField, out: AnyArray, layout: Layout) -> None:
    """For a packed field whose silence depends on what is heard."""
    if isinstance(field, Audio) and field.whole_rows:
        holes = layout.owners() < 0
        for row, is_hole in zip(time_second(field, out), holes, strict=True):
            row[is_hole] = field.silence(row[~is_hole])


def provenance(job: Job, placed: Mapping[str, Layout]) -> dict[str, dict[str, torch.Tensor]]:
    pieces = {}
    shown = slice(len(placed))  # Hidden axes come last.
    for (name, layout), start, size in zip(placed.items(), job.rows.start[shown], job.rows.size[shown], strict=True):
        columns = {"start": start, "stop": start + size, "row": layout.row, "offset": layout.offset}
        pieces[name] = {what: torch.from_numpy(column.copy()) for what, column in columns.items()}
    return pieces


def _timing(corpus: Corpus, recipe: Recipe, job: Job, padded: Mapping[str, AnyArray]) -> dict[str, Timing]:
    rates = job.rows.rate
    is_one_rate = not rates.strides[0] or rates.min() == rates.max()
    lead_rate = rates.item(0) if is_one_rate else None
    timing = {}
    for at, axis in enumerate(recipe.axes[: len(padded)]):  # Hidden axes come last.
        field = corpus.sequences[axis.name]
        timing[axis.name] = Timing(
            rate=(lead_rate if at == 0 else axis.rate) or None,
            is_waveform=axis.audio and axis.hop == 1,
            is_time_last=field.channels_first and padded[axis.name].ndim > 2,
            pad_side=field.pad_side,
            pad_value=field.pad_value,
            has_starts=at == recipe.starts_axis,
        )
    return timing


def assemble(
    corpus: Corpus,
    recipe: Recipe,
    draft: Draft,
    stored: Draft,
    padded: Mapping[str, AnyArray],
    placed: Mapping[str, Layout],
) -> Batch:
    """`stored` is the draft as it was before the transforms."""
    batch = Batch(keys=draft.keys)
    batch.timing = _timing(corpus, recipe, draft.job, padded)
    for name, out in padded.items():
        is_packed = recipe.packs(name)
        if is_packed:
            _silence_holes(corpus.sequences[name], out, placed[name])
        batch[name] = torch.from_numpy(out[0] if is_packed and recipe.is_flat else out)
        batch[f"{name}_lens"] = torch.from_numpy(draft.lens[name].copy())
    if draft.values:
        _add_values(batch, corpus, recipe, draft, stored, placed)
    if takes_parts(recipe):
        batch["starts"] = torch.from_numpy(draft.job.rows.start[recipe.starts_axis].copy())
        batch.update(chunk_entries(recipe, draft, placed))
    repeated = np.ones if draft.job.repeated else np.zeros
    batch["repeated"] = torch.from_numpy(repeated(len(draft), bool))
    if recipe.packing:
        batch.update({name: _tensors(value) for name, value in packing_entries(recipe, placed).items()})
    return batch
