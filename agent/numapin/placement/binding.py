"""Whether a container's cpuset binds it to the memory nodes that were chosen for it.

Unbound, the kernel takes local memory first, and remote memory rather than kill. So numapin binds only on request.
"""

from dataclasses import replace

from numapin.placement.locality import requires_one_node
from numapin.placement.model import Allocation, ContainerRequest
from numapin.placement.node import NodeState
from numapin.policy.guarantees import Level


def binds_memory(node: NodeState, request: ContainerRequest) -> bool:
    """Whether a container with exclusive CPUs, or the administrator, asks for its memory to be bound."""
    options = request.options
    return (
        "local" in (options.memory, node.plan.config.exclusive_memory)
        or bool(options.memory_nodes or options.memory_types or options.memory_policy)
        or options.same_node is Level.REQUIRE
        or requires_one_node(node, request)
    )


def with_binding(node: NodeState, allocation: Allocation) -> Allocation:
    """Opens every memory node to a container that is not to be bound. Its grant keeps the nodes that it should use."""
    grant = allocation.grant
    if not grant or not allocation.own_cpus or not allocation.fixed.mems:
        return allocation
    unbound = not binds_memory(node, allocation.request)
    if grant.unbound != unbound:
        allocation = allocation._replace(grant=replace(grant, unbound=unbound))
    fixed = allocation.fixed._replace(mems=node.plan.machine.memory_nodes if unbound else grant.mems)
    return allocation._replace(fixed=fixed, member=allocation.member and allocation.member._replace(fixed=fixed))
