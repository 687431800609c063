"""A WebDataset tar, as people really pack it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from streambatch.errors import ShardError
from streambatch.formats.listing import OUTSIDE, Listing
from streambatch.formats.member_names import NameRule, may_be_example, without_gz
from streambatch.formats.members import Grouped, MemberShard, Place, list_archive, list_grouped
from streambatch.formats.own import OwnRecord, own_record
from streambatch.formats.shard import Origin, Record, Shard, name_of
from streambatch.formats.tar.headers import BLOCK, Member, members, with_links_followed
from streambatch.formats.tar.onepass import Content, examples_in_order, first_names
from streambatch.storage.files import File
from streambatch.storage.held import HeldFile
from streambatch.storage.inflate import UnpackedFile, opener
from streambatch.storage.settings import Storage

_REMOTE_BUFFER = 4 << 20
_LOCAL_BUFFER = 4096
_MEMBER_OVERHEAD = 64  # The memory that a held member takes beside its bytes.


def _is_compressed(file: File) -> bool:
    return opener(file.blob().read(0, BLOCK)) is not None


def _plain(file: File, storage: Storage) -> File:
    # Headers lie all over the file, so one download beats a request for each.
    return UnpackedFile(file, storage) if file.remote or _is_compressed(file) else file


def _place(member: Member, offset: int) -> Place:
    size = member.size if member.link is None else OUTSIDE
    return Place(member.name, offset, size, member.checksum, member.archive)


class TarShard(MemberShard):
    format = "tar"
    suffixes = (
        ".tar", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tar.zstd", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst"
    )  # fmt: skip

    def __init__(self, file: File, listing: Listing, storage: Storage, unpacked: File | None = None) -> None:
        self._unpacked = unpacked
        super().__init__(file, listing, storage)

    @cached_property
    def data(self) -> File:
        if self._unpacked is None and self.listing.unpacked_size is not None:
            return UnpackedFile(self.file, self.storage, self.listing.unpacked_size)
        return self._unpacked or self.file

    @classmethod
    def scan(cls, file: File, storage: Storage, rule: NameRule) -> Self:
        plain = _plain(file, storage)
        found = with_links_followed(list(members(plain.blob().read, file.name)))
        record = own_record(found[0].ours if found else None, file.name)
        places = [_place(member, member.offset) for member in found]
        listing = list_archive(cls.format, file.name, places, rule, record)
        if plain is not file and _is_compressed(file):
            listing = replace(listing, unpacked_size=plain.size)
        return cls(file, listing, storage, plain)

    @classmethod
    def member_names(cls, file: File, storage: Storage, *, first_only: bool) -> list[str]:
        if first_only:
            return first_names(file)
        found = members(_plain(file, storage).blob().read, file.name)
        foreign = itertools.takewhile(lambda member: member.ours is None, found)
        return [without_gz(member.name) for member in foreign if may_be_example(member.name, ours=False)]

    @classmethod
    def records(cls, file: File, storage: Storage, rule: NameRule | None) -> Iterator[Record]:
        stream = file.blob().open(_REMOTE_BUFFER if file.remote else _LOCAL_BUFFER)
        yield from piped_records(stream, file.name, storage, rule)
        file.check()

    def verify_structure(self) -> None:
        found = members(_plain(self.file, self.storage).blob().read, self.file.name)
        held = {(member.offset, member.size) for member in found}
        for listed in self.listing.members.values():
            places = zip(listed.offset.tolist(), listed.size.tolist(), strict=True)
            if any(size >= 0 and (offset, size) not in held for offset, size in places):
                raise ShardError(f"{self.file.name} lacks members that its index lists. Fetch or write it again.")


@dataclass(frozen=True)
class _TarOrigin(Origin):
    """The content of its records is an example's members by stored name."""

    record: OwnRecord | None
    storage: Storage

    def shard(self, records: Sequence[Record]) -> Shard:
        file = HeldFile(name_of(records))
        grouped: Grouped = {}
        for row, record in enumerate(records):
            for name, (member, data) in record.content.items():
                grouped.setdefault(name, {})[row] = _place(member, file.add(data))
        keys = [record.key for record in records]
        return TarShard(file, list_grouped(TarShard.format, file.name, keys, grouped, self.record), self.storage)


def _size(contents: Iterable[Content]) -> int:
    return sum(content.member.size + _MEMBER_OVERHEAD for content in contents)


def piped_records(stream: Any, name: str, storage: Storage, rule: NameRule | None) -> Iterator[Record]:
    """The examples of a tar in a buffered stream that need not seek."""
    origin = None
    for row, (key, contents) in enumerate(examples_in_order(stream, name, rule)):
        if origin is None:
            first = next(iter(contents.values()))
            origin = _TarOrigin(own_record(first.member.ours, name), storage)
        yield Record(key, contents, _size(contents.values()), origin, name, row)
