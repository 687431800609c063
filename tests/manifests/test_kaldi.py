"""Kaldi and ESPnet folders, scripts and archives, with kaldiio as the oracle."""

import gzip

import kaldiio
import numpy as np
import pytest

import streambatch as sb
from streambatch.convert.corpus import convert
from streambatch.manifests.context import Context
from streambatch.manifests.links.stored import RawFrames
from streambatch.manifests.options import Intake
from streambatch.manifests.reading import find_entries
from tests.manifests.both import both, clip, column, examples, put


def write(folder, **files):
    """Each argument is a file, with `__` for a dot."""
    for name, text in files.items():
        put(folder / name.replace("__", "."), text)
    return folder


def listed(source, **options):
    context = Context([source], Intake(**options))
    _, entries = find_entries(context)
    return list(entries), context


def matrices(seed, dtype="f4", count=3):
    rng = np.random.default_rng(seed)
    return {f"u{n}": rng.normal(size=(rng.integers(10, 30), 5)).astype(dtype) for n in range(count)}


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("f4", {}),
        ("f8", {}),
        ("f4", {"text": True}),
        ("f4", {"compression_method": 2}),
        ("f4", {"compression_method": 3}),
        ("f4", {"compression_method": 5}),
        ("f4", {"write_function": "numpy"}),
    ],
)
def test_matrices_and_their_ranges_are_kaldiios(tmp_path, dtype, options):
    ark = tmp_path / "a.ark"
    scp = tmp_path / "feats.scp"
    kaldiio.save_ark(str(ark), matrices(1, dtype), str(scp), **options)
    np.testing.assert_equal(column(examples(ark), "features"), [value for _, value in kaldiio.load_ark(str(ark))])
    if "write_function" not in options:
        ranges = ["[2:7]", "[1:4,2:3]", "[:,0:1]"]
        rows = [line.split() for line in scp.read_text().splitlines()]
        for number, part in enumerate(ranges):
            one = put(tmp_path / f"{number}.scp", "".join(f"{key} {place}{part}\n" for key, place in rows))
            found, _ = listed(one)
            np.testing.assert_equal(
                [e.values["features"].load() for e in found], list(kaldiio.load_scp(str(one)).values())
            )
    rows = both(tmp_path / "feats.scp")
    np.testing.assert_equal(column(rows, "features"), list(kaldiio.load_scp(str(scp)).values()))
    assert rows["u0"]["features"].dtype == dtype


def test_indexing_decodes_no_matrix(tmp_path, monkeypatch):
    kaldiio.save_ark(str(tmp_path / "a.ark"), matrices(0), str(tmp_path / "feats.scp"), compression_method=2)
    kaldiio.save_ark(str(tmp_path / "b.ark"), matrices(0), str(tmp_path / "plain.scp"))
    monkeypatch.delattr(kaldiio.matio, "read_matrix_or_vector")
    lengths = []

    def note_lengths(table):
        lengths.extend(table["features_lens"])
        return table["features_lens"] > 0

    sb.BatchDataset(tmp_path, max_cuts=2, where=note_lengths)
    assert lengths == [len(matrix) for matrix in matrices(0).values()]
    assert [type(entry.values["plain"]) for entry in listed(tmp_path)[0]] == [RawFrames] * 3


@pytest.mark.parametrize(
    ("text", "expected", "dtype"),
    [
        ("a [ 1 2 ]\nb [ 0 0.5 ]\n", [[1, 2], [0, 0.5]], "f4"),
        ("a [\n 1 2\n 3 4 ]\nb [\n 0 25e-2 ]\n", [[[1, 2], [3, 4]], [[0, 0.25]]], "f4"),
        ("\ufeffa 1 2 3\r\n\ufeffb -4\r\n", [[1, 2, 3], [-4]], "i4"),
        ("a 1 2\nb 12345678901\n", [[1, 2], [12345678901]], "i8"),
    ],
)
def test_text_values_have_one_type(tmp_path, text, expected, dtype):
    values = column(both(put(tmp_path / "a.ark", text)), "features")
    assert [value.tolist() for value in values] == expected
    assert {value.dtype for value in values} == {np.dtype(dtype)}


def test_a_field_of_several_archives_has_one_type(tmp_path):
    kaldiio.save_ark(str(tmp_path / "ints.ark"), {"a": np.array([1, 2], "i4")}, str(tmp_path / "feats.scp"))
    put(tmp_path / "text.ark", "b [ 3 4.5 ]\n")
    put(tmp_path / "feats.scp", (tmp_path / "feats.scp").read_text() + "b text.ark:2\n")
    for source in (tmp_path, [tmp_path / "ints.ark", tmp_path / "text.ark"]):
        values = column(both(source, shard_format="parquet"), "features")
        assert [(value.dtype, value.tolist()) for value in values] == [("f4", [1, 2]), ("f4", [3, 4.5])]


@pytest.mark.parametrize("seed", range(3))
def test_segments_are_kaldiios(tmp_path, seed):
    rng = np.random.default_rng(seed)
    for name in ("wav", "spk1"):
        for n in range(2):
            clip(tmp_path / f"{name}{n}.wav", 8192, rng.integers(99), rate=8192)
        put(tmp_path / f"{name}.scp", "".join(f"r{n} {tmp_path}/{name}{n}.wav\n" for n in range(2)))
    starts = rng.integers(0, 4000, 6) / 8192  # Between samples, kaldiio takes the earlier.
    ends = [-1, 1.25, *(rng.integers(5000, 8192, 4) / 8192)]
    segments = put(tmp_path / "segments", "".join(f"u{n} r{n % 2} {starts[n]} {ends[n]}\n" for n in range(6)))
    rows = both(tmp_path)
    for field, name in [("audio", "wav.scp"), ("spk1", "spk1.scp")]:
        oracle = kaldiio.load_scp(str(tmp_path / name), segments=str(segments))
        np.testing.assert_equal(column(rows, field), [samples / 32768 for _, samples in oracle.values()])


def test_times_and_channels_of_segments(tmp_path):
    sound = clip(tmp_path / "r.wav", channels=2)
    write(
        tmp_path,
        wav__scp="r r.wav\nr-B sox r.wav -t wav - remix 2 |\n",
        segments="a r 0.10007 0.20004 1\nb r-B 0 0.5 0\nc r-B 0.5 1\nd r 0 0.1 0\n",
        reco2file_and_channel="r r A\nr-B r B\n",
        reco2dur="r 1.0\nr-B 1.0\n",
    )
    rows = both(tmp_path)
    np.testing.assert_equal(
        column(rows, "audio"), [sound[1, 801:1600], sound[1, :4000], sound[1, 4000:], sound[0, :800]]
    )
    assert column(rows, "reco2file_and_channel") == ["r A", "r B", "r B", "r A"]
    assert column(rows, "reco2dur") == [1.0] * 4


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("r 0,5 0,9", "decimal point"),
        ("r 0 1 A", "channel counted from 0"),
        ("r 0 1 2", "none has the number 2"),
        ("r-B 0 1 1", "gives only one"),
        ("r 0.5 2", "outside its 1 s"),
        ("other 0 1", "recording 'other' is not in"),
    ],
)
def test_a_bad_segment_is_named(tmp_path, line, why):
    clip(tmp_path / "r.wav", channels=2)
    write(tmp_path, wav__scp="r r.wav\nr-B sox r.wav -t wav - remix 2 |\n", segments=f"a r 0 1 0\nb {line}\n")
    with pytest.raises(sb.Error, match=f"segments:2.*{why}"):
        examples(tmp_path)
    assert list(examples(tmp_path, on_error="skip")) == ["a"]


@pytest.mark.parametrize("shard_format", ["tar", "parquet"])
def test_every_file_of_an_espnet_folder_is_a_field_or_has_a_fate(tmp_path, shard_format):
    sounds = {name: clip(tmp_path / f"{name}.flac", 800, n) for n, name in enumerate(["c0", "c1", "s1", "my enrol"])}
    data = write(
        tmp_path / "data",
        wav__scp="a c0.flac c1.flac\nb c1.flac c0.flac\n",
        spk1__scp="b c0.flac\na s1.flac\n",
        enroll_spk1__scp="a my enrol.flac\nb s1.flac\n",
        enroll_spk2__scp="a *b 19\nb *a 26\n",
        text="\ufeffa 1 2\n\ufeffb 3\n",
        text__prev="a <na>\nb 1 2\n",
        text_spk1="a 7\nb 8\n",
        src_text__gz=gzip.compress(b"a eins\nb zwei\n"),
        utt2spk="a 19\nb 26\n",
        spk2utt="19 a\n26 b\n",
        spk2gender="19 f\n26 m\n",
        utt2num_frames="a 10\nb 11\n",
        utt2dur="a 1\nb 0.5\n",
        utt2code="a 007\nb 8\n",
        durations="a 3 4\nb 5\n",
        utt2vector="a [ 1 2 ]\nb [ 3 0.5 ]\n",
        cmvn__scp="19 gone.ark:3\n",
        vad__scp="a gone.ark:3\n",
        spk_xvector__scp="19 x.ark:2\n",
        xvector__1__scp="a x.ark:2\n",
        notes="made on Monday\n",
        feats_type="raw\n",
    )
    vectors = {"a": np.ones(4, "f4"), "b": np.zeros(4, "f4")}
    kaldiio.save_ark(str(data / "x.ark"), vectors, str(data / "xvector.scp"))
    rows = both(data, shard_format=shard_format)
    first = {
        "audio": np.stack([sounds["c0"], sounds["c1"]]),
        "spk1": sounds["s1"],
        "enroll_spk1": sounds["my enrol"],
        "enroll_spk2": "*b 19",
        "xvector": vectors["a"],
        "text": "1 2",
        "text.prev": "<na>",
        "text_spk1": "7",
        "src_text": "eins",
        "speaker": "19",
        "spk2gender": "f",
        "utt2num_frames": 10,
        "utt2dur": 1.0,
        "utt2code": "007",
        "durations": [3, 4],
        "utt2vector": [1, 2],
    }
    np.testing.assert_equal(rows["a"], first)
    assert (rows["b"]["text"], rows["b"]["utt2vector"].tolist()) == ("3", [3, 0.5])
    report = listed(data)[1].report
    assert set(report.fates) == {path.name for path in data.iterdir()} - {"x.ark"} | {"*.ark"}
    left_out = {name for name, fate in report.fates.items() if fate.startswith("left out")}
    assert left_out == {"cmvn.scp", "vad.scp", "spk_xvector.scp", "xvector.1.scp", "notes"}
    assert all(name in report.notices[0] for name in left_out)


def test_only_audio_that_is_keyed_by_recording_is_cut(tmp_path):
    sound = clip(tmp_path / "r.wav")
    write(tmp_path, wav__scp="r r.wav\n", noise1__scp="r r.wav\n", enroll__scp="u r.wav\n", segments="u r 0.5 1\n")
    np.testing.assert_equal(both(tmp_path)["u"], {"audio": sound[4000:], "noise1": sound[4000:], "enroll": sound})
    np.testing.assert_equal(examples(tmp_path / "noise1.scp"), {"u": {"audio": sound[4000:]}})
    np.testing.assert_equal(examples(tmp_path / "enroll.scp"), {"u": {"audio": sound}})


def test_files_that_lack_some_utterances(tmp_path, caplog):
    sound = clip(tmp_path / "r.wav")
    write(tmp_path, wav__scp="a r.wav\nb r.wav\n", spk2__scp="a r.wav\n", utt2age="a 30\nz 1\n", text="b two\n")
    rows = both(tmp_path)
    np.testing.assert_equal(rows["a"]["spk2"], sound)
    assert (len(rows["b"]["spk2"]), rows["a"]["utt2age"], rows["b"]["text"]) == (0, 30, "two")
    assert "utt2age lacks 1 of the utterances, and lists 1" in caplog.text
    assert "spk2.scp lacks 1" in caplog.text


def test_features_without_their_audio(tmp_path, caplog):
    kaldiio.save_ark(str(tmp_path / "a.ark"), matrices(0, count=1), str(tmp_path / "feats.scp"))
    write(tmp_path, wav__scp="r /gone/r.wav\n", segments="u0 r 1 2\n", frame_shift="0.02\n")
    np.testing.assert_equal(both(tmp_path), {"u0": {"features": matrices(0)["u0"]}})
    assert "Only the features are read" in caplog.text
    assert listed(tmp_path)[1].rates == {"features": 50}


def test_other_commands_run_only_in_a_conversion_that_allows_them(tmp_path):
    sound = clip(tmp_path / "r.wav")
    data = write(tmp_path / "data", wav__scp="r cat r.wav | cat |\n", segments="u r 0 0.5\n")
    with pytest.raises(sb.Error, match=r"streambatch convert \S+ OUT --allow-commands"):
        examples(data)
    convert([data], tmp_path / "out", intake=Intake(root=str(tmp_path), allow_commands=True), jobs=1)
    np.testing.assert_equal(examples(tmp_path / "out"), {"u": {"audio": sound[:4000]}})


def test_a_pickle_is_never_loaded(tmp_path):
    kaldiio.save_ark(str(tmp_path / "a.ark"), {"a": [1]}, str(tmp_path / "feats.scp"), write_function="pickle")
    with pytest.raises(sb.Error, match="pickles are never loaded"):
        examples(tmp_path)


def test_listing_looks_at_few_clips(tmp_path):
    for n in range(300):
        put(tmp_path / f"sph/{n}.sph", b"NIST_1A")
    write(tmp_path, wav__scp="".join(f"u{n} sph2pipe -f wav sph/{n}.sph |\n" for n in range(300)))
    entries, context = listed(tmp_path)
    assert len(entries) == 300
    assert len(context.disk.answers) < 30


def test_a_new_file_is_noticed(tmp_path):
    clip(tmp_path / "r.wav")
    assert list(examples(write(tmp_path, wav__scp="a r.wav\n"))["a"]) == ["audio"]
    assert examples(write(tmp_path, utt2emotion="a glad\n"))["a"]["utt2emotion"] == "glad"


def test_kaldis_own_spelling_of_a_file_wins(tmp_path):
    clip(tmp_path / "a.wav")
    data = write(tmp_path / "data", wav__scp=f"u {tmp_path}/a.wav\n", Text="u stray\n", text="u right\n")
    assert column(both(data), "text") == ["right"]


def test_a_gzipped_archive_is_refused_with_the_command_that_solves_it(tmp_path):
    matrix = np.ones((3, 2), "f4")
    with kaldiio.WriteHelper(f"ark,scp:{tmp_path}/ali.1.ark,{tmp_path}/x.scp") as writer:
        writer["u"] = matrix
    packed = put(tmp_path / "ali.1.gz", gzip.compress((tmp_path / "ali.1.ark").read_bytes()))
    script = put(tmp_path / "y.scp", (tmp_path / "x.scp").read_text().replace(".ark", ".gz"))
    for source in (packed, script):
        with pytest.raises(sb.Error, match=r"is gzipped.*`gunzip < \S+ali\.1\.gz > \S+/ali\.1\.ark`"):
            examples(source)
    np.testing.assert_equal(examples(tmp_path / "ali.1.ark"), {"u": {"features": matrix}})
