"""What every format of shard offers."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import pyarrow as pa

from streambatch.errors import OptionError
from streambatch.formats.listing import Column, Listing
from streambatch.formats.member_names import NameRule
from streambatch.formats.refs import Measurer, Refs
from streambatch.storage.buffer import Extent
from streambatch.storage.files import File, LocalFile, Ranges
from streambatch.storage.settings import Storage


class Shard(ABC):
    """Examples in order, and where their values lie. It comes from `scan`, or from the listing that an index kept."""

    format: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ()  # By which a folder's files are known as shards. In lower case.

    def __init__(self, file: File, listing: Listing, storage: Storage) -> None:
        self.file = file
        self.listing = listing
        self.storage = storage

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        """Whether a file that starts with these 512 bytes is of this format."""
        return False

    @classmethod
    def scan(cls, file: File, storage: Storage, rule: NameRule) -> Self:
        """Lists a file's examples. `rule` splits the names of an archive's members into key and field."""
        raise NotImplementedError

    @classmethod
    def records(cls, file: File, storage: Storage, rule: NameRule | None) -> Iterator["Record"]:
        """The examples in one pass over the file, for a stream. With no `rule`, its first members suggest one."""
        raise OptionError(f"{file.name} cannot be read in one pass, so it needs an index. Leave out stream=True.")

    @classmethod
    def member_names(cls, file: File, storage: Storage, *, first_only: bool) -> list[str]:
        """What a NameRule is judged on. There are none in a table, or in a shard that streambatch wrote."""
        return []

    @classmethod
    def count(cls, file: File) -> int | None:
        """The file's examples, if it says so without being read through."""
        return None

    @property
    def data(self) -> File:
        """The file that offsets refer to."""
        return self.file

    @abstractmethod
    def refs(self, column: Column, measure: Measurer) -> Refs:
        """Where each example's value lies. Arrays that lie as raw frames need no `measure`."""

    @abstractmethod
    def small_values(self, column: Column) -> pa.Array | list[Any]:
        """Each example's text, number or JSON: None where it has none, an ExampleError where that is unreadable."""

    def load(self, extent: Extent) -> Ranges:
        """The bytes of an extent that `refs` has named."""
        raise NotImplementedError

    def verify_structure(self) -> None:  # noqa: B027
        """Raises ShardError if what lies around the values is damaged, or is not what was listed."""


class OwnFile(LocalFile):
    """A shard that was made in the cache. Messages call it by the name of what it was made from."""

    format: ClassVar[type[Shard]]

    def __init__(self, file: LocalFile, name: str) -> None:
        vars(self).update(vars(file))
        self._name = name

    @property
    def name(self) -> str:
        return self._name


class Origin(ABC):
    """Where some records of a stream come from. Those of equal origins can lie in one shard."""

    @abstractmethod
    def shard(self, records: Sequence["Record"]) -> Shard:
        """A shard in memory that holds these records, whose origins all equal this one."""

    def detached(self, records: Sequence["Record"]) -> Sequence["Record"]:
        """The same records, holding on to no memory but their own."""
        return records


class Record(NamedTuple):
    """One example of a stream, in memory. Only its origin knows what the content is."""

    key: str | None
    content: Any
    size: int  # About the memory that it takes.
    origin: Origin
    shard_name: str  # For messages.
    row: int  # Its number in that shard or stream.


def by_origin(records: Sequence[Record]) -> list[list[Record]]:
    """The runs of records that can lie in one shard."""
    runs: list[list[Record]] = []
    for _, same in itertools.groupby(records, lambda record: id(record.origin)):  # Equality is slow to tell.
        run = list(same)
        if runs and runs[-1][0].origin == run[0].origin:
            runs[-1] += run
        else:
            runs.append(run)
    return runs


def name_of(records: Sequence[Record]) -> str:
    """What messages call the shard that these records make."""
    first = records[0].shard_name
    return first if first == records[-1].shard_name else f"{first} and those read after it"
