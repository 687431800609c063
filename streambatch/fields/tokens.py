"""Text as token ids."""

import pickle
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from streambatch.errors import OptionError
from streambatch.fields.base import Form, SequenceField
from streambatch.fields.values import as_text
from streambatch.plan.integers import Ints
from streambatch.plan.rows import Axis
from streambatch.shards.shard import Column
from streambatch.shards.storage import digest

_PROBES = ("", "a", "The quick brown fox, 42 times!", "HE HOPED THERE WOULD BE STEW", "zero one two", "größe 日本語  é")


def _traits(thing: Any, depth: int = 0) -> Any:
    """What tells one tokenizer from another: its code and what that uses, or else its pickled state."""
    if code := getattr(thing, "__code__", None):
        used = [getattr(thing, "__self__", None), *(thing.__defaults__ or ())]
        used += [cell.cell_contents for cell in thing.__closure__ or ()]
        codes = [code, *(inner for inner in code.co_consts if hasattr(inner, "co_code"))]
        used += [thing.__globals__.get(name) for inner in codes for name in inner.co_names]
        text = [
            (inner.co_code, inner.co_names, [c for c in inner.co_consts if not hasattr(c, "co_code")])
            for inner in codes
        ]
        return text, [_traits(item, depth + 1) for item in used] if depth < 3 else None
    if isinstance(thing, set | frozenset):
        return sorted(map(repr, thing))
    try:
        return digest(pickle.dumps(thing))
    except Exception:
        return type(thing).__qualname__


class Tokens(SequenceField):
    """Gives padded int64 ids. `tokenizer` has an `encode` method or is a function, from a str to a list of ids.

    Token counts are cached per tokenizer, so limits and `where` can use them.
    """

    reads = ("text", "number", "json", "value", "bytes")

    def __init__(self, stored: Any = None, tokenizer: Any = None, *, version: int = 0, **options: Any) -> None:
        if tokenizer is None and not isinstance(stored, str):
            stored, tokenizer = None, stored
        if isinstance(tokenizer, str) or not callable(getattr(tokenizer, "encode", tokenizer)):
            raise OptionError("sb.Tokens needs a tokenizer: a function from text to ids, or an object with encode().")
        super().__init__(stored, **options)
        self.tokenizer, self._version = tokenizer, version

    @cached_property
    def _fingerprint(self) -> str:
        def attempt(text: str) -> Any:
            try:
                return self.decode(text).tolist()
            except Exception as error:  # A small vocabulary may well refuse these texts.
                return type(error).__name__

        traits = _traits(self.tokenizer)
        return digest(self._version, traits, [attempt(text) for text in _PROBES])

    @property
    def part(self) -> str:
        return f"tokens:{self.stored}:{self._fingerprint}"

    @property
    def thread_safe(self) -> bool:
        return False

    def in_index(self, column: Column) -> bool:
        return True

    def decode(self, data: Any) -> Ints:
        ids = getattr(self.tokenizer, "encode", self.tokenizer)(as_text(data))
        ids = np.asarray(ids["input_ids"] if isinstance(ids, Mapping) else getattr(ids, "ids", ids))
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise OptionError(f"The tokenizer must give a list of integer ids, but gave {ids!r:.80} for {data!r:.60}.")
        return ids.astype(np.int64, copy=False)

    def output(self, form: Form) -> Form:
        return Form("", "<i8")

    def axis(self, name: str, output: Form) -> Axis:
        return replace(super().axis(name, output), timed=False)
