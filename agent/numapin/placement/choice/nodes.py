"""Choosing NUMA nodes: one if any fits, else as few and as close together as possible, or an even spread on request."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

from numapin.model.reasons import Reason, Why
from numapin.placement.choice.packing import Fit, Flaws, Packing, fewest, preferring
from numapin.placement.choice.request import Choice, CpuRequest, Rank
from numapin.topology.cpuset import mask_of, members, union
from numapin.topology.machine import Machine

_SHORTLIST = 4  # sets of nodes whose CPUs are worked out in full
_RANKS_LOWER = Why.RANKS_LOWER()
_ROOMIER = Why.NOT_FULLER()


def on_one_node(packing: Packing, rank: Rank) -> Choice | None:
    """The best ranked node, then the cleanest, then the fullest, then the lowest id."""
    machine = packing.machine
    held_nodes = packing.held and machine.nodes_of(packing.held)
    passed_over = {}
    fitting = []
    for node in machine.cpu_nodes:
        room = (node.cpus & packing.free).bit_count()
        if held_nodes & ~(1 << node.id):
            passed_over[node.id] = Why.LACKS_HELD_CPUS()
        elif room < packing.need:
            passed_over[node.id] = _too_few(room, packing.need, packing.request.whole_cores)
        else:
            fitting.append((rank[node.id], room, node.id))
    fitting.sort()

    fits: dict[int, Fit] = {}
    winner = None
    for node_rank, _, node_id in fitting:
        if winner is not None and node_rank > rank[winner]:
            passed_over[node_id] = _RANKS_LOWER
        elif winner is not None and not packing.could_beat(fits[winner].flaws, machine.node[node_id].cpus):
            passed_over[node_id] = _ROOMIER
        elif fit := packing.best_in(machine.node[node_id].cpus):
            fits[node_id] = fit
            if winner is None or fit.flaws < fits[winner].flaws:
                winner = node_id
        else:
            passed_over[node_id] = Why.WRONG_SHAPE()
    if winner is None:
        return None
    best = fits.pop(winner)
    passed_over.update((node_id, _why_worse(fit.flaws, best.flaws)) for node_id, fit in fits.items())
    return Choice(best.cpus, passed_over)


@lru_cache(maxsize=256)  # the store needs a sentence for each node, and most are alike
def _too_few(free: int, needed: int, in_whole_cores: bool) -> Reason:
    if in_whole_cores:
        return Why.HAS_TOO_FEW_WHOLE(free=free, needed=needed)
    return Why.HAS_TOO_FEW(free=free, needed=needed)


def _why_worse(flaws: Flaws, best: Flaws) -> Reason:
    if flaws == best:
        return _ROOMIER
    if flaws.split_core > best.split_core:
        return Why.WOULD_SPLIT_CORE()
    if flaws.misses > best.misses:
        return Why.WOULD_TAKE_CACHE()
    return Why.WOULD_BREAK_CORE()


def on_several_nodes(packing: Packing, rank: Rank, areas: list[int]) -> Choice | None:
    """Within one of the areas: the fewest nodes, then the best ranked, the cleanest, the closest and the fullest."""
    machine = packing.machine
    options: list[Fit] = []
    for area in areas:
        fits = [
            fit
            for nodes in set(_node_sets(packing, rank, area))
            if (fit := packing.best_in(area & machine.cpus_of(nodes)))
        ]
        # Cores of different sizes may add up only in a set of nodes that is not on the shortlist.
        options += fits or filter(None, [packing.best_in(area)])
    if not options:
        return None

    def cost(fit: Fit) -> tuple[object, ...]:
        nodes = machine.nodes_of(fit.cpus)
        ids = list(members(nodes))
        return (
            len(ids),
            sorted(rank[node] for node in ids),
            fit.flaws.split_core,
            fit.flaws.misses,
            sum(machine.node[one].distances[other] for one in ids for other in ids),
            sum(1 for package in machine.packages if package & fit.cpus),
            (machine.cpus_of(nodes) & packing.free).bit_count(),
            fit,
        )

    cpus = min(options, key=cost).cpus
    reason = Why.NOT_AMONG_CLOSEST()
    return Choice(cpus, {node.id: reason for node in machine.cpu_nodes if not node.cpus & cpus})


def _node_sets(packing: Packing, rank: Rank, area: int) -> Iterator[int]:
    """A shortlist of node sets with enough whole cores, and one of sets with enough CPUs."""
    machine = packing.machine
    held_nodes = machine.nodes_of(packing.held)
    for usable in {area & packing.whole, area & packing.free}:
        room = {node.id: (node.cpus & usable).bit_count() for node in machine.cpu_nodes if node.cpus & usable}
        need = packing.need - sum(room.pop(node, 0) for node in members(held_nodes))
        if need <= 0:
            yield held_nodes
        else:
            yield from (held_nodes | nodes for nodes in _shortlist(machine, rank, room, need, held_nodes))


def _shortlist(machine: Machine, rank: Rank, room: Mapping[int, int], need: int, held_nodes: int) -> list[int]:
    """Gather the fewest nodes that cover the need around each node in turn, and keep the best of those sets."""
    roomiest = fewest(room, need)
    if not roomiest:
        return []
    fullest_first = sorted(room, key=room.__getitem__)
    costs = {}
    for centre in members(held_nodes) if held_nodes else fullest_first:
        nearest_first = sorted(fullest_first, key=machine.node[centre].distances.__getitem__)
        nodes = preferring(sorted(nearest_first, key=rank.__getitem__), roomiest, room, need)
        distances = machine.node[centre if held_nodes else nodes[0]].distances
        costs[mask_of(nodes)] = (
            [rank[node] for node in nodes],
            sum(distances[node] for node in nodes),
            sum(room[node] for node in nodes),
        )
    return sorted(costs, key=costs.__getitem__)[:_SHORTLIST]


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
