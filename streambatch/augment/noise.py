"""Mixes in noise from another set of shards."""

import copy
import itertools
from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from streambatch.arrays import Floats
from streambatch.augment.clips import Donor, DonorLike, Lot, Wish, as_partner, unprepared
from streambatch.augment.example import Example
from streambatch.augment.transform import Range, Setting, Transform
from streambatch.corpus.members import as_source, members_of
from streambatch.corpus.opening import open_shards
from streambatch.errors import OptionError, fraction
from streambatch.fields.array import Array
from streambatch.fields.audio import Audio
from streambatch.fields.base import SequenceField
from streambatch.fields.fbank import Fbank
from streambatch.fields.infer import infer_fields
from streambatch.formats.refs import Form
from streambatch.plan.integers import below, chances
from streambatch.plan.rows import Axis
from streambatch.storage.settings import Storage

_LEAST_POWER = 1e-10


def mean_power(values: Floats) -> float:
    return float(np.einsum("i,i->", values.ravel(), values.ravel())) / max(values.size, 1)


def _gain(signal: float, noise: float, snr: float | None) -> float:
    """The factor on the noise's energy."""
    return signal * 10 ** (-snr / 10) / noise if signal and noise and snr is not None else 1.0


def _add_audio(out: Floats, noise: Floats, energy: float, snr: float | None) -> None:
    out += noise * np.float32(_gain(energy, mean_power(noise), snr) ** 0.5)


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
    _add_audio(out[: len(noise_frames)].T, noise_frames.T, mean_power(signal_frames), snr)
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
        shards: The noise. An `sb.Partner` can select among it, also by the row's own columns.
        snr: The signal-to-noise ratio in dB: a number, or a range to draw from.
        p: The probability that a row gets noise.
        pad: Whether the noise goes on through the row's padding, or with packing through the gap behind it.
        field: The field that gets it. By default, the lead.
        stored: What the noise is called in its shards.
    """

    thread_safe = True
    knows_padding = True

    def __init__(
        self,
        shards: DonorLike,
        *,
        snr: float | tuple[float, float] = (10, 20),
        p: float = 0.5,
        pad: bool = False,
        field: str | None = None,
        stored: str | None = None,
    ) -> None:
        super().__init__(stage="waveform")
        self.partner = as_partner(shards)
        self.snr = Range("snr", snr)
        self.p = fraction("p", p)
        self.fills_padding = pad
        self.field = field
        self.stored = stored
        self._ready: tuple[Donor, Axis] | None = None  # In the copy that is prepared for a dataset.

    def _noise_field(self, axis: Axis, form: Form, storage: Storage) -> SequenceField:
        if axis.audio:
            return Audio(self.stored, rate=int(form.rate), channels=1)
        (source, *_), _ = members_of(as_source(self.partner.shards))
        listings = open_shards(source, storage).listings
        arrays = [found.stored for found in infer_fields(listings).values() if isinstance(found, Array)]
        named = listings[0].column(self.stored) if self.stored else None
        has_features = named.kind != "audio" if named else bool(arrays)
        if has_features:
            return Array(self.stored or arrays[0], dtype="float32")
        return Fbank(self.stored, bins=form.shape[0])

    def prepared(self, setting: Setting) -> Self:
        axis = setting.axis(self.field, self)
        form = setting.forms[axis.name]
        if axis.audio and not axis.rate:
            raise OptionError(f"Noise needs one sample rate in {axis.name!r}. Give the field rate=.")
        if not axis.audio and (len(form.shape) != 1 or np.dtype(form.dtype or "f4").kind != "f"):
            raise OptionError(
                f"Noise needs audio or (T, F) log-mel features, which {axis.name!r} is not. Name one with field=."
            )
        if self.fills_padding and setting.corpus.sequences[axis.name].pad_side != "right":
            raise OptionError(
                f"Noise fills only padding on the right. Leave out pad=, or the pad_side of {axis.name!r}."
            )
        field = self._noise_field(axis, form, setting.corpus.storage)
        donor = Donor(self.partner, field, setting.corpus, setting.salt)
        if not axis.audio and donor.form.shape != form.shape:
            raise OptionError(
                f"The noise has frames of {donor.form.shape}, but {axis.name!r} of {form.shape}. Compute them alike."
            )
        ready = copy.copy(self)
        ready.stage = "waveform" if axis.audio else "features"
        ready._ready = donor, axis
        return ready

    def wishes(self, lot: Lot) -> Iterator[Wish]:
        assert self._ready is not None
        donor, axis = self._ready
        lot = lot[chances(donor.seed("p"), lot.ids) < self.p]
        frames = (lot.room if self.fills_padding else lot.frames)[axis.name]
        lacking = axis.samples(frames + 1) if axis.hop > 1 else frames  # The last frame owns the remainder.
        for nth in itertools.count():
            lot = lot[lacking > 0]
            lacking = lacking[lacking > 0]
            if not len(lot):
                return
            clip = donor.draw(lot, nth)
            size = np.minimum(donor.frames[clip], lacking)
            start = below(donor.seed("start", nth), lot.ids, donor.frames[clip] - size + 1)
            yield Wish(donor, lot.rows, clip, start, size)
            lacking = lacking - size

    def __call__(self, example: Example, rng: np.random.Generator) -> None:
        if self._ready is None:
            raise unprepared(self)
        donor, axis = self._ready
        name = axis.name
        frames = example.frames(name)
        true = example.lens.get(name, len(frames))
        if donor not in example.clips or not true:
            return
        snr = self.snr.draw(rng)
        signal = frames if axis.audio else np.exp(frames)
        energy = mean_power(signal[:true]) if axis.audio else float(signal[:true].mean())
        out = _grown(signal, example.room[name] if self.fills_padding else 0)
        # They cover the row, but maybe not the padding that another transform has filled.
        clips = itertools.cycle(example.clips[donor])
        at = 0
        while at < len(out):
            noise = next(clips)()[: len(out) - at]
            covered = out[at : at + len(noise)]
            if axis.audio:
                _add_audio(covered.T, noise, energy, snr)
            else:
                _add_power(covered, noise, energy, snr)
            at += len(noise)
        if self.fills_padding:
            example.lens[name] = true
        example.set_frames(
            name, out if axis.audio else np.log(np.maximum(out, _LEAST_POWER)).astype(frames.dtype, copy=False)
        )
