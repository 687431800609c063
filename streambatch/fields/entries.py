"""The type of a batch's entry that has no time axis. It is settled for all examples, so no batch differs."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from streambatch.errors import ExampleError, OptionError
from streambatch.fields.casting import cast
from streambatch.formats.refs import Form

# What a value is like, beside numbers and arrays, whose Form has their type and whole shape.
ABSENT = Form("absent")
OTHER = Form("other")
NO_NUMBER = Form("no number")  # Text such as `007`, in a member where numbers are usual.

_INT64_END = 2**63
_EXACT_INTEGERS = np.float64(2**53)  # In float64.
_SCALARS = {bool: Form("", "|b1"), int: Form("", "<i8"), float: Form("", "<f8")}


def form_of(value: Any, *, lists: bool = False) -> Form:
    """With `lists`, a list of numbers counts as an array."""
    if value is None:
        return ABSENT
    if type(value) is int and not -_INT64_END <= value < _INT64_END:
        return OTHER
    if type(value) in _SCALARS:
        return _SCALARS[type(value)]
    if lists and isinstance(value, list | tuple):
        try:
            value = np.array(value)
        except ValueError:  # It is ragged.
            return OTHER
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return Form("", value.dtype.newbyteorder("=").str, value.shape)
    return OTHER


@dataclass(frozen=True)
class EntryType:
    """`forms` are those of all its values, and `dtype` is the user's choice."""

    forms: frozenset[Form]
    dtype: np.dtype[Any] | None = None

    @staticmethod
    def of(values: Collection[Any], dtype: np.dtype[Any] | None = None) -> "EntryType":
        return EntryType(frozenset(form_of(value, lists=dtype is not None) for value in values), dtype)

    @cached_property
    def stacks(self) -> bool:
        """Whether it is one array, and not a list."""
        return len({form.shape for form in self.forms}) == 1 and all(form.dtype for form in self.forms)

    @cached_property
    def _stacked_dtype(self) -> np.dtype[Any]:
        return self.dtype or np.result_type(*(form.dtype for form in self.forms))

    def has_form_of(self, value: Any) -> bool:
        return form_of(value, lists=self.dtype is not None) in self.forms

    def takes_as_they_are(self, values: list[Any]) -> bool:
        """Whether these values need not go through `value` one by one, which is far slower."""
        if self.dtype is None and (len(self.forms) == 1 or not self.stacks):
            return NO_NUMBER not in self.forms
        if not self.stacks or any(value is None for value in values):
            return False
        stacked = np.array(values)
        try:
            cast(stacked, self._stacked_dtype)
        except ExampleError:
            return False
        return not (np.abs(stacked) >= _EXACT_INTEGERS).any()  # Stacking may itself have rounded those.

    def value(self, value: Any) -> Any:
        """One value as the entry holds it. Raises ExampleError if that would change it."""
        if NO_NUMBER in self.forms and self.dtype is None:
            return str(value) if type(value) is int else value
        if form_of(value, lists=True).dtype:
            converted = cast(np.asarray(value), self._stacked_dtype)
            return converted if converted.ndim else converted.item()
        return value

    def collate(self, values: list[Any]) -> Any:
        """The entry for values that went through `value`."""
        return np.array(values, self._stacked_dtype) if self.stacks else values

    def refuse_other(self, name: str, form: Form, example: str) -> None:
        """A stream settles its entries on its first examples, so a later one may not fit."""
        wider = EntryType(self.forms | {form}, self.dtype)
        if self.stacks and not (wider.stacks and wider._stacked_dtype == self._stacked_dtype):
            found = f"{np.dtype(form.dtype).name} of shape {form.shape}" if form.dtype else "missing or no number"
            raise OptionError(
                f"{example}: {name!r} is {found}, but the start of the stream made it a tensor of "
                f"{self._stacked_dtype.name}. Give sb.Value a default= or dtype=, use sb.Array for lists of any "
                "length, or read shards with an index."
            )


def stack_values(values: list[Any], dtype: np.dtype[Any] | None = None) -> Any:
    """For values that nothing was known of beforehand: one array if they make one, else the list."""
    entry = EntryType.of(values, dtype)
    if not entry.stacks:
        return values
    if not entry.takes_as_they_are(values):
        values = [entry.value(value) for value in values]
    return entry.collate(values)
