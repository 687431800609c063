"""Trains a model to separate two speakers, on mixtures that are drawn anew in each epoch.

python scripts/train_separation.py WORK
"""

import digits
import numpy as np
import torch
from torch import nn

import streambatch as sb

CROP = 3200  # Samples.
WINDOW = 256
HOP = 128
BINS = WINDOW // 2 + 1


def interfere(own, other, rng):
    """The other voice, within 2.5 dB of the row's own. It is looped or cut, so that the two overlap throughout."""
    other = np.resize(other, len(own))
    gain = 10 ** (rng.uniform(-2.5, 2.5) / 20)
    return other * gain * own.std() / other.std()


class Separator(nn.Module):
    """(B, T) mixtures to (B, 2, T) voices, by sharing out each bin of the spectrogram."""

    def __init__(self):
        super().__init__()
        self.window = torch.hann_window(WINDOW)
        self.first = nn.Conv1d(BINS, 128, 3, padding=1)
        self.blocks = nn.ModuleList(nn.Conv1d(128, 128, 3, padding=step, dilation=step) for step in (1, 2, 4))
        self.out = nn.Conv1d(128, BINS, 1)

    def forward(self, mixture):
        spectrum = torch.stft(mixture, WINDOW, HOP, window=self.window, return_complex=True)
        magnitude = spectrum.abs()
        states = self.first(torch.log1p(magnitude / magnitude.mean((1, 2), keepdim=True)))
        for block in self.blocks:
            states = states + block(nn.functional.gelu(states))
        mask = self.out(states).sigmoid()
        voice = torch.istft(spectrum * mask, WINDOW, HOP, window=self.window, length=mixture.shape[1])
        return torch.stack([voice, mixture - voice], 1)


def si_sdr(estimates, sources):
    """In dB, for each row, averaged over its voices."""
    scale = (estimates * sources).sum(2, keepdim=True) / sources.square().sum(2, keepdim=True)
    signal = (scale * sources).square().sum(2)
    error = (scale * sources - estimates).square().sum(2)
    return 10 * torch.log10((signal + 1e-8) / (error + 1e-8)).mean(1)


def improvement(model, batch):
    """The SI-SDR that each row gains over its mixture, in the better of the two orders of the outputs."""
    mixture = batch["mixture"]
    sources = torch.stack([batch["audio"], batch["other"]], 1)
    real = torch.arange(mixture.shape[1]) < batch["mixture_lens"][:, None]
    estimates = model(mixture) * real[:, None]
    best = torch.maximum(si_sdr(estimates, sources), si_sdr(estimates.flip(1), sources))
    return best - si_sdr(mixture[:, None], sources)


@torch.no_grad()
def evaluate(model, batches):
    return torch.cat([improvement(model, batch) for batch in batches])


def main():
    arguments = digits.parse(__doc__, epochs=20, workers=0)
    rival = sb.Partner(different="speaker")  # It comes from the row's own split, so no test recording is trained on.
    fields = {
        "audio": sb.Audio(),
        "other": sb.Derived(interfere, ["audio", rival.field(sb.Audio())], like="audio", random=True),
        "mixture": sb.Derived(np.add, ["audio", "other"], like="audio"),
    }
    loader = digits.loader(arguments, "train", fields, chunking=sb.RandomCrop(CROP))
    held_out = digits.loader(arguments, "test", fields)  # Unshuffled, so its mixtures are always the same.
    torch.manual_seed(0)
    model = Separator()
    untrained = evaluate(model, held_out)
    digits.train(arguments, model.parameters(), loader, lambda batch: -improvement(model, batch).mean(), 3e-3)
    gains = evaluate(model, held_out)
    print(f"SI-SDR improvement {gains.mean():.2f} dB on {len(gains)} mixtures (untrained {untrained.mean():.2f} dB)")


if __name__ == "__main__":
    main()
