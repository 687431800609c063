"""Planned batches."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from streambatch.arrays import Floats, Ints, Mask
from streambatch.plan.integers import edges_of, spread
from streambatch.plan.rows import Rows

_QUADRATIC_SECONDS = 15  # The length at which attention costs a typical speech encoder as much as all else.


@dataclass(frozen=True)
class Job:
    """One batch to read."""

    rows: Rows
    line: Ints | None = None  # For packing: equal for the pieces of one row.
    repeated: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Ints | Mask | slice) -> "Job":
        return Job(self.rows[which], None if self.line is None else self.line[which], self.repeated)

    def stand_in(self, row: int = 0) -> "Job":
        """One of these rows again, for a step that would otherwise have none."""
        return replace(self[row : row + 1], repeated=True)


@dataclass(frozen=True)
class Batches:
    """A list of jobs, in columns: job i holds `rows[order[edges[i]:edges[i + 1]]]`."""

    rows: Rows
    order: Ints
    edges: Ints
    line: Ints | None  # In the order of `order`.
    oversize: Rows  # Left out, because each breaks a limit alone.
    short: Rows  # Left out, because they would not fill a batch.

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, at: int) -> Job:
        return self.joined[self.edges.item(at) : self.edges.item(at + 1)]  # Plain integers slice faster.

    @cached_property
    def joined(self) -> Job:
        """All jobs end to end."""
        return Job(self.rows[self.order], self.line)

    @property
    def sizes(self) -> Ints:
        return np.diff(self.edges)

    @property
    def firsts(self) -> Ints:
        """The row that opens each batch."""
        return self.order[self.edges[:-1]]

    def take(self, which: Ints) -> "Batches":
        """These batches, in this order."""
        sizes = self.sizes[which]
        places = spread(self.edges[which], sizes)
        line = None if self.line is None else self.line[places]
        return replace(self, order=self.order[places], edges=edges_of(sizes), line=line)

    def costs(self) -> Ints | Floats:
        """What each batch costs a model."""
        if not len(self.rows.length):
            return self.sizes
        lead = self.rows.length[0].take(self.order)
        starts = self.edges[:-1]
        if self.line is not None:
            return np.asarray(np.add.reduceat(lead, starts))
        longest = np.maximum.reduceat(lead, starts)
        rate = self.rows.rate
        quadratic = rate[self.firsts] * _QUADRATIC_SECONDS if rate.all() else int(lead.sum()) / len(lead) + 1
        return np.asarray(self.sizes * longest * (1 + longest / quadratic))
