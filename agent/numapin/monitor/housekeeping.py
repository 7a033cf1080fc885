"""Notices what no event announces: a new configuration, hotplug, a change of the kubelet's settings."""

import asyncio
import logging
import time

from numapin.errors import NumapinError
from numapin.host.paths import HostPaths
from numapin.host.sysfs import read_presence, read_topology
from numapin.manager import ResourceManager
from numapin.monitor.config_source import ConfigSource
from numapin.periodic import Polling, periodic
from numapin.problems import Problem, ProblemKind
from numapin.topology.cpuset import format_cpulist
from numapin.topology.reported import Topology

log = logging.getLogger(__name__)

_START_SECONDS = 1  # the first pass reads all of sysfs, which would slow the start
_BREATH_SECONDS = 0.005  # for the replies that have waited
_TICK_SECONDS = 5
_PASSES_PER_KUBELET = 5
_SURVEY_SECONDS = 60


class Housekeeping:
    def __init__(self, manager: ResourceManager, configs: ConfigSource, paths: HostPaths, topology: Topology) -> None:
        self._manager = manager
        self._configs = configs
        self._paths = paths
        self._error: str | None = None
        self._presence: tuple[int | None, ...] | None = None
        self._polling = Polling()
        self._passes = 0
        self._ticked_at = self._surveyed_at = time.monotonic()
        self.topology = topology

    def problems(self) -> list[Problem]:
        return ProblemKind.TOPOLOGY.cases(self._error and f"the agent keeps the last known topology: {self._error}")

    async def run(self) -> None:
        await asyncio.sleep(_START_SECONDS)
        await periodic(self._pass, self._polling)

    async def _pass(self) -> None:
        now, plan = time.monotonic(), self._manager.plan
        self._passes += 1
        if survey := now - self._surveyed_at >= _SURVEY_SECONDS:
            self._surveyed_at = now
        await self._follow_machine(survey)
        if self._passes % _PASSES_PER_KUBELET == 0:
            await asyncio.to_thread(self._configs.read_kubelet)
        self._configs.apply(self._manager)
        if self._manager.plan is not plan:
            await asyncio.sleep(_BREATH_SECONDS)
        while self._manager.catch_up():
            await asyncio.sleep(_BREATH_SECONDS)
        if now - self._ticked_at >= _TICK_SECONDS:
            self._ticked_at = now
            self._manager.tick()
        if self._manager.plan is not plan:
            self._polling.saw_change()

    async def _follow_machine(self, survey: bool) -> None:
        """A survey reads all of sysfs, which also shows hugepages and memory that were added."""
        try:
            presence = read_presence(self._paths.sys)
            if not survey and presence == self._presence:
                return
            topology = await asyncio.to_thread(read_topology, self._paths.sys)
            self._presence = presence
        except NumapinError as error:
            if str(error) != self._error:
                log.error("keeping the last known topology", extra={"cause": str(error)})
            self._error = str(error)
            return
        self._error = None
        if topology != self.topology:
            self.topology, machine = topology, await asyncio.to_thread(topology.layout)
            log.warning("the machine has changed", extra={"online": format_cpulist(machine.online)})
            self._manager.machine_changed(machine)
