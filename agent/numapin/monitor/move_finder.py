"""Describes the running containers to the scheduling library: which may move, with whom, and where they fit."""

from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice

from numapin.manager.cache import ContainerEntry
from numapin.manager.manager import ResourceManager
from numapin.model.ledger import Owner
from numapin.monitor.node_loads import Measurement, NodeLoad, is_weighed, memory_follows
from numapin.placement.eligibility import Pool
from numapin.scheduling import CompiledRules, Placement, Usage, Workload, WorkloadStats
from numapin.topology.cpuset import lowest, mask_of, union
from numapin.topology.machine import zone_name

# NRI replies wait for the search, and most of its time goes into dry runs of a placement.
_MOST_CANDIDATES = 32
_MOST_TARGETS = 4
_ENOUGH_DRY_RUNS = _MOST_CANDIDATES * _MOST_TARGETS

Bundle = Sequence[ContainerEntry]
"""Containers that move together."""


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
        self._idlest_first = sorted(loads, key=lambda node: loads[node].stats.load)
        self._dry_runs = 0

    def describe(self, usage: Usage) -> tuple[dict[str, ContainerEntry], CompiledRules]:
        """Adds the containers that can move to `usage`. Returns them by name, and their partners and targets."""
        entries: dict[str, ContainerEntry] = {}
        allowed: dict[str, Mapping[str, int]] = {}
        together: dict[str, frozenset[str]] = {}
        for source, bundle in self._bundles():
            members = {entry.full_name: entry for entry in bundle}
            # A new pod can take the name of one that is still stopping. It then waits for a later round.
            if len(members.keys() - entries.keys()) < len(bundle) or not (targets := self._targets(bundle, source)):
                continue
            for name, entry in members.items():
                moved = self._memory(entry, source).get(source, 0) if memory_follows(self._plan, entry) else 0
                stats = WorkloadStats(cpu=self._cores([entry]), mem=moved)
                usage.add_workload(name, Workload(stats, Placement(zone_name(source))))
                entries[name], allowed[name] = entry, dict.fromkeys(map(zone_name, targets), 0)
                together[name] = frozenset(members.keys() - {name})
        return entries, CompiledRules(allowed, together)

    def _bundles(self) -> Iterator[tuple[int, Bundle]]:
        """Each with its node. Busiest first, and none from the least loaded node."""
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
        for entry in sorted(ready, key=lambda each: (-self._cores([each]), each.full_name))[:_MOST_CANDIDATES]:
            if entry not in seen:
                seen.update(bundle := self._bundle_of(entry))
                nodes = self._plan.machine.nodes_of(union(each.desired.cpus for each in bundle))
                if nodes.bit_count() == 1 and all(map(self._is_ready, bundle)):
                    yield lowest(nodes), bundle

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

    def _targets(self, bundle: Bundle, source: int) -> list[int]:
        """The idlest nodes that can take the bundle. An idle node may be full, or barred by a rule."""
        memory = sum(sum(self._memory(entry, source).values()) for entry in bundle)
        if memory > self._plan.config.rebalance.max_memory_moved:
            return []
        others = (node for node in self._idlest_first if node != source)
        likely = (node for node in others if self._has_cpus(bundle, node) and self._keeps_rules(bundle, source, node))
        # Once the round has spent its dry runs, a node that refuses is no longer replaced by the next one.
        tried = islice(likely, None if self._dry_runs < _ENOUGH_DRY_RUNS else _MOST_TARGETS)
        return list(islice((node for node in tried if all(self._fits(entry, node) for entry in bundle)), _MOST_TARGETS))

    def _fits(self, entry: ContainerEntry, target: int) -> bool:
        self._dry_runs += 1
        return bool(self._manager.move_targets(entry.container.id, 1 << target))

    def _is_ready(self, entry: ContainerEntry) -> bool:
        return entry.settled and entry.container.id in self._measured.cores and entry.owner not in self._resting

    def _cores(self, bundle: Bundle) -> float:
        return sum(self._measured.cores[entry.container.id] for entry in bundle)

    def _memory(self, entry: ContainerEntry, source: int) -> Mapping[int, int]:
        """Returns by node what a move would migrate or leave behind. If its cgroup does not say, its limit does."""
        if not is_weighed(self._plan, entry):
            return {}
        limit = entry.container.resources.memory_limit or int(self._loads[source].stats.maxmem)
        return self._measured.mapped_memory.get(entry.container.id) or {source: limit}

    def _has_cpus(self, bundle: Bundle, target: int) -> bool:
        """A node can look idle only because of other containers' exclusive CPUs, which the bundle cannot use."""
        free = self._plan.machine.node[target].cpus & ~self._manager.ledger.exclusive
        if free.bit_count() < sum(entry.own_cpus.bit_count() for entry in bundle):
            return False
        arriving = self._cores([entry for entry in bundle if entry.pool is Pool.SHARED])
        return not arriving or self._loads[target].shared_cores + arriving <= (free & self._plan.ordinary).bit_count()

    def _keeps_rules(self, bundle: Bundle, source: int, target: int) -> bool:
        advices = (self._advice(entry.sandbox.uid) for entry in bundle)
        return all(advice.allows_move(source, target) for advice in advices if advice)
