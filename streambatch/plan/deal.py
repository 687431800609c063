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

    sizes: Ints  # Batches in each window.
    total: int  # Steps over all ranks.
    world_size: int
    in_order: bool
    mix_costs: Callable[[int], Ints | Floats] | None  # For a mix: the cost at each place of a window.
    seed: int

    @cached_property
    def edges(self) -> Ints:
        """The place at which each window starts, and the end of the list."""
        return edges_of(self.sizes)

    def window_at(self, place: int) -> int:
        """Past the end of the list, that is the number of windows."""
        return int(np.searchsorted(self.edges, place, "right")) - 1

    def steps(self, rank: int) -> int:
        return turns_of(self.total, self.world_size, rank)

    def window_seed(self, window: int) -> int:
        return seed_of(self.seed, "window", window)

    def _run(self, rank: int, workers: int, worker: int) -> _Run:
        steps = self.steps(rank)
        first = _turns_before(self.total, self.world_size, rank) + _turns_before(steps, workers, worker)
        return _Run(worker, first, turns_of(steps, workers, worker))

    def _share(self, run: _Run, turn: int) -> tuple[int, int, Ints]:
        """The window of a run's `turn`, the turn at which the run enters it, and the places that it serves there."""
        window = self.window_at(run.first + turn)
        end = run.first + run.turns
        if window == len(self.sizes):
            return window, turn, np.arange(run.first + turn, end)
        low = max(run.first, int(self.edges[window]))
        high = min(end, int(self.edges[window + 1]))
        return window, low - run.first, self._by_wanted_cost(run, window, np.arange(low, high))

    def _by_wanted_cost(self, run: _Run, window: int, places: Ints) -> Ints:
        """The wanted cost of a step depends on the step alone, so it is alike on all ranks."""
        turns = places - run.first
        if self.mix_costs is None:
            costs = cost_ranks(self.window_seed(window), int(self.sizes[window]))
            rounds = np.zeros_like(turns)
        elif self.world_size == 1:
            return places
        else:
            costs = ranks(self.mix_costs(window))
            rounds = turns // _MIX_REACH
        by_cost = places[stable_order(rounds, costs[places - self.edges[window]])]
        priorities = _priorities(seed_of(self.seed, "lane", run.worker), turns)
        return by_cost[np.argsort(stable_order(rounds, priorities))]

    def shares(self, rank: int, workers: int, step: int, stop: int) -> Iterator[tuple[int, Ints]]:
        """Steps `step`, `step + workers`, ... before `stop`, as windows and the places within them."""
        stop = min(stop, self.steps(rank))
        run = self._run(rank, workers, step % workers)
        while step < stop:
            if self.in_order:
                place = step * self.world_size + rank
                window = self.window_at(place)
                end = self.total if window == len(self.sizes) else int(self.edges[window + 1])
                places: Ints = np.arange(place, end, workers * self.world_size)
            else:
                turn = step // workers
                window, entered, places = self._share(run, turn)
                places = places[turn - entered :]
            places = places[: len(range(step, stop, workers))]
            yield window, places - self.edges[window]
            step += workers * len(places)

    def served(self, workers: int, steps: int) -> Mask:
        """Which batches of the list have been handed out once every rank has taken `steps` steps."""
        listed = int(self.edges[-1])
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
