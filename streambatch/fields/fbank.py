"""Features computed from audio as it is read."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Unpack

import numpy as np
import torch

from streambatch.arrays import Floats
from streambatch.errors import OptionError, whole
from streambatch.fields import mel
from streambatch.fields.audio import Audio, Channels
from streambatch.fields.base import PadOptions
from streambatch.formats.refs import Form, Ref
from streambatch.plan.rows import Axis


class _Framing(NamedTuple):
    """A waveform has (samples + bias) // hop frames."""

    hop: int
    bias: int


class Fbank(Audio):
    """Gives Kaldi-style log-mel features (B, T, bins): 25 ms frames every 10 ms, as Lhotse's defaults do.

    Args:
        stored: A tar member, a column, or a path in JSON or a struct. By default, the field's name in the batch.
        bins: The number of mel filters.
        rate: The sample rate. Audio at another one is resampled first.
        channels: 1 averages the channels, and a list such as `[0]` picks one.
        pad_value, pad_side, pad_to, pad_multiple: What fills the padding (by default ln 1e-10), where it goes, a
            batch's least width, and what that width is a multiple of.
        optional: Whether an example may lack it, and then has length 0.
    """

    channels_first = False
    default_pad = mel.LOG_EPSILON

    def __init__(
        self,
        stored: str | None = None,
        *,
        bins: int = 80,
        rate: int | None = None,
        channels: Channels = 1,
        **options: Unpack[PadOptions],
    ) -> None:
        super().__init__(stored, rate=rate, channels=channels, **options)
        self.bins = whole("bins", bins)
        if self.waveform(Form(shape=(2,))).shape:
            raise OptionError("Features are computed from one channel. Use channels=1 to average, or [n] to pick one.")

    @property
    def signature(self) -> str:
        return f"{super().signature}:{type(self).__name__}:{self.bins}"

    def waveform_field(self) -> Audio:
        return Audio(self.stored, rate=int(self.rate) if self.rate else None, channels=self.channels)

    def output(self, form: Form) -> Form:
        """Its rate is the waveform's, which is what must agree between examples."""
        return replace(self.waveform(form), shape=(self.bins,))

    def _framing(self, rate: float) -> _Framing:
        hop = mel.kaldi_hop(rate)
        return _Framing(hop, hop // 2)

    def axis(self, name: str, output: Form) -> Axis:
        hop, bias = self._framing(output.rate)
        return replace(super().axis(name, output), rate=output.rate / hop or None, hop=hop, bias=bias)

    def _extract(self, fill: Callable[[int, Floats], None], samples: int, rate: int, start: int, out: Floats) -> None:
        """Features from frame `start` on. `fill(first, out)` gives the waveform's samples."""
        hop = mel.kaldi_hop(rate)
        before, after = mel.kaldi_margin(rate)
        low = start * hop - before
        high = (start + len(out)) * hop + after
        first = max(low, 0)
        last = min(high, samples)
        signal = np.empty(high - low, np.float32)
        fill(first, signal[first - low : last - low])
        outside = np.concatenate([np.arange(low, first), np.arange(last, high)])
        signal[outside - low] = signal[mel.mirrored(outside, samples) - low]
        mel.kaldi_frames(torch.from_numpy(signal), rate, torch.from_numpy(out))

    def read(self, ref: Ref, start: int, out: Floats) -> None:
        samples = self.ref_length(ref)
        rate = int(self.waveform(ref.form).rate)
        self._extract(lambda first, into: self.read_samples(ref, first, into), samples, rate, start, out)

    def features(self, waveform: Floats, rate: int, width: int) -> Floats:
        def fill(first: int, into: Floats) -> None:
            into[:] = waveform[first : first + len(into)]

        hop, bias = self._framing(rate)
        out = np.empty(((len(waveform) + bias) // hop, self.bins), np.float32)
        if len(out):
            self._extract(fill, len(waveform), rate, 0, out)
        return out


class WhisperFbank(Fbank):
    """Gives Whisper's input features (B, bins, T) at 16 kHz, padded as its own extractor pads.

    Args:
        stored: A tar member, a column, or a path in JSON or a struct. By default, the field's name in the batch.
        bins: The number of mel filters: 80, or 128 for large-v3.
        channels: 1 averages the channels, and a list such as `[0]` picks one.
        pad_to: The least width of a batch. 3000 frames are 30 s.
        optional: Whether an example may lack it, and then has length 0.
    """

    channels_first = True
    whole_rows = True

    def __init__(
        self,
        stored: str | None = None,
        *,
        bins: int = 80,
        channels: Channels = 1,
        pad_to: int = 3000,
        optional: bool = False,
    ) -> None:
        super().__init__(
            stored, bins=bins, channels=channels, rate=mel.WHISPER_RATE, pad_to=pad_to, pad_value=0, optional=optional
        )

    def _framing(self, rate: float) -> _Framing:
        return _Framing(mel.WHISPER_HOP, mel.WHISPER_HOP - 1)

    def features(self, waveform: Floats, rate: int, width: int) -> Floats:
        signal = torch.from_numpy(np.ascontiguousarray(waveform))
        features, _ = mel.whisper_fbank(signal[None], bins=self.bins, frames=width)
        return features[0].T.numpy()[:width]
