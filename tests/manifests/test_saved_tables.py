"""Tables as R, pandas, YAML writers and Festival save them, and JSON that nests its clips."""

import json
import sys

import numpy as np
import pandas as pd
import pytest

import streambatch as sb
from tests.manifests.both import both, clip, column, put
from tests.manifests.test_kaldi import listed
from tests.manifests.test_tables import jsonl

TEXTS = ['Say "hi", Bob', "it is late"]
FRAME = pd.DataFrame({"path": ["a.wav", "b.wav"], "text": TEXTS, "snr": [1.5, 2]})


@pytest.fixture
def sounds(tmp_path):
    return [clip(tmp_path / name, 8000, seed) for seed, name in enumerate(["a.wav", "b.wav"])]


@pytest.fixture
def rows(tmp_path, sounds):
    """The listed values, with a clip as its file's name and any times. Listing is much faster than reading."""

    def plain(value):
        if not hasattr(value, "files"):
            return value
        name = value.files[0].rpartition("/")[2]
        return (name, value.span.start, value.span.stop) if hasattr(value, "span") else name

    def read(text, name="t.txt", **options):
        entries, context = listed(put(tmp_path / name, text), **options)
        read.notices = " ".join(context.report.notices)
        read.keys = [entry.key for entry in entries]
        return [{name: plain(value) for name, value in entry.values.items()} for entry in entries]

    return read


def said(rows):
    return [(row["audio"], row["text"], row["snr"]) for row in rows]


SAID = [("a.wav", TEXTS[0], 1.5), ("b.wav", TEXTS[1], 2)]
R_DEFAULT = '"path" "text" "snr"\n"1" "a.wav" "Say \\"hi\\", Bob" 1.5\n"2" "b.wav" "it is late" 2\n'


@pytest.mark.parametrize(
    "text",
    [
        R_DEFAULT,
        '"path" "text" "snr"\n"a.wav" "Say \\"hi\\", Bob" 1.5\n"b.wav" "it is late" 2\n',
        '"snr"\t"path"\t"text"\n"x"\t1.5\t"a.wav"\t"Say \\"hi\\", Bob"\n"y"\t2\t"b.wav"\t"it is late"\n',
        '"path","text","snr"\n"1","a.wav","Say \\"hi\\", Bob",1.5\n"2","b.wav","it is late",2\n',
        '"","path","text","snr"\n"1","a.wav","Say ""hi"", Bob",1.5\n"2","b.wav","it is late",2\n',
        '"";"path";"text";"snr"\n"1";"a.wav";"Say ""hi"", Bob";1,5\n"2";"b.wav";"it is late";2\n',
        'text\tpath\tsnr\n3\tSay "hi", Bob\ta.wav\t1.5\n7\tit is late\tb.wav\t2\n',
        'path snr text\n1 a.wav 1.5 Say "hi", Bob\n2 b.wav 2 it is late\n',
        'path snr text\na.wav 1.5 Say "hi", Bob\nb.wav 2 it is late\n',
        FRAME.to_csv(sep=" ", index=False),
        FRAME.to_csv(index_label=False),
    ],
)
def test_r_and_pandas_tables(rows, text):
    assert said(rows(text)) == SAID


@pytest.mark.parametrize("names", ["audio,text,snr", "row,audio,text,snr"])
def test_names_may_leave_out_the_row_names(rows, names):
    assert said(rows(R_DEFAULT, columns=tuple(names.split(",")))) == SAID


@pytest.mark.parametrize(
    "text",
    [
        "path,text\na.wav,one, two\nb.wav,three, four\n",
        "id,text\n1,Hello, world\n2,Yes, no\n",
        "speaker,path\nSmith, John,a.wav\nDoe, Jane,b.wav\n",
        "duration,path\n1,5,a.wav\n2,25,b.wav\n",
        '"path","text"\n"a.wav","one","x"\n"b.wav","two","y"\n',
        "path,text\n1,a.wav,one\nb.wav,two\n",
        "path text speaker\na.wav hello there bob\nb.wav hi ann\n",
    ],
)
def test_a_cell_too_many_is_no_row_name_unless_the_rows_show_it(rows, text):
    with pytest.raises(sb.ShardError, match=r"t\.csv:2: the row has \d cells.*--columns"):
        rows(text, "t.csv")


def test_names_settle_a_cell_too_many(rows):
    found = rows("clip\tsaid\n1\ta.wav\tone\n2\tb.wav\ttwo\n", columns=("n", "audio", "text"))
    assert found == [{"audio": "a.wav", "n": 1, "text": "one"}, {"audio": "b.wav", "n": 2, "text": "two"}]


def test_row_numbers_are_no_speakers_and_a_short_first_row_is_no_header(rows):
    assert rows('"x"\n"1" "a.wav"\n"2" "b.wav"\n')[1] == {"audio": "b.wav", "column1": 2}
    with pytest.raises(sb.OptionError, match="--columns column1,audio,text"):
        rows("0,a.wav,good day\n1,b.wav,good night\n")
    rows("u|good day\nv|good night|ann\n", columns=("id", "text", "speaker"))
    assert rows.keys == ["u", "v"]


def test_a_backslash_before_a_closing_quote_stays(rows):
    assert rows('path,text\na.wav,"one \\"\nb.wav,"two"\n')[0]["text"] == "one \\"


@pytest.mark.parametrize("shard_format", ["tar", "parquet"])
def test_of_names_that_differ_in_case_the_plain_one_has_the_role(tmp_path, sounds, shard_format):
    text = "ID,id,Audio,audio,Speaker,speaker,Start,start,end\nX,u,b.wav,a.wav,Ann,s1,0.1,0.5,0.75\n"
    row = both(put(tmp_path / "t.csv", text), shard_format=shard_format)["u"]
    wanted = {"ID": "X", "Speaker": "Ann", "speaker": "s1", "Start": 0.1, "start": 0.5, "end": 0.75}
    np.testing.assert_equal(row, {**wanted, "audio": sounds[0][4000:6000], "Audio": sounds[1][4000:6000]})


def test_with_no_plain_name_the_user_chooses(rows):
    text = "path,Text,TEXT\na.wav,One,ONE\n"
    with pytest.raises(sb.OptionError, match=r"t\.txt, the text could be 'Text' or 'TEXT'.*--field text="):
        rows(text)
    assert rows(text, renames={"text": "TEXT"}) == [{"audio": "a.wav", "text": "ONE", "Text_": "One"}]


def test_a_short_row_is_named_or_if_its_cells_seem_moved_refused(rows):
    assert rows("path,text,speaker\na.wav,good day,ann\nb.wav,good night\n")[1]["text"] == "good night"
    assert "1 row(s) have too few cells" in rows.notices and "t.txt:3 is read as" in rows.notices
    with pytest.raises(sb.ShardError, match=r"t\.txt:2: .*'good night' could be its 'speaker' or its 'text'"):
        rows("path,speaker,text\nb.wav,good night\na.wav,ann,good day\n")


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orient", ["split", "records", "index", "columns", "table"])
def test_every_orient_of_pandas_that_has_names(rows, orient, indent):
    assert said(rows(FRAME.to_json(orient=orient, indent=indent), "t.json")) == SAID


@pytest.mark.parametrize("orient", ["split", "index", "columns"])
def test_an_index_of_names_gives_the_keys(rows, orient):
    rows(FRAME.set_axis(["u", "v"]).to_json(orient=orient), "t.json")
    assert rows.keys == ["u", "v"]


def test_lists_of_cells_and_of_columns(rows):
    cells = FRAME.values.tolist()
    assert said(rows(json.dumps([list(FRAME), *cells]), "t.json")) == SAID
    assert said(rows(json.dumps(FRAME.to_dict("list")), "t.json")) == SAID
    assert said(rows(jsonl(*cells), "t.jsonl", columns=("audio", "text", "snr"))) == SAID
    assert rows('[["a.wav", 7, "good day"]]', "t.json") == [{"audio": "a.wav", "text": "good day", "speaker": "7"}]
    assert rows('{"a.wav": "one", "b.wav": "two"}', "t.json")[1] == {"audio": "b.wav", "text": "two"}
    with pytest.raises(sb.OptionError, match=r"entry 1: the table has no header.*--columns audio,text,column3"):
        rows(json.dumps(cells), "t.json")
    with pytest.raises(sb.ShardError, match=r"entry 2: .* the table has 2 columns"):
        rows('[["a.wav", "one"], ["b.wav"]]', "t.json")


def test_an_object_of_lists_is_not_one_example(rows):
    groups = {"train": [{"path": "a.wav"}], "test": [{"path": "b.wav"}]}
    assert rows(json.dumps(groups), "t.json")[1] == {"audio": "b.wav", "split": "test"}
    assert "which are all read" in rows.notices
    for text in ('["a.wav", "b.wav"]', '{"path": ["a.wav", "b.wav"]}', '{"x": [{"wav": "a.wav"}, {"wav": "b.wav"}]}'):
        assert rows(text, "t.json") == [{"audio": "a.wav"}, {"audio": "b.wav"}]
    with pytest.raises(sb.ShardError, match="could be columns or groups"):
        rows('{"ann": ["a.wav"], "bob": ["b.wav"]}', "t.json")


SEGMENTS = [{"start": 0, "end": 0.5, "text": "one"}, {"start": 0.5, "end": 0.75, "text": "two"}]


def test_segments_are_examples_if_the_user_names_one_of_their_columns(rows):
    text = jsonl({"id": "r", "audio": "a.wav", "text": "all", "parts": SEGMENTS}, {"audio": "b.wav", "parts": []})
    assert rows(text)[0] == {"audio": "a.wav", "text": "all", "parts": SEGMENTS}
    assert "--field start=parts.start" in rows.notices
    _, second = rows(text, renames={"start": "parts.start"})
    assert second == {"audio": ("a.wav", 0.5, 0.75), "parent_id": "r", "parent_text": "all", **SEGMENTS[1]}
    assert "1 row(s) have no 'parts'" in rows.notices
    with pytest.raises(sb.OptionError, match=r"could count from the row's offset=0\.2"):
        rows(jsonl({"audio": "a.wav", "offset": 0.2, "parts": SEGMENTS}), renames={"start": "parts.start"})


@pytest.mark.parametrize(
    ("outer", "inner"),
    [({"parent_id": "p", "id": "r"}, {}), ({"id": "r", "parent_id": "p"}, {}), ({"id": "r"}, {"parent_id": "p"})],
)
def test_a_rows_id_takes_a_free_name(rows, outer, inner):
    text = jsonl(
        {"audio": "a.wav", **outer, "parts": [SEGMENTS[0] | inner]},
        {"audio": "b.wav", "id": "s", "parts": SEGMENTS[:1]},
    )
    first, second = rows(text, renames={"start": "parts.start"})
    assert (first["parent_id"], first["parent_id_"], second["parent_id_"]) == ("p", "r", "s")


@pytest.mark.parametrize(("outer", "inner"), [("start_ms", "start"), ("offset", "seg_begin"), ("Beg (s)", "start_sec")])
def test_two_starts_are_refused_under_any_name(rows, outer, inner):
    text = jsonl({"audio": "a.wav", outer: 0.2, "parts": [{inner: 0.1, "end": 0.5}]})
    with pytest.raises(sb.OptionError, match="could count from the row's"):
        rows(text, renames={"start": f"parts.{inner}"})


def test_a_speakers_utterances_are_examples(rows):
    own = [{"path": "a.wav", "text": "one"}, {"wav": {"file": "b.wav"}, "text": "two"}]
    assert rows(jsonl({"speaker": "s", "utterances": own})) == [
        {"audio": "a.wav", "text": "one", "speaker": "s"},
        {"audio": "b.wav", "text": "two", "speaker": "s"},
    ]


def test_nested_clips_become_fields_and_are_cut_by_their_own_times(rows):
    sources = [{"path": "b.wav", "start": 0.25, "end": 0.5}, {"src": "a.wav", "gain": 2}]
    (row,) = rows(jsonl({"audio": "a.wav", "sources": sources, "pair": {"noisy": "a.wav", "clean": "b.wav"}}))
    assert (row["sources"], row["sources_0"], row["sources_1_src"]) == (sources, ("b.wav", 0.25, 0.5), "a.wav")
    assert (row["audio"], row["pair_noisy"], row["pair_clean"]) == ("a.wav", "a.wav", "b.wav")


def test_must_c_has_its_texts_beside_its_segments(tmp_path):
    talk = clip(tmp_path / "wav" / "ted_1.wav")
    row = "- {{duration: 0.250000, offset: {}, rW: 9, speaker_id: spk.1, wav: ted_1.wav}}\n"
    put(tmp_path / "txt" / "train.en", "one\ntwo\n")
    put(tmp_path / "txt" / "train.de", "eins\nzwei\n")
    found = both(put(tmp_path / "txt" / "train.yaml", row.format(0.125) + row.format(0.5)), columns={"text": "de"})
    np.testing.assert_equal(column(found, "audio"), [talk[1000:3000], talk[4000:6000]])
    assert (column(found, "text"), column(found, "en")) == (["eins", "zwei"], ["one", "two"])


@pytest.mark.parametrize(
    "text",
    [
        "- &all {id: 19_198, wav: a.wav, text: no, n: 1:30}\n- {<<: *all, id: 007, text: 1.50, n: 2}\n",
        "19_198:\n  wav: a.wav\n  text: no\n  n: 1:30\n007:\n  wav: a.wav\n  text: 1.50\n  n: 2\n",
        "---\nkey: 19_198\nwav: a.wav\ntxt: no\nn: 1:30\n---\nkey: 007\nwav: a.wav\ntxt: 1.50\nn: 2\n",
    ],
)
def test_yaml_keeps_texts_and_ids_as_written(rows, text):
    assert [(row["text"], row["n"]) for row in rows(text, "t.yml")] == [("no", "1:30"), ("1.50", 2)]
    assert rows.keys == ["19_198", "007"]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("- wav: !!python/object/apply:os.getcwd []\n", r"t\.yaml:1: the tag .* is never loaded"),
        ("- a: &a [1]\n  b: &b [*a, *a]\n", r"t\.yaml:2: \*a is unknown, or lies inside an anchor"),
        ("- wav: a.wav\n  wav: b.wav\n", r"t\.yaml:2: the name 'wav' comes twice"),
        ("- {wav: a.wav\n", r"t\.yaml is not valid YAML"),
        ("- " + "[" * 200 + "]" * 200, "nested over"),
    ],
)
def test_yaml_that_is_no_plain_data_is_refused(rows, text, why):
    with pytest.raises(sb.ShardError, match=why):
        rows(text, "t.yaml")


def test_yaml_names_its_extra(rows, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(sb.MissingExtraError, match="'yaml' extra"):
        rows("- {wav: a.wav}\n", "t.yaml")


def test_festival_prompts_alone_and_in_their_folder(tmp_path):
    voice = tmp_path / "cmu_us_bdl_arctic"
    sound = clip(voice / "wav" / "arctic_a0001.wav")
    prompts = put(voice / "etc" / "txt.done.data", '( arctic_a0001 "Say \\"hi\\", (Bob)." )\n')
    row = {"audio": sound, "text": 'Say "hi", (Bob).'}
    np.testing.assert_equal(both(prompts), {"arctic_a0001": row})
    np.testing.assert_equal(both(voice), {"arctic_a0001": {**row, "speaker": "bdl"}})
    with pytest.raises(sb.ShardError, match=r'data:2: expected \( key "text" \)'):
        listed(put(prompts, '( arctic_a0001 "One" )\n( arctic_a0002 "Two\n'))
