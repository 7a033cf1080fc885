"""Placements that draw on a shared pool, or on none. Changes nothing."""

from numapin.errors import Refusal
from numapin.manager.asks import pulls_on, shared_request
from numapin.manager.books import Books
from numapin.manager.roster import ContainerEntry, Placement
from numapin.policy.eligibility import Pool
from numapin.policy.exclusive import required
from numapin.policy.guarantees import Level
from numapin.policy.ledger import Booking, Decision
from numapin.policy.memory import roaming_hugepages, share_memory
from numapin.policy.shared import SharedPool, Tenant
from numapin.policy.steering import UNSTEERED, Steering, Towards
from numapin.policy.workloads import NO_QUOTA, Pinning, Qos, Resources
from numapin.quantity import format_millis
from numapin.topology.cpuset import lowest

Notes = tuple[str, ...]


class Seating:
    def __init__(self, books: Books, entry: ContainerEntry, resources: Resources) -> None:
        self._books = books
        self._entry = entry
        self._demand = resources
        request = resources.cpu_request or shared_request(books, entry)
        self._tenant = Tenant(entry.container.id, request, resources.cpu_limit, resources.memory_limit)

    def reserved(self, rule: str, unmet: Notes) -> Placement:
        reserved, request = self._books.pools.reserved, self._tenant.request
        wanted = reserved.requested + request
        if wanted <= reserved.size or not request or self._entry.sandbox.uid == self._books.own_pod_uid:
            return self._in(reserved, Pool.RESERVED, rule, unmet)
        overflow = (
            f"runs on shared CPUs: with it, containers request {format_millis(wanted)} of the reserved CPUs, "
            f"{format_millis(wanted - reserved.size)} more than there are; add CPUs to reservedCPUs"
        )
        return self.shared(rule, (*unmet, overflow))

    def shared(self, rule: str, unmet: Notes) -> Placement:
        books, entry, tenant, notes = self._books, self._entry, self._tenant, list(unmet)
        pulls = pulls_on(books, entry, notes, exclusive=False)
        tenant.steering = Steering(pulls) if pulls else UNSTEERED
        tenant.one_node = Level.REQUIRE in (entry.options.single_numa_node, entry.options.same_node)
        before = entry.placement.tenant
        pool = books.pools.choose(tenant, was_on=before.home.span if before else entry.last_sent.cpus)
        if pool is None:
            why = tenant.steering.requirements(books.plan.machine) or "one NUMA node is required"
            raise Refusal(f"no NUMA node that it may use has shared CPUs: {why}")
        return self._in(pool, Pool.SHARED, rule, (*notes, *tenant.steering.unmet(pool.nodes)))

    def anywhere(self, rule: str, unmet: Notes) -> Placement:
        return self._in(self._books.pools.machine, Pool.SHARED, rule, unmet)

    def _in(self, pool: SharedPool, kind: Pool, rule: str, unmet: Notes) -> Placement:
        books, entry, options, resources = self._books, self._entry, self._entry.options, self._demand
        mems = books.plan.machine.memory_nodes
        bookings: tuple[Booking, ...] = ()
        is_local = (options.memory or books.plan.config.shared_memory) == "local" and len(pool.chain) > 1
        if is_local or options.memory_types or options.memory_nodes:
            mems, bookings, notes = share_memory(
                books.room(), resources, options, pool.nodes, keep=entry.last_sent.mems
            )
            unmet += notes
            if entry.sandbox.qos is not Qos.GUARANTEED and books.plan.config.shared_memory != "local":
                # Such a memory limit costs a pod nothing, so it must not keep others from a node.
                bookings = tuple(booking for booking in bookings if booking.page_size)
        elif resources.hugepages:
            bookings = roaming_hugepages(books.room(), resources, pool.nodes)
        fixed = pinning_for(books, entry, 0, mems)
        is_usual = fixed == (0, books.plan.machine.memory_nodes, 0)
        tenant = self._tenant.at_home_in(pool)
        return Placement(kind, Decision(rule, unmet), None if is_usual else fixed, tenant, (), bookings)


def tenant_beside(books: Books, entry: ContainerEntry, own_cpus: int, request: int) -> Tenant:
    """For the rest of a mixed container's request, which is at home where its own CPUs are."""
    machine = books.plan.machine
    nodes = machine.nodes_of(own_cpus)
    tenant = Tenant(entry.container.id, request, request, 0).at_home_in(books.pools.of_node[lowest(nodes)])
    if required(1, entry.options, books.plan.config).single_node:
        tenant.steering = Steering([Towards.only(machine, nodes, True, "one NUMA node is required")])
    tenant.pool = books.pools.nearest_home(tenant)
    return tenant


def unpinned(books: Books, entry: ContainerEntry, rule: str) -> Placement:
    """Undoes what was set: an empty cpuset would mean "no change"."""
    machine, was_pinned = books.plan.machine, entry.placement.fixed != Pinning()
    was_pinned |= books.undoing and bool(entry.last_sent.cpus) and not entry.options.untouched
    pinning = pinning_for(books, entry, machine.online, machine.memory_nodes) if was_pinned else Pinning()
    return Placement(Pool.UNTOUCHED, Decision(rule), pinning)


def pinning_for(books: Books, entry: ContainerEntry, cpus: int, mems: int, *, alone: bool = False) -> Pinning:
    """A container that is `alone` on its CPUs needs no quota. Any other gets back one that was lifted."""
    options = entry.options
    lifts = books.plan.config.lift_quota if options.lift_quota is None else options.lift_quota
    if alone and lifts:
        quota = NO_QUOTA if entry.quota else 0
    else:
        was_set = entry.last_sent.quota == NO_QUOTA or entry.desired.quota
        quota = entry.quota if was_set else 0
    return Pinning(cpus, 0 if options.memory == "untouched" else mems, quota)
