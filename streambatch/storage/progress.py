"""The progress bar for work on many files."""

import sys
import threading
from typing import Any

from tqdm import tqdm

_TERMINAL_SECONDS = 0.1
_LOG_FILE_SECONDS = 10


class Progress(tqdm):  # type: ignore[type-arg]
    """Workers are forked next, so no thread may outlive it. tqdm's own lock would leave a semaphore in /dev/shm."""

    monitor_interval = 0
    _lock = threading.RLock()

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["mininterval"] = _TERMINAL_SECONDS if sys.stderr.isatty() else _LOG_FILE_SECONDS
        super().__init__(*arguments, **options)
