"""Images (with Pillow) and video (with PyAV)."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from streambatch.arrays import AnyArray, Ints
from streambatch.errors import ExampleError, need, whole
from streambatch.fields.base import Field, Inputs, PadOptions, SequenceField
from streambatch.fields.entries import stack_values
from streambatch.fields.subclasses import overrides
from streambatch.formats.refs import Form, Measure, Refs
from streambatch.storage import bounds
from streambatch.storage.files import Blob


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


@contextlib.contextmanager
def _video(data: Any) -> Iterator[tuple[Any, Any]]:
    options = {"format_whitelist": "mov,mp4,matroska,webm,avi"}  # No playlists, which could open other files.
    with need("av", "video").open(io.BytesIO(data), options=options) as container:
        yield container, container.streams.video[0]


class Video(SequenceField):
    """Gives uint8 (B, T, C, H, W) in RGB. Read its sound with an `sb.Audio` of the same stored name.

    Args:
        stored: A tar member, a column, or a path in JSON or a struct. By default, the field's name in the batch.
        size: A (height, width) to resize to.
        rate: Frames a second. By default, what the file says.
        pad_value, pad_side, pad_to, pad_multiple: What fills the padding, where it goes, a batch's least width, and
            what that width is a multiple of.
        optional: Whether an example may lack it, and then has length 0.
    """

    inputs = Inputs(family="video", kinds=("video", "bytes", "audio"))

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
        with _video(data.view()) as (container, stream):
            form = Form("video", "|u1", (3, stream.height, stream.width), float(stream.average_rate or 0))
            count = 0
            for count, _ in enumerate(container.decode(stream), 1):  # Headers and packets both miscount edited clips.
                if count * form.frame_bytes > bounds.MEMBER_BYTES:
                    raise ExampleError(f"it decodes to over {bounds.MEMBER_BYTES:,} bytes. Split it.")
        return Measure(count, form)

    def output(self, form: Form) -> Form:
        return Form("", "|u1", (3, *self.size) if self.size else form.shape, self.rate or form.rate)

    def mismatch(self, one: Form, other: Form) -> str:
        return "Resize them with size=(height, width)." if one.shape != other.shape else super().mismatch(one, other)

    def decode(self, data: bytes) -> AnyArray:
        height, width = self.size or (None, None)
        with _video(data) as (container, stream):
            frames = [
                frame.to_ndarray(format="rgb24", height=height, width=width) for frame in container.decode(stream)
            ]
        return np.stack(frames).transpose(0, 3, 1, 2)
