"""The rolling buffer: bytes that must be fetched or decoded, held from their first use to their last."""

import bisect
import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import ExampleError, ShardError
from streambatch.plan.integers import run_edges, spread, stable_order
from streambatch.storage.files import Blob, File, Memory, Ranges

T = TypeVar("T")

_REQUEST_BYTES = 4 << 20
_HINT_BYTES, _HINT_TURNS = 1 << 20, 3
_REQUEST_GAP = 2048  # The headers between two tar members.


class Lazy(Generic[T]):
    """A value that one thread makes while others wait. Once dropped, it is made again on demand."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._value: T | ExampleError | None = None
        self._done = False

    def get(self) -> T:
        value = self._value
        if value is None:
            with self._lock:
                if (value := self._value) is None:
                    try:
                        value = self._make()
                    except ExampleError as error:  # Every chunk of a bad example fails alike, and at once.
                        value = ExampleError(str(error))
                    self._value = value
        if isinstance(value, ExampleError):
            raise ExampleError(str(value))
        return value

    def warm(self) -> None:
        if not self._done:
            self.get()

    def drop(self) -> None:
        self._value, self._done = None, True


def merge(low: Ints, high: Ints, gap: Ints | int, most: int = 2**62) -> tuple[Ints, Ints, Ints]:
    """Joins ranges that overlap or lie within `gap`, up to about `most` bytes. Also gives each one's new number."""
    order = np.argsort(low)
    low, high = low[order], np.maximum.accumulate(high[order])
    apart = np.ones(len(low), bool)
    space = low[1:] - high[:-1]
    apart[1:] = (space > (gap if isinstance(gap, int) else gap[order[1:]])) | (
        (space >= 0) & (np.diff(low // most) > 0)
    )
    number = np.empty(len(low), np.int64)
    number[order] = np.cumsum(apart) - 1
    return low[apart], high[np.roll(apart, -1)], number


class Extents:
    """A source of bytes in which some ranges are loaded whole. All else comes from `rest`."""

    def __init__(self, starts: list[int], stops: list[int], load: Callable[[int], Ranges], rest: Ranges) -> None:
        self.starts, self.stops, self._load, self._rest = starts, stops, load, rest
        self._pieces: dict[int, Lazy[Ranges]] = {}

    def piece(self, number: int) -> Lazy[Ranges]:
        load = self._load
        return self._pieces.get(number) or self._pieces.setdefault(number, Lazy(lambda: load(number)))

    def _walk(self, offset: int, size: int) -> Iterator[tuple[Ranges, int, int]]:
        end, number = offset + size, bisect.bisect_right(self.stops, offset)
        while offset < end:
            if number < len(self.starts) and self.starts[number] <= offset:
                stop = min(self.stops[number], end)
                yield self.piece(number).get(), offset - self.starts[number], stop - offset
                number += 1
            else:
                stop = min(self.starts[number], end) if number < len(self.starts) else end
                yield self._rest, offset, stop - offset
            offset = stop

    def read(self, offset: int, size: int) -> Any:
        pieces = [source.read(at, count) for source, at, count in self._walk(offset, size)]
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def read_into(self, offset: int, out: memoryview) -> None:
        for source, at, count in self._walk(offset, len(out)):
            source.read_into(at, out[:count])
            out = out[count:]


class Buffer:
    """What the batches of one window need. A batch's number in the window is its turn."""

    def __init__(self) -> None:
        self._wanted: dict[File, list[Ints]] = defaultdict(list)  # Each (3, n): low, high and turn.
        self._sources: dict[File, Ranges] = {}
        self._touched: dict[int, dict[File, None]] = defaultdict(dict)
        self._hints: dict[int, list[tuple[File, int, int]]] | None = None
        self._loads: list[tuple[int, Lazy[Any]]] = []
        self._drops: dict[int, list[Lazy[Any]]] = defaultdict(list)

    @property
    def remote(self) -> bool:
        return any(file.remote for file in self._wanted)

    def hold(self, lazy: Lazy[Any], last: int, first: int | None = None) -> None:
        """Keeps a value until turn `last`. With a `first` turn, it may be loaded ahead."""
        self._drops[last].append(lazy)
        if first is not None:
            self._loads.append((first, lazy))

    def _hold_touched(self, extents: Extents, low: Ints, high: Ints, turn: Ints) -> None:
        first = np.searchsorted(extents.stops, low, "right")
        count = np.maximum(np.searchsorted(extents.starts, high) - first, 0)
        number, turn = spread(first, count), np.repeat(turn, count)
        if len(number):
            order = stable_order(number)
            number, turn = number[order], turn[order]
            starts = run_edges(number)[:-1]
            spans = number[starts], np.maximum.reduceat(turn, starts), np.minimum.reduceat(turn, starts)
            for at, last, first_turn in zip(*(column.tolist() for column in spans), strict=True):
                self.hold(extents.piece(at), last, first_turn)

    def want(self, file: File, low: Ints, high: Ints, turn: Ints) -> None:
        """Notes ranges of a file that will be read. Call it for all fields, then `source`."""
        inside = (low < file.size) & (high > low)
        self._wanted[file].append(np.stack([low, np.minimum(high, file.size), turn])[:, inside])
        for due in np.flatnonzero(np.bincount(turn)).tolist():
            self._touched[due][file] = None

    def files(self, turn: int) -> Iterable[File]:
        return self._touched.get(turn, ())

    def source(self, file: File) -> Ranges:
        """A file's bytes. Neighbouring ranges of a remote one come in one request."""
        if file.remote and file not in self._sources and file in self._wanted:
            low, high, turn = np.concatenate(self._wanted[file], axis=1)
            first, last, _ = merge(low, high, np.maximum((high - low) // 16, _REQUEST_GAP), _REQUEST_BYTES)
            starts, stops = first.tolist(), last.tolist()
            self._sources[file] = fetched = Extents(
                starts, stops, lambda at: Memory(file.read(starts[at], stops[at] - starts[at])), file
            )
            self._hold_touched(fetched, low, high, turn)
        return self._sources.get(file, file)

    def decoded(
        self, file: File, extents: Sequence[Any], load: Callable[[Any], Ranges], wanted: Sequence[Ints]
    ) -> Ranges:
        """A shard's stream: its file, and then `extents`."""
        if not extents:
            return self.source(file)
        starts, stops = [extent[0] for extent in extents], [extent[0] + extent[1] for extent in extents]
        stream = Extents(starts, stops, lambda at: load(extents[at]), self.source(file))
        self._hold_touched(stream, *wanted)
        return stream

    def _cold_ranges(self) -> dict[int, list[tuple[File, int, int]]]:
        """By turn, the ranges of local files that are not in the page cache yet, going by a few of each file."""
        hints = defaultdict(list)
        for file, wanted in self._wanted.items():
            if not file.remote and any(
                not file.cached(at) for own in wanted for at in own[1, :: own.shape[1] // 2 + 1].tolist()
            ):
                low, high, turn = np.concatenate(wanted, axis=1)
                first, last, number = merge(low, high, _REQUEST_GAP, _HINT_BYTES)
                due = np.full(len(first), turn.max())
                np.minimum.at(due, number, turn)
                for at, start, stop in zip(due.tolist(), first.tolist(), last.tolist(), strict=True):
                    hints[at].append((file, start, stop - start))
        return hints

    def hint(self, turn: int) -> None:
        """Has the system fetch the next batches from a cold disk, all at once and while this one is decoded."""
        with contextlib.suppress(ShardError):  # The read itself reports it, with the example's key.
            self._hints = self._cold_ranges() if self._hints is None else self._hints
            for due in range(turn, turn + _HINT_TURNS) if self._hints else ():
                for file, start, size in self._hints.pop(due, ()):
                    file.expect(start, size)

    def due(self, turn: int) -> tuple[list[Lazy[Any]], list[Blob]]:
        """What a turn is the first to load, and the local ranges that it reads."""
        local = ((file, own) for file in self.files(turn) if not file.remote for own in self._wanted[file])
        ranges = [
            Blob(file, low, high - low) for file, own in local for low, high in own[:2, own[2] == turn].T.tolist()
        ]
        return [lazy for first, lazy in self._loads if first == turn], ranges

    def ahead(self) -> list[Lazy[Any]]:
        """What can be loaded before it is needed, first batches first."""
        return [lazy for _, lazy in sorted(self._loads, key=lambda load: load[0])]

    def finish(self, turn: int) -> None:
        for lazy in self._drops.pop(turn, ()):
            lazy.drop()
