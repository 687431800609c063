"""Settles whether a file with a value on each line holds numbers, lists of numbers or text."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from streambatch.formats.tables import Numbers, number_in

_NUMBER = r"[-+]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?+\d++)?+|-?(?:nan|inf)"
_NUMBERS = rf"\s*+(?:(?:{_NUMBER})(?:\s++|(?=\]|$)))*+"
_VECTOR = re.compile(rf"{_NUMBERS}|\[{_NUMBERS}\]")
_WHOLE = re.compile(r"[\d\s+-]*")


class ValueType(NamedTuple):
    name: str  # For messages.
    parse: Callable[[str], Any]


def _vector(text: str) -> list[int] | list[float]:
    inner = text.strip("[]")
    return list(map(int, inner.split())) if _WHOLE.fullmatch(inner) else list(map(float, inner.split()))


AS_TEXT = ValueType("text", str)


def reading_of(values: Iterable[str], *, has_list: bool = False) -> ValueType:
    """With `has_list`, a single number is a list too."""
    numbers = Numbers(" ")
    are_vectors = True
    for value in values:
        numbers.learn({"": value})
        are_vectors = are_vectors and _VECTOR.fullmatch(value) is not None
        has_list = has_list or value.startswith("[") or len(value.split(maxsplit=1)) > 1
        if has_list and not are_vectors:
            return AS_TEXT
    if has_list:
        return ValueType("lists of numbers", _vector)
    return ValueType("numbers", number_in) if numbers.columns() else AS_TEXT
