"""The manager's state as views, for a running agent and a simulated one alike."""

from collections import Counter
from collections.abc import Iterator, Mapping

from numapin.app.views import ClaimView, ContainerView, Mode, Pools, Reasoning, Settings, ZoneView
from numapin.manager.cache import ContainerEntry
from numapin.manager.manager import ResourceManager
from numapin.placement.eligibility import Pool
from numapin.policy.ledger import ClaimGrant, ContainerGrant, Decision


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
    return (grant for owner, grant in manager.ledger.containers.items() if grant.cpus and owner not in running)


def container_view(manager: ResourceManager, entry: ContainerEntry) -> ContainerView:
    grant = manager.ledger.containers.get(entry.owner)
    return ContainerView(
        namespace=entry.sandbox.namespace,
        pod=entry.sandbox.name,
        container=entry.container.name,
        pool=entry.pool.value,
        running=True,
        own_cpus=grant.cpus if grant else 0,
        claims=tuple(claim.name for claim in entry.allocation.claims),
        intended=Settings(*entry.desired),
        actual=Settings(*entry.delivery.effective),
        pending=entry.pending,
        reasoning=reasoning_of(manager.decision(entry)),
        deferred=manager.pinning_enabled and entry.delivery.deferred,
    )


def stopped_view(manager: ResourceManager, grant: ContainerGrant) -> ContainerView:
    return ContainerView(
        namespace=grant.namespace,
        pod=grant.pod,
        container=grant.owner.container,
        pool=(Pool.ISOLATED if grant.cpus & manager.plan.isolated else Pool.EXCLUSIVE).value,
        running=False,
        own_cpus=grant.cpus,
        claims=(),
        intended=Settings(grant.cpus, grant.mems, 0),
        actual=None,
        pending=False,
        reasoning=reasoning_of(grant.decision),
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
