"""A WebDataset tar, as people really pack it."""

import codecs
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from streambatch.arrays import Ints
from streambatch.errors import ExampleError, ShardError
from streambatch.formats.part import Part, strings
from streambatch.formats.shard import (
    Column,
    Shard,
    Stored,
    follow,
    parse_json,
    parse_text,
    small,
    suffix_kind,
    wrong_kind,
)
from streambatch.formats.tar.headers import Member, members, with_links_followed
from streambatch.formats.tar.names import (
    NameRule,
    Split,
    may_be_example,
    split_own,
    without_gz,
    without_notes,
)
from streambatch.formats.versions import SHARD_VERSION
from streambatch.storage import bounds
from streambatch.storage.checksums import NO_CHECKSUM, verify
from streambatch.storage.files import Blob, File
from streambatch.storage.inflate import UnpackedFile, gunzip, opener
from streambatch.storage.settings import Storage

NO_MEMBER = -1  # In place of a member's size.
OUTSIDE = -2  # Likewise, for a link that leaves the archive.

_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def own_record(text: str | bytes | None, name: str) -> dict[str, Any] | None:
    """What streambatch noted in a shard that it wrote."""
    if text is None:
        return None
    try:
        record = dict(json.loads(text))
        sound = all(isinstance(rate, int | float) and 0 < rate < math.inf for rate in record["rates"].values())
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        sound = False
    if not sound or record.get("version") not in range(1, SHARD_VERSION + 1):
        raise ShardError(f"{name} is damaged or was written by a newer streambatch. Write it again, or upgrade.")
    return record


def decode_small(blob: Blob, kind: str, *, exact: bool, checksum: int = NO_CHECKSUM) -> Any:
    """A text, number or JSON member. Unless `exact`, the line end that editors add is not part of a text."""
    data = small(blob)
    verify(checksum, data)
    text = parse_text(data)
    if exact and data[:3] == codecs.BOM_UTF8:
        text = f"\ufeff{text}"
    if kind == "json":
        return parse_json(text)
    if kind == "number" and _PLAIN_INTEGER.fullmatch(text.strip()):  # So that `007` stays as it is.
        return int(text)
    return text if exact else text.rstrip("\r\n")


class MemberShard(Shard):
    """A shard whose examples are sets of named byte strings."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._decoded: dict[tuple[str, ...], list[Any]] = {}

    def values(self, base: Part, column: Column) -> list[Any]:
        if column.kind in ("audio", "array", "image", "video"):
            raise wrong_kind(column, "sb.Text or sb.Value")
        if column.names not in self._decoded:  # Many fields may lie in one JSON member.
            kind = suffix_kind(column.names[0]) if not column.path else "json"
            self._decoded[column.names] = [self._decode(found, kind, base) for found in self.blobs(base, column, [])]
        values = self._decoded[column.names]
        return [v if isinstance(v, ExampleError) else follow(v, column.path) for v in values] if column.path else values

    @staticmethod
    def _decode(found: Stored | ExampleError | None, kind: str, base: Part) -> Any:
        if not isinstance(found, Stored):
            return found
        try:
            blob = gunzip(found.blob) if found.gzip else found.blob
            return decode_small(blob, kind, exact=base.meta["ours"], checksum=found.checksum)
        except ExampleError as error:
            return error

    def _json_names(self, base: Part) -> dict[str, str]:
        """The names inside the member `json`, which may be asked for directly, and whether each is text."""
        names: dict[str, str] = {}
        for value in self.values(base, Column(("json",), "json")) if "json" in base.meta["stored"] else ():
            for name, inner in value.items() if isinstance(value, dict) and len(names) < bounds.MEMBER_NAMES else ():
                if inner is not None and names.get(name) != "value":
                    names[name] = "text" if isinstance(inner, str) else "value"
        return names


def _member_columns(field: str, held: dict[int, Member], count: int) -> dict[str, Ints]:
    """The columns of one field, from each example's member."""
    rows = list(held)
    offset = np.full(count, NO_MEMBER)
    size = np.full(count, NO_MEMBER)
    gzip = np.zeros(count, np.int8)
    checksum = np.zeros(count, np.uint64)
    offset[rows] = [member.offset for member in held.values()]
    size[rows] = [member.size if member.link is None else OUTSIDE for member in held.values()]
    gzip[rows] = [member.name != without_gz(member.name) for member in held.values()]
    checksum[rows] = np.array([member.checksum for member in held.values()], np.uint64)
    columns = {f"{field}:offset": offset, f"{field}:size": size, f"{field}:gzip": gzip}
    if checksum.any():
        columns[f"{field}:checksum"] = checksum
    return columns


def member_column(base: Part, names: Sequence[str], what: str) -> Ints:
    """For each example, the offset, size, gzip flag or checksum of the first of these members that it has."""
    nothing = np.zeros(len(base["key"]), np.uint64)
    column = base.columns.get(f"{names[-1]}:{what}", nothing)
    for name in reversed(names[:-1]):
        column = np.where(base[f"{name}:size"] == NO_MEMBER, column, base.columns.get(f"{name}:{what}", nothing))
    return np.asarray(column)


class TarShard(MemberShard):
    def __init__(self, file: File, storage: Storage, rule: NameRule) -> None:
        super().__init__(file)
        self._storage = storage
        self._rule = rule
        self._unpacked: File | None = None

    def data(self, base: Part) -> File:
        if self._unpacked is None and base.meta["unpacked_size"] is not None:
            self._unpacked = UnpackedFile(self.file, self._storage, base.meta["unpacked_size"])
        return self._unpacked or self.file

    @cached_property
    def _compressed(self) -> bool:
        return opener(self.file.blob().read(0, 512)) is not None

    def _plain(self) -> File:
        # Headers lie all over the file, so one download beats a request for each.
        if self._unpacked is None and (self._compressed or self.file.remote):
            self._unpacked = UnpackedFile(self.file, self._storage)
        return self._unpacked or self.file

    def names(self) -> list[str]:
        """The member names that a NameRule must split. There are none in a shard that streambatch wrote."""
        found = members(self._plain().blob().read, self.file.name)
        foreign = itertools.takewhile(lambda member: member.ours is None, found)
        return [without_gz(member.name) for member in foreign if may_be_example(member.name, ours=False)]

    def scan(self) -> Part:
        data = self._plain()
        found = with_links_followed(list(members(data.blob().read, self.file.name)))
        record = own_record(found[0].ours if found else None, self.file.name)
        found = [member for member in found if may_be_example(member.name, ours=record is not None)]
        names = [without_gz(member.name) for member in found]
        splits = list(map(split_own, names)) if record else self._rule.split(names, self.file.name)
        kept = range(len(found)) if record else without_notes(names, splits)
        keys, fields = self._group([found[at] for at in kept], [splits[at] for at in kept])
        columns: dict[str, Any] = {"key": strings(keys)}
        for field, held in fields.items():
            columns |= _member_columns(field, held, len(keys))
        base = Part(columns, {
            "format": "tar",
            "stored": {field: suffix_kind(field) for field in fields},
            "counts": {field: len(held) for field, held in fields.items()},
            "ours": record is not None,
            "rates": (record or {}).get("rates", {}),
            "unpacked_size": data.size if self._compressed else None,
            "dots": None if record else self._rule.dots,
        })  # fmt: skip
        base.meta["json"] = self._json_names(base)
        return base

    def verify_structure(self, base: Part) -> None:
        found = list(members(self._plain().blob().read, self.file.name))
        held = {(member.offset, member.size) for member in found}
        for name in base.meta["stored"]:
            places = zip(base[f"{name}:offset"].tolist(), base[f"{name}:size"].tolist(), strict=True)
            if any(size >= 0 and (offset, size) not in held for offset, size in places):
                raise ShardError(f"{self.file.name} lacks members that its index lists. Fetch or write it again.")

    def _group(self, found: list[Member], splits: list[Split]) -> tuple[list[str], dict[str, dict[int, Member]]]:
        """The examples' keys, and for each field and example the member that holds it."""
        # Joined archives may each count their keys from the start. Otherwise a key's members may lie anywhere.
        apart = len(set(splits)) < len(splits)
        rows: dict[tuple[str, int], int] = {}
        fields: dict[str, dict[int, Member]] = {}
        for member, (key, field) in zip(found, splits, strict=True):
            row = rows.setdefault((key, member.archive if apart else 0), len(rows))
            if fields.setdefault(field, {}).setdefault(row, member) is not member:
                raise ShardError(
                    f"{self.file.name} holds {member.name!r} twice, so example {key!r} is ambiguous. Pack it once."
                )
            if len(fields) > bounds.MEMBER_NAMES:
                raise ShardError(
                    f"{self.file.name} has over {bounds.MEMBER_NAMES} kinds of member. Name them KEY.FIELD, "
                    "or if the dots in their names belong to the keys, set dots='key'."
                )
        return [key for key, _ in rows], fields

    def blobs(self, base: Part, column: Column, extents: list[Any]) -> Iterator[Stored | ExampleError | None]:
        data = self.data(base)
        columns = (member_column(base, column.names, what).tolist() for what in ("offset", "size", "gzip", "checksum"))
        for offset, size, gzip, checksum in zip(*columns, strict=True):
            if size == NO_MEMBER:
                yield None
            elif size == OUTSIDE:
                yield ExampleError(
                    "it is a link to a file outside the archive. Pack the shard with `tar --dereference`."
                )
            else:
                yield Stored(Blob(data, offset, size), offset, bool(gzip), None, checksum)
