"""A cluster's nodes and their zones, as its NodeResourceTopology objects, Nodes and pods describe them."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numapin.cluster.needs import CPU, ISOLATED, MEMORY, PodNeeds, is_device
from numapin.errors import InputError
from numapin.kube.client import Json
from numapin.kube.fields import section, sections, text
from numapin.placement import NodeState, published
from numapin.quantity import parse_bytes, parse_millis
from numapin.scheduling import WorkloadStats, ZoneStats
from numapin.topology.cpuset import parse_cpulist
from numapin.topology.machine import zone_name

_ZONE_NAME = re.compile(r"node-([0-9]{1,4})")


class Zone(NamedTuple):
    id: int
    allocatable: Mapping[str, int]
    available: Mapping[str, int]
    """What further containers can have. CPU leaves out the isolated CPUs, which are under ISOLATED."""
    held: Mapping[str, int]

    @property
    def name(self) -> str:
        return zone_name(self.id)

    @property
    def stats(self) -> ZoneStats:
        return _stats(self.name, self.held, self.allocatable)


class Taint(NamedTuple):
    key: str
    value: str
    effect: str


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    zones: tuple[Zone, ...]
    allocatable: Mapping[str, int]
    booked: Mapping[str, int]
    """What its pods request or what its zones hold, whichever is more."""
    labels: Mapping[str, str] | None
    """None without a Node object. Then `allocatable` has only the zones' resources, and there are no taints."""
    taints: tuple[Taint, ...]
    replaceable: tuple[PodNeeds, ...]
    """The pods that a controller would start again, and that nothing unchecked ties to the node."""
    movable: tuple[PodNeeds, ...]
    state: NodeState | None
    """What its agent decides by. Other exporters and older agents publish only the zones."""

    @property
    def stats(self) -> ZoneStats:
        return _stats(self.name, self.booked, self.allocatable)


class BoundPod(NamedTuple):
    pod: PodNeeds
    is_replaceable: bool


def read_node(topology: Json, node: Json | None, pods: Sequence[BoundPod], warn: Callable[[str], None]) -> Node:
    zones = sorted(_read_zones(topology), key=lambda zone: zone.id)
    if not zones:
        raise InputError('it has no zone of type "Node"')
    if len({zone.id for zone in zones}) < len(zones):
        raise InputError("it lists a zone twice")
    allocatable, held, requested = Counter[str](), Counter[str](), Counter[str]()
    for zone in zones:
        allocatable.update(zone.allocatable)
        held.update(zone.held)
    for bound in pods:
        requested.update(dict(bound.pod.needs.requests))
    offered = {name: _amount(name, value) for name, value in section(node or {}, "status", "allocatable").items()}
    return Node(
        name=text(section(topology, "metadata"), "name"),
        zones=tuple(zones),
        allocatable={**allocatable, **offered},
        booked=held | requested,
        labels=None if node is None else section(node, "metadata", "labels"),
        taints=_read_taints(section(node or {}, "spec")),
        replaceable=tuple(bound.pod for bound in pods if bound.is_replaceable),
        movable=tuple(bound.pod for bound in pods if bound.pod.movable),
        state=_read_state(topology, warn),
    )


def workload_stats(amounts: Mapping[str, int]) -> WorkloadStats:
    """A pod that requests no CPU counts as one millicore: to the library, 0 is a whole zone."""
    cores, memory = amounts.get(CPU, 0) / 1000, amounts.get(MEMORY, 0)
    return WorkloadStats(cores, cores or 0.001, memory, memory)


def _stats(name: str, used: Mapping[str, int], allocatable: Mapping[str, int]) -> ZoneStats:
    memory = (used.get(MEMORY, 0), allocatable[MEMORY]) if MEMORY in allocatable else (0, 1 << 60)
    return ZoneStats(name, used.get(CPU, 0) / 1000, allocatable.get(CPU, 0) / 1000, *memory)


def _read_state(topology: Json, warn: Callable[[str], None]) -> NodeState | None:
    for attribute in sections(topology, "attributes"):
        if attribute.get("name") == published.ATTRIBUTE:
            try:
                return published.decode(text(attribute, "value")).state
            except InputError as error:
                warn(str(error))
    return None


def _read_zones(topology: Json) -> list[Zone]:
    zones = []
    for zone in sections(topology, "zones"):
        name = _ZONE_NAME.fullmatch(text(zone, "name"))
        if not name or zone.get("type") != "Node":
            continue
        resources = {text(resource, "name"): resource for resource in sections(zone, "resources")}
        allocatable, available = (
            {resource: _amount(resource, figures.get(key)) for resource, figures in resources.items()}
            for key in ("allocatable", "available")
        )
        held = {resource: max(0, allocatable[resource] - available[resource]) for resource in resources}
        attributes = {text(each, "name"): text(each, "value") for each in sections(zone, "attributes")}
        free = available.get(CPU, 0)
        for resource, attribute, default in ((CPU, "shared cpuset", free), (ISOLATED, "isolated cpuset", 0)):
            listed = parse_cpulist(attributes[attribute]).bit_count() * 1000 if attribute in attributes else default
            available[resource] = min(free, listed)
        zones.append(Zone(int(name[1]), allocatable, available, held))
    # Exporters list a device only in the zones that have one.
    none_free = {resource: 0 for zone in zones for resource in zone.available if is_device(resource)}
    return [zone._replace(available={**none_free, **zone.available}) for zone in zones] if none_free else zones


def _read_taints(spec: Json) -> tuple[Taint, ...]:
    taints = [Taint(*(text(taint, key) for key in Taint._fields)) for taint in sections(spec, "taints")]
    if spec.get("unschedulable"):
        taints.append(Taint("node.kubernetes.io/unschedulable", "", "NoSchedule"))
    return tuple(taint for taint in taints if taint.effect != "PreferNoSchedule")


def _amount(resource: str, quantity: object) -> int:
    return parse_millis(quantity) if resource == CPU else parse_bytes(quantity)
