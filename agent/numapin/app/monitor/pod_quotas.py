"""Lifts the CFS quota of a pod's own cgroup along with that of its containers.

NRI reaches only containers' cgroups, and the pod's quota would still throttle their exclusive CPUs. The kubelet sets it
again on a resize, so it is checked for as long as the pod runs.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from numapin.host.cgroups import Cgroups
from numapin.host.paths import HostPaths
from numapin.manager.manager import ResourceManager
from numapin.manager.ports import Event, EventKind
from numapin.manager.roster import PodEntry
from numapin.policy.workloads import NO_QUOTA, Qos, Sandbox

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _PodQuota:
    sandbox: Sandbox
    original: int
    """What to restore; 0 for nothing. A guess, until the cgroup has been seen with a quota."""
    reported: bool = False


class PodQuotas:
    def __init__(self, manager: ResourceManager, paths: HostPaths, notify: Callable[[Event], None]) -> None:
        self._manager = manager
        self._paths = paths
        self._notify = notify
        self._lifted: dict[str, _PodQuota] = {}
        """By pod uid."""
        self._version_seen = -1
        self._writing = asyncio.Lock()

    async def follow_changes(self) -> None:
        """Lifts the quotas of new pods, and restores those of pods whose containers have theirs again."""
        if self._version_seen == self._manager.version or not self._manager.pinning_enabled:
            return
        self._version_seen = self._manager.version
        known, ended = self._lifted, []
        self._lifted = {}
        for pod in self._manager.pod_entries():
            uid = pod.sandbox.uid
            if any(entry.desired.quota == NO_QUOTA for entry in pod.containers.values()):
                self._lifted[uid] = known.get(uid) or _PodQuota(pod.sandbox, _likely_quota(pod))
            elif uid in known and pod.containers:
                ended.append(known[uid])
            elif uid in known:  # its container is being restarted
                self._lifted[uid] = known[uid]
        await self._lift([pod for uid, pod in self._lifted.items() if uid not in known])
        for problem in await self._restore(ended):
            log.warning(problem)

    async def check(self) -> None:
        if self._manager.pinning_enabled:
            await self._lift(list(self._lifted.values()))

    async def restore(self) -> list[str]:
        """Every quota. Gives what could not be restored."""
        pods, self._lifted = list(self._lifted.values()), {}
        return await self._restore(pods)

    async def _lift(self, pods: list[_PodQuota]) -> None:
        for pod, error in await self._write(_lift, pods):
            if not pod.reported:
                pod.reported, sandbox = True, pod.sandbox
                message = (
                    "the pod's own CFS quota can still throttle its exclusive CPUs: numapin cannot write its cgroup "
                    f"({error.strerror}); mount {self._paths.cgroups} writable in the agent"
                )
                self._notify(Event(EventKind.COMPROMISE, message, sandbox.namespace, sandbox.name, sandbox.uid))

    async def _restore(self, pods: list[_PodQuota]) -> list[str]:
        return [
            f"cannot restore the CFS quota of the pod {pod.sandbox.namespace}/{pod.sandbox.name}: {error.strerror}"
            for pod, error in await self._write(_restore, pods)
        ]

    async def _write(
        self, change: Callable[[Cgroups, _PodQuota], None], pods: list[_PodQuota]
    ) -> list[tuple[_PodQuota, OSError]]:
        def attempt_each() -> list[tuple[_PodQuota, OSError]]:
            cgroups, failures = Cgroups(self._paths.cgroups), []
            for pod in pods:
                try:
                    change(cgroups, pod)
                except OSError as error:
                    if not cgroups.is_gone(pod.sandbox.cgroup_parent):
                        failures.append((pod, error))
            return failures

        async with self._writing:  # a release must come after a lift that is under way
            return await asyncio.to_thread(attempt_each) if pods else []


def _lift(cgroups: Cgroups, pod: _PodQuota) -> None:
    quota = cgroups.quota(pod.sandbox.cgroup_parent)
    if quota != NO_QUOTA and (original := quota or pod.original):
        pod.original = original
        cgroups.set_quota(pod.sandbox.cgroup_parent, NO_QUOTA)


def _restore(cgroups: Cgroups, pod: _PodQuota) -> None:
    if pod.original and cgroups.quota(pod.sandbox.cgroup_parent) == NO_QUOTA:
        cgroups.set_quota(pod.sandbox.cgroup_parent, pod.original)


def _likely_quota(pod: PodEntry) -> int:
    """For a quota that was lifted before the agent restarted. The sandbox's figure does not follow a resize."""
    had_one = pod.sandbox.quota > 0 or pod.sandbox.qos is Qos.GUARANTEED
    return max(pod.sandbox.quota, sum(entry.quota for entry in pod.containers.values())) if had_one else 0
