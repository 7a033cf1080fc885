"""One plugin on a node of its own: a host root, the Go driver as its runtime, and a Node on the API server."""

import contextlib
import itertools
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from bench.agents import host, processes, workloads
from bench.agents.workloads import Json, Workload
from numapin.guard.table import LAUNCHER
from numapin.host.paths import HostPaths
from numapin.topology.example import synthetic
from numapin.topology.reported import Topology
from tests.support.agent import boot, eventually
from tests.support.control_plane import ControlPlane
from tests.support.kubelet import FakeKubelet
from tests.support.nri_driver import NriDriver
from tests.support.pod_resources import kubelet_serving
from tests.support.shared import CHECKOUT
from tests.support.sysfs import write_sysfs

EARLIER = "a53d44d"

_RUN = (
    "run --node-name={node} --host-root={root} --kubeconfig={kubeconfig} --config={root}/config.json --http=127.0.0.1:0"
)
_WITH_ISOLATION = {"isolation": {"partitions": "auto", "interrupts": "away"}}  # as the chart writes it
_IN_MEMORY = "/dev/shm"  # as the kernel's files are


def numapin_in(source: Path) -> str:
    """Returns the command line of `numapin` from the package in this directory."""
    return shlex.join(["env", f"PYTHONPATH={source}", sys.executable, "-m", "numapin"])


PRESENT = numapin_in(CHECKOUT / "agent")
NUMAPIN = f"{PRESENT} {_RUN} --install-guard"


class Size(NamedTuple):
    containers: int
    topology: Topology
    interrupts: int
    isolation: bool = True
    """The chart's `isolation.enabled`."""

    def __str__(self) -> str:
        return f"{self.containers:,} containers on {self.topology.online.bit_count():,} CPUs"


SMALL = Size(20, synthetic(2, 1, 4, 2), 50, isolation=False)
USUAL = Size(250, synthetic(4, 1, 18, 2, memory_per_node=128 << 30), 500)
LARGE = Size(1000, synthetic(4, 2, 32, 2, memory_per_node=128 << 30), 2000)
HUGE = Size(2500, synthetic(8, 2, 32, 2, memory_per_node=128 << 30), 2000)


@dataclass
class Bench:
    """What all measures share."""

    cluster: ControlPlane
    programs: Path
    earlier: str
    """The command line of the earlier release's `numapin`."""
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
    def node(self, command: str, size: Size = USUAL) -> Iterator["Node"]:
        """Its plugin is not started yet, and it has no containers."""
        with contextlib.ExitStack() as stack:
            root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="np", dir=_IN_MEMORY)))
            paths = HostPaths.under(write_sysfs(root, size.topology))
            boot(root)
            host.write_ids(paths, size.topology)
            host.write_kernel_files(paths, size.topology, size.interrupts, isolation=size.isolation)
            host.write_kubelet_config(paths, size.topology)
            driver = NriDriver(self.programs, root)
            driver.arguments.append(f"-cgroups={paths.cgroups}")
            stack.enter_context(driver)
            config = _WITH_ISOLATION if size.isolation else {}
            yield Node(self.cluster, f"node-{next(self._numbers)}", paths, driver, command, config, stack)

    @contextlib.contextmanager
    def running(self, numapin: str, size: Size, *, guarded: bool = True) -> Iterator["Node"]:
        """Yields a node as the chart sets it up, once its agent has taken in the containers."""
        with self.node(NUMAPIN if numapin == PRESENT else f"{numapin} {_RUN}", size) as node:
            node.populate(workloads.residents(size.containers))
            node.start()
            node.register_with_kubelet()
            if guarded:
                node.start_guards(numapin)
            node.settle()
            if size.isolation and not re.search(r'partitions{state="valid"} [1-9]', node.get("/metrics")):
                sys.exit(f"the agent has made no partition. Its log ends:\n{node.log[-3000:]}")
            yield node

    @contextlib.contextmanager
    def both_releases(self, size: Size) -> Iterator[tuple["Node", "Node"]]:
        with self.running(PRESENT, size) as present, self.running(self.earlier, size) as earlier:
            yield present, earlier


class Node:
    def __init__(
        self,
        cluster: ControlPlane,
        name: str,
        paths: HostPaths,
        driver: NriDriver,
        command: str,
        chart_config: Json,
        stack: contextlib.ExitStack,
    ) -> None:
        self.name = name
        self.paths = paths
        self.driver = driver
        self.kubelet = FakeKubelet(paths.root)
        self.pods_path = f"/api/v1/namespaces/{name}/pods"
        self.guards: dict[str, int] = {}
        """Process ids, by who starts them."""
        self._registry = paths.kubelet_dir / "plugins_registry"
        self._registry.mkdir(parents=True)
        self._log_file = paths.root / "plugin.log"
        self._client = cluster.client
        self._stack = stack
        self._regulars: dict[str, list[Workload]] = {}
        self._chart_config = chart_config
        self._is_numapin = "numapin run" in command
        self._process: subprocess.Popen[bytes] | None = None
        places = {"root": paths.root, "socket": driver.socket, "node": name, "kubeconfig": cluster.kubeconfig}
        self._command = [word.format(**places) for word in shlex.split(command)]
        self._client.create("/api/v1/namespaces", {"metadata": {"name": name}})
        self._client.create("/api/v1/nodes", {"metadata": {"name": name}})
        self._answers = {("List", b""): b"", ("GetAllocatableResources", b""): b""}
        stack.enter_context(kubelet_serving(paths.kubelet_pod_resources, self._answers))
        stack.callback(self.kill)
        self.configure({})

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    @property
    def log(self) -> str:
        return self._log_file.read_text()

    def configure(self, config: Json) -> None:
        (draft := self.paths.root / "config.draft").write_text(json.dumps(self._chart_config | config))
        draft.replace(self.paths.root / "config.json")

    def start(self, prefix: Sequence[str] = ()) -> tuple[float, float]:
        """The seconds that the first Synchronize took, and those from the start of the process to its end."""
        with self._log_file.open("w") as log:
            started = time.time_ns()
            self._process = subprocess.Popen([*prefix, *self._command], stdout=log, stderr=log)
        for _ in range(40):
            [result] = self.driver.attempt([{"do": "AwaitPlugin", "micros": 3 * 10**6}])
            if "error" not in result or self._process.poll() is not None:
                break
            for path in self._registry.glob("*-reg.sock"):  # a DRA driver may be waiting for the kubelet
                FakeKubelet(self.paths.root, path.name.removesuffix("-reg.sock")).register()
        if "error" in result:
            sys.exit(f"{shlex.join(self._command)}: {result['error']}. Its log ends:\n{self.log[-3000:]}")
        return result["nanos"] / 1e9, (result["at"] - started) / 1e9

    def register_with_kubelet(self) -> None:
        self._stack.enter_context(host.dra_registered(self.paths.root))

    def start_guards(self, numapin: str) -> None:
        """Starts the guard's pod, and then the copy that the agent has installed, in a chroot of the host root."""
        root = self.paths.root
        self._start_guard("its pod", [*shlex.split(numapin), "guard", f"--host-root={root}"])
        if "--install-guard" not in self._command:  # the earlier release has none
            return
        eventually((self.paths.nri_plugin_dir / LAUNCHER).exists, 120)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self.driver.socket))
            as_root = ["--map-root-user"] if os.geteuid() else []
            command = ["unshare", *as_root, f"--root={root}", f"/opt/nri/plugins/{LAUNCHER}"]
            descriptor = connection.fileno()
            self._start_guard("the runtime", command, env={"NRI_PLUGIN_SOCKET": str(descriptor)}, pass_fds=[descriptor])

    def _start_guard(self, starter: str, command: list[str], **options: object) -> None:
        guard = self._stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL, **options))
        self._stack.callback(guard.kill)
        self.driver.wait_for_plugin()
        self.guards[starter] = guard.pid

    def settle(self) -> None:
        """Waits until the plugin has been nearly idle for a second."""
        before = -1.0
        while (used := self.cpu_seconds()) - before > 0.03:
            before = used
            time.sleep(1)

    def synchronize_alone(self) -> float:
        """The CPU seconds that a first Synchronize takes. The socket is hidden until the plugin has started up."""
        path = Path(self.driver.socket)
        hidden = path.rename(path.with_suffix(".hidden"))
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.settle()
        used = self.cpu_seconds()
        hidden.rename(path)
        self.driver.run([{"do": "AwaitPlugin", "micros": 120 * 10**6}])
        return self.cpu_seconds() - used

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def give_replies(self, replies: Json) -> None:
        """For the baseline, before it starts."""
        (self.paths.root / "replies.json").write_text(json.dumps(replies))

    def populate(self, pods: list[Workload]) -> None:
        self._answers["List", b""] += host.listing(pods)
        self.start_pods(pods)

    def start_pods(self, pods: list[Workload]) -> None:
        """Binds the pods, starts them back to back, and reports them as running."""
        with ThreadPoolExecutor(4) as pool:
            objects = pods if self._is_numapin else []  # no other plugin reads them
            list(pool.map(self._bind, objects))
            self.driver.run([step for each in pods for step in each.start_steps()])
            list(pool.map(self._report_running, objects))

    def regulars(self, kind: str, count: int) -> list[Workload]:
        """Returns pods that may come and go many times. Their Pod objects are there first, as on a real node."""
        pods = self._regulars.setdefault(kind, [])
        if missing := [workloads.visitor(kind) for _ in range(count - len(pods))]:
            for each in missing if self._is_numapin else ():
                self._bind(each)
            pods += missing
            time.sleep(0.2)
        return pods[:count]

    def end_pods(self, pods: list[Workload]) -> None:
        self.driver.run([step for each in pods for step in each.end_steps()])
        for each in pods if self._is_numapin else ():
            self._client.delete(f"{self.pods_path}/{each.pod['name']}")

    def _bind(self, workload: Workload) -> None:
        spec = workload.manifest["spec"] | {"nodeName": self.name, "terminationGracePeriodSeconds": 0}
        workload.bound_as(self._client.create(self.pods_path, workload.manifest | {"spec": spec})["metadata"])

    def _report_running(self, workload: Workload) -> None:
        self._client.patch(f"{self.pods_path}/{workload.pod['name']}/status", {"status": {"phase": "Running"}})

    def get(self, path: str) -> str:
        """Asks the agent's HTTP port."""
        port = re.search(r'probes", "port": (\d+)', self.log)
        assert port, "the agent has not logged its port"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port[1]}{path}", timeout=60) as answer:
            return answer.read().decode()

    def cpu_seconds(self) -> float:
        return processes.cpu_seconds(self.pid)

    def resident_bytes(self, key: str = "VmRSS") -> int:
        return processes.resident_bytes(self.pid, key)
