"""What the columns of a table mean is settled for the whole table, or the table is refused."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streambatch as sb
from tests.corpora import pack
from tests.manifests.both import both, clip, column, examples, put


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def sounds(tmp_path):
    """One second and ten seconds at 8 kHz, and a two-sided call."""
    return {
        "a": clip(tmp_path / "a.wav", 8000, 1),
        "b": clip(tmp_path / "b.flac", 8000, 2),
        "long": clip(tmp_path / "long.flac", 80_000, 3),
        "call": clip(tmp_path / "call.wav", 16_000, 4, channels=2),
    }


@pytest.fixture
def read(tmp_path, sounds):
    return lambda text, name="t.csv", **options: both(put(tmp_path / name, text), **options)


TEXTS = st.text(st.sampled_from("ab ,;|\t\"\n'é"), min_size=1, max_size=8).map(lambda text: f"x{text}y")


@given(
    st.lists(TEXTS, min_size=1, max_size=4), st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]), st.booleans()
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, texts, separator, line_end, quote_all):
    folder = tmp_path_factory.mktemp("table")
    clip(folder / "a.wav", 10)
    out = io.StringIO()
    quoting = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    rows = [["id", "path", "text", "n"], *([f"u{n}", "a.wav", text, n] for n, text in enumerate(texts))]
    csv.writer(out, delimiter=separator, lineterminator=line_end, quoting=quoting).writerows(rows)
    found = examples(put(folder / "t.csv", out.getvalue()))
    assert [(row["text"], row["n"]) for row in found.values()] == [(text, n) for n, text in enumerate(texts)]


def test_quotes_that_belong_to_the_text_stay(read):
    rows = read('path\tsentence\tn\na.wav\t"Open\t1\nb.flac\tand shut"\t2\n', "t.tsv")
    assert column(rows, "text") == ['"Open', 'and shut"']


def test_other_columns_keep_their_names_and_numbers_stay_numbers(read):
    rows = read(",path,classID,Noise-Type,score,zip\n0,a.wav,3,car,1e-05,007\n1,b.flac,4,NA,NaN,10\n")
    assert {name: value for name, value in rows["a"].items() if name != "audio"} == {
        "column1": 0, "classID": 3, "Noise-Type": "car", "score": 1e-05, "zip": "007"
    }  # fmt: skip
    assert rows["b"]["score"] is None
    assert rows["b"]["Noise-Type"] == "NA"


def test_a_cell_that_spoils_a_column_of_numbers_is_named(read, caplog):
    assert column(read("path,snr\na.wav,1.5\nb.flac,#DIV/0!\nlong.flac,2\n"), "snr") == ["1.5", "#DIV/0!", "2"]
    assert "'snr' is no column of numbers, as one cell is '#DIV/0!'" in caplog.text


def test_a_spreadsheet_with_semicolons_may_write_decimal_commas(read, sounds):
    rows = read("id;path;start;end;score\nu;long.flac;0,5;2;0,25\n")
    np.testing.assert_array_equal(rows["u"]["audio"], sounds["long"][4000:16_000])
    assert rows["u"]["score"] == 0.25


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("a.wav|Good morning.|17\nb.flac|It is late.|17\n", [("Good morning.", "17"), ("It is late.", "17")]),
        ("a.wav|p225|Good morning.\nb.flac|p226|It is late.\n", [("Good morning.", "p225"), ("It is late.", "p226")]),
        ("a.wav\t3\t你好\nb.flac\t4\t再见\n", [("你好", "3"), ("再见", "4")]),
        ("My list\n\na.wav,text\nb.flac,key\n", [("text", None), ("key", None)]),
        ("Transcript\na.wav|one two|\nb.flac|three|\n", [("one two", None), ("three", None)]),
        ("a|As it is|\nb|the 2nd|the second\n", [("As it is", None), ("the second", None)]),
        ("a.wav good morning\nb.flac it is, late\n", [("good morning", None), ("it is, late", None)]),
        ("a|No. 1|number 1\nb|the 2nd|the second\n", [("number 1", None), ("the second", None)]),
    ],
)
def test_with_no_header_the_rows_may_settle_the_roles(read, tmp_path, text, wanted):
    clip(tmp_path / "b.wav")
    assert [(row["text"], row.get("speaker")) for row in read(text, "list.txt").values()] == wanted


@pytest.mark.parametrize(
    "text",
    ["a.wav|Good day|Guten Tag\n", "a.wav|Good day|en\n", "a.wav|17\n", "a.wav|Good day|1.5\n", "a.wav|x|y|z z\n"],
)
def test_with_two_readings_it_shows_both_and_columns_chooses(read, text):
    with pytest.raises(sb.OptionError, match=r"list\.txt:1.*--columns audio,\S+ takes .*, and --columns audio,"):
        read(text, "list.txt")
    cells = text.strip().split("|")
    names = ["audio", "text", "more", "last"][: len(cells)]
    assert column(read(text, "list.txt", columns=names), "text") == [cells[1]]


def test_names_replace_a_header_and_a_dict_renames(read, sounds):
    text = "noisy,clean,text,raw\na.wav,b.flac,one,One!\n"
    (row,) = read(text, columns=["before", "audio", "norm", "text"]).values()
    np.testing.assert_equal(row, {"audio": sounds["b"], "before": sounds["a"], "text": "One!", "norm": "one"})
    (row,) = read(text, columns={"audio": "clean", "text": "raw"}).values()
    np.testing.assert_equal(row, {"audio": sounds["b"], "noisy": sounds["a"], "text": "One!", "text_": "one"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path\ttext\tnote\na.wav\tone\ttwo\t\nb.flac\tthree\t\n", r"t\.csv:2: the row has 4 cells"),
        ("path,text,\na.wav,one,two\n", r"t\.csv:2: the row has 3 cells"),
        ("a.wav|one | two\nb.flac|three\n", r"t\.csv:2 has the 2 cells"),
        ("path,text,text\na.wav,x,y\n", "two columns called"),
        ("path,text\na.wav,x\n,y\n", r"t\.csv:3.*its path is empty"),
        ("path,start,end\nlong.flac,0,8000\n", r"as milliseconds they are 0 to 8 s \(--field start_ms=start.*0 to 1 s"),
        ("path,start,end\na.wav,0,1\nlong.flac,NaN,2\n", r"t\.csv:3.*its start is empty"),
        ("path,start_time\na.wav,130\nb.flac,40\nlong.flac,5\n", r"t\.csv:2.*as in most rows.*--field start= "),
        ("path,channel\ncall.wav,1\n", "channel_from_0=channel"),
        ("path,t0,t1\nlong.flac,0.5,2\nlong.flac,3,5\n", "--field start=t0 --field end=t1"),
        ("path,t0,t1\nlong.flac,0.5,2\na.wav,0.1,0.9\nlong.flac,3,5\n", "--field start=t0 --field end=t1"),
        ("path,a,b\nlong.flac,0:01,0:02\nlong.flac,0:03,0:05\n", "--field start=a --field end=b"),
        ("path,t0,len\nlong.flac,2.5,2\nlong.flac,6,1\n", "--field start=t0 --field duration=len"),
        ("path,starts,ends\nlong.flac,0.5,2\nlong.flac,3,5\n", "--field start=starts --field end=ends"),
        ("path,n,start,length\nlong.flac,1,0.5,2\n", r"t\.csv:2.*--field end=length or --field duration=length"),
        ("path,start_s,end_sample\nlong.flac,0.5,16000\n", "Write both in one unit"),
        ("path,start,duration\nlong.flac,1.5,1\nlong.flac,3,0\n", r"t\.csv:3.*is empty"),
        ("path,start,duration\nlong.flac,1.5,1\nlong.flac,3,-2\n", r"t\.csv:3.*is empty"),
        ("path,start,end\nlong.flac,1.5,2\nlong.flac,3,0\n", r"t\.csv:3.*is empty"),
        ('path,text\na.wav,"Open\nb.flac,and shut"\n', r"t\.csv:2: a quote is opened and swallows"),
        ('{"u": {"wav": "a.wav"}, "u": {"wav": "b.flac"}}', "the name 'u' twice"),
        ('{\n"u": {"wav": "a.wav"},\n"u": {"wav": "b.flac"}\n}', "the name 'u' twice"),
        ('{"wav": "a.wav", "text": "\\ud83d\\ude00"}\n{"wav": "b.flac", "x": ["\\ud83d"]}', r"t\.csv:2: .* half of a"),
        ("path,text\nhttps://example.invalid/a.wav,x\n", "must be local"),
    ],
)
def test_what_is_wrong_or_unclear_is_refused_with_its_line(read, text, message):
    with pytest.raises(sb.Error, match=message):
        read(text)


@pytest.mark.parametrize(
    ("header", "one", "two", "options"),
    [
        ("begin_time,end_time", "0.5,2.25", "3.0,5.0", {}),
        ("start,stop", "0.5,2.25", "3,5", {}),
        ("start,stop", "4000,18000", "24000,40000", {}),
        ("Start (ms),End (ms)", "500,2250", "3000,5000", {}),
        ("start_frame,end_frame", "4000,18000", "24000,40000", {}),
        ("start,end", "4000,18000", "24000,40000", {}),
        ("start,end,duration", "500,2250,1.75", "3000,5000,2", {}),
        ("start_s,end_ms", "0.5,2250", "3,5000", {}),
        ("start_ts,finish_ts", "0.5,2.25", "3,5", {}),
        ("tbeg,tdur", "0.5,1.75", "3,2", {}),
        ("start,length", "0.5,1.75", "3,2", {"columns": {"duration": "length"}}),
        ("onset,offset", "0.5,2.25", "3,5", {}),
        ("offset,duration", "0.5,1.75", "3,2", {}),
        ("start,end", "00:00:00.500,00:00:02.250", "0:03,0:05", {}),
        ("start,end", "500,2250", "3000,5000", {"columns": {"start_ms": "start", "end_ms": "end"}}),
        ("t0,t1", "0.5,2.25", "3,5", {"columns": {"start": "t0", "end": "t1"}}),
    ],
)
def test_the_unit_of_times_is_settled_for_the_whole_table(read, sounds, header, one, two, options):
    rows = read(f"path,{header}\nlong.flac,{one}\nlong.flac,{two}\n", **options)
    np.testing.assert_equal(column(rows, "audio"), [sounds["long"][4000:18_000], sounds["long"][24_000:40_000]])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("path,start,end\na.wav,0,1\nb.flac,30,31\n", {}),
        ("path,start,end\na.wav,-1,-1\nb.flac,0,-1\n", {}),
        ("path,start,class\na.wav,0,3\nb.flac,0,4\n", {"columns": {"end": None}}),
        ("path,duration\na.wav,0.5\nb.flac,0.25\n", {}),
        ("path,start,end\na.wav,0.25,0.5\nb.flac,0.5,0.75\n", {"columns": {"start": None}}),
    ],
)
def test_times_that_do_not_cut_leave_the_clips_whole(read, sounds, text, options):
    np.testing.assert_equal(column(read(text, **options), "audio"), [sounds["a"], sounds["b"]])


@pytest.mark.parametrize("sides", ["AB", "01", "12", "LR"])
def test_a_row_gets_its_own_channel(read, sounds, sides):
    rows = read(f"path,channel\ncall.wav,{sides[0]}\ncall.wav,{sides[1]}\n")
    np.testing.assert_equal(column(rows, "audio"), list(sounds["call"]))


def test_nemo_rows_mean_what_nemo_reads(read, tmp_path, sounds):
    odd = clip(tmp_path / "odd.wav", 9877)
    rows = read(
        jsonl(
            {"audio_filepath": "long.flac", "duration": 2.0},
            {"audio_filepath": "long.flac", "offset": 2.00009, "duration": 0.50009},
            {"audio_filepath": "odd.wav", "duration": 1.23},
            {"audio_filepath": "a.wav", "duration": 7.0, "_skipme": ""},
            {"audio_filepath": "b.flac", "duration": 1.0, "_skipme": "wrong transcript"},
            {"audio_filepath": ["a.wav", "b.flac"], "offset": 0.5, "duration": 0.25},
        ),
        "t.json",
    )
    long = sounds["long"]
    stacked = np.stack([sounds["a"], sounds["b"]])[:, 4000:6000]
    np.testing.assert_equal(column(rows, "audio"), [long[:16_000], long[16_000:20_000], odd, sounds["a"], stacked])


def test_tarred_members_may_have_another_suffix(tmp_path, sounds):
    pack(tmp_path / "tarred" / "audio_0.tar", {"x.flac": (tmp_path / "b.flac").read_bytes()})
    put(
        tmp_path / "tarred" / "tarred_audio_manifest.json",
        jsonl({"audio_filepath": "x.wav", "text": "hi", "shard_id": 0}),
    )
    np.testing.assert_equal(both(tmp_path / "tarred"), {"x": {"audio": sounds["b"], "text": "hi", "shard_id": 0}})


@pytest.mark.parametrize("shard_format", ["tar", "parquet"])
def test_every_audio_column_and_list_of_clips_becomes_a_field(read, tmp_path, sounds, shard_format):
    np.save(tmp_path / "x.npy", np.arange(6).reshape(3, 2))
    row = {"audio": "long.flac", "offset": 1, "duration": 1, "wav": "long.flac", "prompt": "a.wav", "emb": "x.npy"}
    row |= {"takes": ["b.flac", "a.wav"], "cut": {"file": "long.flac", "start": 8000, "stop": 12_000}}
    (found,) = read(jsonl(row), "t.jsonl", shard_format=shard_format).values()
    second = sounds["long"][8000:16_000]
    wanted = {"audio": second, "wav_": second, "prompt": sounds["a"], "takes_0": sounds["b"], "takes_1": sounds["a"]}
    wanted |= {"cut": second[:4000], "emb": np.arange(6).reshape(3, 2)}
    np.testing.assert_equal({name: found[name] for name in wanted}, wanted)


@pytest.mark.parametrize("shard_format", ["tar", "parquet"])
def test_lists_get_one_type_for_the_whole_table(read, shard_format):
    one = {"id": "u", "f0": [1, 2], "ids": [], "ragged": [1], "keys": "k"}
    two = {"id": "v", "f0": [0.5], "ids": [7], "ragged": [[1], [2, 3]], "keys": "l"}
    rows = read(jsonl(one, two), "t.jsonl", shard_format=shard_format)
    assert [(row["f0"].dtype.name, row["ids"].tolist()) for row in rows.values()] == [("float64", []), ("float64", [7])]
    assert column(rows, "ragged") == [[1], [[1], [2, 3]]]


@pytest.mark.parametrize("shard_format", ["tar", "parquet"])
def test_a_corpus_whose_only_sequence_some_rows_lack_is_read_with_no_fields(read, shard_format):
    rows = read(jsonl({"id": "u", "ids": [1, 2]}, {"id": "v"}), "t.jsonl", shard_format=shard_format)
    assert [row["ids"].tolist() for row in rows.values()] == [[1, 2], []]


def test_transcripts_may_lie_in_files(read, tmp_path):
    put(tmp_path / "txt" / "a.txt", "spoken\r\nwords\r\n")
    assert column(read("a.wav,txt/a.txt\n"), "text") == ["spoken words"]


def test_paths_start_at_one_root(tmp_path, sounds):
    clip(tmp_path / "dev" / "b.flac", 100)
    table = put(tmp_path / "dev" / "metadata.csv", "file_name\na.wav\nb.flac\n")
    with pytest.raises(sb.ExampleError, match=r"metadata\.csv:2: example 'a'.*dev/a\.wav does not exist"):
        examples(table)
    assert {key: len(row["audio"]) for key, row in examples(table, on_error="skip").items()} == {"b": 100}
    np.testing.assert_equal(column(both(table, root=tmp_path), "audio"), [sounds["a"], sounds["b"]])


def test_bare_names_are_found_in_subfolders_only_if_that_leaves_no_doubt(tmp_path):
    wanted = clip(tmp_path / "audio" / "fold3" / "x.wav")
    table = put(tmp_path / "meta" / "t.csv", "slice_file_name,class\nx.wav,dog\n")
    np.testing.assert_equal(both(table), {"x": {"audio": wanted, "class": "dog"}})
    clip(tmp_path / "audio" / "fold4" / "x.wav")
    with pytest.raises(sb.OptionError, match=r"fold3/x\.wav or \S+fold4/x\.wav"):
        both(table)


def test_a_table_with_no_audio_or_no_text_says_why(tmp_path, caplog):
    wanted = clip(tmp_path / "2020" / "u1.wav")
    table = put(tmp_path / "t.tsv", "id\tsaid\nu1\thello\n")
    assert examples(table) == {"u1": {"said": "hello"}}
    assert "gives no audio" in caplog.text and "--field text=COLUMN" in caplog.text
    found = both(table, columns={"audio": "id", "text": "said"})
    np.testing.assert_equal(found, {"u1": {"audio": wanted, "text": "hello"}})


def test_a_header_of_unknown_names_is_told_by_the_numbers_below_it(read, sounds):
    text = "fname,labels,votes\na,dog,3\n"
    assert read(text) == {"t-0": {"fname": "a", "labels": "dog", "votes": 3}}
    for columns in ({"audio": "fname"}, ["audio", "labels", "votes"]):
        np.testing.assert_equal(read(text, columns=columns), {"a": {"audio": sounds["a"], "labels": "dog", "votes": 3}})


def test_words_before_a_path_are_columns(read):
    with pytest.raises(sb.OptionError, match="--columns speaker,audio takes no text"):
        read("id1 a.wav\n", "list.txt")
    assert column(read("# Speakers\nid1 a.wav\n", "list.txt", columns=["speaker", "audio"]), "speaker") == ["id1"]


def test_gigaspeech_lists_segments_inside_recordings(read, sounds):
    segments = [{"sid": "s1", "begin_time": 1, "end_time": 2.5, "text": "one"}]
    (row,) = read(json.dumps({"audios": [{"aid": "x", "path": "long.flac", "segments": segments}]}), "t.json").values()
    np.testing.assert_equal((row["audio"], row["text"], row["aid"]), (sounds["long"][8000:20_000], "one", "x"))


def test_a_name_may_start_with_a_space_and_other_paths_above_the_clips(tmp_path):
    wanted = clip(tmp_path / "wavs" / " x.wav", seed=1)
    clip(tmp_path / "wavs" / "y.wav")
    prompt = clip(tmp_path / "prompts" / "p.wav", seed=2)
    rows = both(put(tmp_path / "t.csv", "file_name,prompt\n x.wav,prompts/p.wav\ny.wav,prompts/p.wav\n"))
    np.testing.assert_equal(rows["x"], {"audio": wanted, "prompt": prompt})


def test_a_column_that_cannot_have_the_role_it_is_given_is_refused(read):
    with pytest.raises(sb.OptionError, match=r"'said' holds values such as .* not a text"):
        read(jsonl({"audio": "a.wav", "said": [{"w": "x"}]}), "t.jsonl", columns={"text": "said"})


def test_one_clip_may_have_several_rows_but_a_given_key_may_not(read):
    assert list(read("path,text\na.wav,one\na.wav,two\n")) == ["a", "a-2"]
    with pytest.raises(sb.ShardError, match=r"t\.csv:3: the key 'u' is repeated"):
        read("id,path\nu,a.wav\nu,b.flac\n")


def test_columns_that_would_fit_as_times_are_none_if_they_go_with_the_recording(read, sounds):
    rows = read("path,channels,rate\na.wav,1,8000\nb.flac,1,8000\na.wav,1,8000\n")
    np.testing.assert_equal(column(rows, "audio"), [sounds["a"], sounds["b"], sounds["a"]])


@pytest.mark.parametrize("shard_format", ["tar", "parquet"])
def test_no_name_of_a_column_hides_its_values(read, shard_format):
    given = {"id": "u", "audio": "a.wav", "text": "lower", "Text": "Upper", "__key__": "k", "__where__": "w"}
    (row,) = read(jsonl(given), "t.jsonl", shard_format=shard_format).values()
    del row["audio"]
    assert row == {"text": "lower", "Text": "Upper", "__key___": "k", "__where___": "w"}


def test_a_column_cannot_have_two_names(read):
    with pytest.raises(sb.OptionError, match="'said' cannot be both 'text' and 'words'"):
        read("path,said\na.wav,x\n", columns={"text": "said", "words": "said"})


def test_metadata_below_the_metadata_that_is_read_is_named(tmp_path, sounds, caplog):
    put(tmp_path / "metadata.csv", "file_name\na.wav\n")
    put(tmp_path / "more" / "metadata.csv", "file_name\nx.wav\n")
    assert list(examples(tmp_path)) == ["a"]
    assert "more/metadata.csv below it is not" in caplog.text
