"""The copy of the keys that outlives the service's process. Each change is synced before it is answered."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from eagerly_core.errors import DataLossError, EagerlyError, FailedPreconditionError, ResourceExhaustedError
from eagerly_core.fs.failures import coded
from eagerly_protos.v1.coordination_pb2 import Entry

# Exclusive locking keeps a second process out. Clients' numbers are JSON, as SQLite has no unsigned 64-bit integers.
_SETUP = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS keys (key TEXT PRIMARY KEY, value BLOB, text INTEGER, writers TEXT);
    CREATE TABLE IF NOT EXISTS job (id INTEGER PRIMARY KEY, generation TEXT, dead TEXT);
"""
_DAMAGED = (DataLossError, "delete it to start with no keys")
_PROBLEMS: dict[str, tuple[type[EagerlyError], str]] = {
    "SQLITE_BUSY": (FailedPreconditionError, "another coordinator is using it"),
    "SQLITE_FULL": (ResourceExhaustedError, "free some space"),
    "SQLITE_CORRUPT": _DAMAGED,
    "SQLITE_NOTADB": _DAMAGED,
}


class Disk:
    """Calls must not overlap."""

    def __init__(self, directory: str) -> None:
        self._path = Path(directory, "keys.sqlite").expanduser()
        with coded("keep keys in", directory):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.close(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600))
        self._database = sqlite3.connect(self._path, timeout=1, check_same_thread=False)
        with self._transaction() as database:
            database.executescript(_SETUP)

    def close(self) -> None:
        self._database.close()

    def entries(self) -> Iterator[tuple[Entry, frozenset[int]]]:
        """Each with the clients that wrote it."""
        with self._transaction() as database:
            for key, value, text, writers in database.execute("SELECT * FROM keys"):
                yield Entry(key=key, value=value, text=bool(text)), frozenset(json.loads(writers))

    def put(self, entry: Entry, writers: Collection[int]) -> None:
        row = (entry.key, entry.value, entry.text, json.dumps(list(writers)))
        with self._transaction() as database:
            database.execute("REPLACE INTO keys VALUES (?, ?, ?, ?)", row)

    def remove(self, keys: Iterable[str]) -> None:
        with self._transaction() as database:
            database.executemany("DELETE FROM keys WHERE key = ?", ([key] for key in keys))

    def job(self) -> tuple[int, set[int]] | None:
        """What `put_job` was last given."""
        with self._transaction() as database:
            row = database.execute("SELECT generation, dead FROM job").fetchone()
        return None if row is None else (int(row[0]), set(json.loads(row[1])))

    def put_job(self, generation: int, dead: Collection[int]) -> None:
        with self._transaction() as database:
            database.execute("REPLACE INTO job VALUES (0, ?, ?)", (str(generation), json.dumps(list(dead))))

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._database:
                yield self._database
        except sqlite3.Error as error:
            name = getattr(error, "sqlite_errorname", "")
            kind, advice = _PROBLEMS.get(name, (FailedPreconditionError, "check its disk"))
            raise kind(f"cannot keep keys in {self._path}: {error}; {advice}") from None
