"""Keeps the copies of a row out of each other's batches. Sorting by length would put them side by side."""

from collections.abc import Callable

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.integers import places_in_runs, run_edges, stable_order


def copy_numbers(*identity: Ints) -> Ints:
    """For each row, how many before it agree with it in all these keys."""
    order = stable_order(*identity)
    numbers = np.empty(len(order), np.int64)
    numbers[order] = places_in_runs(np.diff(run_edges(*(key[order] for key in identity))))
    return numbers


def spaced(order: Ints, bounds: Ints, identity: list[Ints], capacity: Callable[[Ints], Ints]) -> Ints:
    """The order, with each copy moved to over a batch behind the one before. `capacity` takes some rows.

    Behind it lie longer rows, so only the copy gets more padding, and not its new batch.
    """
    segment = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    keys = [segment, *(key[order] for key in identity)]
    together = stable_order(*keys)
    counts = np.diff(run_edges(*(key[together] for key in keys)))
    places = together[np.repeat(counts > 1, counts)]
    if not len(places):
        return order
    counts = counts[counts > 1]
    lasts = np.cumsum(counts) - 1
    own = segment[places[lasts]]
    batch_rows = capacity(order[places[lasts - counts + 1]])
    gaps = np.minimum(batch_rows + batch_rows // 4 + 1, np.diff(bounds)[own] // counts)
    ahead = places_in_runs(counts) * np.repeat(gaps, counts)
    apart = np.repeat(np.arange(len(counts)), counts) * 2 * len(order)  # So that one running maximum serves all.
    moved = np.maximum.accumulate(places - ahead + apart) - apart + ahead
    last_allowed = np.repeat(bounds[own + 1] - 1, counts)
    behind = np.repeat(ahead[lasts], counts) - ahead
    wanted = np.arange(len(order))
    wanted[places] = np.minimum(moved, last_allowed - behind)
    return order[stable_order(wanted)]
