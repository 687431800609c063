"""Many small reads in one system call, through Linux's io_submit.

A loop of preads takes the GIL back every few microseconds, so threads that read chunks would mostly wait for each
other. On buffered files io_submit does the same reads, in order, and returns when they are done.
"""

import ctypes
import os
import platform
import sys
from collections.abc import Sequence

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import ShardError
from streambatch.storage.files import LocalFile, Ranges

_SETUP, _GET_EVENTS, _SUBMIT = {"x86_64": (206, 208, 209), "aarch64": (0, 4, 2)}.get(platform.machine(), (-1, -1, -1))
_DEPTH = 256
_MOST_FILES = 32  # Whose descriptors are held at once.

_libc = ctypes.CDLL(None)
_idle: list[int] = []  # Contexts are kept, since destroying one takes tens of milliseconds.
_usable = sys.platform == "linux" and _SETUP >= 0
os.register_at_fork(after_in_child=_idle.clear)


def _call(*words: int) -> int:
    return int(_libc.syscall(*map(ctypes.c_long, words)))


def _context() -> int:
    global _usable
    try:
        return _idle.pop()
    except IndexError:
        context = ctypes.c_ulong()
        _usable = _call(_SETUP, _DEPTH, ctypes.addressof(context)) == 0  # A sandbox may forbid it.
        return context.value


def read_batched(sources: Sequence[Ranges], which: Ints, offsets: Ints, out: Ints, places: Ints, sizes: Ints) -> bool:
    """Reads `sizes[i]` bytes of `sources[which[i]]` to byte `places[i]` of the contiguous `out`, in rising order.

    False means that the caller must read them one by one, which also tells what is wrong, if anything is.
    """
    used = {number: sources[number] for number in set(which.tolist())}
    try:
        handles = {
            number: file.handle()
            for number, file in used.items()
            if isinstance(file, LocalFile) and len(used) <= _MOST_FILES
        }
    except ShardError:
        return False
    if not _usable or len(handles) < len(used) or places[-1] + sizes[-1] > out.nbytes or not (context := _context()):
        return False
    fds = np.zeros(len(sources), np.int64)
    fds[list(handles)] = [handle.fd << 32 for handle in handles.values()]
    requests, events = np.zeros((len(which), 8), np.int64), np.zeros((len(which), 4), np.int64)  # iocb and io_event.
    requests[:, 2], requests[:, 3], requests[:, 4], requests[:, 5] = (
        fds[which],
        places + out.ctypes.data,
        sizes,
        offsets,
    )
    pointers = np.arange(len(which)) * 64 + requests.ctypes.data
    sent = done = 0
    while (
        sent < len(which)
        and (count := _call(_SUBMIT, context, min(len(which) - sent, _DEPTH), pointers.ctypes.data + 8 * sent)) > 0
    ):
        sent += count
        done += max(_call(_GET_EVENTS, context, count, count, events.ctypes.data + 32 * done, 0), 0)
        if done < sent:  # Interrupted. The context still holds events, so it is not used again.
            return False
    _idle.append(context)
    return bool(events[:, 2].sum() == sizes.sum())
