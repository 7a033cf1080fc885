"""The moves that the rules allow. Workloads that stay together move as one bundle."""

from collections.abc import Container, Iterator

from numapin.scheduling.compiler import NO_RULES, CompiledRules
from numapin.scheduling.moves import Move
from numapin.scheduling.selection import open_zones, standings
from numapin.scheduling.stats import WorkloadStats
from numapin.scheduling.usage import Placement, State, Usage


def possible_moves(usage: Usage, rules: CompiledRules = NO_RULES, fixed: Container[str] = ()) -> Iterator[Move]:
    """Each bundle to each zone that its rules leave open, by workload and then target.

    A bundle is a started workload with its started partners, and is named after the first of them. It stays put while
    a partner is moving, its members are in different zones, or one of them is `fixed`.
    """
    workloads = usage.workloads
    zones = {name for name, zone in usage.zones.items() if zone.has_capacity}

    def occupies(name: str) -> tuple[str, ...]:
        return workloads[name].placement.zones if name in workloads else ()

    for leader in sorted(workloads):
        group = sorted(name for name in (leader, *rules.together.get(leader, ())) if name in workloads)
        bundle = [name for name in group if workloads[name].state is State.STARTED]
        source = workloads[leader].placement.zone
        if bundle[:1] != [leader] or source not in zones:
            continue
        if any(workloads[name].placement.target is not None for name in group):
            continue
        if any(name in fixed or workloads[name].placement != Placement(source) for name in bundle):
            continue
        stats = sum((workloads[name].stats for name in bundle), WorkloadStats())
        listed = zones.intersection(rules.zone.get(leader) or zones)  # often a few among thousands
        for target in open_zones(standings(leader, rules, listed, occupies, occupies)):
            if target != source:
                yield Move(leader, source, target, stats, tuple(bundle[1:]))
