"""Tells shards from streams."""

import inspect
import itertools
import mmap
import os
import stat
import struct
from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import replace
from typing import Any

from streambatch.corpus.source import Source
from streambatch.errors import OptionError, ShardError
from streambatch.loading.launchers import ALONE
from streambatch.loading.stream.peers import iterate_as

_PID = struct.Struct("q")


def is_pipe(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return source == "-" or (os.path.exists(source) and stat.S_ISFIFO(os.stat(source).st_mode))
    return hasattr(source, "read")


def names_shards(item: Any) -> bool:
    return isinstance(item, str | os.PathLike | Source)


def is_stream(source: Any) -> bool:
    """For what `identified` returned."""
    if isinstance(source, Source):
        return is_stream(source.shards)
    if isinstance(source, list | tuple):
        return bool(source) and isinstance(source[0], Mapping)
    return is_pipe(source) or not names_shards(source)


class Started:
    """An iterator of examples, and the first one, which was taken from it to see what it holds.

    Forked copies share the positions of the files that it has open, so only one process may ever read on.
    """

    def __init__(self, taken: list[Any], rest: Iterator[Any]) -> None:
        self._taken = taken
        self._rest = rest
        self._reader = mmap.mmap(-1, _PID.size)  # Shared with forked processes.

    def __reduce__(self) -> tuple[Any, ...]:
        return Started, (self._taken, self._rest)

    def __iter__(self) -> Iterator[Any]:
        (reader,) = _PID.unpack_from(self._reader)
        if reader not in (0, os.getpid()):
            raise OptionError(
                "A generator or iterator can be read only once, and another process has read this one. "
                "Pass a function that makes it, or set persistent_workers=True to go on where the last epoch ended."
            )
        _PID.pack_into(self._reader, 0, os.getpid())
        taken = self._taken
        self._taken = []
        return itertools.chain(taken, self._rest)


def _is_plain_iterator(source: Any) -> bool:
    """A generator, a map or the like. A class with an `__iter__` of its own may start over in it."""
    if not isinstance(source, Iterator):
        return False
    start = type(source).__iter__
    return start is Iterator.__iter__ or not inspect.isfunction(start)


def identified(source: Any) -> Any:
    """An iterator or collection of shards as a list. Other iterables are not started here, and count as streams."""
    if isinstance(source, Source):
        return replace(source, shards=identified(source.shards))
    if names_shards(source) or is_pipe(source) or isinstance(source, list | tuple | Mapping | bytes):
        return source
    if _is_plain_iterator(source):
        taken = list(itertools.islice(iterate_as(source, ALONE, sees_worker=False), 1))
        if not taken:
            raise ShardError(
                "The iterator is empty. Check the glob that made it, and note that it can be read only once."
            )
        return [*taken, *source] if names_shards(taken[0]) else Started(taken, source)
    if isinstance(source, Collection) and all(map(names_shards, source)):
        return [source] if isinstance(source, Set) else list(source)  # A set is put in order where it is read.
    return source
