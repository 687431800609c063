"""Batches that hold the same number of rows of each of several groups. Those rows of one group are a tuple."""

from collections import deque
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.copies import copy_numbers
from streambatch.plan.integers import edges_of, places_in_runs, run_edges, stable_order
from streambatch.plan.limits import UNLIMITED
from streambatch.plan.rows import Rows


class Tuples(NamedTuple):
    members: Ints  # Rows, tuple after tuple.
    edges: Ints

    @property
    def sizes(self) -> Ints:
        return np.diff(self.edges)


def tuples_of(rows: Rows, segments: list[Ints], noise: Ints, size: int, *, by_length: bool) -> Tuples:
    """The full ones, and then a short one for each group that has rows left. Which those are is left to `noise`."""
    kinds = [*segments, rows.group]
    copy = copy_numbers(*segments, rows.example)  # A tuple gets an example twice only once the others are used up.
    order = stable_order(*kinds, copy, noise)
    counts = np.diff(run_edges(*(key[order] for key in kinds)))
    left = counts % size
    is_left = places_in_runs(counts) >= np.repeat(counts - left, counts)
    full = order[~is_left]
    if by_length:
        full = full[stable_order(*(key[full] for key in (*kinds, copy, rows.length[0])))]
    sizes = np.concatenate([np.full(len(full) // size, size), left[left > 0]])
    return Tuples(np.concatenate([full, order[is_left]]), edges_of(sizes))


class _Batch:
    def __init__(self) -> None:
        self.tuples: dict[int, int] = {}  # By group.
        self._rows = 0
        self._cap = UNLIMITED

    def has_room(self, rows: int, cap: int) -> bool:
        return not self._rows or self._rows + rows <= min(self._cap, cap)

    def add(self, number: int, group: int, rows: int, cap: int) -> None:
        self.tuples[group] = number
        self._rows += rows
        self._cap = min(self._cap, cap)


def fill(bounds: Ints, groups: list[int], sizes: list[int], caps: list[int]) -> list[list[int]]:
    """The tuples of each batch. They are taken in order, but one whose group is in the batch waits for the next."""
    batches = []
    for at, end in pairwise(bounds.tolist()):
        waiting: dict[int, deque[int]] = {}
        while waiting or at < end:
            batch = _Batch()
            for group, queue in waiting.items():
                if not batch.has_room(sizes[queue[0]], caps[queue[0]]):
                    break
                number = queue.popleft()
                batch.add(number, group, sizes[number], caps[number])
            for group in batch.tuples:
                if not waiting[group]:
                    del waiting[group]
            while at < end and batch.has_room(sizes[at], caps[at]):
                if groups[at] in batch.tuples:
                    waiting.setdefault(groups[at], deque()).append(at)
                else:
                    batch.add(at, groups[at], sizes[at], caps[at])
                at += 1
            batches.append(list(batch.tuples.values()))
    return batches
