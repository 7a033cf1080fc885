"""Which workloads are in which zones, and the views of that which scoring takes as input."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from types import MappingProxyType

from numapin.scheduling.errors import SchedulingError, choice
from numapin.scheduling.stats import WorkloadStats, ZoneStats
from numapin.text import quoted


class State(StrEnum):
    STOPPED = "stopped"
    STARTING = "starting"
    STARTED = "started"


@dataclass(frozen=True, slots=True)
class Placement:
    """Stationary in `zone`, or moving from there to `target` and so a member of both."""

    zone: str
    target: str | None = None

    def __post_init__(self) -> None:
        if self.zone == self.target:
            raise SchedulingError("same-zone", f"{quoted(self.zone)} cannot be both source and target")

    @property
    def zones(self) -> tuple[str, ...]:
        return (self.zone,) if self.target is None else (self.zone, self.target)


@dataclass(frozen=True, slots=True)
class Workload:
    stats: WorkloadStats
    placement: Placement
    state: State = State.STARTED

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", choice(State, self.state))


Aggregator = Callable[[ZoneStats, Sequence[Workload]], ZoneStats]
"""Turns a zone's base stats and its members into the stats to score it by."""


def identity(zone: ZoneStats, members: Sequence[Workload]) -> ZoneStats:
    """The base stats alone, for when they are measured."""
    return zone


def all_started(zone: ZoneStats, members: Sequence[Workload]) -> ZoneStats:
    """Adds every member at its limits, for when nothing is measured. A member with no CPU limit fills the zone."""
    cpu = math.fsum([zone.cpu, *(member.stats.maxcpu or zone.maxcpu for member in members)])
    memory = math.fsum([zone.mem, *(member.stats.maxmem for member in members)])
    return replace(zone, cpu=cpu, mem=memory)


def starting_as_started(zone: ZoneStats, members: Sequence[Workload]) -> ZoneStats:
    """Adds the starting members at their limits, since measurements do not show them yet."""
    return all_started(zone, [member for member in members if member.state is State.STARTING])


class Usage:
    """Zones and their workloads. An operation that raises has changed nothing."""

    def __init__(self, zones: Iterable[ZoneStats] = ()) -> None:
        self._zones: dict[str, ZoneStats] = {}
        self._members: dict[str, set[str]] = {}
        self._workloads: dict[str, Workload] = {}
        for zone in zones:
            self.add_zone(zone)

    @property
    def zones(self) -> Mapping[str, ZoneStats]:
        return MappingProxyType(self._zones)

    @property
    def workloads(self) -> Mapping[str, Workload]:
        return MappingProxyType(self._workloads)

    def members(self, zone: str) -> list[str]:
        self._require_zone(zone)
        return sorted(self._members[zone])

    def aggregate(self, aggregator: Aggregator = identity) -> list[ZoneStats]:
        """One record for each zone, by name."""
        return [
            aggregator(self._zones[zone], [self._workloads[name] for name in self.members(zone)])
            for zone in sorted(self._zones)
        ]

    def add_zone(self, zone: ZoneStats) -> None:
        if zone.name in self._zones:
            raise SchedulingError("duplicate-zone", f"there is a zone {quoted(zone.name)} already")
        self._zones[zone.name] = zone
        self._members[zone.name] = set()

    def remove_zone(self, zone: str) -> None:
        """Its stationary workloads go with it, and a moving one stays in its other zone. Unknown zones are ignored."""
        self._zones.pop(zone, None)
        for name in self._members.pop(zone, ()):
            workload = self._workloads.pop(name)
            for other in set(workload.placement.zones) - {zone}:
                self._workloads[name] = replace(workload, placement=Placement(other))

    def add_workload(self, name: str, workload: Workload) -> None:
        if name in self._workloads:
            raise SchedulingError("duplicate-workload", f"there is a workload {quoted(name)} already")
        self._put(name, workload)

    def remove_workload(self, name: str) -> None:
        """Unknown workloads are ignored."""
        if workload := self._workloads.pop(name, None):
            for zone in workload.placement.zones:
                self._members[zone].remove(name)

    def begin_move(self, name: str, target: str) -> None:
        """The workload counts in both zones until `finish_move`."""
        workload = self._require_workload(name)
        if workload.placement.target is not None:
            raise SchedulingError("already-moving", f"{quoted(name)} is moving to {quoted(workload.placement.target)}")
        self._put(name, replace(workload, placement=Placement(workload.placement.zone, target)))

    def finish_move(self, name: str) -> None:
        workload = self._require_workload(name)
        if workload.placement.target is None:
            raise SchedulingError("not-moving", f"{quoted(name)} is not moving")
        self._put(name, replace(workload, placement=Placement(workload.placement.target)))

    def _put(self, name: str, workload: Workload) -> None:
        for zone in workload.placement.zones:
            self._require_zone(zone)
        self.remove_workload(name)
        self._workloads[name] = workload
        for zone in workload.placement.zones:
            self._members[zone].add(name)

    def _require_zone(self, zone: str) -> None:
        if zone not in self._zones:
            raise SchedulingError("unknown-zone", f"there is no zone {quoted(zone)}")

    def _require_workload(self, name: str) -> Workload:
        if name not in self._workloads:
            raise SchedulingError("unknown-workload", f"there is no workload {quoted(name)}")
        return self._workloads[name]
