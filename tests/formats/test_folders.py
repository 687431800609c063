"""A folder is one whole corpus, or an error. Globs and lists are taken as given."""

import gzip
import shutil

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streambatch as sb
from streambatch.cli.main import main
from tests.corpora import encoded, once, pack, seen, signal, write_features


def served(shards):
    return seen(sb.BatchDataset(shards, max_cuts=9))


@pytest.mark.parametrize("format", ["tar", "parquet"])
@pytest.mark.parametrize("lost", [0, 2])
@pytest.mark.parametrize("inner", ["", "part"])
def test_a_written_folder_that_lost_a_shard_is_an_error(tmp_path, format, lost, inner):
    write_features(tmp_path / inner, [3] * 75, format=format)
    (tmp_path / inner / f"0000{lost}.{format}").unlink()
    for stream in (False, True):
        with pytest.raises(sb.ShardError, match=rf"lacks 1 of the 3 shards.*0000{lost}\.{format}.*glob or a list"):
            sb.BatchDataset(tmp_path, max_cuts=9, stream=stream)
    assert main(["check", str(tmp_path)]) == 1
    assert len(served(tmp_path / inner / f"*.{format}")) == len(served(list(tmp_path.rglob(f"*.{format}")))) == 50
    (tmp_path / inner / ".streambatch-finished").unlink()
    assert len(served(tmp_path)) == 50


def test_a_written_folder_in_a_store_is_checked_too(tmp_path):
    url = f"memory://{tmp_path.name}/shards"
    write_features(url, [3] * 75)
    assert served(url) == once(75)
    fsspec.filesystem("memory").copy(f"{url}/00001.tar", f"{url}/00003.tar")
    with pytest.raises(sb.ShardError, match="are copies"):
        served(url)
    fsspec.filesystem("memory").rm(f"{url}/00001.tar")
    with pytest.raises(sb.ShardError, match=r"lacks 1 of the 3 shards.*00001\.tar"):
        served(url)


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_a_copy_in_a_written_folder_is_an_error_but_another_shard_is_not(tmp_path, format):
    write_features(tmp_path / "a", [3] * 75, format=format)
    write_features(tmp_path / "b", [3] * 100, format=format)
    shutil.copy(tmp_path / "b" / f"00003.{format}", tmp_path / "a")
    assert served(tmp_path / "a") == once(100)
    shutil.copy(tmp_path / "a" / f"00001.{format}", tmp_path / "a" / f"00001 (1).{format}")
    with pytest.raises(sb.ShardError, match=r"00001.* and .*00001.* are copies.*glob or a list"):
        served(tmp_path / "a")
    assert served(tmp_path / "a" / "*").total() == 125


def folder_of(tmp_path, names):
    for number, name in enumerate(names.split()):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pack(tmp_path / name, {f"u{number}.txt": b"a"})
    return tmp_path


@pytest.mark.parametrize(
    "names",
    [
        "train/0.tar dev/0.tar",
        "train-00000-of-00001.tar validation-00000-of-00001.tar",
        "en/TRAIN/0.tar en/TEST/0.tar",
        "split=train/0.tar split=test/0.tar",
        "train-clean-100/0.tar dev_other/0.tar",
        "eval_set/train0.tar eval_set/test0.tar",
    ],
)
def test_a_folder_of_several_splits_is_an_error(tmp_path, names):
    with pytest.raises(sb.OptionError, match=r"several splits.*glob or a list") as refusal:
        served(folder_of(tmp_path, names))
    assert served(str(refusal.value).split("'")[-2]) == once(2)
    assert main(["index", str(tmp_path)]) == main(["check", str(tmp_path)]) == 0


@pytest.mark.parametrize(
    "names",
    [
        "train-clean-100/0.tar train-other-500/0.tar",
        "contest/0.tar trains/0.tar",
        "train/0.tar train/dev_ices.tar",
        "train/0.tar extra/0.tar",
        "_a/0.tar b/0.tar",
    ],
)
def test_a_folder_of_one_split_is_read_whole(tmp_path, names):
    assert served(folder_of(tmp_path / "test", names)) == once(2)


def test_parquet_folders_hold_what_pyarrow_reads(tmp_path):
    for number, name in enumerate(
        ["lang=en/0", "lang=de/0", "_temporary/0/lang=en/0", "lang=en/_copy", "lang=en/.old/0"]
    ):
        (tmp_path / "_data" / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"key": [f"u{number}"], "n": [number]}), tmp_path / "_data" / f"{name}.parquet")
    assert (
        sorted(served(tmp_path / "_data"))
        == sorted(pq.read_table(tmp_path / "_data")["key"].to_pylist())
        == ["u0", "u1"]
    )


@pytest.mark.parametrize("remote", [False, True])
def test_a_subfolder_that_lost_all_its_shards_is_an_error(tmp_path, remote):
    folder = f"memory://{tmp_path.name}" if remote else str(tmp_path)
    write_features(f"{folder}/a", [3] * 5)
    write_features(f"{folder}/b", [4] * 5)
    fsspec.filesystem("memory" if remote else "file").rm(f"{folder}/b/00000.tar")
    with pytest.raises(sb.ShardError, match="b lacks 1 of the 1 shards"):
        served(folder)


@pytest.mark.parametrize("copy", ["a/00001.tar", "a/00000.tar.gz", "backup"])
def test_a_copy_is_found_wherever_it_lies(tmp_path, copy):
    write_features(tmp_path / "a", [3] * 50)
    data = (tmp_path / "a" / "00000.tar").read_bytes()
    if copy == "backup":
        shutil.copytree(tmp_path / "a", tmp_path / copy)
    else:
        (tmp_path / copy).write_bytes(gzip.compress(data) if copy.endswith(".gz") else data)
    with pytest.raises(sb.ShardError, match="are copies"):
        sb.BatchDataset(tmp_path, max_cuts=9, stream=True)


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_shards_whose_examples_were_all_skipped_are_no_copies(tmp_path, format):
    clips = tmp_path / "clips"
    clips.mkdir()
    for n in range(40):
        (clips / f"u{n}.wav").write_bytes(b"junk" if n < 2 else encoded(signal(99, n), format="WAV"))
    options = ["--format", format, "--shard-size", "1", "--skip-bad"]
    assert main(["convert", str(clips), str(tmp_path / "out"), *options]) == 0
    assert len(list((tmp_path / "out").glob(f"*.{format}"))) == 40
    assert len(served(tmp_path / "out")) == 38
