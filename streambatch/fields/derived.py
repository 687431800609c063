"""Sequences that are computed from a row's other values."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike

from streambatch.arrays import AnyArray
from streambatch.errors import Error, ExampleError, OptionError
from streambatch.fields.array import DType, parse_dtype
from streambatch.fields.base import Field, PadOptions, SequenceField
from streambatch.fields.casting import cast
from streambatch.formats.refs import Form
from streambatch.plan.rows import Axis

Length = int | Callable[[Mapping[str, np.ndarray]], ArrayLike]

_WIDTH_OPTIONS = ("pad_to", "pad_multiple")


@dataclass(frozen=True)
class _Constant:
    frames: int

    def __call__(self, _table: object) -> int:
        return self.frames


class Derived(SequenceField):
    """A sequence that a function computes from other values. It is planned, capped, padded and packed as any other.

    It is made after the waveform transforms, and before those of features. With neither `length` nor `like`, the
    function runs once over the corpus, and its lengths are cached for as long as it gives the same on a sample.

    Args:
        function: Gets one row's inputs, in order, and returns numbers with time first, or as its `like` has it.
        inputs: Each is a field object, which need not be in the batch, or the name of a field, a stored column, a tag,
            `<name>_lens` or `key`.
        length: The most frames of a row: a number, or a function of the table of planned `<name>_lens`.
        like: A field or input whose time it covers, frame for frame and laid out alike, or at another `rate`.
        random: Whether the function takes `rng=`, which depends on seed, epoch and row alone.
        version: Raising it has the lengths measured again.
        rate: Frames a second.
        dtype: The type of the tensor. By default, what the function gives.
        pad_value, pad_side, pad_to, pad_multiple: What fills the padding, where it goes, a batch's least width, and
            what that width is a multiple of.
        optional: It has no effect here: a function with nothing to give returns no frames.
    """

    inputs = replace(SequenceField.inputs, family="derived")
    batch_options = (*SequenceField.batch_options, "bound", "like", "rate", "dtype")

    def __init__(
        self,
        function: Callable[..., ArrayLike],
        inputs: Sequence[str | Field] | str | Field,
        *,
        length: Length | None = None,
        like: str | Field | None = None,
        random: bool = False,
        version: int = 0,
        rate: float | None = None,
        dtype: DType | None = None,
        **options: Unpack[PadOptions],
    ) -> None:
        super().__init__(rate=rate, **options)
        self.function = function
        self.takes: tuple[Any, ...] = tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)
        self.bound = length if length is None or callable(length) else _Constant(length)
        self.like: Any = like
        self.random = random
        self.version = version
        self.dtype = parse_dtype(dtype)
        if not callable(function):
            raise OptionError(f"sb.Derived needs a function, and then its inputs, but got {function!r:.60}.")
        if not all(isinstance(own, str | Field) for own in [*self.takes, like or ""]):
            raise OptionError(f"The inputs of sb.Derived and its like= are names or fields, not {inputs!r:.80}.")
        if length is not None and like is not None:
            raise OptionError("Give sb.Derived length= or like=, not both.")
        if random and self.is_measured:
            raise OptionError("A random function cannot be measured ahead. Give sb.Derived length= or like=.")

    def __repr__(self) -> str:
        return f"Derived({getattr(self.function, '__name__', type(self.function).__name__)}, {list(self.takes)})"

    @property
    def is_measured(self) -> bool:
        return self.bound is None and self.like is None

    @property
    def thread_safe(self) -> bool:
        return False

    def with_names(self, takes: Sequence[str], like: str | None) -> Self:
        """With these names for its inputs and its model."""
        field = copy.copy(self)
        field.takes = tuple(takes)
        field.like = like
        return field

    def companions(self, name: str) -> dict[str, Field]:
        """Further fields that it adds to the batch, if it is called `name`."""
        return {}

    def shaped_like(self, model: SequenceField) -> Self:
        """With the layout of the field that it is `like`, as far as it has none of its own."""
        field = copy.copy(self)
        shared = ["pad_side"]
        if self.rate is None:
            shared += _WIDTH_OPTIONS
            field.channels_first = model.channels_first
        for option in set(shared) - self._given:
            setattr(field, option, getattr(model, option))
        return field

    def axis(self, name: str, output: Form) -> Axis:
        return replace(super().axis(name, output), timed=bool(output.rate), like=self.like, bound=self.bound)

    def compute(self, arguments: Sequence[Any], rng: np.random.Generator | None = None) -> AnyArray:
        """One row, with time first."""
        try:
            result = self.function(*arguments, rng=rng) if self.random else self.function(*arguments)
            array = np.asarray(result)
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise Error(f"{self} failed with {error!r}. To reject an example, raise sb.ExampleError.") from error
        if not isinstance(result, list) and not any(result is own for own in arguments):
            array = array.copy()  # The function may use that memory again.
        if not array.ndim or array.dtype.kind not in "biufc":
            raise OptionError(f"{self} must give a list or array of numbers, but gave {result!r:.80}.")
        if isinstance(result, list | tuple) and not result:  # NumPy takes it for floats, but it is mostly ids.
            array = array.astype(np.int64)
        if self.dtype is not None:
            try:
                array = cast(array, self.dtype)
            except ExampleError as error:
                raise ExampleError(f"{self}: {error}") from None
        return array.T if self.channels_first else array
