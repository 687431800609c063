"""Orders the rows of windows before they are cut."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.cut import Cutter
from streambatch.plan.integers import draw, run_edges, seed_of, spread, stable_order
from streambatch.plan.limits import UNLIMITED, Cuts
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import Rows

_JITTER_BITS = 10
_JITTER_BASE = 50 << _JITTER_BITS  # Lengths move by up to 2%: enough to change batch mates, at 1% of padding.


@dataclass(frozen=True)
class Profile:
    """What a sample of rows says about the best way to sort them all."""

    rows_per_batch: float
    first: int = 0  # The axis that presses hardest on the limits.
    others: tuple[tuple[int, int], ...] = ()  # Further limited axes and their weights, if they vary on their own.
    aspect: float = 1.0  # The padding at stake on the first axis over that on the others.

    @staticmethod
    def of(sample: Rows, cutter: Cutter) -> "Profile":
        length, count = sample.length, len(sample)
        rows_per_batch = count / math.fsum(1 / np.maximum(cutter.capacity(length, sample.rate), 1))
        if len(length) < 2:
            return Profile(rows_per_batch)
        # An axis's weight is the part of a batch that one of its frames takes up.
        typical = np.maximum(length.sum(axis=1) // count, 2)
        by_length = Cutter([limit for limit in cutter.limits if not isinstance(limit, Cuts)], cutter.axes)
        probes = np.column_stack([np.maximum(np.diag(typical), 1), np.ones_like(typical)])
        *room, empty = by_length.capacity(probes, sample.rate[:1].repeat(probes.shape[1])).tolist()
        use = np.array([1 / max(rows, 1) if rows < min(empty, UNLIMITED) else 0 for rows in room])
        first = int(use.argmax())
        if np.count_nonzero(use) < 2:
            return Profile(rows_per_batch, first)
        weights = np.rint(use / typical / (use / typical).max() * 4096).astype(np.int64)
        others = tuple((at, int(weight)) for at, weight in enumerate(weights) if at != first and weight)
        if not others:
            return Profile(rows_per_batch, first)
        along = int(np.abs(length[first] - typical[first]).sum()) * use[first] / typical[first]
        second = _second(length, others)[stable_order(length[first])]
        across = int(np.abs(np.diff(second)).sum()) * (use / typical).max() / 4096 / math.sqrt(2)
        if across * 256 <= along:
            return Profile(rows_per_batch, first)
        return Profile(rows_per_batch, first, others, max(along / across, 1 / 256))


def _second(length: Ints, others: tuple[tuple[int, int], ...]) -> Ints:
    return np.asarray(np.maximum.reduce([length[at] * weight for at, weight in others]))


def _places(edges: Ints) -> tuple[Ints, Ints, Ints]:
    """For each row of these runs: its run, its place in that run, and the run's size."""
    sizes = np.diff(edges)
    run = np.repeat(np.arange(len(sizes)), sizes)
    return run, spread(np.zeros_like(sizes), sizes), sizes[run]


def _snake(order: Ints, run: Ints, part: Ints, key: Ints) -> Ints:
    """Sorts each part of each run by `key`, odd parts downwards, so that lengths never jump between parts."""
    return order[stable_order(run, part, np.where(part & 1, key.max(initial=0) - key, key))]


def order_rows(rows: Rows, segments: list[Ints], recipe: Recipe, profile: Profile, seed: int) -> Ints:
    """The order in which rows are cut into batches. Rows with equal `segments` keys end up together."""
    kind, _, bins = recipe.ordering.partition(":")
    if kind == "stored":
        return stable_order(*segments)
    noise = draw(seed_of(seed, "order"), rows.tag)
    if kind == "random" or not len(rows.length):
        return stable_order(*segments, noise)
    lead = rows.length[0]
    if kind == "sorted":
        return stable_order(*segments, lead)
    if kind == "sorted_reverse":
        return stable_order(*segments, lead.max(initial=0) - lead)
    if kind == "laplace":
        order = stable_order(*segments, *[noise][: recipe.shuffle])
        run, place, size = _places(run_edges(*(key[order] for key in segments)))
        count = np.maximum(size // int(bins[1:]), 2) if bins.startswith(".") else int(bins or 2)
        return _snake(order, run, ((place + 1) * count - 1) // size, lead[order])
    jitter: Any = _JITTER_BASE + (noise >> 32 - _JITTER_BITS) if recipe.shuffle else 1
    order = stable_order(*segments, (rows.length[profile.first] + 1) * jitter)
    if not profile.others:
        return order
    # Several limited fields: strips along the first, each sorted by the others, make batches compact in all of them.
    run, place, size = _places(run_edges(*(key[order] for key in segments)))
    strip = np.maximum(np.sqrt(size * (profile.rows_per_batch / profile.aspect)), 1).astype(np.int64)
    return _snake(
        order, run, place // strip, (_second(rows.length, profile.others) * jitter >> 8 * recipe.shuffle)[order]
    )
