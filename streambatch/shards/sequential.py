"""Reads a shard once from start to end, as dicts, with no index."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from streambatch.errors import ExampleError, ShardError
from streambatch.shards import columns
from streambatch.shards.files import Blob, File
from streambatch.shards.formats import format_of
from streambatch.shards.inflate import DAMAGE, gunzip, opener
from streambatch.shards.memory import plain_value
from streambatch.shards.parquet import ParquetShard, key_column
from streambatch.shards.shard import parse_json
from streambatch.shards.storage import Storage
from streambatch.shards.tar import own_record
from streambatch.shards.tarnames import field_words, is_example, split_names, split_own, without_gz
from streambatch.shards.tarstream import Member, members

_LOOK_MEMBERS, _LOOK_BYTES = 64, 8 << 20  # Read before deciding which dots belong to keys.


class Origin(NamedTuple):
    """Where examples come from, and what that shard has noted about them."""

    name: str
    about: Mapping[str, Any] = {}


Record = tuple[str, dict[str, Any], Origin]  # An example's key and plain values.


class _Forward:
    """Ranges of a stream that cannot seek, at rising offsets."""

    def __init__(self, stream: Any, name: str) -> None:
        self._stream, self._name, self._at = stream, name, 0

    def _take(self, size: int) -> bytes:
        pieces = []
        try:
            # In bounded steps, so that a header which lies about its size cannot reserve that much.
            while size and (piece := self._stream.read(min(size, 64 << 20))):
                pieces.append(piece)
                size, self._at = size - len(piece), self._at + len(piece)
        except DAMAGE as error:
            raise ShardError(f"{self._name} is cut or damaged: {error}. Fetch or write it again.") from error
        return b"".join(pieces)

    def read(self, offset: int, size: int) -> bytes:
        while self._at < offset and self._take(min(offset - self._at, 1 << 20)):
            pass
        return self._take(size)


def _contents(stream: Any, name: str) -> Iterator[tuple[Member, bytes]]:
    inflate = opener(stream.peek(512)[:512])
    source = _Forward(inflate(stream) if inflate else stream, name)
    for member in members(source.read, name):
        if is_example(member.name):
            if member.link is not None:
                raise ShardError(
                    f"{name}: {member.name!r} is a link, which a stream cannot follow. Read it without stream=True."
                )
            data = source.read(member.offset, member.size)
            if len(data) < member.size:
                raise ShardError(f"{name} is cut short inside {member.name!r}. Fetch or write the shard again.")
            if without_gz(member.name) != member.name:
                try:
                    member, data = member._replace(name=without_gz(member.name)), gunzip(Blob.of(data)).read()
                except ExampleError as error:
                    raise ShardError(f"{name}: {member.name!r}: {error}") from error
            yield member, data


def tar_examples(stream: BinaryIO, name: str) -> Iterator[Record]:
    """The examples of a buffered stream, whose members must be adjacent."""
    contents, first, size = _contents(stream, name), [], 0
    for member, data in contents:
        first.append((member, data))
        if len(first) >= _LOOK_MEMBERS or (size := size + len(data)) > _LOOK_BYTES:
            break
    record = own_record(first[0][0].ours if first else None, name)
    words = field_words([member.name for member, _ in first])
    origin = Origin(name, {"ours": True, "rates": record["rates"]} if record else {})
    example: dict[str, Any] = {}
    current, ended = ("", -1), set[tuple[str, int]]()
    for member, data in itertools.chain((first.pop(0) for _ in range(len(first))), contents):
        key, field = split_own(member.name) if record else split_names([member.name], words)[0]
        if key != current[0] or field in example:
            if example:
                yield current[0], example, origin
            if (current := (key, member.archive)) in ended:
                raise ShardError(
                    f"{name}: the members of {key!r} are repeated or not adjacent. Read it without stream=True."
                )
            example, ended = {}, ended if len(ended) < 100_000 else set()
            ended.add(current)
        example[field] = data
    if example:
        yield current[0], example, origin


def _python(array: pa.Array, kind: str) -> list[Any]:
    if kind == "lists" and not pa.types.is_struct(array.type):
        shapes, values = columns.ListShapes(), columns.flatten(array)[0]
        shapes.add(array, 0)
        lists = shapes.result(0)
        if not lists.errors:
            spans = zip(
                (lists.offset // values.itemsize).tolist(), lists.length.tolist(), lists.form.tolist(), strict=True
            )
            sizes = [(int(np.prod(shape)), shape) for _, shape, _ in lists.forms]
            return [
                None
                if n < 0
                else values[at : at + n * sizes[form][0]].reshape(n, *sizes[form][1])
                if sizes[form][1]
                else values[at : at + n]
                for at, n, form in spans
            ]
    return [parse_json(value) if kind == "json" and value is not None else value for value in array.to_pylist()]


def _plain_column(shard: ParquetShard, array: pa.Array, kind: str, keys: list[str]) -> list[Any]:
    values = _python(array, kind)
    for row, value in enumerate(values) if pa.types.is_struct(array.type) else ():
        if kind in ("audio", "image", "video") and value:
            found = shard.outside(value["path"]) if value["bytes"] is None and value.get("path") else None
            if isinstance(found, ExampleError):
                raise ExampleError(f"{shard.file.name}: example {keys[row]!r}: {found}")
            values[row] = found.blob.read() if found else value["bytes"]
        else:
            values[row] = plain_value(value)
    return values


def parquet_examples(shard: ParquetShard, groups: list[int] | None = None) -> Iterator[Record]:
    kinds, record, count = columns.kinds(shard.schema), shard.record, 0
    key, origin = key_column(kinds), Origin(shard.file.name, {"rates": record["rates"]} if record else {})
    for batch in shard.batches(None, groups, 2 << 20):  # Small, as each is in memory several times over.
        stem, given = origin.name.rpartition("/")[2], batch[key].to_pylist() if key else [None] * len(batch)
        keys = [f"{stem}/{number}" if found is None else found for number, found in enumerate(given, count)]
        held = {
            name: _plain_column(shard, batch[name], kinds[name], keys) for name in batch.schema.names if name != key
        }
        rows = (
            map(dict, map(zip, itertools.repeat(held), zip(*held.values(), strict=True)))
            if held
            else ({} for _ in keys)
        )
        yield from zip(keys, rows, itertools.repeat(origin))
        count += len(batch)


def shard_examples(file: File, storage: Storage) -> Iterator[Record]:
    if format_of(file) == "parquet":
        yield from parquet_examples(ParquetShard(file, storage))
    else:
        yield from tar_examples(file.blob().open(4 << 20 if file.remote else 4096), file.name)
    file.check()
