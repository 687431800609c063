"""Where values lie and what they are: one as a `Ref`, and a shard's worth as `Refs`."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streambatch.arrays import AnyArray, Ints, Mask
from streambatch.errors import ExampleError, ShardError
from streambatch.formats.arrow import pick, strings
from streambatch.formats.kinds import Kind
from streambatch.storage.buffer import Extent
from streambatch.storage.checksums import NO_CHECKSUM, verify
from streambatch.storage.files import Blob
from streambatch.storage.inflate import gunzip

RAW = "raw"  # The codec of frames that lie as they are, so that any span is a byte range.

# In place of the number of an example's form.
MISSING = -1
BROKEN = -2


@dataclass(frozen=True)
class Form:
    """How a value is encoded, and what one of its frames is."""

    codec: str = ""
    dtype: str = ""
    shape: tuple[int, ...] = ()
    rate: float = 0

    @cached_property
    def frame_bytes(self) -> int:
        return np.dtype(self.dtype or "u1").itemsize * math.prod(self.shape)


NO_FORM = Form()


class Measure(NamedTuple):
    """What a field learns from a value without decoding it."""

    length: int = 0
    form: Form = NO_FORM
    skip: int = 0  # The bytes before raw frames.

    def or_at(self, rate: float) -> "Measure":
        """With the rate that the shard has noted, unless the value has told its own."""
        return self._replace(form=replace(self.form, rate=rate)) if rate and not self.form.rate else self


class Linked(NamedTuple):
    """How an index finds a value that lies outside its shard."""

    text: str  # An absolute path, or a manifest's link.
    stamp: int  # Of its files when they were measured.
    seeks: bool = True  # Whether a part of it can be had without making all.


class Ref(NamedTuple):
    """One example's value of one field. A shard gives it unmeasured, and an index adds length, form and skip."""

    data: Any  # A Blob, or a small value itself.
    length: int = 0
    form: Form = NO_FORM
    skip: int = 0
    offset: int = 0  # Where a later reader finds the same bytes in the shard.
    checksum: int = NO_CHECKSUM
    gzip: bool = False
    link: Linked | None = None  # If the shard only names it.

    def opened(self, *, verified: bool) -> "Ref":
        """The same value, ready to be decoded."""
        blob = self.data
        if verified and self.checksum != NO_CHECKSUM:
            stored = blob.view()
            verify(self.checksum, stored)
            blob = Blob.of(stored)
        if self.gzip:
            blob = gunzip(blob)
        return self if blob is self.data else Ref(blob, self.length, self.form, self.skip)

    def contents(self) -> Any:
        """What a field's `decode` gets: a copy of all raw frames, the stored bytes, or the small value."""
        if self.form.codec == RAW:
            # A user's decoder may have made another `length` of them.
            size = self.form.frame_bytes
            count = (self.data.size - self.skip) // size if size else self.length
            return self.frames(0, count).copy()
        return self.data.read() if isinstance(self.data, Blob) else self.data

    def frames(self, start: int, count: int) -> AnyArray:
        """A read-only span of raw frames."""
        size = self.form.frame_bytes
        data = b""
        if count * size:
            data = self.data.source.read(self.data.offset + self.skip + start * size, count * size)
        return np.frombuffer(data, self.form.dtype).reshape(count, *self.form.shape)


RefOrFault = Ref | ExampleError | None  # None for an example that has no such value.
Measurer = Callable[[Ref], Measure]


@dataclass(frozen=True)
class Copies:
    """Small values, which an index holds itself."""

    column: pa.Array
    as_json: bool
    members: tuple[str, ...] = ()  # What they were copied from.
    kind: Kind | None = None

    @property
    def are_numbers(self) -> bool:
        kind = self.column.type
        return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))

    def at(self, rows: Ints) -> list[Any]:
        values = pick(self.column, rows)
        if not self.as_json:
            return values
        listed = ",".join(value or "null" for value in values)
        try:
            return list(json.loads(f"[{listed}]"))
        except ValueError as error:
            raise ShardError(f"An index holds a damaged value ({error}). Run `streambatch index --force`.") from None


@dataclass(frozen=True)
class Links:
    """A shard's worth of `Linked`, as columns. The text is null for a value that the shard holds itself."""

    texts: pa.Array
    stamps: Ints
    seeks: Mask

    @staticmethod
    def of(by_row: Mapping[int, Linked], count: int) -> "Links | None":
        if not by_row:
            return None
        links = [by_row.get(row) for row in range(count)]
        return Links(
            strings([link and link.text for link in links]),
            np.array([link.stamp if link else 0 for link in links], np.uint64),
            np.array([link.seeks if link else True for link in links]),
        )

    def at(self, rows: Ints) -> list[Linked | None]:
        columns = (pick(self.texts, rows), self.stamps[rows].tolist(), self.seeks[rows].tolist())
        return [None if text is None else Linked(text, *rest) for text, *rest in zip(*columns, strict=True)]


class _Numbers(NamedTuple):
    """One example's items of the columns of `Refs`."""

    form: int
    length: int = 0
    offset: int = 0
    size: int = 0
    skip: int = 0


@dataclass(frozen=True, kw_only=True)
class Refs:
    """One field's refs for all examples of a shard. Each array has an item for each example."""

    forms: Sequence[Form]
    form: Ints  # Numbers one of `forms`, or is MISSING or BROKEN.
    length: Ints
    offset: Ints
    size: Ints
    skip: Ints
    checksum: Ints | None = None
    gzip: Mask | None = None
    errors: Mapping[int, str] = field(default_factory=dict)  # Why an example is BROKEN.
    links: Links | None = None
    extents: Sequence[Extent] = ()  # Offsets past the end of the file lie in these.
    copies: Copies | None = None
    found: bool = True  # False if the shard has nothing of the field's name.

    @staticmethod
    def of(stored: Iterable[RefOrFault], measure: Measurer) -> "Refs":
        """Measures each value as it comes, and holds on to none."""
        forms: dict[Form, int] = {}
        errors: dict[int, str] = {}
        links: dict[int, Linked] = {}
        numbers: list[_Numbers] = []
        checksums: dict[int, int] = {}
        zipped: list[int] = []
        for row, ref in enumerate(stored):
            if ref is None:
                numbers.append(_Numbers(MISSING))
                continue
            try:
                if isinstance(ref, ExampleError):
                    raise ExampleError(str(ref))
                length, form, skip = measure(ref)
            except ExampleError as error:
                errors[row] = str(error)
                numbers.append(_Numbers(BROKEN))
                continue
            size = ref.data.size if isinstance(ref.data, Blob) else 0
            numbers.append(_Numbers(forms.setdefault(form, len(forms)), length, ref.offset, size, skip))
            if ref.checksum != NO_CHECKSUM:
                checksums[row] = ref.checksum
            if ref.gzip:
                zipped.append(row)
            if ref.link:
                links[row] = ref.link
        table = np.array(numbers, np.int64).reshape(len(numbers), len(_Numbers._fields))
        columns: dict[str, Any] = dict(zip(_Numbers._fields, table.T.copy(), strict=True))
        return Refs(
            forms=list(forms),
            **columns,
            checksum=checksum_column(checksums, len(numbers)),
            gzip=np.isin(np.arange(len(numbers)), zipped) if zipped else None,
            errors=errors,
            links=Links.of(links, len(numbers)),
        )

    @staticmethod
    def of_frames(forms: Sequence[Form], form: Ints, length: Ints, offset: Ints, errors: Mapping[int, str]) -> "Refs":
        """For raw frames that lie at their offsets with no header. A negative length stands for a missing value."""
        frame_bytes = np.array([own.frame_bytes for own in forms] or [0], np.int64)[form]
        form = np.where(length < 0, MISSING, form)
        form[list(errors)] = BROKEN
        length = np.maximum(length, 0)
        size = length * frame_bytes
        return Refs(
            forms=forms, form=form, length=length, offset=offset, size=size, skip=np.zeros_like(size), errors=errors
        )

    @staticmethod
    def unplaced(forms: Sequence[Form], form: Ints) -> "Refs":
        """For values that have neither length nor place."""
        zeros = np.broadcast_to(np.uint8(0), len(form))
        return Refs(forms=forms, form=form, length=zeros, offset=zeros, size=zeros, skip=zeros)

    def __len__(self) -> int:
        return len(self.form)

    @property
    def has_gzip(self) -> bool:
        return self.gzip is not None and bool(self.gzip[self.form >= 0].any())

    @property
    def needs_whole(self) -> bool:
        """Whether some value must be inflated or made whole for any part of it."""
        return self.has_gzip or (self.links is not None and not self.links.seeks.all())

    def unusable(self, *, optional: bool) -> Mask:
        """The examples that cannot be served."""
        return np.asarray(self.form == BROKEN if optional else self.form < 0)


def by_form(values: Sequence[Any], form: Ints, otherwise: Any) -> AnyArray:
    """For each example the item of `values` that its form numbers, or `otherwise` if it is MISSING or BROKEN."""
    return np.array([*values, otherwise])[np.where(form < 0, len(values), form)]


def renumbered(numbers: Sequence[int], form: Ints) -> Ints:
    """For each example the item of `numbers` that its form numbers. MISSING and BROKEN stay as they are."""
    return np.where(form < 0, form, by_form(numbers, form, 0))


def checksum_column(by_row: Mapping[int, int], count: int) -> Ints | None:
    if not by_row:
        return None
    column = np.full(count, NO_CHECKSUM, np.uint64)
    column[list(by_row)] = np.array(list(by_row.values()), np.uint64)
    return column
