"""Tiny models and their data. Under torchrun, it does what test_transformers.py checks of two ranks."""

import gc
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers as hf

import streambatch as sb
from streambatch.toolkits.transformers import TrainerMixin

EXAMPLES = 11
KEYS = [f"u{number}" for number in range(EXAMPLES)]
VOCABULARY = 12


class Trainer(TrainerMixin, hf.Seq2SeqTrainer):
    """Notes what it trains on."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.seen = []

    def training_step(self, model, inputs, *arguments, **options):
        if not inputs.repeated:
            self.seen.append((self.state.global_step, list(inputs.examples)))
        return super().training_step(model, inputs, *arguments, **options)


def write(folder):
    rng = np.random.default_rng(0)
    examples = [
        {
            "key": key,
            "audio": (rng.normal(0, 0.1, rng.integers(1200, 3200)).astype(np.float32), 16_000),
            "ids": rng.integers(3, VOCABULARY, rng.integers(2, 9)),
        }
        for key in KEYS
    ]
    sb.write(examples, folder)
    return examples


def language_model(dropout=0.0):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return hf.LlamaForCausalLM(
        hf.LlamaConfig(vocab_size=VOCABULARY, attention_dropout=dropout, initializer_range=0.5, **sizes)
    )


def ctc_model(reduction="mean"):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    front = {"conv_dim": [8], "conv_kernel": [40], "conv_stride": [40], "feat_extract_norm": "layer"}
    places = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 1}
    return hf.Wav2Vec2ForCTC(
        hf.Wav2Vec2Config(vocab_size=VOCABULARY, ctc_loss_reduction=reduction, **sizes, **front, **places)
    )


def whisper():
    sizes = {
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in {"layers": 1, "attention_heads": 1, "ffn_dim": 8}.items()
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "decoder_start_token_id": 1, "eos_token_id": 2}
    config = hf.WhisperConfig(
        vocab_size=VOCABULARY,
        d_model=8,
        max_source_positions=10,
        init_std=1.0,
        begin_suppress_tokens=None,
        **sizes,
        **tokens,
    )
    return hf.WhisperForConditionalGeneration(config)


def labels():
    return sb.Array("ids", pad_value=-100)


KINDS = {
    "text": (language_model, lambda: {"input_ids": sb.Array("ids"), "labels": labels()}),
    "ctc": (ctc_model, lambda: {"input_values": sb.Audio("audio"), "labels": labels()}),
    "whisper": (whisper, lambda: {"input_features": sb.WhisperFbank("audio", pad_to=20), "labels": labels()}),
}


def model_of(kind, *options):
    torch.manual_seed(0)
    return KINDS[kind][0](*options)


def data(work, kind="text", **options):
    return sb.BatchDataset(work / "shards", KINDS[kind][1](), **{"max_frames": {"labels": 16}, **options})


def first(count):
    return lambda table: np.isin(table["key"], KEYS[:count])


def settings(folder, **options):
    quiet = {"disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no", "dataloader_pin_memory": False}
    backend = "gloo" if dist.is_initialized() else None
    return hf.Seq2SeqTrainingArguments(folder, use_cpu=True, ddp_backend=backend, **{**quiet, **options})


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def trained(work, name, dataset, resume=None, callbacks=None, **options):
    """Two epochs with dropout, and a checkpoint after each update."""
    usual = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
    args = settings(work / name, learning_rate=0.01, **{**usual, **options})
    trainer = Trainer(model_of("text", 0.3), args, train_dataset=dataset, callbacks=callbacks)
    metrics = trainer.train(resume and str(work / resume)).metrics
    return {"seen": trainer.seen, "weights": weights(trainer.model), "epoch": trainer.state.epoch, "metrics": metrics}


def count_rows(prediction):
    return {"rows": len(prediction.predictions), "labels": int((prediction.label_ids > 2).sum())}


class Tally:
    """`count_rows`, a step at a time."""

    def __init__(self):
        self.rows = self.labels = self.results = 0

    def __call__(self, prediction, compute_result):
        assert len(prediction.keys) == len(prediction.inputs["labels"]) == len(prediction.losses)
        counts = count_rows(prediction)
        self.rows += counts["rows"]
        self.labels += counts["labels"]
        self.results += compute_result
        return dict(vars(self))


def evaluations(work):
    """Predictions under many ways of batching."""

    def predicted(kind, dataset, *model_options, metrics=count_rows, **options):
        trainer = Trainer(model_of(kind, *model_options), settings(work / "out", **options), compute_metrics=metrics)
        return trainer.predict(dataset)

    def stream():
        return sb.BatchDataset(work / "shards", KINDS["text"][1](), max_cuts=2, stream=True, tail="uneven")

    included = ["inputs", "loss"]
    return {
        "text": predicted("text", data(work), include_for_metrics=included),
        "uneven": predicted("text", data(work, max_cuts=1, tail="uneven"), include_for_metrics=included),
        "repeated": predicted("text", data(work, max_cuts=1, step_multiple=4)),
        "idle rank": predicted("text", data(work, where=first(1), tail="uneven")),
        "stream": predicted("text", stream()),
        "by batch": predicted(
            "text", data(work), metrics=Tally(), batch_eval_metrics=True, include_for_metrics=included
        ),
        "ctc": predicted("ctc", data(work, "ctc")),
        "ctc sum": predicted("ctc", data(work, "ctc"), "sum"),
        "whisper": predicted("whisper", data(work, "whisper"), predict_with_generate=True, generation_max_length=6),
    }


def one_update(work):
    """Three examples fill four batches, on any ranks."""
    steps = 4 // settings(work).world_size
    options = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "gradient_accumulation_steps": steps}
    dataset = data(work, where=first(3), max_cuts=1, step_multiple=steps)
    trainer = Trainer(model_of("text"), settings(work / "out", max_steps=1, **options), train_dataset=dataset)
    trainer.train()
    return weights(trainer.model)


def refusal(work, **options):
    try:
        trained(work, "out", data(work, **options))
    except sb.OptionError as error:
        return str(error)


def on_two_ranks(work):
    args = settings(work / "out", max_steps=2, eval_strategy="steps", eval_steps=1)
    during = Trainer(model_of("text"), args, train_dataset=data(work), eval_dataset={"dev": data(work, tail="uneven")})
    during.train()
    found = {
        "evaluations": evaluations(work),
        "update": one_update(work),
        "unbroken": trained(work, "two", data(work, max_cuts=2)),
        "during": (during.state.log_history, during.model.state_dict()),
        "refusals": [refusal(work, tail="uneven"), refusal(work, world_size=1)],
    }
    dist.barrier()
    if not torch.__version__.startswith("2.6."):  # It rejects the device "cpu:0", to which the optimizer is loaded.
        found["resumed"] = trained(work, "out", data(work, max_cuts=2), "two/checkpoint-1", save_strategy="no")
    return found


if __name__ == "__main__":
    gc.freeze()  # The Trainer collects before each run.
    dist.init_process_group("gloo")
    work = Path(sys.argv[1])
    (work / f"rank-{dist.get_rank()}").write_bytes(pickle.dumps(on_two_ranks(work)))
    gc.collect()  # A DDP model that outlives its group can hang.
    dist.barrier()
    dist.destroy_process_group()
