"""Everything that rests on a private name of torch or of a trainer. tests/test_compat.py fails when one changes."""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch.utils.data._utils import collate, worker

from streambatch.errors import OptionError
from streambatch.read.batch import Batch

T = TypeVar("T")

_RESHARDERS = ("IterableDatasetShard", "DataLoaderDispatcher")


def stop_workers(batches: Iterator[object]) -> None:
    """Ends the workers of a DataLoader's iterator. After an error, the collector would take five seconds for each."""
    batches._shutdown_workers()  # type: ignore[attr-defined]


def call_outside_worker(function: Callable[[], T]) -> T:
    """Meanwhile `get_worker_info` gives None, so that a source which would split itself by worker cannot."""
    info = worker._worker_info
    worker._worker_info = None
    try:
        return function()
    finally:
        worker._worker_info = info


def xla_is_running() -> bool:
    """Any public question would start the runtime, and XLA cannot spawn its processes after that."""
    xla = sys.modules.get("torch_xla")
    return xla is not None and bool(xla._XLAC._xla_runtime_is_initialized())


def calling_resharder() -> str | None:
    """The class of Accelerate that is calling, if it is one that deals an iterable's batches to the ranks.

    Accelerate leaves no mark on a dataset that it wraps, and asks it nothing, so only the stack can tell. The answer
    is used for nothing but an error.
    """
    frame = inspect.currentframe()
    while frame:
        owner = frame.f_code.co_qualname.partition(".")[0]
        if owner in _RESHARDERS:
            return owner
        frame = frame.f_back
    return None


def _collate(batches: list[Batch], **_: object) -> Batch:
    """A DataLoader left at batch_size=1 passes batches through unchanged."""
    if len(batches) > 1:
        raise OptionError(
            "streambatch yields whole batches, which cannot be batched again. Use DataLoader(batch_size=None)."
        )
    return batches[0]


collate.default_collate_fn_map[Batch] = _collate
