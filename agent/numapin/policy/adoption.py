"""Recognises the exclusive CPUs of running containers that the ledger does not know.

That happens after a lost store, and when numapin takes over from another manager. A cpuset is trusted because only the
host can set it. The variable NUMAPIN_CPUS can be forged, so it only ever picks a part of the cpuset.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from numapin.policy.plan import Plan
from numapin.topology.cpuset import mask_of, members, union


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
    in_use = taken | plan.reserved | shared | union(candidate.cpuset for candidate in candidates.values())
    found = {}
    for name, candidate in candidates.items():
        cpus = _with_hidden_threads(plan, candidate, _own_part(candidate, shared), in_use)
        vouched = cpus & candidate.cpuset == candidate.announced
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


def _own_part(candidate: Candidate, shared: int) -> int:
    if not candidate.mixed:
        return candidate.cpuset
    announced = candidate.announced
    is_current = announced.bit_count() == candidate.size or (announced and candidate.one_thread_per_core)
    return announced if is_current and not announced & ~candidate.cpuset else candidate.cpuset & ~shared


def _with_hidden_threads(plan: Plan, candidate: Candidate, cpus: int, in_use: int) -> int:
    """With one thread per core, the threads that it owns besides are higher ones that nobody runs on."""
    if not candidate.one_thread_per_core or cpus.bit_count() >= candidate.size:
        return cpus
    higher = [
        other
        for cpu in members(cpus & plan.machine.online)
        for other in members(plan.machine.core_of[cpu])
        if other > cpu
    ]
    idle_first = sorted(higher, key=lambda cpu: in_use >> cpu & 1)
    return cpus | mask_of(idle_first[: candidate.size - cpus.bit_count()])
