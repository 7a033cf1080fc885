"""Keeps a second agent off the node: two that both answer the runtime would fail every container's creation."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from numapin.errors import NumapinError


@contextmanager
def locked(state_dir: Path) -> Iterator[None]:
    """Locks the directory itself, which works on a full or read-only disk and survives the loss of its files."""
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(state_dir, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise NumapinError(
            f"cannot use the state directory {state_dir}: {error.strerror}; mount it, or pass --state-dir"
        ) from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise NumapinError(
                f"another numapin agent is running on this node: it holds the lock on {state_dir}; stop that one first"
            ) from None
        yield
    finally:
        os.close(descriptor)
