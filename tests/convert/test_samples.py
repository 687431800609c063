"""Real files of every format, against the list of what they hold."""

import numpy as np
import pytest
import soundfile
import torch

import streambatch as sb
from streambatch.cli.main import main
from streambatch.convert.corpus import convert
from streambatch.manifests.options import Intake
from tests.corpora import load, pack

EXPECTED = "samples/expected.json"
MADE_UP_KEYS = ("nemo", "fairseq")


def examples(dataset):
    for batch in dataset:
        yield {name: value[0] for name, value in batch.items()}


def compare(case, shards):
    rates = {}

    def note_rates(table):
        if "audio_rate" in table:
            rates.update(zip(table["key"], table["audio_rate"]))
        return np.ones(len(table["key"]), bool)

    found = list(examples(in_order(shards, where=note_rates)))
    assert len(found) == case["examples"]
    items = case["items"]
    found = found if len(items) == len(found) else [*found[:5], found[-1]]
    by_key, stream = {example["keys"]: example for example in found}, case["id"].partition(":")[2]
    for item, example in zip(items, found, strict=True):
        example = by_key.get(item["key"], example)
        assert example["keys"] == item["key"] or case["kind"] in MADE_UP_KEYS
        if "samples" in item:
            data = example["audio"].numpy()
            assert data.shape == ((item["channels"],) if item["channels"] > 1 else ()) + (item["samples"],)
            assert rates[example["keys"]] == item["rate"]
        elif "frames" in item:
            data = example[
                next(name for name in (stream, "features", "fbank", "input_features", "feats") if name in example)
            ].numpy()
            assert data.shape == (item["frames"], *([item["dim"]] if "dim" in item else []))
        if "sum_abs" in item:
            assert np.abs(data.astype(np.float64)).sum() == pytest.approx(
                item["sum_abs"], rel=2e-2 if "Lossy" in case["note"] or "resampl" in case["note"] else 1e-4
            )
        assert example.get("text") == item.get("text", example.get("text"))
        speaker = example.get("speaker") or example.get("json", {}).get("speaker")
        assert speaker == item.get("speaker", speaker)


def in_order(shards, **options):
    return sb.BatchDataset(shards, max_cuts=1, ordering="stored", **options)


@pytest.mark.cases(EXPECTED, lambda case: case["kind"] in ("tar", "parquet", "audio"))
def test_shards_are_read_in_place(case, samples, tmp_path):
    source = samples / case["source"]
    source = pack(tmp_path / "0.tar", {source.name: source.read_bytes()}) if case["kind"] == "audio" else source
    if not case["examples"]:
        with pytest.raises(sb.Error, match=case.get("error", "holds no examples")):
            in_order(source)
    else:
        compare(case, source)


@pytest.mark.parametrize("format", ["tar", "parquet"])
@pytest.mark.cases(EXPECTED, lambda case: True)
def test_corpora_give_the_same_examples_in_place_as_converted(case, samples, tmp_path, format):
    source = samples / case["source"]
    root = case["root"] and samples / case["root"]

    def converted():
        convert([source], tmp_path, intake=Intake.of(root=root), format=format, seed=None, jobs=1)
        return tmp_path

    if "error" in case or not case["examples"] or case["id"].endswith("feats_ascii.scp"):
        for attempt in (converted, lambda: in_order(source, root=root)):
            with pytest.raises(sb.Error, match=r"does not exist|is repeated|lies outside|no samples|holds no examples"):
                attempt()
        return
    compare(case, sb.Source(source, root=root))
    compare(case, converted())
    for ours, theirs in zip(examples(in_order(source, root=root)), examples(in_order(tmp_path)), strict=True):
        ours |= ours.pop("json", None) or {}  # Converting takes that member apart.
        assert ours.keys() == theirs.keys()
        for name, value in ours.items():
            if isinstance(value, torch.Tensor):  # Lhotse's own resampling differs in its last bit between threads.
                torch.testing.assert_close(value, theirs[name], atol=1e-7, rtol=0, equal_nan=True)
            else:
                assert (value.isoformat() if hasattr(value, "isoformat") else value) == theirs[name]


@pytest.mark.cases(EXPECTED, lambda case: case["kind"] in ("tar", "parquet") and case["examples"])
def test_a_stream_gives_what_the_index_gives_or_refuses(case, samples):
    source = samples / case["source"]
    if case["id"].endswith(("by_extension.tar", "unsorted.tar", "links.tar")):
        with pytest.raises(sb.Error, match="without stream=True"):
            list(in_order(source, stream=True))
        return
    indexed, streamed = (in_order(source, stream=stream) for stream in (False, True))
    for one, other in zip(indexed, streamed, strict=True):
        assert list(one) == list(other)
        for name, value in one.items():
            np.testing.assert_equal(np.asarray(value), np.asarray(other[name]), name)


@pytest.mark.parametrize("format", ["tar", "parquet"])
@pytest.mark.parametrize(("source", "chunking"), [("fsdd", "2000:1500"), ("LibriSpeech/dev-clean", "16000:8000")])
def test_converted_speech_streams_as_soundfile_reads_it(samples, tmp_path, source, chunking, format):
    folder = samples / "speech" / source
    assert main(["convert", str(folder), str(tmp_path), "--format", format, "--shard-size", "400k"]) == 0
    truth = {
        path.stem: soundfile.read(path, dtype="float32")[0]
        for path in folder.rglob("*")
        if path.suffix in (".wav", ".flac")
    }
    for spec in (None, chunking):
        rows, (size, step) = [], map(int, (spec or "999999:999999").split(":"))
        for batch in load(sb.BatchDataset(tmp_path, max_duration=30, chunking=spec), 2):
            assert all(batch["text"])
            for key, row, length, start in zip(
                batch["keys"],
                batch["audio"],
                batch["audio_lens"],
                batch.get("starts", 0 * batch["audio_lens"]).tolist(),
                strict=True,
            ):
                np.testing.assert_array_equal(row[:length], truth[key][start : start + size])
                rows.append((key, start))
        assert sorted(rows) == sorted(
            (key, start) for key, audio in truth.items() for start in range(0, len(audio), step)
        )
