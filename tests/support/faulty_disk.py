"""Makes the system calls of the agents that a test starts block or fail. See faulty_disk.c."""

import contextlib
import shutil
import subprocess
from pathlib import Path

import pytest


class FaultyDisk:
    def __init__(self, directory, monkeypatch):
        if not shutil.which("cc"):
            pytest.skip("needs a C compiler")
        self._directory = directory
        library = directory / "faulty_disk.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True)
        monkeypatch.setenv("LD_PRELOAD", str(library))
        monkeypatch.setenv("DISK_FAULTS", str(directory))

    @contextlib.contextmanager
    def being(self, fault):
        (self._directory / "waiting").unlink(missing_ok=True)
        (self._directory / fault).touch()
        try:
            yield
        finally:
            (self._directory / fault).unlink()

    def saw(self, what):
        return (self._directory / what).exists()
