"""The shards of one source, before any field is chosen."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

from streambatch.arrays import Ints
from streambatch.corpus.index import ShardIndex
from streambatch.corpus.indexing import open_index
from streambatch.corpus.naming import naming_of
from streambatch.fields.base import Field
from streambatch.fields.binding import bind
from streambatch.formats.listing import Listing
from streambatch.formats.locations import SAMPLED_SHARDS, spread_over
from streambatch.manifests.report import Report
from streambatch.storage.cores import usable_cores
from streambatch.storage.files import File
from streambatch.storage.progress import Progress
from streambatch.storage.settings import Storage, digest
from streambatch.storage.transports import CONNECTIONS

T = TypeVar("T")
F = TypeVar("F", bound=Field)

_MOST_THREADS = 8


def each_shard(files: Sequence[File], work: Callable[[int], T], *, threaded: bool = True) -> Iterator[T]:
    """`work` for every shard number, in order, with a progress bar if it takes long."""
    pool = ThreadPoolExecutor(CONNECTIONS if files[0].remote else min(usable_cores(), _MOST_THREADS))
    run = pool.map if threaded and len(files) > 1 else map
    try:
        yield from Progress(run(work, range(len(files))), "Indexing", len(files), unit="shard", delay=2, leave=False)
    finally:
        pool.shutdown(cancel_futures=True)


class Shards(ABC):
    """Files with indexes, or the part of a stream that is in memory."""

    files: Sequence[File]
    storage: Storage
    name: str  # For messages.
    identity: str | None  # Names these very bytes, and how they are split into examples. With none, nothing is cached.

    @property
    @abstractmethod
    def listings(self) -> Sequence[Listing]:
        """Those of a few shards, from which names are learnt."""

    @abstractmethod
    def index(self, number: int, fields: Sequence[Field], *, verify: bool = False) -> ShardIndex:
        """With an `identity`, fields that run a user's code are left unmeasured, since their lengths are cached."""

    def each(self, work: Callable[[int], T], *, threaded: bool = True) -> Iterator[T]:
        """`work` for every shard number, in order."""
        return map(work, range(len(self.files)))

    def bind(self, name: str, field: F) -> F | None:
        """The field with its stored name settled, if these shards are known to hold it."""
        return bind(name, field, self.listings)

    def may_hide(self, field: Field) -> bool:
        """Whether a field that `bind` does not find is worth looking for in all shards."""
        return False

    def must_hold(self, field: Field) -> bool:
        """Whether it is a mistake if no example has the field."""
        return True

    def example_numbers(self, number: int, rows: Ints, counted: Ints) -> Ints:
        """What rows of a shard go by if they have no key. `counted` are their numbers among these shards."""
        return counted

    def shard_name(self, number: int, row: int) -> str:
        """The name of the shard that an example comes from."""
        return self.files[number].name


class StoredShards(Shards):
    identity: str

    def __init__(self, files: Sequence[File], storage: Storage, dots: str = "auto") -> None:
        self.files = files
        self.storage = storage
        self.name = files[0].name if len(files) == 1 else f"{files[0].name} and {len(files) - 1} more"
        self.format = "shards"
        self.report = Report()
        self._rule, edition = naming_of(files, storage, dots)
        self.identity = digest([file.identity for file in files], self._rule.mark, edition, storage.absolute_root)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "listings"}

    @cached_property
    def listings(self) -> list[Listing]:
        numbers = spread_over(self.files, SAMPLED_SHARDS)
        sampled = [self.files[number] for number in numbers]
        return list(each_shard(sampled, lambda at: early_index(self, numbers[at], []).shard.listing))

    def index(self, number: int, fields: Sequence[Field], *, verify: bool = False) -> ShardIndex:
        return open_index(self.files[number], self.storage, self._rule, fields, verify=verify)

    def each(self, work: Callable[[int], T], *, threaded: bool = True) -> Iterator[T]:
        return each_shard(self.files, work, threaded=threaded)

    def may_hide(self, field: Field) -> bool:
        return field.optional and len(self.files) > len(self.listings)


def early_index(shards: Shards, number: int, fields: Sequence[Field]) -> ShardIndex:
    """For a look before there is a catalog. Verifying a remote shard at every start would cost requests."""
    return shards.index(number, fields, verify=not shards.files[number].remote)
