"""A model of what surrounds the manager: a runtime, a kubelet, a disk and an API server, each with its bad habits."""

import itertools
from dataclasses import dataclass, field, replace

from numapin.config.file import read_config
from numapin.config.plan import make_plan
from numapin.manager import ResourceManager
from numapin.model.ledger import Ledger
from numapin.model.workloads import Container, Pinning, Resources, Sandbox
from numapin.topology.cpuset import lowest
from tests.support.api_model import ModelReporting
from tests.support.builders import MemoryStore, overlaid


@dataclass
class ModelContainer:
    pod: "ModelPod"
    container: Container
    spec: Pinning
    """What the runtime reports."""
    cgroup: Pinning | None = None
    """What the kernel enforces; None until the task is built."""
    started: bool = False

    def update(self, pinning):
        self.spec = overlaid(self.spec, pinning)
        if self.started:  # between the building of its task and its start, only the spec changes
            self.cgroup = overlaid(self.cgroup, pinning)


@dataclass
class ModelPod:
    sandbox: Sandbox
    demands: dict[str, Resources]
    tokens: tuple[str, ...] = ()
    live: dict[str, ModelContainer] = field(default_factory=dict)


class World:
    def __init__(self, topology, config, consumable_capacity):
        self.whole_topology = topology
        self.machine = topology.layout()
        self.store = MemoryStore()
        self.store.config = read_config(config)
        self.reporting = ModelReporting(consumable_capacity=consumable_capacity)
        self.queue_failing = False
        self.pods = {}
        self.claims = {}
        """What the kubelet was told, which the CDI files hold too."""
        self.unsolicited = None
        self.late_events = []
        self.numbers = itertools.count()
        self.manager = None
        self.connected = False

    def containers(self):
        return [each for pod in self.pods.values() for each in pod.live.values()]

    def start_agent(self, lose_store=False):
        if lose_store:
            self.store.ledger = Ledger().changed(add=self.claims.values())
        self.reporting.restart()
        plan = make_plan(self.machine, self.store.config, self.store.ledger.exclusive)
        self.manager = ResourceManager(plan, self.store.load(), self.store, self, lambda _: None, clock=lambda: 0)
        self.connect()

    def connect(self):
        self.land_unsolicited()
        self.connected, self.late_events = True, []
        listed = [each.container._replace(current=each.spec, started=each.started) for each in self.containers()]
        self.manager.synchronize([pod.sandbox for pod in self.pods.values()], listed)
        self.reply()

    def publish(self, snapshot):
        if self.queue_failing:
            raise RuntimeError("a fault in reporting")
        self.reporting.publish(snapshot)

    def reply(self):
        self.apply(self.manager.take_updates())

    def send_unsolicited(self):
        if self.unsolicited is None:
            self.unsolicited = self.manager.take_updates()

    def land_unsolicited(self, applied=True):
        batch, self.unsolicited = self.unsolicited or [], None
        if applied:
            self.apply(batch)
        self.manager.updates_settled(batch, applied)

    def take_core_offline(self, cpu):
        """At most one core is offline at a time; None brings it back."""
        topology = self.whole_topology
        gone = 0 if cpu is None else topology.layout().core_of[cpu]

        def remaining(groups):
            return tuple(sorted((group & ~gone for group in groups if group & ~gone), key=lowest))

        self.machine = replace(
            topology,
            online=topology.online & ~gone,
            isolated=topology.isolated & ~gone,
            cores=remaining(topology.cores),
            llc=remaining(topology.llc),
            packages=remaining(topology.packages),
            numa_nodes={name: replace(node, cpus=node.cpus & ~gone) for name, node in topology.numa_nodes.items()},
        ).layout()

    def apply(self, batch):
        by_id = {each.container.id: each for each in self.containers()}
        for container_id, pinning in batch:
            assert pinning != Pinning(), "an update that says nothing"
            if container_id in by_id:
                by_id[container_id].update(pinning)
