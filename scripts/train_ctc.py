"""Trains a CTC model to spell spoken digits, with speed perturbation, noise, filter banks and SpecAugment.

python scripts/train_ctc.py WORK
"""

import itertools

import digits
import numpy as np
import torch
from torch import nn

import streambatch as sb
from streambatch.collate import TokenCollater


def main():
    arguments = digits.parse(__doc__, epochs=16, workers=0)
    if not (noise := arguments.work / "noise").exists():
        sb.write(
            ({"audio": (np.random.default_rng(seed).normal(0, 0.1, 9000), digits.RATE)} for seed in range(9)), noise
        )
    letters = TokenCollater(digits.WORDS, add_bos=False, add_eos=False)  # Id 0, its padding, serves as the blank.
    fields = {"features": sb.Fbank("audio", bins=digits.BINS), "tokens": sb.Tokens("text", letters), "text": sb.Text()}
    recipe = [sb.Speed(), sb.Noise(noise, snr=(15, 30)), sb.SpecAugment(5, 1, 6, 1, 5)]
    loader = digits.loader(arguments, "train", fields, transforms=recipe)
    torch.manual_seed(0)
    encoder = digits.Encoder()
    out = nn.Linear(64, len(letters))

    def scores(batch):
        return out(encoder(batch["features"], batch["features_lens"])).log_softmax(2), (batch["features_lens"] + 1) // 2

    def loss(batch):
        logs, lens = scores(batch)
        return nn.functional.ctc_loss(
            logs.transpose(0, 1), batch["tokens"], lens, batch["tokens_lens"], zero_infinity=True
        )

    digits.train(arguments, [*encoder.parameters(), *out.parameters()], loader, loss, 4e-3)
    right = []
    for batch in digits.loader(arguments, "test", fields):
        for logs, length, text in zip(*scores(batch), batch["text"], strict=True):
            spelt = (
                letters.idx2token[token] for token, _ in itertools.groupby(logs[:length].argmax(1).tolist()) if token
            )
            right.append("".join(spelt) == text)
    digits.report([sum(right), len(right)])


if __name__ == "__main__":
    main()
