"""The two kinds of field, which users may subclass, and the stored values that they are given."""

import copy
import itertools
import json
import math
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import Error, ExampleError, ShardError, StaleLengthError, one_of, positive, whole
from streambatch.formats.part import Part, pick
from streambatch.formats.shard import Column
from streambatch.plan.rows import Axis
from streambatch.storage import bounds
from streambatch.storage.files import Blob

MISSING, BROKEN = -1, -2  # In place of a form's number.
RAW = "raw"  # The codec of frames that lie as they are, so that any span is a byte range.


@dataclass(frozen=True)
class Form:
    """How a value is stored, and what one of its frames is."""

    codec: str = ""
    dtype: str = ""
    shape: tuple[int, ...] = ()
    rate: float = 0
    via: str = ""  # "gzip" or "path" if the stored bytes only lead to the value.

    def saved(self) -> list[Any]:
        """As JSON data."""
        return [self.codec, self.dtype, list(self.shape), self.rate, self.via]

    @staticmethod
    def load(saved: Sequence[Any]) -> "Form":
        codec, dtype, shape, rate, via = saved
        return Form(codec, dtype, tuple(shape), rate, via)

    @cached_property
    def frame_bytes(self) -> int:
        return np.dtype(self.dtype or "u1").itemsize * math.prod(self.shape)


NO_FORM = Form()


class Ref(NamedTuple):
    """One example's value of one field: a Blob, or a small value from the index. Raw frames start at `skip`."""

    data: Any
    length: int
    form: Form
    skip: int = 0

    def contents(self) -> Any:
        return self.data.read() if isinstance(self.data, Blob) else self.data

    def all_frames(self) -> Ints:
        """A copy of all raw frames. A user's decoder may make another `length` of them."""
        size = self.form.frame_bytes
        return self.frames(0, (self.data.size - self.skip) // size if size else self.length).copy()

    def frames(self, start: int, count: int) -> Ints:
        """A read-only span of raw frames."""
        size = self.form.frame_bytes
        data = self.data.source.read(self.data.offset + self.skip + start * size, count * size) if count * size else b""
        return np.frombuffer(data, self.form.dtype).reshape(count, *self.form.shape)


def part_forms(part: Part) -> list[Form]:
    return [Form.load(form) for form in part.meta["forms"]]


def part_values(part: Part, rows: Ints) -> list[Any]:
    values = pick(part["value"], rows)
    if not part.meta["json"]:
        return values
    try:
        return list(json.loads(f"[{','.join(value or 'null' for value in values)}]"))
    except ValueError as error:
        raise ShardError(f"An index holds a damaged value ({error}). Run `streambatch index --force`.") from None


def refuse_oversize(length: int, form: Form) -> None:
    size = length * form.frame_bytes
    if not 0 <= length <= bounds.FRAMES or size > bounds.MEMBER_BYTES:
        raise ExampleError(
            f"it declares {length:,} frames and decodes to {size:,} bytes, over the limit of {bounds.FRAMES:,} frames "
            f"or {bounds.MEMBER_BYTES:,} bytes. If that is true, split it."
        )


def guarded(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a decoder. Whatever it raises about the data is a fault of that example."""
    try:
        return function(*arguments)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise ExampleError(f"decoding it failed with {error!r}. Repair it, or set on_error='skip'.") from error


# What a Source's field takes from the dataset's: options that mean the same in any field, or only in one of its class.
_OPTIONS_OF_ANY = ("optional", "default", "pad_value", "pad_side", "pad_to", "pad_multiple")
_OPTIONS_OF_ONE_CLASS = ("rate", "channels", "dtype", "bins", "size", "mode")


def _is_builtin(kind: type) -> bool:
    return kind.__module__.startswith("streambatch.")


@cache
def _defined_by_user(kind: type) -> frozenset[str]:
    own = itertools.takewhile(lambda parent: not _is_builtin(parent), kind.__mro__)
    return frozenset(name for parent in own for name in vars(parent))


class Field:
    """One entry of a batch. Subclass it and write `decode`, and `collate` if a list is not what you want."""

    reads: ClassVar[tuple[str, ...]] = ()  # The kinds of column that it can read, the likeliest first. None: any.
    family: ClassVar[str] = "bytes"  # Fields of one family measure a stored value alike.
    timed: ClassVar[bool] = False  # Whether its values hold times that must move with the lead.
    batch_options: ClassVar[tuple[str, ...]] = ()  # Those on which all corpora of a mix must agree.
    takes_ragged_lists: ClassVar[bool] = False
    default: Any = None  # Stands for a missing value.
    _given: frozenset[str]
    _token = ""  # Tells a field that is bound to shards from all others.

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        field = super().__new__(cls)
        # An option that is given at its default still counts, but None stands for "not given".
        field._given = frozenset(name for name, value in options.items() if value is not None)
        return field

    def __init__(self, stored: str | None = None, *, optional: bool = False) -> None:
        self.stored, self.optional = stored, optional

    def decode(self, data: Any) -> Any:
        """The value for an example's stored bytes (or for a value from inside JSON)."""
        return data

    def collate(self, values: list[Any]) -> Any:
        return values

    @property
    def thread_safe(self) -> bool:
        """Users' own code runs in several threads only if they ask for threads."""
        return _is_builtin(type(self))

    def overrides(self, *methods: str) -> bool:
        """Whether any of these methods is a user's own."""
        kind: type = type(self)
        return any(method in vars(self) or method in _defined_by_user(kind) for method in methods)

    @property
    def runs_own_code(self) -> bool:
        """Whether its lengths depend on a user's code, which may change between jobs."""
        return False

    def renamed(self, stored: str) -> Self:
        """A copy that reads `stored`. If it runs a user's code, it gets a part of the index to itself."""
        field = copy.copy(self)
        field.stored = stored
        field._token = uuid.uuid4().hex
        return field

    @property
    def builtin_class(self) -> type:
        return next(kind for kind in type(self).__mro__ if _is_builtin(kind))

    def added_to(self, shared: "Field") -> Self:
        """This field of a Source, with the options that only the dataset's `shared` field was given."""
        inherited = list(_OPTIONS_OF_ANY)
        if self.builtin_class is shared.builtin_class:
            inherited += _OPTIONS_OF_ONE_CLASS
        field = copy.copy(self)
        for name in inherited:
            if name in shared._given - self._given and name in vars(self):
                setattr(field, name, getattr(shared, name))
        return field

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.stored!r})"

    @property
    def part(self) -> str:
        """The name of its columns in the index. Fields with the same one share them."""
        return f"own:{self._token}" if self.runs_own_code else f"{self.family}:{self.stored}"

    @property
    def signature(self) -> str:
        """Everything about the field that decides lengths and shapes, apart from a user's code."""
        return f"{self.family}:{self.stored}"

    def in_index(self, column: Column) -> bool:
        """Whether the values are small enough to be copied into the index."""
        return bool(column.path) or column.kind == "value"

    def measure(self, data: Any) -> tuple[int, Form, int]:
        """Length, form and skip of a Blob or small value."""
        return 0, NO_FORM, 0

    def load(self, ref: Ref) -> Any:
        return guarded(self.decode, ref.all_frames() if ref.form.codec == RAW else ref.contents())

    @property
    def settles_entry(self) -> bool:
        """Whether the index tells the type of its entry, through `entry_forms`."""
        return False

    def entry_forms(self, part: Part) -> tuple[Ints, list[Form]]:
        """What the values are like, and each example's number in that list."""
        raise NotImplementedError


class SequenceField(Field):
    """A field with a time axis, which is padded and has `<name>_lens`.

    Subclass it and write `decode`, which returns an array with time first. Write `length` too if it can be had
    without decoding. Lengths are cached for as long as the code gives the same ones on a sample of the corpus.
    Raising `version` has them measured again in any case.
    """

    family = "sequence"
    batch_options = ("pad_value", "pad_side", "pad_to", "pad_multiple")
    version = 0
    channels_first: ClassVar[bool] = False  # Whether batches are (B, C, T).
    whole_rows: ClassVar[bool] = False  # Whether a row depends on all of its waveform, and on its padding.
    default_pad: ClassVar[float] = 0

    def __init__(
        self,
        stored: str | None = None,
        *,
        rate: float | None = None,
        pad_value: float | None = None,
        pad_side: str = "right",
        pad_to: int = 0,
        pad_multiple: int = 1,
        optional: bool = False,
    ) -> None:
        super().__init__(stored, optional=optional)
        one_of("pad_side", pad_side, ("right", "left", "both"))
        self.rate, self.pad_side = None if rate is None else positive("rate", rate), pad_side
        self.pad_value = self.default_pad if pad_value is None else pad_value
        self.pad_to, self.pad_multiple = whole("pad_to", pad_to or 0, 0), whole("pad_multiple", pad_multiple)

    def length(self, data: Any) -> int:
        """The frames that `decode` will give."""
        return len(self.decode(data))

    @property
    def runs_own_code(self) -> bool:
        return self.overrides("decode", "length", "measure", "lengths", "output")

    @property
    def signature(self) -> str:
        return f"{super().signature}:{self.rate}"

    def measure(self, data: Any) -> tuple[int, Form, int]:
        return int(self.length(data.read() if isinstance(data, Blob) else data)), Form(), 0

    def output(self, form: Form) -> Form:
        """The type, frame shape and rate of what `read` gives. An empty type means that only decoding tells."""
        return Form(rate=self.rate or 0)

    def mismatch(self, one: Form, other: Form) -> str:
        """What to do about two outputs that cannot share a batch."""
        return "Store them alike, or keep them apart with group_by=."

    def lengths(self, length: Ints, form: Ints, forms: Sequence[Form]) -> Ints:
        """The index's lengths in the units that the planner stores."""
        return length

    def ref_length(self, ref: Ref) -> int:
        """What `lengths` gives for one value."""
        return int(self.lengths(np.array([ref.length]), np.zeros(1, int), [ref.form])[0])

    def axis(self, name: str, output: Form) -> Axis:
        elements = math.prod(output.shape)
        return Axis(name, output.rate or None, elements=elements, pad_to=self.pad_to, pad_multiple=self.pad_multiple)

    @property
    def audio(self) -> "SequenceField":
        """The field that reads what waveform transforms see."""
        return self

    def features(self, waveform: Ints, rate: int, width: int) -> Ints:
        """The rest of the way from what `audio` gives. `width` is that of the batch's rows."""
        return waveform

    def waiting_bytes(self, output: Form) -> float:
        """The memory that one stored unit takes once it is decoded."""
        return output.frame_bytes

    def seeks(self, form: Form) -> bool:
        """Whether a span can be read without decoding all that comes before it."""
        return form.codec == RAW and form.via != "gzip"

    def copies(self, form: Form) -> bool:
        """Whether the output is the stored frames, at most in another type."""
        return False

    def array(self, ref: Ref) -> Ints:
        """The whole sequence, checked against the index."""
        array = np.asarray(self.load(ref))
        if array.ndim >= 1 and len(array) == ref.length:
            return array
        found = f"it decodes to shape {array.shape}, but the index says {ref.length} frames."
        if not self.runs_own_code:
            raise ExampleError(f"{found} Write it again, or set on_error='skip'.")
        raise StaleLengthError(
            f"{found} If its decoder or tokenizer was changed, start the job again: the cached lengths are dropped. "
            "If that is random, make it repeatable, and make any `length` method agree with `decode`."
        )

    def sample_output(self, ref: Ref) -> object:
        """What shows, beside the length, whether a user's code still does the same with a value."""
        return None

    def read(self, ref: Ref, start: int, out: Ints) -> None:
        """Fills `out`, which has time first, with the frames from `start`."""
        array = self.array(ref)
        if array.shape[1:] != out.shape[1:]:
            raise ExampleError(
                f"it has frames of shape {array.shape[1:]}, where {out.shape[1:]} is expected. "
                "Store it like the others, or if the shard has changed, run `streambatch index --force`."
            )
        out[...] = array[start : start + len(out)]
