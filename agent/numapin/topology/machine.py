"""The layout that placement works on."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from numapin.topology.cpuset import mask_of, members, union


@dataclass(frozen=True, slots=True)
class NumaNode:
    id: int
    cpus: int
    memory: int | None
    """Bytes, hugepages included; None where sysfs does not say."""
    hugepages: Mapping[int, int]
    """Page size to the bytes set aside in pages of that size."""
    distances: Mapping[int, int]
    """To every node of the machine, by id."""


@dataclass(frozen=True)
class Machine:
    """Cores, caches, packages, kinds and the nodes' CPUs each partition the online CPUs, whatever sysfs claimed."""

    online: int
    isolated: int
    cores: tuple[int, ...]
    caches: tuple[int, ...]
    """Last-level caches."""
    packages: tuple[int, ...]
    kinds: tuple[int, ...]
    """Kinds of core, fastest first."""
    nodes: tuple[NumaNode, ...]
    """By ascending id. There is at least one."""

    @cached_property
    def node(self) -> Mapping[int, NumaNode]:
        return {node.id: node for node in self.nodes}

    @cached_property
    def cpu_nodes(self) -> tuple[NumaNode, ...]:
        return tuple(node for node in self.nodes if node.cpus)

    @cached_property
    def memory_nodes(self) -> int:
        return mask_of(node.id for node in self.nodes if node.memory != 0)

    @cached_property
    def core_of(self) -> Mapping[int, int]:
        return {cpu: core for core in self.cores for cpu in members(core)}

    def nodes_of(self, cpus: int) -> int:
        return mask_of(node.id for node in self.cpu_nodes if node.cpus & cpus)

    def cpus_of(self, nodes: int) -> int:
        return union(node.cpus for node in self.cpu_nodes if nodes >> node.id & 1)
