"""Convolves audio with impulse responses."""

import copy
from collections.abc import Iterator
from typing import Self

import numpy as np
import torch

from streambatch.arrays import Floats
from streambatch.augment.clips import Donor, DonorLike, Lot, Wish, as_partner, unprepared
from streambatch.augment.example import Example
from streambatch.augment.noise import mean_power
from streambatch.augment.transform import Setting, Transform
from streambatch.errors import OptionError, fraction
from streambatch.fields.audio import Audio
from streambatch.plan.integers import chances

_LEAST_BLOCK = 4096
_BLOCK_RESPONSES = 3  # A block is at least this many times as long as the response, which is what blocks overlap by.


def _convolved(signal: Floats, response: Floats, skip: int) -> Floats:
    """As many samples of the convolution as `signal` has, from `skip` on. Time is last.

    It goes by overlap-save. Blocks are powers of two, since setting up an FFT of a new size costs more than running it.
    """
    length = signal.shape[-1]
    overlap = len(response) - 1
    wanted = min(max(_BLOCK_RESPONSES * len(response), _LEAST_BLOCK), length + overlap)
    block = 1 << (wanted - 1).bit_length()
    step = block - overlap
    count = -(-length // step)
    before = overlap - skip
    padded = np.zeros((*signal.shape[:-1], max(count * step + overlap, before + length)), np.float32)
    padded[..., before : before + length] = signal
    blocks = torch.from_numpy(padded).unfold(-1, block, step)
    spectra = torch.fft.rfft(blocks)
    spectra *= torch.fft.rfft(torch.tensor(response), block)
    sound = torch.fft.irfft(spectra, block)[..., overlap:]
    return np.asarray(sound.flatten(-2)[..., :length].numpy())


def reverberate(signal: Floats, response: Floats) -> Floats:
    """As Kaldi does it: the direct sound keeps its place, and the result has the signal's length and power."""
    wet = _convolved(signal, response, skip=int(np.abs(response).argmax()))
    power = mean_power(wet)
    return wet * np.float32((mean_power(signal) / power) ** 0.5) if power else signal


class Reverb(Transform):
    """Convolves the waveform of an audio field with an impulse response. Its length, timing and power stay.

    Args:
        shards: The impulse responses, of which the first channel is used. An `sb.Partner` can select among them.
        p: The probability that a row is changed.
        field: The field that is changed. By default, the lead.
        stored: What the responses are called in their shards.
    """

    thread_safe = True

    def __init__(
        self, shards: DonorLike, *, p: float = 0.5, field: str | None = None, stored: str | None = None
    ) -> None:
        super().__init__(stage="waveform")
        self.partner = as_partner(shards)
        self.p = fraction("p", p)
        self.field = field
        self.stored = stored
        self._donor: Donor | None = None  # In the copy that is prepared for a dataset.

    def prepared(self, setting: Setting) -> Self:
        axis = setting.axis(self.field, self)
        if not axis.audio:
            raise OptionError(f"Reverb needs audio, which {axis.name!r} is not. Name one with field=.")
        if not axis.rate:
            raise OptionError(f"Reverb needs one sample rate in {axis.name!r}. Give the field rate=.")
        responses = Audio(self.stored, rate=round(axis.rate * axis.hop), channels=[0])
        ready = copy.copy(self)
        ready.field = axis.name
        ready._donor = Donor(self.partner, responses, setting.corpus, setting.salt)
        return ready

    def wishes(self, lot: Lot) -> Iterator[Wish]:
        donor = self._donor
        assert donor is not None
        lot = lot[chances(donor.seed("p"), lot.ids) < self.p]
        clip = donor.draw(lot)
        yield Wish(donor, lot.rows, clip, np.zeros_like(clip), donor.frames[clip])

    def __call__(self, example: Example, rng: np.random.Generator) -> None:
        if self._donor is None or self.field is None:
            raise unprepared(self)
        signal = np.asarray(example[self.field], np.float32)
        if signal.size:
            for response in example.clips.get(self._donor, ()):
                example[self.field] = reverberate(signal, response())
