"""The rolling buffer: bytes that must be fetched or decoded, held from their first use to their last."""

import bisect
import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import ExampleError, ShardError
from streambatch.plan.integers import run_edges, spread, stable_order
from streambatch.storage.files import Blob, File, Memory, Ranges

T = TypeVar("T")

_REQUEST_BYTES = 4 << 20
_REQUEST_GAP = 2048  # The headers between two tar members.
_WASTED_PART = 16  # A request may also bridge a gap of one part in so many of the range after it.
_HINT_BYTES = 1 << 20
_HINT_TURNS = 3


class Lazy(Generic[T]):
    """A value that one thread makes while others wait. Once dropped, it is made again on demand."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._value: T | ExampleError | None = None
        self._was_dropped = False

    def _made(self) -> T | ExampleError:
        with self._lock:
            value = self._value
            if value is None:
                try:
                    value = self._make()
                except ExampleError as error:  # Every chunk of a bad example fails alike, and at once.
                    value = ExampleError(str(error))
                self._value = value
            return value

    def get(self) -> T:
        value = self._value
        if value is None:
            value = self._made()
        if isinstance(value, ExampleError):
            raise ExampleError(str(value))
        return value

    def warm(self) -> None:
        if not self._was_dropped:
            self.get()

    def drop(self) -> None:
        self._value = None
        self._was_dropped = True


@dataclass(frozen=True)
class Extent:
    """A range of a shard's offsets that is loaded whole. Those past the end of the file hold what was decoded."""

    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size

    def saved(self) -> list[Any]:
        """As JSON data, for an index."""
        raise NotImplementedError

    def is_sound(self, file_size: int) -> bool:
        """Whether it could have come from a file of this size."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Need:
    """Bytes [low[i], high[i]) of a shard are read at turn[i]. `load` gives those of its extents."""

    file: File
    low: Ints
    high: Ints
    turn: Ints
    extents: Sequence[Extent] = ()
    load: Callable[[Extent], Ranges] | None = None


class Merged(NamedTuple):
    low: Ints
    high: Ints
    number: Ints  # For each range that was given, the one that now holds it.


def merge(low: Ints, high: Ints, gap: Ints | int, most: int = 2**62) -> Merged:
    """Joins ranges that overlap or lie within `gap`, up to about `most` bytes."""
    order = np.argsort(low)
    low = low[order]
    high = np.maximum.accumulate(high[order])
    space = low[1:] - high[:-1]
    too_far = space > (gap if isinstance(gap, int) else gap[order[1:]])
    too_large = (space >= 0) & (np.diff(low // most) > 0)
    starts_anew = np.ones(len(low), bool)
    starts_anew[1:] = too_far | too_large
    number = np.empty(len(low), np.int64)
    number[order] = np.cumsum(starts_anew) - 1
    return Merged(low[starts_anew], high[np.roll(starts_anew, -1)], number)


class _Loaded:
    """A source of bytes in which some extents are loaded whole. All else comes from `rest`."""

    def __init__(self, extents: Sequence[Extent], load: Callable[[Extent], Ranges], rest: Ranges) -> None:
        self.starts = [extent.start for extent in extents]
        self.stops = [extent.end for extent in extents]
        self._extents = extents
        self._load = load
        self._rest = rest
        self._pieces: dict[int, Lazy[Ranges]] = {}

    def piece(self, number: int) -> Lazy[Ranges]:
        piece = self._pieces.get(number)
        if piece is None:
            load = self._load  # A piece that held on to `self` would be freed only by the collector.
            extent = self._extents[number]
            piece = self._pieces.setdefault(number, Lazy(lambda: load(extent)))
        return piece

    def _walk(self, offset: int, size: int) -> Iterator[Blob]:
        end = offset + size
        number = bisect.bisect_right(self.stops, offset)
        while offset < end:
            next_start = self.starts[number] if number < len(self.starts) else end
            if next_start <= offset:
                stop = min(self.stops[number], end)
                yield Blob(self.piece(number).get(), offset - next_start, stop - offset)
                number += 1
            else:
                stop = min(next_start, end)
                yield Blob(self._rest, offset, stop - offset)
            offset = stop

    def read(self, offset: int, size: int) -> Any:
        pieces = [blob.view() for blob in self._walk(offset, size)]
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def read_into(self, offset: int, out: memoryview) -> None:
        for source, start, size in self._walk(offset, len(out)):
            source.read_into(start, out[:size])
            out = out[size:]


def _in_file(file: File, needs: Sequence[Need]) -> Need:
    """All that these needs read of the file itself."""
    low = np.concatenate([need.low for need in needs])
    high = np.concatenate([need.high for need in needs])
    turn = np.concatenate([need.turn for need in needs])
    inside = (low < file.size) & (high > low)
    return Need(file, low[inside], np.minimum(high, file.size)[inside], turn[inside])


def _is_cold(need: Need) -> bool:
    """Whether its ranges are not in the page cache yet, going by a few."""
    probed = need.high[:: len(need.high) // 4 + 1]
    return not all(map(need.file.cached, probed.tolist()))


class Buffer:
    """Serves the needs of one window's batches. A batch's number in the window is its turn."""

    def __init__(self, needs: Iterable[Need]) -> None:
        self._loads: list[tuple[int, Lazy[Any]]] = []  # Each with the first turn that needs it.
        self._drops: dict[int, list[Lazy[Any]]] = defaultdict(list)
        self._files: dict[int, list[File]] = defaultdict(list)  # By turn.
        self._in_files: list[Need] = []
        self._ranges: dict[Need, Ranges] = {}
        by_file = defaultdict(list)
        for need in needs:
            by_file[need.file].append(need)
        for file, own in by_file.items():
            self._serve(file, own)
        self.remote = any(file.remote for file in by_file)

    def _serve(self, file: File, needs: Sequence[Need]) -> None:
        in_file = _in_file(file, needs)
        self._in_files.append(in_file)
        turns = np.bincount(np.concatenate([need.turn for need in needs]))
        for turn in np.flatnonzero(turns).tolist():
            self._files[turn].append(file)
        source = self._fetched(in_file) if file.remote else file
        for need in needs:
            self._ranges[need] = source
            if need.extents and need.load:
                self._ranges[need] = self._held(_Loaded(need.extents, need.load, source), need)

    def _fetched(self, need: Need) -> Ranges:
        """Neighbouring ranges of a remote file come in one request."""
        file = need.file
        gap = np.maximum((need.high - need.low) // _WASTED_PART, _REQUEST_GAP)
        low, high, _ = merge(need.low, need.high, gap, _REQUEST_BYTES)
        requests = list(map(Extent, low.tolist(), (high - low).tolist()))
        return self._held(_Loaded(requests, lambda request: Memory(file.read(request.start, request.size)), file), need)

    def _held(self, loaded: _Loaded, need: Need) -> Ranges:
        """Holds each extent from the first to the last turn that touches it."""
        first = np.searchsorted(loaded.stops, need.low, "right")
        count = np.maximum(np.searchsorted(loaded.starts, need.high) - first, 0)
        number = spread(first, count)
        if len(number):
            order = stable_order(number)
            number = number[order]
            turn = np.repeat(need.turn, count)[order]
            starts = run_edges(number)[:-1]
            first_turns = np.minimum.reduceat(turn, starts).tolist()
            last_turns = np.maximum.reduceat(turn, starts).tolist()
            for at, first_turn, last_turn in zip(number[starts].tolist(), first_turns, last_turns, strict=True):
                self.hold(loaded.piece(at), last_turn, first_turn)
        return loaded

    def ranges(self, needs: Iterable[Need]) -> list[Ranges]:
        """What to read some of its needs from."""
        return [self._ranges[need] for need in needs]

    def hold(self, lazy: Lazy[Any], last: int, first: int | None = None) -> None:
        """Keeps a value until turn `last`. With a `first` turn, it may be loaded ahead."""
        self._drops[last].append(lazy)
        if first is not None:
            self._loads.append((first, lazy))

    def files(self, turn: int) -> Sequence[File]:
        return self._files.get(turn, ())

    @cached_property
    def _hints(self) -> dict[int, list[tuple[File, Extent]]]:
        """The cold ranges of local files, by the first turn that reads them."""
        hints = defaultdict(list)
        for need in self._in_files:
            if need.file.remote or not _is_cold(need):
                continue
            low, high, number = merge(need.low, need.high, _REQUEST_GAP, _HINT_BYTES)
            due = np.full(len(low), need.turn.max())
            np.minimum.at(due, number, need.turn)
            for turn, start, size in zip(due.tolist(), low.tolist(), (high - low).tolist(), strict=True):
                hints[turn].append((need.file, Extent(start, size)))
        return hints

    def hint(self, turn: int) -> None:
        """Has the system fetch the next batches from a cold disk, all at once and while this one is decoded."""
        with contextlib.suppress(ShardError):  # The read itself reports it, with the example's key.
            if self._hints:
                for due in range(turn, turn + _HINT_TURNS):
                    for file, extent in self._hints.pop(due, ()):
                        file.expect(extent.start, extent.size)

    def loads(self, turn: int) -> list[Lazy[Any]]:
        """What a turn is the first to load."""
        return [lazy for first, lazy in self._loads if first == turn]

    def local_ranges(self, turn: int) -> Iterator[Blob]:
        for need in self._in_files:
            if not need.file.remote:
                due = need.turn == turn
                for low, high in zip(need.low[due].tolist(), need.high[due].tolist(), strict=True):
                    yield Blob(need.file, low, high - low)

    def ahead(self) -> list[Lazy[Any]]:
        """What can be loaded before it is needed, first batches first."""
        return [lazy for _, lazy in sorted(self._loads, key=lambda load: load[0])]

    def finish(self, turn: int) -> None:
        for lazy in self._drops.pop(turn, ()):
            lazy.drop()
