import os
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

import streambatch as sb
from streambatch.convert.corpus import convert
from streambatch.formats.tar.writer import member_header
from tests.corpora import encoded, signal

EXAMPLE = {
    "key": "a",
    "audio": encoded(signal(99)),
    "features": np.ones((3, 2), np.float32),
    "text": "null",
    "speaker": "007",
    "score": 0.5,
    "words": [{"w": "x"}],
}


def rows(folder):
    return [
        {name: value[0] for name, value in batch.items()}
        for batch in sb.BatchDataset(folder, max_cuts=1, ordering="stored")
    ]


@settings(max_examples=25)
@given(
    st.lists(st.text(st.sampled_from("a./%_ é日\\\n"), min_size=1, max_size=120), min_size=1, max_size=5, unique=True),
    st.text(max_size=9),
)
def test_keys_and_texts_survive_any_round_trip(tmp_path_factory, keys, text):
    folder = tmp_path_factory.mktemp("trip")
    sb.write(({**EXAMPLE, "key": key, "text": text} for key in keys), folder / "0")
    for step, format in enumerate(["parquet", "tar"]):
        convert([folder / str(step)], folder / str(step + 1), format=format, seed=None)
    (folder / "2" / ".00000.tar.sbindex").unlink()
    for step in "012":
        found = rows(folder / step)
        assert [(row["keys"], row["text"], row["speaker"], row["words"]) for row in found] == [
            (key, text, "007", [{"w": "x"}]) for key in keys
        ]
        assert found[0]["audio"].tolist() == signal(99).tolist()
    assert [
        sorted(name for name in sample if name[0] != "_")
        for sample in webdataset.WebDataset(str(folder / "2" / "00000.tar"), shardshuffle=False)
    ] == [["features.npy", "flac", "json", "txt"]] * len(keys)


@given(st.text(st.sampled_from("ab/é"), min_size=1, max_size=110).map("k{}.txt".format), st.integers(0, 8**12))
def test_headers_are_those_of_tarfile_but_for_their_unused_bytes(name, size):
    member = tarfile.TarInfo(name)
    member.size = size
    ours = member_header(name, size, 2**64 - 2)
    theirs = member.tobuf(tarfile.PAX_FORMAT)
    sum_at = len(ours) - 512 + 148
    assert (ours[:sum_at], ours[sum_at + 6 : -12]) == (theirs[:sum_at], theirs[sum_at + 6 : -12])
    assert ours[-12:] == b"\xff" * 7 + b"\xfexxh3"
    assert tarfile.TarInfo.frombuf(ours[-512:], "utf-8", "strict").chksum == int(ours[sum_at : sum_at + 6], 8)


def test_stock_libraries_read_what_is_written(tmp_path):
    import datasets

    examples = [{**EXAMPLE, "key": f"k{n}", "score": [None, 1, 0.5][n % 3]} for n in range(6)]
    tars, _ = (sb.write(examples, tmp_path / format, format=format, shard_examples=3) for format in ("tar", "parquet"))
    sample = next(iter(webdataset.WebDataset(tars, shardshuffle=False).decode()))
    assert (
        sample["__key__"],
        sample["flac"],
        sample["txt"],
        sample["json"]["speaker"],
        sample["features.npy"].shape,
    ) == ("k0", EXAMPLE["audio"], "null", "007", (3, 2))
    for table in (
        pq.read_table(tmp_path / "parquet").to_pylist(),
        datasets.load_dataset(str(tmp_path / "parquet"), split="train", cache_dir=str(tmp_path / "hf")),
    ):
        assert [(row["key"], row["score"], row["audio"]["bytes"], row["features"]) for row in table] == [
            (e["key"], e["score"], e["audio"], [[1, 1]] * 3) for e in examples
        ]


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_webdataset_style_names_and_waveforms(tmp_path, format):
    odd = signal(50) + np.float32(1e-6)
    sb.write(
        [
            {
                "__key__": "a",
                "flac": EXAMPLE["audio"],
                "fbank.npy": np.ones((2, 2)),
                "txt": "hi",
                "cls": 3,
                "json": {"who": "me"},
                "other": (odd, 8000),
            }
        ],
        tmp_path,
        format=format,
    )
    fields = {
        "a": sb.Audio("flac"),
        "f": sb.Array("fbank.npy"),
        "t": sb.Text("txt"),
        "cls": sb.Value(),
        "who": sb.Text(),
        "other": sb.Audio(),
    }
    (batch,) = sb.BatchDataset(tmp_path, fields, max_cuts=1)
    assert (batch["a"].shape, batch["f"].shape, batch["t"], batch["cls"].tolist(), batch["who"]) == (
        (1, 99),
        (1, 2, 2),
        ["hi"],
        [3],
        ["me"],
    )
    assert batch["other"][0].tolist() == odd.tolist()


def test_nothing_is_overwritten_and_an_unfinished_folder_is_no_corpus(tmp_path):
    with pytest.raises(sb.Error, match="'a' is repeated"):
        sb.write([EXAMPLE, {**EXAMPLE, "key": "b"}, {**EXAMPLE, "key": "c"}, EXAMPLE], tmp_path, shard_examples=1)
    for spelling in (tmp_path, tmp_path / "00000.tar", f"{tmp_path}/*.tar"):
        with pytest.raises(sb.Error, match="unfinished"):
            rows(spelling)
    sb.write([EXAMPLE], tmp_path)
    assert sorted(os.listdir(tmp_path)) == [".00000.tar.sbindex", ".streambatch-finished", "00000.tar"]
    with pytest.raises(sb.Error, match="already holds shards"):
        sb.write([EXAMPLE], tmp_path)
