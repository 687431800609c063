"""Shards whose examples are sets of named byte strings, as in an archive."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import ExampleError, ShardError
from streambatch.formats.arrow import strings
from streambatch.formats.kinds import MEDIA_KINDS, Kind, suffix_kind
from streambatch.formats.listing import NO_MEMBER, OUTSIDE, Column, Listing, Members
from streambatch.formats.member_names import NameRule, may_be_example, split_members, without_gz
from streambatch.formats.own import OwnRecord
from streambatch.formats.refs import Measurer, Ref, RefOrFault, Refs
from streambatch.formats.shard import Shard
from streambatch.formats.small import decode_small, follow, refuse_large
from streambatch.storage import bounds
from streambatch.storage.checksums import NO_CHECKSUM
from streambatch.storage.files import Blob, File
from streambatch.storage.settings import Storage

UNREAD: Mapping[str, Kind] = MappingProxyType({})  # The JSON names of a new listing, which its shard fills in.


class Place(NamedTuple):
    """One member of an archive."""

    name: str
    offset: int
    size: int  # Or OUTSIDE.
    checksum: int = NO_CHECKSUM
    archive: int = 0  # Its number, where several were joined into one file.


Grouped = dict[str, dict[int, Place]]  # By stored name, such as `flac` or `tgt.txt`, and by the example's number.


def _columns(places: Mapping[int, Place], count: int) -> Members:
    rows = list(places)

    def column(values: list[int], absent: int, dtype: type) -> Ints:
        filled: Ints = np.full(count, absent, dtype)
        filled[rows] = np.array(values, dtype)
        return filled

    return Members(
        offset=column([place.offset for place in places.values()], NO_MEMBER, np.int64),
        size=column([place.size for place in places.values()], NO_MEMBER, np.int64),
        gzip=column([place.name != without_gz(place.name) for place in places.values()], 0, np.int8),
        checksum=column([place.checksum for place in places.values()], NO_CHECKSUM, np.uint64),
    )


def list_grouped(
    format: str, shard: str, keys: Sequence[str | None], grouped: Grouped, own: OwnRecord | None
) -> Listing:
    if len(grouped) > bounds.MEMBER_NAMES:
        raise ShardError(
            f"{shard} has over {bounds.MEMBER_NAMES} kinds of member. Name them KEY.FIELD, "
            "or if the dots in their names belong to the keys, set dots='key'."
        )
    return Listing(
        format=format,
        keys=strings(keys),
        kinds={name: suffix_kind(name) for name in grouped},
        counts={name: len(places) for name, places in grouped.items()},
        members={name: _columns(places, len(keys)) for name, places in grouped.items()},
        json_names=UNREAD,
        ours=own is not None,
        rates=own.rates if own else {},
        optional=own.optional if own else (),
    )


def list_archive(
    format: str, shard: str, places: Sequence[Place], rule: NameRule, own: OwnRecord | None = None
) -> Listing:
    """Gathers all the members of the file `shard` into examples. What packing leaves, and notes, are passed over."""
    places = [place for place in places if may_be_example(place.name, ours=own is not None)]
    splits = split_members([place.name for place in places], rule, shard, ours=own is not None)
    # Joined archives may each count their keys from the start. Otherwise a key's members may lie anywhere.
    keys_recur = len(set(splits.values())) < len(splits)
    rows: dict[tuple[str, int], int] = {}
    grouped: Grouped = {}
    for at, (key, name) in splits.items():
        place = places[at]
        row = rows.setdefault((key, place.archive if keys_recur else 0), len(rows))
        of_name = grouped.setdefault(name, {})
        if row in of_name:
            raise ShardError(f"{shard} holds {place.name!r} twice, so example {key!r} is ambiguous. Pack it once.")
        of_name[row] = place
    listing = list_grouped(format, shard, [key for key, _ in rows], grouped, own)
    return listing if own else replace(listing, dots=rule.dots)


class MemberShard(Shard):
    """A subclass needs only `format`, `suffixes`, `recognises`, and a `scan` that calls `list_archive`."""

    def __init__(self, file: File, listing: Listing, storage: Storage) -> None:
        super().__init__(file, listing, storage)
        self._decoded: dict[tuple[tuple[str, ...], Kind], list[Any]] = {}  # Many fields may lie in one JSON member.
        if listing.json_names is UNREAD:
            self.listing = replace(listing, json_names=self._json_names())

    def _json_names(self) -> dict[str, Kind]:
        """The names inside the member `json`, which users may ask for directly."""
        names: dict[str, Kind] = {}
        if "json" in self.listing.kinds:
            for value in self.small_values(Column(("json",), "json")):
                if isinstance(value, dict) and len(names) < bounds.MEMBER_NAMES:
                    _note_kinds(value, names)
        return names

    def stored(self, column: Column) -> Iterator[RefOrFault]:
        """Each example's member, unmeasured."""
        data = self.data
        members = self.listing.members_of(column.names)
        for offset, size, gzip, checksum in zip(*(own.tolist() for own in members), strict=True):
            if size == NO_MEMBER:
                yield None
            elif size == OUTSIDE:
                yield ExampleError(
                    "it is a link to a file outside the archive. Pack the shard with `tar --dereference`."
                )
            else:
                yield Ref(Blob(data, offset, size), offset=offset, checksum=checksum, gzip=bool(gzip))

    def refs(self, column: Column, measure: Measurer) -> Refs:
        return Refs.of(self.stored(column), measure)

    def small_values(self, column: Column) -> list[Any]:
        if column.kind in MEDIA_KINDS:
            raise column.unreadable_by("sb.Text or sb.Value")
        kind = "json" if column.path else suffix_kind(column.names[0])
        if (column.names, kind) not in self._decoded:
            self._decoded[column.names, kind] = [self._decode(ref, kind) for ref in self.stored(column)]
        return followed(self._decoded[column.names, kind], column.path)

    def _decode(self, ref: RefOrFault, kind: Kind) -> Any:
        if not isinstance(ref, Ref):
            return ref
        try:
            refuse_large(ref.data)  # Before it is read to be verified.
            return decode_small(ref.opened(verified=True).data, kind, exact=self.listing.ours)
        except ExampleError as error:
            return error


def _note_kinds(value: Mapping[str, Any], names: dict[str, Kind]) -> None:
    """A name is text if it is text in every example."""
    for name, inner in value.items():
        if inner is not None and names.get(name) != "value":
            names[name] = "text" if isinstance(inner, str) else "value"


def followed(values: list[Any], path: str) -> list[Any]:
    """What lies at a path in each value. Errors stay as they are."""
    if not path:
        return values
    return [value if isinstance(value, ExampleError) else follow(value, path) for value in values]
