"""Keeps a corpus's entries on disk, so that memory stays flat however many there are, and settles their keys."""

import pickle
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

from streambatch.errors import Error, ShardError
from streambatch.manifests.entry import Entry
from streambatch.manifests.lookup import repeated_key, temporary_database

_SCHEMA = """CREATE TABLE t (
    key TEXT, longer_key TEXT, is_made_up INT, place TEXT, cluster_rank INT, rank INT, size INT, pickled BLOB
)"""
_NUMBER_REPEATS = """UPDATE t SET longer_key = longer_key || '-' || rowid
    WHERE is_made_up AND rowid NOT IN (SELECT min(rowid) FROM t GROUP BY longer_key)"""


class Standing(NamedTuple):
    """Entries come in the order of their ranks, and then in that in which they were listed."""

    cluster_rank: int = 0
    rank: int = 0
    size: int = 0  # About the bytes that the entry will take in a shard.


class Sized(NamedTuple):
    size: int
    entry: Entry


class Spool:
    def __init__(self, entries: Iterable[Entry], standing: Callable[[Entry], Standing] | None = None) -> None:
        self.count = 0
        self.notice: str | None = None
        self._standing = standing
        self._database = temporary_database(_SCHEMA)
        try:
            self._database.executemany("INSERT INTO t VALUES (?, ?, ?, ?, ?, ?, ?, ?)", map(self._row, entries))
            self._key_column = self._unique_column()
        except sqlite3.OperationalError as error:
            raise Error(
                f"Cannot list the corpus in the temporary folder: {error}. Free space, or set TMPDIR."
            ) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def __iter__(self) -> Iterator[Sized]:
        return self._select("ORDER BY cluster_rank, rank, rowid" if self._standing else "ORDER BY rowid")

    def sample(self, count: int) -> list[Sized]:
        """Some entries from all over the corpus."""
        step = self.count // count + 1
        return list(self._select(f"WHERE rowid % {step} = 0 LIMIT {count}"))

    def _row(self, entry: Entry) -> tuple[object, ...]:
        longer_key = entry.longer_key or entry.key
        names = entry.where + longer_key
        if not names.isascii() and names.encode(errors="replace").decode() != names:
            raise ShardError(f"{entry.where!a}: the name or key is not UTF-8. Rename it.")
        standing = self._standing(entry) if self._standing else Standing()
        self.count += 1
        is_made_up = entry.longer_key is not None
        return entry.key, longer_key, is_made_up, entry.where, *standing, pickle.dumps(entry.values)

    def _repeated(self, column: str) -> str | None:
        row = self._database.execute(f"SELECT {column} FROM t GROUP BY 1 HAVING count(*) > 1 LIMIT 1").fetchone()
        return None if row is None else str(row[0])

    def _places(self, longer_key: str) -> list[str]:
        rows = self._database.execute("SELECT place FROM t WHERE longer_key = ? LIMIT 2", (longer_key,))
        return [place for (place,) in rows]

    def _unique_column(self) -> str:
        if self._repeated("key") is None:
            return "key"
        twice = self._repeated("longer_key")
        if twice is None:
            return "longer_key"
        first, second = self._places(twice)
        if numbered := self._database.execute(_NUMBER_REPEATS).rowcount:
            self.notice = (
                f"{numbered:,} example(s) would have the key of an earlier one, as {second} has that of {first}. "
                "All are kept, and the later ones get their number added."
            )
        twice = self._repeated("longer_key")
        if twice is None:
            return "longer_key"
        first, second = self._places(twice)
        remedy = "If a table's ids are no keys, give --field key= with nothing after it, or columns={'key': None}."
        raise ShardError(f"{repeated_key(second, twice, first)} {remedy}")

    def _select(self, which: str) -> Iterator[Sized]:
        rows = self._database.execute(f"SELECT {self._key_column}, place, size, pickled FROM t {which}")
        for key, where, size, pickled in rows:
            values = pickle.loads(pickled)  # noqa: S301 (written above, by this process)
            yield Sized(size, Entry(key, where, values))
