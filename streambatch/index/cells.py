"""One field of the examples in a window: where each value lies, and how to get at it."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from streambatch.errors import ExampleError
from streambatch.fields.base import MISSING, Cell, Field, Form, SequenceField, part_forms, part_values
from streambatch.index.corpus import Found, complaint
from streambatch.plan.integers import Ints, stable_order
from streambatch.shards.buffer import Buffer
from streambatch.shards.files import Blob, File, LocalFile, Ranges
from streambatch.shards.inflate import gunzip


class Cells:
    """Call `want` for every field that shares a buffer, then `connect`, and then read."""

    def __init__(self, found: Iterable[Found], count: int) -> None:
        self._found = list(found)
        self.offset, self.size, self.skip, self.length, self.shard = np.zeros((5, count), np.int64)
        self.kind = np.full(count, MISSING)  # Numbers an entry of `kinds`.
        self.values: list[Any] | None = None
        self._paths: dict[int, str] = {}
        self._wanted: list[tuple[Ints, Ints, Ints]] = []
        self.sources: list[Ranges] = []
        kinds: dict[tuple[Field, Form], int] = {}
        for number, (indexed, field, places, rows) in enumerate(self._found):
            part = indexed.parts[field.part]
            table = np.array([kinds.setdefault((field, form), len(kinds)) for form in part_forms(part)] + [-2, MISSING])
            self.kind[places], self.length[places], self.shard[places] = (
                table[part["form"][rows]],
                part["length"][rows],
                number,
            )
            if "value" in part.columns:
                self.values = self.values or [None] * count
                for place, value in zip(places.tolist(), part_values(part, rows), strict=True):
                    self.values[place] = value
            else:
                self.offset[places], self.size[places], self.skip[places] = (
                    part[name][rows] for name in ("offset", "size", "skip")
                )
                paths = part.meta["paths"]
                self._paths |= (
                    {int(at): paths[str(row)] for at, row in zip(places, rows, strict=True) if str(row) in paths}
                    if paths
                    else {}
                )
        self.kinds = list(kinds)
        self.files: list[File | None] = [
            None if "value" in indexed.parts[field.part].columns else indexed.shard.data(indexed.base)
            for indexed, field, _, _ in self._found
        ]
        self.payload = any(self.files)

    def want(self, buffer: Buffer, which: Ints, turn: Ints, low: Ints | None = None, high: Ints | None = None) -> None:
        """Notes that examples `which` are read at `turn`: bytes [low, high) of each, or all."""
        if not self.payload:
            return
        order = stable_order(self.shard[which])
        which, turn = which[order], turn[order]
        first = self.offset[which] + (0 if low is None else low[order])
        last = self.offset[which] + (self.size[which] if high is None else high[order])
        if self._paths:
            last = np.where(np.isin(which, list(self._paths)), first, last)
        edges = np.searchsorted(self.shard[which], np.arange(len(self._found) + 1)).tolist()
        self._wanted = [(first[a:b], last[a:b], turn[a:b]) for a, b in itertools.pairwise(edges)]
        for file, wanted in zip(self.files, self._wanted, strict=True):
            if file:
                buffer.want(file, *wanted)

    def connect(self, buffer: Buffer) -> None:
        for (indexed, field, _, _), file, wanted in zip(self._found, self.files, self._wanted, strict=False):
            extents = indexed.parts[field.part].meta["extents"]
            self.sources.append(buffer.decoded(file or indexed.shard.file, extents, indexed.shard.load, wanted))

    def field(self, at: int) -> Field:
        return self.kinds[int(self.kind[at])][0]

    def cell(self, at: int) -> Cell | None:
        """An example's value, or None if it has none."""
        kind, shard = int(self.kind[at]), int(self.shard[at])
        if kind < 0:
            if kind != MISSING:
                indexed, field, places, rows = self._found[shard]
                raise ExampleError(complaint(indexed, field, int(rows[places == at][0])))
            return None
        form, length = self.kinds[kind][1], int(self.length[at])
        if self.files[shard] is None and self.values is not None:
            return Cell(self.values[at], length, form)
        blob = Blob(self.sources[shard], int(self.offset[at]), int(self.size[at]))
        if form.via:
            blob = gunzip(blob) if form.via == "gzip" else self._outside(self._paths[at], blob.size)
        return Cell(blob, length, form, int(self.skip[at]))

    @staticmethod
    def _outside(path: str, size: int) -> Blob:
        try:
            blob = LocalFile.at(path).blob()
        except OSError as error:
            raise ExampleError(f"its file {path} cannot be opened ({error.strerror}). Restore it.") from error
        if blob.size != size:
            raise ExampleError(
                f"its file {path} has changed since it was indexed. Restore it, or touch the shard to index it again."
            )
        return blob

    def value(self, at: int) -> Any:
        cell = self.cell(at)
        return None if cell is None else self.field(at).load(cell)


def whole_values(found: Found) -> Iterator[Any]:
    """Each example's decoded value, one at a time: None if it has none, an ExampleError if it is unreadable."""
    cells, buffer, turns = Cells([found], len(found.rows)), Buffer(), np.arange(len(found.rows))
    cells.want(buffer, turns, turns)
    cells.connect(buffer)
    field = found.field
    value: Any
    for at in turns.tolist():
        try:
            cell = cells.cell(at)
            if cell and isinstance(field, SequenceField) and (output := field.output(cell.form)).dtype:
                frames = field.axis("", output).frames(field.cell_length(cell))
                value = np.empty((frames, *output.shape), output.dtype)
                if len(value):
                    field.read(cell, 0, value)
            else:
                value = cell and field.load(cell)
        except ExampleError as error:
            yield error
        else:
            yield value
        buffer.finish(at)
