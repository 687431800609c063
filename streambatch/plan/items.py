"""Numbers a corpus's rows (its kept examples, or their chunks), so that any of them can be made on demand."""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import OptionError
from streambatch.plan.integers import below, draw, edges_of, seed_of, spread
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import NORMAL_SPEED, Rows, Table, stretched

BLOCK_BYTES = 2 << 20
SLICE = 1 << 17  # Rows handled at once. Keeps temporaries in the CPU cache, and memory flat.


def slices(count: int) -> Iterator[slice]:
    return (slice(at, min(at + SLICE, count)) for at in range(0, count, SLICE))


def block_target(buffer_bytes: int | None) -> int:
    """The size of a block. Small buffers need small blocks to hold a fair sample."""
    return max(1, min(BLOCK_BYTES, buffer_bytes // 16)) if buffer_bytes else BLOCK_BYTES


def amounts(rows: Rows, weight_by: str) -> Ints:
    """What each row adds to a mix: 1, or its lead's milliseconds (frames, if it has no rate)."""
    if weight_by == "examples" or not len(rows.size):
        return np.ones(len(rows), np.int64)
    time = np.where(rows.rate > 0, rows.size[0] * 1000 / np.maximum(rows.rate, 1e-9), rows.size[0])
    return np.asarray(np.maximum(np.rint(time), 1).astype(np.int64))


class Items:
    """The rows of one corpus, in blocks. `seed` decides the chunk sizes if they vary."""

    def __init__(
        self,
        table: Table,
        recipe: Recipe,
        *,
        first_example: int,
        seed: int | None,
        target: int,
        name: Callable[[int], str],
    ) -> None:
        self.table, self.recipe, self.first_example, self._seed = table, recipe, first_example, seed
        self.dropped: Counter[str] = Counter()
        self._first: Ints | None = None  # Each example's first row; None if they are one and the same.
        blocks, size = table.blocks, table.block_bytes.astype(np.float64)
        if recipe.grid or table.keep is not None or (recipe.packing and recipe.packing.split):
            used = self._count(name)
            assert self._first is not None
            # What is left unread of a seekable block takes no room in the buffer.
            size *= np.where(table.seekable | bool(recipe.grid and recipe.grid.crops == 1), used, 1)
            blocks = self._first[blocks].astype(np.int64)
        rows = np.diff(blocks)
        parts = np.minimum(np.where(table.seekable, np.maximum(size // target, 1), 1), rows).astype(np.int64)
        if recipe.grid or not parts.all():  # Divide long recordings, or a window would hold only a few.
            owner = np.repeat(np.arange(len(parts)), parts)
            inner = spread(np.zeros_like(parts), parts) * rows[owner] // parts[owner]
            blocks, size = np.append(blocks[owner] + inner, blocks[-1]), size[owner] / parts[owner]
        self.blocks: Ints = blocks
        self.block_bytes: Ints = size.astype(np.int64) + 1

    def __len__(self) -> int:
        return int(self.blocks[-1])

    def _stored(self, which: Ints | slice, count: int) -> Ints:
        out = np.empty((len(self.table.lengths), count), np.int64)
        for row, lengths in zip(out, self.table.lengths, strict=True):
            row[:] = lengths[which]
        return out

    def _frames(self, stored: Ints) -> Ints:
        if all(axis.hop == 1 for axis in self.recipe.axes):
            return stored
        return np.stack([axis.frames(row) for axis, row in zip(self.recipe.axes, stored, strict=True)])

    def _size_draws(self, examples: Ints) -> Ints | None:
        if self._seed is None or not (self.recipe.grid and self.recipe.grid.spec.variance):
            return None
        return np.asarray(draw(self._seed, examples + self.first_example) / 2**32)

    def _count(self, name: Callable[[int], str]) -> Ints:
        """Fills `_first`, and returns the part of each block that its rows use."""
        table, grid = self.table, self.recipe.grid
        first = np.zeros(len(table) + 1, np.int64 if grid or len(table) >= 2**31 else np.int32)
        used, held = np.zeros((2, len(table.block_bytes)))
        for part in slices(len(table)):
            examples = np.arange(part.start, part.stop)
            frames = self._frames(self._stored(part, len(examples)))
            count = np.ones(len(examples), np.int64) if table.keep is None else table.keep[part].astype(np.int64)
            whole = frames[grid.chunked[0] if grid else 0] if len(frames) else np.ones_like(count)
            covered = whole * count
            if not grid and self.recipe.packing and self.recipe.packing.split:  # An empty example has no place there.
                self.dropped["too_short"] += int(count[whole == 0].sum())
                count *= whole > 0
            if grid:
                if problem := grid.misaligned(frames * count):
                    raise OptionError(f"{name(self.first_example + part.start + problem[0])} {problem[1]}")
                draws = self._size_draws(examples)
                kept, count = count, count * grid.counts(frames, draws)
                covered = grid.covered(frames, count, draws)
                self.dropped["too_short"] += int((kept > count).sum())
                self.dropped["frames_outside_chunks"] += int((whole * kept - covered).sum())
            first[part.start + 1 : part.stop + 1] = first[part.start] + np.cumsum(count)
            low, high = np.searchsorted(table.blocks, [part.start, part.stop - 1], "right")
            starts = np.maximum(table.blocks[low - 1 : high] - part.start, 0)
            used[low - 1 : high] += np.add.reduceat(covered, starts)
            held[low - 1 : high] += np.add.reduceat(whole, starts)
        self._first = first
        return np.asarray(used / np.maximum(held, 1))

    def rows(self, ids: Ints, tag: Ints, window: Ints, *, speed: Ints | int, crop_seed: int) -> Rows:
        """The rows with these numbers."""
        table, axes, grid = self.table, self.recipe.axes, self.recipe.grid
        example = ids
        if self._first is not None:
            example = np.searchsorted(self._first, ids.astype(self._first.dtype), "right") - 1
        stored = self._stored(example, len(ids))
        size = self._frames(stored)
        start: Ints = np.broadcast_to(np.int64(0), size.shape)
        if grid and self._first is not None:
            draws = draw(crop_seed, tag) / 2**32 if grid.crops else self._size_draws(example)
            start, size = grid.spans(size, ids - self._first[example], draws)
        length, changed = size, np.any(speed != NORMAL_SPEED)
        if changed or any(axis.growth for axis in axes):
            length = size.copy()
            for at, axis in enumerate(axes):
                if axis.audio and changed:
                    length[at] = axis.frames(stretched(axis.stored_span(start[at], size[at], stored[at]), speed))
                for grow in axis.growth:
                    length[at] = grow(length[at])
        rate = (axes[0].rate or 0.0) if axes else 0.0
        return Rows(
            tag=tag,
            example=example + self.first_example if self.first_example else example,
            window=window,
            start=start,
            size=size,
            length=length,
            speed=np.broadcast_to(speed, ids.shape),
            group=np.broadcast_to(0, ids.shape) if table.groups is None else table.groups[example],
            rate=np.broadcast_to(rate, ids.shape) if table.rates is None else table.rates[example],
        )

    def unvaried(self) -> "Items":
        """The same corpus with chunks of the full size, which variance can only shrink."""
        return Items(self.table, self.recipe, first_example=self.first_example, seed=None, target=BLOCK_BYTES, name=str)

    def longest(self, ids: Ints) -> Rows:
        """These rows at the slowest speed they can be given."""
        return self.rows(ids, ids, np.zeros_like(ids), speed=min(self.recipe.speeds), crop_seed=0)

    def of_example(self, example: int) -> Rows:
        """The rows of an example at its own speed: none if it belongs to another corpus."""
        low, high = np.clip([example - self.first_example, example - self.first_example + 1], 0, len(self.table))
        ids = np.arange(low, high) if self._first is None else np.arange(int(self._first[low]), int(self._first[high]))
        return self.rows(ids, ids, np.zeros_like(ids), speed=NORMAL_SPEED, crop_seed=0)

    def drawn(self, ids: Ints, tag: Ints, window: Ints, *, seed: int, crop_seed: int) -> Rows:
        """These rows at the speeds that `seed` gives them."""
        speeds = self.recipe.speeds
        speed = speeds[0] if len(speeds) == 1 else np.array(speeds)[below(seed_of(seed, "speed"), tag, len(speeds))]
        return self.rows(ids, tag, window, speed=speed, crop_seed=crop_seed)

    def block_weights(self) -> Ints:
        """What each block adds to a mix."""
        before, total = np.zeros(len(self.blocks), np.int64), 0
        for part in slices(len(self)):
            rows = self.longest(np.arange(part.start, part.stop))
            sums = total + edges_of(amounts(rows, self.recipe.weight_by))
            inside = slice(*np.searchsorted(self.blocks, [part.start, part.stop + 1]))
            before[inside], total = sums[self.blocks[inside] - part.start], sums[-1]
        return np.diff(before)
