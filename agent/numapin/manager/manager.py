"""The one place where state changes.

No method awaits, so none needs a lock. Each decides, stores, notes the containers to update and calls
`update_node_resources`, in that order. One that raises Refusal has changed nothing.
"""

import logging
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from numapin.errors import Refusal
from numapin.manager import lifecycle, moving, settings, upkeep
from numapin.manager.books import Books, Locate
from numapin.manager.ports import Event, EventKind, ExclusiveContainer, Publisher, Snapshot, Store
from numapin.manager.review import review_some
from numapin.manager.roster import ContainerEntry, PodEntry
from numapin.manager.telling import decision_of
from numapin.manager.updates import Batch
from numapin.policy.affinity import Advice
from numapin.policy.claims import grant_claim
from numapin.policy.config import Config
from numapin.policy.ledger import ClaimGrant, Decision, Ledger
from numapin.policy.plan import Plan
from numapin.policy.steering import EVERY_NODE
from numapin.policy.workloads import Claim, Container, Pinning, Pod, Resources, Sandbox
from numapin.topology.machine import Machine

log = logging.getLogger(__name__)


class Adjustment(NamedTuple):
    """For a container that is being created."""

    pinning: Pinning
    own_cpus: int


class ResourceManager:
    def __init__(
        self,
        plan: Plan,
        ledger: Ledger,
        store: Store,
        publisher: Publisher,
        notify: Callable[[Event], None],
        own_pod_uid: str = "",
        clock: Callable[[], float] = time.monotonic,
        locate: Locate = lambda _name: None,
    ) -> None:
        self._books = Books(plan, ledger, store, notify, own_pod_uid, locate)
        self._publisher = publisher
        self._clock = clock
        self._refresh_failed = False
        self.version = 0
        self.on_pending: Callable[[], None] = lambda: None
        """Called when updates wait for a reply to carry them."""
        self.on_sandbox: Callable[[], None] = lambda: None

    def update_node_resources(self) -> None:
        """Ends every change: has all that the node publishes refreshed, and the pending updates delivered."""
        books = self._books
        if not (books.synchronized or books.released):
            return
        self.version += 1
        offering = not (books.released or books.observing)
        exclusive = [
            ExclusiveContainer(each.sandbox, each.container, each.options, fixed, each.pool == "mixed", each.quota)
            for each in self.containers()
            if offering and each.own_cpus and (fixed := each.placement.fixed)
        ]
        snapshot = Snapshot(
            self.version, books.plan, books.ledger, books.pod_objects, books.pools.requests, offering, exclusive
        )
        try:
            self._publisher.publish(snapshot)
            self._refresh_failed = False
        except Exception:
            log.exception("cannot queue the node's reports; trying again")
            self._refresh_failed = True
        if self.has_pending:
            self.on_pending()

    # The runtime

    def synchronize(self, sandboxes: Iterable[Sandbox], containers: Iterable[Container]) -> None:
        lifecycle.synchronize(self._books, list(sandboxes), list(containers))
        self.update_node_resources()

    def sandbox_started(self, sandbox: Sandbox) -> None:
        lifecycle.enter_sandbox(self._books, sandbox)
        self.on_sandbox()
        self.update_node_resources()

    def sandbox_stopped(self, sandbox_id: str) -> None:
        lifecycle.leave_sandbox(self._books, sandbox_id)
        self.update_node_resources()

    def container_created(self, sandbox: Sandbox, container: Container) -> Adjustment:
        entry = lifecycle.create(self._books, sandbox, container, self._clock())
        self.update_node_resources()
        return Adjustment(entry.desired, entry.own_cpus)

    def container_found(self, sandbox: Sandbox, container: Container) -> None:
        """A container that both Synchronize and its creation missed."""
        lifecycle.find(self._books, sandbox, container)
        self.update_node_resources()

    def container_progressed(self, container_id: str, started: bool) -> bool:
        """False for an unknown container."""
        entry = self._books.roster.containers.get(container_id)
        if entry is None:
            return False
        entry.unconfirmed_since, entry.carried = None, ()
        if started:
            self._books.updates.started(entry)
        self.update_node_resources()
        return True

    def container_resized(self, container_id: str, resources: Resources, requested: Pinning) -> None:
        if entry := self._books.roster.containers.get(container_id):
            lifecycle.resize(self._books, entry, resources, requested)
            self.update_node_resources()

    def container_stopped(self, container_id: str) -> None:
        """Also for its removal, as the stop may have been missed."""
        lifecycle.stop(self._books, container_id)
        self.update_node_resources()

    def take_updates(self, created: str = "") -> Batch:
        """From now on they count as sent. `created` is the container whose creation's reply is to carry them."""
        containers = self._books.roster.containers
        batch = self._books.updates.take(containers) if self.has_pending else []
        if created:
            containers[created].carried = batch
        return batch

    def updates_settled(self, batch: Batch, applied: bool) -> None:
        self._books.updates.settle(self._books.roster.containers, batch, applied)

    # The kubelet

    def claim_allocated(self, claim: Claim) -> ClaimGrant:
        """A claim that is prepared already gets what it has."""
        books = self._books
        try:
            grant = books.ledger.claims.get(claim.uid) or self._grant(claim)
        except Refusal as refusal:
            notice = Event(EventKind.REFUSED, str(refusal), claim.namespace, claim.name, claim.uid)
            books.notify(notice._replace(subject="ResourceClaim"))
            raise
        self.update_node_resources()
        return grant

    def claim_released(self, uid: str) -> None:
        """Raises StoreError: the kubelet asks only until it succeeds, so an unstored release would be lost for good."""
        books = self._books
        if grant := books.ledger.claims.get(uid):
            books.commit(books.ledger.changed(remove=[grant]), promised=True)
            users = [entry for entry in self.containers() if grant in entry.placement.claims]
            review_some(books, [*users, *books.owed.values()])
        self.update_node_resources()

    def devices_located(self, nodes: Mapping[tuple[str, str, str], int]) -> None:
        """By namespace, pod and container."""
        self._books.device_nodes = nodes

    def _grant(self, claim: Claim) -> ClaimGrant:
        books = self._books
        if not books.synchronized:
            raise Refusal("numapin has not heard from the container runtime yet; see its /readyz")
        if books.released or books.observing:
            state = "has released this node" if books.released else "is in observe mode"
            raise Refusal(f"numapin {state}, and grants no CPUs")
        grant = grant_claim(books.plan, books.ledger, claim, books.pools.requests, secrets.token_hex(16))
        books.promise(books.ledger.changed(add=[grant]))
        return grant

    # The API server

    def expect_pods(self) -> None:
        """There is an API server, so what only a Pod object can settle may wait for one."""
        self._books.expects_pod_objects = True

    def pods_listed(self, pods: Iterable[Pod]) -> None:
        listed = {pod.uid: pod for pod in pods}
        lifecycle.read_pod_objects(self._books, listed, changed=listed.values())
        self.update_node_resources()

    def pod_changed(self, pod: Pod) -> None:
        known = self._books.pod_objects or {}
        if known.get(pod.uid) != pod:
            lifecycle.read_pod_objects(self._books, {**known, pod.uid: pod}, changed=[pod])
            self.update_node_resources()

    def pod_deleted(self, uid: str) -> None:
        """Releases nothing: a force-deleted pod still runs."""
        if self._books.pod_objects and uid in self._books.pod_objects:
            self._books.pod_objects = {other: pod for other, pod in self._books.pod_objects.items() if other != uid}
            self.update_node_resources()

    # The operator

    def reconfigure(self, config: Config) -> None:
        """Raises InputError for a configuration that does not suit the machine or would evict a grant."""
        settings.reconfigure(self._books, config)
        self.update_node_resources()

    def machine_changed(self, machine: Machine) -> None:
        settings.change_machine(self._books, machine)
        self.update_node_resources()

    def release(self) -> None:
        """Ends every grant and unpins every container, until the agent restarts."""
        settings.release(self._books)
        self.update_node_resources()

    # The monitor

    def store_all(self) -> None:
        """For the start. If the store fails, `tick` tries again."""
        self._books.store_all()

    def tick(self) -> None:
        """Call every few seconds."""
        if upkeep.catch_up(self._books, self._clock()) or self._refresh_failed:
            self.update_node_resources()

    def load_observed(self, loads: Mapping[int, tuple[float, int]]) -> None:
        """By node: cores in use, and bytes of ordinary memory that cannot be reclaimed."""
        self._books.measured = self._books.pools.measured = loads

    def memory_pressed(self, nodes: int) -> None:
        if upkeep.relieve_memory(self._books, nodes):
            self.update_node_resources()

    def drift_seen(self, container_id: str, actual: Pinning) -> None:
        if entry := self._books.roster.containers.get(container_id):
            upkeep.undo_drift(self._books, entry, actual)
            self.update_node_resources()

    def move_targets(self, container_id: str, among: int = EVERY_NODE) -> int:
        """The nodes that have room for the container; 0 if it is not to be moved. Rules are not applied."""
        entry = self._books.roster.containers.get(container_id)
        return moving.targets(self._books, entry, among) if entry else 0

    def move(self, container_ids: Sequence[str], node: int) -> None:
        """All of them or none."""
        containers = self._books.roster.containers
        if not containers.keys() >= set(container_ids):
            raise Refusal("a container has stopped")
        moving.move(self._books, [containers[name] for name in container_ids], node)
        self.update_node_resources()

    # Views, which are not to be changed through

    @property
    def plan(self) -> Plan:
        return self._books.plan

    @property
    def ledger(self) -> Ledger:
        return self._books.ledger

    @property
    def pods(self) -> Mapping[str, Pod] | None:
        return self._books.pod_objects

    @property
    def device_nodes(self) -> Mapping[tuple[str, str, str], int]:
        return self._books.device_nodes

    @property
    def synchronized(self) -> bool:
        return self._books.synchronized

    @property
    def released(self) -> bool:
        return self._books.released

    @property
    def pinning_enabled(self) -> bool:
        return not self._books.observing

    @property
    def has_pending(self) -> bool:
        return bool(self._books.updates) and not self._books.observing

    @property
    def own_container_id(self) -> str | None:
        pod = self._books.roster.pods.get(self._books.own_pod_uid)
        return next((entry.container.id for entry in pod.containers.values()), None) if pod else None

    def containers(self) -> Collection[ContainerEntry]:
        return self._books.roster.containers.values()

    def container(self, container_id: str) -> ContainerEntry | None:
        return self._books.roster.containers.get(container_id)

    def pod_entries(self) -> Collection[PodEntry]:
        return self._books.roster.pods.values()

    def idle_pods(self) -> list[Sandbox]:
        """Those with no container that has not stopped."""
        return [pod.sandbox for pod in self.pod_entries() if not pod.containers]

    def sandbox(self, sandbox_id: str) -> Sandbox | None:
        pod = self._books.roster.by_sandbox.get(sandbox_id)
        return pod.sandbox if pod and pod.sandbox.id == sandbox_id else None

    def decision(self, entry: ContainerEntry) -> Decision:
        return decision_of(self._books, entry)

    def advice(self, pod_uid: str) -> Advice | None:
        return self._books.advice(pod_uid)

    def fallback_pinning(self) -> Pinning:
        """The whole shared pool, for a container whose placement failed by a fault of numapin's."""
        return Pinning() if self.released else self._books.pools.machine.pinning
