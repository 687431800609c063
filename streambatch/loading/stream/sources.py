"""Gives each reader its own part of a stream, so that no example is read twice or lost."""

import io
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from streambatch.corpus.beside import indexed_rule
from streambatch.corpus.source import Source
from streambatch.errors import OptionError
from streambatch.fields.values import as_text
from streambatch.formats.locations import find_shards
from streambatch.formats.memory import split_key
from streambatch.formats.records import Origin, Record
from streambatch.formats.sequential import rule_of, shard_examples, tar_examples
from streambatch.formats.tar.names import NameRule
from streambatch.loading.launchers import ALONE, Rank
from streambatch.loading.stream import peers
from streambatch.loading.stream.kinds import Started, is_pipe, is_shard, is_stream
from streambatch.plan.integers import permutation, seed_of
from streambatch.storage.files import File, public_name
from streambatch.storage.settings import Storage


@dataclass(frozen=True)
class Seat:
    """One reader's place among all."""

    rank: int
    world_size: int
    worker: int
    workers: int


def _as_key(value: Any) -> str:
    return as_text(value) if isinstance(value, bytes) else str(value)


class Feed:
    """A stream's source: shards, a pipe, an iterable of dicts, or a function that returns one."""

    def __init__(self, source: Any, storage: Storage, key: str | None, rank: Rank, dots: str) -> None:
        self._storage = storage
        self._key = key
        self._dots = dots
        if isinstance(source, Source) or (
            isinstance(source, list | tuple) and any(isinstance(s, Source) for s in source)
        ):
            raise OptionError("Mixing Sources needs an index. Read them without stream=True.")
        self.files = None if is_stream(source) else find_shards(source, storage)
        self._rule = rule_of(self.files or (), dots)
        if isinstance(source, Mapping) or not (
            self.files
            or is_pipe(source)
            or callable(source)
            or hasattr(source, "__iter__")
            or hasattr(source, "__getitem__")
        ):
            raise OptionError(
                f"Cannot read examples from {type(source).__name__}. Give shards, or an iterable of dicts."
            )
        peers.refuse_other_split(source, rank)
        self._source: Any = None if self.files else peers.undecoded(source)
        self.once = is_pipe(source) or isinstance(source, Iterator | Started)

    def _piped(self) -> Iterator[Record]:
        source = self._source
        examples = partial(tar_examples, rule=self._rule, verify=self._storage.verify)
        if isinstance(source, str | os.PathLike) and source != "-":
            with open(source, "rb") as stream:
                yield from examples(stream, os.fspath(source))
            return
        if source == "-" and get_worker_info():
            raise OptionError("Workers have no standard input. Use num_workers=0, or a named pipe.")
        raw: Any = sys.stdin.buffer if source == "-" else getattr(source, "buffer", source)
        yield from examples(raw if hasattr(raw, "peek") else io.BufferedReader(raw), "the pipe")

    def _shard_examples(self, file: File, rule: NameRule | None) -> Iterator[Record]:
        if self._dots == "auto":  # So that a corpus has the same examples with and without stream=True.
            rule = indexed_rule(file, self._storage) or rule
        return shard_examples(file, self._storage, rule)

    def _from_shards(self, files: list[File], rule: NameRule | None, seat: Seat, seed: int | None) -> Iterator[Any]:
        if seed is not None:
            files = [files[at] for at in permutation(seed, len(files))]
        reader, readers = seat.worker * seat.world_size + seat.rank, seat.workers * seat.world_size
        # With more readers than shards, those that share a shard take its examples in turn.
        turn, shard = divmod(reader, len(files))
        for file in files[shard :: max(readers, 1)] if readers <= len(files) else [files[shard]]:
            yield from itertools.islice(
                self._shard_examples(file, rule),
                turn,
                None,
                len(range(shard, readers, len(files))) if readers > len(files) else 1,
            )

    def _keyed(self, records: Iterator[Record]) -> Iterator[Record]:
        if self._key is None:
            return records
        return ((_as_key(values.get(self._key, key)), values, origin) for key, values, origin in records)

    def records(self, seat: Seat, epoch: int, seed: int | None) -> Iterator[Record]:
        source = self._source
        if self.files:
            return self._keyed(self._from_shards(self.files, self._rule, seat, seed))
        if is_pipe(source):
            return (one for one in self._keyed(self._piped()) if seed_of(one[0]) % seat.world_size == seat.rank)
        if isinstance(source, Sequence):
            places = range(seat.worker * seat.world_size + seat.rank, len(source), seat.workers * seat.world_size)
            return self._own(((at, source[at]) for at in places), 0, 1, {})
        return self._iterated(seat, epoch, seed)

    def _iterated(self, seat: Seat, epoch: int, seed: int | None) -> Iterator[Record]:
        source = self._source
        rank = Rank(seat.rank, seat.world_size)
        if callable(source) and not hasattr(source, "__iter__"):
            made = peers.call_as(source, ALONE, sees_worker=False)
            peers.refuse_other_split(made, rank)
            source = peers.undecoded(made)
        if hasattr(source, "set_epoch"):
            source.set_epoch(epoch)
        by_rank = peers.splits_by_rank(source)
        by_worker = peers.splits_by_worker(source)
        items = peers.iterate_as(source, rank if by_rank else ALONE, sees_worker=by_worker)
        first = list(itertools.islice(items, 1))
        items = itertools.chain(first, items)
        if first and is_shard(first[0]) and not by_rank and not by_worker:
            files = find_shards(items, self._storage)
            return self._keyed(self._from_shards(files, rule_of(files, self._dots), seat, seed))
        share = ALONE if by_rank else rank  # Of what the source gives.
        own = share.rank
        parts = share.world_size
        if not by_worker:
            own = own * seat.workers + seat.worker
            parts *= seat.workers
        return self._own(enumerate(items), own, parts, {"casts": peers.audio_casts(source)})

    def _own(
        self, examples: Iterable[tuple[int, Any]], own: int, parts: int, about: dict[str, Any]
    ) -> Iterator[Record]:
        unnamed = Origin("the stream", about)
        for number, example in examples:
            key, values = split_key(example, self._key)
            # Going by key holds even if readers see the source in different orders. Values may be random.
            if parts == 1 or (number if key is None else seed_of(key)) % parts == own:
                origin = unnamed
                if "__url__" in example:
                    origin = Origin(public_name(str(example["__url__"])).partition("?")[0], about)
                yield str(number) if key is None else key, values, origin
