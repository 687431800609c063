"""Which rows release 0.1.0 put in which window."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.batches import Batcher, Mixing
from streambatch.plan.integers import edges_of, permutation, places_in_runs, seed_of, stable_order
from streambatch.plan.laps import Runs
from streambatch.plan.numbering import Numbering
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Rows, block_target
from streambatch.plan.sampler import stored_starts
from streambatch.plan.table import Table
from streambatch.plan.windows import Windows

_SAMPLE_ROWS = 4096  # Of each table.
_PROGRESS_BITS = 20


class _Numbering(Numbering):
    def _draw_numbers(self, examples: Ints) -> Ints:
        return self._in_corpus(examples)


class _Lap(NamedTuple):
    number: int
    order: Ints  # Of the blocks.
    edges: Ints  # The place in the lap at which each of those starts, and the end.


class _Laps:
    """One table as an endless series of rows: lap after lap, each through its blocks in a new order."""

    def __init__(self, numbering: Numbering, seed: int) -> None:
        self.numbering = numbering
        self._seed = seed
        self._latest: _Lap | None = None

    def _lap(self, number: int) -> _Lap:
        if self._latest is None or self._latest.number != number:
            sizes = np.diff(self.numbering.blocks)
            if self.numbering.recipe.shuffles_blocks:
                order = permutation(seed_of(self._seed, number), len(sizes))
            else:
                order = np.arange(len(sizes))
            self._latest = _Lap(number, order, edges_of(sizes[order]))
        return self._latest

    def ids(self, low: int, high: int) -> tuple[Ints, Ints]:
        """The rows at places [low, high) of the series, and their tags, which differ between laps."""
        total = len(self.numbering)
        ids: list[Ints] = [np.zeros(0, np.int64)]
        tags: list[Ints] = [np.zeros(0, np.int64)]
        for number in range(low // total, -(-high // total)):
            lap = self._lap(number)
            runs = Runs(self.numbering.blocks[lap.order], lap.edges)
            own = runs.slots(max(low - number * total, 0), min(high - number * total, total))
            ids.append(own)
            tags.append(own + number * total)
        return np.concatenate(ids), np.concatenate(tags)

    def even_parts(self, count: int) -> Ints:
        """The edges of `count` parts of the first lap, of about equal bytes and cut between blocks."""
        lap = self._lap(0)
        held = edges_of(self.numbering.block_bytes[lap.order])
        middles = held[:-1] + np.diff(held) / 2
        marks = np.arange(1, count) * (int(held[-1]) / count)
        return np.concatenate([[0], lap.edges[np.searchsorted(middles, marks)], lap.edges[-1:]])

    def places(self, amounts: Sequence[int], block_amounts: Ints) -> Ints:
        """The places in the series by which these ascending amounts have passed."""
        total = int(block_amounts.sum())
        numbers, rests = np.array([divmod(amount, total) for amount in amounts]).T
        places = numbers * len(self.numbering)
        for number in np.unique(numbers).tolist():
            lap = self._lap(number)
            here = numbers == number
            passed = edges_of(block_amounts[lap.order])
            block = np.searchsorted(passed, rests[here], "right") - 1
            part = (rests[here] - passed[block]) / block_amounts[lap.order[block]]
            inside = part * (lap.edges[block + 1] - lap.edges[block])
            places[here] += lap.edges[block] + np.rint(inside).astype(np.int64)
        return np.asarray(places)


def _listed(series: Sequence[_Laps], edges: Ints, seeds: dict[str, int], low: int, high: int) -> Rows:
    """The rows between two places of a pass. Window k has `edges[t, k]` to `edges[t, k + 1]` of table t."""
    places = (edges - edges[:, :1]).sum(axis=0)
    own = edges[:, np.searchsorted(places, low) : np.searchsorted(places, high, "right")]
    parts = []
    for table, laps in enumerate(series):
        ids, tags = laps.ids(int(own[table, 0]), int(own[table, -1]))
        parts.append(laps.numbering.drawn(ids, tags * len(series) + table, **seeds))
    if len(series) == 1:
        return parts[0]
    sizes = np.diff(own).ravel()
    window = np.repeat(np.tile(np.arange(own.shape[1] - 1), len(series)), sizes)
    progress = ((2 * places_in_runs(sizes) + 1) << _PROGRESS_BITS) // np.repeat(sizes, sizes)
    return Rows.join(parts)[stable_order(window, progress)]


class Sampler:
    """With `weights`, the tables are mixed, and a pass is as long as all together."""

    def __init__(
        self,
        tables: Sequence[Table],
        weights: Sequence[float],
        recipe: Recipe,
        budget: Budget,
        name: Callable[[int], str],
    ) -> None:
        self.tables = tables
        self.recipe = recipe
        self.is_mix = bool(weights)
        self._weights = weights
        self._numbering = partial(_Numbering, recipe=recipe, target=block_target(budget.buffer_bytes), name=name)
        self.numberings = self._numbered(seed_of(recipe.seed))
        sample = Rows.join([numbering.sample(_SAMPLE_ROWS) for numbering in self.numberings])
        self.batcher = Batcher(recipe, budget, sample, name, may_drop=False)
        self.mixing = Mixing(len(tables), self._table_of, self._amounts) if weights else None

    def _numbered(self, seed: int) -> list[Numbering]:
        return [self._numbering(table, seed=seed) for table in self.tables]

    def _table_of(self, rows: Rows) -> Ints:
        return rows.tag % len(self.tables)

    def _amounts(self, rows: Rows) -> Ints:
        return rows.amounts(self.recipe.weight_by)

    @cached_property
    def _block_amounts(self) -> list[Ints]:
        return [numbering.summed(numbering.blocks, self._amounts) for numbering in self.numberings]

    @cached_property
    def _quotas(self) -> list[Fraction]:
        """The amount of each table in a pass of a mix."""
        total = sum(int(amounts.sum()) for amounts in self._block_amounts)
        weights = list(map(Fraction, self._weights))
        return [weight / sum(weights) * total for weight in weights]

    @cached_property
    def laps(self) -> list[float]:
        """How often a pass goes through each table."""
        if not self.is_mix:
            return [1.0]
        pairs = zip(self._quotas, self._block_amounts, strict=True)
        return [float(quota / int(amounts.sum())) for quota, amounts in pairs]

    def _in_a_pass(self, of_table: Callable[[Numbering], int]) -> float:
        return math.fsum(laps * of_table(own) for laps, own in zip(self.laps, self.numberings, strict=True))

    @cached_property
    def pass_rows(self) -> float:
        return self._in_a_pass(len)

    @cached_property
    def pass_bytes(self) -> float:
        return self._in_a_pass(lambda numbering: int(numbering.block_bytes.sum()))

    @cached_property
    def window_count(self) -> int:
        most_bytes, most_rows = self.batcher.window_size(self.pass_bytes / self.pass_rows)
        needed = math.ceil(max(self.pass_bytes / most_bytes, self.pass_rows / most_rows))
        return max(1, min(needed, int(self.pass_rows)))

    def windows(self, number: int, seed: int) -> tuple[Windows, Counter[str]]:
        """With what has no row in them. `number` decides what a mix holds and where crops lie, and `seed` all else."""
        recipe = self.recipe
        number = recipe.drawn_as(number)
        if self.is_mix:
            series = [_Laps(own, seed_of(recipe.seed, "lap", at)) for at, own in enumerate(self.numberings)]
            edges = self._mixed_edges(series, number)
        else:
            (numbering,) = self._numbered(seed) if recipe.chunks_vary else self.numberings
            series = [_Laps(numbering, seed)]
            edges = self._between_batches(series[0].even_parts(self.window_count))[None]
        listed = partial(_listed, series, edges, {"seed": seed, "crop_seed": seed_of(recipe.seed, "crop", number)})
        windows = Windows((edges - edges[:, :1]).sum(axis=0), listed, seed, recipe.drop, seed)
        return windows, sum((laps.numbering.dropped for laps in series), Counter())

    def _mixed_edges(self, series: Sequence[_Laps], number: int) -> Ints:
        """Each window is filled by quota. Each table goes on where the pass before left it."""
        count = self.window_count
        windows = range(number * count, (number + 1) * count + 1)
        edges = []
        for laps, quota, block_amounts in zip(series, self._quotas, self._block_amounts, strict=True):
            amounts = [window * quota.numerator // (count * quota.denominator) for window in windows]
            edges.append(laps.places(amounts, block_amounts))
        return np.stack(edges)

    def _between_batches(self, edges: Ints) -> Ints:
        """Moves the edges of windows back to those of batches, where those are known ahead."""
        starts = edges[:-1]
        if rows := self.batcher.fixed_rows:  # Then only the last batch is short.
            starts = starts - starts % rows
        elif len(starts) > 1 and self._stored_starts is not None:
            starts = self._stored_starts[np.searchsorted(self._stored_starts, starts, "right") - 1]
        return np.unique(np.append(starts, edges[-1]))

    @cached_property
    def _stored_starts(self) -> Ints | None:
        return stored_starts(self.batcher, self.numberings[0])
