"""Text as token ids."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import OptionError
from streambatch.fields.base import Form, Ref, SequenceField
from streambatch.fields.casting import cast
from streambatch.fields.values import as_text
from streambatch.formats.shard import Column
from streambatch.plan.rows import Axis


class Tokens(SequenceField):
    """Gives padded int64 ids. `tokenizer` has an `encode` method or is a function, from a str to a list of ids.

    Token counts are cached, so limits and `where` can use them, for as long as the tokenizer gives the same ids for a
    sample of the corpus. Raising `version` has them counted again in any case.
    """

    family = "tokens"
    reads = ("text", "number", "json", "value", "bytes")

    def __init__(self, stored: Any = None, tokenizer: Any = None, *, version: int = 0, **options: Any) -> None:
        if tokenizer is None and not isinstance(stored, str):
            stored, tokenizer = None, stored
        if isinstance(tokenizer, str) or not callable(getattr(tokenizer, "encode", tokenizer)):
            raise OptionError("sb.Tokens needs a tokenizer: a function from text to ids, or an object with encode().")
        super().__init__(stored, **options)
        self.tokenizer = tokenizer
        self.version = version

    @property
    def runs_own_code(self) -> bool:
        return True

    def sample_output(self, ref: Ref) -> object:
        return self.load(ref).tolist()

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
        return cast(ids, np.dtype(np.int64))

    def output(self, form: Form) -> Form:
        return Form("", "<i8")

    def axis(self, name: str, output: Form) -> Axis:
        return replace(super().axis(name, output), timed=False)
