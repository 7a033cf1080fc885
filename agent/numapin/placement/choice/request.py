"""What is asked of the choice, and its answer."""

from collections.abc import Mapping
from dataclasses import dataclass

from numapin.model.reasons import Reason

Rank = Mapping[int, tuple[float, ...]]
"""By node id; lower is better."""


@dataclass(frozen=True, slots=True)
class CpuRequest:
    """The three flags are requirements. Whole cores, one node and few caches are always preferred."""

    count: int
    """In all, held CPUs included."""
    whole_cores: bool = False
    single_node: bool = False
    single_cache: bool = False
    spread: int = 0
    """Evenly over exactly this many NUMA nodes."""
    held: int = 0
    """CPUs already owned, which stay."""


@dataclass(frozen=True, slots=True)
class Choice:
    cpus: int
    passed_over: Mapping[int, Reason]
    """Why each other NUMA node with CPUs lost."""
