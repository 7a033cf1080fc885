"""The choice of exclusive CPUs.

It narrows in three steps: NUMA nodes (`nodes`), then last-level caches and cores (both in `packing`).
Each step works out the CPUs that its few candidates would give and keeps the cleanest, tightest result. None tries
every subset, yet a request is refused only when no set of free CPUs meets its requirements.
"""

from numapin.placement.choice.choose import choose_cpus, drop_newest
from numapin.placement.choice.packing import Shortcomings, shortcomings
from numapin.placement.choice.request import Choice, CpuRequest

__all__ = ["Choice", "CpuRequest", "Shortcomings", "choose_cpus", "drop_newest", "shortcomings"]
