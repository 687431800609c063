"""What one reading of a table's times would cut from its recordings, and whether that is credible."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from streambatch.errors import ExampleError
from streambatch.manifests.links.cuts import OVERSHOOT
from streambatch.manifests.tables.profile import Row
from streambatch.manifests.tables.times import Times

_SAME_SECONDS = 0.06
_SHORTEST_SECONDS = 0.05  # Most rows of a real corpus are longer.
_MOST_ROWS = 0.8
_SOME_ROWS = 0.1


class Seen(NamedTuple):
    """A row, with what the header of its recording says."""

    row: Row
    seconds: float
    rate: float
    channels: int


Evidence = Callable[[], Sequence[Seen]]  # It reads headers, so it is called only where names leave a doubt.


class Stretch(NamedTuple):
    """What one reading makes of a row, in seconds."""

    start: float
    end: float
    seen: Seen

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def fits(self) -> bool:
        return 0 <= self.start < self.seen.seconds and self.end <= self.seen.seconds + OVERSHOOT

    def written(self, times: Times) -> dict[str, Any]:
        return {name: self.seen.row.cells.get(name) for name in times.names}


def stretches_of(times: Times, evidence: Evidence) -> list[Stretch]:
    """Of the rows that it cuts."""
    stretches = []
    for seen in evidence():
        try:
            span = times.span(seen.row.cells)
        except ExampleError:
            continue
        if span is None or (span.stop is None and not span.start):
            continue
        scale = 1 / seen.rate if span.in_samples else 1
        end = seen.seconds if span.stop is None else span.stop * scale
        stretches.append(Stretch(span.start * scale, end, seen))
    return stretches


def _share(stretches: Sequence[Stretch], test: Callable[[Stretch], bool]) -> float:
    return sum(map(test, stretches)) / len(stretches) if stretches else 0


def some_fit(stretches: Sequence[Stretch]) -> bool:
    return _share(stretches, lambda own: own.fits) >= _SOME_ROWS


def are_credible(stretches: Sequence[Stretch]) -> bool:
    if _share(stretches, lambda own: own.fits) < _MOST_ROWS:
        return False
    return statistics.median(own.seconds for own in stretches) >= _SHORTEST_SECONDS


def are_cut_already(stretches: Sequence[Stretch]) -> bool:
    """Whether each clip is as long as its times say, though those lie past its end."""
    as_long = _share(stretches, lambda own: abs(own.seconds - own.seen.seconds) <= _SAME_SECONDS)
    return as_long >= _MOST_ROWS and any(own.end > own.seen.seconds + 2 * _SAME_SECONDS for own in stretches)


def last_as_stated(stretches: Sequence[Stretch], column: str) -> bool:
    """Whether most are as long as a column of seconds says."""

    def matches(own: Stretch) -> bool:
        duration = own.seen.row.cells.get(column)
        return isinstance(duration, int | float) and abs(own.seconds - duration) <= _SAME_SECONDS

    return _share(stretches, matches) >= _MOST_ROWS
