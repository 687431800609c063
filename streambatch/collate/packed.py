"""Takes a packed batch apart again."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from streambatch.errors import OptionError, choices


def unpack(batch: Mapping[str, Any], name: str, values: Tensor | None = None, *, time_axis: int = 0) -> list[Tensor]:
    """One view for each piece of the field `name`, or of `values` laid out like it, such as a model's output.

    `time_axis` is where a piece has its time: 1 for audio with several channels.
    """
    packed = [found.removesuffix("_offsets") for found in batch if found.endswith("_offsets")]
    if name not in packed:
        raise OptionError(f"{name!r} is not a packed field of this batch. {choices(name, packed)}")
    data = batch[name] if values is None else values
    rows = batch["rows"].tolist() if "rows" in batch else [...] * len(batch["keys"])
    places = zip(rows, batch[f"{name}_offsets"].tolist(), batch[f"{name}_lens"].tolist(), strict=True)
    return [data[row].narrow(time_axis, offset, length) for row, offset, length in places]
