"""Trains, resumes and evaluates a digit classifier with the Hugging Face Trainer.

torchrun --nproc-per-node 2 scripts/train_trainer.py WORK
"""

import os

import digits
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from streambatch.toolkits.transformers import TrainerMixin


class Model(digits.Classifier):
    def forward(self, batch, labels):
        logits = super().forward(batch)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


class DigitTrainer(TrainerMixin, Trainer):
    def __init__(self, arguments, **options):
        super().__init__(**options)
        self.arguments = arguments

    def training_step(self, model, inputs, *others):
        digits.note(self.arguments, int(self.state.epoch), self.state.global_step, inputs["batch"])
        return super().training_step(model, inputs, *others)


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_save(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


def model_arguments(batch):
    return {"batch": batch, "labels": batch["digit"]}


def score(prediction):
    return {"right": (prediction.predictions.argmax(1) == prediction.label_ids).sum(), "all": len(prediction.keys)}


def main():
    arguments = digits.parse(__doc__, epochs=10, stop_at=-1)
    cpu = not torch.cuda.is_available()
    settings = TrainingArguments(
        arguments.work,
        num_train_epochs=arguments.epochs,
        learning_rate=2e-3,
        save_steps=5,
        save_total_limit=1,
        dataloader_num_workers=arguments.workers,
        use_cpu=cpu,
        ddp_backend="gloo" if cpu and "RANK" in os.environ else None,
        disable_tqdm=True,
    )
    trainer = DigitTrainer(
        arguments,
        model=Model(),
        args=settings,
        data_collator=model_arguments,
        train_dataset=digits.loader(arguments, "train").dataset,
        eval_dataset=digits.loader(arguments, "test").dataset,
        compute_metrics=score,
        callbacks=[StopAt(arguments.stop_at)],
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.work))
    metrics = trainer.evaluate()
    digits.report((metrics["eval_right"], metrics["eval_all"]))


if __name__ == "__main__":
    main()
    digits.leave_group()
