"""The two kinds of field, which users may subclass."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self, TypedDict, TypeVar

import numpy as np

from streambatch.arrays import AnyArray, Ints
from streambatch.errors import Error, ExampleError, OptionError, StaleLengthError, one_of, positive, whole
from streambatch.fields.subclasses import is_builtin, overrides
from streambatch.formats.kinds import Kind
from streambatch.formats.listing import Column
from streambatch.formats.refs import RAW, Form, Measure, Ref, Refs
from streambatch.plan.rows import Axis
from streambatch.storage import bounds
from streambatch.storage.files import Blob

T = TypeVar("T")

PadSide = Literal["right", "left", "both"]

_USERS_SEQUENCES = "sequence"  # Their lengths are not in the index, so they can share a family.


def refuse_oversize(length: int, form: Form) -> None:
    size = length * form.frame_bytes
    if not 0 <= length <= bounds.FRAMES or size > bounds.MEMBER_BYTES:
        raise ExampleError(
            f"it declares {length:,} frames and decodes to {size:,} bytes, over the limit of {bounds.FRAMES:,} frames "
            f"or {bounds.MEMBER_BYTES:,} bytes. If that is true, split it."
        )


def guarded(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a decoder. Whatever it raises about the data is a fault of that example."""
    try:
        return function(*arguments)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise ExampleError(f"decoding it failed with {error!r}. Repair it, or set on_error='skip'.") from error


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """What a field reads, and how an index holds that."""

    family: str  # Fields of one family measure a stored value alike, and so share its refs in an index.
    kinds: tuple[Kind, ...] = ()  # The likeliest first. With none, any.
    copied: tuple[Kind, ...] = ("value",)  # The kinds whose values the index copies.
    samples: bool = False  # Whether lists of numbers are audio.
    ragged: bool = False  # Whether lists that are no arrays will do.

    @property
    def likeliest(self) -> Kind | None:
        return self.kinds[0] if self.kinds else None

    def is_copied(self, column: Column) -> bool:
        return bool(column.path) or column.kind in self.copied


class Field:
    """One entry of a batch. Subclass it and write `decode`, and `collate` if a list is not what you want.

    Args:
        stored: A tar member, a column, or a path in JSON or a struct. By default, the field's name in the batch.
        optional: Whether an example may lack it.
    """

    inputs: Inputs = Inputs(family="bytes")
    timed: ClassVar[bool] = False  # Whether its values hold times that must move with the lead.
    batch_options: ClassVar[tuple[str, ...]] = ()  # Those on which all corpora of a mix must agree.
    default: Any = None  # Stands for a missing value.
    hidden = False  # Whether it is only read for a derived field, and no part of the batch.
    partner: Any = None  # The `Partner` that it is read from, if not from the row's own example.
    _given: frozenset[str]

    def __init_subclass__(cls) -> None:
        measures = not vars(cls).keys().isdisjoint(("measure", "length")) or cls.inputs.family == _USERS_SEQUENCES
        if is_builtin(cls) and measures and "inputs" not in vars(cls):
            raise TypeError(f"{cls.__name__} needs `inputs` with a family of its own, or it would get others' lengths.")

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        field = super().__new__(cls)
        # An option that is given at its default still counts, but None stands for "not given".
        field._given = frozenset(name for name, value in options.items() if value is not None)
        return field

    def __init__(self, stored: str | None = None, *, optional: bool = False) -> None:
        self.stored = stored
        self.optional = optional

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.stored!r})"

    def decode(self, data: Any) -> Any:
        """The value for an example's stored bytes, for a value from inside JSON, or for an array of RAW frames."""
        return data

    def collate(self, values: list[Any]) -> Any:
        return values

    def measure(self, data: Any) -> Measure:
        """What the index notes of a Blob or small value."""
        return Measure()

    def load(self, ref: Ref) -> Any:
        """The whole value."""
        return guarded(self.decode, ref.contents())

    def inherit(self, shared: Self, names: Set[str]) -> None:
        """Takes these options from a field of its class, where they are not plain attributes."""

    @property
    def signature(self) -> str:
        """Everything about the field that decides lengths and shapes, apart from a user's code."""
        return f"{self.inputs.family}:{self.stored}"

    @property
    def thread_safe(self) -> bool:
        """Users' own code runs in several threads only if they ask for threads."""
        return is_builtin(type(self))

    @property
    def runs_own_code(self) -> bool:
        """Whether its lengths depend on a user's code, which may change between jobs."""
        return False

    @property
    def settles_entry(self) -> bool:
        """Whether the index tells the type of its entry, through `entry_forms`."""
        return False

    def entry_forms(self, refs: Refs) -> tuple[Ints, Sequence[Form]]:
        """Each example's number in a list of what the values are like, and that list."""
        raise NotImplementedError


class PadOptions(TypedDict, total=False):
    """The options that every sequence field takes, as `SequenceField` describes them."""

    pad_value: float | None
    pad_side: PadSide
    pad_to: int
    pad_multiple: int
    optional: bool


class SequenceField(Field):
    """A field with a time axis, which is padded and has `<name>_lens`.

    Subclass it and write `decode`, which returns an array with time first. Write `length` too if it can be had
    without decoding. Lengths are cached for as long as the code gives the same ones on a sample of the corpus.
    Raising `version` has them measured again in any case.

    Args:
        stored: A tar member, a column, or a path in JSON or a struct. By default, the field's name in the batch.
        rate: Frames a second.
        pad_value: What fills the padding. By default 0.
        pad_side: Where the padding goes. With "both", an odd frame goes on the left.
        pad_to: The least width of a batch.
        pad_multiple: The width of a batch is a multiple of this.
        optional: Whether an example may lack it, and then has length 0.
    """

    inputs = Inputs(family=_USERS_SEQUENCES)
    batch_options: ClassVar[tuple[str, ...]] = ("pad_value", "pad_side", "pad_to", "pad_multiple")
    version = 0
    channels_first = False  # Whether batches are (B, C, T).
    default_pad: ClassVar[float] = 0

    def __init__(
        self,
        stored: str | None = None,
        *,
        rate: float | None = None,
        pad_value: float | None = None,
        pad_side: PadSide = "right",
        pad_to: int = 0,
        pad_multiple: int = 1,
        optional: bool = False,
    ) -> None:
        super().__init__(stored, optional=optional)
        one_of("pad_side", pad_side, ("right", "left", "both"))
        self.rate = None if rate is None else positive("rate", rate)
        self.pad_value = self.default_pad if pad_value is None else pad_value
        self.pad_side = pad_side
        self.pad_to = whole("pad_to", pad_to or 0, 0)
        self.pad_multiple = whole("pad_multiple", pad_multiple)

    def length(self, data: Any) -> int:
        """The frames that `decode` will give."""
        return len(self.decode(data))

    def measure(self, data: Any) -> Measure:
        return Measure(int(self.length(data.read() if isinstance(data, Blob) else data)))

    def output(self, form: Form) -> Form:
        """The type, frame shape and rate of what `read` gives. An empty type means that only decoding tells."""
        return Form(rate=self.rate or 0)

    def load(self, ref: Ref) -> AnyArray:
        """The whole sequence, checked against the index."""
        array = np.asarray(super().load(ref))
        if array.ndim >= 1 and len(array) == ref.length:
            return array
        found = f"it decodes to shape {array.shape}, but the index says {ref.length} frames."
        if not self.runs_own_code:
            raise ExampleError(f"{found} Write it again, or set on_error='skip'.")
        raise StaleLengthError(
            f"{found} If its decoder or tokenizer was changed, start the job again: the cached lengths are dropped. "
            "If that is random, make it repeatable, and make any `length` method agree with `decode`."
        )

    def read(self, ref: Ref, start: int, out: AnyArray) -> None:
        """Fills `out`, which has time first, with the frames from `start`."""
        array = self.load(ref)
        if array.shape[1:] != out.shape[1:]:
            raise ExampleError(
                f"it has frames of shape {array.shape[1:]}, where {out.shape[1:]} is expected. "
                "Store it like the others, or if the shard has changed, run `streambatch index --force`."
            )
        out[...] = array[start : start + len(out)]

    def seeks(self, form: Form) -> bool:
        """Whether `read` gives a span without decoding all that comes before it."""
        return form.codec == RAW

    def copies(self, form: Form) -> bool:
        """Whether the output is the stored frames, at most in another type."""
        return False

    def lengths(self, length: Ints, form: Ints, forms: Sequence[Form]) -> Ints:
        """The index's lengths in the units that the planner stores."""
        return length

    def ref_length(self, ref: Ref) -> int:
        """What `lengths` gives for one value."""
        return int(self.lengths(np.array([ref.length]), np.zeros(1, int), [ref.form])[0])

    def axis(self, name: str, output: Form) -> Axis:
        elements = math.prod(output.shape)
        axis = Axis(name, output.rate or None, elements=elements, pad_to=self.pad_to, pad_multiple=self.pad_multiple)
        return replace(axis, hidden=self.hidden)

    def time_axis(self, frame: tuple[int, ...]) -> int:
        """Where time lies in one row of a batch, among the axes of a frame of this shape."""
        return 1 if self.channels_first and frame else 0

    def mismatch(self, one: Form, other: Form) -> str:
        """What to do about two outputs that cannot share a batch."""
        return "Store them alike, or keep them apart with group_by=."

    @property
    def signature(self) -> str:
        return f"{super().signature}:{self.rate}"

    @property
    def runs_own_code(self) -> bool:
        return overrides(self, "decode", "length", "measure", "lengths", "output")


def described(form: Form) -> str:
    shape = f"frames of shape {form.shape}" if form.shape else "single values"
    rate = f" at {form.rate:g} Hz" if form.rate else ""
    return f"{np.dtype(form.dtype or 'V1').name} {shape}{rate}"


def mixed_forms(
    name: str, field: SequenceField, outputs: Mapping[Form, int], describe: Callable[[int], str]
) -> OptionError:
    """For a field with several `outputs`, each with an example that has it."""
    one, other, *_ = outputs
    return OptionError(
        f"The field {name!r} cannot be batched: {describe(outputs[one])} has {described(one)}, but "
        f"{describe(outputs[other])} has {described(other)}. {field.mismatch(one, other)}"
    )


def measured(field: Field, data: Any) -> Measure:
    """What `field.measure` gives, within the limits on input."""
    measure = guarded(field.measure, data)
    if type(measure) is not Measure:
        measure = Measure(*measure)
    refuse_oversize(measure.length, measure.form)
    return measure


def read_frames(field: SequenceField, ref: Ref, start: int, count: int) -> AnyArray:
    """A span of a value, in an array of its own."""
    output = field.output(ref.form)
    if not output.dtype:
        return field.load(ref)[start : start + count]
    out = np.empty((count, *output.shape), output.dtype)
    if count:
        field.read(ref, start, out)
    return out
