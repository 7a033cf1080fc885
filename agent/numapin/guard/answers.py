"""What the guard answers. It keeps no state: each container is decided from the table as it is at that moment."""

import logging
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from numapin.guard.table import Row, Table, boot_id, decode, owner_key, table_path
from numapin.host.paths import HostPaths
from numapin.nri import marks
from numapin.nri.connection import CallFailed
from numapin.nri.estimates import MOST_SHARES, may_want_own_cpus, request_of
from numapin.nri.session import EventMessage
from numapin.nri.trimming import Wanted
from numapin.nri.wire import nri_pb2 as wire
from numapin.policy.workloads import NO_QUOTA

log = logging.getLogger(__name__)

_NAME_LABEL = "app.kubernetes.io/name"
_REFUSAL = (
    "numapin-guard: this container may need CPUs of its own, and the numapin agent of this node is not answering. "
    "It starts once the agent is back; `numapin doctor` says why it is away"
)


class Answers:
    def __init__(self, paths: HostPaths, *, refuse: bool) -> None:
        self._path = table_path(paths)
        self._boot = boot_id(paths)
        self._refuse = refuse
        self._trouble: str | None = None
        self.wanted = Wanted()
        self.handlers: dict[str, Callable[[Any], bytes]] = {"CreateContainer": self._create}

    def handle(self, name: str, event: EventMessage) -> bytes:
        return self.handlers[name](event)

    def synchronize(self, pods: Sequence[wire.PodSandbox], containers: Sequence[wire.Container]) -> bytes:
        """Running containers are the agent's to move."""
        return b""

    def _create(self, event: wire.EventRequest) -> bytes:
        container = event.container
        if container.linux.resources.cpu.cpus or marks.is_answered(container) or not (table := self._read_table()):
            return b""
        pod = event.pod
        subject = {"pod": f"{pod.namespace}/{pod.name}", "container": container.name}
        row = _own_row(table, pod, container)
        if row is None and self._refuse and _must_wait(table, pod, container):
            log.warning("refused a container that the agent did not answer for", extra=subject)
            raise CallFailed(_REFUSAL)
        row = row or table.fallback
        log.info("pinned a container that the agent did not answer for", extra=subject | {"cpus": row.cpus})
        return _adjustment(row, container)

    def _read_table(self) -> Table | None:
        try:
            table = decode(self._path.read_bytes())
            trouble = None if table.boot == self._boot else "it is from before the node rebooted"
        except FileNotFoundError:
            trouble = "there is none, as when the agent has not started yet, only observes, or has released the node"
        except (OSError, ValueError) as error:
            trouble = f"it cannot be read: {error}"
        if trouble and trouble != self._trouble:
            log.warning("containers start unpinned for want of a table: %s", trouble, extra={"path": self._path})
        self._trouble = trouble
        return None if trouble else table


def _own_row(table: Table, pod: wire.PodSandbox, container: wire.Container) -> Row | None:
    """A container that was resized while the agent was away has outgrown its grant."""
    row = table.owners.get(owner_key(pod.uid or pod.id, container.name))
    request = request_of(container.linux.resources.cpu.shares.value)
    return row if row and request == min(row.request, request_of(MOST_SHARES)) else None


def _must_wait(table: Table, pod: wire.PodSandbox, container: wire.Container) -> bool:
    """numapin's own pods never wait. Any pod can carry their label, but it gains only the fallback by that."""
    if pod.labels.get(_NAME_LABEL) == "numapin" or any(fnmatchcase(pod.namespace, each) for each in table.never_refuse):
        return False
    return may_want_own_cpus(pod, container)


def _adjustment(row: Row, container: wire.Container) -> bytes:
    reply = wire.CreateContainerResponse()
    reply.adjust.annotations.update({marks.ANSWERED: container.id, marks.GUARD_CPUS: row.cpus})
    cpu = reply.adjust.linux.resources.cpu
    cpu.cpus = row.cpus
    if not container.linux.resources.cpu.mems:  # setting what an earlier plugin has set would fail the creation
        cpu.mems = row.mems
    if row.quota == NO_QUOTA:
        marks.lift_quota(reply.adjust)
    elif row.quota:
        cpu.quota.value = row.quota
    reply.adjust.linux.resources.unified.update(row.unified or {})
    for name, value in row.env.items():
        reply.adjust.env.add(key=name, value=value)
    return reply.SerializeToString() + row.policies
