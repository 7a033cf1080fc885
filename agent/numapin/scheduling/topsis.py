"""TOPSIS: score alternatives by how near they are to the best value of every criterion, and how far from the worst."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numapin.scheduling.errors import SchedulingError

# TOPSIS stretches whatever difference it finds over the whole range from 0 to 1, so rounding noise must not be one.
_NOISE = 1e-14
_TIED = 1e-9


def topsis_scores(rows: Sequence[Sequence[float]], weights: Sequence[float]) -> list[float]:
    """One score from 0 to 1 for each row, higher being better. A negative weight marks a column to minimise."""
    if not all(map(math.isfinite, weights)):
        raise SchedulingError("bad-figure", "every weight must be a finite number")
    if not any(weights):
        raise SchedulingError("zero-weights", "at least one weight must differ from 0")
    if any(len(row) != len(weights) for row in rows):
        raise SchedulingError("bad-figure", f"every row needs {len(weights)} values, one for each weight")
    if not rows:
        return []

    heaviest = max(map(abs, weights))  # scores depend only on the ratios of the weights
    scaled, best, worst = [], [], []
    for column, weight in zip(zip(*rows, strict=True), weights, strict=True):
        if not all(map(math.isfinite, column)):
            raise SchedulingError("bad-figure", "every value to score must be a finite number")
        low, high = min(column), max(column)
        if math.isclose(low, high, rel_tol=_NOISE):
            continue
        largest = max(-low, high)
        length = math.sqrt(math.fsum([(value / largest) ** 2 for value in column]))
        factor = weight / heaviest / length  # its sign turns a column to minimise into one to maximise
        values = [value / largest * factor for value in column]
        scaled.append(values)
        best.append(max(values))
        worst.append(min(values))
    if best == worst:
        return [0.0] * len(rows)

    scores = []
    for row in zip(*scaled, strict=True):
        from_worst = math.dist(row, worst)
        scores.append(from_worst / (from_worst + math.dist(row, best)))
    return scores


def best_first(scores: Sequence[float], name_of: Callable[[int], Any]) -> Iterator[int]:
    """Indices by falling score. Scores within 1e-9 of the best one left are tied, and go by name."""
    tied: list[int] = []
    for index in sorted(range(len(scores)), key=scores.__getitem__, reverse=True):
        if tied and scores[tied[0]] - scores[index] > _TIED:
            yield from sorted(tied, key=name_of)
            tied = []
        tied.append(index)
    yield from sorted(tied, key=name_of)
