"""A corpus that is read as it lies keeps the promises of shards, and notices changes."""

import json
import os
from collections import Counter

import numpy as np
import pytest
import soundfile

import streambatch as sb
from streambatch.cli.main import main
from streambatch.corpus import editions
from streambatch.storage.files import LocalFile
from tests.corpora import signal, write_audio
from tests.manifests.both import both, clip, column, examples, put


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """In several parts, of which a start looks at only a few files."""
    monkeypatch.setattr(editions, "_LINKED_ROWS", 16)
    monkeypatch.setattr(editions, "_WATCHED_EXAMPLES", 4)
    sounds = {f"u{n}": clip(tmp_path / "clips" / f"u{n}.flac", 500 + 37 * n, n) for n in range(50)}
    put(tmp_path / "t.csv", "path,sentence,n\n" + "".join(f"{key}.flac,text {key},{key[1:]}\n" for key in sounds))
    return tmp_path / "t.csv", sounds


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_ranks_and_workers_serve_each_example_once_and_resume(corpus, context):
    table, sounds = corpus
    served = Counter()
    for rank in range(2):
        dataset = sb.BatchDataset(table, max_frames=6000, rank=rank, world_size=2)
        loader = sb.Loader(dataset)
        batches = [batch for _, batch in zip(range(3), loader)]
        resumed = sb.Loader(dataset, num_workers=1, multiprocessing_context=context if rank == 0 else "fork")
        resumed.load_state_dict(loader.state_dict())
        for batch in [*batches, *resumed]:
            assert batch["audio"].numel() <= 6000
            for key, row, length, text in zip(batch["keys"], batch["audio"], batch["audio_lens"], batch["text"]):
                np.testing.assert_array_equal(row[:length], sounds[key])
                assert text == f"text {key}"
                served[key] += 1
    assert served == dict.fromkeys(sounds, 1)


def test_filters_groups_mixes_and_stored_names_work(corpus, tmp_path):
    table, _ = corpus
    write_audio(tmp_path / "shards", [100], rate=8000)
    fields = {"x": sb.Audio("path"), "said": sb.Text("sentence")}
    assert column(examples(table, fields, where=lambda table: table["n"] == 7), "said") == ["text u7"]
    mix = [sb.Source(table, where=lambda table: table["n"] == 7), sb.Source(tmp_path / "shards")]
    assert column(examples(mix, {"audio": sb.Audio(), "text": sb.Text()}), "text") == ["text u7", "text 0"]


def test_a_later_start_reads_no_manifest_and_looks_at_few_files(corpus, monkeypatch):
    table, _ = corpus
    sb.BatchDataset(table, max_cuts=4)
    looked = []
    monkeypatch.setattr(os, "stat", lambda path, *a, stat=os.stat, **k: looked.append(str(path)) or stat(path, *a, **k))
    monkeypatch.setattr(editions, "find_entries", None)
    assert len(sb.BatchDataset(table, max_cuts=5)) == 10
    assert len({path for path in looked if "/clips/" in path}) < 20


def test_a_changed_manifest_is_noticed_and_a_running_job_goes_on(corpus):
    table, _ = corpus
    running = sb.BatchDataset(table, max_cuts=50)
    status = table.stat()
    table.write_text(table.read_text().replace("text u3,", "TEXT U3,"))
    os.utime(table, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert examples(table)["u3"]["text"] == "TEXT U3"
    assert running.batch(["u3"])["text"] == ["text u3"]


def test_a_changed_clip_is_served_as_it_is_now_or_refused(corpus, tmp_path):
    table, sounds = corpus
    examples(table)
    os.utime(tmp_path / "clips" / "u48.flac", (0, 0))
    np.testing.assert_array_equal(examples(table)["u48"]["audio"], sounds["u48"])
    longer = clip(tmp_path / "clips" / "u48.flac", 9000)
    with pytest.raises(sb.ExampleError, match=r"t\.csv:50: example 'u48'.*u48\.flac has changed.*index --force"):
        examples(table)
    assert main(["index", "--force", str(table), "-j", "1"]) == 0
    np.testing.assert_array_equal(examples(table)["u48"]["audio"], longer)


def test_a_restored_clip_is_noticed(corpus, tmp_path):
    table, sounds = corpus
    (tmp_path / "clips" / "u48.flac").rename(tmp_path / "away")
    assert len(examples(table, on_error="skip")) == 49
    (tmp_path / "away").rename(tmp_path / "clips" / "u48.flac")
    assert examples(table).keys() == sounds.keys()


@pytest.mark.parametrize(
    ("name", "subtype"), [("r.wav", None), ("r.flac", None), ("r.mp3", None), ("r.ogg", "VORBIS"), ("r.ogg", "OPUS")]
)
def test_segments_read_only_their_span_and_equal_the_slice_of_the_whole(tmp_path, monkeypatch, name, subtype):
    rate = 16_000
    with soundfile.SoundFile(tmp_path / name, "w", rate, 1, subtype) as file:
        for second in range(140):
            file.write(signal(rate, second))
    whole = soundfile.read(tmp_path / name, dtype="float32")[0]
    starts = [0, 0.25, 50.125, 138.5, 139.5]
    table = put(tmp_path / "t.csv", "id,path,start,duration\n" + "".join(f"u{at},{name},{at},0.5\n" for at in starts))
    for start, row in zip(starts, examples(table).values(), strict=True):
        np.testing.assert_allclose(
            row["audio"], whole[int(start * rate) :][: rate // 2], atol=2e-3 if subtype == "OPUS" else 1e-6
        )
    sizes = []
    read_into, read = LocalFile.read_into, LocalFile.read
    monkeypatch.setattr(
        LocalFile, "read_into", lambda file, at, out: sizes.append(len(out)) or read_into(file, at, out)
    )
    monkeypatch.setattr(LocalFile, "read", lambda file, at, size: sizes.append(size) or read(file, at, size))
    dataset = sb.BatchDataset(table, max_cuts=1)
    dataset.batch(["u0"])
    sizes.clear()
    dataset.batch(["u0.25"])
    assert 0 < sum(sizes) < (tmp_path / name).stat().st_size / 2


def test_chunks_features_and_bytes_of_a_segment_are_those_of_its_converted_form(tmp_path):
    clip(tmp_path / "r.flac", 80_000)
    table = put(tmp_path / "t.csv", "id,path,start,end\nu,r.flac,1.5,4\nv,r.flac,5,9.25\n")
    assert main(["convert", str(table), str(tmp_path / "out"), "--no-shuffle"]) == 0
    for field, chunking in ((sb.Audio(rate=16_000), 9000), (sb.Fbank(bins=20), 100), (sb.Bytes("audio"), None)):
        sources = (
            sb.BatchDataset(source, {"x": field}, max_cuts=3, chunking=chunking) for source in (table, tmp_path / "out")
        )
        for ours, theirs in zip(*sources, strict=True):
            assert ours["keys"] == theirs["keys"]
            np.testing.assert_array_equal(np.asarray(ours["x"]), np.asarray(theirs["x"]))


def test_several_splits_need_a_choice(tmp_path):
    for split in ("train", "test"):
        clip(tmp_path / "c" / split / f"{split}1.wav")
        put(tmp_path / "c" / split / "metadata.csv", f"file_name,text,split\n{split}1.wav,words,dev\n")
        write_audio(tmp_path / "shards" / f"{split}-clean", [100] * len(split))
    for source in ("c", "shards"):
        with pytest.raises(sb.OptionError, match=r"several splits.*--split test"):
            examples(tmp_path / source)
        with pytest.raises(sb.OptionError, match=r"no split 'dev'\. Choose from test, train"):
            examples(sb.Source(tmp_path / source, split="dev"))
    assert list(both(tmp_path / "c", split="train")) == ["train1"]
    assert len(both(tmp_path / "shards", split="test")) == 4
    put(tmp_path / "t.csv", "text,split\none,train\ntwo,test\n")
    assert column(both(tmp_path / "t.csv"), "split") == ["train", "test"]
    with pytest.raises(sb.OptionError, match="where="):
        examples(sb.Source(tmp_path / "t.csv", split="train"))


def test_a_list_of_shards_stands_for_them(tmp_path):
    write_audio(tmp_path / "shards", [100, 200, 300], shard_examples=1)
    listed = put(tmp_path / "data.list", f"shards/00002.tar\r\n\r\n{tmp_path}/shards/00000.tar\r\n")
    assert list(both(listed)) == list(examples(listed, stream=True)) == ["u2", "u0"]


def test_a_manifest_is_no_stream(corpus):
    with pytest.raises(sb.OptionError, match="Leave out stream=True"):
        examples(corpus[0], stream=True)


def test_noise_may_be_a_manifest(corpus):
    table, sounds = corpus
    noisy = examples(table, transforms=[sb.Noise(table, snr=(0, 0), p=1)])["u3"]["audio"]
    assert np.mean((noisy - sounds["u3"]) ** 2) == pytest.approx(np.mean(sounds["u3"] ** 2), rel=0.3)


def test_the_commands_take_a_manifest(corpus, tmp_path, capsys):
    table, _ = corpus

    def run(*words, status=0):
        assert main([words[0], str(table), *words[1:], "--json"]) == status
        return json.loads(capsys.readouterr().out)

    found = run("inspect", "--field", "number=n")
    assert found["fates"]["column 'sentence'"] == "the field 'text'"
    assert [shown["values"]["number"] for shown in found["shown"]] == [0, 24, 49]
    names = {}
    exec(found["code"], names)
    assert sorted(next(iter(names["dataset"]))["number"].tolist()) == list(range(50))
    assert run("index", "-j", "2")["examples"] == 50
    assert run("plan", "--max-cuts", "5")["steps"] == 10
    assert run("bench", "--workers", "0", "--max-cuts", "5")["batches"] == 10
    damaged = tmp_path / "clips" / "u48.flac"
    damaged.write_bytes(damaged.read_bytes()[:-900] + bytes(900))
    assert [problem["key"] for problem in run("check", "-j", "2", status=1)["problems"]] == ["u48"]


def test_convert_keeps_some_fields_notes_their_rates_and_narrows_them(tmp_path, capsys):
    np.save(tmp_path / "x.npy", np.full((50, 2), 0.5))
    row = {"id": "u", "audio": "gone.wav", "feats": "x.npy", "units": [1, 300], "text": "hi"}
    table = put(tmp_path / "t.jsonl", json.dumps(row))
    options = ["--only", "feats,units", "--field-rate", "feats=25", "--dtype", "float16"]
    assert main(["convert", str(table), str(tmp_path / "out"), *options, "--dtype", "units=int16"]) == 0
    found = examples(tmp_path / "out", where=lambda table: table["duration"] == 2)["u"]
    assert {name: value.dtype.name for name, value in found.items()} == {"feats": "float16", "units": "int16"}
    assert main(["convert", str(table), str(tmp_path / "lossy"), "--only", "units", "--dtype", "int8"]) == 1
    assert main(["convert", str(table), str(tmp_path / "none"), "--only", "unit"]) == 2
    assert "Did you mean 'units'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--dtype audio=float16", "--dtype is for arrays"),
        ("--field-rate text=25", "--field-rate is for arrays"),
        ("--field x=path --field x=text", "one name to two columns"),
    ],
)
def test_an_option_that_could_do_nothing_is_refused(tmp_path, capsys, options, message):
    clip(tmp_path / "a.wav")
    table = put(tmp_path / "t.csv", "path,text\na.wav,one\n")
    assert main(["convert", str(table), str(tmp_path / "out"), *options.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_conversion_does_not_pass_for_done_once_a_clip_is_rewritten(tmp_path):
    clip(tmp_path / "clips" / "a.wav", seed=1)
    command = ["convert", str(tmp_path / "clips"), str(tmp_path / "out")]
    assert [main(command), main(command)] == [0, 0]
    clip(tmp_path / "clips" / "a.wav", seed=2)
    assert main(command) == 2


@pytest.mark.parametrize("format", ["tar", "parquet"])
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("--field text=raw --only audio,text", ["audio", "text"]),
        ("--field text=raw --only text_", ["text_"]),
        ("--only wav_", ["wav_"]),
        ("--fbank 20 --only features", ["features"]),
    ],
)
def test_only_goes_by_the_names_that_are_served(tmp_path, options, kept, format):
    clip(tmp_path / "a.wav")
    table = put(tmp_path / "t.csv", "audio,wav,text,raw\na.wav,x,one,One!\n")
    assert main(["convert", str(table), str(tmp_path / "out"), "--format", format, *options.split()]) == 0
    assert sorted(examples(tmp_path / "out")["a"]) == kept


def test_recoding_changes_every_audio_field_alike(tmp_path):
    clip(tmp_path / "a.wav", 24_000, 1)
    clip(tmp_path / "b.wav", 24_000, 2)
    table = put(tmp_path / "t.csv", "id,mixture,source\nu,a.wav,b.wav\n")
    assert main(["convert", str(table), str(tmp_path / "out"), "--rate", "4000", "--max-seconds", "2"]) == 0
    lengths = {key: (len(row["mixture"]), len(row["source"])) for key, row in examples(tmp_path / "out").items()}
    assert lengths == {"u-0000": (6000, 6000), "u-0001": (6000, 6000)}
