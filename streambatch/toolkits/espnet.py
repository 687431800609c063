"""ESPnet's batch sampler, giving ESPnet's own batches: here `batch_bins` is a target, not a cap."""

import os
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from streambatch.arrays import Ints
from streambatch.errors import OptionError, one_of, whole
from streambatch.formats.part import arrow, numbers
from streambatch.plan.cut import follow
from streambatch.plan.integers import edges_of, run_edges, stable_order
from streambatch.toolkits.shapefiles import Shapes, keyed_columns, open_listed, places, refuse_repeats


class BatchSampler:
    """Tuples of ids, for a DataLoader's `batch_sampler`."""

    def __init__(self, batch_list: list[tuple[str, ...]]) -> None:
        self.batch_list = batch_list

    def __len__(self) -> int:
        return len(self.batch_list)

    def __iter__(self) -> Iterator[tuple[str, ...]]:
        return iter(self.batch_list)

    def generate(self, seed: int) -> list[tuple[str, ...]]:
        return list(self.batch_list)

    def __repr__(self) -> str:
        return f"BatchSampler({len(self)} batches)"


def _sizes(rows: Ints, *, drop_tail: bool, least: int, back: int) -> Ints:
    """Batch sizes, given the `rows` of a batch from each item. A short last one is dealt out from `back` back."""
    count, edges = len(rows), follow(rows)
    sizes = np.diff(np.minimum(edges[:-1] if drop_tail and edges[-1] > count and len(edges) > 2 else edges, count))
    if len(sizes) > 1 and sizes[-1] < least:
        sizes, short = sizes[:-1], sizes[-1]
        np.add.at(sizes, (-np.arange(short) - back) % len(sizes), 1)
    return sizes


def _bin_rows(size: Ints, bins: int, least: int, *, padding: bool) -> Ints:
    """ESPnet closes a batch after the item that takes its cost past `bins`."""
    at = np.arange(len(size))
    if padding:  # Item j closes every batch that starts early enough, as the cost is rows x its own size.
        closing = np.searchsorted(
            np.maximum.accumulate(at - np.maximum(np.where(size > 0, bins // np.maximum(size, 1), len(at)), least - 1)),
            at,
        )
    else:
        sums = edges_of(size)
        closing = np.maximum(np.searchsorted(sums, sums[:-1] + bins, "right") - 1, at + least - 1)
    return np.asarray(closing + 1 - at)


def _categories(path: str | os.PathLike[str], keys: pa.Array, order: Ints) -> Ints:
    """Each ordered item's category, numbered by first appearance."""
    own, names = keyed_columns(file := open_listed(path))
    refuse_repeats(own, file)
    return numbers(names.take(arrow(places(keys, own, file)[order])).dictionary_encode().indices)


def _cut(keys: pa.Array, order: Ints, edges: Ints, *, reverse_items: bool = False) -> list[tuple[str, ...]]:
    ids = tuple(keys.take(arrow(order)).to_pylist())
    return [ids[low:high][::-1] if reverse_items else ids[low:high] for low, high in pairwise(edges.tolist())]


def _even_edges(count: int, size: int, *, drop_last: bool) -> Ints:
    marks = np.arange(max(count // size, 1) + 1)
    return np.asarray(np.minimum(marks * size, count) if drop_last else marks * count // marks[-1])


def build_batch_sampler(
    type: str,
    batch_size: int,
    batch_bins: int,
    shape_files: Sequence[str | os.PathLike[str]],
    sort_in_batch: str = "descending",
    sort_batch: str = "ascending",
    drop_last: bool = False,
    min_batch_size: int = 1,
    fold_lengths: Sequence[int] = (),
    padding: bool = True,
    utt2category_file: str | os.PathLike[str] | None = None,
) -> BatchSampler:
    """ESPnet's `unsorted`, `sorted`, `folded`, `length` or `numel` sampler. For hard caps, use a BatchDataset."""
    one_of("type", type, ("unsorted", "sorted", "folded", "length", "numel"))
    if isinstance(shape_files, str) or not shape_files:
        raise OptionError("shape_files must be a list of at least one path.")
    if type in ("unsorted", "sorted", "folded"):
        batch_size = whole("batch_size", batch_size)
    if type == "unsorted":
        keys = keyed_columns(file := open_listed(shape_files[0]))[0]
        refuse_repeats(keys, file)
        if not len(keys):
            raise OptionError(f"{file.name} lists no items. Check the stage that wrote it.")
        return BatchSampler(_cut(keys, np.arange(len(keys)), _even_edges(len(keys), batch_size, drop_last=drop_last)))
    one_of("sort_in_batch", sort_in_batch, ("ascending", "descending"))
    one_of("sort_batch", sort_batch, ("ascending", "descending"))
    first = Shapes.read(shape_files[0])
    if type == "sorted":
        order = stable_order(first.length if sort_in_batch == "ascending" else first.length.max() - first.length)
        batches = _cut(first.keys, order, _even_edges(len(order), batch_size, drop_last=drop_last))
        return BatchSampler(batches if sort_batch == sort_in_batch else batches[::-1])
    files, order = [first, *(Shapes.read(path, first.keys) for path in shape_files[1:])], stable_order(first.length)
    least, groups = whole("min_batch_size", min_batch_size), np.array([0, len(order)])
    if type == "folded":
        if len(fold_lengths) != len(files):
            raise OptionError(
                f"fold_lengths has {len(fold_lengths)} entries for {len(files)} shape files. Give one for each."
            )
        if utt2category_file is not None:
            category = _categories(utt2category_file, first.keys, order)
            order, groups = order[stable_order(category)], run_edges(np.sort(category))
        folds = np.max(
            [own.length[order] // whole("A fold length", fold) for own, fold in zip(files, fold_lengths, strict=True)],
            axis=0,
        )
        rows = np.maximum(batch_size // (1 + folds), least)
        sizes = [
            _sizes(rows[low:high], drop_tail=drop_last and low > 0, least=least, back=2)
            for low, high in pairwise(groups)
        ]
    else:
        if (
            type == "numel"
            and padding
            and (ragged := [path for path, own in zip(shape_files, files, strict=True) if own.ragged])
        ):
            raise OptionError(
                f"{ragged[0]}: items differ in the dimensions after the first. Make them equal, or set padding=False."
            )
        size = np.sum([own.length * (own.elements if type == "numel" else 1) for own in files], axis=0)[order]
        sizes = [
            _sizes(
                _bin_rows(size, whole("batch_bins", batch_bins), least, padding=padding),
                drop_tail=drop_last,
                least=least,
                back=1,
            )
        ]
    batches = []
    for (low, high), own in zip(pairwise(groups), sizes, strict=True):
        group = _cut(first.keys, order[low:high], edges_of(own), reverse_items=sort_in_batch == "descending")
        batches += group[::-1] if sort_batch == "descending" else group
    return BatchSampler(batches)
