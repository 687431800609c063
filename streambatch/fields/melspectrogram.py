"""librosa's log-mel spectrogram, as TTS models and vocoders take it."""

import functools
import math
from collections.abc import Set
from dataclasses import dataclass
from typing import Literal, Self, Unpack, get_args

import numpy as np
import torch
from torch import Tensor

from streambatch.errors import OptionError, finite, one_of, positive, whole
from streambatch.fields import mel
from streambatch.fields.audio import Channels
from streambatch.fields.base import PadOptions
from streambatch.fields.framing import Framing
from streambatch.fields.logmel import LogMel

Center = bool | Literal["hop"]
Edges = Literal["reflect", "zeros"]


@dataclass(frozen=True, kw_only=True)
class _Librosa:
    """The options that `Mel` describes."""

    n_fft: int
    hop: int
    width: int | None
    low_hz: float
    high_hz: float | None
    power: float
    center: Center
    edges: Edges
    floor: float
    epsilon: float

    def __post_init__(self) -> None:
        if self.width and self.width > self.n_fft:
            raise OptionError(f"A window of width={self.width} does not fit into n_fft={self.n_fft}. Raise n_fft.")
        if not isinstance(self.center, bool) and self.center != "hop":
            raise OptionError(f"center must be True, False or 'hop', not {self.center!r}.")
        if self.center == "hop" and self.hop > self.n_fft:
            raise OptionError(f"center='hop' needs a hop of at most n_fft={self.n_fft}, not {self.hop}. Lower it.")
        one_of("edges", self.edges, get_args(Edges))

    def highest(self, rate: float) -> float:
        """Where the filters end."""
        return self.high_hz or rate / 2

    @property
    def padding(self) -> int:
        if self.center == "hop":
            return (self.n_fft - self.hop) // 2
        return self.n_fft // 2 if self.center else 0


@functools.lru_cache(16)
def _kernel(options: _Librosa, rate: int, bins: int) -> mel.Kernel:
    width = options.width or options.n_fft
    first = (options.n_fft - width) // 2
    window = np.zeros(options.n_fft)
    window[first : first + width] = mel.periodic_hann(width)
    filters = mel.slaney_filters(rate, options.n_fft, bins, options.low_hz, options.highest(rate))
    return mel.Kernel.of(options.hop, options.n_fft, window, filters, torch.device("cpu"))


class Mel(LogMel):
    """Gives the natural log of librosa's mel spectrogram (B, T, bins), with a Hann window and Slaney's filters.

    Tacotron 2's is `rate=22050, high_hz=8000`. HiFi-GAN's adds `center="hop", epsilon=1e-9`.

    Args:
        stored: A tar member, a column, or a path in JSON or a struct. By default, the field's name in the batch.
        n_fft, hop: The samples in a frame, and from one frame to the next.
        bins: The number of mel filters.
        rate: The sample rate. Audio at another one is resampled first.
        channels: 1 averages the channels, and a list such as `[0]` picks one.
        width: The samples of the window, which lies in the middle of a frame. By default `n_fft`.
        low_hz, high_hz: Where the filters start and end. By default they end at half the rate.
        power: 1 filters magnitudes, and 2 their squares.
        center: True pads each end with n_fft / 2 samples, and False with none. "hop" pads with (n_fft - hop) / 2,
            which gives one frame for each whole hop, as HiFi-GAN does before its own `center=False`.
        edges: What those samples are: the audio's reflection, as in torch, or zeros, as in librosa since 0.10.
        floor: The least value before the log.
        epsilon: Is added to each squared magnitude.
        pad_value, pad_side, pad_to, pad_multiple: What fills the padding (by default ln `floor`), where it goes, a
            batch's least width, and what that width is a multiple of.
        optional: Whether an example may lack it, and then has length 0.
    """

    front_end: _Librosa

    def __init__(
        self,
        stored: str | None = None,
        *,
        n_fft: int = 1024,
        hop: int = 256,
        bins: int = 80,
        rate: int | None = None,
        channels: Channels = 1,
        width: int | None = None,
        low_hz: float = 0,
        high_hz: float | None = None,
        power: float = 1,
        center: Center = True,
        edges: Edges = "reflect",
        floor: float = 1e-5,
        epsilon: float = 0,
        **options: Unpack[PadOptions],
    ) -> None:
        self.front_end = _Librosa(
            n_fft=whole("n_fft", n_fft, 2),
            hop=whole("hop", hop, 2),
            width=None if width is None else whole("width", width, 2),
            low_hz=finite("low_hz", low_hz, 0),
            high_hz=None if high_hz is None else positive("high_hz", high_hz),
            power=positive("power", power),
            center=center,
            edges=edges,
            floor=positive("floor", floor),
            epsilon=finite("epsilon", epsilon, 0),
        )
        if options.get("pad_value") is None:
            options["pad_value"] = math.log(floor)
        super().__init__(stored, bins=bins, rate=rate, channels=channels, **options)
        self._framing(int(self.rate or 0))

    def inherit(self, shared: Self, names: Set[str]) -> None:
        super().inherit(shared, names)
        if "floor" in names and "pad_value" not in self._given:
            self.pad_value = shared.pad_value

    def _framing(self, rate: int) -> Framing:
        front_end = self.front_end
        limit = rate or math.inf
        mel.refuse_other_range(front_end.low_hz, front_end.highest(limit), limit)
        return Framing.padded(front_end.hop, front_end.n_fft, front_end.padding, front_end.edges)

    def _compute(self, signal: Tensor, rate: int, out: Tensor, rng: np.random.Generator | None) -> None:
        front_end = self.front_end
        _kernel(front_end, rate, self.bins).energies(signal, out, power=front_end.power, epsilon=front_end.epsilon)
        out.clamp_(min=front_end.floor).log_()
