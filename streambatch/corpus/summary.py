"""Gathers the lengths and blocks of many shards into one memory-mapped file, so that a start opens no shard."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import xxhash
from tqdm import tqdm

from streambatch.arrays import Ints
from streambatch.corpus.cells import unusable
from streambatch.corpus.index import ShardIndex
from streambatch.corpus.naming import Words, refuse_disagreement
from streambatch.fields.base import BROKEN, MISSING, Field, Form, SequenceField, part_forms
from streambatch.fields.entries import ABSENT
from streambatch.formats.parquet.columns import bytes_of
from streambatch.formats.part import Part
from streambatch.formats.shard import Extent
from streambatch.plan.integers import edges_of
from streambatch.plan.rows import BLOCK_BYTES
from streambatch.storage.files import File
from streambatch.storage.transports import CONNECTIONS

T = TypeVar("T")

_MOST_BLOCKS = 2_000_000  # Every reader shuffles them all, so larger corpora get larger blocks.
_SHUFFLED_ARCHIVE_BYTES = 16 << 30  # Past this, compressed tars are read one at a time, or the cache would thrash.


def each_shard(files: Sequence[File], work: Callable[[int], T], *, threaded: bool = True) -> Iterator[T]:
    """`work` for every shard number, in order, with a progress bar if it takes long."""
    threads = CONNECTIONS if files[0].remote else min(os.cpu_count() or 1, 8)
    pool = ThreadPoolExecutor(threads)
    run = pool.map if threaded and len(files) > 1 else map
    try:
        yield from Progress(run(work, range(len(files))), "Indexing", len(files), unit="shard", delay=2, leave=False)
    finally:
        pool.shutdown(cancel_futures=True)


class Progress(tqdm):  # type: ignore[type-arg]
    """Workers are forked next, so no thread may outlive it. tqdm's own lock would leave a semaphore in /dev/shm."""

    monitor_interval = 0
    _lock = threading.RLock()

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["mininterval"] = 0.1 if sys.stderr.isatty() else 10  # Spares log files.
        super().__init__(*arguments, **options)


def output_numbers(field: SequenceField, part: Part) -> tuple[Ints, Ints, list[Form]]:
    """Each example's planned length, and the number of its output form in the list (-1 if it has no frames)."""
    forms = part_forms(part)
    length = field.lengths(part["length"], part["form"], forms)
    outputs = [field.output(form) for form in forms]
    return length, np.where(length > 0, part["form"], -1), outputs


def entry_numbers(field: Field, part: Part) -> tuple[Ints, list[Form]]:
    """The number of each example's value in a list of what they are like (-1 if it is unreadable)."""
    number, forms = field.entry_forms(part)
    number = np.where(part["form"] == MISSING, len(forms), number)
    return np.where(part["form"] == BROKEN, -1, number), [*forms, ABSENT]


def shard_mark(indexed: ShardIndex, fields: Iterable[Field]) -> int:
    """Differs between two indexes of a shard that a catalog cannot both come from."""
    hasher = xxhash.xxh3_64(bytes_of(indexed.base["key"])[0])
    for field in fields:
        hasher.update(indexed.parts[field.part]["length"].astype(np.int64).data)
    return hasher.intdigest()


def _cuts(size: Ints, unit: int, groups: Sequence[int], grain: int) -> Ints:
    """Where the blocks of a shard start. Row groups stay whole, unless they are large and their pages are not."""
    ends, unit = edges_of(size), max(unit, 4 * grain)
    allowed = np.arange(len(size))
    if grain:
        starts = edges_of(np.array(groups, np.int64))
        divisible = np.repeat(np.diff(ends[starts]) > 8 * unit, groups)
        divisible[starts[:-1]] = True
        allowed, unit = allowed[divisible], unit if divisible.all() else unit // 4
    # A block starts at each multiple of the unit. One example that spans several is a block of its own.
    return allowed[np.flatnonzero(np.diff(ends[allowed] // unit, prepend=-1) | (size[allowed] > 2 * unit))]


@dataclass(frozen=True)
class BlockSize:
    """How shards are cut into blocks, the units of shuffling."""

    target: int = BLOCK_BYTES
    decoded: bool = False  # Whether a value counts with the bytes that it decodes to.


@dataclass
class _Summary:
    rows: int
    lengths: dict[str, Ints]
    outputs: dict[str, tuple[Ints, list[Form]]]
    bad: Ints
    blocks: Ints
    block_bytes: Ints
    seekable: bool
    inflated: int
    found: set[str]
    keys: bytes
    mark: int
    words: Words


def _shortened(number: Ints) -> Ints:
    """Only the first, if all are equal."""
    return number[:1].copy() if (number == number[:1]).all() else number


def _summarise(indexed: ShardIndex, fields: Mapping[str, Field], target: int, *, decoded: bool) -> _Summary:
    rows, about = len(indexed), indexed.base.meta
    size, bad, seekable, grain = np.zeros(rows, np.int64), np.zeros(rows, bool), True, 0
    lengths, outputs = {}, {}
    for name, field in fields.items():
        part = indexed.parts[field.part]
        bad |= unusable(field, part["form"])
        held = part.columns.get("size", 0 * size).astype(np.int64)
        grain = max([grain, *(Extent.of(extent).size for extent in part.meta["extents"])])
        if isinstance(field, SequenceField):
            length, number, forms = output_numbers(field, part)
            lengths[name] = length.astype(np.int32 if length.max(initial=0) < 2**31 else np.int64)
            outputs[name] = _shortened(number), forms
            seekable &= "value" in part.columns or all(map(field.seeks, part_forms(part)))
            if decoded and not all(map(field.copies, part_forms(part))):  # Chunks wait in the buffer decoded.
                held = np.maximum(
                    held, length * np.array([field.waiting_bytes(form) for form in forms] + [0])[number]
                ).astype(np.int64)
        elif field.settles_entry:
            number, forms = entry_numbers(field, part)
            outputs[name] = _shortened(number), forms
        size += held
    size = np.maximum(size, 64)
    blocks = _cuts(size, target, about.get("groups", ()), grain)
    data, edges = bytes_of(indexed.base["key"])
    return _Summary(
        rows=rows,
        lengths=lengths,
        outputs=outputs,
        bad=np.flatnonzero(bad),
        blocks=blocks,
        block_bytes=np.add.reduceat(size, blocks) if rows else size,
        seekable=seekable and grain * rows <= size.sum(),
        inflated=about.get("unpacked_size") or 0,
        found={name for name, field in fields.items() if indexed.parts[field.part].meta["found"]},
        keys=xxhash.xxh3_64_digest(data) + xxhash.xxh3_64_digest(edges.data),
        mark=shard_mark(indexed, fields.values()),
        words=Words.of(indexed.base),
    )


def _outputs(summaries: Sequence[_Summary], name: str) -> tuple[Ints, list[Form]]:
    """The different outputs of a field, and if there are several, each example's."""
    distinct: dict[Form, int] = {}
    numbers = []
    for number, forms in (summary.outputs[name] for summary in summaries):
        used = np.unique(number[number >= 0]).tolist()
        table = np.full(len(forms) + 1, -1, np.int32)
        table[used] = [distinct.setdefault(forms[at], len(distinct)) for at in used]
        numbers.append(table[number])
    if len(distinct) < 2:
        return np.zeros(0, np.int32), list(distinct)
    return np.concatenate([np.resize(n, s.rows) for n, s in zip(numbers, summaries, strict=True)]), list(distinct)


def build_catalog(
    files: Sequence[File], load: Callable[[int], ShardIndex], fields: Mapping[str, Field], target: int, *, decoded: bool
) -> tuple[dict[str, Part], dict[str, Any]]:
    threaded = all(field.thread_safe for field in fields.values())
    summaries = list(
        each_shard(files, lambda at: _summarise(load(at), fields, target, decoded=decoded), threaded=threaded)
    )
    refuse_disagreement(files, [summary.words for summary in summaries])
    firsts = edges_of(np.array([summary.rows for summary in summaries]))
    if sum(summary.inflated for summary in summaries) > _SHUFFLED_ARCHIVE_BYTES:
        for summary in filter(lambda summary: summary.inflated and summary.rows, summaries):
            summary.blocks, summary.block_bytes = summary.blocks[:1], summary.block_bytes.sum(keepdims=True)
            summary.seekable = False
    blocks = np.concatenate([summary.blocks + first for summary, first in zip(summaries, firsts, strict=False)])
    size = np.concatenate([summary.block_bytes for summary in summaries])
    seekable = np.repeat([summary.seekable for summary in summaries], [len(summary.blocks) for summary in summaries])
    kept = np.arange(0, len(blocks), len(blocks) // _MOST_BLOCKS + 1)
    parts = {
        "corpus": Part({
            "firsts": firsts,
            "marks": np.array([summary.mark for summary in summaries], np.uint64),
            "bad": np.concatenate([summary.bad + first for summary, first in zip(summaries, firsts, strict=False)]),
            "blocks": np.append(blocks[kept], firsts[-1]),
            "block_bytes": np.add.reduceat(size, kept) if len(kept) else size,
            "seekable": (np.logical_and.reduceat(seekable, kept) if len(kept) else seekable).astype(np.uint8),
        })
    }  # fmt: skip
    hasher = xxhash.xxh3_128(b"".join(summary.keys for summary in summaries))
    hashes = {}
    for name in summaries[0].outputs:
        number, forms = _outputs(summaries, name)
        columns = {"output": number}
        if name in summaries[0].lengths:
            columns["length"] = length = np.concatenate([summary.lengths.pop(name) for summary in summaries])
            hashes[name] = [xxhash.xxh3_64_hexdigest(length.data), int(length.sum(dtype=np.int64))]
        parts[f"field:{name}"] = Part(columns, {"forms": [form.saved() for form in forms]})
    found = sorted(set().union(*(summary.found for summary in summaries)))
    return parts, {"keys": hasher.hexdigest(), "lengths": hashes, "found": found}
