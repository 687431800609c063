"""The dataset: a description of batches, and the iterator that serves them in one process."""

import gc
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch.utils.data import IterableDataset, get_worker_info

from streambatch.augment.transform import as_transforms
from streambatch.corpus.source import Source
from streambatch.errors import Error, OptionError, fraction, one_of, whole
from streambatch.fields.base import Field
from streambatch.fields.infer import check_fields
from streambatch.loading.config import Options, gather_limits
from streambatch.loading.control import Control
from streambatch.loading.epochs import Epochs
from streambatch.loading.ranks import RankGuard
from streambatch.loading.report import Plan
from streambatch.loading.stream.epochs import StreamEpochs
from streambatch.loading.stream.kinds import identified, is_stream
from streambatch.plan.batches import Job
from streambatch.plan.chunking import parse_chunking
from streambatch.plan.packing import Packing
from streambatch.plan.recipe import Budget, Recipe
from streambatch.plan.schedule import STATE_VERSION, damaged_state, state_version
from streambatch.read.batch import Batch
from streambatch.read.exiting import closed_at_exit
from streambatch.read.loop import Reader, Reading
from streambatch.read.slots import Pool, worker_pool
from streambatch.storage.settings import Storage

_MOST_OWN_THREADS = 4


class NoLengthError(Error, TypeError):
    """A TypeError, which is how `list` and trainers learn that an iterable has no length."""


@cache
def _freeze_once(_pid: int) -> None:
    """A collection would visit, and so copy, every page that a worker shares with its parent.

    The process id makes each forked worker do it once. Freezing again in a later epoch would keep that
    epoch's garbage for good.
    """
    gc.freeze()


def _streamed(shards: Any) -> Source:
    """A stream takes one Source, which can say how its names are read."""
    if not isinstance(shards, Source):
        return Source(shards)
    if shards.fields or shards.tags or shards.where is not None:
        raise OptionError(
            "A Source's fields, tags and where need an index. For a stream, pass fields and where to the dataset."
        )
    return shards


class BatchDataset(IterableDataset[Batch]):
    """Whole batches from tar or Parquet shards, or from a stream. Use it with `DataLoader(batch_size=None)`.

    docs/api.md describes every option.
    """

    def __init__(
        self,
        shards: Any,
        fields: Mapping[str, Field] | None = None,
        *,
        max_frames: int | Mapping[str, int] | None = None,
        max_duration: float | None = None,
        max_cuts: int | None = None,
        limits: Any = None,
        min_cuts: int = 1,
        row_multiple: int = 1,
        oversize: str = "error",
        chunking: Any = None,
        packing: Packing | bool | None = None,
        ordering: str = "bucketed",
        sort_in_batch: str | None = None,
        shuffle: bool = True,
        seed: int = 0,
        buffer_bytes: int | None = None,
        where: Any = None,
        drop: float = 0.0,
        group_by: str | Sequence[str] | None = None,
        join: Any = None,
        key: str | None = None,
        weight_by: str = "hours",
        transforms: Sequence[Callable[..., Any]] | None = None,
        provenance: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        tail: str = "split",
        step_multiple: int = 1,
        epoch_steps: int | None = None,
        on_error: str = "raise",
        max_error_rate: float = 0.1,
        verify: bool = True,
        stream: bool = False,
        threads: int | None = None,
        root: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        one_of("on_error", on_error, ("raise", "skip"))
        if fields is not None:
            check_fields(fields)
        if not isinstance(packing, Packing | bool | None):
            raise OptionError(f"packing={packing!r} is not understood. Give True or sb.Packing(row_frames).")
        self._guard = RankGuard(rank, world_size)
        self.rank = self._guard.own.rank
        self.world_size = self._guard.own.world_size
        options = Options(
            budget=Budget(
                gather_limits(max_frames, max_duration, max_cuts, limits),
                oversize,
                self.world_size,
                tail,
                step_multiple,
                buffer_bytes,
            ),
            recipe=Recipe(
                (),
                None,
                ordering,
                sort_in_batch,
                bool(shuffle),
                seed,
                drop=drop,
                row_multiple=row_multiple,
                min_cuts=min_cuts,
                weight_by=weight_by,
            ),
            chunking=parse_chunking(chunking),
            packing=Packing() if packing is True else packing or None,
            transforms=as_transforms(transforms),
            where=where,
            group_by=group_by,
            skip=on_error == "skip",
            max_error_rate=fraction("max_error_rate", max_error_rate),
            fields=fields,
        )
        storage = Storage(
            dict(storage_options or {}), cache_dir, cache_bytes and whole("cache_bytes", cache_bytes), root, verify
        )
        self._epochs: Epochs | StreamEpochs
        shards = identified(shards)
        if stream or is_stream(shards):
            source = _streamed(shards).under(join, key)
            self._epochs = StreamEpochs(source, options, storage, epoch_steps, self._guard.own)
        else:
            listed = (
                shards if isinstance(shards, list | tuple) and any(isinstance(s, Source) for s in shards) else [shards]
            )
            sources = [source if isinstance(source, Source) else Source(source) for source in listed]
            self._epochs = Epochs([source.under(join, key) for source in sources], options, storage, epoch_steps)
        indexed = isinstance(self._epochs, Epochs)
        self._reading = Reading(
            options.skip, options.max_error_rate, provenance, keeps_steps=indexed, looks_ahead=indexed
        )
        self._threads = threads if threads is None else whole("threads", threads)
        self._thread_safe = all(transform.thread_safe for transform in options.transforms) and all(
            field.thread_safe for field in (self.fields if indexed else fields or {}).values()
        )
        self._limits = options.budget.limits
        self._control = Control()
        self._served_before = False
        self._workers = 0  # As far as this process knows. It matters only for the length of a resumed epoch.
        self.moves = 0  # Counts the times that the epoch was set.
        self.move(0, None)

    @property
    def epoch(self) -> int:
        return self._place[0]

    @property
    def fields(self) -> dict[str, Field]:
        """The fields, with the lead first among the sequences."""
        return dict(self.indexed("list its fields").corpus.fields)

    def indexed(self, purpose: str) -> Epochs:
        if not isinstance(self._epochs, Epochs):
            raise OptionError(f"A stream cannot {purpose}: that needs an index. Read the shards without stream=True.")
        return self._epochs

    @property
    def is_stream(self) -> bool:
        return isinstance(self._epochs, StreamEpochs)

    def move(self, epoch: int, known: Mapping[str, Any] | None, workers: int | None = None) -> None:
        """Sets the epoch, and a known position in or before it. This is the Loader's side of `set_epoch`."""
        self._place: tuple[int, Mapping[str, Any] | None] = epoch, known
        self._workers = self._workers if workers is None else workers
        self.moves += 1
        self.last_pass: tuple[int, Mapping[str, Any] | None] | None = None  # Set when a Loader moves on by itself.
        self._control.post(self._place)

    @property
    def place(self) -> tuple[int, Mapping[str, Any] | None]:
        return self._place

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. A position loaded for that same epoch is kept."""
        self.check_rank()
        epoch, known = whole("epoch", epoch, 0), self._place[1]
        self.move(
            epoch,
            known if known and (known["epoch"] == epoch or (known["endless"] and known["epoch"] < epoch)) else None,
        )
        self.prepare()

    def check_rank(self) -> None:
        """Raises if reading here would repeat or lose the examples of some rank."""
        self._guard.check()

    def prepare(self) -> None:
        """Counts the epoch's batches here, once, so that workers started afterwards need not."""
        if isinstance(self._epochs, Epochs) and get_worker_info() is None:
            position = self._epochs.position(*self._place, self._workers)
            _ = self._epochs.schedule.leg(position, self._workers)[0].deal

    def __len__(self) -> int:
        """The steps of an epoch on this rank."""
        if isinstance(self._epochs, StreamEpochs):
            if self._epochs.epoch_steps is None:
                raise NoLengthError("A stream has no length until it ends. Give epoch_steps, or index the shards.")
            return self._epochs.epoch_steps
        position = self._epochs.position(*self._place, self._workers)
        return position.step + self._epochs.schedule.left(position, self.rank, self._workers)

    def __bool__(self) -> bool:
        return True

    def plan(self, epoch: int | None = None, *, num_workers: int = 0) -> Plan:
        """This rank's batches in an epoch, without reading them. Their order depends on `num_workers`."""
        epochs = self.indexed("be planned ahead")
        position = epochs.schedule.start(whole("epoch", self.epoch if epoch is None else epoch, 0), None, num_workers)
        return epochs.plan(position, self.rank, num_workers)

    def counts(self) -> dict[str, int]:
        """Rows left out or repeated, by reason: the plan's for all ranks, and this rank's skips in its last pass."""
        counts = self._control.counts()
        if isinstance(self._epochs, Epochs):
            counts += self._epochs.counts(
                self._epochs.position(*(self.last_pass or self._place), self._workers), self._workers
            )
        return dict(+counts)

    def _reader(self, threads: int, pool: Pool, report: Callable[[Counter[str]], None]) -> Reader:
        return Reader(replace(self._reading, threads=threads), pool, report)

    def _read(self, jobs: list[Job]) -> list[Batch]:
        epochs = self.indexed("be read out of order")
        leg = epochs.schedule.leg(epochs.schedule.start(self.epoch, None, 0), 0)[0]
        assignments = (epochs.assignment(leg, [job]) for job in jobs)
        return list(self._reader(1, Pool(shared=False), lambda _: None).batches(assignments, remote=epochs.remote))

    def batch(self, keys: Sequence[str]) -> Batch:
        """The batch of these examples, in this order. Limits do not apply."""
        return self._read([self.indexed("be read by key").job_of([keys] if isinstance(keys, str) else list(keys))])[0]

    def worst_batches(self, epoch: int | None = None) -> dict[str, Batch]:
        """This rank's most demanding batches, to try on the model before a long run."""
        worst = self.plan(epoch).worst()
        return dict(zip(worst, self._read([batch.job for batch in worst.values()]), strict=True))

    def __iter__(self) -> "Batches":
        # A new worker uses the place it was started with. One that persists must ask for the present one.
        stale = self._served_before and get_worker_info() is not None
        self._served_before = get_worker_info() is not None
        return Batches(self, tuple(self._control.message()) if stale else self._place)

    def serve(self, place: Any, served: int) -> Iterator[Batch]:
        """This process's batches from `place`, after the first `served`."""
        self.check_rank()
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 0)
        if info:
            _freeze_once(os.getpid())
        self._control.restart(worker, workers)
        report = partial(self._control.add, worker)
        threads = self._threads or (
            min(torch.get_num_threads(), _MOST_OWN_THREADS) if self._thread_safe and not info else 1
        )
        reader = self._reader(threads, worker_pool() if info else Pool(shared=False), report)
        if isinstance(self._epochs, StreamEpochs):
            return self._epochs.batches(reader, place[0], self.rank, worker, workers, served, report)
        position = self._epochs.position(place[0], place[1], workers)
        assignments = self._epochs.assignments(position, self.rank, workers, worker + served * max(workers, 1))
        return closed_at_exit(reader.batches(assignments, remote=self._epochs.remote))

    def settings_mark(self, version: int) -> str:
        """Differs between datasets whose workers would serve other batches. `version` is that of the state."""
        if isinstance(self._epochs, StreamEpochs):
            return f"stream:{self.world_size}"
        return self._epochs.settings_mark(version)

    def __getitem__(self, index: Any) -> NoReturn:
        raise OptionError("A BatchDataset is iterated, not indexed. For chosen examples, use dataset.batch(keys).")

    def __repr__(self) -> str:
        limits = ", ".join(map(repr, self._limits))
        if isinstance(self._epochs, StreamEpochs):
            return f"BatchDataset(stream, limits=[{limits}], rank {self.rank} of {self.world_size})"
        corpus = self._epochs.corpus
        shards = len(corpus.files)
        return (
            f"BatchDataset({len(corpus):,} examples in {shards:,} shard(s), fields={corpus.fields}, "
            f"limits=[{limits}], "
            f"{len(self):,} steps, epoch {self.epoch}, rank {self.rank} of {self.world_size})"
        )


class Batches(Iterator[Batch]):
    """One process's pass. Its state is what torchdata's StatefulDataLoader saves for each worker."""

    def __init__(self, dataset: BatchDataset, place: Any) -> None:
        self._dataset, self._place, self._served = dataset, json.dumps(place), 0
        self._mark: str | None = None
        self._batches: Iterator[Batch] | None = None
        self._failure: Exception | None = None

    def __next__(self) -> Batch:
        # All work waits until here, because an error in __iter__ kills a persistent worker.
        if self._failure:
            raise self._failure  # Ending instead would let a caller that goes on lose this worker's data unawares.
        try:
            if self._batches is None:
                self._batches = self._dataset.serve(json.loads(self._place), self._served)
            batch = next(self._batches)
        except StopIteration:
            raise
        except Exception as error:
            self._failure = error
            raise
        self._served += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        self._mark = self._mark or self._dataset.settings_mark(STATE_VERSION)
        return {"version": STATE_VERSION, "settings": self._mark, "place": self._place, "served": self._served}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._batches = self._failure = None
        try:
            self._load(state)
        except Error as error:  # Raised with the first batch, since raising here would kill a worker.
            self._failure = error

    def _load(self, state: Mapping[str, Any]) -> None:
        version = state_version(state)
        if state.get("settings") != self._dataset.settings_mark(version):
            raise OptionError(
                "This state belongs to other data, ranks or limits. sb.Loader can resume on other settings."
            )
        try:
            epoch, known = json.loads(state["place"])
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise damaged_state(error) from error
        self._place = json.dumps([whole("epoch", epoch, 0), known])
        self._served = whole("served", state.get("served"), 0)
