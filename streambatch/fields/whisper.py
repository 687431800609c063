"""Whisper's features, as a field and for a padded batch."""

import functools

import numpy as np
import torch
from torch import Tensor

from streambatch.arrays import Floats
from streambatch.fields import mel
from streambatch.fields.audio import Channels
from streambatch.fields.base import read_frames
from streambatch.fields.framing import Framing
from streambatch.fields.logmel import LogMel
from streambatch.formats.refs import Ref

_RATE = 16_000
_HOP = 160
_WIDTH = 400
_FRAMING = Framing(hop=_HOP, width=_WIDTH, before=_WIDTH // 2, bias=_HOP - 1, edges="reflect")
_SPARE = 3  # Frames after each row, so that its last windows do not reach the next row.
_DECADES = 8  # Of energy below the loudest that are kept.
_RANGE = _DECADES / 4  # The same, and the level of digital silence, after Whisper's scaling.
_QUIETEST = -1.5


class WhisperFbank(LogMel):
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
        super().__init__(stored, bins=bins, channels=channels, rate=_RATE, pad_to=pad_to, optional=optional)

    def _framing(self, rate: int) -> Framing:
        return _FRAMING

    def read(self, ref: Ref, start: int, out: Floats) -> None:
        """Each frame depends on the loudest of all."""
        waveform = read_frames(self.waveform_field(), ref, 0, self.ref_length(ref))
        width = max(self.pad_to, _FRAMING.frames(len(waveform)))
        out[...] = self.features(waveform, _RATE, width)[start : start + len(out)]

    def features(self, waveform: Floats, rate: int, width: int, rng: np.random.Generator | None = None) -> Floats:
        signal = torch.from_numpy(np.ascontiguousarray(waveform))
        features, _ = whisper_fbank(signal[None], bins=self.bins, frames=width)
        return features[0].T.numpy()[:width]

    def silence(self, heard: Floats) -> float:
        return float(heard.max(initial=_QUIETEST + _RANGE)) - _RANGE


@functools.lru_cache(4)
def _kernel(bins: int, device: torch.device) -> mel.Kernel:
    filters = mel.slaney_filters(_RATE, _WIDTH, bins, 0, _RATE / 2)
    return mel.Kernel.of(_HOP, _WIDTH, mel.periodic_hann(_WIDTH), filters, device)


def _energies(audio: Tensor, bins: int, heard: int, frames: int) -> Tensor:
    """The first `heard` frames of audio that is padded with zeros to `frames`."""
    samples = min(heard + 2, frames) * _HOP
    signal = torch.nn.functional.pad(audio.float(), (0, samples - audio.shape[1]))
    before = _FRAMING.before
    signal = torch.nn.functional.pad(signal, (before, _SPARE * _HOP - before), mode="reflect")
    # The rows are laid end to end, and the spare frames between them are dropped.
    signal = signal[:, : (heard + _SPARE) * _HOP]
    out = signal.new_empty(len(audio), heard + _SPARE, bins)
    _kernel(bins, audio.device).energies(signal.reshape(-1), out.view(-1, bins)[:-_SPARE])
    return out[:, :heard]


def whisper_fbank(
    audio: Tensor, lens: Tensor | None = None, *, bins: int = 80, frames: int = 3000
) -> tuple[Tensor, Tensor]:
    """Whisper's features, (B, bins, T) and lengths, computed on the audio's device.

    Args:
        audio: (B, samples) at 16 kHz, padded with zeros on the right.
        lens: The samples of each row. By default rows are full.
        bins: The number of mel bands that the model takes.
        frames: The least T.
    """
    lens = mel.checked_lens(audio, lens)
    filled = _FRAMING.frames(audio.shape[1])
    frames = max(frames, filled, 2)
    heard = min(filled + 2, frames)  # Later frames hear only zeros.
    with torch.autocast(audio.device.type, enabled=False):
        energies = _energies(audio, bins, heard, frames)
    level = energies.clamp(min=1e-10).log10_()
    loudest = level.amax(dim=(1, 2), keepdim=True)
    floor = (loudest - _DECADES).clamp(min=-10)
    silence = floor.expand(-1, frames - heard, bins)
    features = torch.cat([torch.maximum(level, floor), silence], dim=1)
    features.add_(4).div_(4)  # Whisper's own scaling, to about -1 to 1.
    return features.transpose(1, 2), _FRAMING.frames(lens)
