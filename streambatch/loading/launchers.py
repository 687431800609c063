"""What the process group and the launchers say about this process's rank."""

import os
import sys
from dataclasses import dataclass

import torch.distributed

from streambatch.errors import OptionError
from streambatch.loading.compat import xla_is_running

_REMEDY = (
    "Build the dataset once torch.distributed is up (in Lightning: in train_dataloader), or pass rank and world_size."
)
_SHELL_JOBS = ("bash", "interactive")  # Lightning's sign for a SLURM job whose processes are started by hand.


@dataclass(frozen=True)
class Rank:
    rank: int
    world_size: int

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.world_size}"


ALONE = Rank(0, 1)


def _number(variable: str) -> int | None:
    """None if the variable is unset, empty or -1, which launch scripts use for "not distributed"."""
    text = os.environ.get(variable, "").strip()
    if text in ("", "-1"):
        return None
    if not text.isdecimal():
        raise OptionError(f"{variable}={text!r} is not a rank or a count. Correct it, or pass rank and world_size.")
    return int(text)


class _Launcher:
    """A launcher that names the rank in one variable, and the number of ranks in another."""

    def __init__(self, rank_variable: str, size_variable: str) -> None:
        self.rank_variable = rank_variable
        self.size_variable = size_variable

    def size(self) -> int | None:
        """None if it did not start this process."""
        return _number(self.size_variable)

    def rank(self) -> int | None:
        return _number(self.rank_variable)


class _Torch(_Launcher):
    """torchrun, Accelerate, DeepSpeed and Kubeflow set RANK. Lightning names a node and a place on it."""

    def rank(self) -> int | None:
        if (rank := super().rank()) is not None:
            return rank
        node = _number("NODE_RANK")
        local = _number("LOCAL_RANK")
        if node is None or local is None:
            return None
        if node == 0:
            return local
        per_node = _number("LOCAL_WORLD_SIZE")
        return None if per_node is None else node * per_node + local


def _in_slurm_shell() -> bool:
    """`srun -n 4 --pty bash` gives one shell the variables of task 0 of 4, and programs run in it inherit them."""
    if os.environ.get("SLURM_TASK_PID") == str(os.getpid()):  # srun started this very process.
        return False
    return os.environ.get("SLURM_JOB_NAME") in _SHELL_JOBS or "SLURM_PTY_PORT" in os.environ


class _Slurm(_Launcher):
    def size(self) -> int | None:
        if not _in_slurm_shell():
            return super().size()
        if rank := self.rank():
            raise OptionError(
                f"This is task {rank} of an interactive SLURM job, whose task 0 counts as a lone shell and reads "
                f"everything. Start it with sbatch, under a job name other than {' or '.join(_SHELL_JOBS)}. {_REMEDY}"
            )
        return None


class _Pmi(_Launcher):
    def size(self) -> int | None:
        # `srun --mpi=pmi2` sets these for a shell too. An mpiexec that is run in that shell adds MPI_LOCALRANKID.
        from_srun = "PMI_JOBID" in os.environ and "MPI_LOCALRANKID" not in os.environ
        if from_srun and _in_slurm_shell():
            return None
        return super().size()


# Inner launchers come first, because their processes inherit the variables of the outer ones.
_LAUNCHERS = (
    _Torch("RANK", "WORLD_SIZE"),
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    _Launcher("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    _Pmi("PMI_RANK", "PMI_SIZE"),
    _Launcher("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    # SLURM_NTASKS is set for a whole allocation too, where a single process would then read only its part.
    _Slurm("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def _rank_among(launcher: _Launcher, size: int) -> Rank:
    rank = launcher.rank()
    if rank is None and size == 1:
        return ALONE
    if rank is None:
        # Job scripts often export WORLD_SIZE, and leave the rank to srun or mpirun.
        same_size = (other for other in _LAUNCHERS if other is not launcher and other.size() == size)
        rank = next((other.rank() for other in same_size), None)
    if rank is None:
        raise OptionError(
            f"{launcher.size_variable} is set but {launcher.rank_variable} is not, so the rank is unknown. {_REMEDY}"
        )
    if rank >= size:
        raise OptionError(
            f"Rank {rank} does not exist among {launcher.size_variable}={size} ranks, which count from 0. "
            "Correct the launcher's variables, or pass rank and world_size."
        )
    return Rank(rank, size)


def _launched() -> Rank | None:
    for launcher in _LAUNCHERS:
        if (size := launcher.size()) is not None:
            return _rank_among(launcher, size)
    for variable in (*(launcher.rank_variable for launcher in _LAUNCHERS), "LOCAL_RANK"):
        if rank := _number(variable):
            raise OptionError(f"{variable}={rank} shows that there are several ranks, but not how many. {_REMEDY}")
    return None


def _distributed() -> Rank | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Rank(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return None


def _xla() -> Rank | None:
    runtime = sys.modules.get("torch_xla.runtime")
    if runtime is None or not xla_is_running():
        return None
    if runtime.world_size() == 1:
        return None
    return Rank(runtime.global_ordinal(), runtime.world_size())


def present_rank() -> Rank | None:
    """None if nothing speaks of ranks. Raises if there are several, and this one cannot be told."""
    return _distributed() or _xla() or _launched()
