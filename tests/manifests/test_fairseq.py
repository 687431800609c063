"""fairseq's wav2vec lists."""

import numpy as np
import pytest

import streambatch as sb
from tests.manifests.both import both, clip, column, examples, put

ROWS = "1/a.flac\t800\n2/b.flac\t800\n"


@pytest.fixture
def sounds(tmp_path):
    return [clip(tmp_path / "corpus/clean" / name, 800, n) for n, name in enumerate(["1/a.flac", "2/b.flac"])]


def test_each_file_of_labels_is_a_field(tmp_path, sounds, caplog):
    path = put(tmp_path / "lists/train.tsv", f"{tmp_path}/corpus/clean\n{ROWS}")
    labels = {"ltr": "A | B E |\nC |\n", "km": "4 4 17\n9\n", "lid": "en\nde\n", "score": "1\n0.5\n", "stats": "2\n"}
    for suffix, text in labels.items():
        put(path.with_suffix(f".{suffix}"), text)
    first = {"audio": sounds[0], "text": "A BE", "letters": "A | B E |", "units": [4, 4, 17], "lid": "en", "score": 1}
    np.testing.assert_equal(both(path)["a"], first)
    assert "train.stats is left out" in caplog.text
    put(path.with_suffix(".wrd"), "ONE\n")
    with pytest.raises(sb.Error, match=r"train\.wrd has 1 lines"):
        examples(path)


@pytest.mark.parametrize(
    ("line", "root"),
    [
        ("corpus/clean", None),
        ("clean", "corpus"),
        ("/elsewhere/corpus/clean", "corpus/clean"),
        ("/elsewhere/corpus/clean", "corpus"),
        ("D:\\data\\clean", "corpus"),
        ("", "corpus/clean"),
    ],
)
def test_where_paths_start(tmp_path, sounds, line, root):
    path = put(tmp_path / "train.tsv", f"{line}\n{ROWS}")
    np.testing.assert_equal(column(both(path, root=root and tmp_path / root), "audio"), sounds)


@pytest.mark.usefixtures("sounds")
def test_a_missing_clip_is_not_taken_from_another_folder(tmp_path):
    with pytest.raises(sb.Error, match=r"/elsewhere/clean/1 does not exist.*--root"):
        examples(put(tmp_path / "corpus/clean/all.tsv", f"/elsewhere/clean\n{ROWS}"))
    clip(tmp_path / "clean/1/a.flac")
    with pytest.raises(sb.Error, match=r"b\.flac"):
        examples(put(tmp_path / "corpus/clean/own.tsv", f"{tmp_path}/clean\n{ROWS}"))


@pytest.mark.usefixtures("sounds")
def test_a_folder_of_lists_needs_a_split(tmp_path):
    for name, row in zip(["train", "valid"], ROWS.splitlines(), strict=True):
        put(tmp_path / f"lists/{name}.tsv", f"corpus/clean\n{row}\n")
        put(tmp_path / f"lists/{name}.wrd", f"{name}\n")
    with pytest.raises(sb.Error, match="several splits"):
        examples(tmp_path / "lists")
    rows = both(tmp_path / "lists", split="valid")
    assert (list(rows), column(rows, "text")) == (["b"], ["valid"])
