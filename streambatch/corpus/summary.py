"""The lengths and blocks of many shards. The cache holds them in one mapped file, so that a start opens no shard."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xxhash

from streambatch.arrays import Ints, Mask
from streambatch.corpus.index import ShardIndex
from streambatch.corpus.indexfile import load_form, saved_form
from streambatch.corpus.naming import Words, refuse_disagreement
from streambatch.corpus.sections import Section, Sections
from streambatch.fields.audio import Audio
from streambatch.fields.base import Field, SequenceField
from streambatch.fields.entries import ABSENT
from streambatch.formats.parquet.columns import bytes_of
from streambatch.formats.refs import BROKEN, MISSING, Form, Refs, by_form, renumbered
from streambatch.plan.integers import edges_of
from streambatch.plan.rows import BLOCK_BYTES
from streambatch.storage.files import File

SUMMARY_VERSION = 2  # Raise it when a summary comes to hold something else.
NO_OUTPUT = -1  # For an example that has no frames, or is unreadable.

_MOST_BLOCKS = 2_000_000  # Every reader shuffles them all, so larger corpora get larger blocks.
_SHUFFLED_ARCHIVE_BYTES = 16 << 30  # Past this, compressed tars are read one at a time, or the cache would thrash.
_LEAST_EXAMPLE_BYTES = 64
_EXTENTS_IN_A_BLOCK = 4  # At least, since a block's first and last extent are decoded for its neighbours too.
_BLOCKS_IN_A_WHOLE_GROUP = 8  # A row group that is larger is cut.


@dataclass(frozen=True)
class BlockSize:
    """How shards are cut into blocks, the units of shuffling."""

    target: int = BLOCK_BYTES
    decoded: bool = False  # Whether a value counts with the bytes that it decodes to.


class Outputs(NamedTuple):
    """What a field gives in a batch."""

    forms: Sequence[Form]
    number: Ints | None  # Each example's among `forms`, or NO_OUTPUT. None if there is only one form.


class Lengths(NamedTuple):
    each: Ints
    checksum: str
    total: int


class Blocks(NamedTuple):
    starts: Ints  # The example at which each starts. In a Summary, the end follows.
    sizes: Ints  # In bytes.
    seekable: Mask  # Whether a part of one of its examples can be read without the rest.
    ranged: Mask  # Whether one of its examples can be read without the others.


@dataclass(frozen=True, kw_only=True)
class Summary:
    """All that planning needs to know of a catalog's shards."""

    firsts: Ints  # The first example of each shard, and the end.
    marks: Ints  # Each shard's `shard_mark`.
    key_marks: Ints  # A hash of each shard's keys.
    unusable: Ints  # The examples that the indexes know to be unreadable.
    blocks: Blocks
    lengths: Mapping[str, Lengths]  # By field.
    outputs: Mapping[str, Outputs]
    keys_hash: str
    found: Sequence[str]  # The fields that some shard holds.
    suspects: Sequence[int] = ()  # See lengths.py.

    def saved(self) -> Sections:
        columns = {"firsts": self.firsts, "marks": self.marks, "bad": self.unusable, "blocks": self.blocks.starts}
        columns |= {"block_bytes": self.blocks.sizes, "seekable": self.blocks.seekable.view(np.uint8)}
        columns |= {"ranged": self.blocks.ranged.view(np.uint8), "key_marks": self.key_marks}
        named = {"corpus": Section(columns)}
        for name, (forms, number) in self.outputs.items():
            columns = {"output": np.zeros(0, np.int32) if number is None else number}
            if name in self.lengths:
                columns["length"] = self.lengths[name].each
            named[f"field:{name}"] = Section(columns, {"forms": list(map(saved_form, forms))})
        about = {name: [lengths.checksum, lengths.total] for name, lengths in self.lengths.items()}
        meta = {"keys": self.keys_hash, "lengths": about, "found": self.found, "suspects": self.suspects}
        return Sections(named, meta)

    @staticmethod
    def load(saved: Sections) -> "Summary":
        columns = saved.named["corpus"].columns
        of_field = {name.removeprefix("field:"): section for name, section in saved.named.items() if name != "corpus"}
        outputs = {}
        for name, section in of_field.items():
            number = section.columns["output"]
            outputs[name] = Outputs(list(map(load_form, section.meta["forms"])), number if len(number) else None)
        about = saved.meta["lengths"]
        return Summary(
            firsts=columns["firsts"],
            marks=columns["marks"],
            key_marks=columns["key_marks"],
            unusable=columns["bad"],
            blocks=Blocks(
                columns["blocks"], columns["block_bytes"], columns["seekable"].view(bool), columns["ranged"].view(bool)
            ),
            lengths={name: Lengths(of_field[name].columns["length"], *about[name]) for name in about},
            outputs=outputs,
            keys_hash=saved.meta["keys"],
            found=saved.meta["found"],
            suspects=saved.meta.get("suspects", ()),
        )


class _ShardOutputs(NamedTuple):
    forms: Sequence[Form]  # They may repeat.
    number: Ints  # Each example's, or only one if all are equal.

    @staticmethod
    def of(forms: Sequence[Form], number: Ints) -> "_ShardOutputs":
        return _ShardOutputs(forms, number[:1].copy() if (number == number[:1]).all() else number)


@dataclass(frozen=True, kw_only=True)
class ShardSummary:
    count: int
    mark: int
    unusable: Ints
    blocks: Blocks
    lengths: dict[str, Ints]
    outputs: dict[str, _ShardOutputs]
    keys_hash: bytes
    found: set[str]
    unpacked_size: int
    words: Words


def shard_mark(index: ShardIndex, fields: Iterable[Field]) -> int:
    """Differs between two indexes of a shard that a summary cannot both come from."""
    keys, _ = bytes_of(index.shard.listing.keys)
    hasher = xxhash.xxh3_64(keys)
    for field in fields:
        hasher.update(index.refs[field].length.astype(np.int64).data)
    return hasher.intdigest()


def _block_starts(size: Ints, target: int, groups: Sequence[int], extent_bytes: int) -> Ints:
    """Row groups stay whole, unless they are large and their extents are not."""
    ends = edges_of(size)
    unit = max(target, _EXTENTS_IN_A_BLOCK * extent_bytes)
    allowed = np.arange(len(size))
    if extent_bytes:
        group_starts = edges_of(np.array(groups, np.int64))
        may_start = np.repeat(np.diff(ends[group_starts]) > _BLOCKS_IN_A_WHOLE_GROUP * unit, groups)
        may_start[group_starts[:-1]] = True
        allowed = allowed[may_start]
        if not may_start.all():
            unit //= _EXTENTS_IN_A_BLOCK
    # A block starts at each multiple of the unit. One example that spans several is a block of its own.
    passes_a_multiple = np.diff(ends[allowed] // unit, prepend=-1) > 0
    return allowed[passes_a_multiple | (size[allowed] > 2 * unit)]


def _held_bytes(field: Field, refs: Refs, lengths: Ints | None, blocks: BlockSize) -> Ints:
    """What each example's value takes in the buffer. Chunks wait there decoded."""
    size = refs.size.astype(np.int64)
    if lengths is None or not blocks.decoded or not isinstance(field, SequenceField):
        return size
    if all(map(field.copies, refs.forms)) and not refs.has_gzip and not refs.links:
        return size
    decoded = map(field.waveform if isinstance(field, Audio) else field.output, refs.forms)
    frame_bytes: Ints = by_form([form.frame_bytes for form in decoded], refs.form, 0)
    return np.asarray(np.maximum(size, lengths * frame_bytes))


def _seeks(field: Field, refs: Refs) -> bool:
    if refs.copies or not isinstance(field, SequenceField):
        return True
    return all(map(field.seeks, refs.forms)) and not refs.needs_whole


def _blocks(index: ShardIndex, fields: Mapping[str, Field], lengths: Mapping[str, Ints], wanted: BlockSize) -> Blocks:
    size = np.zeros(len(index), np.int64)
    for name, field in fields.items():
        size += _held_bytes(field, index.refs[field], lengths.get(name), wanted)
    size = np.maximum(size, _LEAST_EXAMPLE_BYTES)
    extent_bytes = max((extent.size for field in fields.values() for extent in index.refs[field].extents), default=0)
    starts = _block_starts(size, wanted.target, index.shard.listing.groups or (), extent_bytes)
    ranged = np.full(len(starts), extent_bytes * len(index) <= size.sum())
    seekable = ranged & all(_seeks(field, index.refs[field]) for field in fields.values())
    return Blocks(starts, np.add.reduceat(size, starts) if len(index) else size, seekable, ranged)


def _entry_outputs(field: Field, refs: Refs) -> _ShardOutputs:
    number, forms = field.entry_forms(refs)
    number = np.where(refs.form == MISSING, len(forms), number)
    return _ShardOutputs.of([*forms, ABSENT], np.where(refs.form == BROKEN, NO_OUTPUT, number))


def summarise_shard(index: ShardIndex, fields: Mapping[str, Field], blocks: BlockSize) -> ShardSummary:
    unusable = np.zeros(len(index), bool)
    lengths: dict[str, Ints] = {}
    outputs = {}
    for name, field in fields.items():
        refs = index.refs[field]
        unusable |= refs.unusable(optional=field.optional)
        if isinstance(field, SequenceField):
            length = field.lengths(refs.length, refs.form, refs.forms)
            lengths[name] = length.astype(np.int32 if length.max(initial=0) < 2**31 else np.int64)
            number = np.where((length > 0) & (refs.form >= 0), refs.form, NO_OUTPUT)
            outputs[name] = _ShardOutputs.of(list(map(field.output, refs.forms)), number)
        elif field.settles_entry:
            outputs[name] = _entry_outputs(field, refs)
    listing = index.shard.listing
    keys, key_edges = bytes_of(listing.keys)
    return ShardSummary(
        count=len(index),
        mark=shard_mark(index, fields.values()),
        unusable=np.flatnonzero(unusable),
        blocks=_blocks(index, fields, lengths, blocks),
        lengths=lengths,
        outputs=outputs,
        keys_hash=xxhash.xxh3_64_digest(keys) + xxhash.xxh3_64_digest(key_edges.data),
        found={name for name, field in fields.items() if index.refs[field].found},
        unpacked_size=listing.unpacked_size or 0,
        words=Words.of(listing),
    )


def _joined_outputs(shards: Sequence[ShardSummary], name: str) -> Outputs:
    distinct: dict[Form, int] = {}
    numbers = []
    for shard in shards:
        forms, number = shard.outputs[name]
        used = np.unique(number[number != NO_OUTPUT]).tolist()
        table = np.full(len(forms), NO_OUTPUT)
        table[used] = [distinct.setdefault(forms[at], len(distinct)) for at in used]
        numbers.append(np.broadcast_to(renumbered(table.tolist(), number).astype(np.int32), shard.count))
    return Outputs(list(distinct), np.concatenate(numbers) if len(distinct) > 1 else None)


def _joined_lengths(shards: Sequence[ShardSummary], name: str) -> Lengths:
    each = np.concatenate([shard.lengths.pop(name) for shard in shards])  # Or they would all be held twice.
    return Lengths(each, xxhash.xxh3_64_hexdigest(each.data), int(each.sum(dtype=np.int64)))


def _as_one_block(shard: ShardSummary) -> ShardSummary:
    starts, sizes, *_ = shard.blocks
    return replace(shard, blocks=Blocks(starts[:1], sizes.sum(keepdims=True), np.zeros(1, bool), np.zeros(1, bool)))


def _joined_blocks(shards: Sequence[ShardSummary], firsts: Ints) -> Blocks:
    if sum(shard.unpacked_size for shard in shards) > _SHUFFLED_ARCHIVE_BYTES:
        shards = [_as_one_block(shard) if shard.unpacked_size and shard.count else shard for shard in shards]
    starts = np.concatenate([shard.blocks.starts + first for shard, first in zip(shards, firsts, strict=False)])
    sizes = np.concatenate([shard.blocks.sizes for shard in shards])
    seekable = np.concatenate([shard.blocks.seekable for shard in shards])
    ranged = np.concatenate([shard.blocks.ranged for shard in shards])
    if len(starts):
        kept = np.arange(0, len(starts), len(starts) // _MOST_BLOCKS + 1)
        starts = starts[kept]
        sizes = np.add.reduceat(sizes, kept)
        seekable = np.logical_and.reduceat(seekable, kept)
        ranged = np.logical_and.reduceat(ranged, kept)
    return Blocks(np.append(starts, firsts[-1]), sizes, seekable, ranged)


def summarise(files: Sequence[File], shards: Sequence[ShardSummary]) -> Summary:
    refuse_disagreement(files, [shard.words for shard in shards])
    firsts = edges_of(np.array([shard.count for shard in shards]))
    return Summary(
        firsts=firsts,
        marks=np.array([shard.mark for shard in shards], np.uint64),
        key_marks=np.array([xxhash.xxh3_64_intdigest(shard.keys_hash) for shard in shards], np.uint64),
        unusable=np.concatenate([shard.unusable + first for shard, first in zip(shards, firsts, strict=False)]),
        blocks=_joined_blocks(shards, firsts),
        lengths={name: _joined_lengths(shards, name) for name in list(shards[0].lengths)},
        outputs={name: _joined_outputs(shards, name) for name in shards[0].outputs},
        keys_hash=xxhash.xxh3_128_hexdigest(b"".join(shard.keys_hash for shard in shards)),
        found=sorted(set[str]().union(*(shard.found for shard in shards))),
    )
