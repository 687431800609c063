"""Loads an entry, and changes its audio as asked: channels, rate, codec, splitting and features."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from streambatch.convert.cuts import audio_ref, decode, samples_at
from streambatch.convert.entry import Entry
from streambatch.convert.pending import load, source_of
from streambatch.errors import ExampleError, OptionError, one_of, positive, whole
from streambatch.fields.supervisions import Segment, Supervisions, cropped
from streambatch.formats.refs import Ref
from streambatch.formats.waves import CODECS, Codec, Wave, encode_wave
from streambatch.formats.writing import Keyed, Values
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


def labels_of(segments: list[Segment]) -> dict[str, Any]:
    """The text of all supervisions, and their speaker if there is only one."""
    texts = [segment["text"] for segment in segments if segment.get("text")]
    speakers = {segment.get("speaker") for segment in segments}
    return {"text": " ".join(texts), "speaker": speakers.pop() if len(speakers) == 1 else None}


def _piece_values(values: Values, segments: list[Segment], start: float, end: float) -> dict[str, Any]:
    """The values of the piece between two times."""
    own = {name: value for name, value in values.items() if name != "duration"}
    if segments:
        own["supervisions"] = cropped(segments, start, end)
        own |= labels_of(own["supervisions"])
        if not values.get("text"):
            own["text"] = None
    return own


def _measured(stored: bytes, entry: Entry) -> Ref:
    try:
        return audio_ref(Blob.of(stored))
    except ExampleError as error:
        source = source_of(entry.values["audio"])
        if source in (None, entry.where):
            raise
        raise ExampleError(f"{source}: {error}") from None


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

    def examples(self, entry: Entry) -> list[Keyed]:
        """What an entry becomes. Raises ExampleError if it is bad."""
        values = {name: load(value) for name, value in entry.values.items()}
        if isinstance(values.get("audio"), Wave):
            values["audio"] = encode_wave(values["audio"])
        if not isinstance(values.get("audio"), bytes):
            return [(entry.key, values)]
        audio = _measured(values["audio"], entry)
        rate = self.rate or int(audio.form.rate)
        if self.max_seconds and samples_at(audio, self.rate) > self.max_seconds * rate:
            most = max(int(self.max_seconds * rate), 1)
            return self._pieces(entry.key, values, audio, most)
        is_downmixed = self.mono and audio.form.shape[0] > 1
        encode = rate != audio.form.rate or is_downmixed or self.codec is not None
        if encode or self.fbank:
            values = self._with_audio(values, self._decoded(audio), encode=encode)
        return [(entry.key, values)]

    def _decoded(self, audio: Ref) -> Wave:
        span = range(samples_at(audio, self.rate))
        return decode(audio, span, self.rate, channels=1 if self.mono else None)

    def _with_audio(self, values: Values, wave: Wave, *, encode: bool) -> dict[str, Any]:
        """The values with what is made of `wave`. Unless `encode`, their audio's bytes already hold it."""
        own = dict(values)
        if self.fbank:
            from streambatch.fields.fbank import Fbank  # It loads torch.

            mono = wave.samples if wave.samples.ndim == 1 else wave.samples.mean(axis=1)
            own["features"] = Fbank(bins=self.fbank).features(mono, wave.rate, 0)
        if self.fbank and not self.keep_audio:
            del own["audio"]
        elif encode:
            own["audio"] = encode_wave(wave, self.codec)
        return own

    def _pieces(self, key: str, values: Values, audio: Ref, most: int) -> list[Keyed]:
        segments = Supervisions().decode(values.get("supervisions") or [])
        if "features" in values or (values.get("text") and not segments):
            raise ExampleError(
                "it is longer than --max-seconds, but its text or features cannot be split. Raise the limit."
            )
        samples, rate = self._decoded(audio)
        spoken = [_samples_of(segment, rate) for segment in segments if segment.get("text")]
        pieces: list[Keyed] = []
        for number, (start, stop) in enumerate(pairwise(_split_points(len(samples), most, spoken))):
            own = _piece_values(values, segments, start / rate, stop / rate)
            wave = Wave(samples[start:stop], rate)
            pieces.append((f"{key}-{number:04d}", self._with_audio(own, wave, encode=True)))
        return pieces
