"""What the training examples share: spoken digits as shards, a small classifier, and its evaluation."""

import argparse
import gc
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from filelock import FileLock
from torch import nn

import streambatch as sb
from streambatch.cli.main import main as streambatch

RATE = 8000
BINS = 40
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def parse(description, epochs, **extra):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("work", type=Path, help="a folder for shards and checkpoints; an earlier run there is resumed")
    parser.add_argument("--data", help="the Free Spoken Digit Dataset's metadata.csv (default: generated tones)")
    for name, default in {"epochs": epochs, "workers": 1, **extra}.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    return parser.parse_args()


def generated(count=400):
    """Stand-ins for speech: each digit is its own glide between two pitches, and each speaker hums a note below it."""
    rng = np.random.default_rng(0)
    for number in range(count):
        digit = number % 10
        speaker = number // 10 % 5
        samples = int(rng.integers(2400, 6000))
        pitch = np.linspace(300 + 250 * digit, 2800 - 600 * (digit % 4), samples) * rng.uniform(0.97, 1.03)
        wave = 0.3 * np.hanning(samples) * np.sin(2 * np.pi * pitch.cumsum() / RATE) + rng.normal(0, 0.003, samples)
        wave += 0.1 * np.hanning(samples) * np.sin(2 * np.pi * (80 + 40 * speaker) * np.arange(samples) / RATE)
        yield {
            "key": f"{digit}_{number}",
            "audio": (wave, RATE),
            "text": WORDS[digit],
            "digit": digit,
            "speaker": f"s{speaker}",
            "split": "test" if number // 10 % 4 == 0 else "train",
        }


def shards(arguments):
    """Made by whichever rank comes first."""
    folder = arguments.work / "shards"
    arguments.work.mkdir(parents=True, exist_ok=True)
    with FileLock(arguments.work / "lock"):
        if not folder.exists():
            streambatch(["convert", arguments.data, str(folder)]) if arguments.data else sb.write(generated(), folder)
    return folder


def loader(arguments, split, fields=None, **options):
    dataset = sb.BatchDataset(
        shards(arguments),
        fields or {"features": sb.Fbank("audio", bins=BINS, pad_value=0), "digit": sb.Value()},
        where=lambda table: table["split"] == split,
        **{"max_duration": 5, "shuffle": split == "train", **options},
    )
    return sb.Loader(dataset, num_workers=arguments.workers)


class Encoder(nn.Module):
    """(B, T, BINS) log-mel to (B, T / stride, 64)."""

    def __init__(self, stride=2):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(BINS, 64, 5, stride, 2))
        for dilation in (1, 2, 4):
            self.layers.extend([nn.GELU(), nn.Conv1d(64, 64, 5, padding=2 * dilation, dilation=dilation)])

    def forward(self, features, lens):
        real = (torch.arange(features.shape[1], device=lens.device) < lens[:, None])[..., None]
        centred = (features - (features * real).sum(1, keepdim=True) / lens[:, None, None]) * real / 2
        return nn.functional.layer_norm(self.layers(centred.transpose(1, 2)).transpose(1, 2), (64,))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = Encoder()
        self.out = nn.Linear(64, 10)

    def forward(self, batch):
        states = self.encoder(batch["features"], batch["features_lens"])
        padding = torch.arange(states.shape[1], device=states.device) * 2 >= batch["features_lens"][:, None]
        return self.out(states.masked_fill(padding[..., None], -99).amax(1))


def loss(logits, batch):
    """Rows that are repeated only to fill a step count for nothing."""
    return (nn.functional.cross_entropy(logits, batch["digit"], reduction="none") * ~batch["repeated"]).mean()


def score(logits, batch):
    """Right answers and examples."""
    return torch.stack([((logits.argmax(1) == batch["digit"]) & ~batch["repeated"]).sum(), (~batch["repeated"]).sum()])


@torch.no_grad()
def evaluate(model, batches):
    device = next(model.parameters()).device
    totals = sum(score(model(on_device), on_device) for on_device in (batch.to(device) for batch in batches))
    if dist.is_initialized():
        dist.all_reduce(totals)
    report(totals)


def leave_group():
    """A Gloo thread that still lets go of a tensor while Python exits aborts the process.

    Call it once the model is gone. A DDP model that outlives the group waits for that thread with the GIL held, while
    the thread waits for the GIL.
    """
    if dist.is_initialized():
        gc.collect()
        dist.barrier()
        dist.destroy_process_group()


def report(totals):
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"accuracy {totals[0] / totals[1]:.3f} on {int(totals[1])} examples", flush=True)


def note(arguments, epoch, step, batch):
    """Keeps a list of what was trained on, so that a resumed run can be checked."""
    keys = [key for key, again in zip(batch["keys"], batch["repeated"].tolist(), strict=True) if not again]
    with (arguments.work / f"seen-{os.environ.get('RANK', os.environ.get('LOCAL_RANK', 0))}.txt").open("a") as file:
        print(epoch, step, *keys, file=file)


def train(arguments, parameters, loader, loss_of, peak_rate):
    """AdamW under a one-cycle schedule. `loss_of` takes a batch."""
    optimizer = torch.optim.AdamW(parameters)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, peak_rate, total_steps=arguments.epochs * len(loader))
    for epoch in range(arguments.epochs):
        total = 0
        for batch in loader:
            batch_loss = loss_of(batch)
            optimizer.zero_grad()
            batch_loss.backward()
            optimizer.step()
            schedule.step()
            total += batch_loss.item()
        print(f"epoch {epoch} loss {total / len(loader):.3f}")
