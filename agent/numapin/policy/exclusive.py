"""Finds exclusive CPUs: meets every requirement or refuses, and gives up preferences one by one, noting each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from numapin.errors import Refusal
from numapin.policy.choice import Choice, CpuRequest, choose_cpus, drop_newest, shortcomings
from numapin.policy.config import Config
from numapin.policy.guarantees import Constraints, CoreKind, Level
from numapin.policy.ledger import Decision, Ledger
from numapin.policy.options import OFF, Isolation
from numapin.policy.plan import Plan
from numapin.policy.steering import UNSTEERED, Steering
from numapin.quantity import format_millis
from numapin.text import counted
from numapin.topology.cpuset import format_cpulist, union
from numapin.topology.machine import Machine


@dataclass(frozen=True, slots=True)
class Need:
    count: int
    constraints: Constraints
    rule: str
    shared_requests: int
    """Millicores that the shared CPUs must still cover afterwards."""
    isolated: Isolation = OFF
    spread: int | Literal["all", "needed"] = 0
    steering: Steering = UNSTEERED
    among: int = -1
    held: int = 0
    inherited: int = 0
    """Free CPUs to try first: those that a finished container of its pod leaves."""


class Found(NamedTuple):
    cpus: int
    decision: Decision


def required(count: int, constraints: Constraints, config: Config, held: int = 0) -> CpuRequest:
    return CpuRequest(
        count,
        whole_cores=Level.REQUIRE in (constraints.whole_cores, config.whole_cores),
        single_node=Level.REQUIRE in (constraints.single_numa_node, config.single_numa_node),
        single_cache=Level.REQUIRE in (constraints.single_cache, config.single_cache),
        held=held,
    )


def find_cpus(plan: Plan, ledger: Ledger, need: Need) -> Found:
    machine, steering = plan.machine, need.steering
    request = required(need.count, need.constraints, plan.config, need.held)
    within = need.among & machine.cpus_of(steering.allowed) if steering.pulls else need.among
    if not within and steering.pulls:
        raise Refusal(
            f"no NUMA node will do for {counted(need.count, 'exclusive CPU')}: {steering.requirements(machine)}"
        )
    free = within & ~ledger.exclusive
    isolated = need.isolated
    if need.held and isolated is not Level.REQUIRE:
        isolated = Level.REQUIRE if need.held & plan.isolated else OFF  # a grant is never part isolated
    unmet: list[str] = []
    if isolated != OFF:
        try:
            return _found(machine, _shaped(machine, free & plan.isolated, request, need), need, unmet)
        except Refusal as refusal:
            if isolated is Level.REQUIRE:
                raise _explained(f"isolated CPUs: {refusal}", plan, ledger, need) from None
            unmet.append(f"not on isolated CPUs: {_explained(str(refusal), plan, ledger, need)}")
    try:
        choice = _shaped(machine, free & plan.ordinary, request, need)
    except Refusal as refusal:
        raise _explained(str(refusal), plan, ledger, need) from None
    _leave_shared_cpus(plan.ordinary & ~ledger.exclusive, choice.cpus & ~need.held, need)
    return _found(machine, choice, need, unmet)


def shrink(plan: Plan, portions: Sequence[int], count: int, constraints: Constraints) -> tuple[int, ...]:
    """Gives back the newest CPUs, or others where that would break a requirement."""
    kept = drop_newest(plan.machine, portions, count)
    request = required(count, constraints, plan.config)
    if request.whole_cores and plan.machine.whole_cores_in(union(kept)) != union(kept):
        return (choose_cpus(plan.machine, union(portions), request).cpus,)
    return kept


def usable_cpus(machine: Machine, cpus: int, constraints: Constraints) -> int:
    if not constraints.one_thread_per_core:
        return cpus
    return union(held & -held for core in machine.cores if (held := core & cpus))


def compromises(machine: Machine, cpus: int, constraints: Constraints, *, spread: bool = False) -> list[str]:
    falls_short = shortcomings(machine, cpus)
    unmet = []
    if falls_short.split_core or (constraints.one_thread_per_core and machine.with_siblings(cpus) != cpus):
        unmet.append(
            f"not on whole cores: the siblings {format_cpulist(machine.with_siblings(cpus) & ~cpus)} are not its own"
        )
    if falls_short.several_nodes and not spread:
        unmet.append(f"not on one NUMA node: it spans nodes {format_cpulist(machine.nodes_of(cpus))}")
    if falls_short.extra_cache and not spread:
        unmet.append(f"not in as few last-level caches as its size allows: it uses {len(machine.caches_of(cpus))}")
    if cpus & ~_of_kind(machine, constraints.core_kind):
        unmet.append(f"not all on {constraints.core_kind} cores: too few were free")
    elif len(machine.kinds) > 1 and sum(bool(kind & cpus) for kind in machine.kinds) > 1:
        unmet.append("on cores of different speeds: numapin.dev/core-kind asks for one kind")
    return unmet


def _of_kind(machine: Machine, kind: CoreKind | None) -> int:
    if kind is None:
        return machine.online
    return machine.kinds[0 if kind is CoreKind.PERFORMANCE else -1]


def _shaped(machine: Machine, free: int, request: CpuRequest, need: Need) -> Choice:
    rank = need.steering.rank or None
    for area, spread in _preferred(machine, free, need):
        try:
            return choose_cpus(machine, area, replace(request, spread=spread), rank)
        except Refusal:
            continue
    return choose_cpus(machine, free, request, rank)


def _preferred(machine: Machine, free: int, need: Need) -> Iterator[tuple[int, int]]:
    """The (CPUs, number of nodes) to try before settling for any free CPUs in any shape."""
    kind = free & _of_kind(machine, need.constraints.core_kind)
    inherited = kind & need.inherited
    if inherited and not need.spread and not need.steering.unmet(machine.nodes_of(inherited)):
        yield inherited, 1
    for area in dict.fromkeys((kind, free)):
        yield from ((area, nodes) for nodes in _spreads(machine, area, need))
        if area != free:
            yield area, 0


def _spreads(machine: Machine, free: int, need: Need) -> Sequence[int]:
    if isinstance(need.spread, int):
        return [need.spread] if need.spread else []
    if need.spread == "all":
        return [min(need.count, sum(need.steering.allowed >> node.id & 1 for node in machine.cpu_nodes))]
    room = sorted(((node.cpus & (free | need.held)).bit_count() for node in machine.cpu_nodes), reverse=True)
    return [nodes for nodes, least in enumerate(room, start=1) if least >= need.count // nodes][:3]


def _leave_shared_cpus(shared: int, taken: int, need: Need) -> None:
    if taken and (shared & ~taken).bit_count() * 1000 < need.shared_requests:
        spare = max(0, (shared.bit_count() * 1000 - need.shared_requests) // 1000)
        raise Refusal(
            f"asked for {counted(taken.bit_count(), 'exclusive CPU')}, but only {spare} of the {shared.bit_count()} "
            f"free ones can be given: shared containers request {format_millis(need.shared_requests)}"
        )


def _found(machine: Machine, choice: Choice, need: Need, unmet: list[str]) -> Found:
    passed_over = choice.passed_over
    spread = False
    if need.spread or need.steering.pulls:
        nodes = machine.nodes_of(choice.cpus)
        shares = [(node.cpus & choice.cpus).bit_count() for node in machine.cpu_nodes if node.cpus & choice.cpus]
        expected = _spreads(machine, choice.cpus, need)
        spread = len(shares) in expected and max(shares) - min(shares) <= max(map(int.bit_count, machine.cores))
        if need.spread and not spread:
            unmet.append(f"not spread evenly ({need.spread}): its CPUs are on NUMA node {format_cpulist(nodes)}")
        unmet += need.steering.unmet(nodes)
        passed_over = {node: need.steering.objection(node) or why for node, why in passed_over.items()}
    unmet += compromises(machine, choice.cpus, need.constraints, spread=spread)
    return Found(choice.cpus, Decision(need.rule, tuple(unmet), passed_over))


def _explained(message: str, plan: Plan, ledger: Ledger, need: Need) -> Refusal:
    """Adds what narrowed the search and, where it was narrowed to some CPUs, who is in the way."""
    holders = ledger.holders(need.among & ~need.held) if need.among >= 0 else ""
    return Refusal("; ".join(filter(None, (message, need.steering.requirements(plan.machine), holders))))
