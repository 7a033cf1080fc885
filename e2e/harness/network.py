"""The network namespace that holds the whole cluster, and the processes started in it. It has no route out."""

import contextlib
import os
import signal
import subprocess
import zlib
from pathlib import Path

from e2e.harness.shell import eventually, run

# The first address of the service range is that of the `kubernetes` Service, so pods need no kube-proxy.
SERVICE_RANGE = "10.200.0.0/24"
HOST_ADDRESS = "10.200.0.1"
NODE_ADDRESS = "10.200.0.2"
POD_RANGE = "10.244.0.0/24"
TAP = "node"


class Network:
    """Keeps a pid file and a log per process in `directory`, so that a later run can take the cluster over."""

    def __init__(self, directory):
        self.directory = directory
        self.name = f"numapin-{zlib.crc32(bytes(directory)):08x}"
        self.login_socket = Path("/run", f"{self.name}.ssh")  # not in `directory`: a socket's path must be short
        self.prefix = ("ip", "netns", "exec", self.name)

    def create(self):
        run("ip", "netns", "add", self.name)
        for command in (
            "link set lo up",
            f"tuntap add {TAP} mode tap",
            f"address add {HOST_ADDRESS}/30 dev {TAP}",
            f"link set {TAP} up",
            f"route add {POD_RANGE} via {NODE_ADDRESS}",
        ):
            run("ip", "-netns", self.name, *command.split())

    def destroy(self):
        if self._exists():
            for pid_file in self.directory.glob("*.pid"):
                self.stop(pid_file.stem)
            run("ip", "netns", "delete", self.name)
        self.login_socket.unlink(missing_ok=True)

    def run(self, *command, **options):
        return run(*self.prefix, *command, **options)

    def start(self, name, *command):
        with (self.directory / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                [*self.prefix, *command], stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )
        (self.directory / f"{name}.pid").write_text(str(process.pid))

    def stop(self, name):
        if pid := self.pid_of(name):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for attempt in eventually():
            with attempt:
                assert not self.pid_of(name), f"{name} is still running"

    def pid_of(self, name):
        """None unless it runs. A recorded pid that is not in the namespace has passed to someone else's process."""
        pid_file = self.directory / f"{name}.pid"
        if not (pid_file.exists() and self._exists()):
            return None
        pid = pid_file.read_text()
        return int(pid) if pid in run("ip", "netns", "pids", self.name).split() else None

    def _exists(self):
        return Path("/run/netns", self.name).exists()
