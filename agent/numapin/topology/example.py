"""Regular made-up machines, for trying numapin out and for tests."""

from collections.abc import Mapping

from numapin.topology.cpuset import mask_of, union
from numapin.topology.reported import ReportedNode, Topology

_GIB = 1 << 30


def two_socket() -> Topology:
    """Node 0 has CPUs 0-3,8-11 and node 1 has 4-7,12-15, with 16 GiB each. CPUs n and n+8 share a core."""
    return synthetic(sockets=2, nodes_per_socket=1, cores_per_node=4, threads=2)


def synthetic(
    sockets: int,
    nodes_per_socket: int,
    cores_per_node: int,
    threads: int,
    *,
    cores_per_cache: int | None = None,
    memory_per_node: int = 16 * _GIB,
    hugepages_per_node: Mapping[int, int] | None = None,
    isolated: int = 0,
) -> Topology:
    """Numbered as x86 servers are: every core's first thread, then every core's second. A node has one cache unless
    `cores_per_cache` says otherwise. `hugepages_per_node` maps a page size to bytes."""
    node_ids = range(sockets * nodes_per_socket)
    core_count = len(node_ids) * cores_per_node
    cores = tuple(mask_of(range(core, core_count * threads, core_count)) for core in range(core_count))

    def groups_of(size: int) -> tuple[int, ...]:
        return tuple(union(cores[first : first + size]) for first in range(0, core_count, size))

    def distance(one: int, other: int) -> int:
        if one == other:
            return 10
        return 12 if one // nodes_per_socket == other // nodes_per_socket else 21

    return Topology(
        online=union(cores),
        isolated=isolated,
        cores=cores,
        llc=groups_of(cores_per_cache or cores_per_node),
        llc_level=3,
        packages=groups_of(nodes_per_socket * cores_per_node),
        numa_nodes={
            node: ReportedNode(cpus, memory_per_node, tuple(distance(node, other) for other in node_ids))
            for node, cpus in enumerate(groups_of(cores_per_node))
        },
        hugepages=dict.fromkeys(node_ids, hugepages_per_node) if hugepages_per_node else {},
    )
