"""Whether a container's cpuset binds it to the memory nodes that were chosen for it.

Unbound, the kernel takes local memory first, and remote memory rather than kill. So numapin binds only on request.
Binding a running container migrates its pages while the runtime is locked, so a large one waits for its next start.
"""

from dataclasses import replace
from math import inf

from numapin.model.guarantees import Level
from numapin.model.ledger import ContainerGrant
from numapin.model.reasons import Why
from numapin.placement.locality import requires_one_node
from numapin.placement.model import Allocation, ContainerRequest, Trigger
from numapin.placement.node import NodeState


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
    request, everywhere = allocation.request, node.plan.machine.memory_nodes
    grant = allocation.grant if allocation.own_cpus else None
    mems = grant.mems if grant else allocation.fixed.mems
    if not allocation.fixed.mems or (mems == everywhere and not grant):
        return allocation
    unbound = grant is not None and not binds_memory(node, request) and not _stays_bound(request, grant, everywhere)
    if request.trigger is Trigger.MOVE:  # the rebalancer has weighed the pages of a bound container, and no others
        unbound = bool(grant and grant.unbound)
    elif not unbound and request.trigger is not Trigger.CREATION and (moving := _migrated(request, mems, everywhere)):
        if unbound := node.migrated + moving > node.plan.config.rebalance.max_memory_moved:
            allocation = allocation._replace(decision=allocation.decision.noting(Why.BOUND_AT_RESTART(nodes=mems)))
        elif not node.observing:
            allocation = allocation._replace(migrates=int(moving))
    if grant and grant.unbound != unbound:
        allocation = allocation._replace(grant=replace(grant, unbound=unbound))
    fixed = allocation.fixed._replace(mems=everywhere if unbound else mems)
    return allocation._replace(fixed=fixed, member=allocation.member and allocation.member._replace(fixed=fixed))


def _stays_bound(request: ContainerRequest, grant: ContainerGrant, everywhere: int) -> bool:
    """Whether opening every node would send a running program's own memory policy to other nodes.

    The kernel keeps a policy's relative place in the cpuset. `numactl --membind 1` in the set 1 means node 0 in 0-1.
    """
    if request.trigger is Trigger.CREATION or grant.unbound:
        return False
    has = request.current.mems & everywhere
    return bool(everywhere & ~has & (1 << has.bit_length()) - 1)


def _migrated(request: ContainerRequest, mems: int, everywhere: int) -> float:
    """Returns the most bytes that the kernel would move if the running container were bound to `mems`."""
    before, resident, resources = (
        request.current.mems & everywhere or everywhere,
        request.container.resident,
        request.resources,
    )
    if not before & ~mems:
        return 0
    # Between sets of the same size the kernel keeps each page's relative place, so any page may move.
    leaving = before if before.bit_count() == mems.bit_count() else before & ~mems
    known = sum(amount for number, amount in resident.items() if leaving >> number & 1)
    return (known if resident else resources.memory_limit or inf) + sum(resources.hugepages.values())
