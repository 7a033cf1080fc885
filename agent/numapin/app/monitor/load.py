"""Measures the use of CPUs and memory, for placement and for the rebalancer."""

import asyncio
import logging
from collections import deque
from collections.abc import Collection, Mapping
from time import monotonic

from numapin.host.cgroups import Cgroups
from numapin.host.meminfo import read_hugepages_used, read_memory_used
from numapin.host.paths import HostPaths
from numapin.manager.manager import ResourceManager
from numapin.placement.memory import FreeMemory, capacity
from numapin.policy.ledger import ORDINARY_PAGES
from numapin.rebalance.loads import Measurement, memory_follows
from numapin.rebalance.rebalancer import Balance, Rebalancer
from numapin.topology.cpuset import mask_of
from numapin.topology.machine import Machine

log = logging.getLogger(__name__)

_PRESSED_ABOVE = 0.95
_STEPS = 32  # a change of less than this part of a node's memory is passed over
_CHANGES_A_MINUTE = 4


class SteadyUse:
    """Memory in use, held steady enough to publish. Placement decides by the same figures, so the two never differ."""

    def __init__(self) -> None:
        self.amounts: Mapping[tuple[int, int], int] = {}
        """Bytes by node and page size."""
        self._changes: deque[float] = deque(maxlen=_CHANGES_A_MINUTE)
        self._booked: Mapping[tuple[int, int], int] = {}

    def follow(self, free: FreeMemory, used: Mapping[tuple[int, int], int], now: float) -> None:
        """A rise counts at once. A fall waits while the figures change often, unless pods have come or gone."""
        if free.booked != self._booked:
            self._booked = free.booked
            self._changes.clear()
        is_restless = len(self._changes) == _CHANGES_A_MINUTE and now - self._changes[0] < 60
        amounts = {}
        for (node, size), amount in used.items():
            step = capacity(free.machine.node[node], size) // _STEPS if size == ORDINARY_PAGES else 0
            held = self.amounts.get((node, size), amount)
            amounts[node, size] = amount if amount > held + step or (amount < held - step and not is_restless) else held
        if amounts != self.amounts:
            self.amounts = amounts
            self._changes.append(now)


class LoadWatch:
    def __init__(self, manager: ResourceManager, paths: HostPaths) -> None:
        self._manager = manager
        self._paths = paths
        self._rebalancer = Rebalancer(manager)
        self._node_memory: Mapping[int, int] = {}
        self._steady = SteadyUse()
        self._cpu_readings: Mapping[str, tuple[float, float]] = {}
        """By container id: when it was read, and the CPU seconds that it had used."""
        self._warned = False
        self.balance: Balance | None = None

    async def watch_memory(self) -> None:
        free = self._manager.node.free_memory()
        nodes, used = free.machine.nodes, await asyncio.to_thread(self._read_memory, free.machine)
        self._node_memory = known = {node: amount for (node, size), amount in used.items() if size == ORDINARY_PAGES}
        self._steady.follow(free, used, monotonic())
        self._tell_manager()
        limits = {node.id: _PRESSED_ABOVE * capacity(node, ORDINARY_PAGES) for node in nodes}
        if pressed := mask_of(node for node, amount in known.items() if amount >= limits[node]):
            self._manager.memory_pressed(pressed)

    async def rebalance(self) -> None:
        measured = await self._measure() if self._manager.plan.config.rebalance.mode != "off" else None
        self.balance = measured and self._rebalancer.round(measured, monotonic())
        self._tell_manager()

    def _tell_manager(self) -> None:
        loads, used = self.balance.loads if self.balance else {}, self._steady.amounts
        self._manager.load_observed(
            {
                node: (loads[node].shared_cores if node in loads else 0.0, used.get((node, ORDINARY_PAGES), 0))
                for node in loads.keys() | self._node_memory.keys()
            },
            {key: amount for key, amount in used.items() if amount and key[1] != ORDINARY_PAGES},
        )

    def _read_memory(self, machine: Machine) -> dict[tuple[int, int], int]:
        used, sys = {}, self._paths.sys
        for node in machine.nodes:
            if node.memory and (amount := read_memory_used(sys, node)) is not None:
                used[node.id, ORDINARY_PAGES] = amount
            used |= {(node.id, size): amount for size, amount in read_hugepages_used(sys, node).items()}
        return used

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
