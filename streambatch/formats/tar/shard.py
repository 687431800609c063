"""A WebDataset tar, as people really pack it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from streambatch.errors import ShardError
from streambatch.formats.listing import OUTSIDE, Listing
from streambatch.formats.members import MemberShard, Place, list_members
from streambatch.formats.own import OwnRecord, own_record
from streambatch.formats.shard import Origin, Record, Shard
from streambatch.formats.tar.headers import BLOCK, Member, members, with_links_followed
from streambatch.formats.tar.names import NameRule, Split, may_be_example, split_members, without_gz
from streambatch.formats.tar.onepass import Content, examples_in_order
from streambatch.storage import bounds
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
    return Place(offset, size, member.name != without_gz(member.name), member.checksum)


def _listing(
    name: str, keys: Sequence[str | None], places: Mapping[str, Mapping[int, Place]], record: OwnRecord | None
) -> Listing:
    if len(places) > bounds.MEMBER_NAMES:
        raise ShardError(
            f"{name} has over {bounds.MEMBER_NAMES} kinds of member. Name them KEY.FIELD, "
            "or if the dots in their names belong to the keys, set dots='key'."
        )
    listing = list_members(TarShard.format, keys, places)
    return replace(listing, ours=True, rates=record.rates) if record else listing


def _grouped(name: str, named: Sequence[tuple[Member, Split]]) -> tuple[list[str], dict[str, dict[int, Place]]]:
    """The examples' keys, and for each field and example the place of its member."""
    # Joined archives may each count their keys from the start. Otherwise a key's members may lie anywhere.
    keys_recur = len({split for _, split in named}) < len(named)
    rows: dict[tuple[str, int], int] = {}
    places: dict[str, dict[int, Place]] = {}
    for member, (key, field) in named:
        row = rows.setdefault((key, member.archive if keys_recur else 0), len(rows))
        of_field = places.setdefault(field, {})
        if row in of_field:
            raise ShardError(f"{name} holds {member.name!r} twice, so example {key!r} is ambiguous. Pack it once.")
        of_field[row] = _place(member, member.offset)
    return [key for key, _ in rows], places


def foreign_names(file: File, storage: Storage) -> list[str]:
    """The member names that a NameRule must split. There are none in a shard that streambatch wrote."""
    found = members(_plain(file, storage).blob().read, file.name)
    foreign = itertools.takewhile(lambda member: member.ours is None, found)
    return [without_gz(member.name) for member in foreign if may_be_example(member.name, ours=False)]


class TarShard(MemberShard):
    format = "tar"
    suffixes = (
        ".tar", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tar.zstd", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst"
    )  # fmt: skip

    def __init__(self, file: File, listing: Listing, storage: Storage, unpacked: File | None = None) -> None:
        super().__init__(file, listing, storage)
        self._unpacked = unpacked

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
        found = [member for member in found if may_be_example(member.name, ours=record is not None)]
        splits = split_members([member.name for member in found], None if record else rule, file.name)
        keys, places = _grouped(file.name, [(found[at], split) for at, split in splits.items()])
        listing = replace(
            _listing(file.name, keys, places, record),
            unpacked_size=plain.size if plain is not file and _is_compressed(file) else None,
            dots=None if record else rule.dots,
        )
        return cls(file, listing, storage, plain).listed()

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


@dataclass(frozen=True, eq=False)
class _TarOrigin(Origin):
    """The content of its records is an example's members by field."""

    name: str
    record: OwnRecord | None
    storage: Storage

    def shard(self, records: Sequence[Record]) -> Shard:
        file = HeldFile(self.name)
        places: dict[str, dict[int, Place]] = {}
        for row, record in enumerate(records):
            for field, (member, data) in record.content.items():
                places.setdefault(field, {})[row] = _place(member, file.add(data))
        listing = _listing(self.name, [record.key for record in records], places, self.record)
        return TarShard(file, listing, self.storage).listed()


def _size(contents: Iterable[Content]) -> int:
    return sum(content.member.size + _MEMBER_OVERHEAD for content in contents)


def piped_records(stream: Any, name: str, storage: Storage, rule: NameRule | None) -> Iterator[Record]:
    """The examples of a tar in a buffered stream that need not seek."""
    origin = None
    for row, (key, contents) in enumerate(examples_in_order(stream, name, rule)):
        if origin is None:
            first = next(iter(contents.values()))
            origin = _TarOrigin(name, own_record(first.member.ours, name), storage)
        yield Record(key, contents, _size(contents.values()), origin, name, row)
