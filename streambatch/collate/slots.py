"""Recycled memory for batches. A worker fills a slot, and the training process maps the same pages.

A slot is free when no array of the worker views it and its first byte, the consumer's flag, is clear. Both sides tie
their claim to the NumPy array that owns the tensors' storage, so a slice that is kept holds the slot too.
Slots are memfds: they do not count against /dev/shm, and vanish with the last process that maps them.
"""

import contextlib
import mmap
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from streambatch.plan.integers import Ints

_HEADER = 4096
_MOST_SLOTS = 24
_MOST_HELD = 6  # Of one worker's slots. A consumer that keeps more gets copies, so the worker never runs dry.
_POPULATE_WRITE = 23  # Linux's MADV_POPULATE_WRITE.


class Ticket(NamedTuple):
    """What the consumer needs to map a slot."""

    pid: int
    fd: int
    inode: int
    capacity: int
    used: int


class _Slot:
    def __init__(self, size: int, *, shared: bool) -> None:
        self.capacity = (size * 3 // 2 | 0xFFFF) + 1  # Pages cost nothing until they are touched.
        self.fd, self._touched = -1, 0
        if shared:
            self.fd = os.memfd_create("streambatch")
            weakref.finalize(self, os.close, self.fd)
            os.ftruncate(self.fd, self.capacity)
            self.inode = os.fstat(self.fd).st_ino
        self.memory = mmap.mmap(self.fd, self.capacity, mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                self.memory.madvise(mmap.MADV_HUGEPAGE)
        self.address = np.frombuffer(self.memory, np.uint8).ctypes.data
        self.lease: Callable[[], Ints | None] = lambda: None
        self.used, self.sent = 0, False

    def free(self) -> bool:
        return self.lease() is None and not self.memory[0]

    def take(self, size: int) -> Ints:
        lease = np.frombuffer(self.memory, np.uint8, size)
        self.lease, self.used, self.sent = weakref.ref(lease), size, False
        if self.fd >= 0 and size > self._touched:  # One call is cheaper than a fault for each page.
            with contextlib.suppress(OSError):
                self.memory.madvise(_POPULATE_WRITE, 0, size)
            self._touched = size
        return lease


def _can_share() -> bool:
    """Whether the parent can open this process's descriptors, which takes Linux and a process that can be dumped."""
    with contextlib.suppress(OSError):
        mine = os.readlink("/proc/self") == str(os.getpid()) and os.stat("/proc/self/fd").st_uid == os.geteuid()
        return mine and hasattr(os, "memfd_create")
    return False


class Pool:
    """The slots of one process."""

    def __init__(self, *, shared: bool) -> None:
        self.pid, self._shared = os.getpid(), shared and _can_share()
        self._slots: list[_Slot] = []
        self._lock = threading.Lock()

    def take(self, size: int) -> Ints:
        """Uninitialised bytes, which stay the caller's for as long as any view of them lives."""
        size += _HEADER
        with self._lock:
            slot = next((slot for slot in self._slots if slot.capacity >= size and slot.free()), None)
            if slot is None:
                self._slots = [slot for slot in self._slots if slot.capacity >= size or not slot.free()]
                if len(self._slots) >= _MOST_SLOTS:
                    return np.empty(size - _HEADER, np.uint8)
                self._slots.append(slot := _Slot(size, shared=self._shared))
            return slot.take(size)[_HEADER:]

    def find(self, address: int) -> _Slot | None:
        """The shared slot that holds this address."""
        found = (slot for slot in self._slots if self._shared and 0 <= address - slot.address < slot.used)
        return next(found, None)


_worker_pool: Pool | None = None


def worker_pool() -> Pool:
    """A worker's pool. It lasts as long as the worker, because its batches may still be in the queue."""
    global _worker_pool
    if _worker_pool is None or _worker_pool.pid != os.getpid():
        _worker_pool = Pool(shared=True)
    return _worker_pool


def find_slot(address: int) -> _Slot | None:
    return _worker_pool.find(address) if _worker_pool and _worker_pool.pid == os.getpid() else None


def send(slot: _Slot) -> Ticket:
    slot.memory[0], slot.sent = 1, True
    return Ticket(os.getpid(), slot.fd, slot.inode, slot.capacity, slot.used)


_mapped: dict[tuple[int, int, int], torch.Tensor] = {}
_held = Counter[int]()
os.register_at_fork(after_in_child=_mapped.clear)
os.register_at_fork(after_in_child=_held.clear)


def forget_finished() -> None:
    """Unmaps the slots of workers that have ended."""
    for pid, fd, inode in list(_mapped):
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{pid}/fd/{fd}").st_ino == inode:
                continue
        _mapped.pop((pid, fd, inode), None)


def _release(memory: torch.Tensor, worker: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits the array, but not the claim.
        _held[worker] -= 1
        memory.numpy()[0] = 0


def _map(ticket: Ticket) -> torch.Tensor:
    with (
        contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError),
        open(f"/proc/{ticket.pid}/fd/{ticket.fd}", "r+b", buffering=0) as file,
    ):
        if os.fstat(file.fileno()).st_ino == ticket.inode:
            # torch closes its descriptor once it has mapped a file, and Python's mmap does not.
            path = f"/proc/self/fd/{file.fileno()}"
            return torch.from_file(path, True, ticket.capacity, dtype=torch.uint8, device="cpu")
    # The type and words of torch's own report, which a moment later would have come instead.
    raise RuntimeError(f"DataLoader worker (pid {ticket.pid}) exited unexpectedly. Resume from the last saved state.")


def receive(ticket: Ticket) -> Ints:
    """The bytes of a slot that was sent."""
    memory = _mapped.get(ticket[:3])
    if memory is None:
        forget_finished()
        memory = _mapped[ticket[:3]] = _map(ticket)
    lease = memory.numpy()
    _held[ticket.pid] += 1
    weakref.finalize(lease, _release, memory, ticket.pid, os.getpid()).atexit = False
    return lease if _held[ticket.pid] <= _MOST_HELD else lease[: ticket.used].copy()
