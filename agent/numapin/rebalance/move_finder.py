"""The moves that are open to the rebalancer: those that fit, keep the rules and stay within its limits."""

from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cache

from numapin.manager.manager import ResourceManager
from numapin.manager.roster import ContainerEntry
from numapin.policy.eligibility import Pool
from numapin.policy.ledger import Owner
from numapin.rebalance.loads import Measurement, NodeLoad, Transit, memory_follows
from numapin.scheduling import Move, WorkloadStats
from numapin.topology.cpuset import lowest, mask_of, members, union
from numapin.topology.machine import zone_name

# NRI replies wait for the search, and it plans a grant for each exclusive candidate on each target.
_MOST_CANDIDATES = 32
_MOST_TARGETS = 4

Bundle = Sequence[ContainerEntry]
"""Containers that move together."""
Moves = dict[Move, tuple[Bundle, Transit]]


class MoveFinder:
    """Good for one round."""

    def __init__(
        self, manager: ResourceManager, loads: Mapping[int, NodeLoad], measured: Measurement, resting: Container[Owner]
    ) -> None:
        self._manager = manager
        self._plan = manager.plan
        self._loads = loads
        self._measured = measured
        self._resting = resting
        self._pods = {pod.sandbox.uid: pod for pod in manager.pod_entries()}
        self._advice = cache(manager.advice)
        idlest = mask_of(sorted(loads, key=lambda node: loads[node].stats.load)[:_MOST_TARGETS])
        self._targets = cache(lambda container_id: manager.move_targets(container_id, idlest))

    def find(self) -> Moves:
        found: Moves = {}
        for bundle in self._bundles():
            found |= self._moves(bundle)
        return found

    def _bundles(self) -> Iterator[Bundle]:
        """Busiest first, and none from the least loaded node."""
        least_load = min(load.stats.load for load in self._loads.values())
        sources = self._plan.machine.cpus_of(
            mask_of(node for node, load in self._loads.items() if load.stats.load > least_load)
        )
        ready = [
            each
            for each in self._manager.containers()
            if (each.home_nodes or each.options.movable) and not each.desired.cpus & ~sources and self._is_ready(each)
        ]
        seen: set[ContainerEntry] = set()
        for entry in sorted(ready, key=lambda each: (-self._cores([each]), _name(each)))[:_MOST_CANDIDATES]:
            if entry not in seen and self._targets(entry.container.id):
                bundle = self._bundle_of(entry)
                seen.update(bundle)
                yield sorted(bundle, key=_name)

    def _bundle_of(self, entry: ContainerEntry) -> Bundle:
        """A pod with rules or `same-node` moves whole, and takes along the pods that it is together with."""
        uid = entry.sandbox.uid
        if not self._advice(uid) and not any(each.options.same_node for each in entry.pod.containers.values()):
            return [entry]
        uids, reached = set(), {uid}
        while reached:
            uids.add(uid := reached.pop())
            if advice := self._advice(uid):
                reached |= advice.partners - uids
        return [each for uid in uids for each in self._pods[uid].containers.values()]

    def _moves(self, bundle: Bundle) -> Moves:
        nodes = self._plan.machine.nodes_of(union(entry.desired.cpus for entry in bundle))
        if nodes.bit_count() != 1 or not all(map(self._is_ready, bundle)):
            return {}
        source = lowest(nodes)
        memory = [self._memory_moved(entry, source) for entry in bundle]
        if sum(sum(by_node.values()) for by_node in memory) > self._plan.config.rebalance.max_memory_moved:
            return {}
        stats = WorkloadStats(cpu=self._cores(bundle), mem=sum(by_node.get(source, 0) for by_node in memory))
        targets = mask_of(self._loads)
        for entry in bundle:
            targets &= self._targets(entry.container.id)
        leader, *companions = map(_name, bundle)
        moves: Moves = {}
        for target in members(targets):
            if self._has_idle_cpus(bundle, target) and self._keeps_rules(bundle, source, target):
                move = Move(leader, zone_name(source), zone_name(target), stats, tuple(companions))
                moves[move] = bundle, Transit(source, target)
        return moves

    def _is_ready(self, entry: ContainerEntry) -> bool:
        return entry.settled and entry.container.id in self._measured.cores and entry.owner not in self._resting

    def _cores(self, bundle: Bundle) -> float:
        return sum(self._measured.cores[entry.container.id] for entry in bundle)

    def _memory_moved(self, entry: ContainerEntry, source: int) -> Mapping[int, int]:
        """By node. Where its cgroup does not say, its limit stands in."""
        if not memory_follows(self._plan, entry):
            return {}
        return self._measured.mapped_memory.get(entry.container.id, {source: entry.container.resources.memory_limit})

    def _has_idle_cpus(self, bundle: Bundle, target: int) -> bool:
        """A node can look idle only because of exclusive CPUs, which shared containers cannot use."""
        arriving = self._cores([entry for entry in bundle if entry.pool is Pool.SHARED])
        shared = self._plan.machine.node[target].cpus & self._plan.ordinary & ~self._manager.ledger.exclusive
        return not arriving or self._loads[target].shared_cores + arriving <= shared.bit_count()

    def _keeps_rules(self, bundle: Bundle, source: int, target: int) -> bool:
        advices = (self._advice(entry.sandbox.uid) for entry in bundle)
        return all(advice.allows_move(source, target) for advice in advices if advice)


def _name(entry: ContainerEntry) -> str:
    return f"{entry.sandbox.namespace}/{entry.sandbox.name}/{entry.container.name}"
