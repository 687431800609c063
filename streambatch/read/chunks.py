"""What a chunked batch says about the examples that its rows were cut from."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import ChunkColumns
from streambatch.read.draft import Draft
from streambatch.read.pad import Layout


class ChunkLayout(NamedTuple):
    """One row of a batch's `chunk_layout`. Frames are those that `starts` counts in."""

    example: int  # Tells apart the examples that share a key, and the copies of one.
    number: int
    chunks: int  # Of the example. Overlapping ones may cover it before all have come.
    size: int  # As it was cut, with its context.
    left: int  # The frames of context.
    right: int
    length: int  # After the transforms.
    offset: int  # The padding before it.
    width: int  # Of the padded batch.


def chunk_entries(recipe: Recipe, draft: Draft, placed: Mapping[str, Layout]) -> dict[str, torch.Tensor]:
    """Crops and packed chunks cannot be stitched, so they get no layout."""
    grid = recipe.grid
    if grid is None:
        return {}
    rows = draft.job.rows
    chunk = ChunkColumns._make(rows.chunk)
    entries = {"whole_lengths": torch.from_numpy(chunk.whole_frames.copy())}
    name = recipe.axes[recipe.starts_axis].name
    if grid.crops or recipe.packing or name not in placed:
        return entries
    columns = {
        "example": rows.tag - chunk.number,  # The tags of an example's chunks count up.
        "number": chunk.number,
        "chunks": chunk.chunks,
        "size": rows.size[recipe.starts_axis],
        "left": grid.left[0],
        "right": grid.right[0],
        "length": draft.lens[name],
        "offset": placed[name].offset,
        "width": placed[name].width,
    }
    layout = np.empty((len(rows), len(ChunkLayout._fields)), np.int64)
    for at, column in enumerate(ChunkLayout._fields):
        layout[:, at] = columns[column]
    entries["chunk_layout"] = torch.from_numpy(layout)
    return entries
