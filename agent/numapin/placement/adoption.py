"""Recognises the exclusive CPUs of running containers that the ledger does not know.

That happens after a lost store, and when numapin takes over from another manager. A cpuset is trusted because only the
host can set it. The variable NUMAPIN_CPUS can be forged, so it only ever picks a part of the cpuset.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from numapin.config.named_pools import NamedPool
from numapin.config.options import OFF
from numapin.config.plan import Plan
from numapin.model.ledger import ContainerGrant, Decision, InstanceGrant, InstanceId, Ledger
from numapin.model.reasons import Why
from numapin.model.workloads import NO_QUOTA, Constraints
from numapin.placement.allocate import eligible
from numapin.placement.capacity import kept_shared
from numapin.placement.claims import claims_of
from numapin.placement.eligibility import Pool, is_listed
from numapin.placement.exclusive import compromises, usable_cpus
from numapin.placement.grants import exceeds_pod, grant_for
from numapin.placement.model import ContainerRequest
from numapin.placement.named_pools.charges import isolation_of, size_for
from numapin.placement.named_pools.instances import instance_id, shaped_as, siblings_for
from numapin.placement.named_pools.members import cpu_request, member_grant
from numapin.placement.named_pools.pod_level import mistaken_grants
from numapin.placement.node import NodeState
from numapin.topology.cpuset import mask_of, members, union


class _Candidate(NamedTuple):
    cpuset: int
    size: int
    announced: int
    mixed: bool
    one_thread_per_core: bool
    may_use_isolated: bool


class _Group(NamedTuple):
    """Members of one instance that run on the same CPUs."""

    instance: InstanceId
    cpuset: int
    """0 for members that burst, since each of those may have other shared CPUs."""


def adopt(node: NodeState, requests: Sequence[ContainerRequest], cpusets: Iterable[tuple[str, int]]) -> Ledger:
    """The ledger with grants for those that run on CPUs of their own. `cpusets` has every container's, by id."""
    strangers = [each for each in requests if each.current.cpus and each.owner not in node.ledger.containers]
    strangers = [each for each in strangers if not each.container.guarded]  # the fallback may just be of the right size
    if node.mode.released or not strangers:
        return node.ledger
    candidates: dict[Hashable, _Candidate] = {
        each.container.id: candidate for each in strangers if (candidate := _candidate(node, each))
    }
    groups = _groups(node, strangers)
    considered = candidates.keys() | {each.container.id for _, group in groups.values() for each in group}
    candidates |= {key: _instance_candidate(node.plan, *group) for key, group in groups.items()}
    others = {cpus for container_id, cpus in cpusets if container_id not in considered}
    found = _own_cpus(node.plan, node.ledger.exclusive | kept_shared(node.plan, node.ledger), candidates, others)
    for key, (pool, group) in groups.items():
        if key in found and key.instance not in node.ledger.instances and not mistaken_grants(node, group[0]):
            node = _with_instance(node, key.instance, pool, group, found[key])
    siblings = kept_shared(node.plan, node.ledger)  # also those of the instances that were just adopted
    shared = union(others) & ~node.ledger.exclusive
    for request in sorted(strangers, key=_may_show_pods_request):
        cpus = found.get(request.container.id, 0)
        is_doubted = _may_show_pods_request(request) and _may_be_a_pool(node.plan, cpus, shared)
        if cpus & siblings or (is_doubted and exceeds_pod(node, request, ())):
            cpus = 0
        if cpus or not request.current.cpus & ~union(claim.usable for claim in claims_of(node, request)):
            node = node._replace(ledger=node.ledger.changed(add=[_grant(node, request, cpus)]))
    return node.ledger


def _may_show_pods_request(request: ContainerRequest) -> bool:
    """The runtime shows a pod-level request as a container's, whose shared CPUs may then just be of that size."""
    was_granted = request.container.announced_cpus & request.current.cpus or request.current.quota == NO_QUOTA
    return not was_granted and request.resources.cpu_request == request.pod_cpu_request


def _may_be_a_pool(plan: Plan, cpus: int, shared: int) -> bool:
    """A shared pool has all the shared CPUs of its NUMA nodes."""
    return bool(cpus & shared) or not plan.machine.cpus_of(plan.machine.nodes_of(cpus)) & plan.ordinary & shared


def _candidate(node: NodeState, request: ContainerRequest) -> _Candidate | None:
    is_member = request.named_pool and request.named_pool.per
    if is_member or eligible(node, request).pool is not Pool.EXCLUSIVE or claims_of(node, request):
        return None
    size, rest = divmod(request.resources.cpu_request, 1000)
    return _Candidate(
        cpuset=request.current.cpus,
        size=size,
        announced=request.container.announced_cpus,
        mixed=bool(rest),
        one_thread_per_core=request.options.one_thread_per_core,
        may_use_isolated=is_listed(request.sandbox.namespace, node.plan.config.isolated_namespaces),
    )


def _groups(
    node: NodeState, strangers: Sequence[ContainerRequest]
) -> Mapping[_Group, tuple[NamedPool, list[ContainerRequest]]]:
    """The members of named pools whose instances the ledger lacks."""
    groups: dict[_Group, tuple[NamedPool, list[ContainerRequest]]] = {}
    for request in strangers:
        if (pool := request.named_pool) and pool.per:
            instance = instance_id(pool, request.sandbox, request.container.name)
            if instance not in node.ledger.instances:
                key = _Group(instance, request.current.cpus if pool.burst == "none" else 0)
                groups.setdefault(key, (pool, []))[1].append(request)
    return groups


def _instance_candidate(plan: Plan, pool: NamedPool, group: Sequence[ContainerRequest]) -> _Candidate:
    first = group[0]
    size = size_for(plan, pool, first.options, sum(map(cpu_request, group)))
    cpuset = first.current.cpus
    for each in group:
        cpuset &= each.current.cpus
    # An earlier member's variable is outdated once the instance has been resized.
    announced = [each.container.announced_cpus for each in group if not each.container.announced_cpus & ~cpuset]
    is_open = isolation_of(plan, pool) != OFF or is_listed(first.sandbox.namespace, plan.config.isolated_namespaces)
    return _Candidate(
        cpuset=cpuset,
        size=size,
        announced=max((each for each in announced if each.bit_count() <= size), key=int.bit_count, default=0),
        mixed=pool.burst != "none",
        one_thread_per_core=siblings_for(pool, first.options) == "idle",
        may_use_isolated=is_open,
    )


def _with_instance(
    node: NodeState, its_id: InstanceId, pool: NamedPool, group: Sequence[ContainerRequest], cpus: int
) -> NodeState:
    """Unchanged if the pool could not have given these CPUs."""
    machine, options = node.plan.machine, group[0].options
    is_allowed = not cpus & ~(pool.cpus or cpus) and cpus.bit_count() <= (pool.max_cpus or cpus.bit_count())
    if pool.siblings == "shared":
        is_allowed &= usable_cpus(machine, cpus, Constraints(one_thread_per_core=True)) == cpus
        is_allowed &= not machine.with_siblings(cpus) & node.ledger.exclusive
    if not is_allowed:
        return node
    instance = InstanceGrant(
        its_id, (cpus,), siblings_for(pool, options), Decision(Why.ADOPTED(rule=Why.INSTANCE())), node.observing
    )
    node = node._replace(ledger=node.ledger.changed(add=[shaped_as(machine, instance, options)]))
    for request in group:
        grant = member_grant(node, request, None, instance, Decision(Why.ADOPTED(rule=eligible(node, request).rule)))
        node = node._replace(ledger=node.ledger.changed(add=[_with_its_memory(node, request, grant)]))
    return node


def _grant(node: NodeState, request: ContainerRequest, cpus: int) -> ContainerGrant:
    """`cpus` is 0 for a container that runs on its claims."""
    machine, options = node.plan.machine, request.options
    unmet = compromises(machine, cpus, options, spread=bool(options.spread))
    decision = Decision(Why.ADOPTED(rule=eligible(node, request).rule), tuple(unmet))
    grant = grant_for(node, request, None, (cpus,) if cpus else (), decision, cpus or request.current.cpus)
    return _with_its_memory(node, request, grant)


def _with_its_memory(node: NodeState, request: ContainerRequest, grant: ContainerGrant) -> ContainerGrant:
    """Adds the memory nodes that the container has. The cpuset of an unbound one says nothing about its pages."""
    everywhere = node.plan.machine.memory_nodes
    has = request.current.mems & everywhere
    if grant.unbound and has in (0, everywhere):
        return grant
    return replace(grant, mems=grant.mems | has, unbound=False)


def _own_cpus(
    plan: Plan, taken: int, candidates: Mapping[Hashable, _Candidate], other_cpusets: set[int]
) -> dict[Hashable, int]:
    """The CPUs of each candidate whose cpuset is right-sized and its own."""
    shared = union(other_cpusets)
    in_use = taken | plan.reserved | shared | union(candidate.cpuset for candidate in candidates.values())
    found = {}
    for name, candidate in candidates.items():
        cpus = _with_hidden_threads(plan, candidate, _own_part(candidate, shared), in_use)
        vouched = cpus & candidate.cpuset == candidate.announced
        open_to_it = plan.ordinary | (plan.isolated if candidate.may_use_isolated or vouched else 0)
        is_a_pool = candidate.cpuset in other_cpusets and not vouched
        if cpus.bit_count() == candidate.size and not cpus & (taken | ~open_to_it) and not is_a_pool:
            found[name] = cpus
    users = Counter(found.values())
    adopted = {}
    for name in sorted(found, key=lambda each: found[each] != candidates[each].announced):
        cpus = found[name]
        if not cpus & taken and (users[cpus] == 1 or cpus == candidates[name].announced):
            adopted[name] = cpus
            taken |= cpus
    return adopted


def _own_part(candidate: _Candidate, shared: int) -> int:
    if not candidate.mixed:
        return candidate.cpuset
    announced = candidate.announced
    is_current = announced.bit_count() == candidate.size or (announced and candidate.one_thread_per_core)
    return announced if is_current and not announced & ~candidate.cpuset else candidate.cpuset & ~shared


def _with_hidden_threads(plan: Plan, candidate: _Candidate, cpus: int, in_use: int) -> int:
    """With one thread per core, the threads that it owns besides are higher ones that nobody runs on."""
    if not candidate.one_thread_per_core or cpus.bit_count() >= candidate.size:
        return cpus
    higher = [
        other
        for cpu in members(cpus & plan.machine.online)
        for other in members(plan.machine.core_of[cpu])
        if other > cpu
    ]
    idle_first = sorted(higher, key=lambda cpu: in_use >> cpu & 1)
    return cpus | mask_of(idle_first[: candidate.size - cpus.bit_count()])
