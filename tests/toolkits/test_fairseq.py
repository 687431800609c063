import numpy as np
import pytest
import torch

import streambatch as sb
from streambatch.toolkits.fairseq import Seq2SeqCollater, collate_tokens
from tests.corpora import assert_recorded, load, tensor

CASES = "conformance/fairseq_seq2seq.json"
REFUSED = {
    "missing_eos": "not eos",
    "empty_target": "is empty",
    "mixed_dtypes": "float32",
    "first_target_none": "no target",
    "later_target_none": "no target",
    "width_mismatch": "shape",
}


@pytest.mark.cases(CASES, lambda case: case["op"] == "seq2seq_collate")
def test_the_batch_is_fairseqs_or_its_quirk_is_mended(case):
    options, name = dict(case["input"]), case["id"].partition("/")[2]
    samples = [
        {**s, "data": [torch.from_numpy(tensor(v)) if isinstance(v, dict) else v for v in s["data"]]}
        for s in options.pop("samples")
    ]
    collater = Seq2SeqCollater(**options)
    if name in REFUSED:
        with pytest.raises(sb.Error, match=REFUSED[name]):
            collater.collate(samples)
    elif name in ("all_none_source", "empty"):
        assert (collater.collate(samples), collater.skipped) == ({}, len(samples))
    elif name == "source_1d":
        assert collater.collate(samples)["net_input"]["src_tokens"].shape == (1, 3)
    else:
        batch = collater.collate(samples)
        assert_recorded(batch, case["expected"])
        assert (batch.keys(), batch["net_input"].keys()) == (
            case["expected"].keys(),
            case["expected"]["net_input"].keys(),
        )


@pytest.mark.cases(CASES, lambda case: case["op"] == "collate_tokens")
def test_collate_tokens(case):
    options = dict(case["input"])
    assert_recorded(
        collate_tokens([tensor(array) for array in options.pop("arrays")], **options), case["expected"]["batch"]
    )


def test_as_a_collate_fn_it_gives_what_it_gives_for_samples(tmp_path):
    pairs = [(np.ones((n, 2), np.float32) * n, np.array([*range(5, 5 + n % 3), 2])) for n in (2, 7, 4, 7)]
    sb.write(({"source": source, "target": target} for source, target in pairs), tmp_path)
    dataset = sb.BatchDataset(tmp_path, {"source": sb.Array(), "target": sb.Array()}, max_cuts=4, ordering="stored")
    (batch,) = load(dataset, 1, collate_fn=Seq2SeqCollater())
    wanted = Seq2SeqCollater().collate([{"id": at, "data": pair} for at, pair in enumerate(pairs)])
    assert batch["keys"] == ["1", "3", "2", "0"]
    torch.testing.assert_close({name: batch[name] for name in wanted}, dict(wanted))
