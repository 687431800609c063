"""The index that lies beside a shard: writing it, and making sure that it describes the bytes that are there now."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from streambatch.errors import ShardError
from streambatch.index import version1
from streambatch.index.layout import check_layout
from streambatch.shards.files import File
from streambatch.shards.identity import SMALL_BYTES, ends_hash, is_sealed, sampled_hash, whole_hash
from streambatch.shards.locations import find_companion, index_location
from streambatch.shards.part import Part, contents, pick, unpack, write_parts
from streambatch.shards.storage import Storage
from streambatch.shards.tarnames import NameRule, labels_of

log = logging.getLogger("streambatch")


def _paths_start(file: File, storage: Storage) -> str:
    """Where the audio files that a Parquet column names are looked for."""
    return os.path.abspath(storage.root) if storage.root else os.path.dirname(file.name)


def write_beside(file: File, storage: Storage, parts: dict[str, Part], path: Path) -> None:
    """Writes `parts` to `path`, with what it takes to know the shard again."""
    meta: dict[str, Any] = {"size": file.size, "ends": ends_hash(file), "sealed": is_sealed(file)}
    if not meta["sealed"]:
        meta |= {"time": file.version, "stamp": file.stamp, "body": sampled_hash(file), "whole": whole_hash(file)}
    if any(part.meta.get("paths") for part in parts.values()):
        meta |= {"paths_start": _paths_start(file, storage), "root_given": bool(storage.root)}
    file.check()
    write_parts(path, parts, meta)


@dataclass(frozen=True)
class Beside:
    """An index as it was found beside the shard `file`."""

    file: File
    parts: dict[str, Part]
    meta: dict[str, Any]
    checksum: str
    time: str | None  # The shard's time or ETag when it was indexed.

    @staticmethod
    def of(file: File, storage: Storage, *, check: bool = True) -> "Beside | None":
        """Without `check`, its layout is taken on trust, which is for an index that was opened before."""
        found = find_companion(index_location(file.location), storage)
        if found is None:
            return None
        data = found.read(0, found.size) if found.remote else contents(Path(found.location))
        try:
            parts, meta = unpack(data)
            if check:
                check_layout(parts, meta)
        except ValueError as error:
            raise ShardError(
                f"The index of {file.name} is damaged: {error}. Run `streambatch index --force {file.name}`."
            ) from None
        time = version1.shard_time(found) if meta["version"] == 1 else meta.get("time")
        beside = Beside(file, parts, meta, bytes(data[-8:]).hex(), time)
        if file.size != meta["size"]:
            raise beside._stale()
        return beside

    @property
    def base(self) -> Part:
        return self.parts["base"]

    @property
    def rule(self) -> NameRule | None:
        """The rule that splits the shard's names as this index does, unless they leave no choice."""
        about = self.base.meta
        if about["format"] != "tar" or about["ours"]:
            return None
        dots = about.get("dots", "kept")
        return NameRule("kept" if dots == "auto" else dots, labels_of(about["stored"]))

    def rule_under(self, wanted: NameRule) -> NameRule:
        """An index keeps its split, unless the user forces another."""
        return wanted if wanted.dots != "auto" else self.rule or wanted

    def serves(self, wanted: NameRule, storage: Storage) -> bool:
        """Whether the index can be used once it is verified. If not, the shard must be indexed again."""
        if self.rule and self.rule_under(wanted).dots != self.rule.dots:
            return False
        moved = self.meta.get("paths_start") not in (None, _paths_start(self.file, storage))
        if moved and (storage.root or not self.meta["root_given"]):
            return False
        if self.meta["version"] > 1:
            return True
        can_be_verified = self.file.size <= SMALL_BYTES or self.time == self.file.version
        return can_be_verified and version1.is_right(self.parts, self.file.size)

    @property
    def is_untouched(self) -> bool:
        """Whether the shard is the very file that was indexed, and has not been written to since."""
        return self.file.stamp is not None and self.file.stamp == self.meta.get("stamp")

    def verify_ends(self) -> None:
        if not self.is_untouched and ends_hash(self.file) != self.meta["ends"]:
            raise self._stale()

    def verify(self, storage: Storage) -> None:
        """Raises if the index `serves`, but was made for other bytes."""
        self.verify_ends()
        if self.is_untouched or self.meta.get("sealed"):
            return
        if not storage.passes_once((self.file.identity, self.checksum), self._has_same_contents):
            raise self._stale()

    def verify_whole(self) -> None:
        """Compares every byte, whatever the times say, if the index has a hash of them."""
        if "whole" in self.meta and whole_hash(self.file) != self.meta["whole"]:
            raise self._stale()

    def _has_same_contents(self) -> bool:
        # A copy that kept the time, or a new owner. Samples catch a rewrite by a program that sets fixed times.
        kept_time = self.file.stamp is not None and self.time == self.file.version
        if kept_time or self.file.size <= SMALL_BYTES or self.meta["version"] == 1:
            return bool(sampled_hash(self.file) == self.meta["body"])
        warn_of_work("is read whole to compare it with its index, because its time or ETag has changed", self.file)
        return bool(whole_hash(self.file) == self.meta["whole"])

    def _first_lost_key(self) -> str:
        base = self.base
        fields = [name for name in base.meta["stored"] if f"{name}:offset" in base.columns]
        ends = [base[f"{name}:offset"] + base[f"{name}:size"] for name in fields]
        row = int(np.argmax(np.max(ends, axis=0) > self.file.size)) if ends else 0
        return pick(base["key"], np.array([row]))[0] or str(row)

    def _stale(self) -> ShardError:
        name = self.file.name
        how = "is cut short" if self.file.size < self.meta["size"] else "has changed"
        lost = f", so {self._first_lost_key()!r} and others cannot be trusted" if len(self.base["key"]) else ""
        return ShardError(
            f"{name} {how} since it was indexed ({self.meta['size']:,} bytes then, {self.file.size:,} now){lost}. "
            f"The index is stale. Restore the shard, or if it is right, run `streambatch index --force {name}`."
        )


_warned: set[tuple[str, str]] = set()


def warn_of_work(what: str, file: File) -> None:
    """Once for each folder, and only where the work is worth sparing."""
    folder = os.path.dirname(file.name)
    if file.size > SMALL_BYTES and (what, folder) not in _warned:
        _warned.add((what, folder))
        log.warning("%s %s. To spare each machine that, run `streambatch index %s` once.", file.name, what, folder)
