"""The ways in: choosing CPUs, and giving some back."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from numapin.model.reasons import Refused, Why
from numapin.placement.choice.nodes import on_one_node, on_several_nodes, spread_evenly
from numapin.placement.choice.packing import Packing
from numapin.placement.choice.request import Choice, CpuRequest, Rank
from numapin.text import counted
from numapin.topology.cpuset import format_cpulist, union
from numapin.topology.machine import Machine

_NODES_IN_A_REFUSAL = 8


class Shortage(NamedTuple):
    """A request, and the free CPUs that cannot meet it."""

    machine: Machine
    free: int
    request: CpuRequest

    @property
    def asked(self) -> str:
        return _asked(self.request)

    def __str__(self) -> str:
        return f"{self.asked}, but {_on_offer(*self)}"


def choose_cpus(machine: Machine, free: int, request: CpuRequest, rank: Rank | None = None) -> Choice:
    """`rank` outweighs cleanliness and tightness, but never makes a request span nodes when one fits.

    Nodes that it leaves out come last. Raises Refused when no set of the free CPUs meets the requirements.
    """
    free &= machine.online & ~request.held
    choice = None
    if max(1, request.held.bit_count()) <= request.count <= (free | request.held).bit_count():
        choice = _choose(machine, free, request, defaultdict(lambda: (float("inf"),), rank or ()))
    if choice is None:
        raise Refused(Why.TOO_FEW_CPUS(shortage=Shortage(machine, free, request)))
    return choice


def _choose(machine: Machine, free: int, request: CpuRequest, rank: Rank) -> Choice | None:
    if request.spread > 1:
        if request.single_node:
            return None
        choices = (spread_evenly(machine, area, request, rank) for area in _areas(machine, free, request))
        return next(filter(None, choices), None)
    packing = Packing(machine, free, request)
    choice = on_one_node(packing, rank)
    if choice or request.single_node or request.spread:
        return choice
    return on_several_nodes(packing, rank, _areas(machine, free, request))


def _areas(machine: Machine, free: int, request: CpuRequest) -> list[int]:
    """The sets of free CPUs that a request for several nodes must stay within. One cache can serve several nodes."""
    if not request.single_cache:
        return [free]
    return [
        cache & free
        for cache in machine.caches
        if not request.held & ~cache and (cache & free | request.held).bit_count() >= request.count
    ]


def drop_newest(machine: Machine, portions: Sequence[int], count: int) -> tuple[int, ...]:
    """Shrink a grant, given as the portions in which it grew, oldest first, to `count` CPUs."""
    kept: list[int] = []
    for portion in portions:
        held = union(kept)
        if held.bit_count() >= count:
            break
        if (held | portion).bit_count() > count:
            portion &= choose_cpus(machine, portion, CpuRequest(count, held=held)).cpus
        kept.append(portion)
    return tuple(kept)


def _asked(request: CpuRequest) -> str:
    conditions = {
        "as whole cores": request.whole_cores,
        "on one NUMA node": request.single_node,
        "in one last-level cache": request.single_cache,
        f"spread evenly over {counted(request.spread, 'NUMA node')}": request.spread,
        f"keeping {format_cpulist(request.held)}": request.held,
    }
    wording = ", ".join(text for text, applies in conditions.items() if applies)
    return f"{counted(request.count, 'exclusive CPU')} {wording}".rstrip()


def _on_offer(machine: Machine, free: int, request: CpuRequest) -> str:
    if not free:
        return "none is free"
    roomiest = sorted(
        (node for node in machine.cpu_nodes if node.cpus & free), key=lambda n: -(n.cpus & free).bit_count()
    )
    by_node = [f"{(node.cpus & free).bit_count()} on node {node.id}" for node in roomiest[:_NODES_IN_A_REFUSAL]]
    if len(roomiest) > len(by_node):
        by_node.append("...")
    facts = [f"{free.bit_count()} {'is' if free.bit_count() == 1 else 'are'} free ({', '.join(by_node)})"]
    if request.whole_cores:
        whole = machine.whole_cores_in(free)
        sizes = sorted({size for size, cpus in machine.core_classes if cpus & whole})
        of_size = f" of {' or '.join(map(str, sizes))} CPUs" if sizes else ""
        facts.append(f"{whole.bit_count()} of them in whole cores{of_size}")
    if request.single_cache:
        facts.append(f"at most {max((cache & free).bit_count() for cache in machine.caches)} in one cache")
    return ", ".join(facts)
