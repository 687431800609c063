"""Trains a digit classifier with Accelerate. The model and optimizer are prepared; the loader must not be.

torchrun --nproc-per-node 2 scripts/train_accelerate.py WORK
"""

import digits
import torch
from accelerate import Accelerator


def main():
    arguments = digits.parse(__doc__, epochs=10, stop_at=-1)
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model = digits.Classifier()
    loader = digits.loader(arguments, "train")
    folder = arguments.work / "checkpoint"
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-3))
    accelerator.register_for_checkpointing(loader)
    if folder.exists():
        accelerator.load_state(folder)
    for epoch in range(loader.epoch, arguments.epochs):
        for batch in loader:
            on_device = batch.to(accelerator.device)
            optimizer.zero_grad()
            accelerator.backward(digits.loss(model(on_device), on_device))
            optimizer.step()
            step = epoch * len(loader) + loader.state_dict()["step"]
            digits.note(arguments, epoch, step, batch)
            if step % 5 == 0:
                accelerator.save_state(folder)
            if step == arguments.stop_at:
                return
    digits.evaluate(accelerator.unwrap_model(model), digits.loader(arguments, "test"))


if __name__ == "__main__":
    main()
    digits.leave_group()
