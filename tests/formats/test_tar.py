import gzip
import tarfile

import numpy as np
import pyarrow as pa
import pytest

import streambatch as sb
from streambatch.cli.main import main
from streambatch.formats.member_names import NameRule
from tests.corpora import encoded, npy, once, pack, seen, signal


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        ("a.flac a.fbank.npy b.flac b.fbank.npy", "a a b b"),
        ("a.features.npy a.labels.npy", "a a"),
        ("a.fbank80.npy b.fbank80.npy", "a b"),
        ("a.clean.wav a.noisy.wav b.clean.wav b.noisy.wav", "a a b b"),
        ("a.wav a.src.en.txt b.wav b.src.en.txt", "a a b b"),
        ("a.wav b.wav c.wav c.rare-one.npy", "a b c c"),
        ("sp0.9-u1.wav sp0.9-u1.txt sp1.1-u1.wav u1.wav", "sp0.9-u1 sp0.9-u1 sp1.1-u1 u1"),
        ("u_1.5.flac u_2.5.flac", "u_1.5 u_2.5"),
        ("spk.utt1.wav spk.utt2.wav spk.utt3.wav", "spk.utt1 spk.utt2 spk.utt3"),
        (
            "m.Headset-0.wav m.Headset-0.txt m.Headset-1.wav m.Headset-1.txt",
            "m.Headset-0 m.Headset-0 m.Headset-1 m.Headset-1",
        ),
        ("u.wav u.txt u.slow.wav u.slow.txt", "u u u u"),
        ("a.wav a.tgt.wav b.tgt.wav c.tgt.wav", "a a b c"),
        ("sp0.9-u.wav sp0.9-u.tgt.wav", "sp0.9-u sp0.9-u"),
        ("t_1.wav t_1.5.wav t_2.5.wav t_3.5.wav", "t_1 t_1.5 t_2.5 t_3.5"),
        ("a.slow.wav a.slow.txt b.slow.wav b.slow.txt", "a.slow a.slow b.slow b.slow"),
        ("v1.0/a.wav v1.0/a.txt", "v1.0/a v1.0/a"),
    ],
)
def test_dots_go_to_the_key_or_the_field(names, keys):
    assert [key for key, _ in NameRule.judged(names.split()).split(names.split(), "0.tar")] == keys.split()


def rows_of(shards, fields, **options):
    dataset = sb.BatchDataset(shards, fields, max_cuts=999, ordering="stored", **options)
    return [row for batch in dataset for row in zip(*(batch[name] for name in ("keys", *fields)), strict=True)]


TEXT = {"text": sb.Text("txt")}


@pytest.mark.parametrize("stream", [False, True])
def test_dots_are_decided_once_for_a_corpus_or_by_the_user(tmp_path, stream):
    for n in range(9):  # Alone, the shards without a plain member would put the word into their keys.
        plain = {f"u{n}.txt": b"source"} if n % 8 == 0 else {}
        pack(tmp_path / f"{n}.tar", {**plain, f"u{n}.v2.txt": b"target", f"u{n}.v2.json": b"1"})
    for dots in ("auto", "field"):
        rows = rows_of(sb.Source(tmp_path, dots=dots), {"target": sb.Text("v2.txt")}, stream=stream)
        assert rows == [(f"u{n}", "target") for n in range(9)]
    rows = rows_of(sb.Source(tmp_path, dots="key"), TEXT, stream=stream)
    assert rows[:3] == [("u0", "source"), ("u0.v2", "target"), ("u1.v2", "target")]


def test_shards_that_disagree_about_a_word_are_refused(tmp_path):
    for n in range(9):
        extra = {3: {"u3.tgt.txt": b"b"}, 4: {"v4.tgt.txt": b"b"}}.get(n, {})
        pack(tmp_path / f"{n}.tar", {f"u{n}.txt": b"a", **extra})
    with pytest.raises(sb.OptionError, match=r"'tgt' belongs to the field in \S+3\.tar, but to the key in \S+4\.tar"):
        rows_of(tmp_path, TEXT)
    assert len(rows_of(sb.Source(tmp_path, dots="field"), TEXT)) == 10


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("names", "keys"),
    [
        ("apple.cls apple.txt notice.cls notice.txt LICENSE.txt", "apple notice"),
        ("readme.txt readme.cls desktop.txt Thumbs.db desktop.ini", "readme desktop"),
        ("README.txt apple.txt license.txt NOTICE.txt", "apple license"),
        ("0001.txt license.txt notice.md", "0001"),
    ],
)
def test_notes_are_left_out_but_examples_with_their_names_are_not(tmp_path, names, keys, stream):
    shard = pack(tmp_path / "0.tar", {name: name.encode() for name in names.split()})
    assert rows_of(shard, TEXT, stream=stream) == [(key, f"{key}.txt") for key in keys.split()]


@pytest.mark.parametrize("stream", [False, True])
def test_whatever_key_we_write_is_read_back(tmp_path, stream):
    keys = ["README", "notice", "thumbs", ".hidden", "__x__", "a/__MACOSX/b", "a.b/._c"]
    sb.write(({"key": key, "text": key} for key in keys), tmp_path)
    assert rows_of(tmp_path, TEXT, stream=stream) == [(key, key) for key in keys]


def test_a_header_whose_bytes_were_summed_as_signed(tmp_path):
    path = tmp_path / "0.tar"
    pack(path, {"größe.txt": b"a"}, format=tarfile.USTAR_FORMAT)
    data = bytearray(path.read_bytes())
    data[148:156] = b" " * 8
    data[148:155] = b"%06o\0" % np.frombuffer(data, np.int8, 512).sum()
    path.write_bytes(data)
    assert rows_of(path, TEXT) == [("größe", "a")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("codec", ["gz", "bz2", "xz", "zst", "zstd"])
def test_compressed_archives_and_members(tmp_path, codec, stream):
    members = {
        f"u{n}.npy.gz" if n % 2 else f"u{n}.npy": (gzip.compress if n % 2 else bytes)(npy(np.arange(n + 1)))
        for n in range(6)
    }
    path = tmp_path / f"0.tar.{codec}"
    pack(path, members, "w" if "zst" in codec else f"w:{codec}")
    if "zst" in codec:
        skippable = b"\x50\x2a\x4d\x18\x04\0\0\0size" if codec == "zstd" else b""  # As pzstd writes.
        path.write_bytes(skippable + pa.compress(path.read_bytes(), "zstd", asbytes=True))
    (batch,) = sb.BatchDataset(tmp_path, {"x": sb.Array("npy")}, max_cuts=9, ordering="stored", stream=stream)
    assert batch["x"].tolist() == np.tril(np.tile(np.arange(6), (6, 1))).tolist()


def test_archives_larger_than_the_cache_are_inflated_again(tmp_path):
    for n in range(4):
        pack(tmp_path / "data" / f"{n}.tgz", {f"u{n}.npy": npy(np.ones(30_000))}, "w:gz")
    assert seen(sb.BatchDataset(tmp_path / "data", max_cuts=1, cache_dir=tmp_path, cache_bytes=600_000)) == once(4)
    assert sum(path.stat().st_size for path in (tmp_path / "payload").iterdir()) <= 600_000


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_mixed_codecs_and_missing_members(tmp_path, format):
    key = f"{'d' * 90}/{'é' * 30}"
    members = {
        f"{key}.WAV": encoded(signal(9), format="WAV"),
        "b.flac": encoded(signal(5)),
        f"{key}.txt": b"\xef\xbb\xbfhi\r\n",
        "README.txt": b"",
    }
    (batch,) = sb.BatchDataset(pack(tmp_path / "0.tar", members, format=format), max_cuts=2, ordering="stored")
    assert (batch["keys"], batch["text"], batch["audio_lens"].tolist()) == ([key, "b"], ["hi", None], [9, 5])


def test_a_missing_sequence_is_an_error_unless_optional(tmp_path):
    shard = pack(
        tmp_path / "0.tar", {"a.x.npy": npy(np.ones(2)), "a.y.npy": npy(np.ones(2)), "b.x.npy": npy(np.ones(3))}
    )
    with pytest.raises(sb.Error, match="example 'b': it has no 'y'"):
        sb.BatchDataset(shard, {"x": sb.Array(), "y": sb.Array()}, max_cuts=2)
    assert next(iter(sb.BatchDataset(shard, max_cuts=2, ordering="stored")))["y"].tolist() == [[1, 1], [0, 0]]


def test_a_repeated_member_is_an_error_unless_archives_were_joined(tmp_path):
    with pytest.raises(sb.Error, match=r"'a\.txt' twice"):
        sb.BatchDataset(pack(tmp_path / "0.tar", [("a.txt", b"1"), ("a.txt", b"2")]), max_cuts=2)
    pack(tmp_path / "1.tar", {"a.txt": b"1"})
    (tmp_path / "2.tar").write_bytes((tmp_path / "1.tar").read_bytes() * 2)
    assert seen(sb.BatchDataset(tmp_path / "2.tar", max_cuts=2)) == {"a": 2}


def texts(keys):
    return {f"{key}.{suffix}": key.encode() for key in keys for suffix in ("txt", "bin")}


@pytest.mark.parametrize("stream", [False, True])
def test_variants_in_shards_of_their_own_are_examples(tmp_path, stream):
    pack(tmp_path / "0.tar", texts(["a", "b"]))
    pack(tmp_path / "1.tar", texts(["a.slow", "b.slow"]))
    assert rows_of(tmp_path, TEXT, stream=stream) == [(key, key) for key in ("a", "b", "a.slow", "b.slow")]


@pytest.mark.parametrize("stream", [False, True])
def test_variants_that_meet_by_chance_are_refused(tmp_path, stream):
    keys = ["a", "a.slow", "b", "c.slow", "d", "e.slow"]
    pack(tmp_path / "0.tar", texts(keys))
    with pytest.raises(sb.OptionError, match=r"0\.tar: most members such as KEY\.slow\.bin .* dots='key'"):
        rows_of(tmp_path, TEXT, stream=stream)
    assert rows_of(sb.Source(tmp_path, dots="key"), TEXT, stream=stream) == [(key, key) for key in keys]


def test_a_chosen_split_holds_in_a_stream_and_after_a_rewrite(tmp_path):
    pack(tmp_path / "0.tar", texts(["a", "a.slow"]))
    assert main(["index", str(tmp_path), "--dots", "key"]) == 0
    assert rows_of(tmp_path, TEXT, stream=True) == [("a", "a"), ("a.slow", "a.slow")]
    pack(tmp_path / "0.tar", texts(["b", "b.slow"]))
    assert main(["index", str(tmp_path), "--force"]) == 0
    assert rows_of(tmp_path, TEXT) == [("b", "b"), ("b.slow", "b.slow")]


def test_a_new_shard_must_agree_with_indexed_ones(tmp_path):
    pack(tmp_path / "0.tar", texts(["a", "a.slow"]))
    assert main(["index", str(tmp_path), "--dots", "key"]) == 0
    pack(tmp_path / "1.tar", texts(["b", "b.slow"]))
    with pytest.raises(sb.OptionError, match=r"'slow' belongs to the field in \S+1\.tar"):
        rows_of(tmp_path, TEXT)


def test_forcing_an_index_does_not_hide_that_shards_were_split_in_two_ways(tmp_path):
    shards = [pack(tmp_path / "0.tar", texts(["a", "a.tgt"])), pack(tmp_path / "1.tar", texts(["b.1", "c.2", "d.tgt"]))]
    for shard in shards:
        assert main(["index", str(shard)]) == 0
    for _ in range(2):
        with pytest.raises(sb.OptionError, match=r"'tgt' belongs to the field in \S+0\.tar"):
            rows_of(tmp_path, TEXT)
        assert main(["index", "--force", str(tmp_path)]) == 0


def test_ids_stay_text_when_filtered_or_converted(tmp_path):
    pack(tmp_path / "0.tar", {"a.txt": b"a", "a.id": b"12"})
    pack(tmp_path / "1.tar", {"b.txt": b"b", "b.id": b"007"})
    fields = {"id": sb.Value()}
    assert rows_of(tmp_path, fields, where=lambda table: table["id"] == "12") == [("a", "12")]
    assert main(["convert", str(tmp_path), str(tmp_path / "out")]) == 0
    assert sorted(rows_of(tmp_path / "out", fields)) == [("a", "12"), ("b", "007")]
