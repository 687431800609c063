"""Shuffles, weights and mixes as users ask for them, on real shards."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streambatch as sb
from streambatch.cli.main import main
from tests.corpora import keys_of, load, same_batches, seen, signal


def write(folder, prefix, count, **options):
    examples = (
        {"key": f"{prefix}{n}", "x": np.ones(5 + n * 7 % 20, np.float32), "label": f"c{min(n % 10, 3)}"}
        for n in range(count)
    )
    sb.write(examples, folder, **options)
    return str(folder)


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    return {name: write(folder / name, name, count) for name, count in (("a", 400), ("b", 100), ("c", 200))}


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    for name in "st":
        clips = ({"key": f"{name}{n}", "audio": (signal(8000 + 100 * n, n), 8000), "text": "ab"} for n in range(30))
        sb.write(clips, folder / name)
    sb.write(({"key": f"w{n}", "text": "written"} for n in range(200)), folder / "w")
    return folder


def shares(keys):
    counts = Counter(key[0] for key in keys)
    return {name: count / counts.total() for name, count in counts.items()}


def letters(text):
    return list(text.encode())


@pytest.fixture(scope="module")
def sentences(tmp_path_factory):
    """60,000 of them, domain after domain, as text and as compressed lists."""
    path = tmp_path_factory.mktemp("sentences") / "0.parquet"
    lengths = np.random.default_rng(0).integers(5, 60, 60_000)
    ids = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), np.zeros(lengths.sum(), np.int16))
    pq.write_table(pa.table({"text": ["a" * n for n in lengths], "ids": ids}), path, row_group_size=2000)
    return path


@pytest.mark.parametrize("shuffle", [True, "examples"])
def test_text_that_is_stored_by_domain_is_as_varied_as_under_a_global_shuffle(sentences, shuffle):
    fields = {"ids": sb.Tokens("text", letters)}
    dataset = sb.BatchDataset(sentences, fields, max_frames=1000, shuffle=shuffle, buffer_bytes=100_000)
    epochs = [[np.array(keys, int) for keys in dataset.plan(epoch).keys] for epoch in range(2)]
    domains = sum(len(set(keys // 600)) for keys in epochs[0])
    assert domains > 0.9 * sum(100 * (1 - 0.99 ** len(keys)) for keys in epochs[0])
    assert dataset.plan(0).variety > 0.9
    steps = np.zeros((2, 60_000), int)
    for own, batches in zip(steps, epochs):
        own[np.concatenate(batches)] = np.repeat(np.arange(len(batches)), list(map(len, batches)))
    together = np.diff(steps) == 0
    assert together.all(axis=0).mean() < 0.02


def test_where_row_groups_stand_in_the_way_of_variety_converting_helps(sentences, tmp_path, capsys):
    def planned(source):
        assert main(["plan", str(source), "--fields", "ids", "--max-frames", "1000", "--buffer", "300k", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    before = planned(sentences)
    assert before["variety"] < 0.5
    assert "`streambatch convert`" in " ".join(before["advice"])
    sb.write(({"ids": np.ones(5 + n * 7 % 55, np.int16)} for n in range(20_000)), tmp_path)
    after = planned(tmp_path)
    assert after["variety"] > 0.9
    assert not after["advice"]


@pytest.mark.parametrize(
    "options",
    [
        {"max_cuts": 10},
        {"limits": sb.limits.Buckets([(14, 10), (24, 5)])},
        {"limits": sb.limits.TotalFrames(500)},
        {"limits": sb.limits.Bins(500, padding=False)},
        {"limits": sb.limits.Folded(10, 15)},
        {"limits": lambda longest: 250 // longest["x"]},
        {"limits": sb.limits.Padding(10)},
        {"max_cuts": 2, "packing": sb.Packing(100)},
    ],
)
def test_fill_is_near_1_for_full_batches_under_every_rule(corpora, options):
    assert 0.93 < sb.BatchDataset(corpora["a"], **options).plan(0).fill <= 1


def test_the_table_has_what_is_kept_of_all_sources_and_cannot_be_changed(corpora):
    sources = [sb.Source(corpora[name], tags={"corpus": name}) for name in "ab"]
    dataset = sb.BatchDataset(sources, max_cuts=9, where=lambda table: table["label"] != "c3")
    table = dataset.table
    assert Counter(table["key"].tolist()) == seen(dataset)
    assert Counter(table["corpus"].tolist()) == {"a": 120, "b": 30}
    assert {"key", "label", "x_lens"} <= set(table)
    with pytest.raises(ValueError, match="read-only"):
        table["x_lens"][0] = 1
    with pytest.raises(TypeError):
        table["key"] = None


@pytest.mark.parametrize(("power", "wanted"), [(0, [100] * 4), (1, [40, 40, 40, 280]), (0.5, [71, 71, 71, 187])])
def test_balanced_shares_out_a_pass_of_the_same_size(corpora, power, wanted):
    dataset = sb.BatchDataset(corpora["a"], max_cuts=8, repeat=sb.balanced("label", power))
    batches = load(dataset, workers=2)
    labels = Counter(label for batch in batches for label in batch["label"])
    assert [labels[f"c{n}"] for n in range(4)] == pytest.approx(wanted, abs=3)
    assert not any(batch["repeated"].any() for batch in batches)


def test_each_copy_is_a_new_crop(speech):
    dataset = sb.BatchDataset(
        speech / "s", chunking=sb.RandomCrop(100), max_cuts=8, repeat=lambda table: table["duration"] * 4
    )
    crops = [crop for batch in dataset for crop in zip(batch["keys"], batch["starts"].tolist())]
    assert len(set(crops)) > 0.97 * len(crops)
    assert len(crops) == pytest.approx(4 * dataset.table["duration"].sum(), abs=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repeat": lambda table: table["x_lens"] - 6}, "gives -1.0 for the example 'a0'"),
        ({"repeat": lambda table: table["label"]}, "one number for each of the 400"),
        ({"repeat": sb.balanced("lable")}, "Did you mean 'label'"),
        ({"repeat": 0}, "no rows to batch"),
        ({"repeat": 2, "stream": True}, "need an index"),
        ({"group_size": 2}, "needs group_by"),
        ({"group_size": 9, "group_by": "label"}, "Raise max_cuts"),
        ({"shuffle": "rows"}, "'examples'"),
    ],
)
def test_a_wrong_weight_or_group_is_refused_at_once(corpora, options, message):
    with pytest.raises(sb.OptionError, match=message):
        sb.BatchDataset(corpora["a"], max_cuts=8, **options)


def test_groups_temperatures_zeros_and_schedules_give_their_shares(corpora):
    group = sb.Source([corpora["a"], corpora["b"]], 3, temperature=2, tags={"kind": "group"})
    late = sb.Source(corpora["c"], lambda epoch: epoch, tags={"kind": "late"})
    loader = sb.Loader(sb.BatchDataset([group, late], max_cuts=10, weight_by="examples"), num_workers=2)
    for wanted in ({"a": 2 / 3, "b": 1 / 3}, {"a": 1 / 2, "b": 1 / 4, "c": 1 / 4}):
        batches = list(loader)
        assert len(batches) == len(loader) == 70
        assert shares(key for keys in keys_of(batches) for key in keys) == pytest.approx(wanted, abs=0.01)
        assert all(
            (key[0] == "c") == (kind == "late") for batch in batches for key, kind in zip(batch["keys"], batch["kind"])
        )


def shout(example, rng):
    example["text"] = example["text"].upper()


def exclaim(example, rng):
    example["text"] += "x"


@pytest.mark.parametrize("weight", [None, 1])
def test_a_sources_transforms_and_speeds_are_its_own(speech, weight):
    sources = [sb.Source(speech / "s", weight, transforms=[sb.Speed([0.5]), shout]), sb.Source(speech / "t", weight)]
    dataset = sb.BatchDataset(
        sources, max_duration=6, transforms=[exclaim], where=lambda table: table["duration"] < 2.2
    )
    keys = set()
    for batch in dataset:
        assert batch["audio"].numel() <= 6 * 8000
        for key, length, text in zip(batch["keys"], batch["audio_lens"].tolist(), batch["text"]):
            stored = 8000 + 100 * int(key[1:])
            assert (length, text) == ((2 * stored, "ABx") if key[0] == "s" else (stored, "abx"))
        keys.update(batch["keys"])
    assert {key for key in keys if key[0] == "s"} == {f"s{n}" for n in range(8)}


def test_where_holds_at_every_speed(speech):
    dataset = sb.BatchDataset(
        speech / "s", max_cuts=8, transforms=[sb.Speed()], where=lambda t: (t["duration"] > 1) & (t["duration"] < 1.4)
    )
    assert set(dataset.table["key"]) == {f"s{n}" for n in range(9, 21)}


def test_text_beside_speech_gets_its_weight(speech):
    fields = {"audio": sb.Audio(optional=True), "text": sb.Text()}
    sources = [sb.Source(speech / "s", 0.8), sb.Source(speech / "w", 0.2, name="text")]
    dataset = sb.BatchDataset(sources, fields, max_duration=10, max_cuts=8, where=lambda table: table["duration"] < 9)
    batches = list(dataset)
    assert shares(key for keys in keys_of(batches) for key in keys)["w"] == pytest.approx(0.2, abs=0.01)
    assert dataset.plan(0).mix["text"]["share"] == pytest.approx(0.2, abs=0.01)
    assert all(
        (key[0] == "w") == (not length) for batch in batches for key, length in zip(batch["keys"], batch["audio_lens"])
    )
    with pytest.raises(sb.OptionError, match="sound"):
        sb.BatchDataset(sources, {"text": sb.Text(), "y": sb.Array("sound", optional=True)}, max_cuts=8)


def test_a_number_is_one_group_whether_or_not_its_column_has_gaps(tmp_path):
    sb.write([{"key": "a", "x": np.ones(2), "g": 1}], tmp_path / "a")
    sb.write([{"key": "b", "x": np.ones(2), "g": 1}, {"key": "c", "x": np.ones(2)}], tmp_path / "b")
    dataset = sb.BatchDataset(
        [sb.Source(tmp_path / name) for name in "ab"], {"x": sb.Array()}, max_cuts=9, group_by="g"
    )
    assert sorted(map(sorted, dataset.plan(0).keys)) == [["a", "b"], ["c"]]


def taken(sources, state, steps, workers=0, **options):
    loader = sb.Loader(sb.BatchDataset(sources, max_cuts=5, weight_by="examples", **options), num_workers=workers)
    if state:
        loader.load_state_dict(json.loads(state))
    batches = iter(loader)
    keys = [key for batch in islice(batches, steps) for key in batch["keys"]]
    return keys, json.dumps(loader.state_dict())


@pytest.mark.parametrize("options", [{}, {"group_by": "label"}, {"limits": lambda longest: 100 // longest["x"]}])
def test_a_job_goes_on_through_new_weights_sources_and_shards(corpora, options):
    a, b, c = corpora.values()
    first, state = taken([sb.Source(a, 1)], None, 20, workers=2, **options)
    second, state = taken([sb.Source(b, 1), sb.Source(a, 3)], state, 20, **options)
    third, state = taken([sb.Source(b, 0), sb.Source([c, a], 1)], state, 30, **options)
    assert shares(second) == pytest.approx({"a": 0.75, "b": 0.25}, abs=0.06)
    assert shares(third).keys() == {"a", "c"}
    assert set(Counter(first + second + third).values()) == {1}
    with pytest.raises(sb.OptionError, match=r"examples\. \S+/b/00000\.tar has other examples"):
        taken([sb.Source(b, 1, where=lambda table: table["x_lens"] > 6), sb.Source([c, a], 1)], state, 1, **options)


def test_without_weights_added_shards_join_with_the_next_pass(corpora):
    a, b, _ = corpora.values()
    first, state = taken([a], None, 30)
    second, state = taken([b, a], state, 10, rank=0, world_size=1)
    rest, state = taken([b, a], state, None, workers=2)
    assert Counter(first + second + rest) == seen(sb.BatchDataset(a, max_cuts=50))
    assert Counter(taken([b, a], state, None)[0]) == seen(sb.BatchDataset([a, b], max_cuts=50))
    with pytest.raises(sb.OptionError, match="the use of weights"):
        taken([sb.Source([b, a], 1)], state, 1)


def test_a_mix_is_the_same_however_its_epoch_is_reached(corpora):
    def dataset():
        return sb.BatchDataset([sb.Source(corpora["a"], 1), sb.Source(corpora["b"], 2)], max_frames=200, repeat=1.5)

    loader = sb.Loader(dataset(), num_workers=2, multiprocessing_context="spawn", persistent_workers=True)
    *_, third = (list(loader) for _ in range(3))
    chosen = dataset()
    chosen.set_epoch(2)
    same_batches(load(chosen, workers=2), third)
