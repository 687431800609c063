"""Weighted corpora: each window is filled by quota, and its batches are ordered to keep to the weights."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.integers import below
from streambatch.plan.items import Items, amounts
from streambatch.plan.rows import Rows
from streambatch.plan.windows import Laps

_CANDIDATES = 12


class Mix:
    """How much of each corpus a pass holds. A pass is as long as all the corpora together."""

    def __init__(self, items: Sequence[Items]) -> None:
        self._weights = [corpus.block_weights() for corpus in items]
        totals = [int(weights.sum()) for weights in self._weights]
        shares = [Fraction(corpus.table.weight or 1) for corpus in items]
        self._quotas = [share / sum(shares) * sum(totals) for share in shares]
        self.laps = [float(quota / total) for quota, total in zip(self._quotas, totals, strict=True)]

    def edges(self, laps: Sequence[Laps], number: int, count: int) -> Ints:
        """The edges of the `count` windows of pass `number`. Each corpus goes on where the pass before left it."""
        marks = range(number * count, (number + 1) * count + 1)
        return np.stack([
            series.places([mark * quota.numerator // (count * quota.denominator) for mark in marks], weights)
            for series, quota, weights in zip(laps, self._quotas, self._weights, strict=True)
        ])  # fmt: skip


def even_order(rows: Rows, edges: Ints, corpora: int, weight_by: str, seed: int) -> Ints:
    """A random order of the batches in which every stretch has nearly the mix of the whole window."""
    count = len(edges) - 1
    held = np.zeros((count, corpora), np.int64)
    np.add.at(held, (np.repeat(np.arange(count), np.diff(edges)), rows.tag % corpora), amounts(rows, weight_by))
    excess = held - held.sum(axis=1, keepdims=True) * (held.sum(axis=0) / held.sum())
    excess = np.rint(excess * (2**16 / max(np.abs(excess).max(), 1))).astype(np.int64)
    # At each place, take the one of a few random batches that best undoes the drift so far.
    places = np.arange(count).repeat(_CANDIDATES)
    candidates = (places + below(seed, np.arange(len(places)), count - places)).reshape(count, _CANDIDATES)
    order, drift = np.arange(count), np.zeros(corpora, np.int64)
    for place, among in enumerate(candidates):
        best = among[(excess[order[among]] @ drift).argmin()]
        order[place], order[best] = order[best], order[place]
        drift += excess[order[place]]
    return order
