"""Plans passes over the corpora: how large the windows are, and how many batches every pass has."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import OptionError
from streambatch.plan.batches import Batcher
from streambatch.plan.integers import below, seed_of
from streambatch.plan.items import SLICE, Items, block_target, slices
from streambatch.plan.limits import Cuts, save_limit
from streambatch.plan.mixing import Mix
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.rows import Rows, Table
from streambatch.plan.windows import Laps, Windows

WINDOW_BYTES = (128 << 20, 512 << 20)
_WINDOW_BATCHES = 64
_PROBES, _PROBE_ROWS, _TRIES = 4, 200_000, 8
_REMEMBER_ROWS = 2_000_000  # From here on, counting a pass costs more than fetching the counts from another process.

BATCHES, PIECES, OVERSIZE, RANDOM_DROP = range(4)  # The rows of a tally, which has one column per window.


def window_size(batcher: Batcher, row_bytes: float) -> tuple[float, float]:
    """The most bytes and rows of a window: enough to sort well, and little enough to start at once."""
    profile, packs = batcher.profile, bool(batcher.recipe.packing)
    # A packed window ends in one loose batch, so it needs more of them to stay dense.
    enough = profile.rows_per_batch * _WINDOW_BATCHES * (8 if packs else 1)
    size = batcher.budget.buffer_bytes or min(max(enough * row_bytes, WINDOW_BYTES[0]), WINDOW_BYTES[1])
    rows = min(1_000_000 if profile.others else 50_000, max(profile.rows_per_batch * 2048, 8192))
    return size, min(max(rows, enough), 4_000_000)


@dataclass(frozen=True)
class Corpora:
    """The data to plan on. `name` describes an example; `remember` may share a result between processes."""

    tables: Sequence[Table]
    fingerprint: Mapping[str, str] = field(default_factory=dict)  # A hash for each thing that a resumed run must keep.
    name: Callable[[int], str] = "example {}".format
    remember: Callable[[int, Callable[[], Ints]], Ints] | None = None
    version1_fingerprint: str = ""


@dataclass(frozen=True)
class Draw:
    """One choice of everything random in a pass."""

    number: int  # The pass, which decides what a mix holds and where crops lie.
    seed: int  # Decides the shuffle and every length.


class Planner:
    """Plans under one budget. Every pass gets the same number of batches, `self.batches`."""

    def __init__(self, corpora: Corpora, recipe: Recipe, budget: Budget) -> None:
        self.corpora, self.recipe, self.budget = corpora, recipe, budget
        self.items = self._items(seed_of(recipe.seed))
        for number, items in enumerate(self.items):
            if not len(items):
                where = f"Source {number} has" if len(self.items) > 1 else "There are"
                raise OptionError(
                    f"{where} no rows to batch, so an epoch would have zero steps: the {len(items.table)} example(s) "
                    "are all filtered out, unreadable or shorter than a chunk. Loosen where= or chunking=."
                )
        self.mix = Mix(self.items) if any(table.weight for table in corpora.tables) else None
        picks = [(items, below(0, np.arange(min(len(items), 4096)), min(len(items), 2**31))) for items in self.items]
        sample = Rows.join([items.longest(ids) for items, ids in picks])
        self.batcher = Batcher(recipe, budget, sample, corpora.name)
        laps = self.mix.laps if self.mix else [1.0]
        self._rows = math.fsum(lap * len(items) for lap, items in zip(laps, self.items, strict=True))
        self._bytes = math.fsum(lap * int(items.block_bytes.sum()) for lap, items in zip(laps, self.items, strict=True))
        self._tallies: dict[int, Ints] = {}

    def _items(self, seed: int) -> list[Items]:
        tables, target = self.corpora.tables, block_target(self.budget.buffer_bytes)
        firsts = np.cumsum([0, *map(len, tables)]).tolist()
        return [
            Items(table, self.recipe, first_example=first, seed=seed, target=target, name=self.corpora.name)
            for table, first in zip(tables, firsts, strict=False)
        ]

    def refuse_oversize(self) -> None:
        """Fails now, and not hours into a job, if any draw could give a row that breaks a limit alone."""
        grid, found, count = self.recipe.grid, list[Rows](), 0
        for items in self.items:
            if grid and grid.spec.variance:
                items = items.unvaried()
            for part in slices(len(items)):
                rows = items.longest(np.arange(part.start, part.stop))
                worst = rows[:1].but(length=rows.length.max(axis=1, keepdims=True), rate=rows.rate.min(keepdims=True))
                if self.batcher.too_large(worst).size:
                    large = self.batcher.too_large(rows)
                    count += len(large)
                    found += [rows[large[:50]]][: len(found) < 5 and len(large) > 0]
        if count:
            raise self.batcher.refuse(Rows.join(found), count)

    @cached_property
    def saved_limits(self) -> list[object]:
        """The limits as JSON data. One that cannot be written down is known by what it does to a sample."""

        def mark(at: int) -> int:
            sample, alone = self.batcher.sample, replace(self.budget, limits=self.budget.limits[at : at + 1])
            cutter = Batcher(self.recipe, alone, sample, self.corpora.name).cutter
            return seed_of(cutter.capacity(sample.length, sample.rate).tolist()) >> 32

        return [save_limit(limit) or mark(at) for at, limit in enumerate(self.budget.limits)]

    @cached_property
    def _window_count(self) -> int:
        size, rows = window_size(self.batcher, self._bytes / self._rows)
        return max(1, min(math.ceil(max(self._bytes / size, self._rows / rows)), int(self._rows)))

    @property
    def window_bytes(self) -> int:
        return int(self._bytes / self._window_count)

    def windows(self, chosen: Draw) -> Windows:
        recipe, items = self.recipe, self.items
        crop_seed = seed_of(recipe.seed, "crop", chosen.number if recipe.shuffle else 0)
        if self.mix:
            laps = [Laps(corpus, seed_of(recipe.seed, "lap", at)) for at, corpus in enumerate(items)]
            number = chosen.number if recipe.shuffle else 0
            return Windows(laps, self.mix.edges(laps, number, self._window_count), chosen.seed, crop_seed)
        if recipe.grid and recipe.grid.spec.variance:
            items = self._items(chosen.seed)
        laps = [Laps(items[0], chosen.seed)]
        edges = laps[0].block_edges(self._window_count)
        if all(isinstance(limit, Cuts) for limit in self.budget.limits):  # Then only the last batch is short.
            edges[:-1] -= edges[:-1] % int(self.batcher.cutter.caps(*self._one_row())[0])
        elif recipe.ordering == "stored" and len(edges) > 2 and self._stored_edges is not None:
            edges[:-1] = self._stored_edges[np.searchsorted(self._stored_edges, edges[:-1], "right") - 1]
        return Windows(laps, np.unique(edges)[None], chosen.seed, crop_seed)

    def _one_row(self) -> tuple[Ints, Ints]:
        return self.batcher.sample.length[:, :1], self.batcher.sample.rate[:1]

    @cached_property
    def _stored_edges(self) -> Ints | None:
        """Where batches start if windows are ignored. Ending windows there gives RETURNN's batches throughout."""
        items, recipe = self.items[0], self.recipe
        if len(items) > _REMEMBER_ROWS or self._lengths_vary or recipe.packing or items.table.groups is not None:
            return None
        arranged = self.batcher.arrange(items.longest(np.arange(len(items))), 0)
        return np.unique(np.append(arranged.rows.tag[arranged.order[arranged.edges[:-1]]], 0))

    @property
    def _lengths_vary(self) -> bool:
        recipe = self.recipe
        return bool(len(recipe.speeds) > 1 or recipe.drop or (recipe.grid and recipe.grid.spec.variance))

    def rows(self, windows: Windows, low: int, high: int) -> tuple[Rows, Ints]:
        """The rows of windows [low, high) that the random drop leaves, and how many it takes from each."""
        rows = windows.rows(low, high)
        if not self.recipe.drop:
            return rows, np.zeros(high - low, np.int64)
        gone = rows.dropped(windows.seed, self.recipe.drop)
        return rows[~gone], np.bincount(rows.window[gone], minlength=high - low)

    def tally_rows(self, rows: Rows, seed: int, dropped: Ints) -> Ints:
        """Plans these windows, and keeps only the counts."""
        arranged = self.batcher.arrange(rows, seed)
        window = arranged.rows.window
        columns = window[arranged.order[arranged.edges[:-1]]], window, arranged.oversize.window
        return np.stack([*(np.bincount(column, minlength=len(dropped)) for column in columns), dropped])

    def tally_windows(self, windows: Windows, which: Ints, source: "Planner") -> Ints:
        """The tally of the windows numbered `which`, whose rows `source` draws."""
        tally, held = np.zeros((4, len(windows)), np.int64), np.cumsum(windows.sizes()) // SLICE
        breaks = np.flatnonzero((np.diff(which) > 1) | (np.diff(held[which]) > 0)) + 1
        for run in np.split(which, breaks) if len(which) else ():
            low, high = int(run[0]), int(run[-1]) + 1
            rows, dropped = source.rows(windows, low, high)
            tally[:, low:high] = self.tally_rows(rows, windows.seed, dropped)
        return tally

    def remember(self, what: object, compute: Callable[[], Ints]) -> Ints:
        key = seed_of(self.corpora.fingerprint, self.saved_limits, self.budget.oversize, self.budget.buffer_bytes, what)
        if key not in self._tallies:
            if len(self._tallies) > 64:
                self._tallies.clear()
            shared = self.corpora.remember if self._rows >= _REMEMBER_ROWS else None
            self._tallies[key] = shared(key, compute) if shared else compute()
        return self._tallies[key]

    def tally(self, chosen: Draw) -> Ints:
        def compute() -> Ints:
            windows = self.windows(chosen)
            return self.tally_windows(windows, np.arange(len(windows)), self)

        return self.remember([chosen.number if self.mix and self.recipe.shuffle else 0, chosen.seed], compute)

    def _draw(self, number: int, attempt: int = 0) -> Draw:
        return Draw(number, seed_of(self.recipe.seed, number if self.recipe.shuffle else 0, attempt))

    @cached_property
    def batches(self) -> int:
        """The most batches that a few fixed draws give, with a margin where few draws cannot show the spread."""
        recipe = self.recipe
        varies = recipe.shuffle and bool(self.mix or self._lengths_vary or recipe.ordering != "stored")
        wanted = _PROBES * (4 if self.mix else 1) if varies else 1
        probes = [
            self._draw(number)
            for number in range(min(wanted, max(wanted * _PROBE_ROWS // int(_PROBES * self._rows + 1), 1)))
        ]
        counts = [int(self.tally(probe)[BATCHES].sum()) for probe in probes]
        if not max(counts):
            raise OptionError(
                "Every row is skipped, so an epoch would have zero steps. Raise the limits, or lower drop=."
            )
        full = all(isinstance(limit, Cuts) for limit in self.budget.limits) and self.corpora.tables[0].groups is None
        margin = 0
        if varies and self.mix:  # What a mix holds differs from pass to pass, and no redraw can undo that.
            margin = max(counts) - min(counts) + math.isqrt(self._window_count * (len(probes) < wanted) * 16) + 1
        elif len(probes) < wanted and (self._lengths_vary or not full):
            margin = math.isqrt(self._window_count // len(probes))
        return max(counts) + min(margin, int(self.tally(probes[0])[PIECES].sum()) // 2)

    def choose(self, number: int, most: int) -> Draw:
        """A draw for pass `number` with at most `most` batches: its own if one is found, else the first probe's."""
        tried = []
        for attempt in range(_TRIES if self.recipe.shuffle else 1):
            chosen = self._draw(number, attempt)
            tried.append((int(self.tally(chosen)[BATCHES].sum()), attempt))
            if 0 < tried[-1][0] <= most:
                return chosen
        if self.mix:
            return self._draw(number, min(tried)[1])
        return next(
            Draw(number, probe.seed) for probe in map(self._draw, range(_PROBES)) if self.tally(probe)[BATCHES].any()
        )
