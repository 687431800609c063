"""One field of the examples in a window: where each value lies, and how to get at it."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.index import ShardIndex
from streambatch.corpus.parts import measure
from streambatch.errors import ExampleError
from streambatch.fields.base import BROKEN, MISSING, RAW, Field, Form, Ref, part_forms, part_values
from streambatch.fields.codecs import FLAC
from streambatch.formats.part import Part
from streambatch.plan.integers import stable_order
from streambatch.storage.buffer import Buffer
from streambatch.storage.checksums import NO_CHECKSUM, verify
from streambatch.storage.files import Blob, File, LocalFile, Ranges
from streambatch.storage.inflate import gunzip


class Found(NamedTuple):
    """Some examples of one shard: their places among those asked for, and their rows in the shard, ascending."""

    indexed: ShardIndex
    field: Field
    places: Ints
    rows: Ints

    @property
    def part(self) -> Part:
        return self.indexed.parts[self.field.part]


def unusable(field: Field, form: Ints) -> Ints:
    """Which of these entries of a `form` column cannot be served."""
    return np.asarray((form == BROKEN) | ((form == MISSING) & (not field.optional)))


def complaint(indexed: ShardIndex, field: Field, row: int) -> str | None:
    """Why a field of an example cannot be read, going by the index."""
    part = indexed.parts[field.part]
    if not unusable(field, part["form"][row]):
        return None
    if part["form"][row] == BROKEN:
        return f"{field.stored!r}: {part.meta['errors'].get(str(row))}"
    return f"it has no {field.stored!r}. Add it, give the field optional=True, or set on_error='skip'."


class Cells:
    """Call `want` for every field that shares a buffer, then `connect`, and then read."""

    def __init__(self, found: Iterable[Found], count: int) -> None:
        self.found = list(found)
        self.offset, self.size, self.skip, self.length, self.shard = np.zeros((5, count), np.int64)
        self.checksum = np.full(count, NO_CHECKSUM, np.uint64)
        self.kind = np.full(count, MISSING)  # Numbers an entry of `kinds`.
        self.files: list[File | None] = []  # By shard. None where the values lie in the index.
        self.sources: list[Ranges] = []
        self._values: dict[int, Any] = {}
        self._defaults: dict[int, Any] = {}
        self._paths: dict[int, str] = {}
        self._wanted: list[tuple[Ints, Ints, Ints]] = []
        kinds: dict[tuple[Field, Form], int] = {}
        for number, own in enumerate(self.found):
            table = [kinds.setdefault((own.field, form), len(kinds)) for form in part_forms(own.part)]
            self.kind[own.places] = np.array([*table, BROKEN, MISSING])[own.part["form"][own.rows]]
            self.shard[own.places] = number
            self._take(own)
        self.kinds = list(kinds)
        self.payload = any(self.files)

    def _take(self, found: Found) -> None:
        indexed, field, places, rows = found
        part = found.part
        self.length[places] = part["length"][rows]
        if field.default is not None:
            self._defaults |= dict.fromkeys(places.tolist(), field.default)
        if "value" in part.columns:
            self._values.update(zip(places.tolist(), part_values(part, rows), strict=True))
            self.files.append(None)
            return
        self.files.append(indexed.shard.data(indexed.base))
        self.offset[places] = part["offset"][rows]
        self.size[places] = part["size"][rows]
        self.skip[places] = part["skip"][rows]
        if indexed.verifies and "checksum" in part.columns:
            self.checksum[places] = part["checksum"][rows]
        if paths := part.meta["paths"]:
            named = zip(places.tolist(), map(str, rows.tolist()), strict=True)
            self._paths |= {place: paths[row] for place, row in named if row in paths}

    def want(self, buffer: Buffer, which: Ints, turn: Ints, low: Ints | None = None, high: Ints | None = None) -> None:
        """Notes that examples `which` are read at `turn`: bytes [low, high) of each, or all."""
        if not self.payload:
            return
        order = stable_order(self.shard[which])
        which = which[order]
        turn = turn[order]
        first = self.offset[which] + (0 if low is None else low[order])
        last = self.offset[which] + (self.size[which] if high is None else high[order])
        if self._paths:
            last = np.where(np.isin(which, list(self._paths)), first, last)
        edges = np.searchsorted(self.shard[which], np.arange(len(self.found) + 1)).tolist()
        self._wanted = [(first[a:b], last[a:b], turn[a:b]) for a, b in itertools.pairwise(edges)]
        for file, wanted in zip(self.files, self._wanted, strict=True):
            if file:
                buffer.want(file, *wanted)

    def connect(self, buffer: Buffer) -> None:
        for found, file, wanted in zip(self.found, self.files, self._wanted, strict=False):
            shard = found.indexed.shard
            self.sources.append(buffer.decoded(file or shard.file, found.part.meta["extents"], shard.load, wanted))

    def field(self, at: int) -> Field:
        return self.kinds[int(self.kind[at])][0]

    def _origin(self, at: int) -> tuple[Found, int]:
        """An example's shard, and its row there."""
        found = self.found[int(self.shard[at])]
        return found, int(found.rows[found.places == at][0])

    def ref(self, at: int, *, whole: bool = True) -> Ref | None:
        """An example's value, or None if it has none. One that will be read `whole` is verified."""
        kind = int(self.kind[at])
        if kind == MISSING:
            return None
        if kind == BROKEN:
            found, row = self._origin(at)
            raise ExampleError(complaint(found.indexed, found.field, row))
        field, form = self.kinds[kind]
        length = int(self.length[at])
        shard = int(self.shard[at])
        if self.files[shard] is None:
            return Ref(self._values[at], length, form)
        blob = Blob(self.sources[shard], int(self.offset[at]), int(self.size[at]))
        if whole and (checksum := int(self.checksum[at])) != NO_CHECKSUM:
            data = blob.view()
            verify(checksum, data)
            blob = Blob.of(data)
        ref = Ref(blob, length, form, int(self.skip[at]))
        if form.via == "gzip":
            return ref._replace(data=gunzip(blob))
        if form.via == "path":
            return self._outside(at, field, ref)
        return ref

    def _outside(self, at: int, field: Field, ref: Ref) -> Ref:
        """A value that lies in a file of its own, which may have changed while the shard did not."""
        path = self._paths[at]
        try:
            blob = LocalFile.at(path).blob()
        except OSError as error:
            raise ExampleError(f"its file {path} cannot be opened ({error.strerror}). Restore it.") from error
        measured = (ref.length, replace(ref.form, via=""), ref.skip)
        if blob.size != ref.data.size or (ref.form.codec in (RAW, FLAC) and measure(field, blob) != measured):
            raise ExampleError(
                f"its file {path} has changed since it was indexed. Restore it, or run `streambatch index --force`."
            )
        return ref._replace(data=blob)

    def value(self, at: int) -> Any:
        ref = self.ref(at)
        return self._defaults.get(at) if ref is None else self.field(at).load(ref)

    def report_stale_length(self, at: int) -> None:
        found, row = self._origin(at)
        if found.indexed.on_stale_length:
            found.indexed.on_stale_length(row)


def cells_in_turn(found: Found) -> tuple[Cells, Buffer]:
    """The cells of one shard's rows, ready to be read one after another. Each has its place as its turn."""
    turns = np.arange(len(found.rows))
    cells = Cells([found._replace(places=turns)], len(turns))
    buffer = Buffer()
    cells.want(buffer, turns, turns)
    cells.connect(buffer)
    return cells, buffer
