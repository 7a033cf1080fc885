"""The real `numapin guard`, as a process on a temporary host root, and a CRI for late starts."""

import contextlib
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc

from numapin.nri.wire.cri_pb2 import StopContainerRequest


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


@contextlib.contextmanager
def cri_that_stops(socket):
    """Serves StopContainer alone, and yields the list of its requests."""
    requests = []

    def stop(request, _context):
        requests.append(request)
        return b""

    method = grpc.unary_unary_rpc_method_handler(stop, StopContainerRequest.FromString)
    service = grpc.method_handlers_generic_handler("runtime.v1.RuntimeService", {"StopContainer": method})
    server = grpc.server(ThreadPoolExecutor(1), [service])
    socket.parent.mkdir(parents=True, exist_ok=True)
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    try:
        yield requests
    finally:
        server.stop(None).wait()
