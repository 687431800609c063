"""Trains speaker embeddings on P x K batches of crops, with reverberation or noise, and a contrastive loss.

python scripts/train_speakers.py WORK
"""

import digits
import numpy as np
import torch
from torch import nn

import streambatch as sb

P = 4  # Speakers in a batch.
K = 6  # Recordings of each.
CROP = 32  # Frames.
TEMPERATURE = 0.1


def hiss(folder, samples, decay):
    """Shards of white noise. If it dies away, it stands in for the impulse response of a room."""
    if not folder.exists():
        clips = np.random.default_rng(0).normal(0, 0.1, (9, samples)) * np.exp(-decay * np.arange(samples))
        sb.write(({"audio": (clip, digits.RATE)} for clip in clips), folder)
    return folder


class Embedder(nn.Module):
    """Unit vectors from log-mel. Unlike `digits.Encoder`, it keeps the mean spectrum, which says much about a voice."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(digits.BINS, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU())
        self.out = nn.Linear(128, 32)

    def forward(self, batch):
        lens = batch["features_lens"][:, None]
        states = self.layers(nn.functional.layer_norm(batch["features"], (digits.BINS,)))
        real = torch.arange(states.shape[1]) < lens
        mean = (states * real[..., None]).sum(1) / lens
        return nn.functional.normalize(self.out(mean))


def contrastive_loss(embeddings):
    """Each row should pick the other rows of its speaker. A speaker's K rows lie side by side."""
    speakers = torch.arange(P * K) // K
    itself = torch.eye(P * K, dtype=torch.bool)
    scores = embeddings @ embeddings.T / TEMPERATURE
    logs = scores.masked_fill(itself, -torch.inf).log_softmax(1)
    return -logs[(speakers[:, None] == speakers) & ~itself].mean()


@torch.no_grad()
def equal_error_rate(model, batches):
    """Every pair of recordings is a trial."""
    embeddings = torch.cat([model(batch) for batch in batches]).numpy()
    speakers = np.concatenate([batch["speaker"] for batch in batches])
    first, second = np.triu_indices(len(speakers), 1)
    scores = (embeddings @ embeddings.T)[first, second]
    same = (speakers[first] == speakers[second])[scores.argsort()]
    missed = same.cumsum() / same.sum()
    accepted = 1 - (~same).cumsum() / (~same).sum()
    return np.maximum(missed, accepted).min()


def main():
    arguments = digits.parse(__doc__, epochs=12, workers=0)
    reverb = sb.Reverb(hiss(arguments.work / "rooms", 800, decay=0.01), p=1)
    noise = sb.Noise(hiss(arguments.work / "noise", 9000, decay=0), snr=(15, 30), p=1)
    fields = {"features": sb.Fbank("audio", bins=digits.BINS), "speaker": sb.Text()}
    loader = digits.loader(
        arguments,
        "train",
        fields,
        chunking=sb.RandomCrop(CROP),
        transforms=[sb.OneOf([reverb, noise], p=0.6)],
        group_by="speaker",
        group_size=K,
        max_cuts=P * K,
        min_cuts=P * K,
        tail="drop",
        max_duration=None,  # Only the rows are limited.
    )
    held_out = list(digits.loader(arguments, "test", fields))
    torch.manual_seed(0)
    model = Embedder()
    untrained = equal_error_rate(model, held_out)
    digits.train(arguments, model.parameters(), loader, lambda batch: contrastive_loss(model(batch)), 3e-3)
    trained = equal_error_rate(model, held_out)
    count = sum(len(batch["keys"]) for batch in held_out)
    print(f"EER {trained:.3f} on all pairs of {count} recordings (untrained {untrained:.3f}, chance 0.5)")


if __name__ == "__main__":
    main()
