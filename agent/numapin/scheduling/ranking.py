"""Where to start a workload."""

from collections.abc import Iterable
from typing import NamedTuple

from numapin.scheduling.criteria import ResourceLoads, Weights, signed, split_by_capacity
from numapin.scheduling.stats import WorkloadStats, ZoneStats
from numapin.scheduling.topsis import best_first, topsis_scores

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
