"""One plugin on a node of its own: a host root, the Go driver as its runtime, and a Node on the API server."""

import contextlib
import itertools
import json
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bench.agents.workloads import Json, Workload
from numapin.host.paths import HostPaths
from numapin.topology import Topology
from tests.support.agent import boot
from tests.support.cgroups import CgroupTree
from tests.support.control_plane import ControlPlane
from tests.support.kubelet import FakeKubelet
from tests.support.nri_driver import NriDriver
from tests.support.sysfs import unpack_machine, write_file, write_sysfs

NUMAPIN = (
    f"{shlex.quote(sys.executable)} -m numapin run --node-name={{node}} --host-root={{root}} "
    "--kubeconfig={kubeconfig} --http=127.0.0.1:0"
)


@dataclass
class Bench:
    """What all measures share."""

    cluster: ControlPlane
    programs: Path
    peers: dict[str, str]
    """Command lines by name."""
    scale: float
    """The share of the full number of samples to take."""
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    @property
    def baseline(self) -> str:
        return f"{shlex.quote(str(self.programs / 'baseline'))} -socket={{socket}} -replies={{root}}/replies.json"

    def samples(self, full: int) -> int:
        return max(round(full * self.scale), 2)

    @contextlib.contextmanager
    def node(self, command: str, topology: Topology | None = None) -> Iterator["Node"]:
        """Of the machine intel-4s, unless a topology is given. Its plugin is not started yet."""
        with tempfile.TemporaryDirectory(prefix="np") as directory:
            root = write_sysfs(directory, topology) if topology else unpack_machine("intel-4s", directory)
            boot(root)
            write_file(root / "proc/interrupts", "CPU0")
            with NriDriver(self.programs, root) as driver:
                node = Node(self.cluster, f"node-{next(self._numbers)}", root, driver, command)
                try:
                    yield node
                finally:
                    node.kill()


class Node:
    def __init__(self, cluster: ControlPlane, name: str, root: Path, driver: NriDriver, command: str) -> None:
        self.name = name
        self.paths = HostPaths.under(root)
        self.driver = driver
        self.kubelet = FakeKubelet(root)
        self.cgroups = CgroupTree(root)
        self.pods_path = f"/api/v1/namespaces/{name}/pods"
        self._registry = self.paths.kubelet_dir / "plugins_registry"
        self._registry.mkdir(parents=True)
        self._client = cluster.client
        self._is_numapin = "numapin run" in command  # also another release, as a peer
        self._process: subprocess.Popen[bytes] | None = None
        places = {"root": root, "socket": driver.socket, "node": name, "kubeconfig": cluster.kubeconfig}
        self._command = [word.format(**places) for word in shlex.split(command)]
        self._client.create("/api/v1/namespaces", {"metadata": {"name": name}})
        self._client.create("/api/v1/nodes", {"metadata": {"name": name}})

    def start(self, prefix: Sequence[str] = ()) -> tuple[float, float]:
        """The seconds that the first Synchronize took, and those from the start of the process to its end."""
        log_file = self.paths.root / "plugin.log"
        with log_file.open("w") as log:
            started = time.time_ns()
            self._process = subprocess.Popen([*prefix, *self._command], stdout=log, stderr=log)
        for _ in range(40):
            [result] = self.driver.attempt([{"do": "AwaitPlugin", "micros": 3 * 10**6}])
            if "error" not in result or self._process.poll() is not None:
                break
            for socket in self._registry.glob("*-reg.sock"):  # a DRA driver may be waiting for the kubelet
                FakeKubelet(self.paths.root, socket.name.removesuffix("-reg.sock")).register()
        if "error" in result:
            sys.exit(f"{shlex.join(self._command)}: {result['error']}. Its log ends:\n{log_file.read_text()[-3000:]}")
        return result["nanos"] / 1e9, (result["at"] - started) / 1e9

    def synchronize_alone(self) -> float:
        """The CPU seconds that a first Synchronize takes. The socket is hidden until the plugin has started up."""
        socket = Path(self.driver.socket)
        hidden = socket.rename(socket.with_suffix(".hidden"))
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        before = -1.0
        while (used := self.cpu_seconds()) - before > 0.005:
            before = used
            time.sleep(1)
        hidden.rename(socket)
        self.driver.run([{"do": "AwaitPlugin", "micros": 120 * 10**6}])
        return self.cpu_seconds() - used

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def give_replies(self, replies: Json) -> None:
        """For the baseline, before it starts."""
        (self.paths.root / "replies.json").write_text(json.dumps(replies))

    def populate(self, workloads: list[Workload]) -> None:
        for each in workloads:
            if self._is_numapin:  # no other plugin reads Pod objects or measures the load
                each.pod.update(uid=self._create_pod(each)["metadata"]["uid"], namespace=self.name)
                for container in each.containers:
                    self.cgroups.set_cpu_seconds(container["linux"]["cgroups_path"], 1)
                    self.cgroups.set_memory(container["linux"]["cgroups_path"], {0: 64 << 20})
            self.driver.run(each.start_steps())

    def _create_pod(self, workload: Workload) -> Json:
        manifest = workload.manifest
        return self._client.create(self.pods_path, manifest | {"spec": manifest["spec"] | {"nodeName": self.name}})

    def cpu_seconds(self) -> float:
        assert self._process
        return time.clock_gettime(~self._process.pid << 3 | 2)  # as clock_getcpuclockid(3) builds the clock's id

    def resident_bytes(self, key: str = "VmRSS") -> int:
        assert self._process
        match = re.search(rf"{key}:\s*(\d+) kB", Path(f"/proc/{self._process.pid}/status").read_text())
        assert match, "the plugin has ended"
        return int(match[1]) << 10
