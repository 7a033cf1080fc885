"""Brings running containers in line: after Synchronize, a new configuration or hotplug, on a retry, and after drift.

A running container cannot be refused. One that cannot have what it is entitled to is degraded, and is placed again
whenever CPUs may have become free. So is one that numapin has failed on: an exception costs only its own pod.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice

from numapin.config.named_pools import POD_LEVEL
from numapin.config.options import Options
from numapin.errors import Refusal, StoreError
from numapin.manager.cache import Cache, ContainerEntry, PodEntry
from numapin.manager.events import EventRecorder
from numapin.manager.ports import EventKind
from numapin.manager.state import State
from numapin.manager.updates import Updates
from numapin.model.ledger import ContainerGrant, Ledger, Owner
from numapin.model.workloads import NO_QUOTA, Container, Pinning
from numapin.placement import Allocation, ContainerRequest, NodeState, Trigger, allocate, repair
from numapin.placement.adoption import adopt
from numapin.placement.affinity import PodRules, RuleBook
from numapin.placement.allocate import needs_resident
from numapin.placement.named_pools.members import could_grow
from numapin.placement.named_pools.spares import with_spares
from numapin.placement.node import EndPod, ExpectPod, Unassign
from numapin.placement.pods import Contender, allocate_by_priority, lacks_cpus, stopped_requests
from numapin.placement.reallocate import Faults, fall_back, reallocate
from numapin.problems import ProblemKind
from numapin.topology.cpuset import format_cpulist

log = logging.getLogger(__name__)

Resident = Callable[[Container], Mapping[int, int]]
"""Returns the bytes that a running container has on each NUMA node."""

REPLACEMENT_SECONDS = 30
"""For so long after a pod ends, its CPUs are kept from waiting pods of lower priority, as a replacement may come."""
_MOST_CONTENDERS = 8
_PLACED_AT_ONCE = 16


class Reconciler:
    def __init__(
        self,
        state: State,
        cache: Cache,
        updates: Updates,
        events: EventRecorder,
        resident: Resident,
        clock: Callable[[], float],
    ) -> None:
        self._state = state
        self._cache = cache
        self._updates = updates
        self._events = events
        self._resident = resident
        self._clock = clock
        self._degraded: dict[str, None] = {}
        """Container ids, in the order in which they have waited."""
        self.is_first_install = False
        """Until the first Synchronize is over. Containers that ran before numapin did are not late."""
        self._outdated: dict[str, None] = {}
        """The containers that have not been placed under the present rules."""
        self._ended: dict[str, tuple[float, Contender]] = {}
        """The pods that have lately given up CPUs, by uid, with the time."""
        self._pools = state.node.plan.config.pools
        """Those under which the pods' annotations were read."""

    def place(self, request: ContainerRequest) -> Allocation:
        """Decides, then applies. Raises Refusal, having changed nothing."""
        if request.trigger is not Trigger.CREATION:
            request = self._with_resident(request)
        try:
            return self._assign(self._decide(request))
        except StoreError as error:
            return self._assign(allocate(self._state.node, request._replace(store_error=str(error))))

    def fall_back(self, entry: ContainerEntry, error: Exception) -> None:
        """Gives a container that numapin has failed on the next best thing, until a retry succeeds."""
        self._assign(fall_back(self._state.node, _plain_request(entry), error))
        self._events.placed(entry)

    @contextmanager
    def handling(self, pod: PodEntry, entry: ContainerEntry | None = None) -> Iterator[None]:
        """An exception ends only this block. `entry` then gets the fallback, unless it has a place already."""
        try:
            yield
        except Exception as error:
            _log_fault(pod, error)
            if entry and not self._state.node.allocation_of(entry.owner):
                self.fall_back(entry, error)
            elif entry:
                self._degraded[entry.container.id] = None

    def request(self, entry: ContainerEntry, trigger: Trigger = Trigger.RECONCILE) -> ContainerRequest:
        if not entry.pod.is_read:
            self.read_pod(entry.pod)
        return self._cache.request(entry, trigger)

    def requests(self, *, dry_run: bool = False, but: Collection[str] = ()) -> tuple[list[ContainerRequest], Faults]:
        """Returns every container's request, and by id the exceptions that left some of them incomplete."""
        requests, faults = [], Faults()
        for entry in (each for name, each in self._cache.containers.items() if name not in but):
            try:
                request = self.request(entry)
                requests.append(request if dry_run else self._with_resident(request))
            except Exception as error:
                faults[entry.container.id] = error
                requests.append(_plain_request(entry))
        return requests, faults

    def read_pod(self, pod: PodEntry) -> None:
        rules, pod.is_read = self._cache.read_pod(pod), False
        self.set_rules(pod, rules)
        pod.is_read = True

    def set_rules(self, pod: PodEntry, rules: PodRules) -> None:
        book = self._state.node.rules
        if (changed := book.with_pod(pod.sandbox.namespace, pod.sandbox.uid, rules)) is not book:
            self._state.apply(changed)

    def remove(self, entry: ContainerEntry) -> None:
        """The container has stopped. Its grant stays, for when it restarts."""
        self._state.apply(Unassign(entry.owner, may_restart=True))
        self._cache.remove_container(entry)
        self._updates.remove(entry.delivery)
        self._degraded.pop(entry.container.id, None)

    def expect_restarts(self, pod: PodEntry) -> None:
        if (pod_object := self._cache.pod_object(pod)) and len(pod.containers) < len(pod_object.containers):
            with self.handling(pod):
                if requests := stopped_requests(self._state.node, pod_object, pod.sandbox, pod.containers):
                    self._state.apply(ExpectPod(pod_object, requests))

    def end_grants(self, grants: Sequence[ContainerGrant]) -> None:
        if grants:
            self._state.apply(self._state.node.ledger.changed(remove=grants))
            self.retry(self.degraded())

    def pod_ended(self, pod: PodEntry) -> None:
        self._state.apply(EndPod(pod.sandbox.uid))
        grants = self._state.node.ledger.of_pod(pod.sandbox.uid)
        if any(grant.cpus or grant.instance for grant in grants) and (pod_object := self._cache.pod_object(pod)):
            contender = Contender(pod_object, pod.sandbox.labels, pod.sandbox.annotations)
            self._ended[pod_object.uid] = self._clock(), contender
            if len(self._ended) > _MOST_CONTENDERS:
                del self._ended[next(iter(self._ended))]
        self.end_grants(grants)

    def degraded(self) -> list[ContainerEntry]:
        """Highest priority first."""
        entries = [self._cache.containers[container_id] for container_id in self._degraded]
        return sorted(entries, key=lambda each: -getattr(self._cache.pod_object(each.pod), "priority", 0))

    def retry(self, entries: Iterable[ContainerEntry]) -> None:
        before = self._state.node.ledger
        self._retry(entries)
        self.join_pods(before)

    def join_pods(self, before: Ledger) -> None:
        """Those that wait join the CPUs that their pod has got since `before`. No shared ones were left for them."""
        node = self._state.node
        if self._degraded and node.ledger.instances is not before.instances:
            new = {each.id.key for each in node.ledger.instances_changed_since(before) if each.id.pool == POD_LEVEL}
            self._retry(each for each in self.degraded() if each.sandbox.uid in new and not each.own_cpus)

    def _retry(self, entries: Iterable[ContainerEntry]) -> None:
        for entry in entries:
            with self.handling(entry.pod, entry):
                before = entry.own_cpus
                after = self.place(self.request(entry)).own_cpus
                if after != before:
                    self._events.placed(entry, EventKind.LATE if after & ~before else EventKind.MOVED)

    def read_pods(self) -> None:
        pools, rules = self._state.node.plan.config.pools, []
        pools_changed, self._pools = pools != self._pools, pools
        for uid, pod in self._cache.pods.items():
            with self.handling(pod):
                rules.append((pod.sandbox.namespace, uid, self._cache.read_pod(pod, pools_changed=pools_changed)))
        self._state.apply(RuleBook.of(rules))

    def adopt(self, requests: Sequence[ContainerRequest]) -> None:
        """Need not be stored: the containers have these CPUs either way, and would be adopted again."""
        cpusets = ((container_id, entry.last_sent.cpus) for container_id, entry in self._cache.containers.items())
        self._state.apply(adopt(self._state.node, requests, cpusets))

    def reconcile(self, *, newcomers: bool = False, later: Collection[str] = ()) -> None:
        """Places every container. `newcomers` come fresh from the runtime, which may have started some unpinned.

        Those with the ids in `later` have a place for now, and are left to `catch_up`.
        """
        requests, faults = self.requests(but=later)
        self._outdated |= dict.fromkeys(later)
        before = self._state.node
        try:
            self._state.apply(change := reallocate(before, requests, faults))
        except StoreError as error:
            requests = [request._replace(store_error=str(error)) for request in requests]
            self._state.apply(change := reallocate(before, requests, faults))
        for container_id, fault in faults.items():
            _log_fault(self._cache.containers[container_id].pod, fault)
        self._degraded = {each.request.container.id: None for each in change.allocations if each.degraded}
        for allocation in change.allocations:
            if not allocation.request.is_agent:  # it always starts before there is an agent, which needs no Event
                with self.handling(self._cache.pods[allocation.request.sandbox.uid]):
                    self._report(before, allocation, newcomers, change.adopted)
        self.join_pods(before.ledger)

    def follow_rules(self) -> None:
        """The system's containers come first. A rule can take them off the reserved CPUs, and grants must know."""
        system = self._state.node.pools.members(self._state.node.pools.layout.system)
        sharing = (name for name, each in self._cache.containers.items() if each.allocation.member)
        self._outdated = dict.fromkeys((*system, *sharing))

    def catch_up(self) -> bool:
        """Places the next few outdated containers. False if there was none."""
        due = list(islice(self._outdated, _PLACED_AT_ONCE))
        for container_id in due:
            del self._outdated[container_id]
        self.retry(filter(None, map(self._cache.containers.get, due)))
        return bool(due)

    def regrow(self) -> bool:
        """Whether a grant that had lost CPUs or given way could have some again, or a pool a spare that it lacked."""
        node = self._state.node
        if could := repair.regrown(node) is not node.ledger or with_spares(node) is not node.ledger or could_grow(node):
            self.reconcile()
        return could

    def relieve_memory(self, pressed: int) -> bool:
        """Whether any container got more memory nodes."""
        relieved = False
        for entry in self._cache.containers.values():
            before = entry.allocation
            if wider := repair.wider_memory(self._state.node, before, pressed):
                self._state.apply(wider)
                now, then = format_cpulist(wider.mems), format_cpulist(before.fixed.mems)
                message = f"memory widened to nodes {now}: {then} ran short of memory"
                self._events.record(EventKind.COMPROMISE, entry, message)
                relieved = True
        return relieved

    def undo_drift(self, entry: ContainerEntry, actual: Pinning) -> None:
        if self._state.node.observing:
            self._updates.overwritten(entry.delivery, actual)
            return
        desired = entry.desired
        changes = [
            f"{what} {format_cpulist(found)} instead of {format_cpulist(meant)}"
            for what, found, meant in (("CPUs", actual.cpus, desired.cpus), ("memory nodes", actual.mems, desired.mems))
            if found and meant and found != meant
        ]
        if desired.quota == NO_QUOTA and actual.quota > 0:
            changes.append("a CFS quota")
        if changes:
            self._updates.resend(entry.delivery)
            message = f"someone else gave it {' and '.join(changes)}; putting that back"
            self._events.record(EventKind.DRIFT, entry, message, ProblemKind.DRIFT)

    def _with_resident(self, request: ContainerRequest) -> ContainerRequest:
        """Reads where a running container's pages are, if its placement depends on that."""
        if not needs_resident(self._state.node, request):
            return request
        return request._replace(container=request.container._replace(resident=self._resident(request.container)))

    def _decide(self, request: ContainerRequest) -> Allocation:
        try:
            return allocate_by_priority(self._state.node, request, self._contenders)
        except Refusal:
            raise
        except Exception as error:
            allocation = allocate(self._state.node, request)  # if this succeeds, a contender caused the exception
            log.error("cannot leave CPUs for a pod of higher priority", exc_info=error)
            return allocation

    def _assign(self, allocation: Allocation) -> Allocation:
        """Returns the allocation as it stands, since a member's instance may have given way at once."""
        self._state.apply(allocation)
        if allocation.instance:
            allocation = self._state.node.allocation_of(allocation.request.owner) or allocation
        if allocation.degraded or self._degraded:
            self._degraded.pop(container_id := allocation.request.container.id, None)
            self._degraded |= {container_id: None} if allocation.degraded else {}
        return allocation

    def _report(self, before: NodeState, allocation: Allocation, is_newcomer: bool, adopted: Collection[Owner]) -> None:
        request, own_cpus, kind = allocation.request, allocation.own_cpus, None
        if is_newcomer and not request.current.cpus:
            kind = EventKind.LATE if own_cpus or allocation.member or allocation.fixed.cpus else None
        elif is_newcomer:
            is_new = own_cpus and request.owner not in before.ledger.containers
            kind = EventKind.LATE if is_new and request.owner not in adopted else None
        elif earlier := before.allocation_of(request.owner):
            if own_cpus != earlier.own_cpus:
                kind = EventKind.MOVED
            elif own_cpus and set(allocation.decision.unmet) - set(earlier.decision.unmet):
                kind = EventKind.COMPROMISE
        if kind is EventKind.LATE and self.is_first_install:
            kind = EventKind.PLACED
        if kind:
            self._events.placed(self._cache.containers[request.container.id], kind)

    def _contenders(self, request: ContainerRequest) -> list[Contender]:
        """The pods of higher priority that are bound here and lack their CPUs, or whose replacement may soon be."""
        if request.pod_object is None:
            return []
        cache, node, priority = self._cache, self._state.node, request.pod_object.priority
        found: list[Contender] = []
        higher = [pod for pod in (cache.pod_objects or {}).values() if pod.priority > priority]
        for pod in sorted(higher, key=lambda each: -each.priority):
            if len(found) == _MOST_CONTENDERS:
                break
            sandbox = entry.sandbox if (entry := cache.pods.get(pod.uid)) else None
            if lacks_cpus(node, pod, sandbox):
                found.append(Contender(pod, sandbox.labels if sandbox else {}, sandbox.annotations if sandbox else {}))
        # A pod that has just been bound does not wait for one that may never come.
        has_waited = (
            request.container.id in self._degraded or request.container.name in cache.pods[request.sandbox.uid].refusals
        )
        if has_waited:
            since = self._clock() - REPLACEMENT_SECONDS
            found += (each for when, each in self._ended.values() if when > since and each.pod.priority > priority)
        return sorted(found, key=lambda each: -each.pod.priority)[:_MOST_CONTENDERS]


def _plain_request(entry: ContainerEntry) -> ContainerRequest:
    return ContainerRequest(entry.sandbox, entry.container, Options(), current=entry.last_sent, quota=entry.quota)


def _log_fault(pod: PodEntry, error: Exception) -> None:
    """Logs only a pod's first exception, since each retry may repeat it."""
    if not pod.has_failed:
        pod.has_failed = True
        log.error("cannot handle a pod", exc_info=error, extra={"pod": f"{pod.sandbox.namespace}/{pod.sandbox.name}"})
