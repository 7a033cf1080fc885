"""Which running workload to move, where to, and when that is worth it.

Imbalance is the standard deviation of the zones' loads over their mean. Workloads that stay together move as a bundle.
"""

import heapq
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from fractions import Fraction
from itertools import islice
from typing import NamedTuple

from numapin.scheduling.criteria import DEFAULT_WEIGHTS, ResourceLoads, Weights, signed, split_by_capacity
from numapin.scheduling.errors import SchedulingError, choice
from numapin.scheduling.rules import NO_RULES, CompiledRules
from numapin.scheduling.selection import open_zones, standings
from numapin.scheduling.stats import WorkloadStats, ZoneStats, check_figure
from numapin.scheduling.topsis import best_first, topsis_scores
from numapin.scheduling.usage import Placement, State, Usage
from numapin.text import quoted

ESTIMATE_ERROR = 5e-7

Shift = tuple[float, float, float, float]
"""A move's effect: the source's load before and after it, then the target's."""

_LEAST_GAIN = 1e-9  # with a margin of 0, rounding must not send a workload back and forth


def imbalance(zones: Iterable[ZoneStats], *, normalised: bool = False) -> float:
    """From 0, for equal loads, to sqrt(n - 1), for one loaded zone among n; `normalised` divides by that maximum.

    Zones without capacity are left out. Fewer than two zones, or none with any load, give 0.
    """
    loads = [zone.load for zone in split_by_capacity(zones)[0]]
    total = math.fsum(loads)
    if len(loads) < 2 or not total or min(loads) == max(loads):
        return 0.0
    count = len(loads)
    variation = math.sqrt(math.fsum([(load / total * count - 1) ** 2 for load in loads]) / count)
    return variation / math.sqrt(count - 1) if normalised else variation


class Spread:
    """The zones' loads, asked what the imbalance would be after a move, in time that does not grow with their number.

    Swapping two terms of a sum of squares loses half the digits near perfect balance. So there is a quick estimate to
    shortlist moves, and an exact form in rational numbers under which equal moves tie.
    """

    def __init__(self, loads: Sequence[float]) -> None:
        self._count = len(loads)
        self._exact_sum = sum(map(Fraction, loads))
        self._exact_squares = sum(Fraction(load) ** 2 for load in loads)
        self._sum, self._squares = float(self._exact_sum), float(self._exact_squares)
        self._known: dict[Shift, float] = {}

    def estimate(self, shift: Shift) -> float:
        """Within ESTIMATE_ERROR of `exact`."""
        old_source, source, old_target, target = shift
        total = self._sum - old_source - old_target + source + target
        squares = self._squares - old_source * old_source - old_target * old_target + source * source + target * target
        if squares <= self._squares / 50 or squares < 1e-200:  # too few digits are left
            return self.exact(shift)
        squared = self._count * squares / (total * total) - 1
        return math.sqrt(squared) if squared > 0 else 0.0

    def exact(self, shift: Shift) -> float:
        if shift not in self._known:
            old_source, source, old_target, target = map(Fraction, shift)
            total = self._exact_sum - old_source - old_target + source + target
            squares = self._exact_squares - old_source**2 - old_target**2 + source**2 + target**2
            self._known[shift] = math.sqrt(self._count * squares / total**2 - 1) if total else 0.0
        return self._known[shift]


class Method(StrEnum):
    BRUTEFORCE = "bruteforce"
    """The lowest imbalance afterwards."""
    TOPSIS = "topsis"
    """The criteria and weights of `rank_zones`."""


@dataclass(frozen=True, slots=True)
class Move:
    """`stats` is all that moves: the workload's own, and those of the `companions` that go with it."""

    workload: str
    source: str
    target: str
    stats: WorkloadStats
    companions: tuple[str, ...] = ()


class ScoredMove(NamedTuple):
    move: Move
    imbalance: float
    """After the move. It may be higher than before."""


class Step(NamedTuple):
    """A move as it is shown to a person, with the imbalance before and after it."""

    workload: str
    source: str
    target: str
    before: float
    after: float

    @classmethod
    def of(cls, move: Move, before: float, after: float) -> "Step":
        companions = f" with {', '.join(move.companions)}" if move.companions else ""
        return cls(move.workload + companions, move.source, move.target, before, after)

    def __str__(self) -> str:
        return (
            f"move {self.workload} from {self.source} to {self.target}: "
            f"the imbalance falls from {self.before:.2f} to {self.after:.2f}"
        )


def best_moves(
    zones: Iterable[ZoneStats],
    moves: Iterable[Move],
    limit: int = 1,
    method: Method | str = Method.BRUTEFORCE,
    weights: Weights = DEFAULT_WEIGHTS,
) -> list[ScoredMove]:
    """At most `limit` of the moves, best first, each judged as if it were the only one made.

    Ties go by workload, source and target. Nothing checks that a move fits, or that it beats staying put.
    """
    method = choice(Method, method)
    if not isinstance(limit, int) or limit < 0:
        raise SchedulingError("bad-figure", f"the limit must be a whole number from 0 up, not {quoted(limit)}")
    scorer, candidates = _Scorer(zones), list(moves)
    limit = min(limit, len(candidates))
    if not limit:
        return []
    if method is Method.TOPSIS:
        return scorer.by_topsis(candidates, limit, weights)
    return scorer.by_imbalance(candidates, limit)


def imbalance_order(scored: ScoredMove) -> tuple[object, ...]:
    return math.trunc(scored.imbalance * 1e15), *_name(scored.move)


def _name(move: Move) -> tuple[object, ...]:
    return move.workload, move.source, move.target, move.stats.cpu, move.stats.mem, move.companions


class _Scorer:
    def __init__(self, zones: Iterable[ZoneStats]) -> None:
        self._zones, self._empty = split_by_capacity(zones)
        self._index = {zone.name: index for index, zone in enumerate(self._zones)}
        self._loads = [zone.load for zone in self._zones]
        self._spread = Spread(self._loads)

    def by_imbalance(self, moves: Sequence[Move], limit: int) -> list[ScoredMove]:
        estimates = [self._spread.estimate(self._shift(move)) for move in moves]
        cutoff = heapq.nsmallest(limit, estimates)[-1] + 2 * ESTIMATE_ERROR
        shortlist = (self._scored(move) for move, estimate in zip(moves, estimates, strict=True) if estimate <= cutoff)
        return heapq.nsmallest(limit, shortlist, key=imbalance_order)

    def by_topsis(self, moves: Sequence[Move], limit: int, weights: Weights) -> list[ScoredMove]:
        cpu = ResourceLoads([zone.cpu / zone.maxcpu for zone in self._zones])
        memory = ResourceLoads([zone.mem / zone.maxmem for zone in self._zones])
        rows = []
        for move in moves:
            source, source_cpu, source_memory, target, target_cpu, target_memory = self._effect(move)
            rows.append(
                cpu.after_shift(source, source_cpu, target, target_cpu)
                + memory.after_shift(source, source_memory, target, target_memory)
            )
        order = best_first(topsis_scores(rows, signed(weights)), lambda index: _name(moves[index]))
        return [self._scored(moves[index]) for index in islice(order, limit)]

    def _scored(self, move: Move) -> ScoredMove:
        return ScoredMove(move, self._spread.exact(self._shift(move)))

    def _shift(self, move: Move) -> Shift:
        source, source_cpu, source_memory, target, target_cpu, target_memory = self._effect(move)
        loads = self._loads
        return loads[source], (source_cpu + source_memory) / 2, loads[target], (target_cpu + target_memory) / 2

    def _effect(self, move: Move) -> tuple[int, float, float, int, float, float]:
        """The source's index and its CPU and memory loads after the move, then the same for the target."""
        source_index, target_index = self._index.get(move.source), self._index.get(move.target)
        if source_index is None or target_index is None or source_index == target_index:
            raise self._fault(move)
        source, target = self._zones[source_index], self._zones[target_index]
        cpu, memory = move.stats.cpu, move.stats.mem
        return (
            source_index,
            (source.cpu - cpu) / source.maxcpu if source.cpu > cpu else 0.0,
            (source.mem - memory) / source.maxmem if source.mem > memory else 0.0,
            target_index,
            (target.cpu + cpu) / target.maxcpu,
            (target.mem + memory) / target.maxmem,
        )

    def _fault(self, move: Move) -> SchedulingError:
        subject = f"cannot move {quoted(move.workload)}"
        if move.source == move.target:
            return SchedulingError("same-zone", f"{subject}: {quoted(move.source)} is both source and target")
        name = move.target if move.source in self._index else move.source
        if any(zone.name == name for zone in self._empty):
            return SchedulingError("no-capacity", f"{subject}: the zone {quoted(name)} has no CPUs or no memory")
        return SchedulingError("unknown-zone", f"{subject}: there is no zone {quoted(name)}")


@dataclass
class Balancer:
    """Proposes one move once the imbalance has been above `threshold` for `hold` rounds in a row.

    The move must lower the imbalance by the fraction `margin`, so under steady load the moves come to an end.
    """

    threshold: float = 0.3
    margin: float = 0.1
    hold: int = 3
    method: Method = Method.BRUTEFORCE
    weights: Weights = DEFAULT_WEIGHTS
    _rounds_above: int = field(default=0, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("threshold", "margin", "hold"):
            check_figure(name, getattr(self, name))
        self.method = choice(Method, self.method)

    def round(self, zones: Sequence[ZoneStats], moves: Iterable[Move]) -> ScoredMove | None:
        """Call at a steady interval, but not while a move is under way. `moves` is read only when one is due."""
        before = imbalance(zones)
        self._rounds_above = self._rounds_above + 1 if before > self.threshold else 0
        if self._rounds_above < max(self.hold, 1):
            return None
        self.reset()
        best = best_moves(zones, moves, 1, self.method, self.weights)
        return best[0] if best and gains(before, best[0].imbalance, self.margin) else None

    def reset(self) -> None:
        """Start counting the rounds afresh."""
        self._rounds_above = 0


def gains(before: float, after: float, margin: float) -> bool:
    return before - after >= max(margin * before, _LEAST_GAIN)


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
