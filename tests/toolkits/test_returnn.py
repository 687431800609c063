"""RETURNN's recorded chunks and batches, through a dataset over real shards."""

import numpy as np
import pytest

import streambatch as sb
from streambatch.toolkits.returnn import collate_batch

CHUNKING, BATCHING = "conformance/returnn_chunking.json", "conformance/returnn_batching.json"


def dataset(folder, seqs, **options):
    sb.write(({name: np.arange(1, length + 1) for name, length in seq.items()} for seq in seqs), folder)
    return sb.BatchDataset(
        folder, {name: sb.Array() for name in seqs[0]}, **{"ordering": "stored", "provenance": True, **options}
    )


def parts(batch, seqs, offsets=False):
    """A batch's provenance as RETURNN records it, checked against the frames in the batch."""
    found = []
    for at, key in enumerate(batch["keys"]):
        own = {
            name: {what: int(column[at]) for what, column in piece.items()} for name, piece in batch["pieces"].items()
        }
        for name, piece in own.items():
            row = batch[name] if offsets else batch[name][piece["row"]]
            held = row[piece["offset"] :][: piece["stop"] - piece["start"]].tolist()
            inside = range(seqs[int(key)][name])
            assert held == [frame + 1 if frame in inside else 0 for frame in range(piece["start"], piece["stop"])]
        found.append({"seq": int(key), "span": {name: [piece["start"], piece["stop"]] for name, piece in own.items()}})
        found[-1] |= {"offset": {name: piece["offset"] for name, piece in own.items()}} if offsets else {}
    return found


def chunking_of(given):
    spec = given.get("chunking")
    spec = (
        [int(part) for part in spec.split(":")] if isinstance(spec, str) else spec if isinstance(spec, list) else [spec]
    )
    return spec[0] and sb.Chunking(
        *spec,
        min_size=given.get("min_chunk_size", 0),
        variance=given.get("chunking_variance", 0),
        context=given.get("context_window"),
    )


def chunks(folder, given):
    return [
        part
        for batch in dataset(folder, given["seqs"], chunking=chunking_of(given), max_cuts=7)
        for part in parts(batch, given["seqs"])
    ]


def cause_of(case):
    """What the refusal of a case must say."""
    causes = {"min_gt_size": "zero steps", "negative_size": "chunk size of", "length_one_key_step0": "chunk step of"}
    return causes.get(case["id"].partition("/")[2], "do not line up")


def misaligned(case):
    return "R4" in case["quirks"] and "unlisted_key" not in case["id"]


@pytest.mark.cases(
    CHUNKING,
    lambda case: not misaligned(case) and (case["op"] == "pipe_chunks" or not {"R3", "R4"} & set(case["quirks"])),
)
def test_chunks_are_returnns(case, tmp_path):
    given = case["input"]
    if "error" in case or not case["expected"]["chunks"]:
        with pytest.raises(sb.OptionError, match=cause_of(case)):
            chunks(tmp_path, given)
    elif "uniform_draws" in given:
        spans = (
            chunking_of(given).spans(seq, draw) for seq, draw in zip(given["seqs"], given["uniform_draws"], strict=True)
        )
        assert [
            {"seq": seq, "span": {k: list(v) for k, v in span.items()}} for seq, own in enumerate(spans) for span in own
        ] == case["expected"]["chunks"]
    else:
        assert chunks(tmp_path, given) == case["expected"]["chunks"]


@pytest.mark.cases(
    CHUNKING, lambda case: case["op"] == "dataset_chunks" and "R3" in case["quirks"] and "min_gt" not in case["id"]
)
def test_a_chunk_is_kept_exactly_if_it_has_the_minimum_size(case, tmp_path):
    given = case["input"]
    least = given["min_chunk_size"]["data"] if isinstance(given["min_chunk_size"], dict) else given["min_chunk_size"]
    every = chunks(tmp_path / "all", {**given, "min_chunk_size": 0})
    assert chunks(tmp_path / "kept", given) == [part for part in every if np.diff(part["span"]["data"]) >= least]


@pytest.mark.cases(CHUNKING, lambda case: misaligned(case) or case["id"] == "dataset_chunks/min_gt_size")
def test_misaligned_fields_and_impossible_minimums_are_errors(case, tmp_path):
    with pytest.raises(sb.OptionError, match=cause_of(case)):
        chunks(tmp_path, case["input"])


def batching_options(given):
    limits = [sb.limits.TotalFrames(given["packed_batch_size"])] if given.get("packed_batch_size") else []
    limits += [sb.limits.Padding(given["max_pad_size"])] if "max_pad_size" in given else []
    limits += [sb.limits.Buckets(given["buckets"], given["length_key"])] if "buckets" in given else []
    return {"max_frames": given.get("batch_size"), "max_cuts": given.get("max_seqs"), "limits": limits}


@pytest.mark.cases(BATCHING, lambda case: case["op"] == "padded_batches" and "R6" not in case["quirks"])
def test_padded_batches_are_returnns(case, tmp_path):
    given = case["input"]

    def where(table):
        kept = (table["data"] >= given.get("min_seq_length", 0)) & (table["data"] <= given.get("max_seq_length", 999))
        return kept & (np.array(given.get("uniform_draws", 1)) >= given.get("seq_drop", 0))

    def batches():
        return list(
            dataset(
                tmp_path,
                given["seqs"],
                chunking=chunking_of(given),
                where=where,
                oversize="alone",
                **batching_options(given),
            )
        )

    if "error" in case:
        with pytest.raises(sb.Error, match="max_frames"):
            batches()
    else:
        found = [
            {"width": {name: batch[name].shape[1] for name in given["seqs"][0]}, "parts": parts(batch, given["seqs"])}
            for batch in batches()
        ]
        assert found == case["expected"]["batches"]


@pytest.mark.cases(BATCHING, lambda case: case["op"] == "padded_batches" and "R6" in case["quirks"])
def test_filters_take_exactly_the_sequences_that_they_name(case, tmp_path):
    given, most = case["input"], case["input"].get("max_seq_length", 999)
    kept = np.array(
        [
            seq["classes" if most < 0 else "data"] <= (abs(most) if "chunking" not in given else 50)
            for seq in given["seqs"]
        ]
    )
    kept[given.get("max_total_num_seqs", 999) :] = False
    own = dataset(tmp_path, given["seqs"], chunking=chunking_of(given), where=kept, **batching_options(given))
    assert sorted({int(key) for batch in own for key in batch["keys"]}) == np.flatnonzero(kept).tolist()
    assert own.counts().get("where", 0) == (~kept).sum()


@pytest.mark.cases(BATCHING, lambda case: case["op"] in ("pipe_batches", "bucket_batches"))
def test_pipeline_batches_are_returnns(case, tmp_path):
    given = case["input"]
    own = dataset(
        tmp_path, given["seqs"], oversize="skip" if "buckets" in given else "alone", **batching_options(given)
    )
    assert [list(map(int, batch["keys"])) for batch in own] == case["expected"]["batches"]
    assert own.counts() == ({"oversize": 1} if "R8" in case["quirks"] else {})


@pytest.mark.cases(BATCHING, lambda case: case["op"] in ("concat_batches", "add_frames"))
def test_frame_concatenation_is_returnns_with_hard_limits(case, tmp_path):
    given, whole = case["input"], case["op"] == "add_frames"
    packing = sb.Packing(split=not whole, aligned=given.get("frame_dim_corresponds", False))

    def batches():
        own = dataset(
            tmp_path,
            given["seqs"],
            packing=packing,
            max_frames=given.get("batch_size", 999),
            max_cuts=given.get("max_seqs"),
        )
        return [
            {
                "width": {name: len(batch[name]) for name in given["seqs"][0]},
                "parts": parts(batch, given["seqs"], offsets=True),
            }
            for batch in own
        ]

    if "unaligned" in case["id"]:
        with pytest.raises(sb.Error, match="equally long"):
            batches()
    elif "max_seqs" in case["id"]:
        assert [len(batch["parts"]) for batch in batches()] == [3, 3, 3]
    else:
        wanted = case["expected"]["batches"] if "batches" in case["expected"] else [case["expected"]]
        for part in wanted[0]["parts"] if "R9" in case["quirks"] else ():  # RETURNN records the end there.
            part["offset"] = {name: end - part["span"][name][1] for name, end in part["offset"].items()}
        assert batches() == wanted


@pytest.mark.cases(BATCHING, lambda case: case["op"] == "seq_order")
def test_orders_are_returnns(case, tmp_path):
    given = case["input"]
    shuffled = given.get("permutation", range(len(given["lengths"])))
    own = dataset(
        tmp_path,
        [{"data": given["lengths"][at]} for at in shuffled],
        ordering=given["seq_ordering"],
        shuffle=False,
        max_cuts=4,
    )
    assert [shuffled[int(key)] for batch in own for key in batch["keys"]] == case["expected"]["order"]


@pytest.mark.parametrize(
    ("tail", "spans", "lost"),
    [
        ("keep", [(0, 10), (5, 15), (10, 20), (15, 22), (20, 22)], 0),
        ("trim", [(0, 10), (5, 15), (10, 20), (15, 22)], 0),
        ("shift", [(0, 10), (5, 15), (10, 20), (12, 22)], 0),
        ("drop", [(0, 10), (5, 15), (10, 20)], 2),
    ],
)
def test_tails(tmp_path, tail, spans, lost):
    own = dataset(tmp_path, [{"data": 22}], chunking=sb.Chunking(10, 5, tail=tail), max_cuts=9)
    assert [tuple(part["span"]["data"]) for batch in own for part in parts(batch, [{"data": 22}])] == spans
    assert own.plan(0).dropped.get("frames_outside_chunks", 0) == lost


def test_the_batch_shape(tmp_path):
    batch = collate_batch(next(iter(dataset(tmp_path, [{"data": 3}, {"data": 2}], max_cuts=2))))
    assert (batch["data"].tolist(), batch["data:seq_len"].tolist(), batch["seq_tag"].tolist()) == (
        [[1, 2, 3], [1, 2, 0]],
        [3, 2],
        ["0", "1"],
    )
    assert str(batch["data:seq_len"].dtype) == "torch.int32"
