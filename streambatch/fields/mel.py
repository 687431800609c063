"""The one kernel behind all log-mel features, in torch, and its filters."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from streambatch.arrays import Floats
from streambatch.errors import OptionError

LOG_EPSILON = math.log(1e-10)

_BAND_BINS = 16
_CPU_FRAMES = 512  # Frames transformed at once, so that their spectra stay in the CPU cache.
_DEVICE_FRAMES = 1 << 16


def _triangles(at: Floats, corners: Floats) -> Floats:
    """For each three corners in a row, the height of their triangle `at` each place."""
    widths = np.diff(corners)
    rising = (at - corners[:-2, None]) / widths[:-1, None]
    falling = (corners[2:, None] - at) / widths[1:, None]
    return np.asarray(np.minimum(rising, falling).clip(0))


def _spectrum_hertz(rate: int, size: int) -> Floats:
    return np.arange(size // 2 + 1) * rate / size


def _kaldi_mel(hertz: Floats) -> Floats:
    return np.asarray(1127 * np.log1p(hertz / 700))


def kaldi_filters(rate: int, size: int, bins: int, low_hz: float, high_hz: float) -> Floats:
    """Triangles on the mel scale with a height of 1, for an FFT of this size."""
    low, high = _kaldi_mel(np.array([low_hz, high_hz])).tolist()
    corners = np.linspace(low, high, bins + 2)
    return _triangles(_kaldi_mel(_spectrum_hertz(rate, size)), corners)


def _slaney_mel(hertz: float) -> float:
    """Linear up to 1 kHz, which is 15 mels, and then 27 mels for each factor of 6.4."""
    if hertz < 1000:
        return hertz * 3 / 200
    return 15 + 27 * math.log(hertz / 1000) / math.log(6.4)


def slaney_filters(rate: int, size: int, bins: int, low_hz: float, high_hz: float) -> Floats:
    """librosa's and Whisper's: triangles in hertz with an area of 1, for an FFT of this size."""
    mels = np.linspace(_slaney_mel(low_hz), _slaney_mel(high_hz), bins + 2)
    corners = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    widths = corners[2:] - corners[:-2]
    return np.asarray(_triangles(_spectrum_hertz(rate, size), corners) * 2 / widths[:, None])


def refuse_other_range(low_hz: float, high_hz: float, rate: float) -> None:
    """`rate` is infinite while it is unknown."""
    if high_hz > rate / 2:
        raise OptionError(
            f"high_hz={high_hz:g} is above what audio at {rate:g} Hz holds. "
            f"Lower it to {rate / 2:g}, or give the field a higher rate=."
        )
    if low_hz >= high_hz:
        raise OptionError(
            f"The mel filters would start at {low_hz:g} Hz and end at {high_hz:g} Hz. Lower low_hz or raise high_hz."
        )


def periodic_hann(width: int) -> Floats:
    return np.hanning(width + 1)[:-1]


class _Band(NamedTuple):
    """The mel matrix is mostly zeros, so it is applied in dense blocks."""

    bins: slice
    frequencies: slice
    weights: Tensor


def _bands(filters: Floats, device: torch.device) -> list[_Band]:
    bands = []
    for low in range(0, len(filters), _BAND_BINS):
        bins = slice(low, low + _BAND_BINS)
        used = np.flatnonzero(filters[bins].any(axis=0))
        frequencies = slice(used[0], used[-1] + 1) if len(used) else slice(0, 1)
        weights = torch.tensor(filters[bins, frequencies].T.copy(), dtype=torch.float32, device=device)
        bands.append(_Band(bins, frequencies, weights))
    return bands


@dataclass(frozen=True)
class Kernel:
    """Cuts a signal into windowed frames, and applies mel filters to their spectra."""

    hop: int
    width: int
    size: int  # Of the FFT.
    window: Tensor
    bands: list[_Band]

    @staticmethod
    def of(hop: int, size: int, window: Floats, filters: Floats, device: torch.device) -> "Kernel":
        weights = torch.tensor(window, dtype=torch.float32, device=device)
        return Kernel(hop, len(window), size, weights, _bands(filters, device))

    def energies(
        self,
        signal: Tensor,
        out: Tensor,
        *,
        offsets: Tensor | None = None,
        firsts: Tensor | None = None,
        power: float = 2,
        epsilon: float = 0,
    ) -> None:
        """Fills `out`, which is (frames, bins), from the first frames of `signal`.

        A frame's first sample is replaced by its item of `firsts`, and it loses its constant in `offsets`. The filters
        get (magnitude ** 2 + epsilon) ** (power / 2).
        """
        width = self.width
        total = len(out)
        step = _CPU_FRAMES if signal.is_cpu else _DEVICE_FRAMES
        frames = signal.unfold(0, width, self.hop)
        padded = signal.new_empty(min(step, total), self.size)
        padded[:, width:] = 0
        for low in range(0, total, step):
            count = min(step, total - low)
            rows = slice(low, low + count)
            windowed = torch.mul(frames[rows], self.window, out=padded[:count, :width])
            if firsts is not None:
                windowed[:, 0] = firsts[rows] * self.window[0]
            if offsets is not None:
                windowed.addcmul_(offsets[rows, None], self.window, value=-1)
            squares = torch.view_as_real(torch.fft.rfft(padded[:count])).square_()
            spectra = squares[..., 0] + squares[..., 1]
            if epsilon:
                spectra.add_(epsilon)
            if power != 2:
                spectra.pow_(power / 2)
            for band in self.bands:
                torch.mm(spectra[:, band.frequencies], band.weights, out=out[rows, band.bins])


def checked_lens(audio: Tensor, lens: Tensor | None) -> Tensor:
    """For the functions that take a padded batch."""
    if audio.ndim != 2:
        raise OptionError(f"Expected mono audio of shape (B, T), not {tuple(audio.shape)}. Use sb.Audio(channels=1).")
    if lens is None:
        return torch.full((len(audio),), audio.shape[1], device=audio.device)
    return lens.to(audio.device)
