"""Kaldi's features, as a field and for a padded batch."""

import math
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from streambatch.errors import whole
from streambatch.fields import kaldi, mel
from streambatch.fields.audio import Channels
from streambatch.fields.base import PadOptions
from streambatch.fields.framing import Framing
from streambatch.fields.kaldi import Kaldi, Window
from streambatch.fields.logmel import LogMel

_NO_RATE = Framing.kaldi(1, 1)  # For a field that no example has.


class Fbank(LogMel):
    """Gives Kaldi's log-mel features (B, T, bins). The defaults are Lhotse's, and so icefall's.

    WeNet's are `scale=32768, snip_edges=True, high_hz=0`, and 3D-Speaker's the same with no `scale`.

    Args:
        stored: A tar member, a column, or a path in JSON or a struct. By default, the field's name in the batch.
        bins: The number of mel filters.
        rate: The sample rate. Audio at another one is resampled first.
        channels: 1 averages the channels, and a list such as `[0]` picks one.
        dither: The standard deviation of noise that is added after `scale`. It depends on seed, epoch and row alone.
        snip_edges: Whether there are only frames that lie wholly in the audio. Otherwise its ends are mirrored.
        window: Kaldi's name for a frame's window.
        scale: Multiplies the samples, which lie between -1 and 1. Kaldi's own tools see them times 32768.
        low_hz, high_hz: Where the filters start and end. A `high_hz` of 0 or less counts from half the rate.
        frame_ms, hop_ms: The milliseconds in a frame, and from one frame to the next.
        pad_value, pad_side, pad_to, pad_multiple: What fills the padding (by default ln 1e-10), where it goes, a
            batch's least width, and what that width is a multiple of.
        optional: Whether an example may lack it, and then has length 0.
    """

    default_pad = mel.LOG_EPSILON
    front_end: Kaldi

    def __init__(
        self,
        stored: str | None = None,
        *,
        bins: int = 80,
        rate: int | None = None,
        channels: Channels = 1,
        dither: float = Kaldi.dither,
        snip_edges: bool = Kaldi.snip_edges,
        window: Window = Kaldi.window,
        scale: float = Kaldi.scale,
        low_hz: float = Kaldi.low_hz,
        high_hz: float = Kaldi.high_hz,
        frame_ms: float = Kaldi.frame_ms,
        hop_ms: float = Kaldi.hop_ms,
        **options: Unpack[PadOptions],
    ) -> None:
        super().__init__(stored, bins=bins, rate=rate, channels=channels, **options)
        self.front_end = Kaldi(
            dither=dither,
            snip_edges=snip_edges,
            window=window,
            scale=scale,
            low_hz=low_hz,
            high_hz=high_hz,
            frame_ms=frame_ms,
            hop_ms=hop_ms,
        )
        self._framing(int(self.rate or 0))

    @property
    def needs_waveform(self) -> bool:
        return self.front_end.dither > 0

    def _framing(self, rate: int) -> Framing:
        return kaldi.framing(self.front_end, rate) if rate else _NO_RATE

    def _compute(self, signal: Tensor, rate: int, out: Tensor, rng: np.random.Generator | None) -> None:
        generator = None
        if self.front_end.dither:
            seed = int(rng.random() * 2**32) if rng else 0  # Outside a batch there is no row to go by.
            generator = torch.Generator().manual_seed(seed)
        self.front_end.compute(signal, rate, out, generator)


def fbank(
    audio: Tensor,
    lens: Tensor | None = None,
    *,
    rate: int = 16_000,
    bins: int = 80,
    dither: float = Kaldi.dither,
    snip_edges: bool = Kaldi.snip_edges,
    window: Window = Kaldi.window,
    scale: float = Kaldi.scale,
    low_hz: float = Kaldi.low_hz,
    high_hz: float = Kaldi.high_hz,
    frame_ms: float = Kaldi.frame_ms,
    hop_ms: float = Kaldi.hop_ms,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """What `sb.Fbank` gives, (B, T, bins) and lengths, computed on the audio's device.

    Args:
        audio: (B, samples), padded on the right.
        lens: The samples of each row. By default rows are full.
        rate: The sample rate.
        bins: The number of mel bands.
        dither, snip_edges, window, scale, low_hz, high_hz, frame_ms, hop_ms: As in `sb.Fbank`.
        generator: Draws the dither, on the audio's device. By default, torch's global one.
    """
    front_end = Kaldi(
        dither=dither,
        snip_edges=snip_edges,
        window=window,
        scale=scale,
        low_hz=low_hz,
        high_hz=high_hz,
        frame_ms=frame_ms,
        hop_ms=hop_ms,
    )
    rate = whole("rate", rate)
    bins = whole("bins", bins)
    lens = mel.checked_lens(audio, lens)
    framing = kaldi.framing(front_end, rate)
    frames = framing.frames(audio.shape[1])
    # The rows are laid end to end, each mirrored at its own ends, and the spare frames between them are dropped.
    spare = max(math.ceil(framing.width / framing.hop) - 1, 1)
    period = lens.clamp(min=1)[:, None] * 2
    at = (torch.arange((frames + spare) * framing.hop, device=audio.device) - framing.before) % period
    out = audio.new_empty(len(audio), frames + spare, bins, dtype=torch.float32)
    if frames and len(audio):
        with torch.autocast(audio.device.type, enabled=False):
            signal = audio.float().gather(1, torch.minimum(at, period - 1 - at))
            front_end.compute(signal.view(-1), rate, out.view(-1, bins)[:-spare], generator)
    frame_lens = framing.frames(lens)
    padding = torch.arange(frames, device=audio.device) >= frame_lens[:, None]
    return out[:, :frames].masked_fill(padding[..., None], mel.LOG_EPSILON), frame_lens
