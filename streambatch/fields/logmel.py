"""What the fields of log-mel features share."""

from collections.abc import Set
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack

import numpy as np
import torch
from torch import Tensor

from streambatch.arrays import Floats
from streambatch.errors import OptionError, whole
from streambatch.fields.audio import Audio, Channels
from streambatch.fields.base import PadOptions
from streambatch.fields.framing import Fill, Framing
from streambatch.formats.refs import Form, Ref
from streambatch.plan.rows import Axis


class LogMel(Audio):
    """Features that are computed from audio as it is read. A subclass writes `_framing` and `_compute`."""

    channels_first = False
    batch_options = (*Audio.batch_options, "front_end")  # A mix has one time axis, and one way from waveforms.
    front_end: Any = None  # A subclass's own options, as a frozen dataclass.

    def __init__(
        self, stored: str | None, *, bins: int, rate: int | None, channels: Channels, **options: Unpack[PadOptions]
    ) -> None:
        super().__init__(stored, rate=rate, channels=channels, **options)
        self.bins = whole("bins", bins)
        if self.waveform(Form(shape=(2,))).shape:
            raise OptionError("Features are computed from one channel. Use channels=1 to average, or [n] to pick one.")

    def _framing(self, rate: int) -> Framing:
        """Refuses options that do not fit the rate, which is 0 while it is unknown."""
        raise NotImplementedError

    def _compute(self, signal: Tensor, rate: int, out: Tensor, rng: np.random.Generator | None) -> None:
        """Fills `out`, which is (frames, bins), from all the samples that those frames cover."""
        raise NotImplementedError

    def inherit(self, shared: Self, names: Set[str]) -> None:
        if self.front_end:
            taken = {name: value for name, value in vars(shared.front_end).items() if name in names}
            self.front_end = replace(self.front_end, **taken)

    @property
    def signature(self) -> str:
        return f"{super().signature}:{type(self).__name__}:{self.bins}"

    def waveform_field(self) -> Audio:
        return Audio(self.stored, rate=int(self.rate) if self.rate else None, channels=self.channels)

    def output(self, form: Form) -> Form:
        """Its rate is the waveform's, which is what must agree between examples."""
        return replace(self.waveform(form), shape=(self.bins,))

    def axis(self, name: str, output: Form) -> Axis:
        framing = self._framing(int(output.rate))
        rate = output.rate / framing.hop or None
        return replace(super().axis(name, output), rate=rate, hop=framing.hop, bias=framing.bias)

    def _extract(
        self, fill: Fill, samples: int, rate: int, start: int, out: Floats, rng: np.random.Generator | None = None
    ) -> None:
        signal = self._framing(rate).signal(fill, samples, start, len(out))
        self._compute(torch.from_numpy(signal), rate, torch.from_numpy(out), rng)

    def read(self, ref: Ref, start: int, out: Floats) -> None:
        rate = int(self.waveform(ref.form).rate)
        self._extract(partial(self.read_samples, ref), self.ref_length(ref), rate, start, out)

    def features(self, waveform: Floats, rate: int, width: int, rng: np.random.Generator | None = None) -> Floats:
        def fill(first: int, into: Floats) -> None:
            into[:] = waveform[first : first + len(into)]

        count = self._framing(rate).frames(len(waveform))
        out = np.empty((count, self.bins), np.float32)
        if count:
            self._extract(fill, len(waveform), rate, 0, out, rng)
        return out
