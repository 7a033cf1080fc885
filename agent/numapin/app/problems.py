"""The one list of what is wrong on the node. `status`, `doctor`, the gauge numapin_problems and its alerts show it.

To report a new bad state, add its kind to KINDS and to docs/troubleshooting.md, and yield it from a finder below. A
failing check of /readyz is listed without that. The finders run on the loop at every scrape, so they read no file.
"""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from numapin.app.journal import Entry
from numapin.app.monitor.drift import CONFINED
from numapin.app.parts import Parts
from numapin.app.views import Problem, Severity
from numapin.host.kubelet import UNKNOWN_RESERVATION_FIX
from numapin.manager.cache import ContainerEntry
from numapin.manager.isolation import Way
from numapin.manager.manager import ResourceManager
from numapin.manager.ports import EventKind, PartitionState
from numapin.placement.eligibility import Pool
from numapin.policy.capacity import headroom
from numapin.tuning.driver import ProblemKind
from numapin.tuning.pod_quotas import PodQuotas

RECENT_SECONDS = 300
"""How long an event that leaves no state behind counts as a problem. The kubelet retries more often than this."""


class Kind(NamedTuple):
    severity: Severity
    fix: str = ""
    """Empty where the message includes it."""


KINDS = {
    "released": Kind("critical", "delete the agent's pod to pin again, or finish the uninstall"),
    "refused": Kind("warning", "make room or relax the requirement; the kubelet retries"),
    "waiting": Kind("warning", "make room; numapin then places it again"),
    "starved": Kind(
        "warning", "move pods to other nodes, and see whether `numapin doctor` agrees with the reservation"
    ),
    "not-restarted": Kind("warning"),
    "boot-guard": Kind(
        "warning",
        "after a reboot, containers start unpinned and those with exclusive CPUs are restarted; see docs/guard.md",
    ),
    "drift": Kind("warning", "`numapin doctor` looks for another program that sets cpusets"),
    "confined": Kind(
        "warning", "widen the cpuset of the kubepods cgroup, or restart the kubelet if CPUs were added after its start"
    ),
    "updates": Kind("warning"),
    "not-applied": Kind("warning"),
    "devices": Kind("warning"),
    "topology": Kind("warning"),
    "reservation": Kind("warning", UNKNOWN_RESERVATION_FIX),
    "pod-resources": Kind("warning", "give the agent a writable --state-dir with a short path"),
    "monitor": Kind("warning", "the agent's log has the details"),
    "partition": Kind("warning", "see docs/isolation.md"),
    "host-setting": Kind("warning"),
    "not-restored": Kind("warning"),
    "returning-interrupts": Kind("warning"),
    "late": Kind("info", "restart such a container if it sizes or pins its threads when it starts"),
    "throttled": Kind("info", "`numapin explain` shows the quota"),
    "annotations": Kind("info", "`numapin explain` lists a pod's"),
    "no-partitions": Kind("info", "see docs/isolation.md"),
    "pod-quota": Kind("info"),
    "outside-a-pod": Kind("info"),
    "not-mounted": Kind("info"),
    "unmovable-interrupts": Kind("info", "`numapin doctor` gives the boot argument that helps"),
}

_Found = Iterator[tuple[str, Sequence[str]]]
"""Kinds, each with a sentence for every case of it."""


def problems_of(parts: Parts) -> list[Problem]:
    """One for each kind that the node has, the gravest first."""
    problems = [
        Problem(check.name, "critical" if check.is_vital else "warning", check.trouble)
        for check in parts.checks()
        if check.trouble and check.name not in KINDS
    ]
    for finder in (_of_agent, _of_host, _of_partitions, _of_workloads):
        for name, cases in finder(parts):
            if cases:
                message = cases[0] + (f" (and {len(cases) - 1} more)" if len(cases) > 1 else "")
                problems.append(Problem(name, KINDS[name].severity, message, KINDS[name].fix, len(cases)))
    return sorted(problems, key=lambda problem: ("critical", "warning", "info").index(problem.severity))


def _of_agent(parts: Parts) -> _Found:
    if parts.manager.released:
        yield "released", ["the node has been released, so the agent pins nothing"]
    elif trouble := parts.update_trouble():
        yield "updates" if parts.manager.own_container_id else "outside-a-pod", [trouble]
    if trouble := parts.late_start_trouble():
        yield "not-restarted", [trouble]
    if parts.guard_installer and (problem := parts.guard_installer.problem):
        yield "boot-guard", [problem]
    if trouble := parts.devices_trouble():
        yield "devices", [trouble]
    if trouble := parts.reservation_trouble():
        yield "reservation", [trouble]
    if trouble := parts.pod_resources_trouble():
        yield "pod-resources", [trouble]
    if trouble := parts.topology_trouble():
        yield "topology", [f"the agent keeps the last known topology: {trouble}"]
    yield "monitor", [f"{part} failed: {error}" for part, error in parts.monitor.failures.items()]


def _of_host(parts: Parts) -> _Found:
    found = parts.tuning.problems
    of_kind = {kind: [each for each in found if each.kind is kind] for kind in ProblemKind}
    failed = of_kind[ProblemKind.FAILED]
    yield "host-setting", [each.message for each in failed if not each.by_design]
    yield "pod-quota", [each.message for each in failed if each.by_design and each.driver == PodQuotas.name]
    yield "not-mounted", [each.message for each in failed if each.by_design and each.driver != PodQuotas.name]
    yield "not-restored", [each.message for each in of_kind[ProblemKind.NOT_RESTORED]]
    yield "returning-interrupts", [each.message for each in of_kind[ProblemKind.RETURNING]]
    yield "unmovable-interrupts", [each.message for each in of_kind[ProblemKind.UNMOVABLE]]


def _of_partitions(parts: Parts) -> _Found:
    manager, isolation = parts.manager, parts.isolation
    if not manager.pinning_enabled or manager.plan.config.isolation.partitions == "off":
        return
    fallback = f"the host's processes may use exclusive CPUs: {isolation.cause}"
    if isolation.way is Way.UPDATES:
        yield "partition", [f"{fallback}; set the chart's isolation.enabled"]
    elif isolation.way is Way.CGROUPS:
        yield "no-partitions", [fallback]  # `auto` allows for a kernel without them
    else:
        found = ((entry, isolation.partition(entry.container.id)) for entry in manager.containers())
        failed = ((entry, each.cause) for entry, each in found if each and each.state is PartitionState.FAILED)
        yield "partition", [f"the host's processes may use the CPUs of {_name(entry)}: {why}" for entry, why in failed]


def _of_workloads(parts: Parts) -> _Found:
    manager = parts.manager
    if not manager.pinning_enabled:
        return
    placed = [(entry, entry.allocation) for entry in manager.containers()]
    yield "refused", list(_refusals(parts))
    yield "waiting", [f"{_name(entry)}: {_shortfall(entry)}" for entry, allocation in placed if allocation.degraded]
    if cause := _starvation(manager):
        system = manager.node.pools.members(manager.node.pools.layout.system)  # they are meant to use reserved CPUs
        shared = (entry for entry, allocation in placed if allocation.pool is Pool.SHARED)
        yield "starved", [f"{_name(entry)} {cause}" for entry in shared if entry.container.id not in system]
    late = (entry for entry, allocation in placed if allocation.own_cpus and _started_unpinned(entry))
    yield "late", [f"{_name(entry)} started before it had CPUs of its own" for entry in late]
    for kind, form, by_id in (("confined", "{} {}", parts.confined()), ("not-applied", "{}: {}", parts.not_applied())):
        cases = ((manager.container(container_id), what) for container_id, what in by_id.items())
        yield kind, [form.format(_name(entry), what) for entry, what in cases if entry]
    drifted = (entry for entry in _recent(parts, EventKind.DRIFT) if not entry.notice.message.endswith(CONFINED))
    yield "drift", list(map(_describe, drifted))
    yield "throttled", list(_throttled(parts))
    mistyped = ((pod.sandbox, pod.complaints[0]) for pod in manager.pod_entries() if pod.complaints)
    yield "annotations", [f"{pod.namespace}/{pod.name}: {complaint}" for pod, complaint in mistyped]


def _starvation(manager: ResourceManager) -> str | None:
    """Shared containers may use the part of the reserved CPUs that the kubelet hands out, so that is no problem."""
    plan, granted = manager.plan, manager.ledger.exclusive
    if not (plan.shared(granted) or plan.shared_on_reserved):
        return "runs on the reserved CPUs, since no shared CPU is left"
    if (spare := headroom(plan, granted, manager.node.pools.requests)) < 0:
        return f"may get less than its request, since shared containers request {-spare}m more than there is"
    return None


def _refusals(parts: Parts) -> Iterator[str]:
    """Of containers that have not been created since. Those of claims and resizes show only in the journal."""
    manager = parts.manager
    for pod in manager.pod_entries():
        for name, why in pod.refusals.items():
            yield f"{pod.sandbox.namespace}/{pod.sandbox.name}/{name}: {why}"
    for entry in _recent(parts, EventKind.REFUSED):
        event = entry.notice
        if event.subject == "ResourceClaim":
            if event.uid not in manager.ledger.claims:
                yield f"the claim {_describe(entry)}"
        elif event.message.startswith("cannot be resized") and _is_last_word(parts, entry):
            yield _describe(entry)


def _is_last_word(parts: Parts, refusal: Entry) -> bool:
    """The container still runs, and has not been placed since."""
    owner = refusal.notice.uid, refusal.notice.container
    later = (each for each in parts.journal if (each.notice.uid, each.notice.container) == owner)
    return list(later)[-1] is refusal and any(entry.owner == owner for entry in parts.manager.containers())


def _throttled(parts: Parts) -> Iterator[str]:
    for group, tally in parts.monitor.noise.tallies.items():
        recent = tally.recent
        if recent.throttled_seconds and (entry := parts.manager.container(min(group.containers).id)):
            lost = f"{recent.throttled_seconds:.2f} s in the last {recent.seconds:.0f} s"
            yield f"{_name(entry)} was throttled on its own CPUs for {lost}"


def _started_unpinned(entry: ContainerEntry) -> bool:
    """It was running when the agent first saw it, and lacks NUMAPIN_CPUS. That still shows after the agent restarts."""
    return entry.container.started and not entry.container.announced_cpus


def _shortfall(entry: ContainerEntry) -> str:
    decision = entry.allocation.decision
    return str(decision.unmet[0] if decision.unmet else decision.rule)


def _recent(parts: Parts, kind: EventKind) -> Iterator[Entry]:
    since = time.time() - RECENT_SECONDS
    return (entry for entry in parts.journal if entry.notice.kind is kind and entry.last_time > since)


def _describe(entry: Entry) -> str:
    event = entry.notice
    return f"{'/'.join(filter(None, (event.namespace, event.name, event.container)))}: {event.message}"


def _name(entry: ContainerEntry) -> str:
    return f"{entry.sandbox.namespace}/{entry.sandbox.name}/{entry.container.name}"
