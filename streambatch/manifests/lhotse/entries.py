"""The fields of a cut."""

from collections.abc import Callable
from functools import partial
from typing import Any

from streambatch.errors import ExampleError
from streambatch.fields.supervisions import Segment
from streambatch.manifests.context import Context
from streambatch.manifests.labels import labels_of, shared
from streambatch.manifests.lhotse.cuts import (
    ROUNDING,
    Manifest,
    Track,
    custom_of,
    frame_shift,
    is_array,
    is_padding,
    is_payload,
    is_recording,
    is_temporal,
    sounding,
)
from streambatch.manifests.lhotse.linker import Linker
from streambatch.manifests.lhotse.payload import audio_of, custom_payload, features_of
from streambatch.manifests.lhotse.segments import segments_of
from streambatch.manifests.lhotse.shar import is_exported, is_placeholder, is_pointer
from streambatch.manifests.links.base import Broken, Link, LinkKind

_RESERVED = ("audio", "features", "supervisions")
_OPTIONS = ("_channel_selector", "_unaligned")  # After the name of a custom recording.
_MOST_FATES = 200


def _guarded(make: Callable[[], Link], kind: LinkKind) -> Link:
    """One bad value must not block a cut's others."""
    try:
        return make()
    except ExampleError as error:
        return Broken(str(error), kind)


def _holders(tracks: list[Track]) -> dict[str, list[Track]]:
    """The tracks that have each custom value."""
    holders: dict[str, list[Track]] = {}
    for track in tracks:
        for name in custom_of(track.cut):
            holders.setdefault(name, []).append(track)
    return holders


def _is_filled(value: Manifest) -> bool:
    if is_pointer(value):
        return True
    if is_recording(value):
        return isinstance(value["sources"][0]["source"], Link)
    return isinstance(value.get("array", value)["storage_key"], Link)


def _seconds(value: Manifest) -> float:
    if is_temporal(value):
        return float(value["array"]["shape"][value["temporal_dim"]] * value["frame_shift"])
    return float(value["duration"])


class Remarks:
    """What is learnt about a corpus's fields as its cuts go by."""

    def __init__(self, context: Context) -> None:
        self.report = context.report
        self._rates = context.rates
        self._shifts: dict[str, float] = {}

    def fate(self, what: str, fate: str) -> None:
        if len(self.report.fates) < _MOST_FATES:
            self.report.fates.setdefault(what, fate)

    def frame_shift(self, field: str, seconds: float) -> None:
        if field not in self._shifts:
            self._shifts[field] = seconds
            self._rates[field] = round(1 / seconds, 8)
        elif self._shifts[field] != seconds and field in self._rates:
            del self._rates[field]
            self.report.notice(
                f"{field!r} has frames of {self._shifts[field]:g} s and of {seconds:g} s, so it gets no frame rate."
            )


class CutValues:
    """Finds the values of one cut. Raises LookupError, TypeError or the like if it is no whole cut."""

    def __init__(self, stored: Manifest, cut: Manifest, linker: Linker, remarks: Remarks) -> None:
        """`cut` is `stored` with what a Shar adds."""
        self._cut = cut
        self._is_exported = is_exported(stored)
        self._linker = linker
        self._remarks = remarks
        self._report = remarks.report
        self._tracks = sounding(cut)

    def _is_lost(self, name: str, value: Manifest) -> bool:
        """Whether a Shar has left it behind. Exporting resets a cut's start, so only a whole value is still right."""
        if not self._is_exported or _is_filled(value):
            return False
        if is_placeholder(value):
            if not any(_is_filled(own) for own in self._described()):
                return False  # With nothing else to serve, that is an error.
            why = "the Shar has no tars of it"
        elif not is_array(value) and _seconds(value) - self._cut["duration"] > value.get("frame_shift", ROUNDING):
            why = "it was not exported, and a Shar does not keep where a cut starts in it"
        elif not self._linker.root.is_found:
            why = "it was not exported, and its files are not found"
        else:
            return False
        self._report.notice(f"{name!r} is left out of cuts where {why}.")
        return True

    def _described(self) -> list[Manifest]:
        own = [self._cut.get("recording"), self._cut.get("features")]
        custom = filter(is_payload, custom_of(self._cut).values())
        return [value for value in (*own, *custom) if isinstance(value, dict)]

    def _own(self, name: str, of_padding: str) -> Manifest | Broken | None:
        """What describes the recording or the features. It must be in all tracks."""
        if is_padding(self._cut):
            return self._cut if self._cut.get(of_padding) is not None else None
        found: list[Manifest | Broken | None] = [track.cut.get(name) for track in self._tracks]
        if any(found) and not all(found):
            self._report.notice(f"Mixed cuts give no {name} where only some of their tracks have that.")
        first = found[0] if found and all(found) else None
        return None if isinstance(first, dict) and self._is_lost(name, first) else first

    def _audio(self) -> Link | None:
        recording = self._own("recording", "num_samples")
        if not isinstance(recording, dict):
            return recording
        self._remarks.fate("recording", "the field 'audio'")
        return _guarded(partial(audio_of, self._cut, self._linker), "audio")

    def _features(self) -> Link | None:
        features = self._own("features", "num_frames")
        if not isinstance(features, dict):
            return features and Broken(features.why, "array")
        self._remarks.fate("features", "the field 'features'")
        self._remarks.frame_shift("features", frame_shift(features))
        return _guarded(partial(features_of, self._cut, self._linker), "array")

    def _custom_link(self, name: str, field: str, holders: list[Track]) -> Link | None:
        custom = custom_of(holders[0].cut)
        value = custom[name]
        if self._is_lost(name, value):
            return None
        if len(holders) > 1 and not is_recording(value):
            self._report.notice(f"{name!r} is left out of mixed cuts that have it twice, as Lhotse cannot mix arrays.")
            return None
        if self._is_exported and custom.get(f"{name}_unaligned") and is_recording(value) and _is_filled(value):
            return self._linker.source(value["sources"][0])  # Exporting gives it the cut's duration, wrongly.
        if is_temporal(value):
            self._remarks.frame_shift(field, value["frame_shift"])
            if value["temporal_dim"] % len(value["array"]["shape"]):
                self._report.notice(f"{field!r} is served with time as its first axis, so that it can be padded.")
        make = partial(custom_payload, self._cut, name, holders, self._linker)
        return _guarded(make, "audio" if is_recording(value) else "array")

    def _custom(self, values: dict[str, Any]) -> dict[str, Any]:
        """In a mix, a small value is that of the first track that has it."""
        by_name = _holders(self._tracks)
        custom = {name: custom_of(holders[0].cut)[name] for name, holders in by_name.items()}
        options = {name + option: name for name in custom if is_recording(custom[name]) for option in _OPTIONS}
        found = {}
        for name, value in custom.items():
            if name in options:
                self._remarks.fate(f"custom.{name}", f"says what to load of {options[name]!r}")
                continue
            field = name
            if name in _RESERVED and values[name] is not None:
                field = f"custom_{name}"
                self._report.notice(f"The custom value {name!r} is served as {field!r}, since cuts have their own.")
            self._remarks.fate(f"custom.{name}", f"the field {field!r}")
            if is_payload(value):
                value = self._custom_link(name, field, by_name[name])
            elif isinstance(value, dict) and "storage_type" in value:
                self._report.notice(f"{name!r} is neither a recording nor an array, so only its manifest is served.")
            if value is None:
                continue
            if values.get(field) not in (None, value):
                self._report.notice(f"Where a cut has a custom {name!r}, that is the field, and not its supervisions'.")
            found[field] = value
        return found

    def _of_supervisions(self, segments: list[Segment]) -> dict[str, Any]:
        """Custom scalars and plain arrays on which all supervisions agree. They stay in the supervisions as well."""
        customs = list(map(custom_of, segments))
        found: dict[str, Any] = {}
        for name in dict.fromkeys(name for custom in customs for name in custom):
            value = shared(customs, name)
            if is_array(value):
                found[name] = _guarded(partial(self._linker.array, value), "array")
            elif isinstance(value, str | int | float):
                found[name] = value
            elif any(is_payload(custom.get(name)) for custom in customs):
                self._report.notice(f"Of the supervisions' {name!r}, only the manifest is served, inside them.")
        return found

    def all(self) -> dict[str, Any]:
        segments = segments_of(self._cut, self._report, is_exported=self._is_exported)
        values = {"audio": self._audio(), "features": self._features(), **labels_of(segments)}
        values["text"] = values["text"] or None
        values["supervisions"] = segments or None
        if segments:
            self._remarks.fate("supervisions", "the field 'supervisions', with their text and what they agree on")
        for name, value in self._of_supervisions(segments).items():
            if values.get(name) is None and name not in _RESERVED:
                values[name] = value
        values |= self._custom(values)
        return {name: value for name, value in values.items() if value is not None}
