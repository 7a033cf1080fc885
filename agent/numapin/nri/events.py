"""Pod and container events: each one is told to the manager, and answered with what the manager decides."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from numapin.errors import Refusal
from numapin.host.cgroups import Cgroups
from numapin.host.devices import DeviceLocator
from numapin.manager.manager import Adjustment, ResourceManager
from numapin.manager.updates import SMALL_BATCH, Batch
from numapin.model.workloads import Container, Pinning, Sandbox
from numapin.nri import marks, reading, replies, ttrpc
from numapin.nri.connection import CallFailed
from numapin.nri.listing import Listed
from numapin.nri.marks import may_want_own_cpus
from numapin.nri.quotas import Quotas
from numapin.nri.wire import nri_pb2 as wire
from numapin.placement.eligibility import is_listed

log = logging.getLogger(__name__)

EventMessage = wire.EventRequest | wire.StateChangeRequest

_ROOM_FOR_UPDATES = ttrpc.LARGEST_SENT - 128 * 1024  # the rest is for the adjustment


class Events:
    def __init__(
        self,
        manager: ResourceManager,
        devices: DeviceLocator,
        cgroup_root: Path | None = None,
        before_update: Callable[[Iterable[str]], None] = lambda _container_ids: None,
    ) -> None:
        self._before_update = before_update
        self._cgroup_root = cgroup_root
        self._manager = manager
        self._devices = devices
        self._quotas = Quotas(cgroup_root, manager.container)
        self._on_crio = False
        self._prompted = ""
        """The container whose own update has been prompted for, until the reply that carries it."""
        self._answered: tuple[EventMessage, Pinning] | None = None
        """A plain container's creation, from its reply until the manager is told."""
        self.wanted = reading.WANTED._replace(label_keys=self._label_keys)
        # Each event holds up the node's runtime, so those that tell nothing new are not asked for.
        self.handlers: dict[str, Callable[[EventMessage], bytes | None]] = {
            "RunPodSandbox": self._sandbox_started,
            "StopPodSandbox": self._sandbox_stopped,
            "RemovePodSandbox": self._sandbox_stopped,
            "CreateContainer": self._create,
            "PostCreateContainer": self._created,
            "PostStartContainer": self._started,
            "UpdateContainer": self._update,
            "PostUpdateContainer": self._updated,
            "StopContainer": self._stop,
            "RemoveContainer": self._removed,
        }
        if manager.plan.config.isolation.partitions == "auto":
            self.handlers["StartContainer"] = self._starting

    def runtime_connected(self, runtime: wire.ConfigureRequest) -> None:
        self._on_crio = runtime.runtime_name.lower() == "cri-o"
        self._manager.runtime_connected(runtime.runtime_name, replies.dropped_by(runtime))

    def handle(self, name: str, event: EventMessage) -> bytes:
        """The reply, which `replied` must follow. Raises CallFailed to make the runtime refuse the request."""
        self._manager.reply_applied()  # the runtime applies a reply before it sends the next event
        return self._run(name, self.handlers[name], event)

    def replied(self) -> None:
        """Does what the runtime need not have waited for."""
        if self._answered:
            (event, pinning), self._answered = self._answered, None
            with suppress(CallFailed):  # the container runs, and is taken in at its next event
                self._run("CreateContainer", partial(self._place_answered, pinning), event)

    def _run(self, name: str, handler: Callable[[EventMessage], bytes | None], event: EventMessage) -> bytes:
        try:
            self._quotas.lift_sent()
            return handler(event) or b""
        except Refusal as refusal:
            raise CallFailed(f"numapin: {refusal}") from refusal
        except Exception as fault:
            pod = f"{event.pod.namespace}/{event.pod.name}"
            log.exception("cannot handle %s", name, extra={"pod": pod, "container": event.container.name})
            return self._after_fault(name, event, fault)

    def synchronize(self, pods: Sequence[wire.PodSandbox], containers: Sequence[wire.Container]) -> bytes:
        sandboxes = {pod.id: _read_sandbox(pod) for pod in pods}
        found = [
            self._read_listed(container, sandboxes[container.pod_sandbox_id])
            for container in containers
            if container.pod_sandbox_id in sandboxes and container.state != wire.CONTAINER_STOPPED
        ]
        checked = self._checked(sandboxes, found)
        self._manager.synchronize(list(sandboxes.values()), checked)
        outdated = {
            now.id: now.current.cpus
            for listed, now in zip(found, checked, strict=True)
            if listed.current != now.current
        }
        if outdated and self._on_crio and self._manager.pinning_enabled:
            # The agent may have written those cgroups itself, and systemd would undo that at its next reload.
            self._manager.cgroups_differ(outdated)
        return self._updates(replies.IN_OTHERS)

    @contextmanager
    def unsolicited(self) -> Iterator[bytes]:
        """Yields the urgent updates, or else a batch of deferred ones. An exception means that they failed."""
        deferred = 0 if self._manager.updates.has_urgent else SMALL_BATCH
        batch, payload = self._take(replies.IN_OTHERS, deferred, unsolicited=True)
        applied = False
        try:
            yield payload
            applied = True
        finally:
            self._manager.push_ended(applied)
            for container_id, _ in batch:
                self._quotas.lift(container_id)

    @contextmanager
    def own_update(self, container_id: str) -> Iterator[None]:
        """Answers a prompt for this container with its update. Raises CallFailed if the block brings no such prompt."""
        self._prompted, applied = container_id, False
        try:
            yield
            if self._prompted:
                raise CallFailed("the runtime did not ask numapin")
            applied = True
        finally:
            self._prompted = ""
            self._manager.push_ended(applied)
            if not applied:
                self._manager.update_dropped(container_id)

    def _read_listed(self, listed: wire.Container, sandbox: Sandbox) -> Container:
        container = self._read_container(listed, sandbox)
        is_granted = container.announced_cpus or (sandbox.uid, container.name) in self._manager.ledger.containers
        return self._quotas.as_in_cgroups(container) if is_granted else container

    def _checked(self, sandboxes: Mapping[str, Sandbox], containers: list[Container]) -> list[Container]:
        if self._cgroup_root is None:
            return containers
        cgroups, checked = Cgroups(self._cgroup_root), list(containers)
        for index, each in enumerate(containers):
            try:
                listed = Listed(self._manager, sandboxes[each.sandbox_id], each, cgroups)
                checked[index] = listed.checked(forgets_updates=self._on_crio)
            except Exception:
                log.exception("cannot check what the runtime lists", extra={"container": each.id})
        return checked

    def _label_keys(self) -> set[str]:
        selectors = [rule.selector for rule in self._manager.plan.config.rules]
        keys = {key for each in selectors for key in (*each.match_labels, *(one.key for one in each.match_expressions))}
        return keys | self._manager.plan.named_pools.label_keys()

    def _sandbox_started(self, event: EventMessage) -> None:
        self._manager.sandbox_started(reading.read_sandbox(event.pod))

    def _sandbox_stopped(self, event: EventMessage) -> None:
        self._manager.sandbox_stopped(event.pod.id)

    def _create(self, event: EventMessage) -> bytes:
        container = event.container
        cpu = container.linux.resources.cpu
        plain = self._manager.plain_pinning(event.pod.id, container.name, marks.request_of(cpu.shares.value))
        if plain and not cpu.cpus:
            self._answered = event, plain
            return replies.adjustment(plain) + marks.answered(container.id)
        adjustment = self._place(event)
        if not self._manager.pinning_enabled:
            return b""
        own = replies.adjustment(adjustment.pinning, adjustment.own_cpus, adjustment.own_mems, adjustment.partition)
        own += marks.answered(event.container.id)
        if settings := adjustment.settings:
            own += replies.process_settings(settings)
        return own + self._updates(replies.IN_CREATE_REPLY, event.container.id, hurried=True)

    def _place(self, event: EventMessage) -> Adjustment:
        sandbox = self._manager.sandbox(event.pod.id) or reading.read_sandbox(event.pod)
        container = reading.read_container(event.container, sandbox.qos, self._devices)
        return self._manager.container_created(sandbox, container)

    def _place_answered(self, answer: Pinning, event: EventMessage) -> None:
        if self._place(event).pinning != answer:
            log.error("took a container for a plain one; correcting it", extra={"container": event.container.id})
            self._manager.update_dropped(event.container.id)

    def _created(self, event: EventMessage) -> None:
        self._note_progress(event, started=False)

    def _starting(self, event: EventMessage) -> None:
        self._manager.container_starting(event.container.id)

    def _started(self, event: EventMessage) -> None:
        self._note_progress(event, started=True)

    def _update(self, event: EventMessage) -> bytes:
        assert isinstance(event, wire.EventRequest), "UpdateContainer never comes as a StateChange"
        requested, own = event.linux_resources, b""
        self._before_update([event.container.id])
        if not (is_prompt := reading.changes_nothing(requested)):
            self._note_progress(event, started=False)
            present = event.container.linux.resources
            demand = reading.read_resized_demand(present, requested, self._sandbox(event).qos)
            self._manager.container_resized(event.container.id, demand, reading.read_pinning(requested))
            self._quotas.note_resize(event.container.id)
        self._manager.spec_reapplied(event.container.id)
        container_id, updates = event.container.id, self._manager.updates
        if is_prompt and container_id == self._prompted:
            batch = self._manager.take_own_update(container_id)
            own = replies.updates(replies.IN_OTHERS, batch, updates.partitions, self._quotas.to_send)
            self._prompted = ""
        # A prompt is not hurried, since it is made to carry updates.
        hurried, resizing = (False, "") if is_prompt else (updates.start_under_way, container_id)
        reply = own + self._updates(replies.IN_OTHERS, hurried=hurried, resizing=resizing)
        if self._on_crio and container_id in updates.partitions:
            # CRI-O drops the partition's type from a container's own update, so another has to follow.
            self._manager.update_dropped(container_id)
        return reply

    def _updated(self, event: EventMessage) -> None:
        if self._quotas.lift(event.container.id):
            # After a shrink the kubelet sets the pod's quota next. A new snapshot has tuning lift that too.
            self._manager.update_node_resources()

    def _stop(self, event: EventMessage) -> bytes:
        self._manager.container_stopped(event.container.id)
        return self._updates(replies.IN_OTHERS, hurried=self._manager.updates.start_under_way)

    def _removed(self, event: EventMessage) -> None:
        self._manager.container_stopped(event.container.id)

    def _note_progress(self, event: EventMessage, started: bool) -> None:
        """A container created during the handshake can miss both Synchronize and CreateContainer."""
        known = self._manager.container_progressed(event.container.id, started)
        if not known and event.container.state != wire.CONTAINER_STOPPED:
            self._manager.container_found(*self._read(event))

    def _sandbox(self, event: EventMessage) -> Sandbox:
        return self._manager.sandbox(event.pod.id) or _read_sandbox(event.pod)

    def _read(self, event: EventMessage) -> tuple[Sandbox, Container]:
        sandbox = self._sandbox(event)
        return sandbox, self._read_container(event.container, sandbox)

    def _read_container(self, container: wire.Container, sandbox: Sandbox) -> Container:
        try:
            return reading.read_container(container, sandbox.qos, self._devices)
        except Exception:
            log.exception("cannot read a container's environment or devices", extra={"container": container.id})
            return reading.bare_container(container, sandbox.qos)

    def _updates(self, field: int, created: str = "", *, hurried: bool = False, resizing: str = "") -> bytes:
        if not self._manager.has_pending:
            return b""
        room = self._manager.updates.room_in_reply(hurried=hurried)
        return self._take(field, room, created, resizing)[1]

    def _take(
        self, field: int, deferred: int | None, created: str = "", resizing: str = "", *, unsolicited: bool = False
    ) -> tuple[Batch, bytes]:
        """Returns the pending updates that fit into one message, and their bytes. Any others stay pending."""
        manager, quota_of = self._manager, partial(self._quotas.to_send, resizing=resizing)
        batch = manager.take_updates(created, deferred, unsolicited=unsolicited)
        while len(encoded := replies.updates(field, batch, manager.updates.partitions, quota_of)) > _ROOM_FOR_UPDATES:
            half = len(batch) // 2
            manager.updates_settled(batch[half:], applied=False)
            del batch[half:]
        self._before_update(container_id for container_id, _ in batch)
        return batch, encoded

    def _after_fault(self, name: str, event: EventMessage, fault: Exception) -> bytes:
        """Only a container that may be counting on CPUs of its own is held back. Any other gets the shared pool."""
        manager, pinning = self._manager, None
        is_system = is_listed(event.pod.namespace, manager.plan.config.reserved_namespaces)
        is_asked = name in ("CreateContainer", "UpdateContainer") and manager.pinning_enabled
        is_refused = is_asked and not is_system and may_want_own_cpus(event.pod, event.container)
        try:
            if name == "CreateContainer":
                pinning = manager.creation_failed(*self._read(event), fault, starts=not is_refused)
            manager.reply_lost()
        except Exception:
            log.exception("cannot recover from the last error")
        if is_refused:
            raise CallFailed(f"numapin could not place the container: {fault}. The agent's log has the details")
        if not is_asked or name == "UpdateContainer":
            return b""
        return replies.adjustment(pinning or manager.fallback_pinning()) + marks.answered(event.container.id)


def _read_sandbox(pod: wire.PodSandbox) -> Sandbox:
    try:
        return reading.read_sandbox(pod)
    except Exception:
        log.exception("cannot read a pod's labels or annotations", extra={"pod": f"{pod.namespace}/{pod.name}"})
        return reading.bare_sandbox(pod)
