"""With `tail="examples"`, each rank has examples of its own, and plans them as if it were alone."""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import OptionError
from streambatch.plan.epochs import Epochs
from streambatch.plan.integers import run_edges, seed_of
from streambatch.plan.jobs import Job
from streambatch.plan.numbering import Numbering
from streambatch.plan.passes import Pass
from streambatch.plan.position import Holding, LapPosition, Position, cannot_share
from streambatch.plan.recipe import Budget, Sampling
from streambatch.plan.rows import Rows
from streambatch.plan.sampler import NoStepsError, series_of
from streambatch.plan.schedule import Schedule
from streambatch.plan.stock import Stock
from streambatch.plan.table import Table

_RANK_RUNS = 64  # Enough to even out the work, and few enough that a rank reads neighbours.


def inexact_options(sampling: Sampling, epoch_steps: int | None, *, is_mix: bool, repeats: bool) -> list[str]:
    """Those in use under which an epoch does not serve each example whole and once."""
    used = {"epoch_steps": epoch_steps, "drop": sampling.drop, "repeat": repeats, "the weights of Sources": is_mix}
    return [option for option, value in used.items() if value]


def check_whole_examples(
    sampling: Sampling, epoch_steps: int | None, *, is_mix: bool = False, repeats: bool = False
) -> None:
    if options := inexact_options(sampling, epoch_steps, is_mix=is_mix, repeats=repeats):
        named = " and ".join(options)
        raise OptionError(
            f"tail='examples' serves each example whole and once in an epoch, which {named} would undo. "
            f"Leave out {named}, or use another tail."
        )


def _work(numbering: Numbering) -> Ints:
    """The lead frames in each example's rows. No limit has a say, so a resumed rank may change those."""
    work = np.zeros(len(numbering.table), np.int64)
    for rows in numbering.all_longest():
        starts = run_edges(rows.example)[:-1]
        work[rows.example[starts]] += np.add.reduceat(rows.frames, starts)
    return work


def _owners(work: Ints, world_size: int) -> tuple[Ints, Ints]:
    """The sizes of runs of examples, and the rank of each. The largest go first, each to the rank that has least."""
    run_work = max(int(work.sum()) // (_RANK_RUNS * world_size), 1)
    edges = run_edges((np.cumsum(work) - work) // run_work)
    amounts = np.add.reduceat(work, edges[:-1])
    owners = np.zeros(len(amounts), np.int64)
    loads = [(0, rank) for rank in range(world_size)]
    for run in np.argsort(-amounts, kind="stable").tolist():
        load, rank = loads[0]
        owners[run] = rank
        heapq.heapreplace(loads, (load + int(amounts[run]), rank))
    return np.diff(edges), owners


class _Share(Schedule):
    """The schedule of the examples that `table` keeps."""

    def __init__(self, stock: Stock, budget: Budget, table: Table, share: list[int]) -> None:
        self._own_table = table
        super().__init__(stock, budget, share=share)

    def _table(self, holdings: tuple[Holding, ...]) -> Table:
        if holdings:
            raise cannot_share("the sources have changed")
        return self._own_table

    def _mark(self, budget: Budget, holdings: tuple[Holding, ...]) -> object:
        return [self.share, super()._mark(budget, holdings)]


class ShareSchedule(Epochs[LapPosition]):
    """The epochs of one rank. Ranks do not keep in step, so a position within a pass holds for this one alone."""

    def __init__(self, stock: Stock, budget: Budget, rank: int) -> None:
        super().__init__(stock, budget, None)
        self._rank = rank
        self._alone = replace(budget, world_size=1)
        self._table = Table.join(stock.tables)
        # What is wrong with any example stops all ranks. It also keeps the epochs of a rank that has no step.
        self._everything = Schedule(stock, self._alone, share=[rank, budget.world_size])
        work = _work(self._numbering(self._table, seed=None))
        self._run_sizes, self._owners = _owners(work, budget.world_size)
        self._share = self._share_of(rank)
        self._own = self._share or self._everything

    def _numbering(self, table: Table, seed: int | None) -> Numbering:
        return series_of(table, self.stock.recipe, self.budget, self.stock.name, seed).numbering

    def _table_of(self, rank: int) -> Table:
        keep = np.repeat(self._owners == rank, self._run_sizes)
        return replace(self._table, keep=keep if self._table.keep is None else keep & self._table.keep)

    def _share_of(self, rank: int) -> Schedule | None:
        """None for a rank that has no step."""
        try:
            return _Share(self.stock, self._alone, self._table_of(rank), [rank, self.budget.world_size])
        except NoStepsError:
            return None

    def start(self, epoch: int, known: LapPosition | None, workers: int) -> LapPosition:
        return self._own.start(epoch, known, workers)

    def start_after(self, position: Position, epoch: int) -> LapPosition:
        return self._own.start_after(position, epoch)

    def advance(self, position: LapPosition, workers: int, steps: int) -> LapPosition:
        return self._own.advance(position, workers, steps)

    def left(self, position: LapPosition, rank: int, workers: int) -> int:
        return self._share.left(position, 0, workers) if self._share else 0

    def continues(self, position: LapPosition, workers: int) -> bool:
        return self._own.continues(position, workers)

    def pass_at(self, position: LapPosition, workers: int) -> tuple[Pass, int]:
        return self._own.pass_at(position, workers)

    def portions(self, position: LapPosition, rank: int, workers: int, turn: int) -> Iterator[tuple[Pass, list[Job]]]:
        assert rank == self._rank
        return self._share.portions(position, 0, workers, turn) if self._share else iter(())

    def neighbours(self, present: Pass, job: Job) -> Iterator[Job]:
        """All examples of this rank may be unreadable."""
        everything, _ = self._everything.pass_at(self.start(present.number, None, 0), 0)
        return everything.neighbours(job)

    def _counts_of(self, rank: int, position: LapPosition, workers: int) -> Counter[str]:
        share = self._share
        if rank != self._rank:
            share = self._share_of(rank)
            position = self.start(position.epoch, None, workers)
        if share:
            return share.counts(position, workers)
        numbering = self._numbering(self._table_of(rank), seed_of(self.stock.recipe.seed))
        return numbering.dropped + Counter(oversize=len(numbering))

    def counts(self, position: LapPosition, workers: int) -> Counter[str]:
        ranks = np.unique(self._owners).tolist()
        return sum((self._counts_of(rank, position, workers) for rank in ranks), Counter())

    def laps(self, position: LapPosition, workers: int) -> list[float]:
        return self._own.laps(position, workers)

    def rows_of(self, example: int) -> Rows:
        return self._everything.rows_of(example)

    def save(self, position: LapPosition) -> dict[str, Any]:
        return self._own.save(position)

    def load(self, state: Mapping[str, Any]) -> LapPosition:
        return self._own.load(state)
