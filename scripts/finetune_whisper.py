"""Transcribes Parquet shards with Whisper, through streambatch's features and through its own, then fine-tunes it.

python scripts/finetune_whisper.py WORK --data LibriSpeech/test-clean
"""

import argparse
import itertools
from pathlib import Path

import digits
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import streambatch as sb
from streambatch.cli.main import main as streambatch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the shards")
    parser.add_argument("--data", help="a corpus with transcripts (default: generated tones)")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()
    if not (shards := arguments.work / "shards").exists():
        if arguments.data:
            streambatch(["convert", arguments.data, str(shards), "--format", "parquet"])
        else:
            sb.write(digits.generated(4), shards, format="parquet")
    processor = WhisperProcessor.from_pretrained(arguments.model, language="en", task="transcribe")
    model = WhisperForConditionalGeneration.from_pretrained(arguments.model)
    fields = {
        "features": sb.WhisperFbank("audio", bins=model.config.num_mel_bins),
        "audio": sb.Audio(rate=16_000),
        "labels": sb.Tokens("text", processor.tokenizer, pad_value=-100),
    }
    dataset = sb.BatchDataset(shards, fields, max_cuts=2, where=lambda table: table["duration"] <= 30)

    def transcribe(features):
        return processor.batch_decode(
            model.generate(features, language="en", max_new_tokens=80), skip_special_tokens=True
        )

    same = []
    for batch in itertools.islice(dataset, 8):
        waves = [row[:length].numpy() for row, length in zip(batch["audio"], batch["audio_lens"], strict=True)]
        theirs = transcribe(processor(waves, sampling_rate=16_000, return_tensors="pt").input_features)
        for key, text, other in zip(batch["keys"], transcribe(batch["features"]), theirs, strict=True):
            same.append(text == other)
            print(key, text)
    print(f"same text for {sum(same)} of {len(same)}")
    loader = sb.Loader(dataset)
    optimizer = torch.optim.AdamW(model.train().parameters(), 2e-5)
    for step, batch in enumerate(
        itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), arguments.steps)
    ):
        loss = model(
            batch["features"], labels=batch["labels"][:, 1:].contiguous()
        ).loss  # The model adds the first token.
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
