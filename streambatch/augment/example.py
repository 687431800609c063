"""What a transform is given."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.augment.clips import RowClips
from streambatch.plan.rows import NORMAL_SPEED


class Example(dict[str, Any]):
    """One row on its way into a batch: its `key`, and its fields as NumPy arrays and plain values.

    Sequences are laid out as in the batch, but have no padding: audio is (T,) or (C, T), and features are (T, F).
    The inputs of derived fields are there too, even if the batch lacks them.

    Attributes:
        rates: The frames a second of each sequence, at the present stage. 0 if it has none.
        speed: The speed that the planner drew for this row, in parts of NORMAL_SPEED.
        timed: The fields that hold supervisions.
        time_last: The sequences whose last axis is time.
        waveforms: The sequences that hold audio at the present stage.
    """

    def __init__(self, fields: Mapping[str, object] | Iterable[tuple[str, object]] = ()) -> None:
        super().__init__(fields)
        self.rates: dict[str, float] = {}
        self.speed = NORMAL_SPEED
        self.timed: list[str] = []
        self.time_last: list[str] = []
        self.waveforms: list[str] = []
        # The rest serves the built-in transforms.
        self.room: dict[str, int] = {}  # The frames of each sequence with the padding behind it.
        self.lens: dict[str, int] = {}  # The true length of each sequence whose padding has been filled too.
        self.crop: Mapping[str, int] = {}  # The samples of a full crop of each audio field, after the change of speed.
        self.id = 0  # As in a `Lot`.
        self.clips: RowClips = {}

    def frames(self, name: str) -> AnyArray:
        """A view of a sequence with time first."""
        sequence: AnyArray = np.asarray(self[name])
        return sequence.T if name in self.time_last else sequence

    def set_frames(self, name: str, frames: AnyArray) -> None:
        self[name] = frames.T if name in self.time_last else frames

    @property
    def lead(self) -> str:
        return next(iter(self.rates))
