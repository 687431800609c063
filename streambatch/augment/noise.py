"""Mixes in noise from another set of shards."""

import copy
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from streambatch.arrays import Floats, Ints
from streambatch.augment.transform import Example, Range, Transform, chosen_axis, uniform_below
from streambatch.corpus.corpus import Corpus
from streambatch.corpus.joined import Joined
from streambatch.corpus.opening import open_shards
from streambatch.corpus.selection import Selection
from streambatch.corpus.shards import StoredShards
from streambatch.corpus.source import Source
from streambatch.corpus.summary import BlockSize
from streambatch.corpus.whole import read_span
from streambatch.errors import Error, ExampleError, OptionError, fraction
from streambatch.fields.array import Array
from streambatch.fields.audio import Audio
from streambatch.fields.base import SequenceField
from streambatch.fields.fbank import Fbank
from streambatch.fields.infer import infer_fields
from streambatch.formats.refs import Form
from streambatch.plan.rows import Axis
from streambatch.storage.files import Locations
from streambatch.storage.settings import Storage

_KEPT_BYTES = 128 << 20  # A noise set that decodes to no more than this is decoded once in each worker.
_LEAST_POWER = 1e-10
_NOISE = "noise"  # Its field.


def _energy(values: Floats) -> float:
    return float(np.einsum("i,i->", values.ravel(), values.ravel())) / max(values.size, 1)


def _gain(signal: float, noise: float, snr: float | None) -> float:
    """The factor on the noise's energy."""
    return signal * 10 ** (-snr / 10) / noise if signal and noise and snr is not None else 1.0


def _add_audio(out: Floats, noise: Floats, energy: float, snr: float | None) -> None:
    out += noise * np.float32(_gain(energy, _energy(noise), snr) ** 0.5)


def _add_power(out: Floats, noise: Floats, energy: float, snr: float | None) -> None:
    power = np.exp(noise)
    out += power * np.float32(_gain(energy, float(power.mean()), snr))


def _grown(values: Floats, length: int) -> Floats:
    out = np.zeros((max(length, len(values)), *values.shape[1:]), np.float32)
    out[: len(values)] = values
    return out


def mix_audio(signal: ArrayLike, noise: ArrayLike, snr: float | None) -> Floats:
    """Adds `noise`, from the start and once, `snr` dB below `signal` in mean power. Time is last."""
    signal_frames = np.asarray(signal, np.float32).T
    noise_frames = np.asarray(noise, np.float32).T
    out = _grown(signal_frames, len(noise_frames))
    _add_audio(out[: len(noise_frames)].T, noise_frames.T, _energy(signal_frames), snr)
    return out.T


def mix_log_mel(signal: ArrayLike, noise: ArrayLike, snr: float | None) -> Floats:
    """The same for (T, F) log-mel energies."""
    power = np.exp(np.asarray(signal, np.float32))
    noise_frames = np.asarray(noise, np.float32)
    out = _grown(power, len(noise_frames))
    _add_power(out[: len(noise_frames)], noise_frames, float(power.mean()), snr)
    return np.log(np.maximum(out, _LEAST_POWER))


class Noise(Transform):
    """Adds noise to the waveform of an audio field, or to stored log-mel features. Clips are chained to cover the row.

    Args:
        shards: The noise.
        snr: The signal-to-noise ratio in dB: a number, or a range to draw from.
        p: The probability that a row gets noise.
        pad: Whether the noise goes on through the row's padding.
        field: The field that gets it. By default, the lead.
        stored: What the noise is called in its shards.
    """

    thread_safe = True

    def __init__(
        self,
        shards: Locations,
        *,
        snr: float | tuple[float, float] = (10, 20),
        p: float = 0.5,
        pad: bool = False,
        field: str | None = None,
        stored: str | None = None,
    ) -> None:
        super().__init__(stage="waveform")
        self.shards = shards
        self.snr = Range("snr", snr)
        self.p = fraction("p", p)
        self.pad = pad
        self.field = field
        self.stored = stored
        self._mixer: _Mixer | None = None  # In the copy that is prepared for a dataset.

    def _noise_field(self, shards: StoredShards, axis: Axis, form: Form) -> SequenceField:
        if axis.audio:
            return Audio(self.stored, rate=int(form.rate), channels=1)
        arrays = [found.stored for found in infer_fields(shards.listings).values() if isinstance(found, Array)]
        named = shards.listings[0].column(self.stored) if self.stored else None
        has_features = named.kind != "audio" if named else bool(arrays)
        if has_features:
            return Array(self.stored or arrays[0], dtype="float32")
        return Fbank(self.stored, bins=form.shape[0])

    def prepared(self, axes: Sequence[Axis], forms: Mapping[str, Form], storage: Storage) -> Self:
        axis = chosen_axis(self.field, axes, self)
        shards = open_shards(Source(self.shards), storage)
        form = forms[axis.name]
        if axis.audio and not axis.rate:
            raise OptionError(f"Noise needs one sample rate in {axis.name!r}. Give the field rate=.")
        if not axis.audio and (len(form.shape) != 1 or np.dtype(form.dtype or "f4").kind != "f"):
            raise OptionError(
                f"Noise needs audio or (T, F) log-mel features, which {axis.name!r} is not. Name one with field=."
            )
        fields = {_NOISE: self._noise_field(shards, axis, form)}
        corpus = Corpus([Joined(Source(self.shards), shards, fields, BlockSize())], Selection())
        ready = copy.copy(self)
        ready.stage = "waveform" if axis.audio else "features"
        ready._mixer = _Mixer(self, corpus, axis, form)
        return ready

    def __call__(self, example: Example, rng: np.random.Generator) -> None:
        if self._mixer is None:
            raise OptionError("Noise opens its shards with the dataset, so it must be an item of `transforms` itself.")
        self._mixer.add(example, rng)


class _Mixer:
    """Adds the clips of a corpus to the field that has this axis and form."""

    def __init__(self, options: Noise, corpus: Corpus, axis: Axis, form: Form) -> None:
        (source,) = corpus.sources
        (noise_axis,) = corpus.axes(apart=False)
        self._options = options
        self._corpus = corpus
        self._axis = axis
        self._frames: Ints = noise_axis.frames(source.lengths(_NOISE))
        self._clips = np.flatnonzero(self._frames)
        if not len(self._clips):
            raise OptionError(f"{source.name} holds no noise. Give shards with audio or features.")
        noise_form = next(iter(corpus.outputs(_NOISE)))
        if not axis.audio and noise_form.shape != form.shape:
            raise OptionError(
                f"The noise has frames of {noise_form.shape}, but {axis.name!r} of {form.shape}. Compute them alike."
            )
        self._keeps_clips = int(self._frames.sum()) * noise_form.frame_bytes <= _KEPT_BYTES
        self._kept: dict[int, Floats] = {}

    def _decode(self, clip: int, start: int, count: int) -> Floats:
        (pick,) = self._corpus.picks(_NOISE, np.array([clip]))
        try:
            return read_span(pick, start, count, verified=count == self._frames[clip])
        except ExampleError as error:  # The example that was to get this noise is sound, so it must not be skipped.
            raise Error(f"its noise, {self._corpus.describe(clip)}: {error}") from error

    def _draw(self, rng: np.random.Generator, most: int) -> Floats:
        """A span of some clip."""
        clip = int(self._clips[uniform_below(rng, len(self._clips))])
        frames = int(self._frames[clip])
        count = min(frames, most)
        start = uniform_below(rng, frames - count + 1)
        if not self._keeps_clips:
            return self._decode(clip, start, count)
        if clip not in self._kept:
            self._kept[clip] = self._decode(clip, 0, frames)
        return self._kept[clip][start : start + count]

    def add(self, example: Example, rng: np.random.Generator) -> None:
        name = self._axis.name
        options = self._options
        is_audio = self._axis.audio
        true = example.lens.get(name, example[name].shape[-1 if is_audio else 0])
        if rng.random() >= options.p or not true:
            return
        snr = options.snr.draw(rng)
        signal = example[name].T if is_audio else np.exp(example[name])
        energy = _energy(signal[:true]) if is_audio else float(signal[:true].mean())
        out = _grown(signal, example.room[name] if options.pad else 0)
        at = 0
        while at < len(out):
            noise = self._draw(rng, len(out) - at)
            covered = out[at : at + len(noise)]
            if is_audio:
                _add_audio(covered.T, noise, energy, snr)
            else:
                _add_power(covered, noise, energy, snr)
            at += len(noise)
        if options.pad:
            example.lens[name] = true
        if is_audio:
            example[name] = out.T
        else:
            example[name] = np.log(np.maximum(out, _LEAST_POWER)).astype(example[name].dtype, copy=False)
