"""How much of this machine a process may use."""

import os


def usable_cores() -> int:
    """The cores that this process may run on. A scheduler or container often allows fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
