"""Cuts and times in Lhotse's batch shapes, read as icefall's recipes read them."""

import json

import lhotse
import numpy as np
import pytest
import torch
from lhotse.dataset import K2SpeechRecognitionDataset, OnTheFlyFeatures
from lhotse.supervision import AlignmentItem

import streambatch as sb
from streambatch.toolkits.lhotse import DiarizationCollater, K2Collater, unsupervised
from tests.corpora import encoded, load, signal

TURN = [{"start": 1.0, "duration": 0.5, "speaker": "x", "text": "hi"}]


def one_batch(folder, collate_fn, fields=None, **options):
    (batch,) = load(sb.BatchDataset(folder, fields, max_duration=99, **options), collate_fn=collate_fn)
    return batch


def what_recipes_read(batch):
    found = dict(batch["supervisions"])
    cuts = found.pop("cut")
    segments = [segment for cut in cuts for segment in cut.supervisions]
    return {
        **{name: value.tolist() if isinstance(value, torch.Tensor) else value for name, value in found.items()},
        "cuts": [(cut.id, cut.start, cut.duration, cut.end, cut.topic, cut.has_custom("topic")) for cut in cuts],
        "labels": [(s.id, s.recording_id, s.channel, s.text, s.speaker, s.language, s.gender) for s in segments],
        "times": [(s.start, s.duration, s.end) for s in segments],
        "custom": [(s.custom["mood"], s.mood, hasattr(s, "other")) for s in segments],
        "words": [(word.symbol, word.start, word.end) for s in segments for word in s.alignment["word"]],
    }


def test_decoding_reads_from_our_batch_what_it_does_from_lhotses(tmp_path):
    cuts = []
    for name, seconds in [("short", 1), ("long", 2)]:
        (tmp_path / f"{name}.flac").write_bytes(encoded(signal(16_000 * seconds, seconds)))
        cut = lhotse.Recording.from_file(tmp_path / f"{name}.flac").to_cut()
        cut.topic = f"about {name}"
        for number in range(seconds):
            start = number + 0.25
            words = [AlignmentItem("a", start, 0.125), AlignmentItem(name, start + 0.25, 0.25)]
            labels = {"text": f"a {name}", "speaker": f"s{number}", "language": "en", "custom": {"mood": "calm"}}
            cut.supervisions.append(
                lhotse.SupervisionSegment(f"{name}{number}", name, start, 0.5, alignment={"word": words}, **labels)
            )
        cuts.append(cut)
    lhotse.CutSet(cuts).to_file(tmp_path / "cuts.jsonl")
    theirs = K2SpeechRecognitionDataset(return_cuts=True, input_strategy=OnTheFlyFeatures(lhotse.Fbank()))
    fields = {"features": sb.Fbank("audio"), "supervisions": sb.Supervisions(), "text": sb.Text(), "topic": sb.Text()}
    dataset = sb.BatchDataset(tmp_path / "cuts.jsonl", fields, max_cuts=2)
    (ours,) = load(dataset, collate_fn=K2Collater(return_cuts=True, return_words=True), workers=1)
    assert what_recipes_read(ours) == what_recipes_read(theirs[lhotse.CutSet(cuts)])


@pytest.mark.parametrize("options", [{}, {"packing": sb.Packing(40_000, gap=800)}])
@pytest.mark.parametrize("timed", [False, True])
def test_a_cut_has_its_own_supervision_timed_from_its_start(tmp_path, options, timed):
    lengths = {"a": 16_000, "b": 12_000}
    turns = {"supervisions": TURN} if timed else {}
    labels = {"text": "hi", "speaker": "x", **turns}
    sb.write([{"key": key, "audio": (np.zeros(count), 8000), **labels} for key, count in lengths.items()], tmp_path)
    found = one_batch(tmp_path, K2Collater(return_cuts=True), **options)["supervisions"]
    assert sorted(cut.id for cut in found["cut"]) == ["a", "b"]
    for cut in [*found["cut"], *one_batch(tmp_path, unsupervised, **options)["cuts"]]:
        (own,) = cut.supervisions
        assert (cut.num_samples, cut.sampling_rate, cut.duration) == (lengths[cut.id], 8000, lengths[cut.id] / 8000)
        assert (own.text, own.speaker, own.language, cut["key"]) == ("hi", "x", None, cut.id)
        assert (own.start, own.end) == pytest.approx((1, 1.5) if timed else (0, cut.duration))


def test_a_chunk_says_where_it_starts(tmp_path):
    sb.write([{"audio": (np.zeros(16_000), 8000), "text": "hi", "supervisions": TURN}], tmp_path)
    (cut,) = one_batch(tmp_path, K2Collater(return_cuts=True), chunking=6400)["supervisions"]["cut"]
    assert (cut.start, cut.end, cut.supervisions[0].start) == pytest.approx((0.8, 1.6, 0.2))


def test_a_text_and_supervisions_that_differ_are_refused(tmp_path):
    sb.write([{"key": "u", "audio": (np.zeros(16_000), 8000), "text": "hi", "supervisions": TURN}], tmp_path / "shards")
    (tmp_path / "new.jsonl").write_text(json.dumps({"key": "u", "text": "new"}))
    relabelled = {"folder": tmp_path / "shards", "collate_fn": K2Collater(), "join": tmp_path / "new.jsonl"}
    with pytest.raises(sb.OptionError, match=r"'new', but its supervisions say \['hi'\]"):
        one_batch(**relabelled)
    assert one_batch(**relabelled, fields={"audio": sb.Audio(), "text": sb.Text()})["supervisions"]["text"] == ["new"]


def test_a_text_stands_in_for_missing_supervisions(tmp_path):
    long, short = ({"audio": (np.zeros(count), 8000)} for count in (16_000, 800))
    sb.write([{**long, "text": "hi", "supervisions": TURN}, {**short, "text": "plain"}], tmp_path)
    found = one_batch(tmp_path, K2Collater())["supervisions"]
    assert (found["text"], found["num_samples"].tolist()) == (["hi", "plain"], [4000, 800])


@pytest.mark.parametrize(
    ("field", "first", "count"),
    [
        (sb.Audio("audio"), 8000, 4000),
        (sb.Audio("audio", channels=[0, 0]), 8000, 4000),
        (sb.Audio("audio", pad_side="left", pad_to=20_000), 12_000, 4000),
        (sb.Array("frames"), 50, 25),
        (sb.WhisperFbank("audio", pad_to=300), 100, 50),
    ],
)
def test_times_follow_the_leads_own_rate_and_layout(tmp_path, field, first, count):
    example = {"audio": (np.zeros(16_000), 8000), "frames": np.zeros((100, 2)), "supervisions": TURN}
    sb.write([example], tmp_path, rates={"frames": 50})
    dataset = sb.BatchDataset(tmp_path, {"lead": field, "supervisions": sb.Supervisions()}, max_cuts=1)
    (batch,) = load(dataset, workers=1)
    k2 = K2Collater()(batch.to("cpu"))
    assert [int(value) for value in list(k2["supervisions"].values())[1:3]] == [first, count]
    activity = DiarizationCollater()(batch)["speaker_activity"][0, 0]
    assert (activity == 1).nonzero()[:, 0].tolist() == list(range(first, first + count))
    assert (activity >= 0).sum() == batch["lead_lens"][0]
    assert len(activity) == k2["inputs"].shape[-1 if "num_samples" in k2["supervisions"] else 1]


def test_activity_of_audio_can_have_the_models_frames(tmp_path):
    sb.write([{"audio": (np.zeros(count), 8000), "supervisions": TURN} for count in (16_000, 12_800)], tmp_path)
    activity = one_batch(tmp_path, DiarizationCollater(0.25), ordering="stored")["speaker_activity"]
    assert activity[:, 0].tolist() == [[0, 0, 0, 0, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1, -100, -100]]


def test_an_unknown_rate_is_not_guessed(tmp_path):
    sb.write([{"features": np.zeros((200, 2)), "text": "hi"}], tmp_path)
    batch = next(iter(sb.BatchDataset(tmp_path, max_cuts=1)))
    (cut,) = K2Collater(return_cuts=True)(batch)["supervisions"]["cut"]
    assert (cut.num_frames, cut.supervisions[0].text) == (200, "hi")
    with pytest.raises(sb.OptionError, match="frame rate"):
        _ = cut.duration
    batch["supervisions"] = [TURN]
    for kind in (K2Collater, DiarizationCollater):
        with pytest.raises(sb.OptionError, match="frame rate of 'features'"):
            kind()(batch)
    assert K2Collater(0.01)(batch)["supervisions"]["start_frame"].tolist() == [100]
