"""Stitched outputs equal those of the same model on whole examples, or are refused."""

import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import streambatch as sb
from tests.corpora import frames, signal, some_lengths, write_audio, write_features

LENGTHS = some_lengths(14, high=90)
X = {"x": sb.Array()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_features(tmp_path_factory.mktemp("stitch") / "x", LENGTHS)


def chunked(folder, chunking="16:8", fields=X, **options):
    return sb.BatchDataset(folder, fields, chunking=chunking, **{"max_cuts": 5, **options})


def strided(values, ratio=1, rounding="up"):
    count = values.shape[1] // ratio if rounding == "down" else None
    return values[:, ::ratio][:, :count]


def wholes(ratio=1, rounding="up"):
    return {f"u{n}": strided(frames(f"u{n}", own)[None], ratio, rounding)[0] for n, own in enumerate(LENGTHS)}


def stitched(batches, model=lambda x: x, **options):
    return list(sb.stitch(((batch, model(batch["x"])) for batch in batches), **options))


def assert_wholes(got, wanted, atol=0):
    assert sorted(key for key, _ in got) == sorted(wanted)
    for key, out in got:
        assert out.shape == wanted[key].shape
        np.testing.assert_allclose(out, wanted[key], rtol=1e-6, atol=atol)


@given(
    st.sampled_from([1, 2, 4]),
    st.sampled_from(["up", "down"]),
    st.sampled_from([(16, 16), (16, 8), (18, 4)]),
    st.sampled_from(["keep", "trim", "shift"]),
    st.sampled_from([0, 0.5]),
    st.sampled_from([(0, 0), (4, 4), (8, 3)]),
    st.sampled_from(["right", "left", "both"]),
    st.booleans(),
    st.booleans(),
    st.randoms(use_true_random=True),
)
def test_any_chunks_in_any_order_give_the_whole_or_a_refusal(
    folder, ratio, rounding, sizes, tail, variance, context, side, removes, tells, rng
):
    chunking = sb.Chunking(*sizes, tail=tail, variance=variance, context=context)
    batches = list(chunked(folder, chunking, {"x": sb.Array(pad_side=side)}, max_cuts=12, ordering="random"))
    rng.shuffle(batches)
    left, right = context if removes else (0, 0)
    told = {"ratio": ratio, "rounding": rounding, "context": "removed" if removes else "kept"} if tells else {}
    is_on_grid = ratio == 1 or (tail != "shift" and not variance and side == "right")
    try:
        got = stitched(batches, lambda x: strided(x[:, left : x.shape[1] - right], ratio, rounding), **told)
    except sb.OptionError as error:
        refusal = str(error)
    else:
        return assert_wholes(got, wholes(ratio, rounding))
    assert (not tells and "do not settle" in refusal) or (not is_on_grid and "between two output frames" in refusal)


def test_overlaps_are_averaged_in_the_type_of_the_outputs(folder):
    batch = chunked(folder, sb.Chunking(4, 2, tail="trim")).batch(["u4"])
    scores = (60_000 - 4096 * torch.arange(len(batch["keys"]))).half()[:, None].expand(-1, 4)
    ((_, out),) = sb.stitch([(batch, scores)])
    assert out.dtype == torch.half
    assert out[:6].tolist() == pytest.approx([60_000, 60_000, 57_952, 57_952, 53_856, 53_856], rel=1e-3)


def test_the_widths_settle_the_ratio_and_the_rounding(folder):
    for rounding in ("up", "down"):
        got = stitched(chunked(folder, max_cuts=2), lambda x, rounding=rounding: strided(x, 4, rounding))
        assert_wholes(got, wholes(4, rounding))


def test_widths_that_leave_a_doubt_are_refused_with_both_readings(folder):
    dataset = chunked(folder, fields={"x": sb.Array(pad_to=16)})
    with pytest.raises(sb.OptionError, match=r"ratio=4, rounding='down'.* or .*ratio=4, rounding='up'"):
        stitched(dataset, lambda x: strided(x, 4))
    with pytest.raises(sb.OptionError, match="not ratio=3"):
        stitched(dataset, lambda x: strided(x, 4), ratio=3)


def test_a_waveform_gives_the_frames_of_a_convolution(tmp_path):
    lengths = [9000, 300, 4001, 12_800]
    audio = sb.BatchDataset(
        write_audio(tmp_path / "a", lengths), {"audio": sb.Audio()}, max_cuts=20, chunking="3200:1600"
    )

    def model(wave):
        return torch.nn.functional.avg_pool1d(wave[:, None], 400, 320)

    pairs = [(batch, model(batch["audio"])) for batch in audio]
    got = dict(sb.stitch(pairs, ratio=320, rounding=-80, time_axis=1))
    assert got.pop("u1").shape == (1, 0)
    wanted = {key: model(torch.from_numpy(signal(lengths[int(key[1])], int(key[1])))[None])[0] for key in got}
    assert_wholes(list(got.items()), wanted, atol=1e-6)
    with pytest.raises(sb.OptionError, match="do not settle"):
        list(sb.stitch(pairs, time_axis=1))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("chunking", [sb.Chunking(16, tail="shift"), sb.Chunking(18, 11, variance=0.4)])
def test_chunks_between_two_frames_can_go_to_the_nearest(folder, chunking, side):
    dataset = chunked(folder, chunking, {"x": sb.Array(pad_side=side)}, where=np.array(LENGTHS) > 3)
    got = stitched(dataset, lambda x: strided(x, 4), ratio=4, rounding="up", align="nearest")
    assert_wholes(got, {key: out for key, out in wholes(4).items() if LENGTHS[int(key[1:])] > 3}, atol=4 * 3)


def test_frames_in_no_chunk_are_refused_or_filled(folder):
    dataset = chunked(folder, sb.Chunking(16, tail="drop"))
    with pytest.raises(sb.OptionError, match="has an output for frame"):
        stitched(dataset)
    wanted = {key: whole for key, whole in wholes().items() if len(whole) >= 16}
    for whole in wanted.values():
        whole[len(whole) // 16 * 16 :] = np.nan
    assert_wholes(stitched(dataset, fill=np.nan), wanted)


def test_examples_that_lack_chunks_are_named_and_never_given(folder, caplog):
    batches = list(chunked(folder, "16:4", max_cuts=1))
    lost = next(batch for batch in batches if batch["starts"] == 4 and batch["whole_lengths"] > 30)
    (key,) = lost["keys"]
    others = [batch for batch in batches if batch is not lost]  # They still cover that example.
    with pytest.raises(sb.Error, match=f"1 example.* lack chunks, such as '{key}'"):
        stitched(others)
    assert_wholes(stitched(others, on_incomplete="skip"), {own: out for own, out in wholes().items() if own != key})
    assert f"Skipping '{key}'" in caplog.text
    with pytest.raises(sb.OptionError, match="came twice"):
        stitched([lost, lost])


def test_repeated_rows_copies_and_streams(folder):
    ranks = [batch for rank in (0, 1) for batch in chunked(folder, rank=rank, world_size=2, step_multiple=50)]
    assert any(batch["repeated"].any() for batch in ranks)
    assert_wholes(stitched(ranks), wholes())
    twice = sorted(stitched(chunked(folder, repeat=2)), key=lambda pair: pair[0])
    assert_wholes(twice[::2], wholes())
    assert_wholes(twice[1::2], wholes())
    streams = (chunked(folder, stream=True, tail="examples", rank=rank, world_size=2) for rank in (0, 1))
    assert_wholes([pair for own in streams for pair in stitched(own)], wholes())


def test_arrays_stay_arrays_and_labels_are_never_averaged(folder):
    got = stitched(chunked(folder), lambda x: x.numpy().astype(np.int32)[:, :, ::-1])
    assert {(type(out), out.dtype.name) for _, out in got} == {(np.ndarray, "int32")}
    assert_wholes(got, {key: out[:, ::-1] for key, out in wholes().items()})
    with pytest.raises(sb.OptionError, match="labels have no average"):
        stitched(chunked(folder), lambda x: torch.arange(x.shape[1]).expand(len(x), -1))


def test_it_is_lazy_and_keeps_no_batch(folder):
    made = []

    def pairs():
        for batch in chunked(folder, ordering="stored"):
            outputs = batch["x"].numpy().copy()
            made.append(weakref.ref(outputs))
            yield batch, torch.from_numpy(outputs)

    results = sb.stitch(pairs())
    assert not made
    assert next(results)[0] == "u0"
    assert len(made) == -(-LENGTHS[0] // 40)
    assert [own() for own in made[:-1]] == [None] * (len(made) - 1)


@pytest.mark.parametrize(
    ("options", "model", "message"),
    [
        ({"chunking": None}, lambda x: x, "needs 'starts'"),
        ({"chunking": sb.RandomCrop(8)}, lambda x: x, "no RandomCrop"),
        ({"packing": True}, lambda x: x, "packing"),
        ({"transforms": [lambda example, rng: {**example, "x": example["x"][:3]}]}, lambda x: x, "A transform made"),
        ({}, lambda x: (x, x), "are a tuple"),
        ({}, lambda x: x[1:], "one row for each"),
        ({}, lambda x: x.repeat(1, 2, 1), "no whole ratio"),
    ],
)
def test_what_cannot_be_stitched_is_refused(folder, options, model, message):
    with pytest.raises(sb.OptionError, match=message):
        stitched(chunked(folder, **options), model)


def test_a_column_with_the_name_of_a_new_entry_is_kept_beside_it(tmp_path):
    sb.write([{"key": "a", "x": np.zeros(5), "whole_lengths": 7, "chunk_layout": "none"}], tmp_path / "a")
    (batch,) = sb.BatchDataset(tmp_path / "a", max_cuts=2, chunking=3)
    assert batch["whole_lengths"].tolist() == [5, 5]
    assert (batch["whole_lengths_"].tolist(), batch["chunk_layout_"]) == ([7, 7], ["none", "none"])
