"""Finds this process's rank, and catches the set-ups that would lose data in silence."""

import inspect
import os

import torch.distributed

from streambatch.errors import OptionError, whole

# SLURM_NTASKS is set for a whole allocation too, where a single process would then read only its part.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_RESHARDERS = ("IterableDatasetShard", "DataLoaderDispatcher")


def _distributed() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _launched() -> tuple[int, int]:
    for rank, size in _LAUNCHERS:
        if int(os.environ.get(size) or 1) > 1:
            if rank not in os.environ:
                raise OptionError(
                    f"{size} is set but {rank} is not, so the rank is unknown. Build the dataset once "
                    "torch.distributed is up (in Lightning: in train_dataloader), or pass rank and world_size."
                )
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        rank, world_size = _distributed() or _launched()
    elif world_size is None or (rank is None and world_size != 1):
        raise OptionError("Give rank and world_size together, or neither.")
    rank, world_size = whole("rank", rank or 0, 0), whole("world_size", world_size)
    if rank >= world_size:
        raise OptionError(f"rank={rank} does not exist among world_size={world_size} ranks, which count from 0.")
    return rank, world_size


def refuse_late_start(found: tuple[int, int]) -> None:
    """For a dataset that found its own rank: it must still be right when reading starts."""
    if (now := _distributed()) and now != found:
        raise OptionError(
            f"This dataset was built as rank {found[0]} of {found[1]}, but runs as rank {now[0]} of {now[1]}, so ranks "
            "would read the same examples. Build it after torch.distributed starts, or pass rank and world_size."
        )


def refuse_second_sharding(world_size: int) -> None:
    """Accelerate and the Hugging Face Trainer deal an iterable's batches to the ranks again, and lose most."""
    frame = inspect.currentframe() if world_size > 1 else None
    while frame:
        if frame.f_code.co_qualname.startswith(_RESHARDERS):
            raise OptionError(
                f"{frame.f_code.co_qualname.partition('.')[0]} would split this dataset over the ranks a second time. "
                "Do not pass the loader to Accelerator.prepare; with the Trainer, return it from get_train_dataloader."
            )
        frame = frame.f_back
