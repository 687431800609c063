"""Text as token ids."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol, Unpack

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import OptionError
from streambatch.fields.base import Inputs, PadOptions, SequenceField
from streambatch.fields.casting import cast
from streambatch.fields.values import TEXT_KINDS, as_text
from streambatch.formats.refs import Form
from streambatch.plan.rows import Axis


class Encoder(Protocol):
    def encode(self, text: str, /) -> object: ...


Tokenizer = Encoder | Callable[[str], object]


class Tokens(SequenceField):
    """Gives padded int64 ids.

    Token counts are cached, so limits and `where` can use them, for as long as the tokenizer gives the same ids for a
    sample of the corpus.

    Args:
        stored: A tar member, a column, or a path in JSON or a struct. By default, the field's name in the batch.
            The tokenizer may stand in its place.
        tokenizer: A function from a str to a list of ids, or an object with such an `encode`. It must be repeatable.
        version: Raising it has the tokens counted again.
        rate: Tokens a second, where they have one. They are then chunked, cropped and packed in step with audio.
        pad_value, pad_side, pad_to, pad_multiple: What fills the padding, where it goes, a batch's least width, and
            what that width is a multiple of.
        optional: Whether an example may lack it, and then has length 0.
    """

    inputs = Inputs(family="tokens", kinds=TEXT_KINDS, copied=TEXT_KINDS)

    def __init__(
        self,
        stored: str | Tokenizer | None = None,
        tokenizer: Tokenizer | None = None,
        *,
        version: int = 0,
        rate: float | None = None,
        **options: Unpack[PadOptions],
    ) -> None:
        if not isinstance(stored, str):
            tokenizer = stored if tokenizer is None else tokenizer
            stored = None
        if isinstance(tokenizer, str) or not callable(getattr(tokenizer, "encode", tokenizer)):
            raise OptionError("sb.Tokens needs a tokenizer: a function from text to ids, or an object with encode().")
        super().__init__(stored, rate=rate, **options)
        self.tokenizer: Any = tokenizer
        self.version = version

    @property
    def runs_own_code(self) -> bool:
        return True

    @property
    def thread_safe(self) -> bool:
        return False

    def decode(self, data: Any) -> Ints:
        encode = getattr(self.tokenizer, "encode", self.tokenizer)
        encoded = encode(as_text(data))
        if isinstance(encoded, Mapping):  # From transformers.
            encoded = encoded["input_ids"]
        ids = np.asarray(getattr(encoded, "ids", encoded))  # From tokenizers.
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise OptionError(f"The tokenizer must give a list of integer ids, but gave {ids!r:.80} for {data!r:.60}.")
        return cast(ids, np.dtype(np.int64))

    def output(self, form: Form) -> Form:
        return Form("", "<i8", rate=self.rate or 0)

    def axis(self, name: str, output: Form) -> Axis:
        return replace(super().axis(name, output), rate=self.rate, timed=self.rate is not None)
