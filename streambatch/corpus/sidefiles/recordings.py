"""Matches the recordings of a timed side file to the source's examples, which may be cuts of them."""

import functools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from streambatch.corpus.matching import no_key_matches
from streambatch.corpus.sidefiles.request import Request
from streambatch.corpus.sidefiles.timed import is_later_channel
from streambatch.errors import ExampleError, OptionError
from streambatch.fields.supervisions import Segment, cropped
from streambatch.manifests.entry import Entry
from streambatch.manifests.links.base import Link
from streambatch.manifests.links.origins import Place, place_of, recording_names
from streambatch.manifests.lookup import Lookup

_KEPT_RECORDINGS = 64
_DIGITS = 9  # Of a time that is a difference, which would else end in rounding noise.
_SIDES = ("A", "B")
_OWN_LINES = "Give each example its own lines, under an id of its own."


class _Recording:
    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments
        self.starts = np.array([segment["start"] for segment in segments])
        self._ends = self.starts + [segment["duration"] for segment in segments]
        self.channels = {segment["channel"].upper() for segment in segments if "channel" in segment}

    def is_side(self, name: str) -> bool:
        """Whether it is one side of a call, such as sw02001-B, so that its channel has been picked already."""
        return any(self.channels == {side} and name.upper().endswith((f"-{side}", f"_{side}")) for side in _SIDES)

    def tells_lines_of(self, channel: int) -> bool:
        """Only A and B say which channel they mean, since numbers may count from 0 or from 1."""
        if not self.channels:
            return True
        if self.channels.issubset(_SIDES):
            return channel < len(_SIDES)
        is_mono = len(self.channels) == 1 and not any(map(is_later_channel, self.channels))
        return is_mono and channel == 0

    def at(self, place: Place) -> list[Segment]:
        """With times that count from its start."""
        end = np.inf if place.end is None else place.end
        near = np.flatnonzero((self._ends >= place.start) & (self.starts < end))  # A CTM has thousands for each cut.
        segments = cropped([self.segments[number] for number in near], place.start, end)
        if place.channel is not None and self.channels and self.channels.issubset(_SIDES):
            sides = _SIDES[place.channel : place.channel + 1]
            segments = [segment for segment in segments if segment["channel"].upper() in sides]
        return [own | {time: round(own[time], _DIGITS) for time in ("start", "duration")} for own in segments]


class _Matcher:
    def __init__(self, lines: Lookup, request: Request) -> None:
        self.used: set[str] = set()
        self._lines = lines
        self._request = request
        self._counts = Counter(request.main.keys)
        self._files: dict[str, str] = {}  # By stem.
        self._recording = functools.lru_cache(_KEPT_RECORDINGS)(self._loaded)

    def _loaded(self, name: str) -> _Recording:
        self.used.add(name)
        return _Recording(json.loads(self._lines.get(name) or "[]"))

    def _refusal(self, name: str, key: str, why: str) -> OptionError:
        request = self._request
        return OptionError(
            f"{request.title} has times for {name!r}, but the example {key!r} of {request.main.shards.name} {why}"
        )

    def _refuse_namesakes(self, name: str, key: str, names: Mapping[str, str | None]) -> None:
        if (path := names.get(name)) and self._files.setdefault(name, path) != path:
            raise self._refusal(name, key, f"is from {path}, and another from {self._files[name]}. {_OWN_LINES}")

    def _place(self, name: str, key: str, link: Link) -> Place | None:
        try:
            return place_of(link)
        except ExampleError as error:
            raise self._refusal(name, key, f"counts samples of a rate that is unknown: {error}") from None

    def _of_cut(self, name: str, key: str, place: Place | None) -> list[Segment]:
        recording = self._recording(name)
        if place is None:
            raise self._refusal(name, key, f"is mixed or transformed, which moves them. {_OWN_LINES}")
        if self._counts[key] > 1:
            raise self._refusal(name, key, "shares that key with others, so they cannot differ. Join with no key=.")
        if recording.is_side(name):
            return recording.at(place._replace(channel=None))
        if place.channel is not None and not recording.tells_lines_of(place.channel):
            why = (
                f"has only channel {place.channel}, counted from 0, which could be any of "
                f"{sorted(recording.channels)} or none. Call the first two channels A and B. Or: {_OWN_LINES}"
            )
            raise self._refusal(name, key, why)
        return recording.at(place)

    def _under_key(self, key: str, link: Link, *, names_recording: bool) -> list[Segment]:
        """Lines under an example's key are its own, unless that is its recording's name too."""
        recording = self._recording(key)
        is_shared = self._counts[key] > 1
        place = self._place(key, key, link) if names_recording or is_shared else None
        if place is None or not recording.segments:
            return recording.segments
        outlast_it = place.end is not None and recording.starts.max() >= place.end - place.start
        if (is_shared and place.start) or (outlast_it and not is_shared):
            return self._of_cut(key, key, place)
        if place.start:
            why = f"has that name too and starts at {place.start:g} s, so they could count from there or from 0. "
            raise self._refusal(key, key, why + "Give the example another id, and use in the file the one you mean.")
        return recording.segments

    def segments(self, key: str, link: Link | None) -> list[Segment] | None:
        """None if there is no line for it or for its recording."""
        names = recording_names(link) if link else {}
        name = next((name for name in (key, *names) if name in self._lines), None)
        if name is None:
            return None
        if link is None:
            return self._recording(key).segments
        self._refuse_namesakes(name, key, names)
        if name == key:
            return self._under_key(key, link, names_recording=key in names)
        return self._of_cut(name, key, self._place(name, key, link))


def for_all_examples(entries: Iterable[Entry], field: str, request: Request) -> Iterator[Entry]:
    """A recording in which nothing happens has no line, and gets an empty list."""
    main = request.main
    with Lookup() as lines:
        listed = []
        for entry in entries:
            listed.append(entry.key)
            lines.add(entry.where, entry.key, json.dumps(entry.values[field]))
        matcher = _Matcher(lines, request)
        silent = []
        for number, (key, link) in enumerate(main.audio_links()):
            segments = matcher.segments(key, link)
            if main.numbers[key] != number:  # With key=, several examples may take one row.
                continue
            if segments is None:
                silent.append(key)
            yield Entry(key, request.title, {field: segments or []})
    unknown = next((name for name in listed if name not in matcher.used), None)
    if len(silent) == len(main.numbers):
        raise no_key_matches(main.shards.name, main.keys[0], request.title, unknown)
    if silent and unknown:
        request.report.notice(
            f"{request.title} has no line for {len(silent):,} example(s), such as {silent[0]!r}, so they get "
            f"[]. It has lines for other recordings, such as {unknown!r}: check that names are spelt alike."
        )
