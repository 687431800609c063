"""Trains a frame classifier on chunks, with labels at a quarter of the frame rate, as a RETURNN hybrid set-up does.

python scripts/train_frames.py WORK
"""

import digits
import numpy as np
import torch
from torch import nn

import streambatch as sb

SILENCE = 10
IGNORE = -100


def recordings(arguments, split):
    """Digits joined into longer recordings, with a label for every four frames."""
    for batch in digits.loader(
        arguments, split, {"audio": sb.Audio(), "digit": sb.Value()}, ordering="random", max_duration=10
    ):
        audio = []
        labels = []
        for wave, length, digit in zip(
            batch["audio"], batch["audio_lens"].tolist(), batch["digit"].tolist(), strict=True
        ):
            count = length // 320
            audio += [wave[: count * 320], torch.randn(5 * 320) * 1e-3]
            labels += [digit] * count + [SILENCE] * 5
        yield {
            "data": sb.fbank(torch.cat(audio)[None], rate=digits.RATE, bins=digits.BINS)[0][0],
            "classes": np.array(labels),
        }


def main():
    arguments = digits.parse(__doc__, epochs=6, workers=0)
    torch.manual_seed(0)
    loaders = {}
    for split, chunking in (("train", "200:100"), ("test", 200)):
        if not (arguments.work / split).exists():
            sb.write(recordings(arguments, split), arguments.work / split, rates={"data": 100, "classes": 25})
        fields = {"data": sb.Array(), "classes": sb.Array(pad_value=IGNORE)}
        dataset = sb.BatchDataset(arguments.work / split, fields, chunking=chunking, max_frames=1000)
        loaders[split] = sb.Loader(dataset, num_workers=arguments.workers)
    encoder = digits.Encoder(stride=4)
    out = nn.Linear(64, 11)
    optimizer = torch.optim.AdamW([*encoder.parameters(), *out.parameters()], 2e-3)
    for epoch in range(arguments.epochs):
        total = 0
        for batch in loaders["train"]:
            loss = nn.functional.cross_entropy(
                out(encoder(batch["data"], batch["data_lens"])).transpose(1, 2), batch["classes"]
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch} loss {total / len(loaders['train']):.3f}")
    right = [
        (out(encoder(b["data"], b["data_lens"])).argmax(2) == b["classes"])[b["classes"] != IGNORE]
        for b in loaders["test"]
    ]
    digits.report([torch.cat(right).sum(), sum(map(len, right))])


if __name__ == "__main__":
    main()
