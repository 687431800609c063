"""RETURNN's batch shape."""

from collections.abc import Mapping
from typing import Any

import torch

from streambatch.read.batch import Batch


def collate_batch(batch: Mapping[str, Any]) -> Batch:
    """A `collate_fn` that names lengths `<key>:seq_len` (int32) and keys `seq_tag`, as RETURNN's torch engine does."""
    out = Batch()
    for name, value in batch.items():
        if name.endswith("_lens") and name[:-5] in batch:
            out[f"{name[:-5]}:seq_len"] = value.to(torch.int32)
        else:
            out["seq_tag" if name == "keys" else name] = value
    return out
