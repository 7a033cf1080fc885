"""The shared CPUs, as nested pools: NUMA nodes, sockets and the machine.

A container runs in the narrowest pool that covers its limit and has room for its request. It widens when grants shrink
that pool, and returns when they end. A change costs time only for the pools that it touches.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from numapin.policy.config import Config
from numapin.policy.plan import Plan
from numapin.policy.steering import UNSTEERED, Steering
from numapin.policy.workloads import Pinning
from numapin.quantity import format_millis
from numapin.scheduling import Weights, WorkloadStats, ZoneStats, rank_zones
from numapin.topology.cpuset import format_cpulist, members


@dataclass(eq=False, slots=True)
class Tenant:
    """A container's place in the pools."""

    id: str
    request: int
    limit: int
    memory: int
    steering: Steering = UNSTEERED
    one_node: bool = False
    home: "SharedPool" = field(init=False)
    pool: "SharedPool" = field(init=False)
    """Its home, or a wider pool while its home is too small."""

    def at_home_in(self, pool: "SharedPool") -> "Tenant":
        self.home = self.pool = pool
        return self

    def accepts(self, pool: "SharedPool") -> bool:
        """Whether its requirements hold there."""
        return not pool.nodes & ~self.steering.allowed and not (self.one_node and pool.nodes.bit_count() > 1)


@dataclass(eq=False, slots=True)
class SharedPool:
    name: str
    nodes: int
    span: int
    total_memory: int
    chain: tuple["SharedPool", ...] = ()
    """Itself, then each pool that contains it."""
    pinning: Pinning = field(default_factory=Pinning)
    size: int = 0
    """Millicores."""
    tenants: dict[str, Tenant] = field(default_factory=dict)
    limits: Counter[int] = field(default_factory=Counter)
    # These three include the tenants of the pools inside it.
    requested: int = 0
    promised_cpu: int = 0
    promised_memory: int = 0

    def has_room(self, tenant: Tenant) -> bool:
        return 0 < self.size >= tenant.limit and self.requested + tenant.request <= self.size

    def is_overrun(self) -> bool:
        return bool(self.tenants) and (not self.size or self.requested > self.size or max(self.limits) > self.size)


class SharedPools:
    def __init__(self, plan: Plan) -> None:
        machine = plan.machine
        self._plan = plan
        self._weights = score_weights(plan.config)
        self._displaced: dict[str, Tenant] = {}
        self.measured: Mapping[int, tuple[float, int]] = {}
        """By node: cores and bytes in use."""
        self.machine = self._pool("the machine", machine.online, ())
        self.reserved = self._pool("the reserved CPUs", plan.reserved, ())
        self.reserved.pinning = Pinning(plan.reserved, machine.memory_nodes)
        self.reserved.size = plan.reserved.bit_count() * 1000
        self.of_node: dict[int, SharedPool] = {}
        sockets = []
        for package in machine.packages:
            inside = [node for node in machine.cpu_nodes if not node.cpus & ~package]
            if len(inside) > 1 and len(inside) < len(machine.cpu_nodes):
                span = sum(node.cpus for node in inside)
                name = f"the socket of NUMA nodes {format_cpulist(machine.nodes_of(span))}"
                sockets.append(self._pool(name, span, self.machine.chain))
        for node in machine.cpu_nodes:
            outer = next((socket for socket in sockets if socket.span & node.cpus), self.machine)
            self.of_node[node.id] = self._pool(f"NUMA node {node.id}", node.cpus, outer.chain)
        self._tiers = list(self.of_node.values()), sockets
        self._narrowest_first = [*self.of_node.values(), *sockets, self.machine]

    @property
    def requests(self) -> int:
        return self.machine.requested

    def choose(self, tenant: Tenant, was_on: int = 0) -> SharedPool | None:
        """None when its requirements leave no CPU. Among equally narrow pools, it stays on the CPUs `was_on`."""
        if not (tenant.limit or tenant.steering.pulls or tenant.one_node):
            return self.machine
        for tier in self._tiers:
            fitting = [pool for pool in tier if pool.has_room(tenant) and tenant.accepts(pool)]
            if fitting:
                stay = [pool for pool in fitting if not was_on & ~pool.span] if was_on else None
                return stay[0] if stay else self._best(fitting, tenant)
        return self._roomiest(tenant)

    def nearest_home(self, tenant: Tenant) -> SharedPool:
        """Its home or a pool around it. Failing those, any that it accepts, and in the end the machine."""
        around = [pool for pool in tenant.home.chain if tenant.accepts(pool)]
        if fitting := next((pool for pool in around if pool.has_room(tenant)), None):
            return fitting
        elsewhere = self._roomiest(tenant)
        if around and around[-1].size and not (elsewhere and elsewhere.has_room(tenant)):
            return around[-1]
        return elsewhere or self.machine

    def join(self, tenant: Tenant) -> None:
        pool = tenant.pool
        pool.tenants[tenant.id] = tenant
        pool.limits[tenant.limit] += 1
        _tally(pool, tenant, 1)
        if pool is not tenant.home:
            self._displaced[tenant.id] = tenant

    def leave(self, tenant: Tenant) -> None:
        self._displaced.pop(tenant.id, None)
        pool = tenant.pool
        del pool.tenants[tenant.id]
        pool.limits[tenant.limit] -= 1
        if not pool.limits[tenant.limit]:
            del pool.limits[tenant.limit]
        _tally(pool, tenant, -1)

    def resize(self, exclusive: int) -> tuple[list[SharedPool], list[Tenant]]:
        """Follows the grants. Returns the pools whose CPUs changed and the tenants that changed pools."""
        plan, changed = self._plan, []
        shared = plan.ordinary & ~exclusive
        for pool in self._narrowest_first:
            cpus = shared & pool.span
            if (cpus or plan.reserved) != pool.pinning.cpus:
                pool.pinning = Pinning(cpus or plan.reserved, plan.machine.memory_nodes)
                pool.size = cpus.bit_count() * 1000
                changed.append(pool)
        moved = [tenant for tenant in list(self._displaced.values()) if self._refit(tenant)] if changed else []
        for pool in changed:
            if pool is not self.machine and pool.is_overrun():
                moved += self._evict(pool)
        return changed, moved

    def passed_over(self, tenant: Tenant) -> dict[int, str]:
        """Why the tenant is not confined to each other node, as things stand now."""
        others = {node: pool for node, pool in self.of_node.items() if pool is not tenant.pool}
        return {node: tenant.steering.objection(node) or _why_not(pool, tenant) for node, pool in others.items()}

    def _zone_stats(self, pool: SharedPool) -> ZoneStats:
        """A pool is as loaded as its containers' limits allow or as it was measured, whichever is more."""
        cpu, memory = 0.0, 0
        for node in members(pool.nodes):
            node_cpu, node_memory = self.measured.get(node, (0, 0))
            cpu, memory = cpu + node_cpu, memory + node_memory
        cpu, memory = max(cpu, pool.promised_cpu / 1000), max(memory, pool.promised_memory)
        return ZoneStats(pool.name, cpu, pool.size // 1000, memory, pool.total_memory)

    def _pool(self, name: str, span: int, outer: tuple[SharedPool, ...]) -> SharedPool:
        machine = self._plan.machine
        nodes = machine.nodes_of(span)
        # Nodes of unknown size count as equal.
        pool = SharedPool(name, nodes, span, sum(machine.node[node].memory or 1 << 40 for node in members(nodes)))
        pool.chain = (pool, *outer)
        return pool

    def _best(self, pools: list[SharedPool], tenant: Tenant) -> SharedPool:
        if rank := tenant.steering.rank:
            worst = [max(rank[node] for node in members(pool.nodes)) for pool in pools]
            pools = [pool for pool, its_rank in zip(pools, worst, strict=True) if its_rank == min(worst)]
        if len(pools) == 1:
            return pools[0]
        workload = WorkloadStats(0, (tenant.limit or tenant.request or 1) / 1000, 0, tenant.memory)
        best = rank_zones(map(self._zone_stats, pools), workload, self._weights)[0].name
        return next(pool for pool in pools if pool.name == best)

    def _roomiest(self, tenant: Tenant) -> SharedPool | None:
        allowed = [pool for pool in self._narrowest_first if tenant.accepts(pool)]
        if self.machine in allowed:
            return self.machine
        return max((pool for pool in allowed if pool.size), key=lambda pool: pool.size - pool.requested, default=None)

    def _evict(self, pool: SharedPool) -> Iterator[Tenant]:
        """First those whose limit it no longer covers, then the newest until the requests fit."""
        newest_first = reversed(pool.tenants.values())
        for tenant in sorted(newest_first, key=lambda each: each.limit <= pool.size):
            crowded = tenant.request and pool.requested > pool.size
            if (crowded or not 0 < pool.size >= tenant.limit) and self._refit(tenant):
                yield tenant

    def _refit(self, tenant: Tenant) -> bool:
        before = tenant.pool
        self.leave(tenant)
        tenant.pool = self.nearest_home(tenant)
        self.join(tenant)
        return tenant.pool is not before


def score_weights(config: Config) -> Weights:
    return Weights(**config.weights.model_dump())


def _why_not(pool: SharedPool, tenant: Tenant) -> str:
    if not (tenant.limit or tenant.steering.pulls or tenant.one_node):
        return "without a CPU limit it may use the whole machine"
    if pool.size < max(1, tenant.limit):
        return f"its {pool.size // 1000} shared CPUs do not cover the limit"
    if not pool.has_room(tenant):
        return f"others request {format_millis(pool.requested)} of its {pool.size // 1000} shared CPUs"
    return "was the more loaded, or too full, when the container was placed"


def _tally(pool: SharedPool, tenant: Tenant, sign: int) -> None:
    for outer in pool.chain:
        outer.requested += sign * tenant.request
        outer.promised_cpu += sign * (tenant.limit or tenant.request)
        outer.promised_memory += sign * tenant.memory
