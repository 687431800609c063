"""A folder is one whole corpus, or an error. Globs and lists are taken as given."""

import shutil

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streambatch as sb
from streambatch.cli.main import main
from tests.corpora import once, pack, seen, write_features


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
    assert served(str(refusal.value).split("'")[1]) == once(2)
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
