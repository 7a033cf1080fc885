"""Notices a cpuset or quota that someone else has changed.

The runtime applies an update some time after it is sent, and never says when. So a difference counts at once only if
the cgroup has already shown what was last sent. Otherwise it has to last for several checks.

A container may list the CPUs of others' partitions, and may be ahead of the runtime because the agent has narrowed its
cgroup. Neither is drift.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from numapin.host.cgroups import Cgroups
from numapin.host.paths import HostPaths
from numapin.manager.cache import ContainerEntry
from numapin.manager.manager import ResourceManager
from numapin.policy.workloads import NO_QUOTA, Pinning

CHECKS_FOR_AN_UPDATE = 3


@dataclass(slots=True)
class _Expectation:
    entry: ContainerEntry
    sent: Pinning
    wanted: Pinning
    patience: int = CHECKS_FOR_AN_UPDATE
    """How many more differences are put down to an update on its way."""

    @property
    def is_current(self) -> bool:
        """By identity: after a change and its reversal the value is the same, but two updates are on their way."""
        return self.entry.last_sent is self.sent and self.entry.desired == self.wanted

    def is_met_by(self, actual: Pinning) -> bool:
        """What has not been read counts as right."""
        wanted = self.wanted._replace(cpus=self.sent.cpus)
        return wanted.is_met_by(wanted.updated(actual))

    def is_undone_write(self, actual: Pinning) -> bool:
        """Until the runtime is told of a direct write, a reload of systemd undoes it."""
        return self.entry.delivery.untold and self.is_met_by(actual._replace(cpus=0))


class DriftWatch:
    def __init__(self, manager: ResourceManager, paths: HostPaths) -> None:
        self._manager = manager
        self._paths = paths
        self._expected: dict[ContainerEntry, _Expectation] = {}

    async def check(self) -> None:
        earlier, self._expected = self._expected, {}
        for entry in self._manager.containers():
            if entry in earlier and earlier[entry].is_current:
                self._expected[entry] = earlier[entry]
            elif entry.desired.cpus and (entry.settled or (entry.delivery.untold and entry.delivery.deferred)):
                self._expected[entry] = _Expectation(entry, entry.last_sent, entry.desired)
        expected = list(self._expected.values())
        for expectation, actual in zip(expected, await asyncio.to_thread(self._read, expected), strict=True):
            if actual is None:
                continue
            if expectation.is_met_by(actual):
                expectation.patience = 0
            elif expectation.is_current and expectation.is_undone_write(actual):
                del self._expected[expectation.entry]
                self._manager.updates.written([(expectation.entry.delivery, actual.cpus)])
                self._manager.update_node_resources()
            elif expectation.patience:
                expectation.patience -= 1
            elif expectation.is_current:
                del self._expected[expectation.entry]
                self._manager.drift_seen(expectation.entry.container.id, actual)

    def _read(self, expected: Sequence[_Expectation]) -> list[Pinning | None]:
        """A quota is read only where it should have been lifted."""
        cgroups = Cgroups(self._paths.cgroups)
        return [
            cgroups.pinning(each.entry.container.cgroups_path, with_quota=each.wanted.quota == NO_QUOTA)
            for each in expected
        ]
