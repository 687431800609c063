"""Trains a digit classifier with plain DDP. Run it again to resume, on any number of processes.

torchrun --nproc-per-node 2 scripts/train_ddp.py WORK
"""

import digits
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main():
    arguments = digits.parse(__doc__, epochs=10)
    dist.init_process_group("gloo")  # Before the dataset is built, which then finds its rank.
    loader = digits.loader(arguments, "train")
    model = digits.Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    path = arguments.work / "checkpoint.pt"
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if path.exists():
        for name, state in torch.load(path).items():
            parts[name].load_state_dict(state)
    parallel = DistributedDataParallel(model)
    for epoch in range(loader.epoch, arguments.epochs):
        optimizer.param_groups[0]["lr"] = 2e-3 * (1 - epoch / arguments.epochs)
        for batch in loader:
            digits.note(arguments, epoch, loader.state_dict()["step"], batch)
            optimizer.zero_grad()
            digits.loss(parallel(batch), batch).backward()
            optimizer.step()
            if dist.get_rank() == 0:  # The loader's state is the same on every rank.
                torch.save({name: part.state_dict() for name, part in parts.items()}, path.with_suffix(".new"))
                path.with_suffix(".new").replace(path)
    digits.evaluate(model, digits.loader(arguments, "test"))


if __name__ == "__main__":
    main()
    digits.leave_group()
