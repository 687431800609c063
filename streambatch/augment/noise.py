"""Mixes in noise from another set of shards."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from streambatch.arrays import Ints
from streambatch.augment.transform import Example, Range, Transform, chosen_axis, uniform_below
from streambatch.corpus.catalog import Catalog
from streambatch.corpus.cells import Cells
from streambatch.corpus.corpus import Corpus
from streambatch.corpus.selection import Selection
from streambatch.corpus.source import Source
from streambatch.corpus.summary import BlockSize
from streambatch.errors import Error, ExampleError, OptionError, fraction
from streambatch.fields.array import Array
from streambatch.fields.audio import Audio
from streambatch.fields.base import Form, SequenceField
from streambatch.fields.fbank import Fbank
from streambatch.fields.infer import infer_fields
from streambatch.formats.locations import find_shards
from streambatch.formats.shard import resolve
from streambatch.plan.rows import Axis
from streambatch.storage.buffer import Buffer
from streambatch.storage.settings import Storage

_KEPT_BYTES = 128 << 20  # A noise set that decodes to no more than this is decoded once in each worker.


def _energy(values: Ints) -> float:
    return float(np.einsum("i,i->", values.ravel(), values.ravel())) / max(values.size, 1)


def _gain(signal: float, noise: float, snr: float | None) -> float:
    """The factor on the noise's energy."""
    return signal * 10 ** (-snr / 10) / noise if signal and noise and snr is not None else 1.0


def _add_audio(out: Ints, noise: Ints, energy: float, snr: float | None) -> None:
    out += noise * np.float32(_gain(energy, _energy(noise), snr) ** 0.5)


def _add_power(out: Ints, noise: Ints, energy: float, snr: float | None) -> None:
    power = np.exp(noise)
    out += power * np.float32(_gain(energy, float(power.mean()), snr))


def _grown(values: Ints, length: int) -> Ints:
    out = np.zeros((max(length, len(values)), *values.shape[1:]), np.float32)
    out[: len(values)] = values
    return out


def mix_audio(signal: Any, noise: Any, snr: float | None) -> Ints:
    """Adds `noise`, from the start and once, `snr` dB below `signal` in mean power. Time is last."""
    signal, noise = np.asarray(signal, np.float32).T, np.asarray(noise, np.float32).T
    out = _grown(signal, len(noise))
    _add_audio(out[: len(noise)].T, noise.T, _energy(signal), snr)
    return out.T


def mix_log_mel(signal: Any, noise: Any, snr: float | None) -> Ints:
    """The same for (T, F) log-mel energies."""
    power = np.exp(np.asarray(signal, np.float32))
    out = _grown(power, len(noise))
    _add_power(out[: len(noise)], np.asarray(noise, np.float32), float(power.mean()), snr)
    return np.asarray(np.log(np.maximum(out, 1e-10)))


class _Clips:
    """Spans of the examples of a set of shards, in any order."""

    def __init__(self, corpus: Catalog, field: SequenceField) -> None:
        self._library = library = Corpus([Source(corpus)], {"noise": field}, corpus.storage, BlockSize(), Selection())
        (source,) = library.sources
        (axis,) = library.axes(apart=False)
        self.frames: Ints = axis.frames(source.lengths("noise"))
        self.usable = np.flatnonzero(self.frames)
        if not len(self.usable):
            raise OptionError(f"{source.name} holds no noise. Give shards with audio or features.")
        self.form = next(iter(library.outputs("noise")))
        self._kept: dict[int, Ints] | None = (
            {} if int(self.frames.sum()) * self.form.frame_bytes <= _KEPT_BYTES else None
        )

    def _decode(self, clip: int, start: int, count: int) -> Ints:
        cells, buffer, zero = Cells(self._library.find("noise", np.array([clip])), 1), Buffer(), np.zeros(1, np.int64)
        cells.want(buffer, zero, zero, zero, zero)
        cells.connect(buffer)
        out = np.empty((count, *self.form.shape), np.float32)
        try:
            cell, field = cells.ref(0, whole=count == self.frames[clip]), cells.field(0)
            assert cell is not None
            assert isinstance(field, SequenceField)
            field.read(cell, start, out)
        except ExampleError as error:  # The example that was to get this noise is sound, so it must not be skipped.
            raise Error(f"its noise, {self._library.describe(clip)}: {error}") from error
        return out

    def read(self, clip: int, start: int, count: int) -> Ints:
        if self._kept is None:
            return self._decode(clip, start, count)
        if clip not in self._kept:
            self._kept[clip] = self._decode(clip, 0, int(self.frames[clip]))
        return self._kept[clip][start : start + count]


class Noise(Transform):
    """With probability `p`, adds noise at `snr` dB (a number or a range). Clips are chained to cover the row.

    It works on the waveform of an audio field, or on stored log-mel features. `field` is the lead by default, and
    `stored` names the noise in its shards. With `pad`, the noise goes on through the row's padding.
    """

    thread_safe = True
    _clips: _Clips

    def __init__(
        self,
        shards: Any,
        *,
        snr: float | tuple[float, float] = (10, 20),
        p: float = 0.5,
        pad: bool = False,
        field: str | None = None,
        stored: str | None = None,
    ) -> None:
        super().__init__(stage="waveform")
        self.shards, self.snr, self.p, self.pad = shards, Range("snr", snr), fraction("p", p), pad
        self.field, self.stored = field, stored

    def prepared(self, axes: Sequence[Axis], forms: Mapping[str, Form], storage: Storage) -> Self:
        axis, corpus = chosen_axis(self.field, axes, self), Catalog(find_shards(self.shards, storage), storage)
        form, ready = forms[axis.name], copy.copy(self)
        if axis.audio and not axis.rate:
            raise OptionError(f"Noise needs one sample rate in {axis.name!r}. Give the field rate=.")
        if not axis.audio and (len(form.shape) != 1 or np.dtype(form.dtype or "f4").kind != "f"):
            raise OptionError(
                f"Noise needs audio or (T, F) log-mel features, which {axis.name!r} is not. Name one with field=."
            )
        arrays = [found.stored for found in infer_fields(corpus.bases).values() if isinstance(found, Array)]
        named = self.stored and resolve(self.stored, (), corpus.bases[0].meta)
        noise: SequenceField
        if axis.audio:
            noise = Audio(self.stored, rate=int(form.rate), channels=1)
        elif (named.kind != "audio") if named else arrays:
            noise = Array(self.stored or arrays[0], dtype="float32")
        else:
            noise = Fbank(self.stored, bins=form.shape[0])
        ready.field, ready.stage, ready._clips = (
            axis.name,
            "waveform" if axis.audio else "features",
            _Clips(corpus, noise),
        )
        if not axis.audio and ready._clips.form.shape != form.shape:
            raise OptionError(
                f"The noise has frames of {ready._clips.form.shape}, but {axis.name!r} of {form.shape}. "
                "Compute them alike."
            )
        return ready

    def __call__(self, example: Example, rng: np.random.Generator) -> None:
        name, clips, audio = self.field or "", self._clips, self.stage == "waveform"
        true = example.lens.get(name, example[name].shape[-1 if audio else 0])
        if rng.random() >= self.p or not true:
            return
        signal, snr = example[name].T if audio else np.exp(example[name]), self.snr.draw(rng)
        energy = _energy(signal[:true]) if audio else float(signal[:true].mean())
        out, at = _grown(signal, example.room[name] * self.pad), 0
        while at < len(out):
            clip = int(clips.usable[uniform_below(rng, len(clips.usable))])
            count = min(int(clips.frames[clip]), len(out) - at)
            noise = clips.read(clip, uniform_below(rng, int(clips.frames[clip]) - count + 1), count)
            if audio:
                _add_audio(out[at : at + count].T, noise, energy, snr)
            else:
                _add_power(out[at : at + count], noise, energy, snr)
            at += count
        if self.pad:
            example.lens[name] = true
        example[name] = out.T if audio else np.log(np.maximum(out, 1e-10)).astype(example[name].dtype, copy=False)
