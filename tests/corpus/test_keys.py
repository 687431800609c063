"""Fetching examples by key."""

import os

import numpy as np
import pytest

import streambatch as sb
from streambatch.corpus import catalog


def write(folder, keys, first=0):
    rows = ({"key": key, "x": np.full(2, first + n)} for n, key in enumerate(keys))
    sb.write(rows, folder, shard_examples=7)
    return folder


@pytest.mark.parametrize("hashes_collide", [False, True])
def test_each_key_gives_its_own_example(tmp_path, monkeypatch, hashes_collide):
    if hashes_collide:
        monkeypatch.setattr(catalog, "_key_hash", len)
    keys = [f"ü/{n}" for n in range(30)]
    dataset = sb.BatchDataset(write(tmp_path / "a", keys), max_cuts=2, cache_dir=tmp_path / "cache")
    batch = dataset.batch(keys[::-1])
    assert batch["keys"] == keys[::-1]
    assert batch["x"][:, 0].tolist() == list(range(30))[::-1]
    with pytest.raises(sb.OptionError, match="no example 'ü/99'"):
        dataset.batch(["ü/99"])


def test_in_a_mix_the_first_source_with_a_key_serves_it(tmp_path):
    sources = [sb.Source(write(tmp_path / "a", "pq")), sb.Source(write(tmp_path / "b", "qr", first=10))]
    assert sb.BatchDataset(sources, max_cuts=2).batch(["r", "q", "p"])["x"][:, 0].tolist() == [11, 1, 0]


def test_a_key_that_one_source_leaves_out_comes_from_the_next(tmp_path):
    first = sb.Source(write(tmp_path / "a", "pq"), where=[True, False])
    dataset = sb.BatchDataset([first, sb.Source(write(tmp_path / "b", "q", first=10))], max_cuts=2)
    assert dataset.batch(["q"])["x"].tolist() == [[10, 10]]


def test_a_damaged_example_is_never_replaced_by_another(tmp_path):
    shard = write(tmp_path / "a", "pq", first=123_456) / "00000.tar"
    dataset = sb.BatchDataset(shard, max_cuts=2, on_error="skip")
    status = shard.stat()
    shard.write_bytes(shard.read_bytes().replace(np.int64(123_457).tobytes(), bytes(8)))
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(sb.ExampleError, match="'q'"):
        dataset.batch(["q"])


def test_a_later_fetch_opens_only_the_shard_of_its_key(tmp_path):
    folder = write(tmp_path / "a", map(str, range(70)))
    sb.BatchDataset(folder, max_cuts=2).batch(["0"])
    dataset = sb.BatchDataset(folder, max_cuts=2)
    for shard in sorted(folder.glob("*.tar"))[:-1]:
        shard.with_name(f".{shard.name}.sbindex").write_bytes(b"would be refused")
    assert dataset.batch(["69"])["x"].tolist() == [[69, 69]]
