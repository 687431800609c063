"""Kaldi's log-mel filter bank: its options, and what it does to a signal."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from streambatch.arrays import Floats
from streambatch.errors import OptionError, finite, one_of, positive
from streambatch.fields import mel
from streambatch.fields.framing import Framing

Window = Literal["povey", "hamming", "hanning", "rectangular", "blackman", "sine"]

_PREEMPHASIS = 0.97
_LOWEST_RATE = 1000
_LEAST_ENERGY = 2.0**-23
_WINDOWS: dict[Window, Callable[[int], Floats]] = {
    "povey": lambda width: np.hanning(width) ** 0.85,
    "hamming": np.hamming,
    "hanning": np.hanning,
    "rectangular": np.ones,
    "blackman": np.blackman,
    "sine": lambda width: np.sin(np.linspace(0, np.pi, width)),
}
_OPEN_WINDOWS = ("hamming", "rectangular")  # The others are 0 at a frame's first sample.


def _samples(option: str, milliseconds: float, rate: int) -> int:
    count = int(round(rate * milliseconds / 1000, 6))  # Down, as in Kaldi, but not for an error in the last digit.
    if count < 2:
        raise OptionError(
            f"{option}={milliseconds:g} is under two samples at {rate} Hz. It is in milliseconds, so raise it."
        )
    return count


@dataclass(frozen=True, kw_only=True)
class Kaldi:
    """The options that `sb.Fbank` describes. The defaults are Lhotse's."""

    dither: float = 0
    snip_edges: bool = False
    window: Window = "povey"
    scale: float = 1
    low_hz: float = 20
    high_hz: float = -400
    frame_ms: float = 25
    hop_ms: float = 10

    def __post_init__(self) -> None:
        finite("dither", self.dither, 0)
        if not isinstance(self.snip_edges, bool):
            raise OptionError(f"snip_edges must be True or False, not {self.snip_edges!r}.")
        one_of("window", self.window, _WINDOWS)
        positive("scale", self.scale)
        finite("low_hz", self.low_hz, 0)
        finite("high_hz", self.high_hz)
        positive("frame_ms", self.frame_ms)
        positive("hop_ms", self.hop_ms)
        mel.refuse_other_range(self.low_hz, self.highest(math.inf), math.inf)

    def highest(self, rate: float) -> float:
        """Where the filters end."""
        return self.high_hz if self.high_hz > 0 else rate / 2 + self.high_hz

    def compute(self, signal: Tensor, rate: int, out: Tensor, generator: torch.Generator | None) -> None:
        """Fills `out`, which is (frames, bins), from the samples that `framing` covers. It may change those."""
        kernel = _kernel(self, rate, out.shape[1], signal.device)
        if self.scale != 1:
            signal.mul_(self.scale)
        if self.dither:
            noise = torch.randn(len(signal), generator=generator, dtype=signal.dtype, device=signal.device)
            signal.add_(noise, alpha=self.dither)
        # Kaldi pre-emphasises each frame alone. That differs from doing it once only in a frame's first sample.
        emphasised = torch.sub(signal[1:], signal[:-1], alpha=_PREEMPHASIS)
        width = kernel.width
        frames = signal[1:].unfold(0, width, kernel.hop)
        firsts = frames[:, 0] * (1 - _PREEMPHASIS) if self.window in _OPEN_WINDOWS else None
        means = frames.sum(1).mul_((1 - _PREEMPHASIS) / width)
        kernel.energies(emphasised, out, offsets=means, firsts=firsts)
        out.clamp_(min=_LEAST_ENERGY).log_()


@functools.lru_cache(64)
def framing(options: Kaldi, rate: int) -> Framing:
    """Each frame has one more sample at its start, for pre-emphasis."""
    if rate < _LOWEST_RATE:
        raise OptionError(
            f"Log-mel features need audio of at least {_LOWEST_RATE} Hz, not {rate}. Give the field a rate=."
        )
    mel.refuse_other_range(options.low_hz, options.highest(rate), rate)
    hop = _samples("hop_ms", options.hop_ms, rate)
    width = _samples("frame_ms", options.frame_ms, rate)
    plain = Framing.kaldi(hop, width, snip_edges=options.snip_edges)
    # The defaults are Lhotse's, whose frames lie a sample later if the hop is odd and the width even, as at 44.1 kHz.
    before = (width - hop) // 2 if options == Kaldi() else plain.before
    return replace(plain, width=width + 1, before=before + 1)


@functools.lru_cache(16)
def _kernel(options: Kaldi, rate: int, bins: int, device: torch.device) -> mel.Kernel:
    width = _samples("frame_ms", options.frame_ms, rate)
    size = 1 << (width - 1).bit_length()  # The next power of two.
    filters = mel.kaldi_filters(rate, size, bins, options.low_hz, options.highest(rate))
    return mel.Kernel.of(framing(options, rate).hop, size, _WINDOWS[options.window](width), filters, device)
