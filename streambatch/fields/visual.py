"""Images (with Pillow) and video (with PyAV)."""

import io
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, Unpack

import numpy as np

from streambatch.arrays import AnyArray, Ints
from streambatch.errors import ExampleError, need, whole
from streambatch.fields import timeline
from streambatch.fields.audio import resampled_length
from streambatch.fields.base import Field, Inputs, PadOptions, SequenceField, refuse_oversize
from streambatch.fields.entries import stack_values
from streambatch.fields.subclasses import overrides
from streambatch.formats.refs import Form, Measure, Ref, Refs, by_form
from streambatch.storage import bounds
from streambatch.storage.files import Blob

T = TypeVar("T")


def _size(size: tuple[int, int] | None) -> tuple[int, int] | None:
    return None if size is None else (whole("The height", size[0]), whole("The width", size[1]))


def _picture(stream: Any) -> Any:
    # Naming the formats keeps out EPS, for which Pillow would run Ghostscript.
    return need("PIL.Image", "image").open(stream, formats=("PNG", "JPEG", "WEBP", "BMP", "PPM", "TIFF", "GIF"))


class Image(Field):
    """Gives uint8 (B, H, W, C), or a list if the corpus's sizes differ.

    Args:
        stored: A tar member, a column, or a path in JSON or a struct. By default, the field's name in the batch.
        mode: Pillow's name for the channels, such as "RGB" or "L".
        size: A (height, width) to resize to.
        optional: Whether an example may lack it, and then has None.
    """

    # A Parquet struct with bytes looks like audio unless its metadata says more.
    inputs = Inputs(family="image", kinds=("image", "bytes", "audio"))

    def __init__(
        self,
        stored: str | None = None,
        *,
        mode: str = "RGB",
        size: tuple[int, int] | None = None,
        optional: bool = False,
    ) -> None:
        super().__init__(stored, optional=optional)
        self.mode = mode
        self.size = _size(size)
        if not self.settles_entry:  # Then it is not measured as an image.
            self.inputs = replace(self.inputs, family="bytes")

    @property
    def signature(self) -> str:
        return f"{super().signature}:{self.settles_entry}:{self.mode}:{self.size}"

    def measure(self, data: Any) -> Measure:
        if not self.settles_entry:  # A user's decoder may know other formats.
            return super().measure(data)
        with _picture(data.open()) as stored:
            return Measure(form=Form("image", "|u1", (stored.height, stored.width)))

    def decode(self, data: bytes) -> AnyArray:
        with _picture(io.BytesIO(data)) as stored:
            image = stored.convert(self.mode)
        return np.atleast_3d(np.array(image.resize(self.size[::-1]) if self.size else image))

    def collate(self, values: list[Any]) -> Any:
        return stack_values(values)

    @property
    def settles_entry(self) -> bool:
        return not overrides(self, "decode", "collate")

    def entry_forms(self, refs: Refs) -> tuple[Ints, list[Form]]:
        pixel = np.atleast_3d(np.array(need("PIL.Image", "image").new(self.mode, (1, 1))))
        forms = [Form("", pixel.dtype.str, (*(self.size or form.shape), pixel.shape[2])) for form in refs.forms]
        return refs.form, forms


class Video(SequenceField):
    """Gives uint8 (B, T, C, H, W) in RGB. An `sb.Audio` of the same stored name gives its sound, in step with it.

    Each frame is the one that is on screen at its time, so a variable frame rate becomes a constant one.

    Args:
        stored: A tar member, a column, or a path in JSON or a struct. By default, the field's name in the batch.
        size: A (height, width) to resize to.
        rate: Frames a second. Video at another rate has frames dropped or repeated. By default, what the file says.
        pad_value, pad_side, pad_to, pad_multiple: What fills the padding, where it goes, a batch's least width, and
            what that width is a multiple of.
        optional: Whether an example may lack it, and then has length 0.
    """

    # The family "video" holds counts of stored frames, whatever their times.
    inputs = Inputs(family="timed video", kinds=("video", "bytes", "audio"))

    def __init__(
        self,
        stored: str | None = None,
        *,
        size: tuple[int, int] | None = None,
        rate: float | None = None,
        **options: Unpack[PadOptions],
    ) -> None:
        super().__init__(stored, rate=rate, **options)
        self.size = _size(size)

    @property
    def signature(self) -> str:
        return f"{super().signature}:{self.size}"

    def measure(self, data: Blob) -> Measure:
        shapes, line = _played(data.view(), lambda frame: (3, frame.height, frame.width))
        return Measure(line.length, Form("video", "|u1", shapes[0], line.rate))

    def output(self, form: Form) -> Form:
        return Form("", "|u1", (3, *self.size) if self.size else form.shape, self.rate or form.rate)

    def mismatch(self, one: Form, other: Form) -> str:
        if one.shape != other.shape:
            return "Resize them with size=(height, width)."
        return "Resample them with sb.Video(..., rate=25)."

    def lengths(self, length: Ints, form: Ints, forms: Sequence[Form]) -> Ints:
        if not self.rate:
            return length
        rates = by_form([found.rate or self.rate for found in forms], form, 1)
        return _resampled(length.astype(np.int64), rates, self.rate)

    def load(self, ref: Ref) -> AnyArray:
        return super().load(ref._replace(length=self.ref_length(ref)))

    def decode(self, data: bytes) -> AnyArray:
        height, width = self.size or (None, None)
        frames, line = _played(data, lambda frame: frame.to_ndarray(format="rgb24", height=height, width=width))
        rate = self.rate or line.rate
        count = int(_resampled(line.length, line.rate, rate))
        refuse_oversize(count, Form(shape=frames[0].shape))
        return np.stack([frames[at] for at in line.picks(rate, count)]).transpose(0, 3, 1, 2)


def _resampled(length: Ints | int, old: AnyArray | float, new: float) -> Ints:
    """A clip keeps at least one frame."""
    return np.asarray(np.maximum(resampled_length(length, old, new), length > 0), np.int64)


def _played(data: bytes | memoryview, take: Callable[[Any], T]) -> tuple[list[T], timeline.Timeline]:
    """What `take` makes of each stored frame, and their times. Headers and packets both miscount edited clips."""
    taken = []
    shown = []
    with timeline.opened(io.BytesIO(data)) as container:
        stream = next(iter(timeline.moving_pictures(container) or container.streams.video), None)
        for frame, when in timeline.shown_frames(container, stream) if stream else ():
            taken.append(take(frame))
            shown.append(when)
            if len(taken) * 3 * frame.height * frame.width > bounds.MEMBER_BYTES:
                raise ExampleError(f"it decodes to over {bounds.MEMBER_BYTES:,} bytes. Split it.")
        if not taken:
            raise ExampleError("it has no picture. Remove it, or skip unreadable examples.")
        sounds = container.streams.audio
        sound_start = timeline.first_time(data, sounds[0]) if sounds else None
        return taken, timeline.Timeline.of(shown, stream, sound_start)
