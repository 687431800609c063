import numpy as np
import pytest
import torch

import streambatch as sb
from streambatch import collate
from streambatch.augment.noise import mix_audio, mix_log_mel
from streambatch.toolkits import lhotse
from tests.corpora import assert_recorded, load, tensor

CASES = "conformance/lhotse_collation.json"
PAD = np.log(1e-10)
REFUSED = {
    "collate_vectors/both": "pad_direction='both' is not known",
    "collate_vectors/uint8_wrap": "pad value -100 does not fit",
    "collate_vectors/matching_shapes": "shapes must match",
    "collate_matrices/width_mismatch": "Only their lengths may differ",
    "collate_audio/mono_and_stereo": "Set mono_downmix",
    "collate_custom_field/fixed_mismatch": "Only their lengths may differ",
}


def of(*ops):
    return pytest.mark.cases(CASES, lambda case: case["op"] in ops)


def unreadable():
    raise OSError


def run_collater(case):
    options = dict(case["input"])
    values = [
        tensor(value) if isinstance(value, dict) else value
        for value in options.pop("arrays", None) or options.pop("values")
    ]
    options.pop("sampling_rate", None)
    for at in options.pop("unreadable", ()):
        values[at] = unreadable
    result = getattr(collate, case["op"])(values, **options)
    return values, dict(zip(("batch", "lens", "kept"), result if isinstance(result, tuple) else [result]))


@of("collate_vectors", "collate_matrices", "collate_features", "collate_audio", "collate_custom_field")
def test_collaters_are_lhotses_or_copy_values_exactly(case):
    if case["id"] in REFUSED:
        with pytest.raises(sb.OptionError, match=REFUSED[case["id"]]):
            run_collater(case)
        return
    values, result = run_collater(case)
    if not case["quirks"]:
        assert_recorded(result, case["expected"])
        return
    given, values = case["input"], [value for value in values if not callable(value)]
    width, pad = (
        max(map(len, values)),
        given.get("padding_value", {"collate_features": PAD, "collate_vectors": -100}.get(case["op"], 0)),
    )
    for row, value in zip(result["batch"].numpy(), values, strict=True):
        left = {"right": 0, "left": width - len(value), "both": (width - len(value) + 1) // 2}[
            given.get("pad_direction", "right")
        ]
        wanted = np.pad(value, [(left, width - len(value) - left)] + [(0, 0)] * (value.ndim - 1), constant_values=pad)
        np.testing.assert_array_equal(row, wanted, strict=True)


def test_channels_images_and_video():
    mono, stereo = np.ones(2), np.array([[1.0, 2, 3], [3, 4, 5]])
    assert collate.collate_audio([mono, stereo], mono_downmix=True)[0].tolist() == [[1, 1, 0], [2, 3, 4]]
    assert collate.collate_audio([mono, stereo], mono_downmix=False)[0].tolist() == [
        [[1, 1, 0], [0, 0, 0]],
        stereo.tolist(),
    ]
    assert collate.collate_audio([None], fault_tolerant=True)[2] == []
    features, lens = collate.collate_multi_channel_features([np.ones((2, 3, 4)), np.ones((1, 2, 4))])
    assert (features.shape, lens.tolist(), int((features == 1).sum())) == ((2, 2, 3, 4), [3, 2], 32)
    assert collate.collate_images([np.zeros((4, 5, 3), np.uint8)] * 2).shape == (2, 4, 5, 3)
    video, lens, audio, audio_lens = collate.collate_video(
        [np.ones((n, 3, 4, 4), np.uint8) for n in (2, 5)], [mono, mono]
    )
    assert (video.shape, video.dtype, lens.tolist(), audio.shape, audio_lens.tolist()) == (
        (2, 5, 3, 4, 4),
        torch.uint8,
        [2, 5],
        (2, 1, 2),
        [2, 2],
    )
    assert collate.collate_vectors([torch.ones(n, dtype=torch.bfloat16) for n in (1, 2)]).dtype == torch.bfloat16


@of("token_collater")
def test_token_collater(case):
    options = dict(case["input"])
    texts, collater = options.pop("texts"), collate.TokenCollater(options.pop("corpus"), **options)
    batch, lens = collater(texts)
    assert [row[:length] for row, length in zip(batch.tolist(), lens)] == [collater.encode(text) for text in texts]
    if "error" in case:
        known = "second_supervision" in case["id"]
        assert collater.inverse(batch, lens)[0].endswith("q" if known else "<unk>")
    else:
        assert_recorded(
            {"vocab": collater.idx2token, "batch": batch, "lens": lens, "inverse": collater.inverse(batch, lens)},
            case["expected"],
        )


@of("supervision_to_frames")
def test_supervision_frames_are_lhotses_but_never_negative(case):
    options = dict(case["input"])
    frames = [
        list(
            lhotse.supervision_to_frames(
                {"start": start, "duration": length}, **{k: v for k, v in options.items() if k != "segments"}
            )
        )
        for start, length in options["segments"]
    ]
    assert frames == ([[100, 0]] if case["quirks"] else case["expected"]["frames"])


def batch_of(folder, given, collate_fn):
    sb.write(
        ({"features": tensor(cut["features"]), "supervisions": cut["supervisions"]} for cut in given["cuts"]), folder
    )
    fields = {"features": sb.Array(rate=1 / given["frame_shift"], pad_value=PAD), "supervisions": sb.Supervisions()}
    return load(sb.BatchDataset(folder, fields, max_cuts=99, ordering="stored"), collate_fn=collate_fn)[0]


@of("asr_batch")
def test_the_k2_batch(case, tmp_path):
    collater = lhotse.K2Collater(case["input"]["frame_shift"], case["input"]["sampling_rate"], return_cuts=True)
    if "overrun" in case["id"]:
        with pytest.raises(sb.Error, match="reaches outside"):
            batch_of(tmp_path, case["input"], collater)
        return
    batch = batch_of(tmp_path, case["input"], collater)
    batch["supervisions"]["cut"] = [int(cut["key"]) for cut in batch["supervisions"]["cut"]]
    assert_recorded(
        batch,
        case.get(
            "expected", {"supervisions": {"text": [], "start_frame": {"dtype": "int32", "shape": [0], "data": []}}}
        ),
    )


@of("speakers_feature_mask")
def test_speaker_masks(case):
    given = case["input"]
    mask = lhotse.speakers_feature_mask(**given)
    if "L9" in case["quirks"]:
        assert len(mask) == max(
            given["min_speaker_dim"], len({segment["speaker"] for segment in given["supervisions"]})
        )
    else:
        assert_recorded(mask, case["expected"]["mask"])


@of("diarization_batch")
def test_the_diarization_batch(case, tmp_path):
    batch = batch_of(
        tmp_path,
        case["input"],
        lhotse.DiarizationCollater(case["input"]["frame_shift"], speakers=case["input"].get("speaker_to_idx_map")),
    )
    if "error" in case:
        assert (batch["speaker_activity"][0, :, 7:] == -100).all() and (batch["speaker_activity"][0, :2, :7] >= 0).all()
    else:
        assert_recorded(batch, case["expected"])


@of("mix_audio", "mix_log_mel")
def test_mixing(case):
    signal, noise, snr = tensor(case["input"]["signal"]), tensor(case["input"]["noise"]), case["input"]["snr"]
    if case["op"] == "mix_audio":
        assert_recorded(mix_audio(signal[None], noise[None], snr), case["expected"]["mixed"])
    elif case["quirks"]:  # Short noise is as loud as it would be in the audio.
        added = (np.exp(mix_log_mel(signal, noise, snr)) - np.exp(signal))[: len(noise)]
        assert 10 * np.log10(np.exp(signal).mean() / added.mean()) == pytest.approx(snr, abs=1e-3)
    else:
        assert_recorded(mix_log_mel(signal, noise, snr), case["expected"]["mixed"])


@pytest.mark.parametrize(
    "options",
    [
        {"chunking": "60:45"},
        {"chunking": sb.RandomCrop(60)},
        {"packing": sb.Packing(400, gap=5)},
        {"packing": sb.Packing(70, split=True)},
        {},
    ],
)
def test_supervisions_stay_on_their_frames(tmp_path, options):
    examples = []
    for number, length in enumerate((130, 75, 200)):
        spans = [(10, 40), (50, length - 3)]
        features = np.zeros((length, 1), np.float32)
        for mark, (low, high) in enumerate(spans, 10 * number + 1):
            features[low:high] = mark
        examples.append(
            {
                "features": features,
                "supervisions": [{"start": a / 100, "end": b / 100, "text": str(features[a, 0])} for a, b in spans],
            }
        )
    sb.write(examples, tmp_path, rates={"features": 100})
    fields = {"features": sb.Array(pad_side="right" if options else "left"), "supervisions": sb.Supervisions()}
    batches = list(sb.BatchDataset(tmp_path, fields, max_duration=9, **options))
    assert {key for batch in batches for key in batch["keys"]} == {"0", "1", "2"}
    for batch in batches:
        drawn = torch.zeros_like(batch["features"])
        for row, segments in zip(drawn, batch["supervisions"], strict=True):
            for segment in segments:
                row[round(segment["start"] * 100) : round((segment["start"] + segment["duration"]) * 100)] = float(
                    segment["text"]
                )
        assert drawn.equal(batch["features"])
        if options:
            found = lhotse.K2Collater(return_cuts=True)(batch)
            assert len(found["supervisions"]["text"]) == sum(map(len, batch["supervisions"])) > 0
            for row, start, count, text, cut in zip(*found["supervisions"].values(), strict=True):
                assert set(found["inputs"][row, start : start + count, 0].tolist()) == {float(text)}
                assert int(cut["key"]) == float(text) // 10


def test_plain_text_spans_its_example(tmp_path):
    sb.write([{"audio": (np.zeros(n), 8000), "text": str(n)} for n in (50, 90)], tmp_path)
    batch = next(iter(sb.BatchDataset(tmp_path, max_cuts=2)))
    found = lhotse.K2Collater(sampling_rate=8000)(batch)["supervisions"]
    assert (found["text"], found["num_samples"].tolist(), found["start_sample"].tolist()) == (
        ["90", "50"],
        [90, 50],
        [0, 0],
    )
    assert lhotse.unsupervised(batch).keys() == {"cuts", "audio", "audio_lens"}
