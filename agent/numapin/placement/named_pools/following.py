"""What a member has, given its instance. Members follow when another one makes the instance grow or shrink."""

from dataclasses import replace

from numapin.config.options import Options
from numapin.model.ledger import ContainerGrant, Decision, InstanceGrant
from numapin.placement.eligibility import Pool
from numapin.placement.model import Allocation
from numapin.placement.named_pools.instances import running_cpus
from numapin.placement.pools import PoolLayout, PoolMember
from numapin.topology.machine import Machine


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
