"""How many rows a window needs for full and varied batches, and how many the storage lets it have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streambatch.errors import OptionError
from streambatch.plan.batches import MOST_WINDOW_BYTES, MOST_WINDOW_ROWS, Batcher
from streambatch.plan.rows import BLOCK_BYTES
from streambatch.plan.series import Grain, Series

_LOST_IN_A_BUCKET = 0.5  # The batches that a window loses.
_LOST_IN_A_GROUP = 2  # Fewer rows also sort less well.
_BUCKET_BATCHES = 32
_GROUP_BATCHES = 128
_RANGED_BATCHES = 128  # If they fit the buffer. Where rows are read one by one, no batch waits for the others.
_MIX_BATCHES = 128  # Its corpora differ in their lengths.
_SOURCE_ROWS = 128  # So that what a window costs for each source is little for each row.

_SCATTERED_ROWS = 1 << 19  # Each reader cuts so many at a time. Where groups need more, a window gets only some.
_FEW_GROUPS = 64
_WINDOW_PIECES = 32
_PIECE_TUPLES = 8
_TUPLE_WINDOW_ROWS = 1 << 18

_RUNS_FOR_A_ROW = 13  # With so many runs for each row of a batch, it is 95% as varied as under a global shuffle.
_LEAST_BLOCKS = 64
_WINDOWS_BETWEEN_COPIES = 2.5  # Copies in neighbouring windows could still come one step apart.
_ROUNDING = 1e-9


class Flow(NamedTuple):
    """A series, and the laps that it makes for each row that all series give together."""

    series: Series
    laps: float


@dataclass(frozen=True, kw_only=True)
class Sizing:
    window_rows: float
    grain: Grain
    row_bytes: float
    held_bytes: float  # What a reader may hold at a time.
    held_frames: float  # The same in frames of the lead, or infinite if a window must be read in one go.
    is_ranged: bool  # Whether every row can be read without its neighbours.
    is_cramped: bool  # Whether the storage keeps windows too small for full or varied batches.
    kinds: int  # Of rows that never share a batch.
    lost_batches: float = 0  # By each window's end.
    is_bound: bool = True  # Whether no window may have more than `window_rows`. Else that is what one needs.

    def window_count(self, rows: float) -> int:
        windows = rows / self.window_rows
        return max(math.ceil(windows - _ROUNDING) if self.is_bound else round(windows), 1)

    @property
    def window_bytes(self) -> int:
        return int(min(self.window_rows * self.row_bytes, self.held_bytes))


class _Whole(NamedTuple):
    """The blocks that can only be read whole."""

    stored_bytes: int
    row_bytes: float  # Read for each row that is served.
    row_blocks: float


def _whole_blocks(flows: Sequence[Flow]) -> _Whole:
    stored = 0
    read = []
    blocks = []
    for series, laps in flows:
        whole = ~series.numbering.alone
        sizes = series.numbering.block_bytes[whole]
        visits = series.block_visits[whole]
        stored += int(sizes.sum())
        read.append(laps * int(sizes @ visits))
        blocks.append(laps * int(visits.sum()))
    return _Whole(stored, math.fsum(read), math.fsum(blocks))


def _group_count(flows: Sequence[Flow]) -> int:
    found = [np.zeros(0, np.int64)]
    for series, _ in flows:
        table = series.numbering.table
        if table.groups is not None:
            found.append(np.flatnonzero(np.bincount(table.groups if table.keep is None else table.groups[table.keep])))
    return max(len(np.unique(np.concatenate(found))), 1)


def _bytes_of_a_row(series: Series) -> float:
    return int(series.numbering.block_bytes.sum()) / len(series.numbering)


class _Need(NamedTuple):
    """What full batches take."""

    rows: float  # In a window.
    piece: int  # The rows of one group that are gathered for that, or 0.


def _batches_of_a_group(batcher: Batcher, groups: int, *, is_mix: bool) -> int:
    """Those that a window should have of each group, or in all if there are no groups."""
    wanted = [0]
    if not batcher.recipe.in_order:
        wanted.append(batcher.sorted_batches)
    if is_mix and not batcher.recipe.in_order:
        wanted.append(_MIX_BATCHES)
    if batcher.bucket_count > 1:
        wanted.append(_BUCKET_BATCHES * batcher.bucket_count)
    if groups > 1:
        wanted.append(_GROUP_BATCHES)
    return max(wanted)


def _need(batcher: Batcher, groups: int, sources: int, *, is_mix: bool, may_gather: bool) -> _Need:
    if size := batcher.recipe.group_size:
        return _Need(_TUPLE_WINDOW_ROWS, size * _PIECE_TUPLES if may_gather else 0)
    batches = _batches_of_a_group(batcher, groups, is_mix=is_mix)
    group_rows = batches * batcher.rows_per_batch
    are_many = group_rows * groups > _SCATTERED_ROWS or (is_mix and groups > _FEW_GROUPS)
    if groups > 1 and are_many and may_gather:
        rows = max(min(group_rows * _WINDOW_PIECES, _SCATTERED_ROWS), group_rows)
        return _Need(rows, batches * max(round(batcher.rows_per_batch), 1))
    return _Need(max(group_rows * groups, _SOURCE_ROWS * sources if is_mix else 0), 0)


def _wished_rows(batcher: Batcher, flows: Sequence[Flow], buffer_rows: float, *, may_scatter: bool) -> float:
    """More than a window needs sorts better still, as long as it does not bring the copies of a row together."""
    recipe = batcher.recipe
    apart = min(1 / (laps * series.most_copies) for series, laps in flows)
    if len(flows) == 1 and flows[0].series.most_copies > 1:
        apart /= _WINDOWS_BETWEEN_COPIES
    if recipe.in_order:
        is_random = recipe.shuffle and recipe.ordering.startswith("laplace")
        least = batcher.sorted_batches * batcher.rows_per_batch
        return min(buffer_rows, max(apart, least)) if is_random else buffer_rows
    if may_scatter and batcher.bucket_count > 1:  # Its batches are read row by row either way.
        buffer_rows = max(buffer_rows, _SCATTERED_ROWS)
    return min(buffer_rows, apart)


def sizing_of(batcher: Batcher, flows: Sequence[Flow], *, is_mix: bool) -> Sizing:
    recipe = batcher.recipe
    row_bytes = math.fsum(laps * series.lap_rows * _bytes_of_a_row(series) for series, laps in flows)
    whole = _whole_blocks(flows)
    is_ranged = not whole.stored_bytes
    held_bytes, ample_rows = batcher.window_size(row_bytes, _RANGED_BATCHES if is_ranged else 0)
    if recipe.shuffle == "examples" and whole.stored_bytes > max(held_bytes, MOST_WINDOW_BYTES):
        raise OptionError(
            "shuffle='examples' reads each row on its own, but this corpus can only be read in whole row groups, "
            "archives or recordings. Run `streambatch convert` on it, or use shuffle=True."
        )

    groups = _group_count(flows)
    need = _need(batcher, groups, len(flows), is_mix=is_mix, may_gather=is_ranged and recipe.ordering != "stored")
    rows_for_variety = _LEAST_BLOCKS / whole.row_blocks if recipe.shuffles_blocks and not is_ranged else 0
    needed = min(max(need.rows, rows_for_variety), MOST_WINDOW_ROWS)
    may_scatter = is_ranged and not is_mix and not need.piece
    wished = _wished_rows(batcher, flows, min(held_bytes / row_bytes, ample_rows), may_scatter=may_scatter)
    allowed = held_bytes / whole.row_bytes if whole.stored_bytes > held_bytes else math.inf
    rows = max(min(max(wished, needed), allowed), 1)

    grain = min(rows / (_RUNS_FOR_A_ROW * batcher.varied_rows), BLOCK_BYTES / row_bytes)
    can_divide = is_ranged or rows * row_bytes > 2 * held_bytes
    return Sizing(
        window_rows=rows,
        grain=Grain(max(int(grain), 1), need.piece),
        row_bytes=row_bytes,
        held_bytes=held_bytes,
        held_frames=held_bytes / row_bytes * batcher.mean_frames if can_divide else math.inf,
        is_ranged=is_ranged,
        is_cramped=allowed < needed,
        kinds=batcher.bucket_count * groups,
        lost_batches=batcher.bucket_count * (_LOST_IN_A_GROUP * groups if groups > 1 else _LOST_IN_A_BUCKET),
        is_bound=not is_ranged or recipe.in_order,
    )
