"""The shared CPUs, as nested pools: NUMA nodes, sockets and the machine.

A container runs in the narrowest pool that covers its limit and has room for its request. It moves to a wider one when
grants shrink that pool, and returns when they end. A change costs time only for the pools that it touches.

Two more pools stand beside these: the reserved CPUs, and the system pool, which has the shared and the reserved ones.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from numapin.config.plan import Plan
from numapin.model.layered import LayeredMap
from numapin.model.workloads import Pinning
from numapin.placement.capacity import system_share
from numapin.placement.hints import EVERY_NODE, NO_HINTS, Hints
from numapin.topology.cpuset import format_cpulist, members


@dataclass(frozen=True, eq=False, slots=True)
class SharedPool:
    name: str
    nodes: int
    node_ids: tuple[int, ...]
    span: int
    """All CPUs of its part of the machine. The machine's own pool spans those that are yet to come online too."""
    usable: int
    """The CPUs that it has while none is granted. The machine's pool can outlast its plan, so ask the layout."""
    memory: int
    outer: tuple["SharedPool", ...]
    """The pools that contain it, narrowest first."""


class PoolLoad(NamedTuple):
    """Of a pool's members, and of those of the pools inside it."""

    requested: int = 0
    cpu_limits: int = 0
    """A member without a limit counts with its request."""
    memory_limits: int = 0


class Unplaced(NamedTuple):
    """Requests that the shared CPUs must have room for, although no member of a pool makes them."""

    uncovered: int = 0
    """Of the members of instances that are too small."""
    stopped: int = 0
    """Of containers that may restart."""


class PoolMember(NamedTuple):
    """A container's place in the pools."""

    id: str
    request: int
    limit: int
    memory: int
    preferred_pool: SharedPool
    """It runs there unless grants have left that pool too small."""
    fixed: Pinning = Pinning()
    """What it has besides the CPUs of its pool."""
    hints: Hints = NO_HINTS
    one_node: bool = False

    @property
    def may_use_machine(self) -> bool:
        """Nothing gives a reason to confine it."""
        return not (self.limit or self.hints.each or self.one_node)

    def accepts(self, pool: SharedPool) -> bool:
        """Whether its requirements hold there."""
        return not pool.nodes & ~self.hints.allowed and not (self.one_node and pool.nodes.bit_count() > 1)

    def pinned_to(self, cpus: int) -> Pinning:
        own, mems, quota = self.fixed
        return Pinning(own | cpus, mems, quota)


class PoolLayout:
    def __init__(self, plan: Plan, everywhere: SharedPool | None = None) -> None:
        """`everywhere` is the machine's pool under an earlier plan with the same NUMA nodes."""
        self.plan, machine = plan, plan.machine

        def pool(name: str, span: int, outer: SharedPool | None = None, among: int = plan.ordinary) -> SharedPool:
            nodes = machine.nodes_of(span)
            memory = sum(machine.node[node].memory or 1 << 40 for node in members(nodes))  # unknown sizes are equal
            return SharedPool(
                name, nodes, tuple(members(nodes)), span, span & among, memory, (outer, *outer.outer) if outer else ()
            )

        self.machine = everywhere or replace(pool("the machine", machine.online), span=-1)
        self.reserved = pool("the reserved CPUs", plan.reserved, among=plan.usable_reserved)
        self.system = pool("the machine and the system", machine.online, among=plan.ordinary | plan.usable_reserved)
        self.sockets: list[SharedPool] = []
        for package in machine.packages:
            inside = [node for node in machine.cpu_nodes if not node.cpus & ~package]
            if 1 < len(inside) < len(machine.cpu_nodes):
                span = sum(node.cpus for node in inside)
                name = f"the socket of NUMA nodes {format_cpulist(machine.nodes_of(span))}"
                self.sockets.append(pool(name, span, self.machine))
        self.of_node: dict[int, SharedPool] = {}
        for node in machine.cpu_nodes:
            outer = next((socket for socket in self.sockets if socket.span & node.cpus), self.machine)
            self.of_node[node.id] = pool(f"NUMA node {node.id}", node.cpus, outer)
        self.narrowest_first = (*self.of_node.values(), *self.sockets, self.machine)
        self.every = (*self.narrowest_first, self.reserved, self.system)

    def usable(self, pool: SharedPool) -> int:
        return self.plan.ordinary if pool is self.machine else pool.usable


class SharedPools:
    """Immutable to its users. A change is made on a copy, which shares the pools that it leaves alone."""

    __slots__ = ("_displaced", "_granted", "_loads", "_members", "layout", "unplaced")

    def __init__(self, plan: Plan, granted: int, everywhere: SharedPool | None = None) -> None:
        self.layout = PoolLayout(plan, everywhere)
        self._granted = granted
        self.unplaced = Unplaced()
        self._loads = dict.fromkeys(self.layout.every, PoolLoad())
        self._members: dict[SharedPool, LayeredMap[str, PoolMember]] = dict.fromkeys(self.layout.every, LayeredMap())
        self._displaced: LayeredMap[str, tuple[PoolMember, SharedPool]] = LayeredMap()

    @property
    def loads(self) -> Mapping[SharedPool, PoolLoad]:
        return self._loads

    @property
    def requests(self) -> int:
        """Of all containers on shared CPUs."""
        layout, loads = self.layout, self._loads
        system = loads[layout.system].requested
        if system:
            system = system_share(layout.plan, system, loads[layout.reserved].requested)
        return loads[layout.machine].requested + system + sum(self.unplaced)

    @property
    def overflows(self) -> bool:
        """Whether the machine's pool has the reserved CPUs too, because requests need the room that is there."""
        machine = self.layout.machine
        if not self.layout.plan.shared_on_reserved:
            return False
        return self._loads[machine].requested + self.unplaced.uncovered > self.size(machine)

    @property
    def displaced(self) -> Collection[str]:
        """The members that are not in their preferred pool, in the order in which they may return."""
        return self._displaced.keys()

    def size(self, pool: SharedPool) -> int:
        """In millicores."""
        return (self.layout.usable(pool) & ~self._granted).bit_count() * 1000

    def cpus(self, pool: SharedPool) -> int:
        """The reserved CPUs stand in when it has none left."""
        layout, cpus = self.layout, self.layout.usable(pool) & ~self._granted
        if not cpus or (pool is layout.machine and self.overflows):
            return cpus | layout.reserved.usable or layout.plan.reserved
        return cpus

    def members(self, pool: SharedPool) -> Mapping[str, PoolMember]:
        return self._members[pool]

    def pool_of(self, member: PoolMember) -> SharedPool:
        displaced = self._displaced.get(member.id)
        return displaced[1] if displaced else member.preferred_pool

    def pinning_of(self, member: PoolMember) -> Pinning:
        return member.pinned_to(self.cpus(self.pool_of(member)))

    def pinnings_in(self, pool: SharedPool) -> Iterator[tuple[Iterator[str], Pinning]]:
        """Runs of container ids, each with its pinning. Nearly all members of a pool get the same one."""
        cpus = self.cpus(pool)
        for (own, mems, quota), run in groupby(self._members[pool].values(), attrgetter("fixed")):
            yield map(attrgetter("id"), run), Pinning(own | cpus, mems, quota)

    def has_room(self, pool: SharedPool, member: PoolMember) -> bool:
        """A NUMA node has none while the containers that are confined to its socket need its CPUs."""
        size, loads = self.size(pool), self._loads
        if not 0 < size >= member.limit or loads[pool].requested + member.request > size:
            return False
        return len(pool.outer) < 2 or loads[pool.outer[0]].requested + member.request <= self.size(pool.outer[0])

    def fitting(self, pools: Iterable[SharedPool], member: PoolMember) -> list[SharedPool]:
        accepted = filter(member.accepts, pools) if member.one_node or member.hints.allowed != EVERY_NODE else pools
        return [pool for pool in accepted if self.has_room(pool, member)]

    def roomiest(self, member: PoolMember) -> SharedPool | None:
        """Of the pools that it accepts; None when they have no CPU."""
        if member.accepts(self.layout.machine):
            return self.layout.machine
        allowed = (pool for pool in self.layout.narrowest_first if member.accepts(pool) and self.size(pool))
        return max(allowed, key=lambda pool: self.size(pool) - self._loads[pool].requested, default=None)

    def differ_from(self, earlier: "SharedPools") -> bool:
        """Whether any pool has other CPUs."""
        return self._granted != earlier._granted or self.overflows != earlier.overflows

    def resized_since(self, earlier: "SharedPools") -> list[SharedPool]:
        changed = self._granted ^ earlier._granted
        resized = [pool for pool in self.layout.every if self.layout.usable(pool) & changed] if changed else []
        return resized or ([self.layout.machine] if self.overflows != earlier.overflows else [])

    def moved_since(self, earlier: "SharedPools") -> Iterator[PoolMember]:
        """The members that a resize has sent to another pool."""
        for member, _ in dict([*earlier._displaced.items(), *self._displaced.items()]).values():
            pool = self.pool_of(member)
            if pool is not earlier.pool_of(member) and self._members[pool].get(member.id) is member:
                yield member

    def with_member(self, member: PoolMember, *, nearest: bool = False) -> "SharedPools":
        """With `nearest`, its preferred pool was not chosen for having room."""
        pools = self._copy()
        pools._join(member, self._nearest(member) if nearest else member.preferred_pool)
        return pools

    def without(self, member: PoolMember | None) -> "SharedPools":
        if member is None or member.id not in self._members.get(self.pool_of(member), ()):  # a new plan put it out
            return self
        pools = self._copy()
        pools._leave(member)
        return pools

    def with_member_in(self, member: PoolMember, pool: SharedPool | None) -> "SharedPools":
        """Like a member that grants have displaced, it still prefers its own pool. None is the nearest with room."""
        pools = self.without(member)
        pools._join(member, pool or pools._nearest(member))
        return pools

    def with_fixed(self, member: PoolMember, fixed: Pinning) -> "SharedPools":
        """The member keeps its place."""
        pools, pool, changed = self._copy(), self.pool_of(member), member._replace(fixed=fixed)
        pools._members[pool] = self._members[pool].set(member.id, changed)
        if member.id in self._displaced:
            pools._displaced = self._displaced.set(member.id, (changed, pool))
        return pools

    def with_members(self, placed: Iterable[tuple[PoolMember, SharedPool]], turns: Mapping[str, int]) -> "SharedPools":
        """For a published node. `turns` orders the members that are not in their preferred pool."""
        pools = self._copy()
        for member, pool in placed:
            pools._join(member, pool)
        pools._displaced = LayeredMap(dict(sorted(pools._displaced.items(), key=lambda each: turns[each[0]])))
        return pools

    def carried_to(self, plan: Plan, leaving: Iterable[PoolMember]) -> "SharedPools":
        """The pools of a plan with the same NUMA nodes. All members that are not `leaving` must prefer the machine."""
        old, machine = reduce(SharedPools.without, leaving, self), self.layout.machine
        pools = SharedPools(plan, self._granted, machine)
        pools._members[machine], pools._loads[machine] = old._members[machine], old._loads[machine]
        return pools

    def with_unplaced(self, unplaced: Unplaced) -> "SharedPools":
        pools = self._copy()
        pools.unplaced = unplaced
        return pools

    def resized(self, granted: int, *, refit: bool = True) -> "SharedPools":
        """Follows the grants. Members return to a pool that has grown, and leave one that has become too small."""
        if granted == self._granted:
            return self
        pools = self._copy()
        pools._granted = granted
        if refit and (resized := pools.resized_since(self)):
            for member, _ in self._displaced.values() if self._granted & ~granted else ():
                pools._refit(member)
            for pool in resized:
                if pool.outer:
                    pools._evict(pool)
        return pools

    def _nearest(self, member: PoolMember) -> SharedPool:
        """Its preferred pool or one around that. Failing those, any that it accepts, and in the end the machine."""
        around = [pool for pool in (member.preferred_pool, *member.preferred_pool.outer) if member.accepts(pool)]
        if fitting := next((pool for pool in around if self.has_room(pool, member)), None):
            return fitting
        elsewhere = self.roomiest(member)
        if around and self.size(around[-1]) and not (elsewhere and self.has_room(elsewhere, member)):
            return around[-1]
        return elsewhere or self.layout.machine

    def _copy(self) -> "SharedPools":
        pools = SharedPools.__new__(SharedPools)
        pools.layout, pools._granted, pools._displaced = self.layout, self._granted, self._displaced
        pools._loads, pools._members, pools.unplaced = self._loads.copy(), self._members.copy(), self.unplaced
        return pools

    # These change the object, so they are called only on a fresh copy.

    def _evict(self, pool: SharedPool) -> None:
        """First the members whose limit the pool no longer covers, then the newest until the requests fit."""
        size, present = self.size(pool), self._members[pool].values()
        if 0 < size >= self._loads[pool].requested and all(member.limit <= size for member in present):
            return
        newest_first = reversed(list(present))
        for member in sorted(newest_first, key=lambda each: each.limit <= size):
            if (member.request and self._loads[pool].requested > size) or not 0 < size >= member.limit:
                self._refit(member)

    def _refit(self, member: PoolMember) -> None:
        self._leave(member)
        self._join(member, self._nearest(member))

    def _join(self, member: PoolMember, pool: SharedPool) -> None:
        self._members[pool] = self._members[pool].set(member.id, member)
        self._tally(pool, member, 1)
        if pool is not member.preferred_pool:
            self._displaced = self._displaced.set(member.id, (member, pool))

    def _leave(self, member: PoolMember) -> None:
        pool = self.pool_of(member)
        if member.id in self._displaced:
            self._displaced = self._displaced.without(member.id)
        self._members[pool] = self._members[pool].without(member.id)
        self._tally(pool, member, -1)

    def _tally(self, pool: SharedPool, member: PoolMember, sign: int) -> None:
        request, limit, memory = sign * member.request, sign * (member.limit or member.request), sign * member.memory
        for each in (pool, *pool.outer):
            requested, cpu_limits, memory_limits = self._loads[each]
            self._loads[each] = PoolLoad(requested + request, cpu_limits + limit, memory_limits + memory)
