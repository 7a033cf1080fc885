"""Corrections to grants whose ground has changed: CPUs or memory that are gone, and memory that runs short."""

from collections.abc import Iterable
from dataclasses import replace

from numapin.placement.exclusive import CpuSearch, find_cpus, usable_cpus
from numapin.placement.memory import widened
from numapin.placement.model import Allocation, ContainerRequest
from numapin.placement.node import NodeState, WiderMemory
from numapin.policy.guarantees import Constraints
from numapin.policy.ledger import ClaimGrant, Grant, Ledger
from numapin.policy.reasons import Refused, Why


def without_lost_cpus(node: NodeState) -> Ledger:
    """Each grant keeps the rest of its CPUs. A container's grows back in `allocate`, and a claim's in `regrown`."""
    usable, memory_nodes = node.plan.usable, node.plan.machine.memory_nodes
    trimmed: list[tuple[Grant, Grant]] = [
        (claim, _claim_on(node, claim, claim.cpus & usable))
        for claim in node.ledger.claims.values()
        if claim.cpus & ~usable
    ]
    for grant in node.ledger.containers.values():
        if grant.cpus & ~usable or grant.mems & ~memory_nodes:
            portions = tuple(portion & usable for portion in grant.portions if portion & usable)
            mems = grant.mems & memory_nodes or memory_nodes
            trimmed.append((grant, replace(grant, portions=portions, mems=mems, bookings=())))
    return _replacing(node.ledger, trimmed)


def regrown(node: NodeState, whole: ClaimGrant) -> Ledger:
    """Replaces the CPUs that a claim has lost since it was `whole` by spare ones of the same NUMA nodes."""
    machine, trimmed = node.plan.machine, node.ledger.claims[whole.uid]
    among = machine.cpus_of(machine.nodes_of(trimmed.cpus)) or machine.online
    search = CpuSearch(whole.cpus.bit_count(), Constraints(), node.pools.requests, among=among, held=trimmed.cpus)
    try:
        cpus = find_cpus(node.plan, node.ledger, search).cpus
    except Refused:
        return node.ledger
    return _replacing(node.ledger, [(trimmed, _claim_on(node, whole, cpus))])


def with_memory_in_use(node: NodeState, requests: Iterable[ContainerRequest]) -> Ledger:
    """The store may have missed a widening, and the container's pages may be on the added nodes already."""
    widenings = []
    for request in requests:
        grant, (cpus, mems, _) = node.ledger.containers.get(request.owner), request.current
        more = mems & node.plan.machine.memory_nodes & ~grant.mems if grant else 0
        if grant and more and cpus and (cpus & grant.cpus or not grant.cpus):
            widenings.append((grant, replace(grant, mems=grant.mems | more)))
    return _replacing(node.ledger, widenings)


def wider_memory(node: NodeState, allocation: Allocation, pressed: int) -> WiderMemory | None:
    """Others may fill all memory nodes of a container. Widen them rather than risk an OOM kill."""
    before = allocation.fixed.mems
    if not before or before & ~pressed or (mems := widened(node.plan.machine, before, pressed)) == before:
        return None
    return WiderMemory(allocation.request.owner, mems)


def _claim_on(node: NodeState, whole: ClaimGrant, cpus: int) -> ClaimGrant:
    lost = whole.cpus & ~cpus
    note = Why.CPUS_LOST(cpus=lost) if cpus.bit_count() < whole.cpus.bit_count() else Why.CPUS_REPLACED(cpus=lost)
    usable = usable_cpus(node.plan.machine, cpus, Constraints(one_thread_per_core=whole.usable != whole.cpus))
    return replace(whole, cpus=cpus, usable=usable, decision=replace(whole.decision, unmet=(note,)))


def _replacing(ledger: Ledger, pairs: Iterable[tuple[Grant, Grant]]) -> Ledger:
    listed = list(pairs)
    return ledger.changed(remove=[old for old, _ in listed], add=[new for _, new in listed]) if listed else ledger
