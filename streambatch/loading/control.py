"""The little state that a dataset shares with its workers: the epoch one way, and counts the other."""

import json
from collections import Counter
from typing import Any

import numpy as np
import torch

from streambatch.arrays import Ints
from streambatch.errors import OptionError

REASONS = (
    "skipped",
    "repeated",
    "where",
    "unreadable",
    "oversize",
    "random_drop",
    "too_short",
    "frames_outside_chunks",
)

_WORKERS, _TEXT_BYTES = 256, 1 << 15


class Control:
    def __init__(self) -> None:
        self._memory = torch.zeros(
            _WORKERS * len(REASONS) * 8 + _TEXT_BYTES, dtype=torch.uint8, device="cpu"
        ).share_memory_()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._memory = state["_memory"].share_memory_()  # A plain pickle or deep copy comes back unshared.

    @property
    def _counts(self) -> Ints:
        return np.asarray(self._memory.numpy())[_TEXT_BYTES:].view(np.int64).reshape(_WORKERS, len(REASONS))

    def post(self, message: object) -> None:
        data = json.dumps(message).encode() + b"\0"
        if len(data) > _TEXT_BYTES:
            raise OptionError("This epoch was resumed on other settings over a thousand times. Start the next epoch.")
        self._memory.numpy()[: len(data)] = np.frombuffer(data, np.uint8)

    def message(self) -> Any:
        return json.loads(self._memory.numpy()[:_TEXT_BYTES].tobytes().partition(b"\0")[0])

    def restart(self, worker: int, workers: int) -> None:
        """Clears a worker's counts. Each writes only its own row, so there is no lock."""
        self._counts[worker % _WORKERS :: max(workers, 1)] = 0

    def add(self, worker: int, counts: Counter[str]) -> None:
        self._counts[worker % _WORKERS] += [counts[reason] for reason in REASONS]

    def counts(self) -> Counter[str]:
        return Counter(dict(zip(REASONS, self._counts.sum(axis=0).tolist(), strict=True)))
