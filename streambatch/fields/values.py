"""Fields with no time axis: text, scalars, fixed shapes, JSON and plain bytes."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from streambatch.arrays import Ints
from streambatch.errors import ExampleError
from streambatch.fields.array import array_or_bytes, is_npy, npy_header, parse_dtype
from streambatch.fields.base import RAW, Field, Form, part_forms, part_values
from streambatch.fields.entries import NO_NUMBER, OTHER, form_of, stack_values
from streambatch.formats.parquet.columns import bytes_of
from streambatch.formats.part import Part
from streambatch.formats.shard import SMALL_KINDS, Column, parse_text
from streambatch.storage.files import Blob

_NUMBER = re.compile(r"\s*[-+]?[0-9]{1,18}\s*")


def _numbered(forms: Iterable[Form]) -> tuple[Ints, list[Form]]:
    distinct: dict[Form, int] = {}
    return np.array([distinct.setdefault(form, len(distinct)) for form in forms], np.int64), list(distinct)


class Bytes(Field):
    """Gives a list of the stored bytes, untouched."""

    def __init__(self, stored: str | None = None, *, optional: bool = True) -> None:
        super().__init__(stored, optional=optional)


class Value(Field):
    """Gives a tensor if every example has a number, or an array of one shape, and else a list.

    A missing value is `default`. With a `dtype`, lists of numbers count as arrays, and digits as numbers.
    """

    family = "value"
    batch_options = ("dtype",)
    takes_ragged_lists = True

    def __init__(
        self, stored: str | None = None, *, dtype: Any = None, default: Any = None, optional: bool = True
    ) -> None:
        super().__init__(stored, optional=optional)
        self.dtype, self.default = parse_dtype(dtype), default

    @property
    def signature(self) -> str:
        return f"{super().signature}:{self.settles_entry}:{self.dtype is None}"

    def in_index(self, column: Column) -> bool:
        return column.kind in SMALL_KINDS

    def measure(self, data: Any) -> tuple[int, Form, int]:
        if not isinstance(data, Blob) or not is_npy(data.read(0, 8)):
            return super().measure(data)
        shape, dtype, _, _ = npy_header(data)
        return 0, Form("npy", dtype.newbyteorder("=").str, shape), 0

    def decode(self, data: Any) -> Any:
        if isinstance(data, str) and self.dtype is not None and _NUMBER.fullmatch(data):
            return int(data)
        return array_or_bytes(data) if isinstance(data, bytes) else data

    def collate(self, values: list[Any]) -> Any:
        return stack_values(values, self.dtype)

    @property
    def settles_entry(self) -> bool:
        return self.builtin_class is Value and not self.overrides("decode", "collate")

    def _small_form(self, value: Any, kind: str | None) -> Form:
        value = self.decode(value) if isinstance(value, str) else value
        if isinstance(value, str) and kind == "number":
            return NO_NUMBER
        return form_of(value, lists=self.dtype is not None)

    def _telling_rows(self, part: Part) -> Ints:
        """The rows whose values must be looked at. Text and nested data are known by their type or first byte."""
        column = part["value"]
        rows = np.flatnonzero(part["form"] >= 0)
        if self.dtype is not None or part.meta.get("kind") == "number":
            return rows
        if not part.meta["json"]:
            numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
            return rows if numeric or pa.types.is_boolean(column.type) else rows[:0]
        data, edges = bytes_of(column)
        first = np.frombuffer(data, np.uint8)[edges[rows]]
        return np.asarray(rows[~np.isin(first, list(b'{["'))])

    def _small_forms(self, part: Part) -> tuple[Ints, list[Form]]:
        rows = self._telling_rows(part)
        values = part_values(part, rows)
        kinds = set(map(type, values))
        if kinds in ({int}, {float}, {bool}) and form_of(min(values)) == form_of(max(values)) != OTHER:
            values = values[:1]  # They are all alike.
        number, forms = _numbered(self._small_form(value, part.meta.get("kind")) for value in values)
        numbers = np.full(len(part["form"]), len(forms))
        numbers[rows] = number
        return numbers, [*forms, OTHER]

    def entry_forms(self, part: Part) -> tuple[Ints, list[Form]]:
        if "value" in part.columns:
            return self._small_forms(part)
        stored = part_forms(part)

        def whole(number: int, length: int) -> Form:
            if number < 0 or not stored[number].dtype:
                return OTHER
            form = stored[number]
            return Form("", form.dtype, (length, *form.shape) if form.codec == RAW else form.shape)

        return _numbered(map(whole, part["form"].tolist(), part["length"].tolist()))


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
        return values
