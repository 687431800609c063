"""A batch while it is being made."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from streambatch.arrays import AnyArray, Ints
from streambatch.plan.jobs import Job


class Added(NamedTuple):
    """A sequence that a transform has added."""

    arrays: list[AnyArray]  # With time first.
    is_time_last: bool  # In the batch.


@dataclass
class Draft:
    """Every list and array has one item for each of its rows."""

    job: Job
    rows: Ints  # Their numbers in the window.
    keys: list[str]
    lens: dict[str, Ints]
    values: dict[str, list[Any]] = field(default_factory=dict)  # The fields that have no time axis.
    arrays: dict[str, list[Any]] = field(default_factory=dict)  # The sequences that cannot go straight into the batch.
    added: dict[str, Added] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def without(self, failed: Container[int]) -> "Draft":
        if not failed:
            return self
        keep = [at for at, row in enumerate(self.rows.tolist()) if row not in failed]
        places = np.array(keep, np.int64)
        return Draft(
            self.job[places],
            self.rows[places],
            [self.keys[at] for at in keep],
            {name: column[places] for name, column in self.lens.items()},
            {name: [column[at] for at in keep] for name, column in self.values.items()},
            {name: [column[at] for at in keep] for name, column in self.arrays.items()},
            {name: own._replace(arrays=[own.arrays[at] for at in keep]) for name, own in self.added.items()},
        )
