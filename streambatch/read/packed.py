"""The entries that tell where the pieces of a packed batch lie."""

from collections.abc import Mapping

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.errors import OptionError
from streambatch.fields.base import Field, SequenceField
from streambatch.plan.integers import edges_of, places_in_runs
from streambatch.plan.recipe import Recipe
from streambatch.read.pad import Layout

_FOR_ATTENTION = ("position_ids", "seq_idx", "max_seqlen")


def check_packed(recipe: Recipe, fields: Mapping[str, Field]) -> None:
    """Refuses fields that a packed batch cannot hold."""
    if recipe.packing is None:
        return
    added = ["offsets", "cu_seqlens", *_FOR_ATTENTION] if recipe.packing.position_ids else ["offsets", "cu_seqlens"]
    names = list(_FOR_ATTENTION) if recipe.packing.position_ids else []
    for name, field in fields.items():
        if not isinstance(field, SequenceField) or field.hidden:
            continue
        if recipe.packs(name) and field.pad_side != "right":
            raise OptionError(f"Packed rows are padded on the right, but {name!r} has pad_side={field.pad_side!r}.")
        names += [f"{name}_{what}" for what in added]
    for name in names:
        if name in fields:
            raise OptionError(f"Packing adds {name!r} to each batch. Give the field another name.")


def _for_attention(layout: Layout, *, is_flat: bool) -> dict[str, AnyArray | int]:
    """Each hole counts from 0 too, so that a model which finds sequences by their positions keeps it out of pieces."""
    shape = (layout.width,) if is_flat else (layout.rows, layout.width)
    row_edges = np.arange(layout.rows + 1) * layout.width
    has_frames = layout.lens > 0
    starts = layout.starts[has_frames]
    edges = np.sort(np.concatenate([row_edges, starts, starts + layout.lens[has_frames]]))
    return {
        "position_ids": places_in_runs(np.diff(edges)).reshape(shape),
        "seq_idx": layout.owners().reshape(shape),
        "max_seqlen": int(layout.lens.max()),
    }


def packing_entries(recipe: Recipe, placed: Mapping[str, Layout]) -> dict[str, AnyArray | int]:
    """Those of the first packed field also go without its name."""
    packer = recipe.packer
    assert packer is not None
    first = recipe.axes[packer.first].name
    entries: dict[str, AnyArray | int] = {}
    for name, layout in placed.items():
        entries[f"{name}_offsets"] = layout.offset.copy()
        if not recipe.packs(name):
            continue
        own: dict[str, AnyArray | int] = {"cu_seqlens": edges_of(layout.lens).astype(np.int32)}
        if packer.spec.position_ids:
            own |= _for_attention(layout, is_flat=recipe.is_flat)
        entries |= {f"{name}_{what}": value for what, value in own.items()}
        if name == first:
            entries |= own
    if not recipe.is_flat:
        entries["rows"] = placed[first].row
    return entries
