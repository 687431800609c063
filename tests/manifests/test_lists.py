"""Every path in a list is read as what it is, or the list is refused."""

import numpy as np
import pytest

import streambatch as sb
from tests.corpora import pack
from tests.manifests.both import both, clip, examples, put


@pytest.fixture
def parts(tmp_path):
    for name in "abcd":
        clip(tmp_path / "clips" / f"{name}.wav")
    put(tmp_path / "kaldi" / "wav.scp", f"b {tmp_path}/clips/b.wav\n")
    pack(tmp_path / "shards" / "0.tar", {"e.wav": (tmp_path / "clips" / "a.wav").read_bytes()})
    return {
        "a": put(tmp_path / "t.csv", "path\nclips/a.wav\n"),
        "b": tmp_path / "kaldi",
        "c": put(tmp_path / "c.scp", f"c {tmp_path}/clips/c.wav\n"),
        "d": put(tmp_path / "fairseq.tsv", f"{tmp_path}/clips\nd.wav\t8000\n"),
        "clips": tmp_path / "clips",
        "shards": tmp_path / "shards",
        "shard": tmp_path / "shards" / "0.tar",
    }


@pytest.mark.parametrize("order", ["abcd", "dcba", "cadb"])
def test_manifests_of_several_formats_follow_each_other(parts, order):
    assert list(both([parts[name] for name in order])) == list(order)


@pytest.mark.parametrize("manifest", "ab")
@pytest.mark.parametrize("other", ["clips", "shards", "shard"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_manifest_beside_plain_audio_or_shards_is_refused(parts, manifest, other, step):
    with pytest.raises(sb.OptionError, match=r"as an sb\.Source of its own"):
        examples([parts[manifest], parts[other]][::step])


def test_a_command_in_a_list_of_shards_is_called_one(tmp_path):
    with pytest.raises(sb.OptionError, match="is a shell command"):
        examples(put(tmp_path / "data.list", "pipe:cat 0.tar\n"))


@pytest.mark.parametrize(
    ("rows", "starts"),
    [
        ("id,path,start,end\nx,x.wav,0.5,1\n", [[0.1]]),
        ("path,start,end\nx.wav,0,0.5\nx.wav,0.5,1\ny.wav,0,1\n", [[], [0.1], [0.6]]),
        ("path\nx.wav\nx.wav\n", [[0.6], [0.6]]),
    ],
)
def test_a_recordings_turns_are_moved_to_a_part_of_it(tmp_path, rows, starts):
    clip(tmp_path / "x.wav")
    clip(tmp_path / "y.wav")
    turns = put(tmp_path / "t.rttm", "".join(f"SPEAKER {name} 1 0.6 0.2 <NA> <NA> s <NA> <NA>\n" for name in "xy"))
    found = examples(put(tmp_path / "t.csv", rows), join=turns)
    assert [[turn["start"] for turn in row["supervisions"]] for row in found.values()] == starts


def test_a_part_may_have_turns_of_its_own(tmp_path):
    sound = clip(tmp_path / "x.wav")
    turns = put(tmp_path / "t.rttm", "SPEAKER u 1 0.1 0.2 <NA> <NA> s <NA> <NA>\n")
    (row,) = examples(put(tmp_path / "t.csv", "id,path,start,end\nu,x.wav,0.5,1\n"), join=turns).values()
    np.testing.assert_equal(row["audio"], sound[4000:])
    assert [turn["start"] for turn in row["supervisions"]] == [0.1]
