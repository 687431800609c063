"""The two kinds of field, which users may subclass, and how each is written into the index."""

import copy
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from streambatch.errors import Error, ExampleError, one_of, positive, whole
from streambatch.plan.integers import Ints
from streambatch.plan.rows import Axis
from streambatch.shards import bounds
from streambatch.shards.files import Blob
from streambatch.shards.inflate import gunzip
from streambatch.shards.part import Part, pick, present, strings
from streambatch.shards.shard import Column, Shard, Stored, wrong_kind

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

    @staticmethod
    def load(saved: Sequence[Any]) -> "Form":
        codec, dtype, shape, rate, via = saved
        return Form(codec, dtype, tuple(shape), rate, via)

    @cached_property
    def frame_bytes(self) -> int:
        return np.dtype(self.dtype or "u1").itemsize * math.prod(self.shape)


_NO_FORM = Form()


class Cell(NamedTuple):
    """One example's value of one field: a Blob, or a small value from the index. Raw frames start at `skip`."""

    data: Any
    length: int
    form: Form
    skip: int = 0

    def contents(self) -> Any:
        return self.data.read() if isinstance(self.data, Blob) else self.data

    def frames(self, start: int, count: int) -> Ints:
        """A read-only span of raw frames."""
        size = self.form.frame_bytes
        data = self.data.source.read(self.data.offset + self.skip + start * size, count * size) if count * size else b""
        return np.frombuffer(data, self.form.dtype).reshape(count, *self.form.shape)


def part_forms(part: Part) -> list[Form]:
    return [Form.load(form) for form in part.meta["forms"]]


def part_values(part: Part, rows: Ints) -> list[Any]:
    values = pick(part["value"], rows)
    return json.loads(f"[{','.join(value or 'null' for value in values)}]") if part.meta["json"] else values


def guarded(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a decoder. Whatever it raises about the data is a fault of that example."""
    try:
        return function(*arguments)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise ExampleError(f"decoding it failed with {error!r}. Repair it, or set on_error='skip'.") from error


class Field:
    """One entry of a batch. Subclass it and write `decode`, and `collate` if a list is not what you want."""

    reads: ClassVar[tuple[str, ...]] = ()  # The kinds of column that it can read, the likeliest first. None: any.
    timed: ClassVar[bool] = False  # Whether its values hold times that must move with the lead.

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
        return type(self).__module__.startswith("streambatch.")

    def renamed(self, stored: str) -> Self:
        field = copy.copy(self)
        field.stored = stored
        return field

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.stored!r})"

    @property
    def part(self) -> str:
        """The name of its columns in the index. Fields with the same one share them."""
        return f"bytes:{self.stored}"

    @property
    def signature(self) -> str:
        """Everything about the field that decides lengths and shapes."""
        return self.part

    def in_index(self, column: Column) -> bool:
        """Whether the values are small enough to be copied into the index."""
        return bool(column.path) or column.kind == "value"

    def measure(self, data: Any) -> tuple[int, Form, int]:
        """Length, form and skip of a Blob or small value."""
        return 0, _NO_FORM, 0

    def load(self, cell: Cell) -> Any:
        if cell.form.codec == RAW:
            return guarded(self.decode, cell.frames(0, cell.length).copy())
        return guarded(self.decode, cell.contents())

    def build(self, shard: Shard, base: Part, column: Column | None) -> Part:
        """This field's columns for one shard. A `form` column numbers each example's entry in meta["forms"]."""
        if column is None:
            return self._measured([None] * len(base["key"]))
        if self.reads and column.kind not in self.reads:
            raise wrong_kind(column, f"sb.{type(self).__name__}")
        if self.in_index(column):
            return self._from_values(shard.values(base, column))
        extents: list[Any] = []
        if column.kind == "lists":
            lists = shard.lists(base, column, extents)
            forms = [Form(RAW, *form) for form in lists.forms]
            form = np.where(lists.length < 0, MISSING, lists.form)
            form[list(lists.errors)] = BROKEN
            length = np.maximum(lists.length, 0)
            size = length * np.array([found.frame_bytes for found in forms], np.int64)[lists.form]
            part = _part(forms, lists.errors, form, length=length, offset=lists.offset, size=size, skip=0 * size)
        else:
            part = self._measured(shard.blobs(base, column, extents), base.meta["rates"].get(column.names[0], 0))
        part.meta["extents"] = extents
        return part

    def _from_values(self, values: pa.Array | list[Any]) -> Part:
        if isinstance(values, list) or type(self).measure is not Field.measure:
            values = values if isinstance(values, list) else values.to_pylist()
            part = self._measured(values)
            kept = [None if isinstance(value, ExampleError) else value for value in values]
            as_json = not all(value is None or (isinstance(value, str) and _encodes(value)) for value in kept)
            column = strings([json.dumps(v, default=str) if as_json and v is not None else v for v in kept])
            return Part(
                {"form": part["form"], "length": part["length"], "value": column}, {**part.meta, "json": as_json}
            )
        part = _part([Form()], {}, np.where(present(values), 0, MISSING), length=np.zeros(len(values), np.int64))
        return Part({**part.columns, "value": values}, {**part.meta, "json": False})

    def _measure_one(self, item: Any, rate: float) -> tuple[Form, int, int, int, int]:
        """Form, length, offset, size and skip."""
        if isinstance(item, ExampleError):
            raise item
        stored = isinstance(item, Stored)
        length, form, skip = guarded(self.measure, (gunzip(item.blob) if item.gzip else item.blob) if stored else item)
        if length > bounds.FRAMES or length * form.frame_bytes > bounds.MEMBER_BYTES:
            raise ExampleError(
                f"it declares {length:,} frames, over the limit of {bounds.FRAMES:,} frames or "
                f"{bounds.MEMBER_BYTES:,} bytes. If that is true, split it."
            )
        if not stored:
            return form, length, 0, 0, skip
        if item.gzip or item.path or rate:
            form = Form(
                form.codec, form.dtype, form.shape, form.rate or rate, "path" if item.path else "gzip" * item.gzip
            )
        return form, length, item.offset, item.blob.size, skip

    def _measured(self, found: Iterable[Any], rate: float = 0) -> Part:
        forms: dict[Form, int] = {}
        errors, paths, table = {}, {}, []
        for row, item in enumerate(found):
            try:
                entry = None if item is None else self._measure_one(item, rate)
            except ExampleError as error:
                errors[row] = str(error)
                table.append((BROKEN, 0, 0, 0, 0))
                continue
            table.append((forms.setdefault(entry[0], len(forms)), *entry[1:]) if entry else (MISSING, 0, 0, 0, 0))
            if entry and entry[0].via == "path":
                paths[str(row)] = item.path
        number, *numbers = np.array(table, np.int64).reshape(-1, 5).T
        part = _part(
            list(forms), errors, number, **dict(zip(("length", "offset", "size", "skip"), numbers, strict=True))
        )
        part.meta["paths"] = paths
        return part


def _encodes(text: str) -> bool:
    """False for half a surrogate pair, which JSON can spell and UTF-8 cannot."""
    return text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text)


def _part(forms: list[Form], errors: dict[int, str], form: Ints, **columns: Ints) -> Part:
    saved = [[found.codec, found.dtype, list(found.shape), found.rate, found.via] for found in forms]
    narrow = {name: column.astype(np.min_scalar_type(column.max(initial=0))) for name, column in columns.items()}
    meta = {"forms": saved, "errors": {str(row): why for row, why in errors.items()}, "extents": [], "paths": {}}
    return Part({"form": form.astype(np.int32), **narrow}, meta)


class SequenceField(Field):
    """A field with a time axis, which is padded and has `<name>_lens`.

    Subclass it and write `decode`, which returns an array with time first. Write `length` too if it can be had
    without decoding. The index is cached by class name and attributes, so change `version` with the code.
    """

    version: ClassVar[int] = 0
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
    def part(self) -> str:
        plain = {
            name: value for name, value in vars(self).items() if isinstance(value, str | int | float | tuple | None)
        }
        return f"{type(self).__qualname__}:{self.version}:{sorted(plain.items())}"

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

    def cell_length(self, cell: Cell) -> int:
        """What `lengths` gives for one value."""
        return int(self.lengths(np.array([cell.length]), np.zeros(1, int), [cell.form])[0])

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

    def array(self, cell: Cell) -> Ints:
        """The whole sequence, checked against the index."""
        array = np.asarray(self.load(cell))
        if array.ndim < 1 or len(array) != cell.length:
            raise ExampleError(
                f"it decodes to shape {array.shape}, but the index says {cell.length} frames. If its decoder or "
                "tokenizer is random, make it repeatable. If it was changed, give the field a new `version`."
            )
        return array

    def read(self, cell: Cell, start: int, out: Ints) -> None:
        """Fills `out`, which has time first, with the frames from `start`."""
        out[...] = self.array(cell)[start : start + len(out)]
