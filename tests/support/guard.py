"""The real `numapin guard`, as a process on a temporary host root."""

import subprocess
import sys
import uuid


class Guard:
    """As a context manager it is started, and killed at the end."""

    def __init__(self, root, *arguments):
        self._log_file = root / f"guard-{uuid.uuid4().hex[:8]}.log"
        self._command = [sys.executable, "-m", "numapin", "guard", f"--host-root={root}", *arguments]

    def __enter__(self):
        with self._log_file.open("w") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
        return self

    def __exit__(self, *_):
        self.kill()
        print(self.log[-3000:])  # pytest shows it if the test fails

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log_file.read_text()
