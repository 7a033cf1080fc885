"""How a container's CFS quota is lifted, so that it works under runc and under every crun.

The obvious way is a quota of -1, which runc follows. With the systemd driver, crun runs a container in a child of its
scope, and both have a quota. crun 1.11 to 1.21 turn -1 into 1 % of a CPU for the scope, and later ones lift only the
child's. No runtime says which of them it uses, but the child shows it.

The container is...                       It is sent
----------------------------------------  ---------------------------------------------------------------------------
being created                             0, as the kubelet sends for no limit (see `marks.lift_quota`)
resized, in cgroups the agent can write   The kubelet's quota, and later 0. The agent lifts it after each update
running, in a cgroup without children     -1
running, with no quota at any level       0, which leaves that as it is, and replaces the kubelet's quota in a resize
any other                                 A quota that its CPUs cannot use up

Every quota goes with its period, because crun gives the scope no quota without one.

The kubelet shows the runtime's quota as the limit in the Pod's status, and keeps the last value while there is none.
So a resize shows only if the runtime records the new quota.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from numapin.host.cgroups import Cgroups
from numapin.manager.cache import ContainerEntry
from numapin.model.workloads import NO_QUOTA, Container, Pinning, unreachable_quota


class Quota(NamedTuple):
    """As it goes on the wire, in microseconds. A value of 0 is sent too, but a period of 0 is not."""

    value: int
    period: int = 0


class Quotas:
    def __init__(self, cgroup_root: Path | None, entry_of: Callable[[str], ContainerEntry | None]) -> None:
        self._root = cgroup_root
        self._entry_of = entry_of
        self._resized: set[str] = set()
        """The containers whose quota is lifted in their cgroups, but not in the runtime's record."""
        self._sent: set[str] = set()
        """Those of them with an update that the runtime may not have applied yet."""

    def to_send(self, container_id: str, pinning: Pinning, resizing: str = "") -> Quota:
        """Returns the quota for the update of a container whose `pinning` has one, in the reply to any `resizing`."""
        entry = self._entry_of(container_id)
        assert entry, "a container that is removed has no update"
        path, period = entry.container.cgroups_path, entry.container.period
        if pinning.quota != NO_QUOTA:
            return Quota(pinning.quota, period)
        unreachable = Quota(unreachable_quota(pinning.cpus.bit_count(), period), period)
        if self._root is None:
            return unreachable
        if container_id in self._resized and entry.quota and self.lift(container_id):
            self._sent.add(container_id)
            return Quota(entry.quota, period) if container_id == resizing else Quota(0)
        cgroups = Cgroups(self._root)
        quotas = cgroups.quotas(path) if entry.started else []
        if quotas and not cgroups.has_children(path):
            return Quota(NO_QUOTA, period)
        if quotas and set(quotas) == {NO_QUOTA}:
            return Quota(0)
        if cgroups.is_v1 and cgroups.quota(entry.sandbox.cgroup_parent) != NO_QUOTA:
            return Quota(entry.quota, period)  # v1 refuses a quota above the pod's, and the whole update with it
        return unreachable

    def note_resize(self, container_id: str) -> None:
        self._resized = set(filter(self._entry_of, {*self._resized, container_id}))

    def as_in_cgroups(self, container: Container) -> Container:
        """Corrects a listed container that an earlier run has resized."""
        if self._root is None or container.current.quota <= 0:
            return container
        if set(Cgroups(self._root).quotas(container.cgroups_path)) != {NO_QUOTA}:
            return container
        self._resized.add(container.id)
        return container._replace(current=container.current._replace(quota=NO_QUOTA))

    def lift_sent(self) -> None:
        """Call when the runtime has applied the updates that were sent."""
        while self._sent:
            self.lift(self._sent.pop())

    def lift(self, container_id: str) -> bool:
        """Lifts a resized container's quota in its cgroups. Returns False if they cannot be written."""
        entry = self._entry_of(container_id) if container_id in self._resized else None
        if not (self._root and entry and entry.started and entry.desired.quota == NO_QUOTA):
            return False
        cgroups = Cgroups(self._root)
        try:
            for level in cgroups.levels(entry.container.cgroups_path):
                cgroups.set_quota(level, NO_QUOTA)
        except OSError:
            return False
        return True
