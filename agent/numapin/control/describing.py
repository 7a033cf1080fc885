"""The manager's state as views, for a running agent and a simulated one alike."""

from collections import Counter
from collections.abc import Iterator, Mapping

from numapin.control.views import (
    CgroupSettings,
    ClaimView,
    ContainerView,
    InstanceView,
    Mode,
    NamedPoolView,
    Pools,
    Reasoning,
    ZoneView,
)
from numapin.manager.cache import ContainerEntry
from numapin.manager.manager import ResourceManager
from numapin.model.ledger import ClaimGrant, ContainerGrant, Decision, InstanceGrant, Ledger
from numapin.placement.eligibility import Pool
from numapin.placement.named_pools import spares


def mode_of(manager: ResourceManager) -> Mode:
    return "released" if manager.released else manager.plan.config.mode


def pending_updates(manager: ResourceManager) -> int:
    """There are none in observe mode, where what would change is never sent."""
    return sum(entry.pending for entry in manager.containers()) if manager.pinning_enabled else 0


def deferred_updates(manager: ResourceManager) -> int:
    return sum(entry.pending and entry.delivery.deferred for entry in manager.containers() if manager.pinning_enabled)


def pools_of(manager: ResourceManager) -> Pools:
    plan, exclusive = manager.plan, manager.ledger.exclusive
    return Pools(plan.reserved, plan.shared(exclusive), exclusive, plan.isolated & ~exclusive)


def zones_of(manager: ResourceManager, loads: Mapping[int, float]) -> tuple[ZoneView, ...]:
    booked: Counter[int] = Counter()
    for (node, _), amount in manager.ledger.booked.items():
        booked[node] += amount
    return tuple(ZoneView(node.id, booked[node.id], loads.get(node.id)) for node in manager.plan.machine.nodes)


def containers_of(manager: ResourceManager) -> tuple[ContainerView, ...]:
    running = [container_view(manager, entry) for entry in manager.containers()]
    stopped = [stopped_view(manager, grant) for grant in idle_grants(manager)]
    return tuple(sorted(running + stopped, key=lambda view: (view.namespace, view.pod, view.container)))


def idle_grants(manager: ResourceManager) -> Iterator[ContainerGrant]:
    """CPUs that are kept for a container which is between two runs."""
    running = {entry.owner for entry in manager.containers()}
    grants = manager.ledger.containers.items()
    return (grant for owner, grant in grants if (grant.cpus or grant.instance) and owner not in running)


def container_view(manager: ResourceManager, entry: ContainerEntry) -> ContainerView:
    grant, instance = manager.ledger.containers.get(entry.owner), entry.allocation.instance
    return ContainerView(
        namespace=entry.sandbox.namespace,
        pod=entry.sandbox.name,
        container=entry.container.name,
        pool=entry.pool.value,
        running=True,
        own_cpus=instance.cpus if instance else grant.cpus if grant else 0,
        claims=tuple(claim.name for claim in entry.allocation.claims),
        intended=CgroupSettings(*entry.desired),
        actual=CgroupSettings(*entry.delivery.effective),
        pending=entry.pending,
        reasoning=reasoning_of(manager.decision(entry)),
        deferred=manager.pinning_enabled and entry.delivery.deferred,
        named_pool=_named_pool_of(entry),
        instance=_serves(manager.ledger, instance) if instance else "",
    )


def stopped_view(manager: ResourceManager, grant: ContainerGrant) -> ContainerView:
    instance = manager.ledger.instance_of(grant)
    cpus = (instance or grant).cpus
    return ContainerView(
        namespace=grant.namespace,
        pod=grant.pod,
        container=grant.owner.container,
        pool=(Pool.ISOLATED if cpus & manager.plan.isolated else Pool.EXCLUSIVE).value,
        running=False,
        own_cpus=cpus,
        claims=(),
        intended=CgroupSettings(cpus, manager.plan.machine.memory_nodes if grant.unbound else grant.mems, 0),
        actual=None,
        pending=False,
        reasoning=reasoning_of(grant.decision),
        named_pool=instance.id.pool if instance else "",
        instance=_serves(manager.ledger, instance) if instance else "",
    )


def named_pools_of(manager: ResourceManager) -> tuple[NamedPoolView, ...]:
    node, configured = manager.node, manager.plan.named_pools.by_name
    instances: dict[str, list[InstanceView]] = {name: [] for name in configured}
    for instance in sorted(node.ledger.instances.values(), key=lambda each: each.cpus & -each.cpus):
        members = sorted(
            f"{each.namespace}/{each.pod}/{each.owner.container}" for each in node.ledger.members_of(instance.id)
        )
        view = InstanceView(
            _serves(node.ledger, instance), instance.cpus, tuple(members), reasoning_of(instance.decision)
        )
        instances.setdefault(instance.id.pool, []).append(view)
    running = Counter(map(_named_pool_of, manager.containers() if instances else ()))
    views = []
    for name, its_instances in instances.items():
        pool = configured.get(name)
        missing, shortfall = (spares.missing(node, pool), spares.shortfall(node, pool)) if pool else (0, None)
        views.append(
            NamedPoolView(name, bool(pool), running[name], tuple(its_instances), missing, str(shortfall or ""))
        )
    return tuple(views)


def _named_pool_of(entry: ContainerEntry) -> str:
    allocation = entry.allocation
    if allocation.instance:
        return allocation.instance.id.pool
    return allocation.request.named_pool.name if allocation.request.named_pool else ""


def _serves(ledger: Ledger, instance: InstanceGrant) -> str:
    _, per, key = instance.id
    if per in ("namespace", "label"):
        return f"the {per} {key}"
    if not (members := ledger.members_of(instance.id)):
        return "a member to come"
    pod = f"{members[0].namespace}/{members[0].pod}"
    return {"container": f"the container {pod}/{members[0].owner.container}", "pod": f"the pod {pod}"}.get(
        per, "the node"
    )


def claims_of(manager: ResourceManager) -> tuple[ClaimView, ...]:
    grants = sorted(manager.ledger.claims.values(), key=lambda grant: (grant.namespace, grant.name))
    holders = _holders(manager) if grants else {}
    return tuple(_claim_view(grant, holders.get((grant.namespace, grant.name), set())) for grant in grants)


def _claim_view(grant: ClaimGrant, pods: set[str]) -> ClaimView:
    return ClaimView(grant.namespace, grant.name, grant.cpus, tuple(sorted(pods)), reasoning_of(grant.decision))


def _holders(manager: ResourceManager) -> dict[tuple[str, str], set[str]]:
    """The pods of each claim. One whose image is still being pulled shows only in its Pod object."""
    holders: dict[tuple[str, str], set[str]] = {}
    for entry in manager.containers():
        for claim in entry.allocation.claims:
            holders.setdefault((claim.namespace, claim.name), set()).add(entry.sandbox.name)
    for pod in (manager.pods or {}).values():
        for use in (use for spec in pod.containers.values() for use in spec.claims if not pod.finished):
            holders.setdefault((pod.namespace, use.claim), set()).add(pod.name)
    return holders


def reasoning_of(decision: Decision) -> Reasoning:
    passed_over = {node: str(reason) for node, reason in decision.passed_over.items()}
    return Reasoning(str(decision.rule), tuple(map(str, decision.unmet)), passed_over)
