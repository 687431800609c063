"""Lhotse's Shar: each field of `cuts.N.jsonl.gz` lies beside it, in `<field>.N.tar` or `<field>.N.jsonl.gz`."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from streambatch.errors import ExampleError, ShardError
from streambatch.formats.records import json_rows
from streambatch.formats.small import parse_json
from streambatch.manifests.archives import tar_members
from streambatch.manifests.disk import Disk
from streambatch.manifests.lhotse.cuts import Manifest, custom_of, is_recording, is_temporal
from streambatch.manifests.lhotse.pointers import POINTED_ARRAY, POINTED_AUDIO
from streambatch.manifests.links.base import Broken, Link
from streambatch.manifests.links.frames import Lilcom
from streambatch.manifests.links.stored import Stored
from streambatch.storage.files import File

FieldPaths = Mapping[str, Path]  # By field.

_NAME = re.compile(r"(?P<field>[^.]+)(?P<shard>\..+?)??\.(?P<suffix>tar|jsonl|jsonl\.gz)")
_NUMBERED = re.compile(r"\.\d+")
_OWN_FIELDS = ("recording", "features", "supervisions")  # Any other is custom.


def _is_stored_as(value: Any, *types: str) -> bool:
    if is_recording(value):
        return any(source["type"] in types for source in value["sources"])
    array = value["array"] if is_temporal(value) else value
    return isinstance(array, dict) and array.get("storage_type") in types


def is_placeholder(value: Any) -> bool:
    """Whether a recording or an array says that its data is in a Shar's tar."""
    return _is_stored_as(value, "shar")


def is_pointer(value: Any) -> bool:
    """Whether it says where in which tar."""
    return _is_stored_as(value, POINTED_AUDIO, POINTED_ARRAY)


def is_exported(cut: Manifest) -> bool:
    values = [cut.get("recording"), cut.get("features"), *custom_of(cut).values()]
    return any(_is_stored_as(value, "shar", POINTED_AUDIO, POINTED_ARRAY) for value in values)


def _first_row(path: Path, disk: Disk) -> Manifest:
    return next(json_rows(disk.file(path)), ("", {}))[1]


class SharFolder:
    """The files in a folder that are named as a Shar's are."""

    def __init__(self, folder: Path, disk: Disk) -> None:
        self._disk = disk
        self._by_field: dict[str, dict[str, Path]] = {}
        for path in disk.named_in(folder, _NAME.pattern):
            if name := _NAME.fullmatch(path.name):
                self._by_field.setdefault(name["field"], {})[name["shard"] or ""] = path

    def _is_side(self, path: Path) -> bool:
        return path.suffix == ".tar" or "cut_id" in _first_row(path, self._disk)

    def refuse_lost_cuts(self) -> None:
        """For a folder that is read whole."""
        cuts = self._by_field.get("cuts", {})
        for paths in self._by_field.values():
            lone = [path for shard, path in paths.items() if _NUMBERED.fullmatch(shard) and shard not in cuts]
            if lone and len(lone) < len(paths) and self._is_side(lone[0]):
                raise ShardError(
                    f"{lone[0]} has no file of cuts beside it, so its examples would be lost. Copy that there, or "
                    "name the files of cuts with a glob."
                )

    def sides(self, cuts: Path) -> FieldPaths:
        name = _NAME.fullmatch(cuts.name)
        if not name or name["field"] != "cuts":
            return {}
        shard = name["shard"] or ""
        if not _NUMBERED.fullmatch(shard) and not is_exported(_first_row(cuts, self._disk)):
            return {}
        sides = {}
        for field, paths in self._by_field.items():
            like = paths.get(shard) or next((paths[own] for own in paths if own and shard), None)
            if field == "cuts" or like is None or not self._is_side(like):
                continue
            if shard not in paths:
                raise ShardError(f"{cuts} has no file of {field!r} beside it, as {like.name} is. Copy it there.")
            sides[field] = like
        return sides


def array_member(name: str, member: Stored) -> Link:
    stored = replace(member, holds="array")
    return Lilcom(stored) if name.endswith(".llc") else stored


def _with_data(described: Manifest, link: Link) -> Manifest:
    if is_recording(described):
        return {**described, "sources": [{**described["sources"][0], "source": link}]}
    if is_temporal(described):
        return {**described, "array": _with_data(described["array"], link)}
    return {**described, "storage_key": link}


class _Tar:
    """Each cut has two members: its data, and then a manifest that describes the data."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._members = tar_members(file)
        split = (name.rpartition(".") for name in self._members)
        self._suffixes = {key: suffix for key, _, suffix in split if suffix not in ("json", "nometa")}

    def _data(self, key: str, described: Manifest) -> Link:
        name = f"{key}.{self._suffixes[key]}"
        member = self._members[name]
        return replace(member, holds="audio") if is_recording(described) else array_member(name, member)

    def value(self, key: str) -> Manifest | Broken | None:
        if self._suffixes.get(key) == "nodata":
            return None
        if key not in self._suffixes or f"{key}.json" not in self._members:
            return Broken(f"it is not in {self._file.name}. Export the Shar again.")
        try:
            member = self._members[f"{key}.json"]
            described = parse_json(member.open().contents().decode())
            return _with_data(described, self._data(key, described))
        except (ExampleError, LookupError, TypeError, ValueError):
            return Broken(f"its manifest in {self._file.name} is damaged. Export the Shar again.")


class _Lines:
    def __init__(self, file: File, field: str) -> None:
        self._name = file.name
        self._values = {str(row.get("cut_id")): row.get(field) for _, row in json_rows(file)}

    def value(self, key: str) -> Any:
        if key not in self._values:
            raise ShardError(f"{self._name} has no line for the cut {key!r}. Export the Shar again.")
        return self._values[key]


class Filler:
    """Puts into the cuts of one shard what their side files hold, with links in place of paths."""

    def __init__(self, sides: FieldPaths, disk: Disk) -> None:
        self._values: dict[str, Callable[[str], Any]] = {}
        for field, path in sides.items():
            file = disk.file(path)
            self._values[field] = (_Tar(file) if path.suffix == ".tar" else _Lines(file, field)).value

    def _found(self, key: str) -> Iterator[tuple[str, Any]]:
        for field, value_of in self._values.items():
            if (value := value_of(key)) is not None:
                yield field, value

    def filled(self, cut: Manifest) -> Manifest:
        if not self._values:
            return cut
        found = dict(self._found(str(cut["id"])))
        own = {field: found.pop(field) for field in _OWN_FIELDS if field in found}
        return {**cut, **own, "custom": custom_of(cut) | found}
