"""Numbers a table's rows (its kept examples, or their chunks), so that the sampler can make any of them on demand."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Floats, Ints
from streambatch.errors import OptionError
from streambatch.plan.integers import below, draw, edges_of, seed_of, spread
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import NORMAL_SPEED, Rows, Table, slices, stretched


class _Counted(NamedTuple):
    """For each of some examples. Frames are those of the first chunked axis, or of the lead."""

    rows: Ints
    frames: Ints
    used_frames: Ints


class Numbering:
    """The rows of one table, in blocks of about `target` bytes. `seed` decides the chunk sizes if they vary."""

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
        self.table = table
        self.recipe = recipe
        self.dropped: Counter[str] = Counter()
        self._first_example = first_example
        self._seed = seed
        self._name = name
        self._first_rows: Ints | None = None  # Of each example. None if rows and examples are one and the same.
        grid = recipe.grid
        blocks = table.blocks
        sizes = table.block_bytes.astype(np.float64)
        if grid or table.keep is not None or recipe.splits_rows:
            self._first_rows, used = self._count()
            blocks = self._first_rows[blocks].astype(np.int64)
            # What is left unread of a block takes no room in the buffer.
            is_read_in_part = table.seekable | bool(grid and grid.crops == 1)
            sizes *= np.where(is_read_in_part, used, 1)
        rows = np.diff(blocks)
        parts = np.where(table.seekable, np.maximum(sizes // target, 1), 1)
        parts = np.minimum(parts, rows).astype(np.int64)
        if grid or not parts.all():  # Divide long recordings, or a window would hold only a few.
            owner = np.repeat(np.arange(len(parts)), parts)
            nth = spread(np.zeros_like(parts), parts)
            blocks = np.append(blocks[owner] + nth * rows[owner] // parts[owner], blocks[-1])
            sizes = sizes[owner] / parts[owner]
        self.blocks: Ints = blocks  # The row at which each starts, and the end.
        self.block_bytes: Ints = sizes.astype(np.int64) + 1

    def __len__(self) -> int:
        return int(self.blocks[-1])

    def _stored(self, examples: Ints | slice, count: int) -> Ints:
        out = np.empty((len(self.table.lengths), count), np.int64)
        for row, lengths in zip(out, self.table.lengths, strict=True):
            row[:] = lengths[examples]
        return out

    def _frames(self, stored: Ints) -> Ints:
        if all(axis.hop == 1 for axis in self.recipe.axes):
            return stored
        return np.stack([axis.frames(row) for axis, row in zip(self.recipe.axes, stored, strict=True)])

    def _size_draws(self, examples: Ints) -> Floats | None:
        if self._seed is None or not self.recipe.chunks_vary:
            return None
        return np.asarray(draw(self._seed, examples + self._first_example) / 2**32)

    def _count(self) -> tuple[Ints, Floats]:
        """Each example's first row, and the part of each block that its rows use."""
        table = self.table
        may_be_many = self.recipe.grid or len(table) >= 2**31
        dtype: type[np.integer] = np.int64 if may_be_many else np.int32
        first_rows = np.zeros(len(table) + 1, dtype)
        used = np.zeros(len(table.block_bytes))
        held = np.zeros(len(table.block_bytes))
        for part in slices(len(table)):
            counted = self._count_slice(part)
            first_rows[part.start + 1 : part.stop + 1] = first_rows[part.start] + np.cumsum(counted.rows)
            first_block, last_block = np.searchsorted(table.blocks, [part.start, part.stop - 1], "right") - 1
            touched = slice(first_block, last_block + 1)
            starts = np.maximum(table.blocks[touched] - part.start, 0)
            used[touched] += np.add.reduceat(counted.used_frames, starts)
            held[touched] += np.add.reduceat(counted.frames, starts)
        return first_rows, used / np.maximum(held, 1)

    def _count_slice(self, part: slice) -> _Counted:
        """Also adds what these examples leave out to `dropped`."""
        grid = self.recipe.grid
        examples = np.arange(part.start, part.stop)
        frames = self._frames(self._stored(part, len(examples)))
        kept = np.ones(len(examples), np.int64) if self.table.keep is None else self.table.keep[part].astype(np.int64)
        if grid is None:
            length = frames[0] if len(frames) else np.ones_like(kept)
            rows = kept
            if self.recipe.splits_rows:  # An empty example has no place there.
                rows = np.where(length > 0, kept, 0)
                self.dropped["too_short"] += int((kept > rows).sum())
            return _Counted(rows, length, length * kept)
        if problem := grid.misaligned(frames * kept):
            example, wrong = problem
            raise OptionError(f"{self._name(self._first_example + part.start + example)} {wrong}")
        length = frames[grid.chunked[0]]
        draws = self._size_draws(examples)
        rows = kept * grid.counts(frames, draws)
        self.dropped["too_short"] += int((kept > rows).sum())
        self.dropped["frames_outside_chunks"] += int((length * kept - grid.inside(frames, rows, draws)).sum())
        return _Counted(rows, length, grid.covered(frames, rows, draws))

    def _rows(self, ids: Ints, tag: Ints, window: Ints, *, speed: Ints | int, crop_seed: int) -> Rows:
        table = self.table
        axes = self.recipe.axes
        grid = self.recipe.grid
        first_rows = self._first_rows
        example = ids
        if first_rows is not None:
            example = np.searchsorted(first_rows, ids.astype(first_rows.dtype), "right") - 1
        stored = self._stored(example, len(ids))
        size = self._frames(stored)
        start: Ints = np.broadcast_to(np.int64(0), size.shape)
        if grid and first_rows is not None:
            draws = draw(crop_seed, tag) / 2**32 if grid.crops else self._size_draws(example)
            start, size = grid.spans(size, ids - first_rows[example], draws)
        lead_rate = (axes[0].rate or 0.0) if axes else 0.0
        return Rows(
            tag=tag,
            example=example + self._first_example if self._first_example else example,
            window=window,
            start=start,
            size=size,
            length=self._grown(start, size, stored, speed),
            speed=np.broadcast_to(speed, ids.shape),
            group=np.broadcast_to(0, ids.shape) if table.groups is None else table.groups[example],
            rate=np.broadcast_to(lead_rate, ids.shape) if table.rates is None else table.rates[example],
        )

    def _grown(self, start: Ints, size: Ints, stored: Ints, speed: Ints | int) -> Ints:
        """The lengths of these spans after the change of speed, and the other transforms."""
        axes = self.recipe.axes
        changes_speed = np.any(speed != NORMAL_SPEED)
        if not changes_speed and not any(axis.growth for axis in axes):
            return size
        length = size.copy()
        for at, axis in enumerate(axes):
            if axis.audio and changes_speed:
                samples = axis.stored_span(start[at], size[at], stored[at])
                length[at] = axis.frames(stretched(samples, speed))
            for grow in axis.growth:
                length[at] = grow(length[at])
        return length

    def drawn(self, ids: Ints, tag: Ints, window: Ints, *, seed: int, crop_seed: int) -> Rows:
        """The rows with these numbers, at the speeds that `seed` gives them."""
        speeds = self.recipe.speeds
        speed: Ints | int = speeds[0]
        if len(speeds) > 1:
            speed = np.array(speeds)[below(seed_of(seed, "speed"), tag, len(speeds))]
        return self._rows(ids, tag, window, speed=speed, crop_seed=crop_seed)

    def longest(self, ids: Ints) -> Rows:
        """These rows at the slowest speed that they can be given."""
        return self._rows(ids, ids, np.zeros_like(ids), speed=min(self.recipe.speeds), crop_seed=0)

    def of_example(self, example: int) -> Rows:
        """The rows of an example, at its own speed unless all rows get one: none if it belongs to another table."""
        own = example - self._first_example
        if not 0 <= own < len(self.table):
            ids = np.arange(0)
        elif self._first_rows is None:
            ids = np.array([own])
        else:
            ids = np.arange(int(self._first_rows[own]), int(self._first_rows[own + 1]))
        speeds = self.recipe.speeds
        speed = speeds[0] if len(speeds) == 1 else NORMAL_SPEED
        return self._rows(ids, ids, np.zeros_like(ids), speed=speed, crop_seed=0)

    def block_amounts(self) -> Ints:
        """What each block adds to a mix."""
        before_block = np.zeros(len(self.blocks), np.int64)
        before_slice = 0
        for part in slices(len(self)):
            rows = self.longest(np.arange(part.start, part.stop))
            before_row = before_slice + edges_of(rows.amounts(self.recipe.weight_by))
            inside = slice(*np.searchsorted(self.blocks, [part.start, part.stop + 1]))
            before_block[inside] = before_row[self.blocks[inside] - part.start]
            before_slice = before_row[-1]
        return np.diff(before_block)
