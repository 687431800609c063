"""Gives every pass through a table the same number of batches.

A few draws are counted, and the most that they have, with a margin, is the length. A draw with fewer batches splits
some, and one with more is made again.
"""

import itertools
import logging
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import OptionError
from streambatch.plan.batches import Batcher, Mixing
from streambatch.plan.integers import ceil_div, seed_of
from streambatch.plan.passes import Pass, steps_for
from streambatch.plan.recipe import Budget
from streambatch.plan.rows import Rows
from streambatch.plan.sampler import NoStepsError, Sampler
from streambatch.plan.sizing import Sizing
from streambatch.plan.windows import Tally, Windows

log = logging.getLogger("streambatch")

_REMEMBER_ROWS = 2_000_000  # From here on, cutting a whole pass is too dear to do in every process.
_PROBES = 4
_PROBES_OF_UNLIKE_LAPS = 16
_PROBE_ROWS = 50_000  # For each probe that is wanted. A large corpus has fewer.
_LEAST_TRIES = 32
_MOST_TRIES = 1000
_TRIED_ROWS = 20_000_000
_TRIES_OF_A_SIZE = 8  # After so many, windows are joined, which sorts better.
_KEPT_TALLIES = 64

# Computes the array with this key once for all processes. It holds a lock meanwhile, so calls must not nest.
Remember = Callable[[int, Callable[[], Ints]], Ints]


def tries_for(rows: float) -> range:
    return range(int(min(max(_TRIED_ROWS / rows, _LEAST_TRIES), _MOST_TRIES)))


def joined_for(edges: Ints, attempt: int, *, is_ranged: bool) -> Ints:
    """The edges of as many windows, of which later attempts leave more and more empty."""
    together = 1 << min(attempt // _TRIES_OF_A_SIZE, len(edges).bit_length()) if is_ranged else 1
    return edges[np.minimum(ceil_div(np.arange(len(edges)), together) * together, len(edges) - 1)]


def all_left_out() -> NoStepsError:
    return NoStepsError(
        "Every row is skipped or left out, so an epoch would have zero steps. Raise the limits, or lower drop= or "
        "min_cuts. With group_size, each tuple of a batch needs a group of its own."
    )


def warn_of_excess(number: int, batches: int) -> None:
    log.warning("No draw of pass %d fits the length of an epoch, so %d batch(es) count as 'tail'.", number, batches)


class Passes(ABC):
    """All passes under one budget. `mark` names all else that they depend on."""

    def __init__(self, batcher: Batcher, rows: float, mark: Callable[[], object], remember: Remember | None) -> None:
        self.batcher = batcher
        self._mark = mark
        self._remember = remember if rows >= _REMEMBER_ROWS else None
        self._tallies: dict[int, Tally] = {}

    @property
    @abstractmethod
    def batches(self) -> int:
        """Of each pass, before they are evened out over the ranks."""

    @abstractmethod
    def whole(self, number: int) -> Pass: ...

    @cached_property
    def total(self) -> int:
        """The steps of a pass, over all ranks."""
        budget: Budget = self.batcher.budget
        if not self.batches:
            raise all_left_out()
        total = steps_for(self.batches, budget)
        if not total:
            raise OptionError(
                f"tail='drop' leaves zero steps: there are {self.batches} batches for {budget.world_size} "
                f"rank(s) and step_multiple={budget.step_multiple}. Use tail='split', or lower the limits."
            )
        return total

    def remembered(self, what: object, compute: Callable[[], Ints]) -> Ints:
        return self._remember(seed_of(self._mark(), what), compute) if self._remember else compute()

    def recall(self, what: object, compute: Callable[[], Tally]) -> Tally:
        key = seed_of(what)
        if key not in self._tallies:
            if len(self._tallies) > _KEPT_TALLIES:
                self._tallies.clear()
            self._tallies[key] = Tally(*self.remembered(what, lambda: np.array(compute())))
        return self._tallies[key]

    def seed(self, number: int, attempt: int = 0) -> int:
        recipe = self.batcher.recipe
        return seed_of(recipe.seed, recipe.drawn_as(number), attempt)


class DrawnPasses(Passes):
    """Each is counted whole when it starts. Version 1 has a kind of its own."""

    @abstractmethod
    def windows(self, number: int, attempt: int) -> tuple[Windows, Counter[str]]:
        """Those of one draw, with what has no row in them."""

    @abstractmethod
    def choose(self, number: int) -> tuple[int, int]:
        """The number and the attempt of the draw that makes a pass."""

    def chosen_windows(self, number: int, choice: tuple[int, int]) -> tuple[Windows, Counter[str]]:
        """Version 1 overrides it."""
        return self.windows(*choice)

    def tally(self, number: int, attempt: int = 0) -> Tally:
        return self.recall(self.seed(number, attempt), lambda: Tally.of(self.windows(number, attempt)[0], self.batcher))


class CountedPasses(DrawnPasses):
    def __init__(self, sampler: Sampler, mark: Callable[[], object], remember: Remember | None) -> None:
        super().__init__(sampler.batcher, sampler.series.lap_rows, mark, remember)
        self.sampler = sampler

    def whole(self, number: int) -> Pass:
        return CountedPass(self, number, self.sampler.sizing)

    def windows(self, number: int, attempt: int) -> tuple[Windows, Counter[str]]:
        seed = self.seed(number, attempt)
        draw = self.sampler.draw(number, seed)
        edges = joined_for(draw.edges, attempt, is_ranged=self.sampler.sizing.is_ranged)
        return draw.windows(edges, seed), draw.series.numbering.dropped

    @property
    def _are_alike(self) -> bool:
        """Whether all passes have as many batches."""
        sampler = self.sampler
        recipe = sampler.recipe
        if not recipe.shuffle:
            return True
        if sampler.series.laps_differ or recipe.chunks_vary:
            return False
        is_unshuffled = recipe.ordering == "stored" and not sampler.series.numbering.lengths_vary
        is_plain = not recipe.group_size and sampler.series.repeats is None
        return sampler.all_are_full or (is_unshuffled and is_plain)

    def _probes(self) -> tuple[list[Tally], bool]:
        """And whether they are too few to show the spread."""
        if self._are_alike:
            return [self.tally(0)], False
        series = self.sampler.series
        wanted = _PROBES_OF_UNLIKE_LAPS if series.laps_differ else _PROBES
        affordable = max(int(wanted * _PROBE_ROWS / series.lap_rows), 1)
        return [self.tally(number) for number in range(min(wanted, affordable))], affordable < wanted

    def _unseen_spread(self, counts: list[int]) -> int:
        """Sorted batches vary little but for the last of each kind in a window. Other ones each vary."""
        sampler = self.sampler
        is_steady = sampler.recipe.ordering == "bucketed" and not sampler.series.numbering.lengths_vary
        causes = counts[0] // 4
        if is_steady and not sampler.series.laps_differ:
            causes = min(causes, sampler.window_count(1) * sampler.sizing.kinds)
        return math.isqrt(causes // len(counts))

    @cached_property
    def batches(self) -> int:
        probes, are_few = self._probes()
        counts = [probe.total for probe in probes]
        margin = self._unseen_spread(counts) if are_few else 0
        if self.batcher.drops_short:  # Splitting would make short batches, so it is the fewest that count.
            return max(min(counts) - margin, min(max(counts), 1))
        if self.sampler.series.laps_differ and not self._are_alike:  # No other draw changes what a lap holds.
            margin += (max(counts) - min(counts) + 1) // 2
        return max(counts) + min(margin, int(probes[0].pieces.sum()) // 2)

    def _misfit(self, count: int) -> float:
        """By how many batches a draw misses the length."""
        if not count:
            return math.inf
        if self.batcher.drops_short:
            return max(self.total - count, 0)
        return max(count - max(self.total, self.batches), 0)

    def _tries(self) -> Iterator[int]:
        return iter([0] if self._are_alike else tries_for(self.sampler.series.lap_rows))

    def choose(self, number: int) -> tuple[int, int]:
        """The first that fits, or else the nearest."""
        misfits = {}
        for attempt in self._tries():
            misfits[attempt] = self._misfit(self.tally(number, attempt).total)
            if not misfits[attempt]:
                return number, attempt
        attempt = min(misfits, key=misfits.__getitem__)
        if math.isinf(misfits[attempt]):  # It has no row at all, but its steps need one to repeat.
            return next(later for later in itertools.count() if self.tally(later).total), 0
        return number, attempt


class CountedPass(Pass):
    def __init__(self, passes: DrawnPasses, number: int, sizing: Sizing, mixing: Mixing | None = None) -> None:
        super().__init__(number, passes.batcher, sizing, mixing)
        self._passes = passes

    @property
    def total(self) -> int:
        return self._passes.total

    @cached_property
    def _choice(self) -> tuple[int, int]:
        return self._passes.choose(self.number)

    @cached_property
    def _drawn(self) -> tuple[Windows, Counter[str]]:
        return self._passes.chosen_windows(self.number, self._choice)

    @cached_property
    def tally(self) -> Tally:
        passes = self._passes
        tally = passes.tally(*self._choice)
        excess = tally.total - max(passes.total, passes.batches)
        if excess > 0 and not self.batcher.drops_short:
            warn_of_excess(self.number, excess)
        return tally

    @property
    def rowless(self) -> Counter[str]:
        return self._drawn[1]

    def rows(self, window: int) -> tuple[Rows, int]:
        windows, _ = self._drawn
        return windows.rows(window, window + 1), windows.seed
