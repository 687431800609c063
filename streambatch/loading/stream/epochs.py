"""The epochs of a stream: a buffer that grows as it rolls, planned by the same window planner as shards."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from streambatch.corpus.corpus import Corpus, too_many
from streambatch.corpus.source import Source
from streambatch.errors import OptionError, whole
from streambatch.fields.entries import Entry
from streambatch.formats.memory import value_bytes
from streambatch.formats.records import Record
from streambatch.loading.config import Options
from streambatch.loading.epochs import open_corpus
from streambatch.loading.launchers import Rank
from streambatch.loading.stream.sources import Feed, Seat
from streambatch.loading.stream.window import WindowCorpus
from streambatch.plan.batches import Arranged, Batcher, Batches
from streambatch.plan.integers import permutation, run_edges, seed_of
from streambatch.plan.items import Items
from streambatch.plan.planner import WINDOW_BYTES, window_size
from streambatch.plan.recipe import Recipe
from streambatch.plan.rows import Rows
from streambatch.read.batch import Batch
from streambatch.read.exiting import closed_at_exit
from streambatch.read.loop import Reader
from streambatch.read.share import Assignment
from streambatch.storage.settings import Storage

_FIRST_BYTES, _FIRST_EXAMPLES = 8 << 20, 256  # The first window. Each later one may be twice the one before.


class _Roller:
    """One reader's pass. Rows that leave a batch unfinished wait for the next window, with their examples."""

    def __init__(self, options: Options, storage: Storage, seed: int, report: Callable[[Counter[str]], None]) -> None:
        self._options, self._storage, self._seed, self._report = options, storage, seed, report
        self._limit: tuple[float, float] = options.budget.buffer_bytes or WINDOW_BYTES[0], math.inf
        self._held: list[Record] = []
        self._sizes: list[int] = []
        self._waiting: Rows | None = None
        self._settled: tuple[Recipe, list[Any]] | None = None
        self._entries: dict[str, Entry] = {}
        self._rows = self._examples = self._unreadable = 0

    def _fill(self, records: Iterator[Record], window: int) -> bool:
        """Reads the next window, and says whether the stream has ended."""
        growth = 2 ** min(window, 32)
        room = min(self._limit[0], _FIRST_BYTES * growth) - sum(self._sizes)
        most = len(self._held) + min(self._limit[1], _FIRST_EXAMPLES * growth)
        for record in records:
            self._held.append(record)
            self._sizes.append(size := sum(map(value_bytes, record[1].values())))
            room -= size
            if room <= 0 or len(self._held) >= most:
                return False
        return True

    def _library(self) -> Corpus:
        corpus = WindowCorpus(self._held, self._storage, settled=self._settled is not None)
        library = open_corpus([Source(corpus)], replace(self._options, max_error_rate=1), self._storage)
        if changed := corpus.recast(library.fields):
            self._options = replace(self._options, fields={**library.fields, **changed})
            return self._library()
        return library

    def _open(self) -> tuple[Corpus, Recipe, list[Any]]:
        library = self._library()
        if self._settled is None or not self._rows:
            self._settled = self._options.settle(library)
            self._options = replace(self._options, fields=library.fields)
        elif library.axes(apart=True) and self._options.group_by is None:
            self._refuse_other_rates(library, self._settled[0])
        self._keep_entries(library)
        return library, self._settled[0], self._settled[1]

    def _keep_entries(self, library: Corpus) -> None:
        """Each entry stays of the type that the first examples gave it."""
        for name, own in library.entries.items():
            if own.forms:
                first = self._entries.setdefault(name, own)
                for form, example in library.entry_forms(name).items():
                    first.refuse_other(name, form, library.describe(example))
                library.entries[name] = replace(first, forms=first.forms | own.forms)

    @staticmethod
    def _refuse_other_rates(library: Corpus, recipe: Recipe) -> None:
        for axis in recipe.axes:
            for form, example in library.outputs(axis.name).items():
                field = library.sequences[axis.name]
                if field.axis(axis.name, form).rate != axis.rate:
                    raise OptionError(
                        f"{library.describe(example)} has {axis.name!r} at another rate ({form.rate:g}) than the "
                        "start of "
                        f"the stream. Give the field a rate, as in sb.{type(field).__name__}(..., rate=16000)."
                    )

    def _new_rows(self, library: Corpus, recipe: Recipe, carried: int) -> Rows:
        (table,) = library.tables(recipe.axes)
        keep = np.arange(len(table)) >= carried
        keep = keep if table.keep is None else keep & table.keep
        items = Items(
            replace(table, keep=keep),
            recipe,
            first_example=0,
            seed=seed_of(self._seed, self._rows),
            target=2**62,
            name=library.describe,
        )
        ids = np.arange(len(items))
        rows = items.drawn(ids, ids + self._rows, np.zeros_like(ids), seed=self._seed, crop_seed=self._seed)
        gone = rows.dropped(self._seed, recipe.drop)
        self._rows, self._examples = self._rows + len(ids), self._examples + len(table) - carried
        self._report(library.dropped + items.dropped + Counter(random_drop=int(gone.sum())))
        if library.dropped["unreadable"]:
            self._unreadable += library.dropped["unreadable"]
            too_many(self._unreadable, self._examples, self._options.max_error_rate, library.first_unreadable)
        waiting = self._waiting
        if waiting is not None and table.groups is not None:
            waiting = waiting.but(group=table.groups[waiting.example])
        return Rows.join([*[waiting] * (waiting is not None), rows[~gone]])  # type: ignore[list-item]

    def _hold_back(self, batcher: Batcher, arranged: Arranged) -> Arranged:
        """Takes each group's last batch out of `arranged`, to wait for more rows, as far as the buffer allows."""
        rows, sizes = arranged.rows[arranged.order], np.diff(arranged.edges)
        buckets = [] if batcher.recipe.packing else batcher.cutter.buckets(rows.length)
        waits = np.isin(arranged.edges[1:], run_edges(rows.group, *buckets))
        examples = np.unique(rows.example[np.repeat(waits, sizes)])
        if np.array(self._sizes)[examples].sum() * 2 > self._limit[0]:
            waits[:], examples = False, examples[:0]
        late = np.repeat(waits, sizes)
        waiting = arranged.rows[np.sort(arranged.order[late])]
        self._waiting = waiting.but(example=np.searchsorted(examples, waiting.example))
        self._held, self._sizes = [self._held[at] for at in examples], [self._sizes[at] for at in examples]
        line = None if arranged.line is None else arranged.line[~late]
        return Arranged(
            arranged.rows, arranged.order[~late], np.append(0, np.cumsum(sizes[~waits])), line, arranged.oversize
        )

    def assignments(self, records: Iterator[Record]) -> Iterator[Assignment]:
        for window in itertools.count():
            carried = len(self._held)
            ended = self._fill(records, window)
            if not self._held:
                return
            library, recipe, transforms = self._open()
            rows = self._new_rows(library, recipe, carried)
            if len(rows):
                batcher = Batcher(recipe, self._options.budget, rows[:: len(rows) // 2048 + 1], library.describe)
                size, most = window_size(batcher, sum(self._sizes) / len(rows))
                self._limit = size, max(most * len(self._held) // len(rows), 1)
                arranged = batcher.arrange(rows, self._seed)
                self._report(Counter(oversize=len(arranged.oversize)))
                arranged = arranged if ended else self._hold_back(batcher, arranged)
                batches = Batches(batcher, arranged, len(arranged), seed_of(self._seed, window))
                places = (
                    range(len(batches)) if recipe.in_order else permutation(seed_of(self._seed, window), len(batches))
                )
                if jobs := [batches[place] for place in places]:
                    yield Assignment(library, recipe, transforms, jobs, self._seed, lambda _: iter(()))
                del batcher, batches, jobs
            else:
                self._held, self._sizes = [], []
            del library
            if ended:
                return


class StreamEpochs:
    def __init__(self, source: Source, options: Options, storage: Storage, epoch_steps: int | None, rank: Rank) -> None:
        budget = options.budget
        self.epoch_steps = None if epoch_steps is None else whole("epoch_steps", epoch_steps)
        if source.join is not None or (options.where is not None and not callable(options.where)):
            raise OptionError("join and a where mask need an index. Read the shards without stream=True.")
        if budget.world_size > 1 and not epoch_steps and budget.tail != "uneven":
            raise OptionError(
                "Ranks cannot know each other's steps in a stream, and unequal steps hang a job. "
                "Give epoch_steps, or tail='uneven' if the ranks never wait for each other."
            )
        if (self.epoch_steps or 1) % budget.step_multiple:
            raise OptionError("A stream needs epoch_steps that is a multiple of step_multiple.")
        self._feed = Feed(source.shards, storage, source.key, rank, source.dots)
        self._options = options
        self._storage = storage
        self._running: Iterator[Batch] | None = None

    def _passes(
        self, reader: Reader, seat: Seat, epoch: int, report: Callable[[Counter[str]], None]
    ) -> Generator[Batch, None, None]:
        recipe = self._options.recipe
        for lap in itertools.count() if self.epoch_steps and not self._feed.once else [0]:
            seed = seed_of(recipe.seed, epoch * recipe.shuffle, lap)
            records = self._feed.records(seat, epoch + lap, seed if recipe.shuffles_blocks else None)
            roller = _Roller(self._options, self._storage, seed_of(seed, seat.rank, seat.worker), report)
            empty = True
            for batch in reader.batches(roller.assignments(records), remote=False):
                empty = False
                yield batch
            if empty and (self.epoch_steps or seat.workers * seat.world_size == 1):
                raise OptionError(
                    "The stream gave this reader no batch. A generator or pipe can be read only once: pass a function "
                    "that makes it, or something that can be iterated again. Else check the filters, "
                    "or use fewer workers."
                )
        if self.epoch_steps:
            raise OptionError(f"The stream ended before epoch_steps={self.epoch_steps}, and cannot be read again.")

    def batches(
        self,
        reader: Reader,
        epoch: int,
        rank: int,
        worker: int,
        workers: int,
        served: int,
        report: Callable[[Counter[str]], None],
    ) -> Iterator[Batch]:
        if self._feed.once and worker:  # Copies of a generator or pipe may share one descriptor, so only one is read.
            return iter(())
        seat = Seat(rank, self._options.budget.world_size, worker, 1 if self._feed.once else max(workers, 1))
        batches: Iterator[Batch] = closed_at_exit(self._passes(reader, seat, epoch, report))
        if self._feed.once and self.epoch_steps:  # What is buffered at the end of an epoch opens the next.
            batches = self._running = self._running or batches
        return itertools.islice(
            batches, served, self.epoch_steps and len(range(worker, self.epoch_steps, seat.workers))
        )
