"""What users stored with a release opens whole, and its epochs end with the same batches.

`record.py` made these files at c2e5410.
"""

import json
import shutil
from pathlib import Path

import pytest

import streambatch as sb
from streambatch.cli.main import main
from streambatch.corpus import beside
from streambatch.corpus.sections import unpack
from tests.corpora import seen
from tests.release.cases import CASES, Stint, batch_hash, epoch_hashes, loader_of

STORED = Path(__file__).with_name("0.1.0")
PINNED = json.loads((STORED / "pinned.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(STORED, tmp_path_factory.mktemp("release") / "data", copy_function=shutil.copyfile)


def resumed(folder, name, state, rank=0, stint=None):
    loader = loader_of(CASES[name], folder, stint or CASES[name].resumed, rank)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def assert_resumes_as_released(folder, name):
    case = CASES[name]
    ranks = range(case.resumed.world_size)
    got = [epoch_hashes(case, resumed(folder, name, PINNED[name]["state"], rank)) for rank in ranks]
    assert got == PINNED[name]["resumed"][:: 1 if case.torchdata else 2]


LOADER_STATES = [name for name in PINNED if not CASES[name].torchdata and name != "stream"]


@pytest.mark.parametrize("name", [*LOADER_STATES, "stream"])
def test_released_shards_give_the_released_batches_from_a_state_at_the_start(folder, name):
    state = PINNED[name]["state"] | {"epoch": 0, "step": 0, "pass": 0, "history": []}
    assert epoch_hashes(CASES[name], resumed(folder, name, state, stint=Stint(0))) == PINNED[name]["fresh"]


@pytest.mark.parametrize("name", PINNED)
def test_a_released_state_ends_its_epoch_bit_for_bit(folder, name):
    assert_resumes_as_released(folder, name)


@pytest.mark.parametrize("name", LOADER_STATES)
def test_that_epoch_can_be_stopped_again_and_todays_planner_takes_over_after_it(folder, name):
    case = CASES[name]
    first = resumed(folder, name, PINNED[name]["state"])
    hashes = [batch_hash(case, next(iter(first)))]
    second = resumed(folder, name, first.state_dict())
    hashes += epoch_hashes(case, second).split()
    assert hashes == PINNED[name]["resumed"][0].split()
    for _ in range(4):
        assert len(list(second)) == len(second)
    assert "planner" not in second.state_dict()


def test_that_epoch_can_go_on_under_other_settings_again(folder):
    whole = seen(resumed(folder, "tar", PINNED["tar"]["state"]))
    first = resumed(folder, "tar", PINNED["tar"]["state"])
    keys = next(iter(first))["keys"]
    wider = Stint(0, 2, 0, {"max_frames": 70})
    keys += [key for rank in (0, 1) for key in seen(resumed(folder, "tar", first.state_dict(), rank, wider))]
    assert sorted(keys) == sorted(whole)


@pytest.mark.parametrize("options", [{"seed": 1}, {"repeat": 2}, {"shuffle": "examples"}, {"epoch_steps": 3}])
def test_a_released_state_is_refused_under_other_options(folder, options):
    with pytest.raises(sb.OptionError, match="belongs to other data or options"):
        resumed(folder, "tar", PINNED["tar"]["state"], stint=Stint(0, options=options))


def test_a_released_state_is_refused_if_row_frames_counts_another_field(folder):
    stint = Stint(0, options={"packing": sb.Packing(50, gap=2, aligned=True, fields=["y", "x"])})
    with pytest.raises(sb.OptionError, match="belongs to other data or options"):
        resumed(folder, "packed rows", PINNED["packed rows"]["state"], stint=stint)


def test_indexing_again_upgrades_the_indexes_and_changes_no_batch(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "data")
    for corpus in filter(Path.is_dir, folder.iterdir()):
        assert main(["index", str(corpus)]) == main(["check", str(corpus)]) == 0
    assert {unpack(path.read_bytes())[1]["version"] for path in folder.rglob("*.sbindex")} == {2}
    for name in ("tar", "parquet", "audio", "dotted names", "other Parquet"):
        assert_resumes_as_released(folder, name)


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
