"""Moves frames that are stored just as a batch holds them, with no decoding."""

import threading
from functools import partial

import numpy as np

from streambatch.arrays import AnyArray, Ints, Octets
from streambatch.corpus.values import ShardRanges
from streambatch.errors import Error, ExampleError
from streambatch.fields.casting import cast_into, holds_every
from streambatch.plan.integers import spread
from streambatch.read.decoding import Decoded, Decoder, SharedSpan
from streambatch.read.failures import Failures, RowError
from streambatch.read.pad import Layout
from streambatch.read.spans import Spans
from streambatch.read.stretches import Gathered
from streambatch.storage.batched import read_batched
from streambatch.storage.buffer import Buffer, Lazy, Need
from streambatch.storage.checksums import NO_CHECKSUM, checksum_of, damaged, verify

_SMALL_BYTES = 2048  # Smaller rows are gathered from memory, as a system call for each would cost more.


class Copier(Decoder):
    """Reads each row straight into its place in the batch, and verifies it there."""

    copies = True

    def __init__(self, spans: Spans, buffer: Buffer, ranges: ShardRanges) -> None:
        super().__init__(spans, buffer, ranges)
        self._form = spans.used[0].stored
        self._dtype = np.dtype(self._form.dtype)
        self._bytes = spans.stretches

    @staticmethod
    def _decoded(spans: Spans) -> Decoded:
        return Decoded(spans.low, spans.low + spans.count)

    def _shared_spans(self, decoded: Decoded, buffer: Buffer) -> dict[int, SharedSpan]:
        """Copying a span again costs no more than sharing it."""
        return {}

    @classmethod
    def needs(cls, spans: Spans) -> list[Need]:
        own = spans.stretches
        return spans.values.needs_in(own.shard, own.offset - own.header, own.offset + own.size, spans.turn)

    @property
    def heavy(self) -> bool:
        return True

    def fill(self, rows: Ints, out: AnyArray, layout: Layout, pad: float, failures: Failures) -> None:
        if self.spans.has_context or not out.size or out.dtype != self._dtype or not out.flags.c_contiguous:
            self._fill_row_by_row(rows, out, layout, pad, failures)
            return
        layout.blank(out, pad)
        shards = self._bytes.shard[rows]
        offsets = self._bytes.offset[rows]
        lows = layout.starts * self._form.frame_bytes
        sizes = self._bytes.size[rows]
        checksums = self._bytes.checksum[rows]
        has_rivals = threading.current_thread() is not threading.main_thread()  # For the GIL.
        is_read = has_rivals and read_batched(self._ranges, shards, offsets, out, lows, sizes)
        if is_read and not checksums.any():
            return
        memory = out.data.cast("B")
        columns = (rows, shards, offsets, lows, lows + sizes, self._bytes.header[rows], checksums)
        for row, shard, offset, low, high, header, checksum in zip(*(own.tolist() for own in columns), strict=True):
            source = self._ranges[shard]
            frames = memory[low:high]
            try:
                if not is_read:
                    source.read_into(offset, frames)
                if header:
                    verify(checksum, source.read(offset - header, header), frames)
                elif checksum != NO_CHECKSUM:
                    verify(checksum, frames)
            except Error as error:
                failures.add(row, error)


def _read_gathered(ranges: ShardRanges, gathered: Gathered, spare: int) -> Octets:
    memory = np.empty(gathered.edges[-1] + spare, np.uint8)
    view = memory.data
    columns = (gathered.shard, gathered.offset, gathered.edges[:-1], gathered.edges[1:])
    for shard, offset, low, high in zip(*(column.tolist() for column in columns), strict=True):
        if high > low:
            ranges[shard].read_into(offset, view[low:high])
    return memory


def _runs(memory: Octets, size: int) -> AnyArray:
    """Every run of `size` bytes as one item, so that indexing copies whole runs."""
    return np.ndarray((len(memory) - size + 1,), f"V{size}", memory, 0, (1,))


class Gatherer(Copier):
    """Reads all of a window's small rows into one array, from which a few NumPy calls make each batch."""

    def __init__(self, spans: Spans, buffer: Buffer, ranges: ShardRanges) -> None:
        super().__init__(spans, buffer, ranges)
        gathered = spans.stretches.gathered
        overshoot = (spans.axis.padded(spans.size.max()) + 1) * self._form.frame_bytes  # Rows are copied at full width.
        self._first = gathered.first
        self._memory = Lazy(partial(_read_gathered, ranges, gathered, int(overshoot)))
        self._has_checksums = bool(self._bytes.checksum.any())
        buffer.hold(self._memory, last=int(spans.turn[-1]), first=0)

    @classmethod
    def needs(cls, spans: Spans) -> list[Need]:
        shard, offset, edges, _ = spans.stretches.gathered
        return spans.values.needs_in(shard, offset, offset + np.diff(edges), turn=np.zeros_like(shard))

    @property
    def heavy(self) -> bool:
        return False

    def _read_inside(self, row: int, out: AnyArray) -> None:
        memory = self._memory.get()
        first = self._first[row]
        last = first + self._bytes.size[row]
        verify(self._bytes.checksum.item(row), memory[first - self._bytes.header[row] : last])
        cast_into(out, memory[first:last].view(self._dtype).reshape(out.shape))

    def fill(self, rows: Ints, out: AnyArray, layout: Layout, pad: float, failures: Failures) -> None:
        try:
            memory = self._memory.get()
        except Error as error:
            raise RowError(int(rows[0]), error) from None
        if self.spans.has_context or not out.size or not self._fits(memory, rows, out, layout):
            self._fill_row_by_row(rows, out, layout, pad, failures)
            return
        if out.dtype == self._dtype:
            self._gather(memory, rows, out, layout, pad)
        else:
            with np.errstate(all="ignore"):  # What lies past a row's end need not fit.
                self._gather(memory, rows, out, layout, pad)
        if self._has_checksums:
            self._verify(memory, rows, failures)

    def _fits(self, memory: Octets, rows: Ints, out: AnyArray, layout: Layout) -> bool:
        """False if a value is lost in the type of `out`. Reading the rows one by one then tells which."""
        if out.dtype == self._dtype or holds_every(self._dtype, out.dtype):
            return True
        stored = np.empty(out.shape, self._dtype)
        self._gather(memory, rows, stored, layout, 0)
        try:
            cast_into(out, stored)
        except ExampleError:
            return False
        return True

    def _gather(self, memory: Octets, rows: Ints, out: AnyArray, layout: Layout, pad: float) -> None:
        frame_bytes = self._form.frame_bytes
        first = self._first[rows]
        if not layout.plain:
            out[...] = pad
            steps = spread(np.zeros_like(first), layout.lens)
            frames = _runs(memory, frame_bytes)[np.repeat(first, layout.lens) + steps * frame_bytes]
            places = np.repeat(layout.starts, layout.lens) + steps
            out.reshape(-1, *out.shape[2:])[places] = frames.view(self._dtype).reshape(-1, *out.shape[2:])
            return
        out[...] = _runs(memory, layout.width * frame_bytes)[first].view(self._dtype).reshape(out.shape)
        shortest = int(layout.lens.min())
        if shortest < layout.width:
            overshot = np.arange(shortest, layout.width, dtype=np.int32) >= layout.lens.astype(np.int32)[:, None]
            np.copyto(out[:, shortest:], pad, "unsafe", overshot.reshape(overshot.shape + (1,) * (out.ndim - 2)))

    def _verify(self, memory: Octets, rows: Ints, failures: Failures) -> None:
        view = memory.data
        lows = self._first[rows] - self._bytes.header[rows]
        highs = self._first[rows] + self._bytes.size[rows]
        columns = (rows, lows, highs, self._bytes.checksum[rows])
        for row, low, high, checksum in zip(*(column.tolist() for column in columns), strict=True):
            if checksum != NO_CHECKSUM and checksum_of(view[low:high]) != checksum:
                failures.add(row, damaged())


def fastest_decoder(spans: Spans) -> type[Decoder]:
    used = spans.used
    is_one_form = spans.common_output is not None and len({way.stored for way in used}) == 1
    if not is_one_form or not all(field.copies(form) for field, form, _ in used) or not spans.in_place.all():
        return Decoder
    return Gatherer if spans.output_bytes < len(spans) * _SMALL_BYTES else Copier
