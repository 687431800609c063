"""Draws a second example for each row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.crops import Within
from streambatch.plan.integers import below


class Ranges(NamedTuple):
    """For each example, the candidates [low, high) that it may get, but for a gap among them."""

    low: Ints
    high: Ints
    gap_low: Ints
    gap_count: Ints

    def of(self, examples: Ints | slice) -> "Ranges":
        return Ranges(*(column[examples] for column in self))

    @property
    def sizes(self) -> Ints:
        return np.asarray(self.high - self.low - self.gap_count)


@dataclass(frozen=True, eq=False)
class Choice:
    """What the examples of a corpus may be paired with."""

    candidates: Ints  # Examples of the partners' corpus.
    ranges: Ranges | None = None  # None if each may get any.

    def draw(self, seed: int, tags: Ints, examples: Ints) -> Ints:
        """A partner for each of these rows."""
        if self.ranges is None:
            return np.asarray(self.candidates[below(seed, tags, len(self.candidates))])
        own = self.ranges.of(examples)
        place = own.low + below(seed, tags, own.sizes)
        place += np.where(place >= own.gap_low, own.gap_count, 0)
        return np.asarray(self.candidates[place])


@dataclass(frozen=True, eq=False)
class Pairing:
    """A partner whose fields count against the limits."""

    choice: Choice
    lengths: Mapping[int, Ints]  # For each of its axes, the stored length of every example that it comes from.
    within: Within | None = None  # The regions of those examples, if its crop must lie in one.
