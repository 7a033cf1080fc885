"""Builds and runs tests/dra-allocator, which allocates claims with the scheduler's own library."""

import contextlib
import json
import shutil
import subprocess

from tests.support.shared import CHECKOUT


@contextlib.contextmanager
def dra_allocator():
    """Gives a function from a question to its answer; main.go has the keys of both."""
    if not shutil.which("go"):
        raise RuntimeError("Go is needed to build tests/dra-allocator; install it and put it on the PATH")
    program = CHECKOUT / ".cache/dra-allocator"
    subprocess.run(["go", "build", "-o", program, "."], cwd=CHECKOUT / "tests/dra-allocator", check=True)
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask(**question):
            process.stdin.write(json.dumps(question).encode() + b"\n")
            process.stdin.flush()
            line = process.stdout.readline()
            assert line, "the allocator has ended"
            return json.loads(line)

        yield ask
