"""Says which rows are in which window. A window is one fill of the buffer: some blocks, in a shuffled order."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import OptionError
from streambatch.plan.batches import Batcher
from streambatch.plan.integers import below, edges_of, permutation, seed_of, spread, stable_order
from streambatch.plan.numbering import Numbering
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Rows, Table, block_target, slices

REMEMBER_ROWS = 2_000_000  # From here on, cutting a whole pass is too dear to do in every process.
_SAMPLE_ROWS = 4096  # Of each table.
_PROGRESS_BITS = 20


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
            begin = max(low - number * total, 0)
            end = min(high - number * total, total)
            first = np.searchsorted(lap.edges, begin, "right") - 1
            last = np.searchsorted(lap.edges, end)
            bounds = lap.edges[first : last + 1].clip(begin, end)
            skipped = bounds[:-1] - lap.edges[first:last]
            own = spread(self.numbering.blocks[lap.order[first:last]] + skipped, np.diff(bounds))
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


@dataclass(frozen=True)
class Windows:
    """The windows of one pass: window k holds places [edges[t, k], edges[t, k + 1]) of each table t's series."""

    recipe: Recipe
    series: Sequence[_Laps]
    edges: Ints
    seed: int  # Decides the shuffle and every length.
    crop_seed: int

    def __len__(self) -> int:
        return int(self.edges.shape[1]) - 1

    @cached_property
    def sizes(self) -> Ints:
        """The rows of each window, before the random drop."""
        return np.asarray(np.diff(self.edges).sum(axis=0))

    @property
    def dropped(self) -> Counter[str]:
        """What has no row at all."""
        return sum((laps.numbering.dropped for laps in self.series), Counter())

    def rows(self, low: int, high: int) -> Rows:
        """The rows of windows [low, high) that the random drop leaves. Their `window` counts from `low`."""
        tables = range(len(self.series))
        rows = Rows.join([self._rows_from(table, low, high) for table in tables])
        if len(tables) > 1:  # The tables' rows arrive interleaved.
            progress = np.concatenate([self._progress(table, low, high) for table in tables])
            rows = rows[stable_order(rows.window, progress)]
        if self.recipe.drop:
            rows = rows[~rows.dropped(self.seed, self.recipe.drop)]
        return rows

    def _rows_from(self, table: int, low: int, high: int) -> Rows:
        laps = self.series[table]
        edges = self.edges[table, low : high + 1]
        ids, tags = laps.ids(int(edges[0]), int(edges[-1]))
        if len(self.series) > 1:
            tags = tags * len(self.series) + table  # So a tag tells its table.
        if high - low == 1:  # A constant column costs nothing to reorder.
            window: Ints = np.broadcast_to(np.int64(0), ids.shape)
        else:
            window = np.repeat(np.arange(high - low), np.diff(edges))
        return laps.numbering.drawn(ids, tags, window, seed=self.seed, crop_seed=self.crop_seed)

    def _progress(self, table: int, low: int, high: int) -> Ints:
        """How far through its table's part of its window each row lies."""
        sizes = np.diff(self.edges[table, low : high + 1])
        middles = 2 * spread(np.zeros_like(sizes), sizes) + 1
        return np.asarray((middles << _PROGRESS_BITS) // np.repeat(sizes, sizes))


class Sampler:
    """Draws the windows of any pass. Several tables are mixed by weight, and a pass is as long as all together.

    Windows are sized in batches, so it also makes the `batcher` that goes with them. `name` describes an example.
    """

    def __init__(self, tables: Sequence[Table], recipe: Recipe, budget: Budget, name: Callable[[int], str]) -> None:
        self.tables = tables
        self.recipe = recipe
        self.budget = budget
        self.is_mix = any(table.weight for table in tables)
        self._name = name
        self._numberings = self._numbered(seed_of(recipe.seed))
        self._refuse_empty()
        self.batcher = Batcher(recipe, budget, self._sample(), name)

    def _numbered(self, seed: int | None) -> list[Numbering]:
        target = block_target(self.budget.buffer_bytes)
        numberings = []
        first = 0
        for table in self.tables:
            numbering = Numbering(table, self.recipe, first_example=first, seed=seed, target=target, name=self._name)
            numberings.append(numbering)
            first += len(table)
        return numberings

    def _refuse_empty(self) -> None:
        for at, numbering in enumerate(self._numberings):
            if not len(numbering):
                where = f"Source {at} has" if len(self.tables) > 1 else "There are"
                raise OptionError(
                    f"{where} no rows to batch, so an epoch would have zero steps: the {len(numbering.table)} "
                    "example(s) are all filtered out, unreadable or shorter than a chunk. Loosen where= or chunking=."
                )

    def _sample(self) -> Rows:
        parts = []
        for numbering in self._numberings:
            picks = np.arange(min(len(numbering), _SAMPLE_ROWS))
            parts.append(numbering.longest(below(0, picks, min(len(numbering), 2**31))))
        return Rows.join(parts)

    def longest_rows(self) -> Iterator[Rows]:
        """Every row as long as any draw could make it, a slice at a time."""
        full_size = self._numbered(None) if self.recipe.chunks_vary else self._numberings
        for numbering in full_size:
            for part in slices(len(numbering)):
                yield numbering.longest(np.arange(part.start, part.stop))

    def rows_of(self, example: int) -> Rows:
        return Rows.join([numbering.of_example(example) for numbering in self._numberings])

    @cached_property
    def _block_amounts(self) -> list[Ints]:
        return [numbering.block_amounts() for numbering in self._numberings]

    @cached_property
    def _quotas(self) -> list[Fraction]:
        """The amount of each table in a pass of a mix."""
        total = sum(int(amounts.sum()) for amounts in self._block_amounts)
        weights = [Fraction(table.weight or 1) for table in self.tables]
        return [weight / sum(weights) * total for weight in weights]

    @cached_property
    def laps(self) -> list[float]:
        """How often a pass goes through each table."""
        if not self.is_mix:
            return [1.0]
        pairs = zip(self._quotas, self._block_amounts, strict=True)
        return [float(quota / int(amounts.sum())) for quota, amounts in pairs]

    def _in_a_pass(self, of_table: Callable[[Numbering], int]) -> float:
        return math.fsum(laps * of_table(own) for laps, own in zip(self.laps, self._numberings, strict=True))

    @cached_property
    def pass_rows(self) -> float:
        return self._in_a_pass(len)

    @cached_property
    def _pass_bytes(self) -> float:
        return self._in_a_pass(lambda numbering: int(numbering.block_bytes.sum()))

    @cached_property
    def window_count(self) -> int:
        most_bytes, most_rows = self.batcher.window_size(self._pass_bytes / self.pass_rows)
        needed = math.ceil(max(self._pass_bytes / most_bytes, self.pass_rows / most_rows))
        return max(1, min(needed, int(self.pass_rows)))

    @property
    def window_bytes(self) -> int:
        return int(self._pass_bytes / self.window_count)

    def windows(self, number: int, seed: int) -> Windows:
        """The windows of a pass. Its `number` decides what a mix holds and where crops lie, and `seed` all else."""
        recipe = self.recipe
        number = recipe.drawn_as(number)
        if self.is_mix:
            series = [_Laps(own, seed_of(recipe.seed, "lap", at)) for at, own in enumerate(self._numberings)]
            edges = self._mixed_edges(series, number)
        else:
            (numbering,) = self._numbered(seed) if recipe.chunks_vary else self._numberings
            series = [_Laps(numbering, seed)]
            edges = self._between_batches(series[0].even_parts(self.window_count))[None]
        return Windows(recipe, series, edges, seed, crop_seed=seed_of(recipe.seed, "crop", number))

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
        elif self.recipe.ordering == "stored" and len(starts) > 1 and self._stored_starts is not None:
            starts = self._stored_starts[np.searchsorted(self._stored_starts, starts, "right") - 1]
        return np.unique(np.append(starts, edges[-1]))

    @cached_property
    def _stored_starts(self) -> Ints | None:
        """Where batches start if windows are ignored. Ending windows there gives RETURNN's batches throughout."""
        (numbering,) = self._numberings
        recipe = self.recipe
        if len(numbering) > REMEMBER_ROWS or recipe.lengths_vary or recipe.packing or self.tables[0].groups is not None:
            return None
        batches = self.batcher.cut(numbering.longest(np.arange(len(numbering))), seed=0)
        return np.unique(np.append(batches.rows.tag[batches.firsts], 0))
