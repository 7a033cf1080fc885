"""A histogram of NRI reply times. The library's own takes a lock and walks its buckets at each observation."""

from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily

_BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 1.0, 2.0)  # the runtime waits 2 s


class ReplyTimes:
    def __init__(self) -> None:
        self._counts: dict[str, list[int]] = defaultdict(lambda: [0] * (len(_BOUNDS) + 1))
        self._seconds: dict[str, float] = defaultdict(float)

    def observe(self, method: str, seconds: float) -> None:
        self._counts[method][bisect_left(_BOUNDS, seconds)] += 1
        self._seconds[method] += seconds

    def family(self, name: str, documentation: str) -> HistogramMetricFamily:
        histogram = HistogramMetricFamily(name, documentation, labels=["method"])
        for method, counts in sorted(self._counts.items()):
            buckets = zip([*map(str, _BOUNDS), "+Inf"], accumulate(counts), strict=True)
            histogram.add_metric([method], list(buckets), self._seconds[method])
        return histogram
