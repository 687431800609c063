"""Takes a packed batch apart again."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from streambatch.errors import OptionError, choices


def unpack(batch: Mapping[str, Any], name: str, values: Tensor | None = None, *, time_axis: int = 0) -> list[Tensor]:
    """One view for each piece of a field in a packed batch, also if that field is padded.

    Args:
        batch: From a dataset with `packing`.
        name: The field.
        values: What to take apart in place of the field itself, such as a model's output that is laid out like it.
        time_axis: Where a piece has its time: 1 for audio with several channels.
    """
    packed = [found.removesuffix("_offsets") for found in batch if found.endswith("_offsets")]
    if name not in packed:
        raise OptionError(f"{name!r} is not a sequence field of a packed batch. {choices(name, packed)}")
    data = batch[name] if values is None else values
    offsets = batch[f"{name}_offsets"].tolist()
    lens = batch[f"{name}_lens"].tolist()
    if f"{name}_cu_seqlens" not in batch:
        rows = list(data)
    elif "rows" in batch:
        rows = [data[row] for row in batch["rows"].tolist()]
    else:
        rows = [data] * len(lens)
    return [row.narrow(time_axis, offset, length) for row, offset, length in zip(rows, offsets, lens, strict=True)]
