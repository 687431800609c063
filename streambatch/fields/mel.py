"""Log-mel features in torch. Fields run them on one waveform at a time; `fbank` and `whisper_fbank` run on batches."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from streambatch.arrays import Floats, Ints
from streambatch.errors import OptionError

LOG_EPSILON = math.log(1e-10)
WHISPER_RATE = 16_000
WHISPER_HOP = 160

_WHISPER_WINDOW = 400
_WHISPER_SPARE = 3  # Frames after each row, so that its last windows do not reach the next row.
_WHISPER_DECADES = 8  # Of energy below the loudest that are kept.

_PREEMPHASIS = 0.97
_POVEY_POWER = 0.85  # Kaldi's window is a Hann window to this power.
_LOWEST_RATE = 1000
_LOWEST_HERTZ = 20
_BELOW_NYQUIST_HERTZ = 400
_LEAST_ENERGY = 2.0**-23

_BAND_BINS = 16
_CPU_FRAMES = 512  # Frames transformed at once, so that their spectra stay in the CPU cache.
_DEVICE_FRAMES = 1 << 16


def _triangles(at: Floats, corners: Floats) -> Floats:
    """For each three corners in a row, the height of their triangle `at` each place."""
    widths = np.diff(corners)
    rising = (at - corners[:-2, None]) / widths[:-1, None]
    falling = (corners[2:, None] - at) / widths[1:, None]
    return np.asarray(np.minimum(rising, falling).clip(0))


class _Band(NamedTuple):
    """The mel matrix is mostly zeros, so it is applied in dense blocks."""

    bins: slice
    frequencies: slice
    weights: Tensor


@dataclass(frozen=True)
class _Filters:
    hop: int
    size: int  # Of the FFT.
    window: Tensor
    bands: list[_Band]

    @staticmethod
    def of(hop: int, size: int, window: Floats, mel: Floats, device: torch.device) -> "_Filters":
        bands = []
        for low in range(0, len(mel), _BAND_BINS):
            bins = slice(low, low + _BAND_BINS)
            used = np.flatnonzero(mel[bins].any(axis=0))
            frequencies = slice(used[0], used[-1] + 1) if len(used) else slice(0, 1)
            weights = torch.tensor(mel[bins, frequencies].T.copy(), dtype=torch.float32, device=device)
            bands.append(_Band(bins, frequencies, weights))
        return _Filters(hop, size, torch.tensor(window, dtype=torch.float32, device=device), bands)

    def energies(self, signal: Tensor, out: Tensor, offsets: Tensor | None = None) -> None:
        """Fills `out` with the mel energies of the first frames of `signal`, each less its constant in `offsets`."""
        width = len(self.window)
        step = _CPU_FRAMES if signal.is_cpu else _DEVICE_FRAMES
        frames = signal.unfold(0, width, self.hop)
        padded = signal.new_empty(min(step, len(out)), self.size)
        padded[:, width:] = 0
        for low in range(0, len(out), step):
            count = min(step, len(out) - low)
            rows = slice(low, low + count)
            windowed = torch.mul(frames[rows], self.window, out=padded[:count, :width])
            if offsets is not None:
                windowed.addcmul_(offsets[rows, None], self.window, value=-1)
            squares = torch.view_as_real(torch.fft.rfft(padded[:count])).square_()
            power = squares[..., 0] + squares[..., 1]
            for band in self.bands:
                torch.mm(power[:, band.frequencies], band.weights, out=out[rows, band.bins])


def kaldi_hop(rate: float) -> int:
    """The samples of 10 ms."""
    return max(int(rate) // 100, 1)


def _kaldi_width(rate: int) -> int:
    """The samples of 25 ms."""
    return rate // 40


def _kaldi_mel(hertz: Floats) -> Floats:
    return np.asarray(1127 * np.log1p(hertz / 700))


@functools.lru_cache(16)
def _kaldi(rate: int, bins: int, device: torch.device) -> _Filters:
    if rate < _LOWEST_RATE:
        raise OptionError(
            f"Log-mel features need audio of at least {_LOWEST_RATE} Hz, not {rate}. Give the field a rate=."
        )
    width = _kaldi_width(rate)
    size = 1 << (width - 1).bit_length()  # The next power of two.
    low, high = _kaldi_mel(np.array([_LOWEST_HERTZ, rate / 2 - _BELOW_NYQUIST_HERTZ])).tolist()
    corners = np.linspace(low, high, bins + 2)
    hertz = np.arange(size // 2 + 1) * rate / size
    weights = _triangles(_kaldi_mel(hertz), corners)
    return _Filters.of(kaldi_hop(rate), size, np.hanning(width) ** _POVEY_POWER, weights, device)


def kaldi_margin(rate: int) -> tuple[int, int]:
    """The samples that a frame reaches before its hop (one more, for pre-emphasis) and after it."""
    overlap = _kaldi_width(rate) - kaldi_hop(rate)
    before = overlap // 2
    return before + 1, overlap - before


def mirrored(at: Ints, length: int) -> Ints:
    """Positions folded into [0, length), repeating the edge sample."""
    at = at % (2 * length)
    return np.asarray(np.minimum(at, 2 * length - 1 - at))


def kaldi_frames(signal: Tensor, rate: int, out: Tensor) -> None:
    """Fills `out`, (frames, bins), from a signal that already has its margins."""
    filters = _kaldi(rate, out.shape[1], signal.device)
    # The window is 0 at a frame's first sample, so the whole signal can be pre-emphasised at once.
    emphasised = torch.sub(signal[1:], signal[:-1], alpha=_PREEMPHASIS)
    width = len(filters.window)
    sums = signal[1:].unfold(0, width, filters.hop).sum(1)
    emphasised_means = sums.mul_((1 - _PREEMPHASIS) / width)
    filters.energies(emphasised, out, emphasised_means)
    out.clamp_(min=_LEAST_ENERGY).log_()


def _checked_lens(audio: Tensor, lens: Tensor | None) -> Tensor:
    if audio.ndim != 2:
        raise OptionError(f"Expected mono audio of shape (B, T), not {tuple(audio.shape)}. Use sb.Audio(channels=1).")
    if lens is None:
        return torch.full((len(audio),), audio.shape[1], device=audio.device)
    return lens.to(audio.device)


def fbank(audio: Tensor, lens: Tensor | None = None, *, rate: int = 16_000, bins: int = 80) -> tuple[Tensor, Tensor]:
    """What `sb.Fbank` gives, (B, T, bins) and lengths, computed on the audio's device.

    Args:
        audio: (B, samples), padded on the right.
        lens: The samples of each row. By default rows are full.
        rate: The sample rate.
        bins: The number of mel bands.
    """
    lens = _checked_lens(audio, lens)
    hop = kaldi_hop(rate)
    before, after = kaldi_margin(rate)
    frames = (audio.shape[1] + hop // 2) // hop
    # The rows are laid end to end, each mirrored at its own ends, and the spare frames between them are dropped.
    spare = math.ceil((before + after) / hop)
    period = lens.clamp(min=1)[:, None] * 2
    at = (torch.arange((frames + spare) * hop, device=audio.device) - before) % period
    out = audio.new_empty(len(audio), frames + spare, bins, dtype=torch.float32)
    if frames and len(audio):
        with torch.autocast(audio.device.type, enabled=False):
            signal = audio.float().gather(1, torch.minimum(at, period - 1 - at))
            kaldi_frames(signal.view(-1), rate, out.view(-1, bins)[:-spare])
    frame_lens = (lens + hop // 2) // hop
    padding = torch.arange(frames, device=audio.device) >= frame_lens[:, None]
    return out[:, :frames].masked_fill(padding[..., None], LOG_EPSILON), frame_lens


@functools.lru_cache(4)
def _whisper(bins: int, device: torch.device) -> _Filters:
    # Slaney's scale: linear up to 1 kHz, which is 15 mels, and then 27 mels for each factor of 6.4, up to 8 kHz.
    mels = np.linspace(0, 15 + 27 * math.log(8) / math.log(6.4), bins + 2)
    corners = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.arange(_WHISPER_WINDOW // 2 + 1) * (WHISPER_RATE / _WHISPER_WINDOW)
    widths = corners[2:] - corners[:-2]
    weights = _triangles(hertz, corners) * 2 / widths[:, None]  # Each has an area of 1.
    window = np.hanning(_WHISPER_WINDOW + 1)[:-1]
    return _Filters.of(WHISPER_HOP, _WHISPER_WINDOW, window, weights, device)


def _whisper_energies(audio: Tensor, bins: int, heard: int, frames: int) -> Tensor:
    """The first `heard` frames of audio that is padded with zeros to `frames`."""
    samples = min(heard + 2, frames) * WHISPER_HOP
    signal = torch.nn.functional.pad(audio.float(), (0, samples - audio.shape[1]))
    before = _WHISPER_WINDOW // 2
    signal = torch.nn.functional.pad(signal, (before, _WHISPER_SPARE * WHISPER_HOP - before), mode="reflect")
    # The rows are laid end to end, and the spare frames between them are dropped.
    signal = signal[:, : (heard + _WHISPER_SPARE) * WHISPER_HOP]
    out = signal.new_empty(len(audio), heard + _WHISPER_SPARE, bins)
    _whisper(bins, audio.device).energies(signal.reshape(-1), out.view(-1, bins)[:-_WHISPER_SPARE])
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
    lens = _checked_lens(audio, lens)
    filled = math.ceil(audio.shape[1] / WHISPER_HOP)
    frames = max(frames, filled, 2)
    heard = min(filled + 2, frames)  # Later frames hear only zeros.
    with torch.autocast(audio.device.type, enabled=False):
        energies = _whisper_energies(audio, bins, heard, frames)
    level = energies.clamp(min=1e-10).log10_()
    loudest = level.amax(dim=(1, 2), keepdim=True)
    floor = (loudest - _WHISPER_DECADES).clamp(min=-10)
    silence = floor.expand(-1, frames - heard, bins)
    features = torch.cat([torch.maximum(level, floor), silence], dim=1)
    features.add_(4).div_(4)  # Whisper's own scaling, to about -1 to 1.
    frame_lens = (lens + WHISPER_HOP - 1) // WHISPER_HOP
    return features.transpose(1, 2), frame_lens
