"""Shuffles blocks into windows, the fills of the rolling buffer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streambatch.arrays import Ints
from streambatch.plan.integers import edges_of, permutation, seed_of, spread, stable_order
from streambatch.plan.items import Items
from streambatch.plan.rows import Rows


class Laps:
    """One corpus as an endless series of rows: lap after lap, each through its blocks in a new order."""

    def __init__(self, items: Items, seed: int) -> None:
        self.items, self._seed = items, seed
        self._latest: tuple[int, Ints, Ints] | None = None

    def _lap(self, lap: int) -> tuple[Ints, Ints]:
        """A lap's block order, and the row at which each of those blocks starts."""
        if self._latest is None or self._latest[0] != lap:
            sizes = np.diff(self.items.blocks)
            shuffle = self.items.recipe.shuffles_blocks
            order = permutation(seed_of(self._seed, lap), len(sizes)) if shuffle else np.arange(len(sizes))
            self._latest = lap, order, edges_of(sizes[order])
        return self._latest[1:]

    def ids(self, low: int, high: int) -> tuple[Ints, Ints]:
        """The rows at places [low, high) of the series, and their tags, which differ between laps."""
        total, ids, tags = len(self.items), [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for lap in range(low // total, -(-high // total)):
            order, edges = self._lap(lap)
            begin, end = max(low - lap * total, 0), min(high - lap * total, total)
            first, last = np.searchsorted(edges, begin, "right") - 1, np.searchsorted(edges, end)
            bounds = edges[first : last + 1].clip(begin, end)
            ids.append(spread(self.items.blocks[order[first:last]] + bounds[:-1] - edges[first:last], np.diff(bounds)))
            tags.append(ids[-1] + lap * total)
        return np.concatenate(ids), np.concatenate(tags)

    def block_edges(self, count: int) -> Ints:
        """The first lap in `count` parts of about equal bytes, cut between blocks."""
        order, edges = self._lap(0)
        held = edges_of(self.items.block_bytes[order])
        marks = np.arange(1, count) * (int(held[-1]) / count)
        return np.concatenate([[0], edges[np.searchsorted(held[:-1] + np.diff(held) / 2, marks)], edges[-1:]])

    def places(self, amounts: Sequence[int], weights: Ints) -> Ints:
        """The places in the series by which these ascending `amounts` of the blocks' `weights` have passed."""
        total = int(weights.sum())
        laps, rests = np.array([divmod(amount, total) for amount in amounts]).T
        places = laps * len(self.items)
        for lap in np.unique(laps).tolist():
            order, edges = self._lap(lap)
            passed, here = edges_of(weights[order]), laps == lap
            block = np.searchsorted(passed, rests[here], "right") - 1
            inside = (rests[here] - passed[block]) / weights[order[block]] * (edges[block + 1] - edges[block])
            places[here] += edges[block] + np.rint(inside).astype(np.int64)
        return np.asarray(places)


@dataclass(frozen=True)
class Windows:
    """The windows of one pass: window k holds places [edges[c, k], edges[c, k + 1]) of each corpus c."""

    laps: Sequence[Laps]
    edges: Ints
    seed: int
    crop_seed: int

    def __len__(self) -> int:
        return int(self.edges.shape[1]) - 1

    def sizes(self) -> Ints:
        return np.asarray(np.diff(self.edges).sum(axis=0))

    def rows(self, low: int, high: int) -> Rows:
        """The rows of windows [low, high), in arrival order. Their `window` counts from `low`."""
        parts, progress = [], []
        for corpus, (laps, edges) in enumerate(zip(self.laps, self.edges[:, low : high + 1], strict=True)):
            ids, tags = laps.ids(int(edges[0]), int(edges[-1]))
            sizes = np.diff(edges)
            window = np.repeat(np.arange(high - low), sizes)
            if len(self.laps) > 1:
                tags = tags * len(self.laps) + corpus  # So a tag tells its corpus.
                progress.append((spread(np.zeros_like(sizes), sizes) * 2 + 1 << 20) // sizes[window])
            parts.append(laps.items.drawn(ids, tags, window, seed=self.seed, crop_seed=self.crop_seed))
        rows = Rows.join(parts)
        return rows[stable_order(rows.window, np.concatenate(progress))] if progress else rows
