"""Which frames of which stored values the rows of a window take, in one sequence field."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streambatch.arrays import Ints, Mask
from streambatch.corpus.values import Values
from streambatch.fields.audio import Audio
from streambatch.fields.base import SequenceField
from streambatch.formats.refs import Form, by_form
from streambatch.plan.crops import CropGrid
from streambatch.plan.rows import NORMAL_SPEED, Axis, Rows, before_speed
from streambatch.read.stretches import Stretches
from streambatch.storage.checksums import NO_CHECKSUM


class Way(NamedTuple):
    """How one variant of the stored values is read."""

    field: SequenceField
    stored: Form
    output: Form


@dataclass(frozen=True, kw_only=True)
class Spans:
    """Each array has an item for each row. A row with context may reach outside its example, and has zeros there."""

    values: Values
    axis: Axis
    ways: list[Way]  # One for each variant of the values.
    place: Ints  # Of the row's example among the values.
    turn: Ints  # The number of its batch in the window.
    size: Ints  # The row's frames.
    total: Ints  # The example's frames.
    low: Ints  # The first of those that the row takes.
    count: Ints  # How many it takes.
    before: Ints  # The row's frames that lie before the example.
    reach: int  # The longest chunk, if the field is cut on a grid.
    hop: int  # Stored units in a frame.
    pads: bool = False  # Whether the rest of a row holds the field's pad value, and not zeros.
    period: Ints | None = None  # The frames after which a row repeats itself, if short crops wrap.

    def __len__(self) -> int:
        return len(self.place)

    @cached_property
    def variant(self) -> Ints:
        return self.values.variant[self.place]

    @cached_property
    def used(self) -> list[Way]:
        """The ways that give some row a frame."""
        filled = (self.count > 0) & (self.variant >= 0)
        return [self.ways[variant] for variant in np.flatnonzero(np.bincount(self.variant[filled])).tolist()]

    @cached_property
    def common_output(self) -> Form | None:
        """None if the rows differ in it, or if none has a frame."""
        outputs = {way.output for way in self.used}
        return outputs.pop() if len(outputs) == 1 else None

    @cached_property
    def has_context(self) -> bool:
        return bool((self.count != self.size).any())

    @cached_property
    def in_place(self) -> Mask:
        """The rows whose stored bytes are the value itself, and do not only lead to it."""
        direct = ~self.values.gzip
        direct[list(self.values.links)] = False
        return direct[self.place]

    @cached_property
    def output_bytes(self) -> int:
        return int(self.count.sum()) * self.used[0].output.frame_bytes if self.used else 0

    @cached_property
    def stretches(self) -> Stretches:
        """Only for raw frames of one form."""
        values = self.values
        frame_bytes = self.used[0].stored.frame_bytes
        checksum = np.where(self.count == self.total, values.checksum[self.place], NO_CHECKSUM)
        skip = values.skip[self.place]
        return Stretches(
            shard=values.shard[self.place],
            offset=values.offset[self.place] + skip + self.low * frame_bytes,
            size=self.count * frame_bytes,
            checksum=checksum,
            header=np.where(checksum == NO_CHECKSUM, 0, skip),
        )

    def by_way(self, traits: list[bool]) -> Mask:
        """Each row's item of `traits`, which has one for each way. False for a row with no value."""
        return by_form(traits, self.variant, False)

    def outputs(self, rows: Ints) -> dict[Form, int]:
        """The different outputs among these rows, each with the first row that has it."""
        found: dict[Form, int] = {}
        for row in rows[self.count[rows] > 0].tolist():
            if self.variant[row] >= 0:
                found.setdefault(self.ways[self.variant[row]].output, row)
        return found


def _ways(values: Values, *, waveform: bool) -> list[Way]:
    ways = []
    for field, form in values.variants:
        assert isinstance(field, SequenceField)
        reader = field.waveform_field() if waveform and isinstance(field, Audio) else field
        ways.append(Way(reader, form, reader.output(form)))
    return ways


def spans_of(
    values: Values, axis: Axis, place: Ints, turn: Ints, start: Ints, size: Ints, *, reach: int, waveform: bool
) -> Spans:
    """For rows that are `size` frames from `start`. With `waveform`, a feature field gives its audio."""
    ways = _ways(values, waveform=waveform)
    stored = values.length[place]
    if any(way.field.rate for way in ways):  # It may be resampled.
        variants = values.variant[place]
        for variant, (field, form, _) in enumerate(ways):
            own = variants == variant
            stored[own] = field.lengths(stored[own], np.zeros(1, np.int64), [form])
    if waveform:
        size = axis.stored_span(start, size, stored)
        start = start * axis.hop
        reach = reach and axis.samples(reach + 1) - 1  # The last frame owns the remainder.
    total = stored if waveform else axis.frames(stored)
    low = np.maximum(start, 0)
    return Spans(
        values=values,
        axis=axis,
        ways=ways,
        place=place,
        turn=turn,
        size=size,
        total=total,
        low=low,
        count=np.maximum(np.minimum(start + size, total) - low, 0),
        before=low - start,
        reach=reach,
        hop=1 if waveform else axis.hop,
    )


def cropped_spans(spans: Spans, crop: CropGrid | None, at: int, rows: Rows) -> Spans:
    """The spans of axis `at`, cut or filled to just what gives a full crop at each row's speed."""
    if crop is None or not crop.holds_size:
        return spans
    taken = rows.size[at]
    frames = crop.size[crop.chunked.index(at), 0]
    hop = spans.axis.hop // spans.hop  # Above 1 if these are the samples behind features.
    full = before_speed(crop.samples(at) if hop > 1 else frames, rows.speed)
    is_resampled = rows.speed != NORMAL_SPEED
    size = np.where(is_resampled, np.minimum(spans.size, full), spans.size)
    if not crop.fills:
        return replace(spans, size=size, count=np.minimum(spans.count, size))
    is_short = (taken > 0) & np.where(is_resampled, size < full, taken < frames)
    filled = np.where(is_short, full, size)
    if crop.short != "wrap":
        return replace(spans, size=filled, count=np.minimum(spans.count, size), pads=True)
    period = np.where(is_short, taken * hop, filled)
    return replace(spans, size=filled, count=np.minimum(spans.count, np.minimum(size, period)), period=period)
