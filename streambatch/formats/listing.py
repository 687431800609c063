"""What a shard holds, and what a user's name for a value means in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streambatch.arrays import Ints
from streambatch.errors import OptionError
from streambatch.formats.kinds import Kind, output_name

# In place of a member's size.
NO_MEMBER = -1
OUTSIDE = -2  # A link that leaves the archive.

_READERS = {
    "text": "Text or sb.Tokens",
    "audio": "Audio",
    "array": "Array",
    "lists": "Array",
    "bytes": "Bytes",
    "image": "Image",
    "video": "Video",
}


@dataclass(frozen=True)
class Column:
    """A stored name, resolved in one shard. An example's value is in the first of `names` that it has."""

    names: tuple[str, ...]
    kind: Kind
    path: str = ""  # Into the JSON there.
    samples: bool = False  # Whether its lists are read as audio, so that their scale and layout must be certain.

    def unreadable_by(self, reader: str) -> OptionError:
        better = _READERS.get(self.kind, "Value")
        return OptionError(f"{self.names[0]!r} holds {self.kind} data, which {reader} cannot read. Use sb.{better}.")


class Members(NamedTuple):
    """Where each example's member of one name lies in an archive."""

    offset: Ints
    size: Ints  # Or NO_MEMBER or OUTSIDE.
    gzip: Ints
    checksum: Ints  # NO_CHECKSUM where there is none.

    def filled_from(self, other: "Members") -> "Members":
        lacking = self.size == NO_MEMBER
        return Members(*(np.where(lacking, theirs, ours) for ours, theirs in zip(self, other, strict=True)))


@dataclass(frozen=True, kw_only=True)
class Listing:
    """What one look through a shard tells, before any value is measured."""

    format: str
    keys: pa.Array  # Null for an example that has none.
    kinds: Mapping[str, Kind]  # By stored name.
    nested: Mapping[str, Kind] = field(default_factory=dict)  # The members of structs, by dotted name.
    ours: bool = False  # Whether streambatch wrote it.
    rates: Mapping[str, float] = field(default_factory=dict)  # Frames a second, by stored name.
    optional: Sequence[str] = ()  # The fields that its writer says some examples lack.

    # For a table, whose names are those of columns.
    groups: Sequence[int] | None = None  # The rows in each row group.
    key_column: str | None = None

    # For an archive, whose names end in a suffix.
    members: Mapping[str, Members] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)  # The examples that have each name.
    json_names: Mapping[str, Kind] = field(default_factory=dict)  # What lies inside the member `json`.
    unpacked_size: int | None = None  # If it is compressed.
    dots: str | None = None  # How member names were split, where that was a choice.

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def is_table(self) -> bool:
        return self.groups is not None

    def members_of(self, names: Sequence[str]) -> Members:
        """For each example, the first of these members that it has."""
        members = self.members[names[0]]
        for name in names[1:]:
            members = members.filled_from(self.members[name])
        return members

    def column(self, stored: str, likeliest: Kind | None = None) -> Column | None:
        """What a user's name means here. Where it fits several members, those of the `likeliest` kind win."""
        known = {**self.kinds, **self.nested}
        if stored in self.json_names and stored not in known and stored != stored.lower():
            return Column(("json",), "json", stored)  # `Text` is not the member `txt`.
        for spelling in (stored, stored.replace(":", ".")):
            if name := _spelt_as_stored(spelling, known):
                return Column((name,), known[name])
        holder, colon, path = stored.partition(":")
        if colon:
            column = self.column(holder, "json")
            if column and column.kind in ("json", "text"):
                return Column(column.names, "json", path)
            return None
        if not self.is_table:
            if names := _members_called(stored.lower(), known, likeliest):
                return Column(names, known[names[0]])
        elif self.ours and output_name(stored) in known:  # Written as `fbank.npy` or `flac`, now a plain column.
            return Column((output_name(stored),), known[output_name(stored)])
        if stored in self.json_names:
            return Column(("json",), "json", stored)
        return None


def _spelt_as_stored(name: str, known: Mapping[str, Kind]) -> str | None:
    if name in known:
        return name
    return next((stored for stored in known if stored.lower() == name.lower()), None)


def _members_called(name: str, known: Mapping[str, Kind], likeliest: Kind | None) -> tuple[str, ...]:
    """Those of one kind that stand for this field, such as `wav` and `flac` for audio, or the one with this suffix."""
    by_output = [member for member in known if output_name(member) == name]
    if by_output:
        kinds = [known[member] for member in by_output]
        kind = likeliest if likeliest in kinds else kinds[0]
        return tuple(member for member in by_output if known[member] == kind)
    by_suffix = tuple(member for member in known if member.endswith(f".{name}"))
    return by_suffix if len(by_suffix) == 1 else ()
