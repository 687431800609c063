"""Lays out the sequences that transforms add. No limit counts them."""

from collections.abc import Mapping

import numpy as np
import torch

from streambatch.arrays import Ints
from streambatch.errors import OptionError
from streambatch.plan.integers import edges_of
from streambatch.plan.rows import Axis
from streambatch.read.batch import Batch, Timing
from streambatch.read.draft import Draft
from streambatch.read.forms import Forms
from streambatch.read.pad import Layout, batch_shape, common_form
from streambatch.read.setup import Setup


def _own_layout(lens: Ints, side: str, packed: Layout | None) -> Layout:
    """With `packed`, it lies in those rows with no gaps."""
    if packed is None:
        return Layout.padded(lens, Axis(""), side)
    before = edges_of(lens)[:-1]
    return Layout.packed(lens, Axis(""), packed.row, before - before[np.searchsorted(packed.row, packed.row)])


def _model(name: str, alike: Mapping[str, str], lead_side: str, forms: Forms) -> str | None:
    """The first of the fields that have its lengths, each given with its side. Chance must not change that side."""
    side = forms.side(name, next(iter(alike.values()), lead_side))
    model = next((own for own in alike if alike[own] == side), None)
    if model is None and side != lead_side:
        raise OptionError(
            f"{name!r} was padded on the {side} like another field, whose lengths it no longer has. "
            "Make it an sb.Derived, with like= or a pad_side of its own."
        )
    return model


def add_sequences(batch: Batch, setup: Setup, draft: Draft, placed: Mapping[str, Layout]) -> None:
    """Each is laid out as a field of the same lengths is, and else on the lead's side or in its packed rows."""
    if not draft.added:
        return
    recipe = setup.recipe
    fields = setup.corpus.sequences
    models = list(filter(recipe.packs, placed) if recipe.packing else placed)
    side = fields[models[0]].pad_side if models else "right"
    packed = placed[models[0]] if recipe.packing else None
    for name, (arrays, is_time_last) in draft.added.items():
        lens = np.array([len(array) for array in arrays])
        alike = {own: fields[own].pad_side for own in models if np.array_equal(lens, draft.lens[own])}
        model = _model(name, alike, side, setup.forms)
        layout = placed[model]._replace(lens=lens) if model else _own_layout(lens, side, packed)
        dtype, frame = common_form(arrays, repr(name))
        out = np.empty(batch_shape(layout, frame, int(is_time_last)), dtype)
        layout.write(arrays, out.swapaxes(1, 2) if is_time_last else out, 0)
        batch[name] = torch.from_numpy(out[0] if recipe.is_flat else out)
        batch[f"{name}_lens"] = torch.from_numpy(lens)
        timing = batch.timing[model] if model else Timing(pad_side=side)
        batch.timing = {**batch.timing, name: timing._replace(is_time_last=is_time_last, pad_value=0)}
        if recipe.packing:
            batch[f"{name}_offsets"] = torch.from_numpy(layout.offset.copy())
            batch[f"{name}_cu_seqlens"] = torch.from_numpy(edges_of(lens).astype(np.int32))
