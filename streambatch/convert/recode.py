"""Loads an entry, and changes its audio as asked: channels, rate, codec, splitting and features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from streambatch.errors import ExampleError, OptionError, one_of, positive, whole
from streambatch.fields.supervisions import Segment, Supervisions, cropped
from streambatch.formats.dicts import value_kind
from streambatch.formats.refs import Ref
from streambatch.formats.waves import CODECS, Codec, Wave, encode_wave
from streambatch.formats.writing import Keyed, Values
from streambatch.manifests.entry import Entry
from streambatch.manifests.labels import labels_of
from streambatch.manifests.links.base import Link, Payload
from streambatch.manifests.links.cuts import audio_ref, decode, samples_at
from streambatch.storage.files import Blob


def _last_pause(point: int, spoken: list[range]) -> int:
    """The last place up to `point` that is not inside a span."""
    while True:
        starts = [span.start for span in spoken if span.start < point < span.stop]
        if not starts:
            return point
        point = min(starts)


def _split_points(total: int, most: int, spoken: list[range]) -> list[int]:
    """Where to cut `total` samples into pieces of at `most`: in pauses, or with nothing spoken, evenly."""
    points = [0]
    while total - points[-1] > most:
        start = points[-1]
        if spoken:
            point = _last_pause(start + most, spoken)
        else:
            pieces = math.ceil((total - start) / most)
            point = start + math.ceil((total - start) / pieces)
        if point <= start:
            raise ExampleError("it has no pause between supervisions within the longest piece. Raise --max-seconds.")
        points.append(point)
    return [*points, total]


def _samples_of(segment: Segment, rate: int) -> range:
    end = segment["start"] + segment["duration"]
    return range(int(segment["start"] * rate), int(end * rate))


def _piece_values(values: Values, segments: list[Segment], start: float, end: float) -> dict[str, Any]:
    """The values of the piece between two times."""
    own = {name: value for name, value in values.items() if name != "duration"}
    if segments:
        own["supervisions"] = cropped(segments, start, end)
        own |= labels_of(own["supervisions"])
        if not values.get("text"):
            own["text"] = None
    return own


def _loaded(value: Any) -> Any:
    loaded = value.load() if isinstance(value, Payload) else value
    return encode_wave(loaded) if isinstance(loaded, Wave) else loaded


def _is_audio(name: str, value: Any, given: Any) -> bool:
    if not isinstance(value, bytes):
        return False
    return name == "audio" or value_kind(name, value) == "audio" or (isinstance(given, Link) and given.kind == "audio")


def _measured(stored: bytes, given: Any) -> Ref:
    try:
        return audio_ref(Blob.of(stored))
    except ExampleError as error:
        if not isinstance(given, Link) or not given.files:
            raise
        raise ExampleError(f"{given.files[0]}: {error}") from None


@dataclass(frozen=True)
class Recoding:
    codec: Codec | None = None
    rate: int | None = None
    mono: bool = False
    fbank: int | None = None  # The number of bins.
    keep_audio: bool = False
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        if self.codec is not None:
            one_of("--codec", self.codec, CODECS)
        if self.rate is not None:
            whole("--rate", self.rate)
        if self.fbank is not None:
            whole("--fbank", self.fbank)
        if self.max_seconds is not None:
            positive("--max-seconds", self.max_seconds)
        if self.keep_audio and not self.fbank:
            raise OptionError("--keep-audio goes with --fbank. Without it, audio is kept anyway.")

    def examples(self, entry: Entry, timed: Sequence[str]) -> list[Keyed]:
        """What an entry becomes. `timed` names the arrays that have a frame rate. Raises ExampleError if it is bad."""
        values = {name: _loaded(value) for name, value in entry.values.items()}
        sounds = {
            name: _measured(value, entry.values[name])
            for name, value in values.items()
            if _is_audio(name, value, entry.values[name])
        }
        if not sounds:
            return [(entry.key, values)]
        lead = "audio" if "audio" in sounds else next(iter(sounds))
        rate = self.rate or sounds[lead].form.rate
        if self.max_seconds and samples_at(sounds[lead], self.rate) > self.max_seconds * rate:
            most = max(int(self.max_seconds * rate), 1)
            if name := next((name for name in timed if name in values), None):
                raise ExampleError(
                    f"it is longer than --max-seconds, but its {name!r} cannot be split. Raise the limit, or leave "
                    "that out with --only."
                )
            return self._pieces(entry.key, values, sounds, lead, most)
        for name, audio in sounds.items():
            if self._changes(audio) or (self.fbank and name == lead):
                values |= self._made_of(name, self._decoded(audio), is_lead=name == lead, encode=self._changes(audio))
        return [(entry.key, values)]

    def _changes(self, audio: Ref) -> bool:
        is_downmixed = self.mono and audio.form.shape[0] > 1
        return self.rate not in (None, audio.form.rate) or is_downmixed or self.codec is not None

    def _decoded(self, audio: Ref) -> Wave:
        span = range(samples_at(audio, self.rate))
        return decode(audio, span, self.rate, channels=1 if self.mono else None)

    def _made_of(self, name: str, wave: Wave, *, is_lead: bool, encode: bool) -> dict[str, Any]:
        """The values that `wave` changes. Unless `encode`, its field's bytes already hold it."""
        made: dict[str, Any] = {}
        if self.fbank and is_lead:
            from streambatch.fields.fbank import Fbank  # It loads torch.

            mono = wave.samples if wave.samples.ndim == 1 else wave.samples.mean(axis=1)
            made["features"] = Fbank(bins=self.fbank).features(mono, wave.rate, 0)
        if made and not self.keep_audio:
            made[name] = None
        elif encode:
            made[name] = encode_wave(wave, self.codec)
        return made

    def _pieces(self, key: str, values: Values, sounds: dict[str, Ref], lead: str, most: int) -> list[Keyed]:
        """Other audio is cut at the same times if it is as long, as the targets of a separation are."""
        segments = Supervisions().decode(values.get("supervisions") or [])
        if "features" in values or (values.get("text") and not segments):
            raise ExampleError(
                "it is longer than --max-seconds, but its text or features cannot be split. Raise the limit."
            )
        waves = {name: self._decoded(audio) for name, audio in sounds.items()}
        samples, rate = waves[lead]
        for name, wave in waves.items():
            if (len(wave.samples), wave.rate) != (len(samples), rate):
                raise ExampleError(
                    f"it is longer than --max-seconds, but its {name!r} is not as long as its {lead!r}, and so cannot "
                    "be split. Raise the limit, or leave it out with --only."
                )
        spoken = [_samples_of(segment, rate) for segment in segments if segment.get("text")]
        pieces: list[Keyed] = []
        for number, (start, stop) in enumerate(pairwise(_split_points(len(samples), most, spoken))):
            own = _piece_values(values, segments, start / rate, stop / rate)
            for name, wave in waves.items():
                own |= self._made_of(name, Wave(wave.samples[start:stop], rate), is_lead=name == lead, encode=True)
            pieces.append((f"{key}-{number:04d}", own))
        return pieces
