"""Loader states, from mutated data to the first batches after them."""

import functools
import itertools
import json
import logging
import tempfile

import numpy as np

import streambatch as sb
from scripts.fuzz.leaves import mutated
from streambatch.loading.dataset import BatchDataset
from streambatch.loading.loader import Loader

RULES = [sb.limits.Buckets([(9, 5), (40, 2)]), sb.limits.TotalFrames(90), sb.limits.Bins(99), sb.limits.Padding(50)]
OPTIONS = ({}, {"epoch_steps": 5}, {"stream": True}, {"weights": (1, 2)})


@functools.cache
def shards():
    folder = tempfile.mkdtemp()
    sb.write(({"x": np.ones(n % 30 + 1)} for n in range(60)), folder)
    return folder


def dataset_of(options, **limits):
    options = {"max_frames": 80, "buffer_bytes": 4000, "threads": 1, **options, **limits}
    sources = [sb.Source(shards(), weight) for weight in options.pop("weights", ())]
    return BatchDataset(sources or shards(), **options)


@functools.cache
def kept_dataset(number):
    return dataset_of(OPTIONS[number])


@functools.cache
def sound_states():
    return list(_sound_states())


def _sound_states():
    for number, options in enumerate(OPTIONS):
        state = None
        for limits in ({}, {"limits": RULES}, {"max_cuts": 3}):
            loader = Loader(dataset_of(options, **limits))
            if state:
                loader.load_state_dict(state)
            next(iter(loader))
            state = loader.state_dict()
            yield number, state
        batches = iter(dataset_of(options))
        next(batches)
        yield number, batches.state_dict()


def seeds():
    logging.disable(logging.WARNING)
    return [bytes([number, 1, 0, 3]) for number in range(len(sound_states()))]


def parse(data):
    if not data:
        return
    number, state = sound_states()[data[0] % len(sound_states())]
    state = mutated(state, data[1:])
    dataset = kept_dataset(number)
    dataset.set_epoch(0)
    if len(data) % 2:  # As torchdata does for each worker.
        batches = iter(dataset)
        batches.load_state_dict(state)
        list(itertools.islice(batches, 2))
        return
    loader = Loader(dataset)
    loader.load_state_dict(state)
    list(itertools.islice(loader, 2))
    json.dumps(loader.state_dict())
