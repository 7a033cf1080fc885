"""An even spread over a given number of NUMA nodes."""

from dataclasses import replace

from numapin.model.reasons import Why
from numapin.placement.choice.packing import Fit, Packing
from numapin.placement.choice.request import Choice, CpuRequest, Rank
from numapin.topology.cpuset import union
from numapin.topology.machine import Machine


def spread_evenly(machine: Machine, free: int, request: CpuRequest, rank: Rank) -> Choice | None:
    """Shares differ by at most one CPU; or, where required whole cores rule that out, by one core."""
    core_sizes = {size for size, _ in machine.core_classes} if request.whole_cores else set()
    for step in sorted({1} | core_sizes):
        steps, larger_shares = divmod(request.count // step, request.spread)
        if steps and request.count % step == 0:
            small = _fits(machine, free, request, steps * step)
            large = _fits(machine, free, request, (steps + 1) * step) if larger_shares else {}
            if cpus := _share_out(machine, free, request, rank, small, large, larger_shares):
                reason = Why.NOT_AMONG_SPREAD(count=request.spread)
                return Choice(cpus, {node.id: reason for node in machine.cpu_nodes if not node.cpus & cpus})
    return None


def _fits(machine: Machine, free: int, request: CpuRequest, share: int) -> dict[int, Fit]:
    """What each node that can give a share of this size would give."""
    fits = {}
    for node in machine.cpu_nodes:
        held = request.held & node.cpus
        if held.bit_count() <= share <= (node.cpus & free | held).bit_count():
            packing = Packing(machine, free, replace(request, count=share, held=held))
            if fit := packing.best_in(node.cpus):
                fits[node.id] = fit
    return fits


def _share_out(
    machine: Machine,
    free: int,
    request: CpuRequest,
    rank: Rank,
    small: dict[int, Fit],
    large: dict[int, Fit],
    larger_shares: int,
) -> int:
    """Take nodes in order of merit while a share is left that they can give. 0 if the shares cannot all be given."""

    def merit(node: int) -> tuple[object, ...]:
        cpus = machine.node[node].cpus
        return (
            not cpus & request.held,
            rank[node],
            (small.get(node) or large[node]).flaws,
            (cpus & free).bit_count(),
            node,
        )

    only_small: list[int] = []
    only_large: list[int] = []
    either: list[int] = []
    for node in sorted(small.keys() | large.keys(), key=merit):
        if len(only_small) + len(only_large) + len(either) == request.spread:
            break
        if node in small and node in large:
            either.append(node)
        elif node in small and len(only_small) < request.spread - larger_shares:
            only_small.append(node)
        elif node in large and len(only_large) < larger_shares:
            only_large.append(node)

    open_large = larger_shares - len(only_large)
    cpus = union(large[node].cpus for node in only_large + either[:open_large])
    cpus |= union(small[node].cpus for node in only_small + either[open_large:])
    return cpus if cpus.bit_count() == request.count and cpus & request.held == request.held else 0
