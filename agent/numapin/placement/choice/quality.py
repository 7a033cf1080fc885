"""How a set of CPUs falls short of the best that the machine could give a container of its size."""

from typing import NamedTuple

from numapin.placement.choice.cores import best_mix
from numapin.topology.machine import Machine


class Shortcomings(NamedTuple):
    split_core: bool
    """Holds parts of more cores than its size forces: 3 CPUs on two-thread cores must split one, 4 need not."""
    several_nodes: bool
    extra_cache: bool
    """Touches more last-level caches than its size forces."""


def shortcomings(machine: Machine, cpus: int) -> Shortcomings:
    count = cpus.bit_count()
    return Shortcomings(
        split_core=split_cores(machine, cpus) > forced_split_cores(machine, count),
        several_nodes=machine.nodes_of(cpus).bit_count() > 1,
        extra_cache=len(machine.caches_of(cpus)) > forced_caches(machine, count),
    )


def split_cores(machine: Machine, cpus: int) -> int:
    """The number of cores of which `cpus` has a part only."""
    others = machine.with_siblings(cpus) & ~cpus
    return others and (machine.with_siblings(others) & machine.first_threads).bit_count()


def forced_split_cores(machine: Machine, count: int) -> int:
    return 0 if best_mix(machine, machine.online, count)[0] == count else 1


def forced_caches(machine: Machine, count: int) -> int:
    return -(-count // machine.largest_cache)
