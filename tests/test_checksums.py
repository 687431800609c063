"""Damage to any value that we wrote is an error of that example, however it is read."""

import os
import tarfile
from pathlib import Path

import numpy as np
import pytest

import streambatch as sb
from scripts.faulty_server import serving
from streambatch.cli.main import main
from streambatch.corpus.sections import Sections, unpack, write_sections
from tests.corpora import encoded, once, pack, seen, signal

BAD = 7
COUNT = 20


def example(n):
    return {
        "key": f"u{n}",
        "large": np.random.default_rng(n).random((300 + n, 8), np.float32),
        "small": np.arange(9, dtype=np.int32) + 1000 * n,
        "audio": encoded(signal(3000, n), format="WAV"),
        "blob": np.random.default_rng(n).bytes(3000),
        "text": f"the words of {n:02d}",
        "speaker": f"speaker {n:02d}",
    }


def stored_bytes(name):
    value = example(BAD)[name]
    return value.encode() if isinstance(value, str) else bytes(value)[-24:]


def damaged(folder, name, format="tar"):
    """One flipped bit, with the size and time of the file as they were."""
    path = Path(sb.write(map(example, range(COUNT)), folder, format=format)[0])
    status = path.stat()
    data = bytearray(path.read_bytes())
    assert data.count(stored_bytes(name)) == 1
    data[data.index(stored_bytes(name)) + 4] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return path


def unchanged(example, rng):
    pass


READINGS = {
    "direct copy": ("large", sb.Array("large"), {"threads": 1}),
    "direct copy in threads": ("large", sb.Array("large"), {"threads": 2}),
    "cast": ("large", sb.Array("large", dtype="float64"), {}),
    "transformed": ("large", sb.Array("large"), {"transforms": [unchanged]}),
    "packed": ("large", sb.Array("large"), {"packing": True}),
    "crop of everything": ("large", sb.Array("large"), {"chunking": sb.RandomCrop(999)}),
    "as a value": ("large", sb.Value("large"), {}),
    "gathered": ("small", sb.Array("small"), {}),
    "gathered and transformed": ("small", sb.Array("small"), {"transforms": [unchanged]}),
    "audio": ("audio", sb.Audio("audio"), {}),
    "features": ("audio", sb.Fbank("audio"), {}),
    "chunks of audio that is decoded whole": ("audio", sb.Audio("audio"), {"chunking": 1000}),
    "bytes": ("blob", sb.Bytes("blob"), {}),
    "text": ("text", sb.Text("text"), {}),
    "tokens": ("text", sb.Tokens("text", lambda text: list(text.encode())), {}),
    "metadata": ("speaker", sb.Text("speaker"), {}),
}
IN_PARQUET = [name for name, (stored, _, _) in READINGS.items() if stored in ("large", "audio", "blob")]


@pytest.mark.parametrize(
    ("reading", "format", "stream"),
    [(name, "tar", stream) for name in READINGS for stream in (False, True)]
    + [(name, "parquet", False) for name in IN_PARQUET if name != "as a value"],
)
def test_a_flipped_bit_is_refused_by_key_or_skipped(tmp_path, reading, format, stream):
    stored, field, options = READINGS[reading]
    shard = damaged(tmp_path, stored, format)
    options = {"max_cuts": 6, "stream": stream, **options}
    with pytest.raises(sb.ExampleError, match=rf"00000\.{format}: example 'u{BAD}'.*checksum"):
        list(sb.BatchDataset(shard, {"x": field}, **options))
    skipping = sb.BatchDataset(shard, {"x": field}, on_error="skip", **options)
    assert once(COUNT).keys() - seen(skipping).keys() == {f"u{BAD}"}


@pytest.mark.parametrize("stored", ["large", "small", "text"])
def test_remote_values_are_verified_too(tmp_path, stored):
    shard = damaged(tmp_path, stored)
    with serving(tmp_path) as server:
        batches = list(sb.BatchDataset(f"{server.url}/{shard.name}", max_cuts=6, on_error="skip"))
        assert len(server.log) < 15
    assert once(COUNT) - seen(batches) == {f"u{BAD}": 1}


@pytest.mark.parametrize("stream", [False, True])
def test_verifying_can_be_turned_off(tmp_path, stream):
    assert seen(sb.BatchDataset(damaged(tmp_path, "large"), max_cuts=6, verify=False, stream=stream)) == once(COUNT)


@pytest.mark.parametrize("reindexed", [False, True])
@pytest.mark.parametrize("stored", ["large", "small", "audio", "blob", "text", "speaker"])
def test_check_and_convert_find_it_even_after_a_new_index(tmp_path, capsys, stored, reindexed):
    shard = str(damaged(tmp_path / "in", stored))
    if reindexed:
        main(["index", "--force", shard])
    assert main(["check", shard]) == 1
    assert f"example 'u{BAD}', field {stored!r}" in capsys.readouterr().out
    assert main(["convert", shard, str(tmp_path / "out")]) == 1
    assert "checksum" in capsys.readouterr().err


@pytest.mark.parametrize("stored", ["large", "small", "audio"])
def test_check_finds_damage_in_our_parquet(tmp_path, stored):
    assert main(["check", str(damaged(tmp_path, stored, "parquet"))]) == 1


@pytest.mark.parametrize("to_the_end", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_zeros_in_place_of_whole_members_do_not_pass_for_the_end_of_an_archive(tmp_path, to_the_end, stream):
    path = Path(sb.write(map(example, range(COUNT)), tmp_path)[0])
    with tarfile.open(path) as tar:
        starts = [member.offset for member in tar if member.name.endswith("large.npy")]
    data = bytearray(path.read_bytes())
    stop = len(data) if to_the_end else starts[9]
    data[starts[5] : stop] = bytes(stop - starts[5])
    (tmp_path / "copy.tar").write_bytes(data)
    with pytest.raises(sb.ShardError, match=r"zeros in place of members.*after 'u4"):
        list(sb.BatchDataset(tmp_path / "copy.tar", max_cuts=6, stream=stream))


def test_check_compares_every_byte_of_another_programs_shard_with_its_index(tmp_path, monkeypatch, capsys):
    path = Path(pack(tmp_path / "0.tar", {f"u{n}.bin": example(n)["blob"] for n in range(COUNT)}))
    monkeypatch.setattr("streambatch.storage.files.LocalFile.stamp", "decay leaves it as it is")
    assert main(["index", str(path)]) == main(["check", str(path)]) == 0
    path.write_bytes(path.read_bytes().replace(stored_bytes("blob"), bytes(24)))
    assert main(["check", str(path)]) == 1
    assert "has changed" in capsys.readouterr().out


@pytest.mark.parametrize("form", [["raw", "", [8], 0, ""], ["raw", "<f4", [8], 1e30, ""], ["npy", "<f4", [1], 0, ""]])
def test_an_index_with_an_impossible_form_is_damaged(tmp_path, form):
    sb.write(map(example, range(2)), tmp_path)
    index = tmp_path / ".00000.tar.sbindex"
    parts, meta = unpack(index.read_bytes())
    parts["array:large"].meta["forms"] = [form]
    write_sections(index, Sections(parts, meta))
    with pytest.raises(sb.Error, match="index --force"):
        list(sb.BatchDataset(tmp_path, max_cuts=9))


def test_an_index_with_a_checksum_for_no_bytes_is_damaged(tmp_path):
    sb.write(map(example, range(2)), tmp_path)
    index = tmp_path / ".00000.tar.sbindex"
    parts, meta = unpack(index.read_bytes())
    parts["base"].columns["txt:size"] = np.array([-1, -1])
    write_sections(index, Sections(parts, meta))
    with pytest.raises(sb.ShardError, match=r"is damaged: its column 'txt:checksum'"):
        sb.BatchDataset(tmp_path, max_cuts=9)


def edited(folder, old, new):
    """The shard, changed in place beyond the ends by which its index knows it."""
    shard = folder / "00000.tar"
    data = shard.read_bytes()
    assert data.count(old) == 1
    shard.write_bytes(data.replace(old, new))
    return shard


def test_a_small_whole_value_is_verified_among_chunks_that_cannot_be(tmp_path):
    rows = [{"key": f"u{n}", "x": np.full(3 if n == 50 else 9, 1000 + n)} for n in range(100)]
    sb.write(rows, tmp_path)
    shard = edited(tmp_path, rows[50]["x"].tobytes(), bytes(24))
    with pytest.raises(sb.ExampleError, match=r"'u50'.*checksum"):
        list(sb.BatchDataset(shard, max_cuts=50, chunking=4))


def test_the_first_text_of_a_shard_is_verified_too(tmp_path):
    filler = np.zeros(20_000)
    sb.write([{"key": "a", "x": filler, "text": "one word"}, {"key": "b", "x": filler, "text": "other"}], tmp_path)
    shard = edited(tmp_path, b"one word", b"one ward")
    with pytest.raises(sb.ExampleError, match=r"'a'.*checksum"):
        list(sb.BatchDataset(shard, max_cuts=2))
