"""Numbers a table's rows (its kept examples, or their chunks), so that the sampler can make any of them on demand."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Floats, Ints, Mask
from streambatch.errors import OptionError
from streambatch.plan.crops import CropGrid, Within
from streambatch.plan.following import followers_starts, with_followers
from streambatch.plan.integers import below, chances, edges_of, places_in_runs, seed_of
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import NORMAL_SPEED, Axis, ChunkColumns, Rows, slices, stretched
from streambatch.plan.table import Effects, Table

_SpeedOf = Callable[[tuple[int, ...], Ints], Ints | int]  # From the possible speeds and some tags, to those rows' own.


class _Counted(NamedTuple):
    """For each of some examples. Frames are those of the first chunked axis, or of the lead."""

    rows: Ints
    frames: Ints
    used_frames: Ints


class Numbering:
    """The rows of one table, in blocks of about `target` bytes. `seed` decides the chunk sizes if they vary."""

    def __init__(
        self, table: Table, recipe: Recipe, *, seed: int | None, target: int, name: Callable[[int], str]
    ) -> None:
        self.table = table
        self.recipe = recipe
        self.dropped: Counter[str] = Counter()
        self._origin_edges = edges_of(np.array([origin.size for origin in table.origins]))
        usual = Effects(recipe.axes, recipe.speeds)
        self._effects = [origin.effects or usual for origin in table.origins]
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
        # Several rows of an example that must be decoded whole have to stay together too.
        is_whole = grid is None or grid.crops == 1
        alone = table.ranged if is_whole else table.seekable & table.ranged
        parts = np.where(table.seekable, np.maximum(sizes // target, 1), 1)
        parts = np.minimum(parts, rows).astype(np.int64)
        if grid or not parts.all():  # Divide long recordings, or a window would hold only a few.
            owner = np.repeat(np.arange(len(parts)), parts)
            nth = places_in_runs(parts)
            alone = alone[owner]
            blocks = np.append(blocks[owner] + nth * rows[owner] // parts[owner], blocks[-1])
            sizes = sizes[owner] / parts[owner]
        self.blocks: Ints = blocks  # The row at which each starts, and the end.
        self.block_bytes: Ints = sizes.astype(np.int64) + 1
        self.alone: Mask = alone  # Per block: whether a row can be read without its neighbours.

    def __len__(self) -> int:
        return int(self.blocks[-1])

    @cached_property
    def shards(self) -> Ints:
        """The row at which each starts, and the end."""
        edges = self.table.shards
        return edges if self._first_rows is None else self._first_rows[edges].astype(np.int64)

    @property
    def lengths_vary(self) -> bool:
        """Whether passes differ in the lengths that they hold."""
        speeds_vary = any(len(effects.speeds) > 1 for effects in self._effects)
        crop = self.recipe.crops.get(None)
        regions_vary = crop is not None and crop.within is not None and crop.short == "keep"
        rows_vary = self.recipe.drop > 0 or self.recipe.chunks_vary or bool(self.table.pairings)
        return speeds_vary or regions_vary or rows_vary

    def examples(self, ids: Ints) -> Ints:
        """Those of some rows, by the table's own numbers."""
        if self._first_rows is None:
            return ids
        return np.searchsorted(self._first_rows, ids.astype(self._first_rows.dtype), "right") - 1

    def _origins(self, examples: Ints) -> Ints:
        return np.searchsorted(self._origin_edges, examples, "right") - 1

    def _in_corpus(self, examples: Ints) -> Ints:
        shifts = np.array([origin.first for origin in self.table.origins]) - self._origin_edges[:-1]
        if (shifts == shifts[0]).all():
            return examples + shifts[0] if shifts[0] else examples
        return np.asarray(examples + shifts[self._origins(examples)])

    def _stored(self, examples: Ints | slice, count: int) -> Ints:
        out = np.empty((len(self.table.lengths), count), np.int64)
        for row, lengths in zip(out, self.table.lengths, strict=True):
            row[:] = lengths[examples]
        return out

    def _frames(self, stored: Ints) -> Ints:
        if all(axis.hop == 1 for axis in self.recipe.axes):
            return stored
        return np.stack([axis.frames(row) for axis, row in zip(self.recipe.axes, stored, strict=True)])

    def _draw_numbers(self, examples: Ints) -> Ints:
        """The table's own numbers, so that no other source changes its draws. Version 1 overrides it."""
        return examples

    def _size_draws(self, examples: Ints) -> Floats | None:
        if self._seed is None or not self.recipe.chunks_vary:
            return None
        return chances(self._seed, self._draw_numbers(examples))

    def _fastest(self, examples: Ints) -> Ints:
        return np.array([max(effects.speeds) for effects in self._effects])[self._origins(examples)]

    @cached_property
    def _within(self) -> Within | None:
        if self.table.regions is None:
            return None
        examples = np.arange(len(self.table))
        frames = self._frames(self._stored(examples, len(examples)))
        return Within(self.recipe.crops[None], self.table.regions, frames, self._fastest(examples))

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
            rows: Ints = kept
            if self.recipe.splits_rows:  # An empty example has no place there.
                rows = np.where(length > 0, kept, 0)
                self.dropped["too_short"] += int((kept > rows).sum())
            return _Counted(rows, length, length * kept)
        if problem := grid.misaligned(frames * kept):
            example, wrong = problem
            raise OptionError(f"{self._name(int(self._in_corpus(examples)[example]))} {wrong}")
        length = frames[grid.chunked[0]]
        if isinstance(grid, CropGrid):
            within = self._within
            usable = within.usable[part] if within else grid.usable(grid.anywhere(frames), self._fastest(examples))
            rows = kept * grid.number(usable)
            covered: Ints = np.minimum(rows * grid.size[0], np.minimum(usable, length))
            inside = covered
        else:
            draws = self._size_draws(examples)
            chunks = kept * grid.counts(frames, draws)
            rows = grid.without_empty(frames, chunks, draws)
            self.dropped["empty_chunks"] += int((chunks - rows).sum())
            covered = grid.covered(frames, rows, draws)
            inside = grid.inside(frames, rows, draws)
        self.dropped["too_short"] += int((kept > rows).sum())
        self.dropped["frames_outside_chunks"] += int((length * kept - inside).sum())
        return _Counted(rows, length, covered)

    def _spans(
        self, ids: Ints, example: Ints, partner: Ints | None, tag: Ints, frames: Ints, speed: Ints | int, seed: int
    ) -> tuple[Ints, Ints]:
        """The start and size of what these rows take. With no `partner`, the longest, which no region exceeds."""
        grid = self.recipe.grid
        start: Ints = np.broadcast_to(np.int64(0), frames.shape)
        size = frames
        if grid and not grid.crops and self._first_rows is not None:
            start, size = grid.spans(frames, ids - self._first_rows[example], self._size_draws(example))
        for owner, crop in self.recipe.crops.items():
            own_seed = seed if owner is None else seed_of(seed, "partner", owner)
            within = self._within if owner is None else self.table.pairings[owner].within
            rooms = crop.anywhere(size)
            if within and partner is not None:
                cropped = example if owner is None else partner[owner]
                rooms = within.rooms(cropped, chances(seed_of(own_seed, "region"), tag))
            moved, size = crop.crop(size, rooms, speed, chances(own_seed, tag))
            start = start + moved
        return start, size

    def _chunk_column(self, ids: Ints, example: Ints, frames: Ints) -> Ints:
        grid = self.recipe.grid
        if grid is None or self._first_rows is None:
            return np.zeros((0, len(ids)), np.int64)
        first_row = self._first_rows[example]
        columns = ChunkColumns(
            whole_frames=frames[grid.chunked[0]],
            number=ids - first_row,
            chunks=self._first_rows[example + 1] - first_row,
        )
        return np.stack(columns)

    def _rows(self, ids: Ints, tag: Ints, speed_of: _SpeedOf, crop_seed: int, partner_seed: int | None) -> Rows:
        """With no `partner_seed`, each row has the longest partners that it could get."""
        table = self.table
        axes = self.recipe.axes
        example = self.examples(ids)
        stored = self._stored(example, len(ids))
        partner = np.zeros((len(table.pairings), len(ids)), np.int64)
        for number, pairing in enumerate(table.pairings if partner_seed is not None else ()):
            seed = seed_of(partner_seed, "partner", number)
            partner[number] = pairing.choice.draw(seed, tag, self._in_corpus(example))
            for at, lengths in pairing.lengths.items():
                stored[at] = lengths[partner[number]]
        lead_rate = (axes[0].rate or 0.0) if axes else 0.0
        first = self._effects[0]
        others = list(self._of_other_effects(example))
        speed = speed_of(first.speeds, tag)
        if others:
            speed = np.broadcast_to(speed, ids.shape).copy()
            for effects, own in others:
                speed[own] = speed_of(effects.speeds, tag[own])
        frames = self._frames(stored)
        start, size = self._spans(
            ids, example, None if partner_seed is None else partner, tag, frames, speed, crop_seed
        )
        crops = list(self.recipe.crops.values())
        length = _grown(first.axes, crops, start, size, stored, speed)
        if others:
            length = length.copy()
        for effects, own in others:
            own_speed = np.asarray(speed)[own]
            length[:, own] = _grown(effects.axes, crops, start[:, own], size[:, own], stored[:, own], own_speed)
        if following := [at for at, axis in enumerate(axes) if axis.follows]:
            start = followers_starts(axes, start)
            size = size.copy()
            size[following] = length[following]
        return Rows(
            tag=tag,
            example=self._in_corpus(example),
            window=np.broadcast_to(np.int64(0), ids.shape),  # A constant column costs nothing to reorder.
            start=start,
            size=size,
            length=length,
            speed=np.broadcast_to(speed, ids.shape),
            group=np.broadcast_to(0, ids.shape) if table.groups is None else table.groups[example],
            rate=np.broadcast_to(lead_rate, ids.shape) if table.rates is None else table.rates[example],
            partner=partner,
            chunk=self._chunk_column(ids, example, frames),
        )

    def _of_other_effects(self, examples: Ints) -> Iterator[tuple[Effects, Mask]]:
        """Which of these examples have other effects than the table's first."""
        if all(effects == self._effects[0] for effects in self._effects[1:]):
            return
        origins = self._origins(examples)
        for number in np.unique(origins).tolist():
            if self._effects[number] != self._effects[0]:
                yield self._effects[number], origins == number

    def drawn(self, ids: Ints, tag: Ints, *, seed: int, crop_seed: int) -> Rows:
        """The rows with these numbers, at the speeds that `seed` gives them."""

        def speed_of(speeds: tuple[int, ...], tags: Ints) -> Ints | int:
            if len(speeds) == 1:
                return speeds[0]
            return np.array(speeds)[below(seed_of(seed, "speed"), tags, len(speeds))]

        return self._rows(ids, tag, speed_of, crop_seed, partner_seed=seed)

    def longest(self, ids: Ints) -> Rows:
        """These rows at the slowest speed that they can be given."""
        return self._rows(ids, ids, lambda speeds, _: min(speeds), crop_seed=0, partner_seed=None)

    def all_longest(self) -> Iterator[Rows]:
        """A slice at a time."""
        return (self.longest(np.arange(part.start, part.stop)) for part in slices(len(self)))

    def first_chunks(self) -> Iterator[Rows] | None:
        """Each example's first row, a slice at a time, if it has several and none of the others can be longer."""
        grid = self.recipe.grid
        if grid is None or self._first_rows is None or self.recipe.chunks_vary:
            return None
        for axes, speeds in self._effects:
            if speeds != (NORMAL_SPEED,) or any(axis.growth or axis.follows for axis in axes):
                return None
        firsts = self._first_rows[:-1][np.diff(self._first_rows) > 0]
        return (self.longest(firsts[part]) for part in slices(len(firsts)))

    def sample(self, count: int) -> Rows:
        """Up to so many of the longest rows, drawn with replacement."""
        picks = np.arange(min(len(self), count))
        return self.longest(below(0, picks, min(len(self), 2**31)))

    def summed(self, edges: Ints, value_of: Callable[[Rows], Ints]) -> Ints:
        """The sum of some value over the longest rows between each two of these ascending edges."""
        before_edge = np.zeros(len(edges), np.int64)
        before_slice = 0
        for part, rows in zip(slices(len(self)), self.all_longest(), strict=True):
            before_row = before_slice + edges_of(value_of(rows))
            inside = slice(*np.searchsorted(edges, [part.start, part.stop + 1]))
            before_edge[inside] = before_row[edges[inside] - part.start]
            before_slice = before_row[-1]
        return np.diff(before_edge)

    def of_example(self, example: int) -> Rows:
        """The rows of an example of the corpus, at its own speed unless all get one. Another table's has no rows."""
        ids = np.arange(0)
        for origin, edge in zip(self.table.origins, self._origin_edges.tolist(), strict=False):
            own = example - origin.first + edge
            if not 0 <= example - origin.first < origin.size:
                continue
            ids = np.array([own])
            if self._first_rows is not None:
                ids = np.arange(int(self._first_rows[own]), int(self._first_rows[own + 1]))
        return self._rows(
            ids, ids, lambda speeds, _: speeds[0] if len(speeds) == 1 else NORMAL_SPEED, crop_seed=0, partner_seed=0
        )


def _grown(
    axes: Sequence[Axis], crops: Sequence[CropGrid], start: Ints, size: Ints, stored: Ints, speed: Ints | int
) -> Ints:
    """The lengths of these spans after the change of speed, and the other transforms."""
    changes_speed = np.any(speed != NORMAL_SPEED)
    fills = any(crop.fills for crop in crops)
    if not changes_speed and not fills and not any(axis.growth or axis.follows for axis in axes):
        return size
    length = size.copy()
    for at, axis in enumerate(axes):
        if axis.audio and changes_speed:
            samples = axis.stored_span(start[at], size[at], stored[at])
            length[at] = axis.frames(stretched(samples, speed))
    for crop in crops:
        length[crop.chunked] = crop.fitted(size[crop.chunked], length[crop.chunked])
    if any(axis.follows for axis in axes):
        # A transform may run before the derived fields or after them, so they are planned for the longer case.
        derived = with_followers(axes, np.maximum(length, _transformed(axes, length)))
        length = np.where([[axis.follows] for axis in axes], derived, length)
    return _transformed(axes, length)


def _transformed(axes: Sequence[Axis], length: Ints) -> Ints:
    length = length.copy()
    for at, axis in enumerate(axes):
        for grow in axis.growth:
            length[at] = grow(length[at])
    return length
