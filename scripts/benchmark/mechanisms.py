"""Seconds for an epoch with reverb, partners and derived fields, beside Lhotse's counterparts.

Each side reads the same audio at 200 s a batch, and has the best of 0 and 2 workers. For text prompts, Lhotse's dataset
builds the ids of each cut and pads them, as recipes do.
"""

import random
from functools import partial

import lhotse
import numpy as np
import soundfile
import torch
from lhotse import dataset as ld
from lhotse.dataset.collation import collate_audio, collate_vectors

import streambatch as sb
from scripts.benchmark.speech import from_shar, race, theirs

COLUMNS = ("mechanism", "Lhotse", "streambatch", "ratio")

RATE = 16_000
RESPONSES = 50
RESPONSE_SAMPLES = 8000
SAMPLES_OF_A_TOKEN = 1280


def responses(corpora):
    """A folder of decaying noise bursts."""

    def make(out):
        rng = np.random.default_rng(corpora.seed)
        decay = np.exp(-np.linspace(0, 8, RESPONSE_SAMPLES))
        for number in range(RESPONSES):
            soundfile.write(out / f"{number}.wav", 0.1 * rng.normal(size=RESPONSE_SAMPLES) * decay, RATE)

    return corpora.made("responses", make)


def against(corpora, steps, fields, transforms=(), shape="read", codec="flac"):
    shar = corpora.shar(shape, codec)
    shards = corpora.audio(shape, codec)
    ours = partial(sb.BatchDataset, shards, fields, max_duration=200, transforms=transforms)
    return race(lambda: theirs(from_shar(shar), *steps), ours, shar, shards)


def reverb(corpora):
    folder = responses(corpora)
    recordings = [lhotse.Recording.from_file(path) for path in sorted(folder.glob("*.wav"))]
    steps = [ld.ReverbWithImpulseResponse(recordings, p=1), collate_audio]
    return against(corpora, steps, {"x": sb.Audio()}, [sb.Reverb(folder, p=1)])


def noise(corpora):
    steps = [ld.CutMix(corpora.cuts("noise", "wav"), p=1, pad_to_longest=False), collate_audio]
    return against(corpora, steps, {"x": sb.Audio()}, [sb.Noise(corpora.audio("noise", "wav"), p=1)])


def add(own, other):
    own[: len(other)] += other[: len(own)]
    return own


def mixing(corpora):
    """Lhotse's partners come from loose files, since Shar has no random access."""
    others = list(corpora.cuts("read"))

    def mix(cuts):
        return lhotse.CutSet.from_cuts(cut.mix(random.choice(others).truncate(duration=cut.duration)) for cut in cuts)

    audio = sb.Audio()
    mixture = sb.Derived(add, [audio, sb.Partner().field(sb.Audio())], like=audio)
    return against(corpora, [mix, collate_audio], {"x": mixture})


def voice_prompts(corpora):
    others = list(corpora.cuts("read"))

    def with_prompts(cuts):
        prompts = lhotse.CutSet.from_cuts(random.choice(others) for _ in cuts)
        return *collate_audio(cuts), *collate_audio(prompts)

    return against(corpora, [with_prompts], {"x": sb.Audio(), "prompt": sb.Partner().field(sb.Audio())})


def prompt(text, samples):
    return [1, *[2] * (samples // SAMPLES_OF_A_TOKEN), *text.encode()]


def text_prompts(corpora, shape, codec):
    def with_prompts(cuts):
        ids = [torch.tensor(prompt(cut.id, cut.num_samples)) for cut in cuts]
        return *collate_audio(cuts), collate_vectors(ids, padding_value=0)

    fields = {"x": sb.Audio(), "ids": sb.Derived(prompt, ["key", "x_lens"])}
    return against(corpora, [with_prompts], fields, shape=shape, codec=codec)


def rows(corpora):
    yield "reverb", partial(reverb, corpora)
    yield "noise", partial(noise, corpora)
    yield "dynamic mixing", partial(mixing, corpora)
    yield "voice prompts", partial(voice_prompts, corpora)
    yield "text prompts", partial(text_prompts, corpora, "read", "flac")
    yield "text prompts, one-second WAV clips", partial(text_prompts, corpora, "clips", "wav")
