"""Whether a container can have the host settings that its annotations ask for. `tuning` makes them after the reply."""

from collections.abc import Iterator

from numapin.config.options import HostSetting
from numapin.model.guarantees import Level
from numapin.model.reasons import Reason, Refused, Why
from numapin.placement.eligibility import Pool, is_listed
from numapin.placement.model import Allocation, Trigger
from numapin.placement.node import NodeState
from numapin.placement.process_settings import REAL_TIME, lacking_policies


def checked_host_settings(node: NodeState, allocation: Allocation) -> Allocation:
    """Notes what it will lack. Raises Refused if that is required, and the container has not been created yet."""
    unmet = []
    for reason, is_required in _lacking(node, allocation):
        if is_required and allocation.request.trigger is Trigger.CREATION:
            raise Refused(reason)
        unmet.append(reason)
    return allocation._replace(decision=allocation.decision.noting(*unmet))


def checked_real_time(allocation: Allocation) -> Allocation:
    """Real-time processes would starve others on shared CPUs. Raises Refused for a resize that takes them there."""
    request = allocation.request
    if REAL_TIME not in request.container.created_with or (allocation.own_cpus and not allocation.member):
        return allocation
    if request.trigger is Trigger.RESIZE:
        raise Refused(Why.REAL_TIME_ON_SHARED())
    return allocation._replace(decision=allocation.decision.noting(Why.REAL_TIME_ON_SHARED()))


def _lacking(node: NodeState, allocation: Allocation) -> Iterator[tuple[Reason, bool]]:
    request, isolation = allocation.request, node.plan.config.isolation
    options, namespace = request.options, request.sandbox.namespace
    all_required = options.tuning is Level.REQUIRE
    yield from ((reason, all_required) for reason in lacking_policies(node, allocation))
    if not (asked := options.host_settings):
        return
    if isolation.interrupts == "away" and not options.irq_affinity and not is_listed(namespace, isolation.namespaces):
        asked = [each for each in asked if each is not HostSetting.INTERRUPTS]  # the node does that anyway
    if not allocation.own_cpus:
        yield Why.SETTINGS_NEED_EXCLUSIVE(settings=options.host_settings), False
        return
    if asked and not is_listed(namespace, isolation.namespaces):
        what = "to set " + ", ".join(asked)
        yield Why.NAMESPACE_NOT_LISTED(namespace=namespace, what=what, key="isolation.namespaces"), all_required
        return
    causes = dict(request.host_obstacles)
    if cause := _why_no_partition(node, allocation):
        causes[HostSetting.LOAD_BALANCING] = cause
    if options.resume_latency_error:
        causes[HostSetting.RESUME_LATENCY] = options.resume_latency_error
    required = {
        HostSetting.RESUME_LATENCY: options.resume_latency_required,
        HostSetting.GOVERNOR: options.governor_required,
    }
    for setting in asked:
        if setting in causes:
            yield Why.CANNOT_SET(setting=setting, cause=causes[setting]), all_required or required.get(setting, False)
    if options.interrupts == "housekeeping":
        yield Why.NO_HOUSEKEEPING_VARIABLE(), False


def _why_no_partition(node: NodeState, allocation: Allocation) -> str:
    instance, owner = allocation.instance, allocation.request.owner
    if node.plan.config.isolation.partitions == "off":
        return "it needs isolation.partitions: auto"
    if instance is None:
        return "it needs a request of whole CPUs" if allocation.pool is Pool.MIXED else ""
    if allocation.member:
        return f"it needs burst: none in the pool {instance.id.pool}"
    others = (each.owner for each in node.ledger.members_of(instance.id) if each.owner != owner)
    return (
        f"other members of the pool {instance.id.pool} run on its CPUs" if any(map(node.allocation_of, others)) else ""
    )
