"""Places every running container again: after Synchronize, a new configuration or hotplug."""

from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum, auto

from numapin.placement import repair
from numapin.placement.adoption import adopt
from numapin.placement.allocate import allocate, eligible
from numapin.placement.claims import claims_of
from numapin.placement.eligibility import Pool
from numapin.placement.model import Allocation, ContainerRequest
from numapin.placement.named_pools.members import is_settled
from numapin.placement.named_pools.selection import with_named_pool
from numapin.placement.named_pools.spares import with_spares, without_leftovers
from numapin.placement.node import NodeState, Reallocation
from numapin.placement.shared import allocate_anywhere, allocate_shared
from numapin.policy.ledger import Decision, Ledger
from numapin.policy.reasons import Refused, Why


class _Turn(IntEnum):
    """The order of placing. CPUs stay where they are, and shared requests are known before any grant grows."""

    AGENT = auto()
    GRANTED = auto()
    ON_RESERVED = auto()
    """Before others that may want those CPUs, so that a restart does not swap the two."""
    SHARING = auto()
    GROWING = auto()
    UNGRANTED = auto()


def reallocate(node: NodeState, requests: Sequence[ContainerRequest]) -> Reallocation:
    """The whole is one change, so it costs one write of the store and one update for each container."""
    if node.offering and not node.ledger.has_pinned:
        node = node.after(Ledger(has_pinned=True).changed(add=node.ledger))
    node = node.after(repair.for_machine(node))
    node = node.after(without_leftovers(node))
    requests = [with_named_pool(node, each) for each in requests]  # the plan and the grants may both have changed
    known = node.ledger.containers
    node = node.after(adopt(node, requests, ((each.container.id, each.current.cpus) for each in requests)))
    adopted = node.ledger.containers.keys() - known.keys()
    node = node.after(repair.with_memory_in_use(node, requests))
    node = node.after(repair.with_split_cores_noted(node))
    by_turn: dict[_Turn, list[ContainerRequest]] = {turn: [] for turn in _Turn}
    for request in requests:
        by_turn[_turn(node, request)].append(request)
    allocations: list[Allocation] = []
    for turn, its_requests in by_turn.items():
        if turn is _Turn.GROWING:
            node = _with_those_that_shared(node, by_turn[_Turn.GROWING] + by_turn[_Turn.UNGRANTED])
            node = node.after(repair.regrown(node))
        if turn >= _Turn.GROWING:
            its_requests.sort(key=lambda each: -each.pod_object.priority if each.pod_object else 0)
        for request in its_requests:
            allocations.append(allocate(node, request))
            node = node.after(allocations[-1])
    node = node.after(with_spares(node))
    if node.ledger.instances:  # a later member may have resized the instance of an earlier one
        allocations = [node.allocation_of(each.request.owner) or each for each in allocations]
    return Reallocation(node, allocations, adopted)


def _with_those_that_shared(node: NodeState, entitled: Sequence[ContainerRequest]) -> NodeState:
    """Puts back in the pools those that ran there. Until each has CPUs of its own, no grant may take its room."""
    for request in entitled:
        held = node.held_by(request.owner)
        if held.allocation:
            was_sharing = held.allocation.pool is Pool.SHARED
        else:
            has_cpus = held.cpus or ((instance := node.ledger.instance_of(held.grant)) and instance.cpus)
            was_sharing = bool(request.current.cpus) and not has_cpus and not claims_of(node, request)
        if was_sharing:
            others, decision = node.without(request.owner), Decision(Why.NOT_PLACED())
            waiting = allocate_anywhere(others, request, held, decision)
            if request.resources.cpu_request % 1000:  # if it cannot be mixed, its rules choose its pool
                with suppress(Refused):
                    waiting = allocate_shared(others, request, held, decision)
            node = node.after(waiting._replace(grant=held.grant))
    return node


def _turn(node: NodeState, request: ContainerRequest) -> _Turn:
    if request.is_agent:
        return _Turn.AGENT
    grant = node.ledger.containers.get(request.owner)
    if (grant and grant.cpus_before) or any(claim.cpus_before for claim in claims_of(node, request)):
        return _Turn.GROWING
    if grant and grant.instance:
        return _Turn.GRANTED if is_settled(node, request, grant) else _Turn.GROWING
    if request.named_pool and request.named_pool.per:
        return _Turn.UNGRANTED
    if grant and grant.cpus.bit_count() >= request.resources.cpu_request // 1000:
        return _Turn.GRANTED
    if eligible(node, request).pool is Pool.EXCLUSIVE:
        return _Turn.GROWING if grant else _Turn.UNGRANTED
    return _Turn.ON_RESERVED if request.current.cpus == node.plan.usable_reserved else _Turn.SHARING
