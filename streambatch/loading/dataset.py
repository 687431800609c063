"""The dataset: a description of batches. It is where the options come in."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Self, get_args

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from streambatch.augment.example import Example
from streambatch.augment.transform import Transform, as_transforms
from streambatch.corpus.members import as_source, is_group, members_of
from streambatch.corpus.repeats import Repeat
from streambatch.corpus.selection import Selection
from streambatch.corpus.source import Join, Source, Stream, Where, under_dataset
from streambatch.errors import Error, OptionError, fraction, one_of, whole
from streambatch.fields.base import Field
from streambatch.loading.book import Ticket
from streambatch.loading.config import Config
from streambatch.loading.indexed import IndexedSupply
from streambatch.loading.iterator import BatchIterator
from streambatch.loading.ledger import Ledger
from streambatch.loading.ranks import RankGuard
from streambatch.loading.report import Plan, worst_jobs
from streambatch.loading.shared import Shared
from streambatch.loading.stream.kinds import identified, is_stream
from streambatch.loading.supply import Supply, Worker
from streambatch.plan.chunking import Chunking, RandomCrop, parse_chunking
from streambatch.plan.limits import Limit, LimitFunction, PerField, gather_limits
from streambatch.plan.packing import Packing, parse_packing
from streambatch.plan.position import Position
from streambatch.plan.recipe import Budget, Direction, Ordering, Oversize, Sampling, Shuffle, Tail, WeightBy
from streambatch.read.batch import Batch
from streambatch.read.setup import Reading
from streambatch.storage.files import Location
from streambatch.storage.settings import Storage

Data = Location | Source | Iterable[Location | Source] | Stream
OnError = Literal["raise", "skip"]


class NoLengthError(Error, TypeError):
    """A TypeError, which is how `list` and trainers learn that an iterable has no length."""


@dataclass
class Order:
    """The pass that a Loader has begun."""

    ticket: Ticket
    state: dict[str, Any]  # Its position. The stored form holds no limit function, which might not pickle.


class BatchDataset(IterableDataset[Batch]):
    """Whole batches from a corpus as it lies, from shards, or from a stream. Read it with `sb.Loader`, or with
    `DataLoader(batch_size=None)`. At least one limit is needed.

    Args:
        shards: Shards, a manifest or a folder: a path, glob, brace pattern or URL, or several of those or of
            `Source`s. Or a stream: an iterable of dicts, a function that returns one, or a tar from a pipe.
        fields: The entries of a batch. By default everything is read by its type, and the longest sequence leads.
        max_frames: Cap on rows x longest row. A number caps each sequence field, and a dict those it names.
        max_duration: The same cap in seconds of the lead.
        max_cuts: Cap on rows.
        limits: Further rules from `sb.limits`, or functions from each field's longest length to the most rows.
        min_cuts: A batch that runs out of rows borrows up to this many, if the limits allow. If it stays short,
            `tail="drop"` leaves it out.
        row_multiple: A batch with more rows than this has a multiple of it.
        oversize: For a row that alone breaks a cap: an "error" at construction, "skip" it, or send it "alone".
        chunking: A size, "size:step", (size, step), dicts of those by field, a `Chunking` or a `RandomCrop`.
        packing: True lays examples end to end in one flat tensor. A `Packing` can fill rows instead.
        ordering: Of the rows in a window. Also "laplace:N" (N bins) and "laplace:.M" (bins of M rows).
        sort_in_batch: Sorts the rows of each batch by the lead's length.
        shuffle: With False every pass is the same, augmentation included. "examples" shuffles single rows over the
            whole corpus, and not runs of a few neighbours.
        seed: Decides every random draw, together with the epoch.
        buffer_bytes: What a reader holds at a time. By default 64 or 128 batches, within 128 to 512 MB.
        where: A mask over the examples, or a function from the index table to one.
        drop: The probability of leaving out a row, drawn anew in each epoch.
        repeat: A function from `table` to how often each example comes in a pass, on average. See `sb.balanced`.
        group_by: Columns of the index table whose values a batch never mixes.
        group_size: With it, a batch holds this many rows each of several groups instead.
        join: Side files or shards, matched by key. A dict names them.
        key: The column that holds the keys.
        weight_by: What the weights of `Source`s share out.
        transforms: Functions `(example, rng)` and `Transform`s.
        provenance: Adds `batch["pieces"]`, with each piece's start, stop, row and offset in each field.
        rank: This process's rank. By default it is found from torch.distributed or the launcher.
        world_size: The number of ranks. Give it together with `rank`.
        tail: How ranks get equal steps: "split" some batches, "drop" the last ones, or leave them "uneven".
            For inference, "examples" gives all chunks of an example to one rank, so steps may differ freely.
        step_multiple: The steps of an epoch are a multiple of this, for gradient accumulation.
        epoch_steps: Makes an epoch the next so many steps of an endless series of passes.
        on_error: "skip" drops, logs and counts unreadable examples.
        max_error_rate: Skipping stops once more than 8 examples, and more than this part, have failed.
        verify: Compares values with their checksums.
        stream: Reads shards once, in order, with no index.
        threads: For decoding. By default one in a worker; without workers up to 4, unless your code runs in them.
        root: Where the paths in a manifest or a Parquet column start. By default it is found near that file.
        storage_options: For remote files: credentials, headers and the like.
        cache_dir: Where indexes and other cached files lie.
        cache_bytes: Keeps up to this much of remote shards on disk too.
    """

    def __init__(
        self,
        shards: Data,
        fields: Mapping[str, Field] | None = None,
        *,
        max_frames: PerField | None = None,
        max_duration: float | None = None,
        max_cuts: int | None = None,
        limits: Sequence[Limit | LimitFunction] | Limit | LimitFunction | None = None,
        min_cuts: int = 1,
        row_multiple: int = 1,
        oversize: Oversize = "error",
        chunking: PerField | str | tuple[PerField, PerField] | Chunking | RandomCrop | None = None,
        packing: Packing | bool | None = None,
        ordering: Ordering | str = "bucketed",
        sort_in_batch: Direction | None = None,
        shuffle: Shuffle = True,
        seed: int = 0,
        buffer_bytes: int | None = None,
        where: Where | None = None,
        drop: float = 0.0,
        repeat: Repeat | None = None,
        group_by: str | Sequence[str] | None = None,
        group_size: int | None = None,
        join: Join | None = None,
        key: str | None = None,
        weight_by: WeightBy = "hours",
        transforms: Sequence[Transform | Callable[[Example, np.random.Generator], object]] | None = None,
        provenance: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        tail: Tail = "split",
        step_multiple: int = 1,
        epoch_steps: int | None = None,
        on_error: OnError = "raise",
        max_error_rate: float = 0.1,
        verify: bool = True,
        stream: bool = False,
        threads: int | None = None,
        root: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, object] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        one_of("on_error", on_error, get_args(OnError))
        skip = on_error == "skip"
        max_error_rate = fraction("max_error_rate", max_error_rate)
        if cache_bytes:
            cache_bytes = whole("cache_bytes", cache_bytes)
        self._guard = RankGuard(rank, world_size)
        sampling = Sampling(
            chunking=parse_chunking(chunking),
            packing=parse_packing(packing),
            ordering=ordering,
            sort_in_batch=sort_in_batch,
            shuffle=shuffle,
            seed=seed,
            drop=drop,
            row_multiple=row_multiple,
            min_cuts=min_cuts,
            group_size=group_size,
            weight_by=weight_by,
        )
        top = under_dataset(as_source(identified(shards)), join, key)
        sources, tree = members_of(top)
        budget = Budget(
            limits=gather_limits(max_frames, max_duration, max_cuts, limits),
            oversize=oversize,
            world_size=self.world_size,
            tail=tail,
            step_multiple=step_multiple,
            buffer_bytes=buffer_bytes,
        )
        config = Config(
            fields=fields,
            selection=Selection(
                where=where, group_by=group_by, repeat=repeat, skip=skip, max_error_rate=max_error_rate
            ),
            sampling=sampling,
            transforms=tuple(as_transforms(transforms)),
            own_transforms=tuple(tuple(as_transforms(source.transforms)) for source in sources),
            budget=budget,
            epoch_steps=epoch_steps,
            rank=self.rank,
            reading=Reading(skip=skip, max_error_rate=max_error_rate, provenance=provenance),
            threads=threads,
            storage=Storage(dict(storage_options or {}), cache_dir, cache_bytes, root, verify),
        )
        self._supply: Supply = (
            _stream_supply(top, config) if stream or is_stream(top) else IndexedSupply(sources, tree, config)
        )
        self._ledger = Ledger(self._supply.config)
        self._order: Shared[Order] | None = None  # Only in the copy that a Loader reads.

    @property
    def rank(self) -> int:
        return self._guard.own.rank

    @property
    def world_size(self) -> int:
        return self._guard.own.world_size

    @property
    def epoch(self) -> int:
        """The epoch that is running, was left early, or comes next."""
        return self._order.get().ticket.epoch if self._order else self._ledger.epoch

    @property
    def fields(self) -> dict[str, Field]:
        """The fields, with the lead first among the sequences."""
        fields = indexed(self, "list its fields").corpus.fields
        return {name: field for name, field in fields.items() if not field.hidden}

    @property
    def table(self) -> Mapping[str, np.ndarray]:
        """The columns that `where` sees, for the examples that are kept. Each is read when it is first used."""
        return indexed(self, "list its examples").table

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass, for every loader of this dataset."""
        self._guard.check()
        self._ledger.choose(whole("epoch", epoch, 0))
        if get_worker_info() is None:
            self._supply.prepare(self._supply.start(self.epoch, 0), 0)

    def __len__(self) -> int:
        """The steps of an epoch on this rank."""
        return epoch_length(self._supply, self._supply.start(0, 0), 0)

    def __bool__(self) -> bool:
        return True

    def plan(self, epoch: int | None = None, *, num_workers: int = 0) -> Plan:
        """This rank's batches in an epoch, by default the next pass's. Their order depends on `num_workers`."""
        supply = indexed(self, "be planned ahead")
        if epoch is None:
            epoch, _ = self._ledger.upcoming()
        return Plan(supply, whole("epoch", epoch, 0), num_workers)

    def counts(self) -> dict[str, int]:
        """Rows left out or repeated, by reason: the plan's for all ranks, and this rank's skips in its last pass."""
        ticket = self._ledger.latest()
        found = self._ledger.counts(ticket) if ticket else Counter[str]()
        if ticket and ticket.choice == self._ledger.choice.number:
            position = self._supply.start(ticket.epoch, ticket.workers)
            return dict(found + self._supply.counts(position, ticket.workers))
        return dict(found + self._supply.counts(self._supply.start(self.epoch, 0), 0))

    def batch(self, keys: Sequence[str]) -> Batch:
        """The batch of these examples, in this order. Limits do not apply, and none is skipped."""
        supply = indexed(self, "be read by key")
        job = supply.job_of([keys] if isinstance(keys, str) else list(keys))
        return supply.read([job], self.epoch, skip=False)[0]

    def worst_batches(self, epoch: int | None = None) -> dict[str, Batch]:
        """This rank's most demanding batches, to try on the model before a long run."""
        plan = self.plan(epoch)
        worst = worst_jobs(plan)
        supply = indexed(self)
        batches = supply.read(list(worst.values()), plan.epoch, skip=supply.config.reading.skip)
        return dict(zip(worst, batches, strict=True))

    def __iter__(self) -> Iterator[Batch]:
        if self._order:
            order = self._order.get()
            return BatchIterator(self._supply, self._guard, self._ledger, order.ticket, order.state)
        return BatchIterator(self._supply, self._guard, self._ledger, self._ledger.begin(Worker.here()), None)

    def __copy__(self) -> Self:
        """A copy has epochs of its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _ledger=copy.deepcopy(self._ledger))
        return twin

    def __getitem__(self, index: object) -> NoReturn:
        raise OptionError("A BatchDataset is iterated, not indexed. For chosen examples, use dataset.batch(keys).")

    def __repr__(self) -> str:
        limits = ", ".join(map(repr, self._supply.config.budget.limits))
        if not isinstance(self._supply, IndexedSupply):
            return f"BatchDataset(stream, limits=[{limits}], {self._guard.own})"
        corpus = self._supply.corpus
        return (
            f"BatchDataset({len(corpus):,} examples in {len(corpus.files):,} shard(s), fields={corpus.fields}, "
            f"limits=[{limits}], {len(self):,} steps, epoch {self.epoch}, {self._guard.own})"
        )


def _stream_supply(source: Source, config: Config) -> Supply:
    from streambatch.loading.stream.supply import StreamSupply  # An indexed start need not wait for it.

    if is_group(source):
        raise OptionError("Several Sources need an index. Read the shards without stream=True.")
    return StreamSupply(source, config)


def indexed(dataset: BatchDataset, purpose: str = "be used here") -> IndexedSupply:
    """What lies behind a dataset of indexed shards."""
    if not isinstance(dataset._supply, IndexedSupply):
        raise OptionError(f"A stream cannot {purpose}: that needs an index. Read the shards without stream=True.")
    return dataset._supply


def under_order(dataset: BatchDataset, order: Shared[Order]) -> BatchDataset:
    """The dataset as one Loader's workers see it: iterating gives the pass that is ordered."""
    view = object.__new__(type(dataset))
    vars(view).update(vars(dataset), _order=order)
    return view


def epoch_length(supply: Supply, position: Position, workers: int) -> int:
    left = supply.left(position, workers)
    if left is None:
        raise NoLengthError("A stream has no length until it ends. Give epoch_steps, or index the shards.")
    return position.step + left
