"""Moves one sequence field of a window's rows from the shards to their places."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from streambatch.arrays import Ints
from streambatch.corpus.cells import Cells
from streambatch.errors import Error, ExampleError, StaleLengthError
from streambatch.fields.base import RAW, Form, SequenceField
from streambatch.fields.casting import cast_into, holds_every
from streambatch.plan.integers import edges_of, run_edges, spread, stable_order
from streambatch.plan.rows import Axis
from streambatch.read.failures import Failures, RowError
from streambatch.read.pad import Layout
from streambatch.storage.batched import read_batched
from streambatch.storage.buffer import Buffer, Lazy, merge
from streambatch.storage.checksums import NO_CHECKSUM, checksum_of, damaged, verify
from streambatch.storage.files import Ranges

_SMALL_BYTES = 2048  # Smaller pieces are gathered from memory, as a system call for each would cost more.
_BRIEF_BYTES = 128 << 10  # Converting less than this is over before another thread has woken.
_TILE = 1 << 18  # Stored units that are decoded at once for the small chunks of a long recording.
_MARGIN = 8192  # Stored frames around a span that resampling and framing may reach.


def _records(memory: Ints, size: int) -> Ints:
    """Every run of `size` bytes as one item, so that indexing copies whole runs."""
    return np.ndarray((len(memory) - size + 1,), f"V{size}", memory, 0, (1,))


def _stage(sources: Sequence[Ranges], ranges: Ints, total: int) -> Ints:
    memory = np.empty(total, np.uint8)
    view = memory.data
    for shard, low, high, at in ranges.T.tolist():
        sources[shard].read_into(low, view[at : at + high - low])
    return memory


def _decode(cells: Cells, field: SequenceField, output: Form, at: int, start: int, count: int, whole: bool) -> Ints:
    ref = cells.ref(at, whole=whole)
    assert ref is not None
    if not output.dtype:
        return field.array(ref)[start : start + count]
    field.read(ref, start, out := np.empty((count, *output.shape), output.dtype))
    return out


class Track:
    """Row i is frames [start[i], start[i] + size[i]) of example `which[i]`, and is due at `turn[i]`.

    `reach` is the longest chunk if the field is cut on a grid. With `waveform`, a feature field gives its audio.
    """

    def __init__(
        self, cells: Cells, axis: Axis, which: Ints, start: Ints, size: Ints, turn: Ints, *, reach: int, waveform: bool
    ) -> None:
        self.cells, self.axis, self._which, self._turn = cells, axis, which, turn
        self._fields = [
            field.audio if waveform else field for field, _ in cells.kinds if isinstance(field, SequenceField)
        ]
        pairs = list(zip(self._fields, (form for _, form in cells.kinds), strict=True))
        self._kind, stored = cells.kind[which], cells.length[which]
        if axis.audio:
            for kind, (field, form) in enumerate(pairs):
                mine = self._kind == kind
                stored[mine] = field.lengths(stored[mine], np.zeros(1, int), [form])
        if waveform:
            start, size, reach = start * axis.hop, axis.stored_span(start, size, stored), reach * axis.hop
        self.size, self._total = size, stored if waveform else axis.frames(stored)
        self._low = np.maximum(start, 0)
        self._before = self._low - start  # Context that lies before the example.
        self._count = np.maximum(np.minimum(start + size, self._total) - self._low, 0)
        self._context = bool((self._count != size).any())
        self.outputs = [field.output(form) for field, form in pairs]
        used = np.flatnonzero(np.bincount(self._kind[(self._count > 0) & (self._kind >= 0)])).tolist()
        self._uniform = len({self.outputs[kind] for kind in used}) < 2
        self.output = self.outputs[used[0]] if used else next(iter(self.outputs), None)
        self._form = pairs[used[0]][1] if used else Form()
        self.copies = (
            bool(used)
            and self._uniform
            and all(pairs[k][0].copies(pairs[k][1]) and pairs[k][1] == self._form for k in used)
        )
        self._seeks = np.array([field.seeks(form) for field, form in pairs] + [False, False])[self._kind]
        self._raw = np.array([form.codec == RAW and not form.via for _, form in pairs] + [False, False])[self._kind]
        self.nbytes = int(self._count.sum()) * (self.output.frame_bytes if self.output else 0)
        self._small = self.copies and self.nbytes < len(size) * _SMALL_BYTES
        self._reach, self._tile = reach, max(_TILE // (1 if waveform else axis.hop), 1)
        self._spans = (self._low, self._low + self._count) if self.copies else self._tiles()
        self._whole = self._spans[1] - self._spans[0] == self._total  # Only such a read can be verified.
        self._checksum = np.where(self._whole, cells.checksum[which], NO_CHECKSUM)
        self._header_bytes = np.where(
            self._checksum == NO_CHECKSUM, 0, cells.skip[which]
        )  # What it covers before the frames.
        self._staged: Lazy[Ints] | None = None
        self._runs: dict[int, tuple[Callable[[], Ints], int]] = {}

    @property
    def heavy(self) -> bool:
        """Whether filling it is mostly work during which other threads can run."""
        brief = (
            self._raw.all() and not self.copies and self.axis.hop == 1 and self.nbytes < len(self.size) * _BRIEF_BYTES
        )
        return self.cells.payload and not self._small and not brief

    def _tiles(self) -> tuple[Ints, Ints]:
        """The span that is decoded for each row. It depends on the row alone, so the samples do too."""
        low, high = self._low, self._low + self._count
        if 0 < self._reach <= self._tile // 4:
            low = np.where(self._total <= 2 * self._tile, 0, low - low % self._tile)
            high = np.where(
                self._total <= 2 * self._tile, self._total, np.minimum(low + self._tile + self._reach, self._total)
            )
        return np.where(self._seeks, low, 0), np.where(self._seeks, high, self._total)

    def want(self, buffer: Buffer) -> None:
        cells, which = self.cells, self._which
        if self.copies:
            self._first = cells.skip[which] + self._low * self._form.frame_bytes
            low, high = self._first, self._first + self._count * self._form.frame_bytes
            cells.want(buffer, which, self._turn * (not self._small), low - self._header_bytes, high)
            return
        first, last = self._spans
        size, length, total = cells.size[which], np.maximum(cells.length[which], 1), np.maximum(self._total, 1)
        frame = (size - cells.skip[which]) // length
        low = np.where(self._raw, cells.skip[which] + (first * length // total - _MARGIN) * frame, 0).clip(0)
        high = np.where(self._raw, cells.skip[which] + (last * length // total + _MARGIN) * frame, size)
        # Where a small part of a large compressed recording lies, only seeking can tell.
        sought = self._seeks & ~self._raw & ((last - first) * 4 < total) & (size > 4 << 20)
        cells.want(buffer, which, self._turn, low, np.where(sought, 0, np.minimum(high, size)))

    def connect(self, buffer: Buffer) -> None:
        self.cells.connect(buffer)
        if self.copies:
            self._shard, self._first = self.cells.shard[self._which], self._first + self.cells.offset[self._which]
            if self._small:
                self._plan_stage(buffer)
        elif (self._spans[1] - self._spans[0] > self._count).any() or len(self._which) > len(self.cells.kind):
            self._plan_runs(buffer)

    def _plan_stage(self, buffer: Buffer) -> None:
        """Lays out all small pieces in one array, with room at its end for the widest row to overshoot."""
        frame, base = self._form.frame_bytes, self._shard << 48
        low, high, number = merge(
            base + self._first - self._header_bytes, base + self._first + self._count * frame, 256
        )
        places = edges_of(high - low)
        self._first = places[number] + base + self._first - low[number]
        ranges = np.stack([low >> 48, low & (1 << 48) - 1, high & (1 << 48) - 1, places[:-1]])[:, high > low]
        sources, total = self.cells.sources, int(places[-1] + (self.axis.padded(self.size.max()) + 1) * frame)
        self._staged = Lazy(lambda: _stage(sources, ranges, total))
        buffer.hold(self._staged, int(self._turn[-1]), 0)

    def _plan_runs(self, buffer: Buffer) -> None:
        """Rows that share a decoded span get it from one decoding, which is kept until the last of them."""
        low, high = self._spans
        order = stable_order(self._which, low, high)
        for first, last in pairwise(run_edges(self._which[order], low[order], high[order]).tolist()):
            rows = order[first:last].tolist()
            at, start, count = int(self._which[rows[0]]), int(low[rows[0]]), int(high[rows[0]] - low[rows[0]])
            if (len(rows) > 1 or count > self._count[rows[0]]) and (kind := self._kind[rows[0]]) >= 0:
                span = (at, start, count, bool(self._whole[rows[0]]))
                run = Lazy(partial(_decode, self.cells, self._fields[kind], self.outputs[kind], *span))
                buffer.hold(run, int(self._turn[rows[-1]]))
                self._runs |= dict.fromkeys(rows, (run.get, start))

    def forms(self, rows: Ints | slice) -> dict[Form, int]:
        """The different outputs among these rows, each with the first place that has it."""
        if self._uniform:
            return {self.output: 0} if self.output else {}
        kinds = np.where(self._count[rows] > 0, self._kind[rows], -1).tolist()
        return {self.outputs[kind]: place for place, kind in reversed(list(enumerate(kinds))) if kind >= 0}

    def _fail(self, row: int, error: Error, failures: Failures) -> None:
        if isinstance(error, StaleLengthError):
            self.cells.report_stale_length(int(self._which[row]))
        failures.add(row, error)

    def _staged_frames(self, memory: Ints, row: int) -> Ints:
        first = self._first[row]
        last = first + self._count[row] * self._form.frame_bytes
        verify(int(self._checksum[row]), memory[first - self._header_bytes[row] : last])
        return memory[first:last].view(self._form.dtype)

    def _confirm_empty(self, row: int) -> None:
        """Nothing else would notice that a user's code now gives frames for an example that had none."""
        kind = self._kind[row]
        if kind >= 0 and not self._total[row] and self._fields[kind].runs_own_code and not self.axis.audio:
            ref = self.cells.ref(int(self._which[row]))
            assert ref is not None
            self._fields[kind].array(ref)

    def _read(self, row: int, out: Ints) -> None:
        count = int(self._count[row])
        low = int(self._low[row])
        if count < len(out):
            out[...] = 0
            out = out[self._before[row] :][:count]
        if not count:
            self._confirm_empty(row)
        elif row in self._runs:
            run, start = self._runs[row]
            out[...] = run()[low - start : low - start + count]
        elif self._staged:
            cast_into(out, self._staged_frames(self._staged.get(), row).reshape(out.shape))
        elif ref := self.cells.ref(int(self._which[row]), whole=self._whole[row]):
            self._fields[self._kind[row]].read(ref, low, out)

    def _array(self, row: int, output: Form) -> Ints:
        if output.dtype or not self._count[row]:
            self._read(row, out := np.empty((self.size[row], *output.shape), output.dtype or np.float32))
            return out
        # Only decoding tells this field's type.
        ref = None if row in self._runs else self.cells.ref(int(self._which[row]))
        whole = self._runs[row][0]() if ref is None else self._fields[self._kind[row]].array(ref)
        if len(whole) == self.size[row] and not self._context:
            return whole.copy()
        return self._array(row, Form("", whole.dtype.str, whole.shape[1:]))

    def arrays(self, rows: Ints, output: Form, failures: Failures) -> list[Ints | None]:
        """Each row as a new array with time first, or None if it has failed."""
        arrays: list[Ints | None] = []
        for row in rows.tolist():
            try:
                arrays.append(self._array(row, output))
            except Error as error:
                self._fail(row, error, failures)
                arrays.append(None)
        return arrays

    def fill(self, rows: Ints, out: Ints, layout: Layout, pad: float, failures: Failures) -> None:
        """Writes these rows and their padding into `out`, which is (rows, width, ...)."""
        at_once = self.copies and out.size and not self._context
        if at_once and self._staged and self._fill_from_stage(self._staged, rows, out, layout, pad, failures):
            return
        layout.blank(out, pad)
        if at_once and not self._staged and out.dtype == self._form.dtype and out.flags.c_contiguous:
            self._copy(rows, out, layout, failures)
            return
        for row, view in zip(rows.tolist(), layout.views(out), strict=True):
            try:
                self._read(row, view)
            except Error as error:
                self._fail(row, error, failures)

    def _copy(self, rows: Ints, out: Ints, layout: Layout, failures: Failures) -> None:
        """Reads stored frames straight into their places, and verifies them there."""
        sources = self.cells.sources
        memory = out.data.cast("B")
        places = layout.starts * self._form.frame_bytes
        sizes = layout.lens * self._form.frame_bytes
        shards = self._shard[rows]
        firsts = self._first[rows]
        checksums = self._checksum[rows]
        threaded = threading.current_thread() is not threading.main_thread()
        done = threaded and read_batched(sources, shards, firsts, out, places, sizes)
        if done and not checksums.any():
            return
        columns = (rows, shards, firsts, places, places + sizes, self._header_bytes[rows], checksums)
        for row, shard, first, low, high, head, checksum in zip(*(column.tolist() for column in columns), strict=True):
            try:
                if not done:
                    sources[shard].read_into(first, memory[low:high])
                if head:
                    verify(checksum, sources[shard].read(first - head, head), memory[low:high])
                elif checksum != NO_CHECKSUM:
                    verify(checksum, memory[low:high])
            except Error as error:
                failures.add(row, error)

    def _fill_from_stage(
        self, staged: Lazy[Ints], rows: Ints, out: Ints, layout: Layout, pad: float, failures: Failures
    ) -> bool:
        """False if a value is lost in `out`. Then the rows must be read one by one, which tells which."""
        try:
            memory = staged.get()
        except Error as error:
            raise RowError(int(rows[0]), error) from None
        if out.dtype == self._form.dtype:
            self._gather(memory, rows, out, layout, pad)
        elif not self._gather_cast(memory, rows, out, layout, pad):
            return False
        checked = rows[self._checksum[rows] != NO_CHECKSUM]
        if len(checked):
            view = memory.data
            lows = self._first[checked] - self._header_bytes[checked]
            highs = self._first[checked] + self._count[checked] * self._form.frame_bytes
            columns = (checked, lows, highs, self._checksum[checked])
            for row, low, high, checksum in zip(*(column.tolist() for column in columns), strict=True):
                if checksum_of(view[low:high]) != checksum:
                    failures.add(row, damaged())
        return True

    def _gather_cast(self, memory: Ints, rows: Ints, out: Ints, layout: Layout, pad: float) -> bool:
        """False if a value is lost in the type of `out`."""
        if not holds_every(np.dtype(self._form.dtype), out.dtype):
            stored = np.empty(out.shape, self._form.dtype)
            self._gather(memory, rows, stored, layout, 0)
            try:
                cast_into(out, stored)
            except ExampleError:
                return False
        with np.errstate(all="ignore"):  # What lies past a row's end need not fit.
            self._gather(memory, rows, out, layout, pad)
        return True

    def _gather(self, memory: Ints, rows: Ints, out: Ints, layout: Layout, pad: float) -> None:
        frame, dtype, first = self._form.frame_bytes, self._form.dtype, self._first[rows]
        if layout.plain:  # Copy full rows, then blank what overshot.
            out[...] = _records(memory, layout.width * frame)[first].view(dtype).reshape(out.shape)
            if (short := int(layout.lens.min())) < layout.width:
                overshot = np.arange(short, layout.width, dtype=np.int32) >= layout.lens.astype(np.int32)[:, None]
                np.copyto(out[:, short:], pad, "unsafe", overshot.reshape(overshot.shape + (1,) * (out.ndim - 2)))
        else:
            out[...] = pad
            steps = spread(np.zeros_like(first), layout.lens)
            frames = _records(memory, frame)[np.repeat(first, layout.lens) + steps * frame].view(dtype)
            out.reshape(-1, *out.shape[2:])[np.repeat(layout.starts, layout.lens) + steps] = frames.reshape(
                -1, *out.shape[2:]
            )
