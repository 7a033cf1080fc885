"""Imbalance: the standard deviation of the zones' loads over their mean."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

from numapin.scheduling.criteria import split_by_capacity
from numapin.scheduling.stats import ZoneStats

ESTIMATE_ERROR = 5e-7

Shift = tuple[float, float, float, float]
"""A move's effect: the source's load before and after it, then the target's."""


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
