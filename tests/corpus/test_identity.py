"""An index or catalog is never used for other bytes, and a copy of what we wrote needs no full read."""

import functools
import os
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streambatch as sb
from scripts.faulty_server import Handler, serving
from streambatch.cli.main import main
from streambatch.corpus import beside
from streambatch.storage import identity
from streambatch.storage.files import LocalFile
from tests.corpora import encoded, npy, pack, signal

CHANGED = 41


@pytest.fixture(autouse=True)
def large_shards(monkeypatch):
    """Makes a shard of a few megabytes count as one that is too large to be hashed whole at every doubt."""
    for module in (identity, beside):
        monkeypatch.setattr(module, "SMALL_BYTES", 1 << 16)
    monkeypatch.setattr(identity, "_SAMPLES", 2)


def examples(word):
    for n in range(60):
        yield {"key": f"u{n}", "x": np.full(10_000, n, np.float32), "text": word if n == CHANGED else "one"}


def own(folder, word, format="tar"):
    return Path(sb.write(examples(word), folder, format=format)[0])


def foreign(folder, word, format="tar"):
    if format == "parquet":
        folder.mkdir(exist_ok=True)
        table = pa.Table.from_pylist(list(examples(word)))
        settings = {"compression": "none", "use_dictionary": False, "write_statistics": False, "row_group_size": 7}
        pq.write_table(table, folder / "00000.parquet", **settings)
        return folder / "00000.parquet"
    members = {}
    for example in examples(word):
        members[f"{example['key']}.x.npy"] = npy(example["x"])
        members[f"{example['key']}.txt"] = example["text"].encode()
    return Path(pack(folder / "00000.tar", members))


def text_of(shards, **options):
    return sb.BatchDataset(shards, max_cuts=9, **options).batch([f"u{CHANGED}"])["text"][0]


def overwrite(shard, other, keep_time=False):
    status = shard.stat()
    assert other.stat().st_size == status.st_size
    shard.write_bytes(other.read_bytes())
    time = status.st_mtime_ns if keep_time else status.st_mtime_ns + 10**9
    os.utime(shard, ns=(time, time))


@pytest.fixture
def bytes_read(monkeypatch):
    """What is read from shards, by file name."""
    counts = []
    read = LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda file, offset, size: counts.append(size) or read(file, offset, size))
    return counts


@pytest.mark.parametrize("format", ["tar", "parquet"])
@pytest.mark.parametrize(("write", "keep_time"), [(own, False), (own, True), (foreign, False)])
def test_a_rewrite_of_the_same_size_makes_an_index_stale_until_it_is_forced(tmp_path, write, format, keep_time):
    shard = write(tmp_path / "old", "two", format)
    assert main(["index", str(shard)]) == 0
    assert text_of(shard) == "two"
    overwrite(shard, write(tmp_path / "new", "six", format), keep_time)
    with pytest.raises(sb.ShardError, match=r"has changed.*index --force"):
        text_of(shard)
    assert main(["index", "--force", str(shard)]) == 0
    assert text_of(shard) == "six"


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_the_cache_notices_a_rewrite_that_keeps_size_and_time(tmp_path, format):
    shard = foreign(tmp_path / "old", "two", format)
    assert text_of(shard) == "two"
    overwrite(shard, foreign(tmp_path / "new", "six", format), keep_time=True)
    assert text_of(shard) == "six"


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_a_copy_of_our_shard_is_known_by_its_ends(tmp_path, format, bytes_read):
    shard = own(tmp_path / "a", "two", format)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    bytes_read.clear()
    assert text_of(tmp_path / "b", cache_dir=tmp_path / "cache") == "two"
    assert sum(bytes_read) < shard.stat().st_size / 10
    assert not list((tmp_path / "cache" / "indexes").iterdir())


def test_a_copy_of_another_shard_is_read_once_per_cache_or_until_it_is_indexed_again(tmp_path, bytes_read, caplog):
    size = foreign(tmp_path / "a", "two").stat().st_size
    main(["index", str(tmp_path / "a")])
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)

    def is_read_whole(cache, **options):
        bytes_read.clear()
        assert text_of(tmp_path / "b", cache_dir=tmp_path / cache, **options) == "two"
        return sum(bytes_read) >= size

    assert is_read_whole("one") and "streambatch index" in caplog.text
    assert not is_read_whole("one", buffer_bytes=99_999)
    main(["index", str(tmp_path / "b")])
    assert not is_read_whole("other")


def test_a_seal_does_not_outlive_an_edit_by_another_program(tmp_path):
    parquet = own(tmp_path / "parquet", "two", "parquet")
    tar = own(tmp_path / "tar", "two")
    assert identity.is_sealed(LocalFile.at(str(parquet))) and identity.is_sealed(LocalFile.at(str(tar)))
    pq.write_table(pq.read_table(parquet), parquet)
    pack(tar, {"u99.txt": b"new"}, "a")
    assert not identity.is_sealed(LocalFile.at(str(parquet))) and not identity.is_sealed(LocalFile.at(str(tar)))


@pytest.mark.parametrize("write", [own, foreign])
@pytest.mark.parametrize("cache_bytes", [None, 10**8])
def test_a_remote_rewrite_of_the_same_size_is_noticed(tmp_path, write, cache_bytes):
    shard = write(tmp_path / "old", "two")
    main(["index", str(shard)])
    with serving(shard.parent) as server:
        url = f"{server.url}/{shard.name}"
        assert text_of(url, cache_bytes=cache_bytes) == "two"
        overwrite(shard, write(tmp_path / "new", "six"))
        with pytest.raises(sb.ShardError, match="has changed"):
            text_of(url, cache_bytes=cache_bytes)
        main(["index", "--force", str(shard)])
        assert text_of(url, cache_bytes=cache_bytes) == "six"


def test_our_remote_shard_is_not_fetched_to_be_verified(tmp_path):
    shard = own(tmp_path, "two")
    with serving(tmp_path) as server:
        assert text_of(f"{server.url}/{shard.name}") == "two"
        assert sum(size for _, size in server.log) < shard.stat().st_size / 10


@pytest.mark.parametrize("write", [own, foreign])
def test_a_server_that_names_no_version_is_judged_by_content(tmp_path, monkeypatch, write):
    send = Handler.send_header
    monkeypatch.setattr(Handler, "send_header", lambda self, name, value: name == "ETag" or send(self, name, value))
    shard = write(tmp_path / "old", "two")
    shard.with_name(f".{shard.name}.sbindex").unlink(missing_ok=True)
    with serving(shard.parent) as server:
        assert text_of(f"{server.url}/{shard.name}", cache_bytes=10**8) == "two"
        overwrite(shard, write(tmp_path / "new", "six"))
        assert text_of(f"{server.url}/{shard.name}", cache_bytes=10**8) == "six"


def test_a_rewrite_within_the_second_that_a_server_names_is_noticed(tmp_path):
    other = foreign(tmp_path / "new", "six")
    shard = foreign(tmp_path / "old", "two")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=shard.parent)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{shard.name}"
        try:
            os.utime(shard)
            assert text_of(url) == "two"
            overwrite(shard, other, keep_time=True)
            assert text_of(url) == "six"
        finally:
            server.shutdown()


def test_force_clears_what_the_cache_took_from_a_shard_whose_version_lies(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalFile, "stamp", "the same")
    shard = foreign(tmp_path / "old", "two")
    assert text_of(shard) == "two"
    overwrite(shard, foreign(tmp_path / "new", "six"), keep_time=True)
    main(["index", "--force", str(shard)])
    shard.with_name(f".{shard.name}.sbindex").unlink()
    assert text_of(shard) == "six"


def test_a_catalog_on_another_machine_is_not_used_with_a_new_index(tmp_path):
    for n in range(9):
        pack(tmp_path / "data" / f"{n}.tar", {f"u{n}.txt": b"a", f"u{n}.slow.txt": b"b"})
    main(["index", str(tmp_path / "data")])

    def keys():
        dataset = sb.BatchDataset(
            tmp_path / "data", {"text": sb.Text("txt")}, max_cuts=99, cache_dir=tmp_path / "other"
        )
        return len(next(iter(dataset))["keys"])

    assert keys() == 9
    main(["index", "--dots", "key", str(tmp_path / "data" / "1.tar")])
    with pytest.raises(sb.ShardError, match=r"1\.tar was indexed again"):
        keys()
    with pytest.raises(sb.OptionError, match=r"but to the key in \S+1\.tar"):
        keys()
    main(["index", "--dots", "key", str(tmp_path / "data")])
    assert keys() == 18


@pytest.mark.parametrize("indexed", [False, True])
def test_audio_paths_follow_root_and_their_files(tmp_path, indexed):
    for root, samples in (("a", 100), ("b", 200)):
        (tmp_path / root).mkdir()
        (tmp_path / root / "0.wav").write_bytes(encoded(signal(samples), format="WAV"))
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    pq.write_table(pa.table({"audio": pa.array([{"path": "0.wav"}], kind)}), shard := tmp_path / "0.parquet")
    if indexed:
        main(["index", str(shard), "--root", str(tmp_path / "a")])

    def samples_under(root):
        return next(iter(sb.BatchDataset(shard, max_cuts=1, root=tmp_path / root)))["audio_lens"].item()

    assert [samples_under("a"), samples_under("b")] == [100, 200]
    (tmp_path / "a" / "0.wav").write_bytes(encoded(signal(100), 8000, "WAV"))
    with pytest.raises(sb.ExampleError, match=r"0\.wav has changed"):
        samples_under("a")
