"""Filters, groups, joins and mixes."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streambatch as sb
from tests.corpora import check_rows, load, once, seen, some_lengths, write_audio, write_features

LENGTHS = some_lengths(40)


@pytest.fixture(scope="module", params=["tar", "parquet"])
def shards(request, tmp_path_factory):
    return write_features(tmp_path_factory.mktemp("shards"), LENGTHS, format=request.param, rates={"x": 10})


@pytest.mark.parametrize("stream", [False, True])
def test_where_sees_keys_lengths_and_metadata(shards, stream):
    def where(table):
        return (
            (table["duration"] < 4)
            & (table["y_lens"] > 5)
            & (table["n"] % 2 == 0)
            & ~np.isin(table["key"], ["u4", "u8"])
            & (table["text"] != "text 2")
        )

    dataset = sb.BatchDataset(shards, {"x": sb.Array(), "y": sb.Array()}, max_cuts=4, where=where, stream=stream)
    wanted = {f"u{n}": 1 for n, length in enumerate(LENGTHS) if 5 < length < 40 and n % 2 == 0 and n not in (2, 4, 8)}
    assert (seen(dataset), dataset.counts()) == (wanted, {"where": 40 - len(wanted)})


SIDE_FILES = {
    "new.jsonl": "".join(json.dumps({"id": f"u{n}", "text": f"new {n}"}) + "\n" for n in reversed(range(45))),
    "text": "".join(f"u{n} new {n}\r\n" for n in range(40)),
    "new.csv": "Transcripts\nID;Text\n" + "".join(f"u{n};new {n}\n" for n in range(40)),
}


@pytest.mark.parametrize("name", [*SIDE_FILES, "new.parquet", "shards"])
def test_a_side_file_replaces_the_transcripts(shards, tmp_path, name):
    rows = [{"key": f"u{n}", "text": f"new {n}"} for n in reversed(range(40))]
    if name in SIDE_FILES:
        (tmp_path / name).write_text(SIDE_FILES[name])
    else:
        sb.write(rows, tmp_path / name) if name == "shards" else pq.write_table(
            pa.Table.from_pylist(rows), tmp_path / name
        )
    for fields in (
        None,
        {"x": sb.Array(), "text": sb.Text("txt"), "ids": sb.Tokens("text", lambda text: list(text.encode()))},
    ):
        batches = load(sb.BatchDataset(shards, fields, max_cuts=6, join=tmp_path / name), 1)
        assert seen(batches) == once(40)
        for batch in batches:
            check_rows(batch)
            assert batch["text"] == [f"new {key[1:]}" for key in batch["keys"]]
            assert not fields or batch["ids_lens"].tolist() == list(map(len, batch["text"]))


def test_joining_arrays_groups_and_rttm(shards, tmp_path):
    sb.write(
        ({"key": f"u{n}", "z": np.full(LENGTHS[n], n)} for n in reversed(range(40))), tmp_path / "z", shard_examples=7
    )
    (tmp_path / "utt2spk").write_text("".join(f"u{n} s{n % 3}\n" for n in range(40)))
    (tmp_path / "all.rttm").write_text("".join(f"SPEAKER u{n} 1 0.0 0.1 <NA> <NA> s{n} <NA> <NA>\n" for n in range(40)))
    dataset = sb.BatchDataset(
        shards, max_frames=200, join=[tmp_path / name for name in ("z", "utt2spk", "all.rttm")], group_by="speaker"
    )
    for batch in dataset:
        assert (
            batch["z"][:, 0].equal(batch["n"])
            and batch["z_lens"].equal(batch["x_lens"])
            and len(set(batch["speaker"])) == 1
        )
        assert batch["supervisions"] == [
            [{"start": 0, "duration": 0.1, "speaker": f"s{n}"}] for n in batch["n"].tolist()
        ]
    assert seen(dataset) == once(40)


def test_missing_and_repeated_keys_in_a_side_file_are_errors(shards, tmp_path):
    (tmp_path / "text").write_text("".join(f"u{n} new\n" for n in range(39)))
    with pytest.raises(sb.Error, match=r"example 'u39': its key is missing from \S+/text"):
        sb.BatchDataset(shards, max_cuts=4, join=tmp_path / "text")
    assert seen(
        sb.BatchDataset(shards, max_cuts=4, join=tmp_path / "text", where=lambda table: table["n"] < 39)
    ) == once(39)
    (tmp_path / "text").write_text("u1 a\nu1 b\n")
    with pytest.raises(sb.Error, match="'u1' comes twice"):
        sb.BatchDataset(shards, max_cuts=4, join=tmp_path / "text")


def test_a_mix_of_tar_and_parquet_with_their_own_names_rates_and_tags(tmp_path):
    write_audio(tmp_path / "a", some_lengths(300, low=1000, high=3000))
    sb.write(
        ({"key": f"b{n}", "speech": (np.zeros(300 + n), 8000), "sentence": "b"} for n in range(50)),
        tmp_path / "b",
        format="parquet",
    )
    sources = [
        sb.Source(tmp_path / "a", 3, name="a", tags={"lang": "en"}),
        sb.Source(tmp_path / "b", 1, name="b", fields={"audio": "speech", "text": "sentence"}, tags={"lang": "de"}),
    ]
    dataset = sb.BatchDataset(sources, {"audio": sb.Audio(rate=16_000), "text": sb.Text()}, max_duration=1)
    loader, times = sb.Loader(dataset, num_workers=2), Counter()
    for _ in range(3):
        batches, samples = list(loader), Counter()
        for batch in batches:
            assert batch["lang"] == ["de" if text == "b" else "en" for text in batch["text"]]
            for lang, length in zip(batch["lang"], batch["audio_lens"].tolist(), strict=True):
                samples[lang] += length
        times += seen(batches)
        assert len(batches) == len(dataset) and samples["de"] / samples.total() == pytest.approx(0.25, abs=0.01)
        assert np.ptp([times[f"b{n}"] for n in range(50)]) <= 1 and np.ptp([times[f"u{n}"] for n in range(300)]) <= 1
    mix = dataset.plan(0).mix
    assert (mix["b"]["share"], mix["b"]["passes"]) == pytest.approx((0.25, mix["b"]["rows"] / 50), abs=0.03)
    unweighted = [sb.Source(source.shards, fields=source.fields) for source in sources]
    assert Counter(
        seen(sb.BatchDataset(unweighted, {"audio": sb.Audio(rate=16_000), "text": sb.Text()}, max_duration=1)).values()
    ) == {1: 350}
