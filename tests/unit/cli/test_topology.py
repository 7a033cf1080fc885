from dataclasses import replace

from click.testing import CliRunner

from numapin.cli.main import numapin
from numapin.topology.cpuset import parse_cpulist
from numapin.topology.example import synthetic, two_socket
from numapin.topology.reported import ReportedNode
from tests.support.sysfs import write_sysfs


def show(root):
    return CliRunner().invoke(numapin, ["topology", "--host-root", str(root)], catch_exceptions=False)


def test_shows_each_cache_of_each_node(tmp_path):
    topology = synthetic(2, 1, 4, 2, cores_per_cache=2, hugepages_per_node={2 << 20: 64 << 20}, isolated=0b1100)
    assert show(write_sysfs(tmp_path, topology)).stdout.splitlines() == [
        "2 sockets, 2 NUMA nodes, 4 L3 caches, 8 cores of 2 threads, 16 CPUs",
        "Online:      0-15",
        "Isolated:    2-3",
        "",
        "NODE   MEMORY   HUGEPAGES   SOCKET   CACHE   CORES   CPUS",
        "0      16Gi     32 x 2Mi    0        0       2       0-1,8-9",
        "                            0        1       2       2-3,10-11",
        "1      16Gi     32 x 2Mi    1        2       2       4-5,12-13",
        "                            1        3       2       6-7,14-15",
        "",
        "DISTANCE   0    1",
        "node 0     10   21",
        "node 1     21   10",
    ]


def test_says_where_the_layout_departs_from_sysfs(tmp_path):
    nodes = {node: ReportedNode(parse_cpulist(cpus), 1 << 30) for node, cpus in enumerate(["0-11", "0-11", ""])}
    text = show(write_sysfs(tmp_path, replace(two_socket(), llc=None, numa_nodes=nodes))).stdout
    for note in ("lists no caches", "claim the same CPUs", "no node claims CPUs 12-15", "without CPUs (2)"):
        assert note in text


def test_a_root_without_sysfs_is_an_error_with_the_fix(tmp_path):
    result = show(tmp_path)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "point --host-root at the directory that holds sys/" in result.stderr
