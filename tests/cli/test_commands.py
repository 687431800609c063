import json
import pkgutil
from typing import get_args

import PIL.Image
import pytest

import streambatch as sb
from streambatch.cli.main import main
from streambatch.manifests import readers
from streambatch.manifests.options import CorpusFormat
from tests.corpora import encoded, once, pack, seen, signal, some_lengths, write_audio
from tests.test_faults import with_bad

LENGTHS = some_lengths(60, low=2000, high=30_000)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_audio(tmp_path_factory.mktemp("it's here"), LENGTHS)


@pytest.fixture
def run(capsys):
    """Runs a command for people and then for programs, and gives the text and the JSON."""

    def both(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        text = "".join(capsys.readouterr())
        assert main([*map(str, arguments), "--json"]) == status and "Traceback" not in text
        return text, json.loads(capsys.readouterr().out)

    return both


def test_inspect_describes_shards_and_its_code_loads_them(shards, run, tmp_path):
    text, result = run("inspect", shards)
    assert (result["examples"], result["fields"]["audio"]["rates"]) == (60, [16_000]) and "###" in text
    assert (
        result["hours"] == pytest.approx(sum(LENGTHS) / 16_000 / 3600)
        and sum(bar["count"] for bar in result["histogram"]) == 60
    )
    mixed = pack(tmp_path / "0.tar", {"u0.flac": encoded(signal(99), 8000), "u1.wav": encoded(signal(99, channels=2))})
    for code, count in ((result["code"], 60), (run("inspect", mixed)[1]["code"], 2)):
        exec(code, names := {})
        assert seen(names["loader"]) == once(count)
    values = run("inspect", shards, "--key", "u7")[1]["values"]
    assert (values["text"], values["audio"]["shape"]) == ("text 7", [LENGTHS[7]])


def test_plan_agrees_with_the_batches_and_advises(shards, run, tmp_path):
    _, result = run(
        "plan",
        shards,
        "--max-frames",
        "90000",
        "--chunking",
        "9000:4000",
        "--world-size",
        "2",
        "--plot",
        tmp_path / "plan.png",
    )
    batches = list(sb.BatchDataset(shards, max_frames=90_000, chunking="9000:4000", rank=0, world_size=2))
    real = sum(int(batch["audio_lens"].sum()) for batch in batches)
    assert (result["steps"], result["fill"]) == (len(batches), pytest.approx(real / len(batches) / 90_000))
    assert result["padding"]["audio"] == pytest.approx(1 - real / sum(batch["audio"].numel() for batch in batches))
    assert PIL.Image.open(tmp_path / "plan.png").size == (1200, 700)
    other = write_audio(tmp_path / "other", [9000, 8000])
    text, result = run(
        "plan", shards, other, "--weights", "1", "9", "--max-duration", "1.5", "--oversize", "skip", "--fbank"
    )
    assert result["mix"][other]["share"] > 0.89 and "too long for any batch" in text and "Lower its weight" in text


def test_check_lists_every_bad_example_and_shard(shards, run, tmp_path):
    assert "all are sound" in run("check", shards)[0]
    with_bad(tmp_path, 9, {2, 7})
    pack(tmp_path / "1.tar", {"v.wav": b"junk", "w.txt": b"no audio"})
    (tmp_path / "2.tar").write_bytes((tmp_path / "0.tar").read_bytes()[:5000])
    assert [problem["key"] for problem in run("check", tmp_path, status=1)[1]["problems"]] == [
        "u2",
        "u7",
        "v",
        "w",
        None,
    ]


def test_index_writes_beside_the_shards_and_mends_a_stale_one(run, tmp_path):
    with_bad(tmp_path / "data", 3, ())
    assert "wrote 1 index" in run("index", tmp_path / "data")[0]
    assert seen(sb.BatchDataset(tmp_path / "data", {"x": sb.Audio("flac")}, max_cuts=2, cache_dir=tmp_path)) == once(3)
    assert not list((tmp_path / "indexes").iterdir())
    with_bad(tmp_path / "data", 4, ())
    assert "--force" in run("index", tmp_path / "data", status=1)[0]
    assert run("index", tmp_path / "data", "--force")[1]["examples"] == 4


def test_bench_stats_and_demo(shards, run, tmp_path, capsys):
    _, result = run("bench", shards, "--max-duration", "9", "--workers", "0")
    assert result["batches"] == len(sb.BatchDataset(shards, max_duration=9)) and sum(
        result["stages"].values()
    ) == pytest.approx(1)
    assert run("stats", shards, "--fbank", "20", "--out", tmp_path / "stats.json")[1]["frames"] == sum(
        (n + 80) // 160 for n in LENGTHS
    )
    assert sb.Normalize(tmp_path / "stats.json").mean.shape == (20,)
    assert main(["demo"]) == 0 and "Padding: " in capsys.readouterr().out


def test_mistakes_get_a_message_and_a_status(shards, run, capsys):
    for arguments, status, message in [
        (("inspect", "nowhere"), 1, "No shards match"),
        (("inspect", shards, "--key", "x"), 2, "No example has"),
        (("plan", shards), 2, "needs a limit"),
        (("plan", shards, "--max-frames", "9"), 2, "even alone"),
        (("bench", shards, "--fields", "audo"), 2, "Did you mean 'audio'"),
        (("convert", "nowhere", "out"), 1, "does not exist"),
    ]:
        text, result = run(*arguments, status=status)
        assert message in text and message in result["error"]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["convert", "--help"])
    text = capsys.readouterr().out
    names = [module.name for module in pkgutil.iter_modules(readers.__path__)]
    assert sorted([*names, "shards"]) == sorted(get_args(CorpusFormat))
    assert [name for name in get_args(CorpusFormat) if name not in text] == []
