"""Which containers should be cpuset partitions, and whether the kernel agrees that one is."""

from enum import StrEnum
from typing import NamedTuple

from numapin.host.cpusets import ISOLATED, MEMBER, ROOT, Cpusets
from numapin.placement import Allocation, NodeState
from numapin.placement.eligibility import is_listed
from numapin.topology.cpuset import format_cpulist, union


class PartitionState(StrEnum):
    REQUESTED = "requested"
    VALID = "valid"
    FAILED = "failed"
    IMPOSSIBLE = "impossible"


class Partition(NamedTuple):
    state: PartitionState
    kind: str
    cpus: int
    cause: str = ""
    """Why there is none, or what it leaves out."""


def _kind_of(node: NodeState, allocation: Allocation) -> str:
    request, namespaces = allocation.request, node.plan.config.isolation.namespaces
    asks = not request.options.load_balancing and is_listed(request.sandbox.namespace, namespaces)
    # The kernel allows the CPUs of `isolcpus` only in an isolated partition.
    return ISOLATED if asks or allocation.own_cpus & node.plan.machine.isolated else ROOT


def wanted_partitions(node: NodeState, obstacle: str) -> tuple[dict[str, Partition], int]:
    """By container id, for each one with CPUs of its own. Also the granted CPUs that others may stay on for now.

    `obstacle` is why the node can have no partitions, if so.
    """
    owners = [each for of_pod in node.allocations.values() for each in of_pod.values() if each.own_cpus]
    used = used_twice = 0
    for each in owners:
        used_twice |= used & each.own_cpus
        used |= each.own_cpus
    wanted = {}
    for each in owners:
        request, cpus = each.request, each.own_cpus
        state = PartitionState.IMPOSSIBLE
        claimed = union(claim.cpus_for(request.container.claim_tokens) for claim in each.claims)
        idle = (claimed | union(grant.cpus for grant in (each.grant, each.instance) if grant)) & ~cpus
        used |= idle
        if obstacle:
            cause = obstacle
        elif each.member:
            cause = "it also runs on shared CPUs, which the tasks of a partition cannot"
        elif cpus & used_twice and each.instance:
            cause = (
                f"it shares them with other members of the pool {each.instance.id.pool}, and a partition holds only one"
            )
        elif cpus & used_twice:
            cause = "another container uses the same claim, and a partition holds only one"
        else:  # a partition with the idle threads of its cores would run the container on those too
            state = PartitionState.REQUESTED
            cause = f"the host's processes may use its idle threads {format_cpulist(idle)}" if idle else ""
        wanted[request.container.id] = Partition(state, _kind_of(node, each), cpus, cause)
    # A pool's instance that is kept ready is kept clear of other containers too.
    used |= union(instance.cpus for instance in node.ledger.instances.values())
    return wanted, 0 if obstacle else node.ledger.exclusive & ~used


def read_back(cpusets: Cpusets, path: str, wanted: Partition) -> Partition | None:
    """Valid, failed, or still only requested; None if the cgroup is not there.

    A partition's own files can look right while others keep its CPUs, so the others' have the last word.
    """
    kind, effective = cpusets.partition(path), cpusets.effective(path)
    try:
        kept = wanted.cpus & cpusets.open_to_others(path)
    except OSError:
        return None
    if kind is None or effective is None:
        return None
    if kind == MEMBER:
        return wanted._replace(state=PartitionState.REQUESTED)
    if kind != wanted.kind:
        cause = f"the kernel says: {kind}"
    elif effective != wanted.cpus:
        cause = f"the kernel gave it CPUs {format_cpulist(effective)}"
    elif kept:
        cause = f"the kernel left CPUs {format_cpulist(kept)} to other cgroups"
    else:
        return wanted._replace(state=PartitionState.VALID)
    return wanted._replace(state=PartitionState.FAILED, cause=cause)
