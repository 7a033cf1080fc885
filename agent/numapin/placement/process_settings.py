"""What the runtime is asked to set when it creates a container, besides its cpuset. It is not changed later."""

from collections.abc import Iterator
from typing import NamedTuple

from numapin.config import process_policies as policies
from numapin.config.options import HostSetting
from numapin.config.process_policies import MemoryMode, SchedulingPolicy
from numapin.model.reasons import Reason, Why
from numapin.placement.eligibility import is_listed
from numapin.placement.memory import asked_nodes, device_memory
from numapin.placement.model import Allocation, ContainerRequest, Trigger
from numapin.placement.node import NodeState
from numapin.text import quoted, suggestion
from numapin.topology.cpuset import mask_of, members, parse_cpulist, union

# Running containers have these names in an annotation, so they must stay the same in later releases.
MEMORY, SCHEDULING, REAL_TIME, CPU_IDLE = "memory-policy", "scheduling-policy", "real-time", "cpu.idle"

_TOO_LATE = "it can be set only when a container is created; restart this one"


class ProcessSettings(NamedTuple):
    memory_mode: MemoryMode | None = None
    memory_nodes: int = 0
    """They are static, and within its cpuset's. So widening that leaves the policy as it is."""
    scheduling: SchedulingPolicy | None = None
    idle: bool = False
    """`cpu.idle`."""

    @property
    def names(self) -> tuple[str, ...]:
        real_time = self.scheduling and self.scheduling.is_real_time
        parts = {MEMORY: self.memory_mode, SCHEDULING: self.scheduling, REAL_TIME: real_time, CPU_IDLE: self.idle}
        return tuple(name for name, is_set in parts.items() if is_set)


def process_settings(node: NodeState, allocation: Allocation) -> ProcessSettings:
    """Without what `lacking_policies` names."""
    request, settings = allocation.request, ProcessSettings(idle=allocation.background)
    if (memory := request.options.memory_policy) and not _memory_obstacle(node, allocation):
        settings = settings._replace(memory_mode=memory.mode, memory_nodes=_memory_nodes(node, allocation))
    if (scheduling := _scheduling_policy(node, request)) and not _scheduling_obstacle(node, allocation):
        settings = settings._replace(scheduling=scheduling)
    return settings


def lacking_policies(node: NodeState, allocation: Allocation) -> Iterator[Reason]:
    request = allocation.request
    missed: set[str] = set()
    if request.trigger is not Trigger.CREATION:
        missed = set(process_settings(node, allocation).names) - set(request.container.created_with)
    causes = (
        (HostSetting.MEMORY_POLICY, MEMORY, request.options.memory_policy and _memory_obstacle(node, allocation)),
        (HostSetting.SCHEDULING_POLICY, SCHEDULING, _scheduling_obstacle(node, allocation)),
    )
    for setting, name, cause in causes:
        if cause or name in missed:
            yield Why.CANNOT_SET(setting=setting, cause=cause or _TOO_LATE)


def _memory_obstacle(node: NodeState, allocation: Allocation) -> str:
    if cause := dict(allocation.request.host_obstacles).get(HostSetting.MEMORY_POLICY):
        return cause
    return "" if _memory_nodes(node, allocation) else "none of its nodes is among the container's memory nodes"


def _scheduling_obstacle(node: NodeState, allocation: Allocation) -> str:
    request, config = allocation.request, node.plan.config
    name, namespace = request.options.scheduling_class, request.sandbox.namespace
    if name and name not in config.scheduling_classes:
        nearest = f"; {suggestion(name, config.scheduling_classes)}" if config.scheduling_classes else ""
        return f"the configuration's schedulingClasses has no {quoted(name)}{nearest}"
    policy = _scheduling_policy(node, request)
    if policy is None:
        return ""
    if policy.is_real_time and not is_listed(namespace, config.isolation.namespaces):
        return str(Why.NAMESPACE_NOT_LISTED(namespace=namespace, what="real time", key="isolation.namespaces"))
    if policy.is_real_time and (allocation.member or not allocation.own_cpus):
        return "real time needs exclusive CPUs and no shared ones, where it would starve other containers"
    return dict(request.host_obstacles).get(HostSetting.SCHEDULING_POLICY, "")


def _scheduling_policy(node: NodeState, request: ContainerRequest) -> SchedulingPolicy | None:
    options = request.options
    if not options.scheduling_class:
        return options.scheduling_policy
    return policies.read_scheduling_policy(node.plan.config.scheduling_classes.get(options.scheduling_class, "none"))


def _memory_nodes(node: NodeState, allocation: Allocation) -> int:
    machine, request, pinning = node.plan.machine, allocation.request, node.pinning_of(allocation)
    policy, cpus = request.options.memory_policy, pinning.cpus or machine.online
    assert policy
    mems = pinning.mems or machine.memory_nodes
    if policy.nodes == policies.ALLOWED_MEMS:
        # A container with no memory limit may use every node, but has not asked for pages on a GPU or a slow tier.
        unasked = device_memory(machine, request)
        if policy.mode is not MemoryMode.WEIGHTED_INTERLEAVE:
            unasked |= mask_of(each.id for each in machine.nodes if each.memory_only)
        return mems & (~unasked | asked_nodes(machine, request.options)[0])
    if policy.nodes == policies.CPU_PACKAGES:
        return mems & machine.nodes_of(union(package for package in machine.packages if package & cpus))
    if policy.nodes == policies.CPU_NODES:
        return mems & machine.nodes_of(cpus)
    if policy.nodes.startswith(policies.WITHIN_DISTANCE):
        farthest = int(policy.nodes.removeprefix(policies.WITHIN_DISTANCE))
        rows = (machine.node[origin].distances for origin in members(machine.nodes_of(cpus)))
        return mems & mask_of(other for row in rows for other, distance in row.items() if distance <= farthest)
    return mems if policy.nodes == policies.ALL_NODES else mems & parse_cpulist(policy.nodes)
