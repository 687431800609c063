"""Keeps a corpus's entries on disk, so that memory stays flat however many there are."""

import hashlib
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import xxhash

from streambatch.convert.entry import Entry
from streambatch.convert.lookup import repeated_key, temporary_database
from streambatch.convert.pending import Pending, identity, size_of
from streambatch.convert.writer import Placed
from streambatch.errors import Error, ShardError
from streambatch.formats.dicts import value_bytes

_HEADER_BYTES = 768  # A tar header and half a block of padding.
_OBJECT_BYTES = 48  # What a small value takes in memory, but not in a shard.
_SCHEMA = "CREATE TABLE t (key TEXT, longer_key TEXT, place TEXT, cluster_rank INT, rank INT, size INT, pickled BLOB)"


class Sized(NamedTuple):
    size: int  # About the bytes that the entry will take in a shard.
    entry: Entry


class _Row(NamedTuple):
    key: str
    longer_key: str
    place: str
    cluster_rank: int
    rank: int
    size: int
    pickled: bytes


def _estimated_bytes(entry: Entry) -> int:
    size = _HEADER_BYTES  # The small values share one member.
    for value in entry.values.values():
        if isinstance(value, Pending):
            size += size_of(value) + _HEADER_BYTES
        else:
            size += value_bytes(value) - _OBJECT_BYTES
    return size


class Spool:
    """Entries in a seeded random order, or with no seed in the order in which they came."""

    def __init__(self, entries: Iterable[Entry], seed: int | None) -> None:
        self.count = 0
        self.size = 0
        self._seed = seed
        self._hasher = hashlib.blake2b()
        self._database = temporary_database(_SCHEMA)
        try:
            self._database.executemany("INSERT INTO t VALUES (?, ?, ?, ?, ?, ?, ?)", map(self._row, entries))
            self._key_column = self._unique_column()
        except sqlite3.OperationalError as error:
            raise Error(
                f"Cannot list the corpus in the temporary folder: {error}. Free space, or set TMPDIR."
            ) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    @property
    def fingerprint(self) -> str:
        return self._hasher.hexdigest()[:32]

    def sample(self, count: int) -> list[Sized]:
        """Some entries from all over the corpus."""
        step = self.count // count + 1
        return list(self._select(f"WHERE rowid % {step} = 0 LIMIT {count}"))

    def placed(self, parts: int, most: int) -> Iterator[Placed]:
        """The entries in about so many `parts` of equal size. One with more than `most` entries is divided."""
        passed = 0
        even_part = None
        part = 0
        count = 0
        for size, entry in self._select("ORDER BY cluster_rank, rank, rowid"):
            own = (2 * passed + size) * parts // (2 * self.size)  # The part that holds the entry's middle.
            if own != even_part or count == most:
                even_part = own
                part += 1
                count = 0
            passed += size
            count += 1
            yield Placed(part, entry)

    def _rank(self, text: str) -> int:
        if self._seed is None:
            return self.count
        return xxhash.xxh3_64_intdigest(text.encode(), self._seed % 2**64) >> 1  # SQLite's integers are signed.

    def _row(self, entry: Entry) -> _Row:
        if entry.where.encode(errors="replace").decode() != entry.where:
            raise ShardError(f"{entry.where!a}: the name is not UTF-8. Rename the file.")
        longer_key = entry.longer_key or entry.key
        row = _Row(
            key=entry.key,
            longer_key=longer_key,
            place=entry.where,
            cluster_rank=self._rank(entry.cluster() or longer_key),
            rank=self._rank(longer_key),
            size=_estimated_bytes(entry),
            pickled=pickle.dumps(entry.values),
        )
        described = "".join([f"\0{name}={identity(value)}" for name, value in entry.values.items()])
        self._hasher.update(f"{longer_key}\0{row.size}{described}\n".encode(errors="replace"))
        self.count += 1
        self.size += row.size
        return row

    def _repeated(self, column: str) -> str | None:
        row = self._database.execute(f"SELECT {column} FROM t GROUP BY 1 HAVING count(*) > 1 LIMIT 1").fetchone()
        return None if row is None else str(row[0])

    def _unique_column(self) -> str:
        if self._repeated("key") is None:
            return "key"
        twice = self._repeated("longer_key")
        if twice is None:
            return "longer_key"
        (first,), (second,) = self._database.execute("SELECT place FROM t WHERE longer_key = ? LIMIT 2", (twice,))
        raise repeated_key(second, twice, first)

    def _select(self, which: str) -> Iterator[Sized]:
        rows = self._database.execute(f"SELECT {self._key_column}, place, size, pickled FROM t {which}")
        for key, where, size, pickled in rows:
            values = pickle.loads(pickled)  # noqa: S301 (written above, by this process)
            yield Sized(size, Entry(key, where, values))
