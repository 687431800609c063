"""Keeps a corpus's entries on disk, so that memory stays flat however many there are."""

import hashlib
import itertools
import pickle
import sqlite3
from collections.abc import Iterable, Iterator

import xxhash

from streambatch.convert.entry import Entry, Pending
from streambatch.errors import Error, ShardError
from streambatch.formats.memory import value_bytes

_HEADER_BYTES = 768  # A tar header and half a block of padding.


def _database(schema: str) -> sqlite3.Connection:
    database = sqlite3.connect("")  # A temporary file that the system removes even after a kill.
    database.executescript(f"PRAGMA journal_mode=OFF; PRAGMA cache_size=-32000; {schema}")
    return database


class Lookup:
    """Texts by key, from (where, key, text) rows."""

    def __init__(self, rows: Iterable[tuple[str, str, str]]) -> None:
        self._database, self._found, self._count = (
            _database("CREATE TABLE t (key TEXT PRIMARY KEY, text TEXT) WITHOUT ROWID"),
            0,
            0,
        )
        for row in rows:
            self.add(*row)

    def add(self, where: str, key: str, text: str) -> None:
        try:
            self._database.execute("INSERT INTO t VALUES (?, ?)", (key, text))
        except sqlite3.IntegrityError:
            raise ShardError(f"{where}: the key {key!r} is repeated. Give each example its own key.") from None
        self._count += 1

    def get(self, key: str) -> str | None:
        row = self._database.execute("SELECT text FROM t WHERE key = ?", (key,)).fetchone()
        self._found += row is not None
        return None if row is None else str(row[0])

    def unused(self) -> int:
        """How many keys were never asked for, if none was asked for twice."""
        return max(self._count - self._found, 0)

    def close(self) -> None:
        self._database.close()


def entry_bytes(entry: Entry) -> int:
    sizes = [
        value.size() + _HEADER_BYTES if isinstance(value, Pending) else value_bytes(value) - 48
        for value in entry.values.values()
    ]
    return sum(sizes) + _HEADER_BYTES


def cluster(entry: Entry) -> str | None:
    return next(filter(None, (value.cluster() for value in entry.values.values() if isinstance(value, Pending))), None)


class Spool:
    """Entries in a seeded random order, or with no seed in the order in which they came."""

    def __init__(self, entries: Iterable[Entry], seed: int | None) -> None:
        self._database = _database(
            "CREATE TABLE t (key TEXT, longer TEXT, place TEXT, together INT, rank INT, size INT, entry BLOB)"
        )
        self._hasher, self.count, self.size = hashlib.blake2b(), 0, 0
        try:
            self._database.executemany(
                "INSERT INTO t VALUES (?, ?, ?, ?, ?, ?, ?)", (self._row(entry, seed) for entry in entries)
            )
            self._column = "key" if self._repeated("key") is None else "longer"
            if self._column == "longer" and (twice := self._repeated("longer")) is not None:
                places = [
                    row[0] for row in self._database.execute("SELECT place FROM t WHERE longer = ? LIMIT 2", (twice,))
                ]
                raise ShardError(
                    f"{places[1]}: the key {twice!r} is repeated; it is also at {places[0]}. "
                    "Give each example its own key."
                )
        except sqlite3.OperationalError as error:
            raise Error(
                f"Cannot list the corpus in the temporary folder: {error}. Free space, or set TMPDIR."
            ) from error

    def _row(self, entry: Entry, seed: int | None) -> tuple[object, ...]:
        def rank(text: str) -> int:
            return self.count if seed is None else xxhash.xxh3_64_intdigest(text.encode(), seed % 2**64) >> 1

        size, longer = entry_bytes(entry), entry.longer_key or entry.key
        if entry.where.encode(errors="replace").decode() != entry.where:
            raise ShardError(f"{entry.where!a}: the name is not UTF-8. Rename the file.")
        data = pickle.dumps((entry.where, entry.values))
        self._hasher.update(f"{longer}\0{size}\0".encode() + repr(entry.values).encode(errors="replace"))
        self.count, self.size = self.count + 1, self.size + size
        return entry.key, longer, entry.where, rank(cluster(entry) or longer), rank(longer), size, data

    def _repeated(self, column: str) -> str | None:
        row = self._database.execute(f"SELECT {column} FROM t GROUP BY 1 HAVING count(*) > 1 LIMIT 1").fetchone()
        return None if row is None else str(row[0])

    @property
    def fingerprint(self) -> str:
        return self._hasher.hexdigest()[:32]

    def _entries(self, tail: str) -> Iterator[tuple[int, Entry]]:
        for key, size, data in self._database.execute(f"SELECT {self._column}, size, entry FROM t {tail}"):
            yield size, Entry(key, *pickle.loads(data))  # noqa: S301 (written above, by this process)

    def sample(self, count: int) -> list[tuple[int, Entry]]:
        """Some entries from all over the corpus, with their estimated sizes."""
        return list(self._entries(f"WHERE rowid % {self.count // count + 1} = 0 LIMIT {count}"))

    def shards(self, count: int, most: int) -> Iterator[list[Entry]]:
        """The entries in about `count` parts of equal size, each of at `most` so many."""
        passed = 0

        def part(sized: tuple[int, Entry]) -> int:
            nonlocal passed
            passed += sized[0]
            return (2 * passed - sized[0]) * count // (2 * self.size)

        for _, entries in itertools.groupby(self._entries("ORDER BY together, rank, rowid"), part):
            while shard := [entry for _, entry in itertools.islice(entries, most)]:
                yield shard

    def close(self) -> None:
        self._database.close()
