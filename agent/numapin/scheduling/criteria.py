"""Ranks zones by the four criteria that score starts and moves, each in time that does not grow with the zones."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numapin.scheduling.errors import SchedulingError
from numapin.scheduling.stats import WorkloadStats, ZoneStats, check_figure
from numapin.scheduling.topsis import best_first, topsis_scores
from numapin.text import quoted


@dataclass(frozen=True, slots=True)
class Weights:
    """How much each criterion counts. Only the ratios matter, and all four criteria are minimised."""

    average_cpu: float = 1
    highest_cpu: float = 2
    average_memory: float = 5
    highest_memory: float = 10

    def __post_init__(self) -> None:
        for name in self.__match_args__:
            check_figure(f"the weight {name}", getattr(self, name))
        if not any(signed(self)):
            raise SchedulingError("zero-weights", "at least one weight must be above 0")


def signed(weights: Weights) -> tuple[float, float, float, float]:
    """The weights as TOPSIS takes them, for rows of the CPU criteria and then the memory criteria."""
    return -weights.average_cpu, -weights.highest_cpu, -weights.average_memory, -weights.highest_memory


class ResourceLoads:
    """The loads of one resource in every zone, asked what its two criteria would be if one or two of them changed.

    The criteria are the root mean square and the maximum. Each has 1 added, or a large ratio between two tiny loads
    would decide the ranking.
    """

    def __init__(self, loads: Sequence[float]) -> None:
        self._loads = loads
        self._squares = math.fsum([load * load for load in loads])
        # Only a source's load falls, so the two highest loads are enough to find the new maximum.
        self._second, self._highest = sorted([0.0, 0.0, *loads])[-2:]

    def after_rise(self, zone: int, load: float) -> tuple[float, float]:
        old = self._loads[zone]
        squares = self._squares + (load * load - old * old)
        return 1 + math.sqrt(squares / len(self._loads)), 1 + (load if load > self._highest else self._highest)

    def after_shift(self, source: int, source_load: float, target: int, target_load: float) -> tuple[float, float]:
        loads = self._loads
        old_source, old_target = loads[source], loads[target]
        fall = old_source * old_source - source_load * source_load
        squares = self._squares + (target_load * target_load - old_target * old_target - fall)
        # Comparisons, since calls to max() would double the time of this, the innermost loop.
        highest = self._second if old_source == self._highest else self._highest
        if source_load > highest:
            highest = source_load
        if target_load > highest:
            highest = target_load
        return 1 + math.sqrt(squares / len(loads) if squares > 0 else 0), 1 + highest


def split_by_capacity(zones: Iterable[ZoneStats]) -> tuple[list[ZoneStats], list[ZoneStats]]:
    """The zones that can be scored, and the rest."""
    usable: list[ZoneStats] = []
    empty: list[ZoneStats] = []
    names = set()
    for zone in zones:
        if zone.name in names:
            raise SchedulingError("duplicate-zone", f"the zone {quoted(zone.name)} is listed twice")
        names.add(zone.name)
        (usable if zone.has_capacity else empty).append(zone)
    return usable, empty


DEFAULT_WEIGHTS = Weights()


class ZoneScore(NamedTuple):
    name: str
    score: float


def rank_zones(
    zones: Iterable[ZoneStats], workload: WorkloadStats, weights: Weights = DEFAULT_WEIGHTS
) -> list[ZoneScore]:
    """Every zone, best first, by how evenly all zones would be loaded with the workload there at its limits.

    Scores run from 0 to 1 and compare only within one call. They do not say that the workload fits. Ties go by name,
    and zones without capacity come last with a score of 0.
    """
    usable, empty = split_by_capacity(zones)
    cpu = ResourceLoads([zone.cpu / zone.maxcpu for zone in usable])
    memory = ResourceLoads([zone.mem / zone.maxmem for zone in usable])
    rows = [
        cpu.after_rise(index, (zone.cpu + (workload.maxcpu or zone.maxcpu)) / zone.maxcpu)
        + memory.after_rise(index, (zone.mem + workload.maxmem) / zone.maxmem)
        for index, zone in enumerate(usable)
    ]
    scores = topsis_scores(rows, signed(weights))
    names = [zone.name for zone in usable]
    ranked = [ZoneScore(names[index], scores[index]) for index in best_first(scores, names.__getitem__)]
    return ranked + sorted(ZoneScore(zone.name, 0.0) for zone in empty)
