"""Loads an entry, and changes its audio as asked: channels, rate, codec, splitting and features."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from streambatch.convert.entry import Entry, Pending, audio_ref, decode, samples_at
from streambatch.errors import ExampleError, OptionError, one_of, positive, whole
from streambatch.fields.supervisions import Segment, Supervisions, cropped
from streambatch.formats.waves import Wave, encode_wave
from streambatch.storage.files import Blob

CODECS = ("flac", "wav", "opus", "mp3", "ogg")


def _split_points(total: int, most: int, busy: list[tuple[int, int]]) -> list[int]:
    """Where to cut `total` samples into even pieces of at `most`, outside the `busy` spans."""
    points = [0]
    while (left := total - points[-1]) > most:
        point = points[-1] + (most if busy else -(-left // -(-left // most)))
        while inside := [low for low, high in busy if low < point < high]:
            point = min(inside)
        if point <= points[-1]:
            raise ExampleError("it has no pause between supervisions within the longest piece. Raise --max-seconds.")
        points.append(point)
    return [*points, total]


@dataclass(frozen=True)
class Recoding:
    codec: str | None = None
    rate: int | None = None
    mono: bool = False
    fbank: int | None = None  # The number of bins.
    keep_audio: bool = False
    max_seconds: float | None = None

    def __post_init__(self) -> None:
        if self.codec is not None:
            one_of("--codec", self.codec, CODECS)
        for option, value, check in (
            ("--rate", self.rate, whole),
            ("--fbank", self.fbank, whole),
            ("--max-seconds", self.max_seconds, positive),
        ):
            if value is not None:
                check(option, value)
        if self.keep_audio and not self.fbank:
            raise OptionError("--keep-audio goes with --fbank. Without it, audio is kept anyway.")

    def _finish(self, values: dict[str, Any], wave: Wave | None, stored: bytes | None) -> dict[str, Any]:
        """With the audio as `stored`, if that is given and no codec is asked for."""
        values = dict(values)
        if self.fbank and wave:
            from streambatch.fields.fbank import Fbank

            mono = wave.samples if wave.samples.ndim == 1 else wave.samples.mean(axis=1)
            values["features"] = Fbank(bins=self.fbank).features(mono, wave.rate, 0)
        if self.fbank and not self.keep_audio:
            del values["audio"]
        else:
            values["audio"] = encode_wave(wave, self.codec) if wave and (self.codec or stored is None) else stored
        return values

    def _pieces(
        self, key: str, values: dict[str, Any], points: list[int], rate: float, segments: list[Segment]
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        for number, (low, high) in enumerate(pairwise(points)):
            inside, labels = cropped(segments, low / rate, high / rate), {}
            if segments:
                speakers = {segment.get("speaker") for segment in inside}
                text = " ".join(segment["text"] for segment in inside if segment.get("text"))
                labels = {
                    "supervisions": inside,
                    "text": text if values.get("text") else None,
                    "speaker": speakers.pop() if len(speakers) == 1 else None,
                }
            yield f"{key}-{number:04d}", {name: value for name, value in values.items() if name != "duration"} | labels

    def examples(self, entry: Entry) -> list[tuple[str, dict[str, Any]]]:
        """What an entry becomes. Raises ExampleError if it is bad."""
        values = {name: value.load() if isinstance(value, Pending) else value for name, value in entry.values.items()}
        if not isinstance(given := values.get("audio"), bytes | Wave):
            return [(entry.key, values)]
        stored = encode_wave(given) if isinstance(given, Wave) else given
        try:
            cell = audio_ref(Blob.of(stored))
        except ExampleError as error:
            source = entry.values["audio"]
            raise ExampleError(
                f"{source}: {error}" if isinstance(source, Pending) and str(source) != entry.where else str(error)
            ) from None
        rate, total = self.rate or int(cell.form.rate), samples_at(cell, self.rate)
        changes, channels = rate != cell.form.rate or (self.mono and cell.form.shape[0] > 1), 1 if self.mono else None
        if not self.max_seconds or total <= self.max_seconds * rate:
            wave = (
                decode(cell, 0, total, rate=self.rate, channels=channels)
                if changes or self.codec or self.fbank
                else None
            )
            return [(entry.key, self._finish(values, wave, None if changes else stored))]
        segments = Supervisions().decode(values.get("supervisions") or [])
        if "features" in values or (values.get("text") and not segments):
            raise ExampleError(
                "it is longer than --max-seconds, but its text or features cannot be split. Raise the limit."
            )
        busy = [(int(s["start"] * rate), int((s["start"] + s["duration"]) * rate)) for s in segments if s.get("text")]
        points, wave = (
            _split_points(total, max(int(self.max_seconds * rate), 1), busy),
            decode(cell, 0, total, rate=self.rate, channels=channels),
        )
        pieces = zip(self._pieces(entry.key, values, points, rate, segments), pairwise(points), strict=True)
        return [
            (key, self._finish(own, Wave(wave.samples[low:high], rate), None)) for (key, own), (low, high) in pieces
        ]
