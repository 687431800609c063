"""Each private name of torch or Accelerate that the package uses still does what it did."""

import multiprocessing
import re
from pathlib import Path

import pytest
from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard
from accelerate.state import PartialState
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

import streambatch as sb
from streambatch.loading import compat


class Yields(IterableDataset):
    def __init__(self, function):
        self.function = function

    def __iter__(self):
        yield self.function()


def test_stopping_workers_ends_them():
    others = set(multiprocessing.active_children())
    batches = iter(DataLoader(range(9), num_workers=1))
    (worker,) = set(multiprocessing.active_children()) - others
    compat.stop_workers(batches)
    assert worker.exitcode == 0


def test_a_worker_can_be_hidden_for_one_call():
    def look():
        return [compat.call_outside_worker(get_worker_info) is None, get_worker_info() is None]

    assert list(DataLoader(Yields(look), batch_size=None, num_workers=1)) == [[True, False]]


def test_the_default_collation_passes_one_batch_through():
    batch = sb.Batch(keys=["a"])
    assert default_collate([batch]) is batch


@pytest.mark.parametrize("resharder", [IterableDatasetShard, DataLoaderDispatcher])
def test_accelerate_is_seen_to_call(resharder):
    PartialState(cpu=True)
    callers = []
    list(resharder(Yields(lambda: callers.append(compat.calling_resharder()) or 0)))
    assert (callers, compat.calling_resharder()) == ([resharder.__name__], None)


def test_no_other_module_uses_a_private_name_of_torch():
    private = re.compile(r"torch[\w.]*\._[a-zA-Z]|from torch[\w.]* import _|_shutdown_workers|_XLAC|currentframe")
    modules = Path(sb.__file__).parent.rglob("*.py")
    users = {path.name for path in modules if private.search(path.read_text())}
    assert users == {"compat.py"}
