"""One node of a real API server: the real agent behind a proxy, with a fake runtime and a fake kubelet."""

import contextlib
import uuid

from numapin.dra.claims import claim_path
from numapin.kube.client import NODES
from numapin.placement.capacity import EXCLUSIVE_CPUS
from numapin.placement.devices import DRIVER
from numapin.reporting.slices import SLICES
from numapin.reporting.topology import TOPOLOGIES
from tests.support.agent import Agent, eventually, host_root
from tests.support.kubelet import FakeKubelet, store_claim
from tests.support.proxy import Proxy
from tests.support.runtime import FakeRuntime
from tests.support.snapshots import pod_manifest, zone_of

KINDS = TOPOLOGIES, NODES, SLICES
UNTOUCHED = (8, 14, 8)


class ClusterNode:
    """A Node object with a namespace of the same name, and what has been published about it."""

    def __init__(self, control_plane):
        self.client = control_plane.client
        self.name = self.namespace = f"node-{uuid.uuid4().hex[:8]}"
        self.pods = f"/api/v1/namespaces/{self.namespace}/pods"
        room = {"cpu": "16", "memory": "32Gi", "pods": "250"}
        metadata = {"name": self.name, "labels": {"kubernetes.io/hostname": self.name}}
        self.client.create(NODES, {"metadata": metadata, "status": {"capacity": room, "allocatable": room}})
        self.client.create("/api/v1/namespaces", {"metadata": {"name": self.namespace}})

    def remove(self):
        self.client.delete(f"{NODES}/{self.name}")
        for stored in self.slices():
            self.client.delete(f"{SLICES}/{stored['metadata']['name']}")
        if self.topology():
            self.client.delete(f"{TOPOLOGIES}/{self.name}")

    def claim(self, name, devices, **details):
        return store_claim(self.client, name, devices, namespace=self.namespace, node_name=self.name, **details)

    def stored_claim(self, name):
        return self.client.get(claim_path(self.namespace, name))

    def bind_pod(self, name, limits=None, **details):
        """Returns its uid."""
        return self.client.create(self.pods, pod_manifest(name, limits, nodeName=self.name, **details))["metadata"][
            "uid"
        ]

    def set_phase(self, pod, phase):
        self.client.patch(f"{self.pods}/{pod}/status", {"status": {"phase": phase}})

    def topology(self):
        return self.client.find(f"{TOPOLOGIES}/{self.name}")

    def node(self):
        return self.client.get(f"{NODES}/{self.name}")

    def slices(self):
        return self.client.get(SLICES, fieldSelector=f"spec.nodeName={self.name}")["items"]

    def devices(self):
        return {device["name"]: device for stored in self.slices() for device in stored["spec"].get("devices", ())}

    def figures(self):
        """NUMA node 1's available CPUs, the extended resource, and device numa-1's capacity; None for one absent."""
        topology, device = self.topology(), self.devices().get("numa-1")
        texts = (
            topology and zone_of(topology, 1)["cpu"]["available"],
            self.node()["status"]["allocatable"].get(EXCLUSIVE_CPUS),
            device and device["capacity"]["cpu"]["value"],
        )
        return tuple(None if text is None else int(text) for text in texts)

    def wait_for(self, figures):
        with contextlib.suppress(AssertionError):
            eventually(lambda: self.figures() == figures)
        assert self.figures() == figures

    def history(self, kind, since):
        """Every state that this node's objects of a kind have had since a resourceVersion."""
        field = "spec.nodeName" if kind == SLICES else "metadata.name"
        events = self.client.watch(kind, 1, fieldSelector=f"{field}={self.name}", resourceVersion=since)
        return [event["object"] for event in events]


class LiveNode(ClusterNode, contextlib.ExitStack):
    """A context manager. The agent runs from `start()` on."""

    def __init__(self, control_plane, topology=None):
        ClusterNode.__init__(self, control_plane)
        contextlib.ExitStack.__init__(self)
        self.callback(self.remove)
        self.root = self.enter_context(host_root(topology))
        self.proxy = self.enter_context(Proxy(control_plane, self.root))
        self.runtime = self.enter_context(FakeRuntime(self.root))
        self.agent = Agent(self.root, kubeconfig=self.proxy.kubeconfig, node_name=self.name)
        self.kubelet = FakeKubelet(self.root, DRIVER)

    def start(self, **config):
        if config:
            self.configure(**config)
        if self.agent.process is None:
            self.push(self.agent)
        before = self.runtime.synchronizations
        self.agent.start()
        eventually(lambda: self.runtime.synchronizations > before or self.agent.process.poll(), 60)
        self.kubelet.register()
        return self

    def configure(self, **config):
        self.agent.configure({"reservedCPUs": "0,8"} | config)

    def run(self, name, *arguments, **details):
        return self.runtime.run(name, *arguments, namespace=self.namespace, **details)

    def events(self):
        return self.client.get(f"/api/v1/namespaces/{self.namespace}/events")["items"]
