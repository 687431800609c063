"""Refuses rows that break a limit alone, with some of their examples by name."""

from collections.abc import Callable, Iterable

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import OptionError
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Rows

_SHOWN_EXAMPLES = 5
_KEPT_ROWS = 50  # Of each slice, to find those examples among.


def find_oversize(parts: Iterable[Rows], caps_of: Callable[[Rows], Ints]) -> tuple[list[Rows], int]:
    """The first of them, and how many there are."""
    shown: list[Rows] = []
    count = 0
    for rows in parts:
        worst = rows[:1].but(length=rows.length.max(axis=1, keepdims=True), rate=rows.rate.min(keepdims=True))
        if caps_of(worst).all():
            continue
        oversize = np.flatnonzero(caps_of(rows) == 0)
        count += len(oversize)
        if len(oversize) and len(shown) < _SHOWN_EXAMPLES:
            shown.append(rows[oversize[:_KEPT_ROWS]])
    return shown, count


def refusal(rows: Rows, count: int, recipe: Recipe, budget: Budget, name: Callable[[int], str]) -> OptionError:
    """The error for `count` oversize rows, of which `rows` are the first."""
    _, one_of_each_example = np.unique(rows.example, return_index=True)
    lines = []
    for at in one_of_each_example[:_SHOWN_EXAMPLES]:
        lengths = zip(recipe.axes, rows.length[:, at], strict=True)
        has = ", ".join(f"{frames} frames of {axis.name!r}" for axis, frames in lengths)
        lines.append(f"  {name(int(rows.example[at]))} has {has}\n")
    rules = [repr(limit) for limit in budget.limits]
    if recipe.packing:
        rules.append(repr(recipe.packing))
    return OptionError(
        f"{count} row(s) cannot fit a batch even alone, under {', '.join(rules)}:\n{''.join(lines)}"
        "Raise the limit, cut them with chunking=, or set oversize='skip' or oversize='alone'."
    )
