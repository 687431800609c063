"""The errors streambatch raises. Each is built from one string, so it survives a DataLoader worker."""

import difflib
import importlib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any


class Error(Exception):
    """Base of every error that streambatch raises."""


class OptionError(Error, ValueError):
    """An option is missing, misspelt or at odds with the data."""


class NoColumnError(OptionError, KeyError):
    """The table that `where` sees lacks a column. As a KeyError, it makes `in` and `get` work."""

    __str__ = OptionError.__str__


class ExampleError(Error):
    """One example cannot be read. This is the only kind that `on_error="skip"` skips."""


class ShardError(Error):
    """A shard or its index is missing, cut, changed or unreachable."""


class StaleLengthError(ShardError):
    """A user's decoder or tokenizer gave another length than the one that was planned with."""


class MissingExtraError(Error, ImportError):
    """A feature needs a package that is not installed."""


def need(module: str, extra: str) -> Any:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs the package '{module.partition('.')[0]}' ({error}). Install streambatch's '{extra}' extra: "
            f"pip install '.[{extra}]' in its checkout."
        ) from error


def choices(wrong: object, names: Iterable[str]) -> str:
    """The end of a message about a misspelt name: the nearest real one, then all of them."""
    names = list(names)
    near = difflib.get_close_matches(str(wrong), names, n=1)
    listed = ", ".join(map(repr, names[:40])) + (", ..." if len(names) > 40 else "")
    return (f"Did you mean {near[0]!r}? " if near else "") + f"Choose from: {listed or 'nothing'}."


def one_of(option: str, value: object, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise OptionError(f"{option}={value!r} is not known. {choices(value, allowed)}")


def whole(option: str, value: Any, least: int = 1) -> int:
    """`value` as an int. Floats such as 8e6 pass, since people write budgets that way."""
    number: Any = value if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not least <= number < 2**63 or number % 1:
        raise OptionError(f"{option} must be a whole number of at least {least}, not {value!r}.")
    return int(number)


def positive(option: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < float("inf"):
        raise OptionError(f"{option} must be a number above 0, not {value!r}.")
    return float(value)


def finite(option: str, value: Any, least: float = -math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise OptionError(f"{option} must be a number, not {value!r}.")
    if float(value) < least:
        raise OptionError(f"{option} must be at least {least:g}, not {value!r}.")
    return float(value)


def fraction(option: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise OptionError(f"{option} must lie between 0 and 1, not {value!r}.")
    return float(value)
