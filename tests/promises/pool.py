"""Small written corpora, with everything that is in them kept beside in memory.

Each example has a lead `x`, labels `y` that cover the same time at a lower rate, and a sequence `z` of its own length.
"""

import random
from dataclasses import dataclass

import numpy as np

import streambatch as sb
from tests.corpora import encoded, signal

LABEL_RATE = 50
LONGEST_LABELS = 30


@dataclass(frozen=True)
class Kind:
    name: str
    format: str
    count: int
    shard_examples: int
    hop: int = 2  # Frames of x for each of y.
    width: int = 2  # Numbers in a frame of x, unless it is audio.
    codec: str | None = None
    empty_rows: bool = False


KINDS = [
    Kind("tiny tar", "tar", 120, 25),
    Kind("tiny parquet", "parquet", 90, 40),
    Kind("gappy tar", "tar", 70, 9, empty_rows=True),
    Kind("gappy parquet", "parquet", 60, 25, empty_rows=True),
    Kind("wide tar", "tar", 60, 16, width=80),
    Kind("wide parquet", "parquet", 60, 35, width=80),
    Kind("wav tar", "tar", 50, 20, hop=160, codec="WAV"),
    Kind("flac tar", "tar", 50, 12, hop=160, codec="FLAC"),
    Kind("flac parquet", "parquet", 50, 30, hop=160, codec="FLAC"),
]
# Corpora whose frames are alike, so that one batch can hold them.
FAMILIES = [
    ["tiny tar", "tiny parquet", "gappy tar", "gappy parquet"],
    ["wide tar", "wide parquet"],
    ["wav tar", "flac tar", "flac parquet"],
]


@dataclass(frozen=True)
class Example:
    number: int
    arrays: dict

    @property
    def key(self):
        return f"u{self.number}"

    @property
    def text(self):
        return f"text {self.number}"

    @property
    def speaker(self):
        return f"s{self.number * self.number % 5}"

    @property
    def regions(self):
        """In labels. The last reaches past the end, and some examples have none."""
        middle = self.length("y") // 2
        return [(self.number % 2, middle), (middle + 1, self.length("y") + 2)] if self.number % 9 else []

    def length(self, name):
        return len(self.arrays[name])


@dataclass(frozen=True)
class Corpus:
    kind: Kind
    folder: str
    examples: list


def numbered(number, shape, dtype):
    """Values that tell their example and their place, and are never zero or negative."""
    return (number * 10_000 + 1 + np.arange(np.prod(shape))).reshape(shape).astype(dtype)


def make_example(kind, number, rng):
    length = rng.randint(1, LONGEST_LABELS * kind.hop)
    other_length = rng.randint(1, 12)
    if kind.empty_rows and number % 7 == 3:
        length = 0
    if kind.empty_rows and number % 5 == 3:
        other_length = 0
    lead = signal(length, number) if kind.codec else numbered(number, (length, kind.width), np.float32)
    labels = numbered(number, (-(-length // kind.hop),), np.int32) + 5000
    return Example(number, {"x": lead, "y": labels, "z": numbered(number, (other_length,), np.int64) + 7000})


def write_corpus(kind, examples, folder):
    def stored(example):
        values = {"key": example.key, **example.arrays}
        values.update(text=example.text, speaker=example.speaker, n=example.number)
        values["regions"] = [{"start": low / LABEL_RATE, "end": high / LABEL_RATE} for low, high in example.regions]
        if kind.codec:
            values["x"] = encoded(values["x"], LABEL_RATE * kind.hop, kind.codec)
        return values

    rates = {"y": LABEL_RATE} if kind.codec else {"x": LABEL_RATE * kind.hop, "y": LABEL_RATE}
    sb.write(map(stored, examples), folder, format=kind.format, shard_examples=kind.shard_examples, rates=rates)
    return Corpus(kind, str(folder), examples)


def write_pool(folder):
    rng = random.Random(0)
    pool = {}
    first = 0
    for kind in KINDS:
        examples = [make_example(kind, first + at, rng) for at in range(kind.count)]
        pool[kind.name] = write_corpus(kind, examples, folder / kind.name.replace(" ", "-"))
        first += kind.count
    return pool
