"""The real Trainer on one rank and on two, against models that are run by hand on one example at a time."""

import gc
import json
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import transformers as hf

import streambatch as sb
from tests.corpora import ROOT
from tests.scripts.test_examples import run
from tests.toolkits import trainers
from tests.toolkits.trainers import EXAMPLES, KEYS, Trainer, data, model_of, settings, trained, weights


@pytest.fixture(scope="module", autouse=True)
def quick_runs():
    """The Trainer's collection of garbage, and waiting for threads, would each take longer than a run."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("trainers")


@pytest.fixture(scope="module", autouse=True)
def examples(work):
    return {example["key"]: example for example in trainers.write(work / "shards")}


@pytest.fixture(scope="module")
def ranks(work, examples):
    run(trainers.__file__, work, processes=2, PYTHONPATH=str(ROOT))
    return [pickle.loads((work / f"rank-{rank}").read_bytes()) for rank in range(2)]


@pytest.fixture(scope="module")
def everywhere(work, ranks):
    """The predictions of one rank alone, and of each of two."""
    return [trainers.evaluations(work), *(found["evaluations"] for found in ranks)]


def ids_of(example):
    return torch.from_numpy(example["ids"])[None]


def text_loss(model, examples):
    """The mean over all tokens but each example's first."""
    sums = [model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in map(ids_of, examples)]
    return sum(sums) / sum(len(example["ids"]) - 1 for example in examples)


def times_seen(*runs):
    return Counter(key for seen in runs for _, keys in seen for key in keys)


def since(step, seen):
    return [update for update in seen if update[0] >= step]


@pytest.mark.parametrize("case", ["text", "uneven", "repeated", "idle rank", "stream", "by batch"])
@torch.no_grad()
def test_each_example_counts_once_in_loss_metrics_and_predictions(everywhere, examples, case):
    model = model_of("text").eval()
    keys = KEYS[:1] if case == "idle rank" else KEYS
    own = [examples[key] for key in keys]
    for found in (evaluations[case] for evaluations in everywhere):
        assert Counter(found.keys) == Counter(keys) if case == "stream" else found.keys == keys
        assert found.metrics["test_loss"] == pytest.approx(float(text_loss(model, own)), rel=1e-5)
        assert found.metrics["test_rows"] == len(keys)
        assert found.metrics["test_labels"] == sum(len(example["ids"]) for example in own)
        assert found.metrics.get("test_results", 1) == 1
        for key, logits, labels in zip(found.keys, found.predictions, found.label_ids, strict=True):
            ids = ids_of(examples[key])
            assert labels[labels != -100].tolist() == ids[0].tolist()
            np.testing.assert_allclose(logits[: ids.shape[1]], model(ids).logits[0], atol=1e-5)


@pytest.mark.parametrize(("case", "reduction"), [("ctc", "mean"), ("ctc sum", "sum")])
@torch.no_grad()
def test_a_ctc_loss_is_the_mean_over_examples_and_ignores_padding(everywhere, examples, case, reduction):
    model = model_of("ctc", reduction).eval()
    losses = [model(torch.from_numpy(one["audio"][0])[None], labels=ids_of(one)).loss for one in examples.values()]
    for evaluations in everywhere:
        assert evaluations[case].metrics["test_loss"] == pytest.approx(np.mean(losses), rel=1e-5)


@torch.no_grad()
def test_whisper_generates_for_each_example_what_it_does_alone(work, everywhere):
    model = model_of("whisper").eval()
    dataset = data(work, "whisper")
    alone = [dataset.batch([key]) for key in KEYS]
    tokens = [model.generate(one["input_features"], max_length=6)[0].tolist() for one in alone]
    sums = [model(one["input_features"], labels=one["labels"]).loss * one["labels_lens"][0] for one in alone]
    loss = sum(sums) / sum(one["labels_lens"][0] for one in alone)
    assert len(set(map(tuple, tokens))) > 1
    for found in (evaluations["whisper"] for evaluations in everywhere):
        assert found.metrics["test_loss"] == pytest.approx(float(loss), rel=1e-5)
        assert [row[: len(own)].tolist() for row, own in zip(found.predictions, tokens, strict=True)] == tokens


def test_evaluation_during_training_on_two_ranks(ranks, examples):
    history, state = ranks[0]["during"]
    model = model_of("text").eval()
    model.load_state_dict(state)
    losses = [entry["eval_dev_loss"] for entry in history if "eval_dev_loss" in entry]
    assert len(losses) == 2
    assert losses[-1] == pytest.approx(text_loss(model, examples.values()).item(), rel=1e-5)


def test_a_repeated_batch_adds_nothing_to_an_update(work, ranks, examples):
    model = model_of("text")
    text_loss(model, [examples[key] for key in KEYS[:3]]).backward()
    torch.optim.SGD(model.parameters(), 1).step()
    for found in (trainers.one_update(work), ranks[0]["update"], ranks[1]["update"]):
        torch.testing.assert_close(found, weights(model))


def test_two_ranks_resume_to_the_same_weights(ranks):
    assert times_seen(*(found["unbroken"]["seen"] for found in ranks)) == Counter(2 * KEYS)
    metrics = ranks[0]["unbroken"]["metrics"]
    assert metrics["train_samples_per_second"] == pytest.approx(2 * EXAMPLES / metrics["train_runtime"], rel=0.01)
    if "resumed" not in ranks[0]:
        pytest.skip("The Trainer cannot resume on several CPUs with this torch.")
    for found in ranks:
        assert found["resumed"]["seen"] == since(1, found["unbroken"]["seen"])
        assert found["resumed"]["weights"].equal(found["unbroken"]["weights"])


@pytest.mark.parametrize("step", [1, 2, 3])
@pytest.mark.parametrize("options", [{"max_cuts": 1}, {"max_frames": 999}])
def test_two_ranks_resume_as_one_under_other_limits(work, ranks, step, options):
    before = [[update for update in found["unbroken"]["seen"] if update[0] < step] for found in ranks]
    rest = trained(work, "out", data(work, **options), f"two/checkpoint-{step}", save_strategy="no")
    assert times_seen(*before, rest["seen"]) == Counter(2 * KEYS)
    assert rest["epoch"] == 2


def test_two_ranks_refuse_what_would_hang_or_repeat(ranks):
    uneven, whole = ranks[1]["refusals"]
    assert "would hang" in uneven and "The dataset is rank 0 of 1" in whole


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_steps": 5, "gradient_accumulation_steps": 1, "restore_callback_states_from_checkpoint": True},
        {"num_train_epochs": 1.5, "ignore_data_skip": True},
    ],
)
def test_every_checkpoint_resumes_to_the_same_weights(work, tmp_path, options):
    dataset = data(work, where=trainers.first(9), max_frames=None, max_cuts=3)
    unbroken = trained(tmp_path, "all", dataset, **options)
    for step in range(1, unbroken["seen"][-1][0] + 2):
        rest = trained(tmp_path, "rest", dataset, f"all/checkpoint-{step}", save_strategy="no", **options)
        assert rest["seen"] == since(step, unbroken["seen"])
        assert rest["weights"].equal(unbroken["weights"])
        assert rest["epoch"] == unbroken["epoch"]


def test_an_epoch_that_a_callback_ends_stays_ended(work, tmp_path):
    class Short(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 1

    options = {"callbacks": [Short()], "save_strategy": "epoch", "dataloader_num_workers": 1}
    unbroken = trained(tmp_path, "all", data(work), **options)
    assert trained(tmp_path, "rest", data(work), "all/checkpoint-1", **options)["seen"] == since(1, unbroken["seen"])


def test_a_stream_resumes_at_the_start_of_its_epoch(work, tmp_path):
    def stream():
        return sb.BatchDataset(work / "shards", trainers.KINDS["text"][1](), max_cuts=3, max_frames=999, stream=True)

    unbroken = trained(tmp_path, "all", stream(), max_steps=4, save_strategy="epoch")
    assert times_seen(unbroken["seen"]) == Counter(2 * KEYS)
    rest = trained(tmp_path, "rest", stream(), "all/checkpoint-2", max_steps=4)
    assert rest["seen"] == since(2, unbroken["seen"])


def test_a_position_that_cannot_be_used_is_refused_unless_the_epoch_may_restart(work, tmp_path):
    trained(tmp_path, "all", data(work), max_steps=1)
    with pytest.raises(sb.OptionError, match=r"differs in: seed.*ignore_data_skip=True starts epoch 0"):
        trained(tmp_path, "rest", data(work, seed=1), "all/checkpoint-1")
    path = shutil.copytree(tmp_path / "all/checkpoint-1", tmp_path / "plain") / "trainer_state.json"
    state = json.loads(path.read_text())
    del state["stateful_callbacks"]["StreambatchPosition"]
    path.write_text(json.dumps(state))
    with pytest.raises(sb.OptionError, match="no position"):
        trained(tmp_path, "rest", data(work), "plain")
    assert times_seen(trained(tmp_path, "rest", data(work), "plain", ignore_data_skip=True)["seen"]) == Counter(
        2 * KEYS
    )


@pytest.mark.parametrize("side", ["right", "left", "both"])
def test_the_model_gets_what_it_names_and_a_mask(work, side):
    fields = {"input_ids": sb.Array("ids", pad_side=side, pad_multiple=4), "other": sb.Audio("audio")}
    trainer = Trainer(model_of("text"), settings(work / "out"))
    inputs = next(iter(trainer.get_test_dataloader(sb.BatchDataset(work / "shards", fields, max_cuts=99))))
    assert inputs.keys() == {"input_ids", "attention_mask"}
    assert inputs["attention_mask"].equal((inputs["input_ids"] > 0).long())


def test_a_feature_extractor_can_decline_the_mask(work):
    extractor = hf.Wav2Vec2FeatureExtractor(return_attention_mask=False)
    trainer = Trainer(model_of("ctc"), settings(work / "out"), processing_class=extractor)
    assert next(iter(trainer.get_test_dataloader(data(work, "ctc")))).keys() == {"input_values", "labels"}


def test_a_collater_chunks_and_lists_of_batches(work, examples):
    dataset = sb.BatchDataset(work / "shards", {"ids": sb.Array()}, max_cuts=4, chunking=3)
    options = {
        "data_collator": lambda batch: {"input_ids": batch["ids"], "labels": batch["ids"]},
        "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1),
    }
    found = Trainer(model_of("text"), settings(work / "out"), **options).predict(dataset)
    chunks = [(key, start) for key in KEYS for start in range(0, len(examples[key]["ids"]), 3)]
    assert list(zip(found.keys, found.starts)) == chunks
    assert found.label_ids[:, 0].tolist() == [examples[key]["ids"][start] for key, start in chunks]
    assert found.predictions.shape == (len(chunks), 3)
    found = Trainer(model_of("text"), settings(work / "out", eval_do_concat_batches=False), **options).predict(dataset)
    firsts = [examples[key]["ids"][start] for key, start in zip(found.keys, found.starts)]
    assert [row[0] for batch in found.label_ids for row in batch] == firsts


def test_other_datasets_are_served_as_usual(work):
    rows = [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}] * 3
    losses = []
    for kind in (hf.Trainer, type("Own", (trainers.TrainerMixin, hf.Trainer), {})):
        trainer = kind(model_of("text"), settings(work / "out"), train_dataset=rows, eval_dataset=rows)
        losses.append((trainer.train().training_loss, trainer.evaluate()["eval_loss"]))
    assert losses[0] == losses[1]


@pytest.mark.parametrize("options", [{"tail": "drop"}, {"drop": 0.1}, {"epoch_steps": 2}, {"repeat": 2}])
def test_an_inexact_evaluation_is_refused_before_training(work, options):
    with pytest.raises(sb.OptionError, match=f"With {next(iter(options))}.*count each example once"):
        Trainer(model_of("text"), settings(work / "out"), eval_dataset={"dev": data(work, **options)})


def test_other_refusals(work):
    def predict(dataset, **options):
        Trainer(model_of("text"), settings(work / "out"), **options).predict(dataset)

    def of(**fields):
        return sb.BatchDataset(work / "shards", fields, max_cuts=2)

    with pytest.raises(sb.OptionError, match="With the weights of Sources"):
        predict(sb.BatchDataset([sb.Source(work / "shards", 1), sb.Source(work / "shards", 2)], max_cuts=2))
    with pytest.raises(sb.OptionError, match="pad_value=-100"):
        predict(of(input_ids=sb.Array("ids"), labels=sb.Array("ids")))
    with pytest.raises(sb.OptionError, match="takes none of the inputs"):
        predict(of(ids=sb.Array(), labels=trainers.labels()))
    with pytest.raises(sb.OptionError, match="takes a list of examples"):
        predict(data(work), data_collator=hf.DataCollatorWithFlattening())
    with pytest.raises(sb.OptionError, match="cannot keep the examples"):
        predict(data(work, packing=sb.Packing(16)))
    with pytest.raises(sb.OptionError, match="each example needs a row"):
        predict(data(work, packing=True), data_collator=lambda batch: {"input_ids": batch["input_ids"][None]})
    with pytest.raises(sb.OptionError, match="auto_find_batch_size"):
        trained(work, "out", data(work), auto_find_batch_size=True)
