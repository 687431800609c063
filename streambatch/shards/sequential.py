"""Reads a shard once from start to end, as dicts, with no index."""

import itertools
from collections.abc import Iterator
from typing import Any, BinaryIO

from streambatch.errors import ExampleError, ShardError
from streambatch.shards.files import Blob, File
from streambatch.shards.formats import format_of
from streambatch.shards.inflate import DAMAGE, gunzip, opener
from streambatch.shards.parquet import ParquetShard
from streambatch.shards.parquetstream import parquet_examples
from streambatch.shards.records import Origin, Record
from streambatch.shards.storage import Storage
from streambatch.shards.tar import own_record
from streambatch.shards.tarnames import field_words, is_example, split_names, split_own, without_gz
from streambatch.shards.tarstream import Member, members

_LOOK_MEMBERS, _LOOK_BYTES = 64, 8 << 20  # Read before deciding which dots belong to keys.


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


def shard_examples(file: File, storage: Storage) -> Iterator[Record]:
    if format_of(file) == "parquet":
        yield from parquet_examples(ParquetShard(file, storage))
    else:
        yield from tar_examples(file.blob().open(4 << 20 if file.remote else 4096), file.name)
    file.check()
