"""A small value that a process shares with its DataLoader workers, under any start method."""

import fcntl
import multiprocessing
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any, Generic, TypeVar

from torch.utils.data import get_worker_info

T = TypeVar("T")

_thread_lock = threading.RLock()  # A file lock keeps out only other processes.


def _renew_thread_lock() -> None:
    global _thread_lock
    _thread_lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_thread_lock)


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("streambatch-shared")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _main_process() -> int:
    """The process that takes the batches: this one, or a worker's parent."""
    parent = multiprocessing.parent_process()
    if get_worker_info() and parent and parent.pid:
        return parent.pid
    return os.getpid()


class Shared(Generic[T]):
    """Lies pickled in a file with no name. A copy, or a process that is no worker, gets a value of its own."""

    def __init__(self, value: T) -> None:
        self._open(_nameless_file(), _main_process())
        self._write({self._main: value})

    def _open(self, fd: int, main: int) -> None:
        self._fd = fd
        self._main = main  # Whose value was used last. Another process starts from a copy of it.
        weakref.finalize(self, os.close, fd).atexit = False  # Passes that close at exit may still need it.

    def _write(self, values: dict[int, T]) -> None:
        os.pwrite(self._fd, pickle.dumps(values), 0)

    @contextmanager
    def edit(self) -> Iterator[T]:
        """The value, to be read or changed in place while nobody else can."""
        with _thread_lock:
            fcntl.lockf(self._fd, fcntl.LOCK_EX)
            try:
                data = os.pread(self._fd, os.fstat(self._fd).st_size, 0)
                values: dict[int, T] = pickle.loads(data)  # noqa: S301 (written by this job itself)
                main = _main_process()
                if main not in values:
                    values[main] = pickle.loads(data)[self._main]  # noqa: S301
                self._main = main
                yield values[main]
                self._write(values)
            finally:
                fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def get(self) -> T:
        with self.edit() as value:
            return value

    def __reduce__(self) -> tuple[Callable[[T], "Shared[T]"], tuple[T]]:
        return Shared, (self.get(),)


def _received(sent: Any, main: int) -> Shared[Any]:
    shared = Shared.__new__(Shared)
    shared._open(sent.detach(), main)
    return shared


def _sent(shared: Shared[Any]) -> tuple[Any, ...]:
    return _received, (DupFd(shared._fd), shared._main)


ForkingPickler.register(Shared, _sent)
