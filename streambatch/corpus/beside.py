"""The index that lies beside a shard: writing it, and making sure that it describes the bytes that are there now."""

import logging
import os
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from streambatch.corpus import index1
from streambatch.corpus.indexfile import IndexFile
from streambatch.corpus.sections import CHECKSUM_BYTES, Sections, contents, unpack, write_sections
from streambatch.corpus.soundness import check_index, is_text, require
from streambatch.errors import ShardError
from streambatch.formats.arrow import pick
from streambatch.formats.locations import find_companion, index_location
from streambatch.formats.member_names import NameRule, labels_of
from streambatch.storage.bounds import is_count
from streambatch.storage.files import File
from streambatch.storage.identity import SMALL_BYTES, ends_hash, is_sealed, sampled_hash, whole_hash
from streambatch.storage.settings import Storage

log = logging.getLogger("streambatch")


def _paths_start(file: File, storage: Storage) -> str:
    """Where the audio files that a Parquet column names are looked for."""
    return storage.absolute_root or os.path.dirname(file.name)


@dataclass(frozen=True)
class Identity:
    """What an index notes of its shard, to know it again. A sealed shard needs only its size and ends."""

    size: int
    ends: str  # The hashes are those of storage/identity.py.
    sealed: bool = False
    body: str | None = None  # The sampled hash.
    whole: str | None = None
    time: str | None = None  # The modification time or ETag, which a copy can keep.
    stamp: str | None = None  # What only the very file has.

    @staticmethod
    def of(file: File) -> "Identity":
        if is_sealed(file):
            return Identity(file.size, ends_hash(file), sealed=True)
        return Identity(
            file.size,
            ends_hash(file),
            body=sampled_hash(file),
            whole=whole_hash(file),
            time=file.version,
            stamp=file.stamp,
        )

    @staticmethod
    def load(meta: dict[str, Any]) -> "Identity":
        """Raises ValueError if the index lacks what a shard of its version is known by."""
        identity = Identity(**{field.name: meta.get(field.name) for field in fields(Identity)})  # type: ignore[arg-type]
        require(is_count(identity.size), "'size'")
        require(is_text(identity.ends), "'ends'")
        if meta["version"] == 1:
            require(is_text(identity.body), "'body'")
            return Identity(identity.size, identity.ends, body=identity.body)
        require(type(identity.sealed) is bool, "'sealed'")
        require(identity.sealed or (is_text(identity.body) and is_text(identity.whole)), "hash")
        return identity


def write_beside(file: File, storage: Storage, index: IndexFile, path: Path) -> None:
    """Writes the index to `path`, with what it takes to know the shard again."""
    meta = asdict(Identity.of(file))
    if index.names_files:
        meta |= {"paths_start": _paths_start(file, storage), "root_given": bool(storage.root)}
    file.check()
    write_sections(path, Sections(index.sections, meta))


@dataclass(frozen=True, kw_only=True)
class Beside:
    """An index as it was found beside the shard `file`."""

    file: File
    index: IndexFile
    version: int
    checksum: str
    shard: Identity
    paths_start: str | None  # If it names audio files.
    root_given: bool  # Whether the user chose that start.

    @staticmethod
    def of(file: File, storage: Storage, *, check: bool = True) -> "Beside | None":
        """Without `check`, its layout is taken on trust, which is for an index that was opened before."""
        beside = Beside.read(file, storage, check=check)
        if beside and file.size != beside.shard.size:
            raise beside._stale()
        return beside

    @staticmethod
    def read(file: File, storage: Storage, *, check: bool = True) -> "Beside | None":
        """Like `of`, but even if it was plainly made for another shard."""
        found = find_companion(index_location(file.location), storage)
        if found is None:
            return None
        data = found.read(0, found.size) if found.remote else contents(Path(found.location))
        try:
            sections, meta = unpack(data)
            index = IndexFile(sections)
            shard = Identity.load(meta)
            if check:
                check_index(index, shard.size)
        except ValueError as error:
            raise ShardError(
                f"The index of {file.name} is damaged: {error}. Run `streambatch index --force {file.name}`."
            ) from None
        if meta["version"] == 1:
            shard = replace(shard, time=index1.shard_time(found))
        return Beside(
            file=file,
            index=index,
            version=meta["version"],
            checksum=bytes(data[-CHECKSUM_BYTES:]).hex(),
            shard=shard,
            paths_start=meta.get("paths_start"),
            root_given=bool(meta.get("root_given")),
        )

    @property
    def rule(self) -> NameRule | None:
        """The rule that splits the shard's names as this index does, unless they leave no choice."""
        listing = self.index.listing
        if listing.dots is None:
            return None
        return NameRule(listing.dots, labels_of(listing.kinds))

    def rule_under(self, wanted: NameRule) -> NameRule:
        """An index keeps its split, unless the user forces another."""
        return wanted if wanted.dots != "auto" else self.rule or wanted

    def _names_other_files(self, storage: Storage) -> bool:
        """Whether its audio paths start in another folder. Its own root holds until another is given."""
        if self.paths_start is None or (self.root_given and not storage.root):
            return False
        return self.paths_start != _paths_start(self.file, storage)

    def serves(self, wanted: NameRule, storage: Storage) -> bool:
        """Whether the index can be used once it is verified. If not, the shard must be indexed again."""
        if self.rule and self.rule_under(wanted).dots != self.rule.dots:
            return False
        if self._names_other_files(storage):
            return False
        if self.version > 1:
            return True
        can_be_verified = self.file.size <= SMALL_BYTES or self.shard.time == self.file.version
        return can_be_verified and index1.is_right(self.index, self.file.size)

    @property
    def is_untouched(self) -> bool:
        """Whether the shard is the very file that was indexed, and has not been written to since."""
        return self.file.stamp is not None and self.file.stamp == self.shard.stamp

    @property
    def has_same_ends(self) -> bool:
        return self.is_untouched or (self.file.size, ends_hash(self.file)) == (self.shard.size, self.shard.ends)

    def verify(self, wanted: NameRule, storage: Storage) -> None:
        """Raises if the index was made for other bytes. One that will not be used gets only the quick test."""
        if not self.has_same_ends:
            raise self._stale()
        if self.is_untouched or self.shard.sealed or not self.serves(wanted, storage):
            return
        if not storage.passes_once((self.file.identity, self.checksum), self._has_same_contents):
            raise self._stale()

    def verify_whole(self) -> None:
        """Compares every byte, whatever the times say, if the index has a hash of them."""
        if self.shard.whole and whole_hash(self.file) != self.shard.whole:
            raise self._stale()

    def _has_same_contents(self) -> bool:
        # A copy that kept the time, or a new owner. Samples catch a rewrite by a program that sets fixed times.
        kept_time = self.file.stamp is not None and self.shard.time == self.file.version
        if kept_time or self.file.size <= SMALL_BYTES or not self.shard.whole:
            return sampled_hash(self.file) == self.shard.body
        warn_of_work("is read whole to compare it with its index, because its time or ETag has changed", self.file)
        return whole_hash(self.file) == self.shard.whole

    def _first_lost_key(self) -> str:
        listing = self.index.listing
        ends = [members.offset + members.size for members in listing.members.values()]
        row = int(np.argmax(np.max(ends, axis=0) > self.file.size)) if ends else 0
        return pick(listing.keys, np.array([row]))[0] or str(row)

    def _stale(self) -> ShardError:
        name = self.file.name
        how = "is cut short" if self.file.size < self.shard.size else "has changed"
        lost = f", so {self._first_lost_key()!r} and others cannot be trusted" if len(self.index.listing) else ""
        return ShardError(
            f"{name} {how} since it was indexed ({self.shard.size:,} bytes then, {self.file.size:,} now){lost}. "
            f"The index is stale. Restore the shard, or if it is right, run `streambatch index --force {name}`."
        )


def readable_beside(file: File, storage: Storage) -> Beside | None:
    """For work that can do without an index, to which a damaged one says nothing."""
    try:
        return Beside.read(file, storage)
    except ShardError:
        return None


def indexed_rule(file: File, storage: Storage) -> NameRule | None:
    """The split of a shard's index. One that the user chose outlasts a rewrite of the shard, and a judged one not."""
    beside = readable_beside(file, storage)
    if beside is None or beside.rule is None:
        return None
    was_chosen = beside.rule.dots in ("field", "key")
    return beside.rule if was_chosen or beside.has_same_ends else None


_warned: set[tuple[str, str]] = set()


def warn_of_work(what: str, file: File) -> None:
    """Once for each folder, and only where the work is worth sparing."""
    folder = os.path.dirname(file.name)
    if file.size > SMALL_BYTES and (what, folder) not in _warned:
        _warned.add((what, folder))
        log.warning("%s %s. To spare each machine that, run `streambatch index %s` once.", file.name, what, folder)
