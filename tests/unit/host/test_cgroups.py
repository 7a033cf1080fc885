import pytest

from numapin.host.cgroups import Cgroups, cgroup_directory
from numapin.host.sysfs import read_memory_used
from numapin.model.ledger import ORDINARY_PAGES
from numapin.model.workloads import NO_QUOTA, Pinning
from numapin.topology.machine import NumaNode
from tests.support.cgroups import CgroupTree, write_meminfo

POD = "/kubepods/pod1"
CONTAINER = f"{POD}/abc"
MIB = 1 << 20


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def tree(request, tmp_path):
    return CgroupTree(tmp_path, request.param)


@pytest.mark.parametrize(
    ("path", "directory"),
    [
        ("/kubepods/burstable/pod1-2/abc", "kubepods/burstable/pod1-2/abc"),
        (
            "kubepods-burstable-pod1_2.slice:cri-containerd:abc",
            "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice/cri-containerd-abc.scope",
        ),
        ("kubepods-pod1.slice", "kubepods.slice/kubepods-pod1.slice"),
        ("/kubepods.slice/kubepods-pod1.slice", "kubepods.slice/kubepods-pod1.slice"),
        (":crio:abc", "system.slice/crio-abc.scope"),
        ("-.slice:crio:abc", "crio-abc.scope"),
        ("", None),
        ("/", None),
        ("/kubepods/../../etc", None),
    ],
)
def test_paths_as_the_runtime_gives_them(path, directory):
    assert cgroup_directory(path) == directory


def test_a_container_s_use_and_settings(tree):
    tree.set_cpu_seconds(CONTAINER, 12.5)
    tree.set_memory(CONTAINER, {0: 3 * MIB, 1: MIB})
    tree.set_cpuset(CONTAINER, "1-2", "0")
    tree.set_quota(CONTAINER, 200_000)
    cgroups = Cgroups(tree.root)

    assert cgroups.cpu_seconds(CONTAINER) == 12.5
    assert cgroups.mapped_memory(CONTAINER) == {0: 3 * MIB, 1: MIB}
    assert cgroups.pinning(CONTAINER) == Pinning(0b110, 0b1, 200_000)


def test_an_empty_cpuset_is_the_parent_s(tmp_path):
    tree = CgroupTree(tmp_path)
    tree.set_cpuset(CONTAINER, "", "")
    tree.write(CONTAINER, "cpuset.cpus.effective", "0-3")
    tree.write(CONTAINER, "cpuset.mems.effective", "0-1")

    assert Cgroups(tree.root).pinning(CONTAINER) == Pinning(0b1111, 0b11)


@pytest.mark.parametrize("path", [CONTAINER, "/kubepods/gone", ""])
def test_what_is_missing_or_garbled_reads_as_none(tree, path):
    for name in ("cpu.stat", "cpuacct.usage", "cpuset.cpus", "cpu.max", "cpu.cfs_quota_us"):
        tree.write(CONTAINER, name, "?")
    cgroups = Cgroups(tree.root)

    assert [read(path) for read in (cgroups.cpu_seconds, cgroups.mapped_memory, cgroups.pinning, cgroups.quota)] == [
        None
    ] * 4


def test_a_quota_is_lifted_and_put_back(tree):
    tree.set_quota(POD, 200_000)
    before, cgroups = tree.quota_text(POD), Cgroups(tree.root)

    cgroups.set_quota(POD, NO_QUOTA)
    assert tree.quota_text(POD) == {1: "-1", 2: "max 100000"}[tree.version]
    assert cgroups.quota(POD) == NO_QUOTA

    cgroups.set_quota(POD, 200_000)
    assert tree.quota_text(POD) == before


def test_a_cgroup_is_gone_only_if_its_parent_is_there(tree):
    tree.set_quota(POD, 1000)
    cgroups = Cgroups(tree.root)

    assert cgroups.is_gone("/kubepods/pod2")
    assert not any(map(cgroups.is_gone, [POD, "/elsewhere/pod2", "/pod2", ""]))


def test_a_node_s_memory_in_use_leaves_out_the_page_cache_and_hugepages(tmp_path):
    write_meminfo(tmp_path, 1, total=1000 * MIB, free=100 * MIB, page_cache=400 * MIB)

    nodes = [NumaNode(1, 1, 1000 * MIB, {2 * MIB: 200 * MIB}, {}), NumaNode(2, 1, None, {}, {})]
    assert read_memory_used(tmp_path / "sys", nodes) == {(1, ORDINARY_PAGES): 300 * MIB}
