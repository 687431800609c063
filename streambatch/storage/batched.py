"""Many reads in one system call, through Linux's io_submit.

A loop of preads takes the GIL back after each, so threads that copy rows would mostly wait for each other. On buffered
files io_submit does the same reads, in order, and returns when they are done. docs/performance.md has what it saves.
"""

import ctypes
import os
import platform
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streambatch.arrays import AnyArray, Ints
from streambatch.errors import ShardError
from streambatch.storage.files import Handle, LocalFile, Ranges, most_open


class _Calls(NamedTuple):
    """The numbers of the system calls."""

    setup: int
    submit: int
    get_events: int


_CALLS_BY_MACHINE = {"x86_64": _Calls(206, 209, 208), "aarch64": _Calls(0, 2, 4)}

# What is used of `struct iocb` and `struct io_event` in linux/aio_abi.h. An opcode of 0 means pread.
_REQUEST = np.dtype({
    "names": ["fd", "address", "size", "offset"],
    "formats": ["u4", "u8", "u8", "i8"],
    "offsets": [20, 24, 32, 40],
    "itemsize": 64,
})  # fmt: skip
_EVENT = np.dtype({"names": ["result"], "formats": ["i8"], "offsets": [16], "itemsize": 32})

_DEPTH = 256  # Requests in one call.
_THREADS = 4  # Each may hold the descriptors of its own batch.

_libc = ctypes.CDLL(None)
_calls = _CALLS_BY_MACHINE.get(platform.machine()) if sys.platform == "linux" else None
_idle_contexts: list[int] = []  # They are kept, since destroying one takes tens of milliseconds.
os.register_at_fork(after_in_child=_idle_contexts.clear)


def _call(*words: int) -> int:
    return int(_libc.syscall(*map(ctypes.c_long, words)))


def _context(calls: _Calls) -> int | None:
    """None if the system has none to give, or a sandbox forbids it."""
    try:
        return _idle_contexts.pop()
    except IndexError:
        context = ctypes.c_ulong()
        return context.value if _call(calls.setup, _DEPTH, ctypes.addressof(context)) == 0 else None


def _handles(sources: Sequence[Ranges], numbers: set[int]) -> dict[int, Handle] | None:
    """None unless all these sources are local files that can be opened."""
    most_files = most_open() // _THREADS
    handles = {}
    for number in numbers:
        source = sources[number]
        if not isinstance(source, LocalFile) or len(numbers) > most_files:
            return None
        try:
            handles[number] = source.handle()
        except ShardError:
            return None
    return handles


def _run(calls: _Calls, requests: AnyArray) -> bool:
    """Whether every request got all its bytes."""
    context = _context(calls)
    if context is None:
        return False
    events = np.zeros(len(requests), _EVENT)
    pointers = requests.ctypes.data + np.arange(len(requests)) * _REQUEST.itemsize
    done = 0
    while done < len(requests):
        count = _call(calls.submit, context, min(len(requests) - done, _DEPTH), pointers[done:].ctypes.data)
        if count <= 0:
            break
        if _call(calls.get_events, context, count, count, events[done:].ctypes.data, 0) < count:
            return False  # Interrupted. The context still holds events, so it is not used again.
        done += count
    _idle_contexts.append(context)
    return bool(events["result"].sum() == requests["size"].sum())


def read_batched(sources: Sequence[Ranges], which: Ints, offsets: Ints, out: AnyArray, lows: Ints, sizes: Ints) -> bool:
    """Reads `sizes[i]` bytes from `offsets[i]` of `sources[which[i]]` to byte `lows[i]` of the contiguous `out`.

    False means that the caller must read them one by one, which also tells what is wrong, if anything is.
    """
    handles = _handles(sources, set(which.tolist()))
    if _calls is None or handles is None or (lows + sizes).max() > out.nbytes:
        return False
    fds = np.zeros(len(sources), np.int64)
    fds[list(handles)] = [handle.fd for handle in handles.values()]
    requests = np.zeros(len(which), _REQUEST)
    requests["fd"] = fds[which]
    requests["address"] = out.ctypes.data + lows
    requests["size"] = sizes
    requests["offset"] = offsets
    return _run(_calls, requests)
