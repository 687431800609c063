"""Images (with Pillow) and video (with PyAV)."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import ExampleError, need, whole
from streambatch.fields.base import Field, Form, SequenceField, part_forms
from streambatch.fields.entries import stack_values
from streambatch.formats.part import Part
from streambatch.storage import bounds
from streambatch.storage.files import Blob


def _size(size: tuple[int, int] | None) -> tuple[int, int] | None:
    return None if size is None else (whole("The height", size[0]), whole("The width", size[1]))


def _picture(stream: Any) -> Any:
    # Naming the formats keeps out EPS, for which Pillow would run Ghostscript.
    return need("PIL.Image", "image").open(stream, formats=("PNG", "JPEG", "WEBP", "BMP", "PPM", "TIFF", "GIF"))


class Image(Field):
    """Gives uint8 (B, H, W, C), or a list if the corpus's sizes differ. `size` is a (height, width) to resize to."""

    reads = ("image", "bytes", "audio")  # A Parquet struct with bytes looks like audio unless its metadata says more.

    def __init__(
        self,
        stored: str | None = None,
        *,
        mode: str = "RGB",
        size: tuple[int, int] | None = None,
        optional: bool = False,
    ) -> None:
        super().__init__(stored, optional=optional)
        self.mode, self.size = mode, _size(size)

    @property
    def part(self) -> str:
        return f"image:{self.stored}" if self.settles_entry else super().part

    @property
    def signature(self) -> str:
        return f"{super().signature}:{self.settles_entry}:{self.mode}:{self.size}"

    def measure(self, data: Any) -> tuple[int, Form, int]:
        if not self.settles_entry:  # A user's decoder may know other formats.
            return super().measure(data)
        with _picture(data.open()) as stored:
            return 0, Form("image", "|u1", (stored.height, stored.width)), 0

    def decode(self, data: bytes) -> Ints:
        with _picture(io.BytesIO(data)) as stored:
            image = stored.convert(self.mode)
        return np.atleast_3d(np.array(image.resize(self.size[::-1]) if self.size else image))

    def collate(self, values: list[Any]) -> Any:
        return stack_values(values)

    @property
    def settles_entry(self) -> bool:
        return not self.overrides("decode", "collate")

    def entry_forms(self, part: Part) -> tuple[Ints, list[Form]]:
        pixel = np.atleast_3d(np.array(need("PIL.Image", "image").new(self.mode, (1, 1))))
        forms = [Form("", pixel.dtype.str, (*(self.size or form.shape), pixel.shape[2])) for form in part_forms(part)]
        return part["form"], forms


@contextlib.contextmanager
def _video(data: Any) -> Iterator[tuple[Any, Any]]:
    options = {"format_whitelist": "mov,mp4,matroska,webm,avi"}  # No playlists, which could open other files.
    with need("av", "video").open(io.BytesIO(data), options=options) as container:
        yield container, container.streams.video[0]


class Video(SequenceField):
    """Gives uint8 (B, T, C, H, W) in RGB. Read its sound with an `sb.Audio` of the same stored name."""

    family = "video"
    reads = ("video", "bytes", "audio")

    def __init__(self, stored: str | None = None, *, size: tuple[int, int] | None = None, **options: Any) -> None:
        super().__init__(stored, **options)
        self.size = _size(size)

    @property
    def signature(self) -> str:
        return f"{super().signature}:{self.size}"

    def measure(self, data: Blob) -> tuple[int, Form, int]:
        with _video(data.view()) as (container, stream):
            form = Form("video", "|u1", (3, stream.height, stream.width), float(stream.average_rate or 0))
            count = 0
            for count, _ in enumerate(container.decode(stream), 1):  # Headers and packets both miscount edited clips.
                if count * form.frame_bytes > bounds.MEMBER_BYTES:
                    raise ExampleError(f"it decodes to over {bounds.MEMBER_BYTES:,} bytes. Split it.")
        return count, form, 0

    def output(self, form: Form) -> Form:
        return Form("", "|u1", (3, *self.size) if self.size else form.shape, self.rate or form.rate)

    def mismatch(self, one: Form, other: Form) -> str:
        return "Resize them with size=(height, width)." if one.shape != other.shape else super().mismatch(one, other)

    def decode(self, data: bytes) -> Ints:
        height, width = self.size or (None, None)
        with _video(data) as (container, stream):
            frames = [
                frame.to_ndarray(format="rgb24", height=height, width=width) for frame in container.decode(stream)
            ]
        return np.stack(frames).transpose(0, 3, 1, 2)
