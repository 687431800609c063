"""Holds what transforms and derived fields give to one form, so that no batch differs from another in it.

Nothing tells that form before a user's code has run, so the first row settles it, and a row that differs is refused.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.errors import OptionError
from streambatch.fields.base import described
from streambatch.fields.entries import ABSENT, OTHER, EntryType, form_of
from streambatch.formats.refs import Form

_AS_STORED = Form("as stored")
_SEQUENCE = "sequence"
_WORDS = {OTHER: "no number", _AS_STORED: "of its stored type"}


class _Settled(NamedTuple):
    form: Form
    key: str  # Of the row that settled it.


class _Entries(NamedTuple):
    names: frozenset[str]
    sequences: frozenset[str]
    key: str  # Of the row that settled them.


def _in_words(form: Form) -> str:
    if form.codec == _SEQUENCE:
        return f"a sequence of {described(form)}"
    return _WORDS.get(form) or np.dtype(form.dtype).name + (f" of shape {form.shape}" if form.shape else "")


def is_sequence(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind in "biufc"


class Forms:
    """Those that one process has met. Its threads share them, and workers inherit them."""

    def __init__(self) -> None:
        self._settled: dict[Hashable, _Settled] = {}
        self._sides: dict[str, str] = {}
        self._entries: dict[str, _Entries] = {}  # A dict, since `setdefault` is atomic.

    def _hold(self, name: str, variant: Hashable, form: Form, key: str) -> None:
        first = self._settled.setdefault((name, variant), _Settled(form, key))
        if form != first.form:
            raise _differs(name, form, first)

    def frame(self, name: str, stored: Form) -> Form | None:
        """Of a sequence that is stored so, if a row has settled it."""
        found = self._settled.get((name, stored))
        return found and replace(found.form, codec="")

    def sequence(self, name: str, stored: Form, frames: AnyArray, key: str) -> AnyArray:
        """One row of a sequence, with time first, as the batch will hold it."""
        if frames.dtype == np.float64 and stored.dtype == "<f4":  # NumPy and SciPy widen at every turn.
            frames = frames.astype(np.float32)
        if len(frames):
            self._hold(name, stored, Form(_SEQUENCE, frames.dtype.str, frames.shape[1:]), key)
        elif settled := self.frame(name, stored):
            frames = np.zeros((0, *settled.shape), settled.dtype)
        return frames

    def batch(self, name: str, stored: Form, rows: list[AnyArray], key: str) -> None:
        """All rows of a sequence. Empty ones settle its form only if a whole batch of them is the first."""
        if not any(map(len, rows)) and not self.frame(name, stored):
            self._hold(name, stored, Form(_SEQUENCE, rows[0].dtype.str, rows[0].shape[1:]), key)

    def side(self, name: str, found: str) -> str:
        """Where an added sequence is padded: on the side that was `found` for it first."""
        return self._sides.setdefault(name, found)

    def value(self, name: str, value: Any, entry: EntryType | None, key: str, *, is_unchanged: bool) -> None:
        """One row of an entry that has no time axis. `entry` is the type of what is stored under that name."""
        is_as_stored = is_unchanged or (entry is not None and entry.has_form_of(value))
        form = _AS_STORED if is_as_stored else form_of(value)
        self._hold(name, None, OTHER if form == ABSENT else form, key)

    def names(self, names: frozenset[str], sequences: frozenset[str], key: str) -> None:
        """A row's entries that are no sequence fields, and those of them that are added sequences."""
        first = self._entries.setdefault("first", _Entries(names, sequences, key))
        if names != first.names:
            name = min(names ^ first.names)
            having, lacking = (key, first.key) if name in names else (first.key, key)
            raise OptionError(
                f"the transforms set {name!r} for {having!r}, but not for {lacking!r}. Every batch has the same "
                "entries, so set it for every row of every source."
            )
        if sequences != first.sequences:
            raise OptionError(
                f"{min(sequences ^ first.sequences)!r} is an array for only one of {key!r} and {first.key!r}. "
                "Every batch has the same types, so give an empty array where there is nothing."
            )


def _differs(name: str, form: Form, first: _Settled) -> OptionError:
    return OptionError(
        f"{name!r} is {_in_words(form)}, but for {first.key!r} it is {_in_words(first.form)}. Every batch has the same "
        "types, so make that alike in all rows: 0.0 for 0, astype, or np.zeros((0, ...), dtype) for no frames."
    )
