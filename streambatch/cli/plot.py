"""Draws a plan: the lengths of its rows, and some batches with their padding."""

from typing import Any

import numpy as np

from streambatch.errors import OptionError, need
from streambatch.loading.report import Plan

_REAL, _PADDING = "#2b6cb0", "#ed8936"


def draw_plan(plan: Plan, path: str) -> None:
    if not plan.corpus.sequences or not plan.steps:
        raise OptionError("--plot needs a sequence field and at least one batch.")
    lead = plan.schedule.recipe.axes[0]
    scale, unit = (lead.rate, "seconds") if lead.rate else (1, "frames")
    figure = need("matplotlib.figure", "plot").Figure(figsize=(12, 7), layout="constrained")
    shown = sorted(plan, key=lambda batch: batch.layouts[lead.name].width)
    shown = [shown[at] for at in np.unique(np.linspace(0, len(shown) - 1, 4).round().astype(int))]
    top, *panels = figure.subplot_mosaic([["all"] * len(shown), list(range(len(shown)))]).values()

    def label(axes: Any, title: str, across: str, up: str) -> None:
        axes.set_title(title, parse_math=False, fontsize=11)
        axes.set_xlabel(across, parse_math=False)
        axes.set_ylabel(up)
        axes.yaxis.get_major_locator().set_params(integer=True)
        axes.spines[["top", "right"]].set_visible(False)

    lengths = np.concatenate([batch.lens[lead.name] for batch in plan]) / scale
    top.hist(lengths, bins=80, color=_REAL)
    label(
        top,
        f"{len(lengths):,} rows in {plan.steps:,} batches, {plan.padding:.1%} padding",
        f"length of {lead.name} ({unit})",
        "rows",
    )
    for axes, batch in zip(panels, shown, strict=True):
        layout = batch.layouts[lead.name]
        edges = np.arange(layout.rows + 1)
        axes.stairs(
            np.full(layout.rows, layout.width / scale),
            edges,
            orientation="horizontal",
            fill=True,
            color=_PADDING,
            label="padding",
        )
        axes.stairs(
            np.sort(layout.lens)[::-1] / scale,
            edges,
            orientation="horizontal",
            fill=True,
            color=_REAL,
            label="real frames",
        )
        axes.set_ylim(layout.rows, 0)
        wasted = 1 - layout.lens.sum() / max(layout.rows * layout.width, 1)
        label(axes, f"{layout.rows:,} x {layout.width:,}, {wasted:.1%} padding", unit, "row")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    try:
        figure.savefig(path, dpi=100)
    except ValueError as error:
        raise OptionError(f"Cannot draw {path}: {error}") from error
