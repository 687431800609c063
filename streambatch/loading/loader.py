"""A DataLoader that counts epochs and checkpoints."""

import gc
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from streambatch.errors import Error, OptionError, whole
from streambatch.loading.dataset import BatchDataset
from streambatch.plan.schedule import STATE_VERSION, state_version
from streambatch.read.batch import Batch
from streambatch.read.slots import forget_finished

log = logging.getLogger("streambatch")


class _Pass(Iterator[Any]):
    """Starts at its first batch, not at `iter`, because Lightning sets the epoch between the two."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = loader
        self._batches: Iterator[Any] | None = None
        self._ended = False
        self._failure: Exception | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader = self._loader
        if self._failure:
            raise self._failure
        if self._ended:
            raise StopIteration
        if self._batches is None:
            self._batches = loader._begin()
            self._progress = loader._progress
        try:
            batch = next(self._batches)
        except StopIteration:
            self._ended, self._batches = True, None
            forget_finished()
            if self._progress is loader._progress:
                loader._end()
            raise
        except Exception as error:
            self._failure = error  # A step is lost, so counting on would make every later state wrong.
            if loader.num_workers and not loader.persistent_workers:  # Left to the collector, this takes five seconds.
                self._batches._shutdown_workers()  # type: ignore[attr-defined]
            raise
        assert self._progress is not None
        self._progress.taken += 1
        return batch


class _Progress:
    """A pass from the dataset's place, as it was after its `moves`-th move."""

    def __init__(self, dataset: BatchDataset) -> None:
        self.place, self.moves, self.taken = dataset.place, dataset.moves, 0


class Loader(DataLoader[Batch]):
    """Takes DataLoader's arguments. Each finished pass moves it to the next epoch; one left early starts over."""

    dataset: BatchDataset

    def __init__(self, dataset: BatchDataset, batch_size: int | None = None, **options: Any) -> None:
        if not isinstance(dataset, BatchDataset):
            raise OptionError(f"sb.Loader needs a BatchDataset, not {type(dataset).__name__}. Do not wrap the dataset.")
        if batch_size not in (None, 1) or any(
            options.get(name) for name in ("shuffle", "sampler", "batch_sampler", "drop_last")
        ):
            raise OptionError(
                "The dataset batches, shuffles and drops by itself: set max_cuts, shuffle and tail there."
            )
        if not options.get("in_order", True):
            raise OptionError(
                "in_order=False would make the order depend on timing, and resuming inexact. Leave it out."
            )
        options["collate_fn"] = options.get("collate_fn") or _unchanged  # The default would walk every key and text.
        super().__init__(dataset, batch_size=None, **options)
        # The only one that Lightning calls. Our own would make a cycle, and collecting that takes 5 s for each worker.
        self.sampler.set_epoch = dataset.set_epoch  # type: ignore[attr-defined]
        self._progress: _Progress | None = None

    @property
    def epoch(self) -> int:
        """The epoch that is running or comes next."""
        return self.dataset.epoch

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)

    def counts(self) -> dict[str, int]:
        return self.dataset.counts()

    def __iter__(self) -> _Pass:  # type: ignore[override]
        return _Pass(self)

    def __len__(self) -> int:
        return len(self.dataset)

    def _left(self, progress: _Progress) -> int | None:
        if self.dataset.is_stream:
            return None
        epochs = self.dataset.indexed("")
        position = epochs.position(*progress.place, self.num_workers)
        return epochs.schedule.left(position, self.dataset.rank, self.num_workers) - progress.taken

    def _begin(self) -> Iterator[Any]:
        self.dataset.check_rank()  # Persistent workers cannot see what has changed here since they started.
        last = self._progress
        if last and last.taken and last.moves == self.dataset.moves and self._left(last) == 0:
            self._end()  # The caller took the last batch, but never asked for one more.
        self.dataset.move(*self.dataset.place, self.num_workers)
        self.dataset.prepare()
        self._progress = _Progress(self.dataset)
        if self.num_workers:
            gc.collect(1)  # Just after the fork, collecting the young objects would copy a page for each.
        return super().__iter__()

    def _end(self) -> None:
        progress, self._progress = self._progress, None
        assert progress is not None
        if left := self._left(progress):
            raise Error(f"The epoch ended {left} step(s) early. Does a collate_fn or worker_init_fn swallow batches?")
        if progress.place == self.dataset.place:  # Else the caller has chosen another epoch meanwhile.
            epoch, known = progress.place[0] + 1, None
            if not self.dataset.is_stream:
                schedule = self.dataset.indexed("").schedule
                position = self.dataset.indexed("").position(*progress.place, self.num_workers)
                known = schedule.save(schedule.start(epoch, position, self.num_workers))
            self.dataset.move(epoch, known)
            self.dataset.last_pass = progress.place

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out, as small JSON data that is the same on every rank."""
        progress = (
            self._progress if self._progress and self._progress.place == self.dataset.place else _Progress(self.dataset)
        )
        if self.dataset.is_stream:
            return {"version": STATE_VERSION, "data": "stream", "epoch": self.epoch, "step": progress.taken}
        epochs = self.dataset.indexed("")
        position = epochs.position(*progress.place, self.num_workers)
        return epochs.schedule.save(epochs.schedule.advance(position, self.num_workers, progress.taken))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from `state`, on any number of ranks and workers, and under any limits."""
        if self.dataset.is_stream:
            state_version(state)
            if state.get("data") != "stream":
                raise OptionError("This state belongs to indexed shards. Read them without stream=True to resume.")
            epoch = whole("epoch", state.get("epoch"), 0)
            if steps := whole("step", state.get("step"), 0):
                log.warning("A stream cannot seek, so epoch %d starts over and repeats %d step(s).", epoch, steps)
            self.dataset.move(epoch, None)
        else:
            schedule = self.dataset.indexed("").schedule
            position = schedule.load(state)
            self.dataset.move(position.epoch, schedule.save(position), self.num_workers)
        self._progress = None


def _unchanged(batch: Batch) -> Batch:
    return batch
