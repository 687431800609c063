"""Seconds for an epoch of speech recipes, beside Lhotse with the same settings, at the best of 0 and 2 workers."""

import random
from functools import partial

import lhotse
import torch
from lhotse import dataset as ld
from lhotse.dataset.collation import collate_audio

import streambatch as sb
from scripts.benchmark.timing import epoch

COLUMNS = ("recipe", "Lhotse", "streambatch", "ratio")


class Steps(torch.utils.data.Dataset):
    def __init__(self, *steps):
        self.steps = steps

    def __getitem__(self, value):
        for step in self.steps:
            value = step(value)
        return value


def theirs(cuts, *steps):
    return ld.IterableDatasetWrapper(
        Steps(*steps),
        ld.DynamicBucketingSampler(
            cuts, max_duration=200, shuffle=True, buffer_size=1000, duration_bins=[6, 9, 12, 14, 16, 18]
        ),
    )


def race(peer, ours, *folders):
    peer, ours = (
        min(epoch(make, workers, *folders, repeats=repeats) for workers in (0, 2))
        for make, repeats in ((peer, 1), (ours, 2))
    )
    return peer, ours, f"{peer / ours:.1f}x"


def from_shar(folder):
    return lhotse.CutSet.from_shar(in_dir=folder, shuffle_shards=True, split_for_dataloading=True)


def features(corpora, augment):
    shar = corpora.shar("read")
    shards = corpora.audio("read")
    noise = corpora.audio("noise", "wav")
    steps = [ld.OnTheFlyFeatures(lhotse.Fbank())]
    if augment:
        masks = ld.SpecAugment()
        mix = ld.CutMix(corpora.cuts("noise", "wav"), pad_to_longest=False)
        steps = [ld.PerturbSpeed([0.9, 1.1], p=2 / 3), mix, *steps, lambda pair: (masks(pair[0]), pair[1])]
    transforms = [sb.Speed(), sb.Noise(noise), sb.SpecAugment()] if augment else []
    ours = partial(sb.BatchDataset, shards, {"x": sb.Fbank()}, max_duration=200, transforms=transforms)
    return race(lambda: theirs(from_shar(shar), *steps), ours, shar, shards)


def waveforms(corpora, shape, codec):
    shar = corpora.shar(shape, codec)
    shards = corpora.audio(shape, codec)
    ours = partial(sb.BatchDataset, shards, {"x": sb.Audio(rate=16_000)}, max_duration=200)
    steps = [lambda cuts: cuts.resample(16_000)] if shape == "lossy" else []
    return race(lambda: theirs(from_shar(shar), *steps, collate_audio), ours, shar, shards)


def crops(corpora, codec):
    whole = list(corpora.cuts("hours", codec))
    shards = corpora.audio("hours", codec)

    class Crops(torch.utils.data.Dataset):
        def __len__(self):
            return 20 * len(whole)

        def __getitem__(self, step):
            return collate_audio(
                lhotse.CutSet.from_cuts(
                    random.choice(whole).truncate(offset=random.randrange(3570), duration=30) for _ in range(6)
                )
            )

    ours = partial(sb.BatchDataset, shards, {"x": sb.Audio()}, max_cuts=6, chunking=sb.RandomCrop(480_000, 120))
    return race(Crops, ours, shards, corpora.files("hours", codec))


def rows(corpora):
    yield "FLAC to fbank", partial(features, corpora, False)
    yield "FLAC, speed, noise, fbank, SpecAugment", partial(features, corpora, True)
    yield "30 s crops of hour-long FLAC", partial(crops, corpora, "flac")
    yield "30 s crops of hour-long WAV", partial(crops, corpora, "wav")
    yield "MP3, 48 to 16 kHz", partial(waveforms, corpora, "lossy", "mp3")
    yield "Opus, 48 to 16 kHz", partial(waveforms, corpora, "lossy", "opus")
    yield "one-second WAV clips", partial(waveforms, corpora, "clips", "wav")
