"""Orders the rows of windows before they are cut, and the batches after."""

import math
from dataclasses import dataclass, field

import numpy as np

from streambatch.arrays import Floats, Ints
from streambatch.plan.cut import Limits
from streambatch.plan.integers import (
    below,
    draw,
    even_draw,
    places_in_runs,
    ranks,
    run_edges,
    seed_of,
    stable_order,
)
from streambatch.plan.limits import UNLIMITED, Cuts
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import Rows

_JITTER_BITS = 10
_JITTER_BASE = 50 << _JITTER_BITS  # Lengths move by up to 2%: enough to change batch mates, at 1% of padding.
_SPARE_BITS = 8  # Of a length that is both weighted and jittered. Without them the sort keys fit one integer.
_FULL_WEIGHT = 4096
_MOST_ASPECT = 256
_LAPLACE_BINS = 2  # The default, and the least.
_CANDIDATES = 12  # For each place in a mix.
_FULL_EXCESS = 2**16


@dataclass(frozen=True)
class Profile:
    """What a sample of rows says about the best way to sort them all."""

    rows_per_batch: float
    first: int = 0  # The axis that presses hardest on the limits.
    others: dict[int, int] = field(default_factory=dict)  # The weights of further limited axes that vary on their own.
    aspect: float = 1.0  # The padding at stake on the first axis over that on the others.

    @staticmethod
    def of(sample: Rows, limits: Limits) -> "Profile":
        length = sample.length
        capacity = np.maximum(limits.capacity(length, sample.rate), 1)
        rows_per_batch = len(sample) / math.fsum(1 / capacity)
        if len(length) < 2:
            return Profile(rows_per_batch)
        typical = np.maximum(length.sum(axis=1) // len(sample), 2)
        row_part = _part_of_a_batch(typical, sample.rate[:1], limits)
        first = int(row_part.argmax())
        if np.count_nonzero(row_part) < 2:
            return Profile(rows_per_batch, first)
        frame_part = row_part / typical
        weights = np.rint(frame_part / frame_part.max() * _FULL_WEIGHT).astype(np.int64)
        others = {at: weight for at, weight in enumerate(weights.tolist()) if at != first and weight}
        if not others:
            return Profile(rows_per_batch, first)
        along = int(np.abs(length[first] - typical[first]).sum()) * row_part[first] / typical[first]
        second = _weighted(length, others)[stable_order(length[first])]
        across = int(np.abs(np.diff(second)).sum()) * frame_part.max() / _FULL_WEIGHT / math.sqrt(2)
        if across * _MOST_ASPECT <= along:
            return Profile(rows_per_batch, first)
        return Profile(rows_per_batch, first, others, max(along / across, 1 / _MOST_ASPECT))


def _part_of_a_batch(typical: Ints, rate: Floats, limits: Limits) -> Floats:
    """For each axis, what a row takes up that is typical there and tiny on the others. 0 if no limit looks at it."""
    by_length = Limits([limit for limit in limits.each if not isinstance(limit, Cuts)], limits.axes)
    probes = np.column_stack([np.maximum(np.diag(typical), 1), np.ones_like(typical)])
    *capacities, of_tiny_rows = by_length.capacity(probes, rate.repeat(probes.shape[1])).tolist()
    unbound = min(of_tiny_rows, UNLIMITED)
    return np.array([1 / max(rows, 1) if rows < unbound else 0.0 for rows in capacities])


def _weighted(length: Ints, weights: dict[int, int]) -> Ints:
    return np.asarray(np.maximum.reduce([length[at] * weight for at, weight in weights.items()]))


def _in_segments(order: Ints, segments: list[Ints]) -> tuple[Ints, Ints, Ints]:
    """For each row in this order: its segment, its place in that, and the segment's size."""
    sizes = np.diff(run_edges(*(key[order] for key in segments)))
    segment = np.repeat(np.arange(len(sizes)), sizes)
    return segment, places_in_runs(sizes), sizes[segment]


def _snake(order: Ints, segment: Ints, part: Ints, key: Ints) -> Ints:
    """Sorts each part of each segment by `key`, odd parts downwards, so that lengths never jump between parts."""
    key = key[order]
    key = np.where(part & 1, key.max(initial=0) - key, key)
    return order[stable_order(segment, part, key)]


def _laplace(lead: Ints, segments: list[Ints], noise: Ints | None, bins: str) -> Ints:
    order = stable_order(*segments) if noise is None else stable_order(*segments, noise)
    segment, place, size = _in_segments(order, segments)
    count: Ints | int = int(bins) if bins.isdecimal() else _LAPLACE_BINS
    if bins.startswith("."):
        count = np.maximum(size // int(bins[1:]), _LAPLACE_BINS)
    return _snake(order, segment, ((place + 1) * count - 1) // size, lead)


def _bucketed(length: Ints, segments: list[Ints], noise: Ints | None, profile: Profile) -> Ints:
    jitter = None if noise is None else _JITTER_BASE + (noise >> (32 - _JITTER_BITS))
    first = length[profile.first] + 1
    if jitter is not None:
        first *= jitter
    order = stable_order(*segments, first)
    if not profile.others:
        return order
    # Several limited fields: strips along the first, each sorted by the others, make batches compact in all of them.
    segment, place, size = _in_segments(order, segments)
    strip_rows = np.maximum(np.sqrt(size * (profile.rows_per_batch / profile.aspect)), 1).astype(np.int64)
    second = _weighted(length, profile.others)
    if jitter is not None:
        second = (second * jitter) >> _SPARE_BITS
    return _snake(order, segment, place // strip_rows, second)


def order_rows(rows: Rows, segments: list[Ints], recipe: Recipe, profile: Profile, seed: int) -> Ints:
    """The order in which rows are cut into batches. Rows with equal `segments` keys end up together."""
    kind, _, bins = recipe.ordering.partition(":")
    if kind == "stored":
        return stable_order(*segments)
    if kind == "random" or not len(rows.length):
        return random_order(rows, segments, seed)
    lead = rows.length[0]
    if kind == "sorted":
        return stable_order(*segments, lead)
    if kind == "sorted_reverse":
        return stable_order(*segments, lead.max(initial=0) - lead)
    noise = noise_of(rows, seed) if recipe.shuffle else None
    if kind == "laplace":
        return _laplace(lead, segments, noise, bins)
    return _bucketed(rows.length, segments, noise, profile)


def noise_of(rows: Rows, seed: int) -> Ints:
    return draw(seed_of(seed, "order"), rows.tag)


def random_order(rows: Rows, segments: list[Ints], seed: int) -> Ints:
    return stable_order(*segments, noise_of(rows, seed))


def cost_ranks(seed: int, count: int) -> Ints:
    """The cost rank of the batch at each place. Any run of places is a fair sample of cheap and dear ones."""
    return ranks(even_draw(seed, np.arange(count)))


def even_mix(held: Ints, seed: int) -> Ints:
    """A random order of batches in which every stretch has nearly the mix of all. `held` is by batch and table."""
    count, tables = held.shape
    fair = held.sum(axis=1, keepdims=True) * (held.sum(axis=0) / held.sum())
    surplus = held - fair
    excess = np.rint(surplus * (_FULL_EXCESS / max(np.abs(surplus).max(), 1))).astype(np.int64)
    # At each place, take the one of a few random later batches that best undoes the drift so far.
    places = np.arange(count).repeat(_CANDIDATES)
    candidates = places + below(seed, np.arange(len(places)), count - places)
    order = np.arange(count)
    drift = np.zeros(tables, np.int64)
    for place, among in enumerate(candidates.reshape(count, _CANDIDATES)):
        best = among[(excess[order[among]] @ drift).argmin()]
        chosen = order[best]
        order[best] = order[place]
        order[place] = chosen
        drift += excess[chosen]
    return order
