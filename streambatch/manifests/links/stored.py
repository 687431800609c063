"""Links to values that lie in a file just as they are needed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from streambatch.errors import ExampleError, ShardError
from streambatch.formats.refs import RAW, Form, Ref
from streambatch.manifests.links.base import Broken, Link, LinkKind
from streambatch.storage.files import Blob, LocalFile


def _missing(path: str) -> ExampleError:
    folder = os.path.dirname(path)
    what = path if os.path.isdir(folder) else f"{path} is missing: the folder {folder}"
    return ExampleError(f"{what} does not exist. If paths start elsewhere, give that folder as --root or root=.")


def not_local(url: str, meant: LinkKind = "audio") -> Broken:
    return Broken(f"it names the URL {url!r:.100}, and a manifest's files must be local. Download them.", meant)


def _status(path: str) -> LocalFile:
    try:
        return LocalFile.at(path)
    except (FileNotFoundError, NotADirectoryError):
        raise _missing(path) from None
    except (OSError, ValueError) as error:
        raise ExampleError(f"{path!r:.200} cannot be read ({error}). Restore it, or correct the path.") from None


def opened_file(path: str) -> LocalFile:
    """A file that is lost or locked is the fault of the one example that names it."""
    file = _status(path)
    if not os.path.isfile(path):  # Opening a pipe would wait for ever.
        raise ExampleError(f"{path} is not a file. Correct the path.")
    try:
        file.handle()
    except ShardError as error:
        raise ExampleError(str(error)) from error
    return file


def _range(file: LocalFile, offset: int, size: int | None) -> Blob:
    end = file.size if size is None else offset + size
    if not offset <= end <= file.size:
        raise ExampleError(f"{file.name} ends before byte {max(offset, end):,}. Copy it again.")
    return Blob(file, offset, end - offset)


@dataclass(frozen=True)
class Stored(Link):
    """An audio or `.npy` file, which may be a range of a larger one."""

    path: str
    offset: int = 0
    size: int | None = None  # None for all the rest.
    holds: LinkKind = "audio"

    def open(self) -> Ref:
        return Ref(_range(opened_file(self.path), self.offset, self.size))

    @property
    def files(self) -> Sequence[str]:
        return (self.path,)

    @property
    def kind(self) -> LinkKind:
        return self.holds

    def written_bytes(self) -> int:
        return _range(_status(self.path), self.offset, self.size).size


@dataclass(frozen=True)
class RawFrames(Link):
    """Frames that lie one after another, with no header."""

    path: str
    offset: int
    length: int
    dtype: str
    shape: tuple[int, ...] = ()  # Of one frame.

    def open(self) -> Ref:
        form = Form(RAW, self.dtype, self.shape)
        return Ref(_range(opened_file(self.path), self.offset, self.length * form.frame_bytes), self.length, form)

    @property
    def files(self) -> Sequence[str]:
        return (self.path,)

    @property
    def kind(self) -> LinkKind:
        return "array"
