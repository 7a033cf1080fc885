"""Brings running containers in line: after Synchronize, a new configuration or hotplug, on a retry, and after drift.

A running container cannot be refused. One that cannot have what it is entitled to is degraded, and is placed again
whenever CPUs may have become free.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum, auto

from numapin.errors import StoreError
from numapin.manager.cache import Cache, ContainerEntry
from numapin.manager.events import EventRecorder
from numapin.manager.ports import EventKind
from numapin.manager.state import State
from numapin.manager.updates import Updates
from numapin.placement import Allocation, ContainerRequest, allocate, repair
from numapin.placement.adoption import adopt
from numapin.placement.allocate import eligible
from numapin.placement.claims import claims_of
from numapin.placement.eligibility import Pool
from numapin.placement.node import Unassign
from numapin.policy.affinity import RuleBook
from numapin.policy.ledger import ClaimGrant, ContainerGrant, Ledger
from numapin.policy.workloads import NO_QUOTA, Pinning
from numapin.topology.cpuset import format_cpulist


class _Turn(IntEnum):
    """The order of placing. CPUs stay where they are, and shared requests are known before any grant grows."""

    AGENT = auto()
    GRANTED = auto()
    ON_RESERVED = auto()
    """Before others that may want those CPUs, so that a restart does not swap the two."""
    SHARING = auto()
    GROWING = auto()
    UNGRANTED = auto()


class Reconciler:
    def __init__(self, state: State, cache: Cache, updates: Updates, events: EventRecorder) -> None:
        self._state = state
        self._cache = cache
        self._updates = updates
        self._events = events
        self._degraded: dict[str, None] = {}
        """Container ids, in the order in which they have waited."""

    def place(self, request: ContainerRequest) -> Allocation:
        """Decides, then applies. Raises Refusal, having changed nothing."""
        try:
            self._state.apply(allocation := allocate(self._state.node, request))
        except StoreError as error:
            self._state.apply(allocation := allocate(self._state.node, request._replace(store_error=str(error))))
        self._degraded.pop(request.container.id, None)
        if allocation.degraded:
            self._degraded[request.container.id] = None
        return allocation

    def remove(self, entry: ContainerEntry) -> None:
        """The container has stopped. Its grant stays, for when it restarts."""
        self._state.apply(Unassign(entry.owner))
        self._cache.remove_container(entry)
        self._updates.remove(entry.delivery)
        self._degraded.pop(entry.container.id, None)

    def end_grants(self, grants: Sequence[ContainerGrant]) -> None:
        if grants:
            self._state.apply(self._state.node.ledger.changed(remove=grants))
            self.retry(self.degraded())

    def degraded(self) -> list[ContainerEntry]:
        return [self._cache.containers[container_id] for container_id in self._degraded]

    def retry(self, entries: Iterable[ContainerEntry]) -> None:
        for entry in entries:
            before = entry.own_cpus
            after = self.place(self._cache.request(entry)).own_cpus
            if after != before:
                self._events.placed(entry, EventKind.LATE if after & ~before else EventKind.MOVED)

    def read_rules(self) -> None:
        pods = self._cache.pods.items()
        self._state.apply(RuleBook.of((pod.sandbox.namespace, uid, self._cache.read_rules(pod)) for uid, pod in pods))

    def adopt(self, requests: Sequence[ContainerRequest]) -> None:
        """Need not be stored: the containers have these CPUs either way, and would be adopted again."""
        cpusets = ((container_id, entry.last_sent.cpus) for container_id, entry in self._cache.containers.items())
        self._state.apply(adopt(self._state.node, requests, cpusets))

    def reconcile(self, *, newcomers: bool = False) -> None:
        """Places every container. `newcomers` come fresh from the runtime, which may have started some unpinned."""
        state, requests = self._state, [self._cache.request(entry) for entry in self._cache.containers.values()]
        self._degraded.clear()
        if state.node.offering and not state.node.ledger.has_pinned:
            state.apply(Ledger(has_pinned=True).changed(add=state.node.ledger))
        short = {uid: claim for uid, claim in state.node.ledger.claims.items() if claim.cpus & ~state.node.plan.usable}
        state.apply(repair.without_lost_cpus(state.node))
        self.adopt(requests)
        state.apply(repair.with_memory_in_use(state.node, requests))
        turns = sorted((self._turn(request, short), index) for index, request in enumerate(requests))
        for request in (requests[index] for turn, index in turns if turn < _Turn.GROWING):
            self._place_again(request, newcomers)
        for claim in short.values():
            state.apply(repair.regrown(state.node, claim))
        for request in (requests[index] for turn, index in turns if turn >= _Turn.GROWING):
            self._place_again(request, newcomers)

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
            self._updates.force_resend(entry.delivery)
            message = f"someone else gave it {' and '.join(changes)}; putting that back"
            self._events.record(EventKind.DRIFT, entry, message)

    def _place_again(self, request: ContainerRequest, is_newcomer: bool) -> None:
        entry, held = self._cache.containers[request.container.id], self._state.node.held_by(request.owner)
        own_cpus = self.place(request).own_cpus
        if request.is_agent:
            return  # it always starts before there is an agent, which needs no Event
        if is_newcomer and entry.desired.cpus and (not request.current.cpus or (own_cpus and not held.grant)):
            self._events.placed(entry, EventKind.LATE)
        elif held.allocation and own_cpus != held.allocation.own_cpus:
            self._events.placed(entry, EventKind.MOVED)

    def _turn(self, request: ContainerRequest, short_claims: dict[str, ClaimGrant]) -> _Turn:
        node = self._state.node
        if request.is_agent:
            return _Turn.AGENT
        if any(claim.uid in short_claims for claim in claims_of(node, request)):
            return _Turn.GROWING
        grant = node.ledger.containers.get(request.owner)
        if grant and grant.cpus.bit_count() >= request.resources.cpu_request // 1000:
            return _Turn.GRANTED
        if eligible(node, request).pool is Pool.EXCLUSIVE:
            return _Turn.GROWING if grant else _Turn.UNGRANTED
        return _Turn.ON_RESERVED if request.current.cpus == node.plan.reserved else _Turn.SHARING
