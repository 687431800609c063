"""Text as token ids."""

import contextlib
import inspect
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from types import ModuleType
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


def _traits(thing: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """What tells one tokenizer from another: its code and what that uses, or else its pickled state."""
    inner: dict[str, Any] = {}
    if code := getattr(thing, "__code__", None):
        codes = [code, *(own for own in code.co_consts if hasattr(own, "co_code"))]
        yield (
            path,
            digest(
                [(own.co_code, own.co_names, [c for c in own.co_consts if not hasattr(c, "co_code")]) for own in codes]
            ),
        )
        used = [
            getattr(thing, "__self__", None),
            *(thing.__defaults__ or ()),
            *(cell.cell_contents for cell in thing.__closure__ or ()),
        ]
        inner = {str(at): item for at, item in enumerate(used)} | {
            name: thing.__globals__.get(name) for own in codes for name in own.co_names
        }
    elif isinstance(thing, set | frozenset):
        yield path, digest(sorted(map(repr, thing)))
    elif (
        getattr(thing, "__dict__", None)
        and inspect.getattr_static(type(thing), "__getstate__") is object.__getstate__
        and not isinstance(thing, type | ModuleType | dict)
    ):
        inner = {"call": getattr(type(thing), "encode", None) or type(thing).__call__, **vars(thing)}
    else:
        with contextlib.suppress(Exception):
            yield path, digest(pickle.dumps(thing))
    for name, item in inner.items() if path.count(".") < 3 else ():
        yield from _traits(item, f"{path}.{name}")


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

        before, answers = set(_traits(self.tokenizer)), [attempt(text) for text in _PROBES]
        # What changes with use, such as a cache or a counter, says nothing about the ids.
        return digest(self._version, sorted(before & set(_traits(self.tokenizer))), answers)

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
