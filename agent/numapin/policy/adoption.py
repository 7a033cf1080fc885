"""Recognises the exclusive CPUs of running containers that the ledger does not know.

That happens after a lost store, and when numapin takes over from another manager. A cpuset is trusted because only the
host can set it. The variable NUMAPIN_CPUS can be forged, so it only ever picks a part of the cpuset.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from numapin.policy.plan import Plan
from numapin.topology.cpuset import union


class Candidate(NamedTuple):
    cpuset: int
    size: int
    announced: int
    mixed: bool
    one_thread_per_core: bool
    may_use_isolated: bool


def adopt(plan: Plan, taken: int, candidates: Mapping[str, Candidate], other_cpusets: set[int]) -> dict[str, int]:
    """The CPUs of each candidate, by id, whose cpuset is right-sized and its own."""
    shared = union(other_cpusets)
    found = {}
    for name, candidate in candidates.items():
        cpus = _own_part(plan, candidate, shared)
        vouched = cpus == candidate.announced
        open_to_it = plan.ordinary | (plan.isolated if candidate.may_use_isolated or vouched else 0)
        is_a_pool = candidate.cpuset in other_cpusets and not vouched
        if cpus.bit_count() == candidate.size and not cpus & (taken | ~open_to_it) and not is_a_pool:
            found[name] = cpus
    users = Counter(found.values())
    adopted = {}
    for name in sorted(found, key=lambda each: found[each] != candidates[each].announced):
        cpus = found[name]
        if not cpus & taken and (users[cpus] == 1 or cpus == candidates[name].announced):
            adopted[name] = cpus
            taken |= cpus
    return adopted


def _own_part(plan: Plan, candidate: Candidate, shared: int) -> int:
    cpus = candidate.cpuset
    if candidate.one_thread_per_core:
        cpus = plan.machine.with_siblings(cpus) if cpus.bit_count() < candidate.size else cpus
    if not candidate.mixed:
        return cpus
    if candidate.announced.bit_count() == candidate.size and not candidate.announced & ~cpus:
        return candidate.announced
    return cpus & ~shared
