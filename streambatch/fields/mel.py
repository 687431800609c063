"""Log-mel features in torch. Fields run them on one waveform at a time; `fbank` and `whisper_fbank` run on batches."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from streambatch.arrays import Ints
from streambatch.errors import OptionError

LOG_EPSILON = math.log(1e-10)
WHISPER_RATE, WHISPER_HOP = 16_000, 160

_PREEMPHASIS = 0.97
_CPU_FRAMES = 512  # Frames transformed at once, so that their spectra stay in the CPU cache.


def _triangles(at: Ints, corners: Ints) -> Ints:
    rising = (at - corners[:-2, None]) / np.diff(corners)[:-1, None]
    falling = (corners[2:, None] - at) / np.diff(corners)[1:, None]
    return np.asarray(np.minimum(rising, falling).clip(0))


@dataclass(frozen=True)
class _Filters:
    hop: int
    size: int  # Of the FFT.
    window: Tensor
    bands: list[tuple[slice, slice, Tensor]]  # The mel matrix is mostly zeros, so it is applied in dense blocks.

    @staticmethod
    def of(hop: int, size: int, window: Ints, mel: Ints, device: torch.device) -> "_Filters":
        bands = []
        for low in range(0, len(mel), 16):
            used = np.flatnonzero(mel[low : low + 16].any(axis=0))
            columns = slice(used[0], used[-1] + 1) if len(used) else slice(0, 1)
            block = torch.tensor(mel[low : low + 16, columns].T.copy(), dtype=torch.float32, device=device)
            bands.append((slice(low, low + 16), columns, block))
        return _Filters(hop, size, torch.tensor(window, dtype=torch.float32, device=device), bands)

    def energies(self, signal: Tensor, out: Tensor, offsets: Tensor | None = None) -> None:
        """Fills `out` with the mel energies of the first frames of `signal`, each less its constant in `offsets`."""
        width, step = len(self.window), _CPU_FRAMES if signal.is_cpu else 1 << 16
        frames = signal.unfold(0, width, self.hop)
        padded = signal.new_empty(min(step, len(out)), self.size)
        padded[:, width:] = 0
        for low in range(0, len(out), step):
            count = min(step, len(out) - low)
            windowed = torch.mul(frames[low : low + count], self.window, out=padded[:count, :width])
            if offsets is not None:
                windowed.addcmul_(offsets[low : low + count, None], self.window, value=-1)
            squares = torch.view_as_real(torch.fft.rfft(padded[:count])).square_()
            power = squares[..., 0] + squares[..., 1]
            for bins, columns, block in self.bands:
                torch.mm(power[:, columns], block, out=out[low : low + count, bins])


@functools.lru_cache(16)
def _kaldi(rate: int, bins: int, device: torch.device) -> _Filters:
    def mel(hertz: Ints) -> Ints:
        return np.asarray(1127 * np.log1p(hertz / 700))

    width = rate // 40
    if rate < 1000:
        raise OptionError(f"Log-mel features need audio of at least 1000 Hz, not {rate}. Give the field a rate=.")
    size = 1 << (width - 1).bit_length()
    low, high = mel(np.array([20, rate / 2 - 400])).tolist()
    corners = np.linspace(low, high, bins + 2)
    weights = _triangles(mel(np.arange(size // 2 + 1) * rate / size), corners)
    return _Filters.of(kaldi_hop(rate), size, np.hanning(width) ** 0.85, weights, device)


def kaldi_hop(rate: float) -> int:
    return max(int(rate) // 100, 1)


def kaldi_margin(rate: int) -> tuple[int, int]:
    """The samples that a frame reaches before its hop (one more, for pre-emphasis) and after it."""
    before = (rate // 40 - kaldi_hop(rate)) // 2
    return before + 1, rate // 40 - kaldi_hop(rate) - before


def mirrored(at: Ints, length: int) -> Ints:
    """Positions folded into [0, length), repeating the edge sample."""
    at = at % (2 * length)
    return np.asarray(np.minimum(at, 2 * length - 1 - at))


def kaldi_frames(signal: Tensor, rate: int, out: Tensor) -> None:
    """Fills `out`, (frames, bins), from a signal that already has its margins."""
    filters = _kaldi(rate, out.shape[1], signal.device)
    # The window is 0 at a frame's first sample, so the whole signal can be pre-emphasised at once.
    emphasised = torch.sub(signal[1:], signal[:-1], alpha=_PREEMPHASIS)
    means = signal[1:].unfold(0, len(filters.window), filters.hop).sum(1)
    filters.energies(emphasised, out, means.mul_((1 - _PREEMPHASIS) / len(filters.window)))
    out.clamp_(min=2.0**-23).log_()


def _rows(audio: Tensor, lens: Tensor | None) -> Tensor:
    if audio.ndim != 2:
        raise OptionError(f"Expected mono audio of shape (B, T), not {tuple(audio.shape)}. Use sb.Audio(channels=1).")
    return torch.full((len(audio),), audio.shape[1], device=audio.device) if lens is None else lens.to(audio.device)


def fbank(audio: Tensor, lens: Tensor | None = None, *, rate: int = 16_000, bins: int = 80) -> tuple[Tensor, Tensor]:
    """What `sb.Fbank` gives, (B, T, bins) and lengths, from right-padded audio (B, samples) on any device."""
    lens, hop, (before, after) = _rows(audio, lens), kaldi_hop(rate), kaldi_margin(rate)
    frames, spare = (audio.shape[1] + hop // 2) // hop, -(-(before + after) // hop)
    # The rows are laid end to end, each mirrored at its own ends, and the frames between them are dropped.
    period = lens.clamp(min=1)[:, None] * 2
    at = (torch.arange((frames + spare) * hop, device=audio.device) - before) % period
    out = audio.new_empty(len(audio), frames + spare, bins, dtype=torch.float32)
    if frames and len(audio):
        with torch.autocast(audio.device.type, enabled=False):
            signal = audio.float().gather(1, torch.minimum(at, period - 1 - at))
            kaldi_frames(signal.view(-1), rate, out.view(-1, bins)[:-spare])
    lens = (lens + hop // 2) // hop
    padding = torch.arange(frames, device=audio.device) >= lens[:, None]
    return out[:, :frames].masked_fill(padding[..., None], LOG_EPSILON), lens


@functools.lru_cache(4)
def _whisper(bins: int, device: torch.device) -> _Filters:
    # Slaney's scale: linear up to 1 kHz, which is 15 mels, and logarithmic above.
    mels = np.linspace(0, 15 + 27 * math.log(8) / math.log(6.4), bins + 2)
    corners = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    weights = _triangles(np.arange(201) * 40.0, corners) * 2 / (corners[2:] - corners[:-2])[:, None]
    return _Filters.of(WHISPER_HOP, 400, np.hanning(401)[:-1], weights, device)


def whisper_fbank(
    audio: Tensor, lens: Tensor | None = None, *, bins: int = 80, frames: int = 3000
) -> tuple[Tensor, Tensor]:
    """Whisper's features, (B, bins, T) and lengths, from zero-padded 16 kHz audio. T is at least `frames`."""
    lens, heard = _rows(audio, lens), -(-audio.shape[1] // WHISPER_HOP)
    frames = max(frames, heard, 2)
    heard = min(heard + 2, frames)  # Later frames hear only zeros.
    with torch.autocast(audio.device.type, enabled=False):
        signal = torch.nn.functional.pad(audio.float(), (0, min(heard + 2, frames) * WHISPER_HOP - audio.shape[1]))
        signal = torch.nn.functional.pad(signal, (200, 280), mode="reflect")[:, : (heard + 3) * WHISPER_HOP]
        out = signal.new_empty(len(audio), heard + 3, bins)
        _whisper(bins, audio.device).energies(signal.reshape(-1), out.view(-1, bins)[:-3])
    level = out[:, :heard].clamp(min=1e-10).log10_()
    floor = (level.amax(dim=(1, 2), keepdim=True) - 8).clamp(min=-10)
    features = torch.cat([torch.maximum(level, floor), floor.expand(-1, frames - heard, bins)], dim=1)
    return features.add_(4).div_(4).transpose(1, 2), -(-lens // WHISPER_HOP)
