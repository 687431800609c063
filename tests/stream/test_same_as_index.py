"""Shards give the same with and without stream=True, or the stream refuses and names the index."""

import gc
import gzip
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streambatch as sb
from streambatch.cli.main import main


def examples(shards, fields=None, **options):
    found = {}
    for batch in sb.BatchDataset(shards, fields, max_cuts=1, **options):
        (key,) = batch["keys"]
        assert key not in found
        found[key] = {name: np.asarray(value).tolist() for name, value in batch.items()}
    return found


def same(shards, fields=None, **options):
    indexed = examples(shards, fields, **options)
    assert examples(shards, fields, stream=True, **options) == indexed
    return indexed


def pack(path, members):
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))


def test_keyless_rows_go_by_their_number_in_the_corpus(tmp_path):
    for number, count in enumerate([3, 0, 300, 2]):
        rows = pa.array([[number, row] for row in range(count)], pa.list_(pa.int64()))
        pq.write_table(pa.table({"x": rows}), tmp_path / f"{number}.parquet", row_group_size=70)
    found = same(tmp_path)
    assert set(found) == set(map(str, range(305)))
    assert found["303"]["x"] == [[3, 0]]


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_a_named_key_is_used_and_stays_a_field(tmp_path, format):
    rows = ({"key": f"u{n}", "x": np.ones(2), "name": None if n == 7 else f"n{n}"} for n in range(9))
    sb.write(rows, tmp_path, format=format, shard_examples=3)
    found = same(tmp_path, key="name")
    assert set(found) == {*(f"n{n}" for n in range(9) if n != 7), "7"}
    assert found["n4"]["name"] == ["n4"]
    for stream in (False, True):
        with pytest.raises(sb.OptionError, match="'nmae'"):
            examples(tmp_path, key="nmae", stream=stream)


def test_a_number_that_one_pass_cannot_know_is_refused_until_there_is_an_index(tmp_path):
    pack(tmp_path / "0.tar", {"a.json": b'{"name": "first"}'})
    pack(tmp_path / "1.tar", {"b.json": b"{}"})
    with pytest.raises(sb.OptionError, match="streambatch index"):
        examples(tmp_path, key="name", stream=True)
    assert main(["index", str(tmp_path)]) == 0
    assert set(same(tmp_path, key="name")) == {"first", "1"}


def test_a_late_member_is_refused_until_there_is_an_index(tmp_path):
    pack(tmp_path / "0.tar", {**{f"{n}.txt": b"a" for n in range(400)}, "399.lab": b"late"})
    with pytest.raises(sb.OptionError, match=r"'lab'.*streambatch index"):
        examples(tmp_path, stream=True)
    assert main(["index", str(tmp_path)]) == 0
    found = same(tmp_path)
    assert (found["0"]["lab"], found["399"]["lab"]) == ([None], ["late"])


@pytest.mark.parametrize("fields", [None, {"x": sb.Array(), "note": sb.Text()}])
def test_a_name_that_only_the_last_example_has_is_served(tmp_path, fields):
    sb.write(({"key": f"u{n}", "x": np.ones(2), **({"note": "a"} if n == 599 else {})} for n in range(600)), tmp_path)
    assert same(tmp_path, fields, shuffle=False)["u599"]["note"] == ["a"]


def test_gzipped_members_and_json_paths(tmp_path):
    np.save(array := io.BytesIO(), np.arange(3))
    about = json.dumps({"speaker": {"name": "a"}}).encode()
    pack(tmp_path / "0.tar", {"a.npy.gz": gzip.compress(array.getvalue()), "a.json": about, "b.npy": array.getvalue()})
    found = same(tmp_path, {"x": sb.Array("npy"), "who": sb.Text("json:speaker.name")})
    assert [(own["x"], own["who"]) for _, own in sorted(found.items())] == [([[0, 1, 2]], ["a"]), ([[0, 1, 2]], [None])]


@pytest.mark.parametrize("indexed", [False, True])
def test_short_epochs_reach_the_ends_of_shards_even_if_each_is_a_new_job(tmp_path, indexed):
    sb.write(({"key": str(n), "x": np.ones(2)} for n in range(1500)), tmp_path)
    if not indexed:
        (tmp_path / ".00000.tar.sbindex").unlink()
    seen = set()
    for epoch in range(30):
        dataset = sb.BatchDataset(tmp_path, max_cuts=64, stream=True, epoch_steps=4)
        dataset.set_epoch(epoch)
        seen |= {key for batch in dataset for key in batch["keys"]}
    assert len(seen) > 1400


def two_shards(folder, first, second):
    for name, value in (("a", first), ("b", second)):
        rows = ({"key": f"{name}{n}", "y": np.ones(3), **value} for n in range(300))
        sb.write(rows, folder / name)
    return [folder / "a", folder / "b"]


def of_each_rank(shards, fields=None, **options):
    options |= {"max_cuts": 50, "stream": True, "world_size": 2, "tail": "uneven"}
    return [batch for rank in range(2) for batch in sb.BatchDataset(shards, fields, rank=rank, **options)]


@pytest.mark.parametrize(
    "values",
    [
        [(np.zeros(99), 8000), (np.zeros(99), 16_000)],
        [(np.zeros(99), 8000), (np.zeros((99, 2)), 8000)],
        [np.ones(2, "f4"), np.ones(2, "f8")],
    ],
    ids=["rates", "channels", "types"],
)
@pytest.mark.parametrize("sampled", [True, False])
def test_readers_never_serve_a_field_in_different_forms(tmp_path, monkeypatch, values, sampled):
    if not sampled:
        monkeypatch.setattr("streambatch.loading.stream.shards.SAMPLED_SHARDS", 1)
    with pytest.raises(sb.OptionError, match=r"'x'|'audio'"):
        of_each_rank(two_shards(tmp_path, *({"x": value} for value in values)))


def test_readers_agree_on_types_and_on_the_lead(tmp_path):
    shards = two_shards(tmp_path, {"n": 1, "x": np.ones((9, 2), "i2")}, {"n": 0.5})
    fields = {"y": sb.Array(), "x": sb.Array(optional=True), "n": sb.Value()}
    indexed = sb.BatchDataset(shards, fields, max_cuts=50, buffer_bytes=20_000)
    for batches in (of_each_rank(shards, fields), indexed):
        assert {(str(batch["n"].dtype), str(batch["x"].dtype), batch["x"].shape[2]) for batch in batches} == {
            ("torch.float64", "torch.int16", 2)
        }
    assert {next(name for name in batch if f"{name}_lens" in batch) for batch in of_each_rank(shards)} == {"x"}


def test_a_filter_sees_missing_numbers_as_nan_in_every_window(tmp_path):
    numbers = pa.array([None] * 400 + list(range(300)), pa.int64())
    pq.write_table(pa.table({"n": numbers, "x": [[1.0]] * 700}), tmp_path / "0.parquet")
    assert len(same(tmp_path, {"x": sb.Array()}, where=lambda table: np.isnan(table["n"]))) == 400
    assert len(same(tmp_path, {"x": sb.Array()}, where=lambda table: table["n"] >= 250)) == 50


def test_a_filter_is_refused_a_column_that_changes_its_type(tmp_path):
    pack(tmp_path / "0.tar", {f"{n}.cls": b"007" if n == 0 else b"%d" % n for n in range(700)})
    with pytest.raises(sb.OptionError, match=r"'cls' is text.*with an index"):
        examples(tmp_path, {"label": sb.Text("cls")}, where=lambda table: table["cls"] != "600", stream=True)


def test_a_filter_may_empty_the_start(tmp_path):
    turn = {"start": 0, "duration": 0.01}
    sb.write(({"audio": (np.zeros(99), 8000), "supervisions": [turn], "n": n} for n in range(600)), tmp_path)
    assert len(same(tmp_path, where=lambda table: table["n"] >= 550)) == 50


@pytest.mark.parametrize("as_list", [False, True])
def test_new_jobs_reach_all_of_an_unshuffled_source(tmp_path, as_list):
    rows = [{"key": str(n), "x": np.ones(2)} for n in range(600)]
    sb.write(rows, tmp_path, shard_examples=200)
    seen = set()
    for epoch in range(40):
        dataset = sb.BatchDataset(rows if as_list else tmp_path, max_cuts=40, stream=True, epoch_steps=2, shuffle=False)
        dataset.set_epoch(epoch)
        seen |= {key for batch in dataset for key in batch["keys"]}
    assert len(seen) > 550


def test_shards_that_each_reader_is_given_in_its_own_order_come_once(tmp_path):
    sb.write(({"key": str(n), "x": np.ones(2)} for n in range(80)), tmp_path, shard_examples=20)
    shards = sorted(tmp_path.glob("*.tar"))
    orders = iter([shards, shards[::-1]])
    keys = [key for batch in of_each_rank(lambda: next(orders)) for key in batch["keys"]]
    assert sorted(map(int, keys)) == list(range(80))
    assert len(examples(lambda: str(shards[0]))) == 20


def test_optional_audio_may_first_show_late(tmp_path):
    def rows():
        for n in range(600):
            yield {"key": str(n), "x": np.ones(200), "late": (np.zeros(99), 8000) if n >= 400 else None}

    sb.write(rows(), tmp_path, format="parquet")
    fields = {"x": sb.Array(), "late": sb.Audio(optional=True)}
    for found in (same(tmp_path, fields), examples(rows, fields)):
        assert [found[key]["late_lens"] for key in ("0", "399", "400")] == [[0], [0], [99]]


def test_a_tar_in_the_callers_file_is_left_open(tmp_path):
    pack(tmp_path / "0.tar", {"a.txt": b"one"})
    given = io.BytesIO((tmp_path / "0.tar").read_bytes())
    assert examples(given)["a"]["text"] == ["one"]
    gc.collect()
    assert not given.closed


@pytest.mark.parametrize("epoch", [1, 2, 3])
def test_a_lap_from_a_drawn_start_has_each_example_once(tmp_path, epoch):
    sb.write(({"key": str(n), "x": np.ones(2)} for n in range(60)), tmp_path, shard_examples=20)
    dataset = sb.BatchDataset(tmp_path, max_cuts=1, stream=True, epoch_steps=60, ordering="stored")
    dataset.set_epoch(epoch)
    keys = [int(batch["keys"][0]) for batch in dataset]
    assert keys == [(keys[0] + n) % 60 for n in range(60)]
