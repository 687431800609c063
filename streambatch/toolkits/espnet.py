"""ESPnet's batch sampler, giving ESPnet's own batches: here `batch_bins` is a target, not a cap."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, get_args

import numpy as np
import pyarrow as pa

from streambatch.arrays import Ints
from streambatch.errors import OptionError, one_of, whole
from streambatch.formats.arrow import arrow, numbers
from streambatch.plan.cut import follow
from streambatch.plan.integers import edges_of, run_edges, stable_order
from streambatch.storage.files import Location
from streambatch.toolkits.shapefiles import Listing, Shapes

SamplerType = Literal["unsorted", "sorted", "folded", "length", "numel"]
Direction = Literal["ascending", "descending"]

_Batches = list[tuple[str, ...]]


class BatchSampler:
    """Tuples of ids, for a DataLoader's `batch_sampler`."""

    def __init__(self, batch_list: _Batches) -> None:
        self.batch_list = batch_list

    def __len__(self) -> int:
        return len(self.batch_list)

    def __iter__(self) -> Iterator[tuple[str, ...]]:
        return iter(self.batch_list)

    def generate(self, seed: int) -> _Batches:
        return list(self.batch_list)

    def __repr__(self) -> str:
        return f"BatchSampler({len(self)} batches)"


def _cut(keys: pa.Array, order: Ints, edges: Ints) -> _Batches:
    ids = tuple(keys.take(arrow(order)).to_pylist())
    return [ids[low:high] for low, high in pairwise(edges.tolist())]


def _even_batches(keys: pa.Array, order: Ints, size: int, *, drop_last: bool) -> _Batches:
    """Items that are left over are dropped, or spread over all batches."""
    batches = max(len(order) // size, 1)
    marks = np.arange(batches + 1)
    edges = np.minimum(marks * size, len(order)) if drop_last else marks * len(order) // batches
    return _cut(keys, order, edges)


@dataclass(frozen=True, kw_only=True)
class _Rules:
    """How the samplers whose batches vary in size treat the last batch, and in which order they give all."""

    least: int
    drop_last: bool
    sort_in_batch: Direction
    sort_batch: Direction

    def sizes(self, rows: Ints, *, may_drop: bool, back: int) -> Ints:
        """Batch sizes, given the `rows` that a batch would have if it started at each item.

        A last batch that is too short is dealt out backwards, starting `back` batches before it.
        """
        edges = follow(rows)
        last_is_partial = edges[-1] > len(rows)
        if self.drop_last and may_drop and last_is_partial and len(edges) > 2:
            edges = edges[:-1]
        sizes = np.diff(np.minimum(edges, len(rows)))
        if len(sizes) > 1 and sizes[-1] < self.least:
            spare = np.arange(sizes[-1])
            sizes = sizes[:-1]
            np.add.at(sizes, (-back - spare) % len(sizes), 1)
        return sizes

    def batches(self, keys: pa.Array, ascending: Ints, sizes: Ints) -> _Batches:
        batches = _cut(keys, ascending, edges_of(sizes))
        if self.sort_in_batch == "descending":
            batches = [batch[::-1] for batch in batches]
        if self.sort_batch == "descending":
            batches.reverse()
        return batches


def _sorted(shapes: Shapes, size: int, sort_in_batch: Direction, sort_batch: Direction, *, drop_last: bool) -> _Batches:
    length = shapes.length
    order = stable_order(length if sort_in_batch == "ascending" else length.max() - length)
    batches = _even_batches(shapes.keys, order, size, drop_last=drop_last)
    if sort_batch != sort_in_batch:
        batches.reverse()
    return batches


def _by_category(order: Ints, keys: pa.Array, path: Location) -> list[Ints]:
    """The items of each category, which come in the order of their first items."""
    listing = Listing.read(path)
    listing.refuse_repeats()
    lines = listing.lines_of(keys)[order]
    category = numbers(listing.rests.take(arrow(lines)).dictionary_encode().indices)
    grouped = order[stable_order(category)]
    return [grouped[low:high] for low, high in pairwise(run_edges(np.sort(category)))]


def _folded(
    files: Sequence[Shapes], size: int, fold_lengths: Sequence[int], categories: Location | None, rules: _Rules
) -> _Batches:
    if len(fold_lengths) != len(files):
        raise OptionError(
            f"fold_lengths has {len(fold_lengths)} entries for {len(files)} shape files. Give one for each."
        )
    keys = files[0].keys
    folds = np.zeros(len(keys), np.int64)
    for shapes, fold_length in zip(files, fold_lengths, strict=True):
        folds = np.maximum(folds, shapes.length // whole("A fold length", fold_length))
    rows = np.maximum(size // (1 + folds), rules.least)
    order = stable_order(files[0].length)
    groups = [order] if categories is None else _by_category(order, keys, categories)
    batches = []
    for number, group in enumerate(groups):
        sizes = rules.sizes(rows[group], may_drop=number > 0, back=2)  # ESPnet never drops from the first category.
        batches += rules.batches(keys, group, sizes)
    return batches


def _padded_closers(size: Ints, bins: int, least: int) -> Ints:
    """For a batch that starts at each item, the item that takes it past `bins`. It costs rows x that item's size."""
    item = np.arange(len(size))
    fitting_rows = np.where(size > 0, bins // np.maximum(size, 1), len(size))
    latest_start = item - np.maximum(fitting_rows, least - 1)  # An item closes any batch that starts no later.
    return np.searchsorted(np.maximum.accumulate(latest_start), item)


def _summed_closers(size: Ints, bins: int, least: int) -> Ints:
    """The same, where a batch costs the sum of its sizes."""
    sums = edges_of(size)
    past_bins = np.searchsorted(sums, sums[:-1] + bins, "right") - 1
    return np.maximum(past_bins, np.arange(len(size)) + least - 1)


def _binned(files: Sequence[Shapes], bins: int, rules: _Rules, *, numel: bool, padding: bool) -> _Batches:
    order = stable_order(files[0].length)
    size = np.zeros(len(order), np.int64)
    for shapes in files:
        if numel and padding and shapes.ragged:
            raise OptionError(
                f"{shapes.name}: items differ in the dimensions after the first. Make them equal, or set padding=False."
            )
        size += shapes.length * shapes.elements if numel else shapes.length
    closers = _padded_closers if padding else _summed_closers
    rows = closers(size[order], bins, rules.least) + 1 - np.arange(len(order))
    return rules.batches(files[0].keys, order, rules.sizes(rows, may_drop=True, back=1))


def build_batch_sampler(
    type: SamplerType,
    batch_size: int,
    batch_bins: int,
    shape_files: Sequence[Location],
    sort_in_batch: Direction = "descending",
    sort_batch: Direction = "ascending",
    drop_last: bool = False,
    min_batch_size: int = 1,
    fold_lengths: Sequence[int] = (),
    padding: bool = True,
    utt2category_file: Location | None = None,
) -> BatchSampler:
    """One of ESPnet's samplers. For hard caps, use a BatchDataset.

    Args:
        type: "unsorted" and "sorted" give even batches, "folded" gives fewer rows for longer items, and "length" and
            "numel" fill a batch with frames or with elements.
        batch_size: The rows of an even batch, or the most of a folded one.
        batch_bins: For "length" and "numel": a batch ends with the item that takes it past this.
        shape_files: Files of `id length,dim` lines for the same ids. Items are sorted by the first.
        sort_in_batch: The order of the items in a batch.
        sort_batch: The order of the batches.
        drop_last: Whether to leave out the items that do not fill a last batch.
        min_batch_size: The least rows, for "folded", "length" and "numel".
        fold_lengths: For "folded", one for each shape file: rows are `batch_size // (1 + length // fold_length)`.
        padding: Whether padding counts towards `batch_bins`.
        utt2category_file: For "folded": `id category` lines. No batch mixes categories.
    """
    one_of("type", type, get_args(SamplerType))
    if isinstance(shape_files, str) or not shape_files:
        raise OptionError("shape_files must be a list of at least one path.")
    if type in ("unsorted", "sorted", "folded"):
        batch_size = whole("batch_size", batch_size)
    if type == "unsorted":
        listing = Listing.read(shape_files[0])
        listing.refuse_repeats()
        listing.refuse_empty()
        order = np.arange(len(listing.keys))
        return BatchSampler(_even_batches(listing.keys, order, batch_size, drop_last=drop_last))
    one_of("sort_in_batch", sort_in_batch, get_args(Direction))
    one_of("sort_batch", sort_batch, get_args(Direction))
    first = Shapes.read(shape_files[0])
    if type == "sorted":
        return BatchSampler(_sorted(first, batch_size, sort_in_batch, sort_batch, drop_last=drop_last))
    files = [first] + [Shapes.read(path, first.keys) for path in shape_files[1:]]
    least = whole("min_batch_size", min_batch_size)
    rules = _Rules(least=least, drop_last=drop_last, sort_in_batch=sort_in_batch, sort_batch=sort_batch)
    if type == "folded":
        return BatchSampler(_folded(files, batch_size, fold_lengths, utt2category_file, rules))
    bins = whole("batch_bins", batch_bins)
    return BatchSampler(_binned(files, bins, rules, numel=type == "numel", padding=padding))
