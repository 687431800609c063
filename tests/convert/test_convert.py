import json
import os
import pickle
import subprocess
import sys
import time

import numpy as np
import pytest

import streambatch as sb
from scripts.faulty_server import serving
from streambatch.cli.main import main
from streambatch.convert.corpus import convert
from streambatch.convert.recode import Recoding
from streambatch.manifests.decoders import plain_decoder
from streambatch.manifests.options import Intake
from tests.corpora import ROOT, encoded, seen, signal


@pytest.fixture
def clips(tmp_path):
    (tmp_path / "clips").mkdir()
    for name, length in (("a", 8000), ("b", 24_000)):
        (tmp_path / "clips" / f"{name}.wav").write_bytes(encoded(signal(length, channels=2), 8000, "WAV"))
    return tmp_path


def converted(source, *names, **options):
    out = source.parent / f"out{time.monotonic_ns()}"
    convert([source], out, seed=None, **options)
    batches = sb.BatchDataset(out, max_cuts=1, ordering="stored")
    return [
        tuple(getattr(batch[name][0], "tolist", lambda b=batch, n=name: b[n][0])() for name in names)
        for batch in batches
    ]


TABLES = {
    "t.csv": 'path,text,n\nclips/a.wav,"one, ""two""",1\nclips/b.wav,007,2\n',
    "windows.csv": '\ufeffMy corpus\r\n\r\n"Path";"Text";"N"\r\n'
    'clips\\a.wav;"one, ""two""";1\r\n;;\r\nclips\\b.wav ; 007 ; 2\r\n',
    "t.tsv": 'path\tsentence\tn\t\na.wav\tone, "two"\t1\t\nb.wav\t007\t2',
    "excel.tsv": 'path\ttext\tn\ra.wav\t"one, ""two"""\t1\rb.wav\t007\t2\r',
    "t.txt": 'audio|text|n\na.wav|one, "two"|1\naudio|text|n\nb.wav|007|2\n',
    "t.jsonl": '{"audio_filepath": "a.wav", "text": "one, \\"two\\"", "n": 1}\n\n'
    '{"WAV": "b.wav", "txt": "007", "n": 2}\n',
    "t.json": json.dumps(
        {
            "a": {"wav": "{data_root}/a.wav", "words": 'one, "two"', "n": 1},
            "b": {"wav": "b.wav", "words": "007", "n": 2},
        },
        indent=1,
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_as_people_save_them(clips, name):
    (clips / name).write_bytes(TABLES[name].encode())
    assert converted(clips / name, "keys", "audio_lens", "text", "N" if name == "windows.csv" else "n") == [
        ("a", 8000, 'one, "two"', 1),
        ("b", 24_000, "007", 2),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"path,text\na.wav,x\nc.wav,y\n", r"t\.csv:3: example 'c'.*c\.wav does not exist.*--root"),
        (b"path,text\na.wav,x,y\n", r"t\.csv:2: the row has 3 cells"),
        (b'path,text\na.wav,"x\nb.wav,y\n', r"t\.csv:2: a quote is opened"),
        (b"id,path\nk,a.wav\nk,b.wav\n", r"t\.csv:3: the key 'k' is repeated; it is also at \S+t\.csv:2"),
        (b"path;start;end\na.wav;0.1 s;0.5\n", r"t\.csv:2.*'0\.1 s', which is not a plain number"),
        (b"path,start,end\na.wav,0.5,9\n", r"t\.csv:2.*outside its 1 s"),
        (b"path,text\nt.csv,x\n", r"t\.csv:2.*not audio"),
        ("path,text\na.wav,größe\n".encode("latin-1"), "not UTF-8"),
        ("path,text\na.wav,x\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_table_is_named_with_its_line(clips, text, message):
    (clips / "t.csv").write_bytes(text)
    with pytest.raises(sb.Error, match=message):
        converted(clips / "t.csv")


@pytest.mark.parametrize("mark", "|\t;,")
def test_ids_without_a_header_take_any_separator_that_leaves_the_texts_whole(clips, mark):
    (clips / "clips").rename(clips / "wavs")
    (clips / "t.csv").write_text("a|No. 1|number one\nb|2|two\n".replace("|", mark))
    assert converted(clips / "t.csv", "keys", "text") == [("a", "number one"), ("b", "two")]
    if mark in ";,":
        (clips / "t.csv").write_text("a|one| two\nb|three\n".replace("|", mark))
        with pytest.raises(sb.Error, match="Add a header"):
            converted(clips / "t.csv")


def test_bad_examples_can_be_skipped_and_are_reported(clips, capsys):
    (clips / "t.csv").write_text("path\nclips/a.wav\nmissing.wav\nt.csv\n")
    assert main(["convert", str(clips / "t.csv"), str(clips / "out"), "--skip-bad"]) == 0
    assert "Skipped 2" in capsys.readouterr().out and (clips / "out" / "_skipped.txt").read_text().count("t.csv:") >= 2
    assert seen(sb.BatchDataset(clips / "out", max_cuts=2)) == {"a": 1}


def test_clashing_file_names_go_by_their_folders(clips):
    (clips / "clips" / "more").mkdir()
    (clips / "clips" / "more" / "a.flac").write_bytes(encoded(signal(9)))
    (clips / "clips" / "more" / "a.txt").write_text("hello\n")
    assert converted(clips / "clips", "keys", "text") == [("a", None), ("b", None), ("more/a", "hello")]


@pytest.mark.parametrize("codec", ["flac", "wav", "opus", "mp3", "ogg"])
def test_recoding_is_repeatable(clips, codec):
    recoding = Recoding(codec, rate=16_000, mono=True, fbank=20, keep_audio=True, max_seconds=2)
    assert converted(clips / "clips", "keys", "audio_lens", "features_lens", recoding=recoding) == [
        ("a", 16_000, 100),
        ("b-0000", 24_000, 150),
        ("b-0001", 24_000, 150),
    ]
    convert([clips / "clips"], clips / "again", seed=None, recoding=recoding)
    assert (clips / "again" / "00000.tar").read_bytes() == next(clips.glob("out*/00000.tar")).read_bytes()


def test_splitting_cuts_between_supervisions_and_never_through_text(clips):
    segments = [{"start": 0.1, "end": 1.2, "text": "one"}, {"start": 1.5, "end": 2.9, "text": "two"}]
    (clips / "t.jsonl").write_text(json.dumps({"audio": "b.wav", "text": "one two", "supervisions": segments}))
    assert converted(clips / "t.jsonl", "text", "audio_lens", recoding=Recoding(max_seconds=2)) == [
        ("one", 12_000),
        ("two", 12_000),
    ]
    (clips / "t.jsonl").write_text(json.dumps({"audio": "b.wav", "text": "one two"}))
    with pytest.raises(sb.Error, match="cannot be split"):
        converted(clips / "t.jsonl", recoding=Recoding(max_seconds=2))


@pytest.mark.parametrize(
    ("command", "decoding"),
    [
        ("flac -c -d -s a.flac", ("a.flac", None, None)),
        ("/opt/sph2pipe -f wav -p -c 2 a.sph", ("a.sph", None, (1,))),
        ("sox 'a b.wav' -t wav -r 16k -b16 -c 1 -", ("a b.wav", 16_000, 1)),
        ("sox -t wav a.wav -t wav - remix 1", ("a.wav", None, (0,))),
        ("ffmpeg -v 8 -i a.mp3 -ar 8000 -ac 1 -f wav pipe:1", ("a.mp3", 8000, 1)),
        ("sox a.wav -t wav - speed 0.9", None),
        ("sox -r 8000 a.wav -t wav -", None),
        ("sox -m a.wav b.wav -t wav -", None),
        ("ffmpeg -ss 3 -i a.mp3 -f wav -", None),
        ("flac -cd a.flac | sox - -t wav -", None),
        ("cat $(reboot)", None),
        ("python a.py", None),
    ],
)
def test_only_commands_that_merely_decode_are_read_directly(command, decoding):
    assert plain_decoder(command) == decoding


def test_other_commands_run_only_behind_the_flag_and_pickles_never_load(clips):
    (clips / "wav.scp").write_text(
        f"a touch {clips}/ran && cat {clips}/clips/a.wav |\nb sox clips/b.wav -t wav - remix 2 |\n"
    )
    with pytest.raises(sb.Error, match=r"wav\.scp:1.*--allow-commands"):
        converted(clips / "wav.scp")
    assert not (clips / "ran").exists()
    assert converted(clips / "wav.scp", "audio", intake=Intake(allow_commands=True)) == [
        (signal(8000, channels=2).T.tolist(),),
        (signal(24_000, channels=2)[:, 1].tolist(),),
    ]
    (clips / "x.ark").write_bytes(b"a PKL" + pickle.dumps(np.ones(2)))
    with pytest.raises(sb.Error, match="pickles are never loaded"):
        converted(clips / "x.ark")


def test_parallel_text_keeps_blank_lines_and_must_line_up(tmp_path):
    (tmp_path / "train.en").write_text("one\n\nthree\n\n")
    (tmp_path / "train.de").write_bytes(b"eins\r\nzwei\r\ndrei")
    assert converted(tmp_path / "train", "en", "de") == [("one", "eins"), ("", "zwei"), ("three", "drei")]
    (tmp_path / "train.de").write_text("eins\n")
    with pytest.raises(sb.Error, match=r"train\.de has 1 lines"):
        converted(tmp_path / "train")


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    for n in range(400):
        (folder / f"u{n}.flac").write_bytes(encoded(signal(2000, n)))
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("format", ["tar", "parquet"])
def test_killed_and_run_again_it_gives_the_same_bytes(many, tmp_path, format):
    arguments = ["--format", format, "--shard-size", "20k"]
    command = [sys.executable, ROOT / "scripts" / "convert_shards.py", many, tmp_path / "killed", *arguments]
    for shards in (2, 20):
        with subprocess.Popen(command) as process:
            while len(list(tmp_path.glob(f"killed/*.{format}"))) < shards and process.poll() is None:
                time.sleep(0.001)
            process.kill()
        with pytest.raises(sb.Error, match="unfinished"):
            sb.BatchDataset(tmp_path / "killed", max_cuts=1)
    assert main(["convert", str(many), str(tmp_path / "killed"), "--seed", "1", *arguments]) == 2
    first = (tmp_path / "killed" / f"00000.{format}").stat().st_mtime_ns
    for out in ("killed", "killed", "unbroken"):
        assert main(["convert", str(many), str(tmp_path / out), "-j", "1", *arguments]) == 0
    assert contents(tmp_path / "killed") == contents(tmp_path / "unbroken")
    assert (tmp_path / "killed" / f"00000.{format}").stat().st_mtime_ns == first
    assert max(path.stat().st_size for path in tmp_path.glob("killed/0*")) < 30_000


def test_two_ray_nodes_give_the_same_bytes_as_one_machine(many, tmp_path):
    code = """
import sys, ray
from ray.cluster_utils import Cluster
from streambatch.cli.main import main
node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 80_000_000}
cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
cluster.add_node(**node)
try:
    assert main(["convert", *sys.argv[1:], "--shard-size", "200k", "--ray", cluster.address]) == 0
    assert main(["index", sys.argv[2], "--force", "--ray", cluster.address]) == 0
    assert len(ray.nodes()) == 2
finally:
    ray.shutdown()
    cluster.shutdown()
"""
    # This keeps Ray on loopback. With no cluster config in its home, it asks cloud metadata servers where it runs.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("cluster_name: test\n")
    environment = {
        **os.environ,
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    with serving(tmp_path) as server:  # It reports even that reports are off.
        environment["RAY_USAGE_STATS_REPORT_URL"] = server.url
        subprocess.run([sys.executable, "-c", code, many, tmp_path / "ray"], env=environment, check=True, timeout=200)
    convert([many], tmp_path / "here", shard_bytes=200 << 10)
    assert contents(tmp_path / "ray") == contents(tmp_path / "here")
