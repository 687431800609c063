"""Gives each reader its own part of a stream, so that no example is read twice or lost."""

import io
import itertools
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from torch.utils.data._utils import worker as torch_worker

from streambatch.errors import OptionError
from streambatch.index.source import Source
from streambatch.plan.integers import permutation, seed_of
from streambatch.shards.files import public_name
from streambatch.shards.locations import find_shards
from streambatch.shards.memory import split_key
from streambatch.shards.records import Origin, Record
from streambatch.shards.sequential import shard_examples, tar_examples
from streambatch.shards.storage import Storage
from streambatch.shards.waves import Wave

_UNNAMED = Origin("the stream")


def _is_pipe(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return source == "-" or (os.path.exists(source) and stat.S_ISFIFO(os.stat(source).st_mode))
    return hasattr(source, "read")


def _names_shards(source: Any) -> bool:
    if isinstance(source, list | tuple | set):
        return not source or not isinstance(next(iter(source)), Mapping)
    # What glob and Path.iterdir return can only hold paths.
    lists_files = getattr(source, "__qualname__", "").rpartition(".")[2] in ("glob", "rglob", "iterdir", "_iglob")
    return isinstance(source, str | os.PathLike | Source) or lists_files


def is_stream(source: Any) -> bool:
    return _is_pipe(source) or not _names_shards(source)


@dataclass(frozen=True)
class Seat:
    """One reader's place among all."""

    rank: int
    world_size: int
    worker: int
    workers: int


def _unaware(source: Iterable[Any]) -> Iterator[Any]:
    """Iterates as if outside a worker. A source may or may not split itself by worker, and this way none does."""
    examples: Iterator[Any] | None = None
    while True:
        info, torch_worker._worker_info = torch_worker._worker_info, None
        try:
            example = next(examples := examples or iter(source))
        except StopIteration:
            return
        finally:
            torch_worker._worker_info = info
        yield example


def _splits_itself(source: Any) -> tuple[bool, bool]:
    """Whether a source is known to split itself over ranks, and over workers."""
    if type(source).__module__.startswith("datasets.") and hasattr(source, "_distributed"):
        return source._distributed is not None, True
    stages = getattr(source, "pipeline", [])
    names = {getattr(stage, "__name__", "") for stage in stages}
    for inner in filter(lambda stage: hasattr(stage, "pipeline"), stages):
        names |= {
            name for name, done in zip(("split_by_node", "split_by_worker"), _splits_itself(inner), strict=True) if done
        }
    return "split_by_node" in names, "split_by_worker" in names


def _content_hash(values: Mapping[str, Any]) -> int:
    hasher = xxhash.xxh3_64()
    for value in values.values():
        data = value.samples if isinstance(value, Wave) else value
        hasher.update(
            data if isinstance(data, bytes) else data.tobytes() if isinstance(data, np.ndarray) else repr(data).encode()
        )
    return hasher.intdigest()


class Feed:
    """A stream's source: shards, a pipe, an iterable of dicts, or a function that returns one."""

    def __init__(self, source: Any, storage: Storage, key: str | None) -> None:
        self._storage, self._key = storage, key
        if isinstance(source, Source) or (
            isinstance(source, list | tuple) and any(isinstance(s, Source) for s in source)
        ):
            raise OptionError("Mixing Sources needs an index. Read them without stream=True.")
        self.files = None if is_stream(source) else find_shards(source, storage)
        if isinstance(source, Mapping) or not (
            self.files
            or _is_pipe(source)
            or callable(source)
            or hasattr(source, "__iter__")
            or hasattr(source, "__getitem__")
        ):
            raise OptionError(
                f"Cannot read examples from {type(source).__name__}. Give shards, or an iterable of dicts."
            )
        if type(source).__module__.startswith("datasets.") and hasattr(source, "decode") and source.features:
            source = source.decode(False)  # streambatch decodes audio itself, and far faster.
        self._source: Any = None if self.files else source
        self.once = _is_pipe(source) or isinstance(source, Iterator)

    def _piped(self) -> Iterator[Record]:
        source = self._source
        if isinstance(source, str | os.PathLike) and source != "-":
            with open(source, "rb") as stream:
                yield from tar_examples(stream, os.fspath(source))
            return
        if source == "-" and torch_worker.get_worker_info():
            raise OptionError("Workers have no standard input. Use num_workers=0, or a named pipe.")
        raw: Any = sys.stdin.buffer if source == "-" else getattr(source, "buffer", source)
        yield from tar_examples(raw if hasattr(raw, "peek") else io.BufferedReader(raw), "the pipe")

    def _from_shards(self, seat: Seat, seed: int | None) -> Iterator[Any]:
        assert self.files is not None
        files = self.files if seed is None else [self.files[at] for at in permutation(seed, len(self.files))]
        reader, readers = seat.worker * seat.world_size + seat.rank, seat.workers * seat.world_size
        # With more readers than shards, those that share a shard take its examples in turn.
        turn, shard = divmod(reader, len(files))
        for file in files[shard :: max(readers, 1)] if readers <= len(files) else [files[shard]]:
            yield from itertools.islice(
                shard_examples(file, self._storage),
                turn,
                None,
                len(range(shard, readers, len(files))) if readers > len(files) else 1,
            )

    def _keyed(self, records: Iterator[Record]) -> Iterator[Record]:
        if self._key is None:
            return records
        return ((str(values.get(self._key, key)), values, origin) for key, values, origin in records)

    def records(self, seat: Seat, epoch: int, seed: int | None) -> Iterator[Record]:
        source = self._source
        if self.files:
            return self._keyed(self._from_shards(seat, seed))
        if _is_pipe(source):
            return (one for one in self._keyed(self._piped()) if seed_of(one[0]) % seat.world_size == seat.rank)
        if isinstance(source, Sequence):
            places = range(seat.worker * seat.world_size + seat.rank, len(source), seat.workers * seat.world_size)
            return self._own(((at, source[at]) for at in places), 0, 1)
        if callable(source) and not hasattr(source, "__iter__"):
            source = next(_unaware(source() for _ in range(1)))
        if hasattr(source, "set_epoch"):
            source.set_epoch(epoch)
        by_rank, by_worker = _splits_itself(source)
        own, parts = (0, 1) if by_rank else (seat.rank, seat.world_size)
        if by_worker:
            return self._own(enumerate(source), own, parts)
        return self._own(enumerate(_unaware(source)), own * seat.workers + seat.worker, parts * seat.workers)

    def _own(self, examples: Iterable[tuple[int, Any]], own: int, parts: int) -> Iterator[Record]:
        for number, example in examples:
            key, values = split_key(example, self._key)
            # Going by key or content, and not by position, holds even if readers see the source in different orders.
            if parts == 1 or (_content_hash(values) if key is None else seed_of(key)) % parts == own:
                origin = (
                    Origin(public_name(str(example["__url__"])).partition("?")[0]) if "__url__" in example else _UNNAMED
                )
                yield str(number) if key is None else key, values, origin
