"""RETURNN's batch shape."""

from collections.abc import Mapping
from typing import Any

import torch

from streambatch.read.batch import Batch


def collate_batch(batch: Mapping[str, Any]) -> Batch:
    """A `collate_fn` that names lengths `<key>:seq_len` (int32) and keys `seq_tag`, as RETURNN's torch engine does."""
    out = Batch()
    for name, value in batch.items():
        sequence = name.removesuffix("_lens")
        if name.endswith("_lens") and sequence in batch:
            out[f"{sequence}:seq_len"] = value.to(torch.int32)
        elif name == "keys":
            out["seq_tag"] = value
        else:
            out[name] = value
    return out
