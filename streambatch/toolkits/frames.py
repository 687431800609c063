"""Where each example's frames lie in a batch, and how long they last."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from streambatch.errors import OptionError
from streambatch.fields.infer import sequence_names
from streambatch.read.batch import Batch, Timing
from streambatch.read.pad import offsets_in


class Piece(NamedTuple):
    """A run of frames in one row."""

    row: int
    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


class BatchField(NamedTuple):
    """One sequence field of a batch."""

    name: str
    values: torch.Tensor
    pieces: list[Piece]  # One for each example.
    time_axis: int  # In `values`.
    rate: float | None
    is_waveform: bool
    is_flat: bool  # Packed end to end, with no rows.

    @property
    def width(self) -> int:
        return self.values.shape[self.time_axis]

    def known_rate(self) -> float:
        """Frames a second, for what cannot do without."""
        if not self.rate:
            raise OptionError(
                f"Times need the frame rate of {self.name!r}, which is not known or differs between rows. "
                "Give the field a `rate`, or the collater a frame_shift, or for audio a sampling_rate."
            )
        return self.rate

    def time_before_channels(self) -> "BatchField":
        """With (B, C, T) as (B, T, C)."""
        wanted = int(not self.is_flat)
        return self._replace(values=self.values.transpose(wanted, self.time_axis), time_axis=wanted)

    def rows(self) -> list[Piece]:
        """The part of each row that is in use, from its first piece to its last."""
        firsts = {piece.row: piece.offset for piece in reversed(self.pieces)}
        ends = {piece.row: piece.end for piece in self.pieces}
        return [Piece(row, firsts[row], end - firsts[row]) for row, end in ends.items()]

    def row_lens(self) -> list[int]:
        return [row.length for row in self.rows()]


def timing_of(batch: Mapping[str, Any], name: str) -> Timing:
    """A field that no dataset describes, such as one that a transform added, is padded as the collaters pad."""
    known = batch.timing if isinstance(batch, Batch) else {}
    return known.get(name, Timing())


def frames_of(batch: Mapping[str, Any], name: str) -> BatchField:
    """The layout of a sequence field."""
    values = batch[name]
    timing = timing_of(batch, name)
    lens = batch[f"{name}_lens"].numpy(force=True)
    is_packed = f"{name}_cu_seqlens" in batch
    is_flat = is_packed and "rows" not in batch
    time_axis = int(not is_flat) + timing.is_time_last
    if is_packed:
        rows = [0] * len(lens) if is_flat else batch["rows"].tolist()
        offsets = batch[f"{name}_offsets"]
    else:
        rows = list(range(len(lens)))
        offsets = offsets_in(values.shape[time_axis], lens, timing.pad_side)
    pieces = list(map(Piece, rows, offsets.tolist(), lens.tolist()))
    is_waveform = timing.is_waveform or values.ndim == time_axis + 1 == 2
    return BatchField(name, values, pieces, time_axis, timing.rate, is_waveform, is_flat)


def lead_of(batch: Mapping[str, Any]) -> BatchField:
    """The layout of the first sequence field."""
    return frames_of(batch, sequence_names(batch)[0])
