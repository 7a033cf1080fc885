"""Measurements of containers and of nodes' memory, turned into the load of each NUMA node."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from numapin.config.plan import Plan
from numapin.manager.cache import ContainerEntry
from numapin.model.ledger import ORDINARY_PAGES
from numapin.placement.eligibility import Pool
from numapin.placement.memory import capacity
from numapin.scheduling import Placement, ZoneStats
from numapin.topology.machine import zone_name

_UNKNOWN_MEMORY = 1 << 60


class Measurement(NamedTuple):
    """What could not be read is absent. All but `node_memory` go by container id."""

    cores: Mapping[str, float]
    """In use since the last measurement."""
    node_memory: Mapping[int, int]
    """Bytes in use."""
    mapped_memory: Mapping[str, Mapping[int, int]]
    """Bytes by node, of the containers that `is_weighed` names."""
    cpus: Mapping[str, int]
    """What the cgroups of the moving containers show."""


class NodeLoad(NamedTuple):
    stats: ZoneStats
    shared_cores: float
    """The part of the use that falls on its shared CPUs."""

    @property
    def cpu_share(self) -> float:
        return self.stats.cpu / self.stats.maxcpu

    @property
    def highest_share(self) -> float:
        return max(self.cpu_share, self.stats.mem / self.stats.maxmem)


def node_loads(
    plan: Plan, entries: Iterable[ContainerEntry], measured: Measurement, moving: Mapping[str, Placement]
) -> dict[int, NodeLoad]:
    """For each node with CPUs for workloads. A container's use is spread evenly over the CPUs that it may run on."""
    machine = plan.machine
    by_cpuset: dict[tuple[int, bool], float] = defaultdict(float)
    usable = plan.ordinary
    for entry in entries:
        usable |= entry.own_cpus & plan.isolated
        cpusets = [entry.delivery.effective.cpus or entry.desired.cpus or machine.online]
        if placement := moving.get(entry.container.id):
            cpusets = [machine.cpus_of(1 << node_id(zone)) & ~plan.reserved for zone in placement.zones]
        for cpus in filter(None, cpusets):
            by_cpuset[cpus, entry.pool is Pool.SHARED] += measured.cores.get(entry.container.id, 0)

    loads = {}
    for node in machine.cpu_nodes:
        here, cores, shared_cores = node.cpus & usable, 0.0, 0.0
        for (cpus, is_shared), used in by_cpuset.items():
            share = used * (cpus & here).bit_count() / cpus.bit_count()
            cores += share
            shared_cores += share if is_shared else 0
        memory = capacity(node, ORDINARY_PAGES) if node.memory else 0
        used_memory = measured.node_memory.get(node.id, 0) if memory else 0
        if here:
            stats = ZoneStats(zone_name(node.id), cores, here.bit_count(), used_memory, memory or _UNKNOWN_MEMORY)
            loads[node.id] = NodeLoad(stats, shared_cores)
    return loads


def node_id(zone: str) -> int:
    """The inverse of `zone_name`."""
    return int(zone.rpartition("-")[2])


def is_weighed(plan: Plan, entry: ContainerEntry) -> bool:
    """Whether a move depends on the size of the container's memory, which it would migrate or leave behind."""
    return memory_follows(plan, entry) or bool(entry.own_cpus and entry.options.movable)


def memory_follows(plan: Plan, entry: ContainerEntry) -> bool:
    """Whether moving the container would change its memory nodes, and so make the kernel move its pages."""
    confined = entry.desired.mems not in (0, plan.machine.memory_nodes)
    return confined and (entry.pool is Pool.SHARED or entry.options.movable)
