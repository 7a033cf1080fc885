"""Puts what has happened into words, as Events for the owners of pods and claims."""

from collections.abc import Callable

from numapin.config.annotations import MOST_COMPLAINTS
from numapin.manager.cache import Cache, ContainerEntry, PodEntry
from numapin.manager.ports import Event, EventKind
from numapin.manager.state import State
from numapin.model.workloads import Claim
from numapin.placement.eligibility import Pool
from numapin.placement.pools import SharedPools
from numapin.placement.shared import limit_above_cpuset
from numapin.problems import ProblemKind
from numapin.text import quoted, suggestion
from numapin.topology.cpuset import format_cpulist

_OPENINGS = {EventKind.LATE: "started without its CPUs, and now has ", EventKind.MOVED: "moved to "}
_STARVED = "runs on the reserved CPUs, since no shared CPU is left"


class EventRecorder:
    def __init__(self, state: State, cache: Cache, notify: Callable[[Event], None]) -> None:
        self._state = state
        self._cache = cache
        self._notify = notify

    def record(self, kind: EventKind, entry: ContainerEntry, message: str, problem: ProblemKind | None = None) -> None:
        """A node that pins nothing has nothing to report."""
        if self._state.node.offering:
            pod = entry.sandbox
            self._notify(Event(kind, message, pod.namespace, pod.name, pod.uid, entry.container.name, problem=problem))

    def placed(self, entry: ContainerEntry, kind: EventKind = EventKind.PLACED) -> None:
        """An ordinary shared container gets no Event."""
        allocation = entry.allocation
        unmet, pools = tuple(map(str, allocation.decision.unmet)), self._state.node.pools
        if shortfall := limit_above_cpuset(pools, allocation.member):
            entry.told_of_limit = True
            unmet += (str(shortfall),)
        if _is_starved(pools) and allocation.member and pools.pool_of(allocation.member) is pools.layout.machine:
            unmet += (_STARVED,)
        if kind is EventKind.PLACED and unmet:
            kind = EventKind.COMPROMISE
        elif kind is EventKind.PLACED and not allocation.own_cpus:
            return
        cpus, mems, _ = entry.desired
        message = f"{_OPENINGS.get(kind, '')}{allocation.pool} CPUs {format_cpulist(cpus)}"
        if allocation.pool is Pool.MIXED:
            message += f", of which {format_cpulist(allocation.own_cpus)} its own"
        if allocation.instance:
            message += f" in the pool {allocation.instance.id.pool}"
        if mems:
            message += f", memory nodes {format_cpulist(mems)}"
        self.record(kind, entry, "; ".join((message, *unmet)))

    def pools_resized(self, before: SharedPools) -> None:
        """Tells the shared containers that grants have left worse off."""
        pools, entries = self._state.node.pools, self._cache.containers
        for member in pools.moved_since(before):
            if not member.accepts(pools.pool_of(member)) and member.id in entries:
                message = "has left the NUMA nodes that it requires, since grants took all their shared CPUs"
                self.record(EventKind.COMPROMISE, entries[member.id], message)
        if _is_starved(pools) and not _is_starved(before):
            for starved in filter(None, map(entries.get, pools.members(pools.layout.machine))):
                self.record(EventKind.COMPROMISE, starved, _STARVED)
        for pool in pools.resized_since(before):
            size = pools.size(pool)
            for member in [each for each in pools.members(pool).values() if each.limit > size]:
                entry = entries.get(member.id)
                if entry and not entry.told_of_limit and (shortfall := limit_above_cpuset(pools, member)):
                    entry.told_of_limit = True
                    self.record(EventKind.COMPROMISE, entry, str(shortfall))

    def claim_refused(self, claim: Claim, message: str) -> None:
        names = claim.namespace, claim.name, claim.uid
        self._notify(Event(EventKind.REFUSED, message, *names, subject="ResourceClaim", problem=ProblemKind.REFUSED))

    def complain(self, pod: PodEntry) -> None:
        for complaint in pod.complaints:
            self._mistyped(pod, complaint)

    def check_container_names(self, pod: PodEntry) -> None:
        """Complains about annotations for containers that the Pod object does not have."""
        if pod.options.by_container and (pod_object := self._cache.pod_object(pod)):
            for name in sorted(pod.options.by_container.keys() - pod_object.containers.keys())[:MOST_COMPLAINTS]:
                complaint = f"annotations name a container {quoted(name)}; {suggestion(name, pod_object.containers)}"
                pod.complaints += (complaint,)
                self._mistyped(pod, complaint)

    def _mistyped(self, pod: PodEntry, complaint: str) -> None:
        self._notify(Event(EventKind.MISTYPED, complaint, pod.sandbox.namespace, pod.sandbox.name, pod.sandbox.uid))


def _is_starved(pools: SharedPools) -> bool:
    """No shared CPU is left, and no part of the reserved CPUs is meant for shared containers."""
    return not (pools.size(pools.layout.machine) or pools.layout.plan.shared_on_reserved)
