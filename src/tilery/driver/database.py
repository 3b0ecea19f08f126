"""The tuning database: an SQLite file of trials, and of the confirmed speedups of the best ones.

A candidate is JSON. `compile` uses it only if the table `verdicts` has a record of its speedup over
the default.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tilery
from tilery.base import ArgumentError, Target, TileryError
from tilery.base.fork import ForkSafeLock

FORMAT = 1
_MAGIC, _APPLICATION = b"SQLite format 3\0", b"Tlry"
_TABLES = {
    "trials": """kernel TEXT NOT NULL, target TEXT NOT NULL, precision TEXT NOT NULL,
        setting TEXT NOT NULL, candidate TEXT NOT NULL, point TEXT NOT NULL, seconds REAL,
        error TEXT, created REAL NOT NULL,
        PRIMARY KEY (kernel, target, precision, setting, candidate)""",
    "verdicts": """kernel TEXT NOT NULL, target TEXT NOT NULL, precision TEXT NOT NULL,
        candidate TEXT NOT NULL, speedup REAL NOT NULL, release TEXT NOT NULL,
        created REAL NOT NULL, PRIMARY KEY (kernel, target, precision, candidate)""",
}
#: A kernel's fingerprint, the target's name and the precision.
Key = tuple[str, str, str]
#: For each kernel's fingerprint, the candidates that beat the default, the fastest first.
BestRecords = dict[str, list[dict[str, Any]]]
#: Closing any descriptor of a file drops all of a process's locks on it, so access is serialized.
_file_lock = ForkSafeLock(blocks_fork=True)


@dataclass(frozen=True)
class Trial:
    """A candidate's time or error. `point` identifies its search space and its point there."""

    candidate: dict[str, Any]
    point: Any
    seconds: float | None
    error: str | None = None


class Database:
    """Every change is committed at once, and any number of processes may share the file."""

    def __init__(self, path: str | os.PathLike[str], create: bool = True) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"database must be a path, not {path!r}.")
        self.path, self._can_create = Path(path).absolute(), create
        with self._connect() as connection:
            _check_schema(connection)
            if create:
                _check_integrity(connection)

    def __fspath__(self) -> str:
        return str(self.path)

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            with _file_lock:
                self._check_header()
                with contextlib.closing(sqlite3.connect(self.path, timeout=60)) as connection:
                    connection.text_factory = lambda data: data.decode(errors="replace")
                    self._check_format(connection)
                    with connection:
                        yield connection
        except (OSError, sqlite3.Error, UnicodeDecodeError, MemoryError) as error:
            cause = getattr(error, "strerror", None) or str(error) or "it is corrupt"
            if isinstance(error, UnicodeDecodeError):  # SQLite's message quotes the corrupt schema.
                cause = error.object.decode(errors="replace")
            raise TileryError(f"Cannot use the tuning database {self.path}: {cause}.") from None

    def _check_header(self) -> None:
        """Reject a file of another format before SQLite opens it, which may modify it."""
        if self._can_create and not self.path.exists():
            return
        if self.path.exists() and not self.path.is_file():
            raise OSError("it is not a file")
        with self.path.open("rb") as file:
            header = file.read(72)
        if header and (header[:16], header[68:]) != (_MAGIC, _APPLICATION):
            raise OSError("it is not a Tilery tuning database")

    def _check_format(self, connection: sqlite3.Connection) -> None:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version == 0:
            # An empty file. A reader leaves it unchanged, and uses temporary tables.
            kind = "TABLE IF NOT EXISTS" if self._can_create else "TEMP TABLE"
            script = "".join(f"CREATE {kind} {name} ({sql});" for name, sql in _TABLES.items())
            pragmas = f"PRAGMA application_id = {int.from_bytes(_APPLICATION)};"
            pragmas += f"PRAGMA user_version = {FORMAT};"
            if self._can_create:
                script = f"BEGIN IMMEDIATE; {script} {pragmas} COMMIT;"
            connection.executescript(script)
        elif version != FORMAT:
            raise OSError(f"it has format {version}, and this version of Tilery reads {FORMAT}")

    def add_trials(self, key: Key, setting: str, trials: Sequence[Trial]) -> None:
        """Store `trials`. `setting` identifies their sizes and thread count."""
        now = time.time()
        rows = [
            (
                *key,
                setting,
                serialize_candidate(t.candidate),
                json.dumps(t.point),
                t.seconds,
                t.error,
                now,
            )
            for t in trials
        ]
        with self._connect() as connection:
            connection.executemany("REPLACE INTO trials VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def trials(self, key: Key | None = None, setting: str | None = None) -> list[Trial]:
        """Return the trials of the kernel `key` in `setting`, or all trials if `key` is None."""
        query = "SELECT candidate, point, seconds, error FROM trials"
        if key is not None:
            query += " WHERE (kernel, target, precision, setting) = (?, ?, ?, ?)"
        with self._connect() as connection:
            rows = connection.execute(query, () if key is None else (*key, setting)).fetchall()
        return [
            Trial(candidate, _parse_json(point), seconds, error)
            for text, point, seconds, error in rows
            if isinstance(candidate := _parse_json(text), dict)
            and (seconds is None or (isinstance(seconds, float) and 0 < seconds < math.inf))
            and isinstance(error, str | None)
        ]

    def add_speedups(self, key: Key, speedups: Sequence[tuple[dict[str, Any], float]]) -> None:
        """Store confirmed speedups. One of 1 or less revokes the candidate's earlier record."""
        version, now = tilery.__version__, time.time()
        rows = [(*key, serialize_candidate(c), speedup, version, now) for c, speedup in speedups]
        with self._connect() as connection:
            connection.executemany("REPLACE INTO verdicts VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def get_best_records(
        self, target: Target, precision: str, any_release: bool = False
    ) -> BestRecords:
        """Return each kernel's candidates that beat this release's default, the fastest first."""
        query = """SELECT kernel, candidate FROM verdicts WHERE (target, precision) = (?, ?)
            AND typeof(speedup) = 'real' AND speedup > 1 AND (release = ? OR ?)
            ORDER BY speedup DESC, candidate"""
        records: BestRecords = {}
        with self._connect() as connection:
            arguments = str(target), precision, tilery.__version__, any_release
            for kernel, text in connection.execute(query, arguments):
                if isinstance(kernel, str) and isinstance(candidate := _parse_json(text), dict):
                    records.setdefault(kernel, []).append(candidate)
        return records

    def merge(self, other: str | os.PathLike[str]) -> None:
        """Import the records of the database `other`. Of two with the same key, keep the newer."""
        with Database(other, create=False)._connect() as source:
            _check_integrity(source)
            records = {name: source.execute(f"SELECT * FROM {name}").fetchall() for name in _TABLES}
        with self._connect() as connection:
            for name, rows in records.items():
                columns = [c[0] for c in connection.execute(f"SELECT * FROM {name}").description]
                updates = ", ".join(f"{column} = excluded.{column}" for column in columns)
                connection.executemany(
                    f"INSERT INTO {name} VALUES ({', '.join('?' * len(columns))}) "
                    f"ON CONFLICT DO UPDATE SET {updates} WHERE excluded.created > created",
                    rows,
                )


def _check_schema(connection: sqlite3.Connection) -> None:
    """Raise `OSError` unless each table has the columns and the primary key in `_TABLES`."""
    with contextlib.closing(sqlite3.connect(":memory:")) as reference:
        for name, columns in _TABLES.items():
            reference.execute(f"CREATE TABLE {name} ({columns})")
            query = f"PRAGMA table_info({name})"
            if connection.execute(query).fetchall() != reference.execute(query).fetchall():
                raise OSError(f"the table {name} is missing or has unexpected columns")


def _check_integrity(connection: sqlite3.Connection) -> None:
    """Raise `OSError` if a page or an index is corrupt. This reads the whole file."""
    (result,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    if result != "ok":
        raise OSError(f"it is corrupt ({result.splitlines()[-1]})")


def serialize_candidate(candidate: dict[str, Any]) -> str:
    return json.dumps(candidate, sort_keys=True, separators=(",", ":"))


def _parse_json(text: Any) -> Any:
    """Return None for invalid JSON. Such a record is skipped, but stays in the file."""
    try:
        return json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return None
