"""Features computed from audio as it is read."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from streambatch.arrays import Ints
from streambatch.errors import OptionError, whole
from streambatch.fields import mel
from streambatch.fields.audio import Audio
from streambatch.fields.base import Form, Ref
from streambatch.plan.rows import Axis


class Fbank(Audio):
    """Gives Kaldi-style log-mel features (B, T, bins): 25 ms frames every 10 ms, as Lhotse's defaults do.

    `rate` is the sample rate to resample to. Several channels are averaged, unless `channels=[n]` picks one.
    """

    channels_first = False
    default_pad = mel.LOG_EPSILON

    def __init__(self, stored: str | None = None, *, bins: int = 80, channels: Any = 1, **options: Any) -> None:
        super().__init__(stored, channels=channels, **options)
        self.bins = whole("bins", bins)
        if self.waveform(Form(shape=(2,))).shape:
            raise OptionError("Features are computed from one channel. Use channels=1 to average, or [n] to pick one.")

    @property
    def signature(self) -> str:
        return f"{super().signature}:{type(self).__name__}:{self.bins}"

    @property
    def audio(self) -> Audio:
        return Audio(self.stored, rate=int(self.rate) if self.rate else None, channels=self.channels)

    def output(self, form: Form) -> Form:
        """Its rate is the waveform's, which is what must agree between examples."""
        return replace(self.waveform(form), shape=(self.bins,))

    def _hop(self, rate: float) -> tuple[int, int]:
        hop = mel.kaldi_hop(rate)
        return hop, hop // 2

    def axis(self, name: str, output: Form) -> Axis:
        hop, bias = self._hop(output.rate)
        return replace(super().axis(name, output), rate=output.rate / hop or None, hop=hop, bias=bias)

    def waiting_bytes(self, output: Form) -> float:
        return 4  # The waveform, if transforms need it. Features are smaller.

    def _extract(self, fill: Any, samples: int, rate: int, start: int, out: Ints) -> None:
        """Features from frame `start` on. `fill(first, out)` gives the waveform's samples."""
        hop, (before, after) = mel.kaldi_hop(rate), mel.kaldi_margin(rate)
        low, high = start * hop - before, (start + len(out)) * hop + after
        signal, first, last = np.empty(high - low, np.float32), max(low, 0), min(high, samples)
        fill(first, signal[first - low : last - low])
        outside = np.concatenate([np.arange(low, first), np.arange(last, high)])
        signal[outside - low] = signal[mel.mirrored(outside, samples) - low]
        mel.kaldi_frames(torch.from_numpy(signal), rate, torch.from_numpy(out))

    def read(self, ref: Ref, start: int, out: Ints) -> None:
        samples = self.ref_length(ref)
        rate = int(self.waveform(ref.form).rate)
        self._extract(lambda first, into: self.read_samples(ref, first, into), samples, rate, start, out)

    def features(self, waveform: Ints, rate: int, width: int) -> Ints:
        hop, bias = self._hop(rate)
        out = np.empty(((len(waveform) + bias) // hop, self.bins), np.float32)
        if len(out):
            self._extract(
                lambda first, into: np.copyto(into, waveform[first : first + len(into)]), len(waveform), rate, 0, out
            )
        return out


class WhisperFbank(Fbank):
    """Gives Whisper's input features (B, bins, T) at 16 kHz, padded as its own extractor pads, to 30 s by default."""

    channels_first = True
    whole_rows = True

    def __init__(
        self,
        stored: str | None = None,
        *,
        bins: int = 80,
        channels: Any = 1,
        pad_to: int = 3000,
        optional: bool = False,
    ) -> None:
        super().__init__(
            stored, bins=bins, channels=channels, rate=mel.WHISPER_RATE, pad_to=pad_to, pad_value=0, optional=optional
        )

    def _hop(self, rate: float) -> tuple[int, int]:
        return mel.WHISPER_HOP, mel.WHISPER_HOP - 1

    def features(self, waveform: Ints, rate: int, width: int) -> Ints:
        features = mel.whisper_fbank(
            torch.from_numpy(np.ascontiguousarray(waveform))[None], bins=self.bins, frames=width
        )[0]
        return features[0].T.numpy()[:width]
