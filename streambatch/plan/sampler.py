"""Says which rows are in which window of a pass through one table."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import OptionError
from streambatch.plan.batches import Batcher
from streambatch.plan.integers import seed_of
from streambatch.plan.laps import Lap
from streambatch.plan.numbering import Numbering
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Rows, block_target
from streambatch.plan.series import Series
from streambatch.plan.sizing import Flow, sizing_of
from streambatch.plan.table import Table
from streambatch.plan.windows import Windows

LARGE_ROWS = 2_000_000  # More than a process should cut before its first batch.
SAMPLE_ROWS = 4096

_Places = TypeVar("_Places", int, Ints)


def series_of(table: Table, recipe: Recipe, budget: Budget, name: Callable[[int], str], seed: int | None) -> Series:
    """`seed` decides the sizes of chunks that vary. With none they are as large as they can be."""
    return Series(Numbering(table, recipe, seed=seed, target=block_target(budget.buffer_bytes), name=name))


def longest_rows(series: Series, budget: Budget, name: Callable[[int], str]) -> Iterator[Rows]:
    """Every row that is served, as long as any draw could make it, a slice at a time."""
    recipe = series.numbering.recipe
    if recipe.chunks_vary:
        series = series_of(series.numbering.table, recipe, budget, name, None)
    for rows in series.numbering.all_longest():
        served = rows if series.repeats is None else rows[series.repeats[rows.tag] > 0]
        if len(served):
            yield served


class NoStepsError(OptionError):
    """Nothing is left to serve."""


def refuse_oversize(batcher: Batcher, series: Series, name: Callable[[int], str]) -> None:
    """Chunks are many, so they are all looked at only if a first one breaks a limit."""
    firsts = series.numbering.first_chunks()
    if firsts is None or not all(batcher.caps(rows).all() for rows in firsts):
        batcher.refuse_oversize(longest_rows(series, batcher.budget, name))


def no_rows(who: str, examples: int) -> NoStepsError:
    return NoStepsError(
        f"{who} no rows to batch, so an epoch would have zero steps: the {examples} example(s) are all filtered out, "
        "unreadable or shorter than a chunk. Loosen where=, repeat= or chunking=."
    )


def at_full_batches(places: _Places, batcher: Batcher) -> _Places:
    """Moves places back to where a batch starts, if all batches have as many rows. Then only the last is short."""
    return places - places % (batcher.fixed_rows or 1)


def stored_starts(batcher: Batcher, numbering: Numbering) -> Ints | None:
    """Where batches start if windows are ignored. Ending windows there gives RETURNN's batches throughout."""
    table = numbering.table
    is_plain = table.groups is None and table.repeats is None and not batcher.recipe.packing
    if batcher.recipe.ordering != "stored" or len(numbering) > LARGE_ROWS or numbering.lengths_vary or not is_plain:
        return None
    batches = batcher.cut(numbering.longest(np.arange(len(numbering))), seed=0)
    return np.unique(np.append(batches.rows.tag[batches.firsts], 0))


class Sampler:
    """Draws the windows of any pass. They are sized in batches, so it also makes the `batcher` that goes with them.

    `name` describes an example.
    """

    def __init__(self, table: Table, recipe: Recipe, budget: Budget, name: Callable[[int], str]) -> None:
        self.recipe = recipe
        self._series_of = partial(series_of, table, recipe, budget, name)
        self.series = self._series_of(seed_of(recipe.seed))
        if not self.series.lap_rows:
            raise no_rows("There are", len(table))
        sample = self.series.sample(SAMPLE_ROWS)
        self.batcher = Batcher(recipe, budget, sample, name, has_copies=self.series.most_copies > 1)
        self.sizing = sizing_of(self.batcher, [Flow(self.series, 1 / self.series.lap_rows)], is_mix=False)

    @property
    def all_are_full(self) -> bool:
        """Whether the number of rows tells the number of batches."""
        has_groups = self.series.numbering.table.groups is not None
        return bool(self.batcher.fixed_rows) and not has_groups and not self.recipe.drop

    def window_count(self, parts: int) -> int:
        """In each of so many parts of a pass."""
        return self.sizing.window_count(self.series.lap_rows / parts)

    def draw(self, number: int, seed: int, parts: int = 1) -> "Draw":
        """Of a pass. Its `number` decides the copies of each row and where crops lie, and `seed` all else."""
        number = self.recipe.drawn_as(number)
        series = self._series_of(seed) if self.recipe.chunks_vary else self.series
        lap = series.lap(number, seed, self.sizing.grain)
        edges = self._between_batches(lap.window_edges(parts, self.window_count(parts)))
        return Draw(series, lap, edges, seed_of(self.recipe.seed, "crop", number))

    def _between_batches(self, edges: Ints) -> Ints:
        """Moves the edges of windows back to those of batches, where those are known ahead."""
        starts = edges[:-1]
        if self.batcher.fixed_rows and not self.sizing.grain.piece:
            starts = at_full_batches(starts, self.batcher)
        elif len(starts) > 1 and self._stored_starts is not None:
            starts = self._stored_starts[np.searchsorted(self._stored_starts, starts, "right") - 1]
        return np.append(starts, edges[-1])

    @cached_property
    def _stored_starts(self) -> Ints | None:
        return stored_starts(self.batcher, self.series.numbering)


class Draw:
    """One order of all rows, and the places between its windows."""

    def __init__(self, series: Series, lap: Lap, edges: Ints, crop_seed: int) -> None:
        self.series = series
        self.lap = lap
        self.edges = edges
        self._crop_seed = crop_seed

    def _listed(self, seed: int, low: int, high: int) -> Rows:
        slots = self.lap.slots(low, high)
        return self.series.rows(slots, slots, seed=seed, crop_seed=self._crop_seed)

    def windows(self, edges: Ints, seed: int) -> Windows:
        """Those between some of its edges. `seed` decides speeds, drops and the order within them."""
        return Windows(edges, partial(self._listed, seed), seed, self.series.numbering.recipe.drop, seed)
