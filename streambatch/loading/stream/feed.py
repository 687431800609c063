"""Gives each reader its own part of a stream, so that no example is read twice or lost."""

import io
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import get_worker_info

from streambatch.corpus.opening import find_source
from streambatch.corpus.source import Source
from streambatch.errors import OptionError
from streambatch.formats.dicts import split_key
from streambatch.formats.locations import find_shards
from streambatch.formats.member_names import NameRule
from streambatch.formats.memory import DictOrigin
from streambatch.formats.shard import Record
from streambatch.formats.tar.shard import piped_records
from streambatch.loading.launchers import ALONE, Rank
from streambatch.loading.stream import peers
from streambatch.loading.stream.kinds import Started, is_pipe, is_stream, names_shards
from streambatch.loading.stream.shards import ShardStream
from streambatch.plan.integers import seed_of
from streambatch.storage.files import public_name
from streambatch.storage.settings import Storage

_STANDARD_INPUT = "-"


@dataclass(frozen=True)
class Seat:
    """One reader's place among all."""

    rank: int
    world_size: int
    worker: int
    workers: int

    @property
    def reader(self) -> int:
        return self.worker * self.world_size + self.rank

    @property
    def readers(self) -> int:
        return self.workers * self.world_size


@dataclass(frozen=True)
class Lap:
    """One reader's part of one reading of the source."""

    records: Iterator[Record]
    key: str | None = None  # The column that holds the keys, unless the records have theirs already.
    shards: ShardStream | None = None
    casts: Mapping[str, peers.AudioCast] = field(default_factory=dict)  # By column.


def _check(source: Any) -> None:
    if isinstance(source, list | tuple) and any(isinstance(part, Source) for part in source):
        raise OptionError("Mixing Sources needs an index. Read them without stream=True.")
    is_readable = is_pipe(source) or callable(source) or hasattr(source, "__iter__") or hasattr(source, "__getitem__")
    if isinstance(source, Mapping) or (is_stream(source) and not is_readable):
        raise OptionError(f"Cannot read examples from {type(source).__name__}. Give shards, or an iterable of dicts.")


class Feed:
    """A stream's source: shards, a pipe, an iterable of dicts, or a function that returns one."""

    def __init__(self, source: Source, storage: Storage, rank: Rank) -> None:
        given: Any = source.shards
        _check(given)
        peers.refuse_other_split(given, rank)
        self._storage = storage
        self._key = source.key
        self._dots = source.dots
        self.shards = None
        if not is_stream(given):
            files = find_source(source, storage).shard_files()
            self.shards = ShardStream(files, storage.under(source.root), source.dots)
        self._source: Any = None if self.shards else peers.undecoded(given)
        self.seeks = bool(self.shards) or isinstance(given, Sequence)
        self.once = is_pipe(given) or isinstance(given, Iterator | Started)

    def lap(self, seat: Seat, epoch: int, seed: int | None, start_draw: int | None) -> Lap:
        """With no `seed`, shards come in their own order. `start_draw` says where a source that can seek starts."""
        source = self.shards or self._source
        if is_pipe(source):
            own = (record for record in self._piped() if seed_of(record.key) % seat.world_size == seat.rank)
            return Lap(own, self._key)
        if isinstance(source, Sequence):
            own_places = range(seat.reader, len(source), seat.readers)
            start = (start_draw or 0) % max(len(own_places), 1)
            places = itertools.chain(own_places[start:], own_places[:start])
            return Lap(self._records(((at, source[at]) for at in places), 0, 1))

        def of_shards(shards: ShardStream) -> Lap:
            records = shards.records(seat.reader, seat.readers, seed, start_draw)
            return Lap(records, self._key, shards)

        return of_shards(self.shards) if self.shards else self._iterated(seat, epoch, of_shards)

    def _piped(self) -> Iterator[Record]:
        source = self._source
        rule = None if self._dots == "auto" else NameRule(self._dots)
        if isinstance(source, str | os.PathLike) and source != _STANDARD_INPUT:
            with open(source, "rb") as stream:
                yield from piped_records(stream, os.fspath(source), self._storage, rule)
            return
        if source == _STANDARD_INPUT and get_worker_info():
            raise OptionError("Workers have no standard input. Use num_workers=0, or a named pipe.")
        raw: Any = sys.stdin.buffer if source == _STANDARD_INPUT else getattr(source, "buffer", source)
        if hasattr(raw, "peek"):
            yield from piped_records(raw, "the pipe", self._storage, rule)
            return
        buffered = io.BufferedReader(raw)
        try:
            yield from piped_records(buffered, "the pipe", self._storage, rule)
        finally:
            if not raw.closed:
                buffered.detach()  # Or it would close the caller's file.

    def _iterated(self, seat: Seat, epoch: int, of_shards: Callable[[ShardStream], Lap]) -> Lap:
        """The examples that an iterable gives, or those of the shards that it turns out to name."""
        source = self._source
        rank = Rank(seat.rank, seat.world_size)
        if callable(source) and not hasattr(source, "__iter__"):
            made = peers.call_as(source, ALONE, sees_worker=False)
            if is_pipe(made):
                raise OptionError("A function cannot give a pipe, which has only one reader. Pass the pipe itself.")
            _check(made)
            peers.refuse_other_split(made, rank)
            source = [made] if isinstance(made, str | os.PathLike) else peers.undecoded(made)
        if hasattr(source, "set_epoch"):
            source.set_epoch(epoch)
        by_rank = peers.splits_by_rank(source)
        by_worker = peers.splits_by_worker(source)
        items = peers.iterate_as(source, rank if by_rank else ALONE, sees_worker=by_worker)
        first = list(itertools.islice(items, 1))
        items = itertools.chain(first, items)
        if first and names_shards(first[0]) and not by_rank and not by_worker:
            files = find_shards(items, self._storage)
            if seat.readers > 1:  # Each has been given the shards anew, perhaps in an order of its own.
                files.sort(key=lambda file: file.location)
            return of_shards(ShardStream(files, self._storage, self._dots))
        share = ALONE if by_rank else rank  # Of what the source gives.
        own = share.rank
        parts = share.world_size
        if not by_worker:
            own = own * seat.workers + seat.worker
            parts *= seat.workers
        return Lap(self._records(enumerate(items), own, parts), casts=peers.audio_casts(source))

    def _records(self, examples: Iterable[tuple[int, Any]], own: int, parts: int) -> Iterator[Record]:
        """Part `own` of some numbered dicts."""
        origin = DictOrigin("the stream")
        for number, example in examples:
            key, values = split_key(example, self._key)
            # Going by key holds even if readers see the source in different orders. Values may be random.
            if parts == 1 or (number if key is None else seed_of(key)) % parts == own:
                url = example.get("__url__")
                shard_name = origin.name if url is None else public_name(str(url)).partition("?")[0]
                yield origin.record(str(number) if key is None else key, values, shard_name, number)
