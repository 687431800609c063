"""Reads a corpus in place and converted, and requires the same of both."""

import tempfile

import numpy as np
import torch

import streambatch as sb
from streambatch.convert.corpus import convert
from streambatch.manifests.options import Intake
from tests.corpora import encoded, signal


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def clip(path, samples=8000, seed=0, *, rate=8000, channels=1):
    """Writes noise as WAV or FLAC, and returns it as a batch's row would hold it."""
    sound = signal(samples, seed, channels=channels)
    put(path, encoded(sound, rate, "FLAC" if path.suffix == ".flac" else "WAV"))
    return sound.T


def _plain(value):
    if isinstance(value, torch.Tensor):
        return value.numpy() if value.ndim else value.item()
    return value


def examples(source, fields=None, **options):
    """Every example's values by key, in order."""
    found = {}
    for batch in sb.BatchDataset(source, fields, max_cuts=1, ordering="stored", shuffle=False, **options):
        (key,) = batch["keys"]
        assert key not in found
        names = [name for name in batch if name not in ("keys", "repeated") and not name.endswith("_lens")]
        found[key] = {name: _plain(batch[name][0]) for name in names}
    return found


def both(source, *, shard_format="tar", **options):
    """The examples by key. `options` are those of a Source."""
    in_place = examples(sb.Source(source, **options))
    with tempfile.TemporaryDirectory() as out:
        sources = source if isinstance(source, list) else [source]
        convert(sources, out, intake=Intake.of(**options), format=shard_format, seed=None, jobs=1)
        converted = examples(out)
    assert list(converted) == list(in_place)
    np.testing.assert_equal(converted, in_place)
    return in_place


def column(rows, name):
    return [row[name] for row in rows.values()]
