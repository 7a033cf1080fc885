"""Score, constrain and rebalance workloads over zones, whatever those stand for. See docs/development/library.md.

The names exported here are the public interface. Nothing does I/O or reads a clock, and no result depends on the
order of its input.
"""

from numapin.scheduling.criteria import Weights, ZoneScore, rank_zones
from numapin.scheduling.errors import SchedulingError
from numapin.scheduling.moves import Balancer, Method, Move, ScoredMove, best_moves, imbalance, possible_moves
from numapin.scheduling.rules import (
    ApartRule,
    CompiledRules,
    Conflict,
    Rule,
    RuleCache,
    TogetherRule,
    ZoneRule,
    compile_rules,
)
from numapin.scheduling.selection import Preference, select_zone
from numapin.scheduling.stats import WorkloadStats, ZoneStats
from numapin.scheduling.topsis import topsis_scores
from numapin.scheduling.usage import (
    Aggregator,
    Placement,
    State,
    Usage,
    Workload,
    all_started,
    identity,
    starting_as_started,
)

__all__ = [
    "Aggregator",
    "ApartRule",
    "Balancer",
    "CompiledRules",
    "Conflict",
    "Method",
    "Move",
    "Placement",
    "Preference",
    "Rule",
    "RuleCache",
    "SchedulingError",
    "ScoredMove",
    "State",
    "TogetherRule",
    "Usage",
    "Weights",
    "Workload",
    "WorkloadStats",
    "ZoneRule",
    "ZoneScore",
    "ZoneStats",
    "all_started",
    "best_moves",
    "compile_rules",
    "identity",
    "imbalance",
    "possible_moves",
    "rank_zones",
    "select_zone",
    "starting_as_started",
    "topsis_scores",
]
