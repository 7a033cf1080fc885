"""Running commands and waiting for conditions."""

import shlex
import subprocess
import time

PATIENCE = 240  # seconds; everything is slow under emulation, and only a failing test waits this long


class CommandError(Exception):
    def __init__(self, done):
        super().__init__(f"{shlex.join(done.args)} exited with {done.returncode}\n{done.stdout}{done.stderr}")
        self.stdout = done.stdout
        self.stderr = done.stderr


def run(*command, stdin="", env=None):
    """What the command prints. Raises CommandError if it fails."""
    done = subprocess.run([str(word) for word in command], input=stdin, env=env, capture_output=True, text=True)
    if done.returncode:
        raise CommandError(done)
    return done.stdout


def eventually(seconds=PATIENCE):
    """Repeat a block until it passes, and raise its last failure when time is up.

    for attempt in eventually():
        with attempt:
            assert ...
    """
    deadline = time.monotonic() + seconds
    while True:
        attempt = _Attempt(is_last=time.monotonic() > deadline)
        yield attempt
        if attempt.passed:
            return
        time.sleep(1.5)


class _Attempt:
    def __init__(self, is_last):
        self.is_last = is_last
        self.passed = False

    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        self.passed = error is None
        return isinstance(error, AssertionError | CommandError | LookupError | ValueError) and not self.is_last
