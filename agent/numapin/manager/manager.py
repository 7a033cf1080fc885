"""The handlers of all that happens on the node.

No handler awaits, so none needs a lock. Each asks `placement`, applies the answer and calls `update_node_resources`, in
that order. One that raises Refusal has changed no allocation.

A grant belongs to a pod's uid and a container's name, so it outlives the container. It ends with the pod's current
sandbox, or when the Pod object shows that the container will not run again. The runtime's events come late, twice or
never, so all of them are keyed by id, and one for a superseded id is ignored.
"""

import logging
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from numapin.config.keys import Config
from numapin.config.options import HostSetting
from numapin.config.plan import Plan, make_plan
from numapin.errors import Refusal, StoreError
from numapin.manager.cache import Cache, ContainerEntry, DeviceNodes, HugepageLimits, Locate, Obstacles, PodEntry
from numapin.manager.cpusets import Cpusets
from numapin.manager.events import EventRecorder
from numapin.manager.isolation import Isolation
from numapin.manager.ports import Event, EventKind, GuardTable, Publisher, Snapshot, Store
from numapin.manager.reconcile import Reconciler, Resident
from numapin.manager.state import State
from numapin.manager.updates import Batch, Pushing, Updates, UpdatesView
from numapin.model.layered import LayeredMap
from numapin.model.ledger import ClaimGrant, ContainerGrant, Decision, Ledger, Owner
from numapin.model.workloads import Claim, Container, Pinning, Pod, Resources, Role, Sandbox
from numapin.placement import NodeState, Refused, Trigger, Why, allocate, allocate_claim
from numapin.placement.affinity import Advice, PodRules
from numapin.placement.allocate import is_outdated
from numapin.placement.capacity import EXTENDED_RESOURCES
from numapin.placement.carrying import Carried, to_carry
from numapin.placement.hints import EVERY_NODE
from numapin.placement.host_settings import ProcessSettings, process_settings
from numapin.placement.inventory import Inventory
from numapin.placement.loans import Loan
from numapin.placement.moves import movable_from
from numapin.placement.node import Measured, NewRules, OtherPool, Reallocation, Unassign, UnassignAll
from numapin.placement.plain import plain_pinning
from numapin.placement.pools import SharedPool
from numapin.placement.reallocate import replan
from numapin.placement.shared import present_decision
from numapin.problems import ProblemKind
from numapin.topology.cpuset import format_cpulist, members
from numapin.topology.machine import Machine

log = logging.getLogger(__name__)

CREATION_TIMEOUT = 600
"""Seconds. CRI-O sends no event after a failed creation."""


class Adjustment(NamedTuple):
    """For a container that is being created."""

    pinning: Pinning
    own_cpus: int
    own_mems: int
    partition: str
    """The type of cpuset partition that it is to be, if any."""
    settings: ProcessSettings | None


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
        resident: Resident = attrgetter("resident"),
        obstacles: Obstacles = lambda _options, _cpu: {},
        guard: GuardTable | None = None,
        cpusets: Cpusets | None = None,
        hugepage_limits: HugepageLimits = lambda _cgroup, _sizes: {},
    ) -> None:
        """Without `cpusets`, only the runtime's updates keep containers off exclusive CPUs."""
        self._updates = Updates(clock)
        self._updates.set_online(plan.machine.online)
        node = NodeState.of(plan, ledger)
        self._state: State = State(node, store, guard, self._updates, lambda before: self._events.pools_resized(before))
        self._cache = Cache(self._state, own_pod_uid, locate, obstacles, hugepage_limits)
        self._events: EventRecorder = EventRecorder(self._state, self._cache, notify)
        self._reconciler = Reconciler(self._state, self._cache, self._updates, self._events, resident, clock)
        self._isolation = cpusets and Isolation(self._state, self._cache, self._updates, self._events, cpusets, clock)
        self._publisher = publisher
        self._clock = clock
        self._refresh_failed = False
        self._found: list[Container] = []
        self._listed_pods = LayeredMap[str, Pod]()
        self._device_changes = 0
        self.version = 0

    def update_node_resources(self) -> None:
        """Ends every change. Makes the cgroup writes that a reply must wait for, and publishes a snapshot.

        All else follows from that snapshot: the guard's table, host settings, reports, and the pushing of updates.
        """
        node = self.node
        if not (node.mode.synchronized or node.mode.released):
            return
        self.version += 1
        if self._isolation:
            self._isolation.follow()
        else:
            self._updates.sort(node.ledger.exclusive)
        snapshot, self._found = self.snapshot(), []
        try:
            self._publisher.publish(snapshot)
            self._refresh_failed = False
        except Exception:
            log.exception("cannot queue the node's reports; trying again")
            self._refresh_failed = True

    def snapshot(self) -> Snapshot:
        """Returns the node as it is now. Unlike those that are published, this is there before Synchronize too."""
        node, updates = self._state.node, self._updates
        pending = () if node.observing else updates.pending
        pods, found = self._cache.pod_objects, tuple(self._found)
        return Snapshot(self.version, node, pods, updates.partitions, pending, found, self._device_changes)

    # The runtime

    def runtime_connected(self, name: str, dropped: Mapping[HostSetting, str] | None = None) -> None:
        """`dropped` has the settings that this runtime would ignore, each with the cause."""
        self._cache.dropped_by_runtime = dropped or {}
        self._cache.on_crio = name.lower() == "cri-o"

    def plain_pinning(self, sandbox_id: str, name: str, request: int) -> Pinning | None:
        """Foretells `container_created` for a plain container without a cpuset. Then no update comes with it."""
        pod = self._cache.by_sandbox.get(sandbox_id)
        if not (pod and pod.is_read and pod.sandbox.id == sandbox_id) or self._updates:
            return None
        pod_object = self._cache.pod_object(pod)
        if pod.sandbox.uid == self._cache.own_pod_uid or (pod_object and pod_object.own_resources):
            return None
        return plain_pinning(self._state.node, pod.sandbox, name, request)

    def container_created(self, sandbox: Sandbox, container: Container) -> Adjustment:
        pod = self._enter_sandbox(sandbox)
        pod.sandbox = sandbox  # Synchronize cannot tell an empty new sandbox from a stopped one, but this does
        self._updates.start_ended(sandbox.id)
        self._remove_predecessors(pod, container.name)
        entry = self._cache.new_entry(pod, container)
        request, before = self._cache.request(entry, Trigger.CREATION), self.ledger
        if self.node.observing:
            self._reconciler.adopt([request])
        try:
            allocation = self._reconciler.place(request)
        except Refusal as refusal:
            pod.refusals[container.name] = str(refusal)
            self._events.record(EventKind.REFUSED, entry, str(refusal))
            raise
        pod.refusals.pop(container.name, None)
        entry.unconfirmed_since = self._clock()
        self._cache.add_container(entry)
        self._updates.created(entry.delivery, self.node.pinning_of(allocation), answered=self.pinning_enabled)
        self._events.placed(entry)
        if allocation.instance:
            self._reconciler.join_pods(before)
        self.update_node_resources()
        settings = None
        if self.pinning_enabled:
            self._updates.answer(entry.delivery)
            if allocation.request.options.asks_for_tuning:
                settings = process_settings(self.node, allocation)
                entry.container = entry.container._replace(created_with=settings.names)
        partition = self._updates.partitions.get(container.id, "")
        return Adjustment(entry.desired, allocation.own_cpus, allocation.own_mems, partition, settings)

    def creation_failed(self, sandbox: Sandbox, container: Container, error: Exception, *, starts: bool) -> Pinning:
        """Clears up after an exception in `container_created`. A container that still `starts` gets the fallback."""
        pod = self._cache.by_sandbox.get(sandbox.id) or self._cache.add_pod(sandbox)
        if entry := pod.containers.get(container.name):
            self._reconciler.remove(entry)
        self._state.apply(Unassign(Owner(sandbox.uid, container.name), may_restart=True))
        if not starts:
            return Pinning()
        entry = self._cache.new_entry(pod, container)
        entry.unconfirmed_since = self._clock()
        self._cache.add_container(entry)
        self._updates.created(entry.delivery, Pinning(), answered=False)
        self._reconciler.fall_back(entry, error)
        if self.pinning_enabled:
            self._updates.answer(entry.delivery)
        return entry.desired

    def container_found(self, sandbox: Sandbox, container: Container) -> None:
        """A container that both Synchronize and its creation missed."""
        pod = self._cache.by_sandbox.get(sandbox.id) or self._cache.add_pod(sandbox)
        is_outdated = container.id in self._cache.stopped_ids or pod.sandbox.id != sandbox.id
        if container.name not in pod.containers and not is_outdated:
            entry = self._add_running(pod, container)
            with self._reconciler.handling(pod, entry):
                self._enter_sandbox(sandbox)
                self._reconciler.adopt([request := self._cache.request(entry)])
                self._reconciler.place(request)
                if entry.pending:
                    self._events.placed(entry, EventKind.LATE)
        self.update_node_resources()

    def container_progressed(self, container_id: str, started: bool) -> bool:
        """False for an unknown container."""
        entry = self._cache.containers.get(container_id)
        if entry is None:
            return False
        entry.unconfirmed_since = None
        self._updates.confirm(entry.delivery)
        if started:
            self._updates.start(entry.delivery)
            self.update_node_resources()
        return True

    def container_starting(self, container_id: str) -> None:
        """The runtime has built the cgroup, and the workload waits for the reply. Raises Refusal."""
        if self._isolation and (missing := self._isolation.missing_at_start(container_id)):
            self.update_node_resources()
            self._isolation.refuse_if_required(missing)

    def container_resized(self, container_id: str, resources: Resources, requested: Pinning) -> None:
        """The runtime is about to apply `requested`, unless the reply has an update for this container."""
        entry = self._cache.containers.get(container_id)
        if entry is None:
            return
        before = entry.own_cpus, entry.desired.mems
        self._resize(entry, resources, requested.quota if requested.quota > 0 else entry.quota)
        known = 0, entry.last_sent.cpus, entry.container.current.cpus, entry.desired.cpus
        if entry.desired.cpus and requested.cpus not in known:
            cpus = format_cpulist(requested.cpus)
            message = f"asked by someone else to run on CPUs {cpus}; is the kubelet's CPU manager on?"
            self._events.record(EventKind.DRIFT, entry, message, ProblemKind.DRIFT)
        self._updates.overwritten(entry.delivery, entry.last_sent.updated(requested))
        if entry.own_cpus and self.pinning_enabled:
            self._updates.resend(entry.delivery)  # an earlier resize may have failed after its answer
        if (entry.own_cpus, entry.desired.mems) != before:
            self._events.placed(entry)
            self._reconciler.retry(other for other in self._reconciler.degraded() if other is not entry)
        self.update_node_resources()

    def container_stopped(self, container_id: str) -> None:
        """Also for its removal, as the stop may have been missed."""
        self._cache.note_stopped(container_id)
        if entry := self._cache.containers.get(container_id):
            self._reconciler.remove(entry)
            grant = self.ledger.containers.get(entry.owner)
            if grant and self._is_over(grant):
                self._reconciler.end_grants([grant])
            elif grant:
                self._reconciler.retry(_degraded_in(entry.pod))
            self.update_node_resources()

    def sandbox_started(self, sandbox: Sandbox) -> None:
        self._device_changes += _may_have_devices(self._cache.pod_object(self._enter_sandbox(sandbox)))
        self._updates.start_began(sandbox.id)
        self.update_node_resources()

    def sandbox_stopped(self, sandbox_id: str) -> None:
        self._updates.start_ended(sandbox_id)
        if pod := self._cache.by_sandbox.get(sandbox_id):
            is_current = pod.sandbox.id == sandbox_id
            for entry in list(pod.containers.values()):
                if is_current or entry.container.sandbox_id == sandbox_id:
                    self._reconciler.remove(entry)
            if is_current:
                self._cache.remove_pod(pod)
                self._reconciler.set_rules(pod, PodRules())
                self._reconciler.pod_ended(pod)
            self.update_node_resources()

    def synchronize(self, sandboxes: Iterable[Sandbox], containers: Iterable[Container]) -> None:
        """The runtime lists stopped sandboxes too, but no exited container: only an absent pod loses its grants."""
        cache, listed = self._cache, sorted(containers, key=lambda each: each.started)
        known_sandboxes, known_containers = cache.by_sandbox, cache.containers
        busy = {container.sandbox_id for container in listed}
        current = {pod.sandbox.id for pod in cache.pods.values()}
        granted = {grant.sandbox_id for grant in self.ledger.containers.values()}
        cache.clear()
        self._updates.clear()
        if self._isolation:
            self._isolation.runtime_listed()
        self._state.apply(UnassignAll(), self.node.mode._replace(synchronized=True))
        # A pod's last sandbox to be added is its current one.
        for sandbox in sorted(sandboxes, key=lambda each: (each.id in busy, each.id in current, each.id in granted)):
            cache.add_pod(sandbox)
        self._reconciler.read_pods()
        for pod in cache.pods.values():
            if pod.sandbox.id not in known_sandboxes:
                with self._reconciler.handling(pod):
                    self._events.complain(pod)
        for container in listed:
            if owner := cache.by_sandbox.get(container.sandbox_id):
                entry = self._add_running(owner, container)
                if before := known_containers.get(container.id):
                    entry.quota = entry.quota or before.quota
        if over := [grant for grant in self.ledger.containers.values() if self._is_over(grant)]:
            self._state.apply(self.ledger.changed(remove=over))
        for pod in cache.pods.values():
            self._reconciler.expect_restarts(pod)
        self._reconciler.reconcile(newcomers=True)
        self._reconciler.is_first_install = False
        self.update_node_resources()

    # The delivery of updates

    def take_updates(self, created: str = "", deferred: int | None = None, *, unsolicited: bool = False) -> Batch:
        """Returns updates that count as sent from now on. See `Updates.take`."""
        return self._updates.take(created, deferred, unsolicited=unsolicited) if self.has_pending else []

    def take_own_update(self, container_id: str) -> Batch:
        entry = self._cache.containers.get(container_id)
        return self._updates.take_own(entry.delivery) if entry and self.pinning_enabled else []

    def push_ended(self, applied: bool) -> None:
        """The runtime has answered the call that carried unsolicited updates, or a container's own."""
        self._updates.push_ended(applied)

    def updates_settled(self, batch: Batch, applied: bool) -> None:
        self._updates.settle(batch, applied)

    def reply_applied(self) -> None:
        self._updates.reply_ended(applied=True)

    def reply_lost(self) -> None:
        """An exception has cut the handling of an event short, so its reply carries no updates."""
        self._updates.reply_ended(applied=False)
        self._state.repin_all()
        self.update_node_resources()

    def set_pushing(self, pushing: Pushing) -> None:
        self._updates.pushing = pushing

    def spec_reapplied(self, container_id: str) -> None:
        """The runtime is about to apply a container's whole spec, which undoes a direct write."""
        if (entry := self._cache.containers.get(container_id)) and entry.delivery.cgroup_is_ahead:
            self._updates.resend(entry.delivery)

    def update_dropped(self, container_id: str) -> None:
        """The runtime will not apply all of a container's last update, so an urgent one has to follow."""
        if entry := self._cache.containers.get(container_id):
            self._updates.resend(entry.delivery)
            self.update_node_resources()

    def cgroups_differ(self, cpusets: Mapping[str, int]) -> None:
        """These containers' cgroups have CPUs that the runtime has not been told of, by container id."""
        found = ((self._cache.containers.get(container_id), cpus) for container_id, cpus in cpusets.items())
        self._updates.written((entry.delivery, cpus) for entry, cpus in found if entry and entry.desired.cpus)
        self.update_node_resources()

    def check_isolation(self, *, everything: bool = True) -> None:
        """Reads back the partitions, tries failed ones again, and restores their ancestors."""
        if self._isolation and (self.synchronized or self.released):
            if self._isolation.read_back(everything):
                self.update_node_resources()
            self._isolation.catch_up(everything)

    # The kubelet

    def claim_allocated(self, claim: Claim) -> ClaimGrant:
        """A claim that is prepared already gets what it has."""
        grant = self.ledger.claims.get(claim.uid)
        if grant is None:
            try:
                grant = allocate_claim(self.node, claim, secrets.token_hex(16))
                self._state.apply(grant, must_be_stored=True)
            except (Refusal, StoreError) as error:
                refusal = error if isinstance(error, Refusal) else Refused(Why.CANNOT_STORE(error=str(error)))
                self._events.claim_refused(claim, str(refusal))
                raise refusal from None
        self.update_node_resources()
        return grant

    def claim_released(self, uid: str) -> None:
        """Raises StoreError: the kubelet asks only until it succeeds, so an unstored release would be lost for good."""
        if grant := self.ledger.claims.get(uid):
            self._state.apply(self.ledger.changed(remove=[grant]), must_be_stored=True)
            users = [entry for entry in self.containers() if grant in entry.allocation.claims]
            if len(users) > 1:  # one by one, the first could be granted the shared CPUs that the next falls back on
                self._reconciler.reconcile()
            else:
                self._reconciler.retry([*users, *self._reconciler.degraded()])
        self.update_node_resources()

    def devices_located(self, nodes: DeviceNodes) -> None:
        """By namespace, pod and container. The kubelet's answer may come after the container that it is about."""
        before, self._cache.device_nodes = self._cache.device_nodes, nodes
        news = {key[:2] for key, located in nodes.items() if located != before.get(key)}
        if entries := [each for each in self.containers() if (each.sandbox.namespace, each.sandbox.name) in news]:
            self._reconciler.retry(entries)
            self.update_node_resources()

    def inventory_read(self, inventory: Inventory) -> None:
        if inventory != self.node.inventory:
            self._state.apply(inventory)
            self.update_node_resources()

    # The API server

    def expect_pods(self) -> None:
        """There is an API server, so what only a Pod object can settle may wait for one."""
        self._cache.expects_pod_objects = True

    def pods_listed(self, pods: Iterable[Pod]) -> None:
        listed = LayeredMap({pod.uid: pod for pod in pods})
        self._read_pod_objects(listed, changed=listed.values())

    def pod_changed(self, pod: Pod) -> None:
        known = self._listed_pods
        if known.get(pod.uid) != pod:
            self._device_changes += pod.finished and _may_have_devices(pod)
            self._read_pod_objects(known.set(pod.uid, pod), changed=[pod])

    def pod_deleted(self, uid: str) -> None:
        """Releases nothing: a force-deleted pod still runs."""
        if self.pods and uid in self.pods:
            self._device_changes += _may_have_devices(self.pods[uid])
            self._read_pod_objects(self._listed_pods.without(uid), changed=[])

    # The operator

    def note_first_install(self) -> None:
        self._reconciler.is_first_install = True

    def reconfigure(self, config: Config) -> None:
        """Raises InputError for a configuration that does not suit the machine or would evict a grant."""
        plan, ledger = replan(self.node, config, lambda but: self._reconciler.requests(dry_run=True, but=but)[0])
        present = self.plan.config
        for container_id in self.node.loans.open if config.mode == "observe" else ():
            self.set_loan(container_id, False)  # while it can still write the borrowers' cgroups
        with_new_rules = replace(self.plan, config=present.model_copy(update={"rules": config.rules}))
        if config.rules != present.rules and (plan, ledger) == (with_new_rules, self.ledger):
            # No CPU changes hands, so the containers can follow a few at a time while replies go on.
            self._state.apply(NewRules(plan), must_be_stored=True)
            self._reconciler.read_pods()
            self._reconciler.follow_rules()
            self._reconciler.catch_up()
            self.update_node_resources()
        else:
            carried = to_carry(self.node, plan)
            self._state.apply(plan, ledger, must_be_stored=True)
            self._follow_plan(carried)

    def catch_up(self) -> bool:
        """Call after `reconfigure` and `machine_changed`, until it gives False."""
        if placed := self._reconciler.catch_up():
            self.update_node_resources()
        return placed

    def machine_changed(self, machine: Machine) -> None:
        plan = make_plan(machine, self.plan.config, self.ledger.exclusive)
        carried = to_carry(self.node, plan)
        self._state.apply(plan)
        self._updates.set_online(machine.online)
        self._follow_plan(carried)

    def release(self) -> None:
        """Ends every grant and unpins every container, until the agent restarts."""
        mode = self.node.mode._replace(released=True, undoing=self.node.mode.undoing or self.ledger.has_pinned)
        self._state.apply(mode, Ledger(), must_be_stored=True)
        self._reconciler.reconcile()
        self.update_node_resources()

    # The monitor

    def store_all(self) -> None:
        """For the start. If the store fails, `tick` tries again."""
        self._state.store_all()

    def tick(self) -> None:
        """Call every few seconds. It makes the repairs that no event asks for."""
        if self._state.store_lags:
            self._state.store_all()
        deadline = self._clock() - CREATION_TIMEOUT
        created = filter(None, map(self.container, self._updates.starting))
        abandoned = [
            each for each in created if each.unconfirmed_since is not None and each.unconfirmed_since < deadline
        ]
        for entry in abandoned:
            self._reconciler.remove(entry)
        regrown = self.synchronized and self._reconciler.regrow()
        self._reconciler.retry(degraded := self._reconciler.degraded())
        if abandoned or regrown or degraded or self._refresh_failed:
            self.update_node_resources()

    def load_observed(
        self, loads: Mapping[int, tuple[float, int]], hugepages: Mapping[tuple[int, int], int] | None = None
    ) -> None:
        """By node: cores in use, and bytes of ordinary memory that cannot be reclaimed. Hugepages go by size too."""
        before, cores = self.node.measured, {node: used for node, (used, _) in loads.items()}
        memory = {node: used for node, (_, used) in loads.items() if used}
        self._state.apply(measured := Measured(cores, memory, hugepages or {}))
        if (measured.memory, measured.hugepages) != (before.memory, before.hugepages):
            self.update_node_resources()

    def memory_pressed(self, nodes: int) -> None:
        if self._reconciler.relieve_memory(nodes):
            self.update_node_resources()

    def set_loan(self, container_id: str, is_open: bool) -> None:
        """Lets borrowers onto a lender's CPUs, or takes them off."""
        self._state.apply(Loan(container_id, is_open))
        self.update_node_resources()

    def set_shared_pool(self, container_id: str, pool: SharedPool | None) -> None:
        """Widens a shared container to a pool around its own, or with None sends it back."""
        self._state.apply(OtherPool(self._cache.containers[container_id].owner, pool))
        self.update_node_resources()

    def drift_seen(self, container_id: str, actual: Pinning) -> None:
        if entry := self._cache.containers.get(container_id):
            self._reconciler.undo_drift(entry, actual)
            self.update_node_resources()

    def move_targets(self, container_id: str, among: int = EVERY_NODE) -> int:
        """The nodes that have room for the container; 0 if it is not to be moved. Rules are not applied."""
        entry, node, found = self._cache.containers.get(container_id), self.node, 0
        if entry and (source := movable_from(node, request := self._cache.request(entry, Trigger.MOVE))) is not None:
            for target in members(among & node.plan.machine.cpu_node_ids & ~(1 << source)):
                with suppress(Refusal):
                    allocate(node, request._replace(target_node=target))
                    found |= 1 << target
        return found

    def move(self, container_ids: Sequence[str], target: int) -> None:
        """All of them or none."""
        if not self._cache.containers.keys() >= set(container_ids):
            raise Refusal("a container has stopped")
        entries, node, allocations = [self._cache.containers[name] for name in container_ids], self.node, []
        for entry in entries:
            allocations.append(allocate(node, self._cache.request(entry, Trigger.MOVE)._replace(target_node=target)))
            node = node.after(allocations[-1])
        try:
            self._state.apply(*allocations)
        except StoreError as error:
            raise Refused(Why.CANNOT_STORE(error=str(error))) from error
        for entry in entries:
            self._events.placed(entry, EventKind.MOVED)
        self.update_node_resources()

    # Views, which are not to be changed through

    @property
    def node(self) -> NodeState:
        return self._state.node

    @property
    def plan(self) -> Plan:
        return self.node.plan

    @property
    def ledger(self) -> Ledger:
        return self.node.ledger

    @property
    def pods(self) -> Mapping[str, Pod] | None:
        return self._cache.pod_objects

    @property
    def device_nodes(self) -> DeviceNodes:
        return self._cache.device_nodes

    @property
    def synchronized(self) -> bool:
        return self.node.mode.synchronized

    @property
    def released(self) -> bool:
        return self.node.mode.released

    @property
    def pinning_enabled(self) -> bool:
        return not self.node.observing

    @property
    def updates(self) -> UpdatesView:
        return self._updates

    @property
    def isolation(self) -> Isolation:
        assert self._isolation, "this manager has no port to cpusets"
        return self._isolation

    @property
    def has_pending(self) -> bool:
        return bool(self._updates) and not self.node.observing

    @property
    def own_container_id(self) -> str | None:
        pod = self._cache.pods.get(self._cache.own_pod_uid)
        return next((entry.container.id for entry in pod.containers.values()), None) if pod else None

    def containers(self) -> Collection[ContainerEntry]:
        return self._cache.containers.values()

    def container(self, container_id: str) -> ContainerEntry | None:
        return self._cache.containers.get(container_id)

    def pod_entries(self) -> Collection[PodEntry]:
        return self._cache.pods.values()

    def idle_pods(self) -> list[Sandbox]:
        """Returns the sandboxes that have no running container."""
        return [pod.sandbox for pod in self.pod_entries() if not pod.containers]

    def sandbox(self, sandbox_id: str) -> Sandbox | None:
        pod = self._cache.by_sandbox.get(sandbox_id)
        return pod.sandbox if pod and pod.sandbox.id == sandbox_id else None

    def decision(self, entry: ContainerEntry) -> Decision:
        return present_decision(self.node, entry.allocation)

    def advice(self, pod_uid: str) -> Advice | None:
        pod = self._cache.pods.get(pod_uid)
        return self.node.advice(pod.sandbox.namespace, pod_uid) if pod else None

    def fallback_pinning(self) -> Pinning:
        """Returns all shared CPUs, for when even `creation_failed` fails."""
        pools = self.node.pools
        return Pinning() if self.released else Pinning(pools.cpus(pools.layout.machine), self.plan.machine.memory_nodes)

    # Steps that the handlers share

    def _enter_sandbox(self, sandbox: Sandbox) -> PodEntry:
        pod = self._cache.by_sandbox.get(sandbox.id) or self._cache.add_pod(sandbox)
        if not pod.is_read:
            self._reconciler.read_pod(pod)
            self._events.complain(pod)
            self._events.check_container_names(pod)
        return pod

    def _add_running(self, pod: PodEntry, container: Container) -> ContainerEntry:
        if superseded := pod.containers.get(container.name):
            self._reconciler.remove(superseded)
        entry = self._cache.new_entry(pod, container)
        self._cache.add_container(entry)
        self._updates.add(entry.delivery)
        self._found.append(container)
        return entry

    def _remove_predecessors(self, pod: PodEntry, name: str) -> None:
        """Its last run and the init containers before it have ended, though the runtime may say so only later."""
        ended = [name]
        if pod.containers and (pod_object := self._cache.pod_object(pod)) and name in (specs := pod_object.containers):
            ended += (each for each in takewhile(lambda other: other != name, specs) if specs[each].role is Role.INIT)
        for each in ended:
            if entry := pod.containers.get(each):
                self._reconciler.remove(entry)

    def _resize(self, entry: ContainerEntry, resources: Resources, quota: int) -> None:
        if (resources, quota) == (entry.container.resources, entry.quota):
            return
        pod, growth = entry.pod, resources.cpu_request - entry.container.resources.cpu_request
        request = self._reconciler.request(entry, Trigger.RESIZE)._replace(
            container=entry.container._replace(resources=resources),
            quota=quota,
            pod_cpu_request=pod.cpu_request and pod.cpu_request + growth,
        )
        try:
            self._reconciler.place(request)
        except Refusal as refusal:
            self._events.record(EventKind.REFUSED, entry, f"cannot be resized: {refusal}", ProblemKind.REFUSED)
            raise
        entry.container, entry.quota, pod.cpu_request = request.container, request.quota, request.pod_cpu_request

    def _read_pod_objects(self, pod_objects: LayeredMap[str, Pod], changed: Iterable[Pod]) -> None:
        cache, before = self._cache, self._listed_pods
        cache.pod_objects = self._listed_pods = pod_objects
        for pod in filter(None, (cache.pods.get(each.uid) for each in changed)):
            with self._reconciler.handling(pod):
                self._follow_pod_object(pod, before.get(pod.sandbox.uid), pod_objects[pod.sandbox.uid])
        self.update_node_resources()

    def _follow_pod_object(self, pod: PodEntry, before: Pod | None, now: Pod) -> None:
        self._reconciler.end_grants([grant for grant in self.ledger.of_pod(now.uid) if self._is_over(grant)])
        entries, request = pod.containers.values(), self._cache.request
        if before is None:
            self._reconciler.expect_restarts(pod)
            self._events.check_container_names(pod)
            corrected = [each for each in entries if is_outdated(self.node, each.allocation, request(each))]
            self._reconciler.retry([*corrected, *_degraded_in(pod)])
        elif now.own_resources and _sizes(now) != _sizes(before):
            # The kubelet tells the runtime nothing when only a pod-level request is resized.
            pod.cpu_request = now.request("cpu")
            self._reconciler.retry(entries)
            self._reconciler.retry(self._reconciler.degraded())

    def _is_over(self, grant: ContainerGrant) -> bool:
        pod = self._cache.pods.get(grant.owner.pod_uid)
        if pod is None:
            return True
        pod_object = self._cache.pod_object(pod)
        if pod_object is None or grant.owner.container in pod.containers:
            return False
        spec = pod_object.containers.get(grant.owner.container)
        return pod_object.finished or (spec is not None and spec.finished)

    def _follow_plan(self, carried: Carried | None) -> None:
        if carried:  # the pods' rules and options mean what they did
            self._state.apply(Reallocation(carried.onto(self.node), (), ()))
            self._reconciler.reconcile(later=carried.container_ids)
            self._state.repin_machine_pool()
        else:
            self._reconciler.read_pods()
            if self.synchronized:
                self._reconciler.reconcile()
        self.update_node_resources()


def _may_have_devices(pod: Pod | None) -> bool:
    """Device plugins' resources have a domain in their names."""
    if pod is None:
        return True
    return any(
        "/" in name and name not in EXTENDED_RESOURCES for each in pod.containers.values() for name in each.requests
    )


def _sizes(pod: Pod) -> list[Resources | None]:
    return [pod.own_resources, *(spec.resources for spec in pod.containers.values())]


def _degraded_in(pod: PodEntry) -> list[ContainerEntry]:
    return [entry for entry in pod.containers.values() if entry.allocation.degraded]
