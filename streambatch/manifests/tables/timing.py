"""Settles how a table's times cut its recordings, or refuses where the rows leave two readings."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from streambatch.errors import OptionError
from streambatch.formats.tables import plain_name
from streambatch.manifests.tables.profile import Profile
from streambatch.manifests.tables.stretches import (
    Evidence,
    Stretch,
    are_credible,
    are_cut_already,
    last_as_stated,
    some_fit,
    stretches_of,
)
from streambatch.manifests.tables.times import (
    MILLISECONDS,
    SAMPLES,
    SECONDS,
    Named,
    TimeColumn,
    Times,
    Unit,
    may_hold_times,
    named_columns,
)

_ROUGH_SLACK = 0.05  # Seconds by which a duration with one decimal may fall short of its file.
_FINE_SLACK = 0.00999
_IN_PYTHON = "In Python, that is sb.Source(..., columns={NAME: COLUMN}), with None for no column."

_Readings = Mapping[Unit, Sequence[Stretch]]


class Timing(NamedTuple):
    times: Times
    are_of_source: bool = False  # Whether the clips are cut already, and the times say where they came from.


def _two_units(readings: _Readings, times: Times) -> OptionError:
    shown = []
    for unit, (own, *_) in readings.items():
        roles = zip(("start", "end" if times.end else "duration"), times.names, strict=False)
        fields = " ".join(f"--field {role}_{unit.suffix}={column}" for role, column in roles)
        shown.append(f"as {unit.name} they are {own.start:g} to {own.end:g} s ({fields})")
    return OptionError(
        f"{own.seen.row.where}: the unit of {own.written(times)} is unclear in {own.seen.seconds:g} s of audio: "
        f"{', and '.join(shown)}. Choose one. {_IN_PYTHON}"
    )


def _unit(times: Times, readings: _Readings, *, counts_frames: bool) -> Unit:
    """For times whose names state no unit."""
    credible = [unit for unit, stretches in readings.items() if are_credible(stretches)]
    if times.end and times.duration:
        matching = [unit for unit in credible if last_as_stated(readings[unit], times.duration.name)]
        if len(matching) == 1:
            return matching[0]
    means_samples = SAMPLES in readings and (times.is_speechbrain or counts_frames)
    if means_samples and (SAMPLES in credible or not readings[SAMPLES]):
        return SAMPLES
    if counts_frames:
        raise _two_units({unit: readings[unit] for unit in readings if unit != SECONDS}, times)
    if not credible or some_fit(readings[SECONDS]):
        return SECONDS
    if len(credible) > 1:
        raise _two_units({unit: readings[unit] for unit in credible}, times)
    return credible[0]


def _refuse_misfits(times: Times, stretches: Sequence[Stretch]) -> None:
    """A few are bad rows. If most are, the times may be of something else, and then even those that fit are wrong."""
    misfits = [own for own in stretches if not own.fits]
    if len(misfits) > 1 and 2 * len(misfits) > len(stretches):
        own = misfits[0]
        raise OptionError(
            f"{own.seen.row.where}: {own.written(times)} lies outside its {own.seen.seconds:g} s of audio, as in most "
            f"rows. If the clips are cut already, give --field start= with nothing after it. {_IN_PYTHON}"
        )


def _refuse_unnamed_end(start: str, profile: Profile, others: Sequence[str]) -> None:
    """With only a start, a row lasts to the end of its recording, unless another column says where it ends."""
    candidates = [name for name in others if name != start and may_hold_times(profile, name)]
    if not candidates:
        return
    order = list(profile.columns)
    name = min(candidates, key=lambda name: order.index(name) < order.index(start))
    where, cells = profile.sample[0]
    raise OptionError(
        f"{where}: the row starts at {start}={cells.get(start)}, and no column is known to end it. If "
        f"{name}={cells.get(name)} does, give --field end={name} or --field duration={name}. If it lasts to the end "
        f"of the recording, give --field end= with nothing after it. {_IN_PYTHON}"
    )


def _in_own_units(times: Times, named: Mapping[str, Named], profile: Profile) -> Times:
    """An end or a duration may have another unit than its start."""
    if times.end:
        times = replace(times, end=TimeColumn(times.end.name, named["end"].stated or times.unit))
    if times.duration:
        usual = SECONDS if profile.columns[times.duration.name].has_fractions else times.unit
        times = replace(times, duration=TimeColumn(times.duration.name, named["duration"].stated or usual))
    first = times.columns[0]
    last = times.columns[-1]
    if (first.unit == SAMPLES) != (last.unit == SAMPLES):
        raise OptionError(
            f"{profile.sample[0].where}: {first.name!r} is in {first.unit.name}, but {last.name!r} is in "
            f"{last.unit.name}. Write both in one unit."
        )
    if times.duration and (times.duration.unit == SAMPLES) != (first.unit == SAMPLES):
        return replace(times, duration=None)
    return times


def _possible_units(times: Times, stated: Unit | None, profile: Profile) -> list[Unit]:
    if stated:
        return [stated]
    if times.is_nemo or not profile.numeric.issuperset(times.names):
        return [SECONDS]
    has_fractions = any(profile.columns[name].has_fractions for name in times.names)
    return [SECONDS, MILLISECONDS] if has_fractions else [SECONDS, MILLISECONDS, SAMPLES]


def settle_times(
    profile: Profile, evidence: Evidence, prefix: str, barred: Collection[str], others: Sequence[str], *, is_nemo: bool
) -> Timing | None:
    """For the columns whose names start with `prefix`. The user has `barred` some roles, and `others` have none."""
    named = named_columns(profile, prefix, barred)
    if "start" not in named:
        named.pop("end", None)
    if "start" in barred or not ("start" in named or (is_nemo and named)):
        return None
    first, *_ = named.values()
    last = named.get("end") or named.get("duration") or first
    if list(named) == ["start"] and "end" not in barred and "duration" not in barred:
        _refuse_unnamed_end(first.column, profile, [name for name in others if plain_name(name).startswith(prefix)])
    columns = {role: TimeColumn(own.column) for role, own in named.items()}
    times = Times(
        start=columns.get("start"),
        end=columns.get("end"),
        duration=columns.get("duration"),
        is_nemo=is_nemo and "end" not in named,
        is_speechbrain=last.word == "stop",
    )
    units = _possible_units(times, first.stated or last.stated, profile)
    if len(units) == 1:
        times = _in_own_units(times.in_unit(units[0]), named, profile)
        readings = {units[0]: stretches_of(times, evidence)}
    else:
        readings = {unit: stretches_of(times.in_unit(unit), evidence) for unit in units}
    if times.start and any(map(are_cut_already, readings.values())):
        return Timing(times, are_of_source=True)
    if len(units) > 1:
        unit = _unit(times, readings, counts_frames=last.counts_frames and any(readings.values()))
        times = _in_own_units(times.in_unit(unit), named, profile)
    if not times.is_nemo:
        _refuse_misfits(times, stretches_of(times, evidence))
    if times.columns[-1].unit == SECONDS:
        times = replace(times, slack=_FINE_SLACK if profile.columns[last.column].has_hundredths else _ROUGH_SLACK)
    return Timing(times)


def _readings_of_pair(one: str, other: str, profile: Profile) -> Iterator[Times]:
    with_end = Times(start=TimeColumn(one), end=TimeColumn(other))
    yield from map(with_end.in_unit, _possible_units(with_end, None, profile))
    if profile.columns[one].has_fractions:  # Any two small whole numbers would pass for these.
        yield Times(start=TimeColumn(one), duration=TimeColumn(other))


def _differs_within_recordings(name: str, clips: str, profile: Profile, evidence: Evidence) -> bool:
    twins = profile.twins(clips, [seen.row.cells[clips] for seen in evidence()])
    differing = sum(one.cells.get(name) != other.cells.get(name) for one, other in twins)
    return 2 * differing > len(twins)


def refuse_unnamed_times(clips: str, profile: Profile, evidence: Evidence, others: Sequence[str]) -> None:
    """Rows that share a recording in the column `clips`, with two columns that would cut it, have two readings."""
    candidates = [name for name in others if may_hold_times(profile, name)]
    for one, other in itertools.pairwise(candidates):
        for times in _readings_of_pair(one, other, profile):
            stretches = stretches_of(times, evidence)
            if not are_credible(stretches) or any(own.seconds <= 0 for own in stretches):
                continue
            if not _differs_within_recordings(one, clips, profile, evidence):
                break
            own = stretches[0]
            role = "end" if times.end else "duration"
            raise OptionError(
                f"{own.seen.row.where}: several rows name one recording. If {one!r} and {other!r} cut it, this row "
                f"is {own.start:g} to {own.end:g} s: give --field start={one} --field {role}={other}. If it is all "
                f"{own.seen.seconds:g} s, give --field start= with nothing after it. {_IN_PYTHON}"
            )
