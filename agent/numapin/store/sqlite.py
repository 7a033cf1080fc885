"""The ledger, the last good configuration and the originals of host settings, in SQLite.

A commit in WAL mode survives the death of the process without an fsync, and that is enough for containers' grants
and for originals, which end with the boot. A change to a claim is synced, because a claim outlasts a power cut.
"""

import json
import logging
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from numapin.errors import InputError, StoreError
from numapin.policy.config import Config
from numapin.policy.config_file import read_config
from numapin.policy.ledger import ClaimGrant, Grant, Ledger
from numapin.policy.records import from_record, to_record
from numapin.tuning.originals import Original, Originals

log = logging.getLogger(__name__)

FILE_NAME = "ledger.db"
FORMAT_VERSION = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE grants (uid TEXT, container TEXT, record TEXT NOT NULL, PRIMARY KEY (uid, container)) WITHOUT ROWID;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_SET_FACT = "INSERT OR REPLACE INTO facts VALUES (?, ?)"


class Stored(NamedTuple):
    ledger: Ledger | None = None
    """None when none was found, as opposed to an empty one."""
    config: Config | None = None


class SqliteStore:
    def __init__(self, state_dir: Path, boot_id: str) -> None:
        self.path = state_dir / FILE_NAME
        self._boot_id = boot_id
        self._connection: sqlite3.Connection | None = None
        self._saved: Ledger | None = None
        """What the file holds; None when the next save must write everything."""
        self._config: Config | None = None
        self._originals: Originals = {}
        self._unread = False
        self.trouble: str | None = None
        """Why the last write failed."""

    def load(self) -> Stored:
        """Never fails: a file that cannot be read is set aside, and the grants are found again on the node."""
        try:
            stored = self._read() if self.path.exists() else Stored()
        except (sqlite3.Error, OSError, ValueError, AssertionError, StoreError) as error:
            log.error("cannot read the store; recovering from the node", extra={"cause": str(error)})
            self.close()
            self._unread = True
            with suppress(OSError):  # tried again before anything is written
                self._set_aside()
            return Stored()
        self._config = stored.config
        return stored

    def save(self, ledger: Ledger) -> None:
        durable = self._saved is None or ledger.claims != self._saved.claims
        with self._transaction(durable) as connection:
            saved = self._saved
            if saved is None:
                saved = Ledger()
                connection.execute("DELETE FROM grants")
                connection.execute(_SET_FACT, ("boot", self._boot_id))
                _write_config(connection, self._config)
                self._write_originals(connection, self._originals)
            if saved is not self._saved or saved.has_pinned != ledger.has_pinned:
                connection.execute(_SET_FACT, ("pinned", str(ledger.has_pinned)))
            _write_difference(connection, saved.claims, ledger.claims)
            _write_difference(connection, saved.containers, ledger.containers)
        self._saved = ledger

    def save_config(self, config: Config | None) -> None:
        with self._transaction(durable=True) as connection:
            _write_config(connection, config)
        self._config = config

    def load_originals(self) -> Originals:
        """Call `load` first."""
        return self._originals

    def save_originals(self, originals: Originals) -> None:
        with self._transaction(durable=False) as connection:
            self._write_originals(connection, originals)
        self._originals = originals

    def close(self) -> None:
        if self._connection:
            with suppress(sqlite3.Error):
                self._connection.close()
        self._connection = self._saved = None

    def _read(self) -> Stored:
        connection = self._connect()
        facts = dict(connection.execute("SELECT name, value FROM facts"))
        grants = [from_record(json.loads(record)) for (record,) in connection.execute("SELECT record FROM grants")]
        if "originals" in facts:
            self._originals = self._read_originals(facts["originals"])
        config = None
        if "config" in facts:
            try:
                config = read_config(json.loads(facts["config"]), "the stored configuration")
            except InputError as error:  # a later release's key must not cost the grants
                log.warning("ignoring the stored configuration", extra={"cause": str(error)})
        if "boot" not in facts:
            return Stored(None, config)
        if facts["boot"] != self._boot_id:
            log.info("the node has rebooted; only claims keep their CPUs")
            return Stored(Ledger().changed(add=[grant for grant in grants if isinstance(grant, ClaimGrant)]), config)
        self._saved = Ledger(has_pinned=facts.get("pinned") == "True").changed(add=grants)
        return Stored(self._saved, config)

    def _read_originals(self, text: str) -> Originals:
        try:
            fact = json.loads(text)
            if fact["boot"] != self._boot_id:
                return {}
            return {
                driver: {key: _original(record) for key, record in records.items()}
                for driver, records in fact["drivers"].items()
            }
        except (AttributeError, LookupError, TypeError, ValueError) as error:  # it must not cost the grants
            log.warning("ignoring the stored originals of host settings", extra={"cause": repr(error)})
            return {}

    def _write_originals(self, connection: sqlite3.Connection, originals: Originals) -> None:
        """They carry their own boot id, because a release that does not know this fact keeps it through a reboot."""
        drivers = {
            driver: {key: original._asdict() for key, original in by_key.items()}
            for driver, by_key in originals.items()
            if by_key
        }
        if drivers:
            connection.execute(_SET_FACT, ("originals", json.dumps({"boot": self._boot_id, "drivers": drivers})))
        else:
            connection.execute("DELETE FROM facts WHERE name = 'originals'")

    def _connect(self) -> sqlite3.Connection:
        if not self.path.exists():
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.touch(mode=0o600)  # it holds the claims' tokens
        connection = self._connection = sqlite3.connect(self.path, isolation_level=None, timeout=0)
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # no lock calls per commit, and no shared-memory file
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise StoreError(f"it has format {version}, from a newer release; this one reads up to {FORMAT_VERSION}")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")
        if not version:
            connection.executescript(_SCHEMA)
        return connection

    @contextmanager
    def _transaction(self, durable: bool) -> Iterator[sqlite3.Connection]:
        try:
            if self._unread:
                self._set_aside()
            if not os.access(self.path, os.F_OK):
                self.close()  # deleted from outside: writes to the open file would be lost
            connection = self._connection or self._connect()
            if durable:
                connection.execute("PRAGMA synchronous = FULL")
            connection.execute("BEGIN")
            yield connection
            connection.execute("COMMIT")
            if durable:
                connection.execute("PRAGMA synchronous = NORMAL")
            self.trouble = None
        except (sqlite3.Error, OSError) as error:
            self.close()  # rolls back, and the next save starts afresh
            self._unread |= getattr(error, "sqlite_errorcode", 0) & 0xFF in (
                sqlite3.SQLITE_CORRUPT,
                sqlite3.SQLITE_NOTADB,
            )
            self.trouble = f"cannot write {self.path}: {error}; check that its disk is writable and has room"
            raise StoreError(self.trouble) from error

    def _set_aside(self) -> None:
        kept = f"{self.path}.unreadable-{time.time_ns()}"
        for suffix in ("-wal", "-shm", ""):
            with suppress(FileNotFoundError):
                os.rename(f"{self.path}{suffix}", f"{kept}{suffix}")
        self._unread = False
        log.warning("the store is set aside", extra={"path": kept})


def _original(record: Any) -> Original:
    ours = tuple(map(str, record["ours"]))
    return Original(str(record["value"]), ours, str(record["subject"]), str(record["pod_uid"]), bool(record["guessed"]))


def _write_config(connection: sqlite3.Connection, config: Config | None) -> None:
    if config:
        connection.execute(_SET_FACT, ("config", json.dumps(config.to_json())))
    else:
        connection.execute("DELETE FROM facts WHERE name = 'config'")


def _write_difference(connection: sqlite3.Connection, saved: Mapping[Any, Grant], wanted: Mapping[Any, Grant]) -> None:
    for key in saved.keys() - wanted.keys():
        connection.execute("DELETE FROM grants WHERE uid = ? AND container = ?", _key(saved[key]))
    for key, grant in wanted.items():
        if saved.get(key) is not grant:
            connection.execute(
                "INSERT OR REPLACE INTO grants VALUES (?, ?, ?)", (*_key(grant), json.dumps(to_record(grant)))
            )


def _key(grant: Grant) -> tuple[str, str]:
    return (grant.uid, "") if isinstance(grant, ClaimGrant) else grant.owner
