"""Links to arrays as Lhotse stores them, and to stretches of arrays. Opening one reads only headers."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.errors import ExampleError, need
from streambatch.fields.array import load_npy, npy_header
from streambatch.fields.base import guarded
from streambatch.formats.refs import RAW, Form, Ref
from streambatch.manifests.links.base import Link, LinkKind, held, made_in_spans, made_whole, seeks
from streambatch.manifests.links.hdf import open_hdf
from streambatch.manifests.links.stored import Stored
from streambatch.storage.files import Blob

_LILCOM_HEADER_BYTES = 128


def raw_frames(link: Link) -> Ref:
    """An array with its length and form, even if it is an `.npy` file."""
    ref = link.open()
    if ref.form.codec == RAW:
        return ref
    blob: Blob = ref.data
    shape, dtype, fortran, skip = npy_header(blob)
    if fortran or not shape or not dtype.isnative:
        return held(load_npy(blob))
    return Ref(blob, shape[0], Form(RAW, dtype.str, shape[1:]), skip)


def _decompressed(chunk: Callable[[int], Blob], chunks: int) -> Ref:
    """Chunks of lilcom, of which all but the last are equally long."""
    lilcom = need("lilcom", "lhotse")

    def shape_of(number: int) -> tuple[int, ...]:
        return tuple(guarded(lilcom.get_shape, chunk(number).read(0, _LILCOM_HEADER_BYTES)))

    last, *frame = shape_of(chunks - 1)
    step = shape_of(0)[0] if chunks > 1 else last

    def make(start: int, count: int) -> AnyArray:
        numbers = range(start // step, (start + count - 1) // step + 1)
        frames = np.concatenate([lilcom.decompress(chunk(number).read()) for number in numbers])
        return np.asarray(frames[start % step :][:count])

    return made_in_spans(step * (chunks - 1) + last, Form(RAW, "<f4", tuple(frame)), make, seeks=chunks > 1)


class _OfArray(Link):
    @property
    def kind(self) -> LinkKind:
        return "array"


@dataclass(frozen=True)
class Lilcom(_OfArray):
    stored: Stored
    sizes: tuple[int, ...] = ()  # Of its chunks, if it has several.

    def open(self) -> Ref:
        blob: Blob = self.stored.open().data
        sizes = self.sizes or (blob.size,)
        offsets = list(itertools.accumulate(sizes, initial=blob.offset))
        return _decompressed(lambda number: Blob(blob.source, offsets[number], sizes[number]), len(sizes))

    @property
    def files(self) -> Sequence[str]:
        return self.stored.files


@dataclass(frozen=True)
class LhotseHdf(_OfArray):
    """A dataset that holds an array, one string of lilcom, or a list of them."""

    path: str
    dataset: str

    def _open(self) -> Ref:
        dataset = open_hdf(self.path)[self.dataset]
        if dataset.dtype.kind == "V":
            return _decompressed(lambda _: Blob.of(dataset[()].tobytes()), 1)
        if dataset.dtype.kind == "O":
            return _decompressed(lambda number: Blob.of(dataset[number].tobytes()), len(dataset))
        form = Form(RAW, dataset.dtype.newbyteorder("=").str, dataset.shape[1:])
        return made_in_spans(len(dataset), form, lambda start, count: dataset[start : start + count])

    def open(self) -> Ref:
        return guarded(self._open)

    @property
    def files(self) -> Sequence[str]:
        return (self.path,)


@dataclass(frozen=True)
class Frames(_OfArray):
    """Up to `count` frames of an array, with time as the first axis."""

    array: Link
    start: int
    count: int
    axis: int = 0  # Of time, as it is stored.
    repeats_last: bool = False  # If just one frame is lacking.

    def _time_first(self) -> Ref:
        ref = raw_frames(self.array)
        if not self.axis:
            return ref
        shape = [ref.length, *ref.form.shape]
        if self.axis >= len(shape):
            raise ExampleError(f"its time is axis {self.axis}, but its shape is {shape}. Correct temporal_dim.")
        length = shape.pop(self.axis)
        form = Form(RAW, ref.form.dtype, tuple(shape))
        return made_whole(length, form, lambda: np.moveaxis(ref.contents(), self.axis, 0))

    def open(self) -> Ref:
        ref = self._time_first()
        span = range(ref.length)[self.start : self.start + self.count]
        if self.count and not span:
            raise ExampleError(f"it starts at frame {self.start} of only {ref.length}. Correct its times.")
        if self.repeats_last and len(span) == self.count - 1:
            return made_whole(self.count, ref.form, lambda: ref.frames(self.start, len(span))[[*range(len(span)), -1]])

        def make(start: int, count: int) -> AnyArray:
            return ref.frames(self.start + start, count)

        return made_in_spans(len(span), ref.form, make, seeks=seeks(ref))

    @property
    def files(self) -> Sequence[str]:
        return self.array.files

    def reduced(self) -> Link:
        is_whole = not self.start and not self.axis and raw_frames(self.array).length == self.count
        return self.array if is_whole else self
