"""Runs each of the monitor's parts when it is due."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

from numapin.app.monitor.drift import DriftWatch
from numapin.app.monitor.load import LoadWatch
from numapin.app.monitor.noise import NoiseWatch
from numapin.app.monitor.policies import PolicyWatch
from numapin.host.cgroups import Cgroups
from numapin.host.paths import HostPaths
from numapin.manager.manager import ResourceManager
from numapin.manager.ports import Event
from numapin.rebalance.rebalancer import Balance

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_MEMORY_SECONDS = 2.0
_LONGEST_CHECK_SECONDS = 10.0

_Part = Callable[[], Awaitable[None]]


class Monitor:
    def __init__(
        self, manager: ResourceManager, paths: HostPaths, notify: Callable[[Event], None] = lambda _event: None
    ) -> None:
        self._manager = manager
        self._paths = paths
        self._load = LoadWatch(manager, paths)
        self.drift = DriftWatch(manager, paths, notify)
        self.policies = PolicyWatch(manager, paths, notify)
        self.noise = NoiseWatch(manager, paths)
        self.failures: dict[str, str] = {}
        """The parts whose last run raised an error."""

    @property
    def balance(self) -> Balance | None:
        """None until the load has been measured, and while the rebalancer is off."""
        return self._load.balance

    async def run(self) -> None:
        last_run: dict[_Part, float] = {}
        while True:
            interval = self._manager.plan.config.rebalance.interval_seconds
            await asyncio.sleep(min(interval, _TICK_SECONDS))
            check_interval = min(interval, _LONGEST_CHECK_SECONDS)
            periods: dict[_Part, float] = {
                self._load.watch_memory: min(interval, _MEMORY_SECONDS),
                self._load.rebalance: interval,
                self.drift.check: check_interval,
                self.policies.check: check_interval,
                self._end_vanished_pods: check_interval,
                self.noise.measure_if_due: 0,
            }
            for part, period in periods.items():
                active = self._manager.synchronized and not self._manager.released
                if active and time.monotonic() - last_run.get(part, -math.inf) >= period:
                    last_run[part] = time.monotonic()
                    await self._run(part)

    async def _run(self, part: _Part) -> None:
        name = part.__qualname__
        try:
            await part()
        except Exception as error:
            if self.failures.get(name) != repr(error):
                log.exception("the monitor failed; trying again", extra={"part": name})
            self.failures[name] = repr(error)
        else:
            self.failures.pop(name, None)

    async def _end_vanished_pods(self) -> None:
        """A runtime that restarts can lose the event that a sandbox has stopped, and its CPUs would stay granted."""
        holders = {owner.pod_uid for owner in self._manager.ledger.containers}
        idle = [sandbox for sandbox in self._manager.idle_pods() if sandbox.uid in holders]
        if not idle:
            return
        cgroups = Cgroups(self._paths.cgroups)
        gone = await asyncio.to_thread(lambda: {each.id for each in idle if cgroups.is_gone(each.cgroup_parent)})
        for sandbox in self._manager.idle_pods():
            if sandbox.id in gone:
                log.info(
                    "a pod's cgroup is gone; freeing its CPUs", extra={"pod": f"{sandbox.namespace}/{sandbox.name}"}
                )
                self._manager.sandbox_stopped(sandbox.id)
