"""Links to parts of recordings, and to recordings with a file for each channel."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streambatch.arrays import Floats
from streambatch.errors import ExampleError
from streambatch.fields.audio import Audio
from streambatch.fields.base import guarded
from streambatch.fields.codecs import seeking
from streambatch.fields.headers import probe
from streambatch.formats.refs import RAW, Form, Ref
from streambatch.formats.waves import Wave
from streambatch.manifests.links.base import Link, is_encoded, made_in_spans, seeks
from streambatch.manifests.links.stored import Stored
from streambatch.storage.files import Blob, stamp_of

CutChannels = int | tuple[int, ...] | None  # As `Audio` takes them: 1 averages, a tuple picks, and None keeps all.

OVERSHOOT = 0.5  # Seconds by which a segment may outlast its recording, as Kaldi allows.

_FLOAT = "<f4"


def audio_ref(blob: Blob) -> Ref:
    length, form, skip = guarded(probe, blob)
    return Ref(blob, length, form, skip)


def samples_at(audio: Ref, rate: int | None) -> int:
    return Audio(rate=rate).ref_length(audio) if rate else audio.length


def decode(audio: Ref, span: range, rate: int | None, channels: CutChannels) -> Wave:
    """`span` counts samples at `rate`."""
    reader = Audio(rate=rate, channels=channels)
    output = reader.output(audio.form)
    samples = np.empty((len(span), *output.shape), np.float32)
    reader.read(audio, span.start, samples)
    return Wave(samples, int(output.rate))


def _measure(recording: Link, stamp: int) -> Ref:  # noqa: ARG001 (it is part of the caches' key)
    ref = recording.open()
    return ref if ref.form.codec == RAW else seeking(audio_ref(ref.data))


_measured_file = functools.lru_cache(1024)(_measure)  # More than the recordings in a window.
_measured_in_memory = functools.lru_cache(2)(_measure)


def measured(recording: Link) -> Ref:
    """The recording with its length and form, which are remembered for its other cuts."""
    remembered = _measured_file if isinstance(recording, Stored) else _measured_in_memory
    return remembered(recording, stamp_of(recording.files))


@functools.lru_cache(1)
def _decoded(audio: Ref, rate: int | None, channels: CutChannels) -> Floats:
    return decode(audio, range(samples_at(audio, rate)), rate, channels).samples


def forget_recordings() -> None:
    _measured_file.cache_clear()
    _measured_in_memory.cache_clear()
    _decoded.cache_clear()


def _seeks(audio: Ref) -> bool:
    return Audio().seeks(audio.form) if is_encoded(audio) else seeks(audio)


@dataclass(frozen=True)
class Span:
    """A stretch of time. With neither `end` nor `duration`, it lasts to the end of the recording."""

    start: float = 0
    end: float | None = None
    duration: float | None = None  # It is rounded by itself, so it can give another last sample than `end`.
    in_samples: bool = False  # Else in seconds.
    floors: bool = False  # Whether a time between two samples means the earlier one, and not the nearer.
    slack: float = 0  # From the start, a span that falls short by less than these seconds means the whole.
    may_overshoot: bool = False  # By any time.

    @property
    def stop(self) -> float | None:
        return self.end if self.duration is None else self.start + self.duration

    def samples(self, total: int, rate: float) -> range:
        scale = 1 if self.in_samples else rate
        rounding = 0 if self.floors else 0.5
        start = int(self.start * scale + rounding)
        stop = total
        if self.end is not None:
            stop = int(self.end * scale + rounding)
        elif self.duration is not None:
            stop = start + int(self.duration * scale + rounding)
        if start == 0 and stop > 0 and total - stop < self.slack * rate:
            stop = max(stop, total)
        span = range(start, min(stop, total))
        overshoots = stop > total + OVERSHOOT * rate and not self.may_overshoot
        if self.start < 0 or not span or overshoots:
            raise ExampleError(
                f"the span {start / rate:g} to {stop / rate:g} s is empty or outside its {total / rate:g} s of audio. "
                "Correct the times."
            )
        return span


ALL = Span()


@dataclass(frozen=True)
class Cut(Link):
    """A part, some channels, or another rate of a recording. If that changes nothing, its bytes stay untouched."""

    recording: Link
    span: Span = ALL
    channels: CutChannels = None
    rate: int | None = None  # The span counts samples at this rate.
    name: str = ""  # The recording's id, by which timed side files may know it.

    @property
    def files(self) -> Sequence[str]:
        return self.recording.files

    def _samples(self, audio: Ref) -> range:
        return self.span.samples(samples_at(audio, self.rate), self.rate or audio.form.rate)

    def _is_whole(self, audio: Ref) -> bool:
        held = audio.form.shape[0]
        same_rate = self.rate in (None, audio.form.rate)
        same_channels = self.channels in (None, held, tuple(range(held)))
        return len(self._samples(audio)) == audio.length and same_rate and same_channels

    def _form(self, audio: Ref) -> Form:
        held = audio.form.shape[0]
        count = self.channels or held
        if isinstance(count, tuple):
            if max(count) >= held:
                raise ExampleError(f"it has {held} channel(s), so none has the number {max(count)}, counted from 0.")
            count = len(count)
        return Form(RAW, _FLOAT, (count,), self.rate or audio.form.rate)

    def open(self) -> Ref:
        audio = measured(self.recording)
        if self._is_whole(audio):
            return Ref(audio.data) if is_encoded(audio) else audio
        span = self._samples(audio)
        can_seek = _seeks(audio)

        def make(start: int, count: int) -> Floats:
            part = span[start : start + count]
            if can_seek:
                samples: Floats = decode(audio, part, self.rate, self.channels).samples
            else:
                samples = _decoded(audio, self.rate, self.channels)[part.start : part.stop]
            return samples.reshape(count, -1)

        return made_in_spans(len(span), self._form(audio), make, seeks=can_seek)

    def reduced(self) -> Link:
        return self.recording if self._is_whole(measured(self.recording)) else self

    def written_bytes(self) -> int:
        if not isinstance(self.recording, Stored) or self.span == ALL:
            return self.recording.written_bytes()
        audio = measured(self.recording)
        if self._is_whole(audio):
            return int(audio.data.size)
        return len(self._samples(audio)) * audio.form.shape[0]  # FLAC takes about a byte for a sample.

    @property
    def is_size_rough(self) -> bool:
        return True

    def cluster(self) -> str | None:
        if not isinstance(self.recording, Stored) or self.span == ALL:
            return self.recording.cluster()
        audio = measured(self.recording)
        return None if _seeks(audio) or self._is_whole(audio) else self.recording.path


@dataclass(frozen=True)
class Stacked(Link):
    """A recording whose channels lie in several files."""

    parts: tuple[Link, ...]

    @property
    def files(self) -> Sequence[str]:
        return [path for part in self.parts for path in part.files]

    def open(self) -> Ref:
        parts = list(map(measured, self.parts))
        first = parts[0]
        if any((part.length, part.form.rate) != (first.length, first.form.rate) for part in parts):
            found = ", ".join(f"{part.length} at {part.form.rate:g} Hz" for part in parts)
            raise ExampleError(
                f"the files in its list are the channels of one recording, but their samples differ: {found}. "
                "Give them one length and rate."
            )

        def make(start: int, count: int) -> Floats:
            span = range(start, start + count)
            return np.column_stack([decode(part, span, None, None).samples for part in parts])

        form = Form(RAW, _FLOAT, (sum(part.form.shape[0] for part in parts),), first.form.rate)
        return made_in_spans(first.length, form, make, seeks=all(map(_seeks, parts)))

    def written_bytes(self) -> int:
        return sum(part.written_bytes() for part in self.parts)

    @property
    def is_size_rough(self) -> bool:
        return True
