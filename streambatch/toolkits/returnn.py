"""RETURNN's batch shape."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from streambatch.arrays import AnyArray
from streambatch.errors import OptionError
from streambatch.read.batch import Batch
from streambatch.toolkits.frames import BatchField, frames_of, lead_of, timing_of

_UNKNOWN = -1  # RETURNN's own mark.


def _array(values: list[Any]) -> AnyArray:
    """The engine takes nothing but tensors and arrays."""
    if all(isinstance(value, str) for value in values):
        return np.array(values, str)
    return np.fromiter(values, object, len(values))


def _tags(batch: Mapping[str, Any]) -> list[str]:
    """A packed row is one sequence, and named as RETURNN names a concatenation."""
    if "rows" not in batch:
        return list(batch["keys"])
    by_row: dict[int, list[str]] = {}
    for key, piece in zip(batch["keys"], lead_of(batch).pieces, strict=True):
        by_row.setdefault(piece.row, []).append(key)
    return [";".join(keys) for keys in by_row.values()]


def _without_gaps(frames: BatchField) -> torch.Tensor:
    values = frames.values
    if len(values) == sum(piece.length for piece in frames.pieces):
        return values
    return torch.cat([values[piece.offset : piece.end] for piece in frames.pieces])


def _sequence(batch: Mapping[str, Any], name: str) -> dict[str, Any]:
    frames = frames_of(batch, name).time_before_channels()
    if timing_of(batch, name).pad_side != "right" and f"{name}_cu_seqlens" not in batch:
        raise OptionError(f"RETURNN takes padding on the right only. Leave out the pad_side of {name!r}.")
    if frames.is_flat:
        lens = [piece.length for piece in frames.pieces]
        entries = {name: _without_gaps(frames), f"{name}:packed": {"gap": 0, "align": 1}}
    else:
        lens = [row.end for row in frames.rows()]
        entries = {name: frames.values}
    return {**entries, f"{name}:seq_len": torch.tensor(lens, dtype=torch.int32)}


def collate_batch(batch: Mapping[str, Any]) -> Batch:
    """A `collate_fn` that gives what RETURNN's torch engine reads.

    Time comes second, lengths are `<key>:seq_len` (int32), keys are `seq_tag`, and lists become arrays. Flat packing
    gives RETURNN's packed batch, and a packed row is one sequence. `num_seqs` and `complete_frac` say "unknown".
    """
    sequences = [name for name in batch if f"{name}_lens" in batch]
    lengths = [f"{name}_lens" for name in sequences]
    out = Batch(seq_tag=_array(_tags(batch)))  # The engine counts the rows of the first entry.
    for name, value in batch.items():
        if name in sequences:
            out |= _sequence(batch, name)
        elif name != "keys" and name not in lengths:
            out[name] = _array(value) if isinstance(value, list) else value
    out["num_seqs"] = np.array(_UNKNOWN)
    out["complete_frac"] = np.array(_UNKNOWN, np.float32)
    return out
