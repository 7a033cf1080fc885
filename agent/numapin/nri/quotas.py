"""How a container's CFS quota is lifted, so that it works under runc and under every crun.

The obvious way is a quota of -1, which runc follows. With the systemd driver, crun runs a container in a child of its
scope, and both have a quota. crun 1.11 to 1.21 turn -1 into 1 % of a CPU for the scope, and later ones lift only the
child's. No runtime says which of them it uses, but the child shows it.

The container is...                       It is sent
----------------------------------------  ---------------------------------------------------------------------------
being created                             0, as the kubelet sends for no limit (see `marks.lift_quota`)
running, in a cgroup without children     -1
running, with no quota at any level       0, which leaves that as it is, and replaces the kubelet's quota in a resize
any other                                 A quota that its CPUs cannot use up

Every quota goes with its period, because crun gives the scope no quota without one.
"""

from pathlib import Path
from typing import NamedTuple

from numapin.host.cgroups import Cgroups
from numapin.manager.cache import ContainerEntry
from numapin.policy.workloads import NO_QUOTA, Pinning, unreachable_quota


class Quota(NamedTuple):
    """As it goes on the wire, in microseconds. A value of 0 is sent too, but a period of 0 is not."""

    value: int
    period: int = 0


def quota_to_send(entry: ContainerEntry, pinning: Pinning, cgroup_root: Path | None) -> Quota:
    """For the update of a container whose `pinning` has a quota."""
    path, period = entry.container.cgroups_path, entry.container.period
    if pinning.quota != NO_QUOTA:
        return Quota(pinning.quota, period)
    unreachable = Quota(unreachable_quota(pinning.cpus.bit_count(), period), period)
    if cgroup_root is None:
        return unreachable
    cgroups = Cgroups(cgroup_root)
    quotas = cgroups.quotas(path) if entry.started else []
    if quotas and not cgroups.has_children(path):
        return Quota(NO_QUOTA, period)
    if quotas and set(quotas) == {NO_QUOTA}:
        return Quota(0)
    if cgroups.is_v1 and cgroups.quota(entry.sandbox.cgroup_parent) != NO_QUOTA:
        return Quota(entry.quota, period)  # v1 refuses a quota above the pod's, and the whole update with it
    return unreachable
