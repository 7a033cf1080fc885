"""What a zone has and uses, and what a workload uses and may use. CPU is in cores and memory in bytes."""

from dataclasses import dataclass

from numapin.scheduling.errors import SchedulingError
from numapin.text import quoted

# Between these two, no load and no sum of squared loads can overflow.
LARGEST_FIGURE = 1e30
_LEAST_CAPACITY = 1e-9
_NUMBERS = (int, float)


@dataclass(frozen=True, slots=True)
class WorkloadStats:
    """`cpu` and `mem` are in use; `maxcpu` and `maxmem` are limits, and a `maxcpu` of 0 means no limit."""

    cpu: float = 0
    maxcpu: float = 0
    mem: float = 0
    maxmem: float = 0

    def __post_init__(self) -> None:
        _check_figures(self)

    def __add__(self, other: "WorkloadStats") -> "WorkloadStats":
        return WorkloadStats(
            self.cpu + other.cpu, self.maxcpu + other.maxcpu, self.mem + other.mem, self.maxmem + other.maxmem
        )


@dataclass(frozen=True, slots=True)
class ZoneStats:
    """`cpu` and `mem` are in use, and may exceed the capacities `maxcpu` and `maxmem`."""

    name: str
    cpu: float = 0
    maxcpu: float = 0
    mem: float = 0
    maxmem: float = 0

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise SchedulingError("bad-name", f"a zone's name must be text, not {quoted(self.name)}")
        _check_figures(self)

    @property
    def has_capacity(self) -> bool:
        """A zone without CPUs or without memory has no load, and takes no part in scoring."""
        return self.maxcpu >= _LEAST_CAPACITY and self.maxmem >= _LEAST_CAPACITY

    @property
    def load(self) -> float:
        """The mean of the CPU load and the memory load; 1 is full."""
        return (self.cpu / self.maxcpu + self.mem / self.maxmem) / 2 if self.has_capacity else 0.0


def check_figure(name: str, value: object) -> None:
    if type(value) is bool or not isinstance(value, _NUMBERS) or not 0 <= value <= LARGEST_FIGURE:
        raise SchedulingError(
            "bad-figure", f"{name} must be a number from 0 to {LARGEST_FIGURE:g}, not {quoted(value)}"
        )


def _check_figures(stats: WorkloadStats | ZoneStats) -> None:
    check_figure("cpu", stats.cpu)
    check_figure("maxcpu", stats.maxcpu)
    check_figure("mem", stats.mem)
    check_figure("maxmem", stats.maxmem)
