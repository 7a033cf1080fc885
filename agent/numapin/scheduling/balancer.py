"""When a move is worth making."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from numapin.scheduling.criteria import Weights
from numapin.scheduling.errors import choice
from numapin.scheduling.moves import Method, Move, ScoredMove, best_moves
from numapin.scheduling.ranking import DEFAULT_WEIGHTS
from numapin.scheduling.spread import imbalance
from numapin.scheduling.stats import ZoneStats, check_figure

_LEAST_GAIN = 1e-9  # with a margin of 0, rounding must not send a workload back and forth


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
