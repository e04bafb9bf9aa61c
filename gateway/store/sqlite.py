"""Responses in a SQLite file, which all the workers of a gateway open."""

import contextlib
import functools
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from gateway.store.protocol import Column, StoredRow

APPLICATION_ID = int.from_bytes(b"bgRs")  # in the file's header, beside the version
VERSION = 1
_LOCK_SECONDS = 5  # the longest wait for another worker's write
_STALE_SECONDS = 60  # `used` is renewed only when it is this old, so most reads write nothing

_SCHEMA = (
    """CREATE TABLE responses (
        key TEXT NOT NULL UNIQUE, used REAL NOT NULL, size INTEGER NOT NULL, previous TEXT NOT NULL,
        input BLOB NOT NULL, output BLOB NOT NULL, envelope BLOB NOT NULL)""",
    "CREATE INDEX by_use ON responses (used)",
    "CREATE TABLE total AS SELECT 0 AS size",
    """CREATE TRIGGER added AFTER INSERT ON responses
        BEGIN UPDATE total SET size = size + new.size; END""",
    """CREATE TRIGGER removed AFTER DELETE ON responses
        BEGIN UPDATE total SET size = size - old.size; END""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_CHAIN = """
    WITH RECURSIVE chain (key, used, previous, input, output, size) AS (
        SELECT key, used, previous, input, output, length(input) + length(output)
        FROM responses WHERE key = :key AND used > :expired
        UNION ALL
        SELECT r.key, r.used, r.previous, r.input, r.output,
            chain.size + length(r.input) + length(r.output)
        FROM chain JOIN responses AS r ON r.key = chain.previous
        WHERE r.used > :expired AND chain.size <= :most)
    SELECT key, used, previous, input, output FROM chain"""
_EVICT = "DELETE FROM responses WHERE rowid = (SELECT rowid FROM responses ORDER BY used LIMIT 1)"


class SqliteDatabase:
    errors: tuple[type[Exception], ...] = (sqlite3.Error, OSError)
    threads = 1

    def __init__(self, path: Path, seconds: float, most_bytes: int) -> None:
        self._path = path
        self._seconds = seconds
        self._most_bytes = most_bytes

    def check(self) -> None:
        """Make the file if there is none. Another program's database is left as it is."""
        if not self._path.exists():
            self._path.touch(0o600)
        elif not self._path.is_file():
            raise sqlite3.DatabaseError("it is not a regular file")
        with self._transaction() as db:
            owner, version = (_one(db, f"PRAGMA {it}") for it in ("application_id", "user_version"))
            if (owner, version, _one(db, "SELECT count(*) FROM sqlite_master")) == (0, 0, 0):
                for statement in _SCHEMA:
                    db.execute(statement)
            elif owner != APPLICATION_ID:
                raise sqlite3.DatabaseError("it is another program's database")
            elif version != VERSION:
                raise sqlite3.DatabaseError(f"its format has version {version}, and not {VERSION}")
            self._make_room(db, 0)
        self._path.chmod(0o600)  # SQLite gives its journal files the same mode
        self._connection.execute("PRAGMA journal_mode = WAL")

    def put(self, key: str, row: StoredRow) -> None:
        with self._transaction() as db:
            self._make_room(db, row.size())
            values = (key, time.time(), row.size(), *row)
            db.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?, ?)", values)

    def get(self, key: str, column: Column) -> bytes | None:
        query = f"SELECT key, used, {column} FROM responses WHERE key = ? AND used > ?"
        rows = self._connection.execute(query, (key, self._expired())).fetchall()
        self._renew(rows)
        return rows[0][2] if rows else None

    def chain(self, key: str, most_bytes: int) -> list[tuple[str, bytes, bytes]]:
        values = {"key": key, "expired": self._expired(), "most": most_bytes}
        rows = self._connection.execute(_CHAIN, values).fetchall()
        self._renew(rows)
        return [row[2:] for row in rows]

    def delete(self, key: str) -> bool:
        with self._transaction() as db:
            self._make_room(db, 0)
            found = db.execute("DELETE FROM responses WHERE key = ?", (key,)).rowcount > 0
        if found:  # the journal still has the response's text
            with contextlib.suppress(sqlite3.OperationalError):
                self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        return found

    def close(self) -> None:
        if connection := self.__dict__.pop("_connection", None):
            connection.close()

    @functools.cached_property
    def _connection(self) -> sqlite3.Connection:
        # With mode=rw, a file that somebody has deleted is an error, and is not made again.
        uri = f"{self._path.absolute().as_uri()}?mode=rw"
        db = sqlite3.connect(
            uri, _LOCK_SECONDS, isolation_level=None, check_same_thread=False, uri=True
        )
        db.execute("PRAGMA synchronous = NORMAL")  # a power cut may lose the last writes, no more
        db.execute("PRAGMA secure_delete = ON")
        db.execute(f"PRAGMA journal_size_limit = {16 << 20}")
        return db

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._connection as db:  # commits, or rolls back
            db.execute("BEGIN IMMEDIATE")
            yield db

    def _expired(self) -> float:
        return time.time() - self._seconds

    def _make_room(self, db: sqlite3.Connection, size: int) -> None:
        db.execute("DELETE FROM responses WHERE used <= ?", (self._expired(),))
        while _one(db, "SELECT size FROM total") + size > self._most_bytes:
            if not db.execute(_EVICT).rowcount:
                break

    def _renew(self, rows: list[tuple[str, float]]) -> None:
        """Mark rows as used. Each begins with its key and the time of its last use."""
        now = time.time()
        stale = now - min(_STALE_SECONDS, self._seconds / 100)
        if _one(self._connection, "SELECT size FROM total") > self._most_bytes / 2:
            # Eviction is near, and a busy store may replace all its rows within those seconds.
            oldest = self._connection.execute("SELECT min(used) FROM responses").fetchall()[0][0]
            stale = max(stale, now - (now - (oldest or now)) / 10)
        if renewed := [(now, row[0]) for row in rows if row[1] < stale]:
            # A full disk must not fail a read.
            with contextlib.suppress(sqlite3.OperationalError), self._transaction() as db:
                db.executemany("UPDATE responses SET used = ? WHERE key = ?", renewed)


def _one(db: sqlite3.Connection, query: str) -> int:
    return int(db.execute(query).fetchall()[0][0])
