"""`sb.write` and `convert` are two ways into one writer."""

import json

import numpy as np
import pytest

import streambatch as sb
from streambatch.convert.corpus import convert
from tests.corpora import encoded, signal


def as_manifest(folder, examples):
    """The examples as JSON lines, with their audio in files."""
    rows = []
    for example in examples:
        name = f"{example['key']}.flac"
        (folder / name).write_bytes(example["audio"])
        rows.append(json.dumps({**example, "audio": name}))
    (folder / "all.jsonl").write_text("\n".join(rows))
    return folder / "all.jsonl"


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_the_same_examples_give_the_same_shard_either_way(tmp_path, format):
    examples = [
        {
            "key": f"utt.{n}",
            "audio": encoded(signal(100 + n)),
            "labels": list(range(n + 1)),
            "score": [None, 1, 0.5][n % 3],
            "words": [{"w": "x"}],
            "text": ["007", "", "é\n"][n % 3],
            "speaker": "s",
        }
        for n in range(6)
    ]
    sb.write(examples, tmp_path / "written", format=format)
    convert([as_manifest(tmp_path, examples)], tmp_path / "converted", format=format, seed=None)
    name = f"00000.{format}"
    assert (tmp_path / "written" / name).read_bytes() == (tmp_path / "converted" / name).read_bytes()


def test_a_column_called_key_does_not_replace_the_keys(tmp_path):
    (tmp_path / "a.flac").write_bytes(encoded(signal(8000), 8000))
    source = {"type": "file", "channels": [0], "source": "a.flac"}
    recording = {"id": "a", "sampling_rate": 8000, "sources": [source]}
    cut = {"type": "MonoCut", "id": "cut", "start": 0, "duration": 1, "channel": 0, "recording": recording}
    (tmp_path / "cuts.jsonl").write_text(json.dumps({**cut, "custom": {"key": "C minor"}}))
    convert([tmp_path / "cuts.jsonl"], tmp_path / "out", format="parquet")
    (batch,) = sb.BatchDataset(tmp_path / "out", max_cuts=1)
    assert (batch["keys"], batch["key_"]) == (["cut"], ["C minor"])


def test_a_number_among_arrays_is_refused_by_its_key(tmp_path):
    with pytest.raises(sb.ExampleError, match=r"Example '1': 'x' is not float64 .* Use tar"):
        sb.write([{"x": np.ones(2)}, {"x": 3}], tmp_path, format="parquet")
