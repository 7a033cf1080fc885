"""Which instance a container belongs on, how large an instance is, and how it and its members follow each other."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count

from numapin.config.named_pools import BY_LABEL, NamedPool
from numapin.config.options import OFF, Isolation, Options
from numapin.config.plan import Plan
from numapin.model.ledger import ContainerGrant, Decision, InstanceGrant, InstanceId, Ledger
from numapin.model.reasons import ABOUT_SHAPE, Refused, Why
from numapin.model.workloads import Constraints, Level, Sandbox
from numapin.placement.choice import drop_newest
from numapin.placement.eligibility import Pool
from numapin.placement.exclusive import compromises, required, shrink, usable_cpus
from numapin.placement.model import Allocation
from numapin.placement.pools import PoolLayout, PoolMember
from numapin.topology.machine import Machine

_ONE_THREAD = Constraints(one_thread_per_core=True)


def instance_id(pool: NamedPool, sandbox: Sandbox, container: str) -> InstanceId:
    """A pod that lacks the pool's label gets an instance of its own."""
    per = pool.per or ""
    if per == "container":
        return InstanceId(pool.name, per, f"{sandbox.uid}/{container}")
    if per in ("namespace", "node"):
        return InstanceId(pool.name, per, sandbox.namespace if per == "namespace" else "")
    if per.startswith(BY_LABEL) and (label := per.removeprefix(BY_LABEL)) in sandbox.labels:
        return InstanceId(pool.name, "label", f"{sandbox.namespace}/{label}={sandbox.labels[label]}")
    return InstanceId(pool.name, "pod", sandbox.uid)


def spare_ids(ledger: Ledger, pool: NamedPool) -> Iterator[InstanceId]:
    ids = (InstanceId(pool.name, "spare", str(number)) for number in count(1))
    return (each for each in ids if each not in ledger.instances)


def instances_of(ledger: Ledger, pool: NamedPool) -> list[InstanceGrant]:
    return [instance for instance in ledger.instances.values() if instance.id.pool == pool.name]


def pool_of(plan: Plan, instance: InstanceId) -> NamedPool | None:
    """None once the pool is removed. So it is after a change of `per` that alters whether members share their CPUs."""
    pool = plan.named_pools.by_name.get(instance.pool)
    if pool is None or pool.per is None:
        return None
    return pool if instance.is_spare or instance.is_for_one_container != pool.has_shared_instances else None


def requested(ledger: Ledger, instance: InstanceId) -> int:
    return sum(member.request for member in ledger.members_of(instance))


def size_for(plan: Plan, pool: NamedPool, options: Options, millicores: int) -> int:
    """Requests are rounded up to CPUs, or to cores where whole cores are required."""
    size = max(pool.min_cpus, -(-millicores // 1000))
    if pool.siblings != "shared" and required(size, options, plan.config).whole_cores:
        return size + -size % max(threads for threads, _ in plan.machine.core_classes)
    return size


def siblings_for(pool: NamedPool, options: Options) -> str:
    return "idle" if pool.siblings == "own" and options.one_thread_per_core else pool.siblings


def isolation_of(plan: Plan, pool: NamedPool) -> Isolation:
    """A pool that asks for isolated CPUs, or lists no others, opens them to its namespaces."""
    if pool.cpus and pool.cpus & plan.isolated and not pool.cpus & plan.ordinary:
        return Level.REQUIRE
    return pool.options.isolated or OFF


def running_cpus(machine: Machine, instance: InstanceGrant) -> int:
    return usable_cpus(machine, instance.cpus, _ONE_THREAD) if instance.siblings == "idle" else instance.cpus


def shaped_as(machine: Machine, instance: InstanceGrant, options: Options) -> InstanceGrant:
    """With new notes on the shape of its CPUs, after those have changed without a search."""
    view = machine.one_thread_per_core(instance.cpus) if instance.siblings == "shared" else machine
    shape = compromises(view, instance.cpus, options, spread=bool(options.spread))
    others = [note for note in instance.decision.unmet if note.kind not in ABOUT_SHAPE and note not in shape]
    return replace(instance, decision=replace(instance.decision, unmet=(*others, *shape)))


def shrunk(plan: Plan, instance: InstanceGrant, size: int, options: Options) -> InstanceGrant:
    """It gives back its newest CPUs. It keeps them where whole cores are required and none add up to the size."""
    if instance.cpus.bit_count() <= size:
        return instance
    try:
        if instance.siblings == "shared":
            portions = drop_newest(plan.machine, instance.portions, size)
        else:
            portions = shrink(plan, instance.portions, size, options)
    except Refused:
        return instance
    return shaped_as(plan.machine, replace(instance, portions=portions, cpus_before=0), options)


def suits_as_spare(plan: Plan, pool: NamedPool, instance: InstanceGrant) -> bool:
    """Whether the pool could have made this instance for `keep`."""
    cpus, isolated = instance.cpus, isolation_of(plan, pool)
    kinds = (0 if isolated is Level.REQUIRE else plan.ordinary) | (0 if isolated == OFF else plan.isolated)
    return (
        cpus.bit_count() == size_for(plan, pool, pool.options, 0)
        and instance.siblings == siblings_for(pool, pool.options)
        and not cpus & ~(kinds & (pool.cpus or kinds))
    )


def settled(plan: Plan, ledger: Ledger, left: Iterable[InstanceId]) -> Ledger:
    """Each instance that members have `left` shrinks to fit the others. An empty one ends, or becomes a spare."""
    for instance in filter(None, map(ledger.instances.get, dict.fromkeys(left))):
        pool, after = pool_of(plan, instance.id), None
        if ledger.members_of(instance.id):
            after = _for_its_members(plan, ledger, pool, instance) if pool else instance
        elif pool and pool.keep and len(instances_of(ledger, pool)) <= pool.keep:
            after = _as_spare(plan, ledger, pool, instance)
        if after is not instance:
            ledger = ledger.changed(remove=[instance], add=[after] if after else [])
    return ledger


def instances_left(before: Ledger, after: Ledger) -> list[InstanceId]:
    """Those that have lost a member."""
    gone = before.containers.keys() - after.containers.keys()
    return sorted(filter(None, (before.containers[owner].instance for owner in gone)))


def _for_its_members(plan: Plan, ledger: Ledger, pool: NamedPool, instance: InstanceGrant) -> InstanceGrant:
    size = size_for(plan, pool, pool.options, requested(ledger, instance.id))
    if instance.cpus_before.bit_count() > size:  # it has no use for all the CPUs that went offline
        instance = replace(instance, cpus_before=0)
    return shrunk(plan, instance, size, pool.options)


def _as_spare(plan: Plan, ledger: Ledger, pool: NamedPool, instance: InstanceGrant) -> InstanceGrant | None:
    spare = replace(instance, id=next(spare_ids(ledger, pool)), decision=Decision(Why.SPARE()), cpus_before=0)
    spare = shrunk(plan, spare, size_for(plan, pool, pool.options, 0), pool.options)
    return shaped_as(plan.machine, spare, pool.options) if suits_as_spare(plan, pool, spare) else None


def with_local_memory(machine: Machine, grant: ContainerGrant, options: Options, cpus: int) -> ContainerGrant:
    """An instance may have grown onto another NUMA node since the member's memory nodes were chosen."""
    nodes = machine.nodes_of(cpus) & machine.memory_nodes
    if not nodes & ~grant.mems or options.memory_types or options.memory_nodes:
        return grant
    return replace(grant, mems=grant.mems | nodes)


def on_instance(layout: PoolLayout, allocation: Allocation, instance: InstanceGrant) -> Allocation:
    """The allocation with the CPUs that the instance has now, and with that instance's compromises."""
    plan, request, grant, decision = layout.plan, allocation.request, allocation.grant, allocation.decision
    assert grant, "every member has a grant"
    cpus = running_cpus(plan.machine, instance)
    grant = with_local_memory(plan.machine, grant, request.options, cpus)
    mems = plan.machine.memory_nodes if grant.unbound else grant.mems
    fixed = allocation.fixed._replace(cpus=cpus, mems=allocation.fixed.mems and mems)
    outdated = allocation.instance.decision.unmet if allocation.instance else ()
    unmet = (*instance.decision.unmet, *(note for note in decision.unmet if note not in outdated))
    pool, member = Pool.ISOLATED if cpus & plan.isolated else Pool.EXCLUSIVE, None
    if request.named_pool and (burst := request.named_pool.burst) != "none":
        nodes = plan.machine.nodes_of(cpus) if burst == "numa" else layout.machine.nodes
        around = next(each for each in layout.narrowest_first if not nodes & ~each.nodes)
        # Its own CPUs cover its request, so it asks nothing of the shared ones.
        pool, member = Pool.MIXED, PoolMember(request.container.id, 0, 0, 0, around, fixed)
    decision = Decision(decision.rule, unmet, instance.decision.passed_over)
    return allocation._replace(pool=pool, decision=decision, fixed=fixed, member=member, grant=grant, instance=instance)
