"""The heavy values of an entry, which are loaded only when its shard is written.

Bytes that lie in a file are a `Ref`, as in an index. Anything else is `Computed`. A value that is already known to be
bad is its `ExampleError`, so that it is refused or skipped like one that turns out bad.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from streambatch.errors import ExampleError, ShardError
from streambatch.fields.array import array_or_bytes
from streambatch.fields.base import guarded
from streambatch.formats.refs import Ref
from streambatch.storage.files import Blob, File, LocalFile
from streambatch.storage.inflate import UnpackedFile


@dataclass(frozen=True)
class Computed:
    """What a module-level `function(*arguments)` returns: bytes, an array or a Wave."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    size: int  # About the bytes that it will take in a shard.
    source: str  # Where it comes from, for messages.
    cluster: str | None = None  # Equal for values that are cheap only together. Shuffling keeps them in one shard.
    rough: bool = False  # Whether `size` may be so far off that some such values should be loaded to correct it.


Pending = Ref | Computed | ExampleError


def file_ref(path: str, offset: int = 0, size: int | None = None) -> Ref | ExampleError:
    """A local file, or a range of one."""
    try:
        file = LocalFile.at(path)
    except OSError as error:
        return ExampleError(f"{path} cannot be read ({error.strerror}). Restore it.")
    return Ref(Blob(file, offset, file.size - offset if size is None else size))


def file_of(ref: Ref) -> File:
    file: File = ref.data.source
    return file


def open_ref(ref: Ref) -> Ref:
    """Verified, and ready to be read. A file that is lost or too short is the fault of this one example."""
    file = ref.data.source
    end = ref.data.offset + max(ref.data.size, 0)
    if isinstance(file, LocalFile):
        if end > file.size:
            raise ExampleError(f"{file.name} ends before byte {end:,}. Copy it again.")
        try:
            file.handle()
        except ShardError as error:
            raise ExampleError(str(error)) from error
    return ref.opened(verified=True)


def load(value: Any) -> Any:
    """A pending value as bytes, an array or a Wave. Any other value stays as it is."""
    if isinstance(value, Ref):
        stored = open_ref(value).contents()
        return array_or_bytes(stored) if isinstance(stored, bytes) else stored
    if isinstance(value, Computed):
        return guarded(value.function, *value.arguments)
    if isinstance(value, ExampleError):
        raise ExampleError(str(value))
    return value


def size_of(value: Pending) -> int:
    """About the bytes that it will take in a shard."""
    if isinstance(value, Ref):
        return int(value.data.size)
    if isinstance(value, Computed):
        return value.size
    return 0


def cluster_of(value: Any) -> str | None:
    if isinstance(value, Computed):
        return value.cluster
    if isinstance(value, Ref) and isinstance(value.data.source, UnpackedFile):
        return source_of(value)  # The cache may not hold many inflated archives at once.
    return None


def source_of(value: Any) -> str | None:
    """The file or command that a value comes from."""
    if isinstance(value, Computed):
        return value.source
    if isinstance(value, Ref):
        return file_of(value).name
    return None


def identity(value: Any) -> str:
    """Equal for two values that load the same, in whichever process or run they were made."""
    if isinstance(value, Ref):
        return f"{source_of(value)}:{value.data.offset}:{value.data.size}:{value.checksum}"
    if isinstance(value, Computed):
        return value.function.__name__ + identity(value.arguments)
    if isinstance(value, tuple):
        return f"({', '.join(map(identity, value))})"
    return repr(value)
