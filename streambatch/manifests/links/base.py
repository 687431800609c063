"""What all links share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from streambatch.arrays import AnyArray
from streambatch.errors import ExampleError
from streambatch.fields.array import array_or_bytes
from streambatch.fields.base import guarded, refuse_oversize
from streambatch.formats.kinds import suffix_kind
from streambatch.formats.refs import RAW, Form, Ref
from streambatch.formats.waves import Wave
from streambatch.storage.files import Blob, File

LinkKind = Literal["audio", "array"]

FIELD_OF_KIND: dict[LinkKind, str] = {"audio": "audio", "array": "features"}  # For a value with no name of its own.


def link_kind(name: str, usual: LinkKind = "audio") -> LinkKind:
    """What a file of this name holds."""
    kind = suffix_kind(name) if "." in name else None
    if kind == "array":
        return "array"
    return "audio" if kind == "audio" else usual


@dataclass(frozen=True)
class Payload(ABC):
    """What a conversion needs of a value that it loads only when it writes it."""

    @property
    @abstractmethod
    def kind(self) -> LinkKind: ...

    @abstractmethod
    def load(self) -> bytes | AnyArray | Wave | None:
        """None if the example turns out to have no such value. Raises ExampleError if it is bad."""

    @abstractmethod
    def written_bytes(self) -> int:
        """About what the value takes in a shard. Raises ExampleError if it is plainly bad."""

    @property
    def is_size_rough(self) -> bool:
        """Whether `written_bytes` may be so far off that some values should be loaded to correct it."""
        return False

    def cluster(self) -> str | None:
        """Equal for values that are cheap only together. A shuffled conversion keeps them in one shard."""
        return None


@dataclass(frozen=True)
class Link(Payload):
    """Says how to get a value that lies outside its manifest. Making one touches no file."""

    @abstractmethod
    def open(self) -> Ref:
        """Encoded bytes, or raw frames with their length and form. Raises ExampleError if the value is bad."""

    @property
    @abstractmethod
    def files(self) -> Sequence[str]:
        """Those that the value changes with."""

    @property
    def kind(self) -> LinkKind:
        return "audio"

    def reduced(self) -> "Link":
        """The simplest link to the same value, given the files as they are now."""
        return self

    def written_bytes(self) -> int:
        return int(self.open().data.size)

    def load(self) -> bytes | AnyArray | Wave:
        ref = self.open()
        if ref.form.codec != RAW:
            return array_or_bytes(ref.contents())
        frames: AnyArray = ref.contents()
        return Wave(frames, int(ref.form.rate)) if self.kind == "audio" else frames


@dataclass(frozen=True)
class Broken(Link):
    """A value that is known to be bad, so that it is refused or skipped like one that turns out bad."""

    why: str
    meant: LinkKind = "audio"

    def open(self) -> Ref:
        raise ExampleError(self.why)

    @property
    def files(self) -> Sequence[str]:
        return ()

    @property
    def kind(self) -> LinkKind:
        return self.meant


class _MadeFrames:
    """Raw frames that are made as they are read. `make` takes the first frame and their number."""

    def __init__(self, form: Form, make: Callable[[int, int], AnyArray], *, seeks: bool) -> None:
        self._form = form
        self._make = make
        self.seeks = seeks

    def read(self, offset: int, size: int) -> Any:
        form = self._form
        count = size // form.frame_bytes
        frames = guarded(self._make, offset // form.frame_bytes, count)
        if frames.shape != (count, *form.shape):
            raise ExampleError(
                f"it loads with shape {frames.shape}, where {(count, *form.shape)} is declared. Write it again."
            )
        return np.ascontiguousarray(frames, form.dtype).reshape(-1).view(np.uint8).data

    def read_into(self, offset: int, out: memoryview) -> None:
        out[:] = self.read(offset, len(out))


def made_in_spans(length: int, form: Form, make: Callable[[int, int], AnyArray], *, seeks: bool = True) -> Ref:
    """Frames of a RAW `form`, of which only those that are read get made."""
    refuse_oversize(length, form)
    return Ref(Blob(_MadeFrames(form, make, seeks=seeks), 0, length * form.frame_bytes), length, form)


def made_whole(length: int, form: Form, make: Callable[[], AnyArray]) -> Ref:
    """Frames of a RAW `form` that can only be made all at once, which waits until they are read."""

    def span(start: int, count: int) -> AnyArray:
        frames = make()
        if len(frames) != length:
            raise ExampleError(f"it loads with {len(frames)} frames, where {length} are declared. Write it again.")
        return frames[start : start + count]

    return made_in_spans(length, form, span, seeks=False)


def held(value: AnyArray | Wave) -> Ref:
    """Frames that had to be made to learn their length."""
    if isinstance(value, Wave):
        frames = np.asarray(value.samples, np.float32).reshape(len(value.samples), value.channels)
        rate = value.rate
    else:
        frames = np.atleast_1d(value)
        rate = 0
    if frames.dtype.kind not in "biufc":
        raise ExampleError(f"it is an array of {frames.dtype}, not of numbers. Store numbers.")
    form = Form(RAW, frames.dtype.newbyteorder("=").str, frames.shape[1:], rate)
    return made_whole(len(frames), form, lambda: frames)


def is_encoded(audio: Ref) -> bool:
    """Whether measured audio is the bytes of a file, and not frames that a link makes."""
    return not isinstance(audio.data.source, _MadeFrames)


def seeks(ref: Ref) -> bool:
    """Whether a part of what a link opened can be had without making all of it."""
    source = ref.data.source
    return source.seeks if isinstance(source, _MadeFrames) else isinstance(source, File)
