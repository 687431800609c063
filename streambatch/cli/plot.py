"""Draws a plan: the lengths of its rows, and some batches with their padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streambatch.errors import OptionError, need
from streambatch.loading.report import Plan, field_layouts
from streambatch.plan.rows import Axis
from streambatch.read.pad import Layout

_REAL_COLOR = "#2b6cb0"
_PADDING_COLOR = "#ed8936"
_SHOWN_BATCHES = 4


def _label(panel: Any, title: str, across: str, up: str) -> None:
    panel.set_title(title, parse_math=False, fontsize=11)
    panel.set_xlabel(across, parse_math=False)
    panel.set_ylabel(up)
    panel.yaxis.get_major_locator().set_params(integer=True)
    panel.spines[["top", "right"]].set_visible(False)


def _draw_batch(panel: Any, layout: Layout, scale: float, unit: str) -> None:
    edges = np.arange(layout.rows + 1)
    widths = np.full(layout.rows, layout.width / scale)
    lengths = np.sort(layout.lens)[::-1] / scale
    panel.stairs(widths, edges, orientation="horizontal", fill=True, color=_PADDING_COLOR, label="padding")
    panel.stairs(lengths, edges, orientation="horizontal", fill=True, color=_REAL_COLOR, label="real frames")
    panel.set_ylim(layout.rows, 0)
    wasted = 1 - layout.lens.sum() / max(layout.rows * layout.width, 1)
    _label(panel, f"{layout.rows:,} x {layout.width:,}, {wasted:.1%} padding", unit, "row")


def draw_plan(plan: Plan, axes: Sequence[Axis], path: str) -> None:
    if not axes or not plan.steps:
        raise OptionError("--plot needs a sequence field and at least one batch.")
    lead = axes[0]
    scale = lead.rate or 1
    unit = "seconds" if lead.rate else "frames"
    layouts = sorted(field_layouts(plan, lead.name), key=lambda layout: layout.width)
    shown = np.unique(np.linspace(0, len(layouts) - 1, _SHOWN_BATCHES).round().astype(int))
    figure = need("matplotlib.figure", "plot").Figure(figsize=(12, 7), layout="constrained")
    top, *panels = figure.subplot_mosaic([["all"] * len(shown), list(range(len(shown)))]).values()
    lengths = np.concatenate([layout.lens for layout in layouts]) / scale
    top.hist(lengths, bins=80, color=_REAL_COLOR)
    title = f"{len(lengths):,} rows in {plan.steps:,} batches, {plan.padding:.1%} padding"
    _label(top, title, f"length of {lead.name} ({unit})", "rows")
    for panel, at in zip(panels, shown, strict=True):
        _draw_batch(panel, layouts[at], scale, unit)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    try:
        figure.savefig(path, dpi=100)
    except ValueError as error:
        raise OptionError(f"Cannot draw {path}: {error}") from error
