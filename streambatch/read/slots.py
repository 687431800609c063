"""Recycled memory for batches. A worker fills a slot, and the training process maps the same pages.

A slot is free when no array of the worker views it and its first byte, the consumer's flag, is clear. Both sides tie
their claim to the NumPy array that owns the tensors' storage, so a slice that is kept holds the slot too.
Slots are memfds: they do not count against /dev/shm, and vanish with the last process that maps them.

A slot that is in use when its process forks is never filled again. The child may hold its batch for any time, hand it
on, or be killed, so nobody could say when it is done. The worker drops that slot and makes another.
"""

import contextlib
import ctypes
import mmap
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from streambatch.arrays import Octets

_HEADER = 4096
_GRAIN = 1 << 16  # Of a slot's capacity.
_NO_FILE = -1  # In place of a descriptor, mmap then gives private memory.
_MOST_SLOTS = 24
_MOST_HELD = 6  # Of one worker's slots. A consumer that keeps more gets copies, so the worker never runs dry.
_POPULATE_WRITE = 23  # Linux's MADV_POPULATE_WRITE.
_CLOSE_ON_EXEC = 1  # Linux's MFD_CLOEXEC.

# conda-forge's Python is built for an old C library, so it has no os.memfd_create.
_LIBC = ctypes.CDLL(None, use_errno=True)

_FLAG = 0  # The place of the consumer's flag in a slot. Its values follow.
_CLEAR = 0
_HELD = 1
_RETIRED = 2


class _SlotName(NamedTuple):
    """A descriptor's number may be used again, but not with the same inode."""

    pid: int
    fd: int
    inode: int

    @property
    def path(self) -> str:
        return f"/proc/{self.pid}/fd/{self.fd}"


class Receipt(NamedTuple):
    """What the consumer needs to map a slot."""

    slot: _SlotName
    capacity: int
    used: int


def _memory_file() -> int:
    fd: int = _LIBC.memfd_create(b"streambatch", _CLOSE_ON_EXEC)
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return fd


class _Slot:
    def __init__(self, size: int, *, shared: bool) -> None:
        roomy = size * 3 // 2  # Pages cost nothing until they are touched.
        self.capacity = (roomy // _GRAIN + 1) * _GRAIN
        self.fd = _NO_FILE
        self.inode = 0
        self._touched = 0
        if shared:
            self.fd = _memory_file()
            weakref.finalize(self, os.close, self.fd)
            os.ftruncate(self.fd, self.capacity)
            self.inode = os.fstat(self.fd).st_ino
        self.memory = mmap.mmap(self.fd, self.capacity, mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                self.memory.madvise(mmap.MADV_HUGEPAGE)
        self.address = np.frombuffer(self.memory, np.uint8).ctypes.data
        self.lease: Callable[[], Octets | None] = lambda: None
        self.used = 0
        self.sent = False
        self.inherited = False  # By a child of the worker itself.

    def idle(self) -> bool:
        return self.lease() is None and self.memory[_FLAG] != _HELD

    def serves(self, size: int) -> bool:
        """Whether it may ever be filled with so many bytes."""
        return self.capacity >= size and self.memory[_FLAG] != _RETIRED and not self.inherited

    def take(self, size: int) -> Octets:
        lease = np.frombuffer(self.memory, np.uint8, size)
        self.lease = weakref.ref(lease)
        self.used = size
        self.sent = False
        if self.fd != _NO_FILE and size > self._touched:  # One call is cheaper than a fault for each page.
            with contextlib.suppress(OSError):
                self.memory.madvise(_POPULATE_WRITE, 0, size)
            self._touched = size
        return lease


def _can_share() -> bool:
    """Whether the parent can open this process's descriptors, which takes Linux and a process that can be dumped."""
    with contextlib.suppress(OSError):
        has_own_proc = os.readlink("/proc/self") == str(os.getpid())
        can_be_dumped = os.stat("/proc/self/fd").st_uid == os.geteuid()
        return has_own_proc and can_be_dumped and hasattr(_LIBC, "memfd_create")
    return False


class Pool:
    """The slots of one process."""

    def __init__(self, *, shared: bool) -> None:
        self.pid = os.getpid()
        self._shared = shared and _can_share()
        self._slots: list[_Slot] = []
        self._lock = threading.Lock()

    def take(self, size: int) -> Octets:
        """Uninitialised bytes, which stay the caller's for as long as any view of them lives."""
        size += _HEADER
        with self._lock:
            # The consumer may retire a slot until it is idle, so that is asked first.
            slot = next((slot for slot in self._slots if slot.idle() and slot.serves(size)), None)
            if slot is None:
                self._slots = [slot for slot in self._slots if not slot.idle() or slot.serves(size)]
                if len(self._slots) >= _MOST_SLOTS:
                    return np.empty(size - _HEADER, np.uint8)
                slot = _Slot(size, shared=self._shared)
                self._slots.append(slot)
            return slot.take(size)[_HEADER:]

    def find(self, address: int) -> _Slot | None:
        """The shared slot that holds this address."""
        if not self._shared:
            return None
        return next((slot for slot in self._slots if 0 <= address - slot.address < slot.used), None)

    def note_fork(self) -> None:
        for slot in self._slots:
            if slot.lease() is not None:
                slot.inherited = True


_worker_pool: Pool | None = None


def worker_pool() -> Pool:
    """A worker's pool. It lasts as long as the worker, because its batches may still be in the queue."""
    global _worker_pool
    if _worker_pool is None or _worker_pool.pid != os.getpid():
        _worker_pool = Pool(shared=True)
    return _worker_pool


def find_slot(address: int) -> _Slot | None:
    if _worker_pool is None or _worker_pool.pid != os.getpid():
        return None
    return _worker_pool.find(address)


def send(slot: _Slot) -> Receipt:
    slot.memory[_FLAG] = _HELD
    slot.sent = True
    return Receipt(_SlotName(os.getpid(), slot.fd, slot.inode), slot.capacity, slot.used)


class _Hold:
    """The consumer's claim on a slot."""

    def __init__(self, receipt: Receipt, memory: torch.Tensor) -> None:
        self._receipt = receipt
        self._memory = memory
        self._owner = os.getpid()
        self.inherited = False
        _holds.add(self)
        _held[receipt.slot.pid] += 1

    def covers(self, address: int) -> bool:
        return 0 <= address - self._memory.data_ptr() < self._receipt.used

    def release(self) -> None:
        _holds.discard(self)
        if os.getpid() != self._owner:  # A forked child inherits the array, but not the claim.
            return
        _held[self._receipt.slot.pid] -= 1
        if self.inherited:
            _mapped.pop(self._receipt.slot, None)
        self._memory.numpy()[_FLAG] = _RETIRED if self.inherited else _CLEAR


_mapped: dict[_SlotName, torch.Tensor] = {}
_holds = set[_Hold]()
_held = Counter[int]()  # By worker.


def _note_fork() -> None:
    for hold in _holds.copy():
        hold.inherited = True
    if _worker_pool:
        _worker_pool.note_fork()


# Noted twice, because another thread may receive a batch between the first hook and the fork.
os.register_at_fork(before=_note_fork, after_in_parent=_note_fork)
os.register_at_fork(after_in_child=_mapped.clear)
os.register_at_fork(after_in_child=_held.clear)


def is_received(address: int) -> bool:
    """Whether this address lies in a slot that a worker sent."""
    return any(hold.covers(address) for hold in _holds.copy())


def forget_finished() -> None:
    """Unmaps the slots of workers that have ended."""
    for name in list(_mapped):
        with contextlib.suppress(OSError):
            if os.stat(name.path).st_ino == name.inode:
                continue
        _mapped.pop(name, None)


def _map(receipt: Receipt) -> torch.Tensor:
    with (
        contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError),
        open(receipt.slot.path, "r+b", buffering=0) as file,
    ):
        if os.fstat(file.fileno()).st_ino == receipt.slot.inode:
            # torch closes its descriptor once it has mapped a file, and Python's mmap does not.
            path = f"/proc/self/fd/{file.fileno()}"
            return torch.from_file(path, True, receipt.capacity, dtype=torch.uint8, device="cpu")
    # The type and words of torch's own report, which a moment later would have come instead.
    pid = receipt.slot.pid
    raise RuntimeError(f"DataLoader worker (pid {pid}) exited unexpectedly. Resume from the last saved state.")


def receive(receipt: Receipt) -> Octets:
    """The bytes of a slot that was sent."""
    memory = _mapped.get(receipt.slot)
    if memory is None:
        forget_finished()
        memory = _map(receipt)
        _mapped[receipt.slot] = memory
    lease = memory.numpy()
    hold = _Hold(receipt, memory)
    weakref.finalize(lease, hold.release).atexit = False
    if _held[receipt.slot.pid] > _MOST_HELD:
        return lease[: receipt.used].copy()
    return lease
