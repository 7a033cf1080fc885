"""Moves of running containers to another NUMA node."""

from contextlib import suppress

from numapin.errors import Refusal
from numapin.manager.asks import demand_of, has_devices
from numapin.manager.books import Books
from numapin.manager.granting import Ask, exclusive_grant
from numapin.manager.placing import Occasion, place
from numapin.manager.ports import EventKind
from numapin.manager.roster import ContainerEntry, Placement
from numapin.manager.telling import tell_placement
from numapin.policy.eligibility import Pool
from numapin.policy.ledger import ContainerGrant, Decision
from numapin.policy.memory import share_memory
from numapin.policy.shared import Tenant
from numapin.policy.steering import UNSTEERED
from numapin.topology.cpuset import format_cpulist

_MOVED = "; moved here to even out the load"


def node_of(books: Books, entry: ContainerEntry) -> int | None:
    """The one node that a container that may be moved is on; None for any other container."""
    placement, resources = entry.placement, demand_of(books, entry)
    if placement.claims or placement.owed or resources.hugepages or has_devices(books, entry):
        return None
    if entry.pool is Pool.SHARED and placement.tenant:
        nodes = placement.tenant.pool.nodes if placement.tenant.pool.size else 0
    else:
        nodes = books.plan.machine.nodes_of(entry.own_cpus) if entry.options.movable else 0
    return nodes.bit_length() - 1 if nodes.bit_count() == 1 else None


def targets(books: Books, entry: ContainerEntry, among: int) -> int:
    """The other nodes that have room for it. Affinity rules are the caller's concern, as they span containers."""
    source, found = node_of(books, entry), 0
    for node in books.pools.of_node if source is not None else ():
        if node != source and among >> node & 1:
            with suppress(Refusal):
                _planned(books, entry, node)
                found |= 1 << node
    return found


def move(books: Books, entries: list[ContainerEntry], node: int) -> None:
    """All of them or none."""
    ledger, before = books.ledger, [entry.placement for entry in entries]
    try:
        for entry in entries:
            _move(books, entry, node)
    except Refusal:
        for entry, placement in zip(entries, before, strict=True):
            books.vacate(entry)
            books.occupy(entry, placement)
        if books.ledger is not ledger:
            books.commit(ledger, promised=False)
        raise
    for entry in entries:
        books.updates.suspect([entry.container.id])
        tell_placement(books, entry, EventKind.MOVED)


def _move(books: Books, entry: ContainerEntry, node: int) -> None:
    if node_of(books, entry) is None or node not in books.pools.of_node:
        raise Refusal(f"container {entry.container.name} cannot be moved to NUMA node {node}")
    planned = _planned(books, entry, node)
    if isinstance(planned, ContainerGrant):
        books.promise(books.ledger.changed(remove=[books.ledger.containers[entry.owner]], add=[planned]))
        place(books, entry, Occasion.REVIEW)
    else:
        books.vacate(entry)
        books.occupy(entry, planned)


def _planned(books: Books, entry: ContainerEntry, node: int) -> ContainerGrant | Placement:
    placement, resources = entry.placement, demand_of(books, entry)
    rule = placement.decision.rule.removesuffix(_MOVED) + _MOVED
    if entry.pool is not Pool.SHARED or placement.tenant is None:
        old = books.ledger.containers[entry.owner]
        grant = exclusive_grant(
            books, Ask(entry, resources._replace(cpu_request=old.request), rule, only_node=node), old
        )
        if bool(grant.cpus & books.plan.isolated) != bool(old.cpus & books.plan.isolated):
            raise Refusal(f"NUMA node {node} has too few free CPUs of the kind it has now")
        return grant
    pool, old_tenant = books.pools.of_node[node], placement.tenant
    tenant = Tenant(
        old_tenant.id, old_tenant.request, old_tenant.limit, old_tenant.memory, old_tenant.steering, old_tenant.one_node
    )
    if not pool.has_room(tenant):
        raise Refusal(f"NUMA node {node} has no room among its shared CPUs {format_cpulist(pool.pinning.cpus)}")
    if not tenant.steering.allowed >> node & 1:
        tenant.steering = UNSTEERED  # it was worked out for where the pod's partners were then
    placement = placement._replace(tenant=tenant.at_home_in(pool), decision=Decision(rule))
    if placement.fixed and placement.fixed.mems not in (0, books.plan.machine.memory_nodes):
        mems, bookings, _ = share_memory(books.room().without(placement.bookings), resources, entry.options, 1 << node)
        return placement._replace(fixed=placement.fixed._replace(mems=mems), bookings=placement.bookings and bookings)
    return placement
