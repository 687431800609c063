"""Names the options that a resumed run must keep.

It is built from named, resolved values, so two spellings of one setting agree. An option at its default is left out,
so a new one does not refuse old states.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from streambatch.plan.chunking import Grid
from streambatch.plan.crops import CropGrid
from streambatch.plan.following import with_followers
from streambatch.plan.integers import seed_of
from streambatch.plan.packing import Packer
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import Axis
from streambatch.plan.table import Effects

_GROWTH_PROBE = np.array([1, 7, 100, 1234, 99_999])


def _normal(value: Any) -> Any:
    """JSON data in which equal numbers and equal dicts are spelt alike."""
    if isinstance(value, Mapping):
        return {name: _normal(value[name]) for name in sorted(value)}
    if isinstance(value, list | tuple | np.ndarray):
        return [_normal(inner) for inner in value]
    if isinstance(value, np.generic):
        value = value.item()
    is_whole = isinstance(value, bool) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_whole else value


def _mark(value: Any) -> str:
    return f"{seed_of(_normal(value)):016x}"


def _chosen(options: Any, *resolved_apart: str) -> dict[str, Any]:
    """The options of a dataclass that are not at their defaults."""
    fields = (field for field in dataclasses.fields(options) if field.name not in resolved_apart)
    values = ((field, getattr(options, field.name)) for field in fields)
    return {field.name: value for field, value in values if value != field.default}


def grown_lengths(axis: Axis) -> list[Any]:
    """What its transforms make of some lengths."""
    return [np.asarray(grow(_GROWTH_PROBE)).tolist() for grow in axis.growth]


def _field(axis: Axis) -> dict[str, Any]:
    return {**_chosen(axis, "growth", "bound"), "growth": grown_lengths(axis)}


def _crop(grid: Grid) -> dict[str, Any]:
    """The regions of `within` are part of each source's identity."""
    return {"short": grid.short} if isinstance(grid, CropGrid) and grid.short != "keep" else {}


def _packing(packer: Packer) -> dict[str, Any]:
    values = _chosen(packer.spec, "fields", "gap", "position_ids")
    if packer.spec.row_frames is not None:
        sizes = packer.by_axis("row_frames", packer.spec.row_frames, 1)
        values["row_frames"] = {packer.axes[at].name: size for at, size in sizes.items()}
    if packer.gap.any():
        gaps = packer.gap[packer.packed, 0]
        values["gap"] = gaps[0] if (gaps == gaps[0]).all() else gaps
    if packer.padded:
        values["fields"] = packer.packed
    return values


def _chunking(grid: Grid) -> dict[str, Any]:
    return {
        **_crop(grid),
        **_chosen(grid.spec, "size", "step", "min_size", "context"),
        "fields": grid.chunked,
        "crops": grid.crops,
        "size": grid.size,
        "step": grid.step,
        "min_size": grid.min_size,
        "left": grid.left,
        "right": grid.right,
    }


def effects_mark(effects: Effects | None) -> int:
    return 0 if effects is None else seed_of(effects.speeds, list(map(grown_lengths, effects.axes)))


def fingerprint(recipe: Recipe, *, is_mix: bool) -> dict[str, str]:
    """A hash for each thing that must stay, under the name that a message calls it by."""
    values = _chosen(recipe, "axes", "chunking", "packing")
    values["fields"] = [_field(axis) for axis in recipe.axes]
    if recipe.grid:
        values["chunking"] = _chunking(recipe.grid)
    if crops := [_chunking(grid) for partner, grid in recipe.grids.items() if partner is not None]:
        values["the crops of partners"] = crops
    if any(axis.bound for axis in recipe.axes):
        probes = np.stack([_GROWTH_PROBE + at for at in range(len(recipe.axes))])
        values["length="] = with_followers(recipe.axes, probes)
    if recipe.packer:
        values["packing"] = _packing(recipe.packer)
    if not is_mix:
        values.pop("weight_by", None)
    return {name: _mark(values[name]) for name in sorted(values)}
