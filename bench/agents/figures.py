"""Rows of the result table."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

Rounds = Sequence[Sequence[float]]
Statistic = Callable[[Sequence[float]], float]


class Row(NamedTuple):
    measure: str
    numapin: str
    other: str = ""
    ratio: str = ""
    target: str = ""
    verdict: str = ""

    def __str__(self) -> str:
        return f"| {' | '.join(self)} |"


HEADER = Row("Measure", "numapin", "Compared with", "Ratio (range over rounds)", "Target", "Holds")


def percentile(samples: Sequence[float], fraction: float) -> float:
    return sorted(samples)[math.ceil(len(samples) * fraction) - 1]


def p50(samples: Sequence[float]) -> float:
    return percentile(samples, 0.5)


def p99(samples: Sequence[float]) -> float:
    return percentile(samples, 0.99)


def mean(samples: Sequence[float]) -> float:
    return sum(samples) / len(samples)


def duration(seconds: float) -> str:
    if seconds < 0.001:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def mebibytes(size: float) -> str:
    return f"{size / 2**20:.1f} MiB"


def compared(
    measure: str,
    ours: Rounds,
    other: str,
    theirs: Rounds,
    statistic: Statistic = p50,
    at_most: float | None = None,
    show: Callable[[float], str] = duration,
) -> Row:
    """The figures are taken over all samples. The range is that of the same ratio within each round."""
    our_figure, their_figure = (statistic([each for samples in side for each in samples]) for side in (ours, theirs))
    ratio = our_figure / their_figure
    by_round = [statistic(mine) / statistic(yours) for mine, yours in zip(ours, theirs, strict=True)]
    spread = f" ({min(by_round):.3g} to {max(by_round):.3g})" if len(by_round) > 1 else ""
    row = Row(measure, show(our_figure), f"{other}: {show(their_figure)}", f"{ratio:.3g}{spread}")
    return row._replace(target=f"at most {at_most}", verdict=_verdict(ratio <= at_most)) if at_most else row


def checked(measure: str, figure: str, target: str, holds: bool) -> Row:
    return Row(measure, figure, target=target, verdict=_verdict(holds))


def _verdict(holds: bool) -> str:
    return "yes" if holds else "**no**"
