"""Which running workload to move, and where."""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from typing import NamedTuple

from numapin.scheduling.criteria import ResourceLoads, Weights, signed, split_by_capacity
from numapin.scheduling.errors import SchedulingError, choice
from numapin.scheduling.ranking import DEFAULT_WEIGHTS
from numapin.scheduling.spread import ESTIMATE_ERROR, Shift, Spread
from numapin.scheduling.stats import WorkloadStats, ZoneStats
from numapin.scheduling.topsis import best_first, topsis_scores
from numapin.text import quoted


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
