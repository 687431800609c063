"""Finds this process's rank, and catches the set-ups that would lose data in silence."""

import os
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from streambatch.errors import OptionError, whole
from streambatch.loading.compat import calling_resharder
from streambatch.loading.launchers import ALONE, Rank, present_rank


def _given(rank: int | None, world_size: int | None) -> Rank:
    if world_size is None or (rank is None and world_size != 1):
        raise OptionError("Give rank and world_size together, or neither.")
    given = Rank(whole("rank", rank or 0, 0), whole("world_size", world_size))
    if given.rank >= given.world_size:
        raise OptionError(f"rank={rank} does not exist among world_size={world_size} ranks, which count from 0.")
    return given


@dataclass(frozen=True)
class _Verdict:
    """What was wrong in the process that pickled a guard, and the process that unpickled it."""

    problem: str | None
    receiver: int


class RankGuard:
    """A dataset's rank, which must still be right when reading starts.

    A forked worker sees its parent's process group, variables and callers. One from spawn or forkserver does not, so
    the parent judges as it pickles the dataset for that worker.
    """

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._was_found = rank is None and world_size is None
        if self._was_found:
            self.own = present_rank() or ALONE
        else:
            self.own = _given(rank, world_size)
        self._verdict: _Verdict | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"own": self.own, "was_found": self._was_found, "problem": self._second_sharding() or self._moved()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.own = state["own"]
        self._was_found = state["was_found"]
        self._verdict = _Verdict(state["problem"], receiver=os.getpid())

    def check(self) -> None:
        if problem := self._second_sharding() or self._in_main_process():
            raise OptionError(problem)

    def _in_main_process(self) -> str | None:
        if self._verdict and self._verdict.receiver == os.getpid() and get_worker_info():
            return self._verdict.problem
        return self._moved()

    def _moved(self) -> str | None:
        if not self._was_found:
            return None
        try:
            now = present_rank()
        except OptionError as error:
            # A rank that was known stays good when its process group has ended and the variables tell too little.
            return str(error) if self.own == ALONE else None
        if now is None or now == self.own:
            return None
        return (
            f"This dataset was built as {self.own}, but runs as {now}, so ranks would repeat or lose examples. "
            "Build it in each rank after torch.distributed starts, or pass rank and world_size."
        )

    def _second_sharding(self) -> str | None:
        """Accelerate and the Hugging Face Trainer deal an iterable's batches to the ranks again, and lose most."""
        if self.own.world_size > 1 and (resharder := calling_resharder()):
            return (
                f"{resharder} would split this dataset over the ranks a second time. "
                "Do not pass the loader to Accelerator.prepare; with the Trainer, return it from get_train_dataloader."
            )
        return None
