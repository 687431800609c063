"""A WebDataset tar, as people really pack it."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from streambatch.errors import ExampleError, ShardError
from streambatch.shards import bounds
from streambatch.shards.files import Blob, File
from streambatch.shards.inflate import UnpackedFile, gunzip, opener
from streambatch.shards.part import FORMAT_VERSION, Part, strings
from streambatch.shards.shard import (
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
from streambatch.shards.storage import Storage
from streambatch.shards.tarnames import field_words, is_example, split_names, split_own, without_gz
from streambatch.shards.tarstream import Member, members


def own_record(text: str | bytes | None, name: str) -> dict[str, Any] | None:
    """What streambatch noted in a shard that it wrote."""
    if text is None:
        return None
    try:
        record = dict(json.loads(text))
    except (ValueError, TypeError):
        record = {}
    if record.get("version") != FORMAT_VERSION:
        raise ShardError(f"{name} is damaged or was written by a newer streambatch. Write it again, or upgrade.")
    return record


def decode_small(blob: Blob, kind: str, *, exact: bool) -> Any:
    """A text, number or JSON member. Unless `exact`, the line end that editors add is not part of a text."""
    data = small(blob)
    text = "\ufeff" * (exact and data[:3] == b"\xef\xbb\xbf") + parse_text(data)
    if kind == "json":
        return parse_json(text)
    if kind == "number" and text.strip().removeprefix("-").isdecimal() and len(text) < 19:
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
            return decode_small(gunzip(found.blob) if found.gzip else found.blob, kind, exact=base.meta["ours"])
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


class TarShard(MemberShard):
    def __init__(self, file: File, storage: Storage) -> None:
        super().__init__(file)
        self._storage = storage
        self._unpacked: File | None = None

    def data(self, base: Part) -> File:
        if self._unpacked is None and base.meta["unpacked_size"] is not None:
            self._unpacked = UnpackedFile(self.file, self._storage, base.meta["unpacked_size"])
        return self._unpacked or self.file

    def scan(self) -> Part:
        compressed = opener(self.file.blob().read(0, 512)) is not None
        if compressed or self.file.remote:  # Headers lie all over the file, so one download beats a request for each.
            self._unpacked = UnpackedFile(self.file, self._storage)
        data = self._unpacked or self.file
        found = list(members(data.blob().read, self.file.name))
        record = own_record(found[0].ours if found else None, self.file.name)
        holders = {member.name: member for member in found}
        found = [member for member in found if is_example(member.name)]
        names = [without_gz(member.name) for member in found]
        pairs = list(map(split_own, names)) if record else split_names(names, field_words(names))
        rows, cells = self._group(found, pairs)
        columns: dict[str, Any] = {"key": strings([key for key, _ in rows])}
        for field, entries in cells.items():
            table = np.full((3, len(rows)), -1)
            held = ((found[at].name != names[at], self._holder(found[at], holders)) for at in entries.values())
            table[:, list(entries)] = np.array([(member.offset, member.size, gzip) for gzip, member in held]).T
            columns |= {
                f"{field}:offset": table[0],
                f"{field}:size": table[1],
                f"{field}:gzip": table[2].astype(np.int8),
            }
        base = Part(columns, {
            "format": "tar",
            "stored": {field: suffix_kind(field) for field in cells},
            "counts": {field: len(entries) for field, entries in cells.items()},
            "ours": record is not None,
            "rates": (record or {}).get("rates", {}),
            "unpacked_size": data.size if compressed else None,
        })  # fmt: skip
        base.meta["json"] = self._json_names(base)
        return base

    def _group(
        self, found: list[Member], pairs: list[tuple[str, str]]
    ) -> tuple[dict[tuple[str, int], int], dict[str, dict[int, int]]]:
        """Numbers the examples, and gives for each field and example the member that holds it."""
        # Joined archives may each count their keys from the start. Otherwise a key's members may lie anywhere.
        apart = len(set(pairs)) < len(pairs)
        rows: dict[tuple[str, int], int] = {}
        cells: dict[str, dict[int, int]] = {}
        for at, (member, (key, field)) in enumerate(zip(found, pairs, strict=True)):
            row = rows.setdefault((key, member.archive * apart), len(rows))
            if cells.setdefault(field, {}).setdefault(row, at) != at:
                raise ShardError(
                    f"{self.file.name} holds {member.name!r} twice, so example {key!r} is ambiguous. Pack it once."
                )
            if len(cells) > bounds.MEMBER_NAMES:
                raise ShardError(
                    f"{self.file.name} has over {bounds.MEMBER_NAMES} kinds of member. Name them KEY.FIELD."
                )
        return rows, cells

    @staticmethod
    def _holder(member: Member, holders: dict[str, Member]) -> Member:
        """The member whose data a link stands for. A link that leaves the archive gets size -2."""
        for _ in range(8):
            if member.link is None:
                return member
            member = holders.get(member.link, member)
        return member._replace(size=-2)

    def blobs(self, base: Part, column: Column, extents: list[Any]) -> Iterator[Stored | ExampleError | None]:
        data, table = self.data(base), np.full((3, len(base["key"])), -1)
        for name in reversed(column.names):
            own = np.stack([base[f"{name}:{what}"] for what in ("offset", "size", "gzip")])
            table = np.where(own[1] == -1, table, own)
        for offset, size, gzip in table.T.tolist():
            if size == -2:
                yield ExampleError(
                    "it is a link to a file outside the archive. Pack the shard with `tar --dereference`."
                )
            else:
                yield Stored(Blob(data, offset, size), offset, bool(gzip)) if size >= 0 else None
