"""Measures the use of CPUs and memory, for placement and for the rebalancer."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from time import monotonic

from numapin.host.cgroups import Cgroups
from numapin.host.meminfo import read_memory_used
from numapin.host.paths import HostPaths
from numapin.manager.manager import ResourceManager
from numapin.placement.memory import capacity
from numapin.policy.ledger import ORDINARY_PAGES
from numapin.rebalance.loads import Measurement, memory_follows
from numapin.rebalance.rebalancer import Balance, Rebalancer
from numapin.topology.cpuset import mask_of

log = logging.getLogger(__name__)

_PRESSED_ABOVE = 0.95


class LoadWatch:
    def __init__(self, manager: ResourceManager, paths: HostPaths) -> None:
        self._manager = manager
        self._paths = paths
        self._rebalancer = Rebalancer(manager)
        self._node_memory: Mapping[int, int] = {}
        self._cpu_readings: Mapping[str, tuple[float, float]] = {}
        """By container id: when it was read, and the CPU seconds that it had used."""
        self._warned = False
        self.balance: Balance | None = None

    async def watch_memory(self) -> None:
        nodes, sys = [node for node in self._manager.plan.machine.nodes if node.memory], self._paths.sys
        used = await asyncio.to_thread(lambda: {node.id: read_memory_used(sys, node) for node in nodes})
        self._node_memory = known = {node: amount for node, amount in used.items() if amount is not None}
        self._tell_manager()
        limits = {node.id: _PRESSED_ABOVE * capacity(node, ORDINARY_PAGES) for node in nodes}
        if pressed := mask_of(node for node, amount in known.items() if amount >= limits[node]):
            self._manager.memory_pressed(pressed)

    async def rebalance(self) -> None:
        measured = await self._measure() if self._manager.plan.config.rebalance.mode != "off" else None
        self.balance = measured and self._rebalancer.round(measured, monotonic())
        self._tell_manager()

    def _tell_manager(self) -> None:
        loads = self.balance.loads if self.balance else {}
        self._manager.load_observed(
            {
                node: (loads[node].shared_cores if node in loads else 0.0, self._node_memory.get(node, 0))
                for node in loads.keys() | self._node_memory.keys()
            }
        )

    async def _measure(self) -> Measurement | None:
        plan, entries = self._manager.plan, [entry for entry in self._manager.containers() if entry.started]
        paths = {entry.container.id: entry.container.cgroups_path for entry in entries}
        heavy = [entry.container.id for entry in entries if memory_follows(plan, entry)]
        measured = await asyncio.to_thread(self._read, paths, heavy, paths.keys() & self._rebalancer.moving.keys())
        if paths and not self._cpu_readings:
            if not self._warned:
                log.warning("cannot read any container's cgroup under %s; is it mounted?", self._paths.cgroups)
            self._warned = True
        return measured if measured.cores or not paths else None

    def _read(self, paths: Mapping[str, str], heavy: Collection[str], moving: Collection[str]) -> Measurement:
        cgroups, readings, cores = Cgroups(self._paths.cgroups), {}, {}
        for name, path in paths.items():
            if (seconds := cgroups.cpu_seconds(path)) is None:
                continue
            now = monotonic()
            readings[name] = now, seconds
            then, used_then = self._cpu_readings.get(name, readings[name])
            if now > then and seconds >= used_then:
                cores[name] = (seconds - used_then) / (now - then)
        self._cpu_readings = readings
        return Measurement(
            cores,
            self._node_memory,
            mapped_memory={name: found for name in heavy if (found := cgroups.mapped_memory(paths[name])) is not None},
            cpus={name: cpus for name in moving if (cpus := cgroups.cpus(paths[name]))},
        )
