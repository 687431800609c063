"""Deals a pass's batches to ranks and workers. It needs little more than each window's number of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Floats, Ints, Mask
from streambatch.plan.integers import draw, edges_of, even_draw, ranks, seed_of, stable_order
from streambatch.plan.order import cost_ranks

_STRATA = 16
_MIX_REACH = 2 * _STRATA  # A mix is even only in the order of its places, so its batches move no further than this.


def turns_of(count: int, takers: int, taker: int) -> int:
    """How many of `count` things one taker gets, if all take turns."""
    return (count + takers - 1 - taker) // takers


def _turns_before(count: int, takers: int, taker: int) -> int:
    """How many of them the takers before it get."""
    return taker * (count // takers) + min(taker, count % takers)


def _priorities(seed: int, turns: Ints) -> Ints:
    """How dear a batch each of a worker's turns should get: random, but even over every 16 turns."""
    rounds = np.arange(turns[0] // _STRATA, turns[-1] // _STRATA + 1)
    every = np.arange(rounds[0] * _STRATA, (rounds[-1] + 1) * _STRATA)
    stratum = stable_order(every // _STRATA - rounds[0], draw(seed, every)) % _STRATA
    within_stratum = np.repeat(even_draw(seed, rounds), _STRATA)
    priorities = (stratum << 32) | within_stratum
    return np.asarray(priorities[turns - every[0]])


class Places:
    """Where each window's batches lie in the list of a pass.

    The list is made of parts that have `stride` windows each. The `quotas` of all are known ahead, and `sizes_in` a
    part gives the batches of its windows. So a reader counts only the parts that it serves.
    """

    def __init__(self, quotas: Ints, stride: int, sizes_in: Callable[[int], Ints]) -> None:
        self._part_edges = edges_of(quotas)
        self._stride = stride
        self._sizes_in = sizes_in
        self.windows = len(quotas) * stride
        self.end = int(self._part_edges[-1])

    @staticmethod
    def of(sizes: Ints) -> "Places":
        return Places(sizes.sum(keepdims=True), len(sizes), [sizes].__getitem__)

    def _edges_in(self, part: int) -> Ints:
        return np.asarray(self._part_edges[part] + edges_of(self._sizes_in(part)))

    def window_at(self, place: int) -> int:
        """Past the end of the list, that is the number of windows."""
        if place >= self.end:
            return self.windows
        part = int(np.searchsorted(self._part_edges, place, "right")) - 1
        return part * self._stride + int(np.searchsorted(self._edges_in(part), place, "right")) - 1

    def of_window(self, window: int) -> range:
        part, own = divmod(window, self._stride)
        return range(*self._edges_in(part)[own : own + 2].tolist())

    @cached_property
    def edges(self) -> Ints:
        """The place at which each window starts, and the end. It counts all parts."""
        return edges_of(np.concatenate([self._sizes_in(part) for part in range(len(self._part_edges) - 1)]))


class _Run(NamedTuple):
    """The places that one worker of one rank serves."""

    worker: int
    first: int
    turns: int


@dataclass(frozen=True)
class Deal:
    """A pass is one list of batches, window after window. Places past its end stand for repeated rows.

    Each rank gets a run of the list. Worker w of a rank serves its steps w, w + workers, ... from a run within that,
    so it touches only its own windows. If `in_order`, the ranks and workers take batches in turn instead.
    """

    places: Places
    total: int  # Steps over all ranks.
    world_size: int
    in_order: bool
    mix_costs: Callable[[int], Ints | Floats] | None  # For a mix: the cost at each place of a window.
    seed: int

    def steps(self, rank: int) -> int:
        return turns_of(self.total, self.world_size, rank)

    def window_seed(self, window: int) -> int:
        return seed_of(self.seed, "window", window)

    def _run(self, rank: int, workers: int, worker: int) -> _Run:
        steps = self.steps(rank)
        first = _turns_before(self.total, self.world_size, rank) + _turns_before(steps, workers, worker)
        return _Run(worker, first, turns_of(steps, workers, worker))

    def _of_window(self, window: int) -> range:
        """The places past the end of the list count as one more window."""
        return range(self.places.end, self.total) if window == self.places.windows else self.places.of_window(window)

    def _share(self, run: _Run, turn: int) -> tuple[int, int, Ints]:
        """The window of a run's `turn`, the turn at which the run enters it, and the places that it serves there."""
        window = self.places.window_at(run.first + turn)
        own = self._of_window(window)
        low = max(run.first, own.start)
        high = min(run.first + run.turns, own.stop)
        if window == self.places.windows:
            return window, turn, np.arange(run.first + turn, high)
        return window, low - run.first, self._by_wanted_cost(run, window, np.arange(low, high))

    def _by_wanted_cost(self, run: _Run, window: int, places: Ints) -> Ints:
        """The wanted cost of a step depends on the step alone, so it is alike on all ranks."""
        turns = places - run.first
        own = self.places.of_window(window)
        if self.mix_costs is None:
            costs = cost_ranks(self.window_seed(window), len(own))
            rounds = np.zeros_like(turns)
        elif self.world_size == 1:
            return places
        else:
            costs = ranks(self.mix_costs(window))
            rounds = turns // _MIX_REACH
        by_cost = places[stable_order(rounds, costs[places - own.start])]
        priorities = _priorities(seed_of(self.seed, "lane", run.worker), turns)
        return by_cost[np.argsort(stable_order(rounds, priorities))]

    def shares(self, rank: int, workers: int, step: int, stop: int) -> Iterator[tuple[int, Ints]]:
        """Steps `step`, `step + workers`, ... before `stop`, as windows and the places within them."""
        stop = min(stop, self.steps(rank))
        run = self._run(rank, workers, step % workers)
        while step < stop:
            if self.in_order:
                place = step * self.world_size + rank
                window = self.places.window_at(place)
                places: Ints = np.arange(place, self._of_window(window).stop, workers * self.world_size)
            else:
                turn = step // workers
                window, entered, places = self._share(run, turn)
                places = places[turn - entered :]
            places = places[: len(range(step, stop, workers))]
            yield window, places - self._of_window(window).start
            step += workers * len(places)

    def served(self, workers: int, steps: int) -> Mask:
        """Which batches of the list have been handed out once every rank has taken `steps` steps.

        It equals `steps_of(workers) < steps`, but orders one window for each reader, and not all.
        """
        listed = self.places.end
        done = np.zeros(max(self.total, listed), bool)
        if self.in_order:
            done[: min(steps * self.world_size, self.total)] = True
            return done[:listed]
        for rank, worker in np.ndindex(self.world_size, workers):
            run = self._run(rank, workers, worker)
            turns = min(run.turns, turns_of(steps, workers, worker))
            entered = turns
            if 0 < turns < run.turns:
                _, entered, places = self._share(run, turns)
                done[places[: turns - entered]] = True
            done[run.first : run.first + entered] = True
        return done[:listed]

    def steps_of(self, workers: int) -> Ints:
        """The step at which each batch of the list is served. One that gets none has a step past the last."""
        steps = np.full(max(self.total, self.places.end), self.total)
        for rank, worker in np.ndindex(self.world_size, workers):
            step = worker
            for window, places in self.shares(rank, workers, worker, self.total):
                steps[self._of_window(window).start + places] = step + workers * np.arange(len(places))
                step += workers * len(places)
        return steps[: self.places.end]
