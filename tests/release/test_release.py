"""What users stored with a release opens whole, and gives the same batches. `record.py` made these files at c2e5410."""

import json
import shutil
from pathlib import Path

import pytest

import streambatch as sb
from streambatch.cli.main import main
from streambatch.corpus import beside
from streambatch.corpus.sections import unpack
from tests.corpora import seen
from tests.release.cases import CASES, fresh_hashes, resumed_hashes, saved_state

STORED = Path(__file__).with_name("0.1.0")
PINNED = json.loads((STORED / "pinned.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(STORED, tmp_path_factory.mktemp("release") / "data", copy_function=shutil.copyfile)


@pytest.mark.parametrize("name", PINNED)
def test_released_shards_give_the_released_batches(folder, name):
    assert fresh_hashes(CASES[name], folder) == PINNED[name]["fresh"]


@pytest.mark.parametrize("name", PINNED)
def test_a_released_state_resumes_bit_for_bit(folder, name):
    assert resumed_hashes(CASES[name], folder, PINNED[name]["state"]) == PINNED[name]["resumed"]


@pytest.mark.parametrize("name", PINNED)
def test_a_state_saved_today_at_the_same_place_resumes_alike(folder, name):
    state = json.loads(json.dumps(saved_state(CASES[name], folder)))
    assert resumed_hashes(CASES[name], folder, state) == PINNED[name]["resumed"]


def test_indexing_again_upgrades_the_indexes_and_changes_no_batch(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "data")
    for corpus in filter(Path.is_dir, folder.iterdir()):
        assert main(["index", str(corpus)]) == main(["check", str(corpus)]) == 0
    assert {unpack(path.read_bytes())[1]["version"] for path in folder.rglob("*.sbindex")} == {2}
    for name in ("tar", "parquet", "audio", "dotted names", "other Parquet"):
        assert resumed_hashes(CASES[name], folder, PINNED[name]["state"]) == PINNED[name]["resumed"]


def test_a_released_index_keeps_its_split_unless_a_rule_is_forced(tmp_path):
    folder = shutil.copytree(STORED / "dotted-tar", tmp_path / "data")

    def count(**options):
        return len(seen(sb.BatchDataset(sb.Source(folder, **options), max_cuts=9)))

    assert (count(), count(dots="field"), count(dots="key")) == (24, 12, 24)
    main(["index", "--force", str(folder)])
    assert count() == 24


@pytest.mark.parametrize("corpus", ["own-tar", "own-parquet", "audio"])
def test_a_released_index_of_our_shards_is_used_as_it_is(folder, tmp_path, corpus):
    list(sb.BatchDataset(folder / corpus, max_cuts=9, cache_dir=tmp_path))
    assert not list((tmp_path / "indexes").iterdir())


def test_a_released_index_that_cannot_vouch_for_its_shard_is_not_used(tmp_path, monkeypatch):
    shard = shutil.copytree(STORED / "own-tar", tmp_path / "data", copy_function=shutil.copyfile) / "00000.tar"
    data = shard.read_bytes()
    at = data.index(b"text 9")
    assert 32 << 10 < at < len(data) - (32 << 10), "the hash of the ends would cover it"
    shard.write_bytes(data.replace(b"text 9", b"edit 9"))
    with pytest.raises(sb.ShardError, match="has changed"):
        sb.BatchDataset(shard, max_cuts=9)
    monkeypatch.setattr(beside, "SMALL_BYTES", 0)  # Of a large shard, that index has only samples.
    assert sb.BatchDataset(shard, max_cuts=9).batch(["u9"])["text"] == ["edit 9"]


def test_examples_that_a_released_index_passed_over_are_read(folder):
    batch = next(iter(sb.BatchDataset(folder / "words", max_cuts=9, ordering="stored")))
    assert batch["keys"] == batch["text"] == ["apple", "notice", "zebra"]
