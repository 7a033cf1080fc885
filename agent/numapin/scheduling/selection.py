"""One zone for a workload, from the rules, the scores and where its partners are."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

from numapin.scheduling.errors import SchedulingError, choice
from numapin.scheduling.rules import CompiledRules
from numapin.scheduling.topsis import best_first
from numapin.scheduling.usage import Placement
from numapin.text import quoted

ZonesOf = Callable[[str], Iterable[str]]


class Preference(StrEnum):
    NONE = "none"
    """Stay, if the rules allow it."""
    BEST_SCORE = "best-score"
    TRY_NEXT = "try-next"
    """After a failed start: the next zone down the ranking."""


class Standing(NamedTuple):
    """What the rules say about one zone for one workload."""

    priority: int
    rivals: int
    """How many workloads there it is to be apart from."""
    partners: int
    """How many workloads there it is to be together with."""


def standings(
    workload: str, rules: CompiledRules, zones: Collection[str], occupies: ZonesOf, ends_up_in: ZonesOf
) -> dict[str, Standing]:
    """For each zone that the workload may use. Rivals count wherever they are, and partners where they are going."""
    priorities = rules.zone.get(workload) or dict.fromkeys(zones, 0)
    rivals = Counter(zone for other in rules.apart.get(workload, ()) for zone in occupies(other))
    partners = Counter(zone for other in rules.together.get(workload, ()) for zone in ends_up_in(other))
    return {zone: Standing(priorities[zone], rivals[zone], partners[zone]) for zone in zones if zone in priorities}


def open_zones(allowed: Mapping[str, Standing]) -> list[str]:
    """Those of the highest priority that hold no rival. A lower priority is never a fallback."""
    highest = max((standing.priority for standing in allowed.values()), default=0)
    return sorted(zone for zone, standing in allowed.items() if standing.priority == highest and not standing.rivals)


def select_zone(
    workload: str,
    rules: CompiledRules,
    scores: Mapping[str, float],
    placements: Mapping[str, Placement],
    *,
    current: str | None = None,
    preference: Preference | str = Preference.NONE,
    failback: bool = True,
    failed: Collection[str] = (),
    return_to: str | None = None,
) -> str | None:
    """The zone to run in, or None if the rules leave none.

    `scores` has every online zone, higher being better, and `placements` the other workloads. Without `failback`, a
    workload stays in an allowed zone although one of higher priority is back. `failed` are the zones that try-next
    skips. `return_to`, such as a zone left for maintenance, wins if the rules allow it.
    """
    preference = choice(Preference, preference)
    for zone, score in scores.items():
        if not math.isfinite(score):
            raise SchedulingError("bad-figure", f"the score of {quoted(zone)} must be a finite number, not {score}")

    def occupies(other: str) -> list[str]:
        return [zone for zone in placements[other].zones if zone in scores] if other in placements else []

    allowed = standings(workload, rules, scores, occupies, ends_up_in=lambda other: occupies(other)[-1:])
    stays = preference is Preference.NONE
    if stays and not failback and current in allowed and (allowed[current].partners or not allowed[current].rivals):
        return current

    trying_next = preference is Preference.TRY_NEXT
    zones = [zone for zone in open_zones(allowed) if not (trying_next and zone in failed)]
    if any(allowed[zone].partners for zone in zones):
        zones = [max(zones, key=lambda zone: allowed[zone].partners)]
    if return_to in zones:
        return return_to
    if stays and current in zones:
        return current

    ranked = [zones[index] for index in best_first([scores[zone] for zone in zones], zones.__getitem__)]
    if trying_next and current in ranked:
        return ranked[(ranked.index(current) + 1) % len(ranked)]
    return ranked[0] if ranked else None
