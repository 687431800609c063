"""Tar, Parquet and Arrow shards: to change their format or size, or to shuffle them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from streambatch.arrays import AnyArray
from streambatch.corpus.index import ShardIndex, find_refs
from streambatch.corpus.indexing import open_index
from streambatch.corpus.shards import StoredShards
from streambatch.corpus.values import Pick, each_ref
from streambatch.errors import ExampleError
from streambatch.fields.array import Array, array_or_bytes
from streambatch.fields.audio import Audio
from streambatch.fields.base import Field, guarded
from streambatch.fields.values import Bytes
from streambatch.formats.kinds import SMALL_KINDS, output_name
from streambatch.formats.listing import Column, Listing
from streambatch.formats.member_names import NameRule
from streambatch.formats.members import MemberShard
from streambatch.formats.parquet.columns import holds_bytes, type_of
from streambatch.formats.parquet.shard import ParquetShard
from streambatch.formats.refs import Ref
from streambatch.formats.shard import Shard
from streambatch.formats.waves import Wave
from streambatch.formats.writing import column_values
from streambatch.manifests.context import Context
from streambatch.manifests.entry import Entry
from streambatch.manifests.links.base import Broken, LinkKind, Payload
from streambatch.storage.files import LocalFile
from streambatch.storage.inflate import UnpackedFile
from streambatch.storage.settings import Storage


def _field(name: str, listing: Listing) -> Field:
    """The one that reads a column as it is."""
    if listing.kinds[name] != "lists":
        return Bytes(name)
    return Audio(name) if f"{name}.sampling_rate" in listing.nested else Array(name)


def _column(shard: Shard, name: str) -> list[Any]:
    """Each row's bytes, array or Wave: None if it has none, an ExampleError if it is unreadable."""
    field = _field(name, shard.listing)
    index = ShardIndex(shard, {field: find_refs(shard, field)})
    values: list[Any] = []
    for ref in each_ref(Pick.of(index, field, np.arange(len(index))), verified=True):
        if not isinstance(ref, Ref):
            values.append(ref)
        elif isinstance(field, Audio):
            values.append(Wave(ref.contents(), int(ref.form.rate)))
        else:
            values.append(ref.contents())
    return values


@functools.lru_cache(1)
def _parquet(path: str, version: str, root: str | None) -> ParquetShard:  # noqa: ARG001
    shard = open_index(LocalFile.at(path), Storage(root=root), NameRule(), verify=False).shard
    assert isinstance(shard, ParquetShard)
    return shard


@functools.lru_cache(1)
def _row_group(path: str, version: str, root: str | None, group: int) -> dict[str, list[Any]]:
    held = _parquet(path, version, root).held_group(group)
    return {name: _column(held, name) for name, kind in held.listing.kinds.items() if kind not in SMALL_KINDS}


_ANY_KIND: LinkKind = (
    "array"  # Whatever a shard holds is passed on, and one may hold as samples what another has encoded.
)


@dataclass(frozen=True)
class _Cell(Payload):
    """A row group is decoded as a whole, so its rows stay together."""

    path: str
    version: str
    root: str | None
    group: int
    row: int
    name: str
    size: int

    @property
    def kind(self) -> LinkKind:
        return _ANY_KIND

    def load(self) -> Any:
        value = guarded(_row_group, self.path, self.version, self.root, self.group)[self.name][self.row]
        if isinstance(value, ExampleError):
            raise ExampleError(str(value))
        return value

    def written_bytes(self) -> int:
        return self.size

    def cluster(self) -> str:
        return f"{self.path}:{self.group}"


@dataclass(frozen=True, repr=False)
class _Member(Payload):
    ref: Ref

    def __repr__(self) -> str:
        """It goes into the job's fingerprint, so it holds no address."""
        return f"{self.ref.data.source.name}:{self.ref.offset}:{self.ref.data.size}:{self.ref.checksum}"

    @property
    def kind(self) -> LinkKind:
        return _ANY_KIND

    def load(self) -> bytes | AnyArray:
        return array_or_bytes(self.ref.opened(verified=True).contents())

    def written_bytes(self) -> int:
        return int(self.ref.data.size)

    def cluster(self) -> str | None:
        """The cache may not hold many inflated archives at once."""
        file = self.ref.data.source
        return file.name if isinstance(file, UnpackedFile) else None


def _cells(shard: ParquetShard, name: str, root: str | None) -> Iterator[Payload]:
    for group, count in shard.parquet.groups.items():
        size = shard.parquet.size(group, [name]) // count
        for row in range(count):
            yield _Cell(shard.file.location, shard.file.version, root, group, row, name, size)


def _payload(shard: Shard, column: Column, root: str | None) -> list[Any]:
    if isinstance(shard, ParquetShard):
        return list(_cells(shard, column.names[0], root))
    assert isinstance(shard, MemberShard)
    return [_Member(ref) if isinstance(ref, Ref) else ref for ref in shard.stored(column)]


def _small_values(shard: Shard, column: Column) -> list[Any]:
    if isinstance(shard, ParquetShard) and holds_bytes(type_of(shard.parquet.schema, column.names[0])):
        why = f"{column.names[0]!r} holds bytes inside lists or structs. Give them a column each, or use --only."
        return [ExampleError(why)] * len(shard.listing)
    values = shard.small_values(column)
    return list(values.to_pylist() if isinstance(values, pa.Array) else values)


def _textual(shard: Shard) -> set[str]:
    """The members that usually hold numbers, but here hold text such as `007`."""
    numeric = [name for name, kind in shard.listing.kinds.items() if kind == "number"]
    return {name for name in numeric if str in map(type, _small_values(shard, Column((name,), "number")))}


def _is_foreign_table(listing: Listing) -> bool:
    """Its keys are only our reading of its columns. In the hub's TIMIT, `id` names the sentence."""
    return listing.is_table and not listing.ours


class _Survey(NamedTuple):
    """What must be known of all shards before the first entry."""

    textual: set[str]
    ids_repeat: bool  # In the foreign tables.

    @staticmethod
    def of(shards: StoredShards) -> "_Survey":
        textual: set[str] = set()
        hashes = [np.zeros(0, np.uint64)]
        for number in range(len(shards.files)):
            shard = shards.index(number, [], verify=True).shard
            textual |= _textual(shard)
            if _is_foreign_table(shard.listing):
                keys = (key.encode() for key in shard.listing.keys.drop_null().to_pylist())
                hashes.append(np.fromiter(map(xxhash.xxh3_64_intdigest, keys), np.uint64))
        ordered = np.sort(np.concatenate(hashes))
        return _Survey(textual, bool((ordered[1:] == ordered[:-1]).any()))


def _columns(shard: Shard, survey: _Survey, root: str | None) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    keeps_ids = survey.ids_repeat and _is_foreign_table(shard.listing)
    for name, kind in shard.listing.kinds.items():
        if name == shard.listing.key_column and not keeps_ids:
            continue
        column = Column((name,), kind)
        columns[name] = _small_values(shard, column) if kind in SMALL_KINDS else _payload(shard, column, root)
        if name in survey.textual:
            columns[name] = [str(value) if type(value) is int else value for value in columns[name]]
    return columns


def _nullable(shard: Shard) -> set[str]:
    """The columns of payload in which a table may have a null."""
    if not isinstance(shard, ParquetShard):
        return set()
    table = shard.parquet
    names = [name for name, kind in shard.listing.kinds.items() if kind not in SMALL_KINDS]
    return {name for name in names if any(table.may_have_nulls(group, name) for group in table.groups)}


def entries_of(shards: StoredShards, context: Context) -> Iterator[Entry]:
    survey = _Survey.of(shards)
    count = 0
    for number in range(len(shards.files)):
        shard = shards.index(number, []).shard
        listing = shard.listing
        context.may_be_null |= _nullable(shard)
        context.rates |= {output_name(name): rate for name, rate in listing.rates.items()}
        columns = _columns(shard, survey, context.intake.root)
        if listing.key_column in columns:
            context.report.notice(f"The column {listing.key_column!r} repeats, so it is kept as a field too.")
        for row, stored_key in enumerate(listing.keys.to_pylist()):
            values = {name: column[row] for name, column in columns.items() if column[row] is not None}
            for name, value in values.items():
                if isinstance(value, ExampleError):
                    values[name] = Broken(str(value), _ANY_KIND)
            if not listing.is_table:
                values = column_values(values)
            key = str(count) if stored_key is None else stored_key
            longer_key = key if _is_foreign_table(listing) else None
            yield Entry(key, f"{shard.file.name}: row {row}", values, longer_key)
            count += 1
