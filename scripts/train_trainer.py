"""Trains a digit classifier with the Hugging Face Trainer, which gets the loader unprepared.

torchrun --nproc-per-node 2 scripts/train_trainer.py WORK
"""

import json
import os
from pathlib import Path

import digits
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class StreamingTrainer(Trainer):
    def __init__(self, arguments, loader, **options):
        super().__init__(**options)
        self.arguments = arguments
        self.loader = loader

    def get_train_dataloader(self):
        return self.loader

    def compute_loss(self, model, batch, **_):
        digits.note(self.arguments, self.loader.epoch, self.state.global_step, batch)
        return digits.loss(model(batch), batch)


class SaveLoader(TrainerCallback):
    def __init__(self, loader, stop_at):
        self.loader = loader
        self.stop_at = stop_at

    def on_save(self, args, state, control, **_):
        if state.is_world_process_zero:
            path = Path(args.output_dir, f"checkpoint-{state.global_step}", "loader.json")
            path.write_text(json.dumps(self.loader.state_dict()))
        control.should_training_stop |= state.global_step == self.stop_at


def main():
    arguments = digits.parse(__doc__, epochs=10, stop_at=-1)
    cpu = not torch.cuda.is_available()
    settings = TrainingArguments(
        arguments.work,
        num_train_epochs=arguments.epochs,
        ignore_data_skip=True,  # The loader resumes by itself, at once.
        learning_rate=2e-3,
        save_steps=5,
        save_total_limit=1,
        use_cpu=cpu,
        ddp_backend="gloo" if cpu and "RANK" in os.environ else None,
        disable_tqdm=True,
    )
    loader = digits.loader(arguments, "train")
    model = digits.Classifier()
    if last := get_last_checkpoint(arguments.work):
        loader.load_state_dict(json.loads(Path(last, "loader.json").read_text()))
    trainer = StreamingTrainer(
        arguments, loader, model=model, args=settings, callbacks=[SaveLoader(loader, arguments.stop_at)]
    )
    trainer.train(resume_from_checkpoint=last)
    digits.evaluate(model, digits.loader(arguments, "test"))


if __name__ == "__main__":
    main()
    digits.leave_group()
