"""Fields with no time axis: text, scalars, fixed shapes, JSON and plain bytes."""

from typing import Any

import numpy as np

from streambatch.errors import ExampleError
from streambatch.fields.array import array_or_bytes, parse_dtype
from streambatch.fields.base import Field
from streambatch.shards.part import Part
from streambatch.shards.shard import Column, Shard, parse_text


def stack_values(values: list[Any], dtype: np.dtype[Any] | None = None) -> Any:
    """Numbers, or arrays of one shape, as one array. Anything else stays a list."""
    kinds = set(map(type, values))
    if (
        kinds <= {int, float, bool}
        or dtype is not None
        or all(issubclass(kind, np.ndarray | np.generic) for kind in kinds)
    ):
        try:
            array = np.array(values)
        except ValueError:  # Their shapes differ.
            return values
        if array.dtype.kind in "biufc":
            return array.astype(dtype or array.dtype, copy=False)
    return values


class Bytes(Field):
    """Gives a list of the stored bytes, untouched."""

    def __init__(self, stored: str | None = None, *, optional: bool = True) -> None:
        super().__init__(stored, optional=optional)


class Value(Field):
    """Gives a tensor of scalars or fixed shapes, or a list of anything else. A missing value is `default`."""

    def __init__(
        self, stored: str | None = None, *, dtype: Any = None, default: Any = None, optional: bool = True
    ) -> None:
        super().__init__(stored, optional=optional)
        self.dtype, self.default = parse_dtype(dtype), default

    @property
    def part(self) -> str:
        return f"value:{self.stored}"

    def in_index(self, column: Column) -> bool:
        return column.kind in ("text", "number", "json", "value")

    def build(self, shard: Shard, base: Part, column: Column | None) -> Part:
        part = super().build(shard, base, column)
        if column and column.kind == "lists" and part.meta["errors"]:  # Ragged lists are values too.
            return self._from_values(shard.values(base, column))
        return part

    def decode(self, data: Any) -> Any:
        return array_or_bytes(data) if isinstance(data, bytes) else data

    def collate(self, values: list[Any]) -> Any:
        return stack_values([self.default if value is None else value for value in values], self.dtype)


def as_text(data: Any) -> str:
    if isinstance(data, list | dict | np.ndarray):
        raise ExampleError(f"it is {data!r:.60}, not text. Name a path inside it, as in 'json:text', or use sb.Value.")
    return parse_text(data).rstrip("\r\n") if isinstance(data, bytes) else str(data)


class Text(Value):
    """Gives a list of str. A missing text is `default`, or with `optional=False` an error."""

    reads = ("text", "number", "json", "value", "bytes")

    def __init__(self, stored: str | None = None, *, default: str | None = None, optional: bool = True) -> None:
        super().__init__(stored, default=default, optional=optional)

    def decode(self, data: Any) -> str:
        return as_text(data)

    def collate(self, values: list[Any]) -> Any:
        return [self.default if value is None else value for value in values]
