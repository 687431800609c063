"""RETURNN's own torch engine and collater, on our batches."""

import numpy as np
import pytest
import returnn.frontend as rf
import torch
from returnn.config import Config, global_config_ctx
from returnn.datasets.generating import StaticDataset
from returnn.forward_iface import ForwardCallbackIface
from returnn.torch.data import extern_data, pipeline
from returnn.torch.engine import Engine

import streambatch as sb
from streambatch.toolkits.returnn import collate_batch
from tests.corpora import load

LENGTHS = (7, 3, 5, 4, 6)
SEQS = {
    f"s{number}": {"data": np.eye(3, dtype=np.float32)[np.arange(length) * number % 3], "text": f"seq {number}"}
    for number, length in enumerate(LENGTHS)
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("returnn")
    sb.write(({"key": key, **seq, "classes": seq["data"].argmax(1)} for key, seq in SEQS.items()), folder)
    return folder


def dataset(shards, **options):
    fields = {"data": sb.Array(), "classes": sb.Array(), "text": sb.Text()}
    return sb.BatchDataset(shards, fields, ordering="stored", **options)


class StreamingEngine(Engine):
    """As the docs have it. The engine has no public way to take a loader."""

    def _create_data_loader(self, dataset, **_):
        return dataset.loader


def returnn_dataset(loader):
    stand_in = StaticDataset([{"data": np.zeros((1, 1), np.float32)}])
    stand_in.loader = loader
    return stand_in


class Collect(ForwardCallbackIface):
    def __init__(self):
        self.found = {}

    def process_seq(self, *, seq_tag, outputs):
        self.found[seq_tag] = outputs["output"].raw_tensor.argmax(-1).tolist()


def train_step(*, model, extern_data, **_):
    data = extern_data["data"]
    real = torch.arange(data.raw_tensor.shape[1]) < data.dims[1].dyn_size_ext.raw_tensor[:, None]
    logits = model(data.raw_tensor)[real]
    losses = torch.nn.functional.cross_entropy(logits, extern_data["classes"].raw_tensor[real], reduction="none")
    rf.get_run_ctx().mark_as_loss(losses, "ce")


def forward_step(*, model, extern_data, **_):
    data = extern_data["data"]
    rf.get_run_ctx().mark_as_default_output(model(data.raw_tensor), shape=data.dims)


EXTERN_DATA = {"data": {"dim": 3}, "classes": {"dim": 3, "sparse": True, "dtype": "int64"}}


def test_the_engine_trains_evaluates_and_forwards(shards):
    config = Config(
        {
            "task": "train",
            "backend": "torch",
            "device": "cpu",
            "extern_data": EXTERN_DATA,
            "get_model": lambda **_: torch.nn.Linear(3, 3),
            "train_step": train_step,
            "forward_step": forward_step,
            "optimizer": {"class": "adam"},
            "learning_rate": 0.3,
            "num_epochs": 3,
        }
    )
    train, dev = (returnn_dataset(sb.Loader(dataset(shards, max_cuts=2), collate_fn=collate_batch)) for _ in range(2))
    collect = Collect()
    with global_config_ctx(config):
        engine = StreamingEngine(config)
        engine.init_train_from_config(train_data=train, dev_data=dev)
        engine.train()
        engine.forward_with_callback(dataset=dev, callback=collect)
    assert (engine.global_train_step, train.loader.epoch) == (9, 3)
    assert collect.found == {key: seq["data"].argmax(1).tolist() for key, seq in SEQS.items()}
    logits = engine.get_pt_model()(torch.from_numpy(data := np.concatenate([seq["data"] for seq in SEQS.values()])))
    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(data.argmax(1)))
    assert engine.learning_rate_control.get_epoch_error_dict(3)["dev_loss_ce"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize("packing", [None, True, sb.Packing(gap=2)])
def test_the_batch_is_returnns_own_and_splits_alike(shards, packing):
    (ours,) = load(dataset(shards, max_frames=99, packing=packing), collate_fn=collate_batch, workers=1)
    samples = [
        {"seq_tag": np.array(key), "text": np.array(seq["text"]), "data": seq["data"]} for key, seq in SEQS.items()
    ]
    theirs = pipeline.collate_batch(samples, packing={} if packing else None)
    halves = [extern_data.raw_dict_split_batch(batch, splits=2) for batch in (ours, theirs)]
    for own, other in [(ours, theirs), *zip(*halves)]:
        for name, value in other.items():
            assert type(own[name]) is type(value)
            np.testing.assert_array_equal(own[name], value, strict=True)


def test_a_packed_row_is_one_sequence(shards):
    (batch,) = load(dataset(shards, max_frames=99, packing=sb.Packing(10, split=True)), collate_fn=collate_batch)
    assert batch["seq_tag"].tolist() == ["s0;s1", "s2;s3;s4", "s4"]
    assert (batch["data:seq_len"].tolist(), len(batch["data"])) == ([10, 10, 5], 3)


def test_time_comes_second_and_padding_last(tmp_path):
    wave = np.arange(600, dtype=np.int16).reshape(300, 2)
    sb.write([{"audio": (wave, 8000)}], tmp_path)
    (batch,) = load(sb.BatchDataset(tmp_path, max_cuts=1), collate_fn=collate_batch)
    assert (batch["audio"][0] * 32768).tolist() == wave.tolist()
    with pytest.raises(sb.OptionError, match="on the right only"):
        load(sb.BatchDataset(tmp_path, {"audio": sb.Audio(pad_side="left")}, max_cuts=1), collate_fn=collate_batch)
