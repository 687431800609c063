"""Shards whose examples are sets of named byte strings, as in an archive."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from streambatch.errors import ExampleError
from streambatch.formats.arrow import strings
from streambatch.formats.kinds import MEDIA_KINDS, Kind, suffix_kind
from streambatch.formats.listing import NO_MEMBER, OUTSIDE, Column, Listing, Members
from streambatch.formats.refs import Measurer, Ref, RefOrFault, Refs
from streambatch.formats.shard import Shard
from streambatch.formats.small import decode_small, follow, refuse_large
from streambatch.storage import bounds
from streambatch.storage.checksums import NO_CHECKSUM
from streambatch.storage.files import Blob, File
from streambatch.storage.settings import Storage


class Place(NamedTuple):
    """Where one member lies."""

    offset: int
    size: int
    gzip: bool = False
    checksum: int = NO_CHECKSUM


def _columns(places: Mapping[int, Place], count: int) -> Members:
    members = Members(
        offset=np.full(count, NO_MEMBER),
        size=np.full(count, NO_MEMBER),
        gzip=np.zeros(count, np.int8),
        checksum=np.full(count, NO_CHECKSUM, np.uint64),
    )
    rows = list(places)
    for column, values in zip(members, zip(*places.values(), strict=True), strict=True):
        column[rows] = np.array(values, column.dtype)
    return members


def list_members(format: str, keys: Sequence[str | None], places: Mapping[str, Mapping[int, Place]]) -> Listing:
    """`places` has for each name, such as `flac` or `tgt.txt`, the members by the number of their example."""
    return Listing(
        format=format,
        keys=strings(keys),
        kinds={name: suffix_kind(name) for name in places},
        counts={name: len(own) for name, own in places.items()},
        members={name: _columns(own, len(keys)) for name, own in places.items()},
    )


class MemberShard(Shard):
    """A subclass needs only `format`, `suffixes`, `recognises`, and a `scan` that ends in `listed`."""

    def __init__(self, file: File, listing: Listing, storage: Storage) -> None:
        super().__init__(file, listing, storage)
        self._decoded: dict[tuple[tuple[str, ...], Kind], list[Any]] = {}  # Many fields may lie in one JSON member.

    def listed(self) -> Self:
        """Completes a new listing with the names inside the member `json`, which users may ask for directly."""
        names: dict[str, Kind] = {}
        if "json" in self.listing.kinds:
            for value in self.small_values(Column(("json",), "json")):
                if isinstance(value, dict) and len(names) < bounds.MEMBER_NAMES:
                    _note_kinds(value, names)
        self.listing = replace(self.listing, json_names=names)
        return self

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
