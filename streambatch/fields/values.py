"""Fields with no time axis: text, scalars, fixed shapes, JSON and plain bytes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import ExampleError
from streambatch.fields.array import DType, array_or_bytes, is_npy, npy_header, parse_dtype
from streambatch.fields.base import Field, Inputs
from streambatch.fields.entries import NO_NUMBER, OTHER, form_of, stack_values
from streambatch.fields.subclasses import builtin_class, overrides
from streambatch.formats.kinds import SMALL_KINDS, Kind
from streambatch.formats.parquet.columns import bytes_of
from streambatch.formats.refs import RAW, Copies, Form, Measure, Refs
from streambatch.formats.small import parse_text
from streambatch.storage.files import Blob

Default = float | str | Sequence[object] | Mapping[str, object] | np.ndarray | None

TEXT_KINDS: tuple[Kind, ...] = (*SMALL_KINDS, "bytes")

_NUMBER = re.compile(r"\s*[-+]?[0-9]{1,18}\s*")
_NO_NUMBER_STARTS = list(b'{["')  # In JSON.


def _numbered(forms: Iterable[Form]) -> tuple[Ints, list[Form]]:
    distinct: dict[Form, int] = {}
    return np.array([distinct.setdefault(form, len(distinct)) for form in forms], np.int64), list(distinct)


class Bytes(Field):
    """Gives a list of the stored bytes, untouched.

    Args:
        stored: A tar member, a column, or a path in JSON or a struct. By default, the field's name in the batch.
        optional: Whether an example may lack it, and then has None.
    """

    def __init__(self, stored: str | None = None, *, optional: bool = True) -> None:
        super().__init__(stored, optional=optional)


class Value(Field):
    """Gives a tensor if every example has a number, or an array of one shape, and else a list.

    Args:
        stored: A tar member, a column, or a path in JSON or a struct. By default, the field's name in the batch.
        dtype: The type of the tensor. With one, lists of numbers count as arrays, and digits as numbers.
        default: Stands for a missing value.
        optional: Whether an example may lack it.
    """

    inputs = Inputs(family="value", copied=SMALL_KINDS, ragged=True)
    batch_options = ("dtype",)

    def __init__(
        self, stored: str | None = None, *, dtype: DType | None = None, default: Default = None, optional: bool = True
    ) -> None:
        super().__init__(stored, optional=optional)
        self.dtype = parse_dtype(dtype)
        self.default = default

    @property
    def signature(self) -> str:
        return f"{super().signature}:{self.settles_entry}:{self.dtype is None}"

    def measure(self, data: Any) -> Measure:
        if not isinstance(data, Blob) or not is_npy(data.read(0, 8)):
            return super().measure(data)
        header = npy_header(data)
        return Measure(form=Form("npy", header.dtype.newbyteorder("=").str, header.shape))

    def decode(self, data: Any) -> Any:
        if isinstance(data, str) and self.dtype is not None and _NUMBER.fullmatch(data):
            return int(data)
        return array_or_bytes(data) if isinstance(data, bytes) else data

    def collate(self, values: list[Any]) -> Any:
        return stack_values(values, self.dtype)

    @property
    def settles_entry(self) -> bool:
        return builtin_class(self) is Value and not overrides(self, "decode", "collate")

    def _copy_form(self, value: Any, kind: Kind | None) -> Form:
        if isinstance(value, str):
            value = self.decode(value)
        if isinstance(value, str) and kind == "number":
            return NO_NUMBER
        return form_of(value, lists=self.dtype is not None)

    def _telling_rows(self, copies: Copies, rows: Ints) -> Ints:
        """Those of `rows` whose values must be looked at. Text and nested data are known by type or first byte."""
        if self.dtype is not None or copies.kind == "number":
            return rows
        if copies.as_json:
            data, edges = bytes_of(copies.column)
            first = np.frombuffer(data, np.uint8)[edges[rows]]
            return np.asarray(rows[~np.isin(first, _NO_NUMBER_STARTS)])
        return rows if copies.are_numbers else np.zeros(0, np.int64)

    def _copy_forms(self, refs: Refs, copies: Copies) -> tuple[Ints, list[Form]]:
        rows = self._telling_rows(copies, np.flatnonzero(refs.form >= 0))
        values = copies.at(rows)
        types = set(map(type, values))
        if types in ({int}, {float}, {bool}) and form_of(min(values)) == form_of(max(values)) != OTHER:
            values = [values[0]]  # They are all alike.
        number, forms = _numbered(self._copy_form(value, copies.kind) for value in values)
        numbers = np.full(len(refs), len(forms))
        numbers[rows] = number
        return numbers, [*forms, OTHER]

    def entry_forms(self, refs: Refs) -> tuple[Ints, list[Form]]:
        if refs.copies:
            return self._copy_forms(refs, refs.copies)

        def whole(number: int, length: int) -> Form:
            if number < 0 or not refs.forms[number].dtype:
                return OTHER
            form = refs.forms[number]
            return Form("", form.dtype, (length, *form.shape) if form.codec == RAW else form.shape)

        return _numbered(map(whole, refs.form.tolist(), refs.length.tolist()))


def as_text(data: Any) -> str:
    if isinstance(data, list | dict | np.ndarray):
        raise ExampleError(f"it is {data!r:.60}, not text. Name a path inside it, as in 'json:text', or use sb.Value.")
    return parse_text(data).rstrip("\r\n") if isinstance(data, bytes) else str(data)


class Text(Value):
    """Gives a list of str.

    Args:
        stored: A tar member, a column, or a path in JSON or a struct. By default, the field's name in the batch.
        default: Stands for a missing text.
        optional: Whether an example may lack it.
    """

    inputs = replace(Value.inputs, kinds=TEXT_KINDS)

    def __init__(self, stored: str | None = None, *, default: str | None = None, optional: bool = True) -> None:
        super().__init__(stored, default=default, optional=optional)

    def decode(self, data: Any) -> str:
        return as_text(data)

    def collate(self, values: list[Any]) -> Any:
        return values
