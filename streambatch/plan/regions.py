"""The stretches of time that crops must stay inside."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streambatch.arrays import Floats, Ints
from streambatch.plan.integers import edges_of


@dataclass(frozen=True, eq=False)
class Regions:
    """Those of some examples, one example after the other."""

    counts: Ints  # For each example.
    seconds: Floats  # (2, regions): where each starts and ends.

    @cached_property
    def edges(self) -> Ints:
        return edges_of(self.counts)

    def __getitem__(self, examples: slice) -> "Regions":
        own = slice(self.edges[examples.start], self.edges[examples.stop])
        return Regions(self.counts[examples], self.seconds[:, own])

    @staticmethod
    def join(parts: Sequence["Regions"]) -> "Regions":
        counts = np.concatenate([part.counts for part in parts])
        return Regions(counts, np.concatenate([part.seconds for part in parts], axis=1))
