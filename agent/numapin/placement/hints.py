"""Topology hints: each draws a container to some NUMA nodes, as a preference or as a requirement."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from numapin.model.reasons import Reason, all_of
from numapin.topology.cpuset import mask_of, members
from numapin.topology.machine import Machine

EVERY_NODE = -1


def nearest_cpu_nodes(machine: Machine, targets: int) -> int:
    """A target without CPUs stands for the nodes nearest to it, unless one of those is a target already."""
    with_cpus = nodes = targets & machine.cpu_node_ids
    for target in members(targets & ~with_cpus):
        distance = {node.id: node.distances.get(target, 255) for node in machine.cpu_nodes}
        least = min(distance.values())
        nearest = mask_of(node for node, far in distance.items() if far == least)
        nodes |= 0 if nearest & with_cpus else nearest
    return nodes


class TopologyHint(Protocol):
    @property
    def allowed(self) -> int:
        """The nodes that its requirements leave."""

    @property
    def rank(self) -> Mapping[int, tuple[float, ...]]:
        """For every node with CPUs, lower first."""

    def why_not(self, node: int) -> list[Reason]:
        """The requirements that rule the node out."""

    def broken(self, nodes: int) -> list[Reason]:
        """The preferences that running on these nodes leaves unmet."""


class NumaHint(NamedTuple):
    """A hint for one set of nodes. `why` says what is special about them."""

    nodes: int
    required: bool
    why: Reason
    rank: Mapping[int, tuple[float, ...]]

    @classmethod
    def only(cls, machine: Machine, nodes: int, required: bool, why: Reason) -> "NumaHint":
        return cls(nodes, required, why, {node.id: (~nodes >> node.id & 1,) for node in machine.cpu_nodes})

    @classmethod
    def nearest(cls, machine: Machine, targets: int, required: bool, why: Reason) -> "NumaHint":
        nodes = nearest_cpu_nodes(machine, targets)
        rank = {
            node.id: (0 if nodes >> node.id & 1 else min(node.distances.get(other, 255) for other in members(targets)),)
            for node in machine.cpu_nodes
        }
        return cls(nodes, required, why, rank)

    @property
    def allowed(self) -> int:
        return self.nodes if self.required else EVERY_NODE

    def why_not(self, node: int) -> list[Reason]:
        return [] if self.allowed >> node & 1 else [self.why]

    def broken(self, nodes: int) -> list[Reason]:
        return [self.why] if nodes & ~self.nodes and not self.required else []


class Hints:
    """Several hints together. An earlier one outranks a later one."""

    def __init__(self, each: Sequence[TopologyHint] = ()) -> None:
        self.each = each
        self.allowed = EVERY_NODE
        self.rank: Mapping[int, tuple[float, ...]] = {}
        for hint in each:
            self.allowed &= hint.allowed
            self.rank = {node: self.rank[node] + rank for node, rank in hint.rank.items()} if self.rank else hint.rank

    def objection(self, node: int) -> Reason | None:
        """What speaks against the node."""
        return all_of([reason for hint in self.each for reason in hint.why_not(node)] + self.unmet(1 << node))

    def requirements(self, machine: Machine) -> Reason | None:
        """What rules out any node."""
        return all_of(reason for hint in self.each for node in machine.cpu_nodes for reason in hint.why_not(node.id))

    def unmet(self, nodes: int) -> list[Reason]:
        return [reason for hint in self.each for reason in hint.broken(nodes)]


NO_HINTS = Hints()
