"""Reads a shard once from start to end, as dicts, with no index."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple

from streambatch.errors import ExampleError, ShardError
from streambatch.formats.locations import SAMPLED_SHARDS, spread_over
from streambatch.formats.opening import format_of
from streambatch.formats.parquet.shard import ParquetShard
from streambatch.formats.parquet.stream import parquet_examples
from streambatch.formats.records import Origin, Record
from streambatch.formats.tar.headers import Member, members
from streambatch.formats.tar.names import (
    NameRule,
    Split,
    is_note,
    may_be_example,
    split_own,
    without_gz,
    without_notes,
)
from streambatch.formats.tar.shard import own_record
from streambatch.storage.checksums import damaged, is_intact
from streambatch.storage.files import Blob, File
from streambatch.storage.inflate import DAMAGE, gunzip, opener
from streambatch.storage.settings import Storage

# Members are split in runs, because the dots in a name are judged by its neighbours.
_RUN_MEMBERS = 64
_RUN_BYTES = 8 << 20
_REMEMBERED_KEYS = 100_000  # To notice members that are not adjacent.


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


class _Content(NamedTuple):
    member: Member
    data: bytes | ExampleError


def _forward(stream: Any, name: str) -> _Forward:
    inflate = opener(stream.peek(512)[:512])
    return _Forward(inflate(stream) if inflate else stream, name)


def _contents(stream: Any, name: str, *, verify: bool) -> Iterator[_Content]:
    source = _forward(stream, name)
    for member in members(source.read, name):
        if not may_be_example(member.name, ours=member.ours is not None):
            continue
        if member.link is not None and is_note(member.name):
            continue
        if member.link is not None:
            raise ShardError(
                f"{name}: {member.name!r} is a link, which a stream cannot follow. Read it without stream=True."
            )
        data = source.read(member.offset, member.size)
        if len(data) < member.size:
            raise ShardError(f"{name} is cut short inside {member.name!r}. Fetch or write the shard again.")
        if verify and not is_intact(member.checksum, data):
            yield _Content(member, damaged())
        elif (plain := without_gz(member.name)) != member.name:
            yield _Content(member._replace(name=plain), _inflated(data))
        else:
            yield _Content(member, data)


def _inflated(data: bytes) -> bytes | ExampleError:
    try:
        return gunzip(Blob.of(data)).read()
    except ExampleError as error:
        return error


def _stem(content: _Content) -> str:
    return split_own(content.member.name).key


def _runs(contents: Iterator[_Content]) -> Iterator[list[_Content]]:
    """Consecutive members. Those that agree up to their first dot stay together, unless there are very many."""
    run: list[_Content] = []
    size = 0
    for content in contents:
        fullness = max(len(run) / _RUN_MEMBERS, size / _RUN_BYTES)
        if fullness >= 2 or (fullness >= 1 and _stem(content) != _stem(run[-1])):
            yield run
            run = []
            size = 0
        run.append(content)
        size += len(content.data) if isinstance(content.data, bytes) else 0
    if run:
        yield run


def _split_contents(
    runs: Iterator[list[_Content]], rule: NameRule | None, shard: str
) -> Iterator[tuple[Split, _Content]]:
    """The members of examples, with key and field. With no rule, the first members suggest one."""
    for run in runs:
        names = [content.member.name for content in run]
        if run[0].member.ours is not None:
            yield from zip(map(split_own, names), run, strict=True)
            continue
        rule = rule or NameRule.judged(names)
        splits = rule.split(names, shard)
        for at in without_notes(names, splits):
            yield splits[at], run[at]


def tar_examples(stream: BinaryIO, name: str, rule: NameRule | None, *, verify: bool = True) -> Iterator[Record]:
    """The examples of a buffered stream, whose members must be adjacent."""
    origin = None
    example: dict[str, Any] = {}
    current = ("", -1)  # A key, and the number of its archive.
    ended = set[tuple[str, int]]()
    for (key, field), (member, data) in _split_contents(_runs(_contents(stream, name, verify=verify)), rule, name):
        if origin is None:
            record = own_record(member.ours, name)
            origin = Origin(name, {"ours": True, "rates": record["rates"]} if record else {})
        if key != current[0] or field in example:
            if example:
                yield current[0], example, origin
            example = {}
            current = (key, member.archive)
            if current in ended:
                raise ShardError(
                    f"{name}: the members of {key!r} are repeated or not adjacent. Read it without stream=True."
                )
            if len(ended) >= _REMEMBERED_KEYS:
                ended.clear()
            ended.add(current)
        example[field] = data
    if origin is not None:
        yield current[0], example, origin


def _first_names(file: File) -> list[str]:
    """The first member names of a tar that a NameRule must split."""
    if format_of(file) == "parquet":
        return []
    names: list[str] = []
    for member in members(_forward(file.blob().open(1 << 20), file.name).read, file.name):
        if member.ours is not None or len(names) == _RUN_MEMBERS or member.offset + member.size > _RUN_BYTES:
            break
        if may_be_example(member.name, ours=False):
            names.append(without_gz(member.name))
    return names


def rule_of(files: Sequence[File], dots: str) -> NameRule | None:
    """One rule for all shards of a stream, judged on the starts of a few. A single one is judged as it is read."""
    if dots != "auto":
        return NameRule(dots)
    if len(files) < 2:
        return None
    sampled = [files[number] for number in spread_over(files, SAMPLED_SHARDS)]
    with ThreadPoolExecutor(len(sampled)) as pool:
        names = list(pool.map(_first_names, sampled))
    return NameRule.judged(*names) if any(names) else None


def shard_examples(file: File, storage: Storage, rule: NameRule | None) -> Iterator[Record]:
    if format_of(file) == "parquet":
        yield from parquet_examples(ParquetShard(file, storage))
    else:
        stream = file.blob().open(4 << 20 if file.remote else 4096)
        yield from tar_examples(stream, file.name, rule, verify=storage.verify)
    file.check()
