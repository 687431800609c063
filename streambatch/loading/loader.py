"""A DataLoader that counts epochs and checkpoints."""

import gc
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.context import BaseContext
from typing import Any, Literal, TypedDict, Unpack

import torch
from torch.utils.data import DataLoader

from streambatch.errors import OptionError
from streambatch.loading.compat import stop_workers
from streambatch.loading.cursor import Cursor, Run
from streambatch.loading.dataset import BatchDataset, Order, epoch_length, under_order
from streambatch.loading.shared import Shared
from streambatch.read.batch import Batch
from streambatch.read.slots import forget_finished


class _WorkerOptions(TypedDict, total=False):
    num_workers: int
    collate_fn: Callable[[Batch], object] | None
    pin_memory: bool
    pin_memory_device: str
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Literal["fork", "spawn", "forkserver"] | BaseContext | None
    generator: torch.Generator | None
    prefetch_factor: int | None
    persistent_workers: bool


class LoaderOptions(_WorkerOptions, total=False):
    """DataLoader's arguments. These last ones can only be left as they are."""

    shuffle: Literal[False] | None
    sampler: None
    batch_sampler: None
    drop_last: Literal[False]
    in_order: Literal[True]


class Loader(DataLoader[Batch]):
    """A DataLoader with a position of its own, which `state_dict` saves. A pass that ends moves it to the next epoch.

    One that is left early does too, on one rank, unless you choose the epochs. A look at the first batch never does.

    Args:
        dataset: A `BatchDataset`, not wrapped in anything.
        batch_size: None or 1, since the dataset makes whole batches.
        num_workers: Processes that read. With 0, this one does.
        collate_fn: Runs on each batch, in its worker.
        pin_memory: Copies batches into pinned memory.
        pin_memory_device: As in DataLoader.
        timeout: Seconds to wait for a worker's batch. 0 waits for ever.
        worker_init_fn: Runs in each worker as it starts, with its number.
        multiprocessing_context: How workers are started.
        generator: Seeds the workers' global generators. It has no effect on the batches.
        prefetch_factor: The batches that each worker makes in advance, by default 2.
        persistent_workers: Keeps workers between passes. The default only for a stream with `epoch_steps`.
        shuffle, sampler, batch_sampler, drop_last, in_order: Refused unless left at their defaults.
    """

    dataset: BatchDataset

    def __init__(
        self, dataset: BatchDataset, batch_size: Literal[1] | None = None, **options: Unpack[LoaderOptions]
    ) -> None:
        _check(dataset, batch_size, options)
        self._supply = supply = dataset._supply
        if options.get("num_workers") and supply.reads_on:
            options.setdefault("persistent_workers", True)  # New workers would have to read up to where the last were.
        options["collate_fn"] = options.get("collate_fn") or _unchanged  # The default would walk every key and text.
        super().__init__(dataset, batch_size=None, **options)  # type: ignore[arg-type]
        self._cursor = Cursor(supply, dataset._guard, dataset._ledger, self.num_workers)
        # The only one that Lightning calls. Our own would make a cycle, and collecting that takes 5 s for each worker.
        self.sampler.set_epoch = self._cursor.set_epoch  # type: ignore[attr-defined]
        self._kept: _Workers | None = None

    @property
    def epoch(self) -> int:
        """The epoch that is running, was left early, or comes next."""
        return self._cursor.start().epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. A position loaded for that same epoch is kept."""
        self._cursor.set_epoch(epoch)

    def counts(self) -> dict[str, int]:
        """Rows left out or repeated, by reason: the plan's for all ranks, and this rank's skips in its last pass."""
        return dict(self._cursor.counts())

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out, as small JSON data.

        It is the same on every rank, except with `tail="examples"`, where each rank must save its own.
        """
        return self._supply.save(self._cursor.position())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from `state`, on any number of ranks and workers, and under any limits."""
        self._cursor.load(state)

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return _Iterator(self)

    def __len__(self) -> int:
        return epoch_length(self._supply, self._cursor.start(), self.num_workers)

    def _begin(self, iterator: "_Iterator") -> tuple[Run, "_Workers", Iterator[Batch]]:
        self._cursor.workers = self.num_workers
        run = self._cursor.begin(iterator)
        order = Order(run.ticket, self._supply.save(run.start))
        workers = self._kept
        if workers is None or workers.are_busy():  # A look inside the loop must not restart the loop's workers.
            workers = _Workers(self, order)
        if self._kept is None:
            self._keep(workers)
        if self.num_workers:
            gc.collect(1)  # Just after the fork, collecting the young objects would copy a page for each.
        return run, workers, workers.start(order, run)

    def _keep(self, workers: "_Workers") -> None:
        if self.persistent_workers:
            self._kept = workers


class _Workers:
    """A plain DataLoader with a Loader's options, and the means to tell its workers where to start."""

    def __init__(self, loader: Loader, order: Order) -> None:
        self._order = Shared(order)
        self._run: Run | None = None
        options = {name: getattr(loader, name) for name in _WorkerOptions.__annotations__}
        self._loader = DataLoader(under_order(loader.dataset, self._order), batch_size=None, **options)

    def are_busy(self) -> bool:
        return self._run is not None and self._run.may_go_on

    def start(self, order: Order, run: Run) -> Iterator[Batch]:
        with self._order.edit() as posted:
            posted.ticket = order.ticket
            posted.state = order.state
        self._run = run
        return iter(self._loader)


class _Iterator(Iterator[Batch]):
    """Starts at its first batch, not at `iter`, because Lightning sets the epoch between the two."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._run: Run | None = None
        self._workers: _Workers | None = None
        self._batches: Iterator[Batch] = iter(())
        self._failure: Exception | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Batch:
        loader = self._loader
        if self._failure:
            raise self._failure
        if self._run is None:
            self._run, self._workers, self._batches = loader._begin(self)
        if self._run.ended:
            raise StopIteration
        try:
            batch = next(self._batches)
        except StopIteration:
            self._batches = iter(())
            forget_finished()
            loader._cursor.end(self._run)
            raise
        except Exception as error:
            self._failure = error  # A step is lost, so counting on would make every later state wrong.
            self._run.failed = True
            if loader.num_workers and not loader.persistent_workers:
                stop_workers(self._batches)
            raise
        loader._cursor.took(self._run)
        if self._workers and not self._run.is_look:  # The next epoch gets the loop's workers, and never a look's.
            loader._keep(self._workers)
            self._workers = None
        return batch


def _check(dataset: object, batch_size: int | None, options: LoaderOptions) -> None:
    if not isinstance(dataset, BatchDataset):
        raise OptionError(f"sb.Loader needs a BatchDataset, not {type(dataset).__name__}. Do not wrap the dataset.")
    samples = any(options.get(name) for name in ("shuffle", "sampler", "batch_sampler", "drop_last"))
    if samples or batch_size not in (None, 1):
        raise OptionError("The dataset batches, shuffles and drops by itself: set max_cuts, shuffle and tail there.")
    if not options.get("in_order", True):
        raise OptionError("in_order=False would make the order depend on timing, and resuming inexact. Leave it out.")


def _unchanged(batch: Batch) -> Batch:
    return batch
