"""The node's NodeResourceTopology, in the dialect that scheduler-plugins reads.

By its pod fingerprint the scheduler's reserve cache knows that the figures are current. That must cover exactly the
pods that NodeResourceTopologyMatch counts, or the plugin never refreshes the node.
"""

from collections.abc import Callable, Iterable, Mapping
from http import HTTPStatus
from itertools import starmap
from operator import is_not
from typing import NamedTuple

from xxhash import xxh64_hexdigest, xxh64_intdigest

from numapin.config.plan import Plan
from numapin.kube.client import ApiError, Json, KubeClient
from numapin.manager.ports import Snapshot
from numapin.model.derived import Derived
from numapin.model.ledger import ORDINARY_PAGES
from numapin.model.workloads import Level, Pod, PodContainer, Qos, Role
from numapin.placement import capacity, published
from numapin.placement.inventory import Inventory
from numapin.quantity import format_bytes
from numapin.reporting.writer import NodeOwned, Objects, changed_pods, is_stamped
from numapin.topology.cpuset import format_cpulist
from numapin.topology.machine import zone_name

_API_VERSION = "topology.node.k8s.io/v1alpha2"
TOPOLOGIES = f"/apis/{_API_VERSION}/noderesourcetopologies"


class Fingerprint(NamedTuple):
    value: str
    method: str


class _Marked(NamedTuple):
    """What the fingerprint needs of a pod."""

    phase: str
    hashed: int
    is_disputed: bool


def _marked(pod: Pod) -> _Marked:
    return _Marked(pod.phase, _hashed(pod.namespace, pod.name), _is_disputed(pod))


class _Fingerprinter:
    """Covers the pods with exclusive resources, so that other pods cost no write.

    While the node has a pod on which the plugin's releases disagree, it covers all pods, which they define alike.
    """

    def __init__(self) -> None:
        self._every = Derived(_marked)
        self._exclusive = Derived[Pod, _Marked](lambda pod: _marked(pod) if _counts(pod) or _is_disputed(pod) else None)

    def of(self, pods: Mapping[str, Pod], informer_mode: str) -> Fingerprint:
        def listed(marks: Derived[Pod, _Marked]) -> list[_Marked]:
            found = marks.of(pods).values()
            return [
                pod
                for pod in found
                if (pod.phase == "Running" if informer_mode == "Shared" else pod.phase != "Pending")
            ]

        exclusive = listed(self._exclusive)
        if any(pod.is_disputed for pod in exclusive):
            return Fingerprint(_combined(pod.hashed for pod in listed(self._every)), "all")
        return Fingerprint(_combined(pod.hashed for pod in exclusive), "with-exclusive-resources")


def digest(names: Iterable[tuple[str, str]]) -> str:
    return _combined(starmap(_hashed, names))


def _hashed(namespace: str, name: str) -> int:
    return xxh64_intdigest(name.encode(), xxh64_intdigest(namespace.encode()))


def _combined(hashes: Iterable[int]) -> str:
    return "pfp0v001" + xxh64_hexdigest(b"".join(value.to_bytes(8, "little") for value in sorted(hashes)))


def _counts(pod: Pod) -> bool:
    """Whether every release of the plugin takes the pod's resources for exclusive."""
    lasting = (each for each in pod.containers.values() if each.role is not Role.INIT)
    return pod.qos is Qos.GUARANTEED and any(map(_is_exclusive, lasting))


def _is_disputed(pod: Pod) -> bool:
    """v0.34 counts any extended resource. Later releases count only those that a zone lists, and no init container."""
    return not _counts(pod) and any(
        any("/" in name for name in each.requests) or (pod.qos is Qos.GUARANTEED and _is_exclusive(each))
        for each in pod.containers.values()
    )


def _is_exclusive(container: PodContainer) -> bool:
    cpu = container.requests.get("cpu", 0)
    return bool((cpu and cpu % 1000 == 0) or container.requests.get("memory") or container.resources.hugepages)


def render(snapshot: Snapshot, node_name: str) -> Json:
    return _Renderer(node_name).render(snapshot)


class _Renderer:
    """Works out again only the parts whose inputs have changed since the last snapshot."""

    def __init__(self, node_name: str) -> None:
        self._node_name = node_name
        self._describe = published.Describer().describe
        self._fingerprint = _Fingerprinter().of
        self._described: object = None
        self._zone_facts: object = None
        self._placement: str | None = None
        self._zones: list[Json] = []
        self.covers_all_pods = False

    def render(self, snapshot: Snapshot) -> Json:
        """Measurements are a reason to write only if they change a zone's free memory. Others go out later."""
        plan, node, zones = snapshot.plan, snapshot.node, _zones(snapshot)
        described = self._describe(node, snapshot.pods or {})
        are_zones_new = (zones, node.inventory) != self._zone_facts
        if are_zones_new:
            self._zone_facts, self._zones = (zones, node.inventory), [_zone(zone, node.inventory) for zone in zones]
        if are_zones_new or described != self._described:
            self._described, self._placement = described, published.encode(described, node.measured)
        attributes = {
            "topologyManagerPolicy": "single-numa-node" if _should_filter(plan) else "best-effort",
            "topologyManagerScope": "container",
            "topologyManagerMaxNUMANodes": str(max(len(plan.machine.nodes), 8)),
            # For `kubectl get nrt`, whose columns cannot gather a value from each zone.
            "numapin.dev/free-cpus": ",".join(str(zone.cpus.available) for zone in zones),
        }
        if snapshot.pods is not None:
            value, method = self._fingerprint(snapshot.pods, plan.config.fingerprint.informer_mode)
            self.covers_all_pods = method == "all"
            attributes |= {"nodeTopologyPodsFingerprint": value, "nodeTopologyPodsFingerprintMethod": method}
        if self._placement:
            attributes[published.ATTRIBUTE] = self._placement
        return {
            "apiVersion": _API_VERSION,
            "kind": "NodeResourceTopology",
            "metadata": {"name": self._node_name},
            "attributes": _pairs(attributes),
            "zones": self._zones,
        }


def _zones(snapshot: Snapshot) -> list[capacity.Zone]:
    left = snapshot.node.free_memory().left
    return list(capacity.zones(snapshot.plan, snapshot.ledger, snapshot.shared_requests, left))


def _should_filter(plan: Plan) -> bool:
    """Where no zone lists memory, the scheduler's filter would reject every pod that requests any."""
    memory_known = any(node.memory is not None for node in plan.machine.nodes)
    return plan.config.single_numa_node is Level.REQUIRE and memory_known


def _zone(zone: capacity.Zone, inventory: Inventory) -> Json:
    node = zone.node
    resources = [_resource("cpu", zone.cpus, str)]
    for page_size, amounts in zone.memory.items():
        name = "memory" if page_size == ORDINARY_PAGES else f"hugepages-{format_bytes(page_size)}"
        resources.append(_resource(name, amounts, format_bytes))
    for kind, count in sorted(inventory.allocatable.items()):
        if kind.nodes == 1 << node.id:
            resources.append(_resource(kind.resource, capacity.Amounts(count, count, inventory.free.get(kind, 0)), str))
    attributes = {
        "shared cpuset": format_cpulist(zone.shared),
        "exclusive cpuset": format_cpulist(zone.exclusive),
        "reserved cpuset": format_cpulist(zone.reserved),
        "isolated cpuset": format_cpulist(zone.isolated),
        "memory set": "" if node.memory == 0 else str(node.id),
    }
    return {
        "name": zone_name(node.id),
        "type": "Node",
        "costs": _pairs({zone_name(other): distance for other, distance in node.distances.items()}),
        "attributes": _pairs(attributes),
        "resources": resources,
    }


def _resource(name: str, amounts: capacity.Amounts, spell: Callable[[int], str]) -> Json:
    return {"name": name} | {key: spell(amount) for key, amount in amounts._asdict().items()}


def _pairs(values: Mapping[str, object]) -> list[Json]:
    return [{"name": name, "value": value} for name, value in values.items()]


def _decided(snapshot: Snapshot) -> tuple[object, ...]:
    node = snapshot.node
    state = node.pools, node.plan, node.ledger, node.rules, node.allocations, node.stopped, node.inventory
    return snapshot.offering, snapshot.pods is None, *state


def _measured(snapshot: Snapshot) -> tuple[object, ...]:
    return snapshot.node.measured.memory, snapshot.node.measured.hugepages


class TopologySubject:
    name = "noderesourcetopology"
    path = TOPOLOGIES

    def __init__(self, client: KubeClient, node_name: str) -> None:
        self.field_selector = f"metadata.name={node_name}"
        self._client = client
        self._node_name = node_name
        self._objects = NodeOwned(client, node_name, TOPOLOGIES)
        self._renderer = _Renderer(node_name)

    def read(self) -> Objects:
        stored = self._client.find(f"{TOPOLOGIES}/{self._node_name}")
        return {self._node_name: stored} if stored else {}

    def concerns(self, stored: Json) -> bool:
        return True

    def may_differ(self, before: Snapshot, now: Snapshot) -> bool:
        if any(map(is_not, _decided(before), _decided(now))) or _measured(before) != _measured(now):
            return True
        return any(self._shows(now, *change) for change in changed_pods(before, now))

    def _shows(self, snapshot: Snapshot, uid: str, before: Pod | None, now: Pod | None) -> bool:
        """Whether a Pod object's change bears on the fingerprint, on who holds devices, or on the pod's own entry."""
        node, forms = snapshot.node, [pod for pod in (before, now) if pod]
        if self._renderer.covers_all_pods or any(_counts(pod) or _is_disputed(pod) for pod in forms):
            return True
        takes_anything = uid in node.allocations or uid in node.stopped.pods or bool(node.ledger.of_pod(uid))
        return takes_anything and not (before and now and before.containers == now.containers)

    def render(self, snapshot: Snapshot) -> Json:
        return self._renderer.render(snapshot)

    def content_of(self, stored: Json) -> object:
        return {key: value for key, value in stored.items() if key != "metadata"}

    def write(self, live: Objects, wanted: Json, sequence: int) -> Objects:
        try:
            return {self._node_name: self._objects.store(self._node_name, wanted, live.get(self._node_name), sequence)}
        except ApiError as error:
            if live or error.status != HTTPStatus.NOT_FOUND:
                raise
            fix = "apply the chart's crds/ directory with kubectl"
            raise ApiError(f"the cluster has no NodeResourceTopology CRD; {fix}", error.status) from error

    def remove(self, live: Objects, sequence: int, *, in_doubt: bool) -> Objects:
        """Another exporter's object stays: in observe mode that exporter may still be in charge."""
        stored = live.get(self._node_name)
        if stored and (is_stamped(stored) or in_doubt):
            self._objects.delete(stored)
            return {}
        return live
