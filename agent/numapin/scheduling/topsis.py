"""TOPSIS: score alternatives by how near they are to the best value of every criterion, and how far from the worst."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from operator import mul
from typing import Any

from numapin.scheduling.errors import SchedulingError

# TOPSIS stretches whatever difference it finds over the whole range from 0 to 1, so rounding noise must not be one.
_NOISE = 1e-14
_TIED = 1e-9
_LARGEST = 1e100


def topsis_scores(rows: Sequence[Sequence[float]], weights: Sequence[float]) -> list[float]:
    """One score from 0 to 1 for each row, higher being better. A negative weight marks a column to minimise."""
    if not all(map(math.isfinite, weights)):
        raise SchedulingError("bad-figure", "every weight must be a finite number")
    if not any(weights):
        raise SchedulingError("zero-weights", "at least one weight must differ from 0")
    if set(map(len, rows)) - {len(weights)}:
        raise SchedulingError("bad-figure", f"every row needs {len(weights)} values, one for each weight")
    if not rows:
        return []

    heaviest = max(map(abs, weights))  # scores depend only on the ratios of the weights
    scaled, best, worst = [], [], []
    for index, weight in enumerate(weights):
        column = [row[index] for row in rows]
        low, high = min(column), max(column)
        length = math.sqrt(math.fsum(map(mul, column, column))) if max(-low, high) <= _LARGEST else math.nan
        if math.isnan(length):
            raise SchedulingError("bad-figure", f"every value must be a number from {-_LARGEST:g} to {_LARGEST:g}")
        if length and not math.isclose(low, high, rel_tol=_NOISE):
            factor = weight / heaviest / length  # its sign turns a column to minimise into one to maximise
            scaled.append([value * factor for value in column])
            best.append((high if factor > 0 else low) * factor)
            worst.append((low if factor > 0 else high) * factor)
    if best == worst:
        return [0.0] * len(rows)

    to_best = map(math.dist, zip(*scaled, strict=True), repeat(tuple(best)))
    to_worst = map(math.dist, zip(*scaled, strict=True), repeat(tuple(worst)))
    return [far / (far + near) for near, far in zip(to_best, to_worst, strict=True)]


def best_first(scores: Sequence[float], name_of: Callable[[int], Any]) -> Iterator[int]:
    """Indices by falling score. Scores within 1e-9 of the best one left are tied, and go by name."""
    tied: list[int] = []
    for index in sorted(range(len(scores)), key=scores.__getitem__, reverse=True):
        if tied and scores[tied[0]] - scores[index] > _TIED:
            yield from sorted(tied, key=name_of) if len(tied) > 1 else tied
            tied = []
        tied.append(index)
    yield from sorted(tied, key=name_of)
