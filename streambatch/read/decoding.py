"""Moves one sequence field of a window's rows into their batches, by decoding each value."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streambatch.arrays import AnyArray, Ints, Mask
from streambatch.corpus.values import ShardRanges, Values
from streambatch.errors import Error, StaleLengthError
from streambatch.fields.base import SequenceField, read_frames
from streambatch.formats.refs import RAW, Form, Ref
from streambatch.plan.integers import run_edges, stable_order
from streambatch.read.failures import Failures
from streambatch.read.pad import Layout
from streambatch.read.spans import Spans
from streambatch.storage.buffer import Buffer, Lazy, Need

_BRIEF_BYTES = 128 << 10  # Converting less than this is over before another thread has woken.
_TILE = 1 << 18  # Stored units that are decoded at once for the small chunks of a long recording.
_MARGIN = 8192  # Stored frames around a span that resampling and framing may reach.
_LARGE_BYTES = 4 << 20  # Of a compressed recording that is not fetched whole for a small part of it.


class Decoded(NamedTuple):
    """For each row, the frames [low, high) of its example that are decoded to give it."""

    low: Ints
    high: Ints


class SharedSpan(NamedTuple):
    """Decoded once, and kept until the last row that takes from it."""

    frames: Lazy[AnyArray]
    low: int


def _seeks(spans: Spans) -> Mask:
    return spans.by_way([field.seeks(form) for field, form, _ in spans.ways]) & ~spans.values.needs_whole[spans.place]


def _is_raw(spans: Spans) -> Mask:
    return spans.by_way([way.stored.codec == RAW for way in spans.ways]) & spans.in_place


def _ref(values: Values, ranges: ShardRanges, place: int, *, verified: bool = True) -> Ref:
    ref = values.ref(place, ranges, verified=verified)
    assert ref is not None  # An example with no value has no frames.
    return ref


def _decode(field: SequenceField, ref: Callable[[], Ref], start: int, count: int) -> AnyArray:
    return read_frames(field, ref(), start, count)


def _repeat(out: AnyArray, period: int) -> None:
    """Fills `out` with copies of its first frames."""
    while period < len(out):
        out[period : 2 * period] = out[: min(period, len(out) - period)]
        period *= 2


class Decoder:
    """The way that serves every field. Its subclasses in copying.py are faster where frames lie as they are."""

    copies = False

    def __init__(self, spans: Spans, buffer: Buffer, ranges: ShardRanges) -> None:
        """The buffer serves what `needs` gave, from `ranges`."""
        self.spans = spans
        self._ranges = ranges
        decoded = self._decoded(spans)
        self._is_whole = decoded.high - decoded.low == spans.total  # Only such a read can be verified.
        self._shared = self._shared_spans(decoded, buffer)

    @staticmethod
    def _decoded(spans: Spans) -> Decoded:
        """It depends on the row alone, so the samples do too."""
        low = spans.low
        high = low + spans.count
        tile = max(_TILE // spans.hop, 1)
        if 0 < spans.reach <= tile // 4:
            is_short = spans.total <= 2 * tile
            low = np.where(is_short, 0, low - low % tile)
            high = np.where(is_short, spans.total, np.minimum(low + tile + spans.reach, spans.total))
        seeks = _seeks(spans)
        return Decoded(np.where(seeks, low, 0), np.where(seeks, high, spans.total))

    @classmethod
    def needs(cls, spans: Spans) -> list[Need]:
        """The stored bytes behind each row."""
        values = spans.values
        decoded = cls._decoded(spans)
        size = values.size[spans.place]
        skip = values.skip[spans.place]
        length = np.maximum(values.length[spans.place], 1)
        total = np.maximum(spans.total, 1)
        frame_bytes = (size - skip) // length
        is_raw = _is_raw(spans)
        low = np.where(is_raw, skip + (decoded.low * length // total - _MARGIN) * frame_bytes, 0)
        high = np.where(is_raw, skip + (decoded.high * length // total + _MARGIN) * frame_bytes, size)
        # Where a small part of a large compressed recording lies, only seeking can tell.
        is_sought = _seeks(spans) & ~is_raw & ((decoded.high - decoded.low) * 4 < total) & (size > _LARGE_BYTES)
        high = np.where(is_sought, 0, np.minimum(high, size))
        return values.needs(spans.place, spans.turn, np.maximum(low, 0), high)

    @property
    def heavy(self) -> bool:
        """Whether filling is mostly work during which other threads can run."""
        spans = self.spans
        is_brief = spans.axis.hop == 1 and spans.output_bytes < len(spans) * _BRIEF_BYTES and _is_raw(spans).all()
        return spans.values.has_payload and not is_brief

    def _shared_spans(self, decoded: Decoded, buffer: Buffer) -> dict[int, SharedSpan]:
        """By row, for those that take less than is decoded for them, or the same as another row."""
        spans = self.spans
        takes_less = decoded.high - decoded.low > spans.count
        if not takes_less.any() and len(spans) == len(spans.values.variant):
            return {}
        shared: dict[int, SharedSpan] = {}
        order = stable_order(spans.place, decoded.low, decoded.high)
        edges = run_edges(spans.place[order], decoded.low[order], decoded.high[order])
        for start, end in pairwise(edges.tolist()):
            rows = order[start:end].tolist()
            row = rows[0]
            if spans.variant[row] < 0 or (len(rows) == 1 and not takes_less[row]):
                continue
            low = int(decoded.low[row])
            # A method would make a cycle, and the window would be freed only by the collector.
            ref = partial(_ref, spans.values, self._ranges, int(spans.place[row]), verified=self._is_whole[row])
            frames = Lazy(partial(_decode, self._field(row), ref, low, int(decoded.high[row]) - low))
            buffer.hold(frames, int(spans.turn[rows[-1]]))
            shared |= dict.fromkeys(rows, SharedSpan(frames, low))
        return shared

    def _field(self, row: int) -> SequenceField:
        return self.spans.ways[int(self.spans.variant[row])].field

    def _ref(self, row: int, *, verified: bool = True) -> Ref:
        return _ref(self.spans.values, self._ranges, self.spans.place.item(row), verified=verified)

    def _fail(self, row: int, error: Error, failures: Failures) -> None:
        if isinstance(error, StaleLengthError):
            self.spans.values.report_stale_length(self.spans.place.item(row))
        failures.add(row, error)

    def _confirm_empty(self, row: int) -> None:
        """Nothing else would notice that a user's code now gives frames for an example that had none."""
        spans = self.spans
        if spans.variant[row] >= 0 and not spans.total[row] and self._field(row).runs_own_code and not spans.axis.audio:
            self._field(row).load(self._ref(row))

    def _read_inside(self, row: int, out: AnyArray) -> None:
        """The frames that a row takes from its example."""
        low = self.spans.low.item(row)
        if shared := self._shared.get(row):
            start = low - shared.low
            out[...] = shared.frames.get()[start : start + len(out)]
        else:
            self._field(row).read(self._ref(row, verified=self._is_whole.item(row)), low, out)

    def _read(self, row: int, out: AnyArray) -> None:
        spans = self.spans
        count = spans.count.item(row)
        inside = out
        if count < len(out):
            out[...] = self._field(row).pad_value if spans.pads else 0
            before = spans.before.item(row)
            inside = out[before : before + count]
        if count:
            self._read_inside(row, inside)
        else:
            self._confirm_empty(row)
        if spans.period is not None:
            _repeat(out, spans.period.item(row))

    def _array(self, row: int, output: Form) -> AnyArray:
        spans = self.spans
        if not output.dtype and spans.count[row]:  # Only decoding tells this field's type.
            shared = self._shared.get(row)
            decoded = shared.frames.get() if shared else self._field(row).load(self._ref(row))
            if len(decoded) == spans.size[row] and not spans.has_context:
                return decoded.copy()
            output = Form(dtype=decoded.dtype.str, shape=decoded.shape[1:])
        out = np.empty((spans.size[row], *output.shape), output.dtype or np.float32)
        self._read(row, out)
        return out

    def arrays(self, rows: Ints, output: Form, failures: Failures) -> list[AnyArray | None]:
        """Each row as a new array with time first, or None if it has failed."""
        arrays: list[AnyArray | None] = []
        for row in rows.tolist():
            try:
                arrays.append(self._array(row, output))
            except Error as error:
                self._fail(row, error, failures)
                arrays.append(None)
        return arrays

    def fill(self, rows: Ints, out: AnyArray, layout: Layout, pad: float, failures: Failures) -> None:
        """Writes these rows and their padding into `out`, which is (rows, width, ...)."""
        self._fill_row_by_row(rows, out, layout, pad, failures)

    def _fill_row_by_row(self, rows: Ints, out: AnyArray, layout: Layout, pad: float, failures: Failures) -> None:
        layout.blank(out, pad)
        for row, view in zip(rows.tolist(), layout.views(out), strict=True):
            try:
                self._read(row, view)
            except Error as error:
                self._fail(row, error, failures)
