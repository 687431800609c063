"""Small corpora whose every value can be worked out from its key."""

import io
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import soundfile
from torch.utils.data import DataLoader

import streambatch as sb

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"


def frames(key, length, width=3):
    return (int(key[1:]) * 10_000 + np.arange(length * width, dtype=np.float32)).reshape(length, width)


def feature_examples(lengths, width=3):
    for number, length in enumerate(lengths):
        key = f"u{number}"
        yield {
            "key": key,
            "x": frames(key, length, width),
            "y": np.arange(length, dtype=np.int32) + number,
            "text": f"text {number}",
            "n": number,
        }


def write_features(folder, lengths, width=3, **options):
    sb.write(feature_examples(lengths, width), folder, **{"shard_examples": 25, **options})
    return str(folder)


def some_lengths(count, seed=0, low=1, high=60):
    return np.random.default_rng(seed).integers(low, high, count).tolist()


def check_rows(batch, width=3):
    """Each row holds its example's frames, and then zeros."""
    starts = batch["starts"].tolist() if "starts" in batch else [0] * len(batch["keys"])
    for key, row, length, start in zip(
        batch["keys"], batch["x"].numpy(), batch["x_lens"].tolist(), starts, strict=True
    ):
        np.testing.assert_array_equal(row[:length], frames(key, start + length, width)[start:])
        assert not row[length:].any()


def keys_of(batches):
    return [batch["keys"] for batch in batches]


def seen(batches):
    return Counter(
        key
        for batch in batches
        for key, again in zip(batch["keys"], batch["repeated"].tolist(), strict=True)
        if not again
    )


def once(count):
    return Counter(f"u{number}" for number in range(count))


def load(dataset, workers=0, **options):
    return list(DataLoader(dataset, batch_size=None, num_workers=workers, **options))


def same_batches(ones, others):
    assert len(ones) == len(others)
    for one, other in zip(ones, others, strict=True):
        assert one.keys() == other.keys()
        for name, value in one.items():
            assert value.equal(other[name]) if hasattr(value, "equal") else value == other[name], name


def signal(samples, seed=0, channels=1):
    """Noise on the 16-bit grid, so that FLAC and WAV hold it exactly."""
    values = np.random.default_rng(seed).integers(-6000, 6000, (samples, channels)) / np.float32(32768)
    return (values[:, 0] if channels == 1 else values).astype(np.float32)


def tone(hertz, samples, rate=16_000):
    return (0.4 * np.sin(2 * np.pi * hertz * np.arange(samples) / rate)).astype(np.float32)


def encoded(samples, rate=16_000, format="FLAC", subtype=None):
    out = io.BytesIO()
    soundfile.write(out, samples, rate, subtype, format=format)
    return out.getvalue()


def write_audio(folder, lengths, rate=16_000, codec="FLAC", **options):
    sb.write(
        (
            {"key": f"u{n}", "audio": encoded(signal(length, n), rate, codec), "text": f"text {n}"}
            for n, length in enumerate(lengths)
        ),
        folder,
        **options,
    )
    return str(folder)


def npy(array):
    out = io.BytesIO()
    np.save(out, array)
    return out.getvalue()


def pack(path, members, mode="w", **options):
    """A tar made by tarfile, with no index."""
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, mode, **options) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return str(path)


def tensor(recorded):
    return np.array(recorded["data"], recorded["dtype"]).reshape(recorded["shape"])


def assert_recorded(got, wanted):
    """Compares a result with a recorded case's."""
    if isinstance(wanted, dict) and "dtype" in wanted:
        assert np.asarray(got).dtype == wanted["dtype"]
        np.testing.assert_allclose(np.asarray(got), tensor(wanted), atol=1e-5, strict=True)
    elif isinstance(wanted, dict):
        for name, value in wanted.items():
            assert_recorded(got[name], value)
    else:
        assert got == wanted
