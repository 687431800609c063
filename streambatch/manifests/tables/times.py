"""Which columns say what part of a recording a row means, and in which unit."""

import contextlib
import itertools
import math
import re
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from streambatch.errors import ExampleError, OptionError
from streambatch.formats.tables import plain_name
from streambatch.manifests.links.cuts import Span
from streambatch.manifests.tables.profile import Profile, Row

_NAME = re.compile(
    r"(?:(?:segment|seg|utt|utterance|clip)_?)?(?P<role>start|begin|beg|onset|offset|end|stop|duration|dur)"
    r"(?:_?time)?(?:_?(?:in_)?(?P<unit>s|secs?|seconds?|ms|msecs?|millis|milliseconds?|samples?|frames?))?"
)
_CLOCK = re.compile(r"(?:(?P<hours>\d+):)?(?P<minutes>\d+):(?P<seconds>\d\d(?:[.,]\d+)?)")

_ROUGH_SLACK = 0.05  # Seconds by which a duration with one decimal may fall short of its file.
_FINE_SLACK = 0.00999
_SAME_SECONDS = 0.06
_OVERSHOOT = 0.5
_SHORTEST_SECONDS = 0.05  # Most rows of a real corpus are longer.
_MOST_ROWS = 0.8
_SOME_ROWS = 0.1


class Unit(NamedTuple):
    name: str
    suffix: str  # Of a column's name that states it.
    seconds: float | None  # None for samples.

    def to_seconds(self, time: float, rate: float) -> float:
        return time / rate if self.seconds is None else time * self.seconds


SECONDS = Unit("seconds", "s", 1)
MILLISECONDS = Unit("milliseconds", "ms", 0.001)
SAMPLES = Unit("samples", "sample", None)


class Seen(NamedTuple):
    """A row, with what the header of its recording says."""

    row: Row
    path: str
    seconds: float
    rate: float
    channels: int


class _Named(NamedTuple):
    column: str
    role: str
    unit: str  # As its name spells it, or "".


def _stated(named: _Named) -> Unit | None:
    if named.unit.startswith("sample"):
        return SAMPLES
    if named.unit.startswith("m"):
        return MILLISECONDS
    return SECONDS if named.unit.startswith("s") else None


def _time(cells: Mapping[str, Any], column: str | None) -> float | None:
    value = cells.get(column) if column else None
    if value is None or value == "":
        return None
    if isinstance(value, str) and (clock := _CLOCK.fullmatch(value)):
        return 3600 * int(clock["hours"] or 0) + 60 * int(clock["minutes"]) + float(clock["seconds"].replace(",", "."))
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(float(value)):
            return float(value)
    raise ExampleError(
        f"its {column} is {value!r}, which is not a plain number. Write it with a decimal point and no unit."
    )


@dataclass(frozen=True, kw_only=True)
class Times:
    start: str | None
    end: str | None = None
    duration: str | None = None
    unit: Unit = SECONDS
    duration_unit: Unit = SECONDS
    is_nemo: bool = False  # NeMo starts at 0 if there is no offset, rounds down, and stops where the file does.
    is_speechbrain: bool = False  # There, a stop that equals the start means the end of the file.
    slack: float = 0

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.start, self.end or self.duration) if name]

    def _in_unit(self, time: float) -> float:
        """Samples stay, and all else becomes seconds."""
        return time * (self.unit.seconds or 1)

    def span(self, cells: Mapping[str, Any]) -> Span | None:
        """None for the whole recording. Raises ExampleError if a time is no number."""
        start = _time(cells, self.start)
        end = _time(cells, self.end)
        if start is None and end is not None:
            raise ExampleError(f"its {self.start} is empty, but its {self.end} is not. Fill in both, or neither.")
        if start is None and self.is_nemo:
            start = 0
        if start is None or start == -1:
            return None
        duration = _time(cells, self.duration) if end is None else None
        is_open = end is not None and (end <= 0 or (self.is_speechbrain and end == start))
        return Span(
            start=self._in_unit(start),
            end=None if end is None or is_open else self._in_unit(end),
            duration=duration * (self.duration_unit.seconds or 1) if duration and duration > 0 else None,
            in_samples=self.unit == SAMPLES,
            floors=self.is_nemo,
            slack=self.slack,
            may_overshoot=self.is_nemo and start == 0,
        )

    def in_unit(self, unit: Unit) -> "Times":
        return replace(self, unit=unit, duration_unit=unit)


class _Stretch(NamedTuple):
    """What one reading makes of a row, in seconds."""

    start: float
    end: float
    seen: Seen

    @property
    def fits(self) -> bool:
        return 0 <= self.start < self.seen.seconds and self.end <= self.seen.seconds + _OVERSHOOT


def _stretches(times: Times, evidence: Sequence[Seen]) -> list[_Stretch]:
    stretches = []
    for seen in evidence:
        try:
            span = times.span(seen.row.cells)
        except ExampleError:
            continue
        if span is None:
            continue
        scale = 1 / seen.rate if span.in_samples else 1
        end = span.end if span.duration is None else span.start + span.duration
        if end is not None or span.start:
            stretches.append(_Stretch(span.start * scale, seen.seconds if end is None else end * scale, seen))
    return stretches


def _share(stretches: Sequence[_Stretch], test: Callable[[_Stretch], bool]) -> float:
    return sum(map(test, stretches)) / len(stretches) if stretches else 0


def _is_credible(stretches: Sequence[_Stretch]) -> bool:
    if _share(stretches, lambda own: own.fits) < _MOST_ROWS:
        return False
    return statistics.median(own.end - own.start for own in stretches) >= _SHORTEST_SECONDS


def _tell_of_source(stretches: Sequence[_Stretch]) -> bool:
    """Whether the clips are cut already: each is as long as its times say, though those lie past its end."""
    as_long = _share(stretches, lambda own: abs(own.end - own.start - own.seen.seconds) <= _SAME_SECONDS)
    return as_long >= _MOST_ROWS and any(own.end > own.seen.seconds + 2 * _SAME_SECONDS for own in stretches)


def _matches_duration(times: Times, stretches: Sequence[_Stretch]) -> bool:
    def matches(own: _Stretch) -> bool:
        duration = own.seen.row.cells.get(times.duration or "")
        return isinstance(duration, int | float) and abs(own.end - own.start - duration) <= _SAME_SECONDS

    return times.end is not None and _share(stretches, matches) >= _MOST_ROWS


def _two_units(readings: Mapping[Unit, Sequence[_Stretch]], times: Times) -> OptionError:
    shown = []
    for unit, stretches in readings.items():
        own = stretches[0]
        roles = zip(("start", "end" if times.end else "duration"), times.columns, strict=False)
        fields = " ".join(f"--field {role}_{unit.suffix}={column}" for role, column in roles)
        shown.append(f"as {unit.name} they are {own.start:g} to {own.end:g} s ({fields})")
    seen = next(iter(readings.values()))[0].seen
    written = {name: seen.row.cells.get(name) for name in times.columns}
    return OptionError(
        f"{seen.row.where}: the unit of {written} is unclear in {seen.seconds:g} s of audio: {', and '.join(shown)}. "
        "Choose one. In Python, that is sb.Source(..., columns={NAME: COLUMN})."
    )


def _unit(times: Times, readings: Mapping[Unit, Sequence[_Stretch]], *, counts_frames: bool) -> Unit:
    """For times whose names state no unit."""
    credible = [unit for unit, stretches in readings.items() if _is_credible(stretches)]
    matching = [unit for unit in credible if _matches_duration(times, readings[unit])]
    if len(matching) == 1:
        return matching[0]
    means_samples = SAMPLES in readings and (times.is_speechbrain or counts_frames)
    if means_samples and (SAMPLES in credible or not readings[SAMPLES]):
        return SAMPLES
    if counts_frames:
        raise _two_units({unit: readings[unit] for unit in readings if unit != SECONDS}, times)
    if not credible or _share(readings[SECONDS], lambda own: own.fits) >= _SOME_ROWS:
        return SECONDS
    if len(credible) > 1:
        raise _two_units({unit: readings[unit] for unit in credible}, times)
    return credible[0]


def _refuse_misfits(times: Times, stretches: Sequence[_Stretch]) -> None:
    """A few are bad rows. If most are, the times may be of something else, and then even those that fit are wrong."""
    misfits = [own for own in stretches if not own.fits]
    if len(misfits) > 1 and 2 * len(misfits) > len(stretches):
        seen = misfits[0].seen
        written = {name: seen.row.cells.get(name) for name in times.columns}
        raise OptionError(
            f"{seen.row.where}: {written} lies outside its {seen.seconds:g} s of audio, as in most rows. If the clips "
            "are cut already, give --field start= with nothing after it, or in Python sb.Source(..., "
            "columns={'start': None}). Else correct the times."
        )


def _named_columns(profile: Profile, prefix: str, barred: Collection[str]) -> dict[str, _Named]:
    """The columns that hold times, by role: "start", "end" and "duration"."""
    found = []
    for column, about in profile.columns.items():
        name = plain_name(column)
        match = _NAME.fullmatch(name.removeprefix(prefix)) if name.startswith(prefix) else None
        if match and about.filled and not about.nested:
            found.append(_Named(column, match["role"], match["unit"] or ""))
    found.sort(key=lambda named: not named.unit or named.unit.startswith("frame"))
    has_onset = any(named.role == "onset" for named in found)  # In lists of sound events, the offset is the end.
    roles = {
        "start": ("start", "begin", "beg", "onset") if has_onset else ("offset", "start", "begin", "beg"),
        "end": ("end", "stop", "offset") if has_onset else ("end", "stop"),
        "duration": ("duration", "dur"),
    }
    chosen = {}
    for role, words in roles.items():
        fitting = [named for word in words for named in found if named.role == word]
        if fitting and role not in barred:
            chosen[role] = fitting[0]
    return chosen


class Settled(NamedTuple):
    times: Times | None
    notice: str = ""


def settle_times(
    profile: Profile, evidence: Callable[[], Sequence[Seen]], prefix: str, barred: Collection[str], *, is_nemo: bool
) -> Settled:
    """For the columns whose names start with `prefix`. The user has `barred` some roles."""
    named = _named_columns(profile, prefix, barred)
    start = named.get("start")
    end = named.get("end") if start else None
    duration = named.get("duration")
    if "start" in barred or not (start or (is_nemo and duration)):
        return Settled(None)
    last = end or duration or start
    assert last is not None
    times = Times(
        start=start.column if start else None,
        end=end.column if end else None,
        duration=duration.column if duration else None,
        is_nemo=is_nemo and not end,
        is_speechbrain=last.role == "stop",
        slack=_FINE_SLACK if profile.columns[last.column].has_hundredths else _ROUGH_SLACK,
    )
    stated = _stated(start or last) or _stated(last)
    are_whole = not any(profile.columns[name].has_fractions for name in times.columns)
    units = [SECONDS, MILLISECONDS, SAMPLES] if are_whole else [SECONDS, MILLISECONDS]
    if stated or times.is_nemo or not profile.numeric.issuperset(times.columns):
        units = [stated or SECONDS]
    readings = {unit: _stretches(times.in_unit(unit), evidence()) for unit in units}
    if start and any(map(_tell_of_source, readings.values())):
        columns = " and ".join(map(repr, times.columns))
        return Settled(None, f"each clip is as long as {columns} say, so it is read whole and they are only columns.")
    counts_frames = last.unit.startswith("frame") and any(readings.values())
    unit = units[0] if len(units) == 1 else _unit(times, readings, counts_frames=counts_frames)
    times = times.in_unit(unit)
    if not times.is_nemo:
        _refuse_misfits(times, readings[unit])
    if unit != SECONDS:
        times = replace(times, slack=0)
    if duration and not end:
        times = _with_duration_unit(times, duration, profile)
    return Settled(times)


def _with_duration_unit(times: Times, duration: _Named, profile: Profile) -> Times:
    """A duration may have another unit than its start."""
    unit = _stated(duration) or (SECONDS if profile.columns[duration.column].has_fractions else times.unit)
    if (unit == SAMPLES) != (times.unit == SAMPLES):
        raise OptionError(
            f"{profile.sample[0].where}: {times.start!r} is in {times.unit.name}, but {duration.column!r} is in "
            f"{unit.name}. Write both in one unit."
        )
    return replace(times, duration_unit=unit)


def refuse_unnamed_times(profile: Profile, evidence: Callable[[], Sequence[Seen]], others: Collection[str]) -> None:
    """Rows that share a recording, with two columns of numbers that would cut it, have two readings."""
    numeric = [name for name in profile.columns if name in profile.numeric and name in others]
    if len(numeric) < 2:
        return
    shared = [(one, other) for one, other in itertools.pairwise(evidence()) if one.path == other.path]
    for start, end in itertools.pairwise(numeric if shared else ()):
        if not all(one.row.cells.get(start) != other.row.cells.get(start) for one, other in shared):
            continue
        for unit in (SECONDS, MILLISECONDS, SAMPLES):
            stretches = _stretches(Times(start=start, end=end).in_unit(unit), evidence())
            if _is_credible(stretches) and all(own.start < own.end for own in stretches):
                own = stretches[0]
                raise OptionError(
                    f"{own.seen.row.where}: several rows name one recording. If {start!r} and {end!r} cut it, this row "
                    f"is {own.start:g} to {own.end:g} s: give --field start={start} --field end={end}. If it is all "
                    f"{own.seen.seconds:g} s, give --field start= with nothing after it. In Python, that is "
                    f"sb.Source(..., columns={{'start': {start!r}, 'end': {end!r}}}) or {{'start': None}}."
                )
