"""Some fields of a set of shards, with the examples numbered through the shards in order."""

import math
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash

from streambatch.arrays import AnyArray, Ints
from streambatch.corpus.cache import cached_name, remembered, remembered_array
from streambatch.corpus.index import ShardIndex
from streambatch.corpus.lengthcache import suspects
from streambatch.corpus.lengths import OwnLengths
from streambatch.corpus.shards import Shards
from streambatch.corpus.summary import (
    SUMMARY_VERSION,
    BlockSize,
    ShardSummary,
    Summary,
    shard_mark,
    summarise,
    summarise_shard,
)
from streambatch.corpus.values import Pick
from streambatch.errors import NoColumnError, ShardError
from streambatch.fields.base import Field
from streambatch.fields.binding import unknown_field
from streambatch.fields.values import Text, Value
from streambatch.formats.kinds import Kind
from streambatch.formats.refs import Refs
from streambatch.plan.integers import run_edges
from streambatch.plan.laps import OPEN_ROWS, OPEN_SHARDS
from streambatch.plan.rows import slices
from streambatch.storage.settings import digest

_KEPT_ROWS = 500_000  # In the indexes that stay open, if those are more than a lap reads at one time.
_SHARD_ROWS = 150  # Being open costs an index as much as so many rows do.


class _InShard(NamedTuple):
    """Those of some examples that lie in one shard."""

    number: int
    rows: Ints
    places: Ints  # Among the examples.


class _MappedLengths(np.ndarray[Any, Any]):
    """Pickles as a reference, so that spawned workers map the summary and do not each get a copy."""

    owner: tuple["Catalog", str] | None = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.owner:
            return Catalog.lengths, self.owner
        return np.asarray(self).__reduce_ex__(protocol)


def spelt(keys: AnyArray | list[str]) -> list[str]:
    if isinstance(keys, list):
        return keys
    return list(keys.tolist()) if keys.dtype.hasobject else list(map(str, keys.tolist()))


def _key_hash(key: str) -> int:
    return xxhash.xxh3_64_intdigest(key.encode(errors="surrogatepass")) >> 1  # So that it fits an int64.


class Catalog:
    """One source's shards under some fields. Its summary is there from the start, and indexes open on demand."""

    def __init__(
        self,
        shards: Shards,
        fields: Mapping[str, Field],
        key: str | None,
        blocks: BlockSize,
        may_lack: Collection[str] = (),
    ) -> None:
        self.shards = shards
        self.fields = dict(fields)
        self.identity = digest(shards.identity, key)
        self._key = None if key is None else Value(key)
        self._blocks = blocks
        self._open: OrderedDict[int, ShardIndex] = OrderedDict()  # The least recently used first.
        self._lock = threading.Lock()
        if self._key and not shards.bind("key", self._key):
            raise unknown_field("key", self._key, shards.name, shards.listings)
        self._own_lengths = OwnLengths.of(shards, self.fields.values())
        if self._own_lengths and self._drop_wrong_lengths(self._own_lengths):
            self._own_lengths = OwnLengths.of(shards, self.fields.values())
            del self.summary
        for name, field in self.fields.items():
            if name not in self.summary.found and name not in may_lack and shards.must_hold(field):
                raise unknown_field(name, field, shards.name, shards.listings)

    def __getstate__(self) -> dict[str, Any]:
        """Workers map what is cached themselves."""
        local = ("_open", "_lock", "summary", "_by_key")
        return {name: value for name, value in vars(self).items() if name not in local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _open=OrderedDict(), _lock=threading.Lock())

    def __len__(self) -> int:
        return int(self.summary.firsts[-1])

    def with_fields(self, fields: Mapping[str, Field]) -> "Catalog":
        return Catalog(self.shards, fields, self._key.stored if self._key else None, self._blocks)

    def _drop_wrong_lengths(self, own: OwnLengths) -> bool:
        """Whether the cached lengths of some suspect were not what the user's code gives today."""
        examples = np.array(self.summary.suspects, np.int64)
        wrong = [(number, row) for number, rows, _ in self._by_shard(examples) for row in own.wrong_rows(number, rows)]
        for number, row in wrong:
            own.cache.drop(number, row)
        return bool(wrong)

    def _index(self, number: int, *, verify: bool = False) -> ShardIndex:
        fields = list(self.fields.values())
        index = self.shards.index(number, [*fields, self._key] if self._key else fields, verify=verify)
        return self._own_lengths.measured(index, number) if self._own_lengths else index

    def _summarise(self) -> Summary:
        def of_shard(number: int) -> ShardSummary:
            # The name under which the summary is cached vouches for the shards from now on.
            return summarise_shard(self._index(number, verify=True), self.fields, self._blocks)

        threaded = all(field.thread_safe for field in self.fields.values())
        summary = summarise(self.shards.files, list(self.shards.each(of_shard, threaded=threaded)))
        if self._own_lengths is None:
            return summary
        self._own_lengths.cache.make_room()
        lengths = [summary.lengths[name].each for name, field in self.fields.items() if field.runs_own_code]
        return replace(summary, suspects=suspects(lengths, summary.unusable).tolist())

    @property
    def _summary_place(self) -> tuple[str, object]:
        """Its folder in the cache, and what it is made from."""
        folder = f"{self._own_lengths.cache.folder}/catalogs" if self._own_lengths else "catalogs"
        signatures = [(name, field.signature, field.optional) for name, field in self.fields.items()]
        return folder, (SUMMARY_VERSION, self.identity, signatures, self._blocks.target, self._blocks.decoded)

    @cached_property
    def summary(self) -> Summary:
        if self.shards.identity is None:
            return self._summarise()
        folder, what = self._summary_place
        return Summary.load(remembered(self.shards.storage, folder, what, lambda: self._summarise().saved()))

    def lengths(self, name: str) -> Ints:
        lengths: _MappedLengths = self.summary.lengths[name].each.view(_MappedLengths)
        lengths.owner = (self, name)
        return lengths

    def _refuse_other_index(self, number: int, index: ShardIndex) -> None:
        if shard_mark(index, self.fields.values()) != self.summary.marks[number]:
            folder, what = self._summary_place
            self.shards.storage.path(folder, cached_name(what)).unlink(missing_ok=True)
            raise ShardError(
                f"{index.shard.file.name} was indexed again, with other keys or lengths, after the dataset's "
                "lengths were gathered. Those are now dropped, so build the dataset again."
            )

    def index(self, number: int) -> ShardIndex:
        with self._lock:
            index = self._open.pop(number, None)
        if index is None:
            index = self._index(number)
            self._refuse_other_index(number, index)
        most_open = max(_KEPT_ROWS // (len(index) + _SHARD_ROWS), min(OPEN_ROWS // max(len(index), 1), OPEN_SHARDS), 2)
        with self._lock:
            self._open[number] = index
            while len(self._open) > most_open:
                self._open.popitem(last=False)
        return index

    def _by_shard(self, examples: Ints) -> Iterator[_InShard]:
        firsts = self.summary.firsts
        shards = np.searchsorted(firsts, examples, "right") - 1
        for low, high in pairwise(run_edges(shards).tolist()):
            number = int(shards[low])
            yield _InShard(number, examples[low:high] - firsts[number], np.arange(low, high))

    def picks(self, name: str, examples: Ints) -> Iterator[Pick]:
        """Where a field of these ascending examples lies."""
        field = self.fields[name]
        for number, rows, places in self._by_shard(examples):
            index = self.index(number)
            yield Pick(index, field, index.refs[field], rows, places)

    def _keys_in(self, shard: _InShard, examples: Ints) -> Ints | list[str]:
        """The numbers of the rows if none has a key."""
        number, rows, places = shard
        index = self.index(number)
        if self._key is None and index.shard.listing.keys.null_count == len(index):
            return self.shards.example_numbers(number, rows, examples[places])
        found = index.keys(rows, self._key)
        if None in found:
            lacking = [at for at, key in enumerate(found) if key is None]
            numbers = self.shards.example_numbers(number, rows[lacking], examples[places[lacking]])
            for at, counted in zip(lacking, numbers.tolist(), strict=True):
                found[at] = counted
        return list(map(str, found)) if self._key or index.shard.listing.keys.null_count else found

    def key_runs(self, examples: Ints) -> Iterator[Ints | list[str]]:
        """Of ascending examples, shard by shard. One that has no key goes by its number."""
        return (self._keys_in(shard, examples) for shard in self._by_shard(examples))

    def keys(self, examples: Ints) -> list[str]:
        return [key for run in self.key_runs(examples) for key in spelt(run)]

    def _hashed_keys(self) -> Ints:
        """In one row the hashes of all keys, ascending, and in another their examples."""
        hashes = np.empty(len(self), np.int64)
        for part in slices(len(self)):
            hashes[part] = list(map(_key_hash, self.keys(np.arange(part.start, part.stop))))
        order = np.argsort(hashes, kind="stable")
        return np.stack([hashes[order], order])

    @cached_property
    def _by_key(self) -> Ints:
        return remembered_array(self.shards.storage, "keys", self.identity, self._hashed_keys)

    def examples_of(self, key: str) -> list[int]:
        """Those with this key. The first call on a machine reads all keys, and later ones only this."""
        hashes, examples = self._by_key
        wanted = _key_hash(key)
        alike = examples[np.searchsorted(hashes, wanted) : np.searchsorted(hashes, wanted, "right")]
        return [example for example, found in zip(alike.tolist(), self.keys(alike), strict=True) if found == key]

    def describe(self, example: int) -> str:
        examples = np.array([example])
        ((number, rows, _),) = self._by_shard(examples)
        return f"{self.shards.shard_name(number, int(rows[0]))}: example {self.keys(examples)[0]!r}"

    def complaint(self, example: int) -> str:
        """Why an unusable example is so."""
        ((number, rows, _),) = self._by_shard(np.array([example]))
        index = self.index(number)
        complaints = (index.complaint(field, int(rows[0])) for field in self.fields.values())
        return next(filter(None, complaints))


class _SmallValues(NamedTuple):
    values: list[Any]
    kind: Kind | None = None
    are_typed_numbers: bool = False  # Whether a table's schema says so.


def _small_values_in(refs: Refs, field: Field) -> _SmallValues:
    if refs.copies:
        return _SmallValues(refs.copies.at(np.arange(len(refs))), refs.copies.kind, refs.copies.are_numbers)
    if refs.forms:
        raise NoColumnError(f"{field.stored!r} holds payload, not metadata. Filter by a field's length instead.")
    return _SmallValues([None] * len(refs))


def small_values(shards: Shards, field: Field) -> list[Any]:
    """Every example's value of a field that indexes hold themselves, for filters and groups."""
    by_shard = list(shards.each(lambda number: _small_values_in(shards.index(number, [field]).refs[field], field)))
    values = [value for shard in by_shard for value in shard.values]
    if any(shard.are_typed_numbers for shard in by_shard) and all(value is None for value in values):
        return [math.nan] * len(values)
    if all(shard.kind != "number" for shard in by_shard):
        return values
    # The column has the type that batches have.
    if isinstance(field, Text) or str in map(type, values):
        values = [None if value is None else str(value) for value in values]
    return [None if value is None else field.decode(value) for value in values]
