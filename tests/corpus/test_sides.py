"""What `join` takes, and how its rows find their examples."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streambatch as sb
from streambatch.convert.corpus import convert
from streambatch.corpus.sidefiles import caching
from tests.corpora import encoded, pack, signal
from tests.manifests.both import clip, column, examples, put

KEYS = ["a", "b", "c"]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    out = tmp_path_factory.mktemp("main")
    rows = ({"key": key, "audio": (np.zeros(24_000, "i2"), 8000), "text": "old", "alias": f"x{key}"} for key in KEYS)
    sb.write(rows, out)
    return out


@pytest.fixture
def listed(tmp_path):
    """A manifest that is not in the order of its keys."""
    for seed, key in enumerate("cab"):
        clip(tmp_path / "noisy" / f"{key}.wav", 80, seed)
    return put(tmp_path / "noisy" / "list.csv", "path,text\nc.wav,old\na.wav,old\nb.wav,old\n")


@pytest.fixture
def clean(tmp_path):
    return {key: clip(tmp_path / "clean" / f"{key}.wav", 80, seed) for seed, key in enumerate(KEYS, 7)}


def joined(main, join, name, **options):
    return column(examples(main, join=join, **options), name)


def test_a_folder_of_audio_is_joined_to_a_manifest(listed, clean, tmp_path):
    rows = examples(listed, join={"clean": tmp_path / "clean"})
    np.testing.assert_equal({key: row["clean"] for key, row in rows.items()}, clean)
    assert not np.array_equal(rows["a"]["audio"], clean["a"])


CORPORA = {
    "list.csv": "path,sentence\na.wav,A\nb.wav,B\nc.wav,C\n",
    "list.json": jsonl({"audio_filepath": f"{key}.wav", "text": key} for key in KEYS),
    "list.txt": "a.wav\nb.wav\nc.wav\n",
    "wav.scp": "a a.wav\nb b.wav\nc c.wav\n",
}


@pytest.mark.parametrize("name", CORPORA)
def test_a_named_manifest_gives_its_audio_whatever_root_the_source_has(listed, clean, tmp_path, name):
    side = put(tmp_path / "clean" / name, CORPORA[name])
    rows = examples(sb.Source(listed, root=listed.parent), join={"clean": side})
    np.testing.assert_equal({key: row["clean"] for key, row in rows.items()}, clean)


def test_lhotse_cuts_give_their_audio_and_supervisions_alone_stay_a_table(shards, clean, tmp_path):
    lhotse = pytest.importorskip("lhotse")
    cuts = lhotse.CutSet.from_cuts(lhotse.Recording.from_file(tmp_path / "clean" / f"{k}.wav").to_cut() for k in KEYS)
    cuts.to_file(tmp_path / "cuts.jsonl.gz")
    np.testing.assert_equal(joined(shards, {"clean": tmp_path / "cuts.jsonl.gz"}, "clean"), list(clean.values()))
    rows = ({"id": key, "recording_id": key, "start": 0, "duration": 1, "text": key} for key in KEYS)
    assert joined(shards, put(tmp_path / "supervisions.jsonl", jsonl(rows)), "text") == KEYS


def test_a_joined_source_has_its_own_options(shards, clean, tmp_path):
    table = put(tmp_path / "lists" / "t.txt", "a|a.wav\nb|b.wav\nc|c.wav\n")
    side = sb.Source(table, columns=["name", "audio"], key="name", root=tmp_path / "clean")
    np.testing.assert_equal(joined(shards, {"clean": side}, "clean"), list(clean.values()))
    assert joined(shards, sb.Source(table, columns=["key", "origin"]), "origin") == ["a.wav", "b.wav", "c.wav"]
    for split in ("train", "dev"):
        put(tmp_path / "hyp" / f"{split}.csv", "id,guess\n" + "".join(f"{key},{split}\n" for key in KEYS))
    side = sb.Source(tmp_path / "hyp", split="dev", columns={"text": "guess"})
    assert joined(shards, side, "text") == ["dev"] * 3
    with pytest.raises(sb.OptionError, match="takes only key"):
        examples(shards, join=sb.Source(table, tags={"x": 1}))
    with pytest.raises(sb.OptionError, match="'nmae'"):
        examples(shards, join=sb.Source(tmp_path / "hyp" / "dev.csv", key="nmae"))


@pytest.mark.parametrize("title", ["path", "wav", "audio_filepath"])
@pytest.mark.parametrize("fields", [None, {"audio": sb.Audio("flac"), "sentence": sb.Text()}])
def test_a_plain_table_keeps_its_names_and_leaves_the_audio_alone(shards, clean, tmp_path, title, fields):
    side = put(tmp_path / "clean" / "t.csv", f"id,{title},sentence\n" + "".join(f"{k},{k}.wav,S\n" for k in KEYS))
    row = examples(shards, fields, join=side)["b"]
    assert (row["sentence"], row["audio"].shape, row.get(title)) == ("S", (24_000,), None if fields else "b.wav")


def test_a_table_gives_the_audio_that_a_source_lacks(clean, tmp_path):
    texts = put(tmp_path / "t.csv", "id,text\na,A\nb,B\nc,C\n")
    side = put(tmp_path / "clean" / "list.csv", CORPORA["list.csv"])
    rows = examples(texts, {"audio": sb.Audio()}, join=side)
    np.testing.assert_equal(column(rows, "audio"), list(clean.values()))


@pytest.mark.parametrize("key", [None, "audio_filepath"])
def test_nemos_tars_join_their_own_manifest(tmp_path, key):
    pack(tmp_path / "audio_0.tar", {f"{key}.wav": encoded(signal(80, 0), 8000, "WAV") for key in KEYS})
    rows = [{"audio_filepath": f"{key}.wav", "duration": 0.01, "text": key, "shard_id": 0} for key in KEYS]
    side = put(tmp_path / "tarred_audio_manifest.json", jsonl(rows))
    found = examples(tmp_path / "audio_0.tar", join=side, key=key)
    assert (column(found, "text"), found["a"]["audio"].shape) == (KEYS, (80,))


@pytest.mark.parametrize("key", [None, "File ID"])
@pytest.mark.parametrize("name", ["s.csv", "s.jsonl", "s.parquet"])
def test_a_key_column_may_have_any_name(shards, tmp_path, name, key):
    rows = [{"accent": accent, "File ID": own} for accent, own in zip("xyz", "cba", strict=True)]
    put(tmp_path / "s.csv", "Accents\n\naccent,File ID\nx,c\ny,b\nz,a\n")
    put(tmp_path / "s.jsonl", jsonl(rows))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "s.parquet")
    assert joined(shards, tmp_path / name, "accent", key=key) == ["z", "y", "x"]


def test_key_may_name_a_column_of_the_shards_alone_but_must_name_one(shards, tmp_path):
    side = put(tmp_path / "text", "xa A\nxb B\nxc C\n")
    assert joined(shards, side, "text", key="alias") == ["A", "B", "C"]
    with pytest.raises(sb.OptionError, match="'alais'"):
        examples(shards, join=side, key="alais")
    with pytest.raises(sb.OptionError, match=r"such as 'a', is missing from \S+: its own are like 'xa'"):
        examples(shards, join=side, on_error="skip")


def test_two_columns_of_keys_are_refused(shards, tmp_path):
    side = put(tmp_path / "pairs.csv", "clip,partner\na,b\nb,c\nc,a\n")
    with pytest.raises(sb.OptionError, match="key='clip' or key='partner'"):
        examples(shards, join=side)
    assert joined(shards, side, "partner", key="clip") == ["b", "c", "a"]


SAVED = {
    "plain.csv": "clip,accent,snr\na,x,1.5\nb,y,\nc,z,3\n",
    "excel.csv": "\ufeffMy table;;\r\n;;\r\nClip;Accent;SNR\r\na;x;1,5\r\n;;\r\nb;y;NA\r\nc;z;3\r\n",
    "tabs.txt": "clip\taccent\tsnr\ra\tx\t1.5\rb\ty\tNaN\rc\tz\t3",
    "pandas.csv": ",id,accent,snr\n0,a,x,1.5\n1,b,y,\n2,c,z,3.0\n",
    "index.csv": ",accent,snr\na,x,1.5\nb,y,\nc,z,3.0\n",
    "rows.out": jsonl({"id": k, "accent": a, "snr": s} for k, a, s in zip("abc", "xyz", (1.5, "NA", 3), strict=True)),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_is_read_as_people_save_it(shards, tmp_path, name):
    rows = examples(shards, join=put(tmp_path / name, SAVED[name]))
    assert (rows["a"].keys(), column(rows, "accent")) == ({"audio", "text", "alias", "accent", "snr"}, ["x", "y", "z"])
    assert column(rows, "snr") == [1.5, None, 3]


def test_a_table_without_a_header_needs_names(shards, tmp_path):
    side = put(tmp_path / "s.tsv", "a\tx\nb\ty\nc\tz\n")
    with pytest.raises(sb.OptionError, match=r"no header.*columns=\['key', 'name2'\]"):
        examples(shards, join=side)
    assert joined(shards, {"accent": side}, "accent") == ["x", "y", "z"]


def test_lists_of_numbers_get_one_type(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "_PART_BYTES", 1)
    rows = ({"id": key, "f0": f0} for key, f0 in zip(KEYS, ([1, 2], [], [0.5]), strict=True))
    found = joined(shards, put(tmp_path / "s.jsonl", jsonl(rows)), "f0")
    assert [(own.dtype, own.tolist()) for own in found] == [("f8", [1, 2]), ("f8", []), ("f8", [0.5])]


def test_an_unknown_format_is_not_taken_for_text_in_silence(shards, tmp_path, caplog):
    for name, line in (("s.mdtm", "speaker"), ("segments", "r 0.0 1.5"), ("s.txt", "1 0.0 5.0")):
        with pytest.raises(sb.OptionError, match="Cannot tell the format"):
            examples(shards, join=put(tmp_path / name, "".join(f"{key} {line}\n" for key in KEYS)))
    assert joined(shards, {"text": tmp_path / "s.mdtm"}, "text") == ["speaker"] * 3
    assert not caplog.text
    assert joined(shards, put(tmp_path / "hyp.txt", "a A\nb B\nc C\n"), "text") == ["A", "B", "C"]
    assert "hyp.txt is read as Kaldi text" in caplog.text


def turn(key, start, tail="x <NA> <NA>"):
    return f"SPEAKER {key} 1 {start} 0.5 <NA> <NA> {tail}\n"


def test_a_recording_with_no_turns_gets_none_but_some_must_have_them(shards, tmp_path, caplog):
    side = put(tmp_path / "a.rttm", ";; note\n" + turn("b", 2) + turn("B2", 0) + turn("b", 1))
    turns = [{"start": start, "duration": 0.5, "speaker": "x"} for start in (2, 1)]
    assert joined(shards, side, "supervisions") == [[], turns, []]
    assert "no line for 2 example(s)" in caplog.text
    for text in (turn("other", 0), ""):
        with pytest.raises(sb.OptionError, match="Every key of"):
            examples(shards, join=put(side, text))


@pytest.mark.parametrize(
    ("tail", "wanted"),
    [
        ("Speaker 1 <NA> <NA>", {"speaker": "Speaker 1"}),
        ("Mary Ann <NA>", {"speaker": "Mary Ann"}),
        ("Speaker 1 0.9 <NA>", {"speaker": "Speaker 1", "confidence": 0.9}),
        ("7", {"speaker": "7"}),
    ],
)
def test_a_speaker_may_have_spaces(shards, tmp_path, tail, wanted):
    side = put(tmp_path / "ref_rttm", turn("a", 0, tail))
    assert joined(shards, side, "supervisions")[0] == [{"start": 0, "duration": 0.5, **wanted}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.rttm", turn("a", 0, "Speaker 1 <NA>")),
        ("s.rttm", turn("a b", 0)),
        ("s.rttm", turn("a", "nan")),
        ("s.rttm", turn("a", 0).replace("SPEAKER", "SPEAKR")),
        ("s.stm", "a 1 Speaker 1 2.0 3.0 hello\n"),
        ("s.stm", "a 1 x 2.0 1.0 hello\n"),
        ("s.ctm", "a 1 * * <ALT_BEGIN>\n"),
        ("s.ctm", "a 1 0.0 1.0 New York\n"),
        ("s.uem", "a 0.0 1.0\n"),
        ("utt2dur", "a long\n"),
    ],
)
def test_a_doubtful_line_is_refused(shards, tmp_path, name, text):
    with pytest.raises(sb.ShardError, match=f"{name}:1: expected"):
        examples(shards, join=put(tmp_path / name, text))


STM = """;; LABEL "O" "Overall" "All"
a A anna 0.1 0.3 <o,f0,female> hello there
a B bob 1.0 2.0 <unk> hi
a A inter_segment_gap 2.0 2.5 <o,,unknown> IGNORE_TIME_SEGMENT_IN_SCORING
b A bob 0 1 plain
c A carl 0 1 <O>
"""


def test_stm_ctm_and_uem_each_give_their_segments(shards, tmp_path):
    stm = put(tmp_path / "s.stm.gz", gzip.compress(STM.encode()))
    ctm = put(tmp_path / "s.ctm", "a 1 0.1 0.2 hello 0.9\na 1 1 0.5 hi NA lex bob\nb 1 0 1 so\n")
    uem = put(tmp_path / "s.uem", "a 1 0.5 2.0\n")
    rows = examples(shards, join=[stm, {"words": ctm}, uem])
    anna = {"start": 0.1, "duration": 0.2, "speaker": "anna", "text": "hello there", "channel": "A"}
    assert rows["a"]["supervisions"] == [
        {**anna, "labels": ["o", "f0", "female"]},
        {"start": 1, "duration": 1, "speaker": "bob", "text": "<unk> hi", "channel": "B"},
    ]
    assert [(own["text"], own["labels"]) for own in rows["c"]["supervisions"]] == [("", ["O"])]
    assert rows["a"]["words"] == [
        {"start": 0.1, "duration": 0.2, "text": "hello", "confidence": 0.9},
        {"start": 1, "duration": 0.5, "text": "hi", "type": "lex", "speaker": "bob"},
    ]
    assert (column(rows, "regions"), rows["a"]["text"]) == ([[{"start": 0.5, "duration": 1.5}], [], []], "old")
    with pytest.raises(sb.OptionError, match="would both be 'supervisions'"):
        examples(shards, join=[stm, ctm])


def test_regions_move_with_chunks(shards, tmp_path):
    uem = put(tmp_path / "s.uem", "a 1 0.5 2.0\n")
    dataset = sb.BatchDataset(
        shards, join=uem, max_cuts=3, chunking=sb.Chunking(8000), ordering="stored", shuffle=False
    )
    spans = [[(own["start"], own["duration"]) for own in row] for row in next(iter(dataset))["regions"]]
    assert spans == [[(0.5, 0.5)], [(0, 1)], []]


def test_the_sides_of_a_call_may_be_examples_of_their_own(tmp_path):
    sb.write(({"key": f"sw-{side}", "audio": (np.zeros(80), 8000)} for side in "AB"), tmp_path / "calls")
    found = joined(tmp_path / "calls", put(tmp_path / "stm", "sw B y 0 1 two\nsw A x 0 1 one\n"), "supervisions")
    assert [own["text"] for (own,) in found] == ["one", "two"]


def test_a_folder_holds_one_rttm_for_each_recording(shards, tmp_path):
    put(tmp_path / "rttm" / "a.rttm", turn("a", 0))
    put(tmp_path / "rttm" / "b.rttm", "")
    put(tmp_path / "rttm" / "more" / "c.rttm", turn("waveform", 1))
    put(tmp_path / "rttm" / "README.txt", "Turns.")
    found = joined(shards, tmp_path / "rttm", "supervisions")
    assert [[own["start"] for own in row] for row in found] == [[0], [], [1]]
    put(tmp_path / "rttm" / "all.uem", "a 1 0 1\n")
    with pytest.raises(sb.OptionError, match="several kinds"):
        examples(shards, join=tmp_path / "rttm")


def write_part(path, rows):
    if path.suffix == ".parquet":
        path.parent.mkdir(exist_ok=True)
        pq.write_table(pa.Table.from_pylist([{"id": key, "text": text, "ids": [1, 2]} for key, text in rows]), path)
    elif path.suffix == ".jsonl":
        put(path, jsonl({"id": key, "text": text} for key, text in rows))
    else:
        header = "id,text\n" if path.suffix == ".csv" else ""
        put(path, header + "".join(f"{key}{',' if header else ' '}{text}\n" for key, text in rows))


@pytest.mark.parametrize("name", ["rank{}.jsonl", "rank{}.csv", "text.{}", "rank{}.parquet"])
def test_partial_files_may_repeat_a_row_but_not_a_key(shards, tmp_path, name):
    folder = tmp_path / "parts"
    write_part(folder / name.format(0), [("a", "A"), ("c", "C")])
    write_part(folder / name.format(1), [("b", "B"), ("a", "A")])
    if "parquet" not in name:
        put(folder / name.format(2), "")
    assert joined(shards, folder, "text") == joined(shards, folder / name.format("*"), "text") == ["A", "B", "C"]
    write_part(folder / name.format(3), [("a", "other")])
    with pytest.raises(sb.OptionError, match="'a' comes twice"):
        examples(shards, join=folder)


def test_lines_go_with_the_examples_in_order(listed, tmp_path):
    for rank, line in ((0, "1 2 3\n"), (2, "\n"), (10, "7\n")):
        put(tmp_path / "km" / f"train_{rank}_11.km", line)
    rows = examples(listed, join=[tmp_path / "km", put(tmp_path / "train.wrd", "C\nA\nB\n\n")])
    assert {key: (row["units"].tolist(), row["text"]) for key, row in rows.items()} == {
        "c": ([1, 2, 3], "C"),
        "a": ([], "A"),
        "b": ([7], "B"),
    }
    assert rows["c"]["units"].dtype == np.int64
    german = sb.Source(put(tmp_path / "train.de", "x\ny\nz\n"), format="parallel")
    assert joined(listed, {"german": german}, "german") == ["x", "y", "z"]
    for text, wrong in (
        ("1\n2\n", "has 2 lines, but .* has 3"),
        ("1\n2\n3\n4\n", "has 4 lines"),
        ("1\n2\nx\n", "km:3"),
    ):
        with pytest.raises(sb.ShardError, match=wrong):
            examples(listed, join=put(tmp_path / "train.km", text))


def test_lines_are_refused_for_shuffled_shards_unless_they_have_keys(listed, shards, tmp_path):
    units = put(tmp_path / "train.km", "3\n1\n2\n")
    convert([listed], tmp_path / "kept", seed=None, jobs=1)
    convert([listed], tmp_path / "mixed", jobs=1)
    for main, wanted in ((tmp_path / "kept", {"c": 3, "a": 1, "b": 2}), (shards, {"a": 3, "b": 1, "c": 2})):
        assert {key: row["units"].item() for key, row in examples(main, join=units).items()} == wanted
    for main in (tmp_path / "mixed", tmp_path / "mixed" / "*.tar"):
        with pytest.raises(sb.OptionError, match="--no-shuffle"):
            examples(main, join=units)
    rows = examples(tmp_path / "mixed", join=put(units, "a 1 1\nb 2\nc 3\n"))
    assert rows["a"]["units"].tolist() == [1, 1]


def test_units_replace_those_beside_a_fairseq_list(clean, tmp_path):
    listing = put(tmp_path / "train.tsv", f"{tmp_path / 'clean'}\nb.wav\t80\na.wav\t80\n")
    for path, wanted in ((tmp_path / "train.km", [[1, 2], [3]]), (tmp_path / "layer9" / "train.km", [[4], [5, 6]])):
        put(path, "".join(" ".join(map(str, units)) + "\n" for units in wanted))
        assert [units.tolist() for units in joined(listing, path, "units")] == wanted


def test_each_example_may_have_a_file_of_its_name(listed, tmp_path):
    for number, key in enumerate(KEYS):
        put(tmp_path / "texts" / f"{key}.txt", f"a, says\n{key}\n")
        put(tmp_path / "km" / f"{key}.km", f"{number}\n")
    rows = examples(listed, join=[tmp_path / "texts", tmp_path / "km"])
    assert column(rows, "text") == ["a, says c", "a, says a", "a, says b"]
    assert [units.item() for units in column(rows, "units")] == [2, 0, 1]


SIDES = {
    "r.txt": '"accent" "clip"\n"1" "x" "a"\n"2" "y" "b"\n"3" "z" "c"\n',
    "r.tsv": "id\taccent\n1\ta\tx\n2\tb\ty\n3\tc\tz\n",
    "r.csv": '"accent","snr"\n"a","x",1\n"b","y",2\n"c","z",3\n',
    "columns.json": '{"accent": {"a": "x", "b": "y", "c": "z"}}',
    "lists.json": '[["clip", "accent"], ["a", "x"], ["b", "y"], ["c", "z"]]',
    "s.yaml": "a: {accent: x}\nb: {accent: y}\nc: {accent: z}\n",
    "case.csv": "id,ID,Accent,accent\na,b,X,x\nb,c,Y,y\nc,a,Z,z\n",
}


@pytest.mark.parametrize("name", SIDES)
def test_a_side_may_be_any_table_that_a_manifest_may(shards, tmp_path, name):
    assert joined(shards, put(tmp_path / name, SIDES[name]), "accent") == ["x", "y", "z"]


def test_texts_may_be_festivals_prompts_or_an_object_by_key(shards, tmp_path):
    prompts = put(tmp_path / "txt.done.data", '( a "A" )\n( b "B" )\n( c "C" )\n')
    mapping = put(tmp_path / "t.json", '{"a": "A", "b": "B", "c": "C"}')
    assert joined(shards, prompts, "text") == joined(shards, {"text": mapping}, "text") == ["A", "B", "C"]


@pytest.fixture
def call(tmp_path):
    clip(tmp_path / "call.wav", 24_000, channels=2)
    return tmp_path


def spans(rows):
    return [[(own["start"], own["duration"], "partial" in own) for own in row] for row in rows]


def lhotse_cut(key, start, duration):
    source = {"type": "file", "channels": [0, 1], "source": "call.wav"}
    recording = {"id": "rec", "sources": [source], "sampling_rate": 8000, "num_samples": 24_000, "duration": 3}
    return {"id": key, "start": start, "duration": duration, "channel": 0, "recording": recording, "type": "MonoCut"}


@pytest.mark.parametrize(
    ("name", "text", "recording"),
    [
        ("t.csv", "path,start,end\ncall.wav,0.1,1\ncall.wav,1,2\ncall.wav,2,3\n", "call"),
        ("t.csv", "path,start,stop\ncall.wav,800,8000\ncall.wav,8000,16000\ncall.wav,16000,24000\n", "call"),
        ("segments", "u rec 0.1 1\nv rec 1 2\nw rec 2 -1\n", "rec"),
        ("cuts.jsonl", jsonl([lhotse_cut("rec", 0.1, 0.9), lhotse_cut("v", 1, 1), lhotse_cut("w", 2, 1)]), "rec"),
    ],
)
def test_cuts_get_their_part_of_a_recordings_turns(call, name, text, recording):
    main = put(call / name, text)
    if name == "segments":
        main = put(call / "wav.scp", "rec call.wav\n")
    side = put(call / "all.rttm", turn(recording, 0.8) + turn(recording, 1.4))
    wanted = [[(0.7, 0.2, True)], [(0, 0.3, True), (0.4, 0.5, False)], []]
    assert spans(joined(main, side, "supervisions")) == wanted


def test_a_cut_of_one_side_gets_that_sides_lines_and_one_with_its_own_keeps_them(call):
    main = put(call / "t.csv", "id,path,start,end,channel\nu,call.wav,1,2,A\nv,call.wav,1,2,B\nw,call.wav,1,2,A\n")
    side = put(call / "s.stm", "call A x 1 1.5 one\ncall B y 1.5 2 two\nw A z 0.25 0.5 own\n")
    found = joined(main, side, "supervisions")
    assert [(own["text"], own["start"]) for (own,) in found] == [("one", 0), ("two", 0.5), ("own", 0.25)]


@pytest.mark.parametrize(
    ("text", "key", "why"),
    [
        ("id,path,start,end\ncall,call.wav,1,3\n", None, "could count from there or from 0"),
        ("id,path\nu,call.wav\nv,other/call.wav\n", None, r"is from \S+other/call\.wav, and another from"),
        ("path,start,end,rec\ncall.wav,0,1,call\ncall.wav,1,2,call\n", "rec", "Join with no key="),
        ("path,channel\ncall.wav,A\ncall.wav,B\n", None, r"could be any of \['1', '2'\]"),
    ],
)
def test_turns_that_could_lie_in_two_places_are_refused(call, text, key, why):
    clip(call / "other" / "call.wav")
    side = put(call / "s.rttm", turn("call", 1) + turn("call", 1.5).replace("call 1", "call 2"))
    with pytest.raises(sb.OptionError, match=why):
        examples(put(call / "t.csv", text), join=side, key=key)


def texts_of_channel(call, channel, labels, elsewhere):
    """Each line's text is its channel's label. `elsewhere` has those of another recording."""
    clip(call / "call.wav", 24_000, channels=3)
    main = put(call / "t.csv", f"id,path,start,end,channel_from_0\nu,call.wav,1,2,{channel}\n")
    lines = [f"call {own} x 1 2 {own}\n" for own in labels] + [f"other {own} x 1 2 {own}\n" for own in elsewhere]
    (found,) = joined(main, put(call / "s.stm", "".join(lines)), "supervisions")
    return "".join(own["text"] for own in found)


@pytest.mark.parametrize(
    ("channel", "labels", "elsewhere", "wanted"),
    [(2, "1", "", "1"), (2, "A", "", "A"), (1, "0", "", "0"), (0, "1", "2", "1"), (0, "B", "", ""), (1, "B", "", "B")],
)
def test_lines_on_one_channel_go_to_the_cuts_that_they_can_mean(call, channel, labels, elsewhere, wanted):
    assert texts_of_channel(call, channel, labels, elsewhere) == wanted


@pytest.mark.parametrize(
    ("channel", "labels", "elsewhere"), [(2, "AB", ""), (0, "2", ""), (0, "2", "1"), (1, "1", "2")]
)
def test_lines_that_may_be_of_another_channel_are_refused(call, channel, labels, elsewhere):
    with pytest.raises(sb.OptionError, match=f"has only channel {channel}"):
        texts_of_channel(call, channel, labels, elsewhere)


def test_a_recording_that_is_one_side_gets_that_sides_lines(call):
    clip(call / "call-B.wav", 24_000)
    main = put(call / "t.csv", "id,path,start,end,channel_from_0\nu,call-B.wav,1,2,0\n")
    assert spans(joined(main, put(call / "s.stm", "call-B B x 1 2 one\n"), "supervisions")) == [[(0, 1, False)]]


def test_a_point_that_may_group_thousands_makes_no_number_in_silence(shards, tmp_path, caplog):
    side = put(tmp_path / "s.csv", "id;size\na;0,5\nb;1.200\nc;3\n")
    assert joined(shards, side, "size") == ["0,5", "1.200", "3"]
    assert "'size' is no column of numbers, as one cell is '1.200'" in caplog.text
