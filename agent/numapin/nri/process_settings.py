"""A container's memory policy, scheduling policy and `cpu.idle` on the wire, and what a runtime would drop."""

import re

from numapin.nri import marks
from numapin.nri.wire import nri_pb2 as wire
from numapin.placement.process_settings import CPU_IDLE, ProcessSettings
from numapin.policy.options import HostSetting
from numapin.topology.cpuset import format_cpulist

_Release = tuple[int, int, int]
_RELEASE = re.compile(r"v?([0-9]{1,9})\.([0-9]{1,9})\.([0-9]{1,9})")
_FIRST_RELEASES: dict[HostSetting, dict[str, _Release]] = {
    HostSetting.MEMORY_POLICY: {"NRI": (0, 12, 0), "containerd": (2, 3, 0), "cri-o": (1, 37, 0)},
    HostSetting.SCHEDULING_POLICY: {"NRI": (0, 11, 0), "containerd": (2, 2, 1), "cri-o": (1, 35, 0)},
}


def dropped_by(runtime: wire.ConfigureRequest) -> dict[HostSetting, str]:
    """The settings that this runtime would ignore without a word, each with the cause."""
    name, dropped = runtime.runtime_name.lower(), {}
    for setting, first in _FIRST_RELEASES.items():
        by_library = _release(runtime.nri_version) >= first["NRI"]
        if not (by_library or (name in first and _release(runtime.runtime_version) >= first[name])):
            needed = name if name in first else "NRI"
            dropped[setting] = (
                f"{runtime.runtime_name} {runtime.runtime_version} would ignore it, so it is not applied; "
                f"it needs {needed} {'.'.join(map(str, first[needed]))} or later"
            )
    return dropped


def encoded(settings: ProcessSettings) -> bytes:
    """Part of a CreateContainer reply."""
    reply = wire.CreateContainerResponse()
    linux = reply.adjust.linux
    if settings.memory_mode:
        mode, nodes = f"MPOL_{settings.memory_mode.name}", format_cpulist(settings.memory_nodes)
        linux.memory_policy.CopyFrom(wire.LinuxMemoryPolicy(mode=mode, nodes=nodes, flags=[wire.MPOL_F_STATIC_NODES]))
    if policy := settings.scheduling:
        linux.scheduler.CopyFrom(wire.LinuxScheduler(policy=f"SCHED_{policy.name.upper()}", priority=policy.priority))
    if settings.idle:
        linux.resources.unified[CPU_IDLE] = "1"
        # An idle cgroup refuses a weight. containerd would write the spec's at each update, which would then fail.
        linux.resources.cpu.shares.SetInParent()
    if names := settings.names:
        reply.adjust.annotations[marks.CREATED_WITH] = ",".join(names)
    return reply.SerializeToString()


def without_weight(container_id: str) -> bytes:
    """Part of the reply to an idle container's resize. It takes the kubelet's CPU shares out of that."""
    update = wire.ContainerUpdate(container_id=container_id, ignore_failure=True)
    update.linux.resources.cpu.shares.SetInParent()
    return wire.ContainerUpdates(update=[update]).SerializeToString()


def _release(version: str) -> _Release:
    match = _RELEASE.match(version)
    return (int(match[1]), int(match[2]), int(match[3])) if match else (0, 0, 0)
