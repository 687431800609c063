"""The columns that say what part of a recording a row means."""

import contextlib
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from streambatch.errors import ExampleError
from streambatch.formats.tables import plain_name
from streambatch.manifests.links.cuts import Span
from streambatch.manifests.tables.profile import Profile

_NAME = re.compile(
    r"(?:(?:segment|seg|utt|utterance|clip|time|t)_?)?"
    r"(?P<word>start|begin|beg|onset|offset|end|stop|finish|duration|dur)"
    r"(?:_?(?:time|timestamp)|_ts)?"
    r"(?:_?(?:in_)?(?P<unit>(?<=_)s|secs?|seconds?|ms|msecs?|millis|milliseconds?|samples?|frames?))?"
)
_START_WORDS = ("start", "begin", "beg", "onset", "offset")
_CLOCK = re.compile(r"(?:(?P<hours>\d+):)?(?P<minutes>\d+):(?P<seconds>\d\d(?:[.,]\d+)?)")
_OPEN = -1  # As a start, the whole recording. As an end or a duration, all the rest of it.


class Unit(NamedTuple):
    name: str
    suffix: str  # Of a column's name that states it.
    scale: float  # To what a Span counts: samples stay, and all else becomes seconds.


SECONDS = Unit("seconds", "s", 1)
MILLISECONDS = Unit("milliseconds", "ms", 0.001)
SAMPLES = Unit("samples", "sample", 1)


class TimeColumn(NamedTuple):
    name: str
    unit: Unit = SECONDS

    def time(self, cells: Mapping[str, Any]) -> float | None:
        """As it is written. Raises ExampleError if it is no number."""
        value = cells.get(self.name)
        if value is None or value == "":
            return None
        if isinstance(value, str) and (clock := _CLOCK.fullmatch(value)):
            minutes = 60 * int(clock["hours"] or 0) + int(clock["minutes"])
            return 60 * minutes + float(clock["seconds"].replace(",", "."))
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(float(value)):
                return float(value)
        raise ExampleError(
            f"its {self.name} is {value!r}, which is not a plain number. Write it with a decimal point and no unit."
        )


@dataclass(frozen=True, kw_only=True)
class Times:
    start: TimeColumn | None
    end: TimeColumn | None = None
    duration: TimeColumn | None = None  # It counts in the rows that have no end.
    is_nemo: bool = False  # NeMo starts at 0 if there is no offset, rounds down, and stops where the file does.
    is_speechbrain: bool = False  # There, a stop that equals the start means the end of the file.
    slack: float = 0

    @property
    def columns(self) -> list[TimeColumn]:
        return [column for column in (self.start, self.end or self.duration) if column]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def unit(self) -> Unit:
        return self.columns[0].unit

    def in_unit(self, unit: Unit) -> "Times":
        start, end, duration = (own and own._replace(unit=unit) for own in (self.start, self.end, self.duration))
        return replace(self, start=start, end=end, duration=duration)

    def _with_stop(self, span: Span, start: float, cells: Mapping[str, Any]) -> Span:
        if self.end and (end := self.end.time(cells)) is not None:
            is_open = end == _OPEN or (self.is_speechbrain and end == start)
            return span if is_open else replace(span, end=end * self.end.unit.scale)
        if self.duration and (duration := self.duration.time(cells)) is not None:
            is_open = duration == _OPEN or (self.is_nemo and duration == 0)
            return span if is_open else replace(span, duration=duration * self.duration.unit.scale)
        return span

    def span(self, cells: Mapping[str, Any]) -> Span | None:
        """None for the whole recording. Raises ExampleError if a time is no number."""
        start = self.start.time(cells) if self.start else None
        if start is None and self.end and self.end.time(cells) is not None:
            raise ExampleError(f"its {self.names[0]} is empty, but its {self.end.name} is not. Fill in both or none.")
        if start is None and self.is_nemo:
            start = 0
        if start is None or start == _OPEN:
            return None
        span = Span(
            start=start * self.unit.scale,
            in_samples=self.unit == SAMPLES,
            floors=self.is_nemo,
            slack=self.slack,
            may_overshoot=self.is_nemo and start == 0,
        )
        return self._with_stop(span, start, cells)


def names_time(column: str) -> bool:
    return _NAME.fullmatch(plain_name(column)) is not None


def names_start(column: str) -> bool:
    match = _NAME.fullmatch(plain_name(column))
    return match is not None and match["word"] in _START_WORDS


def may_hold_times(profile: Profile, name: str) -> bool:
    """Whether a column has numbers, or times as a clock shows them."""
    cells = profile.cells_of(name)
    return name in profile.numeric or (bool(cells) and all(_CLOCK.fullmatch(str(cell)) for cell in cells))


class Named(NamedTuple):
    """A column whose name says that it holds times."""

    column: str
    word: str  # Such as "begin".
    unit: str  # As its name spells it, or "".

    @property
    def stated(self) -> Unit | None:
        if self.unit.startswith("sample"):
            return SAMPLES
        if self.unit.startswith("m"):
            return MILLISECONDS
        return SECONDS if self.unit.startswith("s") else None

    @property
    def counts_frames(self) -> bool:
        return self.unit.startswith("frame")


def named_columns(profile: Profile, prefix: str, barred: Collection[str]) -> dict[str, Named]:
    """Those whose names start with `prefix`, by role: "start", "end" and "duration"."""
    found = []
    for column, about in profile.columns.items():
        name = plain_name(column)
        match = _NAME.fullmatch(name.removeprefix(prefix)) if name.startswith(prefix) else None
        if match and about.filled and not about.nested:
            found.append(Named(column, match["word"], match["unit"] or ""))
    found.sort(key=lambda named: named.stated is None)
    has_onset = any(named.word == "onset" for named in found)  # In lists of sound events, the offset is the end.
    roles = {
        "start": ("start", "begin", "beg", "onset") if has_onset else ("offset", "start", "begin", "beg"),
        "end": ("end", "stop", "finish", "offset") if has_onset else ("end", "stop", "finish"),
        "duration": ("duration", "dur"),
    }
    chosen = {}
    for role, words in roles.items():
        fitting = [named for word in words for named in found if named.word == word]
        if fitting and role not in barred:
            column = profile.preferred(fitting[0].column, role, [named.column for named in fitting])
            chosen[role] = fitting[0]._replace(column=column)
    return chosen
