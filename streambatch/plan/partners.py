"""Draws a second example for each row."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.integers import below


@dataclass(frozen=True, kw_only=True, eq=False)
class Choice:
    """What each example of a corpus may be paired with: a range of the candidates, less a gap inside it."""

    candidates: Ints  # Examples of the partners' corpus.
    low: Ints
    count: Ints  # Without the gap.
    gap_low: Ints
    gap_count: Ints

    def draw(self, seed: int, tags: Ints, examples: Ints) -> Ints:
        """A partner for each of these rows."""
        place = self.low[examples] + below(seed, tags, self.count[examples])
        place += np.where(place >= self.gap_low[examples], self.gap_count[examples], 0)
        return np.asarray(self.candidates[place])


@dataclass(frozen=True, eq=False)
class Pairing:
    """A partner whose fields count against the limits."""

    choice: Choice
    lengths: Mapping[int, Ints]  # For each of its axes, the stored length of every example that it comes from.
