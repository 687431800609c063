"""Parts of recordings, and the decoding of audio that is converted."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from streambatch.convert.pending import Computed, Pending, cluster_of, identity, load, open_ref, size_of, source_of
from streambatch.errors import ExampleError
from streambatch.fields.audio import Audio
from streambatch.fields.base import guarded
from streambatch.fields.headers import probe
from streambatch.formats.refs import Ref
from streambatch.formats.waves import Wave, encode_wave
from streambatch.storage.files import Blob

Channels = int | tuple[int, ...] | None  # As `Audio` takes them: 1 averages, a tuple picks, and None keeps all.

_OVERSHOOT = 0.5  # Seconds by which a segment may outlast its recording, as Kaldi allows.


def audio_ref(blob: Blob) -> Ref:
    length, form, skip = guarded(probe, blob)
    return Ref(blob, length, form, skip)


def samples_at(audio: Ref, rate: int | None) -> int:
    return Audio(rate=rate).ref_length(audio)


def decode(audio: Ref, span: range, rate: int | None, channels: Channels) -> Wave:
    """`span` counts samples at `rate`."""
    reader = Audio(rate=rate, channels=channels)
    output = reader.output(audio.form)
    samples = np.empty((len(span), *output.shape), np.float32)
    reader.read(audio, span.start, samples)
    return Wave(samples, int(output.rate))


@dataclass(frozen=True)
class _Recording:
    """A key for the caches, since each cut of a recording holds its own copy of the reference."""

    identity: str
    value: Pending = field(compare=False)

    @staticmethod
    def of(value: Pending) -> "_Recording":
        return _Recording(identity(value), value)


@functools.lru_cache(16)
def _measured(recording: _Recording) -> Ref:
    if isinstance(recording.value, Ref):
        return audio_ref(open_ref(recording.value).data)
    loaded = load(recording.value)
    stored = encode_wave(loaded) if isinstance(loaded, Wave) else loaded
    return audio_ref(Blob.of(stored))


@functools.lru_cache(1)
def _decoded(recording: _Recording, rate: int | None, channels: Channels) -> Wave:
    audio = _measured(recording)
    return decode(audio, range(samples_at(audio, rate)), rate, channels)


def forget_recordings() -> None:
    _measured.cache_clear()
    _decoded.cache_clear()


class Cut(NamedTuple):
    """A part, some channels, or another rate of a recording. If that changes nothing, its bytes stay untouched."""

    recording: Pending
    start: float = 0
    end: float | None = None
    in_samples: bool = False  # Else `start` and `end` are seconds.
    channels: Channels = None
    rate: int | None = None

    def pending(self) -> Computed | ExampleError:
        """The cut as the value of an entry."""
        if isinstance(self.recording, ExampleError):
            return self.recording
        source = source_of(self.recording) or ""
        size = size_of(self.recording)
        cluster = cluster_of(self.recording)
        audio = _measured_if_cheap(self)
        if audio is not None and self.end is not None:
            scale = 1 if self.in_samples else audio.form.rate
            part = (self.end - self.start) * scale / max(audio.length, 1)
            part = min(max(part, 0), 1)
            size = int(part * audio.length * audio.form.shape[0])  # FLAC takes about a byte for a sample.
        if audio is not None and not Audio().seeks(audio.form):
            cluster = source
        return Computed(_load_cut, (self,), size, source, cluster, rough=True)


def _measured_if_cheap(cut: Cut) -> Ref | None:
    """The recording, if it lies in a file and only a part of it is wanted."""
    if not isinstance(cut.recording, Ref) or not (cut.start or cut.end):
        return None
    try:
        return _measured(_Recording.of(cut.recording))
    except ExampleError:  # It is raised again when the cut is loaded.
        return None


def _span(cut: Cut, total: int, rate: float) -> range:
    scale = 1 if cut.in_samples else rate
    start = int(cut.start * scale + 0.5)
    stop = total if cut.end is None else int(cut.end * scale + 0.5)
    span = range(start, min(stop, total))
    if start < 0 or not span or stop > total + _OVERSHOOT * rate:
        raise ExampleError(
            f"the span {start / rate:g} to {stop / rate:g} s is empty or outside its {total / rate:g} s of audio. "
            "Correct the times."
        )
    return span


def _load_cut(cut: Cut) -> bytes | Wave:
    recording = _Recording.of(cut.recording)
    audio = _measured(recording)
    total = samples_at(audio, cut.rate)
    span = _span(cut, total, cut.rate or audio.form.rate)
    held = audio.form.shape[0]
    same_rate = cut.rate in (None, audio.form.rate)
    same_channels = cut.channels in (None, held, tuple(range(held)))
    if len(span) == total and same_rate and same_channels:
        return bytes(audio.data.read())
    if Audio().seeks(audio.form):
        return decode(audio, span, cut.rate, cut.channels)
    whole = _decoded(recording, cut.rate, cut.channels)
    return Wave(whole.samples[span.start : span.stop], whole.rate)
