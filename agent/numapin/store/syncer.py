"""Every fsync of the store, on a thread of its own, so that no reply waits for the disk."""

import logging
import os
import sqlite3
import threading
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path

log = logging.getLogger(__name__)

_COMMITS_PER_CHECKPOINT = 500  # about 2 MiB of WAL
_RETRY_SECONDS = 5.0


def connect(path: Path) -> sqlite3.Connection:
    """With unix-excl the process locks the file once, and its connections share the WAL's index in memory."""
    address = f"{path.absolute().as_uri()}?mode=rw&vfs=unix-excl"
    return sqlite3.connect(address, isolation_level=None, timeout=0, uri=True)


class Syncer:
    """Syncs and checkpoints one database file, whose writer does neither."""

    def __init__(self, path: Path, descriptor: int) -> None:
        """Closing any descriptor of a file drops the process's lock on it, so this one stays open to the end."""
        self._path = path
        self._descriptor = descriptor
        self._changed = threading.Condition()
        self._next: Future[str | None] | None = None
        self._stopping = False
        self._commits = 0
        self._is_new = True
        self._wal_restarts = False
        self.error: str | None = None
        self.latest = self.request()
        """The sync that was last asked for. Its result is why it failed, if it did."""
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def committed(self, durable: bool) -> None:
        self._commits += 1
        if durable:
            self.latest = self.request()
        elif self._wal_restarts or self._commits == _COMMITS_PER_CHECKPOINT:
            self.request()
        self._wal_restarts = False

    def request(self) -> Future[str | None]:
        """All who ask while one sync runs share the next."""
        with self._changed:
            if self._next is None:
                self._next = Future()
                self._next.set_running_or_notify_cancel()  # a waiter that gives up must not cancel it for the others
                self._changed.notify()
            return self._next

    def stop(self, wait: bool) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        if wait:
            self._thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._next or self._stopping, _RETRY_SECONDS if self.error else None)
                asked, self._next = self._next, None
                if self._stopping and not asked:
                    break
            try:
                self._sync()
                self.error = None
            except (OSError, sqlite3.Error) as error:
                if not self.error:
                    log.error("cannot sync the store; retrying", extra={"cause": str(error)})
                self.error = f"cannot sync {self._path}: {error}; check its disk"
            if asked:
                asked.set_result(self.error)
        os.close(self._descriptor)

    def _sync(self) -> None:
        # After a failed fsync the kernel may not write those pages again. A checkpoint writes them anew.
        if self.error or self._commits >= _COMMITS_PER_CHECKPOINT:
            self._commits = 0
            with closing(connect(self._path)) as connection:
                connection.execute("PRAGMA synchronous = NORMAL")
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)")  # never makes the writer wait
            self._wal_restarts = True  # the next commit writes a new header, which should reach the disk at once
        _fsync(f"{self._path}-wal")
        if self._is_new:
            os.fsync(self._descriptor)
            _fsync(self._path.parent)
            self._is_new = False


def _fsync(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
