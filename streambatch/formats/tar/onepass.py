"""Gathers the members of a tar into examples in one pass, with no seeking."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from streambatch.errors import ShardError
from streambatch.formats.member_names import (
    NameRule,
    Split,
    is_note,
    may_be_example,
    split_members,
    split_own,
    without_gz,
)
from streambatch.formats.tar.headers import BLOCK, Member, members
from streambatch.storage.files import File
from streambatch.storage.inflate import DAMAGE, opener

# Members are split in runs, because the dots in a name are judged by its neighbours.
_RUN_MEMBERS = 64
_RUN_BYTES = 8 << 20
_REMEMBERED_KEYS = 100_000  # To notice members that are not adjacent.
_STEP_BYTES = 64 << 20  # So that a header which lies about its size cannot reserve that much.
_SKIP_BYTES = 1 << 20


class Content(NamedTuple):
    member: Member
    data: bytes


class _Forward:
    """Ranges of a stream that cannot seek, at rising offsets. A compressed one is inflated."""

    def __init__(self, stream: Any, name: str) -> None:
        inflate = opener(stream.peek(BLOCK)[:BLOCK])
        self._stream = inflate(stream) if inflate else stream
        self._name = name
        self._at = 0

    def _take(self, size: int) -> bytes:
        pieces = []
        while size:
            try:
                piece = self._stream.read(min(size, _STEP_BYTES))
            except DAMAGE as error:
                raise ShardError(f"{self._name} is cut or damaged: {error}. Fetch or write it again.") from error
            if not piece:
                break
            pieces.append(piece)
            size -= len(piece)
            self._at += len(piece)
        return b"".join(pieces)

    def read(self, offset: int, size: int) -> bytes:
        while self._at < offset:
            if not self._take(min(offset - self._at, _SKIP_BYTES)):
                break
        return self._take(size)


def _contents(stream: Any, name: str) -> Iterator[Content]:
    source = _Forward(stream, name)
    for member in members(source.read, name):
        if not may_be_example(member.name, ours=member.ours is not None):
            continue
        if member.link is not None and is_note(member.name):
            continue
        if member.link is not None:
            raise ShardError(
                f"{name}: {member.name!r} is a link, which only an index can follow. Read it without stream=True."
            )
        data = source.read(member.offset, member.size)
        if len(data) < member.size:
            raise ShardError(f"{name} is cut short inside {member.name!r}. Fetch or write the shard again.")
        yield Content(member, data)


def _stem(content: Content) -> str:
    return split_own(content.member.name).key


def _runs(contents: Iterator[Content]) -> Iterator[list[Content]]:
    """Consecutive members. Those that agree up to their first dot stay together, unless there are very many."""
    run: list[Content] = []
    size = 0
    for content in contents:
        fullness = max(len(run) / _RUN_MEMBERS, size / _RUN_BYTES)
        if fullness >= 2 or (fullness >= 1 and _stem(content) != _stem(run[-1])):
            yield run
            run = []
            size = 0
        run.append(content)
        size += content.member.size
    if run:
        yield run


def _split_contents(stream: Any, name: str, rule: NameRule | None) -> Iterator[tuple[Split, Content]]:
    """The members of examples, with key and field. With no rule, the first members suggest one."""
    for run in _runs(_contents(stream, name)):
        names = [content.member.name for content in run]
        ours = run[0].member.ours is not None
        if rule is None and not ours:
            rule = NameRule.judged(map(without_gz, names))
        for at, split in split_members(names, rule or NameRule(), name, ours=ours).items():
            yield split, run[at]


def examples_in_order(stream: Any, name: str, rule: NameRule | None) -> Iterator[tuple[str, dict[str, Content]]]:
    """Each example's key, and its members by field. They must be adjacent."""
    current = None
    example: dict[str, Content] = {}
    begun = set[tuple[str, int]]()  # Keys, each with the number of its archive.
    for (key, field), content in _split_contents(stream, name, rule):
        if key != current or field in example:
            if (key, content.member.archive) in begun:
                raise ShardError(
                    f"{name}: the members of {key!r} are repeated or not adjacent, which needs an index. "
                    "Read it without stream=True."
                )
            if current is not None:
                yield current, example
            current = key
            example = {}
            if len(begun) >= _REMEMBERED_KEYS:
                begun.clear()
            begun.add((key, content.member.archive))
        example[field] = content
    if current is not None:
        yield current, example


def first_names(file: File) -> list[str]:
    """The first member names of a tar that a NameRule must split."""
    source = _Forward(file.blob().open(_SKIP_BYTES), file.name)
    names: list[str] = []
    for member in members(source.read, file.name):
        if member.ours is not None or len(names) == _RUN_MEMBERS or member.offset + member.size > _RUN_BYTES:
            break
        if may_be_example(member.name, ours=False):
            names.append(without_gz(member.name))
    return names
