"""Deals a pass's batches to ranks and workers. It needs little more than each window's number of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.batches import Batches
from streambatch.plan.integers import draw, edges_of, even_draw, ranks, seed_of, stable_order

_STRATA = 16


def _priorities(seed: int, turns: Ints) -> Ints:
    """How dear a batch each of a reader's turns should get: random, but even over every 16 turns."""
    rounds = np.arange(turns[0] // _STRATA, turns[-1] // _STRATA + 1)
    every = np.arange(rounds[0] * _STRATA, (rounds[-1] + 1) * _STRATA)
    stratum = stable_order(every // _STRATA - rounds[0], draw(seed, every)) % _STRATA
    return np.asarray((stratum << 32 | np.repeat(even_draw(seed, rounds), _STRATA))[turns - every[0]])


@dataclass(frozen=True)
class Deal:
    """A pass is one list of batches, window after window. Places past its end stand for repeated rows.

    Each rank gets a run of the list. Lane w of a rank serves its steps w, w + workers, ... from a run within that,
    so it touches only its own windows. If `in_order`, the ranks and lanes take batches in turn instead.
    """

    sizes: Ints  # Batches in each window.
    total: int  # Steps over all ranks.
    world_size: int
    in_order: bool
    mix_costs: Callable[[int], Ints] | None  # For a mix: the cost at each place of a window.
    seed: int

    def steps(self, rank: int) -> int:
        return (self.total + self.world_size - 1 - rank) // self.world_size

    def window_seed(self, window: int) -> int:
        return seed_of(self.seed, "window", window)

    def _lane(self, rank: int, workers: int, lane: int) -> tuple[int, int]:
        """The place at which a lane's run starts, and its length."""
        steps = self.steps(rank)
        before_rank = rank * (self.total // self.world_size) + min(rank, self.total % self.world_size)
        before_lane = lane * (steps // workers) + min(lane, steps % workers)
        return before_rank + before_lane, (steps + workers - 1 - lane) // workers

    def _share(self, starts: Ints, first: int, count: int, lane: int, turn: int) -> tuple[int, int, Ints]:
        """The window of a lane's `turn`, the turn at which the lane enters it, and the places it serves there."""
        window = int(np.searchsorted(starts, first + turn, "right")) - 1
        if window == len(self.sizes):
            return window, turn, np.arange(first + turn, first + count)
        low, high = max(first, int(starts[window])), min(first + count, int(starts[window + 1]))
        places = np.arange(low, high)
        if self.mix_costs and self.world_size == 1:
            return window, low - first, places
        if self.mix_costs:  # A mix is even only in the order of its places, so batches move no further than they must.
            costs, rounds = ranks(self.mix_costs(window)), (places - first) // (2 * _STRATA)
        else:
            costs, rounds = Batches.cost_ranks(self.window_seed(window), int(self.sizes[window])), 0 * places
        # The wanted cost of a step depends on the step alone, so it is alike on all ranks.
        wanted = np.argsort(stable_order(rounds, _priorities(seed_of(self.seed, "lane", lane), places - first)))
        return window, low - first, places[stable_order(rounds, costs[places - starts[window]])][wanted]

    def shares(self, rank: int, workers: int, step: int, stop: int) -> Iterator[tuple[int, Ints]]:
        """Steps `step`, `step + workers`, ... before `stop`, as windows and the places within them."""
        starts, stop = edges_of(self.sizes), min(stop, self.steps(rank))
        lane = step % workers
        while step < stop:
            if self.in_order:
                window = int(np.searchsorted(starts, step * self.world_size + rank, "right")) - 1
                end = self.total if window == len(self.sizes) else starts[window + 1]
                places = np.arange(step * self.world_size + rank, end, workers * self.world_size)
            else:
                window, entered, places = self._share(starts, *self._lane(rank, workers, lane), lane, step // workers)
                places = places[step // workers - entered :]
            places = places[: -(-(stop - step) // workers)]
            yield window, places - starts[window]
            step += workers * len(places)

    def served(self, workers: int, steps: int) -> Ints:
        """Which batches of the list have been handed out once every rank has taken `steps` steps."""
        starts = edges_of(self.sizes)
        done = np.zeros(max(self.total, starts[-1]), bool)
        if self.in_order:
            done[: min(steps * self.world_size, self.total)] = True
        for rank, lane in np.ndindex(0 if self.in_order else self.world_size, workers):
            first, count = self._lane(rank, workers, lane)
            turns = entered = min(count, (steps + workers - 1 - lane) // workers)
            if 0 < turns < count:
                _, entered, places = self._share(starts, first, count, lane, turns)
                done[places[: turns - entered]] = True
            done[first : first + entered] = True
        return done[: starts[-1]]
