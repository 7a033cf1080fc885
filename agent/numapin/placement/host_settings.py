"""Whether a container can have the host settings that its annotations ask for. `tuning` makes them after the reply."""

from collections.abc import Iterator

from numapin.placement.eligibility import Pool, is_listed
from numapin.placement.model import Allocation, Trigger
from numapin.placement.node import NodeState
from numapin.policy.guarantees import Level
from numapin.policy.options import HostSetting
from numapin.policy.reasons import Reason, Refused, Why


def checked_host_settings(node: NodeState, allocation: Allocation) -> Allocation:
    """Notes what it will lack. Raises Refused if that is required, and the container has not been created yet."""
    unmet = []
    for reason, is_required in _lacking(node, allocation):
        if is_required and allocation.request.trigger is Trigger.CREATION:
            raise Refused(reason)
        unmet.append(reason)
    return allocation._replace(decision=allocation.decision.noting(*unmet))


def _lacking(node: NodeState, allocation: Allocation) -> Iterator[tuple[Reason, bool]]:
    request, isolation = allocation.request, node.plan.config.isolation
    options, namespace = request.options, request.sandbox.namespace
    all_required = options.tuning is Level.REQUIRE
    asked = options.host_settings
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
    if isolation.partitions == "off":
        causes[HostSetting.LOAD_BALANCING] = "it needs isolation.partitions: auto"
    elif allocation.pool is Pool.MIXED:
        causes[HostSetting.LOAD_BALANCING] = "it needs a request of whole CPUs"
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
