"""A field that is a list of clips."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, Unpack

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.errors import OptionError, whole
from streambatch.fields.base import Field, PadOptions, SequenceField
from streambatch.fields.binding import reading
from streambatch.fields.derived import Derived


def _end_to_end(time_axis: int, *clips: AnyArray) -> AnyArray:
    held = [clip for clip in clips if clip.shape[time_axis]] or [clips[0]]
    return np.concatenate(held, axis=time_axis)


@dataclass(frozen=True)
class _Sum:
    """Of some lengths, each taken as at most `most`."""

    names: tuple[str, ...] = ()
    most: int = 2**62

    def __call__(self, table: Mapping[str, Any]) -> Any:
        return sum(np.minimum(table[name], self.most) for name in self.names)


def _sizes(*lens: int) -> AnyArray:
    return np.array([length for length in lens if length], np.int64)


class Clips(Derived):
    """Gives each example's clips end to end, so limits count them together. `<name>_sizes` has the length of each.

    Args:
        field: How to read one clip. Its stored name is that of the list, whose clips are `NAME_0`, `NAME_1` and so on.
        most: The most clips of an example. A corpus with more is refused.
        pad_value, pad_side, pad_to, pad_multiple: What fills the padding, where it goes, a batch's least width, and
            what that width is a multiple of.
        optional: It has no effect here: an example may have no clip.
    """

    batch_options = (*SequenceField.batch_options, "most")

    def __init__(self, field: SequenceField, most: int, **options: Unpack[PadOptions]) -> None:
        if not isinstance(field, SequenceField) or not field.stored or field.partner is not None:
            raise OptionError("sb.Clips needs a field with the list's stored name, as in sb.Audio('clips').")
        self.most = whole("most", most)
        self.excess = f"{field.stored}_{self.most}"
        optional = copy.copy(field)
        optional.optional = True
        join = partial(_end_to_end, -1 if field.channels_first else 0)
        clips = [reading(optional, f"{field.stored}_{place}") for place in range(self.most)]
        super().__init__(join, clips, length=_Sum(), **options)  # `with_names` tells what it sums.
        self.channels_first = field.channels_first
        if options.get("pad_value") is None:
            self.pad_value = field.pad_value

    @property
    def _lens(self) -> tuple[str, ...]:
        return tuple(f"{name}_lens" for name in self.takes)

    def with_names(self, takes: Sequence[str], like: str | None) -> Self:
        field = super().with_names(takes, like)
        field.bound = _Sum(field._lens)
        return field

    def companions(self, name: str) -> dict[str, Field]:
        return {f"{name}_sizes": Derived(_sizes, self._lens, length=_Sum(self._lens, most=1))}
