"""Everything that draws a container to some NUMA nodes: devices, its pod, affinity rules, room for its memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from numapin.topology.cpuset import members
from numapin.topology.machine import Machine

EVERY_NODE = -1


class Pull(Protocol):
    @property
    def allowed(self) -> int:
        """The nodes that its requirements leave."""

    @property
    def rank(self) -> Mapping[int, tuple[float, ...]]:
        """For every node with CPUs, lower first."""

    def why_not(self, node: int) -> str:
        """The requirement that rules the node out."""

    def broken(self, nodes: int) -> list[str]:
        """The preferences that running on these nodes leaves unmet."""


@dataclass(frozen=True, slots=True)
class Towards:
    """A pull to some nodes. `why` says what is special about them."""

    nodes: int
    required: bool
    why: str
    rank: Mapping[int, tuple[float, ...]]

    @classmethod
    def only(cls, machine: Machine, nodes: int, required: bool, why: str) -> "Towards":
        return cls(nodes, required, why, {node.id: (~nodes >> node.id & 1,) for node in machine.cpu_nodes})

    @classmethod
    def nearest(cls, machine: Machine, targets: int, required: bool, why: str) -> "Towards":
        """A target without CPUs stands for the nodes nearest to it."""
        distance = {
            node.id: 0 if targets >> node.id & 1 else min(node.distances.get(other, 255) for other in members(targets))
            for node in machine.cpu_nodes
        }
        least = min(distance.values())
        nodes = sum(1 << node for node, far in distance.items() if far == least)
        return cls(nodes, required, why, {node: (far,) for node, far in distance.items()})

    @property
    def allowed(self) -> int:
        return self.nodes if self.required else EVERY_NODE

    def why_not(self, node: int) -> str:
        return "" if self.allowed >> node & 1 else self.why

    def broken(self, nodes: int) -> list[str]:
        return [self.why] if nodes & ~self.nodes and not self.required else []


class Steering:
    """Several pulls together; an earlier one outranks a later one."""

    def __init__(self, pulls: Sequence[Pull] = ()) -> None:
        self.pulls = pulls
        self.allowed = EVERY_NODE
        self.rank: dict[int, tuple[float, ...]] = {}
        for pull in pulls:
            self.allowed &= pull.allowed
            self.rank = {node: self.rank.get(node, ()) + rank for node, rank in pull.rank.items()}

    def objection(self, node: int) -> str:
        """What speaks against the node, if anything does."""
        reasons = [pull.why_not(node) for pull in self.pulls] + self.unmet(1 << node)
        return "; ".join(filter(None, reasons))

    def requirements(self, machine: Machine) -> str:
        reasons = (pull.why_not(node.id) for pull in self.pulls for node in machine.cpu_nodes)
        return "; ".join(filter(None, dict.fromkeys(reasons)))

    def unmet(self, nodes: int) -> list[str]:
        return [reason for pull in self.pulls for reason in pull.broken(nodes)]


UNSTEERED = Steering()
