"""Tables in a temporary database, so that memory stays flat however many keys there are."""

import sqlite3
from collections.abc import Iterable
from typing import Self

from streambatch.errors import ShardError


def temporary_database(schema: str) -> sqlite3.Connection:
    database = sqlite3.connect("")  # A temporary file that the system removes even after a kill.
    database.executescript(f"PRAGMA journal_mode=OFF; PRAGMA cache_size=-32000; {schema}")
    return database


def repeated_key(where: str, key: str, first: str | None = None) -> ShardError:
    also = f"; it is also at {first}" if first else ""
    return ShardError(f"{where}: the key {key!r} is repeated{also}. Give each example its own key.")


class Lookup:
    """Texts by key, from (where, key, text) rows. No key may come twice."""

    def __init__(self, rows: Iterable[tuple[str, str, str]] = ()) -> None:
        self._database = temporary_database("CREATE TABLE t (key TEXT PRIMARY KEY, text TEXT) WITHOUT ROWID")
        self._count = 0
        self._found = 0
        for where, key, text in rows:
            self.add(where, key, text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def __len__(self) -> int:
        return self._count

    def __contains__(self, key: str) -> bool:
        return self._database.execute("SELECT 1 FROM t WHERE key = ?", (key,)).fetchone() is not None

    def add(self, where: str, key: str, text: str = "") -> None:
        try:
            self._database.execute("INSERT INTO t VALUES (?, ?)", (key, text))
        except sqlite3.IntegrityError:
            raise repeated_key(where, key) from None
        self._count += 1

    def get(self, key: str) -> str | None:
        row = self._database.execute("SELECT text FROM t WHERE key = ?", (key,)).fetchone()
        if row is None:
            return None
        self._found += 1
        return str(row[0])

    def unused(self) -> int:
        """How many keys were never asked for, if none was asked for twice."""
        return max(self._count - self._found, 0)
