"""The real `numapin run`, as a process on a temporary host root.

with host_root() as root, FakeRuntime(root) as runtime, Agent(root) as agent:
    runtime.wait_for_plugin()
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from numapin.host.paths import HostPaths
from numapin.topology.example import two_socket
from tests.support.sysfs import write_file, write_sysfs

OWN_POD_UID = "00000000-0000-0000-0000-00000000a9e7"  # run a pod with this uid to give the agent a container


def eventually(probe, timeout=30):
    """Wait until `probe` returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def host_root(topology=None):
    """Not under pytest's tmp_path, because the path of a Unix socket may have only 107 bytes."""
    with tempfile.TemporaryDirectory(prefix="np") as directory:
        root = write_sysfs(Path(directory), topology or two_socket())
        boot(root)
        yield root


def boot(root):
    write_file(root / "proc/sys/kernel/random/boot_id", uuid.uuid4())


class Agent:
    """With no kubeconfig it runs standalone. As a context manager it is started, and killed at the end."""

    def __init__(self, root, config=None, kubeconfig=None, node_name="node1", arguments=()):
        self.paths = HostPaths.under(root)
        self.config_file = root / "numapin.json"
        self.configure({"reservedCPUs": "0,8"} if config is None else config)
        self.process = None
        self._log_file = root / f"agent-{uuid.uuid4().hex[:8]}.log"
        self.command = [
            *(sys.executable, "-m", "numapin", "run", f"--node-name={node_name}", f"--host-root={root}"),
            *(f"--config={self.config_file}", "--http=127.0.0.1:0"),
            f"--kubeconfig={kubeconfig}" if kubeconfig else "--standalone",
            *arguments,
        ]

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        print(self.log[-6000:])  # pytest shows it if the test fails

    def configure(self, config):
        draft = self.config_file.with_suffix(".draft")
        draft.write_text(json.dumps(config))
        draft.replace(self.config_file)

    def start(self):
        """Returns at once. The log starts afresh."""
        with self._log_file.open("w") as log:
            environment = os.environ | {"NUMAPIN_POD_UID": OWN_POD_UID}
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, env=environment)
        return self

    def stop(self):
        """Send SIGTERM, and return the exit code."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(30)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log_file.read_text()

    def records(self):
        return [json.loads(line) for line in self.log.split("\n")[:-1] if line.startswith("{")]

    def get(self, path):
        """The status and the text of an HTTP answer."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://127.0.0.1:{eventually(self._port, 60)}{path}", timeout=30) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def wait_ready(self):
        eventually(lambda: self.get("/readyz")[0] == 200, 60)

    def metric(self, name, **labels):
        """The sum of the samples of `numapin_<name>` that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name == f"numapin_{name}" and labels.items() <= sample.labels.items()
        )

    def _port(self):
        assert self.process.poll() is None, f"the agent has ended:\n{self.log}"
        return next((record["port"] for record in self.records() if "probes" in record["message"]), None)
