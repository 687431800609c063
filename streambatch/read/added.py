"""Lays out the sequences that transforms add. No limit counts them."""

from collections.abc import Mapping

import numpy as np
import torch

from streambatch.arrays import Ints
from streambatch.fields.base import SequenceField
from streambatch.plan.integers import edges_of
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import Axis
from streambatch.read.batch import Batch
from streambatch.read.draft import Draft
from streambatch.read.pad import Layout, batch_shape, common_form


def _layout(
    lens: Ints, recipe: Recipe, fields: Mapping[str, SequenceField], draft: Draft, placed: Mapping[str, Layout]
) -> Layout:
    """That of a field with the same lengths. Any other sequence has the lead's side, or lies in the packed rows."""
    models = list(filter(recipe.packs, placed) if recipe.packing else placed)
    for name in models:
        if np.array_equal(lens, draft.lens[name]):
            return placed[name]._replace(lens=lens)
    lead = next(iter(models), None)
    if lead is None or recipe.packing is None:
        return Layout.padded(lens, Axis(""), fields[lead].pad_side if lead else "right")
    row = placed[lead].row
    before = edges_of(lens)[:-1]
    return Layout.packed(lens, Axis(""), row, before - before[np.searchsorted(row, row)])


def add_sequences(
    batch: Batch, recipe: Recipe, fields: Mapping[str, SequenceField], draft: Draft, placed: Mapping[str, Layout]
) -> None:
    for name, (arrays, is_time_last) in draft.added.items():
        lens = np.array([len(array) for array in arrays])
        layout = _layout(lens, recipe, fields, draft, placed)
        dtype, frame = common_form(arrays, repr(name))
        out = np.empty(batch_shape(layout, frame, int(is_time_last)), dtype)
        layout.write(arrays, out.swapaxes(1, 2) if is_time_last else out, 0)
        batch[name] = torch.from_numpy(out[0] if recipe.is_flat else out)
        batch[f"{name}_lens"] = torch.from_numpy(lens)
        if recipe.packing:
            batch[f"{name}_offsets"] = torch.from_numpy(layout.offset.copy())
            batch[f"{name}_cu_seqlens"] = torch.from_numpy(edges_of(lens).astype(np.int32))
