"""Trains a digit classifier with Lightning, which saves and restores the loader's state by itself.

torchrun --nproc-per-node 2 scripts/train_lightning.py WORK --devices 2
"""

import digits
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Module(lightning.LightningModule):
    def __init__(self, arguments):
        super().__init__()
        self.arguments = arguments
        self.model = digits.Classifier()
        self.totals = 0

    def train_dataloader(self):  # Built here, where torch.distributed is up.
        self.loader = digits.loader(self.arguments, "train")
        return self.loader

    def test_dataloader(self):
        return digits.loader(self.arguments, "test")

    def training_step(self, batch):
        digits.note(self.arguments, self.loader.epoch, self.global_step, batch)
        return digits.loss(self.model(batch), batch)

    def test_step(self, batch):
        self.totals += digits.score(self.model(batch), batch)

    def on_test_end(self):
        digits.report(self.trainer.strategy.reduce(self.totals, reduce_op="sum"))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def main():
    arguments = digits.parse(__doc__, epochs=10, devices=1, stop_at=-1)
    saving = ModelCheckpoint(arguments.work, "last", every_n_train_steps=5, enable_version_counter=False)
    trainer = lightning.Trainer(
        devices=arguments.devices,
        max_epochs=arguments.epochs,
        max_steps=arguments.stop_at,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
    )
    module = Module(arguments)
    path = arguments.work / "last.ckpt"
    trainer.fit(module, ckpt_path=path if path.exists() else None)
    trainer.test(module, verbose=False)


if __name__ == "__main__":
    main()
    digits.leave_group()
