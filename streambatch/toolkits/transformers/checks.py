"""Refuses the set-ups in which the Trainer would lose or repeat examples, or hang."""

from typing import Any

from streambatch.errors import OptionError
from streambatch.loading.dataset import BatchDataset
from streambatch.loading.indexed import IndexedSupply
from streambatch.plan.mix.schedule import MixSchedule
from streambatch.plan.shares import inexact_options

_EQUAL_STEPS = ("split", "drop")


def _check_ranks(trainer: Any, dataset: BatchDataset) -> None:
    """Each process must have one device, and batches of its own."""
    args = trainer.args
    if args.n_gpu > 1:
        raise OptionError(
            f"This process would split each batch over {args.n_gpu} GPUs, and weigh unequal parts alike. "
            "Start one process for each with torchrun, or choose one with CUDA_VISIBLE_DEVICES."
        )
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise OptionError(
            "TrainerMixin does not serve tensor, context or sequence parallelism, in which ranks share batches. "
            "Use a plain Trainer, and return an sb.Loader from get_train_dataloader."
        )
    is_stream = not isinstance(dataset._supply, IndexedSupply)
    splits_itself = is_stream and dataset.world_size == 1
    if not splits_itself and (dataset.rank, dataset.world_size) != (args.process_index, args.world_size):
        raise OptionError(
            f"The dataset is rank {dataset.rank} of {dataset.world_size}, but the Trainer is rank {args.process_index} "
            f"of {args.world_size}. Build it after the TrainingArguments, with no rank and world_size. "
            "On CPUs, give those ddp_backend='gloo'."
        )


def _check_equal_steps(trainer: Any, dataset: BatchDataset, why: str) -> None:
    config = dataset._supply.config
    is_even = config.budget.tail in _EQUAL_STEPS and dataset.world_size == trainer.args.world_size
    if trainer.args.world_size > 1 and not is_even and not config.epoch_steps:
        raise OptionError(
            f"The ranks may get unequal steps from this dataset, and would hang, since {why}. "
            "Use tail='split', or to train on a stream, epoch_steps."
        )


def check_training(trainer: Any, dataset: BatchDataset) -> None:
    """All ranks must take the same steps."""
    _check_ranks(trainer, dataset)
    if trainer.args.auto_find_batch_size:
        raise OptionError(
            "auto_find_batch_size cannot shrink the batches of a BatchDataset. Leave it out, and try the limits on "
            "dataset.worst_batches()."
        )
    _check_equal_steps(trainer, dataset, "they train in step")


def _inexact_in(dataset: BatchDataset) -> list[str]:
    supply = dataset._supply
    config = supply.config
    is_mix = False
    repeats = False
    if isinstance(supply, IndexedSupply):
        is_mix = isinstance(supply.schedule, MixSchedule)
        repeats = any(own is not None for own in supply.corpus.repeats)
    options = inexact_options(config.sampling, config.epoch_steps, is_mix=is_mix, repeats=repeats)
    if config.budget.tail == "drop":
        options.append("tail='drop'")
    return options


def check_evaluation(trainer: Any, dataset: BatchDataset) -> None:
    """A pass must have each example once."""
    _check_ranks(trainer, dataset)
    if options := _inexact_in(dataset):
        raise OptionError(
            f"With {' and '.join(options)}, an evaluation would not count each example once. "
            "Leave that out of this dataset. To evaluate on a part, use `where`."
        )
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.is_distributed_loading_by_transformers:
        _check_equal_steps(trainer, dataset, "they share the model's weights")
