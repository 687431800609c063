"""Bad shards and bad examples: an error that names them, or a counted skip. Never wrong data."""

import gzip
import io
import os
import shutil
import subprocess
import sys
from itertools import islice
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from random import Random

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile

import streambatch as sb
from streambatch.storage import bounds
from tests.corpora import (
    ROOT,
    check_rows,
    encoded,
    frames,
    keys_of,
    load,
    npy,
    once,
    pack,
    seen,
    signal,
    some_lengths,
    write_features,
)


def damaged_flac(seed):
    data = bytearray(encoded(signal(9000, seed)))
    data[9000:9010] = bytes(10)
    return bytes(data)


def with_bad(folder, count, bad):
    return pack(
        folder / "0.tar",
        {f"u{n}.flac": damaged_flac(n) if n in bad else encoded(signal(9000, n)) for n in range(count)},
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_tar_cut_anywhere_is_an_error(tmp_path, stream):
    whole = Path(pack(tmp_path / "whole.tar", {f"u{n}.npy": npy(np.ones(100)) for n in range(4)})).read_bytes()
    for data in [whole[:size] for size in range(0, 4 * 1536 + 512, 256)] + [gzip.compress(whole)[:-9]]:
        (path := tmp_path / f"cut{len(data)}.tar").write_bytes(data)
        with pytest.raises(sb.ShardError, match=path.name + ("" if not len(data) >= 1536 else r".*u\d")):
            list(sb.BatchDataset(path, max_cuts=2, on_error="skip", stream=stream))


CHANGES = {
    "cut": lambda shard: os.truncate(shard, 1000),
    "rewrite": lambda shard: shard.write_bytes(bytes(shard.stat().st_size)),
    "remove": Path.unlink,
}


@pytest.mark.parametrize("format", ["tar", "parquet"])
@pytest.mark.parametrize("width", [3, 200])
@pytest.mark.parametrize("change", CHANGES)
def test_a_shard_that_changes_under_a_job_gives_an_error_or_the_old_data(tmp_path, format, width, change):
    write_features(tmp_path, some_lengths(200), width, format=format, shard_examples=999)
    shard = tmp_path / f"00000.{format}"
    dataset = sb.BatchDataset(tmp_path, max_cuts=4, buffer_bytes=4000 * width, on_error="skip")

    def epoch():
        for step, batch in enumerate(sb.Loader(dataset, num_workers=1)):
            check_rows(batch, width)
            yield batch
            if step == 3:
                CHANGES[change](shard)

    # Bytes that are in memory already, or behind an open descriptor, are still the old ones.
    if change == "remove" or (format, width) == ("parquet", 3):
        assert seen(epoch()) == once(200)
    else:
        with pytest.raises(sb.ShardError, match=rf"{shard.name}: example 'u\d+'.*cut, rewritten or removed"):
            seen(epoch())


def test_an_index_survives_a_copy_but_not_a_change(tmp_path):
    write_features(tmp_path / "a", some_lengths(300), 100, shard_examples=999)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    assert seen(sb.BatchDataset(tmp_path / "b", max_cuts=9, cache_dir=tmp_path / "cache")) == once(300)
    assert not list((tmp_path / "cache" / "indexes").iterdir())
    shard = tmp_path / "b" / "00000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"text 150", b"text 051"))
    with pytest.raises(sb.ExampleError, match=r"00000\.tar: example 'u150'.*damaged or edited"):
        list(sb.BatchDataset(shard, max_cuts=9))
    os.truncate(shard, 200_000)
    with pytest.raises(sb.ShardError, match=r"cut short.*'u1\d'"):
        sb.BatchDataset(shard, max_cuts=9)


def test_a_damaged_index_is_an_error_and_a_damaged_cache_is_rebuilt(tmp_path):
    shard = pack(tmp_path / "plain" / "0.tar", {f"u{n}.npy": npy(np.ones(n + 1)) for n in range(9)})
    before = keys_of(sb.BatchDataset(shard, max_cuts=2, cache_dir=tmp_path / "cache"))
    assert os.listdir(tmp_path / "plain") == ["0.tar"]
    write_features(tmp_path / "own", [3, 4])
    for path in [*(tmp_path / "cache").glob("[ic]*/*"), tmp_path / "own" / ".00000.tar.sbindex"]:
        path.write_bytes(path.read_bytes()[:-40] + bytes(40))
    assert keys_of(sb.BatchDataset(shard, max_cuts=2, cache_dir=tmp_path / "cache")) == before
    with pytest.raises(sb.ShardError, match=r"index of .*00000\.tar is damaged"):
        sb.BatchDataset(tmp_path / "own", max_cuts=2)


@pytest.mark.parametrize("options", [{}, {"chunking": 2000}, {"stream": True}])
def test_damaged_flac_names_shard_and_key_and_keeps_failing(tmp_path, options):
    batches = iter(sb.BatchDataset(with_bad(tmp_path, 9, {5}), max_cuts=2, **options))
    for _ in range(2):
        with pytest.raises(sb.ExampleError, match=r"0\.tar: example 'u5': the audio is damaged"):
            list(batches)


@pytest.mark.parametrize("max_cuts", [1, 4])
def test_skipping_keeps_steps_equal_and_resume_exact(tmp_path, max_cuts, caplog):
    shard, batches, counts = with_bad(tmp_path, 30, {2, 3, 17}), [], []

    def loader(rank, workers=2):
        return sb.Loader(
            sb.BatchDataset(shard, max_cuts=max_cuts, on_error="skip", rank=rank, world_size=2), num_workers=workers
        )

    for rank in range(2):
        own, stopped, resumed = loader(rank), loader(rank), loader(rank)
        batches += (whole := list(own))
        counts.append(own.counts())
        first = list(islice(stopped, 3))
        resumed.load_state_dict(stopped.state_dict())
        assert len(whole) == len(own) and keys_of(first) + keys_of(resumed) == keys_of(whole)
        list(loader(rank, 0))
    assert once(30) - seen(batches) == {"u2": 1, "u3": 1, "u17": 1} and len(seen(batches)) == 27
    assert sum(own.get("skipped", 0) for own in counts) == 3 and "example 'u17'" in caplog.text
    assert (
        sum(own.get("repeated", 0) for own in counts)
        == sum(int(batch["repeated"].sum()) for batch in batches)
        == 3 * (max_cuts == 1)
    )


def test_skipping_stops_above_the_failure_rate(tmp_path):
    shard = with_bad(tmp_path, 40, range(20))
    with pytest.raises(sb.Error, match="max_error_rate"):
        load(sb.BatchDataset(shard, max_cuts=4, on_error="skip"))
    assert len(seen(sb.BatchDataset(shard, max_cuts=4, on_error="skip", max_error_rate=0.6))) == 20


def flac_declaring(samples):
    data = bytearray(encoded(signal(9000)))
    data[18:26] = (int.from_bytes(data[18:26], "big") >> 36 << 36 | samples).to_bytes(8, "big")
    return bytes(data)


HOSTILE = {
    "object array": ("npy", npy(np.array([{}], object)), "never loaded"),
    "huge shape": ("npy", npy(np.ones(3)).replace(b"(3,), }" + b" " * 12, b"(3000000000000,), }"), "does not match"),
    "deep JSON": ("json", b"[" * 100_000, "nested"),
    "fairly deep JSON": ("json", b"[" * 200 + b"]" * 200, "nested"),
    "Latin-1": ("txt", "größe".encode("latin-1"), "not UTF-8"),
    "long FLAC": ("flac", flac_declaring(9001), "damaged"),
    "short FLAC": ("flac", flac_declaring(4096), "damaged"),
    "endless FLAC": ("flac", flac_declaring(2**35), "damaged"),
    "cut WAV": ("wav", encoded(signal(9000), format="WAV")[:5000], "is cut"),
    "cut AIFF": ("aiff", encoded(signal(9000), format="AIFF")[:5000], "is cut"),
    "cut Ogg": ("ogg", encoded(signal(90_000), format="OGG")[:15_000], "is cut"),
    "cut SPHERE": ("sph", encoded(signal(9000), format="NIST")[:5000], "is cut"),
    "cut MP3": ("mp3", encoded(signal(90_000), format="MP3")[:9000], "damaged|is cut"),
    "not audio": ("wav", b"<html>" * 99, "not audio"),
    "gzip bomb": ("txt.gz", gzip.compress(bytes(3 << 20)), "inflates"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_members_are_refused_by_key_or_skipped(tmp_path, monkeypatch, name):
    monkeypatch.setattr(bounds, "INFLATED_BYTES", 1 << 20)
    suffix, data, message = HOSTILE[name]
    good = {"npy": npy(np.ones(3)), "json": b"1", "txt": b"a", "txt.gz": gzip.compress(b"a")}.get(suffix) or encoded(
        signal(99)
    )
    shard = pack(tmp_path / "0.tar", {f"u0.{suffix}": good, f"u1.{suffix}": data})
    with pytest.raises(sb.ExampleError, match=rf"0\.tar: example 'u1'.*({message})"):
        list(sb.BatchDataset(shard, max_cuts=2))
    skipping = sb.BatchDataset(shard, max_cuts=2, on_error="skip")
    assert (seen(skipping), sum(skipping.counts().values())) == (once(1), 1)


def test_pickles_stay_bytes_and_names_never_become_paths(tmp_path):
    payload = b"cos\nsystem\n(S'false'\ntR."
    (batch,) = sb.BatchDataset(pack(tmp_path / "in" / "0.tar", {"../../out.pkl": payload}), max_cuts=1)
    assert batch["pkl"] == [payload] and os.listdir(tmp_path) == ["in"]


def mutations(data, places, count=25):
    """Copies of the data, each with other bytes at a few of these places."""
    rng = Random(0)
    for _ in range(count):
        copy = bytearray(data)
        for at in rng.sample(places, rng.randint(1, 2)):
            copy[at] ^= rng.randint(1, 255)
        yield bytes(copy)


def rows_unless_refused(shard, field):
    """None for a refusal, which must be our own error and must name the shard."""
    try:
        return [batch["x"][0].tolist() for batch in sb.BatchDataset(shard, {"x": field}, max_cuts=1, ordering="stored")]
    except sb.Error as error:
        refusal = str(error)
    assert shard.name in refusal
    return None


def decoded(kind, data):
    if kind == "npy":
        return np.load(io.BytesIO(data)).tolist()
    return soundfile.read(io.BytesIO(data), dtype="float32")[0].T.tolist()


WAV_CODEC = (20, 21)  # Other bytes there can make a sound file of a codec that soundfile lacks.


@pytest.mark.parametrize("kind", ["wav", "flac", "npy"])
def test_a_mutated_header_is_refused_or_gives_what_the_formats_library_reads(tmp_path, kind):
    sound = npy(np.arange(18.0).reshape(9, 2)) if kind == "npy" else encoded(signal(500), format=kind)
    field = sb.Array(kind) if kind == "npy" else sb.Audio(kind)
    places = [at for at in range(150) if kind != "wav" or at not in WAV_CODEC]
    refused = set()
    for number, data in enumerate(mutations(sound, places)):
        shard = tmp_path / f"{number}.tar"
        pack(shard, {f"u0.{kind}": data})
        rows = rows_unless_refused(shard, field)
        refused.add(rows is None)
        if rows is not None and rows != [decoded(kind, sound)]:
            np.testing.assert_equal(rows, [decoded(kind, data)])
    assert refused == {False, True}


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_a_mutated_shard_is_refused_or_gives_what_it_holds(tmp_path, format):
    write_features(tmp_path / "own", [40, 50], format=format)
    sound = (tmp_path / "own" / f"00000.{format}").read_bytes()
    reach = 4096
    if format == "parquet":  # Up to the footer, since on some damage there pyarrow aborts the process.
        reach = len(sound) - 8 - int.from_bytes(sound[-8:-4], "little")
    refused = set()
    for number, data in enumerate(mutations(sound, range(reach))):
        shard = tmp_path / f"{number}.{format}"
        shard.write_bytes(data)
        rows = rows_unless_refused(shard, sb.Array())
        refused.add(rows is None)
        if rows is not None and rows != [frames("u0", 40).tolist(), frames("u1", 50).tolist()]:
            assert format == "parquet"  # Without its index, it has no checksums.
            np.testing.assert_equal(rows, pq.read_table(shard, columns=["x"])["x"].to_pylist())
    assert refused == {False, True}


def python(code, *arguments, **options):
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)], cwd=ROOT, stdout=subprocess.PIPE, text=True, **options
    )


def test_a_batch_whose_worker_is_gone_is_reported_as_a_dead_worker(tmp_path):
    dataset = sb.BatchDataset(write_features(tmp_path, [2000] * 40), max_cuts=40)
    (in_transit,) = load(dataset, 1, collate_fn=lambda batch: bytes(ForkingPickler.dumps(batch)))
    with pytest.raises(RuntimeError, match=r"worker \(pid \d+\) exited unexpectedly"):
        ForkingPickler.loads(in_transit)


def test_four_jobs_share_one_cache_with_256_descriptors_over_2000_shards_and_no_home(tmp_path):
    for n in range(2000):
        pack(tmp_path / "data" / f"{n}.tar", {f"u{n}.npy": npy(np.full(300 + n % 50, n))})
    code = """
import os, resource, sys, streambatch as sb, torch
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
os.fork() and os.fork() and os.fork()
torch.set_num_threads(1)
kept = list(sb.Loader(sb.BatchDataset(sys.argv[1], max_cuts=20), num_workers=1))
os.write(1, b"%d " % sum(int(row[0]) for batch in kept for row in batch["npy"]))
"""
    environment = {name: value for name, value in os.environ.items() if name != "STREAMBATCH_CACHE"}
    job = python(
        code, tmp_path / "data", env={**environment, "XDG_CACHE_HOME": "/proc/read-only", "TMPDIR": str(tmp_path)}
    )
    assert job.communicate()[0].split() == [str(sum(range(2000)))] * 4
    assert len(list(tmp_path.glob("streambatch-*/indexes/*"))) == 2000


def test_a_full_disk_is_a_clear_error_and_leaves_no_partial_file(tmp_path):
    code = """
import resource, sys, numpy, streambatch as sb
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
try:
    sb.write([{"x": numpy.ones(100_000)}], sys.argv[1])
except sb.Error as error:
    print(error)
"""
    assert "the disk is full" in python(code, tmp_path).communicate()[0]
    assert os.listdir(tmp_path) == [".streambatch-unfinished"]
